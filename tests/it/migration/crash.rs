//! Every write, sync and rename of a run is made to fail in each way that a machine can.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use etcd_migrate::error::Result;
use etcd_migrate::member::disk::{Disk, Operation};
use etcd_migrate::member::{DataDir, Kept, Layout, Member, Replay};
use etcd_migrate::migration::{self, undo};
use etcd_migrate::plan::Goal;
use etcd_migrate::version::{Storage, parse_version};
use nix::errno::Errno;

use super::{copy, small, verify, version};
use crate::support::{Minor, Node, block_on, migrate, migrate_to, tree};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// This operation and all after it never happen.
    Kill,
    /// The same, and all that was not synced is lost.
    PowerCut,
    /// The same, but the file system had written its directories and none of the unsynced data.
    PowerCutAfterJournal,
    /// This operation fails, and so does every later one that needs space.
    NoSpace,
    /// This operation alone fails.
    IoError,
}

/// What has reached the disk, by inode.
#[derive(Default)]
struct Platter {
    files: HashMap<u64, Vec<u8>>,
    dirs: HashMap<u64, Vec<(PathBuf, fs::Metadata)>>,
    /// Keeps the numbers of deleted inodes from being reused.
    pinned: Vec<File>,
}

impl Platter {
    fn sync(&mut self, path: &Path, directories_below: bool, files_below: bool) {
        let inode = path.metadata().unwrap().ino();
        if !path.is_dir() {
            self.files.insert(inode, fs::read(path).unwrap());
            return;
        }
        let entries: Vec<_> = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()).collect();
        self.dirs
            .insert(inode, entries.iter().map(|e| (e.file_name().unwrap().into(), e.metadata().unwrap())).collect());
        for entry in entries {
            self.pinned.push(File::open(&entry).unwrap());
            if if entry.is_dir() { directories_below } else { files_below } {
                self.sync(&entry, directories_below, files_below);
            }
        }
    }

    fn reboot(&self, dir: u64, at: &Path) {
        for (name, metadata) in self.dirs.get(&dir).into_iter().flatten() {
            let path = at.join(name);
            if metadata.is_dir() {
                fs::create_dir(&path).unwrap();
                self.reboot(metadata.ino(), &path);
            } else {
                fs::write(&path, self.files.get(&metadata.ino()).map_or(&[][..], Vec::as_slice)).unwrap();
            }
            fs::set_permissions(&path, fs::Permissions::from_mode(metadata.mode())).unwrap();
        }
    }
}

struct Scenario<'a> {
    /// Holds `data`, and `wal` if the WAL is apart.
    start: &'a Path,
    command: &'a dyn Fn(&Layout, Disk) -> Result<()>,
    /// The etcd that is tried on fenced directories.
    etcd: Minor,
}

fn layout(root: &Path) -> Layout {
    Layout::new(&root.join("data"), Some(root.join("wal")).as_deref().filter(|wal| wal.exists()))
}

/// The files that etcd would see, and `version.txt`.
fn live(layout: &Layout) -> Vec<BTreeMap<PathBuf, (u32, u32)>> {
    let mut areas = [&layout.snap, &layout.wal, &layout.root].map(|dir| tree(dir));
    areas.iter_mut().for_each(|area| area.retain(|path, (mode, _)| path.iter().count() == 1 && *mode & 0o040000 == 0));
    areas[2].retain(|path, _| path == Path::new("version.txt"));
    areas.into()
}

