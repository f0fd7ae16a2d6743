//! Whether a running cluster has room for the values that are to be written.

use std::time::Duration;

use super::Store;
use crate::client::Connection;
use crate::error::{Error, Result};
use crate::http::{Http, quota_in_metrics};
use crate::text::size;

const PATIENCE: Duration = Duration::from_secs(10);

/// What one more revision of a key adds to the db, erring on the high side: bbolt leaves pages part empty.
pub fn cost(key: &[u8], value: &[u8]) -> u64 {
    const PAGE: usize = 4096;
    const ENVELOPE_AND_ROW: usize = 256;
    let row = key.len() + value.len() + ENVELOPE_AND_ROW;
    (row + row.min(PAGE)) as u64
}

/// A member that reaches its quota raises an alarm that makes the whole cluster read-only.
pub async fn check(Store { connection, .. }: &Store, needed: u64) -> Result<()> {
    if needed == 0 {
        return Ok(());
    }
    for endpoint in &connection.endpoints {
        match tokio::time::timeout(PATIENCE, usage(connection, endpoint)).await.ok().flatten() {
            Some((used, quota)) if used + needed > quota => {
                let (used, needed, quota) = (size(used), size(needed), size(quota));
                return Err(Error::refused(format!(
                    "{endpoint} uses {used} of its quota of {quota}, and up to {needed} more is needed"
                ))
                .note("The old values stay until a compaction, and a full db makes the cluster read-only.")
                .hint("compact etcd, raise its --quota-backend-bytes, or change fewer keys at a time"));
            }
            Some(_) => {}
            None => tracing::warn!("{endpoint} tells no quota; see that its db can grow by {}", size(needed)),
        }
    }
    Ok(())
}

/// The bytes in use, since free pages are filled first, and the quota.
async fn usage(connection: &Connection, endpoint: &String) -> Option<(u64, u64)> {
    let status = connection.connect_to(std::slice::from_ref(endpoint)).await.ok()?.status().await.ok()?;
    let known = |bytes: i64| u64::try_from(bytes).ok().filter(|bytes| *bytes > 0);
    let quota = match known(status.db_size_quota()) {
        Some(quota) => quota,
        None => quota_in_metrics(&Http::new(connection).ok()?.get(endpoint, "/metrics").await.ok()??)?,
    };
    Some((known(status.raft_used_db_size()).or(known(status.db_size()))?, quota))
}
