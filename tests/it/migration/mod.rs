//! Upgrades, rollbacks and conversions, judged by real servers.

mod command_line;
mod content;
mod conversion;
mod crash;
mod damage;
mod files;
mod fixtures;
mod kubernetes;
mod matrix;
mod members;
mod plans;
mod replay;
mod undo;
mod workload;

use std::path::Path;

use proptest::test_runner::{Config, RngSeed};

use crate::support::{Fixture, Minor, Run, etcd, migrate, run};

const WAL: &str = "member/wal/0000000000000000-0000000000000000.wal";

/// The installed etcd of a minor, as a target version.
fn version(minor: Minor) -> String {
    etcd::find("etcd", minor).map_or(minor.stored(), |(version, _)| version.to_string())
}

/// `migrate COMMAND --data-dir DIR FLAGS...`
#[track_caller]
fn on_dir(command: &str, dir: &Path, flags: &[&str]) -> Run {
    run(migrate().arg(command).arg("--data-dir").arg(dir).args(flags))
}

#[track_caller]
fn verify(path: &Path) -> Run {
    run(migrate().arg("verify").arg(path))
}

fn recorded(dir: &Path) -> String {
    std::fs::read_to_string(dir.join("version.txt")).unwrap()
}

#[track_caller]
fn copy(from: &Path, to: &Path) {
    run(std::process::Command::new("cp").args(["-a", "--sparse=always"]).arg(from).arg(to)).ok();
}

/// A fixture without the 64 MB of zeros in its WAL files, for tests that read them many times.
fn small(name: &str) -> Fixture {
    let fixture = Fixture::new(name);
    for entry in std::fs::read_dir(fixture.path.join("member/wal")).unwrap() {
        let path = entry.unwrap().path();
        let bytes = std::fs::read(&path).unwrap();
        let used = bytes.chunks(4096).rposition(|block| *block != [0; 4096][..block.len()]).map_or(0, |last| last + 2);
        std::fs::write(path, &bytes[..bytes.len().min(used * 4096)]).unwrap();
    }
    fixture
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` give a longer or another run.
fn seeded(cases: u32) -> Config {
    let set = |name| std::env::var_os(name).is_some();
    let default = Config::default();
    Config {
        cases: if set("PROPTEST_CASES") { default.cases } else { cases },
        rng_seed: if set("PROPTEST_RNG_SEED") { default.rng_seed } else { RngSeed::Fixed(1) },
        max_shrink_iters: 0,
        failure_persistence: None,
        ..default
    }
}
