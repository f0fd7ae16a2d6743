//! Puts values under the first provider, and keeps count. The offline and the online rewrite share it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Serialize;

use super::keyring::{IDENTITY, Keyring, Pair, Problem, Reading};
use super::label::is_encrypted;
use crate::error::{Error, Kind, Result};
use crate::text::{count, number, printable};

/// The result of a rewrite.
#[derive(Clone, Default, Serialize)]
pub struct Rewritten {
    pub rewritten: u64,
    /// How many API objects' values are under each key now.
    pub values: BTreeMap<String, u64>,
    pub warnings: Vec<String>,
    /// Files in the data directory that are not etcd's and that still hold old bytes.
    pub leftovers: Vec<String>,
}

impl Rewritten {
    /// `under` has a count for each slot.
    pub(super) fn new(keyring: &Keyring, rewritten: u64, under: &[u64]) -> Self {
        let used = keyring.slots().iter().zip(under).filter(|(_, values)| **values > 0);
        let values: BTreeMap<_, _> = used.map(|(slot, values)| (slot.name.clone(), *values)).collect();
        let warnings = values.iter().filter_map(|(name, values)| super::worn_key(name, *values));
        let warnings = warnings.chain(super::secrets_uncovered(keyring)).collect();
        Self { rewritten, values, warnings, leftovers: Vec::new() }
    }
}

impl Display for Rewritten {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let under: Vec<_> =
            self.values.iter().map(|(name, values)| format!("{} under {name}", number(*values))).collect();
        let under = if under.is_empty() { "none".to_owned() } else { under.join(", ") };
        write!(f, "Rewrote {}. The store now has {under}.", count(self.rewritten, "value"))?;
        self.warnings.iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))?;
        let leftover = |file| write!(f, "\n{file} is not etcd's and was left alone, but holds old values: delete it");
        self.leftovers.iter().try_for_each(leftover)
    }
}

impl Keyring {
    /// Opens the API objects among `values`, each with its position. One that cannot be read is a refusal.
    pub(super) fn read_objects<'a>(&'a self, values: &[Pair<'a>]) -> Result<Vec<(usize, Reading<'a>)>> {
        let is_object = |(key, _): Pair| self.prefix().resource(key).is_some();
        let objects = self.read_all(values)?.into_iter().enumerate().filter(|(n, _)| is_object(values[*n]));
        let accept = |(n, reading): (usize, Result<Reading<'a>, Problem>)| match reading {
            Ok(reading) if reading.rule.is_none() && reading.slot != IDENTITY => {
                let key = printable(values[n].0);
                Err(Error::refused(format!("{key} is encrypted, and the configuration has no rule for its resource"))
                    .hint("check the spelling of the resource; to decrypt it, list it with `identity: {}` first"))
            }
            Ok(reading) => Ok((n, reading)),
            Err(problem) => Err(Error { kind: Kind::Refused, ..self.unreadable(values[n], problem) }),
        };
        objects.map(accept).collect()
    }

    /// A new value at each position whose reading is stale or `unwanted` for another reason.
    pub(super) fn reseal(
        &self,
        values: &[Pair],
        readings: &[(usize, Reading)],
        unwanted: impl Fn(usize, &Reading) -> bool,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let is_due = |(n, reading): &&(usize, Reading)| {
            !reading.is_current() || (reading.slot != IDENTITY && unwanted(*n, reading))
        };
        let due: Vec<_> = readings.iter().filter(is_due).collect();
        let orders: Vec<_> = due.iter().map(|(n, it)| (it.writer(), (values[*n].0, &*it.plaintext))).collect();
        let mut new = vec![None; values.len()];
        due.iter().zip(self.write_all(&orders)?).for_each(|((n, _), stored)| new[*n] = Some(stored));
        Ok(new)
    }

    /// Whether it is encrypted and yet none of this configuration's business: another cluster's, perhaps.
    pub(super) fn is_foreign(&self, (key, stored): Pair) -> bool {
        is_encrypted(stored) && self.prefix().resource(key).is_none()
    }
}
