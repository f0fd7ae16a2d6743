//! Where a roll is to end, and what must hold before it sets out.

use std::collections::BTreeMap;

use super::{Binary, Observation};
use crate::error::{Error, Result};
use crate::text::sample;
use crate::version::{Feature, Minor};

#[derive(Clone, Debug)]
pub struct Seat {
    pub name: String,
    /// The driver can run the offline migration on this member's directory while it is stopped.
    pub repairable: bool,
}

#[derive(Clone, Debug)]
pub struct Goal {
    pub target: Binary,
    /// The binary to use for each minor on the way.
    pub route: BTreeMap<Minor, Binary>,
    /// In the order of the observation's members.
    pub seats: Vec<Seat>,
    pub allow_downtime: bool,
    pub site_steps: bool,
    pub rekey: bool,
}

/// What the prerequisites need to know beyond an observation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    pub auth_enabled: bool,
    pub v2_data: bool,
}

fn convert_hint(target: Binary) -> String {
    format!("stop every member and run `migrate cluster convert --target-version {target}`")
}

/// Refuses to go down from a minor that has no downgrade protocol.
pub fn check_direction(start: Minor, target: Binary) -> Result<()> {
    let hops = start.supported()?.hops_to(target.minor.supported()?);
    match hops.into_iter().find(|(from, to)| to < from && !from.has(Feature::StorageVersion)) {
        None => Ok(()),
        Some((from, to)) => Err(Error::refused(format!("a running cluster cannot go from {from} down to {to}"))
            .note("A member that is rolled back that far exits, or misapplies its peers' entries.")
            .hint(convert_hint(target))),
    }
}

impl Goal {
    pub fn names(&self) -> Vec<&str> {
        self.seats.iter().map(|seat| seat.name.as_str()).collect()
    }

    pub fn name(&self, member: usize) -> &str {
        &self.seats[member].name
    }

    pub fn binary(&self, minor: Minor) -> Option<Binary> {
        if minor == self.target.minor { Some(self.target) } else { self.route.get(&minor).copied() }
    }

    /// Whether a member that runs `from` can go straight to the minor `to`, one above.
    pub(super) fn may_leave(&self, member: usize, from: Binary, to: Minor) -> bool {
        self.seats[member].repairable || from.patch >= to.lowest_prior_patch()
    }

    pub fn ends_v2_data(&self, cluster_version: Minor) -> bool {
        cluster_version.has(Feature::V2Data) && !self.target.minor.has(Feature::V2Data)
    }

    /// Refuses a roll of which any hop is unsafe or impossible, before the first is made.
    pub fn check(&self, seen: &Observation, facts: Facts) -> Result<()> {
        let start = seen.cluster_version().ok_or_else(|| Error::refused("the cluster has no version yet"))?;
        let target = self.target.minor;
        let convert = convert_hint(self.target);
        check_direction(start, self.target)?;
        if let Some((member, report)) = seen.reports().find(|(_, report)| Some(report.version.minor) > start.next())
            && start < Minor::NEWEST
        {
            let (name, version) = (self.name(member), report.version);
            return Err(Error::refused(format!(
                "{name} runs {version}, more than one minor above the cluster's {start}"
            ))
            .hint(convert));
        }
        // Once they are mixed, going on ends that as soon as going back does.
        let is_mixed = seen.reports().any(|(_, report)| !report.version.minor.shares_auth_with(start));
        if facts.auth_enabled && !start.shares_auth_with(target) && !is_mixed {
            return Err(Error::refused("a cluster with authentication on cannot roll between 3.4 and 3.5")
                .note("While both run, a password set through 3.5 is stored wrongly by 3.4, and `auth status` crashes it.")
                .hint(format!("{convert}, or disable authentication for the roll")));
        }
        if facts.v2_data && self.ends_v2_data(start) {
            return Err(Error::refused(format!("the cluster holds v2 data, which etcd {target} cannot"))
                .hint(format!("{convert}, adding --v2-data convert or --v2-data drop")));
        }
        let moves = seen.reports().any(|(_, report)| report.version != self.target);
        if moves && seen.voters() < 3 && !self.allow_downtime {
            let voters = crate::text::count(seen.voters(), "voting member");
            return Err(Error::refused(format!("with {voters}, the cluster is down while one restarts"))
                .hint("pass --allow-downtime to accept that, or grow the cluster to three voters"));
        }
        start.hops_to(target).into_iter().try_for_each(|(from, to)| self.check_hop(seen, start, from, to))
    }

    fn check_hop(&self, seen: &Observation, start: Minor, from: Minor, to: Minor) -> Result<()> {
        if self.binary(to).is_none() {
            return Err(Error::refused(format!("no etcd {to} is known, and the roll passes through it"))
                .hint(format!("add a {to} release to `versions` in the cluster file, or put one in `bin_dir`")));
        }
        if to < from {
            return Ok(());
        }
        let passes = |member, binary: Option<Binary>| binary.is_some_and(|binary| self.may_leave(member, binary, to));
        let stuck: Vec<_> = seen
            .reports()
            .filter(|(_, report)| report.version.minor <= from)
            .filter(|&(member, report)| {
                let as_it_is = (from == start || report.version.minor == from).then_some(report.version);
                !passes(member, as_it_is) && !passes(member, self.binary(from))
            })
            .map(|(member, _)| self.name(member))
            .collect();
        if stuck.is_empty() {
            return Ok(());
        }
        let lowest = Binary { minor: from, patch: to.lowest_prior_patch() };
        Err(Error::refused(format!("{} must run {lowest} or a later patch before {to}", sample(stuck)))
            .hint(format!("add such a {from} release to `versions`, and the roll passes through it"))
            .hint("or let the driver repair each stopped member: give it `data_dir` or a `repair` command"))
    }
}
