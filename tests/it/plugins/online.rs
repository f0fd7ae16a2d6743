//! Steps on a running etcd, beside other clients.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use etcd_client::{Compare, CompareOp};

use super::*;
use crate::support::eventually;
use crate::support::process::Daemon;

fn numbered(prefix: &str, count: usize, value: &str) -> BTreeMap<String, String> {
    (0..count).map(|n| (format!("{prefix}{n:04}"), value.into())).collect()
}

fn running(minor: Minor, keys: usize) -> (Site, Etcd) {
    let site = Site::new();
    let etcd = site.node.start(minor);
    put_all(&etcd, numbered("/app/", keys, "v"));
    (site, etcd)
}

/// Starts a slow `steps apply`, and waits until it has changed a key.
fn under_way(site: &Site, etcd: &Etcd, rate: &str) -> Daemon {
    let before = values(etcd);
    let daemon = Daemon::spawn(&mut site.command(&["apply", "--rate", rate, "--endpoints", &etcd.url()]));
    eventually("the first change", || (values(etcd) != before).then_some(()));
    daemon
}

fn log_at_exit(mut daemon: Daemon) -> String {
    eventually("migrate to exit", || daemon.has_exited().then(|| daemon.log()))
}

#[test]
fn steps_are_applied_once_and_reverted_on_old_and_new_servers() {
    for minor in [Minor(3, 1), Minor::NEWEST] {
        let (site, etcd) = running(minor, 300);
        let lease = put_leased(&etcd, "/app/0007", "v");
        site.steps(&[&unruly("append"), RENAME]).online(&["apply", "--dry-run"]).ok().says("300 changed");
        assert_eq!(values(&etcd), numbered("/app/", 300, "v"));
        site.online(&["apply"]).ok().says("300 keys added");
        site.online(&["apply"]).ok().says("Nothing to do");
        assert_eq!(values(&etcd), numbered("/new/", 300, "v+"));
        assert_eq!(entries(&etcd)["/new/0007"].lease(), lease);
        site.online(&["revert"]).ok();
        assert_eq!(values(&etcd), numbered("/app/", 300, "v"));
        assert_eq!(entries(&etcd)["/app/0007"].lease(), lease);
        assert_eq!(states(&site.online(&["status", "-o", "json"]).ok()), ["pending", "pending"]);
    }
}

#[test]
fn online_and_offline_agree_on_random_data() {
    let seed = std::env::var("SEED").map_or(4, |seed| seed.parse().unwrap());
    let results = [false, true].map(|online| {
        let (site, mut etcd) = running(V3_5, 0);
        let mut random = fastrand::Rng::with_seed(seed);
        let key = |random: &mut fastrand::Rng| {
            let prefix = random.choice(["/app/", "/app/d", "/apple", "/"]).unwrap();
            [prefix.as_bytes(), &[random.u8(..), random.choice([0, b'a', 0xff]).unwrap()]].concat()
        };
        block_on(async {
            let mut client = etcd.client().await;
            client.lease_grant(3600, Some(etcd_client::LeaseGrantOptions::new().with_id(7))).await.unwrap();
            for _ in 0..1500 {
                let lease = etcd_client::PutOptions::new().with_lease(random.choice([0, 0, 7]).unwrap());
                let value = vec![random.u8(..); random.choice([0, 1, 100, 8000]).unwrap()];
                match random.u8(..4) {
                    0 => drop(client.delete(key(&mut random), None).await.unwrap()),
                    _ => drop(client.put(key(&mut random), value, Some(lease)).await.unwrap()),
                }
            }
        });
        let purge = "{name: purge, plugin: drop-prefix, config: {prefix: /app/d}}";
        site.steps(&[purge, &unruly("copy"), &unruly("append"), RENAME]);
        let reports = if online {
            site.online(&["apply", "-o", "json"])
        } else {
            etcd.stop();
            let applied = site.offline(&["apply", "-o", "json"]);
            etcd = site.node.start(V3_5);
            applied
        };
        let all = Some(GetOptions::new().with_all_keys());
        let served = block_on(async { etcd.client().await.get("", all).await.unwrap() }).take_kvs().into_iter();
        let served = served.filter(|kv| !kv.key().starts_with(LEDGER.as_bytes()));
        (reports.ok().json(), served.map(|kv| (kv.version(), kv.lease(), kv.into_key_value())).collect::<Vec<_>>())
    });
    assert_eq!(results[0].0, results[1].0, "SEED={seed}");
    assert!(results[0].0["steps"][3]["added"]["count"].as_u64().unwrap() > 256);
    assert!(results[0].1 == results[1].1, "SEED={seed}");
}

