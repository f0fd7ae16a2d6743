//! `migrate cluster rehearse`.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use super::roll::RollFlags;
use crate::cli::output::{Output, Verdict};
use crate::client::{Connection, block_on};
use crate::cluster::file::ClusterFile;
use crate::cluster::rehearse::{Script, rehearse};
use crate::error::{IoContext, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Holds `etcd-X.Y.Z` for every minor on the way
    #[arg(long, value_name = "DIR")]
    bin_dir: PathBuf,
    /// The version to start on
    #[arg(long, value_name = "VERSION")]
    from_version: String,
    /// How many members to start
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=9))]
    members: u8,
    /// Start from this snapshot rather than empty
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// Roll back to the first version afterwards
    #[arg(long)]
    and_back: bool,
    /// Fail if a write has to wait longer than this
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    max_stall: Option<Duration>,
    /// Also write the result as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Keep the members' data and logs in this new folder
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// More flags for every etcd, as the first version spells them
    #[arg(last = true, value_name = "ETCD_FLAG")]
    etcd_flags: Vec<String>,
    #[command(flatten)]
    roll: RollFlags,
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    let binaries = ClusterFile { bin_dir: Some(args.bin_dir.clone()), ..ClusterFile::default() };
    let mut options = args.roll.options(&binaries, true)?;
    // The job's ETCDCTL_* may describe a real cluster. Only the login carries over, for a snapshot with auth on.
    let Connection { user, password, .. } = options.connection;
    options.connection =
        Connection { user: user.filter(|_| args.snapshot.is_some()), password, ..Connection::default() };
    let script = Script {
        from: binaries.resolve(&args.from_version)?,
        bin_dir: args.bin_dir,
        members: args.members.into(),
        snapshot: args.snapshot,
        etcd_flags: args.etcd_flags,
        work_dir: args.work_dir,
        and_back: args.and_back,
        max_stall: args.max_stall,
    };
    let rehearsal = block_on(rehearse(&script, options))?;
    output.print(&rehearsal)?;
    if let Some(path) = &args.junit {
        File::create(path).and_then(|file| rehearsal.write_junit(file)).cannot("write", path)?;
    }
    Ok(Verdict::fault_if(!rehearsal.passed))
}
