//! A throw-away cluster on loopback, which cannot outlive this process.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::Script;
use crate::cluster::driver::{Launch, etcd_program, find_process};
use crate::cluster::file::{ClusterFile, MemberEntry};
use crate::cluster::preflight::Options;
use crate::cluster::roll::health;
use crate::error::{Error, IoContext, Result};
use crate::member::ROLLER_LOCK;
use crate::tool::compact::DEFAULT_QUOTA;

/// Below the kernel's ephemeral ports, one of which a connection could take while its member is down.
const PORTS: std::ops::Range<u16> = 22_000..32_000;

/// Leads the members' process group and kills it when its input closes, as it does even if we are killed.
const WATCHDOG: &str = r#"read -r _; [ -z "$1" ] || rm -rf -- "$1"; kill -s KILL 0"#;

pub struct Sandbox {
    pub file: ClusterFile,
    watchdog: Child,
    _temporary: Option<tempfile::TempDir>,
}

impl Sandbox {
    /// Returns once the cluster is healthy.
    pub async fn start(script: &Script, options: &Options) -> Result<Self> {
        let bin_dir = std::path::absolute(&script.bin_dir).cannot("resolve", &script.bin_dir)?;
        let program = etcd_program(&bin_dir, script.from).await?;
        let (folder, temporary) = match &script.work_dir {
            Some(dir) => (empty_folder(dir)?, None),
            None => {
                let made = tempfile::TempDir::with_prefix("migrate-rehearsal-");
                let made = made.cannot("create a folder in", &std::env::temp_dir())?;
                (made.path().to_owned(), Some(made))
            }
        };
        let mut watchdog = Command::new("/bin/sh");
        watchdog.args(["-c", WATCHDOG, "sh"]).args(temporary.iter().map(tempfile::TempDir::path)).process_group(0);
        let watchdog = watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let watchdog = watchdog.cannot("run", Path::new("/bin/sh"))?;

        let urls = free_urls(script.members * 2)?;
        let (client_urls, peer_urls) = urls.split_at(script.members);
        let entry = |(url, n): (&String, usize)| MemberEntry {
            name: format!("m{n}"),
            endpoint: url.clone(),
            data_dir: Some(folder.join(format!("m{n}"))),
            ..MemberEntry::default()
        };
        let file = ClusterFile {
            members: client_urls.iter().zip(1..).map(entry).collect(),
            bin_dir: Some(bin_dir),
            state_dir: folder.join("state"),
            folder,
            ..ClusterFile::default()
        };
        let sandbox = Self { file, watchdog, _temporary: temporary };
        let members = || sandbox.file.members.iter().zip(peer_urls);
        let initial_cluster = members().map(|(m, url)| format!("{}={url}", m.name)).collect::<Vec<_>>().join(",");
        // Another cluster's ids differ from ours even if it once had the same ports.
        let token = format!("rehearsal-{:016x}", fastrand::u64(..));
        for (member, peer_url) in members() {
            let data_dir = member.data_dir.as_deref().expect("it was just set");
            let mut arguments = vec![
                format!("--name={}", member.name),
                format!("--data-dir={}", data_dir.display()),
                format!("--listen-client-urls={}", member.endpoint),
                format!("--advertise-client-urls={}", member.endpoint),
                format!("--listen-peer-urls={peer_url}"),
                format!("--initial-advertise-peer-urls={peer_url}"),
                format!("--initial-cluster={initial_cluster}"),
                format!("--initial-cluster-token={token}"),
            ];
            if let Some(snapshot) = &script.snapshot {
                crate::cluster::offline::restore(snapshot, member, peer_url, &initial_cluster, &token, script.from)?;
                // The data may come from a cluster with more than the default quota.
                let size = std::fs::metadata(snapshot).cannot("read", snapshot)?.len();
                arguments.push(format!("--quota-backend-bytes={}", size * 2 + DEFAULT_QUOTA));
            }
            arguments.extend(script.etcd_flags.iter().cloned());
            let launch = Launch {
                version: script.from,
                program: program.clone(),
                arguments,
                environment: Vec::new(),
                directory: sandbox.file.folder.clone(),
                log: data_dir.with_extension("log"),
                owner: None,
            };
            std::fs::create_dir_all(data_dir).cannot("create", data_dir)?;
            launch.spawn(Some(sandbox.process_group()))?;
        }
        sandbox.wait_until_healthy(script, options).await?;
        // A roll's own backup holds that roll's lock.
        let unlock = async |mut client: etcd_client::Client| client.delete(ROLLER_LOCK, None).await;
        options.observer(&sandbox.file)?.ask(0, "clear the roller's lock on", unlock).await?;
        Ok(sandbox)
    }

    pub fn process_group(&self) -> i32 {
        self.watchdog.id().cast_signed()
    }

    fn data_dirs(&self) -> impl Iterator<Item = &Path> {
        self.file.members.iter().filter_map(|member| member.data_dir.as_deref())
    }

    async fn wait_until_healthy(&self, script: &Script, options: &Options) -> Result<()> {
        let (observer, started) = (options.observer(&self.file)?, Instant::now());
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let look = observer.look().await;
            look.check_access()?;
            if health(&look.seen).is_none() && look.seen.cluster_version() == Some(script.from.minor) {
                return Ok(());
            }
            if let Some(dir) = self.data_dirs().find(|dir| find_process(dir).is_none()) {
                let log = std::fs::read_to_string(dir.with_extension("log")).unwrap_or_default();
                let complaint =
                    log.lines().find(|line| ["fatal", "panic", "flag provided"].iter().any(|w| line.contains(w)));
                return Err(Error::failed(format!("etcd {} exited as it started", script.from))
                    .note(complaint.or(log.lines().last()).unwrap_or_default())
                    .hint("--work-dir keeps the members' logs"));
            }
            if started.elapsed() > options.timeout {
                let error = Error::failed(format!("the etcd {} cluster did not become healthy", script.from));
                return Err(look.errors().fold(error, |error, cause| error.note(&cause.message)));
            }
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let members: Vec<_> = self.data_dirs().filter_map(find_process).collect();
        // The group cannot have passed to a stranger: its leader is our child until it is waited for.
        let _ = nix::sys::signal::killpg(nix::unistd::Pid::from_raw(self.process_group()), nix::sys::signal::SIGKILL);
        let _ = self.watchdog.wait();
        for member in members {
            let _ = nix::sys::wait::waitpid(member, None);
        }
    }
}

fn empty_folder(dir: &Path) -> Result<std::path::PathBuf> {
    std::fs::create_dir_all(dir).cannot("create", dir)?;
    if std::fs::read_dir(dir).cannot("list", dir)?.next().is_some() {
        return Err(Error::refused(format!("{} is not empty", dir.display())).hint("give --work-dir a new folder"));
    }
    dir.canonicalize().cannot("resolve", dir)
}

fn free_urls(count: usize) -> Result<Vec<String>> {
    let first = fastrand::u16(PORTS);
    let ports = (first..PORTS.end).chain(PORTS.start..first);
    let free = ports.filter(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).take(count);
    let urls: Vec<_> = free.map(|port| format!("http://127.0.0.1:{port}")).collect();
    if urls.len() == count { Ok(urls) } else { Err(Error::failed("too few ports are free on 127.0.0.1")) }
}
