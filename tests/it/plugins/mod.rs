//! Site steps and their plugins, through the command line.

mod authoring;
mod encrypted;
mod faults;
mod file;
mod offline;
mod online;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use etcd_client::{GetOptions, Txn, TxnOp};

use crate::support::{Etcd, Minor, Node, Run, block_on, fixture, migrate, migrate_to, run};

const V3_5: Minor = Minor(3, 5);
const V3_6: Minor = Minor(3, 6);
const LEDGER: &str = "/etcd-migrate/steps/";
const RENAME: &str = "{name: move, plugin: rename-prefix, config: {from: /app/, to: /new/}}";

fn unruly_wasm() -> PathBuf {
    fixture::fixtures_dir().join("plugins/unruly.wasm")
}

/// A step named after what it does to the keys under `/app/`.
fn unruly(does: &str) -> String {
    format!("{{name: {does}, plugin: {:?}, config: {{prefix: /app/, does: {does}}}}}", unruly_wasm())
}

/// `step` with further fields.
fn with(step: &str, fields: &str) -> String {
    format!("{{{fields}, {}", &step[1..])
}

/// A folder with a steps file and one member's data directory.
struct Site {
    folder: tempfile::TempDir,
    node: Node,
}

impl Site {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { node: Node::new(folder.path().join("data")), folder }
    }

    /// With data that a real etcd 3.5 wrote.
    fn holding(keys: &[(&str, &str)]) -> Self {
        let site = Self::new();
        let etcd = site.node.start(V3_5);
        put_all(&etcd, keys.iter().copied());
        etcd.stop();
        site
    }

    fn dir(&self) -> &Path {
        &self.node.data_dir
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    fn file(&self) -> String {
        self.folder.path().join("steps.yaml").to_str().unwrap().into()
    }

    fn steps(&self, steps: &[&str]) -> &Self {
        self.write("steps.yaml", format!("steps: [\n  {}\n  ]\n", steps.join(",\n  ")));
        self
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = migrate();
        command.arg("steps").args(words).arg("--steps").arg(self.file());
        command
    }

    fn offline(&self, words: &[&str]) -> Run {
        run(self.command(words).arg("--data-dir").arg(self.dir()))
    }

    fn online(&self, words: &[&str]) -> Run {
        run(self.command(words).arg("--endpoints").arg(self.node.client_url()))
    }

    fn migrate_to(&self, target: Minor) -> Run {
        migrate_to(self.dir(), target, &["--steps", &self.file()])
    }

    /// What a real etcd serves from the directory.
    fn served(&self, minor: Minor) -> BTreeMap<String, String> {
        let etcd = self.node.start(minor);
        let served = values(&etcd);
        etcd.stop();
        served
    }
}

fn put_all<K: Into<Vec<u8>>, V: Into<Vec<u8>>>(etcd: &Etcd, keys: impl IntoIterator<Item = (K, V)>) {
    let puts: Vec<_> = keys.into_iter().map(|(key, value)| TxnOp::put(key, value, None)).collect();
    block_on(async {
        let mut client = etcd.client().await;
        for chunk in puts.chunks(8) {
            client.txn(Txn::new().and_then(chunk)).await.unwrap();
        }
    });
}

/// Every key outside the ledger.
fn entries(etcd: &Etcd) -> BTreeMap<String, etcd_client::KeyValue> {
    let all = Some(GetOptions::new().with_all_keys());
    let mut reply = block_on(async { etcd_migrate::client::kv(&etcd.client().await).get("", all).await.unwrap() });
    let named = reply.take_kvs().into_iter().map(|kv| (String::from_utf8_lossy(kv.key()).into_owned(), kv));
    named.filter(|(key, _)| !key.starts_with(LEDGER)).collect()
}

fn values(etcd: &Etcd) -> BTreeMap<String, String> {
    entries(etcd).into_iter().map(|(key, kv)| (key, String::from_utf8_lossy(kv.value()).into_owned())).collect()
}

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

/// Puts a key under a new lease of an hour.
fn put_leased(etcd: &Etcd, key: &str, value: &str) -> i64 {
    block_on(async {
        let mut client = etcd.client().await;
        let lease = client.lease_grant(3600, None).await.unwrap().id();
        client.put(key, value, Some(etcd_client::PutOptions::new().with_lease(lease))).await.unwrap();
        lease
    })
}

/// The `state` of each step in `steps status -o json`.
fn states(status: &Run) -> Vec<String> {
    status.json()["steps"].as_array().unwrap().iter().map(|step| step["state"].as_str().unwrap().into()).collect()
}
