//! etcd's two kinds of lock, which do not see each other: `flock` on the db and on etcd 2's WAL, and an open file
//! description lock on a later WAL.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::layout::Layout;
use crate::error::{Error, IoContext, Result};

/// Released when dropped. Closing the file would not do: a child that is being started shares it until its `exec`.
pub struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        _ = self.0.unlock();
        _ = fcntl(&self.0, FcntlArg::F_OFD_SETLK(&libc::flock { l_type: libc::F_UNLCK as _, ..whole_file() }));
    }
}

fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

fn in_use(path: &Path) -> Error {
    Error::refused(format!("the data is in use: another process holds the lock on {}", path.display()))
        .hint("stop the etcd member that uses this directory, then run the same command again")
}

fn flock(file: &File, path: &Path) -> Result<bool> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(false),
        result => result.map(|()| true).map_err(io::Error::from).cannot("lock", path),
    }
}

/// Keeps any other `migrate` out. The directory itself is locked, so that a refusal leaves no file behind.
pub fn directory(root: &Path) -> Result<Lock> {
    let dir = File::open(root).cannot("open", root)?;
    let busy =
        || Error::refused(format!("another migrate is working on {}", root.display())).hint("wait for it to end");
    flock(&dir, root)?.then_some(Lock(dir)).ok_or_else(busy)
}

/// etcd locks every segment from its last snapshot on. In the middle of a swap the new one may sort first.
fn outer_segments(layout: &Layout) -> Result<Vec<PathBuf>> {
    let mut segments = layout.segments()?.into_iter();
    Ok([segments.next(), segments.next_back()]
        .into_iter()
        .flatten()
        .map(|name| layout.wal.join(name.to_string()))
        .collect())
}

/// While these are held, an etcd that gets as far as opening the WAL exits.
pub fn wal(layout: &Layout) -> Result<Vec<Lock>> {
    let lock = |path: &PathBuf| {
        let file = File::options().read(true).write(true).open(path).cannot("open", path)?;
        let taken = match fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file())) {
            Err(Errno::EAGAIN | Errno::EACCES) => false,
            result => result.map(|_| true).map_err(io::Error::from).cannot("lock", path)?,
        };
        if taken && flock(&file, path)? { Ok(Lock(file)) } else { Err(in_use(path)) }
    };
    outer_segments(layout)?.iter().map(lock).collect()
}

/// Locks the db, if there is one. An etcd waits for this lock rather than exiting, so hold it briefly.
pub fn db(layout: &Layout, patience: Duration) -> Result<Option<Lock>> {
    let (path, start) = (layout.db(), Instant::now());
    if !path.exists() {
        return Ok(None);
    }
    let file = File::open(&path).cannot("open", &path)?;
    while !flock(&file, &path)? {
        if start.elapsed() >= patience {
            return Err(in_use(&path));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(Some(Lock(file)))
}

/// Whether an etcd is running here. Needs no write access, and cannot disturb one that is starting, unless it is 2.x.
pub fn is_in_use(layout: &Layout) -> bool {
    let has_db = layout.db().exists();
    let locked = |path: &PathBuf| {
        let Ok(file) = File::open(path) else { return false };
        let mut probe = whole_file();
        let described = fcntl(&file, FcntlArg::F_OFD_GETLK(&mut probe)).is_ok();
        described && i32::from(probe.l_type) != libc::F_UNLCK
            || !has_db && matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
    };
    outer_segments(layout).unwrap_or_default().iter().any(locked)
}
