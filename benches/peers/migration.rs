//! Upgrade, rollback, conversion and verification, beside the ways in which they are done without `migrate`.

use std::path::Path;

use crate::data::{self, QUOTA, copy_of, db};
use crate::measure::{self, Cost, copy_and_sync, median, report, timed};
use crate::support::etcd::program;
use crate::support::process::isolated;
use crate::support::{Etcd, Minor, Node, block_on, migrate};

pub fn migrate_in_place(dir: &Path, target: &str, flags: &[&str]) -> Cost {
    measure::command(migrate().arg("--data-dir").arg(dir).args(["--target-version", target]).args(flags))
}

fn migrate_copy(dir: &Path, target: &str, flags: &[&str]) -> Cost {
    median(|| migrate_in_place(copy_of(dir).path(), target, flags))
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
    let ours = migrate_copy(&dir, "3.7", &[]);
    let theirs = median(|| start_each(copy_of(&dir).path(), 3..=6));
    report(
        "3.2 to 3.7, 1 GB",
        ours,
        &[("starting 3.3, 3.4, 3.5 and 3.6", theirs), ("cp + fsync", copy_and_sync(&db(&dir)))],
    );

    let done = copy_of(&dir);
    migrate_in_place(done.path(), "3.7", &[]);
    report("nothing to do, 1 GB", median(|| migrate_in_place(done.path(), "3.7", &[])), &[]);
}

pub fn rollback() {
    let dir = data::gigabyte(Minor(3, 5));
    let ours = migrate_copy(&dir, "3.4", &[]);
    let theirs = median(|| {
        let (copy, out) = (copy_of(&dir), data::scratch());
        let snapshot = out.path().join("snapshot");
        let saved = with_server(copy.path(), Minor(3, 5), |etcd| {
            etcd.etcdctl(&["snapshot", "save", snapshot.to_str().unwrap()]).ok();
        });
        let mut restore = isolated(program("etcdctl", Minor(3, 4)));
        saved.then(measure::command(
            restore.args(["snapshot", "restore"]).arg(&snapshot).arg("--data-dir").arg(out.path().join("data")),
        ))
    });
    report(
        "3.5 to 3.4, 1 GB",
        ours,
        &[("start, snapshot save, stop, restore", theirs), ("cp + fsync", copy_and_sync(&db(&dir)))],
    );
}

pub fn convert_beside_etcdctl(job: &str, dir: &Path, ours: Cost) {
    let theirs = median(|| {
        let copy = copy_of(dir);
        measure::command(isolated(program("etcdctl", Minor(3, 4))).args(["migrate", "--data-dir"]).arg(copy.path()))
    });
    report(job, ours, &[("etcdctl migrate 3.4", theirs)]);
}

pub fn convert() {
    let dir = data::v2_keys("v2-100k", 100_000, 900);
    convert_beside_etcdctl("v2 to v3, 100,000 keys", &dir, migrate_copy(&dir, "3.4", &["--target-storage", "etcd3"]));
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
    let ours = median(|| measure::command(migrate().arg("verify").arg(dir.path())));
    let theirs = median(|| {
        measure::command(isolated(program("etcdutl", Minor::NEWEST)).args(["snapshot", "status"]).arg(db(dir.path())))
    });
    report(
        "verify, per GB of db and WAL",
        per_gigabyte(ours, db_bytes + wal_bytes),
        &[("etcdutl snapshot status", per_gigabyte(theirs, db_bytes))],
    );
}
