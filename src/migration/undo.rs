//! Puts a kept original back, unless that would lose writes or break the member's promises to its peers.

use std::fmt;

use crate::error::{Error, Result};
use crate::format::request::Request;
use crate::member::disk::Disk;
use crate::member::log::Log;
use crate::member::{DataDir, Kept, Layout, Member, Original, Replay, VersionFile};
use crate::text::count;
use crate::version::{Minor, Storage};

#[derive(Debug, serde::Serialize)]
pub struct Undone {
    /// The version that the directory is back at, or `None` if there was nothing to undo.
    pub version: Option<Minor>,
    pub discarded_writes: u64,
}

pub fn undo(layout: &Layout, discard_writes: bool, disk: Disk) -> Result<Undone> {
    let no_original = || {
        Error::refused(format!("no original is kept in {}", layout.root.display()))
            .note("A migration that needs no rewrite keeps none, and `undo` and `clean` use one up.")
            .hint(format!("`migrate {} --target-version VERSION` goes back to any version", layout.flags()))
    };
    if !layout.root.exists() {
        return Err(no_original());
    }
    let interrupted = !DataDir::is_settled(layout)?;
    let mut dir = DataDir::lock(layout, disk)?;
    let Some(kept) = Kept::find(layout)?.filter(|kept| !kept.discarded) else {
        // Finishing an interrupted undo, or clearing an interrupted migration, has brought the original back.
        return if interrupted { Ok(Undone { version: None, discarded_writes: 0 }) } else { Err(no_original()) };
    };

    let original_layout = Kept::layout(layout);
    let original = Member::load(&original_layout, Replay::Committed)?;
    super::check_rows(&original)?;
    let present = dir.load(Replay::WholeLog)?;
    let storage = match (VersionFile::read(&original_layout)?, original.stores_in_use()) {
        (Some(recorded), _) => recorded.storage,
        (None, (true, false)) => Storage::Etcd2,
        (None, _) => Storage::Etcd3,
    };
    let writes = writes_since(layout, &kept, &present)?;
    let raft = &present.raft;
    let moved_on = (raft.state.term, raft.state.vote, raft.last().1) != (kept.term, kept.vote, kept.last_index);
    let rollback = format!("migrate {} --target-version {} --target-storage {storage}", layout.flags(), kept.version);

    if present.id.0 != kept.member_id {
        return Err(Error::refused("the directory now holds another member than the one that was migrated")
            .hint(format!("`migrate clean {}` deletes the original", layout.flags())));
    }
    if !kept.sole && kept.last_index > original.raft.last().1 {
        return Err(Error::refused("this member was converted together with its whole cluster")
            .note("A peer that stayed converted would outvote the old logs, and erase what they had taken since.")
            .hint(format!("`migrate cluster convert --target-version {}` takes them all back", kept.version)));
    }
    if moved_on && !(kept.sole && present.origin.sole) {
        return Err(Error::refused("this is one member of several, and it has run since the migration")
            .note(format!(
                "It has taken {}; with its old log it could vote twice or lose them.",
                count(writes, "write")
            ))
            .hint(format!("while the cluster is still at {}, `{rollback}` goes back", kept.version))
            .hint("after that, `migrate cluster apply` or `migrate cluster convert` takes the whole cluster back"));
    }
    if writes > 0 && !discard_writes {
        return Err(Error::refused(format!("etcd has accepted {} since the migration", count(writes, "write")))
            .hint(format!("`{rollback}` goes back and keeps them"))
            .hint("--discard-writes puts the original back all the same"));
    }
    dir.restore_original(&present, if writes > 0 { Original::Keep } else { Original::Delete })?;
    Ok(Undone { version: Some(kept.version), discarded_writes: writes })
}

/// Counts clients' requests in the log. Where etcd has purged the start of that, the revisions give a floor.
fn writes_since(layout: &Layout, kept: &Kept, present: &Member) -> Result<u64> {
    let writes = std::sync::atomic::AtomicU64::new(0);
    let log = Log::read(layout, kept.last_index, |entry| {
        let is_write =
            entry.index > kept.last_index && Request::parse(&entry.to_entry()).is_none_or(|r| r.is_client_write());
        writes.fetch_add(is_write.into(), std::sync::atomic::Ordering::Relaxed);
        false
    })?;
    let unseen = log.check_whole_after(kept.last_index).is_err();
    Ok(writes.into_inner().max(present.v3.history.revision.abs_diff(kept.revision)).max(unseen.into()))
}

impl fmt::Display for Undone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version {
            Some(version) => writeln!(f, "Put the original back: the directory holds etcd {version} data again.")?,
            None => writeln!(f, "Cleared up after an interrupted run: the directory holds the original data.")?,
        }
        if self.discarded_writes > 0 {
            let writes = count(self.discarded_writes, "write");
            writeln!(f, "The data with the {writes} is set aside in migrate/original until `migrate clean`.")?;
        }
        Ok(())
    }
}
