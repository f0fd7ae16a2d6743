//! `k8s:enc:kms:v1:NAME:`, the length of the wrapped data key (u16, big-endian), that key, then the ciphertext.
//!
//! Each value has a data key of its own. Kubernetes 1.25 and later write AES-GCM, earlier releases AES-CBC, and
//! nothing in the value says which.

use migrate_provider::kms::{self, Wrapped};
use migrate_provider::{Cipher, Fault, Freshness, Key, Opened, Provider, Settings, Value, export, open, seal};

struct KmsV1;

impl Provider for KmsV1 {
    fn prefix(settings: Settings) -> String {
        format!("k8s:enc:kms:v1:{}:", settings.name)
    }

    fn seal(settings: Settings, batch: Vec<Value>) -> Result<Vec<Vec<u8>>, Fault> {
        let prefix = Self::prefix(settings);
        let keys: Vec<_> = batch.iter().map(|_| Key::generate()).collect();
        let wrapped = kms::wrap(&keys.iter().collect::<Vec<_>>());
        let seal = |((value, key), wrapped): ((Value, Key), Wrapped)| {
            let length = u16::try_from(wrapped.ciphertext.len()).or(Err(Fault::Unsupported))?;
            let header = [prefix.as_bytes(), &length.to_be_bytes(), &wrapped.ciphertext].concat();
            seal(&header, &key, Cipher::AesGcm, &value)
        };
        batch.into_iter().zip(keys).zip(wrapped).map(seal).collect()
    }

    fn open(_: Settings, batch: Vec<Value>) -> Vec<Result<Opened, Fault>> {
        let wrapped = batch.iter().filter_map(|value| split(&value.data)).map(|(wrapped, _)| Wrapped {
            ciphertext: wrapped.to_vec(),
            key_id: String::new(),
            annotations: Vec::new(),
        });
        let mut keys = kms::unwrap(&wrapped.collect::<Vec<_>>()).into_iter();
        let open = |value: Value| {
            let (_, sealed) = split(&value.data).ok_or(Fault::Malformed)?;
            let key = keys.next().flatten().ok_or(Fault::Declined)?;
            open(sealed, &key, Cipher::AesGcm, &value, Freshness::Unknown)
                .or_else(|fault| open(sealed, &key, Cipher::AesCbc, &value, Freshness::Stale).or(Err(fault)))
        };
        batch.into_iter().map(open).collect()
    }
}

/// The wrapped data key and the ciphertext.
fn split(data: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = data.split_first_chunk()?;
    rest.split_at_checked(u16::from_be_bytes(*length).into())
}

export!(KmsV1);
