//! The audit and the rewrite of a data directory, with everything else that lies in it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::census::is_protected;
use super::keyring::Keyring;
use super::residue::{Place, Residue, Search};
use super::{Rewritten, Status, offline};
use crate::error::{Error, IoContext, Result};
use crate::kubernetes::resource::{DataPrefix, Resource};
use crate::member::disk::Disk;
use crate::member::{DataDir, Kept, Layout, Member, Original, Replay};
use crate::text::{count, printable};

const WHOLE: Option<std::ops::Range<u64>> = Some(0..u64::MAX);

/// `path` is a data directory or a snapshot file.
pub fn status(path: &Path, wal_dir: Option<&Path>, prefix: &DataPrefix, keyring: Option<&Keyring>) -> Result<Status> {
    let layout = path.is_dir().then(|| Layout::new(path, wal_dir));
    Member::read(path, wal_dir, Replay::Committed, |member| {
        let census = offline::census(&member, prefix, keyring)?;
        let protected = census.protected.clone();
        let is_protected = |resource: Resource| {
            is_protected(resource, keyring) || protected.contains(&printable(resource.to_string()))
        };
        let mut status = Status::new(census, prefix, keyring)?;
        match residue(&member, layout.as_ref(), &Search { prefix, is_protected: &is_protected }) {
            Ok(places) => status.residue = Some(places),
            Err(error) if layout.as_ref().is_some_and(DataDir::is_in_use) => {
                status
                    .warnings
                    .push(format!("the running etcd changed its files during the search: {}", error.message));
            }
            Err(error) => return Err(error),
        }
        if !member.raft.tail.is_empty() {
            let entries = count(member.raft.tail.len(), "entry");
            status.warnings.push(format!("not counted, for not being known as committed: the log's last {entries}"));
        }
        Ok(status)
    })
}

fn residue(member: &Member, layout: Option<&Layout>, search: &Search) -> Result<Vec<Residue>> {
    let db = member.origin.db.as_ref();
    let in_db = |db: &crate::format::bolt::Bolt| search.file(&db.path, db.check_pages()?.unused, Place::FreePages);
    let free_pages = db.map_or(Ok(Residue::new(Place::FreePages)), |db| in_db(db))?;
    let Some(layout) = layout else { return Ok(vec![free_pages]) };

    let kept = Kept::layout(layout);
    let mut places = [Place::Wal, Place::KeptOriginal, Place::OtherFiles].map(Residue::new);
    let mut seen: BTreeSet<_> = db.map(|db| real(&db.path)).into_iter().collect::<Result<_>>()?;
    // The original may lie inside the WAL directory, which may lie inside the root.
    let folders =
        [(1, vec![&kept.root, &kept.snap, &kept.wal]), (0, vec![&layout.wal]), (2, vec![&layout.root, &layout.snap])];
    for (n, folders) in folders {
        for file in files_under(&folders)?.into_iter().filter(|file| seen.insert(file.clone())) {
            let found = search.file(&file, WHOLE, places[n].place)?;
            places[n].merge(found);
        }
    }
    Ok(std::iter::once(free_pages).chain(places).collect())
}

fn real(path: &Path) -> Result<PathBuf> {
    path.canonicalize().cannot("resolve", path)
}

/// The regular files. The folders themselves may be symbolic links or missing; links inside them are not followed.
fn files_under(folders: &[&PathBuf]) -> Result<BTreeSet<PathBuf>> {
    let mut pending = folders.iter().filter(|dir| dir.exists()).map(|dir| real(dir)).collect::<Result<Vec<_>>>()?;
    let mut files = BTreeSet::new();
    while let Some(folder) = pending.pop() {
        for entry in std::fs::read_dir(&folder).cannot("list", &folder)? {
            let entry = entry.cannot("list", &folder)?;
            let kind = entry.file_type().cannot("examine", &entry.path())?;
            // A mount point's `lost+found` is closed to all but root.
            if kind.is_dir() && entry.file_name() != "lost+found" {
                pending.push(entry.path());
            } else if kind.is_file() {
                files.insert(entry.path());
            }
        }
    }
    Ok(files)
}

/// Rewrites a stopped sole member and keeps no original.
pub fn rewrite(layout: &Layout, keyring: &Keyring, all: bool) -> Result<Rewritten> {
    if !layout.root.exists() {
        return Err(Error::refused(format!("{} does not exist", layout.root.display())));
    }
    let mut dir = DataDir::lock(layout, Disk::default())?;
    let mut member = dir.load(Replay::Safe)?;
    if !member.origin.sole {
        let members = count(member.origin.membership.members.len(), "member");
        return Err(Error::refused(format!(
            "{} is one of {members}, which must hold identical bytes",
            layout.root.display()
        ))
        .hint("rewrite the running cluster with --endpoints")
        .hint("or stop every member and run `migrate cluster convert --rekey --encryption-config`"));
    }
    let tally = offline::rewrite_with(&mut member, keyring, all)?;
    dir.rewrite(&mut member, Original::Delete)?;
    let mut result = tally.finish();
    result.leftovers = leftovers(layout, keyring).map_err(|error| error.note("The rewrite itself is complete."))?;
    Ok(result)
}

/// The files that are not etcd's, and so were not replaced, and that hold plaintext or values under an old key.
fn leftovers(layout: &Layout, keyring: &Keyring) -> Result<Vec<String>> {
    let search = Search { prefix: keyring.prefix(), is_protected: &|resource| keyring.encrypts(resource) };
    let prefixes = keyring.rules().iter().map(|rule| &keyring.slots()[rule.slots[0]].prefix);
    let writers: BTreeSet<_> = prefixes.map(|prefix| super::label(prefix)).collect();
    let db = layout.db().canonicalize().ok();
    let mut leftovers = Vec::new();
    for file in files_under(&[&layout.root, &layout.snap, &layout.wal])?.iter().filter(|file| db.as_ref() != Some(file))
    {
        let found = search.file(file, WHOLE, Place::OtherFiles)?;
        if found.plaintext > 0 || found.encrypted.keys().any(|label| !writers.contains(label)) {
            leftovers.push(file.display().to_string());
        }
    }
    Ok(leftovers)
}
