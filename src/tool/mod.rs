//! Reading, comparing, compacting, saving and restoring data with no server.

pub mod analyze;
pub mod compact;
pub mod diff;
pub mod get;
pub mod hash;
pub mod inspect;
pub mod restore;
pub mod save;
pub mod snapshot;
pub mod wal;

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::format::raft::Entry;
use crate::format::request::Request;
use crate::member::{History, Layout, Member, Replay};
use crate::text::count;

/// What a reading command reads.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Source {
    /// A data directory or a snapshot file
    pub path: PathBuf,
    /// Where the WAL is, if etcd runs with --wal-dir
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    pub wal_dir: Option<PathBuf>,
    /// On a member of a cluster, also apply the last entries, which it does not know to be committed
    #[arg(long)]
    pub whole_log: bool,
}

impl Source {
    /// Beside a running etcd `read` may be called more than once.
    pub fn read<T>(&self, read: impl FnMut(Member) -> Result<T>) -> Result<T> {
        let replay = if self.whole_log { Replay::WholeLog } else { Replay::Committed };
        Member::read(&self.path, self.wal_dir.as_deref(), replay, read)
    }

    /// `None` for a snapshot.
    pub fn layout(&self) -> Option<Layout> {
        self.path.is_dir().then(|| Layout::new(&self.path, self.wal_dir.as_deref()))
    }
}

/// After a crash such entries may have been acknowledged, so their absence is never silent.
fn unapplied_tail(member: &Member) -> Option<String> {
    let is_write = |entry: &&Entry| Request::parse(entry).is_none_or(|request| request.is_client_write());
    let writes = member.raft.tail.iter().filter(is_write).count();
    let why = "that this member does not know to be committed; --whole-log applies them";
    (writes > 0).then(|| format!("the WAL ends in {} {why}", count(writes, "write")))
}

/// The revision to read at: `wanted`, if the history still has it, or else the current one.
fn readable_revision(history: &History, wanted: Option<i64>) -> Result<i64> {
    let (oldest, newest) = (history.compacted.unwrap_or(1), history.revision);
    let problem = match wanted.filter(|revision| *revision != 0) {
        None => return Ok(newest),
        Some(revision) if revision > newest => format!("revision {revision} is in the future"),
        Some(revision) if revision < oldest => format!("revision {revision} has been compacted"),
        Some(revision) => return Ok(revision),
    };
    Err(Error::refused(problem).hint(format!("this data holds revisions {oldest} to {newest}")))
}
