//! Which store the data ends up in, and the conversions that get it there.

use super::{Blocker, Found, Goal, Step, V2Choice};
use crate::format::record::Lease;
use crate::text::count;
use crate::version::Feature;
use crate::version::Storage::{self, Etcd2, Etcd3};

pub fn decide(found: &Found, goal: &Goal) -> Result<(Storage, Vec<Step>), Blocker> {
    let (target, v2) = (goal.minor(), &found.v2);
    // Empty directories are all that is left of v2 keys that were deleted.
    let counts = match (!v2.is_empty(), found.v3_in_use) {
        (false, false) => return Ok((goal.for_empty_stores(found.recorded.as_ref()).storage, Vec::new())),
        (true, false) => Some(Etcd2),
        (_, true) if v2.keys + v2.accounts == 0 => Some(Etcd3),
        _ => found.recorded.as_ref().map(|recorded| recorded.storage),
    };
    let implied = match goal.v2_data {
        Some(V2Choice::Keep) => counts.or(Some(Etcd3)),
        Some(_) if !v2.is_empty() => Some(Etcd3),
        _ => counts,
    };
    let storage = goal.storage.or(implied).ok_or_else(|| both_stores(found, goal))?;
    if !target.has(storage.feature()) {
        let other = if storage == Etcd2 { Etcd3 } else { Etcd2 };
        let reason = format!("the data is in {storage} storage, which etcd {target} does not have");
        return Err(Blocker::new(reason, format!("pass --target-storage {other} to convert it")));
    }

    // Where version.txt says etcd3, what Kubernetes left in the v2 store is a stale copy. Anyone else's is not.
    let stale = counts == Some(Etcd3) && v2.outside_prefix.is_none() && v2.accounts == 0;
    let choice = match (goal.v2_data, storage, counts) {
        _ if v2.is_empty() => V2Choice::Keep,
        // The v2 store already holds what counts, as it does when this very command has run before.
        (Some(V2Choice::Drop), Etcd2, Some(Etcd2)) if !found.v3_in_use => V2Choice::Keep,
        (Some(V2Choice::Drop), Etcd2, Some(Etcd2)) => {
            let reason = "--v2-data drop would delete the data that version.txt says counts";
            return Err(Blocker::new(
                reason,
                "leave out --v2-data; if the v3 data is to replace it, delete version.txt",
            ));
        }
        (Some(choice), ..) => choice,
        (None, Etcd2, Some(Etcd2)) => V2Choice::Keep,
        (None, Etcd3, Some(Etcd2)) if v2.clashes.is_none() => V2Choice::Convert,
        (None, Etcd3, Some(Etcd3)) if target.has(Feature::V2Data) => V2Choice::Keep,
        (None, ..) if stale => V2Choice::Drop,
        _ => return Err(both_stores(found, goal)),
    };
    let mut steps = match choice {
        V2Choice::Keep if !v2.is_empty() && !target.has(Feature::V2Data) => {
            let reason = format!("etcd {target} cannot keep the v2 store's {}", count(v2.keys, "key"));
            return Err(Blocker::new(reason, "pass --v2-data convert or --v2-data drop"));
        }
        V2Choice::Drop if !found.v3_in_use => {
            let reason = "--v2-data drop would leave nothing: all the data is in the v2 store";
            return Err(Blocker::new(reason, "pass --v2-data convert"));
        }
        V2Choice::Keep => vec![],
        V2Choice::Drop => vec![Step::DropV2 { keys: v2.keys, accounts: v2.accounts }],
        V2Choice::Convert => {
            let seconds = goal.lease_duration.as_secs().clamp(1, Lease::MAX_TTL as u64) as i64;
            vec![Step::V2ToV3, Step::AttachLease { directory: goal.ttl_directory.as_str().into(), seconds }]
        }
    };
    let v3_counts = counts == Some(Etcd3) || choice == V2Choice::Drop;
    if storage == Etcd2 && found.v3_in_use && (v3_counts || !target.has(Feature::Db)) {
        steps.push(Step::V3ToV2);
    }
    Ok((storage, steps))
}

fn both_stores(found: &Found, goal: &Goal) -> Blocker {
    let v2 = &found.v2;
    let mut reason = format!("the v3 store holds data, and so does the v2 store ({})", count(v2.keys, "key"));
    reason += &match (&found.recorded, &v2.outside_prefix) {
        (None, _) => "; no version.txt says which counts".into(),
        (Some(_), Some(keys)) => format!("; version.txt speaks only for {}, not for {keys}", goal.data_prefix),
        (Some(_), None) if v2.accounts > 0 => ", with users or roles".into(),
        (Some(_), None) => String::new(),
    };
    reason += &v2.clashes.as_ref().map_or_default(|keys| format!("; in both, with different values: {keys}"));

    let to_v2 = goal.storage == Some(Etcd2) || !goal.minor().has(Feature::Db);
    let choices = [
        (!to_v2, "convert (v2 keys become the newest revision in the v3 store)"),
        (goal.minor().has(Feature::V2Data), "keep (they stay in the v2 store)"),
        (true, "drop (they are deleted)"),
    ];
    let choices: Vec<_> = choices.iter().filter(|(possible, _)| *possible).map(|(_, choice)| *choice).collect();
    Blocker::new(reason, format!("pass --v2-data {}", choices.join(" or ")))
}
