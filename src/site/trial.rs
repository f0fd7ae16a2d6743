//! For plugin authors: what a step declares, and whether its `down` undoes its `up` on real data.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::{self, Display};

use serde::Serialize;
use twox_hash::XxHash3_128;

use super::offline::{Runner, stored};
use super::report::Keys;
use super::task::{Prefixes, Task};
use super::{Direction, Ledger, Report, Steps, sealing};
use crate::error::Result;
use crate::member::{Batch, Member};
use crate::text::{count, printable};

/// What a step may touch in one direction.
#[derive(Serialize)]
pub struct Declared {
    pub checks: Vec<String>,
    pub reads: Vec<String>,
    pub writes: Vec<String>,
    pub needs_values: bool,
    pub reversible: bool,
}

#[derive(Serialize)]
pub struct Trial {
    up: Report,
    /// None if the step is irreversible.
    down: Option<Report>,
    /// The keys that are missing, extra or different after up and down.
    unrestored: Keys,
}

impl Trial {
    pub fn passed(&self) -> bool {
        self.unrestored.count == 0
    }
}

impl Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { up, down, unrestored } = self;
        writeln!(f, "{up}")?;
        let Some(down) = down else { return f.write_str("down was not tried: the step is irreversible") };
        writeln!(f, "{down}")?;
        match unrestored.count {
            0 if up.added.count + up.changed.count + up.deleted.count == 0 => {
                f.write_str("up changes nothing here, so this data does not test down")
            }
            0 => f.write_str("ok: down undoes up"),
            wrong => write!(f, "FAILED: down does not restore {}: {unrestored}", count(wrong, "key")),
        }
    }
}

impl Steps {
    pub fn declared(&self, name: &str, direction: Direction) -> Result<Declared> {
        let Task { checks, reads, writes, needs_values, reversible, .. } = self.task(name, direction)?;
        let [checks, reads, writes] = [checks, reads, writes].map(|all| all.list().iter().map(printable).collect());
        Ok(Declared { checks, reads, writes, needs_values, reversible })
    }

    /// Tries each step in the order in which an upgrade would apply it, on the result of those before. It pays no heed
    /// to the member's version or to what has been applied.
    pub fn try_on(&self, mut member: Member) -> Result<Vec<Trial>> {
        let mut steps: Vec<_> = self.steps.iter().collect();
        steps.sort_by_key(|step| step.fingerprint.at);
        steps.into_iter().map(|step| self.try_step(&step.name, &mut member)).collect()
    }

    fn try_step(&self, name: &str, member: &mut Member) -> Result<Trial> {
        let (up_task, original) = (self.task(name, Direction::Up)?, member.clone());
        let mut runner = Runner::new(member, Ledger::default(), None);
        let up = runner.run(&up_task)?;
        let mut unrestored = Keys::default();
        if !up_task.reversible {
            return Ok(Trial { up, down: None, unrestored });
        }
        let (down_task, applied) = (self.task(name, Direction::Down)?, runner.member.clone());
        let down = runner.run(&down_task)?;
        let restored = std::mem::replace(member, applied);

        let touched = Prefixes::new(&[up_task.writes.list(), down_task.writes.list()].concat());
        let mut before = self.digests(&original, &touched)?;
        for (key, digest) in self.digests(&restored, &touched)? {
            if before.remove(&key) != Some(digest) {
                unrestored.add(&key);
            }
        }
        before.keys().for_each(|key| unrestored.add(key));
        Ok(Trial { up, down: Some(down), unrestored })
    }

    /// Of each live key, its plaintext and lease: sealing a value again gives other bytes.
    fn digests(&self, member: &Member, prefixes: &Prefixes) -> Result<HashMap<Vec<u8>, u128>> {
        let digest_batch = |batch: Cow<'_, Batch>| {
            let entries: Vec<_> = batch.rows().map(|row| stored(&row)).collect();
            let mut opened = vec![None; entries.len()];
            if let Some(keyrings) = &self.keyrings {
                sealing::open(keyrings, &entries, &mut opened, |_| true)?;
            }
            let digests = entries.iter().zip(&opened).map(|(entry, opened)| {
                let plaintext = opened.as_deref().unwrap_or(entry.value);
                (entry.key.to_vec(), XxHash3_128::oneshot_with_seed(entry.lease as u64, plaintext))
            });
            Ok(digests.collect::<Vec<_>>())
        };
        let mut all = HashMap::new();
        member.v3.history.live_at(i64::MAX, |key| prefixes.covers(key))?.scan(
            "comparing",
            digest_batch,
            |digests| {
                all.extend(digests);
                Ok(())
            },
        )?;
        Ok(all)
    }
}
