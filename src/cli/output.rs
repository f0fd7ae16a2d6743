//! Where results, logs and errors go, and in what form.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use serde::Serialize;

use crate::error::{Error, Kind, Result};
use crate::text::printable_lines;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Yaml,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Format of the result on stdout
    #[arg(short = 'o', long = "output", global = true, value_enum, default_value_t, value_name = "FORMAT")]
    pub format: Format,
    /// Format of progress and errors on stderr
    #[arg(long, global = true, value_enum, default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
    /// Log each phase and its time
    #[arg(short, long, global = true)]
    verbose: bool,
}

/// How a command that ran to its end turned out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Done,
    /// A check found a fault or a difference, and the result says which: exit status 1.
    Fault,
}

impl Verdict {
    pub fn fault_if(fault: bool) -> Self {
        if fault { Self::Fault } else { Self::Done }
    }
}

impl Output {
    pub fn start_logging(&self) {
        use tracing_subscriber::filter::{LevelFilter, Targets};
        use tracing_subscriber::prelude::*;

        let level = if self.verbose { LevelFilter::DEBUG } else { LevelFilter::INFO };
        let ours = tracing_subscriber::registry().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
        let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
        match self.log_format {
            LogFormat::Json => ours.with(lines.json().flatten_event(true)).init(),
            LogFormat::Text => ours.with(lines).init(),
        }
        if self.log_format == LogFormat::Text && io::stderr().is_terminal() {
            crate::progress::draw_bars();
        }
    }

    /// Prints a command's result in the chosen format.
    pub fn print(&self, result: &(impl Serialize + Display)) -> Result<Verdict> {
        let text = match self.format {
            Format::Text => printable_lines(&result.to_string()),
            Format::Json => serde_json::to_string_pretty(result).map_err(Error::failed)?,
            Format::Yaml => serde_saphyr::to_string(result).map_err(Error::failed)?,
        };
        self.stream(|out| writeln!(out, "{}", text.trim_end_matches('\n')))?;
        Ok(Verdict::Done)
    }

    /// Lends stdout to a result that is raw or too long to hold. A reader that closes the pipe has seen enough.
    pub fn stream(&self, write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>) -> Result<()> {
        let mut out = io::BufWriter::with_capacity(1 << 16, io::stdout());
        match write(&mut out).and_then(|()| out.flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error.downcast().unwrap_or_else(|error| Error::failed(format!("cannot write the result: {error}"))))
            }
            _ => Ok(()),
        }
    }

    pub fn report(&self, mut error: Error) {
        if error.kind == Kind::Refused {
            error = error.note("Nothing was changed.");
        }
        if self.log_format == LogFormat::Json {
            tracing::error!(notes = error.notes.join("\n"), hints = error.hints.join("\n"), "{}", error.message);
        } else {
            // With stderr gone there is nowhere left to say so; the exit status still tells.
            let _ = writeln!(io::stderr(), "error: {}", printable_lines(&error.to_string()));
        }
    }
}
