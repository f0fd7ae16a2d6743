//! Steps on a loaded member. Their changes become new revisions in its history; nothing is written here.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use super::ledger::{self, Ledger, Record};
use super::report::{Targets, occupied};
use super::spool::Spool;
use super::task::{Stored, Task};
use super::{Direction, Due, Report, Steps};
use crate::error::{Error, Result};
use crate::format::record::{KeyValue, Lease, Rev};
use crate::format::v2;
use crate::member::{Batch, Changes, History, Member, Row};
use crate::online::{Edit, Fate};

/// How much of all the steps' changes is held in memory.
const MEMORY_BYTES: usize = 64 << 20;

impl Ledger {
    pub fn read(member: &Member) -> Result<Self> {
        if holds_etcd2(member) { Self::read_v2(member) } else { Self::read_v3(member) }
    }

    /// A conversion to etcd2 takes the records along, and their steps stay applied.
    fn read_v2(member: &Member) -> Result<Self> {
        let mut ledger = Self::default();
        let folder = member.v2.root.get(&[vec![v2::KEYS], v2::elements(ledger::PREFIX.as_bytes())].concat());
        for (name, node) in folder.and_then(v2::Node::children).into_iter().flatten() {
            ledger.add(&[ledger::PREFIX.as_bytes(), name].concat(), node.value().unwrap_or_default())?;
        }
        Ok(ledger)
    }

    fn read_v3(member: &Member) -> Result<Self> {
        let records = |batch: Cow<'_, Batch>| {
            let rows = batch.rows().filter(|row| row.kv.key.starts_with(ledger::PREFIX.as_bytes()));
            let owned = |row: Row| {
                let KeyValue { key, value, create_revision, version, .. } = row.kv;
                (key.to_vec(), (!row.tombstone).then(|| (value.to_vec(), (create_revision, version))))
            };
            Ok(rows.map(owned).collect::<Vec<_>>())
        };
        let mut newest = BTreeMap::new();
        member.v3.history.scan("reading the history of steps", records, |rows| {
            newest.extend(rows);
            Ok(())
        })?;
        let mut ledger = Self::default();
        for (key, (value, lineage)) in newest.into_iter().filter_map(|(key, row)| Some((key, row?))) {
            ledger.add(&key, &value)?;
            ledger.lineages.insert(key, lineage);
        }
        Ok(ledger)
    }

    /// Writes or deletes a step's record, as a new revision of the member that this ledger was read from.
    pub fn write(&mut self, member: &mut Member, name: &str, record: Option<Record>) {
        let (key, rev) = (ledger::key(name), Rev { main: member.v3.history.revision + 1, sub: 0 });
        let mut changes = Changes::default();
        let (create_revision, last_version) = self.lineages.remove(&key).unwrap_or((rev.main, 0));
        if let Some(value) = record.as_ref().map(Record::encode) {
            let (mod_revision, version) = (rev.main, last_version + 1);
            let kv = KeyValue { key: &key, value: &value, create_revision, mod_revision, version, lease: 0 };
            changes.next_row().put(rev, &kv);
            self.lineages.insert(key, (create_revision, version));
        } else {
            changes.next_row().delete(rev, &key);
        }
        member.v3.history.append(changes, rev.main);
        self.set(name, record);
    }
}

impl Steps {
    /// Runs what is due on a member that holds etcd3 data. After an error the member must not be written.
    ///
    /// `ledger` is the member's. Changes too large for memory go to a nameless file in `scratch`, or else in TMPDIR.
    pub fn run(
        &self,
        member: &mut Member,
        ledger: &Ledger,
        due: &[Due],
        scratch: Option<&Path>,
    ) -> Result<Vec<Report>> {
        let mut runner = Runner::new(member, ledger.clone(), scratch);
        self.tasks(due)?.iter().map(|task| runner.run(task)).collect()
    }
}

pub struct Runner<'a> {
    pub member: &'a mut Member,
    ledger: Ledger,
    scratch: PathBuf,
    allowance: usize,
}

/// An entry that a step edits, without its old value.
struct Edited {
    key: Vec<u8>,
    create_revision: i64,
    version: i64,
    lease: i64,
    edit: Edit,
}

impl Edited {
    /// The rows that a transaction with these changes would leave.
    fn write(&self, main: i64, batch: &mut Batch) {
        let new = KeyValue { create_revision: main, mod_revision: main, version: 1, ..KeyValue::default() };
        let first = Rev { main, sub: 0 };
        match &self.edit.fate {
            Fate::Keep => {}
            Fate::Delete => batch.delete(first, &self.key),
            Fate::Put { value, lease } => {
                let (create_revision, version) = (self.create_revision, self.version + 1);
                batch.put(first, &KeyValue { key: &self.key, value, lease: *lease, create_revision, version, ..new });
            }
        }
        for (sub, (key, value)) in (i64::from(self.edit.fate != Fate::Keep)..).zip(&self.edit.adds) {
            batch.put(Rev { main, sub }, &KeyValue { key, value, lease: self.lease, ..new });
        }
    }
}

