//! Flags, printing and exit codes. Each command has a file of its own.

mod cluster;
mod config;
mod encryption;
mod output;
mod plugin;
mod steps;
mod storage;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use output::{Output, Verdict};

use crate::error::{Kind, Result};

/// Upgrades, rolls back, converts, re-encrypts and inspects etcd data
#[derive(clap::Parser)]
#[command(name = "migrate", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Storage(storage::Command),
    /// Audit or rewrite Kubernetes' encryption at rest
    Encryption(encryption::Args),
    /// Check, roll, convert or rehearse a whole cluster
    Cluster(cluster::Args),
    /// Translate etcd's configuration for another version
    Config(config::Args),
    /// Run a site's own steps, with no change of version
    Steps(steps::Args),
    /// Write, examine and test plugins
    Plugin(plugin::Args),
}

impl Cli {
    fn run(command: Command, output: &Output) -> Result<Verdict> {
        match command {
            Command::Storage(command) => storage::run(command, output),
            Command::Encryption(args) => encryption::run(args, output),
            Command::Cluster(args) => cluster::run(args, output),
            Command::Config(args) => config::run(args, output),
            Command::Steps(args) => steps::run(args, output),
            Command::Plugin(args) => plugin::run(args, output),
        }
    }
}

/// Manifests set variables to "" to mean unset, which clap would take for a value.
fn ignore_empty_variables(command: clap::Command) -> clap::Command {
    command
        .mut_args(|arg| {
            let empty = arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
            if empty { arg.env(None) } else { arg }
        })
        .mut_subcommands(ignore_empty_variables)
}

pub fn main() -> ExitCode {
    let matches = ignore_empty_variables(Cli::command()).get_matches();
    let Cli { command, output } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    output.start_logging();
    match Cli::run(command, &output) {
        Ok(Verdict::Done) => ExitCode::SUCCESS,
        Ok(Verdict::Fault) => ExitCode::from(Kind::Failed as u8),
        Err(error) => {
            let status = error.kind as u8;
            output.report(error);
            ExitCode::from(status)
        }
    }
}
