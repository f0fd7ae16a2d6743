//! `migrate cluster plan` and `apply`, with the process driver.

use std::os::unix::fs::symlink;

use etcd_migrate::cluster::driver::find_process;
use serde_json::json;

use super::convert::{SECRET, encryption_flag};
use super::harness::{Cluster, installed, kill_member, write_script};
use crate::support::etcd::program;
use crate::support::process::bin_dir;
use crate::support::{Minor, migrate, migrate_to, run};

#[test]
fn the_plan_is_what_apply_does_and_the_leader_goes_last() {
    let cluster = Cluster::start(3, 5, false, &["--experimental-compaction-batch-limit=500"]);
    cluster.put("kept", "yes");
    let members = cluster.healthy(&[])["members"].clone();
    let leader = members.as_array().unwrap().iter().find(|m| m["role"] == "leader").unwrap()["name"].clone();
    let plan = cluster.plan("3.6", &["-ojson"]).ok().json();
    assert!(!cluster.path("cluster.state").exists(), "a plan writes nothing");
    let actions: Vec<_> = plan["actions"].as_array().unwrap().iter().map(|action| action.as_str().unwrap()).collect();
    let last_stop = actions.iter().rposition(|action| action.starts_with("stop")).unwrap();
    assert_eq!(actions[last_stop], format!("stop {}", leader.as_str().unwrap()));
    assert!(actions[last_stop - 1].starts_with("move leadership"));

    let applied = cluster.apply("3.6", &["-ojson"]).ok();
    actions
        .iter()
        .for_each(|action| assert!(applied.stderr.contains(action) || action.starts_with("move"), "{action}"));
    cluster.assert_runs(6);
    let backup = applied.json()["backup"].as_str().unwrap().to_owned();
    run(std::process::Command::new(program("etcdutl", Minor(3, 5))).args(["snapshot", "status", &backup])).ok();
    assert_eq!((cluster.get("kept").as_deref(), cluster.get("/etcd-migrate/roller")), (Some("yes"), None));
    cluster.apply("3.6", &[]).ok().says("already runs");
    let mut rehearsal = migrate();
    rehearsal.args(["cluster", "rehearse", "--members=1", "--from-version=3.5", "--target-version=3.5"]);
    run(rehearsal.args(["--snapshot", &backup, "--bin-dir"]).arg(bin_dir())).ok();

    // A record that is left from before the cluster moved on.
    let (record, flight) = (
        cluster.path("cluster.state/roll.json"),
        json!({"from": "3.4.1", "to": "3.5.1", "repair": false, "phase": "started", "installed": "3.5.1", "undoing": false}),
    );
    std::fs::write(&record, json!({"owner": "old", "in_flight": ["m1", flight]}).to_string()).unwrap();
    cluster.apply("3.6", &[]).exits(3).says("the cluster is at 3.6").says("roll.json");
    std::fs::remove_file(record).unwrap();

    // A downgrade that someone enabled and did not want after all.
    let mut etcdctl = std::process::Command::new(program("etcdctl", Minor(3, 6)));
    run(etcdctl.args(["--endpoints", &cluster.servers[0].url(), "downgrade", "enable", "3.5"])).ok();
    cluster.apply("3.6", &[]).ok().says("end the enabled downgrade");
    cluster.assert_runs(6);
    cluster.apply("3.4.16", &[]).exits(3).says("cannot go from 3.5 down to 3.4").says("cluster convert");
}

#[test]
fn old_versions_roll_without_hash_kv_or_move_leader() {
    let cluster = Cluster::start(3, 1, false, &[]);
    cluster.put("kept", "yes");
    let applied = cluster.apply("3.4", &[]).ok();
    assert!(applied.stderr.find("move leadership") > applied.stderr.find(&format!("to {}", installed(4))));
    cluster.assert_runs(4);
    assert_eq!(cluster.get("kept").as_deref(), Some("yes"));
}

#[test]
fn a_member_that_does_not_come_back_gets_its_old_binary_and_the_half_upgrade_can_be_undone() {
    let cluster = Cluster::start(3, 4, false, &[]);
    cluster.put("kept", "yes");
    // A 3.5 that starts once and never again.
    let bin = cluster.path("bin");
    std::fs::create_dir(&bin).unwrap();
    symlink(program("etcd", Minor(3, 4)), bin.join(format!("etcd-{}", installed(4)))).unwrap();
    let (real, used) = (program("etcd", Minor(3, 5)), cluster.path("used"));
    let script = format!("[ \"$1\" = --version ] || mkdir {}\nexec {} \"$@\"", used.display(), real.display());
    write_script(&bin.join(format!("etcd-{}", installed(5))), &script);
    cluster.describe(json!({"bin_dir": bin}));

    cluster.apply("3.5", &[]).exits(1).says(&format!("has not come back with {}", installed(5))).says("exited");
    cluster.healthy(&[]);
    let mut versions = cluster.versions();
    versions.sort();
    assert_eq!(versions, [installed(4), installed(4), installed(5)]);

    cluster.apply("3.4", &[]).ok().says("1 restart");
    cluster.assert_runs(4);
    assert_eq!(cluster.get("kept").as_deref(), Some("yes"));
}

