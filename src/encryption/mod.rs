//! Kubernetes' encryption at rest: its configuration, an audit of a store against it, and re-keying.

mod config;
mod keyring;
mod label;
mod plaintext;
mod wire;

use std::path::PathBuf;

pub use keyring::{Keyring, Pair};
pub use label::{is_encrypted, is_path_bound, label};

use crate::error::Result;
use crate::kubernetes::resource::DataPrefix;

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
