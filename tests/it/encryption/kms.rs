//! A KMS plugin as `tests/fixtures/kubernetes/README.md` describes it, with switches for its failures.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use prost::Message;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http;

#[derive(Message)]
struct V1Request {
    #[prost(string, tag = 1)]
    version: String,
    #[prost(bytes, tag = 2)]
    payload: Vec<u8>,
}

#[derive(Message)]
struct V2Request {
    #[prost(bytes, tag = 1)]
    payload: Vec<u8>,
    #[prost(string, tag = 2)]
    uid: String,
    #[prost(string, tag = 3)]
    key_id: String,
    #[prost(map = "string, bytes", tag = 4)]
    annotations: HashMap<String, Vec<u8>>,
}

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
struct Answer {
    #[prost(bytes, tag = 1)]
    payload: Vec<u8>,
    #[prost(string, tag = 2)]
    key_id: String,
    #[prost(map = "string, bytes", tag = 3)]
    annotations: HashMap<String, Vec<u8>>,
}

const ANNOTATION: &str = "version.kms.example.com";

#[derive(Default)]
pub struct State {
    pub kek: [u8; 32],
    pub key_id: String,
    pub encrypts: usize,
    pub decrypts: usize,
    pub delay: Duration,
    /// Every call fails once this many keys have been wrapped and unwrapped.
    pub fails_after: Option<usize>,
    /// The next so many calls fail.
    pub hiccups: usize,
    /// Encrypt wraps another key than the one it was given, once this many have been wrapped.
    pub garbles_after: Option<usize>,
    /// A call fails if it finds this many in flight.
    pub capacity: Option<usize>,
    pub in_flight: usize,
    pub most_in_flight: usize,
}

impl State {
    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.kek).unwrap())
    }

    fn wrap(&mut self, mut key: Vec<u8>) -> Answer {
        if self.garbles_after.is_some_and(|after| self.encrypts >= after) {
            key[0] ^= 1;
        }
        self.encrypts += 1;
        let nonce = std::array::from_fn(|_| fastrand::u8(..));
        self.cipher().seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut key).unwrap();
        Answer { payload: [&nonce[..], &key].concat(), ..Answer::default() }
    }

    fn unwrap(&mut self, mut wrapped: Vec<u8>) -> Result<Answer, Status> {
        self.decrypts += 1;
        let (&mut nonce, sealed) = wrapped.split_first_chunk_mut().ok_or_else(|| Status::unknown("too short"))?;
        let key = self.cipher().open_in_place(Nonce::assume_unique_for_key(nonce), Aad::empty(), sealed);
        Ok(Answer { payload: key.map_err(|_| Status::unknown("not under this KEK"))?.to_vec(), ..Answer::default() })
    }
}

/// Serves v1 and v2 until it is dropped.
pub struct TestKms {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
    _runtime: tokio::runtime::Runtime,
}

impl TestKms {
    /// On an abstract socket of its own.
    pub fn start() -> Self {
        let name = format!("migrate-test-kms-{}-{}", std::process::id(), fastrand::u64(..));
        Self::listen(&format!("\0{name}"), format!("unix:///@{name}"))
    }

    pub fn start_at(socket: &std::path::Path) -> Self {
        Self::listen(socket.to_str().unwrap(), format!("unix://{}", socket.display()))
    }

    fn listen(socket: &str, endpoint: String) -> Self {
        let kek = std::array::from_fn(|n| n as u8);
        let state = Arc::new(Mutex::new(State { kek, key_id: "test-kek-1".into(), ..State::default() }));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(async { tokio::net::UnixListener::bind(socket).unwrap() });
        let incoming = futures_util::stream::poll_fn(move |cx| listener.poll_accept(cx).map_ok(|(s, _)| s).map(Some));
        let shared = state.clone();
        let service = tower::service_fn(move |request| route(shared.clone(), request));
        runtime.spawn(async { tonic::transport::Server::builder().serve_with_incoming(service, incoming).await });
        Self { endpoint, state, _runtime: runtime }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// An item of a `providers` list. `version` is `v1` or `v2`.
    pub fn provider(&self, version: &str) -> serde_json::Value {
        let name = format!("test{version}");
        serde_json::json!({"kms": {"apiVersion": version, "name": name, "endpoint": self.endpoint, "timeout": "30s"}})
    }
}

async fn route(state: Arc<Mutex<State>>, request: http::Request<Body>) -> Result<http::Response<Body>, !> {
    fn v1(request: V1Request) -> Result<Vec<u8>, Status> {
        (request.version == "v1beta1").then_some(request.payload).ok_or_else(|| Status::invalid_argument("version"))
    }
    fn v2(request: V2Request) -> Result<Vec<u8>, Status> {
        (!request.uid.is_empty()).then_some(request.payload).ok_or_else(|| Status::invalid_argument("no uid"))
    }
    Ok(match request.uri().path() {
        "/v1beta1.KeyManagementService/Version" => {
            let version = |_: &mut _, call| v1(call).map(|_| Health { version: "v1beta1".into(), ..Health::default() });
            unary(state, request, version).await
        }
        "/v1beta1.KeyManagementService/Encrypt" => unary(state, request, |kms, call| Ok(kms.wrap(v1(call)?))).await,
        "/v1beta1.KeyManagementService/Decrypt" => unary(state, request, |kms, call| kms.unwrap(v1(call)?)).await,
        "/v2.KeyManagementService/Status" => {
            let status = |kms: &mut State, (): ()| {
                Ok(Health { version: "v2".into(), healthz: "ok".into(), key_id: kms.key_id.clone() })
            };
            unary(state, request, status).await
        }
        "/v2.KeyManagementService/Encrypt" => {
            let encrypt = |kms: &mut State, call| {
                let annotations = [(ANNOTATION.into(), b"1".to_vec())].into();
                Ok(Answer { key_id: kms.key_id.clone(), annotations, ..kms.wrap(v2(call)?) })
            };
            unary(state, request, encrypt).await
        }
        "/v2.KeyManagementService/Decrypt" => {
            let decrypt = |kms: &mut State, call: V2Request| {
                if call.key_id.is_empty() || !call.annotations.contains_key(ANNOTATION) {
                    return Err(Status::invalid_argument("the key id and the annotations must come back"));
                }
                kms.unwrap(v2(call)?)
            };
            unary(state, request, decrypt).await
        }
        _ => Status::unimplemented("no such method").into_http(),
    })
}

async fn unary<Call: Message + Default + 'static, Reply: Message + 'static>(
    state: Arc<Mutex<State>>,
    request: http::Request<Body>,
    answer: fn(&mut State, Call) -> Result<Reply, Status>,
) -> http::Response<Body> {
    let service = tower::service_fn(move |call: tonic::Request<Call>| {
        let state = state.clone();
        async move {
            let delay = {
                let mut kms = state.lock().unwrap();
                if kms.capacity == Some(kms.in_flight) {
                    return Err(Status::resource_exhausted("busy"));
                }
                kms.in_flight += 1;
                kms.most_in_flight = kms.most_in_flight.max(kms.in_flight);
                kms.delay
            };
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            let mut kms = state.lock().unwrap();
            kms.in_flight -= 1;
            if kms.hiccups > 0 {
                kms.hiccups -= 1;
                return Err(Status::unavailable("try again"));
            }
            if kms.fails_after.is_some_and(|after| kms.encrypts + kms.decrypts >= after) {
                return Err(Status::unknown("the HSM is unplugged"));
            }
            answer(&mut kms, call.into_inner()).map(tonic::Response::new)
        }
    });
    tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).unary(service, request).await
}
