//! `migrate plugin`.

mod inspect;
mod new;
mod test;

use std::path::Path;

use super::output::{Output, Verdict};
use crate::error::{Error, Result};
use crate::site::{Code, Step};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Create a Rust project for a step
    New(new::Args),
    /// Show what a plugin is, and which keys it may touch
    Inspect(inspect::Args),
    /// Run steps over real data without writing, and check that down undoes up
    Test(Box<test::Args>),
}

pub fn run(Args { command }: Args, output: &Output) -> Result<Verdict> {
    match command {
        Command::New(args) => output.print(&new::run(args)?),
        Command::Inspect(args) => output.print(&inspect::run(args)?),
        Command::Test(args) => test::run(*args, output),
    }
}

/// A step made of a command's arguments, and named after its plugin.
fn lone_step(plugin: &str, config: Option<&str>) -> Result<Step> {
    let config = serde_saphyr::from_str(config.unwrap_or("{}"))
        .map_err(|cause| Error::usage(format!("--config is not a YAML or JSON map: {}", cause.without_snippet())))?;
    let name = Path::new(plugin).file_stem().unwrap_or_default().to_string_lossy();
    Ok(Step::new(name.into(), plugin.into(), Code::find(plugin, Path::new(""))?, serde_json::Value::Object(config)))
}
