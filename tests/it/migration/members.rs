//! One member of several, as an init script calls `migrate` on it; and the repairs that 3.6 and 3.7 need.

use std::path::Path;

use etcd_migrate::member::{Layout, Member, Replay};

use super::content::{self, list};
use super::{on_dir, recorded, verify, version};
use crate::support::process::isolated;
use crate::support::{Etcd, Fixture, Minor, Node, Pki, block_on, etcd, eventually, migrate_to, run, tree};

fn put(etcd: &Etcd, key: &str) {
    eventually("a write", || block_on(async { etcd.client().await.put(key, "v", None).await.ok() }));
}

fn has(etcd: &Etcd, key: &str) -> bool {
    eventually("a read", || block_on(async { etcd.client().await.get(key, None).await.ok() })).count() == 1
}

/// Stops member `n`, migrates it and starts it on `target`. Returns the report.
fn move_member(servers: &mut Vec<Etcd>, n: usize, target: Minor) -> serde_json::Value {
    let node = servers[n].node.clone();
    servers.remove(n).stop();
    put(&servers[0], &format!("/{target}/{n}"));
    let report = migrate_to(&node.data_dir, version(target), &["-o", "json"]).ok().json();
    assert_eq!(recorded(&node.data_dir), format!("{}/etcd3", version(target)));
    servers.insert(n, node.start(target));
    report
}

#[test]
fn three_members_with_peer_tls_each_in_turn_go_up_minor_by_minor() {
    let root = tempfile::tempdir().unwrap();
    let nodes = Node::cluster(root.path(), 3, Some(&Pki::create(root.path())));
    let mut servers = Node::start_all(&nodes, Minor(3, 4));
    servers.iter().for_each(Etcd::wait_for_own_version);
    for target in [Minor(3, 5), Minor(3, 6), Minor(3, 7)] {
        // The way back is open while the others have not moved.
        let first = move_member(&mut servers, 0, target);
        // 3.5 took this member's peers for zombies while it replayed their joining, and 3.6 would shut them out.
        assert!(target != Minor(3, 6) || first["steps"][0]["step"] == "rebuild-member-list", "{first}");
        move_member(&mut servers, 0, target.previous().unwrap());
        let actions: Vec<_> = (0..3).map(|n| move_member(&mut servers, n, target)["action"].clone()).collect();
        assert!(target != Minor(3, 5) || actions == ["record"; 3], "{actions:?}");
        servers.iter().for_each(Etcd::wait_for_own_version);
    }
    for server in &servers {
        assert!((5..=7).all(|minor| (0..3).all(|n| has(server, &format!("/3.{minor}/{n}")))));
    }
    let hashes: Vec<_> = servers.iter().map(|server| content::v3(server, None)["hashkv"].clone()).collect();
    assert!(hashes.iter().all(|hash| *hash == hashes[0]));

    servers.remove(0).stop();
    let dir = &nodes[0].data_dir;
    on_dir("undo", dir, &["--discard-writes"]).exits(3).says("one member of several");
    migrate_to(dir, "3.6", &[]).exits(3).says("migrate cluster apply");
    migrate_to(dir, "3.4", &[]).exits(3).says("migrate cluster convert");
}

#[test]
fn more_than_the_next_minor_is_refused_with_not_a_byte_changed() {
    let fixture = Fixture::new("v3.4-cluster");
    let (dir, before) = (&fixture.path, tree(&fixture.path));
    migrate_to(dir, "3.6", &[]).exits(3).says("only one minor ahead").says("migrate cluster apply");
    migrate_to(dir, "3.3", &[]).exits(3).says("migrate cluster convert");
    migrate_to(dir, "3.4", &["--target-storage", "etcd2"]).exits(3).says("migrate cluster convert");
    assert_eq!(tree(dir), before);
    // Hops count from the cluster version, not from version.txt.
    migrate_to(dir, "3.5", &[]).ok();
    migrate_to(dir, "3.6", &[]).exits(3);
}

#[test]
fn a_rewritten_member_keeps_its_vote_and_the_acknowledged_write_above_its_commit_index() {
    let fixture = Fixture::new("v3.4-cluster-kill9");
    for dir in fixture.dirs() {
        let raft = |dir: &Path| Member::load(&Layout::new(dir, None), Replay::Committed).unwrap().raft;
        let before = raft(&dir);
        on_dir("compact", &dir, &[]).ok();
        assert!(!before.tail.is_empty() && raft(&dir) == before);
    }
    let (_ports, nodes) = fixture.nodes();
    assert!(Node::start_all(&nodes, Minor(3, 4)).iter().all(|server| has(server, "/acknowledged-last")));
}

