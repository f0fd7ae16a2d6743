//! `migrate config translate`, judged by real servers.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use etcd_migrate::config::{Release, known_flags};

use crate::support::etcd::{bootable, find};
use crate::support::process::{Daemon, free_port, isolated};
use crate::support::{Etcd, Minor, Node, Pki, migrate, run};

fn translate(file: &Path, target: impl ToString) -> Command {
    let mut command = migrate();
    command.args(["config", "translate", "--target-version", &target.to_string()]).arg(file);
    command
}

/// For each etcd from 3.1: translates `template`, written for `from`, and starts it as `configure` says.
/// Those after 3.5 are then also translated back, so that the way down from their own words is covered.
fn each_etcd_serves(template: &str, from: &str, configure: impl Fn(&mut Command, &Path), check: impl Fn(&Etcd)) {
    let installed = |minor| find("etcd", minor).unwrap();
    let direct = bootable().into_iter().filter(|minor| *minor >= Minor(3, 0)).map(|minor| vec![minor]);
    for path in direct.chain([vec![Minor::NEWEST, Minor(3, 5)]]) {
        let dir = tempfile::tempdir().unwrap();
        let pki = Pki::create(dir.path());
        let node = Node { tls: Some(pki.clone()), ..Node::new(dir.path().join("data")) };
        let shown = |path: &PathBuf| path.display().to_string();
        let words = [
            ("@CLIENT@", node.client_url()),
            ("@PEER@", node.peer_url()),
            ("@METRICS@", format!("http://127.0.0.1:{}", free_port())),
            ("@DATA@", shown(&node.data_dir)),
            ("@CA@", shown(&pki.ca)),
            ("@CERT@", shown(&pki.cert)),
            ("@KEY@", shown(&pki.key)),
        ];
        let file = dir.path().join("configuration");
        std::fs::write(&file, words.iter().fold(template.to_owned(), |text, (mark, word)| text.replace(mark, word)))
            .unwrap();
        let mut from = from.to_owned();
        for minor in &path {
            let to = installed(*minor).0.to_string();
            run(translate(&file, &to).args(["--in-place", "--from-version", &from])).ok();
            from = to;
        }
        let minor = path[path.len() - 1];
        let mut command = isolated(installed(minor).1);
        configure(&mut command, &file);
        let mut etcd = Etcd { node, minor, process: Daemon::spawn(&mut command) };
        etcd.wait_until_ready();
        check(&etcd);
    }
}

/// The check at start-up is a flag up to 3.5 and a feature gate after it.
fn checks_for_corruption(etcd: &Etcd) {
    if etcd.minor >= Minor(3, 6) {
        etcd.http("/metrics", &[]).says(r#"feature_enabled{name="InitialCorruptCheck",stage="ALPHA"} 1"#);
    } else if etcd.minor == Minor(3, 5) {
        assert!(etcd.process.log().contains(r#""initial-corrupt-check":true"#));
    }
}

#[test]
fn each_etcd_starts_with_the_translated_kubeadm_manifest() {
    let configure = |command: &mut Command, file: &Path| {
        let pod: serde_json::Value = etcd_migrate::yaml::read(file).unwrap();
        let container = &pod["spec"]["containers"][0];
        let version = command.get_program().to_str().unwrap().rsplit('-').next().unwrap();
        assert_eq!(container["image"], format!("example.com/etcd:{version}-0"));
        command.args(container["command"].as_array().unwrap()[1..].iter().map(|word| word.as_str().unwrap()));
    };
    each_etcd_serves(include_str!("kubeadm.yaml"), "3.5.21", configure, checks_for_corruption);
}

#[test]
fn each_etcd_recognises_every_translated_kubespray_variable() {
    let configure = |command: &mut Command, file: &Path| {
        let text = std::fs::read_to_string(file).unwrap();
        command.envs(text.lines().filter_map(|line| line.split_once('=')));
    };
    each_etcd_serves(include_str!("kubespray.env"), "3.5.21", configure, |etcd| {
        assert!(!etcd.process.log().contains("unrecognized environment variable"), "{}", etcd.minor);
        checks_for_corruption(etcd);
    });
}

#[test]
fn each_etcd_starts_with_the_translated_configuration_file_and_still_demands_a_certificate() {
    let configure = |command: &mut Command, file: &Path| {
        command.arg("--config-file").arg(file);
    };
    each_etcd_serves(include_str!("etcd.conf.yml"), "3.3", configure, |etcd| {
        checks_for_corruption(etcd);
        assert_ne!(run(isolated("curl").args(["-sk", &format!("{}/version", etcd.url())])).code, 0);
    });
}

#[test]
fn the_flag_table_agrees_with_each_etcd() {
    for (version, program) in bootable().into_iter().filter_map(|minor| find("etcd", minor)) {
        let help = run(isolated(&program).arg("--help"));
        let help = help.stdout + &help.stderr;
        let listed: Vec<_> =
            help.lines().filter_map(|line| line.split_whitespace().next()?.strip_prefix("--")).collect();
        let table: Vec<_> = known_flags(Release::from(&version)).collect();
        // The help is written by hand and has slips, so the parser settles each disagreement.
        let accepts = |flag: &str| {
            let run = run(isolated(&program).args([&format!("--{flag}=0"), "--version"]));
            !run.stderr.contains("flag provided but not defined")
        };
        for (flag, taken) in table.iter().filter(|(flag, taken)| *taken != listed.contains(flag)) {
            assert_eq!(accepts(flag), *taken, "--{flag} on {version}");
        }
        for flag in listed.iter().filter(|flag| !table.iter().any(|(known, _)| known == *flag)) {
            assert!(!accepts(flag), "--{flag} of {version} is not in the table");
        }
    }
}

#[test]
fn check_changes_nothing_and_in_place_keeps_the_mode_and_leaves_no_other_file() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("etcd.env");
    std::fs::write(&file, "ETCD_NAME=a\nETCD_ENABLE_V2=true\n").unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    run(translate(&file, "3.7").arg("--check")).exits(1).says("lost enable-v2");
    assert_eq!(run(&mut translate(&file, "3.7")).ok().says("lost enable-v2").stdout, "ETCD_NAME=a\n");
    run(translate(&file, "3.7").arg("--in-place")).ok();
    run(translate(&file, "3.7").arg("--check")).ok().says("Nothing needs to change");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    run(&mut translate(&file, "9.9")).exits(3);

    let flags = ["config", "translate", "--target-version=3.6", "--", "--debug", "--name", "a b;c"];
    assert_eq!(run(migrate().args(flags)).ok().stdout, "--log-level=debug --name 'a b;c'\n");
}
