//! What a raft entry asks of etcd.

mod messages;

pub use messages::*;
use prost::Message;

use super::raft::{CONF_CHANGE_ENTRY, ConfChange, Entry, EntryRef, NORMAL_ENTRY};
use super::record::AlarmKind;
use super::wire::{Value, take_field};
use crate::version::Feature;

/// Deliberately not `Debug`: it holds values and passwords.
pub enum Request {
    /// A new leader's first entry.
    Empty,
    ConfChange(ConfChange),
    V2(V2),
    V3(Header, V3),
}

/// The first field that says what kind of request this is, past the id and the header.
fn telling_field(mut data: &[u8]) -> Option<(u32, Value<'_>)> {
    std::iter::from_fn(|| take_field(&mut data)).find(|(number, _)| !matches!(number, 1 | 100))
}

/// Whether an entry acts on nothing but the db's keys, leases, alarms and auth. Decodes no more than it must.
pub fn concerns_only_the_db(entry: EntryRef<'_>) -> bool {
    entry.kind == NORMAL_ENTRY && matches!(telling_field(entry.data), Some((3..=11 | 1000..=1204, _)))
}

impl Request {
    /// `None` if no supported etcd writes such an entry. v3 keys and values share the entry's bytes.
    pub fn parse(Entry { kind, data, .. }: &Entry) -> Option<Self> {
        match (*kind, telling_field(data)) {
            (CONF_CHANGE_ENTRY, _) => ConfChange::decode(data.clone()).ok().map(Self::ConfChange),
            (NORMAL_ENTRY, _) if data.is_empty() => Some(Self::Empty),
            (NORMAL_ENTRY, Some((2, Value::Bytes(b"PUT" | b"POST" | b"DELETE" | b"QGET" | b"SYNC")))) => {
                V2::decode(data.clone()).ok().map(Self::V2)
            }
            (NORMAL_ENTRY, _) => {
                let Internal { header, v2, v3 } = Internal::decode(data.clone()).ok()?;
                v2.map(|request| Self::V2(*request)).or(v3.map(|request| Self::V3(header.unwrap_or_default(), request)))
            }
            _ => None,
        }
    }

    /// Whether a client, rather than etcd's own bookkeeping, asked for a change.
    pub fn is_client_write(&self) -> bool {
        match self {
            Self::Empty => false,
            Self::ConfChange(_) => true,
            Self::V2(request) => !request.is_cluster_entry() && !matches!(&*request.method, "QGET" | "SYNC"),
            Self::V3(_, V3::Txn(txn)) => {
                txn.operations().any(|op| matches!(op, Operation::Put(_) | Operation::Delete(_)))
            }
            Self::V3(_, V3::Put(_) | V3::Delete(_) | V3::Compact(_) | V3::LeaseGrant(_) | V3::LeaseRevoke(_)) => true,
            Self::V3(_, request) => request.changes_auth(),
        }
    }

    /// What an etcd must have in order to apply this. Without it, etcd panics or silently ignores a field.
    pub fn needs(&self) -> Vec<Feature> {
        use Feature::*;
        let when = |condition: bool, feature| condition.then_some(feature);
        let ignores = |put: &Put| when(put.ignore_value || put.ignore_lease, PutsThatKeep);
        let needs = match self {
            Self::Empty => vec![],
            Self::ConfChange(change) => vec![when(change.kind() == super::raft::ConfChangeKind::AddLearner, Learners)],
            Self::V2(request) if request.is_cluster_entry() => vec![Some(V2ClusterEntries)],
            Self::V2(request) => vec![Some(V2Data), when(request.refresh == Some(true), V2Refresh)],
            Self::V3(_, request) => {
                let mut needs = match request {
                    V3::Put(put) => vec![ignores(put)],
                    V3::Txn(txn) => (txn.operations())
                        .map(|op| match op {
                            Operation::Put(put) => ignores(put),
                            Operation::Txn(_) => Some(RichTransactions),
                            _ => None,
                        })
                        .chain(txn.compare.iter().flat_map(|compare| {
                            let rich = compare.subject() == Subject::Lease || !compare.range_end.is_empty();
                            [when(rich, RichTransactions), when(compare.relation() == Relation::NotEqual, NotEqual)]
                        }))
                        .collect(),
                    V3::Alarm(change) => vec![when(change.kind() == AlarmKind::Corrupt, CorruptAlarm)],
                    V3::LeaseCheckpoint(_) => vec![Some(LeaseCheckpoints)],
                    V3::UserAdd(add) => vec![
                        when(add.options.is_some_and(|options| options.no_password), PasswordlessUsers),
                        when(!add.hashed_password.is_empty(), HashedPasswords),
                    ],
                    V3::UserChangePassword(change) => vec![when(!change.hashed_password.is_empty(), HashedPasswords)],
                    V3::AuthStatus(_) | V3::ClusterVersion(_) | V3::MemberAttributes(_) | V3::Downgrade(_) => {
                        vec![Some(V3ClusterEntries)]
                    }
                    V3::DowngradeTest(_) => vec![Some(StorageVersion)],
                    _ => vec![],
                };
                needs.push(Some(Db));
                needs
            }
        };
        needs.into_iter().flatten().collect()
    }
}

impl V2 {
    /// Whether it publishes a member's name or the cluster version. Clients' paths all begin with `/1` or `/2`.
    pub fn is_cluster_entry(&self) -> bool {
        self.method == "PUT" && self.path.starts_with(b"/0/")
    }
}

impl V3 {
    pub fn changes_auth(&self) -> bool {
        use V3::*;
        matches!(self, AuthEnable(_) | AuthDisable(_) | UserAdd(_) | UserDelete(_) | UserChangePassword(_))
            || matches!(self, UserGrantRole(_) | UserRevokeRole(_) | RoleAdd(_) | RoleDelete(_))
            || matches!(self, RoleGrantPermission(_) | RoleRevokePermission(_))
    }
}

impl Txn {
    /// The operations of both branches, without those of nested transactions.
    pub fn own_operations(&self) -> impl Iterator<Item = &Operation> {
        self.success.iter().chain(&self.failure).filter_map(|step| step.operation.as_ref())
    }

    /// This transaction and every one nested in it.
    pub fn with_nested(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let txn = pending.pop()?;
            pending
                .extend(txn.own_operations().filter_map(|op| if let Operation::Txn(t) = op { Some(t) } else { None }));
            Some(txn)
        })
    }

    /// The operations of both branches, at every depth.
    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.with_nested().flat_map(Self::own_operations)
    }
}
