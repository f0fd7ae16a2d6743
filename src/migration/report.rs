//! What a migration found and did, or would do.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use crate::error::{Error, Kind, Result};
use crate::member::{Layout, Member, VersionFile};
use crate::plan::{Blocker, Found, Plan, Scope, Step};
use crate::site;
use crate::text::{count, number, printable, size};
use crate::version::{Feature, Minor, Storage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// The directory is at the target already.
    None,
    /// It holds no data, and only gets a `version.txt`.
    Create,
    /// The target boots it as it is, so only `version.txt` changes.
    Record,
    Rewrite,
}

#[derive(Clone, Debug, Serialize)]
pub struct StepReport {
    #[serde(flatten)]
    pub step: Step,
    pub description: String,
    pub reverse: Option<Step>,
    pub notes: Vec<String>,
    /// What a site step adds, changes and deletes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<site::Report>,
}

impl StepReport {
    pub(super) fn new(step: &Step) -> Self {
        Self {
            step: step.clone(),
            description: step.to_string(),
            reverse: step.reverse(),
            notes: Vec::new(),
            keys: None,
        }
    }
}

/// The member before the migration.
#[derive(Clone, Debug, Serialize)]
pub struct Before {
    pub version: Minor,
    pub scope: Scope,
    pub member: String,
    pub members: usize,
    pub v2_keys: u64,
    pub revision: Option<i64>,
    pub db_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(serialize_with = "as_text")]
    pub data_dir: PathBuf,
    /// `None` if the data was not loaded: there is none, or nothing to do.
    pub found: Option<Before>,
    pub target: VersionFile,
    pub action: Action,
    pub steps: Vec<StepReport>,
    pub blockers: Vec<Blocker>,
    /// Site steps that one member of several leaves to `migrate steps apply --endpoints`.
    pub pending: Vec<site::Due>,
    /// Whether the action was taken, rather than planned.
    pub done: bool,
    /// Whether a swap that an earlier run had begun was finished first.
    pub resumed: bool,
    pub in_use: bool,
    pub bytes_needed: Option<u64>,
    pub bytes_free: Option<u64>,
    /// Of the v3 store, afterwards.
    pub revision: Option<i64>,
    pub rows_compared: Option<u64>,
    pub kept_bytes: Option<u64>,
}

