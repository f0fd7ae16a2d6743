//! Where the files of a data directory are.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::error::{Error, IoContext, Result};
use crate::format::snap::SnapName;
use crate::format::wal::SegmentName;
use crate::text::shell_word;
use crate::version::Minor;

pub(super) const VERSION_FILE: &str = "version.txt";
pub(super) const DB: &str = "db";
/// migrate's own directory.
pub(super) const WORK: &str = "migrate";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub root: PathBuf,
    pub snap: PathBuf,
    pub wal: PathBuf,
}

/// The names in a directory, sorted; none if it does not exist. etcd's own are all UTF-8.
pub(super) fn names_in(dir: &Path) -> Result<Vec<String>> {
    let entries = match std::fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<std::io::Result<Vec<_>>>).cannot("list", dir)?,
    };
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

impl Layout {
    pub fn new(root: &Path, wal_dir: Option<&Path>) -> Self {
        let wal = wal_dir.map_or_else(|| root.join("member/wal"), Path::to_owned);
        Self { root: root.into(), snap: root.join("member/snap"), wal }
    }

    pub fn db(&self) -> PathBuf {
        self.snap.join(DB)
    }

    pub fn version_file(&self) -> PathBuf {
        self.root.join(VERSION_FILE)
    }

    pub(super) fn work(&self) -> PathBuf {
        self.root.join(WORK)
    }

    /// The flags that name this directory, for a command in a hint.
    pub fn flags(&self) -> String {
        let data = format!("--data-dir {}", shell_word(&self.root));
        if *self == Self::new(&self.root, None) { data } else { format!("{data} --wal-dir {}", shell_word(&self.wal)) }
    }

    /// Oldest first.
    pub fn segments(&self) -> Result<Vec<SegmentName>> {
        Ok(names_in(&self.wal)?.iter().filter_map(|name| SegmentName::parse(name)).collect())
    }

    /// Oldest first.
    pub fn snaps(&self) -> Result<Vec<SnapName>> {
        Ok(names_in(&self.snap)?.iter().filter_map(|name| SnapName::parse(name)).collect())
    }

    /// Whether a member lives here. Refuses what is left of one, on which etcd would start afresh.
    pub fn has_member(&self) -> Result<bool> {
        if !self.segments()?.is_empty() {
            return Ok(true);
        }
        let root = self.root.display();
        for inside in ["snap", "wal"] {
            if names_in(&self.root.join(inside))?.iter().any(|name| name == DB || SegmentName::parse(name).is_some()) {
                return Err(Error::refused(format!(
                    "{root} looks like the `member` directory, not the data directory"
                ))
                .hint("name the directory that etcd has as its --data-dir, which holds `member`"));
            }
        }
        let holds_member = |name: &String| self.root.join(name).join("member/snap").is_dir();
        if let Some(name) =
            names_in(&self.root)?.into_iter().find(holds_member).filter(|_| !self.root.join("member").exists())
        {
            return Err(Error::refused(format!("{root} holds no etcd data itself, but its folder {name} does"))
                .hint("name the directory that etcd has as its --data-dir, which holds `member`"));
        }
        if !Self::new(&self.root, None).segments()?.is_empty() {
            return Err(Error::refused(format!("{} holds no WAL, but {root}/member/wal does", self.wal.display()))
                .hint("leave out --wal-dir, and unset ETCD_WAL_DIR"));
        }
        // A first start that failed early leaves a db that has applied nothing.
        let used_db = || {
            super::Db::open(&self.db()).map_or(true, |db| db.consistent_index > 0 || db.backend.history.revision > 1)
        };
        if !self.snaps()?.is_empty() || self.db().exists() && used_db() {
            return Err(Error::refused(format!("{root} has a member's data, but {} holds no WAL", self.wal.display()))
                .note("Without it the member's id and its latest writes are unknown.")
                .hint("if etcd runs with --wal-dir, pass the same --wal-dir or set ETCD_WAL_DIR")
                .hint(format!(
                    "if the WAL is lost, `migrate snapshot restore` makes a new member from {root}/member/snap/db"
                )));
        }
        Ok(false)
    }

    /// The cluster version as the db has it, found without reading the WAL.
    pub fn db_cluster_version(&self) -> Result<Option<Minor>> {
        super::backend::cluster_version(&self.db())
    }
}
