//! A site's own steps: the steps file, the ledger of what has been applied, and runs on files and on live clusters.

mod attach_lease;
mod file;
mod ledger;
mod offline;
mod online;
mod rehearsal;
mod report;
mod schedule;
mod sealing;
mod spool;
mod status;
mod task;
mod trial;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use file::{Code, Step};
pub use ledger::{Ledger, Record};
pub use offline::needs_etcd3;
pub use online::LiveLedger;
pub use report::Report;
pub use schedule::{Due, pending};
pub use status::Status;
pub use trial::{Declared, Trial};

use self::sealing::Keyrings;
use crate::encryption;
use crate::error::{Error, Result};
use crate::kubernetes::resource::DataPrefix;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Up,
    Down,
}

/// What lets steps work on encrypted values.
#[derive(Clone, Default, clap::Args)]
pub struct Secrecy {
    /// Show what a plugin says even after it has seen decrypted values
    #[arg(long)]
    pub show_plugin_text: bool,
    /// The --etcd-prefix to which steps move encrypted objects, and from which their reversal moves them back
    #[arg(long, value_name = "PREFIX", requires = "encryption_config")]
    pub new_etcd_data_prefix: Option<DataPrefix>,
    #[command(flatten)]
    pub encryption: encryption::Flags,
}

#[derive(Clone, Default, clap::Args)]
#[group(id = "site")]
pub struct Flags {
    /// A site's own steps, in YAML
    #[arg(long, value_name = "FILE")]
    pub steps: Option<PathBuf>,
    #[command(flatten)]
    pub secrecy: Secrecy,
}

impl Flags {
    /// No steps without `--steps`. Reads the plugins' files and checks their pins, but compiles none of them.
    pub fn load(&self, data_prefix: &DataPrefix) -> Result<Steps> {
        match &self.steps {
            Some(path) => Steps::new(file::read(path)?, &self.secrecy, data_prefix),
            None => Ok(Steps::default()),
        }
    }
}

/// A steps file, and what its steps run with.
#[derive(Clone, Default)]
pub struct Steps {
    steps: Vec<Step>,
    data_prefix: DataPrefix,
    keyrings: Option<Keyrings>,
    show_plugin_text: bool,
}

impl Steps {
    pub fn new(steps: Vec<Step>, secrecy: &Secrecy, data_prefix: &DataPrefix) -> Result<Self> {
        let prefixes = [data_prefix].into_iter().chain(&secrecy.new_etcd_data_prefix);
        let loaded = prefixes.map(|prefix| secrecy.encryption.load(prefix)).collect::<Result<Option<_>>>()?;
        let keyrings = loaded.map(Keyrings);
        Ok(Self { steps, data_prefix: data_prefix.clone(), keyrings, show_plugin_text: secrecy.show_plugin_text })
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    fn get(&self, name: &str) -> Result<&Step> {
        let step = self.steps.iter().find(|step| step.name == name);
        step.ok_or_else(|| Error::usage(format!("the steps file has no step named {name}")))
    }
}
