//! What the db's buckets hold (`mvccpb/kv.proto`, `leasepb/lease.proto`, `authpb/auth.proto`, `mvcc/revision.go`).

use prost::encoding::{WireType, encode_key, encode_varint};

use super::wire::{Value, each_field};

/// A row's place in history: the revision, and the change's position within it.
///
/// As a key of the `key` bucket it is `main` (8 bytes, big-endian), `_`, `sub`, and a `t` for a tombstone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rev {
    pub main: i64,
    pub sub: i64,
}

impl Rev {
    pub const LEN: usize = 17;

    /// The place, and whether the row is a tombstone.
    #[inline]
    pub fn parse(key: &[u8]) -> Option<(Self, bool)> {
        let (main, rest) = key.split_first_chunk()?;
        let (sub, mark) = rest.strip_prefix(b"_")?.split_first_chunk()?;
        let rev = Self { main: i64::from_be_bytes(*main), sub: i64::from_be_bytes(*sub) };
        // The upper half of the range is left free, so that no arithmetic on a revision can overflow.
        ((0..i64::MAX / 2).contains(&rev.main) && matches!(mark, b"" | b"t")).then_some((rev, !mark.is_empty()))
    }

    pub fn encode(self, tombstone: bool, out: &mut Vec<u8>) {
        out.extend(self.main.to_be_bytes());
        out.push(b'_');
        out.extend(self.sub.to_be_bytes());
        out.extend(tombstone.then_some(b't'));
    }
}

/// One version of a key. A tombstone has only the key.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct KeyValue<'a> {
    pub key: &'a [u8],
    pub create_revision: i64,
    pub mod_revision: i64,
    pub version: i64,
    pub value: &'a [u8],
    pub lease: i64,
}

impl<'a> KeyValue<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut kv = Self::default();
        each_field(bytes, |number, value| {
            match (number, value) {
                (1, Value::Bytes(key)) => kv.key = key,
                (2, Value::Number(n)) => kv.create_revision = n as i64,
                (3, Value::Number(n)) => kv.mod_revision = n as i64,
                (4, Value::Number(n)) => kv.version = n as i64,
                (5, Value::Bytes(value)) => kv.value = value,
                (6, Value::Number(n)) => kv.lease = n as i64,
                _ => return None,
            }
            Some(())
        })?;
        Some(kv)
    }

    /// The very bytes that etcd writes, which matters because its hash covers them.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let bytes = |tag, bytes: &[u8], out: &mut Vec<u8>| {
            if !bytes.is_empty() {
                encode_key(tag, WireType::LengthDelimited, out);
                encode_varint(bytes.len() as u64, out);
                out.extend_from_slice(bytes);
            }
        };
        let number = |tag, n: i64, out: &mut Vec<u8>| {
            if n != 0 {
                prost::encoding::int64::encode(tag, &n, out);
            }
        };
        bytes(1, self.key, out);
        number(2, self.create_revision, out);
        number(3, self.mod_revision, out);
        number(4, self.version, out);
        bytes(5, self.value, out);
        number(6, self.lease, out);
    }
}

/// The keys from `start` up to `end`, by etcd's convention: an empty end means `start` alone, `\0` means no end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyRange<'a> {
    pub start: &'a [u8],
    pub end: &'a [u8],
}

impl<'a> KeyRange<'a> {
    pub fn new(start: &'a [u8], end: &'a [u8]) -> Self {
        Self { start, end }
    }

    /// The first key that is not in the range, or `None` if it has no end.
    pub fn limit(&self) -> Option<Vec<u8>> {
        match self.end {
            [] => Some([self.start, b"\0"].concat()),
            [0] => None,
            end => Some(end.to_vec()),
        }
    }
}

/// The range end that makes `prefix` stand for every key that begins with it.
pub fn prefix_end(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|byte| *byte != 0xff) {
        Some(last) => [&prefix[..last], &[prefix[last] + 1]].concat(),
        None => vec![0],
    }
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Lease {
    #[prost(int64, tag = 1)]
    pub id: i64,
    /// Seconds, counted afresh from each boot.
    #[prost(int64, tag = 2)]
    pub ttl: i64,
    /// Seconds left at the last checkpoint, or 0.
    #[prost(int64, tag = 3)]
    pub remaining_ttl: i64,
}

impl Lease {
    /// etcd grants no longer one.
    pub const MAX_TTL: i64 = 9_000_000_000;

    /// How long it lives once etcd has started.
    pub fn seconds_left(&self) -> i64 {
        if self.remaining_ttl > 0 { self.remaining_ttl } else { self.ttl }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum AlarmKind {
    None = 0,
    NoSpace = 1,
    Corrupt = 2,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct Alarm {
    #[prost(uint64, tag = 1)]
    pub member_id: u64,
    #[prost(enumeration = "AlarmKind", tag = 2)]
    pub kind: i32,
}

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct User {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Vec<u8>,
    /// A bcrypt hash.
    #[prost(bytes = "vec", tag = 2)]
    pub password: Vec<u8>,
    /// Sorted.
    #[prost(bytes = "vec", repeated, tag = 3)]
    pub roles: Vec<Vec<u8>>,
    #[prost(message, optional, tag = 4)]
    pub options: Option<UserOptions>,
}

/// The user, and the role, that may do anything.
pub const ROOT: &[u8] = b"root";

impl User {
    pub fn is_admin(&self) -> bool {
        self.roles.iter().any(|role| role == ROOT)
    }

    pub fn is_passwordless(&self) -> bool {
        self.options.is_some_and(|options| options.no_password)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct UserOptions {
    #[prost(bool, tag = 1)]
    pub no_password: bool,
}

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Role {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Vec<u8>,
    /// Sorted by key.
    #[prost(message, repeated, tag = 2)]
    pub permissions: Vec<Permission>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Access {
    Read = 0,
    Write = 1,
    ReadWrite = 2,
}

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Permission {
    #[prost(enumeration = "Access", tag = 1)]
    pub access: i32,
    #[prost(bytes = "vec", tag = 2)]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = 3)]
    pub range_end: Vec<u8>,
}

impl Permission {
    pub fn allows(&self, access: Access) -> bool {
        self.access == access as i32 || self.access == Access::ReadWrite as i32
    }

    pub fn range(&self) -> KeyRange<'_> {
        KeyRange::new(&self.key, &self.range_end)
    }
}
