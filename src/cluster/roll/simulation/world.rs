//! A model of an etcd cluster and its deployment: raft reduced to log lengths, and etcd's rules for versions.

use crate::cluster::roll::{Binary, Facts, Observation, Report, Seen};
use crate::version::Minor;

// Spelled out rather than read from the version table, so that a wrong row there is caught.
const MOVES_LEADER: Minor = Minor(3, 3);
const DOWNGRADES: Minor = Minor(3, 6);
const LOWEST_PATCHES: [(Minor, u64); 2] = [(Minor(3, 6), 32), (Minor(3, 7), 11)];

#[derive(Clone, Debug)]
pub struct Node {
    pub learner: bool,
    pub running: Option<Binary>,
    pub installed: Binary,
    last_ran: Binary,
    /// An offline migration has made the directory fit for this minor.
    pub repaired_for: Option<Minor>,
    /// An offline migration was cut short, and no etcd starts here until one is run again.
    pub fenced: bool,
    log: u64,
    cluster_version: Minor,
    storage_version: Minor,
    downgrade_to: Option<Minor>,
    follows: Option<usize>,
    term: u64,
    /// Ticks left of each condition.
    pub crashed: u8,
    pub partitioned: u8,
    pub unreachable: u8,
    pub lagging: u8,
    pub stopping: u8,
}

pub struct World {
    pub nodes: Vec<Node>,
    pub leader: Option<usize>,
    pub cluster_version: Minor,
    pub downgrade_to: Option<Minor>,
    facts: Facts,
    term: u64,
    acknowledged: u64,
    ticks: u64,
}

type Verdict = Result<(), &'static str>;

fn ensure(holds: bool, violation: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(violation) }
}

impl World {
    pub fn new(voters: usize, learners: usize, version: Binary, facts: Facts) -> Self {
        let node = |index| Node {
            learner: index >= voters,
            running: Some(version),
            installed: version,
            last_ran: version,
            repaired_for: Some(version.minor),
            fenced: false,
            log: 1,
            cluster_version: version.minor,
            storage_version: version.minor,
            downgrade_to: None,
            follows: Some(0),
            term: 1,
            crashed: 0,
            partitioned: 0,
            unreachable: 0,
            lagging: 0,
            stopping: 0,
        };
        let nodes = (0..voters + learners).map(node).collect();
        let cluster_version = version.minor;
        Self { nodes, leader: Some(0), cluster_version, downgrade_to: None, facts, term: 1, acknowledged: 1, ticks: 0 }
    }

    pub fn voters(&self) -> usize {
        self.nodes.iter().filter(|node| !node.learner).count()
    }

    fn is_connected(node: &Node) -> bool {
        node.running.is_some() && node.partitioned == 0
    }

    /// Whether a write could commit now without this member, which may be none.
    pub fn has_quorum_without(&self, member: Option<usize>) -> bool {
        let mut serving = 0;
        for (index, node) in self.nodes.iter().enumerate() {
            let keeps_up = node.lagging == 0 || node.log >= self.acknowledged;
            serving += usize::from(Some(index) != member && !node.learner && Self::is_connected(node) && keeps_up);
        }
        serving > self.voters() / 2
    }

    pub fn halt(&mut self, member: usize) {
        (self.nodes[member].running, self.nodes[member].follows, self.nodes[member].stopping) = (None, None, 0);
        self.leader.take_if(|leader| *leader == member);
    }

    pub fn boot(&mut self, member: usize) -> Verdict {
        let node = &mut self.nodes[member];
        (node.crashed, node.stopping) = (0, 0);
        let (old, new) = (node.last_ran, node.installed);
        let too_old = new.minor < node.cluster_version || new.minor < node.storage_version && old.minor >= DOWNGRADES;
        if node.running.is_some() || node.fenced || too_old {
            return Ok(());
        }
        (node.running, node.last_ran, node.lagging) = (Some(new), new, node.lagging.max(2));
        if new.minor > old.minor {
            // Files that this minor has run before are fit for it.
            let too_early = LOWEST_PATCHES.iter().any(|&(minor, patch)| minor == new.minor && old.patch < patch);
            ensure(!too_early || node.repaired_for >= Some(new.minor), "data lost: an unrepaired member upgraded")?;
            ensure(!self.facts.v2_data || new.minor != Minor(3, 6), "data lost: v2 keys met 3.6")?;
            ensure(!self.facts.auth_enabled || new.minor != Minor(3, 5), "data lost: 3.4 and 3.5 mixed with auth on")?;
        }
        node.repaired_for = node.repaired_for.max(Some(new.minor));
        let is_near = |other: &Node| other.last_ran.minor.1.abs_diff(new.minor.1) <= 1;
        ensure(self.nodes.iter().all(is_near), "two members are more than one minor apart")
    }

