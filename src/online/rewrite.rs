//! Commits edits in transactions that fit the server. An edit that loses to another client is made again.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;

use super::transaction::{Bookmark, Outcome, Pipeline};
use super::{Edit, Entry, Scan, Store, says};
use crate::client::request_failed;
use crate::error::{Error, Result};
use crate::text::printable;

/// etcd's default `--max-txn-ops`.
const MAX_OPERATIONS: usize = 128;
/// Below etcd's default `--max-request-bytes` of 1.5 MiB. A larger value travels alone.
const MAX_BYTES: usize = 1 << 20;
/// How many transactions in a row may lose to other clients.
const MAX_CONFLICTS: u32 = 500;
/// etcd receives and logs one transaction while it applies the one before.
const IN_FLIGHT: usize = 2;

pub trait Rewriter: Send {
    /// One edit for each entry. It may block. It is asked again about an entry that another client has changed.
    ///
    /// Without a bookmark, it may also be shown its own output, after a reply was lost, and must then keep it.
    fn edit(&mut self, entries: &[Entry]) -> Result<Vec<Edit>>;

    /// These edits, none of them empty, have taken effect.
    fn committed(&mut self, edits: &[(Entry, Edit)]);

    /// The bookmark's value if these edits, which are in key order, take effect. No other run, and no other
    /// point of this one, may give the same.
    fn bookmark(&self, _edits: &[(Entry, Edit)]) -> Vec<u8> {
        Vec::new()
    }
}

/// How large the next transaction may be.
struct Budget {
    /// What the server has been found to accept.
    operations: usize,
    bytes: usize,
    /// Shrinks on a conflict, so that one busy key cannot hold up its neighbours for ever.
    keys: usize,
    next_turn: Instant,
}

impl Default for Budget {
    fn default() -> Self {
        Self { operations: MAX_OPERATIONS, bytes: MAX_BYTES, keys: MAX_OPERATIONS, next_turn: Instant::now() }
    }
}

impl Budget {
    /// How many of the edits go into one transaction: at least one.
    fn fit(&self, edits: &[(Entry, Edit)]) -> usize {
        // One operation is kept for the bookmark.
        let (mut operations, mut bytes) = (1, 0);
        let fits = |(entry, edit): &&(Entry, Edit)| {
            operations += 1 + edit.adds.len();
            bytes += edit.request_bytes(&entry.key);
            operations <= self.operations && bytes <= self.bytes
        };
        edits.iter().take(self.keys).take_while(fits).count().max(1)
    }
}

impl Store {
    /// Shows each key of a scan to `rewriter` and commits its edits in key order. Needs a multi-threaded runtime.
    ///
    /// After an error, the edits that were committed stay.
    pub async fn rewrite(
        &self,
        mut scan: Scan,
        rewriter: &mut impl Rewriter,
        mut bookmark: Option<&mut Bookmark>,
    ) -> Result<()> {
        let mut budget = Budget::default();
        let mut next = scan.next_page().await?;
        while let Some(page) = next {
            let commit = async {
                self.commit_within(&mut budget, edits_of(page, rewriter)?, rewriter, bookmark.as_deref_mut()).await
            };
            let (read, committed) = tokio::join!(biased; scan.next_page(), commit);
            committed?;
            next = read?;
        }
        Ok(())
    }

    /// As [`Store::rewrite`], for edits that were made earlier. Their entries need no values.
    pub async fn commit_all(
        &self,
        edits: Vec<(Entry, Edit)>,
        rewriter: &mut impl Rewriter,
        bookmark: &mut Bookmark,
    ) -> Result<()> {
        self.commit_within(&mut Budget::default(), edits, rewriter, Some(bookmark)).await
    }

