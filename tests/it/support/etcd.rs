//! Real etcd servers on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;

use etcd_migrate::client::Connection;
use etcd_migrate::version::{Feature, Minor, parse_version};

use super::process::{Daemon, Run, bin_dir, eventually, free_port, isolated, run};
use super::tls::Pki;

/// The newest installed `PROGRAM-X.Y.Z` of a minor, with its version.
pub fn find(program: &str, minor: Minor) -> Option<(semver::Version, PathBuf)> {
    let installed = std::fs::read_dir(bin_dir()).into_iter().flatten().filter_map(|entry| {
        let path = entry.unwrap().path();
        let version = parse_version(path.file_name()?.to_str()?.strip_prefix(program)?.strip_prefix('-')?).ok()?;
        (Minor::from(&version) == minor).then_some((version, path))
    });
    installed.max()
}

/// The path of `etcd`, `etcdctl` or `etcdutl` of a minor. A missing one fails the test.
#[track_caller]
pub fn program(name: &str, minor: Minor) -> PathBuf {
    find(name, minor).unwrap_or_else(|| panic!("{name} {minor} is not installed: run scripts/install-servers")).1
}

/// Every minor that can be started here: 3.1 and later always, older ones where someone has installed them.
pub fn bootable() -> Vec<Minor> {
    let available = |minor: &Minor| {
        let available = *minor >= Minor(3, 1) || find("etcd", *minor).is_some();
        if !available {
            // Straight to stderr, which the test harness does not capture.
            static REPORTED: std::sync::Mutex<Vec<Minor>> = std::sync::Mutex::new(Vec::new());
            let mut reported = REPORTED.lock().unwrap();
            if !reported.contains(minor) {
                reported.push(*minor);
                let line = format!("SKIPPED: boots of etcd {minor}, which is not in {}\n", bin_dir().display());
                std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
            }
        }
        available
    };
    Minor::all().filter(available).collect()
}

/// One member's configuration, which outlives its processes.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub data_dir: PathBuf,
    pub client_port: u16,
    pub peer_port: u16,
    /// Defaults to this member alone.
    pub initial_cluster: Option<String>,
    /// Mutual TLS for clients and peers.
    pub tls: Option<Pki>,
    /// Come last, so they override the others.
    pub flags: Vec<String>,
}

impl Node {
    pub fn new(data_dir: impl AsRef<Path>) -> Self {
        Self {
            name: "m1".into(),
            data_dir: data_dir.as_ref().into(),
            client_port: free_port(),
            peer_port: free_port(),
            initial_cluster: None,
            tls: None,
            flags: Vec::new(),
        }
    }

    /// Members m1, m2... of a new cluster, each with a directory of its name under `parent`.
    pub fn cluster(parent: &Path, size: usize, tls: Option<&Pki>) -> Vec<Self> {
        let node = |name: String| Self { tls: tls.cloned(), name: name.clone(), ..Self::new(parent.join(name)) };
        let nodes: Vec<_> = (1..=size).map(|n| node(format!("m{n}"))).collect();
        let initial = nodes.iter().map(Self::cluster_entry).collect::<Vec<_>>().join(",");
        nodes.into_iter().map(|node| Self { initial_cluster: Some(initial.clone()), ..node }).collect()
    }

