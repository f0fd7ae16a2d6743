//! Any bytes as a member's only WAL segment.
#![no_main]

use etcd_migrate_fuzz::file;
use etcd_migrate_fuzz::member::{Layout, Member, Replay};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let segment = file("member/wal/0000000000000000-0000000000000000.wal", bytes);
    let _ = Member::load(&Layout::new(segment.ancestors().nth(3).unwrap(), None), Replay::Committed);
});
