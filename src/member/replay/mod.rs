//! Applies log entries as etcd does at boot (`EtcdServer.apply`): v2 requests and membership changes from the raft
//! snapshot on, v3 requests from the db's consistent index on. A request that fails changes nothing.

mod auth;
mod keys;
mod rows;
mod v2;
mod v3;

use std::collections::{BTreeMap, BTreeSet};

use super::load::{Replay, Start};
use super::log::Log;
use super::membership::{Membership, Peer};
use super::origin::{Drift, Origin};
use super::{Member, Raft};
use crate::error::Result;
use crate::format::raft::{ConfChangeKind, Entry, Id};
use crate::format::request::{Request, V3};
use crate::parallel;
use crate::version::{Feature, Minor};

pub(super) fn replay(start: Start, how: Replay) -> Result<Member> {
    let (snapshot, in_db) = (start.snapshot.index, start.db.consistent_index);
    let id = Id(start.log.metadata.member_id);
    let last = start.log.last_index().max(snapshot);

    // First only the membership, which decides how far the rest may go, and which keys the rest will need.
    let (membership, membership_index) = starting_membership(&start);
    let mut committed = start.log.state.commit.max(in_db).max(snapshot);
    let (mut truth, mut db_copy) = (membership.clone(), start.db.membership.clone());
    let mut log_needs = BTreeSet::new();
    let mut log_version = start.membership.as_ref().and_then(|membership| membership.version);
    let (mut interest, mut contested) = (keys::Interest::default(), None);
    each_request(&start.log, |entry, request| {
        log_needs.extend(request.needs());
        log_version = log_version.max(version_set_by(request));
        // A sole voter commits its whole log when it starts.
        if entry.index == committed + 1 && (how == Replay::WholeLog || truth.conf_state().voters == [id.0]) {
            committed += 1;
        }
        for (copy, applied) in [(&mut truth, membership_index), (&mut db_copy, in_db)] {
            if (applied + 1..=committed).contains(&entry.index) {
                change_membership(copy, request).ok_or_else(|| start.log.unreadable(entry))?;
            }
        }
        if let Request::V3(_, request) = request
            && how != Replay::Nothing
            && (in_db + 1..=committed).contains(&entry.index)
        {
            interest.add_request(request);
            contested = contested.or(v3::peers_might_differ(request, &start.db.backend).then_some(entry.index));
        }
        Ok(())
    })?;
    let sole = truth.members.keys().eq([&id]);

    let applied = match how {
        Replay::Nothing => in_db.max(snapshot),
        Replay::Safe if !sole => contested.map_or(committed, |index| index - 1),
        _ => committed,
    };
    let mut origin = Origin { sole, log_needs, log_version, snapshot_index: snapshot, ..Origin::new(&start.db, truth) };
    if start.db.bolt.is_some() {
        origin.db_drift = Drift::between(&db_copy, &origin.membership);
    }
    if let Some((store, raft)) = start.membership.as_ref().zip(start.snapshot.conf_state.as_ref())
        && origin.version.has(Feature::V2Membership)
    {
        let in_raft: BTreeSet<_> = raft.voters.iter().chain(&raft.learners).copied().map(Id).collect();
        origin.disputed = in_raft.symmetric_difference(&store.members.keys().copied().collect()).copied().collect();
    }
    origin.log_needs.extend(start.log.segments.iter().any(|(_, segment)| segment.padded).then_some(Feature::Db));
    origin.wal_bytes = start.log.segments.iter().map(|(_, segment)| segment.end).sum();

    let Start { snapshot: mark, v2, db, log, warnings, .. } = start;
    origin.warnings = warnings;
    let mut v3 = v3::Applier::new(db.backend, interest)?;
    let (mut membership, mut v2, mut tail) = (membership, v2::Applier::new(v2), Vec::new());
    each_request(&log, |entry, request| {
        if let Request::V3(header, request) = request
            && (in_db + 1..=applied).contains(&entry.index)
        {
            let version = membership.version.unwrap_or(origin.version);
            v3.apply(header, request, version).map_err(|error| error.within(format!("entry {}", entry.index)))?;
        }
        if entry.index > applied {
            origin.tail_needs.extend(request.needs());
            origin.tail_version = origin.tail_version.max(version_set_by(request));
            tail.push(entry.clone());
        } else if let Request::V2(request) = request
            && !request.is_cluster_entry()
        {
            // At each boot etcd replays all v2 entries by its own rules, and later requests rest on the result.
            v2.apply(request, origin.version)?;
        } else if entry.index > membership_index {
            v2.store.index += change_membership(&mut membership, request).expect("it was applied above");
        }
        Ok(())
    })?;
    origin.updates_directory_ttl = v2.updated_directory;

    let applied_term = if applied == mark.index { Some(mark.term) } else { log.term_of(applied) };
    let mut raft = Raft { state: log.state, applied, applied_term: applied_term.expect("the log is whole"), tail };
    raft.state.commit = committed;
    // An entry can reach the disk before the state that has its term.
    if raft.last().0 > raft.state.term {
        (raft.state.term, raft.state.vote) = (raft.last().0, 0);
    }
    assert_eq!(raft.last().1, last, "every entry is applied or kept");
    Ok(Member { id, cluster_id: Id(log.metadata.cluster_id), raft, membership, v2: v2.store, v3: v3.finish(), origin })
}

