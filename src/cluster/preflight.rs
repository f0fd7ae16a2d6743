//! The checks before a roll, and its plan. `cluster plan` is these and nothing more.

use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::driver::Driver;
use super::file::ClusterFile;
use super::live::{Comparison, Look, Observer, RollerLock, compare};
use super::roll::{Action, Binary, Facts, Goal, Observation, Reason, Roll, Seat, forecast};
use super::state::State;
use crate::client::Connection;
use crate::encryption::{Keyring, online};
use crate::error::{Error, Kind, Result};
use crate::site::Steps;
use crate::version::Minor;

/// How long a cluster that we have not touched is given to become healthy.
const FIRST_PATIENCE: Duration = Duration::from_secs(15);

pub struct Options {
    pub target: Binary,
    /// Credentials and time-outs. The endpoints are the cluster file's.
    pub connection: Connection,
    pub allow_downtime: bool,
    /// The longest that one wait, or one of the driver's calls, may last.
    pub timeout: Duration,
    pub steps: Steps,
    /// Re-encrypts at the end.
    pub rekey: Option<(Keyring, online::Options)>,
    pub process_group: Option<i32>,
}

impl Options {
    pub(super) fn driver<'a>(&self, file: &'a ClusterFile) -> Driver<'a> {
        Driver { file, timeout: self.timeout, process_group: self.process_group }
    }

    pub(super) fn observer(&self, file: &ClusterFile) -> Result<Observer> {
        Observer::new(file.connection(&self.connection), file.addresses())
    }

    pub(super) fn goal(&self, driver: &Driver) -> Result<Goal> {
        self.target.minor.supported()?;
        let members = driver.file.members.iter().enumerate();
        Ok(Goal {
            target: self.target,
            route: driver.file.route()?,
            seats: members
                .map(|(n, entry)| Seat { name: entry.name.clone(), repairable: driver.can_repair(n) })
                .collect(),
            allow_downtime: self.allow_downtime,
            site_steps: false,
            rekey: self.rekey.is_some(),
        })
    }

    pub(super) fn patience(&self, is_under_way: bool) -> Duration {
        if is_under_way { self.timeout } else { self.timeout.min(FIRST_PATIENCE) }
    }
}

#[derive(Debug, Serialize)]
pub struct Plan {
    pub cluster_version: Option<Minor>,
    pub target: Binary,
    pub members: String,
    pub comparison: Option<Comparison>,
    pub actions: Vec<String>,
    pub site_steps: Vec<String>,
    /// Settings that have no equivalent in the version that a member moves to.
    pub dropped_settings: Vec<String>,
}

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Found   {}", self.members)?;
        self.comparison.iter().try_for_each(|agreed| writeln!(f, "Checks  healthy; prerequisites met; {agreed}"))?;
        self.actions.iter().zip(1..).try_for_each(|(action, n)| writeln!(f, "{n:>4}  {action}"))?;
        self.site_steps.iter().try_for_each(|step| writeln!(f, "Step    {step}"))?;
        self.dropped_settings.iter().try_for_each(|setting| writeln!(f, "Drops   {setting}"))?;
        match self.actions.len() {
            0 => writeln!(f, "There is nothing to do."),
            _ => writeln!(f, "Nothing was changed. `migrate cluster apply` with the same flags carries this out."),
        }
    }
}

pub(super) struct Preflight<'a> {
    pub options: &'a Options,
    pub driver: &'a Driver<'a>,
    pub observer: &'a Observer,
}

