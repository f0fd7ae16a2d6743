//! Stops, switches and starts members, however they are deployed. Every call is safe to repeat.

mod commands;
mod process;
mod static_pod;

use std::time::Duration;

pub use process::{Launch, etcd_program, find_process};
pub use static_pod::StaticPod;

use self::commands::Hooks;
use self::process::Process;
use super::file::{ClusterFile, DriverKind};
use super::roll::Binary;
use crate::config::{Action, Change, Release, Route};
use crate::error::{Error, Result};

pub struct Driver<'a> {
    pub file: &'a ClusterFile,
    /// How long one call may take.
    pub timeout: Duration,
    /// The process group that started members join. Otherwise each leads its own, and outlives a Ctrl-C.
    pub process_group: Option<i32>,
}

/// One member's deployment.
enum Deployment<'a> {
    Process(Process<'a>),
    Commands(Hooks<'a>),
    StaticPod(StaticPod<'a>),
}

impl Driver<'_> {
    fn hooks(&self, member: usize) -> Hooks<'_> {
        Hooks { file: self.file, member: &self.file.members[member], timeout: self.timeout }
    }

    fn deployment(&self, member: usize) -> Deployment<'_> {
        let entry = &self.file.members[member];
        match self.file.driver {
            DriverKind::Process => Deployment::Process(Process::new(self.file, entry)),
            DriverKind::Commands => Deployment::Commands(self.hooks(member)),
            DriverKind::StaticPod => Deployment::StaticPod(StaticPod {
                manifest: entry.manifest.as_deref().expect("the file was validated"),
                image: self.file.image.as_deref(),
            }),
        }
    }

    /// Whether the member's files are on this host.
    pub fn is_local(&self, member: usize) -> bool {
        self.file.driver != DriverKind::Commands && self.file.members[member].data_dir.is_some()
    }

    pub fn can_repair(&self, member: usize) -> bool {
        self.is_local(member) || !self.file.commands.repair.is_empty()
    }

    /// Finds a misspelt placeholder, and runs nothing.
    pub fn validate(&self, member: usize) -> Result<()> {
        self.hooks(member).validate()
    }

    /// Confirms that the member, which `runs` one version, can be given each of `path` in turn. Changes nothing.
    /// Returns the settings that would be dropped for want of an equivalent.
    pub async fn check(&self, member: usize, runs: Binary, path: &[Binary]) -> Result<Vec<String>> {
        let hooks = self.hooks(member);
        self.validate(member)?;
        let changes = match self.deployment(member) {
            Deployment::Process(process) => process.check(runs, path).await?,
            Deployment::Commands(_) => {
                for &version in path {
                    hooks.run(&self.file.commands.check, runs, version).await?;
                }
                Vec::new()
            }
            Deployment::StaticPod(pod) => {
                let (images, changes) = pod.check(Some(runs), path)?;
                for (image, &version) in images.iter().zip(path) {
                    hooks.check_image(image, runs, version).await?;
                }
                changes
            }
        };
        Ok(changes.iter().filter(|change| change.is_loss()).map(ToString::to_string).collect())
    }

    /// Notes how a member that `runs` this version was started, before its first stop.
    pub fn prepare(&self, member: usize, runs: Binary) -> Result<()> {
        match self.deployment(member) {
            Deployment::Process(process) => process.remember(runs),
            _ => Ok(()),
        }
    }

    pub async fn stop(&self, member: usize, from: Binary, to: Binary) -> Result<()> {
        match self.deployment(member) {
            Deployment::Process(process) => process.stop(self.timeout).await,
            Deployment::Commands(hooks) => hooks.run(&self.file.commands.stop, from, to).await,
            Deployment::StaticPod(pod) => pod.stop(),
        }
    }

    pub async fn repair(&self, member: usize, from: Binary, to: Binary) -> Result<()> {
        if self.is_local(member) {
            return super::offline::repair(&self.file.members[member], to, self.timeout).await;
        }
        self.hooks(member).run(&self.file.commands.repair, from, to).await
    }

    pub async fn switch(&self, member: usize, from: Binary, to: Binary) -> Result<()> {
        let changes = match self.deployment(member) {
            Deployment::Process(process) => process.switch(to)?,
            Deployment::Commands(hooks) => return hooks.run(&self.file.commands.switch, from, to).await,
            Deployment::StaticPod(pod) => pod.switch(to)?,
        };
        changes.iter().for_each(|change| tracing::info!("{}: {change}", self.file.members[member].name));
        if self.is_local(member) { super::offline::update_version_file(&self.file.members[member], to) } else { Ok(()) }
    }

    pub async fn start(&self, member: usize, from: Binary, to: Binary) -> Result<()> {
        match self.deployment(member) {
            Deployment::Process(process) => process.start(self.timeout, self.process_group).await,
            Deployment::Commands(hooks) => hooks.run(&self.file.commands.start, from, to).await,
            Deployment::StaticPod(pod) => pod.start(),
        }
    }

    /// Why a started member is known to have ended, so that waiting for it is pointless.
    pub fn exit_note(&self, member: usize) -> Option<String> {
        match self.deployment(member) {
            Deployment::Process(process) => process.exit_note(),
            _ => None,
        }
    }
}

/// Refuses settings with which a restart by a driver would go wrong.
fn check_restartable(changes: &[Change]) -> Result<()> {
    let in_the_way = |change: &&Change| {
        change.action == Action::Kept && matches!(&*change.setting, "force-new-cluster" | "config-file")
    };
    match changes.iter().find(in_the_way) {
        Some(Change { setting, detail, .. }) => Err(Error::refused(format!("it runs with --{setting}: {detail}"))
            .hint("restart it without that flag, or use the commands driver")),
        None => Ok(()),
    }
}

fn release(binary: Binary) -> Release {
    (&semver::Version::from(binary)).into()
}

fn route(from: Binary, to: Binary) -> Route {
    Route { from: Some(release(from)), to: release(to) }
}

type Changes = Vec<Change>;
