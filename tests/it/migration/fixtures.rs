//! Each single-member fixture, migrated to each later minor, on that minor's real server.

use etcd_client::{PutOptions, WatchOptions};
use etcd_migrate::version::Feature;
use serde_json::{Value, json};

use super::content::{self, admin, assert_same_v3, assert_serves_v2, base64, list, v2_request};
use super::workload::Workload;
use super::{recorded, verify, version};
use crate::support::fixture::fixtures_dir;
use crate::support::{Etcd, Fixture, Minor, Node, block_on, etcd, migrate_to, run};

fn later_minors(name: &str) -> Vec<Minor> {
    let written_by: Minor = name[1..4].parse().unwrap();
    etcd::bootable().into_iter().filter(|minor| *minor > written_by).collect()
}

/// Migrates a fresh copy, lets `check` judge it, and then makes sure that it takes a write and survives a restart.
fn judge(name: &str, target: Minor, storage: &str, flags: &[&str], check: impl Fn(&Etcd, &Value, &str)) {
    let (fixture, context) = (Fixture::new(name), format!("{name} on {target}/{storage}"));
    migrate_to(&fixture.path, version(target), &[&["--target-storage", storage], flags].concat()).ok();
    assert_eq!(recorded(&fixture.path), format!("{}/{storage}", version(target)));
    let node = Node::new(&fixture.path);
    let etcd = node.start(target);
    etcd.wait_for_own_version();
    check(&etcd, &fixture.expected, &context);

    // Twice, because up to 3.4.20 a sole member answers a write just before it has logged it.
    if storage == "etcd2" {
        (0..2).for_each(|_| _ = v2_request(&etcd, "/written?value=after", &["-X", "PUT"]));
        drop(etcd);
        assert_eq!(v2_request(&node.start(target), "/written?quorum=true", &[])["node"]["value"], "after", "{context}");
    } else {
        let expected = &fixture.expected;
        let mut members = list(&expected["members"]).to_vec();
        members.iter_mut().for_each(|member| _ = member.as_object_mut().unwrap().remove("client_urls"));
        let ids = json!({"cluster_id": expected["cluster_id"], "member_id": expected["dirs"][0]["member_id"], "members": members});
        assert_eq!(content::identity(&etcd), ids, "{context}");
        (0..2).for_each(|_| _ = block_on(async { admin(&etcd).await.put("/written", "after", None).await.unwrap() }));
        drop(etcd);
        let etcd = node.start(target);
        let read = block_on(async { admin(&etcd).await.get("/written", None).await.unwrap() });
        assert_eq!(read.kvs()[0].value(), b"after", "{context}");
    }
    verify(&fixture.path).ok();
}

fn serves_v3(etcd: &Etcd, expected: &Value, context: &str) {
    assert_same_v3(&content::v3(etcd, Some(&expected["v3"]["past"])), &expected["v3"], context);
    if expected["v3"]["auth"]["enabled"] == true {
        assert!(block_on(etcd.client_as("alice:alice-pw")).is_ok() && block_on(etcd.client_as("alice:x")).is_err());
    }
}

fn serves_v2(etcd: &Etcd, expected: &Value, context: &str) {
    assert_serves_v2(etcd, list(&expected["v2"]["nodes"]), context);
    if expected["v2"]["auth"]["enabled"] == true {
        let status = |user| etcd.http("/v2/keys/cas", &["-u", user, "-o", "/dev/null", "-w", "%{http_code}"]).stdout;
        assert_eq!([status("alice:alice-pw"), status("alice:wrong")], ["200", "401"], "{context}");
    }
}

fn serves_converted(etcd: &Etcd, expected: &Value, context: &str) {
    let (v2, found) = (&expected["v2"], content::v3(etcd, None));
    let nodes = list(&v2["nodes"]);
    let mut files: Vec<_> = nodes.iter().filter(|node| node["dir"] == false).collect();
    files.sort_by_key(|node| node["key"].as_str());
    assert_eq!(list(&found["kvs"]).len(), files.len(), "{context}");
    for (kv, file) in list(&found["kvs"]).iter().zip(files) {
        let key = file["key"].as_str().unwrap();
        let fields = ["key", "value", "value_sha256", "create_revision", "mod_revision"].map(|field| &kv[field]);
        let wanted = [
            &base64(key).into(),
            &file["value"],
            &file["value_sha256"],
            &file["created_index"],
            &file["modified_index"],
        ];
        assert_eq!(fields, wanted, "{context}");

        let above =
            nodes.iter().filter(|node| format!("{key}/").starts_with(&format!("{}/", node["key"].as_str().unwrap())));
        let expires = above.filter_map(|node| node["expiration"].as_str()?.parse::<jiff::Timestamp>().ok()).min();
        let left = expires.map(|time| time.duration_since(jiff::Timestamp::now()).as_secs());
        let left = left.or(key.starts_with("/registry/events/").then_some(3600));
        let ttl = content::granted_ttl(&found, kv);
        assert!(
            ttl.zip(left).map_or(ttl == left, |(ttl, left)| (0..600).contains(&(ttl - left))),
            "{key} of {context}"
        );
    }

    let index = v2["etcd_index"].as_i64().unwrap();
    assert!(found["revision"].as_i64().unwrap() >= index, "{context}");
    block_on(async {
        let mut watch = admin(etcd)
            .await
            .watch("/", Some(WatchOptions::new().with_prefix().with_start_revision(index)))
            .await
            .unwrap();
        while watch.message().await.unwrap().expect("the watch is told that it was compacted").compact_revision() == 0 {
        }
    });
    assert_eq!(found["auth"]["enabled"], v2["auth"]["enabled"] == true, "{context}");
    if v2["auth"]["enabled"] == true {
        block_on(async {
            let mut alice = etcd.client_as("alice:alice-pw").await.unwrap();
            let reads = [
                alice.get("/app/x", None).await.is_ok(),
                alice.get("/cas", None).await.is_ok(),
                alice.get("/cas2", None).await.is_ok(),
            ];
            assert_eq!(reads, [true, true, false], "{context}");
            assert!(alice.put("/queue/x", "", None).await.is_ok() && alice.put("/app/x", "", None).await.is_err());
        });
    }
}

