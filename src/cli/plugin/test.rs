//! `migrate plugin test`.

use std::fmt::{self, Display};
use std::path::PathBuf;

use crate::cli::output::{Output, Verdict};
use crate::error::Result;
use crate::kubernetes::resource::DataPrefix;
use crate::member::{Member, Replay};
use crate::site::{self, Steps, Trial};

#[derive(clap::Args)]
pub struct Args {
    /// A .wasm file or a bundled plugin; or give --steps to try every step of a file
    #[arg(required_unless_present = "steps", conflicts_with = "steps")]
    plugin: Option<String>,
    /// The plugin's config, in YAML or JSON
    #[arg(long, value_name = "TEXT", conflicts_with = "steps")]
    config: Option<String>,
    /// A data directory, which may be in use, or a snapshot file; it is only read
    #[arg(long, visible_alias = "snapshot", value_name = "PATH")]
    data_dir: PathBuf,
    /// The WAL's directory, if it is outside the data directory
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    wal_dir: Option<PathBuf>,
    /// The API server's --etcd-prefix
    #[arg(long, env = "ETCD_DATA_PREFIX", default_value = "/registry", value_name = "PREFIX")]
    etcd_data_prefix: DataPrefix,
    #[command(flatten)]
    site: site::Flags,
}

#[derive(serde::Serialize)]
struct Trials {
    steps: Vec<Trial>,
}

impl Display for Trials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|trial| writeln!(f, "{trial}\n"))?;
        f.write_str("Nothing was changed.")
    }
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    let steps = match &args.plugin {
        Some(plugin) => {
            let step = super::lone_step(plugin, args.config.as_deref())?;
            Steps::new(vec![step], &args.site.secrecy, &args.etcd_data_prefix)?
        }
        None => args.site.load(&args.etcd_data_prefix)?,
    };
    let steps =
        Member::read(&args.data_dir, args.wal_dir.as_deref(), Replay::Committed, |member| steps.try_on(member))?;
    let passed = steps.iter().all(Trial::passed);
    output.print(&Trials { steps }).map(|_| Verdict::fault_if(!passed))
}
