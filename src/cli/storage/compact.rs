//! `migrate compact`.

use crate::cli::flags::DirFlags;
use crate::cli::output::{Output, Verdict};
use crate::error::Result;
use crate::tool::compact::{DEFAULT_QUOTA, Revision, compact};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    dir: DirFlags,
    /// Also drop the history before this revision, or `latest`; only on a cluster's sole member
    #[arg(long, visible_alias = "rev")]
    revision: Option<Revision>,
    /// etcd's quota: a NOSPACE alarm is cleared if the new db is smaller [default: 2 GiB]
    #[arg(long, env = "ETCD_QUOTA_BACKEND_BYTES", value_name = "BYTES")]
    quota_backend_bytes: Option<bytesize::ByteSize>,
}

pub fn run(args: &Args, output: &Output) -> Result<Verdict> {
    // For etcd too, 0 means the default.
    let quota = args.quota_backend_bytes.map(|quota| quota.as_u64()).filter(|quota| *quota > 0);
    output.print(&compact(&args.dir.layout()?, args.revision, quota.unwrap_or(DEFAULT_QUOTA))?)
}
