//! Flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::kubernetes::resource::DataPrefix;
use crate::member::Layout;
use crate::plan::{Goal, V2Choice};
use crate::version::{Storage, parse_version};

#[derive(clap::Args)]
pub struct DirFlags {
    /// etcd's data directory
    #[arg(long, env = "DATA_DIRECTORY", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// etcd's --wal-dir, if it has one
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    pub wal_dir: Option<PathBuf>,
}

impl DirFlags {
    pub fn layout(&self) -> Result<Layout> {
        let missing = || Error::usage("no data directory was given").hint("pass --data-dir or set DATA_DIRECTORY");
        Ok(Layout::new(self.data_dir.as_deref().ok_or_else(missing)?, self.wal_dir.as_deref()))
    }
}

#[derive(clap::Args)]
pub struct GoalFlags {
    /// The etcd that is to run on the data, such as 3.6.4 or 3.6
    #[arg(long, env = "TARGET_VERSION", value_name = "VERSION")]
    pub target_version: Option<String>,
    /// The store that is to hold the data [default: the data's own]
    #[arg(long, env = "TARGET_STORAGE", value_enum, ignore_case = true, value_name = "STORAGE")]
    pub target_storage: Option<Storage>,
    /// What becomes of v2 data, where both stores hold some
    #[arg(long, value_enum, value_name = "CHOICE")]
    pub v2_data: Option<V2Choice>,
    /// The prefix of Kubernetes' keys
    #[arg(long, env = "ETCD_DATA_PREFIX", default_value = "/registry", value_name = "PREFIX")]
    pub etcd_data_prefix: DataPrefix,
    /// On conversion to etcd3, keys in this directory with no TTL get a lease [default: PREFIX/events]
    #[arg(long, env = "TTL_KEYS_DIRECTORY", value_name = "KEY")]
    pub ttl_keys_directory: Option<DataPrefix>,
    /// The length of that lease
    #[arg(long, default_value = "1h", value_name = "TIME", value_parser = lease_duration)]
    pub lease_duration: Duration,
    #[command(flatten)]
    pub site: crate::site::Flags,
}

fn lease_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    (duration.as_secs() > 0).then_some(duration).ok_or("a lease lasts at least 1s".into())
}

impl GoalFlags {
    pub fn goal(&self) -> Result<Goal> {
        let missing =
            || Error::usage("no target version was given").hint("pass --target-version or set TARGET_VERSION");
        let events = || DataPrefix::new(&format!("{}events", self.etcd_data_prefix.as_str()));
        Ok(Goal {
            version: parse_version(self.target_version.as_deref().ok_or_else(missing)?)?,
            storage: self.target_storage,
            v2_data: self.v2_data,
            data_prefix: self.etcd_data_prefix.clone(),
            ttl_directory: self.ttl_keys_directory.clone().unwrap_or_else(events),
            lease_duration: self.lease_duration,
            site: self.site.load(&self.etcd_data_prefix)?,
        })
    }
}
