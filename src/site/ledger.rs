//! The history of a site's steps: one key for each applied step, so that it travels with the data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Direction;
use super::file::Fingerprint;
use super::task::Task;
use crate::error::{Error, Result};
use crate::text::printable;
use crate::version::Minor;

/// No plugin is shown these keys, and none may write them.
pub const PREFIX: &str = "/etcd-migrate/steps/";

pub fn key(name: &str) -> Vec<u8> {
    format!("{PREFIX}{name}").into()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Rises with each step that is applied.
    pub order: u64,
    /// Its name and version, as it gave them.
    pub plugin: String,
    #[serde(flatten)]
    pub fingerprint: Fingerprint,
    pub reversible: bool,
    pub applied: jiff::Timestamp,
    /// Those that attach-lease granted, so that its reversal detaches no others.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leases: Vec<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unfinished: Option<Cursor>,
}

/// How far an online run has got. It is written in the same transaction as the changes that it covers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cursor {
    pub direction: Direction,
    pub start_revision: i64,
    /// This key and all before it are done.
    #[serde(with = "hex_key")]
    pub after: Vec<u8>,
    /// How many keys the step has added where it also reads.
    pub own_keys: u64,
    /// Random, so that two runs never write the same record.
    pub run: u32,
}

impl Cursor {
    /// Once a step has added keys where it reads, any key that is younger than the step may be its own output.
    pub fn awaits(&self, key: &[u8], create_revision: i64) -> bool {
        *key > *self.after && (self.own_keys == 0 || create_revision <= self.start_revision)
    }
}

mod hex_key {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(key: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(key))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        hex::decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl Record {
    pub fn parse(key: &[u8], value: &[u8]) -> Result<Self> {
        serde_json::from_slice(value).map_err(|cause| {
            let (key, line, column) = (printable(key), cause.line(), cause.column());
            Error::refused(format!("{key} is not the record of a step (line {line}, column {column})"))
                .hint("restore that key from a backup, or delete it if the step has not been applied")
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record is valid JSON")
    }
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub(super) records: BTreeMap<String, Record>,
    /// In a ledger that was read from files, each key's creation revision and version.
    pub(super) lineages: BTreeMap<Vec<u8>, (i64, i64)>,
}

impl Ledger {
    pub(super) fn add(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.records.insert(printable(&key[PREFIX.len()..]), Record::parse(key, value)?);
        Ok(())
    }

    pub(super) fn set(&mut self, name: &str, record: Option<Record>) {
        match record {
            Some(record) => self.records.insert(name.into(), record),
            None => self.records.remove(name),
        };
    }

    /// The latest version for which a step has been applied.
    pub fn reached(&self) -> Option<Minor> {
        self.records.values().filter_map(|record| record.fingerprint.at).max()
    }

    /// Oldest first.
    pub(super) fn in_order(&self) -> Vec<(&String, &Record)> {
        let mut records: Vec<_> = self.records.iter().collect();
        records.sort_by_key(|(_, record)| record.order);
        records
    }

    /// The task's record, or a new one that comes after all the others.
    pub(super) fn record_for(&self, task: &Task) -> Record {
        let last = self.records.values().map(|record| record.order).max().unwrap_or(0);
        self.records.get(&task.step.name).cloned().unwrap_or_else(|| task.new_record(last.saturating_add(1)))
    }
}
