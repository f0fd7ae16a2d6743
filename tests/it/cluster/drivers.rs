//! The commands and static-pod drivers.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::harness::{Cluster, installed, write_script};
use crate::support::etcd::program;
use crate::support::process::{Daemon, bin_dir, isolated};
use crate::support::{Minor, Node, migrate, run};

/// Stands in for a service manager: each member has its flags, its version and its pid in files.
const SERVICE: &str = r#"
verb=$1 name=$2
echo "$*" >> calls
[ ! -e "lie-$verb" ] || exit 0
[ ! -e "fail-$verb" ] || { rm "fail-$verb"; echo "the disk is on fire" >&2; exit 7; }
alive() { [ -n "$(tr -d '\0' 2>/dev/null < "/proc/$(cat "$name.pid")/cmdline")" ]; }
case $verb in
  check) test -x "$BIN/etcd-$3" ;;
  stop) ! alive || kill "$(cat "$name.pid")"; while alive; do sleep 0.05; done ;;
  switch) echo "$3" > "$name.version" ;;
  start) alive || { mapfile -t flags < "$name.flags"
    "$BIN/etcd-$(cat "$name.version")" "${flags[@]}" >> "$name.log" 2>&1 & echo $! > "$name.pid"; } ;;
esac"#;

#[test]
fn hooks_that_fail_or_lie_leave_the_cluster_whole_and_honest_ones_roll_it() {
    let cluster = Cluster::start(3, 6, false, &[]);
    write_script(&cluster.path("service"), &format!("BIN={}\n{SERVICE}", bin_dir().display()));
    for node in &cluster.nodes {
        let pid = etcd_migrate::cluster::driver::find_process(&node.data_dir).unwrap();
        let flags = node.arguments(Minor(3, 6)).join("\n");
        for (kind, content) in [("pid", pid.to_string()), ("version", installed(6)), ("flags", flags)] {
            fs::write(cluster.path(&format!("{}.{kind}", node.name)), content).unwrap();
        }
    }
    let describe = |name: &str| {
        let hook = |verb| json!(["./service", verb, name, "{version}"]);
        let commands =
            json!({"check": hook("check"), "stop": hook("stop"), "switch": hook("switch"), "start": hook("start")});
        cluster.describe(json!({"driver": "commands", "commands": commands}));
    };
    describe("{nmae}");
    cluster.apply("3.7", &[]).exits(2).says("{nmae}, which has no value");
    describe("{name}");
    cluster.apply("3.7.99", &[]).exits(3).says("./service ended with exit status: 1");

    for (fault, timeout, complaint) in [
        ("lie-stop", "--timeout=5s", "still answers although it was stopped"),
        ("lie-switch", "--timeout=2m", "although it was switched to"),
        ("fail-start", "--timeout=2m", "the disk is on fire"),
    ] {
        cluster.healthy(&[]);
        fs::write(cluster.path(fault), "").unwrap();
        cluster.apply("3.7", &[timeout]).exits(1).says(complaint);
        let _ = fs::remove_file(cluster.path(fault));
        cluster.assert_runs(6);
    }
    cluster.apply("3.7", &[]).ok();
    cluster.assert_runs(7);
}

fn manifest(node: &Node, minor: u64) -> String {
    let flags: String = node.arguments(Minor(3, minor)).iter().map(|flag| format!("    - {flag}\n")).collect();
    format!(
        "# ours\napiVersion: v1\nkind: Pod\nmetadata:\n  name: etcd\nspec:\n  containers:\n  - command:\n    - etcd\n{flags}    \
         image: example.invalid/etcd:{}-0\n    name: etcd\n",
        installed(minor)
    )
}

/// Runs whatever the folder holds, as a kubelet does, and insists that it never holds anything else.
fn kubelet(folder: &Path, running: &mut Option<(String, Daemon)>) {
    let names: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(names.is_empty() || names == ["etcd.yaml"], "a stray file among {names:?}");
    let text = fs::read_to_string(folder.join("etcd.yaml")).ok();
    if text.as_ref() != running.as_ref().map(|(text, _)| text) {
        running.take().into_iter().for_each(|(_, mut etcd)| etcd.stop());
        *running = text.map(|text| {
            let container = serde_saphyr::from_str::<Value>(&text).unwrap()["spec"]["containers"][0].take();
            let version = container["image"].as_str().unwrap().rsplit(':').next().unwrap().trim_end_matches("-0");
            let flags = container["command"].as_array().unwrap()[1..].iter().map(|flag| flag.as_str().unwrap());
            (text, Daemon::spawn(isolated(bin_dir().join(format!("etcd-{version}"))).args(flags)))
        });
    }
}

#[test]
fn static_pods_are_rolled_with_their_flags_translated_and_no_stray_manifest() {
    let mut cluster = Cluster::start(3, 5, false, &["--experimental-watch-progress-notify-interval=5s"]);
    cluster.servers.iter_mut().for_each(|server| server.process.signal(nix::sys::signal::Signal::SIGKILL));
    crate::support::eventually("the end", || cluster.servers.iter_mut().all(|s| s.process.has_exited()).then_some(()));
    let folder = |node: &Node| cluster.path(&format!("{}-kubernetes/manifests", node.name));
    let entry = |node: &Node| {
        fs::create_dir_all(folder(node)).unwrap();
        let path = folder(node).join("etcd.yaml");
        fs::write(&path, manifest(node, 5)).unwrap();
        json!({"name": node.name, "endpoint": node.client_url(), "manifest": path, "data_dir": node.data_dir})
    };
    let members: Vec<_> = cluster.nodes.iter().map(entry).collect();
    let check = json!({"check": ["sh", "-c", "echo \"$0\" >> pulled", "{image}"]});
    cluster.describe(json!({"driver": "static-pod", "members": members, "commands": check}));

    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _done = std::mem::DropGuard::new(&done, |done| done.store(true, Ordering::Relaxed));
        for folder in cluster.nodes.iter().map(folder) {
            let (done, mut running) = (&done, None);
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    kubelet(&folder, &mut running);
                    std::thread::sleep(Duration::from_millis(50));
                }
            });
        }
        cluster.healthy(&[]);
        cluster.apply("3.7", &[]).ok();
        cluster.assert_runs(7);
    });
    let text = fs::read_to_string(folder(&cluster.nodes[0]).join("etcd.yaml")).unwrap();
    assert!(text.starts_with("# ours") && text.contains("- --watch-progress-notify-interval=5s"), "{text}");
    let pulled = fs::read_to_string(cluster.path("pulled")).unwrap();
    assert!([6, 7].iter().all(|minor| pulled.contains(&format!("example.invalid/etcd:{}-0", installed(*minor)))));
}

