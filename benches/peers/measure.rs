//! Timing, peak memory, and the lines that report them.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::support::run;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub seconds: f64,
    /// Peak resident memory, or 0 if it was not measured.
    pub megabytes: f64,
}

impl Cost {
    /// One thing after the other.
    pub fn then(self, next: Self) -> Self {
        Self { seconds: self.seconds + next.seconds, megabytes: self.megabytes.max(next.megabytes) }
    }
}

pub fn timed(work: impl FnOnce()) -> Cost {
    let start = Instant::now();
    work();
    Cost { seconds: start.elapsed().as_secs_f64(), megabytes: 0.0 }
}

/// Runs a command, which must succeed, under GNU time.
#[track_caller]
pub fn command(command: &mut Command) -> Cost {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut wrapped = Command::new("time");
    wrapped.args(["-f", "%M", "-o"]).arg(report.path()).arg(command.get_program()).args(command.get_args());
    wrapped.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let cost = timed(|| drop(run(wrapped.stdout(std::process::Stdio::null())).ok()));
    let kilobytes: f64 = std::fs::read_to_string(report.path()).unwrap().trim().parse().unwrap();
    Cost { megabytes: kilobytes / 1000.0, ..cost }
}

/// `BENCH_RUNS`, if it is set.
pub fn runs(default: usize) -> usize {
    std::env::var("BENCH_RUNS").map_or(default, |runs| runs.parse().unwrap())
}

pub type Attempt<'a> = &'a dyn Fn() -> Cost;

/// The median of `BENCH_RUNS` (default 3) runs of each. They take turns, so that a slow minute hits all of them.
pub fn medians(attempts: &[Attempt]) -> Vec<Cost> {
    let rounds: Vec<Vec<_>> = (0..runs(3)).map(|_| attempts.iter().map(|attempt| attempt()).collect()).collect();
    let median = |n: usize| {
        let mut costs: Vec<_> = rounds.iter().map(|round| round[n]).collect();
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        costs[costs.len() / 2]
    };
    (0..attempts.len()).map(median).collect()
}

/// Measures a job beside its peers, and reports it.
pub fn compare(job: &str, ours: Attempt, peers: &[(&str, Attempt)]) {
    let (names, theirs): (Vec<_>, Vec<_>) = peers.iter().copied().unzip();
    let mut costs = medians(&[&[ours], &theirs[..]].concat()).into_iter();
    report(job, costs.next().unwrap(), &names.into_iter().zip(costs).collect::<Vec<_>>());
}

/// The physical limit of a rewrite: `cp` plus fsync.
pub fn copy_and_sync(file: &Path) -> Cost {
    let scratch = crate::data::scratch();
    let copy = scratch.path().join("copy");
    std::io::copy(&mut std::fs::File::open(file).unwrap(), &mut std::io::sink()).unwrap();
    run(&mut Command::new("sync")).ok();
    timed(|| {
        run(Command::new("cp").arg("--reflink=never").arg(file).arg(&copy)).ok();
        std::fs::File::open(&copy).unwrap().sync_all().unwrap();
    })
}

/// Prints our cost, then each peer's with how many times ours it is.
pub fn report(job: &str, ours: Cost, peers: &[(&str, Cost)]) {
    let line = |name: &str, cost: Cost| {
        let memory = if cost.megabytes > 0.0 { format!("{:.0} MB", cost.megabytes) } else { String::new() };
        format!("{name:<58} {:>9.3} s {memory:>8}", cost.seconds)
    };
    println!("{}", line(job, ours));
    for (name, cost) in peers {
        println!("{} {:>8.2}x", line(&format!("    {name}"), *cost), cost.seconds / ours.seconds);
    }
}