    #[must_use]
    pub fn with(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(ToString::to_string));
        self
    }

    fn url(&self, port: u16) -> String {
        format!("http{}://127.0.0.1:{port}", if self.tls.is_some() { "s" } else { "" })
    }

    pub fn client_url(&self) -> String {
        self.url(self.client_port)
    }

    pub fn peer_url(&self) -> String {
        self.url(self.peer_port)
    }

    pub fn cluster_entry(&self) -> String {
        format!("{}={}", self.name, self.peer_url())
    }

    pub fn connection(&self) -> Connection {
        Connection {
            endpoints: vec![self.client_url()],
            cacert: self.tls.as_ref().map(|pki| pki.ca.clone()),
            cert: self.tls.as_ref().map(|pki| pki.cert.clone()),
            key: self.tls.as_ref().map(|pki| pki.key.clone()),
            ..Connection::default()
        }
    }

    pub fn arguments(&self, minor: Minor) -> Vec<String> {
        let mut flags = vec![
            format!("--name={}", self.name),
            format!("--data-dir={}", self.data_dir.display()),
            format!("--listen-client-urls={}", self.client_url()),
            format!("--advertise-client-urls={}", self.client_url()),
            format!("--listen-peer-urls={}", self.peer_url()),
            format!("--initial-advertise-peer-urls={}", self.peer_url()),
            format!("--initial-cluster={}", self.initial_cluster.clone().unwrap_or_else(|| self.cluster_entry())),
        ];
        if self.initial_cluster.is_none() {
            // A sole member has only itself to elect.
            flags.extend(["--heartbeat-interval=10".into(), "--election-timeout=100".into()]);
        }
        if minor.has(Feature::V2Data) && !minor.has(Feature::V2ApiByDefault) {
            flags.push("--enable-v2".into());
        }
        if let Some(pki) = &self.tls {
            for side in ["", "peer-"] {
                flags.push(format!("--{side}cert-file={}", pki.cert.display()));
                flags.push(format!("--{side}key-file={}", pki.key.display()));
                flags.push(format!("--{side}trusted-ca-file={}", pki.ca.display()));
                flags.push(format!("--{side}client-cert-auth"));
            }
        }
        flags.extend(self.flags.iter().cloned());
        flags
    }

    /// Starts the process and does not wait: a member of a cluster cannot be ready before its peers.
    pub fn spawn(&self, minor: Minor) -> Etcd {
        let process = Daemon::spawn(isolated(program("etcd", minor)).args(self.arguments(minor)));
        Etcd { node: self.clone(), minor, process }
    }

    /// Starts a member and waits until it serves.
    #[track_caller]
    pub fn start(&self, minor: Minor) -> Etcd {
        let mut etcd = self.spawn(minor);
        etcd.wait_until_ready();
        etcd
    }

    /// Starts all the members of a cluster and waits until each serves.
    #[track_caller]
    pub fn start_all(nodes: &[Self], minor: Minor) -> Vec<Etcd> {
        let mut servers: Vec<_> = nodes.iter().map(|node| node.spawn(minor)).collect();
        servers.iter_mut().for_each(Etcd::wait_until_ready);
        servers
    }
}

/// A running etcd. Dropping it is `kill -9`.
pub struct Etcd {
    pub node: Node,
    pub minor: Minor,
    pub process: Daemon,
}

impl Etcd {
    /// Waits until the member serves clients and knows a cluster version, or has exited. True if it serves.
    pub fn comes_up(&mut self) -> bool {
        eventually(&format!("etcd {} to serve or exit", self.minor), || {
            if self.process.has_exited() {
                return Some(false);
            }
            std::net::TcpStream::connect(("127.0.0.1", self.node.client_port)).ok()?;
            let log = self.process.log();
            let published = log.contains("published ") && self.cluster_version().is_some();
            published.then_some(true)
        })
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        assert!(self.comes_up(), "etcd {} exited on {}", self.minor, self.node.data_dir.display());
    }

    pub fn cluster_version(&self) -> Option<Minor> {
        let answer: serde_json::Value = serde_json::from_str(&self.http("/version", &["-m", "2"]).stdout).ok()?;
        answer["etcdcluster"].as_str()?.parse().ok()
    }

    /// Waits until the leader has moved the cluster version to this binary's.
    #[track_caller]
    pub fn wait_for_own_version(&self) {
        eventually("the cluster version", || (self.cluster_version()? == self.minor).then_some(()));
    }

    /// SIGTERM, and waits for the end.
    pub fn stop(mut self) {
        self.process.stop();
    }

    pub fn url(&self) -> String {
        self.node.client_url()
    }

    pub async fn client(&self) -> etcd_client::Client {
        self.node.connection().connect().await.unwrap()
    }

    /// `user` is `NAME:PASSWORD`.
    pub async fn client_as(&self, user: &str) -> etcd_migrate::error::Result<etcd_client::Client> {
        Connection { user: Some(user.into()), ..self.node.connection() }.connect().await
    }

    /// An HTTP request by curl, for the v2 API and `/version`.
    pub fn http(&self, path: &str, curl_flags: &[&str]) -> Run {
        let mut curl = isolated("curl");
        run(self.with_credentials(&mut curl).args(["-sSg", &format!("{}{path}", self.url())]).args(curl_flags))
    }

    /// This version's own etcdctl, on the v3 API.
    pub fn etcdctl(&self, arguments: &[&str]) -> Run {
        let mut etcdctl = isolated(program("etcdctl", self.minor));
        if self.minor < Minor(3, 4) {
            etcdctl.env("ETCDCTL_API", "3");
        }
        let patience = ["--dial-timeout=30s", "--command-timeout=60s"];
        run(self.with_credentials(&mut etcdctl).arg("--endpoints").arg(self.url()).args(patience).args(arguments))
    }

    /// Adds `--cacert`, `--cert` and `--key`, which curl, etcdctl and migrate all take.
    pub fn with_credentials<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        if let Some(pki) = &self.node.tls {
            command.arg("--cacert").arg(&pki.ca).arg("--cert").arg(&pki.cert).arg("--key").arg(&pki.key);
        }
        command
    }
}
