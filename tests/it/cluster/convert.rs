//! `migrate cluster convert`, `fence`, `export` and `adopt`, judged by real etcd.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use etcd_client::GetOptions;
use etcd_migrate::cluster::convert::{Conversion, convert};
use etcd_migrate::member::disk::Disk;
use etcd_migrate::member::{Kept, Layout, Member, Replay};
use etcd_migrate::plan::Goal;
use serde_json::{Value, json};

use super::harness::{Cluster, installed};
use crate::support::{Etcd, Fixture, Minor, Node, Run, block_on, eventually, migrate, run, tree};

fn cluster_command(verb: &[&str], dirs: &[impl AsRef<Path>], flags: &[&str]) -> Run {
    let mut command = migrate();
    command.arg("cluster").args(verb).args(flags);
    dirs.iter().for_each(|dir| _ = command.arg("--data-dir").arg(dir.as_ref()));
    run(&mut command)
}

/// The member's own HashKV and header, by its own etcdctl.
fn hash(server: &Etcd) -> Value {
    server.etcdctl(&["endpoint", "hashkv", "-wjson"]).ok().json()[0]["HashKV"].take()
}

fn value(server: &Etcd, key: &str) -> Option<Vec<u8>> {
    let found = block_on(async { server.client().await.get(key, None).await.unwrap() });
    found.kvs().first().map(|row| row.value().into())
}

fn assert_is_the_fixture(servers: &[Etcd], fixture: &Fixture) {
    for (server, dir) in servers.iter().zip(fixture.expected["dirs"].as_array().unwrap()) {
        let found = hash(server);
        let id = |field: &str| Value::from(format!("{:x}", found["header"][field].as_u64().unwrap()));
        assert_eq!(
            (id("cluster_id"), id("member_id")),
            (fixture.expected["cluster_id"].clone(), dir["member_id"].clone())
        );
        assert_eq!(found["hash"], fixture.expected["v3"]["hashkv"]["hash"]);
        assert_eq!(found["header"]["revision"], fixture.expected["v3"]["revision"]);
    }
}

#[test]
fn the_write_above_every_commit_index_survives_a_jump_of_three_minors() {
    let fixture = Fixture::new("v3.4-cluster-kill9");
    let target = ["--target-version", &installed(7)];
    cluster_command(&["convert"], &fixture.dirs(), &target).ok().says("Wrote 3 directories");
    let converted = tree(fixture.root.path());
    cluster_command(&["convert"], &fixture.dirs(), &target).ok().says("already");
    assert_eq!(tree(fixture.root.path()), converted);

    let (_ports, nodes) = fixture.nodes();
    let servers = Node::start_all(&nodes, Minor(3, 7));
    assert_is_the_fixture(&servers, &fixture);
    assert!(servers.iter().all(|server| value(server, "/acknowledged-last").is_some()));
    servers[0].etcdctl(&["put", "after", "1"]).ok();
    assert_eq!(value(&servers[2], "after").unwrap(), b"1");
}

#[test]
fn a_lagging_member_is_given_the_latest_state_and_one_that_missed_it_never_serves_its_own() {
    let fixture = Fixture::new("v3.4-cluster");
    let (dirs, (_ports, nodes)) = (fixture.dirs(), fixture.nodes());
    let before = tree(fixture.root.path());
    cluster_command(&["convert"], &dirs[..1], &["--target-version=3.5"]).exits(3).says("only 1 of the 3 voting");
    let stranger = Fixture::new("v3.4");
    cluster_command(&["convert"], &[&dirs[0], &stranger.path], &["--target-version=3.5"])
        .exits(3)
        .says("different clusters");
    cluster_command(&["convert"], &[&dirs[0], &dirs[0]], &["--target-version=3.5"]).exits(2).says("named twice");
    assert_eq!(tree(fixture.root.path()), before);

    // m3 lags and is named first. m2, which is up to date, misses a conversion that changes a key.
    let steps = fixture.root.path().join("steps.yaml");
    let step = json!({"name": "move", "plugin": "rename-prefix", "config": {"from": "/", "to": "moved/"}});
    std::fs::write(&steps, json!({"steps": [step]}).to_string()).unwrap();
    let flags = ["--target-version", &installed(5), "--steps", steps.to_str().unwrap()];
    cluster_command(&["convert"], &[&dirs[2], &dirs[0]], &flags).ok().says("log of m1").says("Left out: m2");

    // It starts first, so that its elections have raised its term by the time that the others come.
    let mut missed = nodes[1].spawn(Minor(3, 5));
    eventually("its election", || missed.process.log().contains("is starting a new election").then_some(()));
    let mut servers = [nodes[0].spawn(Minor(3, 5)), nodes[2].spawn(Minor(3, 5))];
    let count = |node: &Node, prefix: &str| {
        let options = GetOptions::new().with_prefix().with_serializable().with_count_only();
        block_on(async { node.connection().connect().await.ok()?.get(prefix, Some(options)).await.ok() })
            .map(|r| r.count())
    };
    assert!(eventually("its first answer", || count(&nodes[1], "moved/")) > 100, "it served its old keys");
    missed.wait_until_ready();
    servers.iter_mut().for_each(Etcd::wait_until_ready);
    assert!(servers.iter().all(|server| hash(server)["hash"] == hash(&missed)["hash"]));
}

