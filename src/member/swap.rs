//! Replaces a directory's files with staged ones, behind the fence, so that a rerun can finish from any point.
//!
//! ```text
//! migrate/staging/     the new files, laid out as a data directory
//! migrate/outgoing/    hard links to the old files, likewise
//! migrate/journal.json once this exists the swap only goes forward; before, it is simply abandoned
//! migrate/original/    `outgoing`, after the swap
//! ```
//!
//! Files are moved, not directories. `member/snap` and the WAL directory may each be a mount point or a symlink, and
//! at no moment is the WAL directory empty, which etcd would take for a new member. One of them that is on another
//! file system has a `migrate` directory of its own.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{Disk, Ownership};
use super::layout::{DB, Layout, VERSION_FILE, WORK, names_in};
use crate::error::{Error, IoContext, Result};
use crate::text::shell_word;

pub const STAGING: &str = "staging";
pub const OUTGOING: &str = "outgoing";
pub const ORIGINAL: &str = "original";
const JOURNAL: &str = "journal.json";
/// Of the journal and of the record beside a kept original.
pub const FORMAT: u32 = 1;

/// A directory whose files are swapped.
struct Area {
    live: PathBuf,
    /// The work directory that serves it, and its own place in a tree there.
    work: PathBuf,
    relative: &'static str,
    is_etcd_file: fn(&str) -> bool,
}

impl Area {
    fn in_tree(&self, tree: &str) -> PathBuf {
        self.work.join(tree).join(self.relative)
    }

    /// Anything else that an operator has put there is left alone.
    fn files(&self, dir: &Path) -> Result<Vec<String>> {
        Ok(names_in(dir)?.into_iter().filter(|name| (self.is_etcd_file)(name) && !dir.join(name).is_dir()).collect())
    }
}

fn areas(layout: &Layout) -> [Area; 3] {
    let real = |path: &Path| Some((path.canonicalize().ok()?, path.metadata().ok()?.dev()));
    let area = |live: &Path, relative, is_etcd_file| {
        let nearest = live.ancestors().find_map(real);
        let near = nearest.zip(real(&layout.root)).is_some_and(|((dir, device), (root, root_device))| {
            device == root_device && dir.starts_with(&root) && !is_mounted_within(&dir, &root)
        });
        let work = if near || live == layout.root { layout.work() } else { live.join(WORK) };
        Area { live: live.into(), work, relative, is_etcd_file }
    };
    [
        area(&layout.snap, "member/snap", |name| {
            [".snap", ".snap.db", ".broken"].iter().any(|end| name.ends_with(end))
                || ["tmp", "db.tmp"].iter().any(|start| name.starts_with(start))
                || name == DB
        }),
        area(&layout.wal, "member/wal", |name| [".wal", ".tmp", ".broken"].iter().any(|end| name.ends_with(end))),
        area(&layout.root, "", |name| name == VERSION_FILE),
    ]
}

/// A bind mount shares its device with the directory around it, yet no file can be moved between the two. The kernel
/// says so before it looks for the file, so nothing is touched.
fn is_mounted_within(dir: &Path, root: &Path) -> bool {
    std::fs::rename(dir.join("."), root.join("."))
        .is_err_and(|error| error.kind() == std::io::ErrorKind::CrossesDevices)
}

/// One of the trees in the work directories, as a data directory.
pub fn tree(layout: &Layout, name: &str) -> Layout {
    let [snap, wal, _] = areas(layout).map(|area| area.in_tree(name));
    Layout { root: layout.work().join(name), snap, wal }
}

#[derive(Serialize, Deserialize)]
struct Journal {
    format: u32,
    /// For the hint to an operator who forgets `--wal-dir`.
    wal_dir: PathBuf,
    /// For each area, the files that it ends up with.
    incoming: [Vec<String>; 3],
    keep_original: bool,
}

pub fn is_half_done(layout: &Layout) -> bool {
    layout.work().join(JOURNAL).exists()
}

pub fn check_not_half_done(layout: &Layout) -> Result<()> {
    if is_half_done(layout) {
        return Err(Error::refused(format!(
            "the files of {} are in the middle of being swapped",
            layout.root.display()
        ))
        .hint("if no migrate is running on it, run the interrupted command again: it finishes the job"));
    }
    Ok(())
}

/// Reads a file of ours, and refuses one that a later release wrote.
pub fn read_record<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let bytes = std::fs::read(path).cannot("read", path)?;
    let unreadable = |error| Error::failed(format!("cannot read {}: {error}", path.display()));
    if serde_json::from_slice::<Versioned>(&bytes).map_err(unreadable)?.format > FORMAT {
        return Err(
            Error::refused(format!("{} was written by a later migrate", path.display())).hint("use that release")
        );
    }
    serde_json::from_slice(&bytes).map_err(unreadable)
}

