//! The planner: a pure function from what was found and what is wanted to the steps between them.

mod found;
mod limits;
mod repairs;
mod step;
mod stores;

use std::time::Duration;

pub use found::{Found, Scope, V2Data};
pub use step::Step;

use crate::error::Error;
use crate::kubernetes::resource::DataPrefix;
use crate::member::VersionFile;
use crate::site;
use crate::version::{Feature, Minor, Storage};

/// What the operator says should become of v2 data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum V2Choice {
    /// Move it to the v3 store
    Convert,
    /// Leave it in the v2 store (up to etcd 3.5)
    Keep,
    /// Delete it
    Drop,
}

#[derive(Clone)]
pub struct Goal {
    pub version: semver::Version,
    /// `None` for the data's own.
    pub storage: Option<Storage>,
    pub v2_data: Option<V2Choice>,
    pub data_prefix: DataPrefix,
    /// Keys in this directory get a lease when they are converted from v2.
    pub ttl_directory: DataPrefix,
    pub lease_duration: Duration,
    pub site: site::Steps,
}

impl Goal {
    /// With every other setting at its default.
    pub fn new(version: semver::Version) -> Self {
        Self {
            version,
            storage: None,
            v2_data: None,
            data_prefix: DataPrefix::default(),
            ttl_directory: DataPrefix::new("/registry/events"),
            lease_duration: Duration::from_secs(3600),
            site: site::Steps::default(),
        }
    }

    pub fn minor(&self) -> Minor {
        Minor::from(&self.version)
    }

    /// What `version.txt` should say of a directory that holds no data.
    pub fn for_empty_stores(&self, recorded: Option<&VersionFile>) -> VersionFile {
        let possible = |storage: &Storage| self.minor().has(storage.feature());
        let mut candidates =
            recorded.map(|recorded| recorded.storage).into_iter().chain([Storage::Etcd3, Storage::Etcd2]);
        let storage = self.storage.or(candidates.find(possible)).expect("every etcd has a store");
        VersionFile { version: self.version.clone(), storage }
    }

    /// Refuses a goal that no data could reach.
    pub fn check(&self) -> Result<(), Error> {
        let target = self.minor().supported()?;
        match self.storage {
            Some(storage) if !target.has(storage.feature()) => {
                Err(Error::refused(format!("etcd {target} has no {storage} storage")).hint(match storage {
                    Storage::Etcd2 => "pass --target-storage etcd3",
                    Storage::Etcd3 => "pass --target-storage etcd2",
                }))
            }
            Some(Storage::Etcd2) if self.v2_data == Some(V2Choice::Convert) => {
                Err(Error::usage("--v2-data convert moves data to etcd3, but --target-storage says etcd2"))
            }
            _ => Ok(()),
        }
    }
}

/// A reason why the migration cannot be made, and the way out.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Blocker {
    pub reason: String,
    pub hint: String,
}

impl Blocker {
    fn new(reason: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { reason: reason.into(), hint: hint.into() }
    }
}

impl From<Error> for Blocker {
    fn from(error: Error) -> Self {
        Self::new([vec![error.message], error.notes].concat().join("\n  "), error.hints.join("; "))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub blockers: Vec<Blocker>,
    /// False if the target safely boots the directory as it is.
    pub rewrite: bool,
    pub target: VersionFile,
}

pub fn plan(found: &Found, goal: &Goal) -> Plan {
    let (from, to) = (found.version, goal.minor());
    let mut blockers = Vec::new();
    let (storage, conversions) = stores::decide(found, goal).unwrap_or_else(|blocker| {
        blockers.push(blocker);
        (goal.for_empty_stores(found.recorded.as_ref()).storage, Vec::new())
    });
    blockers.extend(limits::of_target(found, to, &conversions));
    if found.scope == Scope::OneOfSeveral {
        blockers.extend(limits::of_one_member(found, goal, &conversions));
    }

    // etcd itself takes data up one minor, and raises the cluster version once every member has come along.
    let in_one_stride = to == from || Some(to) == from.next() && found.scope != Scope::WholeCluster;
    let rewrite_anyway = !in_one_stride || !conversions.is_empty();
    let repairs = repairs::needed(found, goal, rewrite_anyway);
    let rewrite = rewrite_anyway || !repairs.is_empty();
    if rewrite && blockers.is_empty() {
        blockers.extend(limits::of_unapplied_entries(found, to));
    }

    // Conversions stand at the first version on the way that has both stores.
    let hops = from.hops_to(to);
    let has_both = |minor: Minor| minor.has(Feature::Db) && minor.has(Feature::V2Data);
    let at = hops.iter().position(|(from, _)| has_both(*from)).unwrap_or(hops.len());
    let mut steps: Vec<_> = hops.into_iter().map(|(from, to)| Step::Hop { from, to }).collect();
    steps.splice(at..at, conversions);
    steps.splice(..0, repairs);
    Plan { steps, blockers, rewrite, target: VersionFile { version: goal.version.clone(), storage } }
}
