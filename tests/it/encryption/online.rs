//! `encryption rewrite --endpoints`, with values put as API servers would put them.

use super::kms::TestKms;
use super::*;
use crate::support::eventually;

fn put_sealed(etcd: &Etcd, key: &str, config: &Path) {
    put(etcd, key, load(config).seal_all(&[(key.as_bytes(), br#"{"apiVersion":"v1"}"#)]).unwrap().remove(0));
}

#[test]
fn it_proceeds_only_when_the_newest_values_are_under_the_new_key() {
    let (root, etcd) = fresh_etcd();
    let providers = [keyed("aesgcm", "new", 1), identity()];
    let (exact, wildcard) = (config(root.path(), &providers), config_of(root.path(), &[(&["*."], &providers)]));
    put_secrets(&etcd, 5, None);
    put(&etcd, "/registry/pods/default/a", "{}");
    put(&etcd, "/registry/configmaps/default/a", "{}");
    rewrite(etcd.url(), &exact, &[]).exits(3).says("secrets with aesgcm:new").says("--force");

    // One API server has the key, but another has written without it since.
    put_sealed(&etcd, "/registry/secrets/default/witness", &exact);
    put(&etcd, "/registry/secrets/default/later", "{}");
    rewrite(etcd.url(), &exact, &[]).exits(3);

    put_sealed(&etcd, "/registry/secrets/default/witness", &exact);
    rewrite(etcd.url(), &wildcard, &[]).exits(3).says("*. with aesgcm:new");
    rewrite(etcd.url(), &exact, &["--etcd-data-prefix=/other"]).exits(3).says("no Kubernetes object under /other");
    rewrite(etcd.url(), &exact, &[]).ok().says("Rewrote 6 values");
    rewrite(etcd.url(), &exact, &[]).ok().says("Rewrote 0 values");
    rewrite(etcd.url(), &exact, &["--all"]).ok().says("Rewrote 7 values");

    put_sealed(&etcd, "/registry/pods/default/witness", &wildcard);
    rewrite(etcd.url(), &wildcard, &[]).ok().says("Rewrote 2 values");

    let misspelt = config_of(root.path(), &[(&["secret", "pods", "configmaps"], &providers)]);
    let old = ["--old-encryption-config", text(&wildcard), "--force"];
    rewrite(etcd.url(), &misspelt, &old).exits(3).says("no rule for its resource");
    status(etcd.url(), Some(&misspelt)).exits(1).says("no rule for `secrets`");

    let decrypting = config_of(root.path(), &[(&["*."], &[identity()])]);
    rewrite(etcd.url(), &decrypting, &["--old-encryption-config", text(&wildcard)]).exits(3).says("with identity");
    rewrite(etcd.url(), &decrypting, &["--old-encryption-config", text(&wildcard), "--force"]).ok();
    assert_eq!(entries(&etcd, "/registry/secrets/default/s0", 0)[0].value(), secret_object("s0").1);
}

#[test]
fn an_api_server_that_still_writes_with_another_key_is_noticed_behind_the_scan() {
    let (root, etcd) = fresh_etcd();
    let config = config(root.path(), &[keyed("aesgcm", "new", 1), identity()]);
    put_secrets(&etcd, 40, None);
    put_sealed(&etcd, "/registry/secrets/default/witness", &config);
    std::thread::scope(|scope| {
        let rekey = scope.spawn(|| rewrite(etcd.url(), &config, &["--rate", "10"]));
        eventually("the first write", || {
            (entries(&etcd, "/registry/secrets/default/s0", 0)[0].version() > 1).then_some(())
        });
        put(&etcd, "/registry/secrets/default/behind", "{}");
        rekey.join().unwrap().exits(1).says("has just written /registry/secrets/default/behind");
    });
}

#[test]
fn a_run_that_the_kms_cut_short_is_finished_by_the_next() {
    let ((root, etcd), kms) = (fresh_etcd(), TestKms::start());
    let config = config(root.path(), &[kms.provider("v1"), identity()]);
    put_secrets(&etcd, 200, None);
    kms.state().fails_after = Some(150);
    rewrite(etcd.url(), &config, &["--force"]).exits(1).says("the HSM is unplugged").says("a new run does the rest");
    kms.state().fails_after = None;
    let left = status(etcd.url(), Some(&config)).ok().json()["stale"]["live"].as_u64().unwrap();
    assert!((1..200).contains(&left));

    assert_eq!(rewrite(etcd.url(), &config, &["-o", "json"]).ok().json()["rewritten"], left);
    let keyring = load(&config);
    for kv in entries(&etcd, "/registry/", 0) {
        let (_, object) = secret_object(kv.key_str().unwrap().rsplit('/').next().unwrap());
        assert_eq!((keyring.open(kv.key(), kv.value()).unwrap(), kv.version()), (object, 2));
    }
}

#[test]
fn a_rewrite_that_would_fill_the_db_is_refused() {
    for minor in [ETCD, Minor(3, 6)] {
        let root = tempfile::tempdir().unwrap();
        let etcd = Node::new(root.path().join("data")).with(&["--quota-backend-bytes=3145728"]).start(minor);
        let config = config(root.path(), &[keyed("aesgcm", "a", 1), identity()]);
        put_secrets(&etcd, 200, None);
        rewrite(etcd.url(), &config, &["--force"]).ok();
        put_secrets(&etcd, 4000, None);
        rewrite(etcd.url(), &config, &["--force"]).exits(3).says("of its quota of 3.0 MiB");
    }
}

#[test]
fn a_kms_that_changes_its_key_during_the_run_is_no_success() {
    let ((root, etcd), kms) = (fresh_etcd(), TestKms::start());
    let config = config(root.path(), &[kms.provider("v2"), identity()]);
    put_secrets(&etcd, 20, None);
    std::thread::scope(|scope| {
        let rekey = scope.spawn(|| rewrite(etcd.url(), &config, &["--force", "--rate", "10"]));
        eventually("the first write", || {
            (entries(&etcd, "/registry/secrets/default/s0", 0)[0].version() > 1).then_some(())
        });
        kms.state().key_id = "test-kek-2".into();
        rekey.join().unwrap().exits(1).says("has changed its key");
    });
    rewrite(etcd.url(), &config, &["--force"]).ok().says("Rewrote 20 values");
}
