//! The original that a rewrite keeps, and the record by which `undo` tells whether the member has moved on.

use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::disk::{Disk, Ownership};
use super::layout::{Layout, names_in};
use super::{Member, lock, swap};
use crate::error::Result;
use crate::version::Minor;

const RECORD: &str = "kept.json";

/// The state of the member just after the swap that set the original aside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    format: u32,
    /// The original's version.
    pub version: Minor,
    /// Set when these files are not an original, but what an `undo` discarded.
    pub discarded: bool,
    pub sole: bool,
    pub member_id: u64,
    pub term: u64,
    pub vote: u64,
    pub last_index: u64,
    pub revision: i64,
}

impl Kept {
    pub(super) fn after(member: &Member) -> Self {
        Self {
            format: swap::FORMAT,
            version: member.origin.version,
            discarded: false,
            sole: member.origin.sole,
            member_id: member.id.0,
            term: member.raft.state.term,
            vote: member.raft.state.vote,
            last_index: member.raft.last().1,
            revision: member.v3.history.revision,
        }
    }

    pub(super) fn write(&self, disk: &Disk, tree: &Layout, owner: Ownership) -> Result<()> {
        disk.write(&tree.root.join(RECORD), owner, &[serde_json::to_vec_pretty(self).expect("plain data")])
    }

    pub fn find(layout: &Layout) -> Result<Option<Self>> {
        let record = Self::layout(layout).root.join(RECORD);
        record.exists().then(|| swap::read_record(&record)).transpose()
    }

    /// Where the original is, if there is one. It can be read like any data directory.
    pub fn layout(layout: &Layout) -> Layout {
        swap::tree(layout, swap::ORIGINAL)
    }

    /// The disk space that deleting it would free.
    pub fn bytes(layout: &Layout) -> Result<u64> {
        let original = Self::layout(layout);
        let mut bytes = 0;
        for dir in [&original.snap, &original.wal] {
            let files = names_in(dir)?.into_iter().filter_map(|name| dir.join(name).metadata().ok());
            bytes += files.map(|file| file.blocks() * 512).sum::<u64>();
        }
        Ok(bytes)
    }

    /// Deletes it, also beside a running etcd. Returns the space freed, or `None` if nothing was kept.
    pub fn delete(disk: &Disk, layout: &Layout) -> Result<Option<u64>> {
        let _only_us = lock::directory(&layout.root)?;
        swap::check_not_half_done(layout)?;
        // Without the right --wal-dir, the original's WAL would stay behind unnoticed.
        layout.has_member()?;
        let original = Self::layout(layout);
        let bytes = original.root.exists().then(|| Self::bytes(layout)).transpose()?;
        if bytes.is_some() {
            // First, so that what an interruption leaves can never be put back.
            disk.remove(&original.root.join(RECORD))?;
            disk.sync_dir(&original.root)?;
        }
        swap::remove_tree(disk, layout, swap::ORIGINAL)?;
        swap::remove_empty_work_dirs(disk, layout)?;
        Ok(bytes)
    }
}
