//! A client of one Kubernetes KMS plugin: gRPC on a unix socket, API v1 or v2 (`k8s.io/kms/apis`).

use std::collections::{BTreeMap, HashMap};
use std::error::Error as _;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use prost::bytes::Bytes;
use ring::digest;
use tokio::sync::{OnceCell, Semaphore};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use zeroize::Zeroizing;

use super::key::{Random, Secret};
use crate::error::{Error, Result};
use crate::text::printable;

const CONCURRENT_CALLS: usize = 32;
/// The pauses between the attempts of one call.
const BACKOFF: [Duration; 3] = [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1600)];
const V1: &str = "v1beta1";

/// Providers call from worker threads and from inside other runtimes alike, so the calls run on one of their own.
static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().expect("the system can start threads"));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    V1,
    V2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub api: Api,
    /// As the configuration spells it.
    pub endpoint: String,
    /// Starts with NUL for an abstract socket.
    pub socket: PathBuf,
    pub timeout: Duration,
}

/// A key as the KMS wrapped it. On the wire this is v2's `EncryptResponse`, and v1's is its first field.
#[derive(Clone, PartialEq, Message)]
pub struct Wrapped {
    #[prost(bytes, tag = 1)]
    pub ciphertext: Vec<u8>,
    #[prost(string, tag = 2)]
    pub key_id: String,
    #[prost(btree_map = "string, bytes", tag = 3)]
    pub annotations: BTreeMap<String, Vec<u8>>,
}

/// Every request of both APIs: each starts with two fields that hold bytes or text.
#[derive(Clone, Message)]
#[prost(skip_debug)]
struct Request {
    #[prost(bytes = "bytes", tag = 1)]
    first: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    second: Bytes,
    #[prost(string, tag = 3)]
    key_id: String,
    #[prost(btree_map = "string, bytes", tag = 4)]
    annotations: BTreeMap<String, Vec<u8>>,
}

/// v2's `StatusResponse`. v1's `VersionResponse` has the version in the same place.
#[derive(Message)]
struct Health {
    #[prost(string, tag = 1)]
    version: String,
    #[prost(string, tag = 2)]
    healthz: String,
    #[prost(string, tag = 3)]
    key_id: String,
}

#[derive(Message)]
#[prost(skip_debug)]
struct Unwrapped {
    #[prost(bytes, tag = 1)]
    plaintext: Vec<u8>,
}

/// What the probe established.
pub struct Session {
    /// A random key that all writers of this run may share, and which the KMS has wrapped and unwrapped.
    pub key: Secret,
    pub wrapped: Wrapped,
}

/// Set by the first caller to ask for that key. `None` where the KMS declined.
type Unwrapping = Arc<OnceCell<Option<Secret>>>;

pub struct Kms {
    name: String,
    address: Address,
    channel: OnceCell<Channel>,
    session: OnceCell<Result<Arc<Session>>>,
    permits: Semaphore,
    /// How many permits may yet be withdrawn, leaving one.
    spare_permits: AtomicUsize,
    /// By the SHA-256 of the wrapped key, which can be 33 kB.
    unwrapped: Mutex<HashMap<[u8; 32], Unwrapping>>,
    last_refusal: Mutex<Option<String>>,
}

impl Kms {
    /// Connects on first use.
    pub fn new(name: &str, address: Address) -> Arc<Self> {
        Arc::new(Self {
            name: printable(name),
            address,
            channel: OnceCell::new(),
            session: OnceCell::new(),
            permits: Semaphore::new(CONCURRENT_CALLS),
            spare_permits: AtomicUsize::new(CONCURRENT_CALLS - 1),
            unwrapped: Mutex::default(),
            last_refusal: Mutex::default(),
        })
    }

    pub fn session(self: &Arc<Self>) -> Result<Arc<Session>> {
        let kms = self.clone();
        match self.session.get() {
            Some(session) => session.clone(),
            None => wait(async move { kms.session.get_or_init(|| kms.probe()).await.clone() }),
        }
    }

    /// Starts the session, or fails if the KMS has gone over to another key since it began.
    pub fn check_session(self: &Arc<Self>) -> Result<()> {
        let (is_new, session, kms) = (!self.session.initialized(), self.session()?, self.clone());
        if is_new || wait(async move { kms.probe().await })?.wrapped.key_id == session.wrapped.key_id {
            return Ok(());
        }
        Err(self.error("has changed its key during this run"))
    }

    pub fn wrap_all(self: &Arc<Self>, keys: Vec<Secret>) -> Result<Vec<Wrapped>> {
        let session = self.session()?;
        self.each(keys, move |kms, key| {
            let key_id = session.wrapped.key_id.clone();
            async move { kms.wrap(&key, &key_id).await }
        })
    }

