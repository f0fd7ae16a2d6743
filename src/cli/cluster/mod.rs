//! `migrate cluster`.

mod status;

use super::output::{Output, Verdict};
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the members, their versions, lag, size and alarms, and whether their data agrees
    Status(status::Args),
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    match args.command {
        Command::Status(args) => status::run(args, output),
    }
}
