//! etcd's HashKV value (`server/storage/mvcc/hash.go`), by which members are compared.
//!
//! It is a CRC-32C over the rows in order, but whether a compacted row counts depends on later ones. So each row's
//! own CRC is taken in one pass, and those that count are joined afterwards.

use serde::Serialize;

use crate::error::Result;
use crate::member::{History, Row};

/// The Castagnoli polynomial, with its highest power in the lowest bit, as the CRC keeps it.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct HashKv {
    pub hash: u32,
    pub revision: i64,
    /// -1 if there never was a compaction, as etcd reports it.
    pub compact_revision: i64,
    /// How many keys exist at the revision.
    pub keys: u64,
}

struct Piece {
    crc: u32,
    len: u32,
    compacted: bool,
    /// Whether it is its key's value at the revision.
    current: bool,
    /// A deletion at the compact revision, which only some patch releases keep and so none hashes.
    ignored: bool,
}

pub fn hash_kv(history: &History, revision: Option<i64>) -> Result<HashKv> {
    let revision = super::readable_revision(history, revision)?;
    let compact_revision = history.compacted.unwrap_or(-1);
    let measure = |row: &Row<'_>| {
        (row.rev.main <= revision).then(|| Piece {
            crc: crc32c::crc32c_append(crc32c::crc32c(row.raw_key), row.raw_value),
            len: (row.raw_key.len() + row.raw_value.len()) as u32,
            compacted: row.rev.main <= compact_revision,
            current: !row.tombstone,
            ignored: row.tombstone && row.rev.main == compact_revision,
        })
    };
    let mut pieces: Vec<Piece> = Vec::new();
    let newest = history.fold_by_key("hashing", measure, |newest: &mut Option<usize>, piece| {
        if let Some(superseded) = newest.replace(pieces.len()) {
            pieces[superseded].current = false;
        }
        pieces.push(piece);
    })?;
    let current = pieces.iter().filter(|piece| piece.current).count();
    let mut shifts = hashbrown::HashMap::new();
    let counted = pieces.iter().filter(|piece| !piece.ignored && (!piece.compacted || piece.current || current == 0));
    let hash = counted.fold(crc32c::crc32c(b"key"), |crc, piece| {
        multiply(crc, *shifts.entry(piece.len).or_insert_with(|| shift(piece.len))) ^ piece.crc
    });
    let markers = usize::from(newest.get(b"").is_some());
    Ok(HashKv { hash, revision, compact_revision, keys: current.saturating_sub(markers) as u64 })
}

/// The product modulo the polynomial. `crc32c_combine` builds matrices on each call, far too slowly for every row.
fn multiply(a: u32, mut b: u32) -> u32 {
    (0..32).rev().fold(0, |product, bit| {
        let term = b * (a >> bit & 1);
        b = b >> 1 ^ ((b & 1) * POLYNOMIAL);
        product ^ term
    })
}

/// The factor that moves a CRC past so many bytes.
fn shift(bytes: u32) -> u32 {
    let (mut factor, mut square) = (ONE, ONE >> 8);
    for bit in 0..u32::BITS - bytes.leading_zeros() {
        if bytes >> bit & 1 == 1 {
            factor = multiply(factor, square);
        }
        square = multiply(square, square);
    }
    factor
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_checksums_equal_the_checksum_of_the_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(70_000).collect();
        for cut in [0, 1, 17, 4096, 69_999, 70_000] {
            let (head, tail) = bytes.split_at(cut);
            let joined = multiply(crc32c::crc32c(head), shift(tail.len() as u32)) ^ crc32c::crc32c(tail);
            assert_eq!(joined, crc32c::crc32c(&bytes));
        }
    }
}
