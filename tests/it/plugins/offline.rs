//! Steps on a stopped member's directory, judged by real servers.

use super::*;
use crate::support::{ApiServer, Fixture, tree};

#[test]
fn changes_are_new_revisions_that_keep_their_leases() {
    let site = Site::holding(&[("/app/a", "old"), ("/app/gone", "x"), ("/other", "3")]);
    let etcd = site.node.start(V3_5);
    put_all(&etcd, [("/app/a", "1")]);
    etcd.etcdctl(&["del", "/app/gone"]).ok();
    let lease = put_leased(&etcd, "/app/b", "2");
    let before = entries(&etcd);
    let revision = before["/app/b"].mod_revision();
    etcd.stop();

    site.steps(&[&unruly("append")]).offline(&["apply"]).ok();
    let etcd = site.node.start(V3_5);
    let (old, new) = (&before["/app/a"], &entries(&etcd)["/app/a"]);
    assert_eq!((new.create_revision(), new.version()), (old.create_revision(), old.version() + 1));
    assert!(new.mod_revision() > revision);
    etcd.stop();

    site.steps(&[&unruly("append"), RENAME]).offline(&["apply"]).ok();
    let etcd = site.node.start(V3_5);
    assert_eq!(values(&etcd), map(&[("/new/a", "1+"), ("/new/b", "2+"), ("/other", "3")]));
    let after = entries(&etcd);
    assert_eq!((after["/new/a"].lease(), after["/new/b"].lease(), after["/new/b"].version()), (0, lease, 1));
    assert_eq!(after["/other"].mod_revision(), before["/other"].mod_revision());
    let past = etcd.etcdctl(&["get", "/app/", "--prefix", &format!("--rev={revision}")]).ok();
    assert_eq!(past.stdout, "/app/a\n1\n/app/b\n2\n");
    etcd.etcdctl(&["lease", "revoke", &format!("{lease:x}")]).ok();
    assert_eq!(values(&etcd), map(&[("/new/a", "1+"), ("/other", "3")]));
}

#[test]
fn steps_run_once_on_reaching_their_version_and_are_reversed_on_leaving_it() {
    let site = Site::holding(&[("/app/a", "1")]);
    site.steps(&[&with(RENAME, "at: 3.7"), &with(&unruly("append"), "at: 3.6")]);
    assert_eq!(states(&site.offline(&["status", "-o", "json"]).ok()), ["waiting", "waiting"]);
    site.migrate_to(Minor(3, 7)).ok();
    let migrated = tree(site.dir());
    site.migrate_to(Minor(3, 7)).ok();
    assert_eq!(tree(site.dir()), migrated);
    let etcd = site.node.start(Minor(3, 7));
    assert_eq!(values(&etcd), map(&[("/new/a", "1+")]));
    put_all(&etcd, [("/new/later", "2+")]);
    etcd.stop();

    migrate_to(site.dir(), V3_5, &[]).exits(3).says("step move has to be reverted").says("--steps");
    site.migrate_to(V3_5).ok();
    assert_eq!(site.served(V3_5), map(&[("/app/a", "1"), ("/app/later", "2")]));
    assert_eq!(states(&site.offline(&["status", "-o", "json"]).ok()), ["waiting", "waiting"]);
}

#[test]
fn a_rollback_across_an_irreversible_step_is_refused_until_it_is_forgotten() {
    let site = Site::holding(&[("/dead/a", "1"), ("/deadline", "2")]);
    site.steps(&["{name: purge, plugin: drop-prefix, config: {prefix: /dead/}, at: 3.6}"]).migrate_to(V3_6).ok();
    let before = tree(site.dir());
    site.migrate_to(V3_5).exits(3).says("step purge (drop-prefix 1.0.0) cannot be reversed");
    site.offline(&["revert"]).exits(3).says("cannot be reversed");
    assert_eq!(tree(site.dir()), before);
    site.offline(&["forget", "--step", "purge"]).ok();
    site.migrate_to(V3_5).ok();
    assert_eq!(site.served(V3_5), map(&[("/deadline", "2")]));
}

#[test]
fn a_step_that_only_checks_does_not_block_a_rollback() {
    let site = Site::holding(&[("/app/a", "1")]);
    site.steps(&[&with(&unruly("approve"), "at: 3.6")]).migrate_to(V3_6).ok();
    site.migrate_to(V3_5).ok().says("revert step approve");
}

