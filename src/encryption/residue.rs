//! Finds copies of values in bytes that etcd no longer serves: free pages, WAL records, old snapshots and backups.
//!
//! Such bytes have no structure to walk, so the search is for the key prefix, in the shapes that etcd writes:
//!
//! | Shape | Before the key | After it |
//! |---|---|---|
//! | a row of the db | field 1 | numbers, then the value in field 5 |
//! | a v3 put in the WAL | field 1 | the value in field 2 |
//! | a v2 request in the WAL | field 3, `/1` | the value in field 4 |
//! | a v2 store in a raft snapshot | `"/1` | JSON members, one of them `Value` |

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memchr::memmem;
use prost::encoding::{WireType, decode_key, decode_varint};
use serde::Serialize;

use super::label::{is_encrypted, label};
use super::plaintext::starts_as_object;
use crate::error::{IoContext, Result};
use crate::kubernetes::resource::{DataPrefix, Resource};
use crate::parallel;
use crate::text::{count, number};

const CHUNK: u64 = 1 << 20;
/// Covers the longest key and the prefix of its value, on either side of a chunk.
const MARGIN: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    FreePages,
    Wal,
    KeptOriginal,
    OtherFiles,
}

#[derive(Serialize)]
pub struct Residue {
    pub place: Place,
    /// Plain copies of values that are meant to be secret.
    pub plaintext: u64,
    /// Encrypted copies, by provider and key.
    pub encrypted: BTreeMap<String, u64>,
}

pub(super) struct Search<'a> {
    pub prefix: &'a DataPrefix,
    pub is_protected: &'a (dyn Fn(Resource) -> bool + Sync),
}

impl Residue {
    pub(super) fn new(place: Place) -> Self {
        Self { place, plaintext: 0, encrypted: BTreeMap::new() }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.plaintext += other.plaintext;
        other.encrypted.into_iter().for_each(|(label, copies)| *self.encrypted.entry(label).or_default() += copies);
    }
}

impl Search<'_> {
    /// Searches the given parts of a file, as far as it reaches.
    pub fn file(&self, path: &Path, parts: impl IntoIterator<Item = Range<u64>>, place: Place) -> Result<Residue> {
        let file = File::open(path).cannot("open", path)?;
        let size = file.metadata().cannot("examine", path)?.len();
        let chunks_of = |part: Range<u64>| {
            let end = part.end.min(size);
            (part.start..end).step_by(CHUNK as usize).map(move |start| (start..end.min(start + CHUNK), part.start..end))
        };
        let chunks: Vec<_> = parts.into_iter().flat_map(chunks_of).collect();
        let search = |n: usize| {
            let (chunk, part) = &chunks[n];
            let start = chunk.start.saturating_sub(MARGIN).max(part.start);
            let mut bytes = vec![0; (part.end.min(chunk.end + MARGIN) - start) as usize];
            file.read_exact_at(&mut bytes, start).cannot("read", path)?;
            Ok(self.bytes(&bytes, (chunk.start - start) as usize..(chunk.end - start) as usize, place))
        };
        let mut found = Residue::new(place);
        parallel::in_order(chunks.len(), search, |more| {
            found.merge(more);
            Ok(())
        })?;
        Ok(found)
    }

    /// Counts the records whose key starts `within` the bytes.
    fn bytes(&self, bytes: &[u8], within: Range<usize>, place: Place) -> Residue {
        let mut found = Residue::new(place);
        let starts = memmem::find_iter(bytes, self.prefix.as_str()).filter(|start| within.contains(start));
        for (key, value) in starts.filter_map(|start| record(&bytes[..start], &bytes[start..])) {
            let Some(resource) = self.prefix.resource(key) else { continue };
            if is_encrypted(value) {
                *found.encrypted.entry(label(value)).or_default() += 1;
            } else if (self.is_protected)(resource) {
                found.plaintext += 1;
            }
        }
        found
    }
}

/// The key that `rest` starts with, and the bytes from the start of its value on.
fn record<'a>(before: &[u8], rest: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let v2 = || {
        let before = before.strip_suffix(b"/1")?;
        length_at_end(before, 3).and_then(|length| protobuf_record(rest, length.checked_sub(2)?, &[4])).or_else(|| {
            before.ends_with(b"\"").then_some(())?;
            json_record(rest)
        })
    };
    length_at_end(before, 1).and_then(|length| protobuf_record(rest, length, &[2, 5])).or_else(v2)
}

/// The length in the header of a `bytes` field that ends where `before` does.
fn length_at_end(before: &[u8], field: u8) -> Option<usize> {
    let tag = field << 3 | WireType::LengthDelimited as u8;
    match *before {
        [.., found, low @ 0x80..=0xff, high @ 0..0x80] if found == tag => {
            Some(usize::from(high) << 7 | usize::from(low & 0x7f))
        }
        [.., found, length @ 0..0x80] if found == tag => Some(length.into()),
        _ => None,
    }
}

fn protobuf_record<'a>(mut rest: &'a [u8], key_length: usize, value_fields: &[u32]) -> Option<(&'a [u8], &'a [u8])> {
    let key = rest.split_off(..key_length)?;
    // A row has three numbers before its value, which may run past the bytes at hand.
    for _ in 0..4 {
        let (field, wire_type) = decode_key(&mut rest).ok()?;
        decode_varint(&mut rest).ok()?;
        if wire_type != WireType::Varint {
            let is_value = value_fields.contains(&field) && (is_encrypted(rest) || starts_as_object(rest));
            return is_value.then_some((key, rest));
        }
    }
    None
}

fn json_record(rest: &[u8]) -> Option<(&[u8], &[u8])> {
    /// Two indexes and an expiry time lie between a node's path and its value.
    const BETWEEN: usize = 200;
    const MEMBER: &[u8] = b"alue\":\"";
    let (key, rest) = rest.split_at(memchr::memchr(b'"', rest)?);
    let value = &rest[memmem::find(&rest[..rest.len().min(BETWEEN)], MEMBER)? + MEMBER.len()..];
    (value.starts_with(b"{\\\"") || starts_as_object(value)).then_some((key, value))
}

impl Display for Residue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.place {
            Place::FreePages => "free pages",
            Place::Wal => "the WAL",
            Place::KeptOriginal => "the kept original",
            Place::OtherFiles => "other files",
        };
        write!(f, "in {place}: {}", count(self.plaintext, "plain value"))?;
        self.encrypted.iter().try_for_each(|(label, copies)| write!(f, ", {} under {label}", number(*copies)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_counted_once_wherever_a_chunk_ends() {
        let key = format!("/registry/secrets/default/{}", "n".repeat(200));
        let mut row = Vec::new();
        prost::encoding::string::encode(1, &key, &mut row);
        (2..=4).for_each(|field| prost::encoding::int64::encode(field, &300, &mut row));
        prost::encoding::bytes::encode(5, &[b"k8s\0", &[7; 9000][..]].concat(), &mut row);
        let search = Search { prefix: &DataPrefix::default(), is_protected: &|_| true };
        for before_the_end in [0, 1, 3, 4, 8, 100, 240] {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().write_all_at(&row, CHUNK - before_the_end).unwrap();
            let found = search.file(file.path(), Some(0..u64::MAX), Place::Wal).unwrap();
            assert_eq!(found.plaintext, 1, "{before_the_end}");
        }
    }
}
