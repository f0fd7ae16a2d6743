//! Which etcd takes which flag. Checked against `etcdmain/config.go` and `embed/config.go` of every release.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::version::{Minor, parse_version};

/// A version of etcd. Flags were also added in patch releases, so the patch counts; without one, the newest does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release {
    pub minor: Minor,
    pub patch: Option<u64>,
}

impl From<Minor> for Release {
    fn from(minor: Minor) -> Self {
        Self { minor, patch: None }
    }
}

impl From<&semver::Version> for Release {
    fn from(version: &semver::Version) -> Self {
        Self { minor: version.into(), patch: Some(version.patch) }
    }
}

impl FromStr for Release {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let version = parse_version(text)?;
        Ok(if text.matches('.').count() > 1 { Self::from(&version) } else { Minor::from(&version).into() })
    }
}

impl Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.minor)?;
        self.patch.map_or(Ok(()), |patch| write!(f, ".{patch}"))
    }
}

/// The first release that has something, and then each later minor that got it only with a patch.
pub type Since = &'static [(u64, u64, u64)];

impl Release {
    pub(super) fn reaches(self, since: Since) -> bool {
        let early_patch =
            |&(major, minor, patch)| Minor(major, minor) == self.minor && self.patch.is_some_and(|p| p < patch);
        self.minor >= Minor(since[0].0, since[0].1) && !since.iter().any(early_patch)
    }

    pub(super) fn takes(self, name: &str) -> bool {
        group_of(name).is_some_and(|(since, removed, _)| self.reaches(since) && removed.is_none_or(|m| self.minor < m))
    }
}