fn as_text<S: serde::Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl Report {
    pub(super) fn new(layout: &Layout, target: VersionFile, action: Action) -> Self {
        Self { data_dir: layout.root.clone(), done: action == Action::None, ..Self::blank(target, action) }
    }

    fn blank(target: VersionFile, action: Action) -> Self {
        Self {
            data_dir: PathBuf::new(),
            found: None,
            target,
            action,
            steps: Vec::new(),
            blockers: Vec::new(),
            pending: Vec::new(),
            done: false,
            resumed: false,
            in_use: false,
            bytes_needed: None,
            bytes_free: None,
            revision: None,
            rows_compared: None,
            kept_bytes: None,
        }
    }

    pub(super) fn of_plan(member: &Member, found: &Found, plan: &Plan) -> Self {
        let action = match plan.rewrite {
            true => Action::Rewrite,
            false if found.recorded.as_ref() == Some(&plan.target) => Action::None,
            false => Action::Record,
        };
        let members = &member.origin.membership.members;
        let name = members.get(&member.id).map(|peer| printable(&peer.name)).filter(|name| !name.is_empty());
        let before = Before {
            version: found.version,
            scope: found.scope,
            member: name.unwrap_or_else(|| member.id.to_string()),
            members: members.len(),
            v2_keys: found.v2.keys,
            revision: found.v3_in_use.then_some(member.v3.history.revision),
            db_bytes: member.origin.db_bytes(),
        };
        Self {
            found: Some(before),
            steps: plan.steps.iter().map(StepReport::new).collect(),
            blockers: plan.blockers.clone(),
            ..Self::blank(plan.target.clone(), action)
        }
    }

    /// A refusal becomes one of the plan's blockers; any other error ends the run.
    pub(super) fn block(&mut self, error: Error) -> Result<()> {
        if error.kind != Kind::Refused {
            return Err(error);
        }
        self.blockers.push(error.into());
        Ok(())
    }

    /// Fails if there are blockers.
    pub fn refusal(&self) -> Result<()> {
        let Some((first, others)) = self.blockers.split_first() else { return Ok(()) };
        let mut error = Error::refused(format!("cannot migrate to {}: {}", self.target.version, first.reason));
        error.notes = others.iter().map(|blocker| format!("Also: {}", blocker.reason)).collect();
        error.hints = self.blockers.iter().map(|blocker| blocker.hint.clone()).collect();
        Err(error)
    }

    fn write_steps(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (n, step) in (1..).zip(&self.steps) {
            let final_word =
                if matches!(step.step, Step::DropV2 { .. }) { " (no reverse but `migrate undo`)" } else { "" };
            let line = step.keys.as_ref().map_or(step.description.clone(), ToString::to_string);
            writeln!(f, "{n:>3}  {}{final_word}", line.trim_end())?;
            step.notes.iter().try_for_each(|note| writeln!(f, "       {note}"))?;
        }
        Ok(())
    }

    fn write_plan(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.found {
            Some(found) => writeln!(f, "Found   {found}")?,
            None => writeln!(
                f,
                "Found   no etcd data in {}; if you expected some, check the path",
                self.data_dir.display()
            )?,
        }
        if self.found.is_some() {
            let state = if self.in_use { "in use, so stop etcd before the run" } else { "not in use" };
            let space = self.bytes_needed.zip(self.bytes_free);
            let space = space.map(|(needed, free)| format!("; {} needed, {} free", size(needed), size(free)));
            writeln!(f, "Checks  {state}; files intact{}", space.unwrap_or_default())?;
        }
        self.write_steps(f)?;
        let next = "Nothing was changed. Run the same command without `plan` to";
        match self.action {
            _ if !self.blockers.is_empty() => Ok(()),
            Action::None => writeln!(f, "Nothing to do: it is at {}.", self.target),
            Action::Create => writeln!(f, "{next} prepare it for a new member of {}.", self.target),
            Action::Record => writeln!(f, "No rewrite is needed. {next} record {}.", self.target),
            Action::Rewrite => writeln!(f, "{next} apply it."),
        }
    }

    fn write_result(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dir, target) = (self.data_dir.display(), &self.target);
        match (self.action, &self.found) {
            (Action::None, _) if self.resumed => {
                writeln!(f, "Finished an interrupted migration: {dir} is at {target}.")?
            }
            (Action::None, _) => return writeln!(f, "Nothing to do: {dir} is at {target}."),
            (Action::Rewrite, Some(found)) => {
                self.write_steps(f)?;
                write!(f, "Migrated {dir} from {} to {target}: the data read back matches", found.version)?;
                match self.revision.zip(self.rows_compared) {
                    Some((revision, rows)) => writeln!(f, " ({}, revision {}).", count(rows, "row"), number(revision))?,
                    None => writeln!(f, ".")?,
                }
                let kept = size(self.kept_bytes.unwrap_or(0));
                writeln!(f, "The original is kept ({kept}): `migrate undo` puts it back, `migrate clean` deletes it.")?;
            }
            (_, Some(found)) => {
                let (from, to) = (found.version, target.minor());
                writeln!(f, "Checked {dir} and recorded {target}: etcd {to} starts on this {from} data as it is.")?;
            }
            (_, None) => {
                writeln!(f, "{dir} holds no etcd data, so etcd will start a new member there; recorded {target}.")?
            }
        }
        if target.storage == Storage::Etcd2 && !target.minor().has(Feature::V2ApiByDefault) {
            writeln!(f, "Start etcd with --enable-v2, or it will not serve the data.")?;
        }
        Ok(())
    }
}

impl fmt::Display for Before {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "etcd {} data of ", self.version)?;
        match self.scope {
            Scope::Sole => write!(f, "sole member {}", self.member)?,
            _ => write!(f, "{}, one of {}", self.member, count(self.members, "member"))?,
        }
        let v2 = (self.v2_keys > 0).then(|| count(self.v2_keys, "v2 key"));
        let v3 = self.revision.map(|revision| format!("v3 revision {} ({})", number(revision), size(self.db_bytes)));
        let stores: Vec<_> = v2.into_iter().chain(v3).collect();
        write!(f, ": {}", if stores.is_empty() { "no keys".into() } else { stores.join(", ") })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.done { self.write_result(f) } else { self.write_plan(f) }?;
        if !self.pending.is_empty() {
            writeln!(f, "{}", site::pending(&self.pending))?;
        }
        Ok(())
    }
}
