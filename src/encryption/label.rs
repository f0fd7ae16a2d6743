//! What a stored value says about its own encryption, with no key at hand: `k8s:enc:PROVIDER:VERSION:NAME:`.

use std::fmt::{self, Display};

use super::plaintext::field;
use crate::text::printable;

pub(super) const MARKER: &[u8] = b"k8s:enc:";
/// A damaged prefix must not put a whole ciphertext into a report.
const LONGEST_PART: usize = 256;

pub fn is_encrypted(stored: &[u8]) -> bool {
    stored.starts_with(MARKER)
}

/// Whether the value may become unreadable under another etcd key. KMS v1 does not mark its unbound mode.
pub fn is_path_bound(stored: &[u8]) -> bool {
    is_encrypted(stored) && !matches!(Label::of(stored).provider, b"aescbc" | b"secretbox")
}

/// `aesgcm:key1`, `kms-v2:main` or `identity`.
pub fn label(stored: &[u8]) -> String {
    Label::of(stored).to_string()
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Label<'a> {
    pub provider: &'a [u8],
    pub key: &'a [u8],
    /// The KMS's own key, which only KMS v2 records.
    pub key_id: &'a [u8],
}

impl<'a> Label<'a> {
    /// Takes the key's name to end at the first colon.
    pub fn of(stored: &'a [u8]) -> Self {
        Self::with_prefix(stored, None)
    }

    /// A name may hold colons, so only a configured prefix tells for certain where it ends.
    pub fn with_prefix(stored: &'a [u8], prefix_length: Option<usize>) -> Self {
        let unnamed = |provider| Self { provider, key: b"", key_id: b"" };
        let Some(rest) = stored.strip_prefix(MARKER) else { return unnamed(b"identity") };
        let part = |bytes: &'a [u8]| {
            let end = bytes.iter().take(LONGEST_PART).position(|byte| *byte == b':')?;
            Some((&bytes[..end], &bytes[end + 1..]))
        };
        let parse = || {
            let (provider, rest) = part(rest)?;
            let (version, rest) = part(rest)?;
            let (key, body) = match prefix_length {
                Some(length) => (stored.get(stored.len() - rest.len()..length - 1)?, &stored[length..]),
                None => part(rest)?,
            };
            Some(match (provider, version) {
                (b"kms", b"v1") => Self { provider: b"kms-v1", key, key_id: b"" },
                (b"kms", b"v2") => Self { provider: b"kms-v2", key, key_id: key_id(body).unwrap_or_default() },
                _ => Self { provider, key, key_id: b"" },
            })
        };
        parse().unwrap_or(unnamed(b"unknown"))
    }
}

/// Field 2 of an `EncryptedObject`.
fn key_id(object: &[u8]) -> Option<&[u8]> {
    field(object, 2).filter(|id| id.len() <= 1024)
}

impl Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.key.is_empty() { "" } else { ":" };
        write!(f, "{}{colon}{}", printable(self.provider), printable(self.key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_come_from_the_prefix() {
        assert_eq!(label(b"k8s\0..."), "identity");
        assert_eq!(label(b"k8s:enc:aescbc:v1:a:b:..."), "aescbc:a");
        assert_eq!(Label::with_prefix(b"k8s:enc:aescbc:v1:a:b:...", Some(22)).key, b"a:b");
        assert_eq!(label(b"k8s:enc:aescbc"), "unknown");
        let kms = Label::of(b"k8s:enc:kms:v2:main:\x0a\x03abc\x12\x02id");
        assert_eq!((kms.to_string().as_str(), kms.key_id), ("kms-v2:main", &b"id"[..]));
    }

    #[test]
    fn a_value_is_taken_as_bound_unless_its_provider_is_known_not_to_bind() {
        let bound = |provider| is_path_bound(format!("k8s:enc:{provider}:v1:k:...").as_bytes());
        assert_eq!(["aesgcm", "kms", "novel", "aescbc", "secretbox"].map(bound), [true, true, true, false, false]);
        assert!(!is_path_bound(b"{}"));
    }
}
