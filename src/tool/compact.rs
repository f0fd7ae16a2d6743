//! Rewrites a stopped member without its free pages and, where that cannot make it diverge, without its history.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::format::record::AlarmKind;
use crate::member::disk::Disk;
use crate::member::{DataDir, Kept, Layout, Member, Original, Replay, write};
use crate::text::size;

/// etcd's default for `--quota-backend-bytes`.
pub const DEFAULT_QUOTA: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Revision {
    Latest,
    At(i64),
}

impl FromStr for Revision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse() {
            Ok(revision @ 1..) => Ok(Self::At(revision)),
            _ if text.trim().eq_ignore_ascii_case("latest") => Ok(Self::Latest),
            _ => Err(Error::usage("give a revision of 1 or more, or `latest`")),
        }
    }
}

#[derive(Serialize)]
pub struct Compacted {
    pub db_bytes_before: u64,
    pub db_bytes: u64,
    pub revision: i64,
    /// 0 if there never was a compaction.
    pub compact_revision: i64,
    pub alarm: Option<AlarmOutcome>,
    pub kept_original_bytes: u64,
    #[serde(skip)]
    flags: String,
}

/// What became of a NOSPACE alarm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum AlarmOutcome {
    Cleared,
    StillOverQuota,
    /// Alarms are replicated, so one member of several must not clear its copy.
    LeftToTheCluster,
}

pub fn compact(layout: &Layout, revision: Option<Revision>, quota: u64) -> Result<Compacted> {
    if !layout.root.is_file() && DataDir::is_settled(layout)? && !layout.has_member()? {
        // Says so, before taking the lock would create the directory.
        Member::load(layout, Replay::Nothing)?;
    }
    let mut dir = DataDir::lock(layout, Disk::default())?;
    let mut member = dir.load(Replay::Safe)?;
    if member.origin.db.is_none() && revision.is_some() {
        return Err(Error::refused(format!("etcd {} keeps no history to drop", member.origin.version))
            .hint("leave out --revision"));
    }
    if let Some(revision) = revision {
        drop_history(&mut member, revision)?;
    }
    let alarm = member.v3.has_alarm(AlarmKind::NoSpace).then(|| review_alarm(&mut member, quota)).transpose()?;
    dir.rewrite(&mut member, Original::Keep)?;
    Ok(Compacted {
        db_bytes_before: member.origin.db_bytes(),
        db_bytes: layout.db().metadata().map_or(0, |db| db.len()),
        revision: member.v3.history.revision,
        compact_revision: member.v3.history.compacted.unwrap_or(0),
        alarm,
        kept_original_bytes: Kept::bytes(layout)?,
        flags: layout.flags(),
    })
}

fn drop_history(member: &mut Member, revision: Revision) -> Result<()> {
    let history = &mut member.v3.history;
    let revision = match revision {
        Revision::Latest => history.revision,
        Revision::At(revision) => revision,
    };
    if history.compacted >= Some(revision) {
        return Ok(());
    }
    super::readable_revision(history, Some(revision))?;
    if !member.origin.sole {
        return Err(Error::refused("history cannot be dropped on one member of several")
            .note("Its hash would differ from its peers', and etcd would take that for corruption.")
            .hint(format!(
                "run `etcdctl compact {revision}` on the running cluster, then `migrate compact` without --revision"
            )));
    }
    history.compact(revision);
    Ok(())
}

fn review_alarm(member: &mut Member, quota: u64) -> Result<AlarmOutcome> {
    if !member.origin.sole {
        return Ok(AlarmOutcome::LeftToTheCluster);
    }
    // So that measuring and writing share one pass to find the rows that stay.
    member.v3.history = member.v3.history.with_compaction_finished()?;
    if write::measure_db(member, member.origin.version)?.bytes >= quota {
        return Ok(AlarmOutcome::StillOverQuota);
    }
    member.v3.alarms.retain(|alarm| alarm.kind() != AlarmKind::NoSpace);
    Ok(AlarmOutcome::Cleared)
}

impl Display for Compacted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (before, after, oldest) = (size(self.db_bytes_before), size(self.db_bytes), self.compact_revision.max(1));
        match self.db_bytes {
            0 => writeln!(f, "The WAL is folded into one raft snapshot.")?,
            _ => {
                writeln!(f, "The db went from {before} to {after}, and holds revisions {oldest} to {}.", self.revision)?
            }
        }
        match self.alarm {
            None => {}
            Some(AlarmOutcome::Cleared) => writeln!(f, "The NOSPACE alarm is cleared.")?,
            Some(AlarmOutcome::StillOverQuota) => {
                writeln!(f, "The NOSPACE alarm stays: drop history with --revision, or raise --quota-backend-bytes.")?;
            }
            Some(AlarmOutcome::LeftToTheCluster) => {
                writeln!(
                    f,
                    "The NOSPACE alarm is the cluster's: once every member has room, run `etcdctl alarm disarm`."
                )?;
            }
        }
        let kept = size(self.kept_original_bytes);
        write!(f, "The original is kept ({kept}): `migrate clean {}` frees that space.", self.flags)
    }
}
