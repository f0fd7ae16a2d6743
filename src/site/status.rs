//! The steps file beside the ledger, and the two corrections that an operator can make to the ledger.

use std::fmt::{self, Display};

use serde::Serialize;

use super::ledger::{Ledger, Record};
use super::{Direction, Steps};
use crate::error::{Error, Result};
use crate::version::Minor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Applied,
    Pending,
    Waiting,
    Interrupted,
    Changed,
    Unlisted,
}

#[derive(Serialize)]
struct Row {
    name: String,
    state: State,
    plugin: String,
    at: Option<Minor>,
    applied: Option<jiff::Timestamp>,
    reversible: Option<bool>,
    detail: String,
}

#[derive(Serialize)]
pub struct Status {
    version: Minor,
    steps: Vec<Row>,
}

impl Status {
    /// Whether a step has changed under its recorded name, or is half done.
    pub fn has_fault(&self) -> bool {
        self.steps.iter().any(|row| matches!(row.state, State::Changed | State::Interrupted))
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.steps.is_empty() {
            return f.write_str("There are no steps.");
        }
        let width = |column: fn(&Row) -> &String| self.steps.iter().map(|row| column(row).len()).max().unwrap_or(0);
        let (names, plugins) = (width(|row| &row.name).max(4), width(|row| &row.plugin).max(6));
        writeln!(f, "{:names$}  {:plugins$}  AT   STATE", "STEP", "PLUGIN")?;
        for Row { name, state, plugin, at, detail, .. } in &self.steps {
            let at = at.map_or("-".into(), |at| at.to_string());
            let state = format!("{state:?}").to_lowercase();
            writeln!(f, "{name:names$}  {plugin:plugins$}  {at:3}  {state}: {detail}")?;
        }
        Ok(())
    }
}

impl Steps {
    /// Recorded steps in the order of their application, then the others. Starts no plugin.
    pub fn status(&self, ledger: &Ledger, version: Minor) -> Status {
        let recorded = ledger.in_order().into_iter().map(|(name, record)| {
            let difference = self.get(name).map(|step| step.fingerprint.difference(&record.fingerprint));
            let when = format!("{}{}", record.applied, if record.reversible { "" } else { ", irreversible" });
            let (state, detail) = match (difference, &record.unfinished) {
                (Ok(Some(what)), _) => (State::Changed, format!("its {what}, since it was applied at {when}")),
                (_, Some(cursor)) => {
                    let command = if cursor.direction == Direction::Up { "apply" } else { "revert" };
                    (State::Interrupted, format!("unless it is still running, `migrate steps {command}` finishes it"))
                }
                _ if record.fingerprint.at.is_some_and(|at| at > version) => {
                    (State::Pending, format!("the data is back at {version}, so `migrate steps apply` reverts it"))
                }
                (Ok(None), None) => (State::Applied, when),
                (Err(_), None) => (State::Unlisted, format!("not in the file, but applied at {when}")),
            };
            let (plugin, at) = (record.plugin.clone(), record.fingerprint.at);
            let (applied, reversible) = (Some(record.applied), Some(record.reversible));
            Row { name: name.clone(), state, plugin, at, applied, reversible, detail }
        });
        let others = self.steps.iter().filter(|step| !ledger.records.contains_key(&step.name)).map(|step| {
            let at = step.fingerprint.at;
            let (state, detail) = match at {
                Some(at) if at > version => (State::Waiting, format!("the data is at {version}")),
                _ => (State::Pending, "`migrate steps apply` runs it".into()),
            };
            let (name, plugin) = (step.name.clone(), step.plugin.clone());
            Row { name, state, plugin, at, applied: None, reversible: None, detail }
        });
        Status { version, steps: recorded.chain(others).collect() }
    }

    /// The record of an applied step, as if it had been applied from this file.
    pub fn accepted(&self, ledger: &Ledger, name: &str) -> Result<Record> {
        let old = ledger.require(name)?.clone();
        let Record { plugin, fingerprint, reversible, .. } = self.task(name, Direction::Up)?.new_record(old.order);
        // What the old code destroyed, no new config brings back.
        Ok(Record { plugin, fingerprint, reversible: reversible && old.reversible, ..old })
    }
}

impl Ledger {
    pub fn require(&self, name: &str) -> Result<&Record> {
        self.records.get(name).ok_or_else(|| {
            Error::refused(format!("no step named {name} has been applied")).hint("`migrate steps status` lists them")
        })
    }
}
