//! Encrypting secrets of 2 kB, offline and online, beside `kubectl get secrets -A -o json | kubectl replace -f -`.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/it/encryption/kms.rs"]
mod kms;

use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_client::{Txn, TxnOp};
use serde_json::{Value, json};

use crate::data::{self, QUOTA, copy_of, db};
use crate::measure::{self, Cost, copy_and_sync, median, report, timed};
use crate::support::{ApiServer, Etcd, Minor, Node, migrate, run};

const ETCD: Minor = Minor(3, 5);
const SECRETS: usize = 250_000;
const ONLINE: usize = 100_000;
/// An API server keeps every secret in memory, which leaves a small machine no room for the full set.
const WATCHED: usize = 25_000;
/// kubectl would take a quarter of an hour for the full set, so its time is scaled up from this many.
const SAMPLE: usize = 2_500;

/// A secret in the API server's protobuf.
fn secret(name: &str, n: usize) -> Vec<u8> {
    fn message(fields: &[(u32, &[u8])]) -> Vec<u8> {
        let mut message = Vec::new();
        fields.iter().for_each(|(tag, bytes)| prost::encoding::bytes::encode(*tag, &bytes.to_vec(), &mut message));
        message
    }
    let metadata = message(&[(1, name.as_bytes()), (3, b"default"), (5, name.as_bytes())]);
    let entry = message(&[(1, b"token"), (2, data::value(n, 1930).as_bytes())]);
    let object = message(&[(1, &metadata), (2, &entry), (3, b"Opaque")]);
    [b"k8s\0", &message(&[(1, &message(&[(1, b"v1"), (2, b"Secret")])), (2, &object)])[..]].concat()
}

fn plain_secrets(count: usize) -> PathBuf {
    data::written_by(ETCD, &format!("{count}-secrets"), &[], |etcd| {
        data::concurrently(etcd, count / 100, |mut client, hundred| async move {
            let put = |n| {
                let name = format!("secret-{n:06}");
                TxnOp::put(format!("/registry/secrets/default/{name}"), secret(&name, n), None)
            };
            let puts: Vec<_> = (hundred * 100..(hundred + 1) * 100).map(put).collect();
            client.txn(Txn::new().and_then(puts)).await.unwrap();
        });
    })
}

fn config(providers: &[&Value]) -> tempfile::NamedTempFile {
    let resources = [json!({"resources": ["secrets"], "providers": providers})];
    let config =
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    file
}

fn rewrite(data: [&str; 2], config: &Path, flags: &[&str]) -> Cost {
    measure::command(
        migrate().args(["encryption", "rewrite", "--encryption-config"]).arg(config).args(data).args(flags),
    )
}

fn offline(dir: &Path, config: &Path) -> Cost {
    rewrite(["--data-dir", dir.to_str().unwrap()], config, &[])
}

fn with_etcd(secrets: usize, work: impl Fn(&Etcd) -> Cost) -> Cost {
    let dir = plain_secrets(secrets);
    median(|| {
        let copy = copy_of(&dir);
        work(&Node::new(copy.path()).with(&[QUOTA, "--heartbeat-interval=100", "--election-timeout=1000"]).start(ETCD))
    })
}

fn serve(etcd: &Etcd, config: &Path) -> ApiServer {
    ApiServer::start(etcd, &[&format!("--encryption-provider-config={}", config.display())])
}

fn kubectl_replace(api: &ApiServer) -> Cost {
    timed(|| {
        let mut get =
            api.kubectl().args(["get", "secrets", "-A", "-o", "json"]).stdout(Stdio::piped()).spawn().unwrap();
        let replaced = run(api.kubectl().args(["replace", "-f", "-"]).stdin(get.stdout.take().unwrap())).ok();
        assert!(get.wait().unwrap().success());
        assert_eq!(replaced.stdout.lines().count(), SAMPLE);
    })
}

pub fn run_all() {
    let kms = kms::TestKms::start();
    let aesgcm = json!({"aesgcm": {"keys": [{"name": "a", "secret": BASE64_STANDARD.encode([1; 32])}]}});
    let (identity, kms_v2) = (json!({"identity": {}}), kms.provider("v2"));
    let (to_aesgcm, to_kms) = (config(&[&aesgcm, &identity]), config(&[&kms_v2, &aesgcm, &identity]));
    let (to_aesgcm, to_kms) = (to_aesgcm.path(), to_kms.path());

    let sample = with_etcd(SAMPLE, |etcd| kubectl_replace(&serve(etcd, to_aesgcm)));
    let name = format!("kubectl replace, scaled from {:.0} secrets a second", SAMPLE as f64 / sample.seconds);
    let kubectl =
        |secrets: usize| (name.as_str(), Cost { seconds: sample.seconds * (secrets / SAMPLE) as f64, ..sample });

    let plain = plain_secrets(SECRETS);
    let sealed = copy_of(&plain);
    offline(sealed.path(), to_aesgcm);
    let peers = [kubectl(SECRETS), ("cp + fsync of the new db", copy_and_sync(&db(sealed.path())))];
    for (job, dir, config) in [
        ("plain to aesgcm", plain.as_path(), to_aesgcm),
        ("plain to KMS v2", &plain, to_kms),
        ("aesgcm to KMS v2", sealed.path(), to_kms),
    ] {
        report(&format!("offline, {job}, 250,000 secrets"), median(|| offline(copy_of(dir).path(), config)), &peers);
    }

    let alone = with_etcd(ONLINE, |etcd| rewrite(["--endpoints", &etcd.url()], to_aesgcm, &["--force"]));
    report("online, no API server, 100,000 secrets", alone, &[kubectl(ONLINE)]);
    let watched = with_etcd(WATCHED, |etcd| {
        let api = serve(etcd, to_aesgcm);
        run(api.kubectl().args(["create", "secret", "generic", "witness"])).ok();
        rewrite(["--endpoints", &etcd.url()], to_aesgcm, &[])
    });
    report("online, an API server watching, 25,000 secrets", watched, &[kubectl(WATCHED)]);
}
