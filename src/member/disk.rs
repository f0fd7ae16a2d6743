//! The one seam through which every write passes, so that tests can fail or lose any of them.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::error::{IoContext, Result};

/// How much is written before a sync of it begins, so that the final sync has little left to do.
const SYNC_BEHIND: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Create,
    SetOwner,
    Write,
    /// Of a file or a directory.
    Sync,
    Rename,
    Link,
    Remove,
}

/// Is told of each operation before it happens, and may fail it.
pub type Observer = dyn Fn(Operation, &Path) -> io::Result<()> + Send + Sync;

#[derive(Clone, Default)]
pub struct Disk(Option<Arc<Observer>>);

/// Owner, group and permission bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

impl Ownership {
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::from)
    }

    /// This process's own user and group.
    pub fn ours(mode: u32) -> Self {
        Self { uid: nix::unistd::geteuid().as_raw(), gid: nix::unistd::getegid().as_raw(), mode }
    }

    #[must_use]
    pub fn with_mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }
}

impl From<&Metadata> for Ownership {
    fn from(metadata: &Metadata) -> Self {
        Self { uid: metadata.uid(), gid: metadata.gid(), mode: metadata.mode() & 0o7777 }
    }
}

/// The directory that holds `path`, also when `path` is a bare name.
pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."))
}

/// Gives the memory that caches a file back to the system. Only a hint, so it cannot fail.
pub fn uncache(path: &Path) {
    if let Ok(file) = File::open(path) {
        let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
}

impl Disk {
    pub fn observed(observer: Arc<Observer>) -> Self {
        Self(Some(observer))
    }

    fn perform<T>(&self, operation: Operation, path: &Path, act: impl FnOnce() -> io::Result<T>) -> Result<T> {
        let verb = match operation {
            Operation::Create => "create",
            Operation::SetOwner => "set the owner and mode of",
            Operation::Write => "write",
            Operation::Sync => "sync",
            Operation::Rename => "move",
            Operation::Link => "make a hard link to",
            Operation::Remove => "remove",
        };
        self.0.as_ref().map_or(Ok(()), |observer| observer(operation, path)).and_then(|()| act()).cannot(verb, path)
    }

    fn set_ownership(&self, file: &File, path: &Path, wanted: Ownership) -> Result<()> {
        self.perform(Operation::SetOwner, path, || {
            let is = Ownership::from(&file.metadata()?);
            let differs = |wanted, is| (wanted != is).then_some(wanted);
            std::os::unix::fs::fchown(file, differs(wanted.uid, is.uid), differs(wanted.gid, is.gid))?;
            file.set_permissions(fs::Permissions::from_mode(wanted.mode))
        })
    }

    /// Creates the directory and any missing parents, durably.
    pub fn create_dirs(&self, path: &Path, ownership: Ownership) -> Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        self.create_dirs(parent_of(path), ownership)?;
        let dir = self.perform(Operation::Create, path, || {
            fs::DirBuilder::new().mode(0o700).create(path)?;
            File::options().read(true).custom_flags(nix::libc::O_NOFOLLOW).open(path)
        })?;
        self.set_ownership(&dir, path, ownership)?;
        self.sync_dir(parent_of(path))
    }

    /// Fails if the file exists.
    pub fn create(&self, path: &Path, ownership: Ownership) -> Result<NewFile> {
        let create = || File::options().write(true).create_new(true).mode(0o600).open(path);
        let file = self.perform(Operation::Create, path, create)?;
        self.set_ownership(&file, path, ownership)?;
        Ok(NewFile { disk: self.clone(), file: Arc::new(file), path: path.into(), end: 0, started: 0, behind: None })
    }

    /// Creates a file of these pieces and syncs it, though not its directory.
    pub fn write(&self, path: &Path, ownership: Ownership, pieces: &[impl AsRef<[u8]>]) -> Result<()> {
        let mut file = self.create(path, ownership)?;
        pieces.iter().try_for_each(|piece| file.append(piece.as_ref()))?;
        file.sync()
    }

    /// Gives `path` this content at one stroke, durably.
    pub fn replace(&self, path: &Path, ownership: Ownership, content: &[u8]) -> Result<()> {
        let temporary = path.with_added_extension("tmp");
        self.remove(&temporary)?;
        let written = self.write(&temporary, ownership, &[content]).and_then(|()| self.rename(&temporary, path));
        written.inspect_err(|_| _ = self.remove(&temporary))?;
        self.sync_dir(parent_of(path))
    }

    /// Lets other processes act. Under an observer there are none, so no time passes.
    pub fn wait(&self, time: std::time::Duration) {
        if self.0.is_none() {
            std::thread::sleep(time);
        }
    }

    pub fn sync_dir(&self, path: &Path) -> Result<()> {
        self.perform(Operation::Sync, path, || File::open(path)?.sync_all())
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.perform(Operation::Rename, from, || fs::rename(from, to))
    }

    pub fn link(&self, existing: &Path, new: &Path) -> Result<()> {
        self.perform(Operation::Link, existing, || fs::hard_link(existing, new))
    }

    /// Removes a file or a whole tree, if it is there.
    pub fn remove(&self, path: &Path) -> Result<()> {
        match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Ok(metadata) if metadata.is_dir() => self.perform(Operation::Remove, path, || fs::remove_dir_all(path)),
            _ => self.perform(Operation::Remove, path, || fs::remove_file(path)),
        }
    }

    pub fn remove_if_empty(&self, dir: &Path) -> Result<()> {
        if dir.is_symlink() || !dir.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            return Ok(());
        }
        self.perform(Operation::Remove, dir, || fs::remove_dir(dir))
    }
}

