//! Facts about the files that a member was loaded from.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backend::Db;
use super::membership::Membership;
use crate::error::{Error, Result};
use crate::format::bolt::Bolt;
use crate::format::raft::Id;
use crate::version::{Feature, Minor};

#[derive(Clone)]
pub struct Origin {
    /// The cluster version; where none was decided, the oldest etcd that can have written the files.
    pub version: Minor,
    pub version_decided: bool,
    /// The membership with every committed change applied, however far the rest was replayed.
    pub membership: Membership,
    /// Whether this is its cluster's only member, learners counted.
    pub sole: bool,
    /// The db that was read, which may be an `INDEX.snap.db` or a snapshot file.
    pub db: Option<Arc<Bolt>>,
    pub consistent_index: u64,
    /// The index of the raft snapshot that etcd would start from, or 0.
    pub snapshot_index: u64,
    pub storage_version: Option<Minor>,
    pub db_has_term: bool,
    pub db_drift: Drift,
    /// Members that the raft snapshot has in its configuration or in its v2 store, but not in both.
    pub disputed: Vec<Id>,
    /// What an etcd needs to replay the log as it is, and to apply just the entries that were not replayed here.
    pub log_needs: BTreeSet<Feature>,
    pub tail_needs: BTreeSet<Feature>,
    /// The highest cluster version that the raft snapshot or a later entry sets, and that a tail entry sets.
    pub log_version: Option<Minor>,
    pub tail_version: Option<Minor>,
    /// Whether the log updates a v2 directory's TTL, which etcd 3.5 would skip.
    pub updates_directory_ttl: bool,
    /// Bytes of records in the WAL segments that were read.
    pub wal_bytes: u64,
    /// Damage that etcd also gets past, at no loss.
    pub warnings: Vec<Error>,
    pub(super) compactions: (Option<i64>, Option<i64>),
}

/// How the db's copy of the membership differs from the truth. From 3.6 etcd believes that copy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drift {
    /// In the db, but not in the cluster.
    pub zombies: Vec<Id>,
    /// Voters that the db has as learners.
    pub false_learners: Vec<Id>,
    /// Members that the db has as removed. etcd 3.6 would tell them so, and they would exit.
    pub false_removals: Vec<Id>,
    /// Whether the copy is wrong in any way, these included.
    pub any: bool,
}

impl Drift {
    pub(super) fn between(copy: &Membership, truth: &Membership) -> Self {
        let essence = |membership: &Membership| {
            let peers = membership.members.values().map(|peer| (peer.id, peer.learner, peer.peer_urls.clone()));
            (peers.collect::<Vec<_>>(), membership.version)
        };
        let is_voter = |id| truth.members.get(id).is_some_and(|peer| !peer.learner);
        let false_removals: Vec<_> = truth.members.keys().filter(|id| copy.removed.contains(id)).copied().collect();
        Self {
            zombies: copy.members.keys().filter(|id| !truth.members.contains_key(id)).copied().collect(),
            false_learners: copy
                .members
                .iter()
                .filter(|(id, p)| p.learner && is_voter(id))
                .map(|(id, _)| *id)
                .collect(),
            any: essence(copy) != essence(truth)
                || !truth.removed.is_subset(&copy.removed)
                || !false_removals.is_empty(),
            false_removals,
        }
    }
}

impl Origin {
    /// What a db tells on its own, given the true membership.
    pub(super) fn new(db: &Db, membership: Membership) -> Self {
        let sign = |seen: bool, feature: Feature| seen.then(|| feature.since());
        let signs = [
            db.storage_version,
            sign(db.term.is_some(), Feature::RaftStateInDb),
            sign(db.bolt.as_ref().is_some_and(|bolt| !bolt.meta.stores_freelist()), Feature::OptionalFreelist),
            sign(db.backend.auth.revision > 0, Feature::EnforcedAuth),
            sign(db.bolt.is_some(), Feature::Db),
        ];
        let oldest_writer = signs.into_iter().flatten().max().unwrap_or(Minor::OLDEST);
        // A new cluster calls itself 3.0 until every member has answered.
        let placeholder = |version: &Minor| *version == Feature::Db.since() && Some(oldest_writer) > version.next();
        let decided = membership.version.or(db.membership.version).filter(|version| !placeholder(version));
        Self {
            version: decided.unwrap_or(oldest_writer),
            version_decided: decided.is_some(),
            sole: membership.members.len() == 1,
            membership,
            db: db.bolt.clone(),
            consistent_index: db.consistent_index,
            snapshot_index: 0,
            storage_version: db.storage_version,
            db_has_term: db.term.is_some_and(|term| term > 0),
            db_drift: Drift::default(),
            disputed: Vec::new(),
            log_needs: BTreeSet::new(),
            tail_needs: BTreeSet::new(),
            log_version: None,
            tail_version: None,
            updates_directory_ttl: false,
            wal_bytes: 0,
            warnings: Vec::new(),
            compactions: db.compactions,
        }
    }

    /// The size of the db's pages, used and free.
    pub fn db_bytes(&self) -> u64 {
        self.db.as_ref().map_or(0, |bolt| bolt.meta.pages * bolt.meta.page_size)
    }

    /// Fails if a running etcd may have reused pages of the rows since they were loaded. Only a compaction frees any.
    pub(super) fn check_rows_stayed(&self) -> Result<()> {
        let Some(bolt) = &self.db else { return Ok(()) };
        if bolt.is_unchanged()? {
            return Ok(());
        }
        let now = Db::read(Bolt::open(&bolt.path)?, |bucket| bucket == b"meta")?.compactions;
        if now != self.compactions || now.0 > now.1 {
            return Err(Error::failed("etcd compacted its history meanwhile"));
        }
        Ok(())
    }
}
