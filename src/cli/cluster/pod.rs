//! `migrate cluster pod`: the static-pod driver's calls, one at a time.

use std::path::PathBuf;

use crate::cli::output::{Output, Verdict};
use crate::cluster::driver::StaticPod;
use crate::cluster::roll::Binary;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    call: Call,
    /// The manifest that the kubelet reads
    #[arg(long, global = true, default_value = "/etc/kubernetes/manifests/etcd.yaml", value_name = "FILE")]
    manifest: PathBuf,
    /// The image to use, with {version} in it [default: the manifest's own, retagged]
    #[arg(long, global = true, value_name = "TEMPLATE")]
    image: Option<String>,
}

#[derive(clap::Subcommand)]
enum Call {
    /// Check that the manifest can be translated, and print the image that it would name
    Check { version: Binary },
    /// Move the manifest into the folder above
    Stop,
    /// Translate the stopped manifest
    Switch { version: Binary },
    /// Move the manifest back
    Start,
}

pub fn run(args: Args, output: &Output) -> Result<Verdict> {
    let pod = StaticPod { manifest: &args.manifest, image: args.image.as_deref() };
    match args.call {
        Call::Check { version } => return output.print(&pod.check(None, &[version])?.0.concat()),
        Call::Stop => pod.stop()?,
        Call::Switch { version } => pod.switch(version)?.iter().for_each(|change| tracing::info!("{change}")),
        Call::Start => pod.start()?,
    }
    Ok(Verdict::Done)
}
