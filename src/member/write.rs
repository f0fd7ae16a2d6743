//! Writes a member as the smallest directory that the target boots, and proves by reading it back that it is whole.

use std::borrow::Cow;
use std::path::Path;

use twox_hash::XxHash3_128;

use super::backend::{KEY_BUCKET, LEASE_BUCKET, lease_pairs, small_buckets};
use super::disk::{Disk, NewFile, Ownership};
use super::layout::Layout;
use super::{Batch, Member, Replay};
use crate::error::{Error, Result};
use crate::format::bolt::{Leaves, Pairs, Writer};
use crate::format::raft::{Metadata, SnapshotMark};
use crate::format::snap::{self, SnapName};
use crate::format::wal::{self, SegmentName};
use crate::text::printable;
use crate::version::{Feature, Minor};

/// Stands for a sequence of rows. Each row's hash covers its place, so the sum need not be taken in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub rows: u64,
    sum: u128,
}

impl Digest {
    fn of(batch: &Batch) -> Self {
        let hash = |(key, value): (&[u8], &[u8])| {
            let hashes = [XxHash3_128::oneshot(key), XxHash3_128::oneshot(value)];
            XxHash3_128::oneshot(hashes.map(u128::to_le_bytes).as_flattened())
        };
        Self { rows: batch.pairs().len() as u64, sum: batch.pairs().iter().map(hash).fold(0, u128::wrapping_add) }
    }

    fn add(&mut self, other: Self) {
        *self = Self { rows: self.rows + other.rows, sum: self.sum.wrapping_add(other.sum) };
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    pub digest: Digest,
    pub bytes: u64,
}

/// Who owns each kind of file.
#[derive(Clone, Copy)]
pub(super) struct Owners {
    pub dir: Ownership,
    pub db: Ownership,
    pub snap: Ownership,
    pub wal: Ownership,
    pub version_file: Ownership,
}

impl Owners {
    /// As the present files have them; for a kind that is not there yet, as etcd's user would create it.
    pub fn of(layout: &Layout) -> Result<Self> {
        let first_of = |paths: &[&Path]| paths.iter().find_map(|path| Ownership::of(path));
        let root = Ownership::of(&layout.root).unwrap_or(Ownership::ours(0o700));
        let dir = first_of(&[&layout.snap, &layout.root.join("member")]).unwrap_or(root.with_mode(0o700));
        let wal = layout.segments()?.last().and_then(|name| Ownership::of(&layout.wal.join(name.to_string())));
        let wal = wal.unwrap_or(dir.with_mode(0o600));
        let snap = layout.snaps()?.last().and_then(|name| Ownership::of(&layout.snap.join(name.to_string())));
        Ok(Self {
            dir,
            db: Ownership::of(&layout.db()).unwrap_or(wal),
            // It can hold v2 data that until now was only in the WAL or the db, so it is no more open than those.
            snap: snap.unwrap_or(wal),
            wal,
            version_file: Ownership::of(&layout.version_file()).unwrap_or(dir.with_mode(0o644)),
        })
    }
}

/// Writes the member's db for `target` into `file`, and does not sync it.
pub fn db(member: &Member, target: Minor, file: &mut NewFile) -> Result<Written> {
    write_db(member, target, |offset, bytes| file.write_at(offset, bytes))
}

/// What [`db`] would write, at the cost of reading every row.
pub fn measure_db(member: &Member, target: Minor) -> Result<Written> {
    write_db(member, target, |_, _| Ok(()))
}

fn write_db(member: &Member, target: Minor, write_at: impl FnMut(u64, &[u8]) -> Result<()> + Send) -> Result<Written> {
    let mut writer = Writer::new(write_at);
    let mut digest = Digest::default();
    let pack = |batch: Cow<'_, Batch>| Ok((Digest::of(&batch), Leaves::pack(batch.pairs())));
    member.v3.history.with_compaction_finished()?.scan("writing the db", pack, |(part, leaves)| {
        digest.add(part);
        writer.append(leaves)
    })?;
    writer.end_bucket(KEY_BUCKET)?;
    writer.append(Leaves::pack(&lease_pairs(&member.v3)))?;
    writer.end_bucket(LEASE_BUCKET)?;
    for (name, content) in small_buckets(member, target) {
        let mut pairs = Pairs::default();
        content.iter().for_each(|(key, value)| pairs.push(key, value));
        writer.append(Leaves::pack(&pairs))?;
        writer.end_bucket(&name)?;
    }
    Ok(Written { digest, bytes: writer.finish()? })
}

/// The `.snap` file and the WAL segment.
pub(super) struct RaftFiles {
    name: SnapName,
    snap: [Vec<u8>; 3],
    pub wal: Vec<u8>,
}

impl RaftFiles {
    pub fn encode(member: &Member, target: Minor) -> Result<Self> {
        let raft = &member.raft;
        if raft.applied == 0 || !member.membership.members.contains_key(&member.id) {
            return Err(Error::refused(format!("member {} is not, or not yet, in its own list of members", member.id))
                .hint("if it has just joined, let its etcd catch up first; if it was removed, its data is of no use"));
        }
        let json = member.v2.to_json(&member.membership.to_v2(member.v2.index)).map_err(|path| {
            Error::refused(format!(
                "the v2 node {} is not UTF-8, which a snapshot cannot hold",
                printable(path.to_string())
            ))
            .hint("convert to --target-storage etcd3, which keeps the bytes, or rewrite that key as text")
        })?;
        let mut mark = SnapshotMark { index: raft.applied, term: raft.applied_term, conf_state: None };
        mark.conf_state = Some(member.membership.conf_state());
        let snap = snap::encode(&mark, json);
        mark.conf_state.take_if(|_| !target.has(Feature::RaftStateInDb));
        let metadata = Metadata { member_id: member.id.0, cluster_id: member.cluster_id.0 };
        let wal = wal::encode(metadata, &mark, &raft.tail, raft.state, target.has(Feature::Db));
        Ok(Self { name: SnapName { term: mark.term, index: mark.index }, snap, wal })
    }

