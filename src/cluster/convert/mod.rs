//! Migrates a stopped cluster: once, from the most advanced log, for every member.
//!
//! A write is acknowledged once a quorum has logged it, so the most advanced log of any quorum has them all. That
//! quorum is fenced before any member gets the result, so the old cluster can never acknowledge another. The result
//! stands far ahead in raft index and term: no old log can outvote it, and a member that missed it is sent all of it.

mod bundle;
mod local;
mod receipt;

use std::fmt::{self, Display};
use std::path::PathBuf;

pub use bundle::{adopt, export};
pub use local::convert;
pub use receipt::{Receipt, fence, release};
use serde::{Deserialize, Serialize};

use crate::encryption::{self, Keyring};
use crate::error::{Error, Result};
use crate::format::raft::HardState;
use crate::member::disk::Disk;
use crate::member::{DataDir, Layout, Member, Original, Raft, Replay, VersionFile};
use crate::migration::{self, Report};
use crate::plan::{Goal, Scope};
use crate::text::{count, sample};

/// More than a member that was left out can be ahead by, in entries that were never committed.
const INDEX_JUMP: u64 = 1 << 30;
const TERM_JUMP: u64 = 1 << 20;

pub struct Conversion {
    pub goal: Goal,
    /// Re-encrypts the stored resources as well.
    pub rekey: Option<Keyring>,
    pub disk: Disk,
}

/// The last entry of a log. The greater is the more advanced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub term: u64,
    pub index: u64,
}

impl Position {
    fn of(member: &Member) -> Self {
        let (term, index) = member.raft.last();
        Self { term, index }
    }
}

impl Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "entry {} of term {}", self.index, self.term)
    }
}

/// What tells one conversion's result from old data, and how to treat the files that it replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Mark {
    position: Position,
    rekeyed: bool,
    /// It is in a file, which members elsewhere may have adopted.
    exported: bool,
    /// Two conversions of one log differ in their nonces and lease ids.
    id: u32,
}

impl Mark {
    fn raft(self) -> Raft {
        let Position { term, index } = self.position;
        Raft { state: HardState { term, vote: 0, commit: index }, applied: index, applied_term: term, tail: Vec::new() }
    }

    /// A re-key is there to leave no old bytes behind.
    fn original(self) -> Original {
        if self.rekeyed { Original::Delete } else { Original::Keep }
    }
}

/// A stopped member's directory, locked.
struct Stopped {
    dir: DataDir,
    member: Member,
    receipt: Receipt,
}

impl Stopped {
    fn open(layout: &Layout, disk: &Disk) -> Result<Self> {
        let open = || {
            if !layout.has_member()? {
                return Err(
                    Error::refused("it holds no etcd data").hint("name the directory that etcd has as its --data-dir")
                );
            }
            let dir = DataDir::lock_even_if_held(layout, disk.clone())?;
            let member = dir.load(Replay::Nothing)?;
            Ok(Self { receipt: Receipt::of(&member), member, dir })
        };
        open().map_err(|error| error.within(layout.root.display()))
    }

    fn open_all(layouts: &[Layout], disk: &Disk) -> Result<Vec<Self>> {
        let real = |layout: &Layout| layout.root.canonicalize().ok();
        for (position, layout) in layouts.iter().enumerate() {
            if real(layout).is_some() && layouts[..position].iter().any(|earlier| real(earlier) == real(layout)) {
                return Err(Error::usage(format!("{} is named twice", layout.root.display())));
            }
        }
        layouts.iter().map(|layout| Self::open(layout, disk)).collect()
    }

    fn is_held(&self) -> Result<bool> {
        Ok(DataDir::held_for(&self.dir.layout)?.is_some())
    }

    /// The mark that an unfinished conversion left in this directory's fence.
    fn mark(&self) -> Result<Option<Mark>> {
        let reason = DataDir::held_for(&self.dir.layout)?.unwrap_or_default();
        Ok(reason.lines().last().and_then(|line| serde_json::from_str(line).ok()))
    }

    fn hold(&mut self, next: &str, mark: Option<Mark>) -> Result<()> {
        let mark = mark.map(|mark| format!("\n{}", serde_json::to_string(&mark).expect("plain data")));
        self.dir.hold(&format!("its cluster is being converted; {next}{}", mark.unwrap_or_default()))
    }

