//! The storage tool under a real kube-apiserver.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::tool;
use crate::support::process::{bin_dir, isolated};
use crate::support::{ApiServer, Fixture, Minor, Node, block_on, eventually, run};

const ENCRYPTION: &str = "apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers:
  - aesgcm: {keys: [{name: test, secret: MDEyMzQ1Njc4OWFiY2RlZg==}]}
  - identity: {}
";

fn by_uid(list: &Value) -> BTreeMap<&str, &Value> {
    let items = list["items"].as_array().unwrap().iter();
    items.filter_map(|item| Some((item["metadata"]["uid"].as_str()?, item))).collect()
}

#[test]
fn every_object_equals_kubectl_get_and_a_deleted_one_can_be_applied_again() {
    let fixture = Fixture::new("k8s-1.34-etcd-3.5");
    let file = |name: &str, content: &str| {
        let path = fixture.root.path().join(name);
        std::fs::write(&path, content).map(|()| path).unwrap()
    };
    let at_rest = tool("get {} --prefix --show-managed-fields -o json", &[&fixture.path]).ok();
    assert_eq!(at_rest.stderr, "");
    let (at_rest, config) = (at_rest.json(), file("encryption.yaml", ENCRYPTION));
    let etcd = Node::new(&fixture.path).start(Minor(3, 5));
    let encryption = format!("--encryption-provider-config={}", config.display());
    let server =
        ApiServer::start(&etcd, &[&encryption, "--feature-gates=CBORServingAndStorage=true,APIServerIdentity=false"]);
    let kubectl = |line: &str| run(server.kubectl().args(line.split(' '))).ok();

    let objects = fixture.expected["objects"].as_array().unwrap();
    let text = |object: &Value, field: &str| object[field].as_str().unwrap().to_owned();
    let resources = Vec::from_iter(objects.iter().map(|object| text(object, "resource")).collect::<BTreeSet<_>>());
    let listed = kubectl(&format!("get {} -A --show-managed-fields -o json", resources.join(","))).json();
    let live = tool("get {} --prefix --show-managed-fields -o json", &[&fixture.path]).ok().json();
    let (at_rest, live, listed) = (by_uid(&at_rest), by_uid(&live), by_uid(&listed));
    for object in objects {
        let uid = object["uid"].as_str().unwrap();
        // The server rewrites a few objects as it starts.
        let unchanged = listed[uid]["metadata"]["resourceVersion"] == object["resourceVersion"];
        assert_eq!(if unchanged { at_rest[uid] } else { live[uid] }, listed[uid], "{}", object["key"]);
    }

    let first = |resource: &str| objects.iter().find(|object| object["resource"] == resource).unwrap();
    let custom = objects.iter().find(|o| o["spec"].is_object() && o["namespace"].is_string()).unwrap();
    for (object, stored_as) in
        [(first("deployments.apps"), "k8s\0"), (first("secrets"), "k8s:enc:"), (custom, "\u{fffd}")]
    {
        let (key, name) = (text(object, "key"), text(object, "name"));
        let selector = format!("{} {name} -n {}", text(object, "resource"), text(object, "namespace"));
        let get = |flags: &str| {
            tool(&format!("get {{}} {key} --encryption-config {{}} {flags}"), &[&fixture.path, &config]).ok()
        };
        kubectl(&format!("label {selector} rewritten=yes"));
        assert!(tool(&format!("get {{}} {key} --raw"), &[&fixture.path]).stdout.starts_with(stored_as), "{key}");
        let before = kubectl(&format!("get {selector} -o json"));
        assert_eq!(get("-o json").stdout, before.stdout);

        kubectl(&format!("delete {selector}"));
        kubectl(&format!("apply -f {}", file("recovered.yaml", &get("--deleted").stdout).display()));
        let content = |object: Value| json!([object["spec"], object["data"], object["metadata"]["labels"]]);
        assert_eq!(content(kubectl(&format!("get {selector} -o json")).json()), content(before.json()));
    }
}

#[test]
fn objects_are_read_from_etcd2() {
    let fixture = Fixture::new("k8s-1.9-etcd-2.3");
    let list = tool("get {} /registry/ --prefix -o json", &[&fixture.path]).ok().json();
    let found = by_uid(&list);
    for object in fixture.expected["objects"].as_array().unwrap() {
        assert_eq!(found[object["uid"].as_str().unwrap()]["metadata"]["resourceVersion"], object["resourceVersion"]);
    }
}

