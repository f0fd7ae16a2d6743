//! Moves the v2 store's keys, TTLs, users and roles to the v3 store.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;

use super::{survey, v2_auth};
use crate::error::Result;
use crate::format::record::{KeyValue, Lease, Rev};
use crate::format::v2::{Content, KEYS, Node};
use crate::member::{Batch, History, Member, ROLLER_LOCK, RowSource};
use crate::text::{count, sample};

/// Lease ids count up from here. etcd's own begin with a member's id, and any that is taken is skipped.
const FIRST_LEASE: i64 = 0x6d69_6772_0000_0001;

struct Key {
    path: Vec<u8>,
    value: Vec<u8>,
    created: i64,
    version: i64,
    rev: Rev,
    /// Its own or a directory's, whichever comes first.
    expires: Option<Timestamp>,
    lease: i64,
}

#[derive(Default)]
struct Converted {
    keys: Vec<Key>,
    batches: Vec<Range<usize>>,
    empty_directories: u64,
}

impl Key {
    fn stored_size(&self) -> usize {
        self.path.len() + self.value.len() + 80
    }
}

impl Converted {
    fn collect(&mut self, path: Vec<u8>, node: Node, inherited: Option<Timestamp>) {
        let expires = node.expires.into_iter().chain(inherited).min();
        match node.content {
            Content::File(value) => {
                let rev = Rev { main: node.modified as i64, sub: 0 };
                self.keys.push(Key { path, value, created: node.created as i64, version: 1, rev, expires, lease: 0 });
            }
            Content::Dir(children) => {
                self.empty_directories += u64::from(children.is_empty() && !path.is_empty());
                for (name, child) in children {
                    self.collect([&path[..], b"/", &name].concat(), child, expires);
                }
            }
        }
    }
}

impl RowSource for Converted {
    fn batches(&self) -> usize {
        self.batches.len()
    }

    fn batch(&self, n: usize) -> Result<Cow<'_, Batch>> {
        let keys = &self.keys[self.batches[n].clone()];
        let mut batch = Batch::with_capacity(keys.iter().map(Key::stored_size).sum());
        for Key { path, value, created, version, rev, lease, .. } in keys {
            let (create_revision, mod_revision) = (*created, rev.main);
            batch.put(
                *rev,
                &KeyValue { key: path, create_revision, mod_revision, version: *version, value, lease: *lease },
            );
        }
        Ok(Cow::Owned(batch))
    }

    fn bytes(&self) -> u64 {
        self.keys.iter().map(|key| key.stored_size() as u64).sum()
    }
}

/// `attach` is a directory, with its final slash, and the seconds that its keys get if they have no TTL.
pub fn convert(member: &mut Member, attach: Option<(&[u8], i64)>, now: Timestamp) -> Result<Vec<String>> {
    let merging = member.v3.history.revision > 1 && !member.v3.history.holds_only(ROLLER_LOCK.as_bytes());
    let clashes = if merging { survey::clashes(member)? } else { Vec::new() };
    let mut notes = v2_auth::to_v3(&member.v2, &mut member.v3.auth)?;
    let mut converted = Converted::default();
    if let Some(keys) = member.v2.take_data().root.remove(&[KEYS]) {
        converted.collect(Vec::new(), keys, None);
    }
    let expired = converted.keys.extract_if(.., |key| key.expires.is_some_and(|time| time <= now)).count();
    let keys = &mut converted.keys;
    keys.sort_by_key(|key| key.rev);

    let leases = &mut member.v3.leases;
    let (mut by_ttl, mut next_id, mut attached) = (BTreeMap::new(), FIRST_LEASE, 0);
    for key in keys.iter_mut() {
        let left =
            key.expires.map(|time| (time.duration_since(now).as_secs_f64().ceil() as i64).clamp(1, Lease::MAX_TTL));
        let given = attach.filter(|(directory, _)| left.is_none() && key.path.starts_with(directory));
        attached += u64::from(given.is_some());
        if let Some(ttl) = left.or(given.map(|(_, seconds)| seconds)) {
            key.lease = *by_ttl.entry(ttl).or_insert_with(|| {
                next_id = (next_id..).find(|id| !leases.contains_key(id)).expect("ids outnumber leases");
                leases.insert(next_id, Lease { id: next_id, ttl, remaining_ttl: 0 });
                next_id
            });
        }
    }
    let leased = keys.iter().filter(|key| key.lease != 0).count() as u64;
    let mut summary = vec![format!("{} converted", count(keys.len(), "key"))];
    let mut tell = |n: u64, noun, what| summary.extend((n > 0).then(|| format!("{} {what}", count(n, noun))));
    tell(leased - attached, "TTL", "turned into leases");
    tell(attached, "key", "given a lease");
    tell(expired as u64, "expired key", "left out");
    tell(converted.empty_directories, "empty directory", "left out");
    notes.insert(0, summary.join("; "));
    if !clashes.is_empty() {
        notes.push(format!("the v2 value replaces the v3 value, which stays in history, of: {}", sample(clashes)));
    }

    let index = keys.last().map_or(0, |key| key.rev.main).max(member.v2.index as i64);
    let floor = index.max(member.v3.history.revision - 1);
    let revision = if merging { number_above(member, index, keys)? } else { number_by_index(keys, floor) };
    converted.batches = Batch::cuts(converted.keys.iter().map(Key::stored_size));
    let history = &mut member.v3.history;
    if !merging {
        *history = History::default();
        history.compacted = Some(revision);
    }
    history.append(converted, revision);
    Ok(notes)
}

/// Indexes become revisions. The store starts one above the last index, and is marked as compacted there, so that a
/// watcher from any earlier index is told to list again instead of missing a deletion.
fn number_by_index(keys: &mut [Key], index: i64) -> i64 {
    for same_index in keys.chunk_by_mut(|a, b| a.rev.main == b.rev.main) {
        (0..).zip(same_index).for_each(|(sub, key)| key.rev.sub = sub);
    }
    index + 1
}

/// The v3 store has revisions of its own, and a history to keep, so the keys become new revisions above both counts.
fn number_above(member: &Member, index: i64, keys: &mut [Key]) -> Result<i64> {
    let history = &member.v3.history;
    let base = history.revision.max(index);
    (base + 1..).zip(keys.iter_mut()).for_each(|(main, key)| (key.rev.main, key.created) = (main, main));

    // etcd goes on counting a key's versions from its first row, so a key that both stores have must carry them on.
    let places: BTreeMap<_, _> = keys.iter().enumerate().map(|(n, key)| (key.path.clone(), n)).collect();
    history.live_at(history.revision, |key| places.contains_key(key))?.for_each("merging the two stores", |row| {
        let key = &mut keys[places[row.kv.key]];
        (key.created, key.version) = (row.kv.create_revision, row.kv.version + 1);
        Ok(())
    })?;
    Ok(keys.last().map_or(history.revision, |key| key.rev.main))
}
