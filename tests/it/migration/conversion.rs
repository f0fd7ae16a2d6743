//! Between the two stores, and what an old target cannot hold.

use etcd_client::{GetOptions, MemberAddOptions, PutOptions};
use serde_json::Value;

use super::content::{self, assert_same_list, assert_serves_v2, base64, list, v2_request};
use super::{WAL, on_dir, recorded, version};
use crate::support::{Etcd, Fixture, Minor, Node, block_on, eventually, migrate_to, tree};

const TO_V2: &[&str] = &["--target-storage", "etcd2"];
const TO_V3: &[&str] = &["--target-storage", "etcd3"];

/// The stopped directory of an etcd that `fill` has written to.
fn written(minor: Minor, fill: impl FnOnce(&Etcd)) -> (tempfile::TempDir, Node) {
    let dir = tempfile::tempdir().unwrap();
    let node = Node::new(dir.path());
    let etcd = node.start(minor);
    etcd.wait_for_own_version();
    fill(&etcd);
    etcd.stop();
    (dir, node)
}

fn etcdctl_each(etcd: &Etcd, commands: &[&str]) {
    commands.iter().for_each(|command| drop(etcd.etcdctl(&command.split(' ').collect::<Vec<_>>()).ok()));
}

#[test]
fn a_member_added_after_a_conversion_receives_every_key() {
    let fixture = Fixture::new("v2.3");
    migrate_to(&fixture.path, version(Minor(3, 7)), TO_V3).ok();
    let mut nodes = Node::cluster(fixture.root.path(), 2, None);
    nodes[0].data_dir.clone_from(&fixture.path);
    let first = nodes[0].start(Minor(3, 7));
    block_on(async {
        let mut client = first.client().await;
        let id = client.member_list().await.unwrap().members()[0].id();
        client.member_update(id, [nodes[0].peer_url()]).await.unwrap();
        client.member_add([nodes[1].peer_url()], Some(MemberAddOptions::new())).await.unwrap();
    });
    let second = nodes[1].clone().with(&["--initial-cluster-state=existing"]).start(Minor(3, 7));
    let (found, expected) = (content::v3(&second, None), content::v3(&first, None));
    assert_eq!(list(&found["kvs"]).len(), 216);
    content::assert_same_v3(&found, &expected, "the new member");
}

#[test]
fn only_keys_in_the_ttl_directory_with_no_ttl_get_the_lease() {
    let (_dir, node) = written(Minor(3, 4), |etcd| {
        for request in
            ["/k8s/events/ns/plain?value=", "/k8s/events/ns/own?ttl=5000&value=", "/k8s/events.example.com/a?value="]
        {
            v2_request(etcd, request, &["-X", "PUT"]);
        }
    });
    let flags = ["--target-storage=etcd3", "--etcd-data-prefix=/k8s/", "--lease-duration=20m"];
    migrate_to(&node.data_dir, "3.6", &flags).ok().says("1 key given a lease");
    let found = content::v3(&node.start(Minor(3, 6)), None);
    let ttls: Vec<_> = list(&found["kvs"]).iter().map(|kv| content::granted_ttl(&found, kv)).collect();
    assert!(matches!(ttls[..], [None, Some(4500..=5000), Some(1200)]), "{ttls:?}");
}

#[test]
fn with_data_in_both_stores_the_operator_chooses_and_clashes_are_named() {
    let fixture = Fixture::new("v3.3-mixed");
    let (dir, expected) = (&fixture.path, &fixture.expected);
    migrate_to(dir, "3.4", &[]).exits(3).says("--v2-data").says("/_hidden, /file");
    std::fs::write(dir.join("version.txt"), "2.3.7/etcd2").unwrap();
    migrate_to(dir, "3.4", TO_V3).exits(3).says("no version.txt says which counts");
    std::fs::write(dir.join("version.txt"), "3.3.15/etcd3").unwrap();
    migrate_to(dir, "3.6", &[]).exits(3).says("version.txt speaks only for /registry");
    migrate_to(dir, "3.6", &["--v2-data", "keep"]).exits(3).says("cannot keep");
    migrate_to(dir, "3.6", &["--v2-data", "convert"]).ok().says("/_hidden, /file");

    let found = content::v3(&Node::new(dir).start(Minor(3, 6)), Some(&expected["v3"]["past"]));
    assert_eq!(found["past"], expected["v3"]["past"]);
    let value_of = |key: &Value| list(&found["kvs"]).iter().find(|kv| kv["key"] == *key).map(|kv| &kv["value"]);
    assert!(list(&expected["v3"]["kvs"]).iter().all(|kv| value_of(&kv["key"]).is_some()));
    for file in list(&expected["v2"]["nodes"]).iter().filter(|node| node["dir"] == false) {
        assert_eq!(value_of(&base64(file["key"].as_str().unwrap()).into()), Some(&file["value"]));
    }
}

