//! Changes keys in compare-and-swap transactions.
//!
//! Each transaction requires that its keys are still as they were read and that the keys it adds are absent, so it
//! neither overwrites another client's update nor revives what was deleted. Its `else` branch reads those keys again.

use std::collections::VecDeque;
use std::time::Duration;

use etcd_client::{Compare, CompareOp, Error as ClientError, PutOptions, Txn, TxnOp, TxnOpResponse};
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::{Entry, Scan, Store, says};
use crate::client::request_failed;
use crate::error::{Error, Result};
use crate::text::printable;

/// etcd's default `--max-txn-ops`.
const MAX_OPERATIONS: usize = 128;
/// Below etcd's default `--max-request-bytes` of 1.5 MiB. A larger value travels alone.
const MAX_BYTES: usize = 1 << 20;
/// How many transactions in a row may lose to other clients.
const MAX_CONFLICTS: u32 = 500;

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Fate {
    #[default]
    Keep,
    /// A lease of 0 is none: pass the entry's own to keep it.
    Put {
        value: Vec<u8>,
        lease: i64,
    },
    Delete,
}

/// What becomes of one entry. All of it takes effect together.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Edit {
    pub fate: Fate,
    /// Keys that must not exist yet, and their values. They get the entry's lease.
    pub adds: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Edit {
    /// A new value under the same lease.
    pub fn replace(entry: &Entry, value: Vec<u8>) -> Self {
        Self { fate: Fate::Put { value, lease: entry.lease }, adds: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.fate == Fate::Keep && self.adds.is_empty()
    }

    /// A key is named in a comparison and in each branch.
    fn request_bytes(&self, key: &[u8]) -> usize {
        let value = if let Fate::Put { value, .. } = &self.fate { value.len() } else { 0 };
        3 * key.len() + value + self.adds.iter().map(|(key, value)| 3 * key.len() + value.len()).sum::<usize>()
    }
}

pub trait Rewriter: Send {
    /// One edit for each entry. It may block. It is asked again about an entry that another client has changed.
    ///
    /// Without a bookmark, it may also be shown its own output, after a reply was lost, and must then keep it.
    fn edit(&mut self, entries: &[Entry]) -> Result<Vec<Edit>>;

    /// These edits, none of them empty, have taken effect.
    fn committed(&mut self, edits: &[(Entry, Edit)]);

    /// The bookmark's value if these edits, which are in key order, take effect. No other run may give the same.
    fn bookmark(&self, _edits: &[(Entry, Edit)]) -> Vec<u8> {
        Vec::new()
    }
}

/// A key that every transaction of a run compares and writes. It records how far the run has got, tells whether a
/// transaction whose reply was lost took effect, and stops a second run.
pub struct Bookmark {
    pub key: Vec<u8>,
    /// As last seen; 0 if it is absent.
    pub mod_revision: i64,
}

#[derive(Default)]
struct Transaction {
    /// Each key that is compared, and the revision that it must have.
    guards: Vec<(Vec<u8>, i64)>,
    writes: Vec<TxnOp>,
}

enum Outcome {
    Committed,
    /// Each guarded key as it is now.
    Conflict(Vec<Option<Entry>>),
    TooLarge(ClientError),
}

impl Transaction {
    fn of(edits: &[(Entry, Edit)]) -> Self {
        let put = |key: &[u8], value: &[u8], lease| TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease)));
        let mut transaction = Self::default();
        for (entry, edit) in edits {
            transaction.guards.push((entry.key.clone(), entry.mod_revision));
            match &edit.fate {
                Fate::Keep => {}
                Fate::Put { value, lease } => transaction.writes.push(put(&entry.key, value, *lease)),
                Fate::Delete => transaction.writes.push(TxnOp::delete(entry.key.clone(), None)),
            }
            for (key, value) in &edit.adds {
                transaction.guards.push((key.clone(), 0));
                transaction.writes.push(put(key, value, entry.lease));
            }
        }
        transaction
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
        let mut budget =
            Budget { operations: MAX_OPERATIONS, bytes: MAX_BYTES, keys: MAX_OPERATIONS, next_turn: Instant::now() };
        let mut next = scan.next_page().await?;
        while let Some(page) = next {
            let commit = self.rewrite_page(page, rewriter, bookmark.as_deref_mut(), &mut budget);
            let (read, committed) = tokio::join!(biased; scan.next_page(), commit);
            committed?;
            next = read?;
        }
        Ok(())
    }

    async fn rewrite_page(
        &self,
        page: Vec<Entry>,
        rewriter: &mut impl Rewriter,
        mut bookmark: Option<&mut Bookmark>,
        budget: &mut Budget,
    ) -> Result<()> {
        let mut queue = VecDeque::from(edits_of(page, rewriter)?);
        let mut conflicts = 0;
        while !queue.is_empty() {
            if let Some(rate) = self.keys_per_second {
                budget.keys = budget.keys.min(rate.get().div_ceil(10) as usize);
                tokio::time::sleep_until(budget.next_turn).await;
            }
            let started = Instant::now();
            let count = budget.fit(queue.make_contiguous());
            let edits = &queue.make_contiguous()[..count];
            let first = printable(&edits[0].0.key);
            let mark = bookmark.as_deref_mut().map(|bookmark| (bookmark, Some(rewriter.bookmark(edits))));
            match self.commit(Transaction::of(edits), mark, &first).await? {
                Outcome::Committed => {
                    rewriter.committed(edits);
                    queue.drain(..count);
                    conflicts = 0;
                    budget.keys = (budget.keys * 2).min(MAX_OPERATIONS);
                    if let Some(rate) = self.keys_per_second {
                        budget.next_turn = started + Duration::from_secs(count as u64) / rate.get();
                    }
                }
                Outcome::TooLarge(cause) if count == 1 => return Err(request_failed(format!("write {first}"), &cause)),
                Outcome::TooLarge(cause) if says(&cause, "too many operations") => budget.operations /= 2,
                Outcome::TooLarge(_) => budget.bytes /= 2,
                Outcome::Conflict(_) if conflicts == MAX_CONFLICTS => {
                    return Err(Error::failed(format!("cannot write {first}: another client keeps changing it"))
                        .hint("pause that client, then run the same command again"));
                }
                Outcome::Conflict(current) => {
                    conflicts += 1;
                    budget.keys = count.div_ceil(2);
                    let lost: Vec<_> = queue.drain(..count).collect();
                    reconsider(lost, current, rewriter)?.into_iter().rev().for_each(|edit| queue.push_front(edit));
                }
            }
        }
        Ok(())
    }

    /// Sets the bookmark, or deletes it, unless another run has touched it.
    pub async fn set_bookmark(&self, bookmark: &mut Bookmark, value: Option<Vec<u8>>) -> Result<()> {
        let name = printable(&bookmark.key);
        match self.commit(Transaction::default(), Some((bookmark, value)), &name).await? {
            Outcome::Committed => Ok(()),
            Outcome::Conflict(_) => Err(rival(&name)),
            Outcome::TooLarge(cause) => Err(request_failed(format!("write {name}"), &cause)),
        }
    }

    async fn commit(
        &self,
        Transaction { mut guards, mut writes }: Transaction,
        mark: Option<(&mut Bookmark, Option<Vec<u8>>)>,
        name: &str,
    ) -> Result<Outcome> {
        if let Some((Bookmark { key, mod_revision }, value)) = &mark {
            guards.push((key.clone(), *mod_revision));
            writes.push(match value {
                Some(value) => TxnOp::put(key.clone(), value.clone(), None),
                None => TxnOp::delete(key.clone(), None),
            });
        }
        let compare = |(key, revision): (Vec<u8>, i64)| {
            (Compare::mod_revision(key.clone(), CompareOp::Equal, revision), TxnOp::get(key, None))
        };
        let (compares, reads): (Vec<_>, Vec<_>) = guards.into_iter().map(compare).unzip();
        let txn = Txn::new().when(compares).and_then(writes).or_else(reads);
        let too_large = ["too many operations", "request is too large", "larger than max", "length too large"];
        let reply = match self.retry(|| async { self.kv().txn(txn.clone()).await }).await {
            Ok(reply) => reply,
            Err(cause) if too_large.iter().any(|text| says(&cause, text)) => return Ok(Outcome::TooLarge(cause)),
            Err(cause) => return Err(request_failed(format!("write {name}"), &cause)),
        };
        if reply.succeeded() {
            if let Some((bookmark, value)) = mark {
                bookmark.mod_revision = value.and(reply.header()).map_or(0, |header| header.revision());
            }
            return Ok(Outcome::Committed);
        }
        let read = |response| match response {
            TxnOpResponse::Get(mut found) => found.take_kvs().pop().map(Entry::from),
            _ => None,
        };
        let mut current: Vec<_> = reply.op_responses().into_iter().map(read).collect();
        if let Some((bookmark, value)) = mark {
            let stored = current.pop().flatten();
            let mod_revision = stored.as_ref().map_or(0, |stored| stored.mod_revision);
            if mod_revision != bookmark.mod_revision {
                if stored.map(|stored| stored.value) != value {
                    return Err(rival(&printable(&bookmark.key)));
                }
                // An earlier attempt took effect, and only its reply was lost.
                bookmark.mod_revision = mod_revision;
                return Ok(Outcome::Committed);
            }
        }
        Ok(Outcome::Conflict(current))
    }
}

fn rival(bookmark: &str) -> Error {
    Error::failed(format!("another run has changed {bookmark}"))
        .hint("let that run finish; if it has stopped, run the same command again")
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