/// Visits the log's entries in order. They are parsed on all cores, and not kept parsed, which would take more memory.
fn each_request(log: &Log, mut visit: impl FnMut(&Entry, &Request) -> Result<()> + Send) -> Result<()> {
    let parts: Vec<_> = log.entries.chunks(1024).collect();
    let parse = |n: usize| Ok(parts[n].iter().map(|entry| (entry, Request::parse(entry))).collect::<Vec<_>>());
    parallel::in_order(parts.len(), parse, |parsed| {
        parsed
            .iter()
            .try_for_each(|(entry, request)| visit(entry, request.as_ref().ok_or_else(|| log.unreadable(entry))?))
    })
}

/// The copy of the membership that the data's own etcd believes, and the index that it is current at.
///
/// Who votes is taken from raft's own configuration: `member update` clears the learner flag in both stores, and a
/// promotion did not always reach the db.
fn starting_membership(start: &Start) -> (Membership, u64) {
    let (db, raft) = (&start.db, start.snapshot.conf_state.as_ref());
    if db.membership.version.is_none_or(|version| version.has(Feature::V2Membership)) {
        let mut membership = start.membership.clone().unwrap_or_default();
        for peer in membership.members.values_mut() {
            peer.learner |= raft.is_some_and(|raft| raft.learners.contains(&peer.id));
        }
        return (membership, start.snapshot.index);
    }
    // 3.6 lists members from the db, so a zombie is one that raft lacks.
    let mut membership = db.membership.clone();
    if let Some(raft) = raft.cloned().or((start.snapshot.index == 0).then(Default::default)) {
        let at_snapshot = |ids: Vec<u64>, learner| ids.into_iter().map(move |id| (id, learner));
        let mut is_learner: BTreeMap<_, _> =
            at_snapshot(raft.voters, false).chain(at_snapshot(raft.learners, true)).collect();
        for entry in start.log.entries.iter().filter(|entry| entry.index <= db.consistent_index) {
            if let Some(Request::ConfChange(change)) = Request::parse(entry) {
                match change.kind() {
                    ConfChangeKind::Add => _ = is_learner.insert(change.member_id, false),
                    ConfChangeKind::AddLearner => _ = is_learner.entry(change.member_id).or_insert(true),
                    ConfChangeKind::Remove | ConfChangeKind::Update => {}
                }
            }
        }
        membership.members.retain(|id, _| is_learner.contains_key(&id.0));
        membership.members.iter_mut().for_each(|(id, peer)| peer.learner = is_learner[&id.0]);
        membership.removed.retain(|id| !membership.members.contains_key(id));
    }
    (membership, db.consistent_index)
}

fn version_set_by(request: &Request) -> Option<Minor> {
    let version = match request {
        Request::V2(request) if request.is_cluster_entry() && request.path == b"/0/version" => &request.value,
        Request::V3(_, V3::ClusterVersion(request)) => request.version.as_bytes(),
        _ => return None,
    };
    str::from_utf8(version).ok()?.parse().ok()
}

/// Returns the number of writes to the v2 store that etcd makes for the request, or `None` if it is unreadable.
fn change_membership(membership: &mut Membership, request: &Request) -> Option<u64> {
    if let Some(version) = version_set_by(request) {
        membership.version = Some(version);
        return Some(1);
    }
    let published = match request {
        Request::ConfChange(change) => return membership.apply(change),
        Request::V2(request) if request.is_cluster_entry() => {
            let id = request.path.strip_circumfix(b"/0/members/", b"/attributes")?;
            let peer: Peer = serde_json::from_slice(&request.value).ok()?;
            membership.publish(Id::from_hex(id)?, &peer.name, &peer.client_urls)
        }
        Request::V3(_, V3::MemberAttributes(request)) => {
            let attributes = request.attributes.as_ref()?;
            membership.publish(Id(request.member_id), &attributes.name, &attributes.client_urls)
        }
        _ => false,
    };
    Some(published.into())
}
