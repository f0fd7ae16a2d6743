//! `migrate cluster convert`, and its parts for a cluster across hosts: `fence`, `export` and `adopt`.

use std::path::PathBuf;

use crate::cli::flags::{DirFlags, GoalFlags};
use crate::cli::output::{Output, Verdict};
use crate::cluster::convert::{self, Conversion};
use crate::error::{Error, Result};
use crate::member::Layout;
use crate::member::disk::Disk;

#[derive(clap::Args)]
#[group(id = "conversion")]
pub struct Convert {
    /// A stopped member's data directory; repeat it for each
    #[arg(long, required = true, value_name = "DIR")]
    data_dir: Vec<PathBuf>,
    /// The members' --wal-dir, if they have one: as many as --data-dir, in the same order
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    wal_dir: Vec<PathBuf>,
    #[command(flatten)]
    goal: GoalFlags,

    /// Also re-encrypt the stored resources by --encryption-config, and keep no original
    #[arg(long, requires = "encryption_config")]
    rekey: bool,
}

#[derive(clap::Args)]
pub struct Export {
    /// The file to write
    file: PathBuf,
    /// What `migrate cluster fence` printed on another host; repeat it for each
    #[arg(long, value_name = "FILE")]
    receipt: Vec<PathBuf>,
    /// Go ahead with the receipts of a quorum; no export may be made on a host that is left out
    #[arg(long)]
    allow_missing_members: bool,
    #[command(flatten)]
    conversion: Convert,
}

#[derive(clap::Args)]
pub struct Adopt {
    /// What `migrate cluster export` wrote
    file: PathBuf,
    #[command(flatten)]
    dir: DirFlags,
}

#[derive(clap::Args)]
pub struct Fence {
    #[command(flatten)]
    dir: DirFlags,
    /// Lower the fence, which voids its receipt. Safe only while no member has adopted the conversion
    #[arg(long)]
    release: bool,
}

impl Convert {
    fn layouts(&self) -> Result<Vec<Layout>> {
        if ![0, self.data_dir.len()].contains(&self.wal_dir.len()) {
            return Err(Error::usage("--wal-dir must be given once for each --data-dir, or not at all"));
        }
        let layout = |(n, root): (usize, &PathBuf)| Layout::new(root, self.wal_dir.get(n).map(PathBuf::as_path));
        Ok(self.data_dir.iter().enumerate().map(layout).collect())
    }

    fn conversion(&self) -> Result<Conversion> {
        let goal = self.goal.goal()?;
        Ok(Conversion {
            rekey: super::keyring_for_rekey(self.rekey, &self.goal.site, &goal.data_prefix)?,
            goal,
            disk: Disk::default(),
        })
    }
}

pub fn convert(args: &Convert, output: &Output) -> Result<Verdict> {
    output.print(&convert::convert(&args.layouts()?, &args.conversion()?)?)
}

pub fn export(args: &Export, output: &Output) -> Result<Verdict> {
    let receipts = args.receipt.iter().map(|path| crate::yaml::read(path)).collect::<Result<Vec<_>>>()?;
    output.print(&convert::export(
        &args.conversion.layouts()?,
        &receipts,
        args.allow_missing_members,
        &args.conversion.conversion()?,
        &args.file,
    )?)
}

pub fn adopt(args: &Adopt, output: &Output) -> Result<Verdict> {
    output.print(&convert::adopt(&args.file, &args.dir.layout()?)?)
}

pub fn fence(args: &Fence, output: &Output) -> Result<Verdict> {
    if args.release {
        convert::release(&args.dir.layout()?)?;
    } else {
        // JSON in every format, since it is there to be saved and handed to `export`.
        let receipt = convert::fence(&args.dir.layout()?)?;
        output.stream(|out| writeln!(out, "{}", serde_json::to_string_pretty(&receipt)?))?;
    }
    Ok(Verdict::Done)
}