#[test]
fn zombies_that_an_old_restore_left_are_removed_on_the_way_to_3_7() {
    let root = tempfile::tempdir().unwrap();
    let (cluster, node) = (Fixture::new("v3.4-cluster"), Node::new(root.path().join("data")));
    let mut restore = isolated(etcd::program("etcdctl", Minor(3, 4)));
    restore.args(["snapshot", "restore", "--skip-hash-check", "--name=m1"]).arg(cluster.path.join("member/snap/db"));
    restore.args(["--initial-cluster", &node.cluster_entry(), "--initial-advertise-peer-urls", &node.peer_url()]);
    run(restore.arg("--data-dir").arg(&node.data_dir)).ok();
    let etcd = node.start(Minor(3, 4));
    etcd.wait_for_own_version();
    etcd.stop();
    verify(&node.data_dir).exits(1).says("zombies: ");

    migrate_to(&node.data_dir, "3.7", &[]).ok().says("remove 3 zombie members");
    // With the zombies for voters it would have no quorum.
    let etcd = node.start(Minor(3, 7));
    put(&etcd, "/alive");
    assert_eq!(list(&content::identity(&etcd)["members"]).len(), 1);
}

#[test]
fn a_promotion_that_the_db_missed_is_repaired_on_the_way_to_3_6() {
    let fixture = Fixture::new("v3.5-kill9");
    migrate_to(&fixture.path, "3.4", &[]).ok();
    let node = Node::new(&fixture.path);
    migrate_to(&fixture.path, "3.5", &[]).ok();
    let etcd = node.start(Minor(3, 5));
    etcd.wait_for_own_version();
    etcd.stop();
    // The releases with that bug are in no registry, so its trace is put into the db's JSON by hand.
    let db = fixture.path.join("member/snap/db");
    let mut bytes = std::fs::read(&db).unwrap();
    let urls = format!(r#""clientURLs":["{}"]"#, node.client_url());
    for at in memchr::memmem::find_iter(&bytes.clone(), &urls) {
        bytes[at..at + urls.len()].copy_from_slice(format!("{:1$}", r#""isLearner":true"#, urls.len()).as_bytes());
    }
    std::fs::write(&db, bytes).unwrap();
    verify(&fixture.path).exits(1).says("voters listed as learners");

    migrate_to(&fixture.path, "3.6", &[]).ok().says("correct 1 false learner");
    verify(&fixture.path).ok();
    assert_eq!(content::identity(&node.start(Minor(3, 6)))["members"][0]["is_learner"], false);
}

#[test]
fn v2_entries_left_in_the_wal_are_folded_away_for_3_6() {
    let dir = tempfile::tempdir().unwrap();
    let node = Node::new(dir.path());
    let etcd = node.start(Minor(3, 5));
    etcd.wait_for_own_version();
    put(&etcd, "/v3");
    content::v2_request(&etcd, "/gone?value=1", &["-X", "PUT"]);
    content::v2_request(&etcd, "/gone", &["-X", "DELETE"]);
    etcd.stop();
    migrate_to(dir.path(), "3.6", &[]).ok().says("fold log entries");
    assert!(has(&node.start(Minor(3, 6)), "/v3"));
}

#[test]
fn a_learner_stays_one_and_a_second_that_etcd_rejected_stays_out() {
    for snapshot_count in ["--snapshot-count=1", "--snapshot-count=1000"] {
        let dir = tempfile::tempdir().unwrap();
        let node = Node::new(dir.path()).with(&[snapshot_count]);
        let etcd = node.start(Minor(3, 4));
        etcd.wait_for_own_version();
        let unused_url = || Node::new("").peer_url();
        let learner = block_on(async {
            let mut client = etcd.client().await;
            let learner = || Some(etcd_client::MemberAddOptions::new().with_is_learner());
            let id = client.member_add([unused_url()], learner()).await.unwrap().member().unwrap().id();
            let rejected = client.member_add([unused_url()], learner()).await.unwrap_err();
            assert!(rejected.to_string().contains("too many learner"), "{rejected}");
            // etcd forgets here that it is a learner; raft does not.
            client.member_update(id, [unused_url()]).await.unwrap();
            id
        });
        (0..4).for_each(|n| put(&etcd, &n.to_string()));
        etcd.stop();
        on_dir("compact", dir.path(), &[]).ok();
        // With the learner for a voter it would have no quorum.
        let members = content::identity(&node.start(Minor(3, 4)))["members"].take();
        let learners: Vec<_> = list(&members).iter().filter(|member| member["is_learner"] == true).collect();
        assert_eq!((list(&members).len(), &learners[0]["id"]), (2, &format!("{learner:x}").into()));
    }
}
