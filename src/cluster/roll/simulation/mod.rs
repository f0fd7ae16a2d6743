//! Runs the real decision against a simulated cluster under random faults.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override the number of cases and the seed.

mod operator;
mod world;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use self::operator::{Bug, Case, Fault, Hook, simulate};
use super::decide::{GATES, alarm_gate, catch_up_gate, quorum_gate};
use super::{Binary, Facts};
use crate::version::Minor;

fn fault() -> impl Strategy<Value = Fault> {
    (0..13u8, 0..7usize, 1..40u8).prop_map(|(kind, member, ticks)| {
        let hook = [Hook::Stop, Hook::Repair, Hook::Switch, Hook::Start][usize::from(ticks % 4)];
        match kind {
            0 | 1 => Fault::Crash(member, ticks),
            2 => Fault::Partition(member, ticks),
            3 => Fault::Unreachable(member, ticks),
            4 => Fault::Lag(member, ticks),
            5 => Fault::Election,
            6 => Fault::HookFails { hook, after_working: member % 2 == 0 },
            7 => Fault::HookLies(hook),
            8 => Fault::SlowStop,
            9 => Fault::TurnBack,
            _ => Fault::KillRoller { after_working: member % 2 == 0 },
        }
    })
}

fn case() -> impl Strategy<Value = Case> {
    let binary = |(minor, patch)| Binary { minor: Minor(3, minor), patch };
    // Half of the pairs lie among the minors that can also roll down.
    let pair = prop_oneof![(0..=7u64, 0..=7u64), (5..=7u64, 5..=7u64)];
    let faults = prop::collection::vec((0..16u8, fault()), 0..12);
    (1..=7usize, 0..3usize, pair, 0..3usize, any::<u8>(), any::<u8>(), faults).prop_map(
        move |(size, learners, (from, to), patch, repairable, dice, faults)| {
            let learners = if from < 4 || to < 4 { 0 } else { learners.min(size - 1) };
            Case {
                voters: size - learners,
                learners,
                from: binary((from, [5, 20, 40][patch])),
                to: binary((to, 40)),
                route_patch: if dice % 8 == 1 { 5 } else { 40 },
                repairable,
                allow_downtime: dice % 16 != 2,
                facts: Facts { auth_enabled: dice % 8 == 3, v2_data: dice % 8 == 4 && from < 6 },
                faults,
            }
        },
    )
}

#[expect(clippy::result_large_err, reason = "proptest's own type")]
fn search(cases: u32, bug: Bug) -> Result<(), TestError<Case>> {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    TestRunner::new(config).run(&case(), |case| simulate(&case, bug).map_err(TestCaseError::fail))
}

#[test]
fn a_roll_keeps_quorum_and_data_under_faults_and_finishes_once_they_stop() {
    if let Err(failure) = search(10_000, Bug { gates: &GATES, skips_prerequisites: false }) {
        panic!("{failure}");
    }
}

#[track_caller]
fn assert_caught(bug: Bug, violation: &str) {
    match search(10_000, bug) {
        Err(TestError::Fail(reason, _)) => assert!(reason.message().contains(violation), "{reason}"),
        other => panic!("the planted bug was not caught: {other:?}"),
    }
}

#[test]
fn dropping_the_quorum_gate_is_caught() {
    assert_caught(Bug { gates: &[catch_up_gate, alarm_gate], skips_prerequisites: false }, "cost quorum");
}

#[test]
fn dropping_the_catch_up_wait_is_caught() {
    assert_caught(Bug { gates: &[quorum_gate, alarm_gate], skips_prerequisites: false }, "cost quorum");
}

#[test]
fn dropping_the_prerequisites_is_caught() {
    assert_caught(Bug { gates: &GATES, skips_prerequisites: true }, "data lost");
}