    /// Replaces this member's files with the converted state, under its own id. The fence stays.
    fn install(&mut self, converted: &Member, version: &VersionFile, mark: Mark) -> Result<()> {
        let own = Member { id: self.member.id, origin: self.member.origin.clone(), ..converted.clone() };
        let staged = self.dir.stage(&own, version)?;
        self.dir.commit(staged, mark.original())
    }
}

fn converted_already() -> Error {
    Error::refused("this log has been converted already, and members must not get two different results")
        .hint("adopt the file from that export, or finish that `migrate cluster convert`")
        .hint("if no member has the result, delete the file and run `migrate cluster fence --release` here")
}

/// The converted state, not yet written anywhere.
struct Made {
    member: Member,
    mark: Mark,
    report: Report,
    tally: Option<encryption::offline::Tally>,
    /// Names of the members for which there is no receipt.
    left_out: Vec<String>,
}

impl Conversion {
    /// `source` holds the most advanced log of all the `receipts`, its own among them.
    fn make(&self, source: &Stopped, receipts: &[Receipt]) -> Result<Made> {
        let mut member = source.dir.load(Replay::WholeLog)?;
        // A change of members that may or may not be committed leaves two quorums, and either could still acknowledge.
        receipt::check_quorum(receipts, &source.member.origin.membership)?;
        receipt::check_quorum(receipts, &member.membership)?;
        let left_out = member.membership.members.iter().filter(|(id, _)| !receipts.iter().any(|r| r.is_of(**id)));
        let left_out = left_out.map(|(id, peer)| format!("{} ({id})", peer.name)).collect();

        let recorded = VersionFile::read(&source.dir.layout)?;
        let report =
            migration::prepare(&mut member, Scope::WholeCluster, recorded, &self.goal, Some(&source.dir.layout.root))?;
        report.refusal()?;
        let tally =
            self.rekey.as_ref().map(|keyring| encryption::offline::rewrite(&mut member, keyring)).transpose()?;

        let term = receipts.iter().map(|receipt| receipt.term).max().expect("a quorum is not empty") + TERM_JUMP;
        let index = member.raft.applied + INDEX_JUMP;

        let mark = Mark {
            position: Position { term, index },
            rekeyed: tally.is_some(),
            exported: false,
            id: fastrand::u32(..),
        };
        member.raft = mark.raft();
        Ok(Made { member, mark, report, tally, left_out })
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Converted {
    /// As in `version.txt`.
    pub version: String,
    /// The member whose log was used.
    pub source: Option<String>,
    pub steps: Vec<String>,
    pub revision: i64,
    pub rekeyed: Option<String>,
    /// The directories that now hold the result.
    pub data_dirs: Vec<PathBuf>,
    pub originals_kept: bool,
    /// The file that an export wrote.
    pub file: Option<PathBuf>,
    pub left_out: Vec<String>,
}

impl Made {
    /// Call once the member has been written, since the re-key counts as it goes.
    fn summary(self, source: &Receipt) -> Converted {
        Converted {
            version: self.report.target.to_string(),
            source: Some(source.to_string()),
            steps: self
                .report
                .steps
                .iter()
                .map(|step| [std::slice::from_ref(&step.description), &step.notes[..]].concat().join("; "))
                .collect(),
            revision: self.member.v3.history.revision,
            rekeyed: self.tally.map(|tally| tally.finish().to_string()),
            left_out: self.left_out,
            ..Converted::default()
        }
    }
}

impl Display for Converted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.iter().try_for_each(|source| writeln!(f, "Made from the log of {source}."))?;
        self.steps.iter().zip(1..).try_for_each(|(step, n)| writeln!(f, "{n:>3}  {step}"))?;
        self.rekeyed.iter().try_for_each(|rekeyed| writeln!(f, "{}", rekeyed.trim_end()))?;
        let version = &self.version;
        match &self.file {
            Some(file) => {
                writeln!(f, "{} holds the cluster's data as {version}.", file.display())?;
                return writeln!(f, "Copy it to every host, this one included, and run `migrate cluster adopt` there.");
            }
            None if self.data_dirs.is_empty() => return writeln!(f, "The data is {version} already."),
            None => writeln!(f, "Wrote {} as {version}; etcd may start.", count(self.data_dirs.len(), "directory"))?,
        }
        if !self.left_out.is_empty() {
            let names = sample(&self.left_out);
            writeln!(f, "Left out: {names}. Started on the new version, each gets the data from the leader.")?;
        }
        if self.originals_kept {
            writeln!(f, "The originals are kept until `migrate clean` runs on each directory.")?;
        }
        Ok(())
    }
}
