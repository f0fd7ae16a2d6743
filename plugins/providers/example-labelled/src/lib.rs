//! A site's own format: AES-GCM under a key derived from the configured one and the provider's `options`, so that
//! tenants who share a configured key cannot read each other's values.

use migrate_provider::{Cipher, Fault, Freshness, Key, Opened, Provider, Settings, Value, export, open, seal};

struct Labelled;

fn derived_key(settings: &Settings) -> Result<Key, Fault> {
    Ok(settings.key.as_ref().ok_or(Fault::Unsupported)?.expand(settings.options.as_bytes()))
}

impl Provider for Labelled {
    fn prefix(settings: Settings) -> String {
        format!("k8s:enc:labelled:v1:{}:", settings.name)
    }

    fn seal(settings: Settings, batch: Vec<Value>) -> Result<Vec<Vec<u8>>, Fault> {
        let key = derived_key(&settings)?;
        let prefix = Self::prefix(settings);
        batch.iter().map(|value| seal(prefix.as_bytes(), &key, Cipher::AesGcm, value)).collect()
    }

    fn open(settings: Settings, batch: Vec<Value>) -> Vec<Result<Opened, Fault>> {
        let key = derived_key(&settings);
        let key = || key.as_ref().map_err(|fault| *fault);
        batch.iter().map(|value| open(&value.data, key()?, Cipher::AesGcm, value, Freshness::Current)).collect()
    }
}

export!(Labelled);
