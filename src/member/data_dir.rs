//! A locked data directory, and the only ways to change one.

use std::path::Path;
use std::time::{Duration, Instant};

use super::disk::{Disk, Ownership, uncache};
use super::layout::Layout;
use super::swap::{ORIGINAL, OUTGOING, STAGING};
use super::write::{Owners, RaftFiles, Written};
use super::{Kept, Member, Replay, VersionFile, fence, lock, swap, write};
use crate::error::{Error, IoContext, Kind, Result};
use crate::parallel;
use crate::text::size;
use crate::version::{Feature, Minor};

/// An etcd that passed the place of the fence just before it rose needs this long, at most, to reach the locked WAL.
const STRAGGLER_TIME: Duration = Duration::from_millis(300);
/// How long such an etcd may hold the db's lock before it exits.
const STRAGGLER_EXIT: Duration = Duration::from_secs(5);
/// The size that etcd gives each file of its WAL.
const SEGMENT_BYTES: u64 = 64_000_000;
/// Beyond the new files: the journal, directories, and etcd's first writes.
const SPARE_BYTES: u64 = 1 << 20;

/// What becomes of the files that a swap replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Original {
    Keep,
    /// An original that was kept earlier goes too.
    Delete,
}

/// New files that are synced and compared, and not yet in place.
pub struct Staged {
    pub written: Written,
    record: Kept,
    /// Whether etcd would take the old db for current if it paired it with the new WAL.
    old_db_fits: bool,
}

/// Dropping it abandons whatever was staged and not committed.
pub struct DataDir {
    pub layout: Layout,
    disk: Disk,
    owners: Owners,
    locks: Vec<lock::Lock>,
    /// Set while there may be something to clear away.
    fenced_at: Option<Instant>,
    /// Whether taking the lock finished a swap that an earlier run had begun.
    pub resumed: bool,
}

impl DataDir {
    /// Locks the directory, creating it if needed, and finishes or clears what an interrupted run left.
    pub fn lock(layout: &Layout, disk: Disk) -> Result<Self> {
        Self::check_not_held(layout)?;
        let dir = Self::lock_even_if_held(layout, disk)?;
        Self::check_not_held(layout).map(|()| dir)
    }

    pub fn check_not_held(layout: &Layout) -> Result<()> {
        match Self::held_for(layout)? {
            Some(reason) => Err(Error::refused(format!("{} is fenced: {reason}", layout.root.display()))),
            None => Ok(()),
        }
    }

    /// The reason given to [`DataDir::hold`], while that fence stands.
    pub fn held_for(layout: &Layout) -> Result<Option<String>> {
        fence::held_for(layout)
    }

    /// Whether no run was interrupted here.
    pub fn is_settled(layout: &Layout) -> Result<bool> {
        Ok(!fence::is_up(layout)? && !swap::has_leftovers(layout)?)
    }

    /// Whether an etcd is running here.
    pub fn is_in_use(layout: &Layout) -> bool {
        lock::is_in_use(layout)
    }

    pub fn lock_even_if_held(layout: &Layout, disk: Disk) -> Result<Self> {
        if layout.root.exists() && !layout.root.is_dir() {
            return Err(Error::refused(format!("{} is a file, not a data directory", layout.root.display()))
                .hint("`migrate snapshot restore` makes a data directory from a snapshot"));
        }
        if !layout.root.exists() {
            disk.create_dirs(super::disk::parent_of(&layout.root), Ownership::ours(0o755))?;
            disk.create_dirs(&layout.root, Ownership::ours(0o700))?;
        }
        let mut locks = vec![lock::directory(&layout.root)?];
        locks.extend(lock::wal(layout)?);
        drop(lock::db(layout, Duration::ZERO)?);
        let resumed = swap::is_half_done(layout);
        if resumed && !fence::is_up(layout)? {
            return Err(Error::refused(format!(
                "the fence of {} was removed in the middle of a swap",
                layout.root.display()
            ))
            .note("Its files may be a mixture of old and new, and etcd may have run on them.")
            .hint(format!("the files from before the migration are in {}", layout.work().display())));
        }
        let owners = Owners::of(layout)?;
        let mut dir = Self { layout: layout.clone(), disk, owners, locks, fenced_at: None, resumed };
        if !Self::is_settled(layout)? {
            if resumed {
                tracing::info!("finishing the swap that an interrupted run began");
                // The new WAL is about to take the place of the locked one, if it has not already.
                dir.locks.extend(lock::wal(&swap::tree(layout, STAGING)).unwrap_or_default());
            }
            dir.settle()?;
            dir.owners = Owners::of(layout)?;
        }
        Ok(dir)
    }

