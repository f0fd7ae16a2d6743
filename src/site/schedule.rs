//! Which steps are due, in what order and direction. Touches no file, socket or plugin.

use std::fmt::{self, Display};

use serde::Serialize;

use super::ledger::{Ledger, Record};
use super::{Direction, Steps};
use crate::error::{Error, Result};
use crate::text::sample;
use crate::version::Minor;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Due {
    pub name: String,
    pub direction: Direction,
}

impl Display for Due {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.direction == Direction::Up { "apply" } else { "revert" };
        write!(f, "{verb} step {}", self.name)
    }
}

/// What to tell the operator of one member of several, whose keys may change only through raft.
pub fn pending(due: &[Due]) -> String {
    let due = sample(due);
    format!(
        "Pending, as this is one member of several: {due}. Run `migrate steps apply --steps FILE --endpoints URLS`."
    )
}

impl Steps {
    /// What a migration from one version to another calls for: reversals, newest first, then whatever has been reached
    /// and not applied. One migration over several versions gives the same order as one for each.
    pub fn due(&self, ledger: &Ledger, from: Minor, to: Minor) -> Result<Vec<Due>> {
        let left = |_: &str, record: &Record| record.fingerprint.at.is_some_and(|at| at > to);
        let mut reached: Vec<_> = self.steps.iter().filter(|s| s.fingerprint.at.is_none_or(|at| at <= to)).collect();
        reached.sort_by_key(|step| step.fingerprint.at.max(Some(from)));
        self.schedule(ledger, left, reached.iter().map(|step| step.name.as_str()))
    }

    /// Applies the named steps or, with no names, does all that is due at `version`.
    pub fn to_apply(&self, ledger: &Ledger, version: Minor, names: &[String]) -> Result<Vec<Due>> {
        for name in names {
            if let Some(at) = self.get(name)?.fingerprint.at.filter(|at| *at > version) {
                return Err(Error::refused(format!("step {name} belongs to etcd {at}, and the data is at {version}")));
            }
        }
        let mut due = self.due(ledger, version, version)?;
        due.retain(|due| names.is_empty() || names.contains(&due.name) || is_unfinished(ledger, &due.name));
        Ok(due)
    }

    /// Reverts the named steps or, with no names, every step of the file.
    pub fn to_revert(&self, ledger: &Ledger, names: &[String]) -> Result<Vec<Due>> {
        names.iter().try_for_each(|name| self.get(name).map(drop))?;
        let chosen =
            |name: &str| if names.is_empty() { self.get(name).is_ok() } else { names.iter().any(|n| n == name) };
        self.schedule(ledger, |name, _| chosen(name), [])
    }

    fn schedule<'a>(
        &self,
        ledger: &Ledger,
        revert: impl Fn(&str, &Record) -> bool,
        apply: impl IntoIterator<Item = &'a str>,
    ) -> Result<Vec<Due>> {
        self.refuse_changed(ledger)?;
        let due = |name: &str, direction| Due { name: name.into(), direction };
        let (mut unfinished, mut reversals) = (Vec::new(), Vec::new());
        for (name, record) in ledger.in_order().into_iter().rev() {
            // Half-done data suits neither direction, so an interrupted run is always finished first.
            let interrupted = record.unfinished.as_ref().map(|cursor| cursor.direction);
            if let Some(direction) = interrupted {
                self.require(name, "was interrupted")?;
                unfinished.push(due(name, direction));
            }
            if revert(name, record) && interrupted != Some(Direction::Down) {
                if !record.reversible {
                    return Err(Error::refused(format!("step {name} ({}) cannot be reversed", record.plugin))
                        .hint("go back to data from before it, with `migrate undo` or a snapshot")
                        .hint(format!(
                            "or keep its changes and drop its record: `migrate steps forget --step {name}`"
                        )));
                }
                self.require(name, "has to be reverted")?;
                reversals.push(due(name, Direction::Down));
            }
        }
        let mut all = [unfinished, reversals].concat();
        for name in apply {
            if !ledger.records.contains_key(name) || all.contains(&due(name, Direction::Down)) {
                all.push(due(name, Direction::Up));
            }
        }
        Ok(all)
    }

    fn require(&self, name: &str, why: &str) -> Result<()> {
        self.get(name).map(drop).map_err(|_| {
            Error::refused(format!("step {name} {why}, and no steps file that holds it was given"))
                .hint("pass --steps with the file that it was applied from")
                .hint(format!("or keep its changes and drop its record: `migrate steps forget --step {name}`"))
        })
    }

    fn refuse_changed(&self, ledger: &Ledger) -> Result<()> {
        for step in &self.steps {
            let name = &step.name;
            if let Some(what) =
                ledger.records.get(name).and_then(|record| record.fingerprint.difference(&step.fingerprint))
            {
                return Err(Error::refused(format!("step {name} has changed since it was applied: its {what}"))
                    .hint("put the old one back, and give a new step a new name")
                    .hint(format!("or, if it still means the same: `migrate steps accept --step {name}`")));
            }
        }
        Ok(())
    }
}