pub fn stored<'a>(row: &Row<'a>) -> Stored<'a> {
    Stored { key: row.kv.key, value: row.kv.value, lease: row.kv.lease }
}

impl<'a> Runner<'a> {
    pub fn new(member: &'a mut Member, ledger: Ledger, scratch: Option<&Path>) -> Self {
        Self {
            member,
            ledger,
            scratch: scratch.map_or_else(std::env::temp_dir, Path::to_owned),
            allowance: MEMORY_BYTES,
        }
    }

    pub fn run(&mut self, task: &Task) -> Result<Report> {
        self.attempt(task).map_err(|error| task.name(error))
    }

    fn attempt(&mut self, task: &Task) -> Result<Report> {
        if holds_etcd2(self.member) {
            return Err(needs_etcd3());
        }
        let name = &task.step.name;
        let mut record = self.ledger.record_for(task);
        let any_to_check = AtomicBool::new(false);
        let live = self.member.v3.history.live_at(i64::MAX, |key| {
            let checked = task.checks.covers(key);
            if checked && !any_to_check.load(Ordering::Relaxed) {
                any_to_check.store(true, Ordering::Relaxed);
            }
            checked || task.reads.covers(key) || task.writes.covers(key)
        })?;
        if record.unfinished.is_none() && !(any_to_check.into_inner() && check(task, &live)?) {
            task.check(&[])?;
        }
        if let Some(duration) = task.lease_to_grant() {
            let leases = &mut self.member.v3.leases;
            let id =
                std::iter::repeat_with(|| fastrand::i64(1..)).find(|id| !leases.contains_key(id)).expect("endless");
            leases.insert(id, Lease { id, ttl: duration.as_secs() as i64, remaining_ttl: 0 });
            record.leases.push(id);
        }
        let report = self.transform(task, &record, &live)?;
        record.unfinished = None;
        self.ledger.write(self.member, name, (task.direction == Direction::Up).then_some(record));
        Ok(report)
    }

    /// Each entry's changes get a revision of their own, as Kubernetes expects of resource versions.
    fn transform(&mut self, task: &Task, record: &Record, live: &History) -> Result<Report> {
        let edit_batch = |batch: Cow<'_, Batch>| {
            let awaited = |row: &Row| task.awaits(Some(record), row.kv.key, row.kv.create_revision);
            let rows: Vec<_> = batch.rows().filter(awaited).collect();
            let edits = task.edits(&rows.iter().map(stored).collect::<Vec<_>>(), &record.leases)?;
            let edited = |(row, edit): (&Row, Edit)| {
                let KeyValue { key, create_revision, version, lease, .. } = row.kv;
                Edited { key: key.into(), create_revision, version, lease, edit }
            };
            Ok(rows.iter().zip(edits).filter(|(_, edit)| !edit.is_empty()).map(edited).collect::<Vec<_>>())
        };
        let (mut report, mut targets) = (Report::new(task), Targets::default());
        let mut spool = Spool::new(&self.scratch, self.allowance);
        let mut revision = self.member.v3.history.revision;
        live.scan(&format!("step {}", task.step.name), edit_batch, |all| {
            for edited in all {
                report.add(&edited.key, &edited.edit);
                targets.claim(&edited.key, &edited.edit)?;
                revision += 1;
                edited.write(revision, spool.batch_in_progress()?);
            }
            Ok(())
        })?;
        if !targets.is_empty() {
            let vacant =
                |row: Row| targets.source_of(row.kv.key).map_or(Ok(()), |from| Err(occupied(from, row.kv.key)));
            live.scan("looking for clashes", |batch| batch.rows().try_for_each(vacant), Ok)?;
        }
        if revision > self.member.v3.history.revision {
            spool.flush()?;
            self.allowance = spool.allowance;
            self.member.v3.history.append(spool, revision);
        }
        Ok(report)
    }
}

fn holds_etcd2(member: &Member) -> bool {
    member.stores_in_use() == (true, false)
}

pub fn needs_etcd3() -> Error {
    Error::refused("steps run on etcd3 data, and this is etcd2 data")
        .hint("convert it with --target-storage etcd3; steps that are due run after the conversion")
}

/// Whether there was any key to check.
fn check(task: &Task, live: &History) -> Result<bool> {
    let check_batch = |batch: Cow<'_, Batch>| {
        let shown: Vec<_> = batch.rows().filter(|row| task.checks.covers(row.kv.key)).map(|row| stored(&row)).collect();
        if shown.is_empty() { Ok(false) } else { task.check(&shown).map(|()| true) }
    };
    let mut any = false;
    live.scan(&format!("checking for step {}", task.step.name), check_batch, |some| {
        any |= some;
        Ok(())
    })?;
    Ok(any)
}
