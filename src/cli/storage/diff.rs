//! `migrate diff`.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::cli::output::{Output, Verdict};
use crate::error::Result;
use crate::tool::Source;
use crate::tool::diff::{Options, diff};

#[derive(clap::Args)]
pub struct Args {
    /// A data directory or a snapshot file
    a: PathBuf,
    /// Another
    b: PathBuf,
    /// Where A's WAL is, if its etcd runs with --wal-dir
    #[arg(long, visible_alias = "wal-dir-a", env = "ETCD_WAL_DIR", value_name = "DIR")]
    wal_dir: Option<PathBuf>,
    /// The same for B
    #[arg(long, value_name = "DIR")]
    wal_dir_b: Option<PathBuf>,
    /// On members of a cluster, also apply the last entries, which they do not know to be committed
    #[arg(long)]
    whole_log: bool,
    /// Compare only the keys that begin with this
    #[arg(long)]
    prefix: Option<OsString>,
    /// Leave out members and the cluster id, which a restore replaces
    #[arg(long)]
    ignore_members: bool,
    /// How many differences to name
    #[arg(long, default_value_t = 50, value_name = "N")]
    limit: usize,
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    let source = |path, wal_dir| Source { path, wal_dir, whole_log: args.whole_log };
    let (a, b) = (source(args.a, args.wal_dir), source(args.b, args.wal_dir_b));
    let prefix = args.prefix.map(OsString::into_encoded_bytes);
    let options = Options { prefix, ignore_members: args.ignore_members, limit: args.limit };
    let diff = a.read(|a| b.read(|b| diff(&a, &b, &options)))?;
    output.print(&diff)?;
    Ok(Verdict::fault_if(diff.differs()))
}
