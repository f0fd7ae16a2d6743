//! The commands that read, compare, compact, save and restore data with no server.

use super::output::{Output, Verdict};
use crate::error::Result;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command, _: &Output) -> Result<Verdict> {
    match command {}
}
