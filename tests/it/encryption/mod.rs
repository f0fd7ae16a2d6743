//! Encryption at rest, judged by a real kube-apiserver and by values that real ones wrote.

mod kms;
mod providers;

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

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
