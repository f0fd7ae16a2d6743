//! What a target cannot hold, and what one member of several may not do alone.

use super::{Blocker, Found, Goal, Step};
use crate::version::{Feature, Minor};

/// Data that the target would silently drop, or leave unprotected.
pub fn of_target(found: &Found, target: Minor, conversions: &[Step]) -> Vec<Blocker> {
    use Feature::*;
    let mut holds = found.holds.clone();
    // What its own version cannot enforce either is no worse off afterwards.
    holds.retain(|feature, _| found.version.has(*feature) || found.version > target);
    if conversions.contains(&Step::V3ToV2) {
        // That step checks users and roles against what v2 auth can express.
        holds.retain(|feature, _| !matches!(feature, EnforcedAuth | OpenEndedPermissions | PasswordlessUsers));
    }
    if conversions.contains(&Step::V2ToV3) && found.v2.auth_enabled {
        holds.insert(EnforcedAuth, String::new());
    }
    let blocker = |(feature, names): (Feature, String)| {
        let (what, remedy) = match feature {
            Learners => {
                (format!("has no learners, and would take these for voters: {names}"), "promote or remove them")
            }
            PasswordlessUsers => (format!("has no users without a password: {names}"), "delete them or give them one"),
            OpenEndedPermissions => (
                format!(
                    "grants nothing for a permission that runs to the end of the key space; roles with one: {names}"
                ),
                "grant bounded ranges instead",
            ),
            EnforcedAuth => ("does not enforce auth after a restart, so the data would be open".into(), "disable auth"),
            CorruptAlarm => (format!("ignores the CORRUPT alarm of {names}"), "find its cause and disarm it"),
            _ => (format!("has no db to keep these in: {names}"), "remove them"),
        };
        let hint = format!("{remedy} with the etcd that runs now, or choose {} or later", feature.since());
        Blocker::new(format!("etcd {target} {what}"), hint)
    };
    holds.into_iter().filter(|(feature, _)| !target.has(*feature)).map(blocker).collect()
}

pub fn of_one_member(found: &Found, goal: &Goal, conversions: &[Step]) -> Option<Blocker> {
    let (cluster, target) = (found.version, goal.minor());
    let convert = format!("stop all members and run `migrate cluster convert --target-version {}`", goal.version);
    let roll = format!("`migrate cluster apply` takes the running cluster to {target}");
    // A member that already runs the target must be able to start again.
    let arrived = found.recorded.as_ref().is_some_and(|recorded| recorded.minor() == target);
    let (what, hint) = if let Some(step) = conversions.first() {
        (format!("to {step} alone would make it differ from its peers"), convert)
    } else if target < cluster && target.next().is_some_and(|above| above.has(Feature::StorageVersion)) {
        (format!("its cluster is at {cluster}, which shuts out etcd {target}"), format!("{roll} by etcd's downgrade"))
    } else if target < cluster {
        (format!("its cluster is at {cluster}, which shuts out etcd {target}"), convert)
    } else if target != cluster && Some(target) != cluster.next() {
        (
            format!("it can be only one minor ahead of its cluster, which is at {cluster}"),
            format!("{roll}; or {convert}"),
        )
    } else if found.v3_auth_enabled && !cluster.shares_auth_with(target) && !arrived {
        let what = format!("with auth on, etcd {cluster} beside {target} would store the empty password for a new one");
        (what, format!("disable auth until all members are upgraded; or {convert}"))
    } else {
        return None;
    };
    Some(Blocker::new(format!("this is one member of several, and {what}"), hint))
}

/// Entries that a member must keep, since changing them would fork the log, and that the target cannot apply.
pub fn of_unapplied_entries(found: &Found, target: Minor) -> Option<Blocker> {
    let too_new = found.tail_version.is_some_and(|version| version > target);
    (too_new || found.tail_needs.iter().any(|feature| !target.has(*feature))).then(|| {
        Blocker::new(
            format!("the log ends in entries that this member must keep and that etcd {target} cannot apply"),
            "start the etcd that last ran here, let it catch up with its cluster, and stop it cleanly",
        )
    })
}
