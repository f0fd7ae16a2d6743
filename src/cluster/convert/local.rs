//! `cluster convert`: every directory is on this host.

use super::receipt::most_advanced;
use super::{Conversion, Converted, Mark, Stopped, converted_already};
use crate::error::{Error, Kind, Result};
use crate::member::{Layout, Replay, VersionFile};
use crate::migration::Action;

const NEXT: &str = "run the same `migrate cluster convert` again to finish";

/// A kill leaves every directory fenced, or all of them converted; the same call finishes the job.
pub fn convert(layouts: &[Layout], conversion: &Conversion) -> Result<Converted> {
    let mut members = Stopped::open_all(layouts, &conversion.disk)?;
    let receipts: Vec<_> = members.iter().map(|stopped| stopped.receipt.clone()).collect();
    let source = most_advanced(&receipts)?;
    let marks = members.iter().map(Stopped::mark).collect::<Result<Vec<_>>>()?;
    if let Some(mark) = marks.iter().flatten().find(|mark| mark.position == receipts[source].last) {
        tracing::info!("finishing an interrupted conversion");
        let converted = hand_out(&mut members, source, *mark).map_err(still_fenced)?;
        if converted.version.starts_with(&format!("{}/", conversion.goal.version)) {
            return Ok(converted);
        }
        drop(members);
        return convert(layouts, conversion);
    }

    if marks.iter().flatten().any(|mark| mark.exported) {
        return Err(converted_already());
    }

    let made = conversion.make(&members[source], &receipts)?;
    if let Some(stranger) = members.iter().find(|own| !made.member.membership.members.contains_key(&own.member.id)) {
        let (root, id) = (stranger.dir.layout.root.display(), stranger.member.id);
        return Err(Error::refused(format!("{root} is of member {id}, which has been removed")).hint("leave it out"));
    }
    let target = &made.report.target;
    let is_there = |own: &Stopped| own.member.origin.version == target.minor() && !own.member.origin.db_drift.any;
    if made.report.action != Action::Rewrite && !made.mark.rekeyed && members.iter().all(is_there) {
        for own in &mut members {
            own.dir.record_version(target)?;
            own.dir.release()?;
        }
        return Ok(Converted { steps: Vec::new(), source: None, ..made.summary(&receipts[source]) });
    }

    let was_held = members.iter().map(Stopped::is_held).collect::<Result<Vec<_>>>()?;
    let first = members.iter_mut().try_for_each(|own| own.hold(NEXT, Some(made.mark)));
    match first.and_then(|()| members[source].install(&made.member, target, made.mark)) {
        // Such as a value that no key opens, or a lack of space: nothing was replaced, so the old cluster may run.
        Err(error) if error.kind == Kind::Refused => {
            let ours = members.iter_mut().zip(was_held).filter(|(_, was_held)| !was_held);
            return ours.into_iter().try_for_each(|(own, _)| own.dir.release()).and(Err(error));
        }
        installed => installed.map_err(still_fenced)?,
    }
    members[source].receipt.last = made.mark.position;
    let handed_out = hand_out(&mut members, source, made.mark).map_err(still_fenced)?;
    Ok(Converted {
        data_dirs: handed_out.data_dirs,
        originals_kept: !made.mark.rekeyed,
        ..made.summary(&receipts[source])
    })
}

/// Copies what was written for `source`: making it a second time would give other nonces, and so other data.
fn hand_out(members: &mut [Stopped], source: usize, mark: Mark) -> Result<Converted> {
    let converted = members[source].dir.load(Replay::Nothing)?;
    let layout = &members[source].dir.layout;
    let missing = || Error::failed(format!("{} is missing", layout.version_file().display()));
    let version = VersionFile::read(layout)?.ok_or_else(missing)?;
    for own in members.iter_mut().filter(|own| own.receipt.last != mark.position) {
        own.hold(NEXT, Some(mark))?;
        own.install(&converted, &version, mark)?;
    }
    members.iter_mut().try_for_each(|own| own.dir.release())?;
    Ok(Converted {
        version: version.to_string(),
        revision: converted.v3.history.revision,
        data_dirs: members.iter().map(|own| own.dir.layout.root.clone()).collect(),
        originals_kept: !mark.rekeyed,
        ..Converted::default()
    })
}

fn still_fenced(error: Error) -> Error {
    Error { kind: Kind::Failed, ..error }.note("The directories are fenced, so etcd will not start on them.").hint(NEXT)
}
