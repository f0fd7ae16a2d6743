//! The one member that is out of service, from its stop until it has caught up again.
//!
//! This is all that a roll keeps on disk. A silent member looks the same whether we stopped it or it crashed, and
//! only in the first case may we start it.

use serde::{Deserialize, Serialize};

use super::{Action, Binary, Goal, Observation, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Phase {
    /// The stop was asked for, and may or may not have happened.
    Stopping,
    Stopped,
    Repairing,
    Repaired,
    /// Only the start is left.
    Ready,
    Started,
    /// Nothing can be assumed: it is stopped, switched and started anew.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flight {
    /// Kept on disk by name, since the cluster file's order may change.
    #[serde(skip)]
    pub member: usize,
    pub from: Binary,
    pub to: Binary,
    pub(super) repair: bool,
    pub(super) phase: Phase,
    /// What a start would run. Unknown while a repair or a switch is under way.
    pub(super) installed: Option<Binary>,
    /// The new version failed, and the old one is being put back.
    pub(super) undoing: bool,
}

impl Flight {
    pub(super) fn begin(goal: &Goal, member: usize, from: Binary, to: Binary) -> Self {
        let repair = goal.seats[member].repairable && to.minor > from.minor && to.minor.lowest_prior_patch() > 0;
        Self { member, from, to, repair, phase: Phase::Stopping, installed: Some(from), undoing: false }
    }

    /// As a new run takes it over. The gates that allowed the stop are stale by now, so a member that has not been
    /// touched is started as it is, and stopped again in its turn.
    pub(super) fn resumed(self) -> Self {
        let phase = match self.phase {
            Phase::Stopping | Phase::Stopped if self.installed == Some(self.from) && !self.undoing => Phase::Ready,
            Phase::Stopping | Phase::Stopped => return self.lost(),
            Phase::Started => Phase::Ready,
            phase => phase,
        };
        Self { phase, ..self }
    }

    /// Only a member that was started last may still turn up by itself. After a stop, its answers prove nothing:
    /// the stop may yet take effect.
    pub(super) fn lost(self) -> Self {
        Self { phase: Phase::Lost, installed: self.installed.filter(|_| self.phase == Phase::Started), ..self }
    }

    pub(super) fn next(self, goal: &Goal, seen: &Observation) -> Action {
        let member = self.member;
        let report = seen.members[member].report;
        // A binary below the cluster version exits as soon as it learns of it, and only the leader is sure to know.
        let can_stay =
            |version: Binary| Some(version) == self.installed && Some(version.minor) >= seen.cluster_version();
        let is_back = report.is_some_and(|report| can_stay(report.version))
            && seen.has_caught_up(member)
            && seen.leader().is_some();
        let (to, from) = self.destination(seen);
        let wait_for = |reason| if seen.overdue { Action::GiveUp(reason) } else { Action::Wait(reason) };
        match (self.phase, report) {
            (Phase::Started | Phase::Lost, Some(report)) if is_back => Action::Land { member, version: report.version },
            (Phase::Stopping | Phase::Ready, _) => Action::Start { member },
            (Phase::Stopped, Some(_)) => wait_for(Reason::StillAnswers(member)),
            (Phase::Repairing | Phase::Repaired, Some(_)) => Action::GiveUp(Reason::StillAnswers(member)),
            (Phase::Stopped | Phase::Repairing, None) if self.repair => Action::Repair { member, to },
            (Phase::Stopped | Phase::Repairing | Phase::Repaired, None) => Action::Switch { member, from, to },
            (Phase::Started, None) => wait_for(Reason::NotBack(member, self.installed.unwrap_or(to))),
            (Phase::Started, Some(report)) => match self.installed {
                Some(expected) if expected != report.version => {
                    Action::GiveUp(Reason::WrongVersion { member, runs: report.version, expected })
                }
                // It may be receiving a large snapshot, which another restart would only throw away.
                _ => Action::Wait(Reason::Behind(member)),
            },
            // Silence may only mean that we cannot reach it, so this stop needs the others' quorum like any other.
            (Phase::Lost, _) if others_serve(goal, seen, member) => {
                Action::Stop(Self { phase: Phase::Stopping, ..self })
            }
            (Phase::Lost, _) => Action::Wait(Reason::NoQuorumWithout(member)),
        }
    }

    /// The version that it leaves, and the one that it is to get.
    pub fn heading(self) -> (Binary, Binary) {
        if self.undoing { (self.to, self.from) } else { (self.from, self.to) }
    }

    /// The version to install, and the other one. A binary below the cluster version would exit, so it is never chosen.
    fn destination(self, seen: &Observation) -> (Binary, Binary) {
        let (other, wanted) = self.heading();
        if Some(wanted.minor) < seen.cluster_version() { (other, wanted) } else { (wanted, other) }
    }
}

fn others_serve(goal: &Goal, seen: &Observation, member: usize) -> bool {
    let serves = |&other: &usize| other != member && !seen.members[other].learner && seen.has_caught_up(other);
    seen.members[member].learner
        || seen.voters() < 3 && goal.allow_downtime
        || (0..seen.members.len()).filter(serves).count() >= seen.quorum()
}