impl Preflight<'_> {
    /// Checks every prerequisite on a healthy cluster, and tells the goal whether site steps are due.
    pub async fn run(&self, goal: &mut Goal, seen: &Observation, owner: &str) -> Result<Plan> {
        let (observer, target) = (self.observer, goal.target);
        let leader = seen.leader().expect("a healthy cluster has a leader");
        let version = seen.cluster_version().expect("the decision waits for it");
        RollerLock::holder(observer, leader, owner).await?;
        if let Some((id, alarm)) = observer.alarms(leader).await?.first() {
            return Err(Error::refused(format!("member {id:x} has raised the alarm {alarm}"))
                .hint("remove its cause, then run `etcdctl alarm disarm`"));
        }
        let auth_enabled = !version.shares_auth_with(target.minor) && observer.auth_is_enabled(leader).await?;
        let v2_data = goal.ends_v2_data(version) && self.has_v2_data(seen).await?;
        goal.check(seen, Facts { auth_enabled, v2_data })?;

        let connection = observer.connection_to(leader);
        let store = crate::online::Store::connect(&connection).await?;
        let due = self.options.steps.due_online(&store, version, target.minor).await?;
        goal.site_steps = !due.is_empty();
        match &self.options.rekey {
            // The steps may move or change the very values that the check would read.
            Some((keyring, _)) if goal.site_steps => keyring.probe_writers()?,
            Some((keyring, options)) => online::check(&connection, keyring, options).await?,
            None => {}
        }
        let (actions, names) = (forecast(goal, seen), goal.names());
        if let Some(Action::Halt(reason)) = actions.last() {
            return Err(Error::refused(reason.describe(&names)));
        }
        let mut dropped_settings = Vec::new();
        for (member, report) in seen.reports() {
            let switched_to = |action: &Action| match *action {
                Action::Switch { member: switched, to, .. } if switched == member => Some(to),
                _ => None,
            };
            let path: Vec<_> = actions.iter().filter_map(switched_to).collect();
            if !path.is_empty() {
                let dropped = self.driver.check(member, report.version, &path).await;
                let dropped = dropped.map_err(|error| refusal(error).within(names[member]))?;
                dropped_settings.extend(dropped.iter().map(|setting| format!("{}: {setting}", names[member])));
            }
        }
        let is_shown = |action: &&Action| !matches!(action, Action::Done | Action::Land { .. });
        let changes = actions.iter().skip_while(|action| **action != Action::Lock).filter(is_shown);
        Ok(Plan {
            cluster_version: Some(version),
            target,
            members: summary(goal, seen),
            comparison: None,
            actions: changes.map(|action| action.describe(&names)).collect(),
            site_steps: due.iter().map(ToString::to_string).collect(),
            dropped_settings,
        })
    }

    /// The API shows v2 keys only where it is switched on; a directory on this host shows them always.
    async fn has_v2_data(&self, seen: &Observation) -> Result<bool> {
        for (member, _) in seen.reports() {
            if self.observer.shows_v2_keys(member).await? {
                return Ok(true);
            }
        }
        let local = (0..seen.members.len()).find(|member| self.driver.is_local(*member));
        local.map_or(Ok(false), |member| super::offline::holds_v2_data(&self.driver.file.members[member]))
    }
}

/// A failure that came before any change.
pub(super) fn refusal(error: Error) -> Error {
    if error.kind == Kind::Failed { Error { kind: Kind::Refused, ..error } } else { error }
}

/// "m1 runs 3.6.4 (leader); m2 is silent".
fn summary(goal: &Goal, seen: &Observation) -> String {
    let describe = |member: usize| match seen.members[member].report {
        Some(report) if seen.leader() == Some(member) => {
            format!("{} runs {} (leader)", goal.name(member), report.version)
        }
        Some(report) if seen.members[member].learner => {
            format!("{} runs {} (learner)", goal.name(member), report.version)
        }
        Some(report) => format!("{} runs {}", goal.name(member), report.version),
        None => format!("{} is silent", goal.name(member)),
    };
    (0..seen.members.len()).map(describe).collect::<Vec<_>>().join("; ")
}

pub(super) fn halted(reason: Reason, goal: &Goal, look: &Look) -> Error {
    let error = Error::failed(reason.describe(&goal.names())).note(format!("{}.", summary(goal, &look.seen)));
    let hints = look.errors().find(|cause| !cause.hints.is_empty()).map_or_default(|cause| cause.hints.clone());
    look.errors().fold(Error { hints, ..error }, |error, cause| error.note(&cause.message))
}

pub(super) async fn agreeing_hashes(observer: &Observer, seen: &Observation) -> Result<Comparison> {
    let comparison = compare(observer, seen).await?;
    if comparison.agree {
        return Ok(comparison);
    }
    Err(Error::refused(comparison).hint("remove the member that differs, wipe its directory and add it again"))
}

/// What `apply` would do. Changes nothing, in the cluster or on disk.
pub async fn plan(file: &ClusterFile, options: &Options) -> Result<Plan> {
    let (driver, observer, state) = (options.driver(file), options.observer(file)?, State::peek(&file.state_dir)?);
    let mut goal = options.goal(&driver)?;
    if let Some(flight) = state.flight(file)? {
        let name = goal.name(flight.member);
        return Err(Error::refused(format!("a roll is moving {name} from {} to {}", flight.from, flight.to))
            .hint(format!("if it was cut short, `migrate cluster apply` first brings {name} back")));
    }
    let started = Instant::now();
    loop {
        let mut look = observer.look().await;
        look.check_access()?;
        look.mismatch.take().map_or(Ok(()), Err)?;
        look.seen.overdue = started.elapsed() > options.patience(false);
        match Roll::default().decide(&goal, &look.seen) {
            Action::Wait(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            Action::Halt(reason) => return Err(refusal(halted(reason, &goal, &look))),
            _ => {
                let preflight = Preflight { options, driver: &driver, observer: &observer };
                let plan = preflight.run(&mut goal, &look.seen, state.owner()).await?;
                return Ok(Plan { comparison: Some(agreeing_hashes(&observer, &look.seen).await?), ..plan });
            }
        }
    }
}
