//! Our replay of a killed member's log against that etcd's own.

use std::path::Path;

use etcd_migrate::member::disk::Disk;
use etcd_migrate::member::{DataDir, Layout, Original, Replay};
use proptest::prelude::*;

use super::content::{self, assert_same_list, assert_same_v3, v2_request};
use super::workload::Workload;
use super::{copy, seeded, verify};
use crate::support::{Minor, Node, block_on, eventually};

/// Writes the directory afresh, so that its etcd is left nothing to replay. Returns how many entries were not in the db.
fn rewrite(dir: &Path) -> u64 {
    let mut dir = DataDir::lock(&Layout::new(dir, None), Disk::default()).unwrap();
    let mut member = dir.load(Replay::Safe).unwrap();
    let replayed = member.raft.applied - member.origin.consistent_index;
    dir.rewrite(&mut member, Original::Delete).unwrap();
    replayed
}

fn v3_case(minor: Minor, seed: u64) {
    let root = tempfile::tempdir().unwrap();
    let node = Node::new(root.path().join("ours"));
    let mut workload = Workload::new(seed, minor);
    let etcd = node.start(minor);
    workload.keys(&etcd, 40);
    etcd.stop();

    // etcd commits its db ten times a second. Putting an earlier db back is a kill just before a very late commit.
    let (db, earlier) = (node.data_dir.join("member/snap/db"), root.path().join("db"));
    std::fs::copy(&db, &earlier).unwrap();
    let etcd = node.start(minor);
    workload.keys(&etcd, 120);
    workload.alarm(&etcd);
    let with_auth = workload.rng.bool();
    if with_auth {
        workload.auth(&etcd, 80);
    }
    drop(etcd);
    let late_commit = workload.rng.u8(..4) > 0;
    if late_commit {
        std::fs::copy(&earlier, &db).unwrap();
    }

    let theirs = Node::new(root.path().join("theirs"));
    copy(&node.data_dir, &theirs.data_dir);
    verify(&node.data_dir).ok();
    assert!(rewrite(&node.data_dir) > 50 || !late_commit);
    let expected = content::v3(&theirs.start(minor), None);
    let etcd = node.start(minor);
    assert_same_v3(&content::v3(&etcd, Some(&expected["past"])), &expected, &format!("{minor}, seed {seed}"));
    assert!(!with_auth || block_on(etcd.client_as("alice:alice-pw")).is_ok(), "{minor}, seed {seed}");
}

fn v2_case(minor: Minor, seed: u64) {
    let root = tempfile::tempdir().unwrap();
    let node = Node::new(root.path().join("ours")).with(&["--snapshot-count=70"]);
    let mut workload = Workload::new(seed, minor);
    let etcd = node.start(minor);
    workload.v2(&etcd, 90);
    for request in ["/brief/a?value=1&ttl=1", "/passing?dir=true&ttl=1", "/passing/a?value=1"] {
        v2_request(&etcd, request, &["-X", "PUT"]);
    }
    let gone = |key| v2_request(&etcd, key, &[])["errorCode"] == 100;
    eventually("keys to expire", || (gone("/brief/a") && gone("/passing")).then_some(()));
    workload.v2(&etcd, 30);
    let expected = content::v2(&etcd, &[]);
    let next_index = |etcd: &_| v2_request(etcd, "/probe?value=1", &["-X", "PUT"])["node"]["modifiedIndex"].clone();
    drop(etcd);

    let theirs = Node::new(root.path().join("theirs"));
    copy(&node.data_dir, &theirs.data_dir);
    rewrite(&node.data_dir);
    let (ours, theirs) = (node.start(minor), theirs.start(minor));
    assert_same_list(&content::v2(&ours, &[]), &expected, &format!("{minor}, seed {seed}"));
    assert_eq!(next_index(&ours), next_index(&theirs), "{minor}, seed {seed}");
}

proptest! {
    #![proptest_config(seeded(2))]

    #[test]
    fn v3_replay_equals_what_etcd_recovers(seed: u64) {
        (1..=7).for_each(|minor| v3_case(Minor(3, minor), seed.wrapping_add(minor)));
    }

    #[test]
    fn v2_replay_equals_what_etcd_recovers(seed: u64) {
        [1, 4, 5].into_iter().for_each(|minor| v2_case(Minor(3, minor), seed.wrapping_add(minor)));
    }
}
