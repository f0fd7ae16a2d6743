//! The next action, and what its outcome changes.

use super::flight::Phase;
use super::{Action, Binary, Flight, Goal, Observation, Reason, Report};
use crate::version::{Feature, Minor};

/// A condition that must hold before a member is stopped or anything else is changed.
pub(super) type Gate = fn(&Observation) -> Option<Reason>;

pub(super) const GATES: [Gate; 3] = [quorum_gate, catch_up_gate, alarm_gate];

/// Every member is up and follows one leader, so that any one of three or more voters can be spared.
pub(super) fn quorum_gate(seen: &Observation) -> Option<Reason> {
    if let Some(member) = seen.members.iter().position(|member| member.report.is_none()) {
        return Some(Reason::Silent(member));
    }
    let Some(leader) = seen.leader() else { return Some(Reason::NoLeader) };
    seen.reports().find(|(_, report)| report.leader != Some(leader)).map(|(member, _)| Reason::OtherLeader(member))
}

/// A member that is behind counts for the quorum, but nothing commits through it until it has caught up.
pub(super) fn catch_up_gate(seen: &Observation) -> Option<Reason> {
    seen.reports().find(|(member, _)| !seen.has_caught_up(*member)).map(|(member, _)| Reason::Behind(member))
}

pub(super) fn alarm_gate(seen: &Observation) -> Option<Reason> {
    seen.reports().find(|(_, report)| report.alarmed).map(|(member, _)| Reason::Alarm(member))
}

/// Why the cluster is not healthy, if it is not.
pub fn health(seen: &Observation) -> Option<Reason> {
    GATES.iter().find_map(|gate| gate(seen))
}

/// What one run has done so far. Only the flight outlives it: all else is safe to do again.
#[derive(Clone, Debug, Default)]
pub struct Roll {
    pub flight: Option<Flight>,
    /// Ends the run, as soon as the member in flight is back or beyond our help.
    failure: Option<Reason>,
    stranded: bool,
    checked: bool,
    locked: bool,
    backed_up: bool,
    /// The cluster version at the last comparison, and whether a member has moved since.
    compared_at: Option<Minor>,
    moved: bool,
    steps_run_at: Option<Minor>,
    rekeyed: bool,
}

impl Roll {
    /// A new run, with the flight that an earlier one left behind.
    pub fn resume(flight: Option<Flight>) -> Self {
        Self { flight: flight.map(Flight::resumed), ..Self::default() }
    }

    pub fn decide(&self, goal: &Goal, seen: &Observation) -> Action {
        self.decide_behind(&GATES, goal, seen)
    }

    pub(super) fn decide_behind(&self, gates: &[Gate], goal: &Goal, seen: &Observation) -> Action {
        let action = match (self.flight, self.failure) {
            (None, Some(failure)) => Action::Halt(failure),
            (Some(_), Some(failure)) if self.stranded => Action::Halt(failure),
            (Some(flight), _) => flight.next(goal, seen),
            (None, None) => match gates.iter().find_map(|gate| gate(seen)) {
                Some(reason) => Action::Wait(reason),
                None => self.advance(goal, seen),
            },
        };
        match action {
            Action::Wait(reason) if seen.overdue => Action::Halt(reason),
            _ => action,
        }
    }

    /// The next action on a healthy cluster.
    fn advance(&self, goal: &Goal, seen: &Observation) -> Action {
        let Some(&Report { cluster_version: Some(version), downgrade_to, .. }) = seen.freshest() else {
            return Action::Wait(Reason::NoClusterVersion);
        };
        let lowest = seen.reports().map(|(_, report)| report.version.minor).min().unwrap_or(version);
        let downgrade_to = downgrade_to.or_else(|| seen.reports().find_map(|(_, report)| report.downgrade_to));
        if downgrade_to.is_some_and(|low| low < goal.target.minor) && self.checked {
            return self.guarded(Action::CancelDowngrade);
        }
        // The leader is about to move the cluster version. An old binary started now could be overtaken by it.
        let due = downgrade_to.unwrap_or(lowest);
        if seen.reports().any(|(_, report)| report.cluster_version != Some(due)) && (self.checked || due > version) {
            return Action::Wait(Reason::ClusterVersion(due));
        }
        if !self.checked {
            return Action::CheckPrerequisites;
        }
        let is_uniform = seen.reports().all(|(_, report)| report.version.minor == version);
        let course = self.course(goal, seen, version, is_uniform, downgrade_to.is_some());
        let ends_a_hop = is_uniform && (self.compared_at != Some(version) || course == Action::Done);
        if self.compared_at.is_none() || self.moved && ends_a_hop {
            return Action::CompareHashes;
        }
        self.guarded(course)
    }

    fn guarded(&self, action: Action) -> Action {
        match action {
            _ if action.changes_cluster() && !self.locked => Action::Lock,
            _ if action.changes_cluster() && !self.backed_up => Action::Backup,
            _ => action,
        }
    }

