//! Every offline command on data of unusual shapes. `BENCH_SHAPES=tiny,leases` picks some; `BENCH_COLD=1` empties the
//! page cache of the input before each command.

use std::path::{Path, PathBuf};
use std::process::Command;

use etcd_client::PutOptions;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::data::{self, concurrently, copy_of, db, key, put_keys, value, written_by};
use crate::measure::{self, Cost, median, report, timed};
use crate::migration::{convert_beside_etcdctl, migrate_in_place, start_each};
use crate::support::etcd::program;
use crate::support::process::isolated;
use crate::support::{Minor, migrate, run};

const WRITER: Minor = Minor(3, 5);
const FAST: &[&str] = &["--unsafe-no-fsync", "--max-txn-ops=1000"];

type Shape = (&'static str, fn(&str) -> PathBuf);

const SHAPES: &[Shape] = &[
    ("tiny", |name| written_by(WRITER, name, FAST, |etcd| put_keys(etcd, 100, 1000, 1))),
    ("1gb", |_| data::gigabyte(WRITER)),
    ("8gb", |name| {
        written_by(WRITER, name, &[FAST, &["--snapshot-count=1000"]].concat(), |etcd| {
            put_keys(etcd, 2_000_000, 2600, 50)
        })
    }),
    ("small-keys", |name| {
        written_by(WRITER, name, &[FAST, &["--snapshot-count=1000"]].concat(), |etcd| {
            put_keys(etcd, 5_000_000, 100, 500)
        })
    }),
    ("large-values", |name| {
        written_by(WRITER, name, &[FAST, &["--snapshot-count=100"]].concat(), |etcd| put_keys(etcd, 1000, 1 << 20, 1))
    }),
    ("one-key", |name| {
        written_by(WRITER, name, FAST, |etcd| {
            concurrently(etcd, 1_000_000, |mut client, n| async move {
                drop(client.put(key(0), value(n, 100), None).await.unwrap())
            });
        })
    }),
    ("leases", |name| {
        written_by(WRITER, name, FAST, |etcd| {
            concurrently(etcd, 100_000, |mut client, n| async move {
                let lease = client.lease_grant(99_999_999, None).await.unwrap().id();
                client.put(key(n), value(n, 300), Some(PutOptions::new().with_lease(lease))).await.unwrap();
            });
        })
    }),
    // With the db from before the writes, all of them have to be replayed.
    ("wal-tail", |name| {
        let first = data::scratch();
        let dir = written_by(WRITER, name, &[FAST, &["--snapshot-count=99999999"]].concat(), |etcd| {
            etcd.etcdctl(&["defrag"]).ok();
            std::fs::copy(db(&etcd.node.data_dir), first.path().join("db")).unwrap();
            concurrently(etcd, 1_000_000, |mut client, n| async move {
                drop(client.put(key(n % 50_000), value(n, 520), None).await.unwrap())
            });
        });
        if first.path().join("db").exists() {
            std::fs::rename(first.path().join("db"), db(&dir)).unwrap();
        }
        dir
    }),
];

/// Brings the files into the state of the page cache that is being measured.
fn settle(dir: &Path) {
    run(&mut Command::new("sync")).ok();
    let files = ["member/snap", "member/wal"].map(|folder| std::fs::read_dir(dir.join(folder)).unwrap());
    for mut file in files.into_iter().flatten().map(|entry| std::fs::File::open(entry.unwrap().path()).unwrap()) {
        match std::env::var_os("BENCH_COLD") {
            Some(_) => posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap(),
            None => drop(std::io::copy(&mut file, &mut std::io::sink()).unwrap()),
        }
    }
}

/// For a command that leaves its input alone.
fn reading(dir: &Path, work: impl Fn(&Path) -> Cost) -> Cost {
    median(|| {
        let out = data::scratch();
        settle(dir);
        work(&out.path().join("out"))
    })
}

fn changing(dir: &Path, work: impl Fn(&Path) -> Cost) -> Cost {
    median(|| {
        let copy = copy_of(dir);
        settle(copy.path());
        work(copy.path())
    })
}

fn v3_shape(name: &str, dir: &Path) {
    let etcdutl = || isolated(program("etcdutl", Minor::NEWEST));
    let ours = |arguments: &[&str]| {
        reading(dir, |_| measure::command(migrate().arg(arguments[0]).arg(dir).args(&arguments[1..])))
    };
    let job = |job: &str| format!("{name}: {job}");
    // etcdutl does not see what is only in the WAL, so there it is no peer.
    let on_db =
        |peer: &'static str, cost: &dyn Fn() -> Cost| Vec::from_iter((name != "wal-tail").then(|| (peer, cost())));

    let copy = reading(dir, |out| {
        timed(|| {
            let from = if name == "wal-tail" { dir.join("member/wal") } else { db(dir) };
            run(Command::new("cp").args(["-r", "--reflink=never"]).arg(from).arg(out)).ok();
            run(Command::new("sync").arg("-f").arg(out)).ok();
        })
    });
    let peers = [("starting 3.6", changing(dir, |dir| start_each(dir, 6..=6))), ("cp + fsync", copy)];
    report(&job("3.5 to 3.7"), changing(dir, |dir| migrate_in_place(dir, "3.7", &[])), &peers);

    let compact = changing(dir, |dir| measure::command(migrate().args(["compact", "--data-dir"]).arg(dir)));
    let defrag = || changing(dir, |dir| measure::command(etcdutl().args(["defrag", "--data-dir"]).arg(dir)));
    report(&job("compact"), compact, &on_db("etcdutl defrag", &defrag));

    // etcdutl opens a db for writing even to read it.
    let status = || changing(dir, |dir| measure::command(etcdutl().args(["snapshot", "status"]).arg(db(dir))));
    report(&job("verify"), ours(&["verify"]), &on_db("etcdutl snapshot status", &status));
    let hash = || changing(dir, |dir| measure::command(etcdutl().arg("hashkv").arg(db(dir))));
    report(&job("inspect, with the hash"), ours(&["inspect"]), &on_db("etcdutl hashkv", &hash));
    report(&job("get"), ours(&["get", &key(0)]), &[]);
    report(&job("analyze"), ours(&["analyze"]), &[]);
    report(&job("diff with itself"), ours(&["diff", dir.to_str().unwrap()]), &[]);

    let saved = data::scratch();
    let snapshot = saved.path().join("snapshot");
    let save = |to: &Path| measure::command(migrate().args(["snapshot", "save"]).arg(to).arg("--data-dir").arg(dir));
    report(&job("snapshot save"), reading(dir, save), &[]);
    save(&snapshot);
    let restore = |tool: &dyn Fn() -> Command| {
        median(|| {
            measure::command(
                tool()
                    .args(["snapshot", "restore"])
                    .arg(&snapshot)
                    .arg("--data-dir")
                    .arg(data::scratch().path().join("out")),
            )
        })
    };
    report(&job("snapshot restore, warm"), restore(&migrate), &[("etcdutl snapshot restore", restore(&etcdutl))]);
}

pub fn run_all() {
    let wanted =
        |name: &str| std::env::var("BENCH_SHAPES").map_or(true, |names| names.split(',').any(|one| one == name));
    for (name, make) in SHAPES.iter().filter(|(name, _)| wanted(name)) {
        v3_shape(name, &make(name));
    }
    if wanted("v2-keys") {
        let dir = data::v2_keys("v2-million", 1_000_000, 100);
        let ours = changing(&dir, |dir| migrate_in_place(dir, "3.4", &["--target-storage", "etcd3"]));
        convert_beside_etcdctl("v2-keys: v2 to v3, a million keys", &dir, ours);
    }
}
