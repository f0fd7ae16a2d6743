//! A real cluster whose processes the roller replaces, and its cluster file.

use std::path::{Path, PathBuf};
use std::process::Command;

use etcd_migrate::client::Connection;
use etcd_migrate::cluster::driver::find_process;
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::support::etcd::find;
use crate::support::process::bin_dir;
use crate::support::{Etcd, Minor, Node, Pki, Run, block_on, eventually, migrate, run};

pub fn installed(minor: u64) -> String {
    find("etcd", Minor(3, minor)).expect("run scripts/install-servers").0.to_string()
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// The first processes. Their successors are found by their data directory.
    pub servers: Vec<Etcd>,
    pub root: tempfile::TempDir,
}

impl Cluster {
    pub fn start(size: usize, minor: u64, tls: bool, flags: &[&str]) -> Self {
        let root = tempfile::tempdir().unwrap();
        let pki = tls.then(|| Pki::create(root.path()));
        let nodes = Node::cluster(root.path(), size, pki.as_ref());
        let nodes: Vec<_> = nodes.into_iter().map(|node| node.with(flags)).collect();
        let servers = Node::start_all(&nodes, Minor(3, minor));
        servers.iter().for_each(Etcd::wait_for_own_version);
        let cluster = Self { nodes, servers, root };
        cluster.describe(json!({}));
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Writes the cluster file: the process driver, with `fields` laid over it.
    pub fn describe(&self, fields: Value) {
        let member = |node: &Node| json!({"name": node.name, "endpoint": node.client_url(), "data_dir": node.data_dir});
        let members: Vec<_> = self.nodes.iter().map(member).collect();
        let mut file = json!({"driver": "process", "bin_dir": bin_dir(), "members": members});
        if self.nodes[0].tls.is_some() {
            (file["cacert"], file["cert"], file["key"]) = ("ca.crt".into(), "etcd.crt".into(), "etcd.key".into());
        }
        file.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        std::fs::write(self.path("cluster.yaml"), file.to_string()).unwrap();
    }

    pub fn command(&self, verb: &str, flags: &[&str]) -> Command {
        let mut command = migrate();
        command.args(["cluster", verb, "-f"]).arg(self.path("cluster.yaml")).args(flags);
        command
    }

    pub fn plan(&self, target: &str, flags: &[&str]) -> Run {
        run(self.command("plan", flags).args(["--target-version", target]))
    }

    pub fn apply(&self, target: &str, flags: &[&str]) -> Run {
        run(self.command("apply", flags).args(["--target-version", target]))
    }

    /// The status, once it is healthy.
    pub fn healthy(&self, flags: &[&str]) -> Value {
        eventually("a healthy cluster", || {
            let status = run(self.command("status", flags).args(["-o", "json"]));
            (status.code == 0).then(|| status.json())
        })
    }

    /// What each member itself says that it runs, asked without `migrate`.
    pub fn versions(&self) -> Vec<String> {
        let version = |server: &Etcd| {
            let answer =
                eventually("/version", || serde_json::from_str::<Value>(&server.http("/version", &[]).stdout).ok());
            answer["etcdserver"].as_str().unwrap().to_owned()
        };
        self.servers.iter().map(version).collect()
    }

    #[track_caller]
    pub fn assert_runs(&self, minor: u64) {
        assert_eq!(self.versions(), vec![installed(minor); self.nodes.len()]);
        assert!(self.servers.iter().all(|server| server.cluster_version() == Some(Minor(3, minor))));
    }

    pub fn connection(&self) -> Connection {
        Connection { endpoints: self.nodes.iter().map(Node::client_url).collect(), ..self.nodes[0].connection() }
    }

    pub fn put(&self, key: &str, value: &str) {
        block_on(async { self.servers[0].client().await.put(key, value, None).await.unwrap() });
    }

    pub fn get(&self, key: &str) -> Option<String> {
        let found = block_on(async { self.servers[0].client().await.get(key, None).await.unwrap() });
        found.kvs().first().map(|row| String::from_utf8_lossy(row.value()).into_owned())
    }

    /// Adds a learner, which runs this minor.
    pub fn add_learner(&mut self, minor: u64) {
        let name = format!("m{}", self.nodes.len() + 1);
        let mut node = Node { name: name.clone(), tls: self.nodes[0].tls.clone(), ..Node::new(self.path(&name)) };
        let entries: Vec<_> = self.nodes.iter().chain([&node]).map(Node::cluster_entry).collect();
        node.initial_cluster = Some(entries.join(","));
        let add = ["member", "add", &name, "--learner", "--peer-urls", &node.peer_url()];
        eventually("the learner to be accepted", || (self.servers[0].etcdctl(&add).code == 0).then_some(()));
        let node = node.with(&["--initial-cluster-state=existing"]);
        self.servers.push(node.start(Minor(3, minor)));
        self.nodes.push(node);
        self.describe(json!({}));
    }

    /// User root, password root-pw.
    pub fn enable_auth(&self) {
        for command in ["user add root:root-pw", "user grant-role root root", "auth enable"] {
            self.servers[0].etcdctl(&command.split(' ').collect::<Vec<_>>()).ok();
        }
    }
}

/// Kills the etcd that runs on a directory of this test's own.
pub fn kill_member(data_dir: &Path) {
    if let Some(pid) = find_process(data_dir) {
        let _ = kill(pid, Signal::SIGKILL);
        eventually("the member to die", || (find_process(data_dir) != Some(pid)).then_some(()));
    }
}

pub fn write_script(path: &Path, body: &str) {
    use std::os::unix::fs::PermissionsExt;
    std::fs::write(path, format!("#!/bin/bash\nset -eu\n{body}\n")).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.nodes.iter().for_each(|node| kill_member(&node.data_dir));
    }
}
