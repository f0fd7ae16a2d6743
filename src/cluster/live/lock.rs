//! One roller at a time, wherever each runs: a leased key in the cluster itself.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, PutOptions, Txn, TxnOp};
use tokio::task::JoinHandle;

use super::Observer;
use crate::error::{Error, Result};
use crate::member::ROLLER_LOCK as KEY;
use crate::text::printable;

const TTL: Duration = Duration::from_secs(60);

pub struct RollerLock {
    observer: Arc<Observer>,
    owner: String,
    lease: i64,
    renewal: JoinHandle<()>,
}

impl RollerLock {
    /// A rerun by the same `owner` takes over at once. Anyone else waits for the lease to end.
    pub async fn take(observer: &Arc<Observer>, voter: usize, owner: &str) -> Result<Self> {
        let held = Self::holder(observer, voter, owner).await?;
        let take = async |mut client: Client| {
            let lease = client.lease_grant(TTL.as_secs() as i64, None).await?.id();
            let put = TxnOp::put(KEY, owner, Some(PutOptions::new().with_lease(lease)));
            let txn = Txn::new().when([Compare::mod_revision(KEY, CompareOp::Equal, held)]).and_then([put]);
            Ok(client.txn(txn).await?.succeeded().then_some(lease))
        };
        let lease = observer.ask(voter, "take the roller's lock on", take).await?;
        let lease = lease.ok_or_else(|| Error::failed("another roller took the lock at the same moment"))?;
        let renewal = tokio::spawn(renew(observer.clone(), lease));
        Ok(Self { observer: observer.clone(), owner: owner.to_owned(), lease, renewal })
    }

    /// Refuses if another roller holds the lock. Otherwise the key's revision, which is 0 if nobody does.
    pub async fn holder(observer: &Observer, voter: usize, owner: &str) -> Result<i64> {
        let found = observer.ask(voter, "read the roller's lock on", async |mut c| c.get(KEY, None).await).await?;
        match found.kvs().first() {
            Some(held) if held.value() != owner.as_bytes() => {
                Err(Error::refused(format!("another roller is at work: {}", printable(held.value())))
                    .hint(format!("let it finish; if it has died, its lock ends within {}s", TTL.as_secs())))
            }
            held => Ok(held.map_or(0, |held| held.mod_revision())),
        }
    }

    /// Makes sure that the lock is still ours, taking it anew if the lease ran out meanwhile.
    pub async fn confirm(&mut self, voter: usize) -> Result<()> {
        if Self::holder(&self.observer, voter, &self.owner).await? == 0 {
            *self = Self::take(&self.observer, voter, &self.owner).await?;
        }
        Ok(())
    }

    /// If this fails, the lease ends by itself.
    pub async fn release(self, voter: usize) {
        let lease = self.lease;
        let revoke = self.observer.ask(voter, "release the lock on", async |mut c| c.lease_revoke(lease).await);
        let _ = tokio::time::timeout(TTL / 12, revoke).await;
    }
}

impl Drop for RollerLock {
    fn drop(&mut self) {
        self.renewal.abort();
    }
}

/// Opens a stream for each renewal and closes it again: a stopping etcd waits for open ones.
async fn renew(observer: Arc<Observer>, lease: i64) {
    loop {
        tokio::time::sleep(TTL / 6).await;
        for member in 0..observer.addresses.len() {
            let once = |mut client: Client| async move { client.lease_keep_alive(lease).await };
            if let Ok(Ok(_)) = tokio::time::timeout(TTL / 12, observer.ask(member, "renew the lock on", once)).await {
                break;
            }
        }
    }
}
