//! The keys that the unapplied requests touch, and their changes (`mvcc/kvstore_txn.go`).
//!
//! etcd indexes every key at boot. A few requests need only a few, so one scan picks those out.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Bound;

use crate::error::Result;
use crate::format::record::{KeyRange, KeyValue, Rev};
use crate::format::request::{Compare, Operation, Put, Relation, Subject, V3};
use crate::member::history::{Changes, History};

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
pub struct Live {
    created: i64,
    modified: i64,
    version: i64,
    lease: i64,
    /// Empty unless some request reads values.
    value: Vec<u8>,
}

#[derive(Default)]
pub struct Keys {
    live: BTreeMap<Vec<u8>, Live>,
    by_lease: BTreeSet<(i64, Vec<u8>)>,
    keep_values: bool,
    changes: Changes,
    pub revision: i64,
    changes_in_request: i64,
}

impl Keys {
    pub fn of(mut interest: Interest, history: &History, auth_enabled: bool) -> Result<Self> {
        if auth_enabled || interest.changes_auth {
            interest.leases.extend(&interest.attached);
        }
        interest.merge_ranges();
        let mut keys = Self { revision: history.revision, keep_values: interest.values, ..Self::default() };
        if !(interest.keys.is_empty() && interest.ranges.is_empty() && interest.leases.is_empty()) {
            history.for_each("replaying the WAL", |row| {
                // A key that was picked for its lease must be followed when it leaves the lease.
                let followed = || !interest.leases.is_empty() && keys.live.contains_key(row.kv.key);
                if !row.is_marker() && (interest.covers(&row.kv) || followed()) {
                    keys.set(row.kv.key, (!row.tombstone).then_some(&row.kv));
                }
                Ok(())
            })?;
        }
        Ok(keys)
    }

    fn set(&mut self, key: &[u8], kv: Option<&KeyValue<'_>>) {
        let live = kv.map(|kv| Live {
            created: kv.create_revision,
            modified: kv.mod_revision,
            version: kv.version,
            lease: kv.lease,
            value: if self.keep_values { kv.value.into() } else { Vec::new() },
        });
        let old = match live {
            Some(live) => match self.live.get_mut(key) {
                Some(old) => Some(std::mem::replace(old, live)),
                None => self.live.insert(key.into(), live),
            },
            None => self.live.remove(key),
        };
        if let Some(old) = old.filter(|old| old.lease != 0) {
            self.by_lease.remove(&(old.lease, key.into()));
        }
        self.by_lease.extend(kv.filter(|kv| kv.lease != 0).map(|kv| (kv.lease, key.into())));
    }

    pub fn exists(&self, key: &[u8]) -> bool {
        self.live.contains_key(key)
    }

    pub fn of_lease(&self, lease: i64) -> impl Iterator<Item = &[u8]> {
        self.by_lease.range((lease, Vec::new())..).take_while(move |(id, _)| *id == lease).map(|(_, key)| &key[..])
    }

    fn range(&self, range: KeyRange<'_>) -> impl Iterator<Item = (&Vec<u8>, &Live)> + use<'_> {
        let limit = range.limit();
        let from_start = self.live.range::<[u8], _>((Bound::Included(range.start), Bound::Unbounded));
        from_start.take_while(move |(key, _)| limit.as_ref().is_none_or(|limit| *key < limit))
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
        let old = self.live.get(&put.key).unwrap_or(&absent);
        let kept_value = put.ignore_value.then(|| old.value.clone());
        let kv = KeyValue {
            key: &put.key,
            create_revision: old.created,
            mod_revision: rev.main,
            version: old.version.wrapping_add(1),
            value: kept_value.as_ref().unwrap_or(&put.value),
            lease: if put.ignore_lease { old.lease } else { put.lease },
        };
        self.changes.next_row().put(rev, &kv);
        self.set(&put.key, Some(&kv));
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
            self.changes.next_row().delete(rev, &key);
            self.set(&key, None);
        }
    }

    /// A request takes a revision only if it changed a key.
    pub fn end_request(&mut self) {
        self.revision += i64::from(std::mem::take(&mut self.changes_in_request) > 0);
    }

    pub fn append_to(self, history: &mut History) {
        history.append(self.changes, self.revision);
    }
}
