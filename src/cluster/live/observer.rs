//! Asks every member about itself, and turns the answers into an [`Observation`].

use std::sync::Mutex;
use std::time::Duration;

use etcd_client::{AlarmAction, AlarmType, Client, GetOptions, StatusResponse};
use futures_util::future::join_all;
use tonic::Code;

use crate::client::{Connection, request_failed};
use crate::cluster::roll::{Binary, Observation, Report, Seen};
use crate::error::{Error, Kind, Result};
use crate::http::Http;
use crate::text::sample;
use crate::version::Minor;

#[derive(Clone, Debug)]
pub struct Address {
    pub name: String,
    pub endpoint: String,
    pub http_endpoint: Option<String>,
}

impl Address {
    fn http_endpoint(&self) -> &str {
        self.http_endpoint.as_ref().unwrap_or(&self.endpoint)
    }
}

pub struct Observer {
    pub connection: Connection,
    pub addresses: Vec<Address>,
    http: Http,
    /// Kept between looks, since logging in costs a bcrypt and a raft entry.
    clients: Mutex<Vec<Option<Client>>>,
    /// The last member list that any voter gave.
    roster: Mutex<Vec<etcd_client::Member>>,
}

/// An observation, with what the members said beyond it.
pub struct Look {
    pub seen: Observation,
    pub statuses: Vec<Result<StatusResponse>>,
    /// Why an answering member could not be examined fully.
    pub trouble: Vec<Error>,
    /// The addresses are not exactly this cluster's members.
    pub mismatch: Option<Error>,
}

impl Look {
    pub fn cluster_id(&self) -> Option<u64> {
        self.statuses.iter().flatten().find_map(|status| Some(status.header()?.cluster_id()))
    }

    pub fn member_id(&self, member: usize) -> Option<u64> {
        Some(self.statuses[member].as_ref().ok()?.header()?.member_id())
    }

    /// Fails on missing or wrong credentials, which no waiting will mend.
    pub fn check_access(&self) -> Result<()> {
        self.errors().find(|error| error.kind != Kind::Failed).cloned().map_or(Ok(()), Err)
    }

    /// Every error met, for a message about an unhealthy cluster.
    pub fn errors(&self) -> impl Iterator<Item = &Error> {
        self.statuses.iter().filter_map(|status| status.as_ref().err()).chain(&self.trouble)
    }
}

impl Observer {
    pub fn new(connection: Connection, addresses: Vec<Address>) -> Result<Self> {
        let (http, clients) = (Http::new(&connection)?, Mutex::new(vec![None; addresses.len()]));
        Ok(Self { connection, addresses, http, clients, roster: Mutex::default() })
    }

    pub fn connection_to(&self, member: usize) -> Connection {
        Connection { endpoints: vec![self.addresses[member].endpoint.clone()], ..self.connection.clone() }
    }

    /// A client that talks to this member only.
    pub async fn client(&self, member: usize) -> Result<Client> {
        if let Some(client) = &self.clients.lock().unwrap()[member] {
            return Ok(client.clone());
        }
        let client = match self.connection_to(member).connect().await {
            Err(error) if error.message.contains("learner") => self.client_of_learner(member).await?,
            Err(error) if error.message.contains("authentication failed") => {
                return Err(Error { kind: Kind::Refused, ..error });
            }
            connected => connected?,
        };
        self.clients.lock().unwrap()[member] = Some(client.clone());
        Ok(client)
    }

    /// A learner lets nobody log in, but honours a token that a voter has issued.
    async fn client_of_learner(&self, learner: usize) -> Result<Client> {
        let endpoint = &self.addresses[learner].endpoint;
        for voter in self.addresses.iter().filter(|other| other.endpoint != *endpoint) {
            if let Ok(client) = self.connection.connect_to(std::slice::from_ref(&voter.endpoint)).await {
                let moved = client.remove_endpoint(&voter.endpoint).await.and(client.add_endpoint(endpoint).await);
                return moved
                    .map(|()| client)
                    .map_err(|cause| request_failed(format!("connect to {endpoint}"), &cause));
            }
        }
        Err(Error::failed(format!("cannot log in to the learner {endpoint}: no voter issues a token")))
    }

