//! How far a stopped member's log goes, in a form that can travel between hosts.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{Position, Stopped};
use crate::error::{Error, Result};
use crate::format::raft::Id;
use crate::member::disk::Disk;
use crate::member::{Layout, Member, Membership};
use crate::text::sample;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    /// In hex, as etcd prints ids.
    pub cluster_id: String,
    pub member_id: String,
    pub name: String,
    pub term: u64,
    pub last: Position,
}

impl Receipt {
    pub(super) fn of(member: &Member) -> Self {
        let name = member.origin.membership.members.get(&member.id).map(|peer| peer.name.clone());
        Self {
            cluster_id: member.cluster_id.to_string(),
            member_id: member.id.to_string(),
            name: name.unwrap_or_default(),
            term: member.raft.state.term,
            last: Position::of(member),
        }
    }

    pub(super) fn is_of(&self, id: Id) -> bool {
        self.member_id == id.to_string()
    }
}

impl Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}), which ends at {}", self.name, self.member_id, self.last)
    }
}

/// The position of the most advanced log. Of equal logs it is always the same one, so that two hosts that run the
/// same export cannot each make a result of their own.
pub(super) fn most_advanced(receipts: &[Receipt]) -> Result<usize> {
    let mut members = BTreeSet::new();
    for receipt in receipts {
        if receipt.cluster_id != receipts[0].cluster_id {
            let (one, other) = (&receipts[0], receipt);
            return Err(Error::refused(format!("{} and {} belong to different clusters", one.name, other.name))
                .note(format!("Their cluster ids are {} and {}.", one.cluster_id, other.cluster_id)));
        }
        if !members.insert(&receipt.member_id) {
            return Err(Error::refused(format!("member {} ({}) is given twice", receipt.name, receipt.member_id)));
        }
    }
    let best = (0..receipts.len()).max_by_key(|&n| (receipts[n].last, &receipts[n].member_id));
    best.ok_or_else(|| Error::usage("no data directory was given"))
}

pub(super) fn check_quorum(receipts: &[Receipt], membership: &Membership) -> Result<()> {
    let voters = membership.members.iter().filter(|(_, peer)| !peer.learner);
    let (given, missing): (Vec<_>, Vec<_>) = voters.partition(|(id, _)| receipts.iter().any(|r| r.is_of(**id)));
    if given.len() > missing.len() {
        return Ok(());
    }
    let (voters, names) =
        (given.len() + missing.len(), sample(missing.iter().map(|(id, p)| format!("{} ({id})", p.name))));
    Err(Error::refused(format!(
        "only {} of the {voters} voting members are given, and a quorum is needed",
        given.len()
    ))
    .note(format!("An acknowledged write may be held only by {names}."))
    .hint("add their directories, or their receipts from `migrate cluster fence`")
    .hint("if a quorum is lost for good, `migrate snapshot restore` makes a new cluster from what is left"))
}

/// Keeps etcd from starting on this directory until it adopts a conversion, and says how far its log goes.
pub fn fence(layout: &Layout) -> Result<Receipt> {
    let mut stopped = Stopped::open(layout, &Disk::default())?;
    let mark = stopped.mark()?;
    stopped.hold(super::bundle::NEXT, mark)?;
    Ok(stopped.receipt)
}

/// Abandons a conversion that no member has adopted.
pub fn release(layout: &Layout) -> Result<()> {
    Stopped::open(layout, &Disk::default())?.dir.release()
}
