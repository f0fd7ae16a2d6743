//! The cluster file: the members, and how to stop, switch and start them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::live::Address;
use super::roll::Binary;
use crate::client::Connection;
use crate::error::{Error, IoContext, Result};
use crate::version::Minor;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DriverKind {
    #[default]
    Process,
    Commands,
    StaticPod,
}

/// Argument lists with `{placeholders}`. No shell reads them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Commands {
    pub check: Vec<String>,
    pub stop: Vec<String>,
    pub repair: Vec<String>,
    pub switch: Vec<String>,
    pub start: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemberEntry {
    pub name: String,
    pub endpoint: String,
    /// Where `/version` is served, if `--listen-client-http-urls` has moved it.
    pub http_endpoint: Option<String>,
    pub data_dir: Option<PathBuf>,
    pub wal_dir: Option<PathBuf>,
    pub manifest: Option<PathBuf>,
    #[serde(default)]
    pub vars: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterFile {
    pub driver: DriverKind,
    pub members: Vec<MemberEntry>,
    #[serde(default)]
    pub versions: Vec<Binary>,
    pub bin_dir: Option<PathBuf>,
    pub image: Option<String>,
    #[serde(default)]
    pub commands: Commands,
    pub cacert: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// Holds the backups and the record of the member in flight.
    #[serde(default)]
    pub state_dir: PathBuf,
    /// The file's own folder, in which commands run.
    #[serde(skip)]
    pub folder: PathBuf,
}

impl ClusterFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut file: Self = crate::yaml::read(path)?;
        let absolute = std::path::absolute(path).cannot("resolve", path)?;
        let folder = absolute.parent().expect("a file has a parent").to_owned();
        if file.state_dir.is_empty() {
            file.state_dir = absolute.with_extension("state");
        }
        // With the commands driver these are paths on other hosts.
        let is_local = file.driver != DriverKind::Commands;
        let of_members = file.members.iter_mut().filter(|_| is_local);
        let of_members =
            of_members.flat_map(|member| [&mut member.data_dir, &mut member.wal_dir, &mut member.manifest]);
        let optional = [&mut file.bin_dir, &mut file.cacert, &mut file.cert, &mut file.key].into_iter();
        for relative in optional.chain(of_members).flatten().chain([&mut file.state_dir]) {
            *relative = folder.join(&*relative);
        }
        file.folder = folder;
        file.validate().map_err(|error| error.within(path.display()))?;
        Ok(file)
    }

    fn validate(&self) -> Result<()> {
        let require = |holds: bool, what: &str| if holds { Ok(()) } else { Err(Error::usage(what)) };
        require(!self.members.is_empty(), "`members` is empty")?;
        require(self.cert.is_some() == self.key.is_some(), "`cert` and `key` go together")?;
        let mut taken = BTreeSet::new();
        for member in &self.members {
            let paths = [("data_dir", &member.data_dir), ("manifest", &member.manifest)];
            let paths = paths.into_iter().filter(|_| self.driver != DriverKind::Commands);
            let paths = paths.filter_map(|(field, path)| Some((field, path.as_ref()?.display().to_string())));
            let names = [("name", member.name.clone()), ("endpoint", member.endpoint.clone())];
            if let Some((field, value)) = paths.chain(names).find(|pair| !taken.insert(pair.clone())) {
                return Err(Error::usage(format!("two members have the {field} {value}")));
            }
        }
        let mut minors = BTreeSet::new();
        require(self.versions.iter().all(|v| minors.insert(v.minor)), "`versions` names two releases of one minor")?;
        let Commands { check, stop, repair, switch, start } = &self.commands;
        let has_hooks = [stop, repair, switch, start].iter().any(|command| !command.is_empty());
        require(!has_hooks || self.driver == DriverKind::Commands, "only the commands driver runs these `commands`")?;
        match self.driver {
            DriverKind::Process => {
                require(self.bin_dir.is_some(), "the process driver needs `bin_dir`")?;
                require(self.members.iter().all(|m| m.data_dir.is_some()), "the process driver needs each `data_dir`")
            }
            DriverKind::StaticPod => require(
                self.members.iter().all(|m| m.manifest.is_some()),
                "the static-pod driver needs each `manifest`",
            ),
            DriverKind::Commands => require(
                [check, stop, switch, start].iter().all(|command| !command.is_empty()),
                "the commands driver needs `check`, `stop`, `switch` and `start` under `commands`",
            ),
        }
    }

    /// The flags' connection, with the file's certificates where the flags give none.
    pub fn connection(&self, flags: &Connection) -> Connection {
        let mut connection = flags.clone();
        connection.endpoints = self.members.iter().map(|member| member.endpoint.clone()).collect();
        connection.cacert = connection.cacert.or_else(|| self.cacert.clone());
        if connection.cert.is_none() {
            (connection.cert, connection.key) = (self.cert.clone(), self.key.clone());
        }
        connection
    }

    pub fn addresses(&self) -> Vec<Address> {
        let address = |member: &MemberEntry| Address {
            name: member.name.clone(),
            endpoint: member.endpoint.clone(),
            http_endpoint: member.http_endpoint.clone(),
        };
        self.members.iter().map(address).collect()
    }

    /// The release to use for each minor: the one in `versions`, else the newest `etcd-X.Y.Z` in `bin_dir`.
    pub fn route(&self) -> Result<BTreeMap<Minor, Binary>> {
        let mut found = Vec::new();
        if let Some(dir) = &self.bin_dir {
            for entry in std::fs::read_dir(dir).cannot("list", dir)? {
                let name = entry.cannot("list", dir)?.file_name();
                let suffix = name.to_str().and_then(|name| name.strip_prefix("etcd-"));
                found.extend(suffix.and_then(|text| text.parse().ok().filter(|v: &Binary| v.to_string() == text)));
            }
        }
        found.sort();
        Ok(found.iter().chain(&self.versions).map(|binary| (binary.minor, *binary)).collect())
    }

    /// A version as typed: a bare minor means the route's release of it.
    pub fn resolve(&self, typed: &str) -> Result<Binary> {
        let binary: Binary = typed.parse()?;
        if typed.matches('.').count() > 1 {
            return Ok(binary);
        }
        self.route()?.get(&binary.minor.supported()?).copied().ok_or_else(|| {
            Error::refused(format!("no release of etcd {} is known", binary.minor)).hint(
                "give the patch too, add one to `versions` in the cluster file, or put one in the binaries' folder",
            )
        })
    }
}
