//! The fence: every etcd exits at once when a `proxy` directory stands beside `member`.
//!
//! Locks are not enough. An etcd that its supervisor restarts would wait for the old db's lock, and then pair the old
//! db with the new WAL.

use std::path::PathBuf;

use super::disk::{Disk, Ownership};
use super::layout::Layout;
use crate::error::{Error, IoContext, Result};

const NOTE: &str = "README.migrate";
const NOTE_TEXT: &str = "migrate put this directory here to keep etcd from starting while the data is being replaced.\n\
                         Do not remove it. Run the same migrate command again: it finishes the job.\n";
/// If this file is in the fence, a rerun does not lower it. It holds the reason.
const HELD: &str = "HELD";
/// Its name in the work directory, on its way up or down.
const ASIDE: &str = "fence";

fn path(layout: &Layout) -> PathBuf {
    layout.root.join("proxy")
}

/// Refuses a `proxy` that is not ours: that is the data of an etcd in proxy mode.
pub fn is_up(layout: &Layout) -> Result<bool> {
    let fence = path(layout);
    match (fence.exists(), fence.join(NOTE).exists()) {
        (true, false) => Err(Error::refused(format!("{} belongs to an etcd proxy, not to a member", fence.display()))
            .hint("a proxy holds no data; if this is meant to be a member, remove that directory")),
        (up, _) => Ok(up),
    }
}

/// Moved into place whole, so that it always says whose it is.
pub fn raise(disk: &Disk, layout: &Layout, owner: Ownership) -> Result<()> {
    if is_up(layout)? {
        return Ok(());
    }
    let prepared = layout.work().join(ASIDE);
    disk.create_dirs(&prepared, owner)?;
    disk.write(&prepared.join(NOTE), owner.with_mode(0o644), &[NOTE_TEXT])?;
    disk.sync_dir(&prepared)?;
    // With no `member` beside it, etcd would take the directory for a proxy's and start.
    disk.create_dirs(&layout.root.join("member"), owner)?;
    disk.rename(&prepared, &path(layout))?;
    disk.sync_dir(&layout.root)
}

/// Also clears what an interrupted `raise` or `lower` left.
pub fn lower(disk: &Disk, layout: &Layout, owner: Ownership) -> Result<()> {
    let aside = layout.work().join(ASIDE);
    disk.remove(&aside)?;
    if is_up(layout)? {
        disk.create_dirs(&layout.work(), owner)?;
        disk.rename(&path(layout), &aside)?;
        disk.sync_dir(&layout.root)?;
        disk.remove(&aside)?;
    }
    Ok(())
}

pub fn hold(disk: &Disk, layout: &Layout, owner: Ownership, reason: &str) -> Result<()> {
    disk.replace(&path(layout).join(HELD), owner.with_mode(0o644), reason.as_bytes())
}

pub fn held_for(layout: &Layout) -> Result<Option<String>> {
    let held = path(layout).join(HELD);
    held.exists().then(|| std::fs::read_to_string(&held).cannot("read", &held)).transpose()
}
