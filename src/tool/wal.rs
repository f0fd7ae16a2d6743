//! Lists the records of a WAL as they lie on disk, which still works when the rest of the member does not load.

use std::fmt::{self, Display};

use serde::Serialize;

use super::Source;
use super::inspect::alarm_name;
use crate::error::{Error, Result};
use crate::format::raft::{EntryRef, Id};
use crate::format::record::{Alarm, KeyRange};
use crate::format::request::{Operation, Put, Request, Txn, V2, V3};
use crate::format::wal::{Record, read_segment};
use crate::progress::Progress;
use crate::text::{count, printable};

#[derive(Serialize)]
pub struct Line {
    pub index: u64,
    pub term: u64,
    /// Who asked, where auth is on.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub user: String,
    pub request: String,
    /// Whether a newer leader wrote it in place of entries listed before, from this index on.
    pub overwrites: bool,
}

impl Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>8} {:>4}  {}", self.index, self.term, self.request)?;
        if !self.user.is_empty() {
            write!(f, " (by {})", self.user)?;
        }
        if self.overwrites { f.write_str(" (overwrites the entries from this index on)") } else { Ok(()) }
    }
}

/// Visits each entry from index `from`. Values and passwords are left out unless `show_values`.
pub fn list(source: &Source, from: u64, show_values: bool, mut visit: impl FnMut(Line) -> Result<()>) -> Result<()> {
    let no_wal = || {
        Error::refused(format!("{} has no WAL", source.path.display()))
            .hint("name a data directory, with --wal-dir if etcd runs with one; a snapshot holds no WAL")
    };
    let layout = source.layout().ok_or_else(no_wal)?;
    let all = Some(layout.segments()?).filter(|all| !all.is_empty()).ok_or_else(no_wal)?;
    let names = &all[all.iter().rposition(|name| name.index <= from).unwrap_or(0)..];
    let (mut previous, progress) = (0, Progress::new("listing the WAL", names.len() as u64));
    for (n, name) in names.iter().enumerate() {
        read_segment(&layout.wal.join(name.to_string()), n + 1 == names.len(), |_, record| {
            let Record::Entry(entry) = record else { return Ok(()) };
            let overwrites = entry.index <= std::mem::replace(&mut previous, entry.index);
            if entry.index >= from { visit(Describer { show_values }.line(entry, overwrites)) } else { Ok(()) }
        })?;
        progress.advance(1);
    }
    Ok(())
}

struct Describer {
    show_values: bool,
}

fn range(KeyRange { start, end }: KeyRange<'_>) -> String {
    match end {
        [] => printable(start),
        end => format!("[{}, {})", printable(start), printable(end)),
    }
}

impl Describer {
    fn line(&self, entry: EntryRef<'_>, overwrites: bool) -> Line {
        let mut user = String::new();
        let request = match Request::parse(&entry.to_entry()) {
            None => format!("unknown request of {}", count(entry.data.len(), "byte")),
            Some(Request::Empty) => "new leader".into(),
            Some(Request::ConfChange(change)) => {
                let kind = format!("{:?}", change.kind()).to_lowercase();
                format!("member {kind} {} {}", Id(change.member_id), printable(&change.context))
            }
            Some(Request::V2(request)) => self.v2(&request),
            Some(Request::V3(header, request)) => {
                user = printable(&header.user);
                self.v3(&request)
            }
        };
        Line { index: entry.index, term: entry.term, user, request: request.trim_end().into(), overwrites }
    }

    fn value(&self, value: &[u8]) -> String {
        if self.show_values { format!("= {}", printable(value)) } else { format!("({})", count(value.len(), "byte")) }
    }

    /// Even the length of a password is withheld.
    fn password(&self, plain: &[u8], hashed: &[u8]) -> String {
        if self.show_values { self.value(if hashed.is_empty() { plain } else { hashed }) } else { String::new() }
    }

    fn v2(&self, request: &V2) -> String {
        let value = match request.value.as_slice() {
            [] => String::new(),
            value if request.is_cluster_entry() => format!("= {}", printable(value)),
            value => self.value(value),
        };
        format!("v2 {} {} {value}", request.method, printable(&request.path))
    }

    fn put(&self, put: &Put) -> String {
        let lease = if put.lease == 0 { String::new() } else { format!(" with lease {:x}", put.lease) };
        format!("put {} {}{lease}", printable(&put.key), self.value(&put.value))
    }

