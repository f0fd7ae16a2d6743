//! What the commands print, and how they exit.

use super::on_dir;
use crate::support::{Fixture, migrate, migrate_to, run, tree};

#[test]
fn the_plan_printed_is_the_plan_run() {
    let fixture = Fixture::new("v2.3");
    let flags = ["--target-version", "3.6.4", "--target-storage", "etcd3", "-o", "json"];
    let before = tree(&fixture.path);
    let plan = on_dir("plan", &fixture.path, &flags).ok().json();
    assert_eq!(tree(&fixture.path), before);
    let done = migrate_to(&fixture.path, "3.6.4", &flags[2..]).ok().json();
    assert_eq!(plan["steps"], done["steps"]);
    assert_eq!(plan["steps"][1]["step"], "v2-to-v3");
    assert_eq!(plan["steps"][1]["reverse"]["step"], "v3-to-v2");
    assert_eq!((&plan["done"], &done["done"], &done["rows_compared"]), (&false.into(), &true.into(), &216.into()));

    let written: u64 = tree(&fixture.path.join("member"))
        .keys()
        .map(|path| fixture.path.join("member").join(path))
        .filter(|path| path.is_file())
        .map(|path| path.metadata().unwrap().len())
        .sum();
    assert_eq!(plan["bytes_needed"], written);
}

#[test]
fn wrong_usage_exits_with_2_and_names_the_way_out() {
    let dir = tempfile::tempdir().unwrap();
    run(&mut migrate()).exits(2).says("--data-dir");
    migrate_to(dir.path(), "latest", &[]).exits(2).says("3.6.4 or 3.6");
    migrate_to(dir.path(), "3.5", &["--target-storage", "etcd4"]).exits(2).says("etcd3");
    migrate_to(dir.path(), "3.5", &["plan"]).exits(2).says("--data-dir must come after `plan`");
    migrate_to(dir.path(), "3.6", &["--target-storage", "etcd2"]).exits(3).says("has no etcd2 storage");
    assert!(tree(dir.path()).is_empty());
}

#[test]
fn with_json_logs_an_error_is_one_json_line() {
    let refused = migrate_to("nowhere".as_ref(), "3.9", &["--log-format", "json"]).exits(3);
    let line: serde_json::Value = serde_json::from_str(&refused.stderr).unwrap();
    assert_eq!(
        (&line["level"], &line["notes"], refused.stdout.len()),
        (&"ERROR".into(), &"Nothing was changed.".into(), 0)
    );
}
