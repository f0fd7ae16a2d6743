//! The bundled components and the KMS client, through the library.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_migrate::encryption::{Keyring, Pair, label};
use etcd_migrate::kubernetes::resource::DataPrefix;
use serde_json::{Value, json};

use super::kms::TestKms;
use super::{MARK, config, config_of, holds, identity, keyed, kubernetes, load, rewrite, write_config};
use crate::support::fixture::fixtures_dir;

const KEY: &[u8] = b"/registry/secrets/default/a";
const OBJECT: &[u8] = br#"{"apiVersion":"v1","kind":"Secret","data":{"a":"PLAINTEXT-a"}}"#;

fn keyring(providers: &[Value]) -> Keyring {
    load(&config(tempfile::tempdir().unwrap().path(), providers))
}

fn seal(keyring: &Keyring, count: usize) -> Vec<Vec<u8>> {
    keyring.seal_all(&vec![(KEY, OBJECT); count]).unwrap()
}

fn pairs(stored: &[Vec<u8>]) -> Vec<Pair<'_>> {
    stored.iter().map(|value| (KEY, value.as_slice())).collect()
}

#[test]
fn every_vector_opens_and_no_altered_one_does() {
    let (kms, dir) = (TestKms::start(), tempfile::tempdir().unwrap());
    let text = std::fs::read_to_string(fixtures_dir().join("kubernetes/vectors.json")).unwrap();
    let file: Value = serde_json::from_str(&text.replace("unix:///@migrate-test-kms", &kms.endpoint)).unwrap();
    let vectors = file["vectors"].as_array().unwrap();
    assert_eq!(vectors.len(), 18);
    for vector in vectors {
        let (id, key) = (vector["id"].as_str().unwrap(), vector["etcd_key"].as_str().unwrap().as_bytes());
        let [stored, plaintext] =
            ["stored", "plaintext"].map(|field| BASE64_STANDARD.decode(vector[field].as_str().unwrap()).unwrap());
        let keyring = load(&write_config(dir.path(), &vector["config"]));
        assert_eq!(keyring.open(key, &stored).unwrap(), plaintext, "{id}");
        assert!(label(&stored).starts_with(vector["provider"].as_str().unwrap()), "{id}");
        let ours = keyring.seal_all(&[(key, &plaintext)]).unwrap().remove(0);
        assert_eq!(label(&ours), label(&stored), "{id}");
        if id == "identity" {
            continue;
        }
        for cut in [1, 16, stored.len() - 30] {
            assert!(keyring.open(key, &stored[..stored.len() - cut]).is_err(), "{id} less {cut} bytes");
        }
        let moved = keyring.open(&[key, b"2"].concat(), &stored);
        assert_eq!(moved.is_ok(), id.contains("cbc") || id.contains("secretbox"), "{id}");
    }
}

#[test]
fn a_wrong_aescbc_key_that_passes_the_padding_check_is_passed_over() {
    let (right, wrong) = (keyed("aescbc", "same", 1), keyed("aescbc", "same", 2));
    // One in 256 has valid padding under the wrong key; the chance that none of these has is 1 in 10^7.
    let stored = seal(&keyring(std::slice::from_ref(&right)), 4096);
    let opened = keyring(&[wrong, right]).open_all(&pairs(&stored)).unwrap();
    assert!(opened.iter().all(|plaintext| plaintext == OBJECT));
}

#[test]
fn bytes_that_aescbc_could_not_vouch_for_are_not_sealed_with_it() {
    let error = keyring(&[keyed("aescbc", "a", 1)]).seal_all(&[(KEY, b"no object")]).unwrap_err();
    assert!(error.to_string().contains("no Kubernetes object"), "{error}");
}

