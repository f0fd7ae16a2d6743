//! `migrate steps --data-dir`.

use std::path::Path;

use super::{Command, Outcome, Work};
use crate::error::{Error, Kind, Result};
use crate::member::disk::Disk;
use crate::member::{DataDir, Layout, Member, Original, Replay, VersionFile};
use crate::site::{Ledger, Steps, needs_etcd3};
use crate::version::{Feature, Storage};

pub fn run(command: &Command, steps: &Steps, path: &Path, wal_dir: Option<&Path>) -> Result<Outcome> {
    let layout = Layout::new(path, wal_dir);
    if command.only_reads() {
        return Member::read(path, wal_dir, Replay::Committed, |mut member| {
            perform(command, steps, &layout, &mut member)
        });
    }
    if path.is_file() {
        return Err(Error::refused(format!("{} is a file, and steps change only a data directory", path.display()))
            .hint("restore the snapshot first, with `migrate snapshot restore`"));
    } else if !layout.has_member()? {
        return Err(Error::refused(format!("{} holds no etcd data", path.display())));
    }
    let mut dir = DataDir::lock(&layout, Disk::default())?;
    let mut member = dir.load(Replay::Safe)?;
    let revision = member.v3.history.revision;
    let outcome = perform(command, steps, &layout, &mut member)
        .map_err(|error| if error.kind == Kind::Refused { error } else { error.note("Nothing was changed.") })?;
    if member.v3.history.revision != revision {
        dir.rewrite(&mut member, Original::Keep)?;
        tracing::info!("The original is kept: `migrate undo` puts it back, `migrate clean` deletes it.");
    }
    Ok(outcome)
}

fn perform(command: &Command, steps: &Steps, layout: &Layout, member: &mut Member) -> Result<Outcome> {
    let recorded = if layout.root.is_dir() { VersionFile::read(layout)? } else { None };
    let recorded = recorded.filter(|recorded| recorded.fits(member.origin.version));
    let version = recorded.as_ref().map_or(member.origin.version, VersionFile::minor);
    let is_etcd2 = !version.has(Feature::Db) || recorded.is_some_and(|recorded| recorded.storage == Storage::Etcd2);
    let mut ledger = Ledger::read(member)?;
    Ok(match command.work(steps, &ledger, version)? {
        Work::Show(status) => Outcome::Status(status),
        Work::Run(due) if due.is_empty() => Outcome::Ran { dry_run: false, steps: Vec::new() },
        _ if is_etcd2 => return Err(needs_etcd3()),
        Work::Rehearse(due) => Outcome::Ran { dry_run: true, steps: steps.run(member, &ledger, &due, None)? },
        _ if !member.origin.sole => {
            return Err(Error::refused("this is one member of several, and its keys would differ from its peers'")
                .hint("run the same command on the running cluster, with --endpoints in place of --data-dir"));
        }
        Work::Run(due) => Outcome::Ran { dry_run: false, steps: steps.run(member, &ledger, &due, Some(&layout.root))? },
        Work::Record(name, record) => {
            let forgotten = record.is_none();
            ledger.write(member, name, record.map(|record| *record));
            Outcome::Recorded { step: name.into(), forgotten }
        }
    })
}
