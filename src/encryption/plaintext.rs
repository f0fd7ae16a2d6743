//! Recognises the encodings in which the API server stores objects. Values are never re-encoded.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;

use crate::format::wire::{Value, each_field, take_field};
use crate::kubernetes::object::{BASE64_PROTOBUF, CBOR, PROTOBUF};

const YAML: &[u8] = b"apiVersion: ";

/// Whether the bytes start as a stored object does.
pub fn starts_as_object(bytes: &[u8]) -> bool {
    [PROTOBUF, b"{\"", CBOR, BASE64_PROTOBUF, YAML].iter().any(|magic| bytes.starts_with(magic))
}

/// Whether the bytes are well formed from end to end, which random ones as good as never are.
pub fn is_object(bytes: &[u8]) -> bool {
    if let Some(envelope) = bytes.strip_prefix(PROTOBUF) {
        let well_formed = |message| each_field(message, |_, _| Some(())).is_some();
        well_formed(envelope) && api_version(bytes).is_some() && field(envelope, 2).is_some_and(well_formed)
    } else if bytes.starts_with(b"{") {
        str::from_utf8(bytes).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
    } else if let Some(mut item) = bytes.strip_prefix(CBOR) {
        match ciborium::from_reader::<IgnoredAny, _>(&mut item) {
            Ok(_) => item.is_empty(),
            Err(error) => matches!(error, ciborium::de::Error::RecursionLimitExceeded),
        }
    } else if bytes.starts_with(BASE64_PROTOBUF) {
        BASE64_STANDARD.decode(bytes).is_ok_and(|decoded| is_object(&decoded))
    } else {
        bytes.starts_with(YAML) && str::from_utf8(bytes).is_ok()
    }
}

/// The API group of a built-in object; empty for the core group.
pub fn group(bytes: &[u8]) -> Option<&str> {
    api_version(bytes).map(|version| version.split_once('/').map_or("", |(group, _)| group))
}

fn api_version(bytes: &[u8]) -> Option<&str> {
    #[derive(serde::Deserialize)]
    struct Typed<'a> {
        #[serde(rename = "apiVersion")]
        api_version: &'a str,
    }
    if let Some(envelope) = bytes.strip_prefix(PROTOBUF) {
        str::from_utf8(field(field(envelope, 1)?, 1)?).ok()
    } else if let Some(rest) = bytes.strip_prefix(YAML) {
        str::from_utf8(rest).ok()?.lines().next()
    } else {
        serde_json::from_slice::<Typed>(bytes).ok().map(|typed| typed.api_version)
    }
}

/// The first field of that number that holds bytes. What follows it is not looked at.
pub fn field(mut message: &[u8], wanted: u32) -> Option<&[u8]> {
    std::iter::from_fn(|| take_field(&mut message)).find_map(|(number, value)| match value {
        Value::Bytes(bytes) if number == wanted => Some(bytes),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEPLOYMENT: &[u8] = b"k8s\0\x0a\x0c\x0a\x07apps/v1\x12\x01D\x12\x02\x0a\x00\x1a\x00";

    #[test]
    fn each_encoding_is_recognised_whole_and_not_when_cut_short() {
        let base64 = BASE64_STANDARD.encode(DEPLOYMENT);
        for object in [DEPLOYMENT, b"{\"a\":[1]}", b"\xd9\xd9\xf7\xa1\x41a\x01", base64.as_bytes()] {
            assert!(is_object(object) && starts_as_object(object), "{object:?}");
            assert!(!is_object(&object[..object.len() - 1]), "{object:?}");
        }
        assert_eq!([DEPLOYMENT, br#"{"apiVersion":"v1"}"#, b"{}"].map(group), [Some("apps"), Some(""), None]);
    }

    #[test]
    fn random_bytes_are_no_object_even_after_a_lucky_start() {
        let mut random = fastrand::Rng::with_seed(5);
        for start in [PROTOBUF, b"{"].into_iter().cycle().take(3000) {
            let bytes = [start, &std::array::from_fn::<_, 63, _>(|_| random.u8(..))].concat();
            assert!(!is_object(&bytes), "{bytes:?}");
        }
    }
}