/// When some flags came, the minor that removed them, and their names.
type Group = (Since, Option<Minor>, &'static str);

const KEPT: Option<Minor> = None;

const fn until(major: u64, minor: u64) -> Option<Minor> {
    Some(Minor(major, minor))
}

#[rustfmt::skip]
const FLAGS: &[Group] = &[
    (&[(2, 2, 0)], KEPT, "advertise-client-urls cert-file client-cert-auth cors data-dir discovery-fallback \
        discovery-srv election-timeout force-new-cluster heartbeat-interval initial-advertise-peer-urls \
        initial-cluster initial-cluster-state initial-cluster-token key-file listen-client-urls listen-peer-urls \
        max-snapshots max-wals name peer-cert-file peer-client-cert-auth peer-key-file peer-trusted-ca-file \
        snapshot-count trusted-ca-file version wal-dir"),
    // Accepted and ignored.
    (&[(2, 2, 0)], KEPT, "cluster-active-size cluster-remove-delay cluster-sync-interval config force \
        max-result-buffer max-retry-attempts peer-election-timeout peer-heartbeat-interval retry-interval snapshot v vv"),
    (&[(2, 2, 0)], until(3, 0), "addr bind-addr experimental-gRPC-addr experimental-v3demo peer-addr peer-bind-addr"),
    (&[(2, 2, 0)], until(3, 4), "ca-file peer-ca-file"),
    (&[(2, 2, 0)], until(3, 5), "debug log-package-levels"),
    (&[(2, 2, 0)], until(3, 6), "proxy proxy-dial-timeout proxy-failure-wait proxy-read-timeout \
        proxy-refresh-interval proxy-write-timeout"),
    (&[(2, 2, 0)], until(3, 7), "discovery discovery-proxy"),
    (&[(2, 3, 0)], KEPT, "enable-pprof strict-reconfig-check"),
    (&[(2, 3, 0)], until(3, 0), "experimental-auto-compaction-retention"),
    (&[(3, 0, 0)], KEPT, "auto-compaction-retention auto-tls config-file peer-auto-tls quota-backend-bytes"),
    (&[(3, 1, 0)], KEPT, "metrics"),
    (&[(3, 1, 0)], until(3, 5), "log-output"),
    (&[(3, 1, 14), (3, 2, 19), (3, 3, 4)], KEPT, "initial-election-tick-advance"),
    (&[(3, 2, 0)], KEPT, "auth-token"),
    (&[(3, 2, 0)], until(3, 6), "enable-v2"),
    (&[(3, 2, 10)], KEPT, "grpc-keepalive-interval grpc-keepalive-min-time grpc-keepalive-timeout max-request-bytes"),
    (&[(3, 2, 22), (3, 3, 7)], KEPT, "cipher-suites"),
    (&[(3, 2, 28), (3, 3, 16)], until(3, 7), "experimental-peer-skip-client-san-verification"),
    (&[(3, 3, 0)], KEPT, "auto-compaction-mode client-crl-file listen-metrics-urls max-txn-ops peer-cert-allowed-cn \
        peer-crl-file"),
    (&[(3, 3, 0)], until(3, 6), "experimental-enable-v2v3"),
    (&[(3, 3, 0)], until(3, 7), "experimental-corrupt-check-time experimental-initial-corrupt-check"),
    (&[(3, 3, 23), (3, 4, 10)], KEPT, "auth-token-ttl"),
    (&[(3, 4, 0)], KEPT, "backend-batch-interval backend-batch-limit bcrypt-cost client-cert-allowed-hostname \
        discovery-srv-name enable-grpc-gateway host-whitelist log-level log-outputs logger \
        peer-cert-allowed-hostname pre-vote"),
    (&[(3, 4, 0)], until(3, 5), "experimental-backend-bbolt-freelist-type"),
    (&[(3, 4, 0)], until(3, 7), "experimental-compaction-batch-limit experimental-enable-lease-checkpoint"),
    (&[(3, 4, 10)], KEPT, "unsafe-no-fsync"),
    (&[(3, 4, 11)], until(3, 7), "experimental-watch-progress-notify-interval"),
    (&[(3, 4, 16)], until(3, 7), "experimental-warning-apply-duration"),
    (&[(3, 4, 20), (3, 5, 2)], until(3, 7), "experimental-enable-lease-checkpoint-persist"),
    (&[(3, 4, 20), (3, 5, 5)], KEPT, "max-concurrent-streams"),
    (&[(3, 4, 25), (3, 5, 8)], KEPT, "listen-client-http-urls tls-max-version tls-min-version"),
    (&[(3, 4, 31)], until(3, 5), "next-cluster-version-compatible"),
    (&[(3, 5, 0)], KEPT, "backend-bbolt-freelist-type client-cert-file client-key-file enable-log-rotation \
        log-rotation-config-json peer-client-cert-file peer-client-key-file raft-read-timeout raft-write-timeout \
        self-signed-cert-validity socket-reuse-address socket-reuse-port v2-deprecation"),
    (&[(3, 5, 0)], until(3, 7), "experimental-bootstrap-defrag-threshold-megabytes \
        experimental-distributed-tracing-address experimental-distributed-tracing-instance-id \
        experimental-distributed-tracing-service-name experimental-downgrade-check-time \
        experimental-enable-distributed-tracing experimental-memory-mlock experimental-txn-mode-write-with-shared-buffer"),
    (&[(3, 5, 5)], until(3, 7), "experimental-compact-hash-check-enabled experimental-compact-hash-check-time"),
    (&[(3, 5, 11)], until(3, 7), "experimental-distributed-tracing-sampling-rate"),
    (&[(3, 5, 14)], until(3, 7), "experimental-snapshot-catchup-entries experimental-stop-grpc-service-on-defrag"),
    (&[(3, 5, 16)], until(3, 7), "experimental-compaction-sleep-interval"),
    (&[(3, 6, 0)], KEPT, "bootstrap-defrag-threshold-megabytes compact-hash-check-time compaction-batch-limit \
        compaction-sleep-interval corrupt-check-time discovery-cacert discovery-cert discovery-dial-timeout \
        discovery-endpoints discovery-insecure-skip-tls-verify discovery-insecure-transport discovery-keepalive-time \
        discovery-keepalive-timeout discovery-key discovery-password discovery-request-timeout discovery-token \
        discovery-user distributed-tracing-address distributed-tracing-instance-id distributed-tracing-sampling-rate \
        distributed-tracing-service-name downgrade-check-time enable-distributed-tracing feature-gates log-format \
        max-learners memory-mlock peer-skip-client-san-verification snapshot-catchup-entries warning-apply-duration \
        warning-unary-request-duration watch-progress-notify-interval"),
    (&[(3, 6, 0)], until(3, 7), "experimental-warning-unary-request-duration"),
];

/// Keys of the configuration file that no flag stands for.
#[rustfmt::skip]
const FILE_KEYS: &[Group] = &[
    (&[(3, 5, 10)], KEPT, "socket-options"),
    (&[(3, 5, 14)], KEPT, "client-transport-security.allowed-cn client-transport-security.allowed-hostname \
        peer-transport-security.allowed-cn peer-transport-security.allowed-hostname"),
    (&[(3, 6, 0)], KEPT, "discovery-config peer-transport-security.skip-client-san-verification"),
];

/// Flags that need no value, so that the next word is not theirs.
const SWITCHES: &str = "auto-tls client-cert-auth debug discovery-insecure-skip-tls-verify \
    discovery-insecure-transport enable-distributed-tracing enable-grpc-gateway enable-log-rotation enable-pprof \
    enable-v2 experimental-compact-hash-check-enabled experimental-enable-distributed-tracing \
    experimental-enable-lease-checkpoint experimental-enable-lease-checkpoint-persist \
    experimental-initial-corrupt-check experimental-memory-mlock experimental-peer-skip-client-san-verification \
    experimental-stop-grpc-service-on-defrag experimental-txn-mode-write-with-shared-buffer experimental-v3demo \
    force-new-cluster initial-election-tick-advance memory-mlock next-cluster-version-compatible peer-auto-tls \
    peer-client-cert-auth peer-skip-client-san-verification pre-vote socket-reuse-address socket-reuse-port \
    strict-reconfig-check unsafe-no-fsync version";

/// Each feature gate, its first minor, and the flag that did its job before.
pub const GATES: &[(&str, Minor, Option<&str>)] = &[
    ("CompactHashCheck", Minor(3, 6), Some("experimental-compact-hash-check-enabled")),
    ("InitialCorruptCheck", Minor(3, 6), Some("experimental-initial-corrupt-check")),
    ("LeaseCheckpoint", Minor(3, 6), Some("experimental-enable-lease-checkpoint")),
    ("LeaseCheckpointPersist", Minor(3, 6), Some("experimental-enable-lease-checkpoint-persist")),
    ("SetMemberLocalAddr", Minor(3, 6), None),
    ("StopGRPCServiceOnDefrag", Minor(3, 6), Some("experimental-stop-grpc-service-on-defrag")),
    ("TxnModeWriteWithSharedBuffer", Minor(3, 6), Some("experimental-txn-mode-write-with-shared-buffer")),
    ("FastLeaseKeepAlive", Minor(3, 7), None),
    ("PriorityRequest", Minor(3, 7), None),
];

fn group_of(name: &str) -> Option<&'static Group> {
    FLAGS.iter().chain(FILE_KEYS).find(|(.., names)| names.split(' ').any(|known| known == name))
}

pub fn is_known(name: &str) -> bool {
    group_of(name).is_some()
}

pub fn is_switch(name: &str) -> bool {
    SWITCHES.split(' ').any(|switch| switch == name)
}

/// Every flag that some etcd takes, with whether `release` does.
pub fn known_flags(release: Release) -> impl Iterator<Item = (&'static str, bool)> {
    FLAGS.iter().flat_map(|(.., names)| names.split(' ')).map(move |name| (name, release.takes(name)))
}
