//! A real kube-apiserver on migrated data, and manifests that were written for Kubernetes' own tool.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::content::list;
use super::{recorded, version};
use crate::support::process::isolated;
use crate::support::{ApiServer, Fixture, Minor, Node, migrate, migrate_to, run};

fn assert_lists_secrets_and_config_maps(fixture: &Fixture, minor: Minor) {
    let etcd = Node::new(&fixture.path).start(minor);
    let api = ApiServer::start(&etcd, &[]);
    for resource in ["secrets", "configmaps"] {
        let listed = api.get(&format!("/api/v1/{resource}"));
        // The server keeps this one up to date itself.
        let ours =
            |o: &&serde_json::Value| o["resource"] == resource && o["name"] != "extension-apiserver-authentication";
        let expected: Vec<_> = list(&fixture.expected["objects"]).iter().filter(ours).collect();
        assert!(expected.len() > 5);
        for object in expected {
            let found = list(&listed["items"]).iter().find(|item| item["metadata"]["uid"] == object["uid"]);
            let found = found.unwrap_or_else(|| panic!("{} is missing", object["key"]));
            assert_eq!(found["metadata"]["resourceVersion"], object["resourceVersion"], "{}", object["key"]);
            let data = |of: &serde_json::Value| of["data"].as_object().cloned().unwrap_or_default();
            assert!(data(found) == data(object), "{}", object["key"]);
        }
    }
}

#[test]
fn kubernetes_1_34_lists_what_1_9_stored_in_etcd_2_3() {
    let fixture = Fixture::new("k8s-1.9-etcd-2.3");
    migrate_to(&fixture.path, version(Minor(3, 7)), &["--target-storage", "etcd3"]).ok();
    assert_lists_secrets_and_config_maps(&fixture, Minor(3, 7));
}

#[test]
fn the_api_server_reads_protobuf_objects_that_have_been_through_etcd2_storage() {
    let fixture = Fixture::new("k8s-1.34-etcd-3.5");
    migrate_to(&fixture.path, "2.3", &["--target-storage", "etcd2"]).ok().says("encoded as base64");
    migrate_to(&fixture.path, "3.6", &["--target-storage", "etcd3"]).ok();
    assert_lists_secrets_and_config_maps(&fixture, Minor(3, 6));
}

#[test]
fn the_wrapper_runs_an_existing_manifest_unchanged() {
    let (fixture, bin) = (Fixture::new("v3.3"), tempfile::tempdir().unwrap());
    for program in ["etcd-3.5.21", "etcdctl-3.5.21", "etcd"] {
        fs::write(bin.path().join(program), program).unwrap();
        fs::set_permissions(bin.path().join(program), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let built = Path::new(env!("CARGO_BIN_EXE_migrate")).parent().unwrap();
    let wrapper = |variables: &[(&str, &str)]| {
        let mut command = isolated(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/migrate-if-needed.sh"));
        command.env("PATH", format!("{}:/usr/bin:/bin", built.display())).env("DATA_DIRECTORY", &fixture.path);
        command.envs([("TARGET_VERSION", "3.5.21"), ("TARGET_STORAGE", "etcd3"), ("ETCD_CREDS", "--peer-cert-file x")]);
        command.envs([("INITIAL_CLUSTER", "etcd-a=https://a:2380"), ("ETCD_WAL_DIR", ""), ("TTL_KEYS_DIRECTORY", "")]);
        command
            .args(["--name", "etcd-a", "--port=18629", "--bundled-versions", "3.4.18,3.5.21", "--bin-dir"])
            .arg(bin.path());
        run(command.args(["--etcd-server-extra-args", "--quota-backend-bytes=1"]).envs(variables.iter().copied()))
    };
    let installed = |name| fs::read_to_string(bin.path().join(name)).unwrap();

    wrapper(&[("TARGET_VERSION", "3.9.0")]).exits(3);
    wrapper(&[("DO_NOT_MOVE_BINARIES", "true")]).ok().says("Migrated");
    assert_eq!((recorded(&fixture.path), installed("etcd")), ("3.5.21/etcd3".into(), "etcd".into()));
    wrapper(&[]).ok().says("Nothing to do");
    assert_eq!([installed("etcd"), installed("etcdctl")], ["etcd-3.5.21", "etcdctl-3.5.21"]);
    assert_eq!(bin.path().join("etcdctl").metadata().unwrap().permissions().mode() & 0o777, 0o755);
}

#[test]
fn a_flag_beats_its_variable() {
    let dir = tempfile::tempdir().unwrap();
    let mut command = migrate();
    command.envs([("TARGET_VERSION", "3.4.1"), ("TARGET_STORAGE", "etcd2")]).env("DATA_DIRECTORY", dir.path());
    run(command.args(["--target-version", "v3.5"])).ok();
    assert_eq!(recorded(dir.path()), "3.5.0/etcd2");
}