#[test]
fn a_versions_steps_wait_until_the_whole_cluster_has_reached_it() {
    let mut site = Site::new();
    let nodes = Node::cluster(site.folder.path(), 2, None);
    site.node = nodes[0].clone();
    let mut members = Node::start_all(&nodes, Minor(3, 4));
    put_all(&members[0], [("/app/a", "1")]);
    site.steps(&[&with(RENAME, "at: 3.5")]);
    for (member, says) in [(0, "Nothing to do"), (1, "1 key added")] {
        members.remove(member).stop();
        members.insert(member, nodes[member].start(V3_5));
        if member == 1 {
            members[0].wait_for_own_version();
        }
        site.online(&["apply"]).ok().says(says);
    }
    assert_eq!(values(&members[1]), map(&[("/new/a", "1")]));
}

#[test]
fn a_veto_or_a_fault_on_the_last_key_is_found_before_the_first_write() {
    let (site, etcd) = running(V3_5, 300);
    put_all(&etcd, [("/new/0299", "taken")]);
    let revision = || etcd.etcdctl(&["get", "x", "-w", "json"]).ok().json()["header"]["revision"].as_i64().unwrap();
    let before = revision();
    for (step, code, says) in [
        (unruly("trap").replace("}}", ", only: /app/0299}}"), 1, "step trap: the plugin trapped"),
        (unruly("collide"), 1, "step collide: it maps two keys to one"),
        (unruly("veto"), 3, "step veto: vetoed"),
        (RENAME.replace("}}", ", merge: true}}"), 3, "/new/0299, which already exists"),
    ] {
        site.steps(&[&step]).online(&["apply"]).exits(code).says(says);
        assert_eq!(revision(), before);
    }
    let later_veto = unruly("veto").replace("/app/", "/new/");
    site.steps(&[&unruly("append"), &later_veto]).online(&["apply"]).exits(3).says("step veto: vetoed");
    assert_eq!(revision(), before);

    // This veto depends on what the step before it does.
    let purge = "{name: purge, plugin: drop-prefix, config: {prefix: /new/}}";
    site.steps(&[purge, &later_veto]).online(&["apply"]).exits(1).says("no keys").says("Done: apply step purge");
}

#[test]
fn concurrent_updates_are_kept_and_deleted_keys_stay_deleted() {
    append_beside_a_busy_client(600, &["apply", "--rate", "300"]);
}

#[test]
fn a_transaction_that_is_on_its_way_fails_with_the_one_before_it() {
    append_beside_a_busy_client(9000, &["apply"]);
}

fn append_beside_a_busy_client(keys: usize, arguments: &[&str]) {
    let (site, etcd) = running(V3_5, keys);
    let done = AtomicBool::new(false);
    let mut expected = numbered("/app/", keys, "v");
    let interfere = async {
        let (mut client, mut random) = (etcd.client().await, fastrand::Rng::with_seed(4));
        while !done.load(Ordering::Relaxed) {
            // One key is as busy as a client can make it.
            let number = if random.bool() { 300 } else { random.usize(..keys) };
            let key = format!("/app/{number:04}");
            let Some(kv) = client.get(&*key, None).await.unwrap().take_kvs().pop() else { continue };
            if number % 10 == 1 {
                client.delete(&*key, None).await.unwrap();
                expected.remove(&key);
                continue;
            }
            let unchanged = Compare::mod_revision(&*key, CompareOp::Equal, kv.mod_revision());
            let put = TxnOp::put(&*key, [b"u", kv.value()].concat(), None);
            if client.txn(Txn::new().when([unchanged]).and_then([put])).await.unwrap().succeeded() {
                expected.get_mut(&key).unwrap().insert(0, 'u');
            }
        }
    };
    let applied = std::thread::scope(|scope| {
        scope.spawn(|| block_on(interfere));
        let applied = site.steps(&[&unruly("append")]).online(arguments);
        done.store(true, Ordering::Relaxed);
        applied
    });
    applied.ok();
    assert!(expected.len() < keys && expected["/app/0300"].starts_with("uu"), "the other client did nothing");
    expected.values_mut().for_each(|value| value.push('+'));
    assert_eq!(values(&etcd), expected);
}

