//! `cluster status`: one look, as a report.

use std::fmt::{self, Display};

use futures_util::future::join_all;
use serde::Serialize;

use super::{Address, Comparison, Look, Observer, compare};
use crate::client::{Connection, request_failed};
use crate::cluster::roll::{Binary, health};
use crate::error::{Error, Result};
use crate::table::table;
use crate::text::{number, printable, size};
use crate::version::Minor;

#[derive(Debug, Serialize)]
pub struct Status {
    pub healthy: bool,
    pub cluster_id: Option<String>,
    pub cluster_version: Option<Minor>,
    pub downgrade_to: Option<Minor>,
    pub members: Vec<MemberStatus>,
    pub comparison: Option<Comparison>,
    pub problems: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct MemberStatus {
    pub name: String,
    pub endpoint: String,
    pub id: Option<String>,
    pub role: &'static str,
    pub version: Option<Binary>,
    pub storage_version: Option<Minor>,
    /// Committed entries that it has not applied.
    pub lag: Option<u64>,
    pub db_size: Option<u64>,
    pub quota: Option<u64>,
    pub alarms: Vec<String>,
}

/// Every member of the cluster behind the endpoints. One that was named is reached as named, not as it advertises.
pub async fn discover(connection: &Connection) -> Result<Vec<Address>> {
    let list = async |endpoint: &String| {
        let mut client = connection.connect_to(std::slice::from_ref(endpoint)).await?;
        client.member_list().await.map_err(|cause| request_failed(format!("list the members on {endpoint}"), &cause))
    };
    let lists = join_all(connection.endpoints.iter().map(list)).await;
    let Some(roster) = lists.iter().flatten().next() else {
        let nothing = || Error::usage("no cluster was named").hint("pass --endpoints or --cluster-file");
        return Err(lists.into_iter().find_map(Result::err).unwrap_or_else(nothing));
    };
    let address = |member: &etcd_client::Member| {
        let answers_for_it = |list: &Result<etcd_client::MemberListResponse>| {
            list.as_ref().is_ok_and(|list| list.header().is_some_and(|header| header.member_id() == member.id()))
        };
        let named = lists.iter().position(answers_for_it).map(|position| &connection.endpoints[position]);
        let endpoint = named.or(member.client_urls().first()).cloned().unwrap_or_default();
        Address { name: member.name().to_owned(), endpoint, http_endpoint: None }
    };
    let mut addresses: Vec<_> = roster.members().iter().map(address).collect();
    addresses.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(addresses)
}

pub async fn status(observer: &Observer) -> Result<Status> {
    let mut look = observer.look().await;
    look.check_access()?;
    if health(&look.seen).is_some() && look.statuses.iter().all(Result::is_ok) {
        // Under load a learner is often an entry behind at the first look.
        look = observer.look().await;
    }
    let seen = &look.seen;
    let names: Vec<_> = observer.addresses.iter().map(|address| address.name.as_str()).collect();
    let mut problems: Vec<_> = health(seen).map(|reason| reason.describe(&names)).into_iter().collect();
    problems.extend(
        look.mismatch.iter().map(|error| [vec![error.message.clone()], error.notes.clone()].concat().join(". ")),
    );
    let (mut alarms, mut comparison) = (Vec::new(), None);
    if let Some(leader) = seen.leader().filter(|leader| seen.has_caught_up(*leader)) {
        match observer.alarms(leader).await {
            Ok(raised) => alarms = raised,
            Err(error) => problems.push(error.message),
        }
        problems.extend(alarms.iter().map(|(id, alarm)| format!("member {id:x} has raised {alarm}")));
        match compare(observer, seen).await {
            Ok(compared) => comparison = Some(compared),
            Err(error) => problems.push(error.message),
        }
    }
    problems.extend(comparison.iter().filter(|compared| !compared.agree).map(ToString::to_string));
    let healthy = problems.is_empty();
    problems.extend(look.errors().map(|error| error.message.clone()));
    Ok(Status {
        healthy,
        cluster_id: look.cluster_id().map(|id| format!("{id:x}")),
        cluster_version: seen.cluster_version(),
        downgrade_to: seen.reports().find_map(|(_, report)| report.downgrade_to),
        members: join_all((0..names.len()).map(|member| member_status(observer, &look, &alarms, member))).await,
        comparison,
        problems,
    })
}

async fn member_status(observer: &Observer, look: &Look, alarms: &[(u64, String)], member: usize) -> MemberStatus {
    let Address { name, endpoint, .. } = observer.addresses[member].clone();
    let (Ok(status), Some(report)) = (&look.statuses[member], look.seen.members[member].report) else {
        return MemberStatus { name, endpoint, role: "unreachable", ..MemberStatus::default() };
    };
    let id = look.member_id(member);
    MemberStatus {
        name,
        endpoint,
        id: id.map(|id| format!("{id:x}")),
        role: match () {
            () if status.is_learner() => "learner",
            () if look.seen.leader() == Some(member) => "leader",
            () => "follower",
        },
        version: Some(report.version),
        storage_version: report.storage_version,
        lag: Some(look.seen.committed.saturating_sub(report.applied)),
        db_size: u64::try_from(status.db_size()).ok(),
        quota: match status.db_size_quota() {
            0 => observer.quota_in_metrics(member).await,
            quota => u64::try_from(quota).ok(),
        },
        alarms: alarms.iter().filter(|(raiser, _)| Some(*raiser) == id).map(|(_, alarm)| alarm.clone()).collect(),
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn or_dash(value: Option<impl Display>) -> String {
            value.map_or_else(|| "-".into(), |value| value.to_string())
        }
        write!(f, "Cluster {}, version {}", or_dash(self.cluster_id.as_ref()), or_dash(self.cluster_version))?;
        self.downgrade_to.iter().try_for_each(|to| write!(f, ", downgrade to {to} enabled"))?;
        let row = |member: &MemberStatus| {
            let db = match (member.db_size, member.quota) {
                (Some(used), Some(quota)) => format!("{} of {} ({}%)", size(used), size(quota), used * 100 / quota),
                (used, _) => or_dash(used.map(size)),
            };
            vec![
                printable(&member.name),
                or_dash(member.id.as_ref()),
                printable(&member.endpoint),
                member.role.into(),
                or_dash(member.version),
                or_dash(member.lag.map(number)),
                db,
                member.alarms.join(","),
            ]
        };
        let headings = ["NAME", "ID", "ENDPOINT", "ROLE", "VERSION", "LAG", "DB SIZE", "ALARMS"];
        writeln!(f, "\n{}", table(&headings, 5..6, self.members.iter().map(row)))?;
        match &self.comparison {
            Some(comparison) if self.healthy => writeln!(f, "Healthy: {comparison}.")?,
            _ => writeln!(f, "Not healthy:")?,
        }
        self.problems.iter().try_for_each(|problem| writeln!(f, "  {problem}"))
    }
}
