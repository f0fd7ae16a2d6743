//! The few things that etcd tells only over HTTP: its cluster version, its metrics and its v2 keys.

use std::error::Error as StdError;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, Uri, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::client::Connection;
use crate::error::{Error, Result};
use crate::version::Minor;

const LARGEST_BODY: usize = 16 << 20;

type Attempt<T> = std::result::Result<T, Box<dyn StdError + Send + Sync>>;

pub struct Http {
    tls: Option<TlsConnector>,
}

impl Http {
    pub fn new(connection: &Connection) -> Result<Self> {
        let Some(cacert) = &connection.cacert else { return Ok(Self { tls: None }) };
        fn unusable<E: StdError>(path: &Path) -> impl Fn(E) -> Error {
            move |cause| Error::usage(format!("cannot use {}: {cause}", path.display()))
        }
        let certificates = |path: &Path| {
            let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            all.map_err(unusable(path))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(cacert)?);
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is what the gRPC client uses")]
        let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
        let builder =
            builder.with_safe_default_protocol_versions().map_err(Error::failed)?.with_root_certificates(roots);
        let config = match (&connection.cert, &connection.key) {
            (Some(cert), Some(key)) => {
                let secret = PrivateKeyDer::from_pem_file(key).map_err(unusable(key))?;
                builder.with_client_auth_cert(certificates(cert)?, secret).map_err(unusable(cert))?
            }
            _ => builder.with_no_client_auth(),
        };
        Ok(Self { tls: Some(Arc::new(config).into()) })
    }

    /// The body of a successful answer, or `None` for any other status.
    pub async fn get(&self, endpoint: &str, path: &str) -> Result<Option<Bytes>> {
        self.try_get(endpoint, path)
            .await
            .map_err(|cause| Error::failed(format!("cannot get {endpoint}{path}: {cause}")))
    }

    /// `None` where it is not served, or not decided yet.
    pub async fn cluster_version(&self, endpoint: &str) -> Result<Option<Minor>> {
        let answer = self.json(endpoint, "/version").await?;
        Ok(answer["etcdcluster"].as_str().and_then(|version| version.parse().ok()))
    }

    async fn json(&self, endpoint: &str, path: &str) -> Result<serde_json::Value> {
        Ok(serde_json::from_slice(&self.get(endpoint, path).await?.unwrap_or_default()).unwrap_or_default())
    }

    /// False also where the v2 API is switched off, which hides the keys without deleting them.
    pub async fn shows_v2_keys(&self, endpoint: &str) -> Result<bool> {
        let root = self.json(endpoint, "/v2/keys/").await?;
        Ok(root["node"]["nodes"].as_array().is_some_and(|nodes| !nodes.is_empty()))
    }

    async fn try_get(&self, endpoint: &str, path: &str) -> Attempt<Option<Bytes>> {
        let uri: Uri = endpoint.parse()?;
        let authority = uri.authority().ok_or("the endpoint has no host")?;
        let host = authority.host().trim_matches(['[', ']']);
        let tls = self.tls.as_ref().filter(|_| uri.scheme_str() != Some("http"));
        let port = authority.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
        let request = Request::get(path).header(header::HOST, authority.as_str()).body(Empty::new())?;
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        match tls {
            Some(tls) => exchange(tls.connect(ServerName::try_from(host.to_owned())?, stream).await?, request).await,
            None => exchange(stream, request).await,
        }
    }
}

/// The db's quota in the body of `/metrics`. Before 3.6 a member's status leaves it out.
pub fn quota_in_metrics(metrics: &[u8]) -> Option<u64> {
    let mut lines = str::from_utf8(metrics).ok()?.lines();
    let quota: f64 = lines.find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "))?.parse().ok()?;
    (quota > 0.0).then_some(quota as u64)
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
) -> Attempt<Option<Bytes>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response = sender.send_request(request).await?;
    if !response.status().is_success() {
        return Ok(None);
    }
    Ok(Some(Limited::new(response.into_body(), LARGEST_BODY).collect().await?.to_bytes()))
}
