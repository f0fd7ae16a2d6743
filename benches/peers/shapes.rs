//! Every offline command on data of unusual shapes. `BENCH_SHAPES=tiny,leases` picks some; `BENCH_COLD=1` empties the
//! page cache of the input before each command.

use std::path::{Path, PathBuf};
use std::process::Command;

use etcd_client::PutOptions;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::data::{self, concurrently, copy_of, db, key, put_keys, value, written_by};
use crate::measure::{self, Attempt, Cost, compare, timed};
use crate::migration::{convert_beside_etcdctl, migrate_in_place, save_from_server, start_each};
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
    let out = data::scratch();
    settle(dir);
    work(&out.path().join("out"))
}

fn changing(dir: &Path, work: impl Fn(&Path) -> Cost) -> Cost {
    let copy = copy_of(dir);
    settle(copy.path());
    work(copy.path())
}

fn etcdutl() -> Command {
    isolated(program("etcdutl", Minor::NEWEST))
}

fn v3_shape(name: &str, dir: &Path) {
    let job = |job: &str| format!("{name}: {job}");
    let beside_etcdutl = |what: &str, ours: Attempt, peer: &str, theirs: Attempt| {
        // etcdutl does not see what is only in the WAL, so there it is no peer.
        compare(&job(what), ours, (name != "wal-tail").then_some((peer, theirs)).as_slice());
    };
    let ours = |arguments: &[&str]| {
        reading(dir, |_| measure::command(migrate().arg(arguments[0]).arg(dir).args(&arguments[1..])))
    };

    let copy = |out: &Path| {
        timed(|| {
            let from = if name == "wal-tail" { dir.join("member/wal") } else { db(dir) };
            run(Command::new("cp").args(["-r", "--reflink=never"]).arg(from).arg(out)).ok();
            run(Command::new("sync").arg("-f").arg(out)).ok();
        })
    };
    compare(
        &job("3.5 to 3.7"),
        &|| changing(dir, |dir| migrate_in_place(dir, "3.7", &[])),
        &[("starting 3.6", &|| changing(dir, |dir| start_each(dir, 6..=6))), ("cp + fsync", &|| reading(dir, copy))],
    );

    let compact = || changing(dir, |dir| measure::command(migrate().args(["compact", "--data-dir"]).arg(dir)));
    let defrag = || changing(dir, |dir| measure::command(etcdutl().args(["defrag", "--data-dir"]).arg(dir)));
    beside_etcdutl("compact", &compact, "etcdutl defrag", &defrag);

    // etcdutl opens a db for writing even to read it.
    let status = || changing(dir, |dir| measure::command(etcdutl().args(["snapshot", "status"]).arg(db(dir))));
    beside_etcdutl("verify", &|| ours(&["verify"]), "etcdutl snapshot status", &status);
    let hash = || changing(dir, |dir| measure::command(etcdutl().arg("hashkv").arg(db(dir))));
    beside_etcdutl("inspect, with the hash", &|| ours(&["inspect"]), "etcdutl hashkv", &hash);
    compare(&job("get"), &|| ours(&["get", &key(0)]), &[]);
    compare(&job("analyze"), &|| ours(&["analyze"]), &[]);
    compare(&job("diff with itself"), &|| ours(&["diff", dir.to_str().unwrap()]), &[]);

    let save = |to: &Path| measure::command(migrate().args(["snapshot", "save"]).arg(to).arg("--data-dir").arg(dir));
    compare(&job("snapshot save"), &|| reading(dir, save), &[]);
    restore_beside_etcdutl(&job("restore our snapshot, warm"), save);
    if name == "1gb" {
        // A server's has its free and part-filled pages too, which makes it half as large again.
        restore_beside_etcdutl(&job("restore etcd's snapshot, warm"), |to| save_from_server(dir, WRITER, to));
    }
}

fn restore_beside_etcdutl(job: &str, save: impl Fn(&Path) -> Cost) {
    let saved = data::scratch();
    let snapshot = saved.path().join("snapshot");
    save(&snapshot);
    let restore = |mut tool: Command| {
        let out = data::scratch();
        run(&mut Command::new("sync")).ok();
        measure::command(
            tool.args(["snapshot", "restore"]).arg(&snapshot).arg("--data-dir").arg(out.path().join("out")),
        )
    };
    compare(job, &|| restore(migrate()), &[("etcdutl snapshot restore", &|| restore(etcdutl()))]);
}

pub fn run_all() {
    let wanted =
        |name: &str| std::env::var("BENCH_SHAPES").map_or(true, |names| names.split(',').any(|one| one == name));
    for (name, make) in SHAPES.iter().filter(|(name, _)| wanted(name)) {
        v3_shape(name, &make(name));
    }
    if wanted("v2-keys") {
        let dir = data::v2_keys("v2-million", 1_000_000, 100);
        let ours = || changing(&dir, |dir| migrate_in_place(dir, "3.4", &["--target-storage", "etcd3"]));
        convert_beside_etcdctl("v2-keys: v2 to v3, a million keys", &dir, &ours);
    }
}
