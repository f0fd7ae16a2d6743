//! Requests to the db (`etcdserver/apply`, `etcdserver/txn`, `lease/lessor.go`).

use super::auth::{self, Caller};
use super::keys::{Interest, Keys};
use crate::error::{Error, Result};
use crate::format::record::{Access, Alarm, AlarmKind, KeyRange, Lease};
use crate::format::request::{AlarmAction, Delete, Header, Operation, Put, Txn, V3};
use crate::member::Backend;
use crate::version::{Feature, Minor};

/// Whether what a peer made of this request can depend on its patch release, or on chance.
///
/// The checks of auth and alarms have changed within minors, a password's salt is random, and only the member that a
/// client asked fails a transaction for reading a compacted revision.
pub fn peers_might_differ(request: &V3, before: &Backend) -> bool {
    let reads_the_past = |txn: &Txn| txn.operations().any(|op| matches!(op, Operation::Range(r) if r.revision != 0));
    match request {
        V3::Put(_) | V3::Delete(_) | V3::LeaseGrant(_) | V3::LeaseRevoke(_) => before.auth.enabled,
        V3::Compact(_) => before.auth.enabled,
        V3::Txn(txn) => before.auth.enabled || !before.alarms.is_empty() || reads_the_past(txn),
        V3::Alarm(change) => change.action() != AlarmAction::Get,
        request => request.changes_auth(),
    }
}

pub struct Applier {
    backend: Backend,
    keys: Keys,
}

/// Which of the checks that etcd has added over time are made.
#[derive(Clone, Copy, PartialEq)]
enum Checks {
    Original,
    /// Also those on a put's lease, and inside transactions on `prev_kv` and on nested transactions.
    All,
}

impl Applier {
    pub fn new(backend: Backend, interest: Interest) -> Result<Self> {
        Ok(Self { keys: Keys::of(interest, &backend.history, backend.auth.enabled)?, backend })
    }

    pub fn finish(mut self) -> Backend {
        self.keys.append_to(&mut self.backend.history);
        self.backend
    }

    pub fn apply(&mut self, header: &Header, request: &V3, version: Minor) -> Result<()> {
        let caller = Caller::new(&self.backend.auth, header, version);
        let admitted = self.admits(&caller, request, Checks::All);
        // 3.0 enforces auth only until it restarts.
        let may_be_open = self.backend.auth.enabled && !version.has(Feature::EnforcedAuth);
        if !admitted && (may_be_open || self.admits(&caller, request, Checks::Original)) {
            // The files do not tell the patch release, and a guess would lose a write or let in a denied one.
            return Err(Error::refused("some patch releases of etcd deny this write and others apply it").hint(
                "start the etcd that last ran here, write any key, and stop it cleanly; it then settles the entry",
            ));
        }
        if admitted {
            self.change(request, version);
            self.keys.end_request();
        }
        Ok(())
    }

    /// Whether alarms and permissions let the request through.
    fn admits(&self, caller: &Caller<'_>, request: &V3, checks: Checks) -> bool {
        let (corrupt, full) = (self.backend.has_alarm(AlarmKind::Corrupt), self.backend.has_alarm(AlarmKind::NoSpace));
        match request {
            V3::Put(put) => !corrupt && !full && self.may_put(caller, put, checks),
            V3::Delete(delete) => !corrupt && may_delete(caller, delete),
            V3::Txn(txn) => {
                let mut txns = txn.with_nested().take(if checks == Checks::All { usize::MAX } else { 1 });
                !corrupt && txns.all(|txn| self.admits_txn(caller, txn, full, checks))
            }
            V3::Compact(_) => !corrupt,
            V3::LeaseGrant(_) => !corrupt && !full,
            V3::LeaseRevoke(revoke) => !corrupt && self.may_write_lease(caller, revoke.id),
            request => !request.changes_auth() || caller.is_admin(),
        }
    }

    fn admits_txn(&self, caller: &Caller<'_>, txn: &Txn, full: bool, checks: Checks) -> bool {
        txn.compare.iter().all(|compare| caller.may(Access::Read, KeyRange::new(&compare.key, &compare.range_end)))
            && txn.own_operations().all(|operation| match operation {
                Operation::Range(range) => caller.may(Access::Read, KeyRange::new(&range.key, &range.range_end)),
                Operation::Put(_) if full => false,
                Operation::Put(put) if checks == Checks::All => self.may_put(caller, put, checks),
                Operation::Put(put) => caller.may(Access::Write, KeyRange::new(&put.key, &[])),
                Operation::Delete(delete) => may_delete(caller, delete),
                Operation::Txn(_) => true,
            })
    }

