//! Each failure is named, changes nothing and, as `encryption` checks, shows no secret.

use std::time::Duration;

use super::kms::TestKms;
use super::*;

#[test]
fn a_kms_that_is_down_or_slow_is_named() {
    let (fixture, kms) = (kubernetes(), TestKms::start());
    let attempt = |provider| {
        let config = config(fixture.root.path(), &[provider]);
        harmless(&fixture.path, || rewrite(&fixture.path, &config, &[])).exits(1)
    };
    let mut provider = kms.provider("v2");
    provider["kms"]["timeout"] = "200ms".into();
    kms.state().delay = Duration::from_secs(600);
    attempt(provider.clone()).says("KMS testv2 at unix:///@").says("no answer within 200ms");
    provider["kms"]["endpoint"] = format!("unix://{}/absent.sock", fixture.root.path().display()).into();
    provider["kms"]["timeout"] = "30s".into();
    attempt(provider).says("absent.sock failed Status 4 times: No such file");
}

#[test]
fn a_kms_that_fails_midway_loses_nothing() {
    let (fixture, kms) = (kubernetes(), TestKms::start());
    let (dir, root) = (&fixture.path, fixture.root.path());
    let (sealing, opening) = (config(root, &[kms.provider("v1")]), config(root, &[identity(), kms.provider("v1")]));
    let fail_soon = || {
        let mut state = kms.state();
        state.fails_after = Some(state.encrypts + state.decrypts + 12);
    };
    fail_soon();
    harmless(dir, || rewrite(dir, &sealing, &[])).exits(1).says("the HSM is unplugged").says("not changed");

    kms.state().fails_after = None;
    let so_far = kms.state().encrypts;
    kms.state().garbles_after = Some(so_far + 12);
    harmless(dir, || rewrite(dir, &sealing, &[])).exits(1).says("does not read back");
    harmless(dir, || rewrite(dir, &sealing, &[])).exits(1).says("did not give back the key");

    kms.state().garbles_after = None;
    rewrite(dir, &sealing, &[]).ok();
    fail_soon();
    // An outage is not blamed on the values.
    harmless(dir, || rewrite(dir, &opening, &[])).exits(1).says("the HSM is unplugged").says("KMS testv1 at");

    kms.state().fails_after = None;
    kms.state().kek = [9; 32];
    harmless(dir, || rewrite(dir, &opening, &[])).exits(3).says("declined to unwrap its data key: not under this KEK");
}

#[test]
fn a_wrong_or_missing_key_stops_the_rewrite() {
    let (root, etcd) = fresh_etcd();
    let dir = etcd.node.data_dir.clone();
    put_secrets(&etcd, 2000, Some(&config(root.path(), &[keyed("aescbc", "a", 1)])));
    etcd.stop();
    let wrong = config(root.path(), &[keyed("aesgcm", "new", 3), keyed("aescbc", "a", 2)]);
    harmless(&dir, || rewrite(&dir, &wrong, &[])).exits(3).says("needs aescbc:a: the key of that name is wrong");
    // About eight of them have valid padding.
    assert_eq!(status(&dir, Some(&wrong)).exits(1).json()["unreadable"].as_array().unwrap().len(), 2000);
    let missing = config(root.path(), &[keyed("aesgcm", "new", 3), identity()]);
    harmless(&dir, || rewrite(&dir, &missing, &[])).exits(3).says("needs aescbc:a: the configuration has no such key");
}

#[test]
fn a_tampered_value_stops_the_rewrite_online_and_even_from_history() {
    let (root, etcd) = fresh_etcd();
    let (dir, key) = (etcd.node.data_dir.clone(), "/registry/secrets/default/s7");
    put_secrets(&etcd, 10, Some(&config(root.path(), &[keyed("aesgcm", "a", 1)])));
    let config = config(root.path(), &[keyed("aesgcm", "b", 2), keyed("aesgcm", "a", 1)]);
    let sound = entries(&etcd, key, 0).remove(0).value().to_vec();
    for (at, cause) in [(60, "the value was altered"), (2, "it is not encrypted")] {
        let mut tampered = sound.clone();
        tampered[at] ^= 1;
        put(&etcd, key, tampered);
        rewrite(etcd.url(), &config, &["--force"]).exits(3).says(key).says(cause);
        assert!(entries(&etcd, "/registry/secrets/default/s0", 0)[0].version() == 1);
    }
    put(&etcd, key, sound);
    etcd.stop();
    harmless(&dir, || rewrite(&dir, &config, &[])).exits(3).says(key).says("the value was altered");
}