#[test]
fn going_back_restores_the_manifest_byte_for_byte_and_every_call_can_be_repeated() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("manifests/etcd.yaml");
    fs::create_dir(root.path().join("manifests")).unwrap();
    let original = manifest(&Node::new("/var/lib/etcd"), 5);
    fs::write(&path, &original).unwrap();
    let pod = |call: &[&str]| run(migrate().args(["cluster", "pod", "--manifest"]).arg(&path).args(call));
    let switch_to = |version: &str| {
        for call in [&["stop"][..], &["switch", version], &["start"]] {
            (0..2).for_each(|_| drop(pod(call).ok()));
        }
        fs::read_to_string(&path).unwrap()
    };
    assert_eq!(pod(&["check", "3.6.4"]).ok().stdout, "example.invalid/etcd:3.6.4-0\n");
    pod(&["switch", "3.6.4"]).exits(3).says("stop the member first");
    assert!(original.contains("--enable-v2") && !switch_to("3.6.4").contains("--enable-v2"));
    assert_eq!(switch_to(&installed(5)), original);

    fs::write(&path, switch_to("3.6.4") + "# edited since\n").unwrap();
    assert!(switch_to(&installed(5)).ends_with("# edited since\n"));
}

fn examples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/cluster")
}

#[test]
fn the_example_cluster_files_are_valid() {
    for name in ["processes", "systemd-ssh", "kubeadm", "kubeadm-ssh"] {
        let file =
            etcd_migrate::cluster::file::ClusterFile::read(&examples().join(name).with_extension("yaml")).unwrap();
        let driver =
            etcd_migrate::cluster::driver::Driver { file: &file, timeout: Duration::ZERO, process_group: None };
        (0..file.members.len()).for_each(|member| driver.validate(member).unwrap());
    }
}

/// Runs the command here, with the test's folder for `/opt/etcd`.
const SSH: &str = r#"shift; exec sh -c "${*//\/opt\/etcd/$PWD/opt}""#;
const SYSTEMCTL: &str = r#"
alive() { [ -e pid ] && [ -n "$(tr -d '\0' 2>/dev/null < "/proc/$(cat pid)/cmdline")" ]; }
case $1 in
  stop) ! alive || kill "$(cat pid)"; while alive; do sleep 0.05; done ;;
  start) alive || { set -a; . opt/current/etcd.env; opt/current/etcd --data-dir "$PWD/m1" >> log 2>&1 & echo $! > pid; } ;;
esac"#;

#[test]
fn the_systemd_example_rolls_up_and_back_to_the_very_same_environment_file() {
    let mut cluster = Cluster::start(1, 5, false, &["--experimental-watch-progress-notify-interval=5s"]);
    cluster.servers[0].process.stop();
    for minor in [5, 6] {
        let folder = cluster.path("opt").join(installed(minor));
        fs::create_dir_all(&folder).unwrap();
        symlink(program("etcd", Minor(3, minor)), folder.join("etcd")).unwrap();
    }
    symlink(installed(5), cluster.path("opt/current")).unwrap();
    let variable = |flag: &String| {
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        (name != "--data-dir").then(|| format!("ETCD_{}={value}\n", name[2..].to_uppercase().replace('-', "_")))
    };
    let original: String = cluster.nodes[0].arguments(Minor(3, 5)).iter().filter_map(variable).collect();
    let environment = cluster.path("opt/current/etcd.env");
    fs::write(&environment, &original).unwrap();

    fs::create_dir(cluster.path("bin")).unwrap();
    write_script(&cluster.path("bin/ssh"), SSH);
    write_script(&cluster.path("bin/systemctl"), SYSTEMCTL);
    symlink(env!("CARGO_BIN_EXE_migrate"), cluster.path("bin/migrate")).unwrap();
    run(isolated(cluster.path("bin/systemctl")).arg("start").current_dir(cluster.root.path())).ok();
    let example: Value = etcd_migrate::yaml::read(&examples().join("systemd-ssh.yaml")).unwrap();
    cluster.describe(json!({"driver": example["driver"], "commands": example["commands"]}));
    let path = format!("{}:{}", cluster.path("bin").display(), std::env::var("PATH").unwrap());
    let roll_to = |minor: u64| {
        cluster.healthy(&[]);
        run(cluster.command("apply", &["--allow-downtime", "--target-version", &installed(minor)]).env("PATH", &path))
            .ok();
        cluster.assert_runs(minor);
        fs::read_to_string(&environment).unwrap()
    };
    assert!(roll_to(6).contains("\nETCD_WATCH_PROGRESS_NOTIFY_INTERVAL=5s"));
    assert_eq!(roll_to(5), original);
}