    /// Makes one request of one member. A failure drops the connection, whose token a restart may have voided.
    pub async fn ask<T, F>(&self, member: usize, what: &str, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        request(self.client(member).await?).await.map_err(|cause| {
            self.clients.lock().unwrap()[member] = None;
            let error = request_failed(format!("{what} {}", self.addresses[member].name), &cause);
            let is_denied = matches!(&cause, etcd_client::Error::GRpcStatus(s) if s.code() == Code::PermissionDenied);
            if is_denied || error.message.contains("user name is empty") {
                return Error { kind: Kind::Refused, ..error }.hint("pass --user, for a user with the root role");
            }
            error
        })
    }

    /// Gives up after the dial timeout: a member that is starting accepts connections long before it answers.
    pub async fn promptly<T>(&self, member: usize, work: impl Future<Output = Result<T>>) -> Result<T> {
        let patience = self.connection.dial_timeout.unwrap_or(Duration::from_secs(2));
        tokio::time::timeout(patience, work).await.unwrap_or_else(|_| {
            let Address { name, endpoint, .. } = &self.addresses[member];
            Err(Error::failed(format!(
                "{name} ({endpoint}) gave no answer in {}",
                humantime::format_duration(patience)
            )))
        })
    }

    async fn status(&self, member: usize) -> Result<StatusResponse> {
        self.promptly(member, self.ask(member, "get the status of", async |mut client| client.status().await)).await
    }

    /// The current revision, by a linearizable read.
    pub async fn revision(&self, member: usize) -> Result<i64> {
        let read = async |mut client: Client| client.get("health", Some(GetOptions::new().with_count_only())).await;
        Ok(self.ask(member, "read from", read).await?.header().map_or(0, |header| header.revision()))
    }

    pub(super) async fn quota_in_metrics(&self, member: usize) -> Option<u64> {
        let metrics = self.promptly(member, self.http.get(self.addresses[member].http_endpoint(), "/metrics")).await;
        crate::http::quota_in_metrics(&metrics.ok()??)
    }

    async fn cluster_version(&self, member: usize) -> Result<Option<Minor>> {
        let address = &self.addresses[member];
        let version = self.promptly(member, self.http.cluster_version(address.http_endpoint())).await?;
        let unknown =
            || format!("{} tells no cluster version; if it serves HTTP elsewhere, set `http_endpoint`", address.name);
        version.ok_or_else(|| Error::failed(unknown())).map(Some)
    }

    pub async fn look(&self) -> Look {
        let everyone = || 0..self.addresses.len();
        let first = join_all(everyone().map(|member| self.status(member))).await;
        let committed = first.iter().flatten().map(StatusResponse::raft_index).max().unwrap_or(0);
        let voter = first.iter().position(|status| status.as_ref().is_ok_and(|status| !status.is_learner()));
        let examine = async |(member, status): (usize, Result<StatusResponse>)| {
            let status = match status {
                Ok(status) => status,
                Err(error) => return (Err(error), None, Ok(None)),
            };
            let can_read = !status.is_learner() && status.leader() != 0;
            let read = if can_read { Some(self.promptly(member, self.revision(member)).await) } else { None };
            let version = self.cluster_version(member).await;
            (self.status(member).await, read, version)
        };
        let (answers, ()) =
            tokio::join!(join_all(first.into_iter().enumerate().map(examine)), self.list_members(voter));

        let id = |status: &Result<StatusResponse>| Some(status.as_ref().ok()?.header()?.member_id());
        let ids: Vec<_> = answers.iter().map(|(status, ..)| id(status)).collect();
        let roster = self.roster.lock().unwrap();
        let seen = Observation { members: Vec::new(), committed, overdue: false };
        let mut look = Look { seen, statuses: Vec::new(), trouble: Vec::new(), mismatch: None };
        for (address, (status, read, version)) in self.addresses.iter().zip(answers) {
            let read_confirmed = matches!(read, Some(Ok(_)));
            let cluster_version = version.as_ref().ok().copied().flatten();
            let report = status.as_ref().ok().and_then(|status| report(status, &ids, read_confirmed, cluster_version));
            let listed_as_learner = || roster.iter().any(|entry| entry.name() == address.name && entry.is_learner());
            let learner = status.as_ref().map_or_else(|_| listed_as_learner(), StatusResponse::is_learner);
            look.seen.members.push(Seen { learner, report });
            look.trouble.extend(read.and_then(Result::err).into_iter().chain(version.err()));
            look.statuses.push(status);
        }
        look.mismatch = self.mismatch(&roster, &look);
        look
    }

