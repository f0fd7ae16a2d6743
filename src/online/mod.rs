//! Reads and rewrites keys on a running etcd, beside its other clients.

mod edit;
mod rewrite;
pub mod room;
mod scan;
mod transaction;

use std::time::{Duration, Instant};

use etcd_client::{Client, Error as ClientError, GetOptions, KeyValue, KvClient};
use tonic::Code;

pub use edit::{Edit, Fate};
pub use rewrite::Rewriter;
pub use scan::{Range, Scan};
pub use transaction::Bookmark;

use crate::client::{Connection, request_failed};
use crate::error::Result;
use crate::text::printable;
use crate::version::Minor;

/// How long a request is tried again while the cluster elects a leader or a member restarts.
const PATIENCE: Duration = Duration::from_secs(30);
/// A scan asks for fewer keys when a page is larger than this.
const MAX_REPLY_BYTES: usize = 64 << 20;

/// A live key.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Entry {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub create_revision: i64,
    pub mod_revision: i64,
    pub lease: i64,
}

impl From<KeyValue> for Entry {
    fn from(kv: KeyValue) -> Self {
        let (create_revision, mod_revision, lease) = (kv.create_revision(), kv.mod_revision(), kv.lease());
        let (key, value) = kv.into_key_value();
        Self { key, value, create_revision, mod_revision, lease }
    }
}

/// A running cluster. Its requests ride out a short outage and an expired token.
#[derive(Clone)]
pub struct Store {
    connection: Connection,
    client: Client,
    keys_per_second: Option<std::num::NonZeroU32>,
}

impl Store {
    /// Fails at once if nothing answers: a wrong endpoint is not an outage to wait for.
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let mut client = connection.connect().await?;
        let mut outcome = Ok(());
        for _ in &connection.endpoints {
            // Any answer will do, also "permission denied".
            outcome = match client.status().await {
                Err(cause) if is_transient(&cause) => Err(cause),
                _ => Ok(()),
            };
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map_err(|cause| request_failed(format!("reach {}", connection.endpoints.join(",")), &cause))?;
        Ok(Self { connection: connection.clone(), client, keys_per_second: None })
    }

    /// Limits how many keys [`Store::rewrite`] changes in a second.
    #[must_use]
    pub fn with_rate(self, keys_per_second: Option<std::num::NonZeroU32>) -> Self {
        Self { keys_per_second, ..self }
    }

    /// The key, and the revision of the store at which it was read.
    pub async fn get(&self, key: &[u8]) -> Result<(Option<Entry>, i64)> {
        let read = self.retry(|| async { self.kv().get(key, None).await }).await;
        let mut reply = read.map_err(|cause| request_failed(format!("read {}", printable(key)), &cause))?;
        Ok((reply.take_kvs().pop().map(Entry::from), reply.header().map_or(0, |header| header.revision())))
    }

    pub async fn count(&self, range: &Range) -> Result<u64> {
        let options = GetOptions::new().with_range(range.end()).with_count_only();
        let read = self.retry(|| async { self.kv().get(range.start(), Some(options.clone())).await }).await;
        Ok(read.map_err(|cause| request_failed(format!("count {range}"), &cause))?.count() as u64)
    }

    /// The version of the member that answers.
    pub async fn version(&self) -> Result<Minor> {
        let status = self.retry(|| async { self.client.maintenance_client().status().await }).await;
        status.map_err(|cause| request_failed("get etcd's version", &cause))?.version().parse()
    }

    /// The lowest version that any member runs. Fails unless each of them answers at the URLs that it advertises.
    pub async fn lowest_version(&self) -> Result<Minor> {
        let list = self.retry(|| async { self.client.cluster_client().member_list().await }).await;
        let list = list.map_err(|cause| request_failed("list the members", &cause))?;
        let mut lowest = self.version().await?;
        for member in list.members().iter().filter(|member| list.members().len() > 1 && !member.is_learner()) {
            let connection = Connection { endpoints: member.client_urls().into(), ..self.connection.clone() };
            lowest = lowest.min(Self::connect(&connection).await?.version().await?);
        }
        Ok(lowest)
    }

    pub async fn grant_lease(&self, ttl: Duration) -> Result<i64> {
        let grant = || async { self.client.lease_client().grant(ttl.as_secs() as i64, None).await };
        Ok(self.retry(grant).await.map_err(|cause| request_failed("grant a lease", &cause))?.id())
    }

    fn kv(&self) -> KvClient {
        self.client.kv_client().max_decoding_message_size(MAX_REPLY_BYTES)
    }

    /// The request must be safe to repeat: an attempt that timed out may still have been applied.
    async fn retry<T, F>(&self, request: impl Fn() -> F) -> Result<T, ClientError>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        let mut first_failure = None;
        let mut pause = Duration::from_millis(20);
        loop {
            let cause = match request().await {
                Err(cause) if first_failure.get_or_insert_with(Instant::now).elapsed() < PATIENCE => cause,
                outcome => return outcome,
            };
            if code(&cause) == Some(Code::Unauthenticated) || says(&cause, "revision of auth store is old") {
                match self.client.refresh_token().await {
                    Err(cause) if !is_transient(&cause) => return Err(cause),
                    _ => {}
                }
            } else if !is_transient(&cause) {
                return Err(cause);
            }
            tracing::debug!("trying again: {}", request_failed("reach etcd", &cause));
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }
}

fn code(error: &ClientError) -> Option<Code> {
    match error {
        ClientError::GRpcStatus(status) => Some(status.code()),
        _ => None,
    }
}

/// etcd gives several errors one code, and tells them apart by their text.
fn says(error: &ClientError, text: &str) -> bool {
    matches!(error, ClientError::GRpcStatus(status) if status.message().contains(text))
}

fn is_transient(error: &ClientError) -> bool {
    use Code::{Cancelled, DeadlineExceeded, Internal, Unavailable, Unknown};
    matches!(code(error), Some(Unavailable | DeadlineExceeded | Cancelled | Unknown | Internal))
        || matches!(error, ClientError::TransportError(_) | ClientError::IoError(_))
        || says(error, "too many requests")
}
