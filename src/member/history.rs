//! The rows of the db's `key` bucket: every revision of every key, streamed in batches.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::format::bolt::{Bolt, Pairs, Tree};
use crate::format::record::{KeyValue, Rev};
use crate::parallel;
use crate::progress::Progress;

/// Small enough to stay in a core's cache between being read and being written.
pub(super) const BATCH_BYTES: usize = 512 << 10;

/// One change to one key.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub rev: Rev,
    pub tombstone: bool,
    pub kv: KeyValue<'a>,
    /// The bucket's key and value as stored, which is what etcd hashes.
    pub raw_key: &'a [u8],
    pub raw_value: &'a [u8],
}

impl<'a> Row<'a> {
    fn parse(raw_key: &'a [u8], raw_value: &'a [u8]) -> Option<Self> {
        let (rev, tombstone) = Rev::parse(raw_key)?;
        Some(Self { rev, tombstone, kv: KeyValue::parse(raw_value)?, raw_key, raw_value })
    }

    /// Whether it is the empty row by which `etcdutl snapshot restore` bumps the revision. It is no key.
    pub fn is_marker(&self) -> bool {
        self.kv.key.is_empty()
    }
}

/// Consecutive rows.
#[derive(Clone, Default)]
pub struct Batch(Pairs);

impl Batch {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Pairs::with_capacity(bytes))
    }

    /// Cuts rows of these sizes into batches.
    pub fn cuts(sizes: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        let (mut cuts, mut filled) = (Vec::<Range<usize>>::new(), 0);
        for (n, size) in sizes.enumerate() {
            match cuts.last_mut() {
                Some(cut) if filled + size <= BATCH_BYTES => (cut.end, filled) = (n + 1, filled + size),
                _ => {
                    cuts.push(n..n + 1);
                    filled = size;
                }
            }
        }
        cuts
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> + ExactSizeIterator {
        self.0.iter().map(|(key, value)| Row::parse(key, value).expect("rows are checked as they enter a batch"))
    }

    pub fn pairs(&self) -> &Pairs {
        &self.0
    }

    /// Adds a row byte for byte.
    pub fn copy(&mut self, row: &Row<'_>) {
        self.0.push(row.raw_key, row.raw_value);
    }

    pub fn put(&mut self, rev: Rev, kv: &KeyValue<'_>) {
        self.0.push_with(|out| rev.encode(false, out), |out| kv.encode(out));
    }

    pub fn delete(&mut self, rev: Rev, key: &[u8]) {
        self.0.push_with(|out| rev.encode(true, out), |out| KeyValue { key, ..KeyValue::default() }.encode(out));
    }
}

/// Batches in revision order, which may be asked for in any order and from any thread.
pub trait RowSource: Send + Sync {
    fn batches(&self) -> usize;
    fn batch(&self, n: usize) -> Result<Cow<'_, Batch>>;
    /// Roughly how many bytes the rows take in a db, erring on the high side.
    fn bytes(&self) -> u64;
}

/// Rows in memory, added in revision order.
#[derive(Default)]
pub struct Changes(Vec<Batch>);

impl Changes {
    /// The batch to add the next row to.
    pub fn next_row(&mut self) -> &mut Batch {
        if self.0.last().is_none_or(|batch| batch.0.buffer_len() >= BATCH_BYTES) {
            self.0.push(Batch::default());
        }
        self.0.last_mut().expect("one was pushed")
    }
}

impl RowSource for Changes {
    fn batches(&self) -> usize {
        self.0.len()
    }

    fn batch(&self, n: usize) -> Result<Cow<'_, Batch>> {
        Ok(Cow::Borrowed(&self.0[n]))
    }

    fn bytes(&self) -> u64 {
        self.0.iter().map(|batch| (batch.0.buffer_len() + 16 * batch.0.len()) as u64).sum()
    }
}

struct StoredRows {
    bolt: Arc<Bolt>,
    tree: Tree,
    runs: Vec<Range<usize>>,
}

