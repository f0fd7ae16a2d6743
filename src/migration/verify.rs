//! A full check of a data directory or a snapshot file.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use crate::error::{Error, Kind, Result};
use crate::format::snap::Snap;
use crate::format::trailer;
use crate::member::log::Log;
use crate::member::{Batch, DataDir, Db, Layout, Member, Replay, Row};
use crate::text::{count, number, printable, sample, shell_word, size};

#[derive(Debug, serde::Serialize)]
pub struct Fault {
    pub damage: String,
    pub loss: String,
    pub remedy: String,
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Verified {
    /// What was checked and found sound.
    pub sound: Vec<String>,
    pub faults: Vec<Fault>,
}

const NO_LOSS: &str = "Nothing.";
const REPLACE: &str = "Replace this member from a healthy cluster, or restore it from a snapshot.";

impl Verified {
    fn fault(&mut self, damage: impl Into<String>, loss: impl Into<String>, remedy: impl Into<String>) {
        self.faults.push(Fault { damage: damage.into(), loss: loss.into(), remedy: remedy.into() });
    }
}

pub fn verify(path: &Path, wal_dir: Option<&Path>) -> Result<Verified> {
    let mut verified = Verified::default();
    if !path.is_dir() {
        path.metadata().map_err(|cause| Error::refused(format!("cannot verify {}: {cause}", path.display())))?;
        let checked = Member::load_snapshot(path).and_then(|member| {
            if !trailer::is_bare_db(path)? {
                trailer::check_trailer(path)?;
                verified.sound.push("the snapshot's SHA-256".into());
            }
            check_db(&member, &mut verified, "Take a new one.")
        });
        if let Err(error) = checked {
            verified.fault(error.message, "The snapshot cannot be restored.", "Use another, or take a new one.");
        }
        return Ok(verified);
    }

    let layout = Layout::new(path, wal_dir);
    if DataDir::is_in_use(&layout) {
        return Err(Error::refused(format!(
            "etcd is running on {}, and reuses pages while they are checked",
            path.display()
        ))
        .hint("stop it, or verify a snapshot from `migrate snapshot save`"));
    }
    let rewrite = format!("`migrate compact {}` writes the directory afresh.", layout.flags());
    let loaded = Member::read(path, wal_dir, Replay::Committed, |member| {
        check_db(&member, &mut verified, &rewrite).map(|()| member)
    });
    let member = match loaded {
        Ok(member) => member,
        Err(error) if error.kind == Kind::Failed => {
            let (loss, remedy) = what_is_left(&layout, &error);
            verified.fault(error.message, loss, remedy);
            return Ok(verified);
        }
        Err(error) => return Err(error),
    };
    let origin = &member.origin;
    verified
        .sound
        .push(format!("the db, the raft snapshot and the WAL agree, up to entry {}", number(member.raft.applied)));

    // The member loaded, so whatever else is damaged lies before its snapshot.
    let snaps = layout.snaps()?;
    let damaged: Vec<_> =
        snaps.iter().filter_map(|name| Snap::read(&layout.snap.join(name.to_string())).err()).collect();
    verified.sound.push(format!("{} pass their checksums", count(snaps.len() - damaged.len(), "raft snapshot")));
    damaged.into_iter().for_each(|error| verified.fault(error.message, NO_LOSS, &rewrite));
    match Log::read(&layout, 0, |_| false) {
        Ok(log) => {
            let bytes = size(log.segments.iter().map(|(_, segment)| segment.end).sum());
            let torn = log.segments.iter().any(|(_, segment)| segment.torn);
            let torn = if torn { "; the last ends in a write that was never finished or acknowledged" } else { "" };
            verified
                .sound
                .push(format!("every record in {} ({bytes}){torn}", count(log.segments.len(), "WAL segment")));
        }
        Err(error) => verified.fault(error.message, "Nothing, but etcd may not start.", &rewrite),
    }

    if !origin.disputed.is_empty() {
        let damage = format!("raft's configuration and the member list disagree on {}", sample(&origin.disputed));
        verified.fault(damage, "Writes, if this member counts another quorum than its peers.", REPLACE);
    }
    let drift = &origin.db_drift;
    if drift.any {
        let named = |what, ids: &Vec<_>| (!ids.is_empty()).then(|| format!("; {what}: {}", sample(ids)));
        let details = [
            named("zombies", &drift.zombies),
            named("voters listed as learners", &drift.false_learners),
            named("members listed as removed", &drift.false_removals),
        ];
        let details: String = details.into_iter().flatten().collect();
        let loss = "Nothing yet. From 3.6 etcd believes the db's copy, and could lose its quorum.";
        verified.fault(format!("the db's copy of the member list is wrong{details}"), loss, &rewrite);
    } else if origin.db.is_some() {
        verified.sound.push("the two copies of the member list agree".into());
    }
    Ok(verified)
}

/// What a member that does not load has lost, and what can still be had of it.
fn what_is_left(layout: &Layout, error: &Error) -> (String, String) {
    let db = Db::open(&layout.db()).and_then(|db| {
        db.backend.history.scan("checking the db", |_| Ok(()), Ok)?;
        Ok(db.backend.history.revision)
    });
    match db {
        Ok(revision @ 2..) => (
            format!("Any write after revision {}, where the db ends, and any v2 data.", number(revision)),
            format!(
                "{REPLACE} Failing that, `migrate snapshot restore {} --skip-hash-check` makes a member of the db alone.",
                shell_word(&layout.db())
            ),
        ),
        Err(_) if layout.db().exists() => ("The keys in the damaged part of the db.".into(), REPLACE.into()),
        _ => (error.notes.first().cloned().unwrap_or("What was written from there on.".into()), REPLACE.into()),
    }
}

fn is_coherent(row: &Row<'_>) -> bool {
    let kv = &row.kv;
    row.tombstone || row.is_marker() || kv.mod_revision == row.rev.main && kv.create_revision <= kv.mod_revision
}

/// Fails on damage that keeps the db from being read.
fn check_db(member: &Member, verified: &mut Verified, rewrite: &str) -> Result<()> {
    let Some(bolt) = &member.origin.db else { return Ok(()) };
    let (history, leases) = (&member.v3.history, &member.v3.leases);
    let (mut rows, mut incoherent, mut unleased) = (0, Vec::new(), BTreeMap::new());
    let odd_rows = |batch: Cow<'_, Batch>| {
        let odd =
            batch.rows().filter(|row| !is_coherent(row) || row.kv.lease != 0 && !leases.contains_key(&row.kv.lease));
        Ok((batch.pairs().len(), odd.map(|row| (row.kv.key.to_vec(), row.rev, is_coherent(&row))).collect::<Vec<_>>()))
    };
    let census = std::thread::scope(|scope| {
        let census = scope.spawn(|| bolt.check_pages());
        let scanned = history.scan("checking the db", odd_rows, |(count, odd)| {
            rows += count;
            for (key, rev, coherent) in odd {
                if coherent { _ = unleased.insert(key, rev) } else { incoherent.push(printable(key)) }
            }
            Ok(())
        });
        scanned.and(census.join().expect("the check does not panic"))
    })?;
    let (pages, free) = (count(census.used + census.free, "page"), number(census.free));
    verified.sound.push(format!("the structure of the db: {pages} ({free} free) and {}", count(rows, "row")));
    census.warnings.into_iter().for_each(|error| verified.fault(error.message, NO_LOSS, rewrite));
    if !incoherent.is_empty() {
        let damage = format!("rows whose revisions contradict their place in history: {}", sample(incoherent));
        verified.fault(damage, "Clients that compare revisions of these keys go wrong.", REPLACE);
    }

    // In history a lease that is gone is normal; only a key's current row counts.
    if !unleased.is_empty() {
        let current = history.newest_rows(history.revision, |key| unleased.contains_key(key))?;
        unleased.retain(|_, rev| current.binary_search(&(*rev, false)).is_ok());
    }
    if unleased.is_empty() {
        verified.sound.push(format!("every key's lease exists ({})", count(leases.len(), "lease")));
    } else {
        let damage = format!("keys whose lease is gone: {}", sample(unleased.keys().map(printable)));
        verified.fault(damage, "Nothing, but they will never expire.", "Delete them, or put them again with a lease.");
    }
    Ok(())
}

impl fmt::Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sound.iter().try_for_each(|line| writeln!(f, "ok     {line}"))?;
        for Fault { damage, loss, remedy } in &self.faults {
            writeln!(f, "FAULT  {damage}\n       Would be lost: {loss}\n       What to do: {remedy}")?;
        }
        match self.faults.len() {
            0 => writeln!(f, "No fault found."),
            faults => writeln!(f, "{} found. Nothing was changed.", count(faults, "fault")),
        }
    }
}
