//! An operator who reruns the roll until it finishes, a driver that fails or lies, and the properties.

use super::world::World;
use crate::cluster::roll::decide::Gate;
use crate::cluster::roll::{Action, Binary, Facts, Flight, Goal, Roll, Seat};
use crate::version::Minor;

/// Ticks without progress after which a run is overdue. Faults last up to 40, so both outcomes occur.
const PATIENCE: u32 = 12;
const MOST_TICKS: u32 = 3_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Stop,
    Repair,
    Switch,
    Start,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Its supervisor restarts it after so many ticks.
    Crash(usize, u8),
    /// Cut off from its peers, but not from the roller.
    Partition(usize, u8),
    /// Cut off from the roller, but not from its peers.
    Unreachable(usize, u8),
    Lag(usize, u8),
    Election,
    HookFails {
        hook: Hook,
        after_working: bool,
    },
    /// Reports success and does nothing.
    HookLies(Hook),
    /// The next stop returns before the process has ended, as a kubelet's does.
    SlowStop,
    KillRoller {
        after_working: bool,
    },
    /// The operator kills the roller and asks for the version that the cluster started with.
    TurnBack,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub voters: usize,
    pub learners: usize,
    pub from: Binary,
    pub to: Binary,
    /// The patch on offer for the minors on the way.
    pub route_patch: u64,
    /// One bit per member.
    pub repairable: u8,
    pub allow_downtime: bool,
    pub facts: Facts,
    /// Each with the ticks since the one before.
    pub faults: Vec<(u8, Fault)>,
}

#[derive(Clone, Copy)]
pub struct Bug {
    pub gates: &'static [Gate],
    pub skips_prerequisites: bool,
}

struct Simulation<'a> {
    case: &'a Case,
    bug: Bug,
    world: World,
    goal: Goal,
    roll: Roll,
    on_disk: Option<Flight>,
    /// Faults that wait for their hook or action.
    armed: Vec<Fault>,
    waited: u32,
    backed_up: bool,
    /// Whether a run towards the present target has passed the prerequisites.
    accepted: bool,
}

pub fn simulate(case: &Case, bug: Bug) -> Result<(), &'static str> {
    let seat = |member: usize| Seat { name: String::new(), repairable: case.repairable >> member & 1 == 1 };
    let goal = Goal {
        target: case.to,
        route: (0..=7).map(|n| (Minor(3, n), Binary { minor: Minor(3, n), patch: case.route_patch })).collect(),
        seats: (0..case.voters + case.learners).map(seat).collect(),
        allow_downtime: case.allow_downtime,
        site_steps: true,
        rekey: true,
    };
    let world = World::new(case.voters, case.learners, case.from, case.facts);
    let (roll, armed) = (Roll::default(), Vec::new());
    let mut simulation =
        Simulation { case, bug, world, goal, roll, on_disk: None, armed, waited: 0, backed_up: false, accepted: false };
    let (mut faults, mut quiet) = (case.faults.iter().peekable(), 0);
    for _ in 0..MOST_TICKS {
        while let Some((_, fault)) = faults.next_if(|(gap, _)| *gap <= quiet) {
            simulation.inject(*fault);
            quiet = 0;
        }
        quiet = quiet.saturating_add(1);
        if simulation.step()? {
            return Ok(());
        }
        simulation.world.tick()?;
    }
    Err("the roll did not finish although the faults stopped")
}