impl StoredRows {
    fn read(&self, run: Range<usize>) -> Result<Batch> {
        let pairs = self.bolt.read(&self.tree, run)?;
        if let Some((key, _)) = pairs.iter().find(|(key, value)| Row::parse(key, value).is_none()) {
            return Err(self.bolt.damaged_value(&self.tree, key, "holds a row that is not a revision of a key"));
        }
        Ok(Batch(pairs))
    }
}

impl RowSource for StoredRows {
    fn batches(&self) -> usize {
        self.runs.len()
    }

    fn batch(&self, n: usize) -> Result<Cow<'_, Batch>> {
        self.read(self.runs[n].clone()).map(Cow::Owned)
    }

    fn bytes(&self) -> u64 {
        self.bolt.meta.pages * self.bolt.meta.page_size
    }
}

struct Mapped<F> {
    source: Arc<dyn RowSource>,
    map: Arc<F>,
}

impl<F: Fn(Cow<'_, Batch>) -> Result<Batch> + Send + Sync> RowSource for Mapped<F> {
    fn batches(&self) -> usize {
        self.source.batches()
    }

    fn batch(&self, n: usize) -> Result<Cow<'_, Batch>> {
        (self.map)(self.source.batch(n)?).map(Cow::Owned)
    }

    fn bytes(&self) -> u64 {
        self.source.bytes()
    }
}

/// Cheap to clone: it names its rows and holds few of them.
#[derive(Clone)]
pub struct History {
    sources: Vec<Arc<dyn RowSource>>,
    /// The store's revision. Unless `compacted` equals it, so does the last row's.
    pub revision: i64,
    /// The oldest revision that can be read, if there was ever a compaction.
    pub compacted: Option<i64>,
    pub compaction: Compaction,
}

/// What has become of the rows that [`History::compacted`] made unreadable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compaction {
    Finished,
    /// They are still here, and the writer drops them.
    Pending,
    /// They are still here, and are written as they are. etcd drops them when it starts.
    LeftToEtcd,
}

impl Default for History {
    fn default() -> Self {
        Self { sources: Vec::new(), revision: 1, compacted: None, compaction: Compaction::Finished }
    }
}

impl History {
    /// The last leaf is read at once. It is the only one that a running etcd replaces, short of a compaction.
    pub(super) fn stored(bolt: &Arc<Bolt>, tree: Tree) -> Result<Self> {
        let last = tree.leaf_count() - 1;
        let runs = Batch::cuts(tree.leaf_pages().take(last).map(|pages| (pages * bolt.meta.page_size) as usize));
        let stored = StoredRows { bolt: bolt.clone(), tree, runs };
        let newest = stored.read(last..last + 1)?;
        let revision = newest.rows().next_back().map_or(1, |row| row.rev.main.max(1));
        Ok(Self { sources: vec![Arc::new(stored), Arc::new(Changes(vec![newest]))], revision, ..Self::default() })
    }

    /// Adds rows that all lie above the last one and end at `revision`.
    pub fn append(&mut self, rows: impl RowSource + 'static, revision: i64) {
        self.sources.push(Arc::new(rows));
        self.revision = revision;
    }

    /// Roughly how many bytes the rows take in a db, erring on the high side.
    pub fn bytes(&self) -> u64 {
        self.sources.iter().map(|source| source.bytes()).sum()
    }

