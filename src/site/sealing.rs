//! Keeps encrypted values encrypted, and readable, while steps change and move them.

use super::task::Stored;
use crate::encryption::{Keyring, Pair, is_encrypted, is_path_bound, label};
use crate::error::{Error, Result};
use crate::online::{Edit, Fate};
use crate::text::printable;

/// The encryption config under each API server prefix that keys lie under or move to.
#[derive(Clone)]
pub struct Keyrings(pub Vec<Keyring>);

impl Keyrings {
    /// The keyring with the longest prefix of the key, or else the first.
    fn owner(&self, key: &[u8]) -> usize {
        let prefix = |n: &usize| self.0[*n].prefix().as_str().as_bytes();
        (0..self.0.len()).filter(|n| key.starts_with(prefix(n))).max_by_key(|n| prefix(n).len()).unwrap_or(0)
    }

    /// "aesgcm:k for secrets", if the value is encrypted. An API server's keys are configured by resource.
    pub fn key_use(&self, key: &[u8], value: &[u8]) -> Option<String> {
        let resource = self.0[self.owner(key)].prefix().resource(key).filter(|_| is_encrypted(value))?;
        Some(format!("{} for {}", label(value), printable(resource.to_string())))
    }

    /// Gives each value to its keyring.
    fn each(&self, values: &[Pair], work: impl Fn(&Keyring, &[Pair]) -> Result<Vec<Vec<u8>>>) -> Result<Vec<Vec<u8>>> {
        let mut results = vec![Vec::new(); values.len()];
        for (n, keyring) in self.0.iter().enumerate() {
            let (positions, own): (Vec<_>, Vec<Pair>) =
                values.iter().copied().enumerate().filter(|(_, (key, _))| self.owner(key) == n).unzip();
            positions.into_iter().zip(work(keyring, &own)?).for_each(|(at, result)| results[at] = result);
        }
        Ok(results)
    }
}

/// An edit in plaintext.
#[derive(Clone, Default)]
pub struct Draft {
    pub fate: Fate,
    /// With no value, a key gets the entry's.
    pub adds: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

/// Fills in the plaintext of each wanted entry that is encrypted and has none yet.
pub fn open(
    keyrings: &Keyrings,
    batch: &[Stored],
    opened: &mut [Option<Vec<u8>>],
    wanted: impl Fn(usize) -> bool,
) -> Result<()> {
    let sealed = |at: &usize| opened[*at].is_none() && is_encrypted(batch[*at].value) && wanted(*at);
    let positions: Vec<_> = (0..batch.len()).filter(sealed).collect();
    if !positions.is_empty() {
        let values: Vec<_> = positions.iter().map(|at| (batch[*at].key, batch[*at].value)).collect();
        positions
            .into_iter()
            .zip(keyrings.each(&values, Keyring::open_all)?)
            .for_each(|(at, plain)| opened[at] = Some(plain));
    }
    Ok(())
}

/// The edits as they are to be stored. Whatever a step writes is sealed as the API server would seal it there.
pub fn finish(
    keyrings: Option<&Keyrings>,
    batch: &[Stored],
    mut opened: Vec<Option<Vec<u8>>>,
    drafts: Vec<Draft>,
) -> Result<Vec<Edit>> {
    if let Some(keyrings) = keyrings {
        open(keyrings, batch, &mut opened, |at| drafts[at].adds.iter().any(|(_, value)| value.is_none()))?;
    }
    let complete = |((entry, opened), Draft { fate, adds }): ((&Stored, &Option<Vec<u8>>), Draft)| {
        let old = opened.as_deref().unwrap_or(entry.value);
        Edit {
            fate: if matches!(&fate, Fate::Put { value, .. } if value == old) { Fate::Keep } else { fate },
            adds: adds.into_iter().map(|(key, value)| (key, value.unwrap_or_else(|| old.into()))).collect(),
        }
    };
    let mut edits: Vec<_> = batch.iter().zip(&opened).zip(drafts).map(complete).collect();

    let mut writes: Vec<(&Stored, &[u8], &mut Vec<u8>)> = Vec::new();
    for (entry, Edit { fate, adds }) in batch.iter().zip(&mut edits) {
        if let Fate::Put { value, .. } = fate {
            writes.push((entry, entry.key, value));
        }
        writes.extend(adds.iter_mut().map(|(key, value)| (entry, &key[..], value)));
    }
    if let Some(keyrings) = keyrings.filter(|_| !writes.is_empty()) {
        let plain: Vec<_> = writes.iter().map(|(_, key, value)| (*key, &value[..])).collect();
        let sealed = keyrings.each(&plain, Keyring::seal_all)?;
        writes.iter_mut().zip(sealed).for_each(|((.., value), sealed)| **value = sealed);
    }
    writes.iter().try_for_each(|(entry, key, value)| guard(entry, key, value, keyrings.is_some()))?;
    Ok(edits)
}

fn guard(source: &Stored, key: &[u8], value: &[u8], has_config: bool) -> Result<()> {
    if !is_encrypted(source.value) || (has_config && is_encrypted(value)) {
        return Ok(());
    }
    let what = if !is_encrypted(value) {
        format!("leave a plain value at {}", printable(key))
    } else if value != source.value {
        "alter its ciphertext".into()
    } else if is_path_bound(value) {
        format!("move it to {}, where it cannot be decrypted", printable(key))
    } else {
        return Ok(());
    };
    let (source_key, provider) = (printable(source.key), label(source.value));
    Err(Error::refused(format!("{source_key} is encrypted ({provider}), and the step would {what}")).hint(
        if has_config {
            "the config's first provider for that key must encrypt; for a move to another --etcd-prefix, pass \
             --new-etcd-data-prefix"
        } else {
            "pass --encryption-config, so that the step sees plaintext and its changes are sealed again"
        },
    ))
}
