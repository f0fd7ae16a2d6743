//! What ships beside the binary: the reference, man pages, completions, and the examples that start etcd.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::process::isolated;
use crate::support::{ApiServer, Etcd, Fixture, Minor, Node, migrate, run, tree};

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn the_reference_is_what_the_binary_says() {
    let generated =
        run(migrate().arg("manual").env("ETCDCTL_PASSWORD", "hunter2").env("TARGET_VERSION", "")).ok().stdout;
    assert!(generated.contains("## migrate steps apply") && generated.contains("`TARGET_VERSION`"));
    let path = checkout("docs/reference.md");
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == generated;
    assert!(is_current, "docs/reference.md is stale: run this test with UPDATE_REFERENCE=1");
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, run(migrate().args(["completions", "bash"])).ok().stdout).unwrap();
    let complete = r#"source "$0"; COMP_WORDS=(migrate "$@"); COMP_CWORD=$#
        _migrate migrate "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [(&["enc"][..], "encryption\n"), (&["steps", "apply", "--dry"], "--dry-run\n")] {
        assert_eq!(
            run(Command::new("bash").args(["-c", complete]).arg(script.path()).args(typed)).ok().stdout,
            offered
        );
    }
}

#[test]
fn each_command_has_a_man_page() {
    let folder = tempfile::tempdir().unwrap();
    run(migrate().args(["manual", "--man-pages"]).arg(folder.path())).ok();
    for (page, flag) in [("migrate.1", r"target\-version"), ("migrate-steps-apply.1", r"dry\-run")] {
        assert!(std::fs::read_to_string(folder.path().join(page)).unwrap().contains(flag), "{page}");
    }
}

/// Runs an example's two commands, twice, on etcd 3.4 data in place of `/var/lib/etcd`.
///
/// `names_etcd` is the image or path that gives etcd's version.
fn boot(before: &[String], start: &[String], names_etcd: &str) -> (Etcd, Fixture) {
    let data = Fixture::new("v3.4");
    let arguments = |words: &[String]| -> Vec<_> {
        words[1..].iter().map(|word| word.replace("/var/lib/etcd", data.path.to_str().unwrap())).collect()
    };
    assert_eq!(before[0], "/usr/local/bin/migrate");
    let prepare = || run(isolated(env!("CARGO_BIN_EXE_migrate")).args(arguments(before))).ok();
    prepare();
    let migrated = tree(&data.path);
    prepare();
    assert_eq!(tree(&data.path), migrated, "a second boot changed the directory");

    let recorded = std::fs::read_to_string(data.path.join("version.txt")).unwrap();
    let version = recorded.split_once('/').unwrap().0;
    assert!(names_etcd.contains(version), "{names_etcd} is not etcd {version}");
    let node = Node { flags: arguments(start), ..Node::new(data.root.path().join("overridden")) };
    let etcd = node.start(version.parse::<Minor>().unwrap());
    let served = etcd.etcdctl(&["get", "", "--prefix", "-w", "json"]).ok().json();
    assert!(served["count"].as_u64() > Some(0), "etcd started on another directory");
    (etcd, data)
}

#[test]
fn the_static_pod_is_valid_and_boots_on_older_data() {
    let path = checkout("examples/static-pod/etcd.yaml");
    let pod: serde_json::Value = etcd_migrate::yaml::read(&path).unwrap();
    let (init, main) = (&pod["spec"]["initContainers"][0], &pod["spec"]["containers"][0]);
    assert_eq!(init["volumeMounts"], main["volumeMounts"]);
    let words = |container: &serde_json::Value| serde_json::from_value::<Vec<_>>(container["command"].clone()).unwrap();
    let (etcd, _data) = boot(&words(init), &words(main), main["image"].as_str().unwrap());

    let api = ApiServer::start(&etcd, &["--etcd-prefix=/fresh", "--disable-admission-plugins=ServiceAccount,Priority"]);
    let body = format!("@{}", path.display());
    let request = ["-H", "Content-Type: application/yaml", "--data-binary", &body];
    api.http("/api/v1/namespaces/kube-system/pods?dryRun=All&fieldValidation=Strict", &request).ok();
}

#[test]
fn the_systemd_unit_boots_on_older_data() {
    let unit = std::fs::read_to_string(checkout("examples/systemd/etcd.service")).unwrap();
    let words = |setting| shlex::split(unit.lines().find_map(|line| line.strip_prefix(setting)).unwrap()).unwrap();
    let start = words("ExecStart=");
    drop(boot(&words("ExecStartPre="), &start, &start[0]));
}