#[test]
fn a_killed_run_resumes_after_a_compaction_or_offline_and_transforms_no_key_twice() {
    let nested = RENAME.replace("/new/", "/app/z/");
    for (step, prefix, value, offline) in [
        (unruly("append"), "/app/", "v+", false),
        (nested.clone(), "/app/z/", "v", false),
        (nested, "/app/z/", "v", true),
    ] {
        let (site, mut etcd) = running(V3_5, 300);
        drop(under_way(site.steps(&[&step]), &etcd, "10"));
        assert_eq!(states(&site.online(&["status", "-o", "json"]).exits(1)), ["interrupted"]);
        let newest = entries(&etcd).values().map(|kv| kv.mod_revision()).max().unwrap();
        etcd.etcdctl(&["compaction", &newest.to_string()]).ok();
        if offline {
            etcd.stop();
            site.offline(&["apply"]).ok();
            etcd = site.node.start(V3_5);
        } else {
            site.online(&["apply"]).ok();
        }
        assert_eq!(values(&etcd), numbered(prefix, 300, value));
        assert_eq!(states(&site.online(&["status", "-o", "json"]).ok()), ["applied"]);
    }
}

#[test]
fn edits_beyond_those_that_the_rehearsal_keeps_are_each_made_once() {
    let (site, etcd) = running(V3_5, 0);
    // 70 MB in all.
    let large = "v".repeat(700_000);
    numbered("/app/", 100, &large).into_iter().for_each(|pair| put_all(&etcd, [pair]));
    let nested = RENAME.replace("/new/", "/app/z/");
    site.steps(&[&unruly("append"), &nested]).online(&["apply"]).ok().says("100 changed").says("100 keys added");
    assert!(values(&etcd) == numbered("/app/z/", 100, &(large + "+")));
}

#[test]
fn of_two_runs_at_once_one_stops() {
    let (site, etcd) = running(V3_5, 300);
    let first = under_way(site.steps(&[&unruly("append")]), &etcd, "1");
    eventually("the second run to take over", || (site.online(&["apply"]).code == 0).then_some(()));
    assert!(log_at_exit(first).contains("another run has changed /etcd-migrate/steps/append"));
    assert_eq!(values(&etcd), numbered("/app/", 300, "v+"));
}

#[test]
fn a_key_created_at_a_destination_is_not_overwritten_and_latecomers_are_reported() {
    let (site, etcd) = running(V3_5, 200);
    let mut first = under_way(site.steps(&[RENAME]), &etcd, "50");
    first.signal(nix::sys::signal::Signal::SIGSTOP);
    put_all(&etcd, [("/new/0199", "theirs"), ("/app/", "behind the cursor")]);
    first.signal(nix::sys::signal::Signal::SIGCONT);
    assert!(log_at_exit(first).contains("cannot write /app/0199 to /new/0199"));
    assert_eq!((&*values(&etcd)["/new/0199"], &*values(&etcd)["/app/0199"]), ("theirs", "v"));
    etcd.etcdctl(&["del", "/new/0199"]).ok();
    site.online(&["apply"]).ok().says("Other clients created 1 key");
    assert_eq!(values(&etcd)["/new/0199"], "v");
}

/// Forwards to `port`. After every third request that holds `marker`, it hangs up instead of passing the reply on.
fn lossy_proxy(port: u16, marker: &'static [u8]) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, marked) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(AtomicUsize::new(0)));
    let counter = marked.clone();
    type Filter = Box<dyn Fn(&[u8]) -> bool + Send>;
    let pump = |mut from: TcpStream, mut to: TcpStream, pass: Filter| {
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 20];
            while let Ok(length @ 1..) = from.read(&mut buffer)
                && pass(&buffer[..length])
                && to.write_all(&buffer[..length]).is_ok()
            {}
            let _ = to.shutdown(Shutdown::Both);
        })
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let (doomed, counter) = (Arc::new(AtomicBool::new(false)), counter.clone());
            let doom = doomed.clone();
            let watch = move |request: &[u8]| {
                if memchr::memmem::find(request, marker).is_some() && counter.fetch_add(1, Ordering::SeqCst) % 3 == 1 {
                    doom.store(true, Ordering::SeqCst);
                }
                true
            };
            pump(client.try_clone().unwrap(), server.try_clone().unwrap(), Box::new(watch));
            // Short frames are HTTP/2's own, and come before the transaction has been applied.
            pump(server, client, Box::new(move |reply| !doomed.load(Ordering::SeqCst) || reply.len() < 100));
        }
    });
    (url, marked)
}

