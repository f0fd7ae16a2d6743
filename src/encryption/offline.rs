//! The audit and the rewrite of a loaded member.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::census::{Census, Version};
use super::keyring::Keyring;
use super::{Rewritten, no_objects};
use crate::error::{Error, Result};
use crate::format::record::{KeyValue, Rev};
use crate::format::v2;
use crate::kubernetes::resource::DataPrefix;
use crate::member::{Batch, Member, Row};
use crate::plugin::batches;
use crate::plugin::provider::Freshness;
use crate::text::count;

fn has_value(row: &Row) -> bool {
    !row.tombstone && !row.is_marker()
}

/// Visits the key and value of each API object in the v2 store.
fn each_v2_object<'a>(member: &'a Member, prefix: &DataPrefix, mut visit: impl FnMut(&[u8], &'a v2::Node, &'a [u8])) {
    if let Some(keys) = member.v2.root.get(&[v2::KEYS]) {
        keys.walk(&mut |key, node| {
            node.value()
                .filter(|_| prefix.resource(key).is_some())
                .into_iter()
                .for_each(|value| visit(key, node, value))
        });
    }
}

pub(super) fn census(member: &Member, prefix: &DataPrefix, keyring: Option<&Keyring>) -> Result<Census> {
    let history = &member.v3.history;
    let newest = history.newest_rows(history.revision, |_| true)?;
    let count = |batch: Cow<'_, Batch>| {
        let version = |Row { rev, kv, .. }| {
            let live = newest.binary_search(&(rev, false)).is_ok();
            Version { key: kv.key, value: kv.value, revision: rev.main, live }
        };
        Census::of(&batch.rows().filter(has_value).map(version).collect::<Vec<_>>(), prefix, keyring)
    };
    let mut census = Census::default();
    history.scan("reading values", count, |part| {
        census.merge(part);
        Ok(())
    })?;
    // The API server never encrypted on etcd2, whatever its configuration said, so there is nothing to open.
    let mut in_v2 = Vec::new();
    each_v2_object(member, prefix, |key, node, value| in_v2.push((key.to_vec(), node.modified as i64, value)));
    let in_v2 = in_v2.iter().map(|(key, revision, value)| Version { key, value, revision: *revision, live: true });
    let mut part = Census::of(&in_v2.collect::<Vec<_>>(), prefix, None)?;
    part.keys += u64::from(member.stores_in_use().0);
    census.merge(part);
    Ok(census)
}

struct Part {
    rewritten: u64,
    foreign: u64,
    /// A count for each slot.
    under: Vec<u64>,
}

impl Part {
    fn new(keyring: &Keyring) -> Self {
        Self { rewritten: 0, foreign: 0, under: vec![0; keyring.slots().len()] }
    }
}

/// Fills as the member is written.
pub struct Tally {
    keyring: Keyring,
    /// By each batch's first row, since a batch is made anew whenever it is asked for.
    parts: Arc<Mutex<BTreeMap<Rev, Part>>>,
}

impl Tally {
    pub fn finish(self) -> Rewritten {
        let mut sum = Part::new(&self.keyring);
        for part in self.parts.lock().expect("no panic").values() {
            sum.rewritten += part.rewritten;
            sum.foreign += part.foreign;
            sum.under.iter_mut().zip(&part.under).for_each(|(sum, values)| *sum += values);
        }
        let mut result = Rewritten::new(&self.keyring, sum.rewritten, &sum.under);
        if sum.foreign > 0 {
            let (values, prefix) = (count(sum.foreign, "encrypted value"), self.keyring.prefix());
            result.warnings.push(format!("left alone, for not being API objects under {prefix}: {values}"));
        }
        result
    }
}

/// Puts every revision under the first provider, lazily: an unreadable value surfaces as a refusal from the write.
///
/// Nonces are random, so two writes of the member hold different bytes. Members of one cluster need copies of one.
pub fn rewrite(member: &mut Member, keyring: &Keyring) -> Result<Tally> {
    rewrite_with(member, keyring, false)
}

/// With `all`, values that are under the first provider already are sealed again too.
pub fn rewrite_with(member: &mut Member, keyring: &Keyring, all: bool) -> Result<Tally> {
    check_rewritable(member, keyring.prefix())?;
    keyring.probe_writers()?;
    let tally = Tally { keyring: keyring.clone(), parts: Arc::default() };
    let (keyring, parts) = (keyring.clone(), tally.parts.clone());
    member.v3.history = member.v3.history.with_compaction_finished()?.map(move |batch| {
        let (new, part) = rewrite_batch(&batch, &keyring, all)?;
        if let Some(first) = batch.rows().next() {
            parts.lock().expect("no panic").insert(first.rev, part);
        }
        Ok(new)
    });
    Ok(tally)
}

fn rewrite_batch(batch: &Batch, keyring: &Keyring, all: bool) -> Result<(Batch, Part)> {
    /// Enough for a prefix, a nonce, a tag and a typical KMS envelope, so that the batch is allocated once.
    const OVERHEAD: usize = 256;
    let rows: Vec<_> = batch.rows().collect();
    let mut new = Batch::with_capacity(batch.pairs().buffer_len() + OVERHEAD * rows.len());
    let mut part = Part::new(keyring);
    // In pieces, so that opening, sealing and checking a value all find it in the core's cache.
    for rows in batches(&rows, |row| row.raw_value.len()) {
        let values: Vec<_> = rows.iter().filter(|row| has_value(row)).map(|row| (row.kv.key, row.kv.value)).collect();
        let readings = keyring.read_objects(&values)?;
        let sealed = keyring.reseal(&values, &readings, |_, reading| all || reading.freshness == Freshness::Unknown)?;
        part.foreign += values.iter().filter(|value| keyring.is_foreign(**value)).count() as u64;
        part.rewritten += sealed.iter().flatten().count() as u64;
        readings.iter().for_each(|(_, reading)| part.under[reading.writer()] += 1);
        let mut sealed = sealed.into_iter();
        for row in rows {
            match has_value(row).then(|| sealed.next().expect("one for each value")).flatten() {
                Some(value) => new.put(row.rev, &KeyValue { value: &value, ..row.kv }),
                None => new.copy(row),
            }
        }
    }
    Ok((new, part))
}

fn check_rewritable(member: &Member, prefix: &DataPrefix) -> Result<()> {
    let mut in_v2 = 0_u64;
    each_v2_object(member, prefix, |_, _, _| in_v2 += 1);
    if in_v2 > 0 {
        return Err(Error::refused(format!("the v2 store holds {} under {prefix}", count(in_v2, "object")))
            .note("Kubernetes cannot encrypt etcd2 data, so they would stay as plaintext.")
            .hint("first migrate with --target-storage etcd3, or with --v2-data drop if they are leftovers"));
    }
    if !member.raft.tail.is_empty() {
        return Err(Error::refused(
            "the member's log has entries that are not applied, and they would keep their values",
        )
        .hint("start the cluster, let it settle, and stop it again"));
    }
    if member.v3.history.revision > 1 && !member.v3.history.has_key(|key| prefix.resource(key).is_some())? {
        return Err(no_objects(prefix));
    }
    Ok(())
}
