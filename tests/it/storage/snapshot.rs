//! `migrate snapshot`, beside etcd's own tools.

use std::path::Path;

use etcd_migrate::version::Feature;

use super::{fill, served, served_hash, tool};
use crate::support::etcd::{bootable, program};
use crate::support::process::isolated;
use crate::support::{Fixture, Minor, Node, Pki, run, tree};

fn restore_flags(node: &Node) -> String {
    let (name, url) = (&node.name, node.peer_url());
    let cluster = node.initial_cluster.clone().unwrap_or_else(|| node.cluster_entry());
    format!("--name {name} --initial-cluster {cluster} --initial-cluster-token new --initial-advertise-peer-urls {url}")
}

fn etcds_restore(minor: Minor, file: &Path, node: &Node, flags: &[&str]) {
    let mut command = isolated(program(if minor >= Minor(3, 5) { "etcdutl" } else { "etcdctl" }, minor));
    command.env("ETCDCTL_API", "3").args(["snapshot", "restore"]).arg(file).arg("--data-dir").arg(&node.data_dir);
    run(command.args(restore_flags(node).split(' ')).args(flags)).ok();
}

fn our_restore(file: &Path, node: &Node, flags: &str) -> crate::support::Run {
    tool(&format!("snapshot restore {{}} --data-dir {{}} {} {flags}", restore_flags(node)), &[file, &node.data_dir])
}

#[test]
fn members_restored_by_either_tool_from_either_tools_snapshot_form_one_cluster() {
    for minor in bootable().into_iter().filter(|minor| *minor >= Minor(3, 0)) {
        println!("{minor}");
        let dir = tempfile::tempdir().unwrap();
        let [source, theirs, live, stopped, twin] =
            ["source", "theirs", "live", "stopped", "twin"].map(|name| dir.path().join(name));
        let etcd = Node::new(&source).start(minor);
        fill(&etcd);
        let (content, hash) = (served(&etcd), minor.has(Feature::HashKvAndMoveLeader).then(|| served_hash(&etcd, 0)));
        etcd.etcdctl(&["snapshot", "save", theirs.to_str().unwrap()]).ok();
        tool(&format!("snapshot save {{}} --endpoints {}", etcd.url()), &[&live]).ok().says("at revision 16");
        tool("snapshot save {} --data-dir {}", &[&stopped, &source]).exits(3).says("running");
        drop(etcd);
        tool("snapshot save {} --data-dir {}", &[&stopped, &source]).ok();

        let timing = ["--heartbeat-interval=50", "--election-timeout=500"];
        let nodes: Vec<_> = Node::cluster(dir.path(), 3, None).into_iter().map(|node| node.with(&timing)).collect();
        etcds_restore(minor, &live, &nodes[0], &[]);
        etcds_restore(minor, &stopped, &nodes[1], &[]);
        let ours = our_restore(&theirs, &nodes[2], "--bump-revision 0 -o json").ok().json();
        etcds_restore(minor, &theirs, &Node { data_dir: twin.clone(), ..nodes[2].clone() }, &[]);
        let twin = tool("inspect {} -o json", &[&twin]).ok().json();
        assert_eq!([&ours["member_id"], &ours["cluster_id"]], [&twin["member_id"], &twin["cluster_id"]]);

        let servers = Node::start_all(&nodes, minor);
        for etcd in &servers {
            assert_eq!(served(etcd), content);
            hash.inspect(|hash| assert_eq!(served_hash(etcd, 0), *hash));
        }
        servers[2].etcdctl(&["put", "/after", "restore"]).ok();
        assert_eq!(served(&servers[0]).0, content.0 + 1);
    }
}

#[test]
fn the_default_bump_is_the_same_on_every_member_and_the_same_as_etcdutls() {
    let (dir, minor) = (tempfile::tempdir().unwrap(), Minor::NEWEST);
    let (file, pki) = (dir.path().join("backup"), Pki::create(dir.path()));
    let etcd = Node { tls: Some(pki), ..Node::new(dir.path().join("source")) }.start(minor);
    fill(&etcd);
    let (revision, keys) = served(&etcd);
    run(etcd
        .with_credentials(crate::support::migrate().args(["snapshot", "save", "--endpoints", &etcd.url()]).arg(&file)))
    .ok();

    let nodes = Node::cluster(dir.path(), 3, None);
    etcds_restore(minor, &file, &nodes[0], &["--bump-revision=1000000000", "--mark-compacted"]);
    our_restore(&file, &nodes[1], "--bump-revision 1000000000 --mark-compacted").ok();
    our_restore(&file, &nodes[2], "-v").ok().says("marked compacted");
    let servers = Node::start_all(&nodes, minor);
    for etcd in &servers {
        assert_eq!(served(etcd), (revision + 1_000_000_000, keys.clone()));
        assert_eq!(served_hash(etcd, 0), served_hash(&servers[0], 0));
        etcd.etcdctl(&["get", "/once", "--rev=16"]).exits(1).says("compacted");
    }
    tool("diff {} {} --ignore-members", &[&file, &nodes[2].data_dir]).ok();
}

#[test]
fn a_snapshot_of_a_killed_member_holds_the_writes_that_were_only_in_its_wal() {
    let fixture = Fixture::new("v3.5-kill9");
    let (file, node) = (fixture.root.path().join("backup"), Node::new(fixture.root.path().join("restored")));
    tool("snapshot save {} --data-dir {}", &[&file, &fixture.path]).ok();
    etcds_restore(Minor(3, 5), &file, &node, &[]);
    assert_eq!(served_hash(&node.start(Minor(3, 5)), 0), fixture.expected["v3"]["hashkv"]["hash"]);
    tool("snapshot save {} --data-dir {}", &[&file, &fixture.path]).ok();
    tool("snapshot save {} --data-dir {}", &[&fixture.path.join("member/snap/db"), &fixture.path]).exits(3);
}

