//! Makes a member of a new cluster from a snapshot, with the ids that `etcdutl snapshot restore` would give it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::snapshot;
use crate::error::{Error, IoContext, Result};
use crate::format::raft::{Entry, HardState, Id, NORMAL_ENTRY};
use crate::format::record::{KeyValue, Rev};
use crate::format::request::V2;
use crate::member::disk::Disk;
use crate::member::{
    Changes, Compaction, DataDir, Layout, Member, Membership, Original, Peer, Raft, Replay, VersionFile,
};
use crate::migration::prepare;
use crate::plan::{Goal, Scope};
use crate::text::{count, printable};
use crate::version::{Feature, Minor, Storage};

/// More than a busy cluster writes between a backup and its restore: a week at 1,500 writes a second.
const DEFAULT_BUMP: u64 = 1_000_000_000;
/// Leaves room for thousands of restores below the highest revision that a db can hold.
const MAX_BUMP: u64 = 1_000_000_000_000_000;
const DEFAULT_PEER_URL: &str = "http://localhost:2380";

/// etcdutl's flags, and ours.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Restore {
    /// The directory to make; it must be missing or empty [default: NAME.etcd]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where to put the WAL, if etcd runs with --wal-dir
    #[arg(long, env = "ETCD_WAL_DIR", value_name = "DIR")]
    pub wal_dir: Option<PathBuf>,
    /// This member's name in --initial-cluster
    #[arg(long, default_value = "default")]
    pub name: String,
    /// Every member of the new cluster, as NAME=PEER_URL,... [default: this one alone]
    #[arg(long, value_name = "MEMBERS")]
    pub initial_cluster: Option<String>,
    /// Goes into the ids, so that the new cluster and the old one do not take each other for peers
    #[arg(long, default_value = "etcd-cluster", value_name = "TOKEN")]
    pub initial_cluster_token: String,
    /// This member's peer URLs [default: those in --initial-cluster, or http://localhost:2380]
    #[arg(long, value_name = "URLS")]
    pub initial_advertise_peer_urls: Option<String>,
    /// Add this to the revision and mark it compacted, so that watchers drop their caches; 0 keeps the history
    #[arg(long, default_value_t = DEFAULT_BUMP, value_name = "N", value_parser = clap::value_parser!(u64).range(..=MAX_BUMP))]
    pub bump_revision: u64,
    /// Accept a file with no checksum or a wrong one, such as a db copied from a data directory
    #[arg(long)]
    pub skip_hash_check: bool,
    /// The etcd that will run on the directory [default: the snapshot's]
    #[arg(long, value_name = "VERSION", value_parser = crate::version::parse_version)]
    pub target_version: Option<semver::Version>,
    /// The store that is to hold the data [default: etcd3]
    #[arg(long, value_enum, ignore_case = true, value_name = "STORAGE")]
    pub target_storage: Option<Storage>,
}

impl Default for Restore {
    fn default() -> Self {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("restore")).mut_args(|arg| arg.env(None));
        clap::FromArgMatches::from_arg_matches(&command.get_matches_from(["restore"])).expect("no flag is required")
    }
}

#[derive(Debug, Serialize)]
pub struct Restored {
    pub data_dir: PathBuf,
    pub version: semver::Version,
    pub member_id: Id,
    pub cluster_id: Id,
    pub members: usize,
    pub snapshot_revision: i64,
    pub revision: i64,
}

pub fn restore(file: &Path, options: &Restore) -> Result<Restored> {
    let (id, peers) = options.members()?;
    let root = options.data_dir.clone().unwrap_or_else(|| format!("{}.etcd", options.name).into());
    let layout = Layout::new(&root, options.wal_dir.as_deref());
    // What a killed restore left is the lock's to finish or clear.
    if root.is_file() || DataDir::is_settled(&layout)? {
        check_vacant(&layout)?;
    }
    let mut member = load(file, options).map_err(refusal)?;
    let snapshot_revision = member.v3.history.revision;
    found_cluster(&mut member, id, peers);
    bump(&mut member, options.bump_revision)?;
    let own = member.origin.version;
    let target = options.target_version.clone().unwrap_or(semver::Version::new(own.0, own.1, 0));
    let goal = Goal { storage: options.target_storage, ..Goal::new(target) };
    let report = prepare(&mut member, Scope::WholeCluster, None, &goal, None)?;
    report.refusal()?;
    report.steps.iter().flat_map(|step| &step.notes).for_each(|note| tracing::info!("{note}"));
    let version = report.target;
    announce_version(&mut member, version.minor());
    for alarm in &member.v3.alarms {
        let alarm = super::inspect::alarm_name(alarm);
        tracing::warn!("the snapshot holds the alarm {alarm}; `etcdctl alarm disarm` clears it");
    }

    let made: Vec<_> = [&layout.wal, &layout.root]
        .into_iter()
        .flat_map(|dir| dir.ancestors().take_while(|dir| !dir.exists()))
        .collect();
    let check = || if options.skip_hash_check { Ok(()) } else { snapshot::check_trailer(file) };
    write(&layout, &member, &version, check)
        .inspect_err(|_| made.iter().for_each(|dir| _ = std::fs::remove_dir(dir)))?;
    Ok(Restored {
        data_dir: root.clone(),
        version: version.version,
        member_id: member.id,
        cluster_id: member.cluster_id,
        members: member.membership.members.len(),
        snapshot_revision,
        revision: member.v3.history.revision,
    })
}

