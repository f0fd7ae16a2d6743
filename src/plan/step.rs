//! The built-in steps, as the plan names them.

use std::fmt;

use crate::format::raft::Id;
use crate::site;
use crate::text::{count, sample};
use crate::version::Minor;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "step", rename_all = "kebab-case")]
pub enum Step {
    /// To the next minor, up or down.
    Hop {
        from: Minor,
        to: Minor,
    },
    RemoveZombies {
        members: Vec<Id>,
    },
    PromoteFalseLearners {
        members: Vec<Id>,
    },
    RebuildMemberList,
    FoldLog,
    RenewDb,
    EndDowngrade,
    #[serde(rename = "drop-v2")]
    DropV2 {
        keys: u64,
        accounts: u64,
    },
    #[serde(rename = "v2-to-v3")]
    V2ToV3,
    AttachLease {
        directory: String,
        seconds: i64,
    },
    #[serde(rename = "v3-to-v2")]
    V3ToV2,
    /// Which of these are due is read from the v3 data, so they join the plan once any conversion to v3 has run.
    Site(site::Due),
}

impl Step {
    /// The step that takes the data back. A repair has none and needs none.
    pub fn reverse(&self) -> Option<Self> {
        match *self {
            Self::Hop { from, to } => Some(Self::Hop { from: to, to: from }),
            Self::V2ToV3 => Some(Self::V3ToV2),
            Self::V3ToV2 => Some(Self::V2ToV3),
            _ => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hop { from, to } => write!(f, "{} {from} -> {to}", if to > from { "upgrade" } else { "roll back" }),
            Self::RemoveZombies { members } => {
                write!(f, "remove {} from the db ({})", count(members.len(), "zombie member"), sample(members))
            }
            Self::PromoteFalseLearners { members } => {
                write!(f, "correct {} in the db ({})", count(members.len(), "false learner"), sample(members))
            }
            Self::RebuildMemberList => f.write_str("bring the db's copy of the member list up to date"),
            Self::FoldLog => f.write_str("fold log entries that the target cannot replay into a snapshot"),
            Self::RenewDb => f.write_str("rewrite the db's bookkeeping for the target"),
            Self::EndDowngrade => f.write_str("end the online downgrade"),
            Self::DropV2 { keys, accounts: 0 } => write!(f, "drop the v2 store's {}", count(*keys, "key")),
            Self::DropV2 { keys, .. } => write!(f, "drop the v2 store's {}, users and roles", count(*keys, "key")),
            Self::V2ToV3 => f.write_str("convert v2 to v3"),
            Self::AttachLease { directory, seconds } => {
                write!(f, "give keys under {directory} that have no TTL a lease of {seconds}s")
            }
            Self::V3ToV2 => f.write_str("convert v3 to v2"),
            Self::Site(due) => due.fmt(f),
        }
    }
}
