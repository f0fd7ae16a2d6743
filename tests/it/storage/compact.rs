//! `migrate compact`, judged by real servers.

use super::{fill, served, served_hash, tool};
use crate::support::{Fixture, Minor, Node, block_on, tree};

#[test]
fn dropping_history_gives_the_hash_of_etcds_own_compaction() {
    let (ours, theirs) = (Fixture::new("v3.5"), Fixture::new("v3.5"));
    let revision = ours.expected["v3"]["revision"].as_i64().unwrap() - 20;
    tool("compact --data-dir {} --revision 999999", &[&ours.path]).exits(3).says("future");
    tool(&format!("compact --data-dir {{}} --revision {revision}"), &[&ours.path]).ok();
    let [ours, theirs] = [&ours, &theirs].map(|fixture| Node::new(&fixture.path).start(Minor(3, 5)));
    theirs.etcdctl(&["compact", "--physical", &revision.to_string()]).ok();
    assert!(served(&ours) == served(&theirs));
    assert_eq!(served_hash(&ours, 0), served_hash(&theirs, 0));
    ours.etcdctl(&["get", "a", &format!("--rev={}", revision - 1)]).exits(1).says("compacted");
}

#[test]
fn a_full_member_takes_writes_again_once_its_db_fits_the_quota() {
    let dir = tempfile::tempdir().unwrap();
    let node = Node::new(dir.path()).with(&["--quota-backend-bytes=2000000"]);
    let etcd = node.start(Minor::NEWEST);
    block_on(async {
        let mut client = etcd.client().await;
        while client.put("/big", vec![7; 100_000], None).await.is_ok() {}
    });
    etcd.etcdctl(&["alarm", "list"]).ok().says("NOSPACE");
    tool("compact --data-dir {}", &[dir.path()]).exits(3).says("in use");
    drop(etcd);

    let forecast = tool("analyze {} -o json", &[dir.path()]).ok().json();
    tool("compact --data-dir {} --quota-backend-bytes 1000000", &[dir.path()]).ok().says("alarm stays");
    let done = tool("compact --data-dir {} --quota-backend-bytes 2000000 --revision latest -o json", &[dir.path()])
        .ok()
        .json();
    assert_eq!(done["alarm"], "cleared");
    let [before, saves] = ["db_bytes", "compact_latest_saves"].map(|field| forecast[field].as_u64().unwrap());
    assert!((before - saves).abs_diff(done["db_bytes"].as_u64().unwrap()) < 64 << 10, "{forecast} {done}");
    node.start(Minor::NEWEST).etcdctl(&["put", "/big", "small"]).ok();
}

#[test]
fn one_member_of_several_is_defragmented_but_keeps_its_history_and_rejoins() {
    let dir = tempfile::tempdir().unwrap();
    let (nodes, minor) = (Node::cluster(dir.path(), 3, None), Minor(3, 6));
    let mut servers = Node::start_all(&nodes, minor);
    fill(&servers[2]);
    servers.pop().unwrap().stop();
    let (data, before) = (&nodes[2].data_dir, tree(&nodes[2].data_dir));
    tool("compact --data-dir {} --revision latest", &[data]).exits(3).says("etcdctl compact 16");
    assert_eq!(tree(data), before);
    tool("compact --data-dir {}", &[data]).ok();
    let rejoined = nodes[2].start(minor);
    rejoined.etcdctl(&["put", "/after", "compact"]).ok();
    assert_eq!(served(&rejoined), served(&servers[0]));
    assert_eq!(served_hash(&rejoined, 0), served_hash(&servers[0], 0));

    tool("compact --data-dir {}", &[&dir.path().join("typo")]).exits(3).says("no etcd data");
    assert!(!dir.path().join("typo").exists());
}
