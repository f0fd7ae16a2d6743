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
use crate::measure::{self, Cost, copy_and_sync, medians, report, timed};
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

fn rewrite_stopped(dir: &Path, config: &Path) -> Cost {
    rewrite(["--data-dir", dir.to_str().unwrap()], config, &[])
}

fn with_etcd(secrets: usize, work: impl Fn(&Etcd) -> Cost) -> Cost {
    let copy = copy_of(&plain_secrets(secrets));
    work(&Node::new(copy.path()).with(&[QUOTA, "--heartbeat-interval=100", "--election-timeout=1000"]).start(ETCD))
}

fn serve(etcd: &Etcd, config: &Path) -> ApiServer {
    ApiServer::start(etcd, &[&format!("--encryption-provider-config={}", config.display())])
}

fn kubectl_replace(config: &Path) -> Cost {
    with_etcd(SAMPLE, |etcd| {
        let api = serve(etcd, config);
        timed(|| {
            let mut get =
                api.kubectl().args(["get", "secrets", "-A", "-o", "json"]).stdout(Stdio::piped()).spawn().unwrap();
            let replaced = run(api.kubectl().args(["replace", "-f", "-"]).stdin(get.stdout.take().unwrap())).ok();
            assert!(get.wait().unwrap().success());
            assert_eq!(replaced.stdout.lines().count(), SAMPLE);
        })
    })
}

fn report_beside_kubectl(job: &str, secrets: usize, ours: Cost, sample: Cost, others: &[(&str, Cost)]) {
    let name = format!("kubectl replace, scaled from {:.0} secrets a second", SAMPLE as f64 / sample.seconds);
    let scaled = Cost { seconds: sample.seconds * (secrets / SAMPLE) as f64, ..sample };
    report(&format!("{job}, {secrets} secrets"), ours, &[&[(&*name, scaled)], others].concat());
}

fn aesgcm_and_identity() -> [Value; 2] {
    [json!({"aesgcm": {"keys": [{"name": "a", "secret": BASE64_STANDARD.encode([1; 32])}]}}), json!({"identity": {}})]
}

pub fn offline() {
    let (kms, [aesgcm, identity]) = (kms::TestKms::start(), aesgcm_and_identity());
    let (to_aesgcm, to_kms) = (config(&[&aesgcm, &identity]), config(&[&kms.provider("v2"), &aesgcm, &identity]));
    let (to_aesgcm, to_kms) = (to_aesgcm.path(), to_kms.path());
    let plain = plain_secrets(SECRETS);
    let sealed = copy_of(&plain);
    rewrite_stopped(sealed.path(), to_aesgcm);
    let delete_old_files = || {
        let old = copy_of(&plain);
        timed(|| old.close().unwrap())
    };
    let costs = medians(&[
        &|| kubectl_replace(to_aesgcm),
        &|| copy_and_sync(&db(sealed.path())).then(delete_old_files()),
        &|| rewrite_stopped(copy_of(&plain).path(), to_aesgcm),
        &|| rewrite_stopped(copy_of(&plain).path(), to_kms),
        &|| rewrite_stopped(copy_of(sealed.path()).path(), to_kms),
    ]);
    let limit = [("cp + fsync of the new db, and rm of the old files", costs[1])];
    for (job, ours) in ["plain to aesgcm", "plain to KMS v2", "aesgcm to KMS v2"].into_iter().zip(&costs[2..]) {
        report_beside_kubectl(job, SECRETS, *ours, costs[0], &limit);
    }
}

pub fn online() {
    let config = config(&aesgcm_and_identity().each_ref());
    let alone = |etcd: &Etcd| rewrite(["--endpoints", &etcd.url()], config.path(), &["--force"]);
    let watched = |etcd: &Etcd| {
        let api = serve(etcd, config.path());
        run(api.kubectl().args(["create", "secret", "generic", "witness"])).ok();
        rewrite(["--endpoints", &etcd.url()], config.path(), &[])
    };
    let costs =
        medians(&[&|| kubectl_replace(config.path()), &|| with_etcd(ONLINE, alone), &|| with_etcd(WATCHED, watched)]);
    report_beside_kubectl("no API server", ONLINE, costs[1], costs[0], &[]);
    report_beside_kubectl("an API server watching", WATCHED, costs[2], costs[0], &[]);
}
