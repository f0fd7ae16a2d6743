//! `k8s:enc:kms:v2:NAME:`, then an `EncryptedObject` (`k8s.io/apiserver`, `envelope/kmsv2/v2/api.proto`).
//!
//! The KMS wraps a source that many values share. Since Kubernetes 1.29 the source is a seed, and a value is 32 random
//! bytes followed by AES-GCM under the key that they derive from the seed. Before that it was the data key itself.

use std::collections::BTreeMap;

use migrate_provider::kms::{self, Wrapped};
use migrate_provider::{Cipher, Fault, Freshness, Key, Opened, Provider, Settings, Value, export, open, random};
use prost::Message;

const DATA_KEY: i32 = 0;
const SEED: i32 = 1;
const INFO_LENGTH: usize = 32;
const SHORTEST_SEED: u32 = 32;
/// Field 1, with a length.
const DATA_TAG: u8 = 1 << 3 | 2;

/// All but `data` is the same in many values, so it is encoded and decoded once for all of them.
#[derive(Message)]
struct EncryptedObject {
    #[prost(bytes, optional, tag = 1)]
    data: Option<Vec<u8>>,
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
    fn parse(stored: &[u8]) -> Option<Self> {
        let object = Self::decode(stored).ok()?;
        let annotations: usize = object.annotations.iter().map(|(name, value)| name.len() + value.len()).sum();
        let valid = [object.key_id.len(), object.source.len()].iter().all(|length| (1..=1024).contains(length))
            && annotations <= 32 * 1024
            && matches!(object.source_type, DATA_KEY | SEED);
        valid.then_some(object)
    }

    fn wrapped(&self) -> Wrapped {
        let annotations = self.annotations.clone().into_iter().collect();
        Wrapped { ciphertext: self.source.clone(), key_id: self.key_id.clone(), annotations }
    }
}

/// The data, if it comes first as the API server writes it, and the other fields.
fn split_data(stored: &[u8]) -> (&[u8], &[u8]) {
    let split = || {
        let mut rest = stored.strip_prefix(&[DATA_TAG])?;
        let length = prost::decode_length_delimiter(&mut rest).ok()?;
        rest.split_at_checked(length)
    };
    split().unwrap_or((&[], stored))
}

/// An unwrapped source, and the object that named it.
struct Source {
    key: Key,
    object: EncryptedObject,
    freshness: Freshness,
}

impl Source {
    fn new(object: EncryptedObject, key: Option<Key>, current_key_id: &str) -> Result<Self, Fault> {
        let key = key.ok_or(Fault::Declined)?;
        if object.source_type == SEED && key.length() < SHORTEST_SEED {
            return Err(Fault::Malformed);
        }
        let is_current = object.source_type == SEED && object.key_id == current_key_id;
        Ok(Self { key, object, freshness: if is_current { Freshness::Current } else { Freshness::Stale } })
    }

    fn open(&self, data: &[u8], value: &Value) -> Result<Opened, Fault> {
        // In protobuf, the last of a field's values counts.
        let data = self.object.data.as_deref().unwrap_or(data);
        if self.object.source_type == DATA_KEY {
            return open(data, &self.key, Cipher::AesGcm, value, self.freshness);
        }
        let (info, sealed) = data.split_at_checked(INFO_LENGTH).ok_or(Fault::Malformed)?;
        open(sealed, &self.key.expand(info), Cipher::AesGcm, value, self.freshness)
    }
}

struct KmsV2;

impl Provider for KmsV2 {
    fn prefix(settings: Settings) -> String {
        format!("k8s:enc:kms:v2:{}:", settings.name)
    }

    fn seal(settings: Settings, batch: Vec<Value>) -> Result<Vec<Vec<u8>>, Fault> {
        let prefix = Self::prefix(settings);
        let (seed, Wrapped { ciphertext: source, key_id, annotations }) = kms::run_key();
        let annotations = annotations.into_iter().collect();
        let shared = EncryptedObject { data: None, key_id, source, annotations, source_type: SEED }.encode_to_vec();
        // A batch has at most 256 values, which is well within one call's randomness.
        let infos = random((INFO_LENGTH * batch.len()) as u32);
        let mut length = Vec::new();
        let seal = |(value, info): (Value, &[u8])| {
            let sealed = seed.expand(info).seal(Cipher::AesGcm, &value.data, &value.path)?;
            length.clear();
            prost::encode_length_delimiter(info.len() + sealed.len(), &mut length).or(Err(Fault::Unsupported))?;
            Ok([prefix.as_bytes(), &[DATA_TAG], &length, info, &sealed, &shared].concat())
        };
        batch.into_iter().zip(infos.chunks(INFO_LENGTH)).map(seal).collect()
    }

    fn open(_: Settings, batch: Vec<Value>) -> Vec<Result<Opened, Fault>> {
        let (mut positions, mut objects) = (BTreeMap::new(), Vec::new());
        let mut locate = |stored| {
            let (data, shared) = split_data(stored);
            let position = positions.entry(shared).or_insert_with(|| {
                objects.push(EncryptedObject::parse(shared)?);
                Some(objects.len() - 1)
            });
            position.map(|position| (data, position))
        };
        let located: Vec<_> = batch.iter().map(|value| locate(&value.data)).collect();
        let keys = kms::unwrap(&objects.iter().map(EncryptedObject::wrapped).collect::<Vec<_>>());
        let current_key_id = kms::run_key().1.key_id;
        let sources: Vec<_> =
            objects.into_iter().zip(keys).map(|(object, key)| Source::new(object, key, &current_key_id)).collect();
        let open = |(value, located): (&Value, Option<(&[u8], usize)>)| {
            let (data, position) = located.ok_or(Fault::Malformed)?;
            sources[position].as_ref().map_err(|fault| *fault)?.open(data, value)
        };
        batch.iter().zip(located).map(open).collect()
    }
}

export!(KmsV2);
