//! One pass over a history that keeps a little about each key.

use std::borrow::Cow;
use std::hash::BuildHasher;

use super::{Batch, History, Row};
use crate::error::Result;

/// A map for millions of keys: they share one buffer, and are visited in the order in which they came.
#[derive(Default)]
pub struct ByKey<T> {
    hasher: hashbrown::DefaultHashBuilder,
    /// Each key's hash and number.
    table: hashbrown::HashTable<(u32, u32)>,
    names: Vec<u8>,
    /// Where each name ends.
    ends: Vec<usize>,
    values: Vec<T>,
}

/// The table takes bits from both ends of a hash.
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl<T: Default> ByKey<T> {
    fn name(&self, n: usize) -> &[u8] {
        &self.names[n.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[n]]
    }

    fn find(&self, key: &[u8], hash: u32) -> Option<usize> {
        let found = self.table.find(spread(hash), |&(other, n)| other == hash && self.name(n as usize) == key);
        found.map(|&(_, n)| n as usize)
    }

    pub fn get(&self, key: &[u8]) -> Option<&T> {
        self.find(key, self.hasher.hash_one(key) as u32).map(|n| &self.values[n])
    }

    pub fn get_or_default(&mut self, key: &[u8]) -> &mut T {
        self.slot(key, self.hasher.hash_one(key) as u32)
    }

    fn slot(&mut self, key: &[u8], hash: u32) -> &mut T {
        let n = self.find(key, hash).unwrap_or_else(|| {
            self.table.insert_unique(spread(hash), (hash, self.values.len() as u32), |&(hash, _)| spread(hash));
            self.names.extend_from_slice(key);
            self.ends.push(self.names.len());
            self.values.push(T::default());
            self.values.len() - 1
        });
        &mut self.values[n]
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &T)> {
        self.values.iter().enumerate().map(|(n, value)| (self.name(n), value))
    }

    /// Each key with its value here and in `other`. Two copies of one history have their keys in one order.
    pub fn beside<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a [u8], &'a T, Option<&'a T>)> {
        self.iter().enumerate().map(|(n, (key, value))| {
            let in_step = other.values.get(n).filter(|_| other.name(n) == key);
            (key, value, in_step.or_else(|| other.get(key)))
        })
    }

    pub fn into_values(self) -> Vec<T> {
        self.values
    }
}

impl History {
    /// Calls `measure` on each row, on all cores, then `fold` in revision order with its key's state.
    ///
    /// Rows for which `measure` gives `None` are left out.
    pub fn fold_by_key<T: Default + Send, M: Send>(
        &self,
        activity: &str,
        measure: impl Fn(&Row<'_>) -> Option<M> + Sync,
        mut fold: impl FnMut(&mut T, M) + Send,
    ) -> Result<ByKey<T>> {
        let mut keys = ByKey::default();
        let hasher = keys.hasher.clone();
        // Only one thread folds at a time, so it is handed the keys and their hashes.
        let measure_all = |batch: Cow<'_, Batch>| {
            let (mut names, mut measures) = (Vec::new(), Vec::with_capacity(batch.pairs().len()));
            for row in batch.rows() {
                if let Some(measure) = measure(&row) {
                    let hash = hasher.hash_one(row.kv.key) as u32;
                    measures.push((names.len()..names.len() + row.kv.key.len(), hash, measure));
                    names.extend_from_slice(row.kv.key);
                }
            }
            Ok((names, measures))
        };
        self.scan(activity, measure_all, |(names, measures)| {
            measures.into_iter().for_each(|(name, hash, measure)| fold(keys.slot(&names[name], hash), measure));
            Ok(())
        })?;
        Ok(keys)
    }
}
