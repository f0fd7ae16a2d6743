//! From a loaded member to one that is ready to be written: all of a migration that `plan` and the run share.

use std::path::Path;

use super::report::{Action, Report, StepReport};
use crate::error::{Kind, Result};
use crate::member::{Member, VersionFile};
use crate::plan::{self, Found, Goal, Plan, Scope, Step};
use crate::site::{self, Ledger};
use crate::steps;
use crate::version::Storage;

/// Plans, and runs the steps on `member`. If the report has blockers the member must not be written, and
/// [`Report::refusal`] makes them an error. Site steps spill large changes into `scratch`, or else `$TMPDIR`.
pub fn prepare(
    member: &mut Member,
    scope: Scope,
    recorded: Option<VersionFile>,
    goal: &Goal,
    scratch: Option<&Path>,
) -> Result<Report> {
    goal.check()?;
    member.origin.warnings.iter().for_each(|damage| tracing::warn!("{}; older files make up for it", damage.message));
    let found = steps::survey(member, scope, recorded, &goal.data_prefix)?;
    let plan = plan::plan(&found, goal);
    let mut report = Report::of_plan(member, &found, &plan);
    if report.blockers.is_empty() {
        let mut run = Run { member, found: &found, plan: &plan, goal, scratch, report: &mut report };
        run.all_steps().or_else(|error| report.block(error))?;
    }
    // A member of several leaves the cluster version to its leader.
    if scope != Scope::OneOfSeveral {
        member.membership.version = Some(goal.minor());
    }
    report.revision = (plan.target.storage == Storage::Etcd3).then_some(member.v3.history.revision);
    Ok(report)
}

struct Run<'a> {
    member: &'a mut Member,
    found: &'a Found,
    plan: &'a Plan,
    goal: &'a Goal,
    scratch: Option<&'a Path>,
    report: &'a mut Report,
}

impl Run<'_> {
    /// Site steps need the data in the v3 store, so they come last, or just before it leaves for v2.
    fn all_steps(&mut self) -> Result<()> {
        let (all, now) = (&self.plan.steps, jiff::Timestamp::now());
        let leaves_v3 = all.iter().position(|step| *step == Step::V3ToV2);
        let mut site_steps = 0;
        for (n, step) in all.iter().enumerate() {
            if leaves_v3 == Some(n) {
                site_steps = self.site_steps(n, true)?;
            }
            self.report.steps[n + site_steps].notes = steps::run(step, all, self.member, now)?;
        }
        if leaves_v3.is_none() {
            self.site_steps(all.len(), self.plan.target.storage == Storage::Etcd3)?;
        }
        Ok(())
    }

    /// Runs those that are due, reports them at position `at`, and returns their number.
    fn site_steps(&mut self, at: usize, in_v3: bool) -> Result<usize> {
        let (site, to) = (&self.goal.site, self.goal.minor());
        let from = self.found.recorded.as_ref().map_or(self.found.version, VersionFile::minor);
        // Even with no steps file, a rollback must not leave behind a step that belongs to the later version.
        if site.is_empty() && to >= from {
            return Ok(0);
        }
        let ledger = Ledger::read(self.member)?;
        let due = site.due(&ledger, from, to);
        if self.found.scope == Scope::OneOfSeveral {
            match due {
                Ok(due) => self.report.pending = due,
                // The master must still boot.
                Err(error) if to >= from && error.kind == Kind::Refused => tracing::warn!("{error}"),
                Err(error) => return Err(error),
            }
            return Ok(0);
        }
        let due = due?;
        if due.is_empty() {
            return Ok(0);
        }
        if !in_v3 {
            return Err(site::needs_etcd3());
        }
        let reports = site.run(self.member, &ledger, &due, self.scratch)?;
        let reported =
            |(due, keys): (&site::Due, _)| StepReport { keys: Some(keys), ..StepReport::new(&Step::Site(due.clone())) };
        self.report.steps.splice(at..at, due.iter().zip(reports).map(reported));
        self.report.action = Action::Rewrite;
        Ok(due.len())
    }
}
