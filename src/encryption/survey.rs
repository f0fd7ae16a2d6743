//! What a full scan of a running cluster shows: what is left to rewrite, and which key the API servers write with.

use std::collections::{BTreeMap, BTreeSet};

use super::keyring::{IDENTITY, Keyring, Reading, SlotId};
use crate::error::{Error, Result};
use crate::online::{Entry, room};
use crate::plugin::provider::Freshness;
use crate::text::{printable, sample};

/// The values that one name in the configuration covers.
#[derive(Default)]
struct Trail {
    writer: SlotId,
    /// The revision of the newest value that is not as the configuration would write it, or 0.
    newest_stale: i64,
    /// For each resource, the revision of the newest value that is, or 0.
    newest_current: BTreeMap<String, i64>,
}

impl Trail {
    /// Whether the API servers have gone over to the configuration's key, going by what they wrote last.
    ///
    /// Under a wildcard, one resource is not enough: the servers may have a rule for that resource alone.
    fn is_confirmed(&self) -> bool {
        let witnesses = self.newest_current.values().filter(|revision| **revision > self.newest_stale).count();
        self.newest_stale == 0 || witnesses >= self.newest_current.len().min(2)
    }
}

#[derive(Default)]
pub(super) struct Survey {
    trails: BTreeMap<String, Trail>,
    /// The key prefixes of the resources that have stale values, and of those that have encrypted ones.
    pub stale_folders: BTreeSet<Vec<u8>>,
    pub encrypted_folders: BTreeSet<Vec<u8>>,
    /// By how much the db would grow if each of the two kinds were rewritten.
    pub stale_cost: u64,
    pub encrypted_cost: u64,
    pub stale: u64,
    /// Values whose KMS key cannot be seen.
    pub of_unknown_age: u64,
    /// A count for each slot.
    pub under: Vec<u64>,
    pub newest_revision: i64,
}

impl Survey {
    pub fn new(keyring: &Keyring) -> Self {
        Self { under: vec![0; keyring.slots().len()], ..Self::default() }
    }

    pub fn add(&mut self, keyring: &Keyring, entry: &Entry, reading: &Reading) {
        let location = keyring.prefix().locate(&entry.key).expect("an API object");
        let resource = printable(location.resource.to_string());
        let name = reading.rule.map_or_else(|| resource.clone(), |rule| rule.name.to_string());
        let trail = self.trails.entry(name).or_default();
        trail.writer = reading.writer();
        let newest_current = trail.newest_current.entry(resource).or_default();
        let newest = if reading.is_current() { newest_current } else { &mut trail.newest_stale };
        *newest = entry.mod_revision.max(*newest);

        let inside = location.name.len() + location.namespace.map_or(0, |namespace| namespace.len() + 1);
        let folder = &entry.key[..entry.key.len() - inside];
        if !reading.is_current() {
            self.stale += 1;
            self.stale_cost += room::cost(&entry.key, &entry.value);
            self.stale_folders.insert(folder.to_vec());
        } else if reading.slot != IDENTITY {
            self.encrypted_cost += room::cost(&entry.key, &entry.value);
            self.encrypted_folders.insert(folder.to_vec());
        }
        self.of_unknown_age += u64::from(reading.freshness == Freshness::Unknown);
        self.under[reading.slot] += 1;
        self.newest_revision = self.newest_revision.max(entry.mod_revision);
    }

    /// An API server that meets one value under a key that it lacks can no longer list that resource.
    pub fn confirm_writers(&self, keyring: &Keyring) -> Result<()> {
        let unconfirmed = || self.trails.iter().filter(|(_, trail)| !trail.is_confirmed());
        if unconfirmed().next().is_none() {
            return Ok(());
        }
        let named =
            sample(unconfirmed().map(|(name, trail)| format!("{name} with {}", keyring.slots()[trail.writer].name)));
        let wildcard = unconfirmed().any(|(name, _)| name.starts_with('*'));
        let objects =
            if wildcard { "one such object (two of different kinds for a wildcard)" } else { "one such object" };
        Err(Error::refused(format!("nothing shows that the API servers write {named}"))
            .note("The newest values are under another key, and an API server that lacks this one would break.")
            .hint(format!("run every API server with this configuration, create or change {objects}, and try again"))
            .hint("if no API server is running, or you know that all hold the key, pass --force"))
    }
}