    fn may_put(&self, caller: &Caller<'_>, put: &Put, checks: Checks) -> bool {
        let key = KeyRange::new(&put.key, &[]);
        caller.may(Access::Write, key)
            && (!put.prev_kv || caller.may(Access::Read, key))
            && (checks == Checks::Original || self.may_write_lease(caller, put.lease))
    }

    fn may_write_lease(&self, caller: &Caller<'_>, lease: i64) -> bool {
        !caller.version.has(Feature::GuardedLeases)
            || caller.is_admin()
            || self.keys.of_lease(lease).all(|key| caller.may(Access::Write, KeyRange::new(key, &[])))
    }

    fn change(&mut self, request: &V3, version: Minor) {
        let backend = &mut self.backend;
        match request {
            V3::Put(put) => {
                if self.can_put(put) {
                    self.keys.put(put);
                }
            }
            V3::Delete(delete) => self.keys.delete(KeyRange::new(&delete.key, &delete.range_end)),
            V3::Txn(txn) => {
                let mut chosen = Vec::new();
                self.choose(txn, &mut chosen);
                self.run(&chosen);
            }
            V3::Compact(compact) => {
                if (backend.history.compacted.unwrap_or(-1) + 1..=self.keys.revision).contains(&compact.revision) {
                    backend.history.compact(compact.revision);
                }
            }
            // etcd raises a short TTL to its own minimum whenever it loads the lease, so the TTL asked for will do.
            V3::LeaseGrant(grant) if grant.id != 0 && grant.ttl <= Lease::MAX_TTL => {
                backend.leases.entry(grant.id).or_insert(Lease { id: grant.id, ttl: grant.ttl, remaining_ttl: 0 });
            }
            V3::LeaseRevoke(revoke) => {
                if backend.leases.remove(&revoke.id).is_some() {
                    self.keys.delete_lease(revoke.id);
                }
            }
            V3::LeaseCheckpoint(request) => {
                for checkpoint in &request.checkpoints {
                    // One that etcd would not keep up to date would shorten the lease at every restart.
                    let is_stored =
                        |lease: &&mut Lease| version.has(Feature::StoredCheckpoints) || lease.remaining_ttl > 0;
                    if let Some(lease) = backend.leases.get_mut(&checkpoint.id).filter(is_stored) {
                        lease.remaining_ttl = checkpoint.remaining_ttl;
                    }
                }
            }
            V3::Alarm(change) if change.kind() != AlarmKind::None => {
                let alarm = Alarm { member_id: change.member_id, kind: change.kind };
                match change.action() {
                    AlarmAction::Activate => drop(backend.alarms.insert(alarm)),
                    AlarmAction::Deactivate => drop(backend.alarms.remove(&alarm)),
                    AlarmAction::Get => {}
                }
            }
            V3::Downgrade(downgrade) => {
                backend.downgrade = downgrade.version.parse().ok().filter(|_| downgrade.enabled)
            }
            request => auth::apply(&mut backend.auth, request, version),
        }
    }

    /// Every comparison, nested ones too, sees the state before the transaction.
    fn choose<'a>(&self, txn: &'a Txn, chosen: &mut Vec<&'a Operation>) {
        let branch =
            if txn.compare.iter().all(|compare| self.keys.holds(compare)) { &txn.success } else { &txn.failure };
        for operation in branch.iter().filter_map(|step| step.operation.as_ref()) {
            match operation {
                Operation::Txn(nested) => self.choose(nested, chosen),
                operation => chosen.push(operation),
            }
        }
    }

    fn can_put(&self, put: &Put) -> bool {
        (put.lease == 0 || self.backend.leases.contains_key(&put.lease))
            && (!(put.ignore_value || put.ignore_lease) || self.keys.exists(&put.key))
    }

    /// Runs all the operations, or none if one would fail.
    fn run(&mut self, operations: &[&Operation]) {
        let readable = self.backend.history.compacted.unwrap_or(-1)..=self.keys.revision;
        let possible = operations.iter().all(|operation| match operation {
            Operation::Range(range) => range.revision == 0 || readable.contains(&range.revision),
            Operation::Put(put) => self.can_put(put),
            _ => true,
        });
        for operation in operations.iter().filter(|_| possible) {
            match operation {
                Operation::Put(put) => self.keys.put(put),
                Operation::Delete(delete) => self.keys.delete(KeyRange::new(&delete.key, &delete.range_end)),
                _ => {}
            }
        }
    }
}

fn may_delete(caller: &Caller<'_>, delete: &Delete) -> bool {
    let range = KeyRange::new(&delete.key, &delete.range_end);
    caller.may(Access::Write, range) && (!delete.prev_kv || caller.may(Access::Read, range))
}
