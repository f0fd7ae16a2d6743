//! Flags, printing and exit codes. Each command has a file of its own.

mod cluster;
mod config;
mod encryption;
mod flags;
mod kubernetes;
mod manual;
mod migrate;
mod output;
mod plugin;
mod steps;
mod storage;
mod undo;
mod verify;

use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};
use output::{Output, Verdict};

use crate::error::{Error, Kind, Result};

const EXIT_STATUS: &str = "Exit status: 0 done or nothing to do; 1 failed, or a check found a fault; 2 wrong usage; \
                           3 refused, nothing changed.";

/// Upgrades, rolls back, converts, re-encrypts and inspects etcd data
///
/// With no command, brings --data-dir to --target-version, up or down, in one verified pass.
#[derive(clap::Parser)]
#[command(name = "migrate", version, max_term_width = 120, after_help = EXIT_STATUS)]
#[command(override_usage = "migrate --data-dir <DIR> --target-version <VERSION> [OPTIONS]\n       migrate <COMMAND>")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    migration: migrate::Args,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the steps, blockers and space of a migration, and change nothing
    Plan(migrate::Args),
    /// Put back the original that the last rewrite kept
    Undo(undo::Args),
    /// Delete the kept original
    Clean(flags::DirFlags),
    /// Check every file of a data directory or a snapshot
    Verify(verify::Args),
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
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Print the command reference, or write man pages
    #[command(hide = true)]
    Manual(manual::ManualArgs),
}

impl Command {
    fn run(self, output: &Output) -> Result<Verdict> {
        match self {
            Command::Plan(args) => migrate::plan(&args, output),
            Command::Undo(args) => undo::undo(&args, output),
            Command::Clean(dir) => undo::clean(&dir, output),
            Command::Verify(args) => verify::run(&args, output),
            Command::Storage(command) => storage::run(command, output),
            Command::Encryption(args) => encryption::run(args, output),
            Command::Cluster(args) => cluster::run(args, output),
            Command::Config(args) => config::run(args, output),
            Command::Steps(args) => steps::run(args, output),
            Command::Plugin(args) => plugin::run(args, output),
            Command::Completions(args) => manual::completions(&args, Cli::command(), output),
            Command::Manual(args) => manual::manual(&args, Cli::command(), output),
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

/// In `migrate --data-dir D plan`, the command would not see the flag, and might act on `$DATA_DIRECTORY` instead.
fn check_flags_follow_command(definition: &clap::Command, matches: &clap::ArgMatches) -> Result<()> {
    let typed = |arg: &&clap::Arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let misplaced = definition.get_arguments().filter(|arg| !arg.is_global_set()).find(typed);
    match matches.subcommand_name().zip(misplaced.and_then(clap::Arg::get_long)) {
        Some((command, flag)) => Err(Error::usage(format!("--{flag} must come after `{command}`"))),
        None => Ok(()),
    }
}

pub fn main() -> ExitCode {
    let mut definition = ignore_empty_variables(Cli::command());
    let matches = definition.get_matches_mut();
    let Cli { command, migration, output } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    output.start_logging();
    let outcome = check_flags_follow_command(&definition, &matches).and_then(|()| match command {
        Some(command) => command.run(&output),
        None => migrate::run(&migration, &output),
    });
    match outcome {
        Ok(Verdict::Done) => ExitCode::SUCCESS,
        Ok(Verdict::Fault) => ExitCode::from(Kind::Failed as u8),
        Err(error) => {
            let status = error.kind as u8;
            output.report(error);
            ExitCode::from(status)
        }
    }
}
