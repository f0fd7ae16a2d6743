//! What one look at a cluster shows. Members are named by their position in it.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::version::{Minor, parse_version};

/// The version of an etcd program, such as 3.6.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Binary {
    pub minor: Minor,
    pub patch: u64,
}

impl From<Binary> for semver::Version {
    fn from(binary: Binary) -> Self {
        Self::new(binary.minor.0, binary.minor.1, binary.patch)
    }
}

impl FromStr for Binary {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_version(text).map(|version| Self { minor: Minor::from(&version), patch: version.patch })
    }
}

impl TryFrom<String> for Binary {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Binary> for String {
    fn from(binary: Binary) -> Self {
        binary.to_string()
    }
}

impl Display for Binary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.minor, self.patch)
    }
}

/// What a member says about itself.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub version: Binary,
    pub cluster_version: Option<Minor>,
    /// Reported from 3.6.
    pub storage_version: Option<Minor>,
    /// The target of an enabled downgrade. Reported from 3.6.
    pub downgrade_to: Option<Minor>,
    pub leader: Option<usize>,
    pub term: u64,
    pub applied: u64,
    /// It served a linearizable read, so it hears a leader that has a quorum. Learners serve none.
    pub read_confirmed: bool,
    pub alarmed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Seen {
    pub learner: bool,
    /// `None` if it did not answer.
    pub report: Option<Report>,
}

#[derive(Clone, Debug)]
pub struct Observation {
    pub members: Vec<Seen>,
    /// The highest commit index just before the reports were taken: a mark that a member can reach under any load.
    pub committed: u64,
    /// The roll has waited as long as it may.
    pub overdue: bool,
}

impl Observation {
    /// The members that answered.
    pub fn reports(&self) -> impl Iterator<Item = (usize, &Report)> {
        self.members.iter().enumerate().filter_map(|(member, seen)| Some((member, seen.report.as_ref()?)))
    }

    pub fn voters(&self) -> usize {
        self.members.iter().filter(|seen| !seen.learner).count()
    }

    pub fn quorum(&self) -> usize {
        self.voters() / 2 + 1
    }

    /// A deposed leader may not know it yet, so the highest term wins.
    pub fn leader(&self) -> Option<usize> {
        let claims = self.reports().filter(|(member, report)| report.leader == Some(*member));
        claims.max_by_key(|(_, report)| report.term).map(|(member, _)| member)
    }

    /// The report that has applied the most, whose cluster version is therefore the latest.
    pub fn freshest(&self) -> Option<&Report> {
        self.reports().map(|(_, report)| report).max_by_key(|report| report.applied)
    }

    pub fn cluster_version(&self) -> Option<Minor> {
        self.freshest()?.cluster_version
    }

    pub fn has_caught_up(&self, member: usize) -> bool {
        let seen = &self.members[member];
        seen.report.as_ref().is_some_and(|report| {
            report.applied >= self.committed && (report.read_confirmed || seen.learner && report.leader.is_some())
        })
    }
}
