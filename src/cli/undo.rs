//! `migrate undo` and `migrate clean`.

use std::fmt;

use super::flags::DirFlags;
use super::output::{Output, Verdict};
use crate::error::Result;
use crate::member::Kept;
use crate::member::disk::Disk;
use crate::text::size;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    dir: DirFlags,
    /// Go back although etcd has accepted writes since; only for a sole member
    #[arg(long)]
    discard_writes: bool,
}

pub fn undo(args: &Args, output: &Output) -> Result<Verdict> {
    output.print(&crate::migration::undo::undo(&args.dir.layout()?, args.discard_writes, Disk::default())?)
}

#[derive(serde::Serialize)]
struct Cleaned {
    deleted: bool,
    bytes_freed: u64,
}

impl fmt::Display for Cleaned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.deleted {
            true => write!(f, "Deleted the kept original ({}).", size(self.bytes_freed)),
            false => write!(f, "Nothing to do: no original is kept."),
        }
    }
}

pub fn clean(dir: &DirFlags, output: &Output) -> Result<Verdict> {
    let freed = Kept::delete(&Disk::default(), &dir.layout()?)?;
    output.print(&Cleaned { deleted: freed.is_some(), bytes_freed: freed.unwrap_or(0) })
}