#[test]
fn each_key_goes_under_the_rule_that_the_api_server_would_choose() {
    let dir = tempfile::tempdir().unwrap();
    let under = |name| [keyed("aesgcm", name, 1)];
    let entries: [(&[&str], &[Value]); 5] = [
        (&["events"], &[identity()]),
        (&["nodes", "endpoints", "widgets.example.com", "novelties.new.k8s.io"], &under("exact")),
        (&["*.apps"], &under("a:pps")),
        (&["*."], &under("core")),
        (&["*.*"], &under("all")),
    ];
    let keyring = Keyring::load(&config_of(dir.path(), &entries), &[], &[], &DataPrefix::new("k/8s/")).unwrap();
    for (key, api_version, name) in [
        ("/k/8s/events/n/a", "v1", None),
        ("/k/8s/minions/a", "v1", Some("exact")),
        ("/k/8s/services/endpoints/n/a", "v1", Some("exact")),
        ("/k/8s/services/specs/n/a", "v1", Some("core")),
        ("/k/8s/example.com/widgets/n/a", "example.com/v1", Some("exact")),
        ("/k/8s/example.com/secrets/n/a", "example.com/v1", Some("all")),
        ("/k/8s/deployments/n/a", "extensions/v1beta1", Some("a:pps")),
        ("/k/8s/novelties/a", "new.k8s.io/v1", Some("exact")),
        ("/k/8s/novelties/a", "apps/v2", Some("a:pps")),
        ("/k/8s/masterleases/192.0.2.1", "v1", None),
        ("/k/8s/ranges/serviceips", "v1", None),
        ("/registry/secrets/n/a", "v1", None),
    ] {
        let object = json!({"apiVersion": api_version}).to_string().into_bytes();
        let stored = keyring.seal_all(&[(key.as_bytes(), &object)]).unwrap().remove(0);
        let start = name.map_or(object.clone(), |name| format!("k8s:enc:aesgcm:v1:{name}:").into_bytes());
        assert!(stored.starts_with(&start), "{key}: {}", label(&stored));
        assert_eq!(keyring.open(key.as_bytes(), &stored).unwrap(), object);
    }
}

#[test]
fn reading_does_not_fall_through_to_a_wider_rule() {
    let dir = tempfile::tempdir().unwrap();
    let key = [keyed("aesgcm", "a", 1)];
    let stored = seal(&keyring(&key), 1);
    let exempting = load(&config_of(dir.path(), &[(&["secrets"], &[identity()]), (&["*.*"], &key)]));
    let error = exempting.open(KEY, &stored[0]).unwrap_err();
    assert!(error.message.contains("needs aesgcm:a"), "{error}");
}

#[test]
fn the_kms_unwraps_each_distinct_key_once_and_several_at_a_time() {
    let dir = tempfile::tempdir().unwrap();
    let kms = TestKms::start_at(&dir.path().join("kms.sock"));
    for (version, distinct) in [("v2", 2), ("v1", 600)] {
        let fresh = || keyring(&[kms.provider(version)]);
        let stored = [seal(&fresh(), 300), seal(&fresh(), 300)].concat();
        let reader = fresh();
        reader.probe_writers().unwrap();
        kms.state().delay = Duration::from_millis(5);
        kms.state().most_in_flight = 0;
        let before = kms.state().decrypts;
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| reader.open_all(&pairs(&stored)).unwrap());
            }
        });
        assert_eq!(kms.state().decrypts - before, distinct, "{version}");
    }
    assert!((2..=32).contains(&kms.state().most_in_flight));
}

#[test]
fn the_fields_of_a_kms_v2_value_may_come_in_any_order_and_the_last_data_counts() {
    let kms = TestKms::start();
    let keyring = keyring(&[kms.provider("v2")]);
    let stored = seal(&keyring, 1).remove(0);
    let body = stored.splitn(6, |byte| *byte == b':').last().unwrap();
    let prefix = stored.strip_suffix(body).unwrap();
    let mut others = body;
    assert_eq!(etcd_migrate::format::wire::take_field(&mut others).unwrap().0, 1);
    let (data, wrong) = (body.strip_suffix(others).unwrap(), &b"\x0a\x01x"[..]);
    let opened = |fields: &[&[u8]]| keyring.open(KEY, &[prefix, &fields.concat()].concat()).ok();
    assert_eq!(opened(&[others, data]).as_deref(), Some(OBJECT));
    assert_eq!(opened(&[wrong, others, data]).as_deref(), Some(OBJECT));
    assert_eq!((opened(&[data, others, wrong]), opened(&[others]), opened(&[data])), (None, None, None));
}

