//! `migrate cluster`.

mod convert;
mod pod;
mod rehearse;
mod roll;
mod status;

use super::output::{Output, Verdict};
use crate::encryption::Keyring;
use crate::error::{Error, Result};
use crate::kubernetes::resource::DataPrefix;
use crate::site;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the members, their versions, lag, size and alarms, and whether their data agrees
    Status(status::Args),
    /// Check a roll's prerequisites and print its actions, changing nothing
    Plan(roll::Args),
    /// Roll a running cluster up or down to a version, one member at a time
    Apply(roll::Args),
    /// Roll a throw-away cluster under load, and check that nothing was lost
    Rehearse(rehearse::Args),
    /// Migrate a stopped cluster whose directories are all on this host
    Convert(convert::Convert),
    /// Keep a stopped member from starting, and print the receipt that `export` needs
    Fence(convert::Fence),
    /// Migrate a stopped cluster into one file, for members on several hosts
    Export(convert::Export),
    /// Give a stopped member the file from `export`
    Adopt(convert::Adopt),
    /// Stop, switch or start this host's static pod, for a roller on another host
    Pod(pod::Args),
}

/// `--encryption-config` also serves site steps, so alone it could mean a re-key that then silently did not happen.
fn keyring_for_rekey(rekey: bool, site: &site::Flags, prefix: &DataPrefix) -> Result<Option<Keyring>> {
    let flags = &site.secrecy.encryption;
    if !rekey && site.steps.is_none() && flags.encryption_config.is_some() {
        return Err(
            Error::usage("--encryption-config does nothing by itself").hint("add --rekey to re-encrypt the data")
        );
    }
    if rekey { flags.load(prefix) } else { Ok(None) }
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    match args.command {
        Command::Status(args) => status::run(args, output),
        Command::Plan(args) => roll::plan(args, output),
        Command::Apply(args) => roll::apply(args, output),
        Command::Rehearse(args) => rehearse::run(args, output),
        Command::Convert(args) => convert::convert(&args, output),
        Command::Fence(args) => convert::fence(&args, output),
        Command::Export(args) => convert::export(&args, output),
        Command::Adopt(args) => convert::adopt(&args, output),
        Command::Pod(args) => pod::run(args, output),
    }
}
