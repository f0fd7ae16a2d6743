//! What a data directory or a snapshot is, at a glance.

use std::fmt::{self, Display};

use serde::Serialize;

use super::Source;
use super::hash::hash_kv;
use crate::error::Result;
use crate::format::raft::Id;
use crate::format::record::{Alarm, AlarmKind};
use crate::member::{DataDir, Kept, Layout, Member, VersionFile};
use crate::table::table;
use crate::text::{count, number, printable, size};
use crate::version::{Feature, Minor};

#[derive(Serialize)]
pub struct Report {
    /// The cluster version; where none was decided, the oldest etcd that can have written the files.
    pub version: Minor,
    pub version_decided: bool,
    /// `etcd2`, `etcd3`, `both` or `empty`.
    pub storage: &'static str,
    pub downgrading_to: Option<Minor>,
    pub members: Vec<Peer>,
    pub removed_members: Vec<Id>,
    pub v2: V2,
    /// `None` for etcd 2.
    pub v3: Option<V3>,
    /// `None` for a snapshot.
    #[serde(flatten)]
    pub directory: Option<Directory>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Peer {
    pub id: Id,
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub is_learner: bool,
}

#[derive(Serialize)]
pub struct V2 {
    pub keys: u64,
    pub index: u64,
}

#[derive(Serialize)]
pub struct V3 {
    pub revision: i64,
    /// 0 if there never was a compaction.
    pub compact_revision: i64,
    /// The number of keys and etcd's HashKV value, at `hash_revision`.
    pub keys: u64,
    pub hash: u32,
    pub hash_revision: i64,
    pub leases: usize,
    pub auth_enabled: bool,
    pub users: usize,
    pub roles: usize,
    pub alarms: Vec<String>,
    pub consistent_index: u64,
    pub db_bytes: u64,
}

#[derive(Serialize)]
pub struct Directory {
    pub member_id: Id,
    pub cluster_id: Id,
    pub term: u64,
    pub applied_index: u64,
    pub last_index: u64,
    pub snapshot_index: u64,
    pub wal_bytes: u64,
    pub version_file: Option<String>,
    pub kept_original_bytes: u64,
    pub in_use: bool,
}

pub(super) fn alarm_name(alarm: &Alarm) -> String {
    let kind = match alarm.kind() {
        AlarmKind::NoSpace => "NOSPACE",
        AlarmKind::Corrupt => "CORRUPT",
        AlarmKind::None => "NONE",
    };
    format!("{kind} on {}", Id(alarm.member_id))
}

/// The number of v2 keys, directories not counted.
pub(super) fn v2_keys(member: &Member) -> u64 {
    let mut keys = 0;
    member.v2.walk_keys(|_, node| keys += u64::from(node.value().is_some()));
    keys
}

pub fn inspect(source: &Source, hash_revision: Option<i64>) -> Result<Report> {
    source.read(|member| {
        let origin = &member.origin;
        let layout = source.layout();
        let peer = |(id, peer): (&Id, &crate::member::Peer)| Peer {
            id: *id,
            name: peer.name.clone(),
            peer_urls: peer.peer_urls.clone(),
            client_urls: peer.client_urls.clone(),
            is_learner: peer.learner,
        };
        Ok(Report {
            version: origin.version,
            version_decided: origin.version_decided,
            storage: match member.stores_in_use() {
                (true, true) => "both",
                (true, false) => "etcd2",
                (false, true) => "etcd3",
                (false, false) => "empty",
            },
            downgrading_to: member.v3.downgrade,
            members: member.membership.members.iter().map(peer).collect(),
            removed_members: member.membership.removed.iter().copied().collect(),
            v2: V2 { keys: v2_keys(&member), index: member.v2.index },
            v3: origin.db.is_some().then(|| V3::of(&member, hash_revision)).transpose()?,
            directory: layout.as_ref().map(|layout| Directory::of(&member, layout)).transpose()?,
            warnings: warnings(&member, layout.as_ref())?,
        })
    })
}

impl V3 {
    fn of(member: &Member, hash_revision: Option<i64>) -> Result<Self> {
        let v3 = &member.v3;
        let hash = hash_kv(&v3.history, hash_revision)?;
        Ok(Self {
            revision: v3.history.revision,
            compact_revision: v3.history.compacted.unwrap_or(0),
            keys: hash.keys,
            hash: hash.hash,
            hash_revision: hash.revision,
            leases: v3.leases.len(),
            auth_enabled: v3.auth.enabled,
            users: v3.auth.users.len(),
            roles: v3.auth.roles.len(),
            alarms: v3.alarms.iter().map(alarm_name).collect(),
            consistent_index: member.origin.consistent_index,
            db_bytes: member.origin.db_bytes(),
        })
    }
}

impl Directory {
    fn of(member: &Member, layout: &Layout) -> Result<Self> {
        Ok(Self {
            member_id: member.id,
            cluster_id: member.cluster_id,
            term: member.raft.state.term,
            applied_index: member.raft.applied,
            last_index: member.raft.last().1,
            snapshot_index: member.origin.snapshot_index,
            wal_bytes: member.origin.wal_bytes,
            version_file: VersionFile::read(layout)?.map(|file| file.to_string()),
            kept_original_bytes: Kept::bytes(layout)?,
            in_use: DataDir::is_in_use(layout),
        })
    }
}

fn warnings(member: &Member, layout: Option<&Layout>) -> Result<Vec<String>> {
    let (origin, drift) = (&member.origin, &member.origin.db_drift);
    let mut warnings: Vec<_> = origin.warnings.iter().map(|warning| warning.message.clone()).collect();
    let believer = Feature::StorageVersion.since();
    warnings.extend(
        drift
            .zombies
            .iter()
            .map(|id| format!("the db lists {id}, which is no member; etcd {believer} would believe it")),
    );
    warnings.extend(
        drift
            .false_learners
            .iter()
            .map(|id| format!("the db has the voter {id} as a learner; etcd {believer} would believe it")),
    );
    if let Some(layout) = layout {
        match DataDir::held_for(layout)? {
            Some(reason) => warnings.push(format!("the directory is fenced: {reason}")),
            None if !DataDir::is_settled(layout)? => {
                warnings.push("a run of migrate is under way or was interrupted; if the latter, run it again".into());
            }
            None => {}
        }
    }
    Ok(warnings)
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |label: &str, text: String| writeln!(f, "{label:<9} {text}");
        let undecided = if self.version_decided { "" } else { " or later: no cluster version is recorded" };
        let downgrade = self.downgrading_to.map_or_default(|to| format!(", being downgraded to {to}"));
        line("Version", format!("{}{undecided}{downgrade}", self.version))?;
        line("Storage", self.storage.into())?;
        if matches!(self.storage, "etcd2" | "both") {
            line("v2", format!("{} at index {}", count(self.v2.keys, "key"), number(self.v2.index)))?;
        }
        if let Some(v3) = &self.v3 {
            let compacted = match v3.compact_revision {
                0 => "never compacted".into(),
                revision => format!("compacted at {revision}"),
            };
            line("Revision", format!("{}, {compacted}", v3.revision))?;
            line("Keys", format!("{} with hash {} at revision {}", number(v3.keys), v3.hash, v3.hash_revision))?;
            line("Leases", number(v3.leases))?;
            let state = if v3.auth_enabled { "on" } else { "off" };
            line("Auth", format!("{state}; {}, {}", count(v3.users, "user"), count(v3.roles, "role")))?;
            v3.alarms.iter().try_for_each(|alarm| line("Alarm", alarm.clone()))?;
        }
        let mut sizes = Vec::from_iter(self.v3.as_ref().map(|v3| format!("db {}", size(v3.db_bytes))));
        if let Some(dir) = &self.directory {
            let running = if dir.in_use { ", running" } else { "" };
            line("Member", format!("{} of cluster {}{running}", dir.member_id, dir.cluster_id))?;
            let undecided = match dir.last_index - dir.applied_index {
                0 => String::new(),
                entries => format!(", then {} not known to be committed", count(entries, "entry")),
            };
            line("Raft", format!("term {}, index {}{undecided}", dir.term, dir.applied_index))?;
            dir.version_file.iter().try_for_each(|content| line("Recorded", format!("{content} in version.txt")))?;
            sizes.push(format!("WAL {}", size(dir.wal_bytes)));
            sizes.extend(
                (dir.kept_original_bytes > 0).then(|| format!("kept original {}", size(dir.kept_original_bytes))),
            );
        }
        line("Size", sizes.join(", "))?;
        self.warnings.iter().try_for_each(|warning| line("Warning", warning.clone()))?;
        let row = |peer: &Peer| {
            let role = if peer.is_learner { "learner" } else { "voter" };
            vec![peer.id.to_string(), printable(&peer.name), role.into(), printable(peer.peer_urls.join(","))]
        };
        write!(f, "\n{}", table(&["ID", "NAME", "ROLE", "PEER URLS"], 0..0, self.members.iter().map(row)))
    }
}