#[test]
fn each_unmet_prerequisite_is_refused_before_any_member_stops() {
    let cluster = Cluster::start(1, 4, false, &["--bcrypt-cost=4"]);
    let refused = |target, flags: &[&str], text| {
        cluster.apply(target, &[flags, &["--allow-downtime"]].concat()).exits(3).says(text).says("Nothing was changed");
    };
    cluster.apply("3.5", &[]).exits(3).says("--allow-downtime");
    refused("3.3", &[], "cluster convert");
    refused("3.5.1", &[], "etcd-3.5.1");

    let hooks = json!({"check": ["true"], "stop": ["false"], "switch": ["false"], "start": ["false"]});
    cluster.describe(json!({"driver": "commands", "commands": hooks, "bin_dir": null, "versions": ["3.5.21"]}));
    refused("3.6.18", &[], "must run 3.5.32 or a later patch");
    cluster
        .describe(json!({"driver": "commands", "commands": hooks, "bin_dir": null, "versions": ["3.5.32", "3.6.10"]}));
    refused("3.7.5", &[], "must run 3.6.11 or a later patch");
    cluster.describe(json!({"driver": "commands", "commands": hooks, "bin_dir": null}));
    refused("3.6.18", &[], "no etcd 3.5 is known");
    cluster.describe(json!({"members": [{"name": "other", "endpoint": cluster.servers[0].url(), "data_dir": "m1"}]}));
    refused("3.5", &[], "The cluster also has m1");
    cluster.describe(json!({}));

    cluster.put("/etcd-migrate/roller", "elsewhere");
    refused("3.5", &[], "another roller is at work: elsewhere");
    cluster.servers[0].etcdctl(&["del", "/etcd-migrate/roller"]).ok();
    let state = std::fs::File::open(cluster.path("cluster.state")).unwrap();
    state.lock().unwrap();
    refused("3.5", &[], "another roller is at work in");
    state.unlock().unwrap();

    // Hidden from the API's listing, so only the directory shows it.
    cluster.servers[0].http("/v2/keys/_hidden", &["-XPUT", "-dvalue=1"]).ok();
    refused("3.6", &[], "holds v2 data");
    cluster.enable_auth();
    refused("3.5", &[], "--user");
    refused("3.5", &["--user=root:root-pw"], "authentication on cannot roll");
    assert!(find_process(&cluster.nodes[0].data_dir).is_some());
    cluster.assert_runs(4);
}

#[test]
fn a_sole_voter_and_its_learner_roll_up_and_down_with_a_password() {
    let mut cluster = Cluster::start(1, 6, false, &["--bcrypt-cost=4"]);
    cluster.add_learner(6);
    cluster.enable_auth();
    let flags = ["--allow-downtime", "--user=root:root-pw", "-ojson"];
    assert_eq!(cluster.apply("3.7", &flags).ok().json()["moves"][0]["member"], "m2");
    cluster.assert_runs(7);
    cluster.apply("3.6", &flags).ok();
    cluster.assert_runs(6);
}

#[test]
fn a_wrong_cluster_file_is_a_usage_error_that_names_the_fault() {
    let dir = tempfile::tempdir().unwrap();
    let member = "{name: a, endpoint: 'http://127.0.0.1:1'}";
    for (text, fault) in [
        (format!("driver: process\nmembers: [{member}]"), "needs `bin_dir`"),
        (format!("\u{feff}driver: commands\r\nmembers: [{member}]\r\n"), "needs `check`, `stop`"),
        (format!("driver: static-pod\nmembers: [{member}, {member}]"), "two members have the name a"),
        (format!("driver: static-pod\nmembres: [{member}]"), "membres"),
        (format!("driver: static-pod\nversions: [3.6.1, 3.6.2]\nmembers: [{member}]"), "two releases"),
    ] {
        std::fs::write(dir.path().join("cluster.yaml"), text).unwrap();
        let mut plan = migrate();
        run(plan.current_dir(dir.path()).args(["cluster", "plan", "-f", "cluster.yaml", "--target-version=3.6.1"]))
            .exits(2)
            .says(fault);
    }
}

