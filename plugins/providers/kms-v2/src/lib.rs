//! `k8s:enc:kms:v2:NAME:`, then an `EncryptedObject` (`k8s.io/apiserver`, `envelope/kmsv2/v2/api.proto`).
//!
//! The KMS wraps a source that many values share. Since Kubernetes 1.29 the source is a seed, and a value is 32 random
//! bytes followed by AES-GCM under the key that they derive from the seed. Before that it was the data key itself.

use std::collections::BTreeMap;

use migrate_provider::kms::{self, Wrapped};
use migrate_provider::{Cipher, Fault, Freshness, Opened, Provider, Settings, Value, export, open, random, seal};
use prost::Message;
use prost::bytes::Bytes;

const DATA_KEY: i32 = 0;
const SEED: i32 = 1;
const INFO_LENGTH: usize = 32;
const SHORTEST_SEED: u32 = 32;

#[derive(Message)]
struct EncryptedObject {
    #[prost(bytes = "bytes", tag = 1)]
    data: Bytes,
    #[prost(string, tag = 2)]
    key_id: String,
    #[prost(bytes, tag = 3)]
    source: Vec<u8>,
    #[prost(btree_map = "string, bytes", tag = 4)]
    annotations: BTreeMap<String, Vec<u8>>,
    #[prost(int32, tag = 5)]
    source_type: i32,
}

impl EncryptedObject {
    /// Holds a value to the limits that the API server applies on reading.
    fn parse(stored: Vec<u8>) -> Result<Self, Fault> {
        let object = Self::decode(Bytes::from(stored)).or(Err(Fault::Malformed))?;
        let annotations: usize = object.annotations.iter().map(|(name, value)| name.len() + value.len()).sum();
        let valid = [object.key_id.len(), object.source.len()].iter().all(|length| (1..=1024).contains(length))
            && annotations <= 32 * 1024
            && matches!(object.source_type, DATA_KEY | SEED);
        if valid { Ok(object) } else { Err(Fault::Malformed) }
    }
}

struct KmsV2;

impl Provider for KmsV2 {
    fn prefix(settings: Settings) -> String {
        format!("k8s:enc:kms:v2:{}:", settings.name)
    }

    fn seal(settings: Settings, batch: Vec<Value>) -> Result<Vec<Vec<u8>>, Fault> {
        let prefix = Self::prefix(settings);
        let (seed, wrapped) = kms::run_key();
        let mut object = EncryptedObject {
            data: Bytes::new(),
            key_id: wrapped.key_id,
            source: wrapped.ciphertext,
            annotations: wrapped.annotations.into_iter().collect(),
            source_type: SEED,
        };
        let seal = |value: Value| {
            let info = random(INFO_LENGTH as u32);
            object.data = seal(&info, &seed.expand(&info), Cipher::AesGcm, &value)?.into();
            let mut stored = Vec::with_capacity(prefix.len() + object.encoded_len());
            stored.extend_from_slice(prefix.as_bytes());
            object.encode(&mut stored).or(Err(Fault::Unsupported))?;
            Ok(stored)
        };
        batch.into_iter().map(seal).collect()
    }

    fn open(_: Settings, mut batch: Vec<Value>) -> Vec<Result<Opened, Fault>> {
        let objects: Vec<_> =
            batch.iter_mut().map(|value| EncryptedObject::parse(std::mem::take(&mut value.data))).collect();
        let mut positions = BTreeMap::new();
        let mut distinct = Vec::new();
        for object in objects.iter().flatten() {
            positions.entry((&object.source, &object.key_id, &object.annotations)).or_insert_with(|| {
                distinct.push(Wrapped {
                    ciphertext: object.source.clone(),
                    key_id: object.key_id.clone(),
                    annotations: object.annotations.clone().into_iter().collect(),
                });
                distinct.len() - 1
            });
        }
        let sources = kms::unwrap(&distinct);
        let current_key_id = kms::run_key().1.key_id;
        let open = |(value, object): (&Value, &Result<EncryptedObject, Fault>)| {
            let object = object.as_ref().map_err(|fault| *fault)?;
            let position = positions[&(&object.source, &object.key_id, &object.annotations)];
            let source = sources[position].as_ref().ok_or(Fault::Declined)?;
            if object.source_type == DATA_KEY {
                return open(&object.data, source, Cipher::AesGcm, value, Freshness::Stale);
            }
            let (info, sealed) = object.data.split_at_checked(INFO_LENGTH).ok_or(Fault::Malformed)?;
            if source.length() < SHORTEST_SEED {
                return Err(Fault::Malformed);
            }
            let freshness = if object.key_id == current_key_id { Freshness::Current } else { Freshness::Stale };
            open(sealed, &source.expand(info), Cipher::AesGcm, value, freshness)
        };
        batch.iter().zip(&objects).map(open).collect()
    }
}

export!(KmsV2);
