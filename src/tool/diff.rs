//! How two members or snapshots differ, and whether one merely lags or the two have diverged.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use serde::Serialize;
use twox_hash::XxHash3_64;

use super::inspect::alarm_name;
use crate::error::Result;
use crate::format::record::{Rev, User};
use crate::format::v2;
use crate::member::{ByKey, History, Member, Row};
use crate::table::table;
use crate::text::{count, number, printable};

#[derive(Clone, Default)]
pub struct Options {
    /// Compares only the keys that begin with it, and nothing else.
    pub prefix: Option<Vec<u8>>,
    /// For a restored cluster, whose ids are new.
    pub ignore_members: bool,
    /// How many differences to name.
    pub limit: usize,
}

#[derive(Default, Serialize)]
pub struct Diff {
    pub revisions: [i64; 2],
    /// The first change that the two record differently, within the revisions that both hold.
    pub diverged: Option<Divergence>,
    /// `A` or `B`, if its history is the beginning of the other's.
    pub behind: Option<&'static str>,
    pub total: usize,
    pub differences: Vec<Difference>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Divergence {
    pub revision: i64,
    /// Whether it happened in history that has been compacted, at `revision` or before.
    pub or_earlier: bool,
    pub key: String,
}

/// Never holds a value or a password.
#[derive(Serialize)]
pub struct Difference {
    pub kind: &'static str,
    pub name: String,
    pub detail: String,
}

/// What is compared of a key. A v2 key has its indexes for revisions, and its expiry for a lease.
#[derive(Clone, Copy, PartialEq, Eq)]
struct State {
    value: u64,
    created: i64,
    modified: i64,
    version: i64,
    lease: i64,
}

impl State {
    fn of(row: &Row<'_>) -> Option<Self> {
        let kv = row.kv;
        (!row.tombstone).then(|| Self {
            value: XxHash3_64::oneshot(kv.value),
            created: kv.create_revision,
            modified: kv.mod_revision,
            version: kv.version,
            lease: kv.lease,
        })
    }

    fn compare(&self, other: &Self, lifetime: &str) -> String {
        let parts = [
            (self.value != other.value).then(|| "value".into()),
            (self.lease != other.lease).then(|| lifetime.into()),
            (self.modified != other.modified).then(|| format!("modified at {} and {}", self.modified, other.modified)),
            (self.created != other.created).then(|| format!("created at {} and {}", self.created, other.created)),
            (self.version != other.version).then(|| format!("version {} and {}", self.version, other.version)),
        ];
        parts.into_iter().flatten().collect::<Vec<String>>().join(", ")
    }
}

/// One side's v3 keys, in a few dozen bytes each.
struct Summary {
    keys: ByKey<KeySummary>,
    /// A hash of each row in the revisions that both sides hold.
    shared_rows: Vec<(Rev, u64)>,
}

#[derive(Default)]
struct KeySummary {
    now: Option<State>,
    /// The hash of its row at the oldest revision that both sides hold.
    at_start: Option<u64>,
}

impl Summary {
    fn of(history: &History, prefix: &[u8], (start, end): (i64, i64)) -> Result<Self> {
        let measure = |row: &Row<'_>| {
            (!row.is_marker() && row.kv.key.starts_with(prefix)).then(|| {
                let state = State::of(row);
                let fields = state.map_or([0; 5], |s| [s.value as i64, s.created, s.modified, s.version, s.lease]);
                let key = XxHash3_64::oneshot(row.kv.key);
                (row.rev, state, XxHash3_64::oneshot_with_seed(key, fields.map(i64::to_le_bytes).as_flattened()))
            })
        };
        let mut shared_rows = Vec::new();
        let keys = history.fold_by_key("comparing", measure, |key: &mut KeySummary, (rev, state, hash)| {
            key.now = state;
            if rev.main <= start {
                key.at_start = state.map(|_| hash);
            } else if rev.main <= end {
                shared_rows.push((rev, hash));
            }
        })?;
        Ok(Self { keys, shared_rows })
    }

    /// The keys that exist now, less those that `other` has alike.
    fn current_unlike<'a>(&'a self, other: &'a Self) -> BTreeMap<&'a [u8], State> {
        let unlike =
            self.keys.beside(&other.keys).filter(|(_, ours, theirs)| ours.now != theirs.and_then(|key| key.now));
        unlike.filter_map(|(key, summary, _)| Some((key, summary.now?))).collect()
    }
}

