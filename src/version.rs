//! etcd's versions, and the one table of what differs between them.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A minor version such as 3.5: all that etcd's files record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Minor(pub u64, pub u64);

/// What a minor version can do, or demands of its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// Holds v2 keys, users and roles, and applies v2 writes.
    V2Data,
    /// Applies the v2 entries that publish a member's name and the cluster version.
    V2ClusterEntries,
    /// Takes members and the cluster version from the v2 store. Later versions take them from the db.
    V2Membership,
    /// Serves the v2 API without `--enable-v2`.
    V2ApiByDefault,
    /// Refreshes a v2 key's TTL and keeps its value.
    V2Refresh,
    /// Has a db, and pads its WAL frames.
    Db,
    /// Still enforces v3 authentication after a restart.
    EnforcedAuth,
    /// The "not equal" comparison.
    NotEqual,
    /// Puts that keep a key's value or lease.
    PutsThatKeep,
    /// Nested transactions, and comparisons of ranges and leases.
    RichTransactions,
    /// Understands a permission that runs to the end of the key space.
    OpenEndedPermissions,
    /// Replaces a db that is behind the raft snapshot with `INDEX.snap.db`, and panics if there is none.
    SnapDbSwap,
    /// Every patch release opens a db that stores no freelist.
    OptionalFreelist,
    CorruptAlarm,
    /// Revoking a lease takes the right to write its keys. Earlier versions log an expiry with no user.
    GuardedLeases,
    /// The HashKV and MoveLeader calls.
    HashKvAndMoveLeader,
    /// Keeps the time that a lease has left.
    LeaseCheckpoints,
    Learners,
    PasswordlessUsers,
    /// Keeps the raft term and configuration in the db, and saves the consistent index for every entry.
    RaftStateInDb,
    /// Logs a password's hash rather than the password.
    HashedPasswords,
    /// Applies the v3 entries for the cluster version, a member's name, a downgrade and the auth status.
    V3ClusterEntries,
    /// Fails the update of a v2 directory's TTL, which earlier versions apply.
    RejectsDirectoryTtlUpdate,
    /// Keeps `storageVersion` in the db, and can be downgraded while it runs.
    StorageVersion,
    /// Can have more than one learner. Earlier versions log a second one, and reject it as they apply it.
    ManyLearners,
    /// Stores a lease's checkpoints without being told to.
    StoredCheckpoints,
}

struct Release {
    minor: Minor,
    gains: &'static [Feature],
    loses: &'static [Feature],
    /// The lowest patch of the minor before from which a running member may move to this one unrepaired.
    lowest_prior_patch: u64,
}

const fn release(minor: Minor, gains: &'static [Feature], loses: &'static [Feature], patch: u64) -> Release {
    Release { minor, gains, loses, lowest_prior_patch: patch }
}

const RELEASES: &[Release] = {
    use Feature::*;
    &[
        release(Minor(2, 2), &[V2Data, V2ClusterEntries, V2Membership, V2ApiByDefault], &[], 0),
        release(Minor(2, 3), &[V2Refresh], &[], 0),
        release(Minor(3, 0), &[Db], &[], 0),
        release(Minor(3, 1), &[EnforcedAuth, NotEqual], &[], 0),
        release(Minor(3, 2), &[OpenEndedPermissions, PutsThatKeep, SnapDbSwap], &[], 0),
        release(
            Minor(3, 3),
            &[OptionalFreelist, CorruptAlarm, GuardedLeases, HashKvAndMoveLeader, RichTransactions],
            &[],
            0,
        ),
        release(Minor(3, 4), &[LeaseCheckpoints, Learners, PasswordlessUsers], &[V2ApiByDefault], 0),
        release(Minor(3, 5), &[RaftStateInDb, HashedPasswords, V3ClusterEntries, RejectsDirectoryTtlUpdate], &[], 0),
        release(Minor(3, 6), &[StorageVersion, ManyLearners, StoredCheckpoints], &[V2Data, V2Membership], 32),
        release(Minor(3, 7), &[], &[V2ClusterEntries], 11),
    ]
};

impl Feature {
    /// The first minor that has it.
    pub fn since(self) -> Minor {
        Minor::all().find(|minor| minor.has(self)).expect("every feature is in the table")
    }
}

impl Minor {
    pub const OLDEST: Self = RELEASES[0].minor;
    pub const NEWEST: Self = RELEASES[RELEASES.len() - 1].minor;

