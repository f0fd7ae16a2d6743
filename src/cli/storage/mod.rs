//! The commands that read, compare, compact, save and restore data with no server.

mod analyze;
mod compact;
mod diff;
mod get;
mod inspect;
mod snapshot;

use super::output::{Output, Verdict};
use crate::error::{Error, Result};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the version, storage, members, revision, hash and sizes; or list the WAL
    Inspect(inspect::Args),
    /// Read keys and Kubernetes objects, also past and deleted ones
    Get(get::Args),
    /// Compare two directories or snapshots; exit with 1 if they differ
    Diff(diff::Args),
    /// Show where the space goes
    Analyze(analyze::Args),
    /// Defragment a stopped member, and optionally drop its history
    Compact(compact::Args),
    /// Save or restore a snapshot
    #[command(subcommand)]
    Snapshot(snapshot::Command),
}

pub fn run(command: Command, output: &Output) -> Result<Verdict> {
    match command {
        Command::Inspect(args) => inspect::run(&args, output),
        Command::Get(args) => get::run(&args, output),
        Command::Diff(args) => diff::run(args, output),
        Command::Analyze(args) => analyze::run(args, output),
        Command::Compact(args) => compact::run(&args, output),
        Command::Snapshot(command) => snapshot::run(command, output),
    }
}

/// Lends `produce` a way to print, whose failure ends it early. A closed pipe is then no error.
fn stream(output: &Output, produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>) -> Result<Verdict> {
    output.stream(|out| {
        let mut written = Ok(());
        let produced = produce(&mut |bytes| {
            written = out.write_all(bytes);
            written.as_ref().map_err(Error::failed).copied()
        });
        written.and(produced.map_err(std::io::Error::other))
    })?;
    Ok(Verdict::Done)
}
