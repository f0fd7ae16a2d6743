//! A real kube-apiserver reads what we wrote, and we read what it wrote.

use std::collections::BTreeMap;

use super::kms::TestKms;
use super::*;
use crate::support::ApiServer;

fn serve(etcd: &Etcd, config: &Path) -> ApiServer {
    ApiServer::start(
        etcd,
        &[&format!("--encryption-provider-config={}", config.display()), "--feature-gates=KMSv1=true"],
    )
}

fn create(api: &ApiServer, resource: &str, object: &Value) {
    let path = format!("/api/v1/namespaces/default/{resource}");
    api.http(&path, &["-H", "Content-Type: application/json", "-d", &object.to_string()]).ok();
}

fn create_secret(api: &ApiServer, name: &str) {
    create(api, "secrets", &json!({"metadata": {"name": name}, "stringData": {"a": format!("{MARK}{name}")}}));
}

/// Every object of every resource in the fixture, by uid, less those that a starting API server rewrites.
fn objects(api: &ApiServer, fixture: &Fixture) -> BTreeMap<String, Value> {
    let resources = fixture.expected["objects"].as_array().unwrap().iter().map(|it| it["resource"].as_str().unwrap());
    let its_own = ["leases.", "apiservices.", "endpointslices."];
    let mut resources: Vec<_> = resources.filter(|name| !its_own.iter().any(|own| name.starts_with(own))).collect();
    resources.sort_unstable();
    resources.dedup();
    let list =
        run(api.kubectl().args(["get", &resources.join(","), "-A", "-o", "json", "--show-managed-fields"])).ok().json();
    let items = list["items"].as_array().unwrap().iter().filter(|item| item["metadata"]["name"] != "kubernetes");
    items.map(|item| (item["metadata"]["uid"].to_string(), item.clone())).collect()
}

#[test]
fn the_api_serves_identical_objects_through_every_provider_and_back() {
    let (fixture, kms) = (kubernetes(), TestKms::start());
    let (dir, node) = (&fixture.path, Node::new(&fixture.path));
    let stages = [
        ("identity", identity()),
        ("aescbc", keyed("aescbc", "a", 1)),
        ("aesgcm", keyed("aesgcm", "a", 2)),
        ("secretbox", keyed("secretbox", "a", 3)),
        ("kms-v1", kms.provider("v1")),
        ("kms-v2", kms.provider("v2")),
        ("identity", identity()),
    ];
    let mut previous: Option<(PathBuf, BTreeMap<_, _>)> = None;
    for (stage, (name, provider)) in stages.into_iter().enumerate() {
        // One provider for everything, so that the API server can read nothing that we missed or should have left.
        let config = config_of(fixture.root.path(), &[(&["*.*"], &[provider])]);
        if let Some((old, _)) = &previous {
            rewrite(dir, &config, &["--old-encryption-config", text(old)]).ok();
        }
        assert_eq!(holds(dir, MARK), name == "identity", "{name}");

        let etcd = node.start(ETCD);
        let api = serve(&etcd, &config);
        let mut served = objects(&api, &fixture);
        match &previous {
            Some((_, before)) => {
                before.iter().for_each(|(uid, object)| assert_eq!(served.get(uid), Some(object), "{name}"))
            }
            None => assert!(served.len() > 200),
        }
        create_secret(&api, &format!("stage{stage}"));
        let written = api.get(&format!("/api/v1/namespaces/default/secrets/stage{stage}"));
        served.insert(written["metadata"]["uid"].to_string(), written);
        let stored = entries(&etcd, &format!("/registry/secrets/default/stage{stage}"), 0);
        assert!(etcd_migrate::encryption::label(stored[0].value()).starts_with(name));
        drop(api);
        etcd.stop();
        previous = Some((config, served));
    }
}

#[test]
fn an_online_rekey_beside_updates_and_deletions_loses_nothing() {
    const SECRETS: usize = 400;
    let (fixture, kms) = (kubernetes(), TestKms::start());
    let with = |providers: &[Value]| config_of(fixture.root.path(), &[(&["secrets", "events"], providers)]);
    let (old, new) = (keyed("aescbc", "old", 1), kms.provider("v2"));
    let (before, during, after) = (with(std::slice::from_ref(&old)), with(&[new.clone(), old]), with(&[new]));
    rewrite(&fixture.path, &before, &[]).ok();
    let etcd = Node::new(&fixture.path).start(ETCD);
    put_secrets(&etcd, SECRETS, Some(&before));
    let leases =
        || entries(&etcd, "/registry/events/", 0).iter().map(|kv| (kv.key().to_vec(), kv.lease())).collect::<Vec<_>>();
    let api = serve(&etcd, &during);

    create_secret(&api, "witness");
    rewrite(etcd.url(), &during, &[]).exits(3).says("the API servers write events with kms-v2:testv2");
    create(&api, "events", &json!({"metadata": {"name": "witness"}, "involvedObject": {"namespace": "default"}}));
    let leases_before = leases();
    assert!(leases_before.len() > 30 && leases_before.iter().all(|(_, lease)| *lease != 0));

    // What each secret's label must be at the end; `None` once it is deleted.
    let mut expected: BTreeMap<_, _> = (0..SECRETS).map(|n| (format!("s{n}"), Some(Value::Null))).collect();
    let mut random = fastrand::Rng::with_seed(5);
    let mut changes = 0;
    std::thread::scope(|scope| {
        let rekey = scope.spawn(|| rewrite(etcd.url(), &during, &["--rate", "100"]));
        while !rekey.is_finished() && changes < SECRETS / 2 {
            let name = format!("s{}", random.usize(..SECRETS));
            let path = format!("/api/v1/namespaces/default/secrets/{name}");
            let Some(fate @ Some(_)) = expected.get_mut(&name) else { continue };
            changes += 1;
            if changes % 3 == 0 {
                api.http(&path, &["-X", "DELETE"]).ok();
                *fate = None;
            } else {
                let patch = json!({"metadata": {"labels": {"change": changes.to_string()}}}).to_string();
                api.http(&path, &["-X", "PATCH", "-H", "Content-Type: application/merge-patch+json", "-d", &patch])
                    .ok();
                *fate = Some(changes.to_string().into());
            }
            if changes % 10 == 0 {
                compact(&etcd);
            }
        }
        rekey.join().unwrap().ok();
    });
    assert!(changes >= 3);

    let list = api.get("/api/v1/namespaces/default/secrets");
    for (name, fate) in expected {
        let found =
            list["items"].as_array().unwrap().iter().map(|item| &item["metadata"]).find(|it| it["name"] == *name);
        assert_eq!(found.map(|it| &it["labels"]["change"]), fate.as_ref(), "{name}");
        assert!(found.is_none_or(|it| it["annotations"]["a"] == format!("{MARK}{name}")));
    }
    assert!(leases_before.iter().all(|lease| leases().contains(lease)));
    compact(&etcd);
    assert_eq!(status(etcd.url(), Some(&during)).ok().json()["retirable"], json!(["aescbc:old"]));
    status(etcd.url(), Some(&after)).ok();
}