fn is_unfinished(ledger: &Ledger, name: &str) -> bool {
    ledger.records.get(name).is_some_and(|record| record.unfinished.is_some())
}

#[cfg(test)]
mod tests {
    use super::super::file::{Code, Step};
    use super::super::ledger::Cursor;
    use super::*;

    /// `NAME` or `NAME@VERSION` for each step.
    fn file(steps: &str) -> Steps {
        let step = |word: &str| {
            let (name, at) = word.split_once('@').map_or((word, None), |(name, at)| (name, at.parse().ok()));
            let mut step = Step::new(name.into(), String::new(), Code::AttachLease, serde_json::json!({}));
            step.fingerprint.at = at;
            step
        };
        Steps { steps: steps.split_whitespace().map(step).collect(), ..Steps::default() }
    }

    fn applied(steps: &str) -> Ledger {
        let record = |(order, step): (u64, Step)| {
            let (plugin, applied, leases) = Default::default();
            let fingerprint = step.fingerprint;
            (step.name, Record { order, plugin, fingerprint, reversible: true, applied, leases, unfinished: None })
        };
        Ledger { records: (1..).zip(file(steps).steps).map(record).collect(), ..Ledger::default() }
    }

    fn words(due: Result<Vec<Due>>) -> String {
        let word = |due: &Due| format!("{}{}", if due.direction == Direction::Up { '+' } else { '-' }, due.name);
        due.map_or_else(|error| error.message, |due| due.iter().map(word).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn steps_run_by_version_then_by_file_order_and_come_back_in_reverse() {
        let steps = file("late@3.7 z@3.6 past@3.3 any a@3.6 soon@3.5");
        let due = |ledger, from, to| words(steps.due(&applied(ledger), Minor(3, from), Minor(3, to)));
        assert_eq!(due("", 4, 6), "+past +any +soon +z +a");
        assert_eq!(due("past@3.3 any", 4, 4), "");
        let all = "past@3.3 any soon@3.5 z@3.6 a@3.6";
        assert_eq!(due(all, 6, 7), "+late");
        assert_eq!(due(all, 6, 5), "-a -z");
        assert_eq!(due(all, 5, 5), "-a -z", "left pending by a member's way back");
        assert_eq!(due(all, 6, 2), "-a -z -soon -past");
    }

    #[test]
    fn revert_follows_the_ledger_and_leaves_the_steps_of_other_files() {
        assert_eq!(words(file("a b").to_revert(&applied("a b other"), &["a".into()])), "-a");
        assert_eq!(words(file("a b").to_revert(&applied("b a other"), &[])), "-a -b");
    }

    #[test]
    fn an_interrupted_run_is_finished_before_it_is_turned_round() {
        for (direction, apply, revert) in [(Direction::Up, "+a", "+a -a"), (Direction::Down, "-a +a", "-a")] {
            let mut ledger = applied("a");
            let cursor = Cursor { direction, start_revision: 1, after: Vec::new(), own_keys: 0, run: 0 };
            ledger.records.get_mut("a").unwrap().unfinished = Some(cursor);
            assert_eq!(words(file("a").to_apply(&ledger, Minor(3, 5), &[])), apply);
            assert_eq!(words(file("a").to_revert(&ledger, &[])), revert);
        }
    }
}