#[test]
fn a_transaction_whose_reply_is_lost_is_not_made_twice() {
    let (site, etcd) = running(V3_5, 2000);
    let (url, transactions) = lossy_proxy(site.node.client_port, b"own_keys");
    run(&mut site.steps(&[&unruly("append")]).command(&["apply", "--endpoints", &url])).ok().says("2,000 changed");
    assert_eq!(values(&etcd), numbered("/app/", 2000, "v+"));
    assert!(transactions.load(Ordering::SeqCst) > 20, "nothing was sent again");
}

#[test]
fn transactions_shrink_to_the_servers_limits() {
    let mut site = Site::new();
    site.node = site.node.with(&["--max-txn-ops=10", "--max-request-bytes=100000"]);
    let etcd = site.node.start(V3_5);
    let (large, mut expected) = ("x".repeat(60_000), numbered("/app/", 50, "v"));
    for key in ["/app/x", "/app/y", "/app/z"] {
        put_all(&etcd, [(key, &*large)]);
    }
    put_all(&etcd, expected.clone());
    site.steps(&[&unruly("append")]).online(&["apply"]).ok();
    expected.extend(map(&[("/app/x", &large), ("/app/y", &large), ("/app/z", &large)]));
    expected.values_mut().for_each(|value| value.push('+'));
    assert!(values(&etcd) == expected);
}

#[test]
fn a_run_outlasts_a_restart_of_an_authenticating_server() {
    let (site, etcd) = running(V3_5, 200);
    for command in ["user add root:secret", "user grant-role root root", "auth enable"] {
        etcd.etcdctl(&command.split(' ').collect::<Vec<_>>()).ok();
    }
    let read =
        |etcd: &Etcd| etcd.etcdctl(&["--user=root:secret", "get", "/new/", "--prefix", "--print-value-only"]).stdout;
    site.steps(&[RENAME]).online(&["apply"]).exits(1).says("user name is empty");
    let flags = ["apply", "--rate=50", "--user=root:secret", "--endpoints", &etcd.url()];
    let daemon = Daemon::spawn(&mut site.command(&flags));
    eventually("the first change", || (!read(&etcd).is_empty()).then_some(()));
    drop(etcd);
    let etcd = site.node.start(V3_5);
    assert!(log_at_exit(daemon).contains("200 keys added"));
    assert_eq!(read(&etcd), "v\n".repeat(200));
}

#[test]
fn a_step_that_would_fill_the_db_is_refused() {
    let site = Site::new();
    let etcd = site.node.clone().with(&["--quota-backend-bytes=3145728"]).start(V3_5);
    put_all(&etcd, numbered("/app/", 20, &"v".repeat(90_000)));
    // Commits the db, whose size is otherwise a moment behind.
    etcd.etcdctl(&["defrag"]).ok();
    site.steps(&[RENAME]).online(&["apply"]).exits(3).says("of its quota of 3.0 MiB");
    assert!(values(&etcd).keys().all(|key| key.starts_with("/app/")));
}

#[test]
fn without_http_a_step_still_waits_for_the_oldest_member() {
    let mut site = Site::new();
    let nodes = Node::cluster(site.folder.path(), 2, None);
    let mut members = Node::start_all(&nodes, V3_5);
    put_all(&members[0], [("/app/a", "1")]);
    members.remove(0).stop();
    let http = format!("--listen-client-http-urls=http://127.0.0.1:{}", crate::support::process::free_port());
    site.node = nodes[0].clone().with(&[&http]);
    let upgraded = site.node.spawn(V3_6);
    eventually("the upgraded member", || (upgraded.etcdctl(&["get", "x"]).code == 0).then_some(()));
    site.steps(&[&with(RENAME, "at: 3.6")]).online(&["apply"]).ok().says("Nothing to do");
}
