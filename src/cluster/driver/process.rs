//! Members that are plain processes on this host, with no supervisor.
//!
//! A member's process is found by its `--data-dir`, so no pid file can go stale. Its flags are read from `/proc`
//! before it is stopped, and kept in the state directory.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde::{Deserialize, Serialize};

use super::{Changes, check_restartable, route};
use crate::cluster::file::{ClusterFile, MemberEntry};
use crate::cluster::roll::Binary;
use crate::cluster::state;
use crate::config::translate_arguments;
use crate::error::{Error, IoContext, Result};

/// The one variable that etcd reads which is not a flag in disguise.
const ARCH_VARIABLE: &str = "ETCD_UNSUPPORTED_ARCH";

/// How to start one etcd.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub version: Binary,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub directory: PathBuf,
    pub log: PathBuf,
    /// User and group, if not ours.
    pub owner: Option<(u32, u32)>,
}

impl Launch {
    pub fn spawn(&self, process_group: Option<i32>) -> Result<()> {
        let log = || File::options().create(true).append(true).mode(0o600).open(&self.log).cannot("open", &self.log);
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.arguments).env_clear().envs(self.environment.clone()).current_dir(&self.directory);
        command.stdin(Stdio::null()).stdout(log()?).stderr(log()?).process_group(process_group.unwrap_or(0));
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group);
        }
        command.spawn().map(drop).cannot("run", &self.program)
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    installed: Launch,
    /// As it ran before the switch, so that going back restores every flag.
    original: Launch,
    /// The process that was told to end, which can take it seconds.
    signalled: Option<i32>,
}

/// `etcd-X.Y.Z` in `bin_dir`, once it has said that it is that version.
pub async fn etcd_program(bin_dir: &Path, version: Binary) -> Result<PathBuf> {
    let program = bin_dir.join(format!("etcd-{version}"));
    let output = tokio::process::Command::new(&program).arg("--version").output().await.cannot("run", &program)?;
    let said = String::from_utf8_lossy(&output.stdout);
    match said.lines().find_map(|line| line.strip_prefix("etcd Version:")?.parse::<Binary>().ok()) {
        Some(actual) if actual == version => Ok(program),
        Some(actual) => Err(Error::refused(format!("{} is really etcd {actual}", program.display()))),
        None => Err(Error::refused(format!("{} does not report an etcd version", program.display()))),
    }
}

fn words(process: &Path, file: &str) -> Option<Vec<String>> {
    Some(fs::read_to_string(process.join(file)).ok()?.split_terminator('\0').map(String::from).collect())
}

/// The etcd on this host whose `--data-dir` is this very directory, and not one of the same name in a container.
pub fn find_process(data_dir: &Path) -> Option<Pid> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let wanted = identity(data_dir)?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let process = entry.path();
        let name = fs::read_to_string(process.join("comm")).ok()?;
        // etcd's offline tools take a --data-dir too.
        name.strip_prefix("etcd").filter(|rest| !rest.starts_with("ctl") && !rest.starts_with("utl"))?;
        let words = words(&process, "cmdline")?;

        let given = words.iter().enumerate().rev().find_map(|(position, word)| {
            match word.strip_prefix('-')?.trim_start_matches('-').strip_prefix("data-dir")? {
                "" => words.get(position + 1).map(String::as_str),
                attached => attached.strip_prefix('='),
            }
        })?;
        let seen_by_it = match given.strip_prefix('/') {
            Some(absolute) => process.join("root").join(absolute),
            None => process.join("cwd").join(given),
        };
        (identity(&seen_by_it)? == wanted).then_some(Pid::from_raw(pid))
    })
}

pub struct Process<'a> {
    name: &'a str,
    data_dir: &'a Path,
    bin_dir: &'a Path,
    record: PathBuf,
}

impl<'a> Process<'a> {
    pub fn new(file: &'a ClusterFile, member: &'a MemberEntry) -> Self {
        let stem: String = url::form_urlencoded::byte_serialize(member.name.as_bytes()).collect();
        Self {
            name: &member.name,
            data_dir: member.data_dir.as_deref().expect("the file was validated"),
            bin_dir: file.bin_dir.as_deref().expect("the file was validated"),
            record: file.state_dir.join(format!("process-{stem}.json")),
        }
    }

