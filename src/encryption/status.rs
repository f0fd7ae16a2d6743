//! The result of an audit.

use std::fmt::{self, Display};

use serde::Serialize;

use super::census::{Census, Counts, Group, Unreadable};
use super::keyring::{IDENTITY, Keyring};
use super::no_objects;
use super::residue::Residue;
use crate::error::Result;
use crate::kubernetes::resource::DataPrefix;
use crate::table::table;
use crate::text::{count, number, size};

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub group: Group,
    #[serde(flatten)]
    pub counts: Counts,
}

/// What only a configuration can tell.
#[derive(Serialize)]
pub struct Findings {
    pub unreadable: Vec<Unreadable>,
    /// Readable, but not under the first provider.
    pub stale: Counts,
    pub needing_old_config: Counts,
    /// Keys that do not write and that no value needs.
    pub retirable: Vec<String>,
}

#[derive(Serialize)]
pub struct Status {
    pub values: Vec<Row>,
    /// If false, every count of history is zero for not having been taken.
    pub history_read: bool,
    #[serde(flatten)]
    pub findings: Option<Findings>,
    /// Plain values of secrets, and of the resources that are meant to be encrypted.
    pub plaintext: Counts,
    /// Copies that etcd no longer serves. `None` for a running cluster, whose files are out of reach.
    pub residue: Option<Vec<Residue>>,
    pub warnings: Vec<String>,
}

impl Status {
    pub(super) fn new(mut census: Census, prefix: &DataPrefix, keyring: Option<&Keyring>) -> Result<Self> {
        if census.keys > 0 && census.groups.keys().all(|group| group.resource.is_none()) {
            return Err(no_objects(prefix));
        }
        let mut plaintext = Counts::default();
        for (group, counts) in &census.groups {
            if group.provider == "identity"
                && group.resource.as_ref().is_some_and(|name| census.protected.contains(name))
            {
                plaintext += *counts;
            }
        }
        census.unreadable.sort();
        let findings = keyring.map(|keyring| Findings {
            retirable: retirable(&census, keyring),
            unreadable: std::mem::take(&mut census.unreadable),
            stale: census.stale,
            needing_old_config: census.needing_old_config,
        });
        let values: Vec<_> = census.groups.into_iter().map(|(group, counts)| Row { group, counts }).collect();
        let mut writes = std::collections::BTreeMap::<_, u64>::new();
        for Row { group, counts } in &values {
            *writes.entry(format!("{}:{}", group.provider, group.key)).or_default() += counts.total();
        }
        let warnings = writes.iter().filter_map(|(name, writes)| super::worn_key(name, *writes));
        let warnings = warnings.chain(keyring.and_then(super::secrets_uncovered)).collect();
        Ok(Self { values, history_read: true, findings, plaintext, residue: None, warnings })
    }

    /// With history unknown, no key is known to be spare.
    pub(super) fn without_history(mut self) -> Self {
        self.history_read = false;
        self.findings.iter_mut().for_each(|findings| findings.retirable.clear());
        self.warnings.push(format!(
            "history was not read, since etcd would have to hold more than {} of it in memory; \
             try again after the next compaction, or use --data-dir or --snapshot",
            size(super::watch::MAX_BYTES)
        ));
        self
    }

    pub fn has_unreadable(&self) -> bool {
        self.findings.as_ref().is_some_and(|findings| !findings.unreadable.is_empty())
    }
}

fn retirable(census: &Census, keyring: &Keyring) -> Vec<String> {
    let rules = keyring.rules();
    let is_spare = |slot| match slot {
        IDENTITY => rules.iter().any(|rule| rule.slots[0] != IDENTITY && rule.slots.contains(&IDENTITY)),
        _ => rules.iter().all(|rule| rule.slots[0] != slot),
    };
    let unused = keyring.slots().iter().enumerate().filter(|(id, _)| is_spare(*id) && !census.uses.contains_key(id));
    unused.map(|(_, slot)| slot.name.clone()).collect()
}

impl Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} live, {} in history", number(self.live), number(self.history))
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = |Row { group, counts }: &Row| {
            let resource = group.resource.as_deref().unwrap_or("(outside the prefix)");
            let key = match group.kms_key_id.as_str() {
                "" => group.key.clone(),
                id => format!("{} ({id})", group.key),
            };
            vec![resource.into(), group.provider.clone(), key, number(counts.live), number(counts.history)]
        };
        let headings = ["RESOURCE", "PROVIDER", "KEY", "LIVE", "HISTORY"];
        writeln!(f, "{}\n", table(&headings, 3..5, self.values.iter().map(cells)))?;

        writeln!(f, "Plaintext of secrets and of encrypted resources: {}", self.plaintext)?;
        match &self.residue {
            Some(places) => places.iter().try_for_each(|place| writeln!(f, "  {place}"))?,
            None => writeln!(f, "  Free pages and WALs were not examined: use --data-dir on each member.")?,
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        match &self.findings {
            Some(findings) if findings.unreadable.is_empty() => {
                writeln!(f, "{findings}Every {}value can be read.", if self.history_read { "" } else { "live " })
            }
            Some(findings) => findings.fmt(f),
            None => writeln!(f, "No value was decrypted: pass --encryption-config to check the keys."),
        }
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Not under the first provider: {}", self.stale)?;
        if self.needing_old_config.total() > 0 {
            writeln!(f, "Readable only with the old configuration: {}", self.needing_old_config)?;
        }
        let retirable = if self.retirable.is_empty() { "none".to_owned() } else { self.retirable.join(", ") };
        writeln!(f, "Keys that can be retired: {retirable}")?;
        if self.stale.live == 0 && self.stale.history > 0 {
            writeln!(f, "  Only history is under other keys, and needs them until it has been compacted.")?;
        }
        if self.unreadable.is_empty() {
            return Ok(());
        }
        writeln!(f, "{} cannot be read:", count(self.unreadable.len(), "value"))?;
        for alike in self.unreadable.chunk_by(|a, b| (&a.needs, &a.reason) == (&b.needs, &b.reason)) {
            writeln!(f, "  needs {}: {}", alike[0].needs, alike[0].reason)?;
            for value in alike {
                let place = if value.live { "" } else { ", in history" };
                writeln!(f, "    {} (revision {}{place})", value.key, value.revision)?;
            }
        }
        Ok(())
    }
}
