//! `TERM-INDEX.snap` files (`etcdserver/api/snap/snapshotter.go`): a CRC-32C and a raft snapshot, whose data is the
//! v2 store as JSON.

use std::path::Path;

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::raft::{ConfState, SnapshotMark};
use super::v2;
use super::wire::{Value, each_field};
use crate::error::{Error, IoContext, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapName {
    pub term: u64,
    pub index: u64,
}

impl SnapName {
    pub fn parse(name: &str) -> Option<Self> {
        super::wal::hex_pair(name.strip_suffix(".snap")?).map(|(term, index)| Self { term, index })
    }
}

impl std::fmt::Display for SnapName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}-{:016x}.snap", self.term, self.index)
    }
}

#[derive(prost::Message)]
struct SnapshotMetadata {
    #[prost(message, optional, tag = 1)]
    conf_state: Option<ConfState>,
    #[prost(uint64, required, tag = 2)]
    index: u64,
    #[prost(uint64, required, tag = 3)]
    term: u64,
}

/// A file that has passed its checksum.
pub struct Snap {
    pub mark: SnapshotMark,
    bytes: Vec<u8>,
    json: std::ops::Range<usize>,
}

/// Fields 1 and 2 of a message.
fn two_fields(message: &[u8]) -> Option<[Value<'_>; 2]> {
    let mut fields = [Value::Bytes(&[]); 2];
    each_field(message, |number, value| fields.get_mut(number as usize - 1).map(|field| *field = value))?;
    Some(fields)
}

impl Snap {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).cannot("read", path)?;
        let Some([Value::Number(crc), Value::Bytes(snapshot)]) = two_fields(&bytes) else {
            return Err(Error::damaged(path, bytes.len() as u64, "it is cut short, or is not a raft snapshot"));
        };
        let start = (bytes.len() - snapshot.len()) as u64;
        if u64::from(crc32c::crc32c(snapshot)) != crc {
            return Err(Error::damaged(path, start, "the raft snapshot that starts there fails its checksum"));
        }
        if let Some([Value::Bytes(json), Value::Bytes(metadata)]) = two_fields(snapshot)
            && let Ok(SnapshotMetadata { conf_state, index, term }) = SnapshotMetadata::decode(metadata)
            && let Some(json_start) = json.first().and_then(|first| bytes.element_offset(first))
        {
            let json = json_start..json_start + json.len();
            return Ok(Self { mark: SnapshotMark { index, term, conf_state }, bytes, json });
        }
        Err(Error::damaged(path, start, "it holds no raft snapshot"))
    }

    pub fn into_store(self, path: &Path) -> Result<v2::Store> {
        // etcd writes the JSON on one line, so the column is an offset.
        serde_json::from_slice(&self.bytes[self.json.clone()]).map_err(|error| {
            let what = match error.classify() {
                serde_json::error::Category::Syntax if error.to_string().starts_with("recursion limit") => {
                    format!("v2 directories nest deeper than the {} levels that migrate reads", v2::MAX_DEPTH)
                }
                // serde's own words could quote a value.
                _ => "the v2 store is not the JSON that etcd writes".to_owned(),
            };
            Error::damaged(path, (self.json.start + error.column()) as u64, what)
        })
    }
}

/// The file, in three pieces so that the JSON is not copied.
pub fn encode(mark: &SnapshotMark, json: Vec<u8>) -> [Vec<u8>; 3] {
    let length_prefix = |tag, length: usize, out: &mut Vec<u8>| {
        encode_key(tag, WireType::LengthDelimited, out);
        encode_varint(length as u64, out);
    };
    let (mut head, mut before, mut after) = (Vec::new(), Vec::new(), Vec::new());
    length_prefix(1, json.len(), &mut before);
    let metadata = SnapshotMetadata { conf_state: mark.conf_state.clone(), index: mark.index, term: mark.term };
    prost::encoding::message::encode(2, &metadata, &mut after);

    let crc = [&before, &json, &after].into_iter().fold(0, |crc, piece| crc32c::crc32c_append(crc, piece));
    prost::encoding::uint32::encode(1, &crc, &mut head);
    length_prefix(2, before.len() + json.len() + after.len(), &mut head);
    head.extend(before);
    [head, json, after]
}