pub fn diff(a: &Member, b: &Member, options: &Options) -> Result<Diff> {
    let sides = [a, b];
    let revisions = sides.map(|member| member.v3.history.revision);
    let mut comparer = Comparer { diff: Diff { revisions, ..Diff::default() }, limit: options.limit };
    let prefix = options.prefix.as_deref().unwrap_or_default();
    let start = sides.iter().filter_map(|member| member.v3.history.compacted).max().unwrap_or(0);
    let end = revisions[0].min(revisions[1]);
    let v3 = [Summary::of(&a.v3.history, prefix, (start, end))?, Summary::of(&b.v3.history, prefix, (start, end))?];
    let v2 = sides.map(|member| v2_nodes(member, v2::KEYS, prefix));

    let converted =
        matches!(sides.map(Member::stores_in_use), [(true, false), (false, true)] | [(false, true), (true, false)]);
    if converted {
        let values = [0, 1].map(|side| {
            let files = v2[side].iter().filter(|(_, state)| state.version > 0).map(|(key, state)| (&key[..], *state));
            files.chain(v3[side].current_unlike(&v3[1 - side])).map(|(key, state)| (key, state.value)).collect()
        });
        comparer.maps("key", &values, printable, |_, _| "value".into());
        comparer
            .diff
            .notes
            .push("v2 keys were compared with v3 keys, by value; leases and auth were not compared".into());
    } else {
        comparer.maps("key", &[v3[0].current_unlike(&v3[1]), v3[1].current_unlike(&v3[0])], printable, |a, b| {
            a.compare(b, "lease")
        });
        comparer.maps("v2 key", &v2, printable, |a, b| a.compare(b, "expiry"));
        if start > end {
            comparer
                .diff
                .notes
                .push("one was compacted beyond the other's revision, so their histories were not compared".into());
        } else {
            comparer.diff.diverged = divergence(sides, &v3, start)?;
            let in_step = comparer.diff.diverged.is_none() && revisions[0] != revisions[1];
            comparer.diff.behind = in_step.then_some(if revisions[0] < revisions[1] { "A" } else { "B" });
        }
    }
    if options.prefix.is_none() && !converted {
        comparer.leases_and_auth(sides);
    }
    if options.prefix.is_none() && !options.ignore_members {
        comparer.members(sides);
    }
    for (name, member) in ["A", "B"].into_iter().zip(sides) {
        comparer.diff.notes.extend(super::unapplied_tail(member).map(|tail| format!("in {name}, {tail}")));
    }
    Ok(comparer.diff)
}

/// A directory has version 0 and a file version 1.
fn v2_nodes(member: &Member, top: &[u8], prefix: &[u8]) -> BTreeMap<Vec<u8>, State> {
    let mut nodes = BTreeMap::new();
    let mut add = |path: &[u8], node: &v2::Node| {
        let state = State {
            value: node.value().map_or(0, XxHash3_64::oneshot),
            created: node.created as i64,
            modified: node.modified as i64,
            version: node.value().is_some().into(),
            lease: node.expires.map_or(0, |time| time.as_microsecond()),
        };
        nodes.extend(path.starts_with(prefix).then(|| (path.to_vec(), state)));
    };
    member.v2.root.get(&[top]).inspect(|top| top.walk(&mut add));
    nodes
}

fn divergence(sides: [&Member; 2], summaries: &[Summary; 2], start: i64) -> Result<Option<Divergence>> {
    let [a, b] = summaries;
    let both_ways = a.keys.beside(&b.keys).chain(b.keys.beside(&a.keys));
    let unequal = both_ways.filter(|(_, ours, theirs)| ours.at_start != theirs.and_then(|key| key.at_start));
    if let Some(key) = unequal.map(|(key, ..)| key).min() {
        return Ok(Some(Divergence { revision: start, or_earlier: true, key: printable(key) }));
    }
    let same = a.shared_rows.iter().zip(&b.shared_rows).take_while(|(a, b)| a == b).count();
    let next = [0, 1].into_iter().filter_map(|side| Some((summaries[side].shared_rows.get(same)?.0, side)));
    let Some((rev, side)) = next.min() else { return Ok(None) };
    let mut key = String::new();
    sides[side].v3.history.for_each("finding the key", |row| {
        if row.rev == rev {
            key = printable(row.kv.key);
        }
        Ok(())
    })?;
    Ok(Some(Divergence { revision: rev.main, or_earlier: false, key }))
}

struct Comparer {
    diff: Diff,
    limit: usize,
}

