//! Locks, places, owners and space.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use super::content::{self, assert_same_v3};
use super::workload::Workload;
use super::{WAL, on_dir, recorded, small, verify};
use crate::support::process::isolated;
use crate::support::{Fixture, Minor, Node, Run, migrate_to, run, tree};

fn small_fixture() -> Fixture {
    small("v3.4-kill9")
}

fn assert_serves(fixture: &Fixture, node: &Node) {
    let expected = &fixture.expected["v3"];
    assert_same_v3(&content::v3(&node.start(Minor(3, 6)), Some(&expected["past"])), expected, "the moved fixture");
}

#[test]
fn each_kind_of_lock_is_a_refusal_with_not_a_byte_changed() {
    use nix::{fcntl, libc};
    let fixture = small_fixture();
    let (dir, before) = (&fixture.path, tree(&fixture.path));
    for (path, says) in [("member/snap/db", "in use"), (WAL, "in use"), ("", "another migrate")] {
        let file = File::open(dir.join(path)).unwrap();
        file.lock().unwrap();
        migrate_to(dir, "3.7", &[]).exits(3).says(says).says("Nothing was changed");
        file.unlock().unwrap();
    }
    let wal = File::options().write(true).open(dir.join(WAL)).unwrap();
    let lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl::fcntl(&wal, fcntl::FcntlArg::F_OFD_SETLK(&lock)).unwrap();
    migrate_to(dir, "3.7", &[]).exits(3).says("in use");
    assert_eq!(tree(dir), before);
}

#[test]
fn beside_a_busy_etcd_plan_works_and_the_run_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let etcd = Node::new(dir.path()).with(&["--snapshot-count=40"]).start(Minor(3, 5));
    etcd.wait_for_own_version();
    std::thread::scope(|scope| {
        let load = scope.spawn(|| Workload::new(3, Minor(3, 5)).keys(&etcd, 600));
        while !load.is_finished() {
            on_dir("plan", dir.path(), &["--target-version", "3.7"]).ok().says("in use").says("upgrade 3.6 -> 3.7");
        }
    });
    migrate_to(dir.path(), "3.7", &[]).exits(3).says("in use");
    verify(dir.path()).exits(3).says("etcd is running");
    assert!(!dir.path().join("version.txt").exists() && !dir.path().join("migrate").exists());
}

#[test]
fn a_wal_elsewhere_must_be_named_and_stays_where_it_is() {
    let fixture = small_fixture();
    // Beside the build, which is on another file system whenever the tests' files are in memory.
    let other_disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (dir, wal) = (&fixture.path, other_disk.path().to_str().unwrap());
    super::copy(&dir.join("member/wal/."), other_disk.path());
    migrate_to(dir, "3.6", &["--wal-dir", &format!("{wal}/typo")]).exits(3).says("leave out --wal-dir");
    fs::remove_dir_all(dir.join("member/wal")).unwrap();
    let before = (tree(dir), tree(other_disk.path()));
    migrate_to(dir, "3.6", &[]).exits(3).says("holds no WAL").says("--wal-dir");
    migrate_to(&dir.join("typo"), "3.6", &["--wal-dir", wal]).exits(3).says("does not exist");
    assert_eq!((tree(dir), tree(other_disk.path())), before);

    migrate_to(dir, "3.6", &["--wal-dir", wal]).ok();
    assert_serves(&fixture, &Node::new(dir).with(&["--wal-dir", wal]));
    on_dir("clean", dir, &[]).exits(3);
    on_dir("undo", dir, &["--wal-dir", wal]).ok();
    assert_eq!((tree(dir), tree(other_disk.path())), before);
}

#[test]
fn symlinks_and_an_operators_own_files_stay() {
    let fixture = small_fixture();
    let (link, wal) = (fixture.root.path().join("link"), fixture.root.path().join("fast-disk"));
    symlink(&fixture.path, &link).unwrap();
    fs::rename(fixture.path.join("member/wal"), &wal).unwrap();
    symlink(&wal, fixture.path.join("member/wal")).unwrap();
    fs::write(fixture.path.join("member/snap/db.bak"), "mine").unwrap();
    migrate_to(&link, "3.6", &[]).ok();
    on_dir("clean", &link, &[]).ok();
    assert!(link.is_symlink() && link.join("member/wal").is_symlink() && link.join("member/snap/db.bak").exists());
    assert_eq!(tree(&wal).len(), 1);
    assert_serves(&fixture, &Node::new(&link));
}

/// Runs a shell script with `$1` the directory and `$2` the binary.
fn shell(wrapper: &[&str], script: &str, dir: &Path) -> Run {
    let mut command = isolated("env");
    command.arg("DO_NOT_MOVE_BINARIES=true").args(wrapper).args(["sh", "-ec", script, "sh"]);
    run(command.arg(dir).arg(env!("CARGO_BIN_EXE_migrate")))
}

