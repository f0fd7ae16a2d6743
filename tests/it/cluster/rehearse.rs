//! `migrate cluster rehearse`.

use std::path::Path;
use std::process::{Command, Stdio};

use quick_xml::events::Event;

use crate::support::process::bin_dir;
use crate::support::{Fixture, eventually, migrate, run};

fn rehearse(temporary: &Path, from: &str, to: &str) -> Command {
    let mut command = migrate();
    command.env("TMPDIR", temporary).args(["cluster", "rehearse", "--bin-dir"]).arg(bin_dir());
    command.args(["--from-version", from, "--target-version", to]);
    command
}

/// How many processes name this folder on their command line.
fn processes_in(folder: &Path) -> usize {
    let lines =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(|e| std::fs::read(e.path().join("cmdline")).ok());
    lines.filter(|line| memchr::memmem::find(line, folder.as_os_str().as_encoded_bytes()).is_some()).count()
}

/// The names of a JUnit file's elements, in order.
fn elements(path: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(path).unwrap();
    let mut reader = quick_xml::Reader::from_str(&text);
    let events = std::iter::from_fn(|| Some(reader.read_event().unwrap()).filter(|event| *event != Event::Eof));
    events
        .filter_map(|event| if let Event::Start(tag) = event { Some(format!("{:?}", tag.name())) } else { None })
        .collect()
}

#[test]
fn a_snapshot_is_rolled_up_and_back_under_load_and_nothing_is_left() {
    let (fixture, temporary) = (Fixture::new("v3.5-snapshot"), tempfile::tempdir().unwrap());
    let junit = fixture.root.path().join("junit.xml");
    let mut command = rehearse(temporary.path(), "3.5", "3.6");
    let report =
        run(command.args(["--and-back", "-ojson", "--snapshot"]).arg(&fixture.path).arg("--junit").arg(&junit));
    let report = report.ok().json();
    let checks = report["checks"].as_array().unwrap();
    assert_eq!((checks.len(), &report["passed"]), (6, &true.into()));
    let writes = report["acknowledged_writes"].as_i64().unwrap();
    let revision: i64 =
        checks[4]["detail"].as_str().unwrap().rsplit(' ').next().unwrap().replace(',', "").parse().unwrap();
    assert!(writes > 50 && revision >= writes + fixture.expected["v3"]["revision"].as_i64().unwrap());
    assert_eq!(elements(&junit).iter().filter(|name| name.contains("testcase")).count(), 6);
    assert_eq!((processes_in(temporary.path()), temporary.path().read_dir().unwrap().count()), (0, 0));
}

#[test]
fn a_stall_above_the_limit_fails_the_job() {
    let temporary = tempfile::tempdir().unwrap();
    let junit = temporary.path().join("junit.xml");
    let mut command = rehearse(temporary.path(), "3.6", "3.7");
    // A sole member is down while it restarts, which takes longer than this on any machine.
    run(command.args(["--members=1", "--max-stall=1ms", "--junit"]).arg(&junit))
        .exits(1)
        .says("FAIL  longest write stall");
    assert_eq!(elements(&junit).iter().filter(|name| name.contains("failure")).count(), 1);
}

#[test]
fn a_killed_rehearsal_leaves_no_process() {
    let temporary = tempfile::tempdir().unwrap();
    let mut rehearsal =
        rehearse(temporary.path(), "3.6", "3.7").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the members and their watchdog", || (processes_in(temporary.path()) == 4).then_some(()));
    rehearsal.kill().unwrap();
    rehearsal.wait().unwrap();
    eventually("every process to end", || (processes_in(temporary.path()) == 0).then_some(()));
}

#[test]
fn an_impossible_rehearsal_is_refused() {
    let temporary = tempfile::tempdir().unwrap();
    run(rehearse(temporary.path(), "3.4", "3.5").arg("--and-back")).exits(3).says("cannot go from 3.5 down to 3.4");
    run(rehearse(temporary.path(), "3.6", "3.7").args(["--", "--no-such-flag"])).exits(3).says("no-such-flag");
    assert_eq!(processes_in(temporary.path()), 0);
}