    pub fn bytes(&self) -> u64 {
        self.snap.iter().chain([&self.wal]).map(|piece| piece.len() as u64).sum()
    }
}

/// Fills the empty directories of `to`, syncs the files, and reads them back.
pub(super) fn directory(
    disk: &Disk,
    member: &Member,
    target: Minor,
    raft: RaftFiles,
    to: &Layout,
    owners: &Owners,
) -> Result<Written> {
    disk.write(&to.snap.join(raft.name.to_string()), owners.snap, &raft.snap)?;
    disk.write(&to.wal.join(SegmentName::default().to_string()), owners.wal, &[&raft.wal])?;
    let mut written = Written { bytes: raft.bytes(), ..Written::default() };
    drop(raft);
    let mut file = target.has(Feature::Db).then(|| disk.create(&to.db(), owners.db)).transpose()?;
    if let Some(file) = &mut file {
        let db = db(member, target, file)?;
        written = Written { bytes: written.bytes + db.bytes, ..db };
    }
    tracing::debug!("written; syncing and reading back");
    std::thread::scope(|scope| {
        let synced = scope.spawn(|| file.as_mut().map_or(Ok(()), NewFile::sync));
        let compared = Member::load(to, Replay::Nothing).and_then(|read| {
            let ids = |member: &Member| (member.id, member.cluster_id);
            check_same("the ids", ids(&read) == ids(member))?;
            check_same("the raft state", read.raft == member.raft)?;
            check_same("the members", read.membership == member.membership && !read.origin.db_drift.any)?;
            check_same("the v2 store", read.v2 == member.v2)?;
            compare_db(member, &read, written.digest)
        });
        tracing::debug!("compared");
        synced.join().expect("a sync does not panic").and(compared)
    })?;
    Ok(written)
}

/// Checks that the v3 data that was `read` back is the member's, whose rows were written with `digest`.
pub fn compare_db(member: &Member, read: &Member, digest: Digest) -> Result<()> {
    let (ours, theirs) = (&member.v3, &read.v3);
    let revisions = |history: &super::History| (history.revision, history.compacted);
    check_same("the revision", revisions(&ours.history) == revisions(&theirs.history))?;
    check_same("the leases", ours.leases == theirs.leases)?;
    check_same("users and roles", ours.auth == theirs.auth)?;
    check_same("the alarms", ours.alarms == theirs.alarms && ours.downgrade == theirs.downgrade)?;
    check_same("other buckets", ours.foreign == theirs.foreign)?;
    let mut found = Digest::default();
    theirs.history.scan(
        "comparing the new db",
        |batch| Ok(Digest::of(&batch)),
        |part| {
            found.add(part);
            Ok(())
        },
    )?;
    check_same("the keys", found == digest)
}

fn check_same(what: &str, same: bool) -> Result<()> {
    let differs = || {
        Error::failed(format!("what was read back differs from what was written, in {what}"))
            .hint("check the disk and the memory of this machine; if they are sound, this is a bug in migrate")
    };
    same.ok_or_else(differs)
}
