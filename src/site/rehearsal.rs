//! A step's run on a live cluster without the writing, which finds what would stop it while nothing has changed.

use std::collections::BTreeMap;

use tokio::task::block_in_place;

use super::ledger::{self, Ledger, Record};
use super::report::{Report, Targets, occupied};
use super::task::{Stored, Task};
use crate::error::{Error, Result};
use crate::online::{Edit, Entry, Fate, Range, Store, room};
use crate::text::printable;

/// How much of a rehearsal's edits is kept for the real run. Past that, the keys are read and shown again.
const KEPT_BYTES: usize = 64 << 20;

pub struct Rehearsal {
    pub report: Report,
    /// The store's revision before the first key was read.
    pub start_revision: i64,
    pub kept: Kept,
}

/// The first of a step's edits.
pub struct Kept {
    pub edits: Vec<(Entry, Edit)>,
    /// They cover the keys up to this one; all keys if it is `None`.
    pub up_to: Option<Vec<u8>>,
    room: usize,
}

impl Kept {
    fn add(&mut self, entry: &Entry, edit: Edit) {
        if self.up_to.is_some() {
            return;
        }
        self.room = self.room.saturating_sub(size_of::<(Entry, Edit)>() + edit.request_bytes(&entry.key));
        self.up_to = (self.room == 0).then(|| entry.key.clone());
        self.edits.push((Entry { key: entry.key.clone(), value: Vec::new(), ..*entry }, edit));
    }
}

fn stored(entry: &Entry) -> Stored<'_> {
    Stored { key: &entry.key, value: &entry.value, lease: entry.lease }
}

/// One edit for each entry; an empty one for those that the step is not to be shown.
pub fn edits(task: &Task, record: Option<&Record>, entries: &[Entry]) -> Result<Vec<Edit>> {
    let awaited = |entry: &Entry| task.awaits(record, &entry.key, entry.create_revision);
    let shown: Vec<_> = entries.iter().filter(|entry| awaited(entry)).map(stored).collect();
    let mut edits = task.edits(&shown, record.map_or(&[], |record| &record.leases))?.into_iter();
    Ok(entries.iter().map(|entry| awaited(entry).then(|| edits.next()).flatten().unwrap_or_default()).collect())
}

/// Calls `visit`, which may block, with each page of the keys under `prefixes` that follow `after`.
pub async fn each_page(
    store: &Store,
    prefixes: &[Vec<u8>],
    after: &[u8],
    keys_only: bool,
    mut visit: impl FnMut(&[Entry]) -> Result<()>,
) -> Result<()> {
    for prefix in prefixes {
        store.scan(Range::prefix(&prefix[..]).after(after)).keys_only(keys_only).each_page(&mut visit).await?;
    }
    Ok(())
}

/// Lets a step veto, unless it is half done.
async fn check(store: &Store, task: &Task<'_>, record: Option<&Record>) -> Result<()> {
    if record.is_some_and(|record| record.unfinished.is_some()) {
        return Ok(());
    }
    let mut any = false;
    let check_page = |page: &[Entry]| {
        let shown: Vec<_> = page.iter().filter(|entry| task.checks.covers(&entry.key)).map(stored).collect();
        any |= !shown.is_empty();
        if shown.is_empty() { Ok(()) } else { task.check(&shown) }
    };
    each_page(store, task.checks.list(), &[], !task.needs_values, check_page).await?;
    if any { Ok(()) } else { block_in_place(|| task.check(&[])) }
}

/// Hears the vetoes of the tasks from `first` on, except where an earlier task may change the keys that one checks.
pub async fn check_ahead(store: &Store, tasks: &[Task<'_>], ledger: &Ledger, first: usize) -> Result<()> {
    for (n, task) in tasks.iter().enumerate().skip(first) {
        if !tasks[..n].iter().any(|earlier| earlier.writes.overlaps(&task.checks)) {
            check(store, task, ledger.records.get(&task.step.name)).await.map_err(|error| task.name(error))?;
        }
    }
    Ok(())
}

/// Finds a veto, a failing plugin, a clash of keys, a value that the API servers could not decrypt, or a lack of room.
pub async fn rehearse(store: &Store, task: &Task<'_>, record: Option<&Record>) -> Result<Rehearsal> {
    check(store, task, record).await?;
    let (_, start_revision) = store.get(&ledger::key(&task.step.name)).await?;
    // Edits that name a lease have to wait until it is granted.
    let mut kept = Kept { edits: Vec::new(), up_to: task.lease_to_grant().map(|_| Vec::new()), room: KEPT_BYTES };
    let (mut report, mut targets, mut rekeyed) = (Report::new(task), Targets::default(), BTreeMap::new());
    let mut growth = 0;
    let tally = |page: &[Entry]| {
        for (entry, edit) in page.iter().zip(edits(task, record, page)?) {
            report.add(&entry.key, &edit);
            targets.claim(&entry.key, &edit)?;
            if edit.is_empty() {
                continue;
            }
            let replacement = if let Fate::Put { value, .. } = &edit.fate { Some((&entry.key, value)) } else { None };
            let old_use = task.key_use(&entry.key, &entry.value);
            for (key, value) in replacement.into_iter().chain(edit.adds.iter().map(|(key, value)| (key, value))) {
                growth += room::cost(key, value);
                if let Some(new_use) = task.key_use(key, value).filter(|new| Some(new) != old_use.as_ref()) {
                    rekeyed.entry(new_use).or_insert_with(|| entry.key.clone());
                }
            }
            growth += if edit.fate == Fate::Delete { room::cost(&entry.key, &[]) } else { 0 };
            kept.add(entry, edit);
        }
        Ok(())
    };
    let after = record.and_then(|record| record.unfinished.as_ref()).map_or(&[][..], |cursor| &cursor.after);
    each_page(store, task.reads.list(), after, false, tally).await?;
    let added_to: Vec<_> = task.writes.list().iter().filter(|prefix| targets.any_under(prefix)).cloned().collect();
    let vacant = |entry: &Entry| targets.source_of(&entry.key).map_or(Ok(()), |from| Err(occupied(from, &entry.key)));
    each_page(store, &added_to, &[], true, |page| page.iter().try_for_each(vacant)).await?;
    require_in_use(store, task, rekeyed).await?;
    room::check(store, growth).await.map(|()| Rehearsal { report, start_revision, kept })
}

/// One value under a key that a running API server lacks breaks its lists. A value of the same resource that is under
/// that key already shows that it has it. `providers` are such uses of a key, each with an etcd key that would move to it.
async fn require_in_use(store: &Store, task: &Task<'_>, mut providers: BTreeMap<String, Vec<u8>>) -> Result<()> {
    let mut scan = store.scan(Range::prefix(""));
    while let Some((provider, key)) = providers.first_key_value() {
        let Some(page) = scan.next_page().await? else {
            return Err(Error::refused(format!("nothing shows that the API servers can read {provider}"))
                .note(format!(
                    "It is the config's first provider for {}, and no such value is under it.",
                    printable(key)
                ))
                .hint(
                    "give every API server this config and update one such object, or pass the config that they have",
                ));
        };
        for seen in page.iter().filter_map(|entry| task.key_use(&entry.key, &entry.value)) {
            providers.remove(&seen);
        }
    }
    Ok(())
}
