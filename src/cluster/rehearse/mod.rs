//! `cluster rehearse`: the real roll, on a throw-away cluster, under load.

mod load;
mod report;
mod sandbox;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use load::{Audit, Load};
pub use report::{Check, Rehearsal};
pub use sandbox::Sandbox;

use super::preflight::{Options, refusal};
use super::roll::{Binary, check_direction};
use super::roller;
use crate::error::{Kind, Result};

pub struct Script {
    pub bin_dir: PathBuf,
    pub from: Binary,
    pub members: usize,
    pub snapshot: Option<PathBuf>,
    pub etcd_flags: Vec<String>,
    /// Kept afterwards. Without one, a temporary directory is used.
    pub work_dir: Option<PathBuf>,
    pub and_back: bool,
    pub max_stall: Option<Duration>,
}

pub async fn rehearse(script: &Script, mut options: Options) -> Result<Rehearsal> {
    // No API server uses this cluster, so none can be caught without the key.
    options.rekey.iter_mut().for_each(|(_, rekey)| rekey.force = true);
    let target = options.target;
    let mut legs = vec![(script.from, target)];
    legs.extend(script.and_back.then_some((target, script.from)));
    legs.iter().try_for_each(|(from, to)| check_direction(from.minor, *to))?;

    let sandbox = Sandbox::start(script, &options).await.map_err(refusal)?;
    options.process_group = Some(sandbox.process_group());
    let load = Load::start(sandbox.file.connection(&options.connection)).await?;
    let mut checks = Vec::new();
    for (from, to) in legs {
        options.target = to;
        let started = Instant::now();
        let outcome = match roller::apply(&sandbox.file, &options).await {
            Err(error) if error.kind != Kind::Failed && checks.is_empty() => return Err(error),
            // The backup and the originals go with the sandbox.
            outcome => outcome.map(|rolled| roller::Rolled { backup: None, repaired: Default::default(), ..rolled }),
        };
        let failed = outcome.is_err();
        checks.push(Check::new(format!("roll from {from} to {to}"), outcome, started.elapsed()));
        if failed {
            break;
        }
    }
    let audit = load.finish(options.timeout).await;
    Ok(Rehearsal::new(script, target, checks, audit))
}