    /// The next change, given that every member agrees on the cluster `version` and runs it or the minor above.
    fn course(&self, goal: &Goal, seen: &Observation, version: Minor, is_uniform: bool, downgrading: bool) -> Action {
        let target = goal.target.minor;
        let steps_are_due = goal.site_steps && self.steps_run_at != Some(version);
        if !is_uniform && target <= version {
            let unready = seen.reports().find(|(_, r)| r.version.minor > version && r.storage_version > Some(version));
            if let Some((member, _)) = unready {
                return Action::Wait(Reason::StorageVersion(member, version));
            }
            let peers_run = seen.reports().map(|(_, report)| report.version).find(|binary| binary.minor == version);
            return replace(goal, seen, goal.binary(version).or(peers_run), version, |_, runs| runs.minor > version);
        }
        if downgrading {
            // The leader would end it too, but only at its next periodic check.
            return Action::CancelDowngrade;
        }
        if target < version {
            let below = version.previous().expect("the target is below it");
            return if steps_are_due {
                Action::RevertSteps { leaving: version }
            } else {
                Action::EnableDowngrade(below)
            };
        }
        if target == version {
            return match replace(goal, seen, Some(goal.target), target, |_, runs| runs != goal.target) {
                Action::Done if steps_are_due => Action::ApplySteps { reached: version },
                Action::Done if goal.rekey && !self.rekeyed => Action::Rekey,
                action => action,
            };
        }
        if steps_are_due && is_uniform {
            return Action::ApplySteps { reached: version };
        }
        let above = version.next().expect("the target is above it");
        let needs_patch = |member, runs: Binary| runs.minor == version && !goal.may_leave(member, runs, above);
        let patch = goal.binary(version).filter(|binary| binary.patch >= above.lowest_prior_patch());
        match replace(goal, seen, patch, version, needs_patch) {
            Action::Done => replace(goal, seen, goal.binary(above), above, |_, runs| runs.minor == version),
            action => action,
        }
    }

    /// Call before the action is carried out, and put the flight on disk.
    pub fn begin(&mut self, action: Action) {
        match (action, &mut self.flight) {
            (Action::Stop(flight), _) => self.flight = Some(flight),
            (Action::Repair { .. }, Some(flight)) => (flight.phase, flight.installed) = (Phase::Repairing, None),
            (Action::Switch { .. }, Some(flight)) => (flight.phase, flight.installed) = (Phase::Repaired, None),
            _ => {}
        }
    }

    /// Call once the action has succeeded.
    pub fn succeeded(&mut self, action: Action, seen: &Observation) {
        match (action, &mut self.flight) {
            (Action::CheckPrerequisites, _) => self.checked = true,
            (Action::CompareHashes, _) => (self.compared_at, self.moved) = (seen.cluster_version(), false),
            (Action::Lock, _) => self.locked = true,
            (Action::Backup, _) => self.backed_up = true,
            (Action::ApplySteps { reached: at } | Action::RevertSteps { leaving: at }, _) => {
                self.steps_run_at = Some(at);
            }
            (Action::Rekey, _) => self.rekeyed = true,
            (Action::Stop(_), Some(flight)) => flight.phase = Phase::Stopped,
            (Action::Repair { .. }, Some(flight)) => flight.phase = Phase::Repaired,
            (Action::Switch { to, .. }, Some(flight)) => (flight.phase, flight.installed) = (Phase::Ready, Some(to)),
            (Action::Start { .. }, Some(flight)) => flight.phase = Phase::Started,
            (Action::Land { .. }, _) => (self.flight, self.moved) = (None, true),
            (Action::GiveUp(reason), _) => self.turn_back(reason),
            _ => {}
        }
    }

    /// Call when the driver could not stop, repair, switch or start the member in flight.
    pub fn driver_failed(&mut self, action: Action) {
        match (action, &mut self.flight) {
            // On the way back a repair only finishes an interrupted one. Its failure must not keep the member down.
            (Action::Repair { .. }, Some(flight)) if flight.undoing => flight.phase = Phase::Repaired,
            (_, Some(flight)) => {
                let member = flight.member;
                self.turn_back(Reason::DriverFailed(member));
            }
            (_, None) => {}
        }
    }

    fn turn_back(&mut self, reason: Reason) {
        let flight = self.flight.as_mut().expect("only a member in flight can fail");
        let untouched = flight.installed == Some(flight.from) && !flight.undoing;
        if untouched && matches!(flight.phase, Phase::Stopping | Phase::Stopped) {
            flight.phase = Phase::Ready;
        } else {
            // If the way back fails too, this run ends, and the next tries the new version again: the member may
            // have raised the cluster version before it fell silent.
            self.stranded = flight.undoing && self.failure.is_some();
            *flight = Flight { undoing: !flight.undoing, ..flight.lost() };
        }
        self.failure.get_or_insert(reason);
    }
}

/// Moves the next of the `pending` members to `to`: learners, then followers, then the leader once it has handed over.
fn replace(
    goal: &Goal,
    seen: &Observation,
    to: Option<Binary>,
    minor: Minor,
    pending: impl Fn(usize, Binary) -> bool,
) -> Action {
    let leader = seen.leader();
    let next = seen
        .reports()
        .filter(|(member, report)| pending(*member, report.version))
        .min_by_key(|(member, _)| (Some(*member) == leader, !seen.members[*member].learner));
    let Some((member, report)) = next else { return Action::Done };
    let Some(to) = to else { return Action::Halt(Reason::NoBinary(minor)) };
    // Before 3.3 there is no such call, and a leader hands over as it stops.
    if Some(member) == leader
        && report.version.minor.has(Feature::HashKvAndMoveLeader)
        && let Some((heir, _)) = seen.reports().find(|(other, _)| *other != member && !seen.members[*other].learner)
    {
        return Action::MoveLeader { from: member, to: heir };
    }
    Action::Stop(Flight::begin(goal, member, report.version, to))
}