impl Simulation<'_> {
    fn inject(&mut self, fault: Fault) {
        let size = self.world.nodes.len();
        match fault {
            Fault::Crash(member, ticks) => {
                let node = &mut self.world.nodes[member % size];
                if node.running.is_some() && node.stopping == 0 {
                    node.crashed = ticks;
                    self.world.halt(member % size);
                }
            }
            Fault::Partition(member, ticks) => self.world.nodes[member % size].partitioned = ticks,
            Fault::Unreachable(member, ticks) => self.world.nodes[member % size].unreachable = ticks,
            Fault::Lag(member, ticks) => self.world.nodes[member % size].lagging = ticks,
            Fault::Election => self.world.leader = None,
            Fault::TurnBack => {
                (self.goal.target, self.accepted) = (self.case.from, false);
                self.rerun();
            }
            _ => self.armed.push(fault),
        }
    }

    fn take(&mut self, wanted: impl Fn(&Fault) -> bool) -> Option<Fault> {
        self.armed.iter().position(wanted).map(|position| self.armed.remove(position))
    }

    fn rerun(&mut self) {
        (self.roll, self.waited) = (Roll::resume(self.on_disk), 0);
    }

    /// One look and one action. True when the roll has finished or was refused.
    fn step(&mut self) -> Result<bool, &'static str> {
        let seen = self.world.observe(self.waited > PATIENCE);
        let action = self.roll.decide_behind(self.bug.gates, &self.goal, &seen);
        match action {
            Action::Wait(_) => {
                self.waited += 1;
                return Ok(false);
            }
            Action::Halt(_) => {
                self.rerun();
                return Ok(false);
            }
            Action::Done => return self.check_end().map(|()| true),
            Action::CheckPrerequisites => {
                let facts = if self.bug.skips_prerequisites { Facts::default() } else { self.case.facts };
                match self.goal.check(&seen, facts) {
                    Ok(()) => self.accepted = true,
                    Err(_) if self.accepted => return Err("a roll was refused half-way"),
                    Err(_) => return Ok(true),
                }
            }
            _ if action.changes_cluster() && !self.backed_up => return Err("a change was made before the backup"),
            _ => {}
        }
        self.waited = 0;
        self.roll.begin(action);
        self.on_disk = self.roll.flight;
        let kill = self.take(|fault| matches!(fault, Fault::KillRoller { .. }));
        if kill == Some(Fault::KillRoller { after_working: false }) {
            if let Action::Repair { member, .. } = action {
                self.world.nodes[member].fenced = self.world.nodes[member].running.is_none();
            }
        } else if self.perform(action)? {
            self.roll.succeeded(action, &seen);
        } else {
            self.roll.driver_failed(action);
        }
        match kill {
            Some(_) => self.rerun(),
            None => self.on_disk = self.roll.flight,
        }
        Ok(false)
    }

    /// False if the driver reports a failure.
    fn perform(&mut self, action: Action) -> Result<bool, &'static str> {
        let hook = match action {
            Action::Stop(_) => Hook::Stop,
            Action::Repair { .. } => Hook::Repair,
            Action::Switch { .. } => Hook::Switch,
            Action::Start { .. } => Hook::Start,
            _ => return self.work(action),
        };
        let fault = self.take(|f| matches!(f, Fault::HookLies(h) | Fault::HookFails { hook: h, .. } if *h == hook));
        match fault {
            // Nothing that a member reports shows whether its files were repaired: that hook has to be believed.
            Some(Fault::HookLies(Hook::Repair)) | None => self.work(action),
            // Nor does it show a stop that is still to take effect: a start has to cancel that, or fail.
            Some(Fault::HookLies(Hook::Start)) if self.world.nodes.iter().any(|node| node.stopping > 0) => {
                self.work(action)
            }
            Some(Fault::HookFails { after_working: true, .. }) => self.work(action).map(|_| false),
            Some(fault) => Ok(matches!(fault, Fault::HookLies(_))),
        }
    }

    fn work(&mut self, action: Action) -> Result<bool, &'static str> {
        match action {
            Action::Backup => self.backed_up = true,
            Action::MoveLeader { from, to } => self.world.move_leader(from, to)?,
            Action::EnableDowngrade(to) => self.world.enable_downgrade(to)?,
            Action::CancelDowngrade => self.world.cancel_downgrade(),
            Action::Stop(Flight { member, .. }) => self.stop(member)?,
            Action::Repair { member, to } => {
                let node = &mut self.world.nodes[member];
                if node.running.is_some() {
                    // The offline migration finds the directory locked.
                    return Ok(false);
                }
                (node.fenced, node.repaired_for) = (false, node.repaired_for.max(Some(to.minor)));
            }
            Action::Switch { member, to, .. } => self.world.nodes[member].installed = to,
            Action::Start { member } => self.world.boot(member)?,
            _ => {}
        }
        Ok(true)
    }

    fn stop(&mut self, member: usize) -> Result<(), &'static str> {
        let costs_quorum = self.world.has_quorum_without(None) && !self.world.has_quorum_without(Some(member));
        if costs_quorum && (self.world.voters() >= 3 || !self.case.allow_downtime) {
            return Err("a stop cost quorum");
        }
        self.world.nodes[member].crashed = 0;
        match self.take(|fault| *fault == Fault::SlowStop) {
            Some(_) => self.world.nodes[member].stopping = 4,
            None => self.world.halt(member),
        }
        Ok(())
    }

    fn check_end(&self) -> Result<(), &'static str> {
        let target = self.goal.target;
        let has_arrived = self.world.nodes.iter().all(|node| node.running == Some(target))
            && self.world.cluster_version == target.minor;
        // With a gate dropped, the planted bug is to be caught by the quorum property and not by this one.
        if has_arrived || self.bug.gates.len() < 3 { Ok(()) } else { Err("the roll ended short of its target") }
    }
}
