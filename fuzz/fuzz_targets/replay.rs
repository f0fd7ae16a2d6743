//! Any entries, behind valid checksums, replayed onto an empty member. The input is cut into them at each `|||`.
#![no_main]

use etcd_migrate_fuzz::file;
use etcd_migrate_fuzz::format::raft::{Entry, HardState, Metadata, SnapshotMark};
use etcd_migrate_fuzz::format::wal;
use etcd_migrate_fuzz::member::{Layout, Member, Replay, write};
use etcd_migrate_fuzz::version::Minor;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut pieces = vec![Vec::new()];
    for byte in bytes {
        let piece = pieces.last_mut().unwrap();
        piece.push(*byte);
        if piece.ends_with(b"|||") {
            piece.truncate(piece.len() - 3);
            pieces.push(Vec::new());
        }
    }
    // The first byte of a piece is the entry's type.
    let entry = |(index, piece): (u64, Vec<u8>)| {
        let (kind, data) = piece.split_first().unwrap_or((&0, &[]));
        Entry { kind: u64::from(kind & 1), term: 1, index, data: data.to_vec().into() }
    };
    let entries: Vec<_> = (1..).zip(pieces).map(entry).collect();
    let state = HardState { term: 1, vote: 1, commit: entries.len() as u64 };
    let log = wal::encode(Metadata { member_id: 1, cluster_id: 1 }, &SnapshotMark::default(), &entries, state, true);
    let segment = file("member/wal/0000000000000000-0000000000000000.wal", &log);
    if let Ok(member) = Member::load(&Layout::new(segment.ancestors().nth(3).unwrap(), None), Replay::Committed) {
        write::measure_db(&member, Minor::NEWEST).unwrap();
    }
});