    /// Calls `map` on each batch, on all cores, and `consume` on the results in revision order.
    pub fn scan<T: Send>(
        &self,
        activity: &str,
        map: impl Fn(Cow<'_, Batch>) -> Result<T> + Sync,
        mut consume: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        let batches: Vec<_> = self.sources.iter().flat_map(|s| (0..s.batches()).map(move |n| (s, n))).collect();
        let progress = Progress::new(activity, batches.len() as u64);
        let produce = |n: usize| map(batches[n].0.batch(batches[n].1)?);
        parallel::in_order(batches.len(), produce, |result| consume(result).map(|()| progress.advance(1)))
    }

    /// Whether any row's key is `wanted`. Reads no further than the first that is.
    pub fn has_key(&self, wanted: impl Fn(&[u8]) -> bool) -> Result<bool> {
        for batch in self.sources.iter().flat_map(|source| (0..source.batches()).map(|n| source.batch(n))) {
            if batch?.rows().any(|row| wanted(row.kv.key)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether it is known that no other key has a row.
    pub fn holds_only(&self, key: &[u8]) -> bool {
        self.has_key(|other| other != key).is_ok_and(|found| !found)
    }

    /// Visits each row in revision order.
    pub fn for_each(&self, activity: &str, mut visit: impl FnMut(Row<'_>) -> Result<()> + Send) -> Result<()> {
        self.scan(activity, |batch| Ok(batch.into_owned()), |batch| batch.rows().try_for_each(&mut visit))
    }

    /// Lazily replaces each batch. Every scan calls `map` anew; a write is one scan unless a compaction is pending.
    #[must_use]
    pub fn map(&self, map: impl Fn(Cow<'_, Batch>) -> Result<Batch> + Send + Sync + 'static) -> Self {
        let map = Arc::new(map);
        let mapped = |source: &Arc<dyn RowSource>| Arc::new(Mapped { source: source.clone(), map: map.clone() }) as _;
        Self { sources: self.sources.iter().map(mapped).collect(), ..*self }
    }

    /// Of each key that `wanted` picks and that exists at `revision`, the row that is current then.
    pub fn live_at(&self, revision: i64, wanted: impl Fn(&[u8]) -> bool + Sync) -> Result<Self> {
        let newest = self.newest_rows(revision, |key| !key.is_empty() && wanted(key))?;
        Ok(self.only(newest.into_iter().filter(|(_, tombstone)| !tombstone).map(|(rev, _)| rev).collect(), i64::MAX))
    }

    /// Marks everything before `revision` as gone.
    pub fn compact(&mut self, revision: i64) {
        self.compacted = Some(revision);
        self.revision = self.revision.max(revision);
        self.compaction = Compaction::Pending;
    }

    /// Without the rows that a pending compaction has made unreadable.
    pub fn with_compaction_finished(&self) -> Result<Self> {
        let Some(revision) = self.compacted.filter(|_| self.compaction == Compaction::Pending) else {
            return Ok(self.clone());
        };
        // As etcd does, keep a deletion at the revision itself: a watch that starts there is owed it.
        let kept = self.newest_rows(revision, |_| true)?.into_iter();
        let kept = kept.filter(|(rev, tombstone)| !tombstone || rev.main == revision).map(|(rev, _)| rev);
        Ok(Self { compaction: Compaction::Finished, ..self.only(kept.collect(), revision) })
    }

    /// The rows in `revs`, which is sorted, and those above `all_above`.
    fn only(&self, revs: Vec<Rev>, all_above: i64) -> Self {
        self.map(move |batch| {
            let mut batch = batch.into_owned();
            let first = batch.rows().next().map_or(Rev::default(), |row| row.rev);
            let mut ahead = revs[revs.partition_point(|rev| *rev < first)..].iter().peekable();
            batch.0.retain(|key, _| {
                let (rev, _) = Rev::parse(key).expect("rows are checked as they enter a batch");
                ahead.next_if_eq(&&rev).is_some() || rev.main > all_above
            });
            Ok(batch)
        })
    }

    /// Each wanted key's last row up to `revision`, and whether it is a tombstone, in revision order.
    pub fn newest_rows(&self, revision: i64, wanted: impl Fn(&[u8]) -> bool + Sync) -> Result<Vec<(Rev, bool)>> {
        let place =
            |row: &Row<'_>| (row.rev.main <= revision && wanted(row.kv.key)).then_some((row.rev, row.tombstone));
        let mut newest = self.fold_by_key("indexing keys", place, |newest, place| *newest = place)?.into_values();
        newest.sort_unstable();
        Ok(newest)
    }
}