#[test]
fn owner_group_and_modes_are_kept_under_any_umask() {
    for umask in ["000", "277"] {
        let fixture = Fixture::new("v2.3");
        let dir = &fixture.path;
        let me = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
        let owner = if me.0 == 0 { (1234, 5678) } else { me };
        shell(&[], &format!(r#"chown -R {}:{} "$1""#, owner.0, owner.1), dir).ok();
        for wal in fs::read_dir(dir.join("member/wal")).unwrap() {
            fs::set_permissions(wal.unwrap().path(), fs::Permissions::from_mode(0o640)).unwrap();
        }
        let script = format!(r#"umask {umask}; "$2" --data-dir "$1" --target-version 3.6 --target-storage etcd3"#);
        shell(&[], &script, dir).ok();
        for (path, (mode, _)) in tree(dir).into_iter().filter(|(path, _)| !path.starts_with("migrate/original/member"))
        {
            let metadata = dir.join(&path).metadata().unwrap();
            let wanted = match path.extension().and_then(|extension| extension.to_str()) {
                _ if metadata.is_dir() => 0o700,
                Some("snap" | "txt") => 0o644,
                _ => 0o640,
            };
            assert_eq!((metadata.uid(), metadata.gid(), mode & 0o777), (owner.0, owner.1, wanted), "{path:?}");
        }
    }
}

#[test]
fn mount_points_under_a_read_only_parent_work_and_a_full_one_is_refused() {
    let private_mounts = ["unshare", "--mount", "--map-root-user"];
    let fixture = small_fixture();
    if shell(&private_mounts, "true", &fixture.path).code != 0 {
        assert!(std::env::var_os("CI").is_none(), "CI must be able to make a mount namespace");
        return eprintln!("SKIPPED: this user cannot make a mount namespace");
    }
    let script = r#"
        cd "$1/.."; mkdir parent; mount -t tmpfs none parent; mkdir parent/data
        mount -t tmpfs -o size=1m none parent/data; mount -o remount,ro parent
        cp -r data/member parent/data/; mount --bind parent/data/member/wal parent/data/member/wal
        "$2" --data-dir parent/data --target-version 3.6 || echo "status $?: $(ls parent/data)"
        mount -o remount,size=9m parent/data
        "$2" --data-dir parent/data --target-version 3.6
        rm -r data; cp -r parent/data data"#;
    shell(&private_mounts, script, &fixture.path).ok().says("not enough space").says("status 3: member\n");
    assert_serves(&fixture, &Node::new(&fixture.path));
}

#[test]
fn a_missing_or_empty_directory_gets_a_version_file_and_a_wrong_one_does_not() {
    let root = tempfile::tempdir().unwrap();
    let (missing, empty) = (root.path().join("a/b"), root.path().join("empty"));
    fs::create_dir_all(empty.join("lost+found")).unwrap();
    on_dir("plan", &missing, &["--target-version", "3.6"]).ok();
    migrate_to(&missing, "3.8", &[]).exits(3).says("it knows 2.2 to 3.7");
    assert!(!root.path().join("a").exists());
    for dir in [missing, empty] {
        migrate_to(&dir, "3.6.4", &[]).ok();
        assert_eq!(recorded(&dir), "3.6.4/etcd3");
    }
    let fixture = small_fixture();
    migrate_to(&fixture.path.join("member"), "3.6", &[]).exits(3).says("looks like the `member` directory");
    migrate_to(fixture.root.path(), "3.6", &[]).exits(3).says("its folder data does");
    fs::create_dir(fixture.path.join("proxy")).unwrap();
    migrate_to(&fixture.path, "3.6", &[]).exits(3).says("etcd proxy");
}

#[test]
fn the_data_decides_whatever_version_txt_says() {
    for stale in ["", "garbage", "2.3.7/etcd2", "3.6.0/etcd3", "3.7.0/etcd3"] {
        let fixture = small_fixture();
        fs::write(fixture.path.join("version.txt"), stale).unwrap();
        let report = migrate_to(&fixture.path, "3.6.0", &["-o", "json"]).ok().json();
        assert_eq!([&report["found"]["version"], &report["action"]], ["3.4", "rewrite"], "{stale}");
        assert_eq!(recorded(&fixture.path), "3.6.0/etcd3");
    }
}

#[test]
fn with_nothing_to_do_the_wal_is_not_read_and_nothing_is_written() {
    let fixture = small_fixture();
    let dir = &fixture.path;
    assert_eq!(migrate_to(dir, "3.4.23", &["-o", "json"]).ok().json()["action"], "record");
    fs::write(dir.join(WAL), "would not parse").unwrap();
    let modified = || [dir.clone(), dir.join("version.txt")].map(|path| path.metadata().unwrap().modified().unwrap());
    let before = (tree(dir), modified());
    migrate_to(dir, "3.4.23", &[]).ok().says("Nothing to do");
    assert_eq!((tree(dir), modified()), before);
}
