//! Finds the db, the raft snapshot and the log that etcd would start from, and replays the log onto them.

use std::path::{Path, PathBuf};

use super::backend::Db;
use super::layout::Layout;
use super::log::Log;
use super::membership::Membership;
use super::origin::Origin;
use super::{Member, Raft, replay};
use crate::error::{Error, Result};
use crate::format::raft::{HardState, Id, SnapshotMark};
use crate::format::request::concerns_only_the_db;
use crate::format::snap::{Snap, SnapName};
use crate::format::v2;
use crate::version::Feature;

/// How much of the log to apply. The rest stays in [`Raft::tail`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replay {
    /// What is known to be committed, which for a sole voter is everything.
    Committed,
    /// As `Committed`, but a member of several stops before an entry that its peers might apply otherwise.
    Safe,
    /// Committed or not: for the most advanced log of a stopped cluster.
    WholeLog,
    /// Only what the files have applied already.
    Nothing,
}

/// The state that the log is replayed onto.
pub(super) struct Start {
    pub snapshot: SnapshotMark,
    pub v2: v2::Store,
    /// `None` without a raft snapshot.
    pub membership: Option<Membership>,
    pub db: Db,
    pub log: Log,
    pub warnings: Vec<Error>,
}

impl Member {
    /// Loads a directory that nothing is writing to; [`Member::read`] is for the others.
    pub fn load(layout: &Layout, replay: Replay) -> Result<Self> {
        if !layout.has_member()? {
            return Err(Error::refused(format!("{} holds no etcd data", layout.root.display()))
                .hint("name the directory that etcd has as its --data-dir"));
        }
        let member = replay::replay(Start::find(layout)?, replay)?;
        if member.origin.db.is_none() && member.origin.version.has(Feature::Db) {
            return Err(missing_db(&layout.db()));
        }
        Ok(member)
    }

    /// Loads what `snapshot save` wrote, or a bare db. The SHA-256 at its end is not checked here.
    pub fn load_snapshot(path: &Path) -> Result<Self> {
        let db = Db::open(path)?;
        let (applied, term) = (db.consistent_index, db.term.unwrap_or(0));
        Ok(Self {
            id: Id::default(),
            cluster_id: Id::default(),
            raft: Raft {
                state: HardState { term, vote: 0, commit: applied },
                applied,
                applied_term: term,
                tail: vec![],
            },
            origin: Origin::new(&db, db.membership.clone()),
            membership: db.membership,
            v2: v2::Store::default(),
            v3: db.backend,
        })
    }
}

fn missing_db(path: &Path) -> Error {
    Error::failed(format!("{} is missing, and the log does not hold all that was in it", path.display()))
        .hint("replace this member from a healthy cluster, or restore it from a snapshot")
}

impl Start {
    /// Tries the `.snap` files newest first, as etcd does: one counts only if the WAL knows it and has committed it.
    fn find(layout: &Layout) -> Result<Self> {
        // The db is opened before the WAL is read, so that beside a running etcd the log is never the older of the two.
        let db = layout.db().exists().then(|| Db::open(&layout.db())).transpose();
        let mut warnings = Vec::new();
        let mut found = None;
        for name in layout.snaps()?.into_iter().rev() {
            match Snap::read(&layout.snap.join(name.to_string())) {
                Ok(snap) => found = Self::from_snap(layout, name, snap, &db).transpose(),
                Err(damage) => warnings.push(damage),
            }
            if found.is_some() {
                break;
            }
        }
        match found.unwrap_or_else(|| Self::without_snap(layout, db?.unwrap_or_default())) {
            Ok(start) => Ok(Self { warnings, ..start }),
            Err(error) => Err(match warnings.into_iter().next() {
                Some(damage) => damage.note(format!("The older files cannot make up for it: {}", error.message)),
                None => error,
            }),
        }
    }

