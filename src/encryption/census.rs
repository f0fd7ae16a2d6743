//! Counts stored values by resource, provider and key, and tries each against a configuration.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::AddAssign;

use serde::Serialize;

use super::keyring::{IDENTITY, Keyring, Problem, SlotId};
use super::label::{Label, is_encrypted};
use crate::error::Result;
use crate::kubernetes::resource::{DataPrefix, Resource};
use crate::text::printable;

/// One revision of a key.
#[derive(Clone, Copy)]
pub(super) struct Version<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub revision: i64,
    pub live: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub live: u64,
    /// Superseded or deleted, and not yet compacted.
    pub history: u64,
}

impl Counts {
    fn one(live: bool) -> Self {
        Self { live: live.into(), history: (!live).into() }
    }

    pub fn total(self) -> u64 {
        self.live + self.history
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.live += other.live;
        self.history += other.history;
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Group {
    /// `None` for encrypted values that are not API objects under the prefix.
    pub resource: Option<String>,
    pub provider: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kms_key_id: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Unreadable {
    pub needs: String,
    pub reason: String,
    pub key: String,
    pub revision: i64,
    pub live: bool,
}

#[derive(Default)]
pub(super) struct Census {
    pub keys: u64,
    pub groups: BTreeMap<Group, Counts>,
    /// The resources of which a plain copy is worth reporting.
    pub protected: BTreeSet<String>,
    /// How many values each slot opened, or might open given that they bear its name.
    pub uses: BTreeMap<SlotId, u64>,
    pub unreadable: Vec<Unreadable>,
    /// Readable, but not as the configuration would write them.
    pub stale: Counts,
    pub needing_old_config: Counts,
}

/// Whether a resource is meant to be secret, whatever the store holds.
pub(super) fn is_protected(resource: Resource, keyring: Option<&Keyring>) -> bool {
    resource == super::SECRETS || keyring.is_some_and(|keys| keys.encrypts(resource))
}

impl Census {
    pub fn of(versions: &[Version], prefix: &DataPrefix, keyring: Option<&Keyring>) -> Result<Self> {
        let mut census = Self { keys: versions.len() as u64, ..Self::default() };
        let mut groups = HashMap::<_, Counts>::new();
        let mut objects = Vec::new();
        for version in versions {
            let resource = prefix.resource(version.key);
            if resource.is_some() {
                objects.push(*version);
            } else if !is_encrypted(version.value) {
                continue;
            } else if let Some(keyring) = keyring {
                census.count_namesakes(keyring, version.value);
            }
            let label = keyring.map_or_else(|| Label::of(version.value), |keyring| keyring.label(version.value));
            *groups.entry((resource, label)).or_default() += Counts::one(version.live);
        }
        for ((resource, label), counts) in groups {
            let name = resource.map(|resource| printable(resource.to_string()));
            let encrypted_so_far = keyring.is_none() && label != Label::of(b"");
            if resource.is_some_and(|resource| encrypted_so_far || is_protected(resource, keyring)) {
                census.protected.extend(name.clone());
            }
            let [provider, key, kms_key_id] = [label.provider, label.key, label.key_id].map(printable);
            *census.groups.entry(Group { resource: name, provider, key, kms_key_id }).or_default() += counts;
        }
        if let Some(keyring) = keyring {
            census.read(&objects, keyring)?;
        }
        Ok(census)
    }

    fn read(&mut self, objects: &[Version], keyring: &Keyring) -> Result<()> {
        let pairs: Vec<_> = objects.iter().map(|version| (version.key, version.value)).collect();
        for (version, reading) in objects.iter().zip(keyring.read_all(&pairs)?) {
            let problem = match reading {
                Ok(reading) if reading.config_reads() || reading.old_config_reads => {
                    // Where identity writes, it is no fallback that could be dropped.
                    if reading.slot != IDENTITY || reading.writer() != IDENTITY {
                        *self.uses.entry(reading.slot).or_default() += 1;
                    }
                    if !reading.is_current() {
                        self.stale += Counts::one(version.live);
                    }
                    if !reading.config_reads() {
                        self.needing_old_config += Counts::one(version.live);
                    }
                    continue;
                }
                Ok(reading) if reading.slot == IDENTITY => Problem::NoIdentity,
                Ok(_) => Problem::NoKey,
                Err(problem) => problem,
            };
            self.count_namesakes(keyring, version.value);
            self.unreadable.push(Unreadable {
                needs: keyring.label(version.value).to_string(),
                reason: keyring.explain(version.key, problem),
                key: printable(version.key),
                revision: version.revision,
                live: version.live,
            });
        }
        Ok(())
    }

    /// A key is never offered for retirement while a value that was not opened bears its name.
    fn count_namesakes(&mut self, keyring: &Keyring, stored: &[u8]) {
        for (id, slot) in keyring.slots().iter().enumerate() {
            if stored.starts_with(&slot.prefix) && is_encrypted(stored) == (id != IDENTITY) {
                *self.uses.entry(id).or_default() += 1;
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.keys += other.keys;
        other.groups.into_iter().for_each(|(group, counts)| *self.groups.entry(group).or_default() += counts);
        self.protected.extend(other.protected);
        other.uses.into_iter().for_each(|(slot, uses)| *self.uses.entry(slot).or_default() += uses);
        self.unreadable.extend(other.unreadable);
        self.stale += other.stale;
        self.needing_old_config += other.needing_old_config;
    }
}