#[test]
fn a_snapshot_does_not_pass_for_a_backup_of_v2_data() {
    let fixture = Fixture::new("v3.3-mixed");
    let file = fixture.root.path().join("backup");
    tool("snapshot save {} --data-dir {}", &[&file, &fixture.path]).exits(3).says("v2 data");
    let etcd = Node::new(&fixture.path).start(Minor(3, 3));
    let live = format!("snapshot save {{}} --endpoints {}", etcd.url());
    tool(&live, &[&file]).exits(3).says("v2 keys");
    assert_eq!(fixture.root.path().read_dir().unwrap().count(), 1);
    tool(&format!("{live} --without-v2-data"), &[&file]).ok().says("does not hold");

    let dir = tempfile::tempdir().unwrap();
    let guarded = Node::new(dir.path()).start(Minor(3, 3));
    guarded.http("/v2/auth/users/root", &["-fXPUT", "-d", r#"{"user":"root","password":"pw"}"#]).ok();
    guarded.http("/v2/auth/enable", &["-fXPUT"]).ok();
    tool(&format!("snapshot save {{}} --endpoints {}", guarded.url()), &[&file]).exits(3).says("users");
}

#[test]
fn bad_snapshots_and_occupied_destinations_are_refused_with_nothing_left() {
    let fixture = Fixture::new("v3.5-snapshot");
    let (root, good) = (fixture.root.path(), std::fs::read(&fixture.path).unwrap());
    let (file, nested, occupied) = (root.join("bad"), root.join("a/b/data"), root.join("occupied"));
    let flipped = |at: usize| [&good[..at], &[!good[at]], &good[at + 1..]].concat();
    let in_a_value = memchr::memmem::find(&good, b"http://127").unwrap();
    let bad = [
        (good[..good.len() / 2].to_vec(), "cut short"),
        (good[..good.len() - 1].to_vec(), "checksum"),
        (good[..good.len() - 32].to_vec(), "--skip-hash-check"),
        (flipped(good.len() - 1), "checksum"),
        ([&good[..in_a_value], b"x", &good[in_a_value + 1..]].concat(), "checksum"),
        (Vec::new(), "may not be a db"),
    ];
    for (content, cause) in bad {
        std::fs::write(&file, content).unwrap();
        let before = tree(root);
        tool("snapshot restore {} --data-dir {} --wal-dir {}", &[&file, &nested, &root.join("wal")])
            .exits(3)
            .says(cause);
        assert_eq!(tree(root), before, "{cause}");
        tool("verify {}", &[&file]).exits(i32::from(cause != "--skip-hash-check"));
    }

    std::fs::create_dir_all(occupied.join("lost+found")).unwrap();
    std::fs::write(&file, &good[..good.len() - 32]).unwrap();
    tool("snapshot restore {} --data-dir {} --skip-hash-check", &[&file, &occupied]).ok();
    let before = tree(root);
    for (flags, status, cause) in [
        ("-v", 3, "not an empty directory"),
        ("--initial-cluster a=http://a:1", 2, "no member named default"),
        ("--initial-cluster default=a:1", 2, "not a peer URL"),
        ("--initial-cluster default=http://a:1,b=http://a:1", 2, "two members"),
        ("--initial-cluster default=http://a:1 --initial-advertise-peer-urls http://a:2", 2, "differs"),
        ("--bump-revision 0 --mark-compacted", 2, "above 0"),
    ] {
        tool(&format!("snapshot restore {{}} --data-dir {{}} {flags}"), &[&fixture.path, &occupied])
            .exits(status)
            .says(cause);
    }
    assert_eq!(tree(root), before);
}

#[test]
fn a_snapshot_is_restored_for_older_and_newer_servers() {
    let fixture = Fixture::new("v3.5-snapshot");
    let (root, v3) = (fixture.root.path(), &fixture.expected["v3"]);
    for minor in [Minor(3, 1), Minor(3, 4), Minor(3, 6), Minor::NEWEST] {
        let node = Node::new(root.join(minor.to_string()));
        our_restore(&fixture.path, &node, &format!("--target-version {minor}")).ok();
        let etcd = node.start(minor);
        let (revision, keys) = served(&etcd);
        assert_eq!(revision, v3["revision"].as_i64().unwrap() + 1_000_000_000);
        assert_eq!(keys.len(), v3["kvs"].as_array().unwrap().len());
        etcd.etcdctl(&["put", "/after", "restore"]).ok();
    }
    let node = Node::new(root.join("unknown"));
    our_restore(&fixture.path, &node, "--target-version 4.0").exits(3);
    assert!(!node.data_dir.exists());
}

#[test]
fn a_file_that_only_has_the_size_of_a_snapshot_is_not_replaced() {
    let fixture = Fixture::new("v3.5");
    let key = fixture.root.path().join("key");
    std::fs::write(&key, [7; 32]).unwrap();
    run(crate::support::migrate().args(["snapshot", "save"]).arg(&key).arg("--data-dir").arg(&fixture.path))
        .exits(3)
        .says("not a snapshot");
    assert_eq!(std::fs::read(key).unwrap(), [7; 32]);
}
