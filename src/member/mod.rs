//! A member's true state: loading it from etcd's files, and writing it back as a new directory.

mod backend;
mod by_key;
mod data_dir;
pub mod disk;
mod fence;
mod history;
mod kept;
mod layout;
mod load;
mod lock;
pub mod log;
mod membership;
mod origin;
mod replay;
mod swap;
mod version_file;
pub mod write;

use std::path::Path;

pub use backend::{Auth, Backend, Db};
pub use by_key::ByKey;
pub use data_dir::{DataDir, Original, Staged};
pub use history::{Batch, Changes, Compaction, History, Row, RowSource};
pub use kept::Kept;
pub use layout::Layout;
pub use load::Replay;
pub use membership::{Membership, Peer};
pub use origin::{Drift, Origin};
pub use version_file::VersionFile;

use crate::error::{Error, Result};
use crate::format::raft::{Entry, HardState, Id};
use crate::format::v2;

/// The key by which `cluster apply` keeps other rollers out. It is none of the cluster's data.
pub const ROLLER_LOCK: &str = "/etcd-migrate/roller";

/// Everything that a member holds. Only [`Backend::history`] is large, and it stays on disk.
#[derive(Clone)]
pub struct Member {
    /// Zero for a snapshot file, which records neither id.
    pub id: Id,
    pub cluster_id: Id,
    pub raft: Raft,
    pub membership: Membership,
    /// Without `/0`, which is in `membership`.
    pub v2: v2::Store,
    pub v3: Backend,
    /// What the files were like. Nothing in it is written.
    pub origin: Origin,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Raft {
    pub state: HardState,
    /// The last entry that the rest of the member reflects, and its term.
    pub applied: u64,
    pub applied_term: u64,
    /// Every entry after it.
    pub tail: Vec<Entry>,
}

impl Raft {
    /// The term and index of the last entry: of two logs, the one with the greater pair is the more advanced.
    pub fn last(&self) -> (u64, u64) {
        self.tail.last().map_or((self.applied_term, self.applied), |entry| (entry.term, entry.index))
    }
}

impl Member {
    /// Runs `read` on a data directory or a snapshot file, without locking it or needing write access.
    ///
    /// Beside a running etcd `read` may be called more than once, and the result is of one moment.
    pub fn read<T>(
        path: &Path,
        wal_dir: Option<&Path>,
        replay: Replay,
        mut read: impl FnMut(Self) -> Result<T>,
    ) -> Result<T> {
        const ATTEMPTS: usize = 8;
        if !path.is_dir() {
            return read(Self::load_snapshot(path)?);
        }
        let layout = Layout::new(path, wal_dir);
        let mut attempts = 0;
        loop {
            swap::check_not_half_done(&layout)?;
            let was_running = lock::is_in_use(&layout);
            let result = Self::load(&layout, replay).and_then(|member| {
                let origin = member.origin.clone();
                let result = read(member)?;
                origin.check_rows_stayed().map(|()| result)
            });
            attempts += 1;
            match result {
                Err(error) if error.kind == crate::error::Kind::Failed && (was_running || lock::is_in_use(&layout)) => {
                    if attempts == ATTEMPTS {
                        return Err(Error::refused(format!("{} kept changing while it was read", path.display()))
                            .note(format!("etcd is running on it. The last attempt ended with: {}", error.message))
                            .hint("try again, stop etcd, or read a snapshot from `migrate snapshot save`"));
                    }
                    std::thread::sleep(std::time::Duration::from_millis(30 << attempts.min(5)));
                }
                result => return result,
            }
        }
    }

    /// Which store holds data, as `(v2, v3)`.
    pub fn stores_in_use(&self) -> (bool, bool) {
        let has_children =
            |path: &[&[u8]]| self.v2.root.get(path).and_then(v2::Node::children).is_some_and(|c| !c.is_empty());
        let v2 =
            has_children(&[v2::KEYS]) || has_children(&[v2::AUTH, b"users"]) || has_children(&[v2::AUTH, b"roles"]);
        let v3 = &self.v3;
        let has_keys = match v3.history.revision {
            ..=1 => !v3.leases.is_empty(),
            _ => !(v2 && v3.history.holds_only(ROLLER_LOCK.as_bytes())),
        };
        (v2, has_keys || !v3.auth.users.is_empty() || !v3.auth.roles.is_empty())
    }
}
