//! `migrate cluster status`.

use std::path::PathBuf;

use crate::cli::output::{Output, Verdict};
use crate::client::{Connection, block_on};
use crate::cluster::file::ClusterFile;
use crate::cluster::live::{Observer, discover, status};
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Take the members and certificates from a cluster file, rather than from --endpoints
    #[arg(short = 'f', long, value_name = "FILE")]
    cluster_file: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    let status = block_on(async {
        let (addresses, connection) = match &args.cluster_file {
            Some(path) => ClusterFile::read(path).map(|file| (file.addresses(), file.connection(&args.connection)))?,
            None => (discover(&args.connection).await?, args.connection),
        };
        status(&Observer::new(connection, addresses)?).await
    })?;
    output.print(&status)?;
    Ok(Verdict::fault_if(!status.healthy))
}
