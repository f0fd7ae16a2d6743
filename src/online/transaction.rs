//! Sends compare-and-swap transactions, and finds out what became of each.
//!
//! Each requires that its keys are still as they were read and that the keys it adds are absent, so it neither
//! overwrites another client's update nor revives what was deleted.

use std::collections::VecDeque;
use std::time::Duration;

use etcd_client::{Compare, CompareOp, Error as ClientError, PutOptions, Txn, TxnOp, TxnOpResponse, TxnResponse};
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesOrdered, StreamExt};
use tokio::time::Instant;

use super::{Edit, Entry, Fate, Store, says};
use crate::client::request_failed;
use crate::error::{Error, Result};
use crate::text::printable;

/// Two transactions that leave together may be applied in either order, and then both have to be sent again.
const HEAD_START: Duration = Duration::from_millis(1);

/// A key that every transaction of a run compares and writes. It records how far the run has got, tells whether a
/// transaction whose reply was lost took effect, and stops a second run.
pub struct Bookmark {
    pub key: Vec<u8>,
    /// As last seen; 0 if it is absent.
    pub mod_revision: i64,
}

pub(super) enum Outcome {
    Committed,
    /// As they are now: for each edit its key, then the keys that it adds.
    Conflict(Vec<Option<Entry>>),
    TooLarge(ClientError),
}

struct Sent {
    edits: usize,
    /// The keys that it compares, the bookmark last.
    keys: Vec<Vec<u8>>,
    /// The value that it gives the bookmark.
    mark: Option<Vec<u8>>,
    leaves: Instant,
}

/// Transactions that are on their way. With a bookmark, none can take effect unless the one before it has.
pub(super) struct Pipeline<'a> {
    store: &'a Store,
    bookmark: Option<&'a mut Bookmark>,
    sent: VecDeque<Sent>,
    replies: FuturesOrdered<BoxFuture<'a, Result<TxnResponse, ClientError>>>,
}

impl<'a> Pipeline<'a> {
    pub fn new(store: &'a Store, bookmark: Option<&'a mut Bookmark>) -> Self {
        Self { store, bookmark, sent: VecDeque::new(), replies: FuturesOrdered::new() }
    }

    pub fn transactions(&self) -> usize {
        self.sent.len()
    }

    pub fn edits(&self) -> usize {
        self.sent.iter().map(|sent| sent.edits).sum()
    }

