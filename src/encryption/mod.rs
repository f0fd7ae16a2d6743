//! Kubernetes' encryption at rest: its configuration, an audit of a store against it, and re-keying.

mod census;
mod config;
pub mod files;
mod keyring;
mod label;
pub mod offline;
pub mod online;
mod plaintext;
mod reseal;
mod residue;
mod status;
mod survey;
mod watch;

use std::path::PathBuf;

pub use keyring::{Keyring, Pair};
pub use label::{is_encrypted, is_path_bound, label};
pub use reseal::Rewritten;
pub use status::Status;

use crate::error::{Error, Result};
use crate::kubernetes::resource::{DataPrefix, Resource};
use crate::text::number;

const SECRETS: Resource = Resource { plural: "secrets", group: Some("") };

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Encryption")]
#[group(id = "encryption")]
pub struct Flags {
    /// The API server's EncryptionConfiguration
    #[arg(long, value_name = "FILE")]
    pub encryption_config: Option<PathBuf>,
    /// An earlier configuration, whose keys only read (repeatable)
    #[arg(long, value_name = "FILE", requires = "encryption_config")]
    pub old_encryption_config: Vec<PathBuf>,
    /// Add a provider, or replace aesgcm, aescbc, secretbox, kms-v1 or kms-v2 (repeatable)
    #[arg(long, value_name = "NAME=FILE.wasm", requires = "encryption_config", value_parser = named_file)]
    pub provider: Vec<(String, PathBuf)>,
}

impl Flags {
    /// `None` without `--encryption-config`.
    pub fn load(&self, prefix: &DataPrefix) -> Result<Option<Keyring>> {
        let load = |config: &PathBuf| Keyring::load(config, &self.old_encryption_config, &self.provider, prefix);
        self.encryption_config.as_ref().map(load).transpose()
    }
}

fn named_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let named = text.split_once('=').filter(|(name, file)| !name.is_empty() && !file.is_empty());
    named.map(|(name, file)| (name.into(), file.into())).ok_or("expected NAME=FILE.wasm")
}

/// Under a wrong prefix an audit would pass, and a rewrite succeed, having looked at nothing.
fn no_objects(prefix: &DataPrefix) -> Error {
    Error::refused(format!("the store has keys, but no Kubernetes object under {prefix}"))
        .hint("pass the API server's --etcd-prefix as --etcd-data-prefix")
}

/// AES-GCM with random nonces wears a key out. The values in the store are a lower bound on its writes.
fn worn_key(name: &str, values: u64) -> Option<String> {
    const ADVISED_WRITES: u64 = 200_000;
    (name.starts_with("aesgcm:") && values > ADVISED_WRITES).then(|| {
        let (values, advised) = (number(values), number(ADVISED_WRITES));
        format!("{name} has sealed at least {values} values, and Kubernetes advises {advised} at most; move to KMS v2")
    })
}

/// The API server accepts a misspelt resource in silence.
fn secrets_uncovered(keyring: &Keyring) -> Option<String> {
    let covered = keyring.rules().iter().any(|rule| rule.name.covers(SECRETS));
    (!covered).then(|| "the configuration has no rule for `secrets`, so the API server stores them as plaintext".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_aesgcm_key_past_the_advised_writes_is_worn() {
        assert!(worn_key("aesgcm:a", 200_001).unwrap().contains("200,001"));
        assert_eq!([worn_key("aesgcm:a", 200_000), worn_key("kms-v2:a", 200_001)], [None, None]);
    }
}
