//! The keys that the unapplied requests touch, and their changes (`mvcc/kvstore_txn.go`).
//!
//! etcd indexes every key at boot. A few requests need only a few, so one scan picks those out.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound;

use bytes::Bytes;

use super::rows::{Change, Rows};
use crate::error::Result;
use crate::format::record::{KeyRange, KeyValue, Rev};
use crate::format::request::{Compare, Operation, Put, Relation, Subject, V3};
use crate::member::history::History;

/// What the requests will ask about.
#[derive(Default)]
pub struct Interest {
    keys: hashbrown::HashSet<Vec<u8>>,
    /// Starts and limits; sorted and disjoint once `merge_ranges` has run.
    ranges: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    leases: HashSet<i64>,
    /// With auth on, attaching a key to one of these takes the right to write all the lease's keys.
    attached: HashSet<i64>,
    changes_auth: bool,
    values: bool,
}

impl Interest {
    fn add(&mut self, key: &[u8], end: &[u8]) {
        match end {
            [] => _ = self.keys.get_or_insert_with(key, <[u8]>::to_vec),
            end => self.ranges.push((key.into(), KeyRange::new(key, end).limit())),
        }
    }

    fn add_put(&mut self, put: &Put) {
        self.add(&put.key, &[]);
        self.values |= put.ignore_value;
        self.attached.extend((put.lease != 0).then_some(put.lease));
    }

    pub fn add_request(&mut self, request: &V3) {
        match request {
            V3::Put(put) => self.add_put(put),
            V3::Delete(delete) => self.add(&delete.key, &delete.range_end),
            V3::LeaseRevoke(revoke) => drop(self.leases.insert(revoke.id)),
            V3::Txn(txn) => {
                for compare in txn.with_nested().flat_map(|txn| &txn.compare) {
                    self.add(&compare.key, &compare.range_end);
                    self.values |= compare.subject() == Subject::Value;
                }
                for operation in txn.operations() {
                    match operation {
                        Operation::Put(put) => self.add_put(put),
                        Operation::Delete(delete) => self.add(&delete.key, &delete.range_end),
                        _ => {}
                    }
                }
            }
            request => self.changes_auth |= request.changes_auth(),
        }
    }

    fn merge_ranges(&mut self) {
        self.ranges.sort();
        self.ranges.dedup_by(|(start, limit), (_, earlier)| {
            let touches = earlier.as_ref().is_none_or(|earlier| *start <= *earlier);
            if touches {
                *earlier = earlier.take().zip(limit.take()).map(|(a, b)| a.max(b));
            }
            touches
        });
    }

    fn covers(&self, kv: &KeyValue<'_>) -> bool {
        let range = self.ranges[..self.ranges.partition_point(|(start, _)| **start <= *kv.key)].last();
        range.is_some_and(|(_, limit)| limit.as_deref().is_none_or(|limit| kv.key < limit))
            || self.keys.contains(kv.key)
            || self.leases.contains(&kv.lease)
    }
}

#[derive(Default)]
struct Live {
    created: i64,
    modified: i64,
    version: i64,
    lease: i64,
    /// Empty for a key from the db, unless some request reads values.
    value: Bytes,
}

#[derive(Default)]
pub struct Keys {
    live: hashbrown::HashMap<Vec<u8>, Live>,
    /// The keys of `live`, if some request asks about a range.
    ordered: Option<BTreeSet<Vec<u8>>>,
    by_lease: BTreeSet<(i64, Vec<u8>)>,
    rows: Rows,
    pub revision: i64,
    changes_in_request: i64,
}

impl Keys {
    pub fn of(mut interest: Interest, history: &History, auth_enabled: bool) -> Result<Self> {
        if auth_enabled || interest.changes_auth {
            interest.leases.extend(&interest.attached);
        }
        interest.merge_ranges();
        let ordered = (!interest.ranges.is_empty()).then(BTreeSet::new);
        let mut keys = Self { revision: history.revision, ordered, ..Self::default() };
        if !(interest.keys.is_empty() && interest.ranges.is_empty() && interest.leases.is_empty()) {
            history.for_each("replaying the WAL", |row| {
                // A key that was picked for its lease must be followed when it leaves the lease.
                let followed = || !interest.leases.is_empty() && keys.live.contains_key(row.kv.key);
                if !row.is_marker() && (interest.covers(&row.kv) || followed()) {
                    let KeyValue { key, create_revision: created, mod_revision: modified, version, value, lease } =
                        row.kv;
                    let value = if interest.values { Bytes::copy_from_slice(value) } else { Bytes::new() };
                    keys.set(key, (!row.tombstone).then_some(Live { created, modified, version, lease, value }));
                }
                Ok(())
            })?;
        }
        Ok(keys)
    }