impl Scenario<'_> {
    /// Runs the command on a copy with `fault` at operation `at`. Also returns its result and its number of operations.
    fn interrupted(&self, fault: Fault, at: usize) -> (tempfile::TempDir, Result<()>, usize) {
        let root = tempfile::tempdir().unwrap();
        copy(&self.start.join("."), root.path());
        let state = Arc::new(Mutex::new((0, Platter::default())));
        state.lock().unwrap().1.sync(root.path(), true, true);
        let shared = state.clone();
        let disk = Disk::observed(Arc::new(move |operation, path: &Path| {
            let (count, platter) = &mut *shared.lock().unwrap();
            *count += 1;
            let needs_space = matches!(operation, Operation::Create | Operation::Write | Operation::Link);
            match (fault, (*count - 1).cmp(&at)) {
                (_, std::cmp::Ordering::Less) => {}
                (Fault::IoError, order) if order.is_gt() => {}
                (Fault::NoSpace, order) if order.is_gt() && !needs_space => {}
                (Fault::NoSpace, _) => return Err(Errno::ENOSPC.into()),
                _ => return Err(io::Error::from(Errno::EIO)),
            }
            if operation == Operation::Sync {
                platter.sync(path, false, false);
            }
            Ok(())
        }));
        let result = (self.command)(&layout(root.path()), disk);
        let (count, platter) = &mut *state.lock().unwrap();
        if fault == Fault::PowerCutAfterJournal {
            platter.sync(root.path(), true, false);
        } else if fault != Fault::PowerCut {
            return (root, result, *count);
        }
        let rebooted = tempfile::tempdir().unwrap();
        platter.reboot(root.path().metadata().unwrap().ino(), rebooted.path());
        (rebooted, result, *count)
    }

    fn survives_every_fault(&self) {
        let (finished, result, operations) = self.interrupted(Fault::Kill, usize::MAX);
        result.unwrap();
        let (old, new) = (live(&layout(self.start)), live(&layout(finished.path())));
        assert_ne!(old, new);
        let kept = |layout: &Layout| Kept::find(layout).unwrap().map(|_| live(&Kept::layout(layout)));
        let (mut tried_on_etcd, mut fenced) = (BTreeSet::new(), 0);

        use Fault::*;
        for fault in [Kill, PowerCut, PowerCutAfterJournal, NoSpace, IoError] {
            // The last is a power cut after the run has reported success.
            for at in 0..=operations {
                let (root, result, _) = self.interrupted(fault, at);
                let (layout, context) = (layout(root.path()), format!("{fault:?} at operation {at}"));
                let found = live(&layout);
                assert_eq!(result.is_ok(), at == operations, "{context}: {result:?}");
                if layout.root.join("proxy").exists() {
                    assert!(result.is_err() && !layout.segments().unwrap().is_empty(), "{context}");
                    fenced += 1;
                    if tried_on_etcd.insert(found) {
                        let node = Node::new(&layout.root).with(&["--wal-dir", layout.wal.to_str().unwrap()]);
                        assert!(!node.spawn(self.etcd).comes_up(), "{context}");
                    }
                } else {
                    assert!(found == new || found == old && result.is_err(), "{context}: {found:#?}");
                }

                // A command that got as far as its result is done, though it may no longer say so.
                let done = DataDir::is_settled(&layout).unwrap() && live(&layout) == new;
                let rerun = (self.command)(&layout, Disk::observed(Arc::new(|_, _: &Path| Ok(()))));
                assert!(rerun.is_ok() || done, "{context}: {rerun:?}");
                assert_eq!(live(&layout), new, "{context}");
                assert!(DataDir::is_settled(&layout).unwrap(), "{context}");
                assert_eq!(kept(&layout), kept(&self::layout(finished.path())), "{context}");
            }
        }
        assert!(operations < 10 || fenced > operations, "the fence was hardly ever seen");
    }
}

fn to(target: &str, storage: Storage) -> impl Fn(&Layout, Disk) -> Result<()> {
    let goal = Goal { storage: Some(storage), ..Goal::new(parse_version(target).unwrap()) };
    move |layout, disk| migration::run(layout, &goal, disk).map(drop)
}

#[test]
fn an_upgrade_of_a_killed_member_survives_every_fault() {
    let fixture = small("v3.4-kill9");
    Scenario { start: fixture.root.path(), command: &to("3.7", Storage::Etcd3), etcd: Minor(3, 4) }
        .survives_every_fault();
}

