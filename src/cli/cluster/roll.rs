//! `migrate cluster plan` and `apply`.

use std::path::PathBuf;
use std::time::Duration;

use crate::cli::output::{Output, Verdict};
use crate::client::{Connection, block_on};
use crate::cluster::file::ClusterFile;
use crate::cluster::preflight::{self, Options};
use crate::cluster::roller;
use crate::encryption::online;
use crate::error::Result;
use crate::kubernetes::resource::DataPrefix;
use crate::site;

#[derive(clap::Args)]
pub struct Args {
    /// The members, and how to stop, switch and start them
    #[arg(short = 'f', long, value_name = "FILE")]
    cluster_file: PathBuf,
    /// Accept that a cluster of one or two voters is down while a member restarts
    #[arg(long)]
    allow_downtime: bool,
    #[command(flatten)]
    roll: RollFlags,
}

/// What a real roll and a rehearsal have in common.
#[derive(clap::Args)]
pub struct RollFlags {
    /// The version to end on: 3.6.4, or 3.6 for the release of it that is on offer
    #[arg(long, value_name = "VERSION")]
    target_version: String,
    /// The longest that one wait, or one command of the driver, may last
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Re-encrypt the stored resources by --encryption-config once the target is reached
    #[arg(long, requires = "encryption_config")]
    rekey: bool,
    /// Re-encrypt even with no sign that the API servers hold the new key
    #[arg(long, requires = "rekey")]
    force: bool,
    /// Where Kubernetes keeps its keys
    #[arg(long, env = "ETCD_DATA_PREFIX", default_value = "/registry", value_name = "PREFIX")]
    etcd_data_prefix: DataPrefix,
    #[command(flatten)]
    site: site::Flags,
    #[command(flatten)]
    connection: Connection,
}

impl RollFlags {
    pub fn options(self, file: &ClusterFile, allow_downtime: bool) -> Result<Options> {
        Ok(Options {
            target: file.resolve(&self.target_version)?,
            connection: self.connection,
            allow_downtime,
            timeout: self.timeout,
            steps: self.site.load(&self.etcd_data_prefix)?,
            rekey: super::keyring_for_rekey(self.rekey, &self.site, &self.etcd_data_prefix)?
                .map(|keyring| (keyring, online::Options { force: self.force, ..online::Options::default() })),
            process_group: None,
        })
    }
}

pub fn plan(args: Args, output: &Output) -> Result<Verdict> {
    let file = ClusterFile::read(&args.cluster_file)?;
    output.print(&block_on(preflight::plan(&file, &args.roll.options(&file, args.allow_downtime)?))?)
}

pub fn apply(args: Args, output: &Output) -> Result<Verdict> {
    let file = ClusterFile::read(&args.cluster_file)?;
    output.print(&block_on(roller::apply(&file, &args.roll.options(&file, args.allow_downtime)?))?)
}