#[test]
fn a_running_api_server_recovers_by_itself_after_a_default_restore() {
    let dir = tempfile::tempdir().unwrap();
    let (node, backup, restored) =
        (Node::new(dir.path().join("old")), dir.path().join("backup"), dir.path().join("new"));
    let etcd = node.start(Minor(3, 6));
    let server = ApiServer::start(&etcd, &[]);
    let path = "/api/v1/namespaces/default/secrets";
    let create = |name: &str| {
        let body = json!({"metadata": {"name": name}}).to_string();
        server.http(path, &["-H", "Content-Type: application/json", "-d", &body])
    };
    // Version 0 is answered from the server's cache, which is what goes stale.
    let wait_for_cache = |names: &[&str]| {
        eventually("the cache to hold just these secrets", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            let list: Value =
                serde_json::from_str(&server.http(&format!("{path}?resourceVersion=0"), &[]).stdout).ok()?;
            list["items"].as_array()?.iter().map(|item| &item["metadata"]["name"]).eq(names).then_some(())
        });
    };
    create("before").ok();
    tool(&format!("snapshot save {{}} --endpoints {}", etcd.url()), &[&backup]).ok();
    create("lost").ok();
    wait_for_cache(&["before", "lost"]);
    drop(etcd);

    tool(
        &format!("snapshot restore {{}} --data-dir {{}} --name m1 --initial-cluster {}", node.cluster_entry()),
        &[&backup, &restored],
    )
    .ok();
    let _etcd = Node { data_dir: restored, ..node }.start(Minor(3, 6));
    wait_for_cache(&["before"]);
    create("later").ok();
    wait_for_cache(&["before", "later"]);
}

#[test]
fn kubectl_reads_any_text_back_from_our_yaml() {
    #[rustfmt::skip]
    let pieces = [
        " ", "  ", "\n", "\n\n", "\t", "a", "é", "word word word word word word word word word word", "#", ":", "-", "---", "...", "'", "\"", "\\",
        "|", ">", "*", "&", "!", "%", "@", "`", "?", ",", "[", "}", "<<", "=", "~", "null", "y", "No", "on", "0", "1", "_", ".", "+", "0x", "0o",
        "0b", "e3", ".inf", "2001-01-01", "\u{a0}", "\u{feff}", "\u{fffe}",
    ];
    let mut random = fastrand::Rng::with_seed(7);
    let mut text = || (0..random.usize(0..6)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>();
    // Many small objects, since one that needs escapes is printed as JSON throughout.
    let objects: Vec<_> = (0..500)
        .map(|n| {
            let metadata = json!({"name": format!("n{n:03}")});
            json!({"apiVersion": "example.com/v1", "kind": "X", "metadata": metadata, "spec": {text(): text(), "list": [text(), text(), 0.1 + 0.2]}})
        })
        .collect();
    let dir = tempfile::tempdir().unwrap();
    let (data, file) = (dir.path().join("data"), dir.path().join("objects.yaml"));
    let etcd = Node::new(&data).with(&["--unsafe-no-fsync"]).start(Minor::NEWEST);
    block_on(async {
        let mut client = etcd.client().await;
        for (n, object) in objects.iter().enumerate() {
            client.put(format!("/{n:03}"), object.to_string(), None).await.unwrap();
        }
    });
    etcd.stop();
    for format in ["text", "yaml"] {
        std::fs::write(&file, tool(&format!("get {{}} --prefix -o {format}"), &[&data]).ok().stdout).unwrap();
        let mut kubectl = isolated(bin_dir().join("kubectl"));
        let read = run(kubectl.args(["label", "--local", "a=b", "-o", "json", "-f"]).arg(&file)).ok().stdout;
        let read: Vec<Value> = serde_json::Deserializer::from_str(&read).into_iter().map(Result::unwrap).collect();
        assert_eq!(read.len(), objects.len());
        read.iter().zip(&objects).for_each(|(read, written)| assert_eq!(read["spec"], written["spec"], "{format}"));
    }
}