    pub fn move_leader(&mut self, from: usize, to: usize) -> Verdict {
        ensure(self.nodes[from].last_ran.minor >= MOVES_LEADER, "MoveLeader was sent to a member that lacks it")?;
        ensure(!self.nodes[to].learner, "leadership was offered to a learner")?;
        if self.leader == Some(from) && Self::is_connected(&self.nodes[to]) && self.nodes[to].log >= self.acknowledged {
            (self.leader, self.term) = (Some(to), self.term + 1);
        }
        Ok(())
    }

    pub fn enable_downgrade(&mut self, to: Minor) -> Verdict {
        ensure(self.cluster_version >= DOWNGRADES, "a downgrade was enabled on 3.5, which then no longer starts")?;
        if self.leader.is_some() && self.downgrade_to.is_none() && to.1 + 1 == self.cluster_version.1 {
            self.downgrade_to = Some(to);
            self.commit();
        }
        Ok(())
    }

    pub fn cancel_downgrade(&mut self) {
        if self.leader.is_some() {
            self.downgrade_to = None;
            self.commit();
        }
    }

    /// Time passes: supervisors act, a leader is elected, a write commits, and the leader minds the versions.
    pub fn tick(&mut self) -> Verdict {
        self.ticks += 1;
        for member in 0..self.nodes.len() {
            let node = &mut self.nodes[member];
            for ticks in [&mut node.partitioned, &mut node.unreachable, &mut node.lagging] {
                *ticks = ticks.saturating_sub(1);
            }
            if self.ticks.is_multiple_of(3) && node.running.is_some() {
                node.storage_version = node.cluster_version;
            }
            match (node.crashed, node.stopping) {
                (0, 0) => {}
                (1, _) => self.boot(member)?,
                (_, 1) => self.halt(member),
                _ => (node.crashed, node.stopping) = (node.crashed.saturating_sub(1), node.stopping.saturating_sub(1)),
            }
        }
        let is_voting = |node: &Node| !node.learner && Self::is_connected(node);
        if self.nodes.iter().filter(|node| is_voting(node)).count() <= self.voters() / 2 {
            self.leader = None;
            return Ok(());
        }
        if !self.leader.is_some_and(|leader| is_voting(&self.nodes[leader])) {
            let candidates = (0..self.nodes.len()).filter(|&member| is_voting(&self.nodes[member]));
            let rank = |&member: &usize| (self.nodes[member].log, (member as u64 + self.ticks) % 7);
            let elected = candidates.max_by_key(rank).expect("a quorum votes");
            ensure(self.nodes[elected].log >= self.acknowledged, "data lost: the leader lacks an acknowledged write")?;
            (self.leader, self.term) = (Some(elected), self.term + 1);
        }
        if self.ticks.is_multiple_of(2) && self.nodes.iter().all(Self::is_connected) {
            let lowest = self.nodes.iter().map(|node| node.last_ran.minor).min().expect("members exist");
            self.cluster_version = self.downgrade_to.unwrap_or(lowest.max(self.cluster_version));
            self.downgrade_to.take_if(|to| self.nodes.iter().all(|node| node.last_ran.minor == *to));
        }
        self.commit();
        Ok(())
    }

    /// The leader logs one entry, which carries the current versions to every member that keeps up.
    fn commit(&mut self) {
        let Some(leader) = self.leader else { return };
        let (index, mut copies) = (self.nodes[leader].log + 1, 0);
        for member in 0..self.nodes.len() {
            let node = &mut self.nodes[member];
            if !Self::is_connected(node) {
                continue;
            }
            (node.follows, node.term) = (Some(leader), self.term);
            if node.lagging == 0 || member == leader {
                (node.log, node.cluster_version, node.downgrade_to) = (index, self.cluster_version, self.downgrade_to);
                copies += usize::from(!node.learner);
                if node.last_ran.minor < self.cluster_version {
                    self.halt(member);
                }
            }
        }
        if copies > self.voters() / 2 {
            self.acknowledged = index;
        }
    }

    pub fn observe(&self, overdue: bool) -> Observation {
        let has_leader = self.leader.is_some() && self.has_quorum_without(None);
        let see = |node: &Node| {
            let report = node.running.filter(|_| node.unreachable == 0).map(|version| Report {
                version,
                cluster_version: Some(node.cluster_version),
                storage_version: (version.minor >= DOWNGRADES).then_some(node.storage_version),
                downgrade_to: node.downgrade_to.filter(|_| version.minor >= DOWNGRADES),
                leader: node.follows,
                term: node.term,
                applied: node.log,
                read_confirmed: !node.learner && has_leader && node.partitioned == 0 && node.log >= self.acknowledged,
                alarmed: false,
            });
            Seen { learner: node.learner, report }
        };
        Observation { members: self.nodes.iter().map(see).collect(), committed: self.acknowledged, overdue }
    }
}
