//! Moves the v3 store's current keys, leases, users and roles to the v2 store.

use std::collections::BTreeMap;

use base64::Engine;
use jiff::{SignedDuration, Timestamp};

use super::v2_auth;
use crate::encryption::is_encrypted;
use crate::error::{Error, Result};
use crate::format::record::{AlarmKind, KeyValue, Lease};
use crate::format::v2::{Content, KEYS, MAX_DEPTH, Node, elements};
use crate::member::{Backend, Member};
use crate::text::{count, printable, sample};

/// Kubernetes' note of its last compaction, which means nothing without revisions.
const COMPACTION_KEY: &[u8] = b"compact_rev_key";
const KUBERNETES_PROTOBUF: &[u8] = b"k8s\0";

pub fn convert(member: &mut Member, now: Timestamp) -> Result<Vec<String>> {
    let Member { v2, v3, .. } = member;
    if v3.has_alarm(AlarmKind::Corrupt) {
        return Err(Error::refused("a CORRUPT alarm is raised, and the v2 store would serve the data regardless")
            .hint("find its cause and disarm it with the etcd that runs now"));
    }
    let auth_note = v2_auth::from_v3(&v3.auth, v2)?;
    let (mut keys, mut encoded, mut leased) = (0_u64, 0_u64, 0_u64);
    let mut unfit = BTreeMap::<&str, Vec<String>>::new();
    let live = v3.history.live_at(v3.history.revision, |key| key != COMPACTION_KEY)?;
    live.for_each("converting to v2", |row| {
        let seconds = v3.leases.get(&row.kv.lease).map(|lease| lease.seconds_left().clamp(1, Lease::MAX_TTL));
        match insert(&mut v2.root, &row.kv, seconds.map(|seconds| now + SignedDuration::from_secs(seconds))) {
            Ok(()) => keys += 1,
            Err(why) => unfit.entry(why).or_default().push(printable(row.kv.key)),
        }
        encoded += u64::from(row.kv.value.starts_with(KUBERNETES_PROTOBUF));
        leased += u64::from(seconds.is_some());
        Ok(())
    })?;
    if !unfit.is_empty() {
        let total = count(unfit.values().map(Vec::len).sum::<usize>(), "key");
        let error = Error::refused(format!("the v2 store cannot hold {total}"))
            .hint("delete or rename them with the etcd that runs now; `migrate encryption rewrite` decrypts values");
        return Err(unfit.into_iter().fold(error, |error, (why, keys)| error.note(format!("{why}: {}", sample(keys)))));
    }

    let mut notes = vec![format!("{} converted; history and leases without keys are left out", count(keys, "key"))];
    notes.extend((leased > 0).then(|| format!("{} given a TTL in place of a lease", count(leased, "key"))));
    notes.extend((encoded > 0).then(|| format!("{} encoded as base64", count(encoded, "Kubernetes protobuf value"))));
    notes.extend(v3.has_alarm(AlarmKind::NoSpace).then(|| "the NOSPACE alarm ends with the db's data".into()));
    notes.extend(auth_note);
    v2.index = v2.index.max(v3.history.revision as u64);
    *v3 = Backend { foreign: std::mem::take(&mut v3.foreign), ..Backend::default() };
    Ok(notes)
}

/// The error says why the key does not fit.
fn insert(root: &mut Node, kv: &KeyValue<'_>, expires: Option<Timestamp>) -> Result<(), &'static str> {
    let path = elements(kv.key);
    let is_path = kv.key.strip_prefix(b"/").is_some_and(|rest| rest == path.join(&b'/'));
    let (name, parent) = (path.split_last().filter(|_| is_path && str::from_utf8(kv.key).is_ok()))
        .ok_or("not a clean UTF-8 path such as /a/b")?;
    if path.len() > MAX_DEPTH {
        return Err("too many levels");
    }
    let value = match kv.value {
        value if value.starts_with(KUBERNETES_PROTOBUF) => base64::prelude::BASE64_STANDARD.encode(value).into(),
        value if is_encrypted(value) => return Err("encrypted, which no API server on etcd2 reads"),
        value => str::from_utf8(value).map_err(|_| "the value is not UTF-8")?.into(),
    };
    let (created, modified) = (kv.create_revision as u64, kv.mod_revision as u64);
    const IN_THE_WAY: &str = "its name, or its parent's, would be both a key and a directory";
    let siblings = root.make_dirs(&[&[KEYS], parent].concat(), created).ok_or(IN_THE_WAY)?;
    match siblings.get(*name).map(|there| &there.content) {
        Some(Content::File(there)) if *there != value => return Err("the v2 store has it with another value"),
        Some(Content::Dir(children)) if !children.is_empty() => return Err(IN_THE_WAY),
        _ => siblings.insert(name.to_vec(), Node { created, modified, expires, content: Content::File(value) }),
    };
    Ok(())
}
