//! Connections to a running etcd, configured as etcdctl's are.

use std::path::{Path, PathBuf};
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, Identity, KvClient, TlsOptions};

use crate::error::{Error, IoContext, Result};

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// Client URLs of a running etcd, separated by commas
    #[arg(long, env = "ETCDCTL_ENDPOINTS", value_delimiter = ',', value_name = "URLS")]
    pub endpoints: Vec<String>,
    /// CA bundle that signed the servers' certificates
    #[arg(long, env = "ETCDCTL_CACERT", value_name = "FILE")]
    pub cacert: Option<PathBuf>,
    /// Client certificate
    #[arg(long, env = "ETCDCTL_CERT", value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,
    /// Key of the client certificate
    #[arg(long, env = "ETCDCTL_KEY", value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// User for password authentication
    #[arg(long, env = "ETCDCTL_USER", value_name = "NAME[:PASSWORD]", hide_env_values = true)]
    pub user: Option<String>,
    /// Password, if it is not part of --user
    #[arg(long, env = "ETCDCTL_PASSWORD", hide_env_values = true)]
    pub password: Option<String>,
    /// How long to wait for a connection [default: 2s]
    #[arg(long, env = "ETCDCTL_DIAL_TIMEOUT", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub dial_timeout: Option<Duration>,
    /// How long to wait for the answer to one request [default: 30s]
    #[arg(long, env = "ETCDCTL_COMMAND_TIMEOUT", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub command_timeout: Option<Duration>,
}

impl Connection {
    /// An exported `ETCDCTL_ENDPOINTS` is no choice of target, but the flag is.
    pub fn is_chosen_by_flag(&self) -> bool {
        !self.endpoints.is_empty() && std::env::var("ETCDCTL_ENDPOINTS") != Ok(self.endpoints.join(","))
    }

    /// A client that spreads its requests over all the endpoints.
    pub async fn connect(&self) -> Result<Client> {
        self.connect_to(&self.endpoints).await
    }

    /// A client for these endpoints, with the same credentials.
    pub async fn connect_to(&self, endpoints: &[String]) -> Result<Client> {
        if endpoints.is_empty() {
            return Err(Error::usage("no endpoint was given").hint("pass --endpoints or set ETCDCTL_ENDPOINTS"));
        }
        Client::connect(endpoints, Some(self.options()?))
            .await
            .map_err(|cause| request_failed(format!("connect to {}", endpoints.join(",")), &cause))
    }

    fn options(&self) -> Result<ConnectOptions> {
        let mut options = ConnectOptions::new()
            .with_connect_timeout(self.dial_timeout.unwrap_or(Duration::from_secs(2)))
            .with_timeout(self.command_timeout.unwrap_or(Duration::from_secs(30)));
        if let Some(user) = &self.user {
            let (name, password) = match &self.password {
                Some(password) => (user.as_str(), password.as_str()),
                None => user.split_once(':').ok_or_else(|| {
                    Error::usage("--user has no password").hint("write NAME:PASSWORD, or set ETCDCTL_PASSWORD")
                })?,
            };
            options = options.with_user(name, password);
        }
        if self.cacert.is_some() || self.cert.is_some() {
            let read = |path: &Path| std::fs::read(path).cannot("read", path);
            let mut tls = TlsOptions::new();
            if let Some(cacert) = &self.cacert {
                tls = tls.ca_certificate(Certificate::from_pem(read(cacert)?));
            }
            if let (Some(cert), Some(key)) = (&self.cert, &self.key) {
                tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
            }
            options = options.with_tls(tls);
        }
        Ok(options)
    }
}

/// The KV client without tonic's 4 MiB limit on replies, which a few large values exceed.
pub fn kv(client: &Client) -> KvClient {
    client.kv_client().max_decoding_message_size(i32::MAX as usize)
}

/// "cannot ACTION: cause", with the innermost cause: tonic's outer ones say only "transport error".
pub fn request_failed(action: impl std::fmt::Display, error: &etcd_client::Error) -> Error {
    let innermost = |outer: &dyn std::error::Error| {
        std::iter::successors(outer.source(), |cause| cause.source()).last().map(ToString::to_string)
    };
    let cause = match error {
        etcd_client::Error::GRpcStatus(status) => innermost(status).unwrap_or_else(|| status.message().to_owned()),
        etcd_client::Error::TransportError(transport) => innermost(transport).unwrap_or_else(|| transport.to_string()),
        other => other.to_string(),
    };
    let hints = [
        ("UnknownIssuer", "pass the CA that signed the server's certificate with --cacert"),
        ("CertificateRequired", "the server wants a client certificate: pass --cert and --key"),
        ("connection closed", "if the server uses TLS, its URL must begin with https://"),
        ("InvalidContentType", "if the server does not use TLS, its URL must begin with http://"),
    ];
    let fitting = hints.into_iter().filter(|(symptom, _)| cause.contains(symptom));
    fitting.fold(Error::failed(format!("cannot {action}: {cause}")), |error, (_, hint)| error.hint(hint))
}

/// Runs asynchronous work to its end. Commands that need no network never start a runtime.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().expect("the system can start threads").block_on(work)
}
