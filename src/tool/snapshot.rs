//! Writes snapshot files, each verified before it gets its name.

use std::fmt::{self, Display};
use std::fs::File;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::error::{Error, IoContext, Result};
use crate::format::bolt::Bolt;
use crate::format::trailer::sha256;
pub use crate::format::trailer::{check_trailer, has_trailer};
use crate::member::disk::{Disk, NewFile, Ownership, parent_of};
use crate::member::{Member, write};
use crate::text::size;
use crate::version::Minor;

#[derive(Debug, Serialize)]
pub struct Saved {
    pub file: PathBuf,
    pub version: Minor,
    pub revision: i64,
    pub bytes: u64,
}

impl Display for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, version, revision, bytes } = self;
        write!(f, "Saved and verified {}: etcd {version} at revision {revision}, {}.", file.display(), size(*bytes))
    }
}

/// Writes the member's v3 data as a snapshot of etcd `version`, and compares it before it gets its name.
pub fn write(member: &Member, version: Minor, path: &Path) -> Result<Saved> {
    let mut part = Part::create(path)?;
    let written = write::db(member, version, &mut part.file)?;
    let (digest, compared) = std::thread::scope(|scope| {
        let digest = scope.spawn(|| File::open(&part.path).and_then(|mut db| sha256(&mut db, written.bytes)));
        let compared =
            Member::load_snapshot(&part.path).and_then(|read| write::compare_db(member, &read, written.digest));
        (digest.join().expect("hashing does not panic"), compared)
    });
    part.file.append(digest.cannot("read", &part.path)?.as_ref())?;
    part.finish(|_| compared)
}

/// A snapshot that does not have its name yet. Dropping it deletes it.
pub(super) struct Part {
    pub file: NewFile,
    pub path: PathBuf,
    destination: PathBuf,
    /// Tells a second run that this file is not the leftover of a killed one.
    _lock: File,
}

impl Part {
    pub fn create(destination: &Path) -> Result<Self> {
        let is_snapshot = || has_trailer(destination).unwrap_or(false) && Bolt::open(destination).is_ok();
        let replaceable = |old: &std::fs::Metadata| old.is_file() && (old.len() == 0 || is_snapshot());
        if destination.metadata().is_ok_and(|old| !replaceable(&old)) {
            return Err(Error::refused(format!("{} exists and is not a snapshot", destination.display()))
                .hint("name a new file, or an earlier snapshot to replace"));
        }
        let (disk, path) = (Disk::default(), destination.with_added_extension("part"));
        let busy = || Error::refused(format!("another migrate is saving {}", destination.display()));
        if let Ok(earlier) = File::open(&path) {
            earlier.try_lock().map_err(|_| busy())?;
            std::fs::remove_file(&path).cannot("remove", &path)?;
        }
        let file = disk.create(&path, Ownership::ours(0o600))?;
        let lock = File::open(&path).cannot("open", &path)?;
        lock.try_lock().map_err(|_| busy())?;
        Ok(Self { file, path, destination: destination.into(), _lock: lock })
    }

    /// Syncs the file, loads it for `verify`, and only then gives it its name.
    pub fn finish(mut self, verify: impl FnOnce(&Member) -> Result<()>) -> Result<Saved> {
        self.file.sync()?;
        let read = Member::load_snapshot(&self.path)?;
        verify(&read)?;
        let bytes = self.path.metadata().cannot("examine", &self.path)?.len();
        let disk = Disk::default();
        disk.rename(&self.path, &self.destination)?;
        disk.sync_dir(parent_of(&self.destination))?;
        let (version, revision) = (read.origin.version, read.v3.history.revision);
        Ok(Saved { file: self.destination.clone(), version, revision, bytes })
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        // After `finish` there is nothing to remove.
        let _ = std::fs::remove_file(&self.path);
    }
}