    /// With no `mark` the bookmark is deleted, and nothing may follow.
    pub fn send(&mut self, edits: &[(Entry, Edit)], mark: Option<Vec<u8>>) {
        let put = |key: &[u8], value: &[u8], lease| TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease)));
        let written_at = |key: &[u8], revision| (key.to_vec(), Compare::mod_revision(key, CompareOp::Equal, revision));
        let (mut guards, mut writes) = (Vec::new(), Vec::new());
        for (entry, edit) in edits {
            guards.push(written_at(&entry.key, entry.mod_revision));
            match &edit.fate {
                Fate::Keep => {}
                Fate::Put { value, lease } => writes.push(put(&entry.key, value, *lease)),
                Fate::Delete => writes.push(TxnOp::delete(&entry.key[..], None)),
            }
            for (key, value) in &edit.adds {
                guards.push(written_at(key, 0));
                writes.push(put(key, value, entry.lease));
            }
        }
        if let Some(Bookmark { key, mod_revision }) = self.bookmark.as_deref() {
            guards.push(match self.sent.back().and_then(|before| before.mark.as_deref()) {
                Some(mark) => (key.clone(), Compare::value(&key[..], CompareOp::Equal, mark)),
                None => written_at(key, *mod_revision),
            });
            writes.push(mark.as_ref().map_or_else(|| TxnOp::delete(&key[..], None), |mark| put(key, mark, 0)));
        }
        let (keys, compares): (_, Vec<_>) = guards.into_iter().unzip();
        let (store, txn) = (self.store, Txn::new().when(compares).and_then(writes));
        let delayed = self.sent.back().map(|before| before.leaves + HEAD_START).filter(|time| *time > Instant::now());
        self.sent.push_back(Sent { edits: edits.len(), keys, mark, leaves: delayed.unwrap_or_else(Instant::now) });
        self.replies.push_back(Box::pin(async move {
            if let Some(time) = delayed {
                tokio::time::sleep_until(time).await;
            }
            store.txn(txn).await
        }));
    }

    /// Waits for the oldest transaction. Gives its number of edits too.
    pub async fn next(&mut self) -> Result<(usize, Outcome)> {
        let (sent, reply) = self.sent.pop_front().zip(self.replies.next().await).expect("one was sent");
        let too_large = ["too many operations", "request is too large", "larger than max", "length too large"];
        let outcome = match reply {
            Err(cause) if too_large.iter().any(|text| says(&cause, text)) => Outcome::TooLarge(cause),
            Err(cause) => return Err(request_failed(format!("write {}", printable(&sent.keys[0])), &cause)),
            Ok(reply) if !reply.succeeded() => self.explain_failure(&sent).await?,
            Ok(reply) => {
                if let Some(bookmark) = &mut self.bookmark {
                    bookmark.mod_revision = sent.mark.and(reply.header()).map_or(0, |header| header.revision());
                }
                Outcome::Committed
            }
        };
        Ok((sent.edits, outcome))
    }

    async fn explain_failure(&mut self, failed: &Sent) -> Result<Outcome> {
        let mut current = self.store.get_each(&failed.keys).await?;
        if let Some(bookmark) = &mut self.bookmark {
            let (mod_revision, mark) =
                current.pop().flatten().map_or((0, None), |at| (at.mod_revision, Some(at.value)));
            if std::iter::once(failed).chain(&self.sent).any(|sent| sent.mark == mark) {
                // An earlier attempt took effect, and only its reply was lost.
                bookmark.mod_revision = mod_revision;
                return Ok(Outcome::Committed);
            }
            if mod_revision != bookmark.mod_revision {
                return Err(rival(bookmark));
            }
        }
        Ok(Outcome::Conflict(current))
    }
}

impl Store {
    /// Sets the bookmark, or deletes it, unless another run has touched it.
    pub async fn set_bookmark(&self, bookmark: &mut Bookmark, value: Option<Vec<u8>>) -> Result<()> {
        let (_, outcome) = {
            let mut pipeline = Pipeline::new(self, Some(bookmark));
            pipeline.send(&[], value);
            pipeline.next().await?
        };
        match outcome {
            Outcome::Committed => Ok(()),
            Outcome::Conflict(_) => Err(rival(bookmark)),
            Outcome::TooLarge(cause) => Err(request_failed(format!("write {}", printable(&bookmark.key)), &cause)),
        }
    }

    async fn txn(&self, txn: Txn) -> Result<TxnResponse, ClientError> {
        self.retry(|| async { self.kv().txn(txn.clone()).await }).await
    }

    /// At one revision. An `else` branch would do, but every member would log it also when it is not taken.
    async fn get_each(&self, keys: &[Vec<u8>]) -> Result<Vec<Option<Entry>>> {
        let reads: Vec<_> = keys.iter().map(|key| TxnOp::get(&key[..], None)).collect();
        let reply = self.txn(Txn::new().and_then(reads)).await;
        let reply = reply.map_err(|cause| request_failed(format!("read {}", printable(&keys[0])), &cause))?;
        let found = |response| match response {
            TxnOpResponse::Get(mut found) => found.take_kvs().pop().map(Entry::from),
            _ => None,
        };
        Ok(reply.op_responses().into_iter().map(found).collect())
    }
}

fn rival(bookmark: &Bookmark) -> Error {
    Error::failed(format!("another run has changed {}", printable(&bookmark.key)))
        .hint("let that run finish; if it has stopped, run the same command again")
}