    pub fn load(&self, replay: Replay) -> Result<Member> {
        Member::load(&self.layout, replay)
    }

    /// Changes nothing but `version.txt`.
    pub fn record_version(&self, version: &VersionFile) -> Result<()> {
        self.disk.replace(&self.layout.version_file(), self.owners.version_file, version.to_string().as_bytes())
    }

    /// Raises a fence that outlasts this process and every swap, until [`DataDir::release`].
    pub fn hold(&mut self, reason: &str) -> Result<()> {
        self.fence()?;
        fence::hold(&self.disk, &self.layout, self.owners.dir, reason)
    }

    pub fn release(&mut self) -> Result<()> {
        self.settle()?;
        fence::lower(&self.disk, &self.layout, self.owners.dir)?;
        swap::remove_empty_work_dirs(&self.disk, &self.layout)
    }

    fn fence(&mut self) -> Result<()> {
        self.fenced_at = Some(Instant::now());
        fence::raise(&self.disk, &self.layout, self.owners.dir)?;
        self.fenced_at = Some(Instant::now());
        Ok(())
    }

    /// Goes forward if a journal says so and back otherwise, then lowers a fence that is not held.
    fn settle(&mut self) -> Result<()> {
        self.fenced_at = None;
        swap::finish(&self.disk, &self.layout)?;
        if Self::held_for(&self.layout)?.is_none() {
            fence::lower(&self.disk, &self.layout, self.owners.dir)?;
        }
        swap::remove_empty_work_dirs(&self.disk, &self.layout)?;
        // Directories that were made for a member that never came.
        let member = self.layout.root.join("member");
        if self.layout.segments()?.is_empty() && !fence::is_up(&self.layout)? {
            [member.join("snap"), member.join("wal"), member]
                .iter()
                .try_for_each(|dir| self.disk.remove_if_empty(dir))?;
        }
        Ok(())
    }

    /// Replaces the directory's content with `member`, written for `version`.
    pub fn replace(&mut self, member: &mut Member, version: &VersionFile, original: Original) -> Result<Written> {
        self.replace_for(member, version.minor(), Some(version), original)
    }

    /// Like [`DataDir::replace`], for the version that the directory has now.
    pub fn rewrite(&mut self, member: &mut Member, original: Original) -> Result<Written> {
        let version = member.origin.version.supported()?;
        let recorded = VersionFile::read(&self.layout)?.filter(|recorded| recorded.fits(version));
        self.replace_for(member, recorded.as_ref().map_or(version, VersionFile::minor), recorded.as_ref(), original)
    }

    fn replace_for(
        &mut self,
        member: &mut Member,
        target: Minor,
        version: Option<&VersionFile>,
        original: Original,
    ) -> Result<Written> {
        if member.origin.sole && self.layout.db().exists() {
            // One index more, as if for an empty entry: etcd now rejects the old db as older than the snapshot.
            let raft = &mut member.raft;
            (raft.applied, raft.applied_term, raft.state.commit) =
                (raft.applied + 1, raft.state.term, raft.applied + 1);
        }
        // Nothing reads the old WAL again, and the new db can use its place in the page cache. Freeing more than
        // that only takes time.
        let mut segments = self.layout.segments()?;
        segments.truncate((member.v3.history.bytes() / SEGMENT_BYTES) as usize);
        parallel::for_each(&segments, |name| uncache(&self.layout.wal.join(name.to_string())));
        let staged = self.stage_for(member, target, version)?;
        let written = staged.written;
        self.commit(staged, original).map(|()| written)
    }

    /// Checks for space, raises the fence, writes `member` beside the live files and reads it back.
    pub fn stage(&mut self, member: &Member, version: &VersionFile) -> Result<Staged> {
        self.stage_for(member, version.minor(), Some(version))
    }

    fn stage_for(&mut self, member: &Member, target: Minor, version: Option<&VersionFile>) -> Result<Staged> {
        let raft = RaftFiles::encode(member, target)?;
        // The estimate errs on the high side and costs nothing; only if it does not fit is the true size worked out.
        if check_space(&self.layout, &raft, member.v3.history.bytes() * 9 / 8).is_err() {
            Self::space_needed(&self.layout, member, target)?;
        }
        let staged = self.fence().and_then(|()| {
            let staging = swap::create_tree(&self.disk, &self.layout, STAGING, self.owners.dir)?;
            if let Some(version) = version {
                self.disk.write(&staging.version_file(), self.owners.version_file, &[version.to_string()])?;
            }
            write::directory(&self.disk, member, target, raft, &staging, &self.owners)
        });
        let old_db_fits =
            self.layout.db().exists() && [0, member.raft.applied].contains(&member.origin.consistent_index);
        Ok(Staged { written: staged.map_err(|error| self.explain(error))?, record: Kept::after(member), old_db_fits })
    }

