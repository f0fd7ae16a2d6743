//! Local bookkeeping that would stop the target, or mislead it. Writing the directory afresh is the repair.

use super::{Found, Goal, Scope, Step};
use crate::version::Feature;

/// The one release before 3.6 that takes its members from the db.
const READS_MEMBERS_FROM_DB: semver::Version = semver::Version::new(3, 5, 0);

/// With `rewrite_anyway`, only the repairs that an operator could notice are listed.
pub fn needed(found: &Found, goal: &Goal, rewrite_anyway: bool) -> Vec<Step> {
    let target = goal.minor();
    let mut steps = Vec::new();

    let unmet: Vec<_> = (found.files_need.iter().filter(|feature| !target.has(**feature)))
        .chain(found.files_forbid.iter().filter(|feature| target.has(**feature)))
        .collect();
    if !rewrite_anyway {
        use Feature::*;
        let in_db = |feature: &&Feature| matches!(feature, Db | OptionalFreelist | SnapDbSwap | StorageVersion);
        let too_new = found.files_version.is_some_and(|version| version > target);
        steps.extend((too_new || !unmet.iter().all(in_db)).then_some(Step::FoldLog));
        steps.extend(unmet.iter().any(in_db).then_some(Step::RenewDb));
    }

    // 3.5 does not start with a downgrade pending to any version but its own.
    let in_the_way = found.downgrade.is_some_and(|to| to != target && !target.has(Feature::StorageVersion));
    if found.scope != Scope::OneOfSeveral && found.downgrade.is_some() && (in_the_way || rewrite_anyway) {
        steps.push(Step::EndDowngrade);
    }

    let drift = &found.drift;
    let believes_db = !target.has(Feature::V2Membership) || goal.version == READS_MEMBERS_FROM_DB;
    if drift.any && target.has(Feature::Db) && (believes_db || rewrite_anyway || !steps.is_empty()) {
        let before = steps.len();
        let some = |members: &Vec<_>| Some(members.clone()).filter(|members| !members.is_empty());
        steps.extend(some(&drift.zombies).map(|members| Step::RemoveZombies { members }));
        steps.extend(some(&drift.false_learners).map(|members| Step::PromoteFalseLearners { members }));
        steps.extend((steps.len() == before).then_some(Step::RebuildMemberList));
    }
    steps
}
