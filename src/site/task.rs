//! One step in one direction: asks its plugin about keys, and holds the answers to what the plugin declared.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::attach_lease::{self, AttachLease};
use super::file::Step;
use super::ledger::{self, Record};
use super::sealing::{self, Draft};
use super::{Direction, Due, Steps};
use crate::error::{Error, Result};
use crate::member::ROLLER_LOCK;
use crate::online::{Edit, Fate};
use crate::plugin::batches;
use crate::plugin::step::{self, Action, Change, Configured, NewKey, Plugin};
use crate::text::{printable, sample, size};

/// etcd's default `--max-request-bytes`: no client could write a larger value again.
const MAX_VALUE_BYTES: usize = 3 << 19;
/// An entry's changes must fit into one transaction.
const MAX_ADDS: usize = 100;
const MAX_PREFIXES: usize = 1000;

/// A live key, from a directory or from a server.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub lease: i64,
}

impl Stored<'_> {
    fn bytes(&self) -> usize {
        self.key.len() + self.value.len()
    }
}

/// Sorted, and none inside another, so that scanning them in turn gives each key once and in order.
#[derive(Default)]
pub struct Prefixes(Vec<Vec<u8>>);

impl Prefixes {
    pub fn new(prefixes: &[Vec<u8>]) -> Self {
        let mut prefixes = prefixes.to_vec();
        prefixes.sort();
        prefixes.dedup_by(|later, earlier| later.starts_with(earlier));
        Self(prefixes)
    }

    pub fn covers(&self, key: &[u8]) -> bool {
        let candidates = &self.0[..self.0.partition_point(|prefix| **prefix <= *key)];
        let is_ours = key.starts_with(ledger::PREFIX.as_bytes()) || key == ROLLER_LOCK.as_bytes();
        candidates.last().is_some_and(|prefix| key.starts_with(prefix)) && !is_ours
    }

    pub fn list(&self) -> &[Vec<u8>] {
        &self.0
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|ours| other.0.iter().any(|theirs| ours.starts_with(theirs) || theirs.starts_with(ours)))
    }
}

enum Logic {
    Plugin(Box<Configured>),
    AttachLease(Duration),
    /// The reversal of a step that only checks.
    Nothing,
}

pub struct Task<'a> {
    steps: &'a Steps,
    pub step: &'a Step,
    pub direction: Direction,
    logic: Logic,
    /// Its name and version.
    pub plugin: String,
    pub checks: Prefixes,
    pub reads: Prefixes,
    pub writes: Prefixes,
    pub needs_values: bool,
    pub reversible: bool,
    saw_plaintext: AtomicBool,
}

impl Steps {
    /// Loads and configures every plugin, so that a bad one is found before any step runs.
    pub(super) fn tasks(&self, due: &[Due]) -> Result<Vec<Task<'_>>> {
        let mut compiled = Vec::new();
        let task = |due: &Due| {
            Task::new(self, self.get(&due.name)?, due.direction, &mut compiled)
                .map_err(|error| error.within(format!("step {}", due.name)))
        };
        due.iter().map(task).collect()
    }

    pub(super) fn task(&self, name: &str, direction: Direction) -> Result<Task<'_>> {
        Ok(self.tasks(&[Due { name: name.into(), direction }])?.remove(0))
    }
}