#[test]
fn plan_counts_and_samples_each_step_on_the_result_of_the_one_before() {
    let site = Site::new();
    let etcd = site.node.start(V3_5);
    put_all(&etcd, (10..22).map(|n| (format!("/app/{n}"), "classified")));
    etcd.stop();
    let before = tree(site.dir());
    site.steps(&[&unruly("append"), RENAME, "{name: purge, plugin: drop-prefix, config: {prefix: /new/2}}"]);
    let plan =
        run(migrate().args(["plan", "--target-version=3.6", "--steps", &site.file(), "--data-dir"]).arg(site.dir()));
    for shown in [plan, site.offline(&["apply", "--dry-run"])] {
        assert!(!shown.stdout.contains("classified"));
        shown
            .ok()
            .says("apply step append (unruly 1.0.0): 0 keys added, 12 changed, 0 deleted")
            .says("apply step move (rename-prefix 1.0.0): 12 keys added, 0 changed, 12 deleted")
            .says("+ /new/10, /new/11, /new/12, /new/13, /new/14 and 7 more")
            .says("(drop-prefix 1.0.0, irreversible): 0 keys added, 0 changed, 2 deleted")
            .says("- /new/20, /new/21");
    }
    assert_eq!(tree(site.dir()), before);
}

#[test]
fn the_history_travels_with_a_snapshot_and_reports_a_changed_step() {
    let origin = Site::holding(&[("/app/a", "1")]);
    origin.steps(&[&unruly("append")]).offline(&["apply"]).ok();
    let site = Site::new();
    let snapshot = site.folder.path().join("snapshot.db");
    origin.node.start(V3_5).etcdctl(&["snapshot", "save", snapshot.to_str().unwrap()]).ok();
    let mut restore = Command::new(crate::support::etcd::program("etcdutl", V3_5));
    run(restore.args(["snapshot", "restore"]).arg(&snapshot).arg("--data-dir").arg(site.dir())).ok();
    site.served(V3_5);
    site.steps(&[&unruly("append")]).offline(&["apply"]).ok().says("Nothing to do");

    // The same code, with an empty custom section.
    let rebuilt = site.write("rebuilt.wasm", [std::fs::read(unruly_wasm()).unwrap(), vec![0, 1, 0]].concat());
    for (step, what) in [
        (unruly("append").replace("/app/", "/app/a"), "its config"),
        (unruly("append").replace(unruly_wasm().to_str().unwrap(), &rebuilt), "its plugin"),
    ] {
        site.steps(&[&step]).offline(&["status"]).exits(1).says(&format!("changed: {what}"));
        for refused in [site.offline(&["apply"]), site.offline(&["revert"]), site.migrate_to(V3_6)] {
            refused.exits(3).says(&format!("step append has changed since it was applied: {what}"));
        }
    }
    site.offline(&["accept", "--step", "append"]).ok();
    site.offline(&["revert"]).ok();
    assert_eq!(site.served(V3_5), map(&[("/app/a", "1")]));
}

#[test]
fn attach_lease_gives_a_directorys_keys_a_lease_and_takes_only_that_back() {
    let keys = [("/registry/events/a", "1"), ("/registry/events.example.com/b", "2")];
    for online in [false, true] {
        let site = Site::holding(&keys);
        let mut etcd = site.node.start(V3_5);
        let own = put_leased(&etcd, "/registry/events/own", "3");
        site.steps(&["{name: ttl, plugin: attach-lease, config: {duration: 2h}}"]);
        for verb in ["apply", "revert"] {
            if online {
                site.online(&[verb]).ok().says("1 changed");
            } else {
                etcd.stop();
                site.offline(&[verb]).ok().says("1 changed");
                etcd = site.node.start(V3_5);
            }
            let leases: Vec<_> = entries(&etcd).values().map(|kv| kv.lease()).collect();
            assert_eq!((leases[0], leases[1] != 0, leases[2]), (0, verb == "apply", own));
            if verb == "apply" {
                let lease = format!("{:x}", leases[1]);
                etcd.etcdctl(&["lease", "timetolive", &lease, "--keys"]).ok().says("TTL(7200s)").says(keys[0].0);
            }
            assert_eq!(values(&etcd)[keys[0].0], "1");
        }
    }
}

#[test]
fn one_member_of_several_makes_its_hop_and_leaves_the_steps_pending() {
    let (cluster, site) = (Fixture::new("v3.4-cluster"), Site::new());
    site.steps(&["{name: purge, plugin: drop-prefix, config: {prefix: /registry/}}"]);
    let hop = migrate_to(&cluster.path, "3.5.30", &["--steps", &site.file()]);
    hop.ok().says("apply step purge").says("migrate steps apply --steps FILE --endpoints");
    let on_member = |words| run(site.command(words).arg("--data-dir").arg(&cluster.path));
    assert_eq!(states(&on_member(&["status", "-o", "json"]).ok()), ["pending"]);
    on_member(&["apply"]).exits(3).says("--endpoints");
}

