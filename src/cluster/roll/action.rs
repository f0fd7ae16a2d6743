//! What the decision can ask for, and why it may hold back.

use super::{Binary, Flight};
use crate::version::Minor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Done,
    /// Look again shortly.
    Wait(Reason),
    /// End the run as failed.
    Halt(Reason),
    /// Run [`Goal::check`], and have the driver confirm every binary.
    CheckPrerequisites,
    CompareHashes,
    /// Become the cluster's only roller.
    Lock,
    Backup,
    MoveLeader {
        from: usize,
        to: usize,
    },
    EnableDowngrade(Minor),
    CancelDowngrade,
    /// Take this member out of service. The flight must be on disk first.
    Stop(Flight),
    Repair {
        member: usize,
        to: Binary,
    },
    Switch {
        member: usize,
        from: Binary,
        to: Binary,
    },
    Start {
        member: usize,
    },
    /// The member in flight is back, with the version that was installed for it.
    Land {
        member: usize,
        version: Binary,
    },
    /// The member in flight did not do what the driver said.
    GiveUp(Reason),
    ApplySteps {
        reached: Minor,
    },
    RevertSteps {
        leaving: Minor,
    },
    Rekey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoLeader,
    Silent(usize),
    OtherLeader(usize),
    Behind(usize),
    Alarm(usize),
    /// Stopping this member would leave too few voters.
    NoQuorumWithout(usize),
    NoClusterVersion,
    ClusterVersion(Minor),
    StorageVersion(usize, Minor),
    NoBinary(Minor),
    StillAnswers(usize),
    NotBack(usize, Binary),
    WrongVersion {
        member: usize,
        runs: Binary,
        expected: Binary,
    },
    DriverFailed(usize),
}

impl Reason {
    pub fn describe(self, names: &[&str]) -> String {
        let name = |member: usize| names[member];
        match self {
            Self::NoLeader => "the cluster has no leader".into(),
            Self::Silent(member) => format!("{} does not answer", name(member)),
            Self::OtherLeader(member) => format!("{} does not follow the leader", name(member)),
            Self::Behind(member) => format!("{} has not caught up with the leader", name(member)),
            Self::Alarm(member) => format!("{} reports an alarm", name(member)),
            Self::NoQuorumWithout(member) => format!("the others would have no quorum without {}", name(member)),
            Self::NoClusterVersion => "the cluster version is not known".into(),
            Self::ClusterVersion(minor) => format!("the cluster version has not become {minor} on every member"),
            Self::StorageVersion(member, minor) => format!("{} has not lowered its storage to {minor}", name(member)),
            Self::NoBinary(minor) => format!("no etcd {minor} that the members may run is known"),
            Self::StillAnswers(member) => format!("{} still answers although it was stopped", name(member)),
            Self::NotBack(member, version) => format!("{} has not come back with {version}", name(member)),
            Self::WrongVersion { member, runs, expected } => {
                format!("{} runs {runs} although it was switched to {expected}", name(member))
            }
            Self::DriverFailed(member) => format!("the driver failed on {}", name(member)),
        }
    }
}

impl Action {
    /// Whether it alters the cluster's members, version or keys, and so needs the lock and the backup first.
    pub fn changes_cluster(self) -> bool {
        use Action::*;
        matches!(
            self,
            MoveLeader { .. }
                | EnableDowngrade(_)
                | CancelDowngrade
                | Stop(_)
                | ApplySteps { .. }
                | RevertSteps { .. }
                | Rekey
        )
    }

    pub fn describe(self, names: &[&str]) -> String {
        let name = |member: usize| names[member];
        match self {
            Self::Done => "done".into(),
            Self::Wait(reason) => format!("wait: {}", reason.describe(names)),
            Self::Halt(reason) | Self::GiveUp(reason) => reason.describe(names),
            Self::CheckPrerequisites => "check the prerequisites of every hop".into(),
            Self::CompareHashes => "compare the members' data".into(),
            Self::Lock => "lock out other rollers".into(),
            Self::Backup => "save and verify a backup".into(),
            Self::MoveLeader { from, to } => format!("move leadership from {} to {}", name(from), name(to)),
            Self::EnableDowngrade(minor) => format!("enable the downgrade to {minor}"),
            Self::CancelDowngrade => "end the enabled downgrade".into(),
            Self::Stop(flight) => format!("stop {}", name(flight.member)),
            Self::Repair { member, to } => format!("check and repair the data of {} for {to}", name(member)),
            Self::Switch { member, from, to } => format!("switch {} from {from} to {to}", name(member)),
            Self::Start { member } => format!("start {}", name(member)),
            Self::Land { member, version } => format!("{} runs {version} and has caught up", name(member)),
            Self::ApplySteps { reached } => format!("apply the site steps that are due at {reached}"),
            Self::RevertSteps { leaving } => format!("revert the site steps of {leaving}"),
            Self::Rekey => "re-encrypt the stored resources".into(),
        }
    }
}
