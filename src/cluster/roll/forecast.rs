//! The actions that a roll takes if nothing goes wrong: the real decision, run on a cluster that always obeys.

use super::{Action, Goal, Observation, Report, Roll};
use crate::version::Feature;

/// Ends with [`Action::Done`], or with the [`Action::Halt`] that would end the roll.
pub fn forecast(goal: &Goal, seen: &Observation) -> Vec<Action> {
    let mut seen = Observation { overdue: true, ..seen.clone() };
    let mut roll = Roll::default();
    let mut stopped = None;
    let mut actions = Vec::new();
    loop {
        settle_versions(&mut seen);
        let action = roll.decide(goal, &seen);
        actions.push(action);
        match action {
            Action::Done | Action::Halt(_) => return actions,
            Action::MoveLeader { to, .. } => each(&mut seen, |report| report.leader = Some(to)),
            Action::EnableDowngrade(minor) => each(&mut seen, |report| report.downgrade_to = Some(minor)),
            Action::CancelDowngrade => each(&mut seen, |report| report.downgrade_to = None),
            Action::Stop(flight) => stopped = seen.members[flight.member].report.take(),
            Action::Switch { to, .. } => stopped = stopped.map(|report| Report { version: to, ..report }),
            Action::Start { member } => seen.members[member].report = stopped.take(),
            _ => {}
        }
        roll.begin(action);
        roll.succeeded(action, &seen);
    }
}

fn each(seen: &mut Observation, change: impl FnMut(&mut Report)) {
    seen.members.iter_mut().filter_map(|member| member.report.as_mut()).for_each(change);
}

/// What the leader does by itself once every member answers.
fn settle_versions(seen: &mut Observation) {
    if seen.members.iter().any(|member| member.report.is_none()) {
        return;
    }
    let downgrade_to = seen.reports().find_map(|(_, report)| report.downgrade_to);
    let version = downgrade_to.or(seen.reports().map(|(_, report)| report.version.minor).min());
    each(seen, |report| {
        report.cluster_version = version;
        report.storage_version = version.filter(|_| report.version.minor.has(Feature::StorageVersion));
    });
}