#[test]
fn v2_data_comes_back_the_same_from_the_newest_etcd_by_way_of_the_oldest_format() {
    let fixture = Fixture::new("v2.3");
    let (dir, node) = (&fixture.path, Node::new(&fixture.path));
    migrate_to(dir, "3.7", &["--target-storage=etcd3", "--ttl-keys-directory=/none"]).ok();
    let etcd = node.start(Minor(3, 7));
    etcd.etcdctl(&["put", "/new/key", "since"]).ok();
    etcd.stop();
    migrate_to(dir, "2.2", &[]).exits(3).says("--target-storage etcd2");
    migrate_to(dir, "2.2.1", TO_V2).ok();
    assert!(recorded(dir) == "2.2.1/etcd2" && !dir.join("member/snap/db").exists());
    let wal = dir.join(WAL);
    assert!(!etcd_migrate::format::wal::read_segment(&wal, true, |_, _| Ok(())).unwrap().padded);

    // 3.1 is the oldest server that can be had everywhere, and it opens an etcd 2 directory untouched.
    let oldest = crate::support::etcd::bootable()[0];
    let nodes = list(&fixture.expected["v2"]["nodes"]);
    let hidden: Vec<_> =
        nodes.iter().filter(|node| node["hidden"] == true).map(|node| node["key"].as_str().unwrap()).collect();
    let files = |nodes: &[Value]| {
        let mut files: Vec<_> =
            nodes.iter().filter(|node| node["dir"] == false && node["key"] != "/new/key").cloned().collect();
        files.sort_by_key(|file| file["key"].to_string());
        let expiries: Vec<_> = files
            .iter_mut()
            .map(|file| file["expiration"].take().as_str().map(|t| t.parse::<jiff::Timestamp>().unwrap()))
            .collect();
        (files, expiries)
    };
    let etcd = node.start(oldest);
    let ((found, new_expiries), (expected, old_expiries)) = (files(&content::v2(&etcd, &hidden)), files(nodes));
    assert_same_list(&found, &expected, "up and down");
    for (new, old) in new_expiries.into_iter().zip(old_expiries).filter(|(_, old)| old.is_some()) {
        // It is earlier where the key's directory expires first.
        assert!(new.unwrap().duration_since(old.unwrap()).as_secs() < 600 && new.unwrap() > jiff::Timestamp::now());
    }
    assert_eq!(v2_request(&etcd, "/new/key", &[])["node"]["value"], "since");
}

#[test]
fn kubernetes_protobuf_becomes_base64_and_leases_become_ttls_on_each_etcd_that_serves_v2() {
    let (_dir, node) = written(Minor(3, 7), |etcd| {
        block_on(async {
            let mut client = etcd.client().await;
            let lease = client.lease_grant(9000, None).await.unwrap().id();
            client.put("/registry/pods/a", &b"k8s\0\xff\x01"[..], None).await.unwrap();
            client.put("/registry/events/e", "{}", Some(PutOptions::new().with_lease(lease))).await.unwrap();
            client.put("compact_rev_key", "1", None).await.unwrap();
        });
    });
    let mut first = None;
    for minor in crate::support::etcd::bootable().into_iter().filter(|minor| *minor <= Minor(3, 5)) {
        migrate_to(&node.data_dir, version(minor), TO_V2).ok();
        let etcd = node.start(minor);
        assert_eq!(v2_request(&etcd, "/registry/pods/a", &[])["node"]["value"], "azhzAP8B");
        assert!((8000..=9000).contains(&v2_request(&etcd, "/registry/events/e", &[])["node"]["ttl"].as_i64().unwrap()));
        let nodes = first.get_or_insert_with(|| content::v2(&etcd, &[]));
        assert_eq!(nodes.iter().filter(|node| node["dir"] == false).count(), 2);
        assert_serves_v2(&etcd, nodes, &minor.to_string());
        etcd.wait_for_own_version();
        etcd.stop();
    }
}

