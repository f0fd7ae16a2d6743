//! `migrate verify`.

use std::path::PathBuf;

use super::output::{Output, Verdict};
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// A data directory or a snapshot file
    path: PathBuf,
    /// etcd's --wal-dir, if it has one
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    wal_dir: Option<PathBuf>,
}

pub fn run(args: &Args, output: &Output) -> Result<Verdict> {
    let verified = crate::migration::verify::verify(&args.path, args.wal_dir.as_deref())?;
    output.print(&verified)?;
    Ok(Verdict::fault_if(!verified.faults.is_empty()))
}
