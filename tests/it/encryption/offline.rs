//! `encryption rewrite` on directories and snapshots.

use etcd_migrate::encryption::label;

use super::kms::TestKms;
use super::*;
use crate::support::migrate_to;

#[test]
fn every_revision_is_sealed_and_keeps_its_numbers_and_lease() {
    let (plain, sealed) = (kubernetes(), kubernetes());
    let config = config_of(sealed.root.path(), &[(&["secrets", "events"], &[keyed("aesgcm", "a", 1)])]);
    rewrite(&sealed.path, &config, &[]).ok();
    let again = rewrite(&sealed.path, &config, &["-o", "json"]).ok().json();
    assert_eq!(again["rewritten"], 0);
    assert_eq!(
        rewrite(&sealed.path, &config, &["--all", "-o", "json"]).ok().json()["rewritten"],
        again["values"]["aesgcm:a"]
    );

    let keyring = load(&config);
    let [plain_etcd, sealed_etcd] = [&plain, &sealed].map(|fixture| Node::new(&fixture.path).start(ETCD));
    let history = plain.expected["secret_history"].as_array().unwrap().iter();
    for revision in history.map(|old| old["revision"].as_i64().unwrap()).chain([302]) {
        let [before, after] = [&plain_etcd, &sealed_etcd].map(|etcd| entries(etcd, "/registry/", revision));
        assert_eq!(before.len(), after.len());
        for (before, after) in before.iter().zip(&after) {
            let numbers =
                |kv: &etcd_client::KeyValue| (kv.create_revision(), kv.mod_revision(), kv.version(), kv.lease());
            assert_eq!((before.key(), numbers(before)), (after.key(), numbers(after)));
            let covered =
                ["/registry/secrets/", "/registry/events/"].iter().any(|it| after.key().starts_with(it.as_bytes()));
            assert_eq!(label(after.value()), if covered { "aesgcm:a" } else { "identity" });
            assert!(keyring.open(after.key(), after.value()).unwrap() == before.value());
        }
    }
}

#[test]
fn an_earlier_original_goes_too_and_a_backup_is_named_but_spared() {
    let fixture = kubernetes();
    let (dir, config) = (&fixture.path, config_of(fixture.root.path(), &[(&["*.*"], &[keyed("aesgcm", "a", 1)])]));
    std::fs::copy(dir.join("member/snap/db"), dir.join("backup.db")).unwrap();
    migrate_to(dir, "3.4.16", &[]).ok();
    let residue = &status(dir, None).ok().json()["residue"];
    assert_eq!([&residue[2]["place"], &residue[3]["place"]], ["kept_original", "other_files"]);
    assert!(residue[2]["plaintext"].as_u64() > residue[3]["plaintext"].as_u64() && residue[3]["plaintext"] != 0);

    rewrite(dir, &config, &[]).exits(1).says("backup.db is not etcd's");
    std::fs::remove_file(dir.join("backup.db")).unwrap();
    assert!(!holds(dir, MARK));
}

#[test]
fn a_snapshot_is_replaced_by_one_that_etcdutl_restores() {
    let (root, etcd) = fresh_etcd();
    let (file, restored) = (root.path().join("backup.db"), root.path().join("restored"));
    put_secrets(&etcd, 20, None);
    etcd.etcdctl(&["snapshot", "save", text(&file)]).ok();
    let config = config(root.path(), &[keyed("secretbox", "a", 1)]);
    let live_db = etcd.node.data_dir.join("member/snap/db");
    rewrite(&live_db, &config, &[]).exits(3).says("--data-dir");

    rewrite(&file, &config, &[]).ok().says("Rewrote 20 values");
    assert!(!holds(&file, MARK));
    assert_eq!(status(&file, Some(&config)).ok().json()["plaintext"], json!({"live": 0, "history": 0}));
    let etcdutl = crate::support::etcd::program("etcdutl", ETCD);
    run(std::process::Command::new(etcdutl).args(["snapshot", "restore", text(&file), "--data-dir", text(&restored)]))
        .ok();
    let (key, object) = secret_object("s19");
    let stored = entries(&Node::new(&restored).start(ETCD), &key, 0).remove(0);
    assert_eq!(label(stored.value()), "secretbox:a");
    assert_eq!(load(&config).open(stored.key(), stored.value()).unwrap(), object);
}

#[test]
fn a_new_kms_key_reaches_every_value() {
    let (fixture, kms) = (kubernetes(), TestKms::start());
    let rewritten = |config: &Path| rewrite(&fixture.path, config, &["-o", "json"]).ok().json()["rewritten"].clone();
    let v2 = config(fixture.root.path(), &[kms.provider("v2")]);
    let secrets = rewritten(&v2);
    assert_eq!(kms.state().encrypts, 1);
    assert_eq!(rewritten(&v2), 0);
    kms.state().key_id = "test-kek-2".into();
    encryption("status", &fixture.path, Some(&v2), &[]).ok().says("testv2 (test-kek-1)");
    assert_eq!(rewritten(&v2), secrets);

    // KMS v1 records no key id, so any value may be under an old one.
    let v1 = config(fixture.root.path(), &[kms.provider("v1"), kms.provider("v2")]);
    assert_eq!([rewritten(&v1), rewritten(&v1)], [secrets.clone(), secrets]);
}

#[test]
fn what_cannot_be_rewritten_safely_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let config = config(root.path(), &[keyed("aesgcm", "a", 1)]);
    for (name, flags, cause) in [
        ("v3.4-cluster", &[][..], "cluster convert"),
        ("k8s-1.9-etcd-2.3", &[], "--target-storage etcd3"),
        ("k8s-1.34-etcd-3.5", &["--etcd-data-prefix", "/reg"], "no Kubernetes object under /reg"),
    ] {
        let fixture = Fixture::new(name);
        harmless(&fixture.path, || rewrite(&fixture.path, &config, flags)).exits(3).says(cause);
    }
    let (_root, etcd) = fresh_etcd();
    rewrite(&etcd.node.data_dir, &config, &[]).exits(3);
    encryption("rewrite", &etcd.node.data_dir, None, &[]).exits(2).says("--encryption-config");
    rewrite(&etcd.node.data_dir, &config, &["--endpoints", &etcd.url()]).exits(2).says("exactly one");
}
