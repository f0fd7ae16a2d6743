//! The raft log, put together from WAL segments.

use std::path::PathBuf;

use bytes::BytesMut;

use super::layout::Layout;
use crate::error::{Error, Result};
use crate::format::raft::{Entry, EntryRef, HardState, Metadata, SnapshotMark};
use crate::format::wal::{self, Record, Segment};
use crate::parallel;
use crate::progress::Progress;

/// The entries that are kept share blocks of this size.
const BLOCK: usize = 256 << 10;

/// Entries with consecutive indexes and one term.
#[derive(Clone, Copy, Debug)]
struct Run {
    first: u64,
    last: u64,
    term: u64,
    /// The segment and offset of the first.
    segment: usize,
    offset: u64,
}

#[derive(Default)]
pub struct Log {
    pub metadata: Metadata,
    pub state: HardState,
    pub snapshots: Vec<SnapshotMark>,
    /// Those of the entries that the reader asked for, in order, with overwritten ones gone.
    pub entries: Vec<Entry>,
    /// The segments that were read.
    pub segments: Vec<(PathBuf, Segment)>,
    /// The index from which those can hold entries.
    pub starts_at: u64,
    runs: Vec<Run>,
}

/// One segment's share of a [`Log`].
#[derive(Default)]
struct Part {
    metadata: Option<Metadata>,
    state: Option<HardState>,
    snapshots: Vec<SnapshotMark>,
    runs: Vec<(Run, Vec<Entry>)>,
}

impl Log {
    /// Reads from the segment that holds index `from` to the end, checking every record and keeping `wanted` entries.
    pub fn read(layout: &Layout, from: u64, wanted: impl Fn(EntryRef<'_>) -> bool + Sync) -> Result<Self> {
        let all = layout.segments()?;
        let names = &all[all.iter().rposition(|name| name.index <= from).unwrap_or(0)..];
        let paths: Vec<_> = names.iter().map(|name| layout.wal.join(name.to_string())).collect();
        if let Some(gap) = names.windows(2).position(|pair| pair[0].sequence.checked_add(1) != Some(pair[1].sequence)) {
            return Err(Error::damaged(&paths[gap + 1], 0, "the segment before it is missing"));
        }

        let read_part = |segment: usize| {
            let (mut part, mut block) = (Part::default(), BytesMut::new());
            let summary = wal::read_segment(&paths[segment], segment + 1 == paths.len(), |offset, record| {
                match record {
                    Record::Metadata(metadata) => part.metadata = Some(metadata),
                    Record::State(state) => part.state = Some(state),
                    Record::Snapshot(mark) => part.snapshots.push(mark),
                    Record::Entry(entry @ EntryRef { index, term, .. }) => {
                        if index == 0 || index.max(term) > u64::MAX / 2 {
                            return Err(Error::damaged(&paths[segment], offset, "an entry has an impossible index"));
                        }
                        match part.runs.last_mut() {
                            Some((run, _)) if run.last + 1 == index && run.term == term => run.last = index,
                            _ => part.runs.push((Run { first: index, last: index, term, segment, offset }, Vec::new())),
                        }
                        if wanted(entry) {
                            if block.capacity() < entry.data.len() {
                                block = BytesMut::with_capacity(entry.data.len().max(BLOCK));
                            }
                            part.runs.last_mut().expect("one was pushed").1.push(entry.to_entry_in(&mut block));
                        }
                    }
                }
                Ok(())
            })?;
            Ok((segment, summary, part))
        };

        let mut log = Self { starts_at: names.first().map_or(0, |name| name.index), ..Self::default() };
        let progress = Progress::new("reading the WAL", paths.len() as u64);
        parallel::in_order(paths.len(), read_part, |(n, summary, part)| {
            progress.advance(1);
            log.add(paths[n].clone(), summary, part)
        })?;
        Ok(log)
    }

    fn add(&mut self, path: PathBuf, summary: Segment, part: Part) -> Result<()> {
        let metadata = part.metadata.ok_or_else(|| Error::damaged(&path, summary.end, "it has no member id"))?;
        if let Some((before, previous)) = self.segments.last() {
            if metadata != self.metadata {
                return Err(Error::damaged(&path, 0, "it belongs to another member than the segment before it"));
            }
            if summary.crc_before != previous.crc_after {
                return Err(Error::damaged(before, previous.end, "it ends early: the next segment does not follow on"));
            }
        }
        self.metadata = metadata;
        self.state = part.state.unwrap_or(self.state);
        self.snapshots.extend(part.snapshots);
        for (run, entries) in part.runs {
            // A newer leader's entry replaces the one at its index and all after it.
            self.entries.truncate(self.entries.partition_point(|entry| entry.index < run.first));
            self.runs.truncate(self.runs.partition_point(|earlier| earlier.first < run.first));
            if let Some(earlier) = self.runs.last_mut() {
                earlier.last = earlier.last.min(run.first - 1);
            }
            self.runs.push(run);
            self.entries.extend(entries);
        }
        self.segments.push((path, summary));
        Ok(())
    }

    /// The index of the last entry, or 0.
    pub fn last_index(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.last)
    }

    fn run_of(&self, index: u64) -> Option<&Run> {
        self.runs.get(self.runs.partition_point(|run| run.last < index)).filter(|run| run.first <= index)
    }

    pub fn term_of(&self, index: u64) -> Option<u64> {
        self.run_of(index).map(|run| run.term)
    }

    /// Checks that no entry is missing from `index` + 1 to the end.
    pub fn check_whole_after(&self, index: u64) -> Result<()> {
        let mut next = index + 1;
        for run in self.runs.iter().filter(|run| run.last > index) {
            if run.first > next {
                let what =
                    format!("entries {next} to {} are missing before it, and no snapshot holds them", run.first - 1);
                return Err(Error::damaged(&self.segments[run.segment].0, run.offset, what));
            }
            next = run.last + 1;
        }
        if self.starts_at > next {
            return Err(Error::damaged(
                &self.segments[0].0,
                0,
                "the segments before it are gone, and no snapshot holds them",
            ));
        }
        Ok(())
    }

    /// The error for a log that stops short of `what`.
    pub fn ends_early(&self, what: impl std::fmt::Display) -> Error {
        let (path, segment) = self.segments.last().expect("a member has a segment");
        Error::damaged(path, segment.end, format!("the log ends at entry {}, but {what}", self.last_index()))
    }

    /// The error for an entry that is whole but makes no sense.
    pub fn unreadable(&self, entry: &Entry) -> Error {
        let run = self.run_of(entry.index).expect("every entry is in a run");
        let (path, offset) = (self.segments[run.segment].0.display(), run.offset);
        Error::failed(format!("entry {} in {path}, after byte {offset}, is no request that migrate knows", entry.index))
            .hint(format!("if an etcd later than {} wrote it, use a later migrate", crate::version::Minor::NEWEST))
    }
}