impl<'a> Task<'a> {
    fn new(
        steps: &'a Steps,
        step: &'a Step,
        direction: Direction,
        compiled: &mut Vec<(&'a Step, Plugin)>,
    ) -> Result<Self> {
        let (mut logic, plugin, mut scope) = if let Some(wasm) = step.code.wasm() {
            let same = |other: &Step| other.fingerprint.code == step.fingerprint.code && other.limits == step.limits;
            let plugin = match compiled.iter().find(|(other, _)| same(other)) {
                Some((_, plugin)) => plugin.clone(),
                None => Plugin::load(wasm, step.limits).map_err(|error| error.within(&step.plugin))?,
            };
            let way = if direction == Direction::Up { step::Direction::Up } else { step::Direction::Down };
            let configured = plugin.configure(&step.config, way)?.map_err(|objection| step.wrong_config(&objection))?;
            let (about, scope) = (format!("{} {}", plugin.about.name, plugin.about.version), configured.scope.clone());
            compiled.push((step, plugin));
            (Logic::Plugin(Box::new(configured)), about, scope)
        } else {
            let config = serde_json::from_str(&step.config).map_err(Error::usage)?;
            let AttachLease { directory, duration } = AttachLease::configure(config, steps.data_prefix.as_str())
                .map_err(|objection| step.wrong_config(&objection))?;
            let (reads, writes) = (vec![directory.clone().into()], vec![directory.into()]);
            let scope = step::Scope { checks: Vec::new(), reads, writes, needs_values: false, reversible: true };
            (Logic::AttachLease(duration), attach_lease::NAME.into(), scope)
        };
        if scope.writes.is_empty() && !scope.reversible {
            scope.reversible = true;
            if direction == Direction::Down {
                (logic, scope.checks, scope.reads) = (Logic::Nothing, Vec::new(), Vec::new());
            }
        }
        if scope.checks.len() + scope.reads.len() + scope.writes.len() > MAX_PREFIXES {
            return Err(Error::failed(format!("the plugin declares more than {MAX_PREFIXES} prefixes")));
        }
        Ok(Self {
            steps,
            step,
            direction,
            logic,
            plugin,
            checks: Prefixes::new(&scope.checks),
            reads: Prefixes::new(&scope.reads),
            writes: Prefixes::new(&scope.writes),
            needs_values: scope.needs_values,
            reversible: scope.reversible,
            saw_plaintext: AtomicBool::new(false),
        })
    }

    pub fn name(&self, error: Error) -> Error {
        error.within(format!("step {}", self.step.name))
    }

    pub fn new_record(&self, order: u64) -> Record {
        Record {
            order,
            plugin: self.plugin.clone(),
            fingerprint: self.step.fingerprint.clone(),
            reversible: self.reversible,
            applied: jiff::Timestamp::now().round(jiff::Unit::Second).expect("now is far from the end of time"),
            leases: Vec::new(),
            unfinished: None,
        }
    }

    /// Whether the step is to be shown a key: one that it reads, and has not done in an interrupted run.
    pub fn awaits(&self, record: Option<&Record>, key: &[u8], create_revision: i64) -> bool {
        let cursor = record.and_then(|record| record.unfinished.as_ref());
        self.reads.covers(key) && cursor.is_none_or(|cursor| cursor.awaits(key, create_revision))
    }

    /// See [`sealing::Keyrings::key_use`]. `None` also with no encryption config, when the step seals nothing.
    pub fn key_use(&self, key: &[u8], value: &[u8]) -> Option<String> {
        self.steps.keyrings.as_ref()?.key_use(key, value)
    }

    /// The lease that must be granted, and added to the step's record, before its edits are made.
    pub fn lease_to_grant(&self) -> Option<Duration> {
        match self.logic {
            Logic::AttachLease(duration) if self.direction == Direction::Up => Some(duration),
            _ => None,
        }
    }

    /// Lets the plugin veto. Call it with no entries only if there is no key under `checks` at all.
    pub fn check(&self, entries: &[Stored]) -> Result<()> {
        let Logic::Plugin(plugin) = &self.logic else { return Ok(()) };
        let mut all = batches(entries, Stored::bytes);
        for batch in all.next().or(Some(&[])).into_iter().chain(all) {
            let opened = self.open(batch)?;
            plugin
                .check(&self.shown(batch, &opened))?
                .map_err(|reason| Error::refused(format!("vetoed: {}", self.quote(reason))))?;
        }
        Ok(())
    }

    /// One edit for each entry. `leases` are those in the step's record.
    pub fn edits(&self, entries: &[Stored], leases: &[i64]) -> Result<Vec<Edit>> {
        let plugin = match &self.logic {
            Logic::Plugin(plugin) => plugin,
            Logic::AttachLease(_) => {
                return Ok(entries.iter().map(|entry| attach_lease::edit(entry, self.direction, leases)).collect());
            }
            Logic::Nothing => return Ok(vec![Edit::default(); entries.len()]),
        };
        let mut edits = Vec::with_capacity(entries.len());
        for batch in batches(entries, Stored::bytes) {
            let opened = self.open(batch)?;
            let changes = plugin.transform(&self.shown(batch, &opened))?;
            let changes =
                changes.map_err(|reason| Error::failed(format!("the plugin failed: {}", self.quote(reason))))?;
            let drafts = self.drafts(batch, changes)?;
            edits.extend(sealing::finish(self.steps.keyrings.as_ref(), batch, opened, drafts)?);
        }
        Ok(edits)
    }

    /// The plaintext of each encrypted value that the plugin is to see.
    fn open(&self, batch: &[Stored]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut opened = vec![None; batch.len()];
        if let Some(keyrings) = &self.steps.keyrings
            && self.needs_values
        {
            sealing::open(keyrings, batch, &mut opened, |_| true)?;
            self.saw_plaintext.fetch_or(opened.iter().any(Option::is_some), Ordering::Relaxed);
        }
        Ok(opened)
    }

    fn shown<'e>(&self, batch: &[Stored<'e>], opened: &'e [Option<Vec<u8>>]) -> Vec<step::Entry<'e>> {
        let show = |(entry, opened): (&Stored<'e>, &'e Option<Vec<u8>>)| step::Entry {
            key: entry.key,
            value: if self.needs_values { opened.as_deref().unwrap_or(entry.value) } else { &[] },
        };
        batch.iter().zip(opened).map(show).collect()
    }

