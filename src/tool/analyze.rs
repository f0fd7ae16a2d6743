//! Where the space goes.

use std::cmp::Reverse;
use std::fmt::{self, Display};
use std::hash::Hash;

use serde::Serialize;

use crate::error::Result;
use crate::kubernetes::resource::DataPrefix;
use crate::member::{ByKey, Member, Row};
use crate::table::table;
use crate::text::{count, number, printable, size};

/// What a row costs in a leaf beside its key and value.
const ELEMENT_BYTES: usize = 16;
const BAR_WIDTH: u64 = 20;

pub struct Options {
    pub data_prefix: DataPrefix,
    /// How many path segments make a prefix.
    pub depth: usize,
    /// How many rows each table has.
    pub top: usize,
    pub bars: bool,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Usage {
    /// Those that exist now.
    pub keys: u64,
    pub revisions: u64,
    pub live_bytes: u64,
    /// Superseded values and deletions.
    pub history_bytes: u64,
}

impl Usage {
    fn bytes(&self) -> u64 {
        self.live_bytes + self.history_bytes
    }

    fn add(&mut self, other: &Self) {
        self.keys += other.keys;
        self.revisions += other.revisions;
        self.live_bytes += other.live_bytes;
        self.history_bytes += other.history_bytes;
    }
}

#[derive(Serialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Serialize)]
pub struct Analysis {
    #[serde(flatten)]
    pub total: Usage,
    pub db_bytes: u64,
    /// `None` if a running etcd moved pages while they were counted.
    pub free_bytes: Option<u64>,
    /// Estimates for `migrate compact`, and for `migrate compact --revision latest`.
    pub compact_saves: u64,
    pub compact_latest_saves: u64,
    pub prefixes: Vec<Named>,
    pub resources: Vec<Named>,
    pub largest: Vec<Named>,
    pub most_rewritten: Vec<Named>,
    /// Keys that name a lease which is gone, so that nothing will expire them.
    pub orphaned_keys: usize,
    pub orphans: Vec<Named>,
    #[serde(skip)]
    bars: bool,
}

#[derive(Default)]
struct Key {
    usage: Usage,
    lease: i64,
}

pub fn analyze(member: &Member, options: &Options) -> Result<Analysis> {
    let (keys, free_bytes) = std::thread::scope(|scope| {
        let free = scope.spawn(|| free_bytes(member));
        (weigh_v3(member), free.join().expect("counting does not panic"))
    });
    let mut keys = keys?;
    let sum = |keys: &ByKey<Key>| {
        let mut total = Usage::default();
        keys.iter().for_each(|(_, key)| total.add(&key.usage));
        total
    };
    let in_db = sum(&keys);
    member.v2.walk_keys(|key, node| {
        if let Some(value) = node.value() {
            let usage = Usage { keys: 1, revisions: 1, live_bytes: (key.len() + value.len()) as u64, history_bytes: 0 };
            keys.get_or_default(key).usage.add(&usage);
        }
    });

    let db_bytes = member.origin.db_bytes();
    // The writer leaves up to a sixteenth of a leaf empty, and a new db takes some pages of its own.
    let saves = |row_bytes: u64| db_bytes.saturating_sub(row_bytes + row_bytes / 24 + (64 << 10));
    let each_key = || keys.iter().map(|(name, key)| (name, key.usage));
    let is_orphan = |key: &Key| key.lease != 0 && !member.v3.leases.contains_key(&key.lease);
    let orphans = || keys.iter().filter(|(_, key)| is_orphan(key)).map(|(name, key)| (name, key.usage));
    // Keys of one directory share a prefix and a resource, so one of them speaks for all.
    let mut directories = hashbrown::HashMap::new();
    for (key, usage) in each_key() {
        let directory = &key[..memchr::memrchr(b'/', key).map_or(0, |slash| slash + 1)];
        directories.entry(directory).or_insert((key, Usage::default())).1.add(&usage);
    }
    let resources =
        grouped(directories.values().filter_map(|&(key, usage)| Some((options.data_prefix.resource(key)?, usage))));
    let prefixes = grouped(directories.values().map(|&(key, usage)| (prefix_of(key, options.depth), usage)));
    let n = options.top;
    Ok(Analysis {
        total: sum(&keys),
        db_bytes,
        free_bytes: free_bytes?,
        compact_saves: saves(in_db.bytes()),
        compact_latest_saves: saves(in_db.live_bytes),
        prefixes: top(n, prefixes, Usage::bytes, printable),
        resources: top(n, resources, Usage::bytes, |resource| printable(resource.to_string())),
        largest: top(n, each_key().filter(|(_, usage)| usage.keys > 0), |usage| usage.live_bytes, printable),
        most_rewritten: top(n, each_key().filter(|(_, usage)| usage.revisions > 1), |usage| usage.revisions, printable),
        orphaned_keys: orphans().count(),
        orphans: top(n, orphans(), Usage::bytes, printable),
        bars: options.bars,
    })
}

fn weigh_v3(member: &Member) -> Result<ByKey<Key>> {
    let measure = |row: &Row<'_>| {
        let bytes = (ELEMENT_BYTES + row.raw_key.len() + row.raw_value.len()) as u64;
        (!row.is_marker()).then_some((bytes, row.tombstone, row.kv.lease))
    };
    member.v3.history.fold_by_key("weighing keys", measure, |key: &mut Key, (bytes, tombstone, lease)| {
        let live_bytes = if tombstone { 0 } else { bytes };
        let history_bytes = key.usage.bytes() + bytes - live_bytes;
        let usage = Usage { keys: (!tombstone).into(), revisions: key.usage.revisions + 1, live_bytes, history_bytes };
        *key = Key { usage, lease };
    })
}