#[test]
fn a_lease_with_a_negative_id_is_kept() {
    let (dir, node) = written(Minor(3, 5), |etcd| {
        block_on(async {
            let mut client = etcd.client().await;
            for id in [-7, 7] {
                client.lease_grant(9000, Some(etcd_client::LeaseGrantOptions::new().with_id(id))).await.unwrap();
            }
        });
    });
    migrate_to(dir.path(), "3.7", &[]).ok();
    let leases = content::v3(&node.start(Minor(3, 7)), None)["leases"].take();
    assert_eq!([&leases[0]["id"], &leases[1]["id"]], ["-7", "7"]);
}

#[test]
fn what_v2_cannot_hold_is_refused_by_name() {
    let (dir, _) = written(Minor(3, 5), |etcd| {
        let values: [(&str, &[u8]); 7] = [
            ("no-slash", b""),
            ("/two//slashes", b""),
            ("/file", b""),
            ("/file/below", b""),
            ("/binary", b"\xff"),
            ("/sealed", b"k8s:enc:aescbc:v1:k:SECRET"),
            ("/fine", b""),
        ];
        block_on(async {
            let mut client = etcd.client().await;
            for (key, value) in values {
                client.put(key, value, None).await.unwrap();
            }
        });
    });
    let before = tree(dir.path());
    let refusal =
        migrate_to(dir.path(), "3.3", TO_V2).exits(3).says("cannot hold 5 keys").says("no-slash, /two//slashes");
    let refusal = refusal.says("/file/below").says("not UTF-8: /binary").says("/sealed");
    assert!(!refusal.stderr.contains("/fine") && !refusal.stderr.contains("SECRET"));
    assert_eq!(tree(dir.path()), before);
}

#[test]
fn v3_auth_goes_on_guarding_the_data_in_v2() {
    let (_dir, node) = written(Minor(3, 5), |etcd| {
        let users =
            ["user add root:root-pw", "user grant-role root root", "user add alice:alice-pw", "role add reader"];
        etcdctl_each(etcd, &users);
        etcdctl_each(etcd, &["role grant-permission reader read /app/ --prefix", "user grant-role alice reader"]);
        etcdctl_each(etcd, &["put /app/a 1", "put /private 2", "auth enable"]);
    });
    migrate_to(&node.data_dir, "3.3", TO_V2).ok();
    let etcd = node.start(Minor(3, 3));
    let status = |key: &str, flags: &[&str]| {
        etcd.http(&format!("/v2/keys{key}"), &[flags, &["-o", "/dev/null", "-w", "%{http_code}"]].concat()).stdout
    };
    let (alice, root) = (["-u", "alice:alice-pw"], ["-u", "root:root-pw"]);
    eventually("the v2 API", || (status("/private", &root) == "200").then_some(()));
    assert_eq!([status("/app/a", &alice), status("/private", &alice), status("/app/a", &[])], ["200", "401", "401"]);
}

#[test]
fn what_an_old_etcd_cannot_keep_or_enforce_is_refused_by_name() {
    let fixture = Fixture::new("v3.5-auth");
    let dir = &fixture.path;
    migrate_to(dir, "3.3", &[]).exits(3).says("no users without a password: certonly");
    migrate_to(dir, "3.1", &[]).exits(3).says("certonly").says("roles with one: writer");
    let plan = on_dir("plan", dir, &["--target-version", "3.0", "-o", "json"]).exits(3).says("the data would be open");
    assert_eq!(list(&plan.json()["blockers"]).len(), 3);
    migrate_to(dir, "3.4", TO_V2).exits(3).says("role writer").says("user certonly");
    migrate_to(&Fixture::new("v3.5-learner").path, "3.3", &[]).exits(3).says("has no learners");
    migrate_to(&Fixture::new("v2.3-auth").path, "3.0", TO_V3).exits(3).says("the data would be open");

    migrate_to(dir, "3.4", &[]).ok();
    let etcd = Node::new(dir).start(Minor(3, 4));
    block_on(async {
        assert!(etcd.client().await.get("/file", None).await.is_err());
        let mut alice = etcd.client_as("alice:alice-pw").await.unwrap();
        assert!(alice.get("/app/", Some(GetOptions::new().with_prefix())).await.is_ok());
    });
}