    async fn commit_within(
        &self,
        budget: &mut Budget,
        edits: Vec<(Entry, Edit)>,
        rewriter: &mut impl Rewriter,
        bookmark: Option<&mut Bookmark>,
    ) -> Result<()> {
        let (mut queue, mut pipeline) = (VecDeque::from(edits), Pipeline::new(self, bookmark));
        // The edits of failed transactions, which go back into the queue once none is on its way.
        let mut lost = Vec::new();
        let mut conflicts = 0;
        while !queue.is_empty() {
            if let Some(rate) = self.keys_per_second {
                budget.keys = budget.keys.min(rate.get().div_ceil(10) as usize);
                tokio::time::sleep_until(budget.next_turn).await;
            }
            let started = Instant::now();
            let unhindered = self.keys_per_second.is_none() && budget.keys == MAX_OPERATIONS;
            let in_flight = if unhindered { IN_FLIGHT } else { 1 };
            while lost.is_empty() && pipeline.transactions() < in_flight && pipeline.edits() < queue.len() {
                let (edits, start) = (queue.make_contiguous(), pipeline.edits());
                let end = start + budget.fit(&edits[start..]);
                pipeline.send(&edits[start..end], Some(rewriter.bookmark(&edits[..end])));
            }
            let (count, outcome) = pipeline.next().await?;
            let edits: Vec<_> = queue.drain(..count).collect();
            let first = printable(&edits[0].0.key);
            match outcome {
                Outcome::Committed => {
                    rewriter.committed(&edits);
                    conflicts = 0;
                    budget.keys = (budget.keys * 2).min(MAX_OPERATIONS);
                    if let Some(rate) = self.keys_per_second {
                        budget.next_turn = started + Duration::from_secs(count as u64) / rate.get();
                    }
                }
                Outcome::TooLarge(cause) if count == 1 => return Err(request_failed(format!("write {first}"), &cause)),
                Outcome::TooLarge(cause) => {
                    match says(&cause, "too many operations") {
                        // It was cut to a budget that has been halved since.
                        _ if !lost.is_empty() => {}
                        true => budget.operations /= 2,
                        false => budget.bytes /= 2,
                    }
                    lost.extend(edits);
                }
                Outcome::Conflict(_) if conflicts == MAX_CONFLICTS => {
                    return Err(Error::failed(format!("cannot write {first}: another client keeps changing it"))
                        .hint("pause that client, then run the same command again"));
                }
                Outcome::Conflict(current) => {
                    conflicts += 1;
                    budget.keys = count.div_ceil(2);
                    lost.extend(reconsider(edits, current, rewriter)?);
                }
            }
            if pipeline.transactions() == 0 {
                lost.drain(..).rev().for_each(|edit| queue.push_front(edit));
            }
        }
        Ok(())
    }
}

fn edits_of(entries: Vec<Entry>, rewriter: &mut impl Rewriter) -> Result<Vec<(Entry, Edit)>> {
    let edits = block_in_place(|| rewriter.edit(&entries))?;
    assert_eq!(edits.len(), entries.len(), "one edit for each entry");
    Ok(entries.into_iter().zip(edits).filter(|(_, edit)| !edit.is_empty()).collect())
}

/// The edits of a failed transaction, brought up to date with the keys that it read.
fn reconsider(
    lost: Vec<(Entry, Edit)>,
    current: Vec<Option<Entry>>,
    rewriter: &mut impl Rewriter,
) -> Result<Vec<(Entry, Edit)>> {
    let mut current = current.into_iter();
    let (mut edits, mut changed) = (Vec::new(), Vec::new());
    for (entry, edit) in lost {
        let now = current.next().flatten();
        let occupied = current.by_ref().take(edit.adds.len()).flatten().last();
        match (now, occupied) {
            (None, _) => {}
            (Some(now), _) if now.mod_revision != entry.mod_revision => changed.push(now),
            (Some(_), None) => edits.push((entry, edit)),
            (Some(_), Some(other)) => {
                let (from, to) = (printable(&entry.key), printable(&other.key));
                return Err(Error::failed(format!("cannot write {from} to {to}: that key has been created meanwhile"))
                    .hint("delete the one that is not wanted, then run the same command again"));
            }
        }
    }
    if !changed.is_empty() {
        edits.extend(edits_of(changed, rewriter)?);
        edits.sort_by(|a, b| a.0.key.cmp(&b.0.key));
    }
    Ok(edits)
}
