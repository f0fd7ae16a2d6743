//! `migrate encryption`.

mod snapshot;

use std::num::NonZeroU32;
use std::path::PathBuf;

use super::output::{Output, Verdict};
use crate::client::{Connection, block_on};
use crate::encryption::{Flags, Keyring, Rewritten, files, online};
use crate::error::{Error, Result};
use crate::kubernetes::resource::DataPrefix;
use crate::member::Layout;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Count values by resource, provider and key; exit with 1 if the configuration cannot read one
    Status(Target),
    /// Put every value under the configuration's first provider
    Rewrite(Rewrite),
}

#[derive(clap::Args)]
struct Target {
    /// An etcd data directory
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where the WAL is, if not in the data directory
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    wal_dir: Option<PathBuf>,
    /// A file from `snapshot save`
    #[arg(long, value_name = "FILE", conflicts_with = "data_dir")]
    snapshot: Option<PathBuf>,
    /// The API server's --etcd-prefix
    #[arg(long, env = "ETCD_DATA_PREFIX", default_value = "/registry", value_name = "PREFIX")]
    etcd_data_prefix: DataPrefix,
    #[command(flatten)]
    encryption: Flags,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct Rewrite {
    /// Also seal again what is under the first provider already
    #[arg(long)]
    all: bool,
    /// With --endpoints: values a second, or 0 for no limit
    #[arg(long, default_value_t = online::DEFAULT_RATE, value_name = "N", conflicts_with_all = ["data_dir", "snapshot"])]
    rate: u32,
    /// With --endpoints: go ahead with no sign that the API servers hold the key
    #[arg(long, conflicts_with_all = ["data_dir", "snapshot"])]
    force: bool,
    #[command(flatten)]
    target: Target,
}

enum Data<'a> {
    Dir(&'a PathBuf),
    Snapshot(&'a PathBuf),
    Cluster,
}

impl Target {
    fn data(&self) -> Result<Data<'_>> {
        let flagged = self.connection.is_chosen_by_flag();
        match (&self.data_dir, &self.snapshot) {
            (Some(dir), _) if !flagged => Ok(Data::Dir(dir)),
            (_, Some(file)) if !flagged => Ok(Data::Snapshot(file)),
            (None, None) if !self.connection.endpoints.is_empty() => Ok(Data::Cluster),
            _ => Err(Error::usage("name the data with exactly one of --data-dir, --snapshot and --endpoints")),
        }
    }

    fn keyring(&self) -> Result<Option<Keyring>> {
        self.encryption.load(&self.etcd_data_prefix)
    }
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    match args.command {
        Command::Status(target) => status(&target, output),
        Command::Rewrite(args) => {
            let result = rewrite(&args)?;
            output.print(&result)?;
            Ok(Verdict::fault_if(!result.leftovers.is_empty()))
        }
    }
}

fn status(target: &Target, output: &Output) -> Result<Verdict> {
    let (data, keyring, prefix) = (target.data()?, target.keyring()?, &target.etcd_data_prefix);
    let status = match data {
        Data::Dir(path) | Data::Snapshot(path) => {
            files::status(path, target.wal_dir.as_deref(), prefix, keyring.as_ref())
        }
        Data::Cluster => block_on(online::status(&target.connection, prefix, keyring.as_ref())),
    }?;
    output.print(&status)?;
    Ok(Verdict::fault_if(status.has_unreadable()))
}

fn rewrite(&Rewrite { all, rate, force, ref target }: &Rewrite) -> Result<Rewritten> {
    let data = target.data()?;
    let keyring = target.keyring()?.ok_or_else(|| Error::usage("rewrite needs --encryption-config"))?;
    match data {
        Data::Dir(dir) => files::rewrite(&Layout::new(dir, target.wal_dir.as_deref()), &keyring, all),
        Data::Snapshot(file) => snapshot::rewrite(file, &keyring, all),
        Data::Cluster => {
            let options = online::Options { rate: NonZeroU32::new(rate), force, all };
            block_on(online::rewrite(&target.connection, &keyring, &options))
        }
    }
}
