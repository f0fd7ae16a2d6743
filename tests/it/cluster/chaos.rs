//! The simulation's properties on real etcd with mutual TLS, while members and the roller are killed.
//!
//! `CHAOS_SEED` picks other victims and moments. A seed fixes those choices, not the servers' timing.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use etcd_migrate::cluster::driver::find_process;
use etcd_migrate::cluster::rehearse::Load;

use super::harness::{Cluster, kill_member};
use crate::support::eventually;
use crate::support::process::{Daemon, isolated};

struct Chaos<'a> {
    cluster: &'a Cluster,
    dice: fastrand::Rng,
    restarted: Vec<Daemon>,
}

impl Chaos<'_> {
    /// The command line of each member that has a process.
    fn processes(&self) -> Vec<Option<Vec<String>>> {
        let words = |pid| {
            let line = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok().filter(|line| !line.is_empty())?;
            Some(line.split_terminator('\0').map(String::from).collect())
        };
        self.cluster.nodes.iter().map(|node| words(find_process(&node.data_dir)?)).collect()
    }

    /// Read from the kernel, not from what the roller says. Our own victims are back before this is called.
    fn check_invariants(&self) {
        let minor = |words: &Vec<String>| words[0].rsplit('.').nth(1).unwrap().parse::<u64>().unwrap();
        // A scan takes time, in which one member can come back and the next go. Two in a row cannot both be fooled.
        let down = |scan: &[Option<Vec<String>>]| scan.iter().filter(|words| words.is_none()).count();
        let scan = [self.processes(), self.processes()].into_iter().min_by_key(|scan| down(scan)).unwrap();
        assert!(down(&scan) <= 1, "the roller has {} members down at once", down(&scan));
        let minors: Vec<_> = scan.iter().flatten().map(minor).collect();
        assert!(minors.iter().max().unwrap() - minors.iter().min().unwrap() <= 1, "members run {minors:?}");
    }

    /// `kill -9`, and a restart as a supervisor would make it. The roller is paused meanwhile: a supervisor that it
    /// does not know of could otherwise restart the very member that it stops.
    fn crash_a_member(&mut self, roller: nix::unistd::Pid) {
        use nix::sys::signal::{Signal, kill};
        kill(roller, Signal::SIGSTOP).unwrap();
        let journal = std::fs::read_to_string(self.cluster.path("cluster.state/roll.json")).unwrap();
        let victim = self.dice.usize(..self.cluster.nodes.len());
        let node = &self.cluster.nodes[victim];
        if let Some(words) = self.processes().swap_remove(victim) {
            let pid = find_process(&node.data_dir).unwrap_or(roller);
            kill_member(&node.data_dir);
            // The member in flight is left dead: bringing it back is the roller's job.
            if !journal.contains(&format!("\"{}\"", node.name)) {
                let threads = || std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
                eventually("its ports to close", || (threads() <= 1).then_some(()));
                self.restarted.push(Daemon::spawn(isolated(&words[0]).args(&words[1..])));
                eventually("the restart", || find_process(&node.data_dir));
            }
        }
        kill(roller, Signal::SIGCONT).unwrap();
    }

    /// Reruns the roll until it succeeds, striking after a random number of its log lines until `faults` are used up.
    fn roll(&mut self, minor: u64, mut faults: usize) {
        let mut log = String::new();
        for _ in 0..2 * faults + 3 {
            let mut command = self.cluster.command("apply", &["--target-version", &format!("3.{minor}")]);
            let mut roller = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            let pid = nix::unistd::Pid::from_raw(roller.id().cast_signed());
            let mut fuse = self.dice.usize(5..14);
            for line in BufReader::new(roller.stderr.take().unwrap()).lines() {
                log += &(line.unwrap() + "\n");
                self.check_invariants();
                fuse = fuse.saturating_sub(1);
                if fuse == 0 && faults > 0 {
                    (fuse, faults) = (self.dice.usize(2..10), faults - 1);
                    std::thread::sleep(Duration::from_millis(self.dice.u64(..60)));
                    if faults.is_multiple_of(2) { roller.kill().unwrap() } else { self.crash_a_member(pid) }
                }
            }
            if roller.wait().unwrap().success() {
                assert_eq!(faults, 0, "the roll ended before every fault had struck:\n{log}");
                return self.cluster.assert_runs(minor);
            }
        }
        panic!("the roll to 3.{minor} did not finish although the faults stopped:\n{log}");
    }
}

/// Each leg is a minor to roll to and a number of faults.
fn roll_under_chaos(size: usize, first: u64, flags: &[&str], legs: &[(u64, usize)]) {
    let seed = std::env::var("CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
    eprintln!("CHAOS_SEED={seed}");
    let cluster = Cluster::start(size, first, true, flags);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let load = runtime.block_on(Load::start(cluster.connection())).unwrap();
    let mut chaos = Chaos { cluster: &cluster, dice: fastrand::Rng::with_seed(seed), restarted: Vec::new() };
    legs.iter().for_each(|&(minor, faults)| chaos.roll(minor, faults));
    let audit = runtime.block_on(load.finish(Duration::from_secs(120)));
    assert!(audit.acknowledged > 50);
    for finding in [audit.writes, audit.watch, audit.hashes] {
        eprintln!("{}", finding.unwrap());
    }
}

#[test]
fn three_members_go_from_3_4_to_3_7_and_back_to_3_5_through_kills() {
    roll_under_chaos(3, 4, &["--experimental-initial-corrupt-check=false", "--logger=zap"], &[(7, 4), (5, 3)]);
}

#[test]
fn five_members_make_one_hop_through_kills() {
    roll_under_chaos(5, 5, &[], &[(6, 3)]);
}
