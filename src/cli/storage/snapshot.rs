//! `migrate snapshot`.

use std::path::PathBuf;

use crate::cli::output::{Output, Verdict};
use crate::client::{Connection, block_on};
use crate::error::{Error, Result};
use crate::tool::Source;
use crate::tool::restore::{Restore, restore};
use crate::tool::save::{self, V2Data};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save a running etcd or a stopped data directory; the file gets its name once it is verified
    Save {
        /// The snapshot to write
        file: PathBuf,
        /// Save this stopped member, with its WAL applied, instead of --endpoints
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
        /// Where the WAL is, if etcd runs with --wal-dir
        #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
        wal_dir: Option<PathBuf>,
        /// On a member of a cluster, also apply the last entries, which it does not know to be committed
        #[arg(long, requires = "data_dir")]
        whole_log: bool,
        /// Save even though there is v2 data, which a snapshot cannot hold
        #[arg(long)]
        without_v2_data: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// Make one member of a new cluster from a snapshot
    Restore {
        /// The snapshot to read
        file: PathBuf,
        #[command(flatten)]
        options: Restore,
        /// As for etcdutl; a bump always marks the revision compacted
        #[arg(long)]
        mark_compacted: bool,
        /// As for etcdutl; ignored, since nothing is mapped
        #[arg(long, hide = true)]
        initial_memory_map_size: Option<u64>,
    },
}

pub fn run(command: Command, output: &Output) -> Result<Verdict> {
    match command {
        Command::Save { file, data_dir, wal_dir, whole_log, without_v2_data, connection } => {
            let v2 = if without_v2_data { V2Data::Omit } else { V2Data::Refuse };
            output.print(&match data_dir {
                Some(path) => save::directory(&Source { path, wal_dir, whole_log }, &file, v2)?,
                None if connection.endpoints.is_empty() => {
                    return Err(Error::usage("nothing to save was named").hint("pass --endpoints or --data-dir"));
                }
                None => block_on(save::live(&connection, &file, v2))?,
            })
        }
        Command::Restore { options: Restore { bump_revision: 0, .. }, mark_compacted: true, .. } => {
            Err(Error::usage("--mark-compacted needs a --bump-revision above 0"))
        }
        Command::Restore { file, options, .. } => output.print(&restore(&file, &options)?),
    }
}
