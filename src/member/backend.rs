//! The db's buckets (`server/storage/schema`), read into values and turned back into pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use prost::Message;

use super::history::{Compaction, History};
use super::membership::{Membership, Peer};
use crate::error::{Error, Result};
use crate::format::bolt::{Bolt, Pairs};
use crate::format::raft::Id;
use crate::format::record::{Alarm, AlarmKind, Lease, Rev, Role, User};
use crate::version::{Feature, Minor};

pub(super) const KEY_BUCKET: &[u8] = b"key";
pub(super) const LEASE_BUCKET: &[u8] = b"lease";
const SMALL_BUCKETS: [&[u8]; 8] =
    [b"alarm", b"auth", b"authRoles", b"authUsers", b"cluster", b"members", b"members_removed", b"meta"];

/// Pairs by bucket.
pub type Buckets = BTreeMap<Vec<u8>, BTreeMap<Vec<u8>, Vec<u8>>>;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Auth {
    pub enabled: bool,
    /// Counts changes to auth; tokens carry it. 0 if no etcd has stored it yet.
    pub revision: u64,
    pub users: BTreeMap<Vec<u8>, User>,
    pub roles: BTreeMap<Vec<u8>, Role>,
}

/// The v3 data.
#[derive(Clone, Default)]
pub struct Backend {
    pub history: History,
    pub leases: BTreeMap<i64, Lease>,
    pub auth: Auth,
    pub alarms: BTreeSet<Alarm>,
    /// The version that an online downgrade is heading for.
    pub downgrade: Option<Minor>,
    /// Whatever no supported etcd writes. It is carried over as it is.
    pub foreign: Buckets,
}

