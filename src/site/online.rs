//! Steps on a running cluster. Each is first run without writing, then for real, with its record as the bookmark.

use tokio::task::block_in_place;

use super::ledger::{self, Cursor, Ledger, Record};
use super::rehearsal::{Rehearsal, check_ahead, each_page, edits, rehearse};
use super::task::Task;
use super::{Direction, Due, Report, Steps};
use crate::error::{Error, Kind, Result};
use crate::online::{Bookmark, Edit, Entry, Range, Rewriter, Store};
use crate::progress::Progress;
use crate::text::sample;
use crate::version::Minor;

/// The ledger, and the revision at which each record was last written.
pub struct LiveLedger {
    pub ledger: Ledger,
    revisions: std::collections::HashMap<Vec<u8>, i64>,
}

impl LiveLedger {
    pub async fn read(store: &Store) -> Result<Self> {
        let mut live = Self { ledger: Ledger::default(), revisions: Default::default() };
        let mut scan = store.scan(Range::prefix(ledger::PREFIX));
        while let Some(page) = scan.next_page().await? {
            for entry in page {
                live.ledger.add(&entry.key, &entry.value)?;
                live.revisions.insert(entry.key, entry.mod_revision);
            }
        }
        Ok(live)
    }

    /// It holds the revision that the schedule was made from, so a run that started beside this one is noticed.
    fn bookmark(&self, name: &str) -> Bookmark {
        let key = ledger::key(name);
        Bookmark { mod_revision: self.revisions.get(&key).copied().unwrap_or(0), key }
    }

    /// Writes or deletes a step's record.
    pub async fn set(&mut self, store: &Store, name: &str, record: Option<Record>) -> Result<()> {
        let mut bookmark = self.bookmark(name);
        store.set_bookmark(&mut bookmark, record.as_ref().map(Record::encode)).await?;
        self.revisions.insert(bookmark.key, bookmark.mod_revision);
        self.ledger.set(name, record);
        Ok(())
    }
}

impl Steps {
    /// What [`Steps::run_online`] would run. Also loads those plugins, and hears the vetoes that can be heard now.
    pub async fn due_online(&self, store: &Store, from: Minor, to: Minor) -> Result<Vec<Due>> {
        let LiveLedger { ledger, .. } = LiveLedger::read(store).await?;
        let due = self.due(&ledger, from, to)?;
        check_ahead(store, &block_in_place(|| self.tasks(&due))?, &ledger, 0).await?;
        Ok(due)
    }

    /// Applies or reverts what a move between two versions calls for. The same call finishes an interrupted run.
    pub async fn run_online(&self, store: &Store, from: Minor, to: Minor) -> Result<Vec<Report>> {
        let live = LiveLedger::read(store).await?;
        let due = self.due(&live.ledger, from, to)?;
        self.run_due_online(store, live, &due).await
    }

    pub async fn run_due_online(&self, store: &Store, mut live: LiveLedger, due: &[Due]) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        let tasks = block_in_place(|| self.tasks(due))?;
        check_ahead(store, &tasks, &live.ledger, 1).await?;
        for task in &tasks {
            let done = &due[..reports.len()];
            let stopped = |error: Error, state: &str| {
                let error = Error { kind: Kind::Failed, ..task.name(error) };
                if done.is_empty() { error } else { error.note(format!("Done: {}.", sample(done))) }.note(state)
            };
            let record = live.ledger.records.get(&task.step.name).cloned();
            let rehearsal = rehearse(store, task, record.as_ref()).await.map_err(|error| match error.kind {
                Kind::Refused if done.is_empty() => task.name(error),
                _ => stopped(error, "This step changed nothing in this run."),
            })?;
            let report = perform(store, task, &mut live, rehearsal).await.map_err(|error| {
                stopped(error, "The step may be partly done. The same command resumes it, and transforms no key twice.")
            })?;
            reports.push(report);
        }
        Ok(reports)
    }

    /// Runs each step over the data as it is now, without the changes of the steps before it, and writes nothing.
    pub async fn rehearse_online(&self, store: &Store, ledger: &Ledger, due: &[Due]) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        for task in &block_in_place(|| self.tasks(due))? {
            let rehearsal = rehearse(store, task, ledger.records.get(&task.step.name)).await;
            reports.push(rehearsal.map_err(|error| task.name(error))?.report);
        }
        Ok(reports)
    }
}

struct Run<'a> {
    task: &'a Task<'a>,
    /// As it is stored, with a cursor.
    record: Record,
    report: Report,
    progress: Progress,
}

impl Run<'_> {
    fn record_after(&self, edits: &[(Entry, Edit)]) -> Record {
        let mut record = self.record.clone();
        if let (Some(cursor), Some((last, _))) = (&mut record.unfinished, edits.last()) {
            let added = edits.iter().flat_map(|(_, edit)| &edit.adds);
            cursor.own_keys += added.filter(|(key, _)| self.task.reads.covers(key)).count() as u64;
            cursor.after.clone_from(&last.key);
        }
        record
    }
}

impl Rewriter for Run<'_> {
    fn edit(&mut self, entries: &[Entry]) -> Result<Vec<Edit>> {
        edits(self.task, Some(&self.record), entries)
    }

    fn committed(&mut self, edits: &[(Entry, Edit)]) {
        self.record = self.record_after(edits);
        for (entry, edit) in edits {
            self.report.add(&entry.key, edit);
        }
        self.progress.advance(edits.len() as u64);
    }

    fn bookmark(&self, edits: &[(Entry, Edit)]) -> Vec<u8> {
        self.record_after(edits).encode()
    }
}

async fn perform(store: &Store, task: &Task<'_>, live: &mut LiveLedger, rehearsal: Rehearsal) -> Result<Report> {
    let Rehearsal { report: expected, start_revision, kept } = rehearsal;
    let name = &task.step.name;
    let mut record = live.ledger.record_for(task);
    let fresh = Cursor { direction: task.direction, start_revision, after: Vec::new(), own_keys: 0, run: 0 };
    let cursor = Cursor { run: fastrand::u32(..), ..record.unfinished.take().unwrap_or(fresh) };
    record.unfinished = Some(cursor.clone());
    if let Some(duration) = task.lease_to_grant() {
        record.leases.push(store.grant_lease(duration).await?);
    }
    live.set(store, name, Some(record.clone())).await?;

    let keys = expected.added.count.max(expected.changed.count + expected.deleted.count);
    let progress = Progress::new(&format!("step {name}"), keys);
    let mut run = Run { task, record, report: Report::new(task), progress };
    let mut bookmark = live.bookmark(name);
    store.commit_all(kept.edits, &mut run, &mut bookmark).await?;
    if let Some(done) = kept.up_to {
        for prefix in task.reads.list() {
            let rest = Range::prefix(&prefix[..]).after(&cursor.after).after(&done);
            store.rewrite(store.scan(rest), &mut run, Some(&mut bookmark)).await?;
        }
    }
    let Run { mut record, mut report, .. } = run;
    let own_keys = record.unfinished.take().map_or(0, |cursor| cursor.own_keys);

    let mut young = 0;
    let count_young = |page: &[Entry]| {
        let is_young = |entry: &&Entry| entry.create_revision > cursor.start_revision && task.reads.covers(&entry.key);
        young += page.iter().filter(is_young).count() as u64;
        Ok(())
    };
    each_page(store, task.reads.list(), &[], true, count_young).await?;
    report.created_meanwhile = young.saturating_sub(own_keys);

    live.revisions.insert(bookmark.key, bookmark.mod_revision);
    live.set(store, name, (task.direction == Direction::Up).then_some(record)).await?;
    Ok(report)
}