#[test]
fn site_steps_run_at_their_version_and_the_re_key_at_the_end() {
    let cluster = Cluster::start(1, 5, false, &[]);
    cluster.put("/old/a", "1");
    cluster.put(SECRET.0, SECRET.1);
    let step =
        json!({"name": "move", "plugin": "rename-prefix", "config": {"from": "/old/", "to": "/new/"}, "at": "3.6"});
    std::fs::write(cluster.path("steps.yaml"), json!({"steps": [step]}).to_string()).unwrap();
    let steps = format!("--steps={}", cluster.path("steps.yaml").display());
    cluster.apply("3.7", &["--allow-downtime", &encryption_flag(&cluster), "--rekey"]).exits(3).says("--force");
    let log = cluster
        .apply("3.7", &["--allow-downtime", &steps, &encryption_flag(&cluster), "--rekey", "--force"])
        .ok()
        .stderr;
    let order =
        ["runs 3.6", "site steps that are due at 3.6", "runs 3.7", "re-encrypt"].map(|text| log.find(text).unwrap());
    assert!(order.is_sorted(), "{log}");
    assert_eq!((cluster.get("/old/a"), cluster.get("/new/a").as_deref()), (None, Some("1")));
    assert!(cluster.get(SECRET.0).unwrap().starts_with("k8s:enc:aesgcm:v1:new:"));

    cluster.apply("3.5", &["--allow-downtime"]).exits(3).says("move");
    cluster.apply("3.5", &["--allow-downtime", &steps]).ok();
    assert_eq!((cluster.get("/old/a").as_deref(), cluster.get("/new/a")), (Some("1"), None));
    cluster.assert_runs(5);
    let recorded = std::fs::read_to_string(cluster.nodes[0].data_dir.join("version.txt")).unwrap();
    assert_eq!(recorded, format!("{}/etcd3", installed(5)));
}

#[test]
fn while_another_member_stays_down_no_second_one_is_stopped() {
    let cluster = Cluster::start(3, 4, false, &[]);
    let pids: Vec<_> = cluster.nodes.iter().map(|node| find_process(&node.data_dir).unwrap().to_string()).collect();
    // The first 3.5 to start kills one of the members that still run.
    let bin = cluster.path("bin");
    std::fs::create_dir(&bin).unwrap();
    let (pids, real) = (pids.join(" "), program("etcd", Minor(3, 5)));
    let kill = format!("for pid in {pids}; do grep -q name /proc/$pid/cmdline && kill -9 $pid && break; done");
    let script = format!("[ \"$1\" = --version ] || {{ {kill}; }}\nexec {} \"$@\"", real.display());
    write_script(&bin.join(format!("etcd-{}", installed(5))), &script);
    cluster.describe(json!({"bin_dir": bin}));

    let log = cluster.apply("3.5", &["--timeout=15s"]).exits(1).says("is silent").stderr;
    assert_eq!(log.lines().filter(|line| line.contains("INFO stop m")).count(), 1, "{log}");
    assert_eq!(cluster.nodes.iter().filter_map(|node| find_process(&node.data_dir)).count(), 2);
}

#[test]
fn a_member_that_would_drop_its_peers_at_its_next_start_is_refused() {
    let cluster = Cluster::start(1, 5, false, &["--force-new-cluster"]);
    cluster.apply("3.6", &["--allow-downtime"]).exits(3).says("runs with --force-new-cluster");
}

#[test]
fn the_rollers_lock_does_not_make_v2_data_look_like_both_stores() {
    let cluster = Cluster::start(1, 3, false, &[]);
    let set = cluster.servers[0].http("/v2/keys/a", &["-XPUT", "-dvalue=1"]).ok().json();
    cluster.apply("3.4", &["--allow-downtime"]).ok().says("The v2 data has no backup");
    let dir = &cluster.nodes[0].data_dir;
    kill_member(dir);
    migrate_to(dir, "3.6", &["--v2-data=drop"]).exits(3).says("would leave nothing");
    migrate_to(dir, "3.6", &["--target-storage=etcd3"]).ok();
    let served = cluster.nodes[0].start(Minor(3, 6)).etcdctl(&["get", "/", "--prefix", "-wjson"]).ok().json();
    assert_eq!((&served["count"], &served["kvs"][0]["mod_revision"]), (&1.into(), &set["node"]["modifiedIndex"]));
}
