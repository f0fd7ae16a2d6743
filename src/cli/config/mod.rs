//! `migrate config`.

use std::fmt::{self, Display};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::output::{Format, Output, Verdict};
use crate::config::{self, Change, Release, Route, Translation};
use crate::error::{Error, IoContext, Result};
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Rewrite flags, an environment file, a systemd unit, a YAML configuration or a static-pod manifest
    ///
    /// The translation goes to stdout and the list of changes to stderr. Comments and unrelated lines stay.
    Translate(Translate),
}

#[derive(clap::Args)]
struct Translate {
    /// The configuration, or - for stdin
    #[arg(required_unless_present = "flags", conflicts_with = "flags")]
    file: Option<PathBuf>,
    /// etcd's flags, instead of a file
    #[arg(last = true)]
    flags: Vec<String>,
    /// The etcd to translate for; without a patch, that minor's newest
    #[arg(long, env = "TARGET_VERSION", value_name = "VERSION")]
    target_version: Release,
    /// The etcd that the configuration is for now, so that its defaults are kept [default: a manifest's image tag]
    #[arg(long, value_name = "VERSION")]
    from_version: Option<Release>,
    /// The image for a manifest [default: its own, with the target's tag]
    #[arg(long, conflicts_with = "flags")]
    image: Option<String>,
    /// Replace the file, in one step
    #[arg(long, conflicts_with_all = ["flags", "check"])]
    in_place: bool,
    /// Print only the changes, and exit with 1 if any are needed
    #[arg(long)]
    check: bool,
}

#[derive(Serialize)]
struct Changes {
    changed: bool,
    changes: Vec<Change>,
}

impl Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.changes.iter().try_for_each(|change| writeln!(f, "{change}"))?;
        if self.changed { Ok(()) } else { f.write_str("Nothing needs to change.") }
    }
}

pub fn run(Args { command: Command::Translate(args) }: Args, output: &Output) -> Result<Verdict> {
    let route = Route { from: args.from_version, to: args.target_version };
    let (old, translation) = match &args.file {
        Some(path) if args.in_place && path == Path::new("-") => return Err(Error::usage("--in-place needs a file")),
        Some(path) => {
            let old = read(path).map_err(|error| Error::usage(error.message))?;
            let translation = config::translate_text(&old, &route, args.image.as_deref());
            (old, translation.map_err(|error| error.within(format!("cannot translate {}", path.display())))?)
        }
        None => {
            let Translation { output, changes } = config::translate_arguments(&args.flags, &route)?;
            (command_line(&args.flags), Translation { output: command_line(&output), changes })
        }
    };
    let changed = translation.output != old;
    if args.check || args.in_place {
        if let Some(path) = args.file.filter(|_| args.in_place && changed) {
            config::replace_file(&path, &translation.output)?;
        }
        output.print(&Changes { changed, changes: translation.changes })?;
        return Ok(Verdict::fault_if(args.check && changed));
    }
    if output.format != Format::Text {
        return output.print(&Document(translation));
    }
    for change in &translation.changes {
        let line = printable(change.to_string());
        if change.is_loss() { tracing::warn!("{line}") } else { tracing::info!("{line}") }
    }
    output.stream(|out| out.write_all(translation.output.as_bytes()))?;
    Ok(Verdict::Done)
}

#[derive(Serialize)]
struct Document(Translation<String>);

impl Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.output)
    }
}

fn read(path: &Path) -> Result<String> {
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(path).cannot("open", path)?),
    };
    std::io::read_to_string(source.take(config::MAX_SIZE as u64 + 1)).cannot("read", path)
}

fn command_line(words: &[String]) -> String {
    words.iter().map(|word| config::shell_quoted(word)).collect::<Vec<_>>().join(" ") + "\n"
}