    /// Asks once for each distinct key. `None` where a working KMS declines: the key is not one of its own.
    pub fn unwrap_all(self: &Arc<Self>, keys: Vec<Wrapped>) -> Result<Vec<Option<Secret>>> {
        self.session()?;
        let cell = |wrapped: Wrapped| {
            let name = digest::digest(&digest::SHA256, &wrapped.encode_to_vec());
            let name = name.as_ref().try_into().expect("32 bytes");
            (self.unwrapped.lock().expect("no panic").entry(name).or_default().clone(), wrapped)
        };
        let cells: Vec<_> = keys.into_iter().map(cell).collect();
        if let Some(known) = cells.iter().map(|(cell, _)| cell.get().cloned()).collect() {
            return Ok(known);
        }
        let unwrapped = self.each(cells, |kms, (cell, wrapped)| async move {
            cell.get_or_try_init(|| kms.unwrap(&wrapped)).await.cloned()
        })?;
        if unwrapped.contains(&None) {
            // Plugins answer a foreign key and an outage of their back end with the same code. A round trip tells.
            let kms = self.clone();
            if let Err(outage) = wait(async move { kms.probe().await }) {
                self.unwrapped.lock().expect("no panic").retain(|_, cell| !matches!(cell.get(), Some(None)));
                return Err(outage);
            }
        }
        Ok(unwrapped)
    }

    /// What the KMS said when it last declined to unwrap a key.
    pub fn last_refusal(&self) -> Option<String> {
        self.last_refusal.lock().expect("no panic").clone()
    }

    fn each<I: Send + 'static, T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        items: Vec<I>,
        call: impl Fn(Arc<Self>, I) -> F + Send + 'static,
    ) -> Result<Vec<T>> {
        let kms = self.clone();
        wait(stream::iter(items).map(move |item| call(kms.clone(), item)).buffered(CONCURRENT_CALLS).try_collect())
    }

    async fn probe(&self) -> Result<Arc<Session>> {
        let (method, first, versions) = match self.address.api {
            Api::V1 => ("Version", V1, [V1; 2]),
            Api::V2 => ("Status", "", ["v2", "v2beta1"]),
        };
        let health: Health = self.insist(method, Request { first: first.into(), ..Request::default() }).await?;
        if !versions.contains(&health.version.as_str()) {
            return Err(self.error(format!("speaks {:?} where {} is configured", health.version, versions[0])));
        }
        let key_id = match self.address.api {
            Api::V1 => "",
            Api::V2 if health.healthz == "ok" => &health.key_id,
            Api::V2 => return Err(self.error(format!("reports that it is not healthy: {}", printable(health.healthz)))),
        };
        let key = Secret::random(&mut Random::default());
        let wrapped = self.wrap(&key, key_id).await?;
        let answer: Unwrapped = self.insist("Decrypt", self.decrypt_request(&wrapped)).await?;
        if Secret::new(answer.plaintext) != key {
            return Err(self.error("did not give back the key that it had just wrapped"));
        }
        Ok(Arc::new(Session { key, wrapped }))
    }

    async fn wrap(&self, key: &Secret, key_id: &str) -> Result<Wrapped> {
        let request = self.request(Bytes::from_owner(Zeroizing::new(key.expose().to_vec())));
        let wrapped: Wrapped = self.insist("Encrypt", request).await?;
        if wrapped.key_id != key_id {
            return Err(self.error(format!("wrapped under key {:?} after announcing {key_id:?}", wrapped.key_id)));
        }
        match unstorable(self.address.api, &wrapped) {
            Some(fault) => Err(self.error(format!("answered Encrypt with {fault}, which the API server rejects"))),
            None => Ok(wrapped),
        }
    }

    async fn unwrap(&self, wrapped: &Wrapped) -> Result<Option<Secret>> {
        // Under a wrong key every value is declined, so a refusal is repeated without the pause.
        let answer = self.retry::<Unwrapped>("Decrypt", self.decrypt_request(wrapped), is_outage).await;
        match answer {
            Ok(answer) => Ok(Some(Secret::new(answer.plaintext))),
            Err(status) if is_outage(&status) => Err(self.failed("Decrypt", &status)),
            Err(status) => {
                *self.last_refusal.lock().expect("no panic") = Some(cause(&status));
                Ok(None)
            }
        }
    }

    fn request(&self, payload: Bytes) -> Request {
        let (first, second) = match self.address.api {
            Api::V1 => (V1.into(), payload),
            Api::V2 => (payload, uuid().into()),
        };
        Request { first, second, ..Request::default() }
    }

    fn decrypt_request(&self, wrapped: &Wrapped) -> Request {
        let Wrapped { ciphertext, key_id, annotations } = wrapped.clone();
        Request { key_id, annotations, ..self.request(ciphertext.into()) }
    }

    /// A call that has to succeed.
    async fn insist<T: Message + Default + 'static>(&self, method: &str, request: Request) -> Result<T> {
        let pause = |status: &Status| status.code() != Code::Unimplemented;
        self.retry(method, request, pause).await.map_err(|status| self.failed(method, &status))
    }

    async fn retry<T: Message + Default + 'static>(
        &self,
        method: &str,
        request: Request,
        deserves_pause: fn(&Status) -> bool,
    ) -> Result<T, Status> {
        for pause in BACKOFF {
            match self.call(method, request.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(status) if deserves_pause(&status) => tokio::time::sleep(pause).await,
                Err(_) => {}
            }
        }
        self.call(method, request).await
    }

    async fn call<T: Message + Default + 'static>(&self, method: &str, request: Request) -> Result<T, Status> {
        let permit = self.permits.acquire().await.expect("never closed");
        let package = if self.address.api == Api::V1 { V1 } else { "v2" };
        let path = PathAndQuery::try_from(format!("/{package}.KeyManagementService/{method}")).expect("a valid path");
        let mut client = tonic::client::Grpc::new(self.channel.get_or_init(|| self.connect()).await.clone());
        let call = async {
            client.ready().await.map_err(|error| Status::from_error(error.into()))?;
            client.unary(tonic::Request::new(request), path, tonic_prost::ProstCodec::default()).await
        };
        let timeout = self.address.timeout;
        let late = |_| Status::deadline_exceeded(format!("no answer within {}", humantime::format_duration(timeout)));
        let answer = tokio::time::timeout(timeout, call).await.map_err(late).flatten();
        // A KMS that serves one call at a time, as an HSM may, would otherwise time out on its own queue for ever.
        let overloaded = |status: &Status| matches!(status.code(), Code::DeadlineExceeded | Code::ResourceExhausted);
        if answer.as_ref().is_err_and(overloaded)
            && self.spare_permits.try_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).is_ok()
        {
            permit.forget();
        }
        answer.map(tonic::Response::into_inner)
    }

    async fn connect(&self) -> Channel {
        let socket = self.address.socket.clone();
        // The URL only names the `:authority`; the connector ignores it.
        Endpoint::from_static("http://localhost").connect_with_connector_lazy(tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { tokio::net::UnixStream::connect(socket).await.map(hyper_util::rt::TokioIo::new) }
        }))
    }

    fn failed(&self, method: &str, status: &Status) -> Error {
        if status.code() == Code::Unimplemented {
            return self.error(format!("has no {method} call")).note("Its `apiVersion` may not be the configured one.");
        }
        self.error(format!("failed {method} {} times: {}", BACKOFF.len() + 1, cause(status)))
    }

    fn error(&self, what: impl std::fmt::Display) -> Error {
        Error::failed(format!("KMS {} at {} {what}", self.name, printable(&self.address.endpoint)))
            .hint("check that the KMS plugin runs on this host and is healthy, then run the same command again")
    }
}

