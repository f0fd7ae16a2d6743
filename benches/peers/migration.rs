//! Upgrade, rollback, conversion and verification, beside the ways in which they are done without `migrate`.

use std::path::Path;

use crate::data::{self, QUOTA, copy_of, db};
use crate::measure::{self, Attempt, Cost, compare, copy_and_sync, timed};
use crate::support::etcd::program;
use crate::support::process::isolated;
use crate::support::{Etcd, Minor, Node, block_on, migrate};

pub fn migrate_in_place(dir: &Path, target: &str, flags: &[&str]) -> Cost {
    measure::command(migrate().arg("--data-dir").arg(dir).args(["--target-version", target]).args(flags))
}

pub fn migrate_copy(dir: &Path, target: &str, flags: &[&str]) -> Cost {
    migrate_in_place(copy_of(dir).path(), target, flags)
}

/// Starts an etcd with its default timeouts, as Kubernetes' tool does, lets `work` use it, and stops it.
pub fn with_server(dir: &Path, minor: Minor, work: impl FnOnce(&Etcd)) -> Cost {
    let node = Node::new(dir).with(&[QUOTA, "--heartbeat-interval=100", "--election-timeout=1000"]);
    let mut megabytes = 0.0;
    let cost = timed(|| {
        let etcd = node.start(minor);
        work(&etcd);
        megabytes = etcd.process.peak_megabytes();
        etcd.stop();
    });
    Cost { megabytes, ..cost }
}

/// Each etcd in turn, until it has raised the cluster version and taken a write.
pub fn start_each(dir: &Path, minors: impl Iterator<Item = u64>) -> Cost {
    let visit = |minor| {
        with_server(dir, Minor(3, minor), |etcd| {
            etcd.wait_for_own_version();
            block_on(async { etcd.client().await.put("/migrated", "yes", None).await.unwrap() });
        })
    };
    minors.map(visit).fold(Cost::default(), Cost::then)
}

pub fn upgrade() {
    let dir = data::gigabyte(Minor(3, 2));
    compare(
        "3.2 to 3.7, 1 GB",
        &|| migrate_copy(&dir, "3.7", &[]),
        &[
            ("starting 3.3, 3.4, 3.5 and 3.6", &|| start_each(copy_of(&dir).path(), 3..=6)),
            ("cp + fsync", &|| copy_and_sync(&db(&dir))),
        ],
    );

    let done = copy_of(&dir);
    migrate_in_place(done.path(), "3.7", &[]);
    compare("nothing to do, 1 GB", &|| migrate_in_place(done.path(), "3.7", &[]), &[]);
}

/// What `etcdctl snapshot save` gets from an etcd that is started for it.
pub fn save_from_server(dir: &Path, minor: Minor, snapshot: &Path) -> Cost {
    with_server(copy_of(dir).path(), minor, |etcd| {
        etcd.etcdctl(&["snapshot", "save", snapshot.to_str().unwrap()]).ok();
    })
}

pub fn rollback() {
    let dir = data::gigabyte(Minor(3, 5));
    let theirs = || {
        let out = data::scratch();
        let snapshot = out.path().join("snapshot");
        let mut restore = isolated(program("etcdctl", Minor(3, 4)));
        restore.args(["snapshot", "restore"]).arg(&snapshot).arg("--data-dir").arg(out.path().join("data"));
        save_from_server(&dir, Minor(3, 5), &snapshot).then(measure::command(&mut restore))
    };
    compare(
        "3.5 to 3.4, 1 GB",
        &|| migrate_copy(&dir, "3.4", &[]),
        &[("start, snapshot save, stop, restore", &theirs), ("cp + fsync", &|| copy_and_sync(&db(&dir)))],
    );
}

pub fn convert_beside_etcdctl(job: &str, dir: &Path, ours: Attempt) {
    let theirs = || {
        let copy = copy_of(dir);
        measure::command(isolated(program("etcdctl", Minor(3, 4))).args(["migrate", "--data-dir"]).arg(copy.path()))
    };
    compare(job, ours, &[("etcdctl migrate 3.4", &theirs)]);
}

pub fn convert() {
    let dir = data::v2_keys("v2-100k", 100_000, 900);
    let ours = || migrate_copy(&dir, "3.4", &["--target-storage", "etcd3"]);
    convert_beside_etcdctl("v2 to v3, 100,000 keys", &dir, &ours);
}

pub fn verify() {
    let dir = copy_of(&data::gigabyte(Minor(3, 5)));
    let bytes = |folder| -> u64 {
        let files = std::fs::read_dir(dir.path().join(folder)).unwrap().map(|file| file.unwrap().path());
        files
            .filter(|path| path.extension().is_none_or(|end| end == "wal"))
            .map(|path| path.metadata().unwrap().len())
            .sum()
    };
    let (db_bytes, wal_bytes) = (bytes("member/snap") as f64, bytes("member/wal") as f64);
    let per_gigabyte = |cost: Cost, bytes: f64| Cost { seconds: cost.seconds * 1e9 / bytes, ..cost };
    let ours = || per_gigabyte(measure::command(migrate().arg("verify").arg(dir.path())), db_bytes + wal_bytes);
    let theirs = || {
        let mut status = isolated(program("etcdutl", Minor::NEWEST));
        per_gigabyte(measure::command(status.args(["snapshot", "status"]).arg(db(dir.path()))), db_bytes)
    };
    compare("verify, per GB of db and WAL", &ours, &[("etcdutl snapshot status", &theirs)]);
}