impl Comparer {
    fn maps<K: Ord + Clone, V: PartialEq>(
        &mut self,
        kind: &'static str,
        [a, b]: &[BTreeMap<K, V>; 2],
        name: impl Fn(K) -> String,
        detail: impl Fn(&V, &V) -> String,
    ) {
        let unequal: BTreeSet<_> = a.keys().chain(b.keys()).filter(|key| a.get(key) != b.get(key)).collect();
        self.diff.total += unequal.len();
        for key in unequal.into_iter().take(self.limit.saturating_sub(self.diff.differences.len())) {
            let detail = match (a.get(key), b.get(key)) {
                (Some(a), Some(b)) => detail(a, b),
                (Some(_), None) => "only in A".into(),
                (None, _) => "only in B".into(),
            };
            self.diff.differences.push(Difference { kind, name: name(key.clone()), detail });
        }
    }

    fn leases_and_auth(&mut self, sides: [&Member; 2]) {
        // Each member checkpoints the time that is left on its own.
        let leases = sides.map(|member| member.v3.leases.values().map(|lease| (lease.id, lease.ttl)).collect());
        self.maps("lease", &leases, |id| format!("{id:x}"), |a, b| format!("TTL {a}s and {b}s"));

        let auth = sides.map(|member| &member.v3.auth);
        let enabled = auth.map(|auth| BTreeMap::from([("enabled", auth.enabled)]));
        self.maps("auth", &enabled, String::from, |a, b| format!("{a} and {b}"));
        // Up to 3.4 each member salts a password itself, so unequal hashes count only after unequal changes.
        let same_changes = auth[0].revision == auth[1].revision;
        let comparable = |user: &User| {
            let password = if same_changes { Vec::new() } else { user.password.clone() };
            (user.roles.clone(), user.is_passwordless(), password)
        };
        let users = auth.map(|auth| auth.users.iter().map(|(name, user)| (name, comparable(user))).collect());
        self.maps("user", &users, printable, |a, b| if a.0 == b.0 { "password hash" } else { "roles" }.into());
        let resalted =
            |(name, user): &(&Vec<u8>, &User)| auth[1].users.get(*name).is_some_and(|b| b.password != user.password);
        if same_changes && let users @ 1.. = auth[0].users.iter().filter(resalted).count() {
            let users = count(users, "user");
            self.diff
                .notes
                .push(format!("the password hashes of {users} differ, as is normal for those set up to etcd 3.4"));
        }
        let roles = auth.map(|auth| auth.roles.iter().map(|(name, role)| (name, &role.permissions)).collect());
        self.maps("role", &roles, printable, |_, _| "permissions".into());
        self.maps("v2 auth", &sides.map(|member| v2_nodes(member, v2::AUTH, b"")), printable, |a, b| {
            a.compare(b, "expiry")
        });

        let alarms = sides.map(|member| member.v3.alarms.iter().map(|alarm| (alarm, ())).collect());
        self.maps("alarm", &alarms, alarm_name, |(), ()| String::new());
    }

    fn members(&mut self, sides: [&Member; 2]) {
        // A snapshot records no cluster id.
        if sides.iter().all(|member| member.cluster_id.0 != 0) {
            let ids = sides.map(|member| BTreeMap::from([("id", member.cluster_id)]));
            self.maps("cluster", &ids, String::from, |a, b| format!("{a} and {b}"));
        }
        // Names and client URLs are what each member announces as it starts; old etcds leave them out of the db.
        let members = sides.map(|member| {
            member.membership.members.iter().map(|(id, peer)| (id, (peer.learner, &peer.peer_urls))).collect()
        });
        let detail = |a: &(bool, _), b: &(bool, _)| if a.0 == b.0 { "peer URLs" } else { "voter and learner" }.into();
        self.maps("member", &members, ToString::to_string, detail);
    }
}

impl Diff {
    pub fn differs(&self) -> bool {
        self.total > 0 || self.diverged.is_some()
    }
}

impl Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = self.revisions;
        if !self.differences.is_empty() {
            let row = |d: &Difference| vec![d.kind.into(), d.name.clone(), d.detail.clone()];
            writeln!(f, "{}", table(&["KIND", "NAME", "DIFFERENCE"], 0..0, self.differences.iter().map(row)))?;
        }
        if let more @ 1.. = self.total - self.differences.len() {
            writeln!(f, "and {} more; --limit shows them", number(more))?;
        }
        let total = if self.total == 0 { "No differences".into() } else { count(self.total, "difference") };
        writeln!(f, "{total}; A is at revision {a} and B at {b}.")?;
        if let Some(Divergence { revision, or_earlier, key }) = &self.diverged {
            writeln!(
                f,
                "They diverged at revision {revision}{}, in {key}.",
                if *or_earlier { " or earlier" } else { "" }
            )?;
        }
        if let Some(side) = self.behind {
            writeln!(f, "They have not diverged: {side} is {} behind.", count(a.abs_diff(b), "revision"))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "Note: {note}."))
    }
}
