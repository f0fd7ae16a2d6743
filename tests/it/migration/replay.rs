//! Our replay of a killed member's log against that etcd's own.

use std::path::Path;

use etcd_migrate::member::disk::Disk;
use etcd_migrate::member::{DataDir, Layout, Member, Original, Replay};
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

#[test]
fn a_lease_that_expired_with_auth_on_takes_its_keys_with_it() {
    for minor in [Minor(3, 2), Minor(3, 3), Minor(3, 6)] {
        let root = tempfile::tempdir().unwrap();
        let node = Node::new(root.path().join("data"));
        let etcd = node.start(minor);
        Workload::new(1, minor).auth(&etcd, 0);
        etcd.stop();
        let (db, earlier) = (node.data_dir.join("member/snap/db"), root.path().join("db"));
        std::fs::copy(&db, &earlier).unwrap();
        let etcd = node.start(minor);
        block_on(async {
            let mut client = content::admin(&etcd).await;
            let lease = client.lease_grant(2, None).await.unwrap().id();
            client.put("/brief", "", Some(etcd_client::PutOptions::new().with_lease(lease))).await.unwrap();
            while client.get("/brief", None).await.unwrap().count() > 0 {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
        });
        let expected = content::v3(&etcd, None)["revision"].take();
        drop(etcd);
        std::fs::copy(&earlier, &db).unwrap();
        let member = Member::load(&Layout::new(&node.data_dir, None), Replay::Safe).unwrap();
        assert!(member.v3.leases.is_empty() && expected == member.v3.history.revision, "{minor}");
    }
}

#[test]
fn v2_entries_from_3_4_are_replayed_as_the_3_5_that_last_ran_did() {
    let dir = tempfile::tempdir().unwrap();
    let node = Node::new(dir.path());
    let etcd = node.start(Minor(3, 4));
    for request in ["/d?dir=true", "/d?dir=true&prevExist=true&ttl=99999", "/k?value=old"] {
        v2_request(&etcd, request, &["-X", "PUT"]);
    }
    etcd.stop();
    let etcd = node.start(Minor(3, 5));
    etcd.wait_for_own_version();
    let index = v2_request(&etcd, "/k?quorum=true", &[])["node"]["modifiedIndex"].take();
    v2_request(&etcd, &format!("/k?value=new&prevIndex={index}"), &["-X", "PUT"]);
    let expected = content::v2(&etcd, &[]);
    etcd.stop();
    rewrite(dir.path());
    assert_same_list(&content::v2(&node.start(Minor(3, 5)), &[]), &expected, "after the upgrade");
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