    /// The bytes that a rewrite takes and the bytes that are free. Refuses if it does not fit.
    pub fn space_needed(layout: &Layout, member: &Member, target: Minor) -> Result<(u64, u64)> {
        let db = if target.has(Feature::Db) { write::measure_db(member, target)?.bytes } else { 0 };
        let raft = RaftFiles::encode(member, target)?;
        check_space(layout, &raft, db).map(|free| (db + raft.bytes(), free))
    }

    pub fn commit(&mut self, staged: Staged, original: Original) -> Result<()> {
        self.swap(&staged.record, staged.old_db_fits, original).map_err(|error| self.explain(error))
    }

    /// Puts the kept original back. With `Original::Keep` the present files are set aside in its place.
    pub fn restore_original(&mut self, present: &Member, original: Original) -> Result<()> {
        let mut record = Kept::after(present);
        record.discarded = true;
        let restored = self.fence().and_then(|()| {
            swap::link_tree(&self.disk, &self.layout, Some(ORIGINAL), STAGING, self.owners.dir)?;
            self.swap(&record, true, original)
        });
        restored.map_err(|error| self.explain(error))
    }

    fn swap(&mut self, record: &Kept, old_db_fits: bool, original: Original) -> Result<()> {
        let had_member = !self.layout.segments()?.is_empty();
        let outgoing = swap::link_tree(&self.disk, &self.layout, None, OUTGOING, self.owners.dir)?;
        record.write(&self.disk, &outgoing, self.owners.wal)?;
        self.locks.extend(lock::wal(&swap::tree(&self.layout, STAGING))?);
        if old_db_fits {
            self.disk.wait(STRAGGLER_TIME.saturating_sub(self.fenced_at.expect("staging fences").elapsed()));
        }
        let _db = lock::db(&self.layout, STRAGGLER_EXIT)?;
        swap::commit(&self.disk, &self.layout, self.owners.dir, had_member && original == Original::Keep)?;
        tracing::debug!("committed; swapping");
        self.settle()
    }

    /// Backs out if that is still possible, and says what state the directory is in.
    fn explain(&mut self, mut error: Error) -> Error {
        let backed_out = self.fenced_at.is_some() && !swap::is_half_done(&self.layout) && self.settle().is_ok();
        if backed_out && error.kind != Kind::Failed {
            return error;
        }
        error.kind = Kind::Failed;
        self.fenced_at = None;
        if backed_out {
            return error.note("The data was not changed.");
        }
        error
            .note("No data is lost, but the directory may be fenced so that etcd will not start on it.")
            .hint("mend the cause and run the same command again: it finishes the job")
    }
}

impl Drop for DataDir {
    fn drop(&mut self) {
        if self.fenced_at.is_some()
            && let Err(error) = self.settle()
        {
            tracing::warn!("the next run will clear the staged files: {error}");
        }
    }
}

/// Returns the free space beside the db.
fn check_space(layout: &Layout, raft: &RaftFiles, db_bytes: u64) -> Result<u64> {
    let free = check_space_in(layout, &layout.snap, raft.bytes() + db_bytes)?;
    check_space_in(layout, &layout.wal, raft.wal.len() as u64).map(|_| free)
}

fn check_space_in(layout: &Layout, dir: &Path, needed: u64) -> Result<u64> {
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
    let stats = nix::sys::statvfs::statvfs(existing).map_err(std::io::Error::from).cannot("examine", existing)?;
    let free = stats.blocks_available().saturating_mul(stats.fragment_size());
    if free >= needed + SPARE_BYTES {
        return Ok(free);
    }
    let error = Error::refused(format!(
        "not enough space in {}: {} is needed and {} is free",
        existing.display(),
        size(needed + SPARE_BYTES),
        size(free)
    ));
    Err(match Kept::bytes(layout)? {
        0 => error.hint("free some space; the old files stay until the new ones are complete"),
        kept => error.hint(format!("`migrate clean {}` deletes an earlier original of {}", layout.flags(), size(kept))),
    })
}