    /// Every supported minor, oldest first.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> + Clone {
        RELEASES.iter().map(|release| release.minor)
    }

    /// Refuses a minor that is not in the table.
    pub fn supported(self) -> Result<Self> {
        if Self::all().any(|known| known == self) {
            return Ok(self);
        }
        Err(Error::refused(format!("etcd {self} is not a version that this migrate knows")).hint(format!(
            "it knows {} to {}; a later etcd needs a later migrate",
            Self::OLDEST,
            Self::NEWEST
        )))
    }

    pub fn has(self, feature: Feature) -> bool {
        let so_far = || RELEASES.iter().take_while(|release| release.minor <= self);
        so_far().any(|r| r.gains.contains(&feature)) && !so_far().any(|r| r.loses.contains(&feature))
    }

    pub fn next(self) -> Option<Self> {
        Self::all().find(|minor| *minor > self)
    }

    pub fn previous(self) -> Option<Self> {
        Self::all().rfind(|minor| *minor < self)
    }

    /// Each `(from, to)` pair of adjacent minors on the way to `target`, up or down.
    pub fn hops_to(self, target: Self) -> Vec<(Self, Self)> {
        let mut path: Vec<_> = Self::all().filter(|m| (self.min(target)..=self.max(target)).contains(m)).collect();
        if target < self {
            path.reverse();
        }
        path.windows(2).map(|pair| (pair[0], pair[1])).collect()
    }

    /// The lowest patch of the minor before from which a running member may move to this one unrepaired.
    pub fn lowest_prior_patch(self) -> u64 {
        RELEASES.iter().find(|release| release.minor == self).map_or(0, |release| release.lowest_prior_patch)
    }

    /// Whether members of the two can serve together with auth on. Otherwise one logs passwords in a form that the
    /// other takes for the empty password.
    pub fn shares_auth_with(self, other: Self) -> bool {
        self.has(Feature::HashedPasswords) == other.has(Feature::HashedPasswords)
    }

    /// As etcd stores a cluster or storage version: "3.5.0".
    pub fn stored(self) -> String {
        format!("{self}.0")
    }
}

impl From<&semver::Version> for Minor {
    fn from(version: &semver::Version) -> Self {
        Self(version.major, version.minor)
    }
}

/// Reads a version as people type it: `3.6.4`, `v3.6.4`, or `3.6` for 3.6.0.
pub fn parse_version(text: &str) -> Result<semver::Version> {
    let bare = text.trim().trim_start_matches(['v', 'V']);
    semver::Version::parse(bare)
        .or_else(|_| semver::Version::parse(&format!("{bare}.0")))
        .map_err(|_| Error::usage(format!("{text:?} is not a version; write it as 3.6.4 or 3.6")))
}

impl FromStr for Minor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_version(text).map(|version| Self::from(&version))
    }
}

impl Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}", self.0, self.1))
    }
}

impl Serialize for Minor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Minor {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Which of etcd's two stores holds the data, in Kubernetes' words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    Etcd2,
    Etcd3,
}

impl Storage {
    /// What an etcd needs in order to have this store.
    pub fn feature(self) -> Feature {
        match self {
            Self::Etcd2 => Feature::V2Data,
            Self::Etcd3 => Feature::Db,
        }
    }
}

impl Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Etcd2 => "etcd2",
            Self::Etcd3 => "etcd3",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_people_type_them() {
        for (typed, meant) in [("3.6.4", "3.6.4"), (" v3.6.4\n", "3.6.4"), ("3.6", "3.6.0"), ("3.5.21-0", "3.5.21-0")] {
            assert_eq!(parse_version(typed).unwrap().to_string(), meant);
        }
        for typed in ["", "3", "latest", "3.6.4.1", "3,6"] {
            assert!(parse_version(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn hops_cross_the_major_version_both_ways() {
        assert_eq!(Minor(2, 3).hops_to(Minor(3, 1)), [(Minor(2, 3), Minor(3, 0)), (Minor(3, 0), Minor(3, 1))]);
        assert_eq!(Minor(3, 0).hops_to(Minor(2, 3)), [(Minor(3, 0), Minor(2, 3))]);
        assert_eq!(Minor(3, 5).hops_to(Minor(3, 5)), []);
    }

    #[test]
    fn a_feature_lasts_from_its_gain_to_its_loss() {
        assert!(Minor(3, 5).has(Feature::V2Data) && !Minor(3, 6).has(Feature::V2Data));
        assert_eq!(Feature::Learners.since(), Minor(3, 4));
    }
}