#[test]
fn one_file_takes_a_cluster_across_hosts_from_3_6_back_to_3_4() {
    let mut cluster = Cluster::start(3, 6, false, &[]);
    cluster.put("early", "1");
    let dirs: Vec<_> = cluster.nodes.iter().map(|node| node.data_dir.clone()).collect();
    cluster_command(&["fence"], &dirs[..1], &[]).exits(3).says("in use");
    cluster.servers[2].process.stop();
    eventually("a write", || (cluster.servers[0].etcdctl(&["put", "late", "2"]).code == 0).then_some(()));
    let expected = hash(&cluster.servers[0]);
    cluster.servers.clear();

    let file = cluster.path("cluster.export").to_str().unwrap().to_owned();
    let fence = |n: usize| {
        let receipt = cluster.path(&format!("receipt{n}.json"));
        // As PowerShell or a ticket system would hand it on.
        let text = cluster_command(&["fence"], &dirs[n..=n], &[]).ok().stdout.replace('\n', "\r\n");
        std::fs::write(&receipt, format!("\u{feff}{text}")).unwrap();
        format!("--receipt={}", receipt.display())
    };
    let export = |n: usize, to: &str, receipts: &[&str]| {
        cluster_command(&["export", to, "--target-version", &installed(4)], &dirs[n..=n], receipts)
    };
    let (first, third) = (fence(0), fence(2));
    assert!(!cluster.nodes[2].spawn(Minor(3, 6)).comes_up(), "a fenced member must not start");
    export(0, &file, &[]).exits(3).says("a quorum is needed");
    export(2, &file, &[&first]).exits(3).says("the log to convert is that of m1");
    export(0, &file, &[&third]).exits(3).says("no receipt from m2");
    (0..2).for_each(|_| _ = export(0, &file, &[&first, &third, "--allow-missing-members"]).ok().says("cluster adopt"));
    export(0, &format!("{file}2"), &[&third]).exits(3).says("converted already");

    cluster_command(&["convert"], &dirs, &["--target-version=3.5"]).exits(3).says("converted already");

    let adopt = |dir: &Path| cluster_command(&["adopt", &file], &[dir], &[]);
    adopt(&Fixture::new("v3.4").path).exits(3).says("is of cluster");
    let whole = std::fs::read(&file).unwrap();
    std::fs::write(&file, [&whole[..9000], &[whole[9000] ^ 1], &whole[9001..]].concat()).unwrap();
    adopt(&dirs[0]).exits(1).says("checksum");
    std::fs::write(&file, whole).unwrap();
    for dir in [&dirs[0], &dirs[2]] {
        adopt(dir).ok().says("etcd may start");
        adopt(dir).ok().says("already");
    }
    // m2 was outside the quorum, and may hold an entry that nobody acknowledged.
    let outsider = adopt(&dirs[1]);
    let adopters = if outsider.code == 0 { vec![0, 1, 2] } else { vec![0, 2] };
    assert!(outsider.code == 0 || outsider.stderr.contains("has a newer log"), "{outsider:?}");
    let nodes: Vec<_> = adopters.into_iter().map(|n| cluster.nodes[n].clone()).collect();
    for server in &Node::start_all(&nodes, Minor(3, 4)) {
        assert_eq!((value(server, "late").unwrap(), &hash(server)["hash"]), (b"2".into(), &expected["hash"]));
    }
}

#[test]
fn a_member_with_a_newer_log_refuses_the_file() {
    let mut cluster = Cluster::start(1, 5, false, &[]);
    cluster.servers.clear();
    let (dirs, file) = ([cluster.nodes[0].data_dir.clone()], cluster.path("export").to_str().unwrap().to_owned());
    cluster_command(&["export", &file, "--target-version=3.7"], &dirs, &[]).ok();
    cluster_command(&["fence", "--release"], &dirs, &[]).ok();
    cluster.nodes[0].start(Minor(3, 5)).etcdctl(&["put", "since", "1"]).ok();
    let before = tree(&dirs[0]);
    cluster_command(&["adopt", &file], &dirs, &[]).exits(3).says("has a newer log");
    assert_eq!(tree(&dirs[0]), before);
}

