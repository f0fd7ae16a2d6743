//! A real kube-apiserver on loopback.

use std::process::Command;

use super::etcd::Etcd;
use super::process::{Daemon, Run, bin_dir, eventually, free_port, isolated, run};

const TOKEN: &str = "test-token";

/// Dropping it is `kill -9`.
pub struct ApiServer {
    pub url: String,
    pub process: Daemon,
    files: tempfile::TempDir,
}

impl ApiServer {
    /// Starts one on `etcd` with further `flags`, and waits until it is ready.
    #[track_caller]
    pub fn start(etcd: &Etcd, flags: &[&str]) -> Self {
        let files = tempfile::tempdir().unwrap();
        let signing_key = rcgen::KeyPair::generate().unwrap();
        std::fs::write(files.path().join("sa.key"), signing_key.serialize_pem()).unwrap();
        std::fs::write(files.path().join("sa.pub"), signing_key.public_key_pem()).unwrap();
        std::fs::write(files.path().join("tokens.csv"), format!("{TOKEN},admin,1,system:masters\n")).unwrap();
        let port = free_port();
        let mut command = isolated(bin_dir().join("kube-apiserver"));
        command.current_dir(files.path()).args([
            &format!("--etcd-servers={}", etcd.url()),
            &format!("--secure-port={port}"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            // The fixtures register API services that nothing serves; this keeps the server from dialling them.
            "--enable-aggregator-routing",
        ]);
        if let Some(pki) = &etcd.node.tls {
            command.arg("--etcd-cafile").arg(&pki.ca).arg("--etcd-certfile").arg(&pki.cert);
            command.arg("--etcd-keyfile").arg(&pki.key);
        }
        let process = Daemon::spawn(command.args(flags));
        let mut server = Self { url: format!("https://127.0.0.1:{port}"), process, files };
        for path in ["/readyz", "/api/v1/namespaces/default"] {
            eventually("kube-apiserver to be ready", || {
                assert!(!server.process.has_exited(), "kube-apiserver exited");
                std::thread::sleep(std::time::Duration::from_millis(150));
                (server.http(path, &[]).code == 0).then_some(())
            });
        }
        server
    }

    /// A request by curl, which exits with 22 on an HTTP error.
    pub fn http(&self, path: &str, curl_flags: &[&str]) -> Run {
        let authorization = format!("Authorization: Bearer {TOKEN}");
        let url = format!("{}{path}", self.url);
        run(isolated("curl").args(["-sSk", "--fail-with-body", "-H", &authorization, &url]).args(curl_flags))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> serde_json::Value {
        // The first list of a custom resource can answer 429.
        self.http(path, &["--retry", "5"]).ok().json()
    }

    pub fn kubectl(&self) -> Command {
        let mut kubectl = isolated(bin_dir().join("kubectl"));
        kubectl.env("HOME", self.files.path());
        kubectl.args(["--server", &self.url, "--token", TOKEN, "--insecure-skip-tls-verify"]);
        kubectl
    }
}