    fn set(&mut self, key: &[u8], live: Option<Live>) {
        let lease = live.as_ref().map_or(0, |live| live.lease);
        let old = match (live, self.live.get_mut(key)) {
            (Some(live), Some(old)) => Some(std::mem::replace(old, live)),
            (Some(live), None) => {
                self.ordered.as_mut().map(|ordered| ordered.insert(key.into()));
                self.live.insert(key.into(), live)
            }
            (None, _) => {
                self.ordered.as_mut().map(|ordered| ordered.remove(key));
                self.live.remove(key)
            }
        };
        if let Some(old) = old.filter(|old| old.lease != 0) {
            self.by_lease.remove(&(old.lease, key.into()));
        }
        self.by_lease.extend((lease != 0).then(|| (lease, key.into())));
    }

    pub fn exists(&self, key: &[u8]) -> bool {
        self.live.contains_key(key)
    }

    pub fn of_lease(&self, lease: i64) -> impl Iterator<Item = &[u8]> {
        self.by_lease.range((lease, Vec::new())..).take_while(move |(id, _)| *id == lease).map(|(_, key)| &key[..])
    }

    fn range(&self, range: KeyRange<'_>) -> impl Iterator<Item = (&Vec<u8>, &Live)> + use<'_> {
        let single = range.end.is_empty().then(|| self.live.get_key_value(range.start));
        let several = single.is_none().then(|| {
            let (ordered, limit) = (self.ordered.as_ref().expect("the range was in the interest"), range.limit());
            let from_start = ordered.range::<[u8], _>((Bound::Included(range.start), Bound::Unbounded));
            from_start.take_while(move |key| limit.as_ref().is_none_or(|limit| *key < limit))
        });
        single.flatten().into_iter().chain(several.into_iter().flatten().map(|key| (key, &self.live[key])))
    }

    pub fn holds(&self, compare: &Compare) -> bool {
        let test = |live: &Live| {
            let order = match compare.subject() {
                Subject::Version => live.version.cmp(&compare.version),
                Subject::Created => live.created.cmp(&compare.create_revision),
                Subject::Modified => live.modified.cmp(&compare.mod_revision),
                Subject::Value => live.value.cmp(&compare.value),
                Subject::Lease => live.lease.cmp(&compare.lease),
            };
            match compare.relation() {
                Relation::Equal => order.is_eq(),
                Relation::Greater => order.is_gt(),
                Relation::Less => order.is_lt(),
                Relation::NotEqual => order.is_ne(),
            }
        };
        let mut found = self.range(KeyRange::new(&compare.key, &compare.range_end)).peekable();
        match found.peek() {
            None => compare.subject() != Subject::Value && test(&Live::default()),
            Some(_) => found.all(|(_, live)| test(live)),
        }
    }

    fn next_rev(&mut self) -> Rev {
        self.changes_in_request += 1;
        Rev { main: self.revision + 1, sub: self.changes_in_request - 1 }
    }

    pub fn put(&mut self, put: &Put) {
        let rev = self.next_rev();
        let absent = Live { created: rev.main, ..Live::default() };
        let old = self.live.get(&put.key[..]).unwrap_or(&absent);
        let (created, version) = (old.created, old.version.wrapping_add(1));
        let value = if put.ignore_value { &old.value } else { &put.value }.clone();
        let lease = if put.ignore_lease { old.lease } else { put.lease };
        self.set(&put.key, Some(Live { created, modified: rev.main, version, lease, value: value.clone() }));
        self.rows.push(rev, put.key.clone(), Change::Put { created, version, lease, value });
    }

    pub fn delete(&mut self, range: KeyRange<'_>) {
        self.delete_each(self.range(range).map(|(key, _)| key.clone()).collect());
    }

    pub fn delete_lease(&mut self, lease: i64) {
        self.delete_each(self.of_lease(lease).map(Vec::from).collect());
    }

    fn delete_each(&mut self, keys: Vec<Vec<u8>>) {
        for key in keys {
            let rev = self.next_rev();
            self.set(&key, None);
            self.rows.push(rev, key.into(), Change::Delete);
        }
    }

    /// A request takes a revision only if it changed a key.
    pub fn end_request(&mut self) {
        self.revision += i64::from(std::mem::take(&mut self.changes_in_request) > 0);
    }

    pub fn append_to(self, history: &mut History) {
        history.append(self.rows, self.revision);
    }
}