    fn txn(&self, txn: &Txn) -> String {
        let branch = |steps: &[crate::format::request::Step]| {
            let operations = steps.iter().filter_map(|step| step.operation.as_ref()).map(|operation| match operation {
                Operation::Range(read) => format!("get {}", range(KeyRange::new(&read.key, &read.range_end))),
                Operation::Put(put) => self.put(put),
                Operation::Delete(delete) => format!("delete {}", range(KeyRange::new(&delete.key, &delete.range_end))),
                Operation::Txn(nested) => self.txn(nested),
            });
            operations.collect::<Vec<_>>().join("; ")
        };
        let compares = txn.compare.iter().map(|compare| {
            let subject = format!("{:?}", compare.subject()).to_lowercase();
            format!("{subject} of {}", range(KeyRange::new(&compare.key, &compare.range_end)))
        });
        let compares = compares.collect::<Vec<_>>().join("; ");
        format!("txn on {{{compares}}} then {{{}}} else {{{}}}", branch(&txn.success), branch(&txn.failure))
    }

    fn v3(&self, request: &V3) -> String {
        match request {
            V3::Range(read) => format!("get {}", range(KeyRange::new(&read.key, &read.range_end))),
            V3::Put(put) => self.put(put),
            V3::Delete(delete) => format!("delete {}", range(KeyRange::new(&delete.key, &delete.range_end))),
            V3::Txn(txn) => self.txn(txn),
            V3::Compact(compact) => format!("compact {}", compact.revision),
            V3::LeaseGrant(lease) => format!("lease grant {:x} for {}s", lease.id, lease.ttl),
            V3::LeaseRevoke(lease) => format!("lease revoke {:x}", lease.id),
            V3::LeaseCheckpoint(batch) => format!("checkpoint of {}", count(batch.checkpoints.len(), "lease")),
            V3::Alarm(change) => {
                let alarm = alarm_name(&Alarm { member_id: change.member_id, kind: change.kind });
                format!("alarm {} {alarm}", format!("{:?}", change.action()).to_lowercase())
            }
            V3::AuthEnable(_) => "auth enable".into(),
            V3::AuthDisable(_) => "auth disable".into(),
            V3::Authenticate(_) => "authenticate".into(),
            V3::AuthStatus(_) => "auth status".into(),
            V3::UserAdd(add) => {
                format!("user add {} {}", printable(&add.name), self.password(&add.password, &add.hashed_password))
            }
            V3::UserChangePassword(new) => {
                format!("user passwd {} {}", printable(&new.name), self.password(&new.password, &new.hashed_password))
            }
            V3::UserDelete(user) => format!("user delete {}", printable(&user.name)),
            V3::UserGet(user) => format!("user get {}", printable(&user.name)),
            V3::UserGrantRole(grant) => {
                format!("user grant-role {} {}", printable(&grant.user), printable(&grant.role))
            }
            V3::UserRevokeRole(grant) => {
                format!("user revoke-role {} {}", printable(&grant.user), printable(&grant.role))
            }
            V3::UserList(_) => "user list".into(),
            V3::RoleList(_) => "role list".into(),
            V3::RoleAdd(role) => format!("role add {}", printable(&role.name)),
            V3::RoleDelete(role) => format!("role delete {}", printable(&role.name)),
            V3::RoleGet(role) => format!("role get {}", printable(&role.name)),
            V3::RoleGrantPermission(grant) => {
                let keys = grant.permission.as_ref().map_or_default(|permission| range(permission.range()));
                format!("role grant-permission {} {keys}", printable(&grant.role))
            }
            V3::RoleRevokePermission(revoke) => {
                let keys = range(KeyRange::new(&revoke.key, &revoke.range_end));
                format!("role revoke-permission {} {keys}", printable(&revoke.role))
            }
            V3::ClusterVersion(set) => format!("cluster version {}", printable(&set.version)),
            V3::MemberAttributes(set) => {
                let name = set.attributes.as_ref().map_or("", |attributes| &attributes.name);
                format!("member publish {} {}", Id(set.member_id), printable(name))
            }
            V3::Downgrade(downgrade) if downgrade.enabled => format!("downgrade to {}", printable(&downgrade.version)),
            V3::Downgrade(_) => "downgrade end".into(),
            V3::DowngradeTest(_) => "downgrade test".into(),
        }
    }
}
