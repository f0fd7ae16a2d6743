//! `migrate steps`.

mod offline;
mod online;

use std::fmt::{self, Display};
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::Serialize;

use super::output::{Output, Verdict};
use crate::client::{Connection, block_on};
use crate::error::{Error, Result};
use crate::kubernetes::resource::DataPrefix;
use crate::site::{self, Due, Ledger, Record, Report, Status, Steps};
use crate::version::Minor;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show which steps are applied, pending or changed; exit 1 if one is changed or half done
    Status(Place),
    /// Run the steps that are due at the data's version
    Apply(RunArgs),
    /// Reverse the file's steps, newest first
    Revert(RunArgs),
    /// Record a step's changed plugin or config as the one that was applied; changes no other key
    Accept(AmendArgs),
    /// Drop a step's record and keep its changes, so that it no longer blocks a rollback
    Forget(AmendArgs),
}

#[derive(clap::Args)]
struct Place {
    /// A stopped member's data directory; for `status` and --dry-run also a running one's, or a snapshot file
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The WAL's directory, if it is outside the data directory
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    wal_dir: Option<PathBuf>,
    /// The API server's --etcd-prefix
    #[arg(long, env = "ETCD_DATA_PREFIX", default_value = "/registry", value_name = "PREFIX")]
    etcd_data_prefix: DataPrefix,
    #[command(flatten)]
    site: site::Flags,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct RunArgs {
    /// Only this step; may be repeated
    #[arg(long = "step", value_name = "NAME")]
    names: Vec<String>,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// On --endpoints, change at most this many keys a second
    #[arg(long, value_name = "KEYS", conflicts_with = "data_dir")]
    rate: Option<NonZeroU32>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
struct AmendArgs {
    /// The step's name
    #[arg(long = "step", value_name = "NAME")]
    name: String,
    #[command(flatten)]
    place: Place,
}

/// What a command comes to, given the ledger.
enum Work<'a> {
    Show(Status),
    Rehearse(Vec<Due>),
    Run(Vec<Due>),
    Record(&'a str, Option<Box<Record>>),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome {
    Status(Status),
    Ran { dry_run: bool, steps: Vec<Report> },
    Recorded { step: String, forgotten: bool },
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => status.fmt(f),
            Self::Ran { steps, .. } if steps.is_empty() => f.write_str("Nothing to do: no step is due."),
            Self::Ran { dry_run, steps } => {
                (1..).zip(steps).try_for_each(|(number, step)| writeln!(f, "{number:3}  {step}"))?;
                f.write_str(if *dry_run { "Nothing was changed." } else { "Done." })
            }
            Self::Recorded { step, forgotten: false } => write!(f, "Step {step} is now recorded as the file has it."),
            Self::Recorded { step, forgotten: true } => {
                write!(f, "Forgot step {step}. Its changes stay, and it runs again whenever a file makes it due.")
            }
        }
    }
}

impl Command {
    fn place(&self) -> &Place {
        match self {
            Self::Status(place)
            | Self::Apply(RunArgs { place, .. })
            | Self::Revert(RunArgs { place, .. })
            | Self::Accept(AmendArgs { place, .. })
            | Self::Forget(AmendArgs { place, .. }) => place,
        }
    }

    fn run_args(&self) -> Option<&RunArgs> {
        match self {
            Self::Apply(args) | Self::Revert(args) => Some(args),
            _ => None,
        }
    }

    fn only_reads(&self) -> bool {
        matches!(self, Self::Status(_)) || self.run_args().is_some_and(|args| args.dry_run)
    }

    fn work(&self, steps: &Steps, ledger: &Ledger, version: Minor) -> Result<Work<'_>> {
        let run = if self.only_reads() { Work::Rehearse } else { Work::Run };
        Ok(match self {
            Self::Status(_) => Work::Show(steps.status(ledger, version)),
            Self::Apply(args) => run(steps.to_apply(ledger, version, &args.names)?),
            Self::Revert(args) => run(steps.to_revert(ledger, &args.names)?),
            Self::Accept(args) => Work::Record(&args.name, Some(steps.accepted(ledger, &args.name)?.into())),
            Self::Forget(args) => Work::Record(&args.name, ledger.require(&args.name).map(|_| None)?),
        })
    }
}

pub fn run(Args { command }: Args, output: &Output) -> Result<Verdict> {
    let Place { data_dir, wal_dir, etcd_data_prefix, site, connection } = command.place();
    if site.steps.is_none() && !matches!(command, Command::Status(_) | Command::Forget(_)) {
        return Err(Error::usage("no steps file was given").hint("pass --steps FILE"));
    }
    if data_dir.is_some() && connection.is_chosen_by_flag() {
        return Err(Error::usage("--data-dir and --endpoints cannot be used together"));
    } else if data_dir.is_none() && connection.endpoints.is_empty() {
        return Err(Error::usage("no data was named").hint("pass --data-dir for a stopped member, or --endpoints"));
    }
    let steps = site.load(etcd_data_prefix)?;
    let outcome = match data_dir {
        Some(path) => offline::run(&command, &steps, path, wal_dir.as_deref())?,
        None => block_on(online::run(&command, &steps, connection))?,
    };
    output.print(&outcome)?;
    Ok(Verdict::fault_if(matches!(outcome, Outcome::Status(status) if status.has_fault())))
}
