//! What a manifest that was written for Kubernetes' own `migrate` expects besides the migration.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result};

/// They configured the temporary servers that Kubernetes' tool starts.
const UNNEEDED: [&str; 9] = [
    "bundled-versions",
    "name",
    "initial-cluster",
    "initial-advertise-peer-urls",
    "listen-peer-urls",
    "listen-client-urls",
    "port",
    "peer-port",
    "etcd-server-extra-args",
];

#[derive(clap::Args)]
#[command(next_help_heading = "For Kubernetes' manifests", args = UNNEEDED.map(unneeded))]
pub struct KubernetesFlags {
    /// If etcd-VERSION and etcdctl-VERSION are here, they are copied to etcd and etcdctl on success, unless
    /// DO_NOT_MOVE_BINARIES=true
    #[arg(long, default_value = "/usr/local/bin", value_name = "DIR")]
    bin_dir: PathBuf,
}

fn unneeded(name: &'static str) -> clap::Arg {
    clap::Arg::new(name).long(name).value_name("ANY").allow_hyphen_values(true).help("Accepted and not needed")
}

impl KubernetesFlags {
    pub fn install_binaries(&self, version: &semver::Version) -> Result<()> {
        let programs =
            ["etcd", "etcdctl"].map(|name| (self.bin_dir.join(format!("{name}-{version}")), self.bin_dir.join(name)));
        let forbidden = std::env::var_os("DO_NOT_MOVE_BINARIES").is_some_and(|value| value == "true");
        if forbidden || !programs.iter().all(|(from, _)| from.is_file()) {
            return Ok(());
        }
        programs.iter().try_for_each(|(from, to)| install(from, to, &self.bin_dir)).map_err(|error| {
            error.note("The data is at the target.").hint("set DO_NOT_MOVE_BINARIES=true to leave the programs alone")
        })
    }
}

/// By a rename, which works while the old program runs and never leaves half of one.
fn install(from: &Path, to: &Path, dir: &Path) -> Result<()> {
    let content = std::fs::read(from).cannot("read", from)?;
    if std::fs::read(to).is_ok_and(|present| present == content) {
        return Ok(());
    }
    let copy = tempfile::NamedTempFile::new_in(dir).cannot("create a file in", dir)?.into_temp_path();
    std::fs::copy(from, &copy).and_then(|_| File::open(&copy)?.sync_all()).cannot("copy", from)?;
    copy.persist(to).map_err(|failure| failure.error).cannot("replace", to)
}