pub fn create_tree(disk: &Disk, layout: &Layout, name: &str, owner: Ownership) -> Result<Layout> {
    for area in areas(layout) {
        disk.create_dirs(&area.live, owner)?;
        disk.create_dirs(&area.in_tree(name), owner)?;
    }
    Ok(tree(layout, name))
}

/// Fills a new tree with hard links to the files of another, or to the live ones.
pub fn link_tree(disk: &Disk, layout: &Layout, from: Option<&str>, to: &str, owner: Ownership) -> Result<Layout> {
    let tree = create_tree(disk, layout, to, owner)?;
    for area in areas(layout) {
        let from = from.map_or(area.live.clone(), |from| area.in_tree(from));
        area.files(&from)?.iter().try_for_each(|name| disk.link(&from.join(name), &area.in_tree(to).join(name)))?;
    }
    Ok(tree)
}

/// The point of no return. The `staging` and `outgoing` trees must be complete, with their files synced.
pub fn commit(disk: &Disk, layout: &Layout, owner: Ownership, keep_original: bool) -> Result<()> {
    let wal_dir = layout.wal.to_string_lossy().into_owned().into();
    let mut journal = Journal { format: FORMAT, wal_dir, incoming: Default::default(), keep_original };
    for (area, incoming) in areas(layout).iter().zip(&mut journal.incoming) {
        *incoming = area.files(&area.in_tree(STAGING))?;
        disk.sync_dir(&area.in_tree(STAGING))?;
        disk.sync_dir(&area.in_tree(OUTGOING))?;
    }
    let json = serde_json::to_vec_pretty(&journal).expect("plain data");
    disk.replace(&layout.work().join(JOURNAL), owner.with_mode(0o600), &json)
}

/// Carries out the journal, if there is one, and clears away all that is not the kept original.
pub fn finish(disk: &Disk, layout: &Layout) -> Result<()> {
    let areas = areas(layout);
    if is_half_done(layout) {
        let journal: Journal = read_record(&layout.work().join(JOURNAL))?;
        if areas.iter().any(|area| !area.in_tree(STAGING).exists() || !area.live.exists()) {
            return Err(Error::refused("an interrupted migration used another WAL directory than this one")
                .hint(format!("run it again with --wal-dir {}", shell_word(&journal.wal_dir))));
        }
        // A rerun may find the journal visible but not yet on disk.
        disk.sync_dir(&layout.work())?;
        for (area, incoming) in areas.iter().zip(&journal.incoming) {
            install(disk, area, incoming)?;
        }
        // The earlier original goes only now that this one is complete.
        for Area { work, .. } in areas.iter().filter(|area| area.work.join(OUTGOING).exists()) {
            disk.remove(&work.join(ORIGINAL))?;
            match journal.keep_original {
                true => disk.rename(&work.join(OUTGOING), &work.join(ORIGINAL))?,
                false => disk.remove(&work.join(OUTGOING))?,
            }
            disk.sync_dir(work)?;
        }
        disk.remove(&layout.work().join(JOURNAL))?;
    }
    if layout.work().exists() {
        // Were the journal to outlive the fence, a rerun would take files that etcd has made since for old ones.
        disk.sync_dir(&layout.work())?;
        disk.remove(&layout.work().join(JOURNAL).with_added_extension("tmp"))?;
    }
    [STAGING, OUTGOING].iter().try_for_each(|tree| remove_tree(disk, layout, tree))
}

fn install(disk: &Disk, area: &Area, incoming: &[String]) -> Result<()> {
    for name in incoming {
        let (staged, live) = (area.in_tree(STAGING).join(name), area.live.join(name));
        if staged.symlink_metadata().is_ok() {
            disk.rename(&staged, &live)?;
        } else if live.symlink_metadata().is_err() {
            return Err(Error::failed(format!("the staged file {} is gone", staged.display()))
                .hint(format!("the files from before the migration are in {}", area.work.join(OUTGOING).display())));
        }
    }
    for name in area.files(&area.live)?.iter().filter(|name| !incoming.contains(name)) {
        disk.remove(&area.live.join(name))?;
    }
    disk.sync_dir(&area.live)
}

pub fn remove_tree(disk: &Disk, layout: &Layout, tree: &str) -> Result<()> {
    areas(layout).iter().try_for_each(|area| disk.remove(&area.work.join(tree)))
}

pub fn remove_empty_work_dirs(disk: &Disk, layout: &Layout) -> Result<()> {
    areas(layout).iter().try_for_each(|area| disk.remove_if_empty(&area.work))
}

/// Whether an interrupted run has left anything in the work directory.
pub fn has_leftovers(layout: &Layout) -> Result<bool> {
    Ok(layout.work().exists() && names_in(&layout.work())? != [ORIGINAL])
}