/// A bad snapshot stops the restore before anything is in place.
fn refusal(error: Error) -> Error {
    Error { kind: crate::error::Kind::Refused, hints: vec!["use another copy, or an earlier snapshot".into()], ..error }
}

fn load(file: &Path, options: &Restore) -> Result<Member> {
    if file.is_dir() {
        return Err(Error::usage(format!("{} is a directory, not a snapshot", file.display()))
            .note("`migrate snapshot save FILE --data-dir DIR` makes a snapshot of a data directory."));
    }
    let member = Member::load_snapshot(file)?;
    if !options.skip_hash_check && !snapshot::has_trailer(file)? {
        return Err(Error::refused(format!("{} does not end in a checksum", file.display())).note(
            "If it is a db copied from a data directory, pass --skip-hash-check; writes still in its WAL are lost.",
        ));
    }
    Ok(member)
}

/// The checksum takes as long as the rest, so `check` runs beside it, and the files get their place only after both.
fn write(
    layout: &Layout,
    member: &Member,
    version: &VersionFile,
    check: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    let mut dir = DataDir::lock(layout, Disk::default())?;
    let identity = |m: &Member| (m.id, m.cluster_id, m.raft.clone(), m.v3.history.revision);
    if dir.resumed && identity(&dir.load(Replay::Nothing)?) == identity(member) {
        return Ok(());
    }
    check_vacant(layout)?;
    let (staged, checked) = std::thread::scope(|scope| {
        let checked = scope.spawn(check);
        (dir.stage(member, version), checked.join().expect("the check does not panic"))
    });
    checked.map_err(refusal)?;
    dir.commit(staged?, Original::Delete)
}

fn check_vacant(layout: &Layout) -> Result<()> {
    for dir in [&layout.root, &layout.wal].into_iter().filter(|dir| dir.exists()) {
        // A mount point has the first, and `migrate` gives an empty directory the second.
        let counts = |entry: &std::fs::DirEntry| {
            !matches!(entry.file_name().to_str(), Some("lost+found" | "version.txt")) && entry.path() != layout.wal
        };
        if dir.is_file() || dir.read_dir().cannot("list", dir)?.flatten().any(|entry| counts(&entry)) {
            return Err(Error::refused(format!("{} is not an empty directory", dir.display()))
                .hint("restore into a new directory, or move this one aside first"));
        }
    }
    Ok(())
}

/// The state of a cluster whose log holds one entry for each member, as etcdutl leaves it.
fn found_cluster(member: &mut Member, id: Id, members: BTreeMap<Id, Peer>) {
    let (entries, lowest) = (members.len() as u64, *members.keys().next().expect("this member is one"));
    member.id = id;
    member.cluster_id = derive_id(&members.keys().flat_map(|id| id.0.to_be_bytes()).collect::<Vec<_>>());
    let state = HardState { term: 1, vote: lowest.0, commit: entries };
    member.raft = Raft { state, applied: entries, applied_term: 1, tail: Vec::new() };
    member.membership = Membership { members, removed: Default::default(), version: Some(member.origin.version) };
    member.v3.downgrade = None;
    member.origin.membership = member.membership.clone();
}

/// Up to 3.5 etcdutl leaves a member without a cluster version, and a leader that has one never proposes it. So ours
/// hold it as an uncommitted entry too: if one of them leads, it reaches the rest, and if not, it is overwritten.
fn announce_version(member: &mut Member, version: Minor) {
    if version.has(Feature::V2Membership) && member.membership.members.len() > 1 {
        let (path, value) = (b"/0/version".into(), version.stored().into());
        let data = prost::Message::encode_to_vec(&V2 { method: "PUT".into(), path, value, ..V2::default() });
        let raft = &mut member.raft;
        raft.tail.push(Entry { kind: NORMAL_ENTRY, term: raft.state.term, index: raft.applied + 1, data: data.into() });
    }
}