    fn from_snap(layout: &Layout, name: SnapName, snap: Snap, db: &Result<Option<Db>>) -> Result<Option<Self>> {
        let (path, snapshot) = (layout.snap.join(name.to_string()), snap.mark.clone());
        let db = db_for(layout, snapshot.index, db.clone())?;
        let (log, store) = std::thread::scope(|scope| {
            let log = scope.spawn(|| read_log(layout, snapshot.index, &db));
            let store = snap.into_store(&path);
            (log.join().expect("the reader does not panic"), store)
        });
        let log = log?;
        let known = log.snapshots.iter().any(|mark| (mark.index, mark.term) == (snapshot.index, snapshot.term));
        if !known || snapshot.index > log.state.commit {
            return Ok(None);
        }
        let mut v2 = store?;
        let membership =
            v2.root.remove(&[v2::CLUSTER]).map_or(Some(Membership::default()), |node| Membership::from_v2(&node));
        let membership = membership.ok_or_else(|| Error::damaged(&path, 0, "its list of members is unreadable"))?;
        Self { snapshot, v2, membership: Some(membership), db, log, warnings: Vec::new() }.checked(layout).map(Some)
    }

    fn without_snap(layout: &Layout, db: Db) -> Result<Self> {
        // From 3.6 the db holds all that a `.snap` file does.
        let self_sufficient = db.membership.version.is_some_and(|version| !version.has(Feature::V2Data));
        let from = if self_sufficient { db.consistent_index } else { 0 };
        let mut log = read_log(layout, 0, &db)?;
        let committed = log.snapshots.iter().rfind(|mark| self_sufficient && mark.index <= log.state.commit);
        let at_db = SnapshotMark { index: from, term: db.term.filter(|_| from > 0).unwrap_or(0), conf_state: None };
        let snapshot = committed.cloned().unwrap_or(at_db);
        log.entries.retain(|entry| entry.index > snapshot.index);
        let db = if db.consistent_index < snapshot.index { db_for(layout, snapshot.index, Ok(Some(db)))? } else { db };
        if let Some(mark) = log.snapshots.iter().rfind(|mark| mark.index > snapshot.index.max(log.last_index()))
            && mark.index <= log.state.commit
        {
            let file = layout.snap.join(SnapName { term: mark.term, index: mark.index }.to_string());
            return Err(missing_db(&file));
        }
        Self { snapshot, v2: v2::Store::default(), membership: None, db, log, warnings: Vec::new() }.checked(layout)
    }

    fn checked(self, layout: &Layout) -> Result<Self> {
        let (index, log, db) = (self.snapshot.index, &self.log, &self.db);
        let consistent = db.consistent_index;
        // 3.0 and 3.1 save no index until a v3 request arrives. Any later etcd saves one with each snapshot.
        let version = self.membership.as_ref().and_then(|membership| membership.version);
        let never_saved = consistent == 0 && !version.is_some_and(|version| version.has(Feature::SnapDbSwap));
        if consistent == 0 && db.backend.history.revision > 1 {
            return Err(Error::damaged(&layout.db(), 0, "it has keys, but no record of which entries are in it"));
        }
        if consistent < index && !never_saved {
            if db.bolt.is_none() {
                return Err(missing_db(&layout.db()));
            }
            let what = format!("it holds entries up to {consistent}, but the raft snapshot is at {index}");
            return Err(Error::damaged(&layout.db(), 0, format!("it is older than its snapshot: {what}"))
                .note("The writes between the two would be lost."));
        }
        log.check_whole_after(index)?;
        let last = log.last_index().max(index);
        if log.state.commit > last {
            return Err(log.ends_early(format!("entries up to {} were committed", log.state.commit)));
        }
        if consistent > last {
            return Err(log
                .ends_early(format!("the db has applied entries up to {consistent}"))
                .hint("a member of a cluster that was killed may catch up if its own etcd is started once"));
        }
        Ok(self)
    }
}

/// The db that goes with the raft snapshot at `index`: one received from the leader may not have its name yet.
fn db_for(layout: &Layout, index: u64, db: Result<Option<Db>>) -> Result<Db> {
    let received: PathBuf = layout.snap.join(format!("{index:016x}.snap.db"));
    match db? {
        Some(db) if db.consistent_index >= index => Ok(db),
        _ if received.exists() => Db::open(&received),
        db => Ok(db.unwrap_or_default()),
    }
}

/// Keeps the entries after the snapshot, less those that are in the db and concern nothing else.
fn read_log(layout: &Layout, snapshot: u64, db: &Db) -> Result<Log> {
    let in_db = db.consistent_index;
    Log::read(layout, snapshot, |entry| {
        entry.index > snapshot && !(entry.index <= in_db && concerns_only_the_db(entry))
    })
}
