//! Reads a running cluster's history, which only a watch can list.

use std::time::Duration;

use etcd_client::{Client, GetOptions, WatchOptions};

use super::census::{Census, Version};
use crate::client::request_failed;
use crate::error::{Error, Result};
use crate::online::Entry;
use crate::online::room;
use crate::text::printable;

/// To serve a watch, etcd holds several copies in memory of every revision since its start.
pub(super) const MAX_BYTES: u64 = 128 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Past {
    client: Client,
    /// The last compaction, or 1, which is the empty store.
    oldest: i64,
    db_in_use: u64,
    live_cost: u64,
    recent_bytes: u64,
}

fn failed(cause: etcd_client::Error) -> Error {
    request_failed("read the history", &cause)
}

impl Past {
    pub async fn new(mut client: Client) -> Result<Self> {
        let status = client.status().await.map_err(failed)?;
        // Only a watch names the compacted revision, and one that is not refused is the cost to be avoided.
        let (mut oldest, mut readable) = (1, status.header().map_or(1, |header| header.revision()));
        while oldest < readable {
            let middle = oldest.midpoint(readable);
            match client.get([0], Some(GetOptions::new().with_revision(middle).with_count_only())).await {
                Ok(_) => readable = middle,
                Err(cause) if cause.to_string().contains("compacted") => oldest = middle + 1,
                Err(cause) => return Err(failed(cause)),
            }
        }
        Ok(Self { client, oldest, db_in_use: status.raft_used_db_size() as u64, live_cost: 0, recent_bytes: 0 })
    }

    /// To be shown every live entry.
    pub fn weigh(&mut self, live: &Entry) {
        self.live_cost += room::cost(&live.key, &live.value);
        if live.mod_revision > self.oldest {
            self.recent_bytes += live.value.len() as u64;
        }
    }

    /// A watch would carry the live values written since the compaction, and whatever else fills the db.
    pub fn is_too_large(&self) -> bool {
        self.recent_bytes + self.db_in_use.saturating_sub(self.live_cost) > MAX_BYTES
    }

    /// Each value in history is the previous value of exactly one event since the last compaction.
    ///
    /// The watch covers all keys, because only then is there an event at `revision` to show that it has caught up.
    pub async fn census(mut self, revision: i64, count: impl Fn(&[Version]) -> Result<Census>) -> Result<Census> {
        let broken = |why: &str| Error::failed(format!("cannot read the history: {}", printable(why)));
        'afresh: while self.oldest < revision {
            let options = WatchOptions::new().with_all_keys().with_start_revision(self.oldest + 1).with_prev_key();
            let mut watcher = self.client.watch_client().max_decoding_message_size(i32::MAX as usize);
            let mut stream = watcher.watch("", Some(options)).await.map_err(failed)?;
            let mut census = Census::default();
            loop {
                let reply = tokio::time::timeout(PATIENCE, stream.message()).await;
                let reply = reply.map_err(|_| broken("etcd stopped sending it"))?.map_err(failed)?;
                let reply = reply.ok_or_else(|| broken("etcd closed the watch"))?;
                if reply.compact_revision() > 0 {
                    self.oldest = reply.compact_revision();
                    continue 'afresh;
                } else if reply.canceled() {
                    return Err(broken(reply.cancel_reason()));
                }
                let superseded = reply.events().iter().filter_map(|event| event.prev_kv());
                let versions = superseded.map(|kv| Version {
                    key: kv.key(),
                    value: kv.value(),
                    revision: kv.mod_revision(),
                    live: false,
                });
                census.merge(count(&versions.collect::<Vec<_>>())?);
                if reply.events().last().and_then(|event| event.kv()).is_some_and(|kv| kv.mod_revision() >= revision) {
                    return Ok(census);
                }
            }
        }
        Ok(Census::default())
    }
}
