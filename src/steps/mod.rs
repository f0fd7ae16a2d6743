//! The built-in steps. Each changes a loaded member; none touches a file.

mod survey;
mod v2_auth;
mod v2_to_v3;
mod v3_to_v2;

use jiff::Timestamp;
pub use survey::survey;

use crate::error::Result;
use crate::member::Member;
use crate::plan::Step;

/// Runs one step of `plan`, and returns what it has to tell.
pub fn run(step: &Step, plan: &[Step], member: &mut Member, now: Timestamp) -> Result<Vec<String>> {
    match step {
        Step::V2ToV3 => {
            // Leases are attached in the same stroke, so that the keys keep their revisions.
            let attach = plan.iter().find_map(|step| match step {
                Step::AttachLease { directory, seconds } => Some((directory.as_bytes(), *seconds)),
                _ => None,
            });
            return v2_to_v3::convert(member, attach, now);
        }
        Step::V3ToV2 => return v3_to_v2::convert(member, now),
        Step::DropV2 { .. } => drop(member.v2.take_data()),
        Step::EndDowngrade => member.v3.downgrade = None,
        // The writer derives each version's bookkeeping from the true state, so these need nothing more.
        Step::Hop { .. } | Step::AttachLease { .. } | Step::FoldLog | Step::RenewDb => {}
        Step::RemoveZombies { .. } | Step::PromoteFalseLearners { .. } | Step::RebuildMemberList => {}
        Step::Site(_) => unreachable!("site steps run in `site`"),
    }
    Ok(Vec::new())
}
