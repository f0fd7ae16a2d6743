//! All that the planner is told about a member.

use std::collections::{BTreeMap, BTreeSet};

use crate::member::{Drift, VersionFile};
use crate::version::{Feature, Minor};

/// Whose data is being changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    #[default]
    Sole,
    /// Its peers go on without it, so it may change only what etcd itself changes locally.
    OneOfSeveral,
    /// The result is given to every member.
    WholeCluster,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct V2Data {
    pub keys: u64,
    pub directories: u64,
    /// Users and roles.
    pub accounts: u64,
    pub auth_enabled: bool,
    /// A few keys outside Kubernetes' prefix, for which `version.txt` does not speak.
    pub outside_prefix: Option<String>,
    /// A few keys that the v3 store has with another value.
    pub clashes: Option<String>,
}

impl V2Data {
    pub fn is_empty(&self) -> bool {
        self.keys + self.directories + self.accounts == 0
    }
}

#[derive(Clone, Debug)]
pub struct Found {
    /// The cluster version.
    pub version: Minor,
    pub scope: Scope,
    /// `None` also if it is stale.
    pub recorded: Option<VersionFile>,
    pub v2: V2Data,
    pub v3_in_use: bool,
    pub v3_auth_enabled: bool,
    /// What the data holds that not every etcd can, by name.
    pub holds: BTreeMap<Feature, String>,
    pub drift: Drift,
    /// The version that an online downgrade is heading for.
    pub downgrade: Option<Minor>,
    /// What an etcd needs in order to start from the files as they are, and the lowest version that does.
    pub files_need: BTreeSet<Feature>,
    pub files_version: Option<Minor>,
    /// The same for the part of a member's log that it must keep unapplied.
    pub tail_needs: BTreeSet<Feature>,
    pub tail_version: Option<Minor>,
    /// What an etcd must lack in order to start from the files as they are.
    pub files_forbid: BTreeSet<Feature>,
}

impl Found {
    /// A sole member at `version` with no data.
    pub fn new(version: Minor) -> Self {
        Self {
            version,
            scope: Scope::Sole,
            recorded: None,
            v2: V2Data::default(),
            v3_in_use: false,
            v3_auth_enabled: false,
            holds: BTreeMap::new(),
            drift: Drift::default(),
            downgrade: None,
            files_need: BTreeSet::new(),
            files_version: None,
            tail_needs: BTreeSet::new(),
            tail_version: None,
            files_forbid: BTreeSet::new(),
        }
    }
}