fn v3_fixture(name: &str) {
    let minors = later_minors(name);
    minors.into_iter().for_each(|target| judge(name, target, "etcd3", &[], serves_v3));
}

fn v2_fixture(name: &str) {
    for target in later_minors(name) {
        if target.has(Feature::V2Data) {
            judge(name, target, "etcd2", &[], serves_v2);
        }
        if target >= Minor(3, 1) {
            judge(name, target, "etcd3", &[], serves_converted);
        }
    }
}

macro_rules! upgrades {
    ($($test:ident: $run:ident($name:literal),)*) => {$(
        #[test]
        fn $test() {
            $run($name);
        }
    )*};
}

upgrades! {
    v2_2: v2_fixture("v2.2"),
    v2_3: v2_fixture("v2.3"),
    v2_3_auth: v2_fixture("v2.3-auth"),
    v3_0_v2_only: v2_fixture("v3.0-v2only"),
    v3_4_v2_only: v2_fixture("v3.4-v2only"),
    v3_0: v3_fixture("v3.0"),
    v3_1: v3_fixture("v3.1"),
    v3_2: v3_fixture("v3.2"),
    v3_2_auth: v3_fixture("v3.2-auth"),
    v3_3: v3_fixture("v3.3"),
    v3_4: v3_fixture("v3.4"),
    v3_4_killed: v3_fixture("v3.4-kill9"),
    v3_4_pending_snap_db: v3_fixture("v3.4-pending-snapdb"),
    v3_5: v3_fixture("v3.5"),
    v3_5_auth: v3_fixture("v3.5-auth"),
    v3_5_killed: v3_fixture("v3.5-kill9"),
    v3_6: v3_fixture("v3.6"),
    v3_6_killed: v3_fixture("v3.6-kill9"),
}

#[test]
fn v3_3_mixed() {
    for target in later_minors("v3.3-mixed") {
        let keep = target.has(Feature::V2Data);
        judge(
            "v3.3-mixed",
            target,
            "etcd3",
            &["--v2-data", if keep { "keep" } else { "drop" }],
            |etcd, expected, context| {
                serves_v3(etcd, expected, context);
                if keep {
                    serves_v2(etcd, expected, context);
                }
            },
        );
    }
}

#[test]
fn newest_fixtures_roll_back() {
    for (name, target) in [("v3.7", 6), ("v3.7", 3), ("v3.7-kill9", 5), ("v3.7-kill9", 1), ("v3.6-kill9", 4)] {
        judge(name, Minor(3, target), "etcd3", &[], serves_v3);
    }
}

#[test]
#[ignore = "rewrites the 3.6 and 3.7 fixtures; run it with `scripts/test -- --ignored record_fixtures`"]
fn record_fixtures() {
    for (minor, killed) in [6, 7].into_iter().flat_map(|minor| [(Minor(3, minor), false), (Minor(3, minor), true)]) {
        let root = tempfile::tempdir().unwrap();
        let node = Node::new(root.path().join("data")).with(&["--snapshot-count=100", "--backend-batch-interval=1h"]);
        let etcd = node.start(minor);
        let mut workload = Workload::new(minor.1, minor);
        workload.keys(&etcd, 300);
        if !killed {
            workload.auth(&etcd, 40);
        }
        block_on(async {
            let mut client = admin(&etcd).await;
            let lease = client.lease_grant(40_000_000, None).await.unwrap().id();
            client.put("/large", vec![7; 1_150_000], None).await.unwrap();
            for n in 0..20 {
                client.put([0, 0xff, n], [n; 9], Some(PutOptions::new().with_lease(lease))).await.unwrap();
            }
        });
        let (name, ids) = (format!("v{minor}{}", if killed { "-kill9" } else { "" }), content::identity(&etcd));
        let mut members = ids["members"].clone();
        members[0]["client_urls"] = json!([node.client_url()]);
        let expected = json!({
            "schema": 1, "name": name, "description": "seeded random requests", "written_by": [version(minor)],
            "stopped_by": if killed { "SIGKILL" } else { "SIGTERM" }, "snapshot_file": null,
            "dirs": [{"data_dir": "data", "wal_dir": null, "member_name": "m1", "member_id": ids["member_id"], "up_to_date": true}],
            "removed_member_ids": [], "cluster_version": minor.stored(), "cluster_id": ids["cluster_id"],
            "members": members, "v2": null, "v3": content::v3(&etcd, None),
        });
        if killed {
            drop(etcd)
        } else {
            etcd.stop()
        }
        let stem = fixtures_dir().join("etcd").join(name);
        std::fs::write(stem.with_added_extension("expected.json"), format!("{expected}\n")).unwrap();
        let mut tar = std::process::Command::new("tar");
        run(tar
            .arg("--zstd")
            .arg("-cf")
            .arg(stem.with_added_extension("tar.zst"))
            .arg("-C")
            .arg(root.path())
            .arg("data"))
        .ok();
    }
}
