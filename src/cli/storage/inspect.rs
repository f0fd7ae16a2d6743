//! `migrate inspect`.

use crate::cli::output::{Format, Output, Verdict};
use crate::error::{Error, Result};
use crate::tool::Source;
use crate::tool::{inspect, wal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Count keys and hash at this revision, as `etcdctl endpoint hashkv --rev` does
    #[arg(long, visible_alias = "rev", conflicts_with = "wal")]
    revision: Option<i64>,
    /// List the WAL's entries instead, one to a line
    #[arg(long)]
    wal: bool,
    /// Start the list at this raft index
    #[arg(long, requires = "wal", value_name = "INDEX")]
    from_index: Option<u64>,
    /// Show values and passwords in the list
    #[arg(long, requires = "wal")]
    show_values: bool,
}

pub fn run(args: &Args, output: &Output) -> Result<Verdict> {
    if !args.wal {
        return output.print(&inspect::inspect(&args.source, args.revision)?);
    }
    super::stream(output, |print| {
        wal::list(&args.source, args.from_index.unwrap_or(0), args.show_values, |line| {
            let text = match output.format {
                Format::Text => format!("{line}\n"),
                Format::Json => serde_json::to_string(&line).map_err(Error::failed)? + "\n",
                Format::Yaml => serde_saphyr::to_string(&[line]).map_err(Error::failed)?,
            };
            print(text.as_bytes())
        })
    })
}
