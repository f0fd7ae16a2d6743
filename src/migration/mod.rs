//! The pipeline: lock, load, plan, steps, write, read back and compare, swap.

mod prepare;
mod report;
pub mod undo;
pub mod verify;

use std::borrow::Cow;

pub use prepare::prepare;
pub use report::{Action, Report, StepReport};

use crate::error::{Error, Result};
use crate::member::disk::Disk;
use crate::member::{DataDir, Kept, Layout, Member, Original, Replay, VersionFile};
use crate::plan::{Goal, Scope, V2Choice};
use crate::version::Feature;

/// Brings a stopped member's directory to the goal.
pub fn run(layout: &Layout, goal: &Goal, disk: Disk) -> Result<Report> {
    goal.check()?;
    if let Some(recorded) = already_there(layout, goal)? {
        return Ok(Report::new(layout, recorded, Action::None));
    }
    if !layout.root.exists() {
        // Before the directory is created: a WAL with nothing beside it means that the path is wrong.
        check_no_orphan_wal(layout)?;
    }
    let mut dir = DataDir::lock(layout, disk)?;
    let recorded = VersionFile::read(layout)?;
    let mut report = if layout.has_member()? {
        let mut member = dir.load(Replay::Safe)?;
        tracing::debug!("loaded");
        let scope = scope_of(&member);
        let mut report = Report {
            data_dir: layout.root.clone(),
            ..prepare(&mut member, scope, recorded, goal, Some(&layout.root))?
        };
        report.refusal()?;
        if report.action == Action::Rewrite {
            tracing::debug!("steps done");
            report.rows_compared = Some(dir.replace(&mut member, &report.target, Original::Keep)?.digest.rows);
            report.kept_bytes = Some(Kept::bytes(layout)?);
        } else {
            check_rows(&member)?;
        }
        report
    } else {
        for_empty(layout, goal, recorded)
    };
    if matches!(report.action, Action::Create | Action::Record) {
        dir.record_version(&report.target)?;
    }
    report.done = true;
    report.resumed = dir.resumed;
    Ok(report)
}

/// What [`run`] would do, by the same checks. Changes nothing, and works beside a running etcd.
pub fn preview(layout: &Layout, goal: &Goal) -> Result<Report> {
    goal.check()?;
    DataDir::check_not_held(layout)?;
    DataDir::is_settled(layout)?;
    let recorded = VersionFile::read(layout)?;
    if !layout.has_member()? {
        return Ok(for_empty(layout, goal, recorded));
    }
    Member::read(&layout.root, Some(&layout.wal), Replay::Safe, |mut member| {
        let scope = scope_of(&member);
        let mut report = prepare(&mut member, scope, recorded.clone(), goal, None)?;
        (report.data_dir, report.in_use) = (layout.root.clone(), DataDir::is_in_use(layout));
        if report.action == Action::Rewrite && report.blockers.is_empty() {
            match DataDir::space_needed(layout, &member, goal.minor()) {
                Ok((needed, free)) => (report.bytes_needed, report.bytes_free) = (Some(needed), Some(free)),
                Err(error) => report.block(error)?,
            }
        } else {
            check_rows(&member)?;
        }
        Ok(report)
    })
}

fn scope_of(member: &Member) -> Scope {
    if member.origin.sole { Scope::Sole } else { Scope::OneOfSeveral }
}

/// The case on every boot, settled from `version.txt` and a few pages of the db, with no lock and no write.
fn already_there(layout: &Layout, goal: &Goal) -> Result<Option<VersionFile>> {
    let Some(recorded) = VersionFile::read(layout)? else { return Ok(None) };
    let may_move_v2 =
        matches!(goal.v2_data, Some(V2Choice::Convert | V2Choice::Drop)) && goal.minor().has(Feature::V2Data);
    let there = recorded.version == goal.version
        && goal.storage.is_none_or(|storage| storage == recorded.storage)
        && !may_move_v2
        && goal.site.is_empty()
        && DataDir::is_settled(layout)?
        && layout.has_member()?
        && layout.db_cluster_version().is_ok_and(|version| version == Some(goal.minor()));
    Ok(there.then_some(recorded))
}

fn check_no_orphan_wal(layout: &Layout) -> Result<()> {
    if layout.segments()?.is_empty() {
        return Ok(());
    }
    Err(Error::refused(format!("{} holds a WAL, but {} does not exist", layout.wal.display(), layout.root.display()))
        .hint("check --data-dir, and that its volume is mounted"))
}

fn for_empty(layout: &Layout, goal: &Goal, recorded: Option<VersionFile>) -> Report {
    let target = goal.for_empty_stores(recorded.as_ref());
    let action = if recorded.as_ref() == Some(&target) { Action::None } else { Action::Create };
    Report::new(layout, target, action)
}

/// Reads every row, as a rewrite would, so that a version is never recorded for a damaged db.
fn check_rows(member: &Member) -> Result<()> {
    member.v3.history.scan("checking the db", |_: Cow<'_, _>| Ok(()), Ok)
}
