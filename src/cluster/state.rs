//! The roller's state directory: its identity, and the record of the member in flight.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::file::ClusterFile;
use super::roll::Flight;
use crate::error::{Error, IoContext, Result};

const JOURNAL: &str = "roll.json";

#[derive(Default, Serialize, Deserialize)]
struct Journal {
    /// How this state directory is known in the cluster's lock.
    owner: String,
    in_flight: Option<(String, Flight)>,
}

pub struct State {
    path: PathBuf,
    journal: Journal,
    _lock: Option<File>,
}

impl State {
    /// For a plan: creates and locks nothing.
    pub fn peek(dir: &Path) -> Result<Self> {
        let path = dir.join(JOURNAL);
        Ok(Self { journal: read(&path)?.unwrap_or_default(), path, _lock: None })
    }

    pub fn open(dir: &Path) -> Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir).cannot("create", dir)?;
        let lock = File::open(dir).cannot("open", dir)?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                return Err(
                    Error::refused(format!("another roller is at work in {}", dir.display())).hint("let it finish")
                );
            }
            locked => locked.map_err(io::Error::from).cannot("lock", dir)?,
        }
        let mut state = Self { _lock: Some(lock), ..Self::peek(dir)? };
        if state.journal.owner.is_empty() {
            let host = nix::unistd::gethostname().unwrap_or_default();
            state.journal.owner = format!("{}:{} ({:08x})", host.display(), dir.display(), fastrand::u32(..));
            write(&state.path, &state.journal)?;
        }
        Ok(state)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn owner(&self) -> &str {
        &self.journal.owner
    }

    pub fn flight(&self, file: &ClusterFile) -> Result<Option<Flight>> {
        let Some((name, flight)) = &self.journal.in_flight else { return Ok(None) };
        let member = file.members.iter().position(|member| member.name == *name).ok_or_else(|| {
            Error::refused(format!("an earlier run stopped {name}, which the cluster file no longer lists"))
                .hint(format!("if that member has been removed from the cluster, delete {}", self.path.display()))
        })?;
        let mut flight = *flight;
        flight.member = member;
        Ok(Some(flight))
    }

    pub fn record(&mut self, file: &ClusterFile, flight: Option<Flight>) -> Result<()> {
        if self.flight(file)? == flight {
            return Ok(());
        }
        self.journal.in_flight = flight.map(|flight| (file.members[flight.member].name.clone(), flight));
        write(&self.path, &self.journal)
    }
}

pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).cannot("read", path),
    }
}

/// A crash leaves the old content or the new. Only the owner can read it.
pub(super) fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let replace = || {
        let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
        file.write_all(&serde_json::to_vec_pretty(value)?)?;
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist(path)?)
    };
    replace().cannot("write", path)?;
    sync_folder_of(path)
}

pub(super) fn sync_folder_of(path: &Path) -> Result<()> {
    File::open(path.with_file_name(".")).and_then(|folder| folder.sync_all()).cannot("sync the folder of", path)
}
