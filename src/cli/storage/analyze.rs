//! `migrate analyze`.

use std::io::IsTerminal;

use crate::cli::output::{Output, Verdict};
use crate::error::Result;
use crate::kubernetes::resource::DataPrefix;
use crate::tool::Source;
use crate::tool::analyze::{Options, analyze};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// How many path segments make a prefix
    #[arg(long, default_value_t = 2, value_name = "N")]
    depth: u16,
    /// How many rows each table has
    #[arg(long, default_value_t = 10, value_name = "N")]
    top: u16,
    /// The API server's --etcd-prefix
    #[arg(long, env = "ETCD_DATA_PREFIX", default_value = "/registry", value_name = "PREFIX")]
    etcd_data_prefix: DataPrefix,
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    let options = Options {
        data_prefix: args.etcd_data_prefix,
        depth: args.depth.into(),
        top: args.top.into(),
        bars: std::io::stdout().is_terminal(),
    };
    output.print(&args.source.read(|member| analyze(&member, &options))?)
}
