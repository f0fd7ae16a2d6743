//! `undo` and `clean`.

use super::content::{self, assert_same_v3};
use super::{on_dir, small};
use crate::support::{Fixture, Minor, Node, migrate_to, tree};

#[test]
fn undo_gives_back_every_byte_and_clean_leaves_only_the_member() {
    let fixture = Fixture::new("v2.3");
    let (dir, before) = (&fixture.path, tree(&fixture.path));
    on_dir("undo", dir, &[]).exits(3).says("no original is kept");
    migrate_to(dir, "3.7", &["--target-storage", "etcd3"]).ok().says("migrate undo");
    on_dir("undo", dir, &[]).ok().says("etcd 2.3 data again");
    assert_eq!(tree(dir), before);

    migrate_to(dir, "3.7", &["--target-storage", "etcd3"]).ok();
    let etcd = Node::new(dir).start(Minor(3, 7));
    assert_eq!(on_dir("clean", dir, &["-o", "json"]).ok().json()["deleted"], true);
    drop(etcd);
    assert!(!dir.join("migrate").exists());
    on_dir("clean", dir, &[]).ok().says("Nothing to do");
    on_dir("undo", dir, &[]).exits(3);
}

#[test]
fn a_start_without_writes_does_not_prevent_undo() {
    let fixture = Fixture::new("v3.4");
    migrate_to(&fixture.path, "3.6", &[]).ok();
    let node = Node::new(&fixture.path);
    let etcd = node.start(Minor(3, 6));
    on_dir("undo", &fixture.path, &[]).exits(3).says("in use");
    etcd.stop();
    on_dir("undo", &fixture.path, &[]).ok();
    let expected = &fixture.expected["v3"];
    assert_same_v3(&content::v3(&node.start(Minor(3, 4)), Some(&expected["past"])), expected, "after undo");
}

#[test]
fn undo_counts_the_writes_that_it_would_lose_and_names_the_rollback() {
    let fixture = small("v3.4-kill9");
    let dir = &fixture.path;
    let before = tree(&dir.join("member"));
    migrate_to(dir, "3.7", &[]).ok();
    let etcd = Node::new(dir).start(Minor(3, 7));
    for request in [&["put", "a", "1"][..], &["put", "b", "2"], &["lease", "grant", "1000"], &["get", "a"]] {
        etcd.etcdctl(request).ok();
    }
    drop(etcd);
    on_dir("undo", dir, &[]).exits(3).says("accepted 3 writes").says("--target-version 3.4 --target-storage etcd3");
    on_dir("undo", dir, &["--discard-writes"]).ok().says("set aside");
    assert_eq!(tree(&dir.join("member")), before);
    on_dir("undo", dir, &["--discard-writes"]).exits(3).says("no original");
    super::verify(&dir.join("migrate/original")).ok();
}

#[test]
fn a_record_from_a_later_release_is_refused() {
    let fixture = Fixture::new("v2.3-auth");
    migrate_to(&fixture.path, "3.4", &[]).ok();
    std::fs::write(fixture.path.join("migrate/original/kept.json"), r#"{"format": 2}"#).unwrap();
    on_dir("undo", &fixture.path, &[]).exits(3).says("written by a later migrate");
}