    fn quote(&self, text: String) -> String {
        if self.saw_plaintext.load(Ordering::Relaxed) && !self.steps.show_plugin_text {
            return "(hidden, because the plugin has seen decrypted values; --show-plugin-text shows it)".into();
        }
        text
    }

    fn drafts(&self, batch: &[Stored], changes: Vec<Change>) -> Result<Vec<Draft>> {
        let mut drafts = vec![Draft::default(); batch.len()];
        let mut output = 0;
        for Change { entry: position, action } in changes {
            let (Some(entry), Some(draft)) = (batch.get(position as usize), drafts.get_mut(position as usize)) else {
                return Err(Error::failed(format!(
                    "the plugin changed entry {position} of a batch of {}",
                    batch.len()
                )));
            };
            let broke = |rule: &str| Error::failed(format!("the plugin {rule}, given {}", printable(entry.key)));
            let (key, value_bytes) = match &action {
                Action::Replace(value) => (entry.key, value.len()),
                Action::Delete => (entry.key, 0),
                Action::Add(new) => (&new.key[..], new.value.as_ref().map_or(entry.value.len(), Vec::len)),
            };
            let bytes = key.len() + value_bytes;
            // A value that is already over the limit shows that this cluster has raised it.
            let limit = if entry.value.len() > MAX_VALUE_BYTES { 2 * entry.value.len() } else { MAX_VALUE_BYTES };
            output += bytes;
            if bytes > limit {
                return Err(broke(&format!(
                    "made a key and value of more than etcd's limit of {}",
                    size(limit as u64)
                )));
            } else if output > self.step.limits.output {
                return Err(broke(&format!("made more than its limit of {}", size(self.step.limits.output as u64))));
            } else if key.is_empty() || !self.writes.covers(key) {
                let declared = sample(self.writes.list().iter().map(|prefix| format!("{:?}", printable(prefix))));
                return Err(broke(&format!("made an undeclared write to {}", self.quote(printable(key))))
                    .note(format!("It may write under [{declared}], and never under {}.", ledger::PREFIX)));
            }
            match action {
                Action::Add(_) if draft.adds.len() == MAX_ADDS => {
                    return Err(broke(&format!("added more than {MAX_ADDS} keys")));
                }
                Action::Add(NewKey { key, value }) => draft.adds.push((key, value)),
                _ if draft.fate != Fate::Keep => return Err(broke("replaced or deleted one key twice")),
                Action::Replace(value) => draft.fate = Fate::Put { value, lease: entry.lease },
                Action::Delete => draft.fate = Fate::Delete,
            }
        }
        Ok(drafts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::site::Code;

    /// The SDK cannot give these answers, but a plugin in another language can.
    #[test]
    fn a_malformed_answer_is_an_error() {
        let step = Step::new("a".into(), String::new(), Code::AttachLease, serde_json::json!({"prefix": "/a"}));
        let steps = Steps { steps: vec![step], ..Steps::default() };
        let task = steps.task("a", Direction::Up).unwrap();
        let value = vec![0; 1 << 20];
        let batch =
            [Stored { key: b"/a/large", value: &value, lease: 0 }, Stored { key: b"/a/1", value: b"", lease: 0 }];
        let copy = |key: &str| Action::Add(NewKey { key: key.into(), value: None });
        for (entry, actions, says) in [
            (2, vec![Action::Delete], "entry 2 of a batch of 2"),
            (1, vec![Action::Delete, Action::Replace(Vec::new())], "one key twice"),
            (1, vec![copy("")], "undeclared write"),
            (1, vec![copy("/a/2"); MAX_ADDS + 1], "more than 100 keys"),
            (0, vec![copy("/a/2"); 33], "limit of 32.0 MiB"),
        ] {
            let changes = actions.into_iter().map(|action| Change { entry, action }).collect();
            let message = task.drafts(&batch, changes).err().unwrap().message;
            assert!(message.contains(says), "{message}");
        }
    }

    #[test]
    fn prefixes_cover_their_keys_but_never_our_own() {
        let prefixes = Prefixes::new(&["/b/", "/a/x/", "/a/", "/b/", "/e"].map(Vec::from));
        assert_eq!(prefixes.list(), ["/a/", "/b/", "/e"].map(Vec::from));
        let covered = ["/a/", "/a/z", "/b/1", "/etc"].map(|key| prefixes.covers(key.as_bytes()));
        let others =
            ["/", "/a", "/a0", "/c", "/etcd-migrate/steps/x", ROLLER_LOCK].map(|key| prefixes.covers(key.as_bytes()));
        assert_eq!((covered, others), ([true; 4], [false; 6]));
    }
}
