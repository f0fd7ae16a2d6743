//! Encryption at rest, judged by a real kube-apiserver and by values that real ones wrote.

mod apiserver;
mod failures;
mod kms;
mod offline;
mod online;
mod providers;
mod status;

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_migrate::encryption::Keyring;
use etcd_migrate::kubernetes::resource::DataPrefix;
use serde_json::{Value, json};

use crate::support::{Etcd, Fixture, Minor, Node, Run, block_on, migrate, run, tree};

/// What every secret of the fixture and of these tests contains.
const MARK: &str = "PLAINTEXT-";
const ETCD: Minor = Minor(3, 5);

fn kubernetes() -> Fixture {
    Fixture::new("k8s-1.34-etcd-3.5")
}

fn load(config: &Path) -> Keyring {
    Keyring::load(config, &[], &[], &DataPrefix::default()).unwrap()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Runs `migrate encryption COMMAND` on a directory, a snapshot or a URL, and checks that it lets no secret out.
#[track_caller]
fn encryption(command: &str, data: impl AsRef<Path>, config: Option<&Path>, flags: &[&str]) -> Run {
    let data = data.as_ref();
    let flag = match data {
        _ if data.is_dir() => "--data-dir",
        _ if data.is_file() => "--snapshot",
        _ => "--endpoints",
    };
    let config = config.into_iter().flat_map(|config| ["--encryption-config", text(config)]);
    let done = run(migrate().args(["encryption", command, "-v", flag]).arg(data).args(config).args(flags));
    for secret in (1..=4).map(secret).chain([MARK.into()]) {
        assert!(!done.stdout.contains(&secret) && !done.stderr.contains(&secret), "{done:?}");
    }
    done
}

#[track_caller]
fn rewrite(data: impl AsRef<Path>, config: &Path, flags: &[&str]) -> Run {
    encryption("rewrite", data, Some(config), flags)
}

#[track_caller]
fn status(data: impl AsRef<Path>, config: Option<&Path>) -> Run {
    encryption("status", data, config, &["-o", "json"])
}

/// Whether grep finds the text in any file.
fn holds(path: &Path, text: &str) -> bool {
    let grep = run(std::process::Command::new("grep").env("LC_ALL", "C").args(["-rqaF", text]).arg(path));
    assert!(grep.code < 2, "{grep:?}");
    grep.code == 0
}

/// Checks that `attempt` changes no byte of the directory.
#[track_caller]
fn harmless(dir: &Path, attempt: impl FnOnce() -> Run) -> Run {
    let before = tree(dir);
    let done = attempt();
    assert_eq!(tree(dir), before, "{done:?}");
    done
}

/// A secret as an API server stores it in JSON, with the mark in an annotation, where it is not in base64.
fn secret_object(name: &str) -> (String, Vec<u8>) {
    let metadata =
        json!({"name": name, "namespace": "default", "uid": name, "annotations": {"a": format!("{MARK}{name}")}});
    let object = json!({"apiVersion": "v1", "kind": "Secret", "type": "Opaque", "metadata": metadata});
    (format!("/registry/secrets/default/{name}"), object.to_string().into_bytes())
}

/// Writes secrets `s0`, `s1`... straight into etcd, as an API server with that configuration would.
fn put_secrets(etcd: &Etcd, count: usize, config: Option<&Path>) {
    let objects: Vec<_> = (0..count).map(|n| secret_object(&format!("s{n}"))).collect();
    let plain: Vec<_> = objects.iter().map(|(key, value)| (key.as_bytes(), value.as_slice())).collect();
    let as_is = || objects.iter().map(|(_, value)| value.clone()).collect();
    let stored = config.map_or_else(as_is, |config| load(config).seal_all(&plain).unwrap());
    let puts: Vec<_> =
        plain.iter().zip(stored).map(|((key, _), value)| etcd_client::TxnOp::put(*key, value, None)).collect();
    block_on(async {
        let mut client = etcd.client().await;
        for puts in puts.chunks(100) {
            client.txn(etcd_client::Txn::new().and_then(puts)).await.unwrap();
        }
    });
}

fn put(etcd: &Etcd, key: &str, value: impl Into<Vec<u8>>) {
    block_on(async { etcd.client().await.put(key, value, None).await.unwrap() });
}

/// The keys under a prefix at a revision, or now for 0.
fn entries(etcd: &Etcd, prefix: &str, revision: i64) -> Vec<etcd_client::KeyValue> {
    let options = etcd_client::GetOptions::new().with_prefix().with_revision(revision);
    block_on(async { etcd.client().await.get(prefix, Some(options)).await.unwrap().take_kvs() })
}

/// An empty etcd, and a folder that holds its data directory and has room for configurations.
fn fresh_etcd() -> (tempfile::TempDir, Etcd) {
    let root = tempfile::tempdir().unwrap();
    let etcd = Node::new(root.path().join("data")).start(ETCD);
    (root, etcd)
}

/// The key's bytes are all `byte`.
fn secret(byte: u8) -> String {
    BASE64_STANDARD.encode([byte; 32])
}

/// An item of a `providers` list with one key.
fn keyed(provider: &str, name: &str, byte: u8) -> Value {
    json!({provider: {"keys": [{"name": name, "secret": secret(byte)}]}})
}

fn identity() -> Value {
    json!({"identity": {}})
}

/// Writes a configuration with one entry for each pair of resources and providers.
fn config_of(dir: &Path, entries: &[(&[&str], &[Value])]) -> PathBuf {
    let entry = |(resources, providers): &(_, _)| json!({"resources": resources, "providers": providers});
    let resources: Vec<_> = entries.iter().map(entry).collect();
    let kind = "EncryptionConfiguration";
    write_config(dir, &json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": kind, "resources": resources}))
}

/// Writes a configuration for secrets alone.
fn config(dir: &Path, providers: &[Value]) -> PathBuf {
    config_of(dir, &[(&["secrets"], providers)])
}

fn write_config(dir: &Path, config: &Value) -> PathBuf {
    let path = dir.join(format!("config-{}.json", fastrand::u64(..)));
    std::fs::write(&path, config.to_string()).unwrap();
    path
}

/// Drops all history.
fn compact(etcd: &Etcd) {
    block_on(async {
        let mut client = etcd.client().await;
        let revision = client.put("compacted", "", None).await.unwrap().header().unwrap().revision();
        client.compact(revision, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    });
}
