//! What a step did, or would do.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display};

use serde::{Serialize, Serializer};

use super::task::Task;
use super::{Direction, Due};
use crate::error::{Error, Result};
use crate::online::{Edit, Fate};
use crate::text::{SAMPLE_SIZE, count, number, printable};

/// A number of keys, and the first few by name.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Keys {
    pub count: u64,
    #[serde(serialize_with = "as_text")]
    pub samples: BTreeSet<Vec<u8>>,
}

fn as_text<S: Serializer>(keys: &BTreeSet<Vec<u8>>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(keys.iter().map(printable))
}

impl Keys {
    pub fn add(&mut self, key: &[u8]) {
        self.count += 1;
        if self.samples.len() < SAMPLE_SIZE || self.samples.last().is_some_and(|last| *key < **last) {
            self.samples.insert(key.into());
            if self.samples.len() > SAMPLE_SIZE {
                self.samples.pop_last();
            }
        }
    }
}

impl Display for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.samples.iter().map(printable).collect::<Vec<_>>().join(", "))?;
        match self.count - self.samples.len() as u64 {
            0 => Ok(()),
            more => write!(f, " and {} more", number(more)),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub name: String,
    pub plugin: String,
    pub direction: Direction,
    pub reversible: bool,
    pub added: Keys,
    pub changed: Keys,
    pub deleted: Keys,
    /// Keys that other clients created under the step's prefixes while it ran online. It may not have seen them.
    pub created_meanwhile: u64,
}

impl Report {
    pub(super) fn new(task: &Task) -> Self {
        let (added, changed, deleted, created_meanwhile) = Default::default();
        let (name, plugin, direction) = (task.step.name.clone(), task.plugin.clone(), task.direction);
        Self { name, plugin, direction, reversible: task.reversible, added, changed, deleted, created_meanwhile }
    }

    pub(super) fn add(&mut self, key: &[u8], edit: &Edit) {
        match edit.fate {
            Fate::Keep => {}
            Fate::Put { .. } => self.changed.add(key),
            Fate::Delete => self.deleted.add(key),
        }
        edit.adds.iter().for_each(|(key, _)| self.added.add(key));
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({}{}): {} added, {} changed, {} deleted",
            Due { name: self.name.clone(), direction: self.direction },
            self.plugin,
            if self.reversible { "" } else { ", irreversible" },
            count(self.added.count, "key"),
            number(self.changed.count),
            number(self.deleted.count),
        )?;
        for (sign, keys) in [('+', &self.added), ('~', &self.changed), ('-', &self.deleted)] {
            if keys.count > 0 {
                write!(f, "\n       {sign} {keys}")?;
            }
        }
        if self.created_meanwhile > 0 {
            let keys = count(self.created_meanwhile, "key");
            write!(
                f,
                "\n       Other clients created {keys} under its prefixes meanwhile, which it may not have seen."
            )?;
        }
        Ok(())
    }
}

/// The keys that a step adds, each with the key that it comes from.
#[derive(Default)]
pub struct Targets(HashMap<Box<[u8]>, Box<[u8]>>);

impl Targets {
    pub fn claim(&mut self, source: &[u8], edit: &Edit) -> Result<()> {
        for (key, _) in &edit.adds {
            if let Some(other) = self.0.insert(key[..].into(), source.into()) {
                let [first, second, key] = [&other[..], source, key].map(printable);
                return Err(Error::failed(format!("it maps two keys to one: {first} and {second} to {key}")));
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any_under(&self, prefix: &[u8]) -> bool {
        self.0.keys().any(|key| key.starts_with(prefix))
    }

    pub fn source_of(&self, key: &[u8]) -> Option<&[u8]> {
        self.0.get(key).map(|source| &**source)
    }
}

pub fn occupied(source: &[u8], key: &[u8]) -> Error {
    Error::refused(format!("it maps {} to {}, which already exists", printable(source), printable(key)))
        .hint("delete or move the key that is not wanted, then run the same command again")
}
