//! Carries the decision out: look, decide, record, act, and look again.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use etcd_client::{Client, DowngradeOptions};
use serde::Serialize;

use super::driver::Driver;
use super::file::ClusterFile;
use super::live::{Comparison, Look, Observer, RollerLock};
use super::preflight::{Options, Preflight, agreeing_hashes, halted, refusal};
use super::roll::{Action, Binary, Flight, Goal, Reason, Roll};
use super::state::State;

use crate::error::{Error, Kind, Result};
use crate::text::{count, printable, printable_lines, sample, shell_word};
use crate::tool::save;
use crate::version::Minor;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Of a request that fails although the cluster looks healthy.
const RETRIES: u32 = 4;
/// A wait is worth a log line once it has lasted this long.
const NOTEWORTHY: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize)]
pub struct Rolled {
    pub version: Binary,
    pub moves: Vec<Move>,
    pub backup: Option<PathBuf>,
    pub backup_lacks_v2_data: bool,
    /// The members on which a repair ran, and so may have kept an original.
    pub repaired: BTreeSet<String>,
    pub comparison: Option<Comparison>,
    /// What the site steps and the re-encryption did.
    pub data_changes: Vec<String>,
    pub seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct Move {
    pub member: String,
    pub from: Binary,
    pub to: Binary,
}

impl Display for Rolled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.moves.len() {
            0 => write!(f, "Every member already runs {}", self.version)?,
            n => write!(f, "Every member runs {} after {} in {:.1}s", self.version, count(n, "restart"), self.seconds)?,
        }
        self.comparison.iter().try_for_each(|comparison| write!(f, "; {comparison}"))?;
        writeln!(f, ".")?;
        self.data_changes.iter().try_for_each(|change| writeln!(f, "{}", change.trim_end()))?;
        if !self.repaired.is_empty() {
            let members = sample(&self.repaired);
            writeln!(
                f,
                "A repair may have kept the old files of {members}; `migrate clean --data-dir D` deletes them."
            )?;
        }
        let what = match self.backup_lacks_v2_data {
            true => "The v2 data has no backup. That of the v3 data alone",
            false => "The backup from before",
        };
        self.backup.iter().try_for_each(|file| writeln!(f, "{what} is {}.", shell_word(file)))
    }
}

struct Roller<'a> {
    options: &'a Options,
    driver: Driver<'a>,
    observer: Arc<Observer>,
    state: State,
    goal: Goal,
    roll: Roll,
    lock: Option<RollerLock>,
    /// Until then, a failure is a refusal.
    has_changed: bool,
    has_checked: bool,
    /// What the driver said of the first failure.
    causes: Vec<String>,
    rolled: Rolled,
}

/// Rolls the cluster to the target, or finishes a roll that was cut short.
pub async fn apply(file: &ClusterFile, options: &Options) -> Result<Rolled> {
    let started = Instant::now();
    let (driver, observer) = (options.driver(file), Arc::new(options.observer(file)?));
    let (goal, state) = (options.goal(&driver)?, State::open(&file.state_dir)?);
    let flight = state.flight(file)?;
    if let Some(flight) = flight {
        check_still_ours(flight, &goal, &observer, &state).await?;
    }
    let (moves, data_changes) = (Vec::new(), Vec::new());
    let mut roller = Roller {
        options,
        driver,
        observer,
        state,
        goal,
        roll: Roll::resume(flight),
        lock: None,
        has_changed: flight.is_some(),
        has_checked: false,
        causes: Vec::new(),
        rolled: Rolled {
            version: options.target,
            moves,
            backup: None,
            backup_lacks_v2_data: false,
            repaired: BTreeSet::new(),
            comparison: None,
            data_changes,
            seconds: 0.0,
        },
    };
    let outcome = roller.run().await;
    // With a member still in flight, the lock keeps others away until its lease ends.
    if let Some(lock) = roller.lock.take().filter(|_| roller.roll.flight.is_none())
        && let Some(leader) = roller.observer.look().await.seen.leader()
    {
        lock.release(leader).await;
    }
    match outcome {
        Ok(()) => Ok(Rolled { seconds: started.elapsed().as_secs_f64(), ..roller.rolled }),
        Err(error) if roller.has_changed => Err(Error { kind: Kind::Failed, ..error }),
        Err(error) => Err(refusal(error)),
    }
}