#[test]
fn steps_follow_the_conversion_to_etcd3_and_precede_the_one_back() {
    let (old, site) = (Fixture::new("k8s-1.9-etcd-2.3"), Site::new());
    site.steps(&["{name: park, plugin: rename-prefix, config: {from: /registry/secrets/, to: /parked/}, at: 3.5}"]);
    let moved = |target, storage| {
        let said = migrate_to(&old.path, target, &["--target-storage", storage, "--steps", &site.file()]).ok().stdout;
        said.split_once("(rename-prefix 1.0.0): ").unwrap().1.lines().next().unwrap().to_owned()
    };
    let up = moved("3.5", "etcd3");
    assert!(!up.starts_with("0 "), "{up}");
    assert_eq!(moved("3.4", "etcd2"), up);
    let etcd = Node::new(&old.path).start(Minor(3, 4));
    etcd.http("/v2/keys/registry/secrets?recursive=true", &[]).says("Secret");
    etcd.http("/v2/keys/parked", &[]).says("Key not found");
}

#[test]
fn an_applied_step_stays_applied_through_etcd2_storage() {
    let site = Site::holding(&[("/app/a", "1")]);
    let flags = |storage| ["--target-storage".into(), storage, "--steps".into(), site.file()];
    let convert = |storage: &str| {
        run(migrate().args(["--target-version=3.5", "--data-dir"]).arg(site.dir()).args(flags(storage.into())))
    };
    site.steps(&[&unruly("append")]).offline(&["apply"]).ok();
    convert("etcd2").ok();
    convert("etcd2").ok();
    site.steps(&[&unruly("append"), RENAME]);
    assert_eq!(states(&site.offline(&["status", "-o", "json"]).ok()), ["applied", "pending"]);
    for refused in [convert("etcd2"), site.offline(&["apply"])] {
        refused.exits(3).says("steps run on etcd3 data");
    }
    convert("etcd3").ok();
    assert_eq!(site.served(V3_5), map(&[("/new/a", "1+")]));
}

#[test]
fn a_real_api_server_reads_the_moved_kubelet_paths_and_a_rollback_restores_them() {
    const CONFIG: &str = "kind: KubeletConfiguration\nstaticPodPath: /etc/kubernetes/manifests\n\
        authentication:\n  x509:\n    clientCAFile: \"/etc/kubernetes/pki/ca.crt\"\nresolvConf: /etc/kubernetes-dns/r\n";
    const MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
    let site = Site::new();
    let etcd = site.node.start(V3_5);
    let api = ApiServer::start(&etcd, &[]);
    for name in ["kubelet-config", "kubelet-config-old"] {
        let body = serde_json::json!({"metadata": {"name": name}, "data": {"kubelet": CONFIG, "other": CONFIG}});
        api.http(MAPS, &["-H", "Content-Type: application/json", "-d", &body.to_string()]).ok();
    }
    let read = |api: &ApiServer, name: &str| {
        let mut object = api.get(&format!("{MAPS}/{name}"));
        let version = object["metadata"]["resourceVersion"].take().as_str().unwrap().parse::<u64>().unwrap();
        (object, version)
    };
    let ((original, first_version), neighbour) = (read(&api, "kubelet-config"), read(&api, "kubelet-config-old"));
    drop(api);
    etcd.stop();

    site.steps(&["{name: paths, plugin: kubelet-paths, config: {from: /etc/kubernetes, to: /srv/k8s}, at: 3.6}"]);
    let mut moved = original.clone();
    moved["data"]["kubelet"] = CONFIG.replace("/etc/kubernetes/", "/srv/k8s/").into();
    for (minor, expected) in [(V3_6, moved), (V3_5, original)] {
        site.migrate_to(minor).ok().says("1 changed");
        let etcd = site.node.start(minor);
        let api = ApiServer::start(&etcd, &[]);
        let (object, version) = read(&api, "kubelet-config");
        assert_eq!(object, expected);
        assert!(version > first_version);
        assert_eq!(read(&api, "kubelet-config-old"), neighbour);
        drop(api);
        etcd.stop();
    }
}

#[test]
fn wasmtime_starts_only_when_a_plugin_has_to_run() {
    let site = Site::holding(&[("/app/a", "1")]);
    let starts = |target, flags: &[&str]| {
        migrate_to(site.dir(), target, &[&["--verbose"], flags].concat()).ok().stderr.contains("starting wasmtime")
    };
    let flags = ["--steps", &site.steps(&[RENAME]).file()];
    assert_eq!([starts("3.6", &[]), starts("3.6", &flags), starts("3.7", &flags)], [false, true, false]);
}
