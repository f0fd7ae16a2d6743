//! Sums a member up for the planner.

use std::fmt::Display;

use super::v2_auth;
use crate::error::Result;
use crate::format::raft::Id;
use crate::format::record::AlarmKind;
use crate::format::v2::{KEYS, elements};
use crate::kubernetes::resource::DataPrefix;
use crate::member::{Member, VersionFile};
use crate::plan::{Found, Scope, V2Data};
use crate::text::{printable, sample};
use crate::version::Feature;

fn named<T: Display>(items: impl IntoIterator<Item = T>) -> Option<String> {
    Some(sample(items)).filter(|names| !names.is_empty())
}

pub fn survey(member: &Member, scope: Scope, recorded: Option<VersionFile>, prefix: &DataPrefix) -> Result<Found> {
    use Feature::*;
    let (origin, v3) = (&member.origin, &member.v3);
    let version = match &recorded {
        Some(recorded) if !origin.version_decided => origin.version.max(recorded.minor()),
        _ => origin.version,
    };

    let learners = origin.membership.members.iter().filter(|(_, peer)| peer.learner).map(|(id, _)| id);
    let passwordless = v3.auth.users.values().filter(|user| user.is_passwordless()).map(|user| printable(&user.name));
    let open_ended = v3.auth.roles.values().filter(|role| role.permissions.iter().any(|p| p.range().limit().is_none()));
    let corrupt = v3.alarms.iter().filter(|alarm| alarm.kind() == AlarmKind::Corrupt).map(|alarm| Id(alarm.member_id));
    let holds = [
        (Learners, named(learners)),
        (PasswordlessUsers, named(passwordless)),
        (OpenEndedPermissions, named(open_ended.map(|role| printable(&role.name)))),
        (EnforcedAuth, v3.auth.enabled.then(String::new)),
        (CorruptAlarm, named(corrupt)),
        (Db, named(v3.foreign.keys().map(|bucket| format!("entries of bucket {}", printable(bucket))))),
    ];

    let db = origin.db.as_ref();
    let when = |condition: bool, feature| condition.then_some(feature);
    let needs = [
        when(db.is_some(), Db),
        when(db.is_some_and(|db| !db.meta.stores_freelist()), OptionalFreelist),
        when(db.is_some_and(|db| db.path.to_string_lossy().ends_with(".snap.db")), SnapDbSwap),
    ];
    let forbids = [
        when(origin.consistent_index < origin.snapshot_index, SnapDbSwap),
        when(!origin.db_has_term, StorageVersion),
        when(origin.updates_directory_ttl, RejectsDirectoryTtlUpdate),
    ];
    let v3_in_use = member.stores_in_use().1;
    Ok(Found {
        version: version.supported()?,
        scope,
        recorded: recorded.filter(|recorded| recorded.fits(version)),
        v2: v2_data(member, prefix, v3_in_use)?,
        v3_in_use,
        v3_auth_enabled: v3.auth.enabled,
        holds: holds.into_iter().filter_map(|(feature, names)| Some((feature, names?))).collect(),
        drift: origin.db_drift.clone(),
        downgrade: v3.downgrade,
        files_need: origin.log_needs.iter().copied().chain(needs.into_iter().flatten()).collect(),
        files_version: origin.log_version.max(origin.storage_version),
        files_forbid: forbids.into_iter().flatten().collect(),
        tail_needs: origin.tail_needs.clone(),
        tail_version: origin.tail_version.max(member.membership.version.filter(|_| !member.raft.tail.is_empty())),
    })
}

fn v2_data(member: &Member, prefix: &DataPrefix, v3_in_use: bool) -> Result<V2Data> {
    let mut data = V2Data { accounts: v2_auth::accounts(&member.v2), ..V2Data::default() };
    data.auth_enabled = v2_auth::is_enabled(&member.v2);
    let mut outside = Vec::new();
    member.v2.walk_keys(|path, node| {
        let is_key = node.value().is_some();
        *(if is_key { &mut data.keys } else { &mut data.directories }) += 1;
        outside.extend((is_key && v3_in_use && !path.starts_with(prefix.as_str().as_bytes())).then(|| printable(path)));
    });
    data.outside_prefix = named(outside);
    if v3_in_use && data.keys > 0 {
        data.clashes = named(clashes(member)?);
    }
    Ok(data)
}

/// The keys that the two stores both have, with different values.
pub fn clashes(member: &Member) -> Result<Vec<String>> {
    let in_v2 = |key: &[u8]| {
        let path = elements(key);
        let value = member.v2.root.get(&[KEYS])?.get(&path)?.value()?;
        (key.strip_prefix(b"/")? == path.join(&b'/')).then_some(value)
    };
    let history = &member.v3.history;
    let mut keys = Vec::new();
    history.live_at(history.revision, |key| in_v2(key).is_some())?.for_each("comparing the two stores", |row| {
        keys.extend((in_v2(row.kv.key) != Some(row.kv.value)).then(|| printable(row.kv.key)));
        Ok(())
    })?;
    keys.sort();
    Ok(keys)
}
