//! Stored objects, as `kubectl get` shows them.

use std::collections::BTreeSet;

use base64::Engine;
use ciborium::Value as Cbor;
use serde_json::Value;

use super::{crd, protobuf};
use crate::error::{Error, Result};

pub const PROTOBUF: &[u8] = b"k8s\0";
/// How etcd2 held protobuf: the magic in base64.
pub const BASE64_PROTOBUF: &[u8] = b"azhzA";
pub const CBOR: &[u8] = b"\xd9\xd9\xf7";
/// Marks bytes that JSON shows in base64; Kubernetes writes its strings as unmarked bytes.
const CBOR_BASE64_TAG: u64 = 22;

pub struct Object {
    pub json: Value,
    /// Protobuf fields that hold something but are not in the schema, and so are missing from `json`.
    pub unknown_fields: BTreeSet<String>,
}

impl Object {
    /// `None` if the value is no Kubernetes object. `revision` is the key's `mod_revision`, or its v2 index.
    pub fn decode(value: &[u8], revision: u64) -> Result<Option<Self>> {
        let unwrapped = value.starts_with(BASE64_PROTOBUF).then(|| base64::prelude::BASE64_STANDARD.decode(value).ok());
        let value = unwrapped.as_ref().and_then(Option::as_deref).unwrap_or(value);
        let (mut json, unknown_fields) = match value.strip_prefix(PROTOBUF) {
            Some(envelope) => protobuf::decode(envelope)?,
            None if value.starts_with(CBOR) => (self_describing(value)?, BTreeSet::new()),
            None if value.starts_with(b"{") => (self_describing(value).unwrap_or_default(), BTreeSet::new()),
            None => return Ok(None),
        };
        if !(json["apiVersion"].is_string() && json["kind"].is_string() && json["metadata"].is_object()) {
            return Ok(None);
        }
        crd::bring_to_v1(&mut json);
        json["metadata"]["resourceVersion"] = revision.to_string().into();
        json.sort_all_objects();
        Ok(Some(Self { json, unknown_fields }))
    }

    /// kubectl does so unless it is given `--show-managed-fields`.
    pub fn hide_managed_fields(&mut self) {
        self.json["metadata"].as_object_mut().expect("checked when decoded").shift_remove("managedFields");
    }
}

/// Reads JSON or CBOR. The error never quotes the value, which may be a secret.
pub(super) fn self_describing(bytes: &[u8]) -> Result<Value> {
    let json = match bytes.strip_prefix(CBOR) {
        Some(cbor) => ciborium::from_reader(cbor).ok().and_then(from_cbor),
        None => serde_json::from_slice(bytes).ok(),
    };
    json.ok_or_else(|| Error::failed("its JSON or CBOR is malformed, or nested too deeply"))
}

fn from_cbor(cbor: Cbor) -> Option<Value> {
    Some(match cbor {
        Cbor::Null => Value::Null,
        Cbor::Bool(value) => value.into(),
        Cbor::Integer(value) => serde_json::Number::from_i128(value.into())?.into(),
        Cbor::Float(value) => value.into(),
        Cbor::Text(text) => text.into(),
        Cbor::Bytes(text) => String::from_utf8_lossy(&text).into(),
        Cbor::Tag(CBOR_BASE64_TAG, bytes) => base64::prelude::BASE64_STANDARD.encode(bytes.as_bytes()?).into(),
        Cbor::Tag(_, inner) => from_cbor(*inner)?,
        Cbor::Array(items) => items.into_iter().map(from_cbor).collect::<Option<_>>()?,
        Cbor::Map(entries) => {
            let entry = |(key, value)| Some((from_cbor(key)?.as_str()?.to_owned(), from_cbor(value)?));
            Value::Object(entries.into_iter().map(entry).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &[u8] =
        b"k8s\0\x0a\x0c\x0a\x02v1\x12\x06Secret\x12\x0f\x0a\x03\x0a\x01a\x12\x06\x0a\x01k\x12\x01v\x78\x01";

    #[test]
    fn protobuf_is_read_bare_or_in_base64_and_unknown_fields_are_named() {
        for value in [SECRET.to_vec(), base64::prelude::BASE64_STANDARD.encode(SECRET).into()] {
            let object = Object::decode(&value, 7).unwrap().unwrap();
            let expected = r#"{"apiVersion":"v1","data":{"k":"dg=="},"kind":"Secret","metadata":{"name":"a","resourceVersion":"7"}}"#;
            assert_eq!(object.json.to_string(), expected);
            assert_eq!(Vec::from_iter(object.unknown_fields), ["field 15 of core/v1.Secret"]);
        }
    }

    #[test]
    fn other_values_are_not_taken_for_objects() {
        for value in ["", "text", "{", "{\"kind\":\"x\"}", "azhzA!", "k8s:enc:aesgcm:v1:a:"] {
            assert!(Object::decode(value.as_bytes(), 1).unwrap().is_none(), "{value}");
        }
    }

    #[test]
    fn damage_never_panics() {
        for at in 0..SECRET.len() {
            for byte in 0..=255 {
                let _ = Object::decode(&[&SECRET[..at], &[byte], &SECRET[at + 1..]].concat(), 1);
            }
        }
        assert!(Object::decode(&SECRET[..SECRET.len() - 1], 1).is_err());
        assert!(Object::decode(&[CBOR, &[0x81; 100_000]].concat(), 1).is_err());
    }

    /// `scripts/kubernetes-schema/generate` runs this on the samples that k8s.io/api publishes of every kind.
    #[test]
    #[ignore = "needs the k8s.io/api module"]
    fn every_published_sample_decodes_to_its_json() {
        let samples = std::fs::read_dir(std::env::var("KUBERNETES_SAMPLES").unwrap()).unwrap();
        let mut compared = 0;
        for path in samples.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("pb".as_ref())) {
            let expected: Value = serde_json::from_slice(&std::fs::read(path.with_extension("json")).unwrap()).unwrap();
            let (api_version, kind) =
                (expected["apiVersion"].as_str().unwrap_or_default(), expected["kind"].as_str().unwrap_or_default());
            if super::super::schema::message_of(api_version, kind).is_some() {
                let decoded = protobuf::decode(&std::fs::read(&path).unwrap()[PROTOBUF.len()..]).unwrap();
                assert_eq!(decoded, (expected, BTreeSet::new()), "{}", path.display());
                compared += 1;
            }
        }
        assert!(compared > 100, "{compared}");
    }
}
