//! `migrate steps`.

use super::output::{Output, Verdict};
use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, _: &Output) -> Result<Verdict> {
    Err(Error::usage("this command is not available yet"))
}
