//! `migrate` itself, and `migrate plan`.

use super::flags::{DirFlags, GoalFlags};
use super::kubernetes::KubernetesFlags;
use super::output::{Output, Verdict};
use crate::error::Result;
use crate::member::disk::Disk;
use crate::migration;

#[derive(clap::Args)]
#[group(id = "migration")]
pub struct Args {
    #[command(flatten)]
    dir: DirFlags,
    #[command(flatten)]
    goal: GoalFlags,
    #[command(flatten)]
    kubernetes: KubernetesFlags,
}

pub fn run(args: &Args, output: &Output) -> Result<Verdict> {
    let (layout, goal) = (args.dir.layout()?, args.goal.goal()?);
    let report = migration::run(&layout, &goal, Disk::default())?;
    output.print(&report)?;
    args.kubernetes.install_binaries(&goal.version)?;
    Ok(Verdict::Done)
}

pub fn plan(args: &Args, output: &Output) -> Result<Verdict> {
    let report = migration::preview(&args.dir.layout()?, &args.goal.goal()?)?;
    output.print(&report)?;
    report.refusal().map(|()| Verdict::Done)
}
