//! `migrate cluster status`.

use super::harness::{Cluster, installed};
use crate::support::{Minor, Node, block_on, eventually, migrate, run};

#[test]
fn status_finds_every_member_over_mutual_tls_with_a_password() {
    let mut cluster = Cluster::start(1, 6, true, &["--quota-backend-bytes=50000000", "--bcrypt-cost=4"]);
    cluster.add_learner(6);
    cluster.put("a", "1");
    cluster.enable_auth();
    let status = |flags: &[&str]| {
        let mut command = migrate();
        command.args(["cluster", "status", "--endpoints", &cluster.servers[0].url()]).args(flags);
        run(cluster.servers[0].with_credentials(&mut command))
    };
    let found =
        eventually("health", || Some(status(&["--user=root:root-pw", "-ojson"])).filter(|s| s.code == 0)).json();
    let members = found["members"].as_array().unwrap();
    assert_eq!([&members[0]["role"], &members[1]["role"]], ["leader", "learner"]);
    assert_eq!(members[1]["version"], installed(6));
    assert_eq!((&members[0]["quota"], &found["cluster_version"]), (&50_000_000.into(), &"3.6".into()));
    let theirs = cluster.servers[0].etcdctl(&["endpoint", "hashkv", "--user=root:root-pw", "-wjson"]).ok().json();
    assert_eq!(found["comparison"]["hashes"][0]["value"], theirs[0]["HashKV"]["hash"].to_string());
    assert_eq!(found["comparison"]["contents"].as_array().unwrap().len(), 2, "the learner's keys are compared");

    let wrong = status(&["--user=root:wrong-secret"]).says("authentication failed");
    assert!(wrong.code != 0 && !wrong.stderr.contains("wrong-secret"));
}

#[test]
fn a_silent_member_and_an_alarm_are_faults_that_also_stop_a_roll() {
    let mut cluster = Cluster::start(3, 4, false, &["--quota-backend-bytes=300000"]);
    assert_eq!(cluster.healthy(&[])["members"][0]["quota"], 300_000, "3.4 tells it only in its metrics");
    cluster.servers[2].process.stop();
    run(&mut cluster.command("status", &[])).exits(1).says("m3 does not answer").says("unreachable");
    cluster.apply("3.5", &["--timeout=1s"]).exits(3).says("m3 does not answer").says("Nothing was changed");

    cluster.servers[2] = cluster.nodes[2].start(Minor(3, 4));
    cluster.healthy(&[]);
    block_on(async { cluster.servers[0].client().await.put("large", vec![0; 400_000], None).await.unwrap_err() });
    eventually("the alarm", || {
        run(&mut cluster.command("status", &[])).stdout.contains("has raised NOSPACE").then_some(())
    });
    cluster.apply("3.5", &["--timeout=1s"]).exits(3).says("alarm");
    cluster.assert_runs(4);
}

/// Gives one stopped member another value in its db, as a faulty disk might.
fn corrupt(node: &Node) {
    let path = node.data_dir.join("member/snap/db");
    let mut db = std::fs::read(&path).unwrap();
    let places: Vec<_> = memchr::memmem::find_iter(&db, b"the-true-value").collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|place| db[place] = b'T');
    std::fs::write(path, db).unwrap();
}

#[test]
fn members_that_differ_are_found_by_hash_and_before_3_3_by_content() {
    for minor in [2, 5] {
        let mut cluster = Cluster::start(3, minor, false, &[]);
        cluster.put("key", "the-true-value");
        let comparison = &cluster.healthy(&[])["comparison"];
        assert_eq!(comparison[if minor < 3 { "contents" } else { "hashes" }].as_array().unwrap().len(), 3);
        cluster.servers[1].process.stop();
        corrupt(&cluster.nodes[1]);
        cluster.servers[1] = cluster.nodes[1].start(Minor(3, minor));
        eventually("the difference", || {
            run(&mut cluster.command("status", &[])).stdout.contains("data differs").then_some(())
        });
        cluster.apply(&installed(minor + 1), &[]).exits(3).says("data differs");
        cluster.assert_runs(minor);
    }
}