fn wait<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::sync_channel(1);
    RUNTIME.spawn(async move { sender.send(work.await).is_ok() });
    receiver.recv().expect("KMS calls do not panic")
}

/// Whether the KMS failed to give an answer, as opposed to giving a negative one. Transport errors have a source.
fn is_outage(status: &Status) -> bool {
    use Code::{Aborted, Cancelled, DeadlineExceeded, ResourceExhausted, Unavailable};
    status.source().is_some()
        || matches!(status.code(), Unavailable | DeadlineExceeded | ResourceExhausted | Aborted | Cancelled)
}

fn cause(status: &Status) -> String {
    let innermost = std::iter::successors(status.source(), |&cause| cause.source()).last();
    printable(innermost.map_or_else(|| status.message().to_owned(), ToString::to_string))
}

/// The API server's limits on what it stores, which it applies again on reading.
fn unstorable(api: Api, wrapped: &Wrapped) -> Option<&'static str> {
    let is_label = |label: &str| {
        let allowed = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        allowed && (1..=63).contains(&label.len()) && !label.starts_with('-') && !label.ends_with('-')
    };
    let is_domain = |name: &String| {
        let name = name.trim_suffix('.');
        name.len() <= 253 && name.contains('.') && name.split('.').all(is_label)
    };
    let annotations: usize = wrapped.annotations.iter().map(|(name, value)| name.len() + value.len()).sum();
    let longest = if api == Api::V1 { u16::MAX.into() } else { 1024 };
    if !(1..=longest).contains(&wrapped.ciphertext.len()) {
        Some("an empty or oversized ciphertext")
    } else if api == Api::V2 && !(1..=1024).contains(&wrapped.key_id.len()) {
        Some("an empty or oversized key id")
    } else if annotations > 32 * 1024 || !wrapped.annotations.keys().all(is_domain) {
        Some("annotations that are oversized or not named as domains")
    } else {
        None
    }
}

/// Only correlates the plugin's log lines, so it need not be unguessable.
fn uuid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_that_the_api_server_would_reject_are_never_stored() {
        let answer = |length, key_id: &str, annotation: &str| Wrapped {
            ciphertext: vec![0; length],
            key_id: key_id.into(),
            annotations: [(annotation.into(), Vec::new())].into(),
        };
        assert_eq!(unstorable(Api::V2, &answer(1024, "k", "a.example.com")), None);
        for bad in [answer(1025, "k", "a.b"), answer(0, "k", "a.b"), answer(9, "", "a.b"), answer(9, "k", "Version")] {
            assert!(unstorable(Api::V2, &bad).is_some(), "{bad:?}");
        }
    }
}