/// Refuses to go on with a member that an earlier run left in flight, if someone else has moved the cluster since.
async fn check_still_ours(flight: Flight, goal: &Goal, observer: &Observer, state: &State) -> Result<()> {
    let seen = observer.look().await.seen;
    let Flight { from, to, member, .. } = flight;
    if let Some(version) = seen.cluster_version().filter(|now| ![from.minor, to.minor].contains(now)) {
        let name = goal.name(member);
        return Err(Error::refused(format!(
            "an earlier run left {name} between {from} and {to}, but the cluster is at {version}"
        ))
        .hint(format!("if {name} is running, delete {}", state.path().display())));
    }
    let Some(leader) = seen.leader() else { return Ok(()) };
    // A cluster that cannot answer must not keep its member from being brought back.
    match observer.promptly(leader, RollerLock::holder(observer, leader, state.owner())).await {
        Err(error) if error.kind == Kind::Refused => Err(error),
        _ => Ok(()),
    }
}

impl Roller<'_> {
    async fn run(&mut self) -> Result<()> {
        let (mut progressed, mut pause, mut announced) = (Instant::now(), FIRST_PAUSE, None);
        let mut failures = 0;
        loop {
            let mut look = self.observer.look().await;
            let is_under_way = self.has_checked || self.has_changed;
            if !is_under_way {
                look.check_access()?;
            }
            if let Some(mismatch) = look.mismatch.take().filter(|_| self.roll.flight.is_none()) {
                return Err(mismatch);
            }
            look.seen.overdue = progressed.elapsed() > self.options.patience(is_under_way);
            let action = self.decide(&mut look);
            let description = printable(action.describe(&self.goal.names()));
            match action {
                Action::Done => return Ok(()),
                Action::Halt(reason) => return Err(self.halt(reason, &look)),
                Action::Wait(_) => {
                    if progressed.elapsed() > NOTEWORTHY && announced.replace(action) != Some(action) {
                        tracing::info!("{description}");
                    }
                }
                _ => {
                    tracing::info!("{description}");
                    match self.act(action, &look).await {
                        Ok(()) => {
                            (progressed, pause, announced, failures) = (Instant::now(), FIRST_PAUSE, None, 0);
                            continue;
                        }
                        // An election or a crash can fail any request; the next look shows what became of it.
                        Err(error) if is_repeatable(action) && error.kind == Kind::Failed && failures < RETRIES => {
                            tracing::warn!("{}", printable(&error.message));
                            failures += 1;
                            pause = LONGEST_PAUSE * (1 << failures);
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }

    fn decide(&mut self, look: &mut Look) -> Action {
        let action = self.roll.decide(&self.goal, &look.seen);
        let Action::Wait(Reason::NotBack(member, _)) = action else { return action };
        let Some(note) = self.driver.exit_note(member) else { return action };
        self.causes.push(note);
        look.seen.overdue = true;
        self.roll.decide(&self.goal, &look.seen)
    }

    fn halt(&self, reason: Reason, look: &Look) -> Error {
        let error = self.causes.iter().fold(halted(reason, &self.goal, look), Error::note);
        match self.roll.flight {
            Some(flight) => error
                .note(format!("{} is still out of service; the others were left alone.", self.goal.name(flight.member)))
                .hint("fix the cause and run the same command again; it resumes with that member"),
            None => error.hint("fix the cause and run the same command again; it goes on from here"),
        }
    }

    async fn act(&mut self, action: Action, look: &Look) -> Result<()> {
        if action.changes_cluster() && self.roll.flight.is_none() {
            let lock = self.lock.as_mut().expect("the decision takes the lock first");
            let leader = look.seen.leader().expect("a healthy cluster has a leader");
            // Promptly, or the look that allowed this action would be stale.
            self.observer.promptly(leader, lock.confirm(leader)).await?;
            if let Action::Stop(flight) = action {
                self.driver.prepare(flight.member, flight.from)?;
            }
            self.has_changed = true;
        }
        if let Action::Repair { member, .. } = action {
            self.rolled.repaired.insert(self.goal.name(member).into());
        }
        let landing = self.roll.flight;
        self.roll.begin(action);
        self.state.record(self.driver.file, self.roll.flight)?;
        match self.drive(action).await {
            Some(Err(error)) => {
                tracing::warn!("{}", printable_lines(&error.to_string()));
                self.causes.push(error.to_string());
                self.roll.driver_failed(action);
            }
            Some(Ok(())) => self.roll.succeeded(action, &look.seen),
            None => {
                self.request(action, look, landing).await?;
                self.roll.succeeded(action, &look.seen);
            }
        }
        self.state.record(self.driver.file, self.roll.flight)
    }

    /// `None` if the action is not the driver's.
    async fn drive(&self, action: Action) -> Option<Result<()>> {
        let flight = self.roll.flight?;
        let (from, to) = flight.heading();
        Some(match action {
            Action::Stop(_) => self.driver.stop(flight.member, from, to).await,
            Action::Repair { member, to } => self.driver.repair(member, from, to).await,
            Action::Switch { member, from, to } => self.driver.switch(member, from, to).await,
            Action::Start { member } => self.driver.start(member, from, to).await,
            _ => return None,
        })
    }

    async fn request(&mut self, action: Action, look: &Look, flight: Option<Flight>) -> Result<()> {
        let (observer, seen) = (&self.observer, &look.seen);
        let leader = || seen.leader().expect("a healthy cluster has a leader");
        match action {
            Action::CheckPrerequisites => {
                let preflight = Preflight { options: self.options, driver: &self.driver, observer };
                let plan = preflight.run(&mut self.goal, seen, self.state.owner()).await?;
                plan.dropped_settings.iter().for_each(|setting| tracing::warn!("{}", printable(setting)));
                self.has_checked = true;
            }
            Action::CompareHashes => self.rolled.comparison = Some(agreeing_hashes(observer, seen).await?),
            Action::Lock => self.lock = Some(RollerLock::take(observer, leader(), self.state.owner()).await?),
            Action::Backup => self.rolled.backup = Some(self.backup(look).await?),
            Action::MoveLeader { from, to } => {
                let heir = look.member_id(to).expect("it answered");
                let request = async |mut client: Client| client.move_leader(heir).await;
                observer.promptly(from, observer.ask(from, "move leadership from", request)).await?;
            }
            Action::EnableDowngrade(minor) => self.downgrade(look, DowngradeOptions::Enable(minor.stored())).await?,
            Action::CancelDowngrade => self.downgrade(look, DowngradeOptions::Cancel).await?,
            Action::Land { member, version } => {
                let from = flight.expect("only a member in flight lands").from;
                let member = self.goal.name(member).to_owned();
                self.rolled.moves.extend((from != version).then_some(Move { member, from, to: version }));
            }
            Action::ApplySteps { reached } => self.run_steps(leader(), reached, reached).await?,
            Action::RevertSteps { leaving } => {
                self.run_steps(leader(), leaving, leaving.previous().expect("the target is below it")).await?;
            }
            Action::Rekey => {
                let (keyring, options) = self.options.rekey.as_ref().expect("the goal asks for it");
                let rewritten =
                    crate::encryption::online::rewrite(&observer.connection_to(leader()), keyring, options).await?;
                self.rolled.data_changes.push(rewritten.to_string());
            }
            _ => {}
        }
        Ok(())
    }

    async fn run_steps(&mut self, voter: usize, from: Minor, to: Minor) -> Result<()> {
        let store = crate::online::Store::connect(&self.observer.connection_to(voter)).await?;
        let reports = self.options.steps.run_online(&store, from, to).await?;
        self.rolled.data_changes.extend(reports.iter().map(ToString::to_string));
        Ok(())
    }

    /// Sent to a voter with the newest binary, since one that is already rolled back may not know the call.
    async fn downgrade(&self, look: &Look, options: DowngradeOptions) -> Result<()> {
        let voters = look.seen.reports().filter(|(member, _)| !look.seen.members[*member].learner);
        let (voter, _) = voters.max_by_key(|(_, report)| report.version).expect("a healthy cluster has voters");
        let request = async |client: Client| client.maintenance_client().downgrade(options).await;
        self.observer.ask(voter, "change the downgrade through", request).await.map(drop)
    }

    async fn backup(&mut self, look: &Look) -> Result<PathBuf> {
        let seen = &look.seen;
        // A follower, to spare the leader; of the oldest version, so that either binary can restore the file.
        let voters = seen.reports().filter(|(member, _)| !seen.members[*member].learner);
        let source = voters.min_by_key(|(member, report)| (report.version.minor, Some(*member) == seen.leader()));
        let (source, report) = source.expect("a healthy cluster has voters");
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
        let file = self.driver.file.state_dir.join(format!("backup-{time}-etcd-{}.db", report.version));
        let connection = self.observer.connection_to(source);
        let mut saved = save::live(&connection, &file, save::V2Data::Refuse).await;
        if saved.as_ref().is_err_and(|error| error.kind == Kind::Refused) {
            self.rolled.backup_lacks_v2_data = true;
            saved = save::live(&connection, &file, save::V2Data::Omit).await;
        }
        saved?;
        Ok(file)
    }
}

fn is_repeatable(action: Action) -> bool {
    !matches!(action, Action::ApplySteps { .. } | Action::RevertSteps { .. } | Action::Rekey)
}