#[test]
fn a_rollback_with_a_separate_wal_and_an_earlier_original_survives_every_fault() {
    let fixture = small("v3.5-kill9");
    let wal = fixture.root.path().join("wal");
    fs::rename(fixture.path.join("member/wal"), &wal).unwrap();
    migrate_to(&fixture.path, "3.7", &["--wal-dir", wal.to_str().unwrap()]).ok();
    Scenario { start: fixture.root.path(), command: &to("3.2", Storage::Etcd3), etcd: Minor(3, 7) }
        .survives_every_fault();
}

#[test]
fn an_undo_of_a_conversion_survives_every_fault() {
    let fixture = small("v2.3-auth");
    migrate_to(&fixture.path, "3.5", &["--target-storage", "etcd3"]).ok();
    let command = |layout: &Layout, disk| undo::undo(layout, false, disk).map(drop);
    Scenario { start: fixture.root.path(), command: &command, etcd: Minor(3, 5) }.survives_every_fault();
}

#[test]
fn recording_a_version_survives_every_fault() {
    let fixture = small("v3.4-kill9");
    fs::write(fixture.path.join("version.txt"), "3.4.23/etcd3").unwrap();
    Scenario { start: fixture.root.path(), command: &to("3.5", Storage::Etcd3), etcd: Minor(3, 5) }
        .survives_every_fault();
}

const LARGE_KEYS: usize = 200;

/// 50 MB, and the time that the real binary takes on it.
fn large_directory(root: &Path) -> (PathBuf, Duration) {
    let node = Node::new(root.join("large")).with(&["--snapshot-count=50"]);
    let etcd = node.start(Minor(3, 5));
    block_on(async {
        let mut client = etcd.client().await;
        for n in 0..LARGE_KEYS {
            client.put(format!("/{n}"), vec![n as u8; 250_000], None).await.unwrap();
        }
    });
    etcd.wait_for_own_version();
    etcd.stop();
    copy(&node.data_dir, &root.join("timed"));
    let start = Instant::now();
    migrate_to(&root.join("timed"), "3.7", &[]).ok();
    (node.data_dir, start.elapsed())
}

fn spawn_migration(dir: &Path) -> std::process::Child {
    let mut command = migrate();
    command.arg("--data-dir").arg(dir).args(["--target-version", &version(Minor(3, 7))]);
    command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn().unwrap()
}

/// If etcd comes up at all, it has every key, and a write that it acknowledges lasts. Returns whether it came up.
fn etcd_is_whole_or_exits(dir: &Path, minor: Minor) -> bool {
    let mut etcd = Node::new(dir).spawn(minor);
    let up = etcd.comes_up();
    if up {
        block_on(async {
            let mut client = etcd.client().await;
            let all = etcd_client::GetOptions::new().with_prefix().with_count_only();
            assert_eq!(client.get("/", Some(all)).await.unwrap().count(), LARGE_KEYS as i64);
            client.put("acknowledged", "", None).await.unwrap();
        });
    }
    up
}

#[test]
fn the_real_binary_survives_kill_9_and_an_etcd_started_at_any_moment() {
    let root = tempfile::tempdir().unwrap();
    let (large, duration) = large_directory(root.path());
    let (mut rng, mut killed) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..16 {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().join("data");
        copy(&large, &dir);
        let mut migration = spawn_migration(&dir);
        std::thread::sleep(duration.mul_f64(rng.f64() * f64::from(round + 1) / 14.0));
        if round % 2 == 0 {
            migration.kill().unwrap();
            killed += usize::from(migration.wait().unwrap().signal().is_some());
        }
        let wrote = etcd_is_whole_or_exits(&dir, rng.choice([Minor(3, 5), Minor(3, 7)]).unwrap());
        migration.wait().unwrap();

        migrate_to(&dir, version(Minor(3, 7)), &[]).ok();
        verify(&dir).ok();
        let revision = Member::load(&Layout::new(&dir, None), Replay::Committed).unwrap().v3.history.revision;
        assert_eq!(revision as usize, 1 + LARGE_KEYS + usize::from(wrote), "round {round}");
        assert!(round % 4 > 0 || etcd_is_whole_or_exits(&dir, Minor(3, 7)), "round {round}");
    }
    assert!(killed > 0, "no run was cut short");
}