pub struct NewFile {
    disk: Disk,
    file: Arc<File>,
    path: PathBuf,
    end: u64,
    started: u64,
    behind: Option<SyncBehind>,
}

impl NewFile {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_at(self.end, bytes)
    }

    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.disk.perform(Operation::Write, &self.path, || self.file.write_all_at(bytes, offset))?;
        self.end = self.end.max(offset + bytes.len() as u64);
        if self.end - self.started >= SYNC_BEHIND {
            self.behind.get_or_insert_with(|| SyncBehind::start(self.file.clone())).nudge();
            self.started = self.end;
        }
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        self.disk.perform(Operation::Sync, &self.path, || {
            self.behind.take().map_or(Ok(()), SyncBehind::finish)?;
            self.file.sync_all()
        })
    }
}

/// Syncs a file while it is being written. Merely starting the writeback would leave the disk's own cache to the end.
struct SyncBehind {
    wake: mpsc::SyncSender<()>,
    thread: JoinHandle<io::Result<()>>,
}

impl SyncBehind {
    fn start(file: Arc<File>) -> Self {
        let (wake, woken) = mpsc::sync_channel(1);
        Self { wake, thread: std::thread::spawn(move || woken.iter().try_for_each(|()| file.sync_data())) }
    }

    /// Does nothing if a sync is already due, or one has failed.
    fn nudge(&self) {
        let _ = self.wake.try_send(());
    }

    /// The kernel reports a failed write to one sync only, so the last one may succeed after it.
    fn finish(self) -> io::Result<()> {
        drop(self.wake);
        self.thread.join().expect("a sync does not panic")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_that_failed_behind_the_writer_fails_the_last_one() {
        let dir = tempfile::tempdir().unwrap();
        let mut file = Disk::default().create(&dir.path().join("db"), Ownership::ours(0o600)).unwrap();
        let cannot_be_synced = File::from(std::os::fd::OwnedFd::from(io::pipe().unwrap().1));
        file.behind = Some(SyncBehind::start(Arc::new(cannot_be_synced)));
        file.append(&vec![0; SYNC_BEHIND as usize]).unwrap();
        assert!(file.sync().unwrap_err().message.starts_with("cannot sync"));
    }
}