#[test]
fn v2_data_is_converted_once_for_all_and_also_travels_as_it_is() {
    let mut cluster = Cluster::start(3, 3, false, &[]);
    cluster.servers[0].http("/v2/keys/app/a", &["-XPUT", "-dvalue=1"]).ok();
    cluster.servers[0].http("/v2/keys/app/b", &["-XPUT", "-dvalue=2", "-dttl=9999"]).ok();
    cluster.servers.clear();
    let dirs: Vec<_> = cluster.nodes.iter().map(|node| node.data_dir.clone()).collect();
    let file = cluster.path("export").to_str().unwrap().to_owned();
    cluster_command(&["export", &file, "--target-version=3.2"], &dirs, &[]).ok();
    dirs.iter().for_each(|dir| _ = cluster_command(&["adopt", &file], &[dir], &[]).ok());
    for server in &Node::start_all(&cluster.nodes, Minor(3, 2)) {
        assert_eq!(server.http("/v2/keys/app/a?quorum=true", &[]).json()["node"]["value"], "1");
    }
    cluster_command(&["convert"], &dirs, &["--target-version=3.6", "--target-storage=etcd3"]).ok();
    let servers = Node::start_all(&cluster.nodes, Minor(3, 6));
    assert!(servers.iter().all(|server| value(server, "/app/b") == Some(b"2".into())));
    assert!(servers.iter().all(|server| hash(server)["hash"] == hash(&servers[0])["hash"]));
}

/// Writes an EncryptionConfiguration with a throw-away key, and returns the flag that names it.
pub fn encryption_flag(cluster: &Cluster) -> String {
    let key = json!({"name": "new", "secret": "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="});
    let resources = json!([{"resources": ["secrets"], "providers": [{"aesgcm": {"keys": [key]}}, {"identity": {}}]}]);
    let config =
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources});
    std::fs::write(cluster.path("encryption.yaml"), config.to_string()).unwrap();
    format!("--encryption-config={}", cluster.path("encryption.yaml").display())
}

pub const SECRET: (&str, &str) =
    ("/registry/secrets/default/s", r#"{"apiVersion":"v1","kind":"Secret","note":"PLAINTEXT"}"#);

#[test]
fn a_re_key_gives_every_member_the_same_bytes_and_keeps_no_original() {
    let mut cluster = Cluster::start(3, 6, false, &[]);
    cluster.put(SECRET.0, SECRET.1);
    cluster.servers.clear();
    let dirs: Vec<_> = cluster.nodes.iter().map(|node| node.data_dir.clone()).collect();
    let config = encryption_flag(&cluster);
    cluster_command(&["convert"], &dirs, &["--target-version=3.6", &config]).exits(2).says("--rekey");
    cluster_command(&["convert"], &dirs, &["--target-version=3.6", &config, "--rekey"]).ok();
    for dir in &dirs {
        let mut files = tree(dir).into_keys().filter_map(|path| std::fs::read(dir.join(path)).ok());
        assert!(files.all(|bytes| memchr::memmem::find(&bytes, b"PLAINTEXT").is_none()));
    }
    let servers = Node::start_all(&cluster.nodes, Minor(3, 6));
    let stored: Vec<_> = servers.iter().map(|server| value(server, SECRET.0).unwrap()).collect();
    assert!(stored[0].starts_with(b"k8s:enc:aesgcm:v1:new:") && stored.iter().all(|other| *other == stored[0]));
}

#[test]
fn a_conversion_cut_off_anywhere_never_leaves_old_and_new_startable_and_a_rerun_finishes() {
    let mut dice = fastrand::Rng::with_seed(1);
    let mut cut = 0;
    loop {
        let fixture = Fixture::new("v3.4-cluster");
        let layouts: Vec<_> = fixture.dirs().iter().map(|dir| Layout::new(dir, None)).collect();
        let conversion = |disk| Conversion { goal: Goal::new("3.6.0".parse().unwrap()), rekey: None, disk };
        let done = AtomicUsize::new(0);
        let dying = Disk::observed(Arc::new(move |_, _| {
            if done.fetch_add(1, Ordering::Relaxed) < cut { Ok(()) } else { Err(std::io::Error::other("killed")) }
        }));
        if convert(&layouts, &conversion(dying)).is_ok() {
            return assert!(cut > 100, "the cuts covered too little");
        }
        let load = |layout: &Layout| Member::load(layout, Replay::Nothing).unwrap();
        let startable = layouts.iter().filter(|layout| !layout.root.join("proxy").exists());
        let versions: Vec<_> = startable.map(|layout| load(layout).origin.version).collect();
        assert!(versions.windows(2).all(|pair| pair[0] == pair[1]), "cut at {cut}: {versions:?} could start");

        convert(&layouts, &conversion(Disk::default())).unwrap_or_else(|error| panic!("cut at {cut}: {error}"));
        for layout in &layouts {
            let member = load(layout);
            assert_eq!((member.origin.version, member.v3.history.revision), (Minor(3, 6), 284), "cut at {cut}");
            assert!(member.raft == load(&layouts[0]).raft && !layout.root.join("proxy").exists(), "cut at {cut}");
            assert_eq!(Kept::find(layout).unwrap().unwrap().version, Minor(3, 4), "cut at {cut}: the original is gone");
        }
        cut += dice.usize(5..25);
    }
}