impl Backend {
    pub fn has_alarm(&self, kind: AlarmKind) -> bool {
        self.alarms.iter().any(|alarm| alarm.kind == kind as i32)
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Downgrade {
    #[serde(rename = "target-version")]
    target: String,
    enabled: bool,
}

/// A db file, as of its last commit.
#[derive(Clone, Default)]
pub struct Db {
    /// `None` for the db that etcd 2 does not have.
    pub bolt: Option<Arc<Bolt>>,
    pub backend: Backend,
    pub membership: Membership,
    /// The last raft entry that is in it, and from 3.5 that entry's term.
    pub consistent_index: u64,
    pub term: Option<u64>,
    pub storage_version: Option<Minor>,
    /// The last compaction that was begun, and the last that was finished.
    pub compactions: (Option<i64>, Option<i64>),
}

/// Reads a few pages, however large the db is.
pub(super) fn cluster_version(path: &Path) -> Result<Option<Minor>> {
    Ok(Db::read(Bolt::open(path)?, |bucket| bucket == b"cluster")?.membership.version)
}

impl Db {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(Bolt::open(path)?, |_| true)
    }

    pub(super) fn read(bolt: Bolt, wanted: impl Fn(&[u8]) -> bool) -> Result<Self> {
        let bolt = Arc::new(bolt);
        let mut db = Self { bolt: Some(bolt.clone()), ..Self::default() };
        let buckets = bolt.buckets()?;
        // bbolt has no checksums, and a bucket whose name was damaged must not pass for an empty one.
        let known = [&SMALL_BUCKETS[..], &[KEY_BUCKET, LEASE_BUCKET]].concat();
        if buckets.iter().filter(|bucket| known.contains(&&*bucket.name)).count() < buckets.len().min(known.len()) {
            return Err(Error::damaged(&bolt.path, 0, "it lacks buckets that etcd makes, and has others"));
        }
        for bucket in buckets.iter().filter(|bucket| wanted(&bucket.name)) {
            let tree = bolt.tree(bucket)?;
            if bucket.name == KEY_BUCKET {
                db.backend.history = History::stored(&bolt, tree)?;
                continue;
            }
            let (pairs, name) = (bolt.read_all(&tree)?, crate::text::printable(&bucket.name));
            let stray =
                |key| bolt.damaged_value(&tree, key, format!("holds an entry that does not belong in bucket `{name}`"));
            if bucket.name == LEASE_BUCKET {
                let lease = |(key, value)| {
                    let lease = Lease::decode(value).ok().filter(|lease| lease.id.to_be_bytes() == key);
                    lease.map(|lease| (lease.id, lease)).ok_or_else(|| stray(key))
                };
                db.backend.leases = pairs.iter().map(lease).collect::<Result<_>>()?;
                continue;
            }
            if !SMALL_BUCKETS.contains(&&*bucket.name) {
                db.backend.foreign.entry(bucket.name.clone()).or_default();
            }
            pairs.iter().try_for_each(|(key, value)| db.take(&bucket.name, key, value).ok_or_else(|| stray(key)))?;
        }
        if !bolt.is_unchanged()? {
            return Err(Error::failed(format!("{} was written to while it was being opened", bolt.path.display()))
                .hint("stop whatever starts etcd on this directory, then run the same command again"));
        }
        let (begun, finished) = db.compactions;
        if let Some(revision) = begun.max(finished) {
            db.backend.history.compact(revision);
            db.backend.history.compaction = if begun > finished { Compaction::Pending } else { Compaction::Finished };
        }
        Ok(db)
    }

    fn take(&mut self, bucket: &[u8], key: &[u8], value: &[u8]) -> Option<()> {
        let number = || value.try_into().ok().map(u64::from_be_bytes).filter(|n| *n < u64::MAX / 2);
        let version = || str::from_utf8(value).ok()?.parse::<Minor>().ok();
        let revision = || Rev::parse(value).map(|(rev, _)| rev.main);
        let backend = &mut self.backend;
        match (bucket, key) {
            (b"meta", b"consistent_index") => self.consistent_index = number()?,
            (b"meta", b"term") => self.term = Some(number()?),
            // Derived from the members when it is written.
            (b"meta", b"confState") => {}
            (b"meta", b"storageVersion") => self.storage_version = Some(version()?),
            (b"meta", b"scheduledCompactRev") => self.compactions.0 = Some(revision()?),
            (b"meta", b"finishedCompactRev") => self.compactions.1 = Some(revision()?),
            (b"cluster", b"clusterVersion") => self.membership.version = Some(version()?),
            (b"cluster", b"downgrade") => {
                let downgrade: Downgrade = serde_json::from_slice(value).ok()?;
                backend.downgrade = if downgrade.enabled { Some(downgrade.target.parse().ok()?) } else { None };
            }
            (b"members", _) => {
                let peer: Peer = serde_json::from_slice(value).ok()?;
                self.membership.members.insert(Id::from_hex(key).filter(|id| id.0 == peer.id)?, peer);
            }
            (b"members_removed", _) => drop(self.membership.removed.insert(Id::from_hex(key)?)),
            (b"alarm", _) => drop(backend.alarms.insert(Alarm::decode(key).ok()?)),
            (b"auth", b"authEnabled") => backend.auth.enabled = *[false, true].get(usize::from(*value.first()?))?,
            (b"auth", b"authRevision") => backend.auth.revision = number()?,
            (b"authUsers", _) => {
                backend.auth.users.insert(key.into(), User::decode(value).ok().filter(|user| user.name == key)?);
            }
            (b"authRoles", _) => {
                backend.auth.roles.insert(key.into(), Role::decode(value).ok().filter(|role| role.name == key)?);
            }
            _ => drop(backend.foreign.entry(bucket.into()).or_default().insert(key.into(), value.into())),
        }
        Some(())
    }
}

/// In the order of their keys, in which negative ids come last.
pub(super) fn lease_pairs(Backend { leases, .. }: &Backend) -> Pairs {
    let mut pairs = Pairs::default();
    for (id, lease) in leases.range(0..).chain(leases.range(..0)) {
        pairs.push_with(|out| out.extend(id.to_be_bytes()), |out| lease.encode(out).expect("vectors grow"));
    }
    pairs
}

/// Every bucket but `key` and `lease`, as the etcd `target` expects them.
pub(super) fn small_buckets(member: &super::Member, target: Minor) -> Buckets {
    let (backend, membership) = (&member.v3, &member.membership);
    let mut buckets = backend.foreign.clone();
    SMALL_BUCKETS.iter().for_each(|name| _ = buckets.entry(name.to_vec()).or_default());
    let mut put = |bucket: &[u8], key: &[u8], value: &[u8]| {
        buckets.get_mut(bucket).expect("every bucket was made").insert(key.into(), value.into());
    };
    fn json(value: &impl serde::Serialize) -> Vec<u8> {
        serde_json::to_vec(value).expect("plain data")
    }

    put(b"meta", b"consistent_index", &member.raft.applied.to_be_bytes());
    if target.has(Feature::RaftStateInDb) {
        put(b"meta", b"term", &member.raft.applied_term.to_be_bytes());
        put(b"meta", b"confState", &json(&membership.conf_state()));
    }
    if let Some(main) = backend.history.compacted {
        let mut rev = Vec::new();
        Rev { main, sub: 0 }.encode(false, &mut rev);
        put(b"meta", b"scheduledCompactRev", &rev);
        if backend.history.compaction != Compaction::LeftToEtcd {
            put(b"meta", b"finishedCompactRev", &rev);
        }
    }
    if let Some(version) = membership.version {
        put(b"cluster", b"clusterVersion", version.stored().as_bytes());
        // It follows the cluster version, so that a member can still go back while its cluster has not moved on.
        if version.has(Feature::StorageVersion) {
            put(b"meta", b"storageVersion", version.stored().as_bytes());
        }
    }
    if let Some(target) = backend.downgrade {
        put(b"cluster", b"downgrade", &json(&Downgrade { target: target.stored(), enabled: true }));
    }
    membership.members.iter().for_each(|(id, peer)| put(b"members", id.to_string().as_bytes(), &json(peer)));
    membership.removed.iter().for_each(|id| put(b"members_removed", id.to_string().as_bytes(), b"removed"));
    backend.alarms.iter().for_each(|alarm| put(b"alarm", &alarm.encode_to_vec(), b""));

    let auth = &backend.auth;
    if auth.enabled {
        put(b"auth", b"authEnabled", &[1]);
    }
    if auth.revision > 0 {
        put(b"auth", b"authRevision", &auth.revision.to_be_bytes());
    }
    auth.users.iter().for_each(|(name, user)| put(b"authUsers", name, &user.encode_to_vec()));
    auth.roles.iter().for_each(|(name, role)| put(b"authRoles", name, &role.encode_to_vec()));
    buckets
}
