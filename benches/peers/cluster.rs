//! A roll beside etcd's documented procedure: restart each member in turn, and wait for its health.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use etcd_migrate::client::Connection;
use etcd_migrate::cluster::driver::find_process;
use etcd_migrate::cluster::rehearse::Load;
use nix::sys::signal::{Signal, kill};
use serde_json::json;

use crate::support::etcd::program;
use crate::support::process::bin_dir;
use crate::support::{Etcd, Minor, Node, eventually, migrate, run};

const MEMBERS: usize = 3;
const FROM: Minor = Minor(3, 6);
const TO: Minor = Minor(3, 7);

struct Outcome {
    seconds: f64,
    stall: Duration,
}

/// Times `upgrade` under the rehearsal's load, until every member shows the new cluster version.
fn under_load(upgrade: fn(&Path, &mut [Etcd])) -> Outcome {
    let scratch = crate::data::scratch();
    let nodes = Node::cluster(scratch.path(), MEMBERS, None);
    let mut servers = Node::start_all(&nodes, FROM);
    servers.iter().for_each(Etcd::wait_for_own_version);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let connection = Connection { endpoints: nodes.iter().map(Node::client_url).collect(), ..Connection::default() };
    let load = runtime.block_on(Load::start(connection)).unwrap();

    let started = Instant::now();
    upgrade(scratch.path(), &mut servers);
    eventually("the cluster version", || servers.iter().all(|s| s.cluster_version() == Some(TO)).then_some(()));
    let seconds = started.elapsed().as_secs_f64();

    let audit = runtime.block_on(load.finish(Duration::from_secs(60)));
    nodes.iter().filter_map(|node| find_process(&node.data_dir)).for_each(|pid| kill(pid, Signal::SIGKILL).unwrap());
    audit.writes.and(audit.watch).and(audit.hashes).unwrap();
    Outcome { seconds, stall: audit.longest_stall }
}

fn by_migrate(folder: &Path, servers: &mut [Etcd]) {
    let member = |s: &Etcd| json!({"name": s.node.name, "endpoint": s.url(), "data_dir": s.node.data_dir});
    let members: Vec<_> = servers.iter().map(member).collect();
    let file = folder.join("cluster.yaml");
    std::fs::write(&file, json!({"driver": "process", "bin_dir": bin_dir(), "members": members}).to_string()).unwrap();
    run(migrate().args(["cluster", "apply", "--target-version", &TO.to_string(), "-f"]).arg(file)).ok();
}

fn by_hand(folder: &Path, servers: &mut [Etcd]) {
    let backup = folder.join("backup.db");
    servers[0].etcdctl(&["snapshot", "save", backup.to_str().unwrap()]).ok();
    for server in servers {
        let node = server.node.clone();
        server.process.stop();
        *server = node.spawn(TO);
        // gRPC backs off for a second after a refused connection, which is no part of the procedure.
        eventually("its port", || std::net::TcpStream::connect(("127.0.0.1", node.client_port)).ok());
        let mut health = Command::new(program("etcdctl", TO));
        health.args(["endpoint", "health", "--endpoints", &node.client_url()]);
        eventually("its health", || (run(&mut health).code == 0).then_some(()));
    }
}

pub fn roll() {
    let runs = crate::measure::runs(5);
    let (ours, manual): (Vec<_>, Vec<_>) = (0..runs).map(|_| (under_load(by_migrate), under_load(by_hand))).unzip();
    println!("{MEMBERS} members, {FROM} to {TO}, election timeout 1000 ms, {runs} runs");
    let report = |name: &str, mut outcomes: Vec<Outcome>| {
        outcomes.sort_by_key(|outcome| outcome.stall);
        let (median, worst) = (outcomes[runs / 2].stall.as_millis(), outcomes[runs - 1].stall.as_millis());
        outcomes.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let seconds = outcomes[runs / 2].seconds;
        println!("{name:<24} {seconds:>7.2} s   longest write stall: median {median} ms, worst {worst} ms");
        seconds
    };
    let added = report("migrate cluster apply", ours) - report("manual procedure", manual);
    println!("{:<24} {:>+7.2} s", "added per member", added / MEMBERS as f64);
}
