//! Raft's messages as etcd stores them (`raftpb/raft.proto`, `walpb/record.proto`, `etcdserverpb/etcdserver.proto`).

use std::fmt;

use bytes::{Bytes, BytesMut};

use super::wire::{Value, each_field};

/// The id of a member or of a cluster. As text it is lower-case hex with no padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

impl Id {
    pub fn from_hex(text: &[u8]) -> Option<Self> {
        u64::from_str_radix(str::from_utf8(text).ok()?, 16).ok().map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::LowerHex::fmt(&self.0, f)
    }
}

impl serde::Serialize for Id {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Metadata {
    #[prost(uint64, required, tag = 1)]
    pub member_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub cluster_id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct HardState {
    #[prost(uint64, required, tag = 1)]
    pub term: u64,
    #[prost(uint64, required, tag = 2)]
    pub vote: u64,
    #[prost(uint64, required, tag = 3)]
    pub commit: u64,
}

#[derive(Clone, PartialEq, Eq, prost::Message, serde::Serialize)]
pub struct ConfState {
    #[prost(uint64, repeated, packed = false, tag = 1)]
    pub voters: Vec<u64>,
    #[prost(uint64, repeated, packed = false, tag = 2)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub learners: Vec<u64>,
}

/// The WAL's note that a raft snapshot exists.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct SnapshotMark {
    #[prost(uint64, required, tag = 1)]
    pub index: u64,
    #[prost(uint64, required, tag = 2)]
    pub term: u64,
    #[prost(message, optional, tag = 3)]
    pub conf_state: Option<ConfState>,
}

pub const NORMAL_ENTRY: u64 = 0;
pub const CONF_CHANGE_ENTRY: u64 = 1;

#[derive(Clone, PartialEq, Eq, prost::Message)]
#[prost(skip_debug)]
pub struct Entry {
    #[prost(uint64, required, tag = 1)]
    pub kind: u64,
    #[prost(uint64, required, tag = 2)]
    pub term: u64,
    #[prost(uint64, required, tag = 3)]
    pub index: u64,
    #[prost(bytes = "bytes", tag = 4)]
    pub data: Bytes,
}

/// Leaves out the data, which may hold values and passwords.
impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "entry {} of term {}", self.index, self.term)
    }
}

/// An [`Entry`] that still lies in the buffer it was read into.
#[derive(Clone, Copy, Default)]
pub struct EntryRef<'a> {
    pub kind: u64,
    pub term: u64,
    pub index: u64,
    pub data: &'a [u8],
}

impl<'a> EntryRef<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut entry = Self::default();
        each_field(bytes, |number, value| {
            match (number, value) {
                (1, Value::Number(kind)) => entry.kind = kind,
                (2, Value::Number(term)) => entry.term = term,
                (3, Value::Number(index)) => entry.index = index,
                (4, Value::Bytes(data)) => entry.data = data,
                _ => return None,
            }
            Some(())
        })?;
        Some(entry)
    }

    pub fn to_entry(self) -> Entry {
        self.to_entry_in(&mut BytesMut::new())
    }

    /// Copies the data into the spare room of `block`, which many entries can share.
    pub fn to_entry_in(self, block: &mut BytesMut) -> Entry {
        block.extend_from_slice(self.data);
        Entry { kind: self.kind, term: self.term, index: self.index, data: block.split().freeze() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum ConfChangeKind {
    Add = 0,
    Remove = 1,
    Update = 2,
    AddLearner = 3,
}

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct ConfChange {
    #[prost(enumeration = "ConfChangeKind", tag = 2)]
    pub kind: i32,
    #[prost(uint64, tag = 3)]
    pub member_id: u64,
    /// The member, as JSON.
    #[prost(bytes = "vec", tag = 4)]
    pub context: Vec<u8>,
}
