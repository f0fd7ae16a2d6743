//! What a roll does to a member's files, where they are on this host.

use std::path::Path;
use std::time::{Duration, Instant};

use super::file::MemberEntry;
use super::roll::Binary;
use crate::error::Result;
use crate::member::disk::{Disk, Ownership};
use crate::member::{DataDir, Layout, Member, Replay, VersionFile};
use crate::migration;
use crate::plan::Goal;
use crate::text::printable_lines;
use crate::tool::restore::{self, Restore};

fn layout(member: &MemberEntry) -> Layout {
    Layout::new(member.data_dir.as_deref().expect("the member is local"), member.wal_dir.as_deref())
}

/// Reads beside the running etcd.
pub fn holds_v2_data(member: &MemberEntry) -> Result<bool> {
    let layout = layout(member);
    Member::read(&layout.root, Some(&layout.wal), Replay::Committed, |member| Ok(member.stores_in_use().0))
}

/// Does what `migrate --target-version` does in an init script, once the member's process has let go of the files.
pub async fn repair(member: &MemberEntry, to: Binary, timeout: Duration) -> Result<()> {
    let (layout, started) = (layout(member), Instant::now());
    // An etcd on its way out lets go of the WAL some time before the db, so only the whole lock tells.
    let is_busy = || DataDir::lock(&layout, Disk::default()).is_err_and(|error| error.message.contains("is in use"));
    while is_busy() && started.elapsed() < timeout {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let report = migration::run(&layout, &Goal::new(to.into()), Disk::default())?;
    tracing::debug!("{}", printable_lines(report.to_string().trim_end()));
    Ok(())
}

/// Keeps a `version.txt` true, where there is one.
pub fn update_version_file(member: &MemberEntry, to: Binary) -> Result<()> {
    let (layout, version) = (layout(member), to.into());
    let path = layout.version_file();
    match VersionFile::read(&layout)?.zip(Ownership::of(&path)) {
        Some((old, owner)) if old.version != version => {
            Disk::default().replace(&path, owner, VersionFile { version, ..old }.to_string().as_bytes())
        }
        _ => Ok(()),
    }
}

pub fn restore(
    snapshot: &Path,
    member: &MemberEntry,
    peer_url: &str,
    cluster: &str,
    token: &str,
    version: Binary,
) -> Result<()> {
    let restore = Restore {
        data_dir: member.data_dir.clone(),
        target_version: Some(version.into()),
        bump_revision: 0,
        name: member.name.clone(),
        initial_cluster: Some(cluster.into()),
        initial_cluster_token: token.into(),
        initial_advertise_peer_urls: Some(peer_url.into()),
        ..Restore::default()
    };
    restore::restore(snapshot, &restore).map(drop)
}
