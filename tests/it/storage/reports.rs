//! `migrate inspect`, `diff` and `analyze`.

use etcd_migrate::member::disk::Disk;
use etcd_migrate::member::{DataDir, Layout, Original, Replay};
use serde_json::{Value, json};

use super::tool;
use crate::support::{Fixture, Minor, Node};

#[test]
fn inspect_names_the_version_and_storage() {
    for (name, version, storage) in
        [("v2.2", "2.2", "etcd2"), ("v3.3-mixed", "3.3", "both"), ("v3.5-snapshot", "3.5", "etcd3")]
    {
        let fixture = Fixture::new(name);
        let run = tool("inspect {}", &[&fixture.path]).ok();
        assert!(run.stdout.starts_with(&format!("Version   {version}\nStorage   {storage}\n")), "{}", run.stdout);
        run.says(fixture.expected["members"][0]["id"].as_str().unwrap());
    }
}

#[test]
fn the_wal_listing_hides_values_and_passwords_unless_asked() {
    for name in ["v3.2-auth", "v2.3-auth"] {
        let fixture = Fixture::new(name);
        let hidden = tool("inspect {} --wal", &[&fixture.path]).ok().says("member add").says("root").stdout;
        let shown = tool("inspect {} --wal --show-values", &[&fixture.path]).ok().stdout;
        let has_password = |listing: &str| listing.contains("root-pw") || listing.contains("$2a$");
        assert!(has_password(&shown) && !has_password(&hidden), "{name}");
        let later = tool("inspect {} --wal --from-index 40 -o json", &[&fixture.path]).ok().stdout;
        assert_eq!(serde_json::from_str::<Value>(later.lines().next().unwrap()).unwrap()["index"], 40);
    }
}

#[test]
fn diff_tells_a_lagging_member_from_an_equal_one() {
    let fixture = Fixture::new("v3.4-cluster");
    let dirs = fixture.dirs();
    tool("diff {} {}", &[&dirs[0], &dirs[1]]).ok().says("No differences");
    tool("diff {} {} --limit 1", &[&dirs[0], &dirs[2]]).exits(1).says("not diverged: B is").says("more; --limit");
}

#[test]
fn diff_finds_where_two_members_diverged_and_all_that_differs() {
    let fixtures = [Fixture::new("v3.5"), Fixture::new("v3.5")];
    let paths = [&*fixtures[0].path, &fixtures[1].path];
    let changes = [
        &["put /same 1", "put /split PLAINTEXT-a", "put /only-a 1", "role add reader"][..],
        &["put /same 1", "put /split PLAINTEXT-b", "lease grant 9999", "user add eve:pw"],
    ];
    for (path, commands) in paths.into_iter().zip(changes) {
        let etcd = Node::new(path).start(Minor(3, 5));
        commands.iter().for_each(|command| drop(etcd.etcdctl(&Vec::from_iter(command.split(' '))).ok()));
    }
    let revision = fixtures[0].expected["v3"]["revision"].as_i64().unwrap() + 2;
    let run = tool("diff {} {} -o json", &paths).exits(1);
    assert!(!run.stdout.contains("PLAINTEXT"));
    let diff = run.json();
    assert_eq!(diff["diverged"], json!({"revision": revision, "or_earlier": false, "key": "/split"}));
    let found: Vec<_> =
        diff["differences"].as_array().unwrap().iter().map(|d| json!([d["kind"], d["detail"]])).collect();
    let expected =
        [["key", "only in A"], ["key", "value"], ["lease", "only in B"], ["user", "only in B"], ["role", "only in A"]];
    assert_eq!(json!(found), json!(expected));
    tool("diff {} {} --prefix /same", &paths).ok();

    tool(&format!("compact --data-dir {{}} --revision {revision}"), &paths).ok();
    tool("diff {} {}", &paths).exits(1).says(&format!("at revision {revision} or earlier, in /split"));
}

#[test]
fn analyze_weighs_resources_and_finds_keys_whose_lease_is_gone() {
    let fixture = Fixture::new("k8s-1.34-etcd-3.5");
    let objects = fixture.expected["objects"].as_array().unwrap();
    let analyze = || tool("analyze {} --top 100 -o json", &[&fixture.path]).ok().json();
    let analysis = analyze();
    assert_eq!([&analysis["keys"], &analysis["revisions"], &analysis["orphaned_keys"]], [265, 301, 0]);
    for row in analysis["resources"].as_array().unwrap() {
        assert_eq!(row["keys"], objects.iter().filter(|object| object["resource"] == row["name"]).count(), "{row}");
    }
    assert_eq!(
        [&analysis["resources"][0]["name"], &analysis["prefixes"][0]["name"]],
        ["secrets", "/registry/secrets/"]
    );
    assert!(analysis["largest"][0]["live_bytes"].as_u64().unwrap() > 256 << 10);
    assert!(analysis["most_rewritten"][0]["revisions"].as_u64().unwrap() >= 5);

    let mut dir = DataDir::lock(&Layout::new(&fixture.path, None), Disk::default()).unwrap();
    let mut member = dir.load(Replay::Safe).unwrap();
    member.v3.leases.retain(|_, lease| lease.ttl < 3600);
    dir.rewrite(&mut member, Original::Delete).unwrap();
    drop(dir);
    assert_eq!([&analyze()["orphaned_keys"], &analyze()["free_bytes"]], [30, 0]);
}

#[test]
fn diff_compares_v2_keys_with_their_conversion_and_with_a_restore_back_to_v2() {
    let (original, converted) = (Fixture::new("v2.3"), Fixture::new("v2.3"));
    let (file, restored) = (converted.root.path().join("backup"), converted.root.path().join("restored"));
    tool("compact --data-dir {}", &[&converted.path]).ok();
    tool("diff {} {}", &[&original.path, &converted.path]).ok();
    tool("--data-dir {} --target-version 3.7 --target-storage etcd3", &[&converted.path]).ok();
    tool("diff {} {}", &[&original.path, &converted.path]).ok().says("by value");

    tool("snapshot save {} --data-dir {}", &[&file, &converted.path]).ok();
    tool("snapshot restore {} --data-dir {} --target-version 2.3 --target-storage etcd2", &[&file, &restored]).ok();
    tool("inspect {}", &[&restored]).ok().says("Storage   etcd2");
    tool("diff {} {} --ignore-members", &[&converted.path, &restored]).ok();
    tool("diff {} {}", &[&converted.path, &restored]).exits(1).says("only in B");
}
