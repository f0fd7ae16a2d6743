//! Steps on values that Kubernetes has encrypted.

use super::*;
use crate::support::{ApiServer, tree};

const SECRET: &str = "/registry/secrets/default/a";
const MOVE: &str = "{name: move, plugin: rename-prefix, config: {from: /registry/secrets/default/, to: /registry/secrets/kube-public/}}";

fn config(site: &Site, providers: &[&str]) -> String {
    let provider = |name: &&str| match name.split_once(':') {
        Some((kind, key)) => format!("{{{kind}: {{keys: [{{name: {key}, secret: {}=}}]}}}}", key.repeat(42) + "A"),
        None => "{identity: {}}".into(),
    };
    let providers = providers.iter().map(provider).collect::<Vec<_>>().join(", ");
    let head = "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration";
    site.write(
        "encryption.yaml",
        format!("{head}\nresources: [{{resources: [secrets, configmaps], providers: [{providers}]}}]"),
    )
}

#[test]
fn steps_see_plaintext_and_a_real_api_server_reads_what_they_sealed() {
    let site = Site::new();
    let etcd = site.node.start(V3_5);
    let start = |etcd: &Etcd, config: &str| ApiServer::start(etcd, &["--encryption-provider-config", config]);
    let api = start(&etcd, &config(&site, &["aesgcm:o"]));
    for (place, body) in [
        ("default/secrets", r#"{"metadata":{"name":"a"},"stringData":{"k":"hunter2"}}"#),
        ("kube-system/secrets", r#"{"metadata":{"name":"b"},"stringData":{"k":"hunter2"}}"#),
        ("kube-system/configmaps", r#"{"metadata":{"name":"kubelet-config"},"data":{"kubelet":"p: /old/hunter2"}}"#),
    ] {
        api.http(&format!("/api/v1/namespaces/{place}"), &["-H", "Content-Type: application/json", "-d", body]).ok();
    }
    drop(api);
    let untouched = entries(&etcd)["/registry/secrets/kube-system/b"].value().to_vec();
    etcd.stop();

    let before = tree(site.dir());
    let paths = "{name: paths, plugin: kubelet-paths, config: {from: /old, to: /new}}";
    let on_secrets = |does| unruly(does).replace("/app/", "/registry/secrets/default/");
    let refused = |step: &str, flags: &[&str], code, says: &str| {
        let said = site.steps(&[step]).offline(&[&["apply"], flags].concat()).exits(code).says(says);
        assert!(!said.stderr.contains("hunter2"), "{}", said.stderr);
        assert_eq!(tree(site.dir()), before);
    };
    refused(MOVE, &[], 3, &format!("{SECRET} is encrypted (aesgcm:o), and the step would move it"));
    refused(&on_secrets("overwrite"), &[], 3, "would leave a plain value");
    refused(&on_secrets("append"), &[], 3, "would alter its ciphertext");
    refused(paths, &[], 3, "pass --encryption-config");
    refused(MOVE, &["--encryption-config", &config(&site, &["identity", "aesgcm:o"])], 3, "would leave a plain value");
    let rotated = config(&site, &["aesgcm:r", "aesgcm:o"]);
    let flags = ["--encryption-config", &rotated];
    refused(&MOVE.replace("/registry/secrets/kube-public/", "/parked/"), &flags, 3, "a plain value at /parked/a");
    refused(&on_secrets("quote"), &flags, 1, "hidden, because the plugin has seen decrypted values");
    site.offline(&["apply", "--show-plugin-text", flags[0], flags[1]]).exits(1).says("hunter2");

    site.steps(&[paths, MOVE]);
    run(migrate().args(["plugin", "test", "--steps", &site.file()]).args(flags).arg("--data-dir").arg(site.dir())).ok();
    site.steps(&[MOVE]);
    let etcd = site.node.start(V3_5);
    site.online(&["apply", flags[0], flags[1]]).exits(3).says("nothing shows that the API servers can read aesgcm:r");
    etcd.stop();

    site.steps(&[paths, &on_secrets("look")]);
    migrate_to(site.dir(), V3_6, &["--steps", &site.file(), flags[0], flags[1]]).ok();
    let etcd = site.node.start(V3_6);
    assert!(values(&etcd)[SECRET].starts_with("k8s:enc:aesgcm:v1:o:"), "a value that was only read is not re-keyed");
    // A ConfigMap under the new key says nothing of secrets.
    site.steps(&[MOVE]).online(&["apply", flags[0], flags[1]]).exits(3).says("aesgcm:r for secrets");
    let witness = ["-H", "Content-Type: application/json", "-d", r#"{"metadata":{"name":"witness"}}"#];
    start(&etcd, &rotated).http("/api/v1/namespaces/kube-system/secrets", &witness).ok();
    site.online(&["apply", flags[0], flags[1]]).ok();
    let stored = values(&etcd);
    for key in ["/registry/secrets/kube-public/a", "/registry/configmaps/kube-system/kubelet-config"] {
        assert!(stored[key].starts_with("k8s:enc:aesgcm:v1:r:"), "{key}");
    }
    assert_eq!(entries(&etcd)["/registry/secrets/kube-system/b"].value(), untouched);

    site.steps(&["{name: rehome, plugin: rename-prefix, config: {from: /registry/, to: /k8s/}}"]);
    site.online(&["apply", flags[0], flags[1]]).exits(3).says("--new-etcd-data-prefix");
    site.online(&["apply", flags[0], flags[1], "--new-etcd-data-prefix=/k8s"]).ok();
    let api = ApiServer::start(&etcd, &["--encryption-provider-config", &rotated, "--etcd-prefix=/k8s"]);
    let data = |path: &str| api.get(&format!("/api/v1/namespaces/{path}"))["data"].take();
    assert_eq!(data("kube-public/secrets/a")["k"], "aHVudGVyMg==");
    assert_eq!(data("kube-system/configmaps/kubelet-config")["kubelet"], "p: /new/hunter2");
    assert!(memchr::memmem::find(&std::fs::read(site.dir().join("member/snap/db")).unwrap(), b"hunter2").is_none());
}

#[test]
fn a_ciphertext_that_is_not_bound_to_its_path_moves_without_the_config() {
    let sealed = "k8s:enc:aescbc:v1:key:0123456789abcdef0123456789abcdef";
    let site = Site::holding(&[(SECRET, sealed)]);
    site.steps(&[MOVE]).offline(&["apply"]).ok();
    assert_eq!(site.served(V3_5), map(&[("/registry/secrets/kube-public/a", sealed)]));
}