/// Adds the same empty row as etcdutl, so that members restored by either tool have one hash.
fn bump(member: &mut Member, amount: u64) -> Result<()> {
    let history = &mut member.v3.history;
    if amount == 0 {
        return Ok(());
    }
    let revision = history.revision.saturating_add_unsigned(amount);
    if revision >= i64::MAX / 2 {
        return Err(Error::refused("the bumped revision would be too high").hint("lower --bump-revision"));
    }
    let mut marker = Changes::default();
    marker.next_row().put(Rev { main: revision, sub: 0 }, &KeyValue::default());
    history.append(marker, revision);
    history.compact(revision);
    // etcd indexes every key at boot anyway; doing so here too would take as long as the rest of the restore.
    history.compaction = Compaction::LeftToEtcd;
    Ok(())
}

fn derive_id(bytes: &[u8]) -> Id {
    let digest = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, bytes);
    Id(u64::from_be_bytes(*digest.as_ref().first_chunk().expect("SHA-1 has 20 bytes")))
}

impl Restore {
    /// This member's id, and every member.
    fn members(&self) -> Result<(Id, BTreeMap<Id, Peer>)> {
        let advertised = self.initial_advertise_peer_urls.as_deref().map(|urls| peer_urls(items(urls))).transpose()?;
        let mut by_name = BTreeMap::<&str, Vec<&str>>::new();
        match &self.initial_cluster {
            Some(cluster) => {
                for item in items(cluster) {
                    let malformed =
                        || Error::usage(format!("{} in --initial-cluster is not NAME=URL", printable(item)));
                    let (name, url) = item.split_once('=').ok_or_else(malformed)?;
                    by_name.entry(name.trim()).or_default().push(url.trim());
                }
            }
            None => {
                let urls = self.initial_advertise_peer_urls.as_deref().unwrap_or(DEFAULT_PEER_URL);
                by_name.insert(&self.name, items(urls).collect());
            }
        }
        let mut members = BTreeMap::<Id, Peer>::new();
        for (name, urls) in by_name {
            let peer_urls = peer_urls(urls.into_iter())?;
            if let Some(url) = members.values().flat_map(|other| &other.peer_urls).find(|url| peer_urls.contains(url)) {
                return Err(Error::usage(format!("--initial-cluster gives {url} to two members")));
            }
            let id = derive_id((peer_urls.concat() + &self.initial_cluster_token).as_bytes());
            members.insert(id, Peer { id: id.0, name: name.into(), peer_urls, ..Peer::default() });
        }
        let Some((id, own)) = members.iter().find(|(_, peer)| peer.name == self.name) else {
            return Err(Error::usage(format!("--initial-cluster has no member named {}", printable(&self.name)))
                .hint("say with --name which of them this is"));
        };
        if advertised.is_some_and(|advertised| advertised != own.peer_urls) {
            return Err(Error::usage(format!(
                "--initial-advertise-peer-urls differs from {}, which --initial-cluster has for this member",
                own.peer_urls.join(",")
            )));
        }
        Ok((*id, members))
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Sorted, and spelled as etcd hashes them: as typed, but for the scheme's case.
fn peer_urls<'a>(urls: impl Iterator<Item = &'a str>) -> Result<Vec<String>> {
    let check = |text: &str| {
        let (scheme, address) = text.split_once("://")?;
        let scheme = scheme.to_lowercase();
        let bare = !address.contains(['/', '?', '#']) && url::Url::parse(text).is_ok();
        let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let valid = matches!((&*scheme, bare && has_port), ("http" | "https", true) | ("unix" | "unixs", _));
        valid.then(|| format!("{scheme}://{address}"))
    };
    let invalid = |text| Error::usage(format!("{} is not a peer URL; write it as https://HOST:PORT", printable(text)));
    let mut urls = urls.map(|text| check(text).ok_or_else(|| invalid(text))).collect::<Result<Vec<_>>>()?;
    urls.sort();
    if urls.is_empty() { Err(Error::usage("--initial-advertise-peer-urls is empty")) } else { Ok(urls) }
}

impl Display for Restored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { data_dir, version, member_id, cluster_id, snapshot_revision, revision, .. } = self;
        let (minor, members) = (Minor::from(version), count(self.members, "member"));
        writeln!(
            f,
            "Restored {} for etcd {minor}: member {member_id} of cluster {cluster_id} ({members}).",
            data_dir.display()
        )?;
        if revision == snapshot_revision {
            return write!(f, "The revision is the snapshot's, {revision}.");
        }
        write!(
            f,
            "The revision went from {snapshot_revision} to {revision} and is marked compacted, so that watchers reload."
        )
    }
}