#[test]
fn a_kms_that_stumbles_is_asked_again() {
    let kms = TestKms::start();
    let keyring = keyring(&[kms.provider("v1")]);
    keyring.probe_writers().unwrap();
    kms.state().hiccups = 3;
    assert_eq!(keyring.open(KEY, &seal(&keyring, 1)[0]).unwrap(), OBJECT);
    assert_eq!(kms.state().hiccups, 0);
}

#[test]
fn a_site_adds_or_replaces_a_provider_with_a_file() {
    let dir = tempfile::tempdir().unwrap();
    let with_plugin = |name: &str, provider: Value| {
        let plugin = [(name.to_owned(), fixtures_dir().join("plugins/example-labelled.wasm"))];
        Keyring::load(&config(dir.path(), &[provider]), &[], &plugin, &DataPrefix::default())
    };
    let tenant = |name| {
        let mut provider = keyed("labelled", "a", 1);
        provider["labelled"]["options"] = json!({"tenant": name});
        with_plugin("labelled", provider).unwrap()
    };
    let stored = seal(&tenant("red"), 1).remove(0);
    assert_eq!(label(&stored), "labelled:a");
    assert_eq!(tenant("red").open(KEY, &stored).unwrap(), OBJECT);
    assert!(tenant("blue").open(KEY, &stored).is_err());

    assert_eq!(label(&seal(&with_plugin("aesgcm", keyed("aesgcm", "a", 1)).unwrap(), 1)[0]), "labelled:a");
    assert!(with_plugin("aes-gcm", keyed("aesgcm", "a", 1)).err().unwrap().message.contains("is not used"));

    let fixture = kubernetes();
    let flag = format!("--provider=labelled={}", fixtures_dir().join("plugins/example-labelled.wasm").display());
    let config = config_of(dir.path(), &[(&["*.*"], &[keyed("labelled", "a", 1), identity()])]);
    rewrite(&fixture.path, &config, &[]).exits(2).says("--provider");
    rewrite(&fixture.path, &config, &[&flag]).ok().says("under labelled:a");
    assert!(!holds(&fixture.path, MARK));
}

#[test]
fn a_value_of_the_largest_size_that_etcd_advises_round_trips() {
    let (kms, value) = (TestKms::start(), vec![7; 10 << 20]);
    for provider in [keyed("aesgcm", "a", 1), kms.provider("v1"), kms.provider("v2")] {
        let keyring = keyring(&[provider]);
        assert!(keyring.open(KEY, &keyring.seal_all(&[(KEY, &value)]).unwrap()[0]).unwrap() == value);
    }
}

#[test]
fn waiting_for_the_kms_does_not_count_against_a_plugins_time() {
    let kms = TestKms::start();
    let keyring = keyring(&[kms.provider("v2")]);
    // The probe makes three calls, all inside one call of the plugin.
    kms.state().delay = etcd_migrate::plugin::Limits::default().time / 3 + Duration::from_millis(100);
    assert_eq!(label(&seal(&keyring, 1)[0]), "kms-v2:testv2");
}

#[test]
fn a_kms_that_takes_few_calls_at_a_time_is_sent_fewer() {
    let kms = TestKms::start();
    kms.state().capacity = Some(2);
    kms.state().delay = Duration::from_millis(10);
    assert_eq!(seal(&keyring(&[kms.provider("v1")]), 150).len(), 150);
}