    fn running(&self, version: Binary) -> Result<Launch> {
        let other_driver = "for a member that is configured or supervised otherwise, use the commands driver";
        let missing = || {
            Error::failed(format!("no etcd on this host runs with --data-dir {}", self.data_dir.display()))
                .hint(other_driver)
        };
        let process = PathBuf::from(format!("/proc/{}", find_process(self.data_dir).ok_or_else(missing)?));
        let link = |name: &str| fs::read_link(process.join(name)).cannot("read", &process.join(name));
        let variables = words(&process, "environ").ok_or_else(missing)?;
        let variables = variables.iter().filter_map(|pair| pair.split_once('='));
        if let Some((name, _)) = variables.clone().find(|(name, _)| name.starts_with("ETCD_") && *name != ARCH_VARIABLE)
        {
            return Err(
                Error::refused(format!("{} is configured through the variable {name}", self.name)).hint(other_driver)
            );
        }
        // The rest of its environment may hold secrets, and this goes to disk.
        let kept = variables.filter(|(name, _)| {
            matches!(*name, ARCH_VARIABLE | "PATH" | "TZ" | "GOMAXPROCS" | "GOGC" | "GOMEMLIMIT" | "GODEBUG")
        });
        let metadata = fs::metadata(&process).cannot("read", &process)?;
        // A binary that was deleted or replaced under the process could not be put back.
        let own_program = link("exe").ok().filter(|program| program.is_file());
        Ok(Launch {
            version,
            program: own_program.unwrap_or_else(|| self.bin_dir.join(format!("etcd-{version}"))),
            arguments: words(&process, "cmdline").ok_or_else(missing)?.into_iter().skip(1).collect(),
            environment: kept.map(|(name, value)| (name.into(), value.into())).collect(),
            directory: link("cwd")?,
            log: link("fd/2").ok().filter(|log| log.is_file()).unwrap_or_else(|| self.record.with_extension("log")),
            owner: (metadata.uid() != geteuid().as_raw()).then(|| (metadata.uid(), metadata.gid())),
        })
    }

    fn translated(&self, launch: &Launch, to: Binary) -> Result<(Launch, Changes)> {
        let translation = translate_arguments(&launch.arguments, &route(launch.version, to))?;
        let program = self.bin_dir.join(format!("etcd-{to}"));
        Ok((Launch { version: to, program, arguments: translation.output, ..launch.clone() }, translation.changes))
    }

    pub async fn check(&self, runs: Binary, path: &[Binary]) -> Result<Changes> {
        let (mut launch, mut all) = (self.running(runs)?, Vec::new());
        fs::metadata(&launch.program).cannot("find the binary to go back to,", &launch.program)?;
        for &version in path {
            etcd_program(self.bin_dir, version).await?;
            let (next, changes) = self.translated(&launch, version)?;
            launch = next;
            all.extend(changes);
        }
        check_restartable(&all).map(|()| all)
    }

    pub fn remember(&self, runs: Binary) -> Result<()> {
        let original = self.running(runs)?;
        state::write(&self.record, &Record { installed: original.clone(), original, signalled: None })
    }

    fn recall(&self) -> Result<Record> {
        state::read(&self.record)?.ok_or_else(|| Error::failed(format!("{} is missing", self.record.display())))
    }

    /// SIGTERM, and SIGKILL if that is not enough, which loses nothing: etcd syncs before it acknowledges.
    pub async fn stop(&self, timeout: Duration) -> Result<()> {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let Some(pid) = find_process(self.data_dir) else { return Ok(()) };
            match kill(pid, signal) {
                Ok(()) | Err(nix::Error::ESRCH) => {}
                Err(cause) => return Err(Error::failed(format!("cannot signal process {pid}: {cause}"))),
            }
            state::write(&self.record, &Record { signalled: Some(pid.as_raw()), ..self.recall()? })?;
            let signalled = Instant::now();
            while signalled.elapsed() < timeout {
                // Its ports and locks are free once it is gone, or a zombie of one thread.
                let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
                if status.is_empty() || status.contains("State:\tZ") && status.contains("Threads:\t1\n") {
                    return Ok(());
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Err(Error::failed(format!("the process of {} does not end", self.name)))
    }

    pub fn switch(&self, to: Binary) -> Result<Changes> {
        let Record { original, .. } = self.recall()?;
        let (installed, changes) =
            if original.version == to { (original.clone(), Vec::new()) } else { self.translated(&original, to)? };
        state::write(&self.record, &Record { installed, original, signalled: None })?;
        Ok(changes)
    }

    pub async fn start(&self, timeout: Duration, process_group: Option<i32>) -> Result<()> {
        let record = self.recall()?;
        match find_process(self.data_dir) {
            Some(pid) if Some(pid.as_raw()) == record.signalled => self.stop(timeout).await?,
            Some(_) => return Ok(()),
            None => {}
        }
        record.installed.spawn(process_group)
    }

    pub fn exit_note(&self) -> Option<String> {
        let log = self.recall().ok()?.installed.log;
        find_process(self.data_dir).is_none().then(|| format!("{} exited; its log is {}", self.name, log.display()))
    }
}