    async fn list_members(&self, voter: Option<usize>) {
        let Some(voter) = voter else { return };
        let list = self.ask(voter, "list the members on", async |mut client| client.member_list().await);
        if let Ok(list) = self.promptly(voter, list).await {
            *self.roster.lock().unwrap() = list.members().to_vec();
        }
    }

    fn mismatch(&self, roster: &[etcd_client::Member], look: &Look) -> Option<Error> {
        roster.first()?;
        let (mut unclaimed, mut stranger) = (roster.to_vec(), None);
        for (member, address) in self.addresses.iter().enumerate() {
            let header = look.statuses[member].as_ref().ok().and_then(StatusResponse::header);
            let is_it = |id| header.is_none_or(|h| h.member_id() == id && Some(h.cluster_id()) == look.cluster_id());
            match unclaimed.iter().position(|entry| entry.name() == address.name && is_it(entry.id())) {
                Some(position) => drop(unclaimed.remove(position)),
                None => stranger = stranger.or(Some(address)),
            }
        }
        let missing = sample(unclaimed.iter().map(|entry| format!("{} ({:x})", entry.name(), entry.id())));
        let error = match stranger {
            Some(Address { name, endpoint, .. }) => {
                Error::refused(format!("{endpoint} is not this cluster's member {name}"))
            }
            None if unclaimed.is_empty() => return None,
            None => Error::refused("a member of the cluster is not listed"),
        };
        let error = if unclaimed.is_empty() { error } else { error.note(format!("The cluster also has {missing}.")) };
        Some(error.hint("the cluster file must list every member once, by its etcd name and its own client URL"))
    }

    /// Each alarm, with the id of the member that raised it. Before 3.4 a member's status does not show them.
    pub async fn alarms(&self, voter: usize) -> Result<Vec<(u64, String)>> {
        let list = async |mut client: Client| client.alarm(AlarmAction::Get, AlarmType::None, None).await;
        let list = self.promptly(voter, self.ask(voter, "list the alarms on", list)).await?;
        Ok(list.alarms().iter().map(|alarm| (alarm.member_id(), alarm.alarm().as_str_name().to_owned())).collect())
    }

    /// Tries a login that cannot succeed. `auth status` would be plainer, but 3.4 lacks it and crashes on its entry.
    pub async fn auth_is_enabled(&self, voter: usize) -> Result<bool> {
        let probe = async |client: Client| match client.auth_client().authenticate(String::new(), String::new()).await {
            Err(etcd_client::Error::GRpcStatus(status)) if status.code() == Code::FailedPrecondition => Ok(false),
            Err(etcd_client::Error::GRpcStatus(status)) if status.code() == Code::InvalidArgument => Ok(true),
            other => other.map(|_| true),
        };
        self.ask(voter, "check for authentication on", probe).await
    }

    pub async fn shows_v2_keys(&self, member: usize) -> Result<bool> {
        self.promptly(member, self.http.shows_v2_keys(self.addresses[member].http_endpoint())).await
    }
}

fn report(
    status: &StatusResponse,
    ids: &[Option<u64>],
    read_confirmed: bool,
    cluster_version: Option<Minor>,
) -> Option<Report> {
    let version: Binary = status.version().parse().ok()?;
    let downgrade = status.downgrade_info().filter(|info| info.enabled());
    Some(Report {
        version,
        cluster_version,
        storage_version: status.storage_version().parse().ok(),
        downgrade_to: downgrade.and_then(|info| info.target_version().parse().ok()),
        leader: ids.iter().position(|id| *id == Some(status.leader())),
        term: status.raft_term(),
        // Before 3.4 there is one index, and it is the applied one.
        applied: if version.minor < Minor(3, 4) { status.raft_index() } else { status.raft_applied_index() },
        read_confirmed,
        alarmed: status.errors().iter().any(|error| error.contains("alarm:")),
    })
}