fn free_bytes(member: &Member) -> Result<Option<u64>> {
    let Some(db) = &member.origin.db else { return Ok(Some(0)) };
    let census = db.check_pages();
    if db.is_unchanged()? { Ok(Some(census?.free * db.meta.page_size)) } else { Ok(None) }
}

/// The key's first `depth` directories, or as many as it has.
fn prefix_of(key: &[u8], depth: usize) -> &[u8] {
    let slashes = memchr::memchr_iter(b'/', key).take(depth + usize::from(key.starts_with(b"/")));
    &key[..slashes.last().map_or(0, |slash| slash + 1)]
}

fn grouped<K: Hash + Eq>(usages: impl Iterator<Item = (K, Usage)>) -> hashbrown::HashMap<K, Usage> {
    let mut groups = hashbrown::HashMap::<K, Usage>::new();
    usages.for_each(|(group, usage)| groups.entry(group).or_default().add(&usage));
    groups
}

/// The `n` heaviest, with ties in order of name.
fn top<K: Ord + Copy>(
    n: usize,
    usages: impl IntoIterator<Item = (K, Usage)>,
    weight: impl Fn(&Usage) -> u64,
    name: impl Fn(K) -> String,
) -> Vec<Named> {
    let rank = |(key, usage): &(K, Usage)| (Reverse(weight(usage)), *key);
    let mut best = Vec::new();
    for item in usages {
        if best.len() < n || best.last().is_some_and(|last| rank(&item) < rank(last)) {
            best.insert(best.partition_point(|better| rank(better) < rank(&item)), item);
            best.truncate(n);
        }
    }
    best.into_iter().map(|(key, usage)| Named { name: name(key), usage }).collect()
}

impl Analysis {
    fn section(
        &self,
        f: &mut fmt::Formatter<'_>,
        title: &str,
        rows: &[Named],
        weight: impl Fn(&Usage) -> u64,
    ) -> fmt::Result {
        let Some(heaviest) = rows.first().map(|row| weight(&row.usage).max(1)) else { return Ok(()) };
        let row = |Named { name, usage }: &Named| {
            let bar = if self.bars { (weight(usage) * BAR_WIDTH).div_ceil(heaviest) } else { 0 };
            let name = if name.is_empty() { "(no slash)" } else { name };
            let figures =
                [number(usage.keys), number(usage.revisions), size(usage.live_bytes), size(usage.history_bytes)];
            [&[name.into()][..], &figures, &["█".repeat(bar as usize)]].concat()
        };
        writeln!(f, "\n{}", table(&[title, "KEYS", "REVISIONS", "LIVE", "HISTORY", ""], 1..5, rows.iter().map(row)))
    }
}

impl Display for Analysis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Usage { keys, revisions, live_bytes, history_bytes } = self.total;
        writeln!(f, "Live      {} in {}", size(live_bytes), count(keys, "key"))?;
        writeln!(f, "History   {} in {}", size(history_bytes), count(revisions - keys, "old revision"))?;
        if self.db_bytes > 0 {
            let free = self.free_bytes.map_or_default(|free| format!(", of which {} is free pages", size(free)));
            writeln!(f, "Db        {}{free}", size(self.db_bytes))?;
            let (now, latest) = (size(self.compact_saves), size(self.compact_latest_saves));
            writeln!(f, "Saving    about {now} by `migrate compact`, and {latest} with --revision latest")?;
        }
        if self.orphaned_keys > 0 {
            writeln!(f, "Orphans   {} will never expire: the lease is gone", count(self.orphaned_keys, "key"))?;
        }
        self.section(f, "PREFIX", &self.prefixes, Usage::bytes)?;
        self.section(f, "RESOURCE", &self.resources, Usage::bytes)?;
        self.section(f, "LARGEST KEYS", &self.largest, |usage| usage.live_bytes)?;
        self.section(f, "MOST REWRITTEN KEYS", &self.most_rewritten, |usage| usage.revisions)?;
        self.section(f, "KEYS WHOSE LEASE IS GONE", &self.orphans, Usage::bytes)
    }
}
