//! Any bytes as a `.snap` file, and, behind a valid checksum, as its v2 store.
#![no_main]

use etcd_migrate_fuzz::file;
use etcd_migrate_fuzz::format::raft::SnapshotMark;
use etcd_migrate_fuzz::format::snap::{Snap, encode};
use etcd_migrate_fuzz::format::v2::{CLUSTER, Node, Store};

fn read(bytes: &[u8]) -> Option<Store> {
    let path = file("snap", bytes);
    Snap::read(&path).and_then(|snap| snap.into_store(&path)).ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read(bytes);
    let wrap = |json| encode(&SnapshotMark::default(), json).concat();
    let Some(mut store) = read(&wrap(bytes.to_vec())) else { return };
    store.root.remove(&[CLUSTER]);
    let mut again = read(&wrap(store.to_json(&Node::dir(0)).unwrap())).unwrap();
    again.root.remove(&[CLUSTER]);
    assert!(again == store);
});
