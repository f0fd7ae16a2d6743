//! Takes a snapshot of a running etcd or of a data directory.

use std::path::Path;
use std::time::Duration;

use super::Source;
use super::inspect::v2_keys;
use super::snapshot::{self, Part, Saved};
use crate::client::{Connection, request_failed};
use crate::error::{Error, Result};
use crate::http::Http;
use crate::member::DataDir;
use crate::progress::Progress;
use crate::text::count;
use crate::version::{Feature, Minor};

/// A snapshot cannot hold v2 data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum V2Data {
    Refuse,
    Omit,
}

impl V2Data {
    fn found(self, what: &str) -> Result<()> {
        if self == Self::Omit {
            tracing::warn!("{what}, which the snapshot does not hold");
            return Ok(());
        }
        Err(Error::refused(format!("{what}, which a snapshot cannot hold"))
            .hint("to back it up, stop etcd and copy the data directory")
            .hint("to save the v3 data alone, pass --without-v2-data"))
    }
}

/// Saves a directory's state with its WAL applied.
pub fn directory(source: &Source, file: &Path, v2: V2Data) -> Result<Saved> {
    // Beside a running etcd the rows are known to be of one moment only after they have been written.
    if source.layout().is_some_and(|layout| DataDir::is_in_use(&layout)) {
        return Err(Error::refused(format!("etcd is running on {}", source.path.display()))
            .hint("save from --endpoints instead, or stop it"));
    }
    source.read(|member| {
        let version = member.origin.version;
        if !version.has(Feature::Db) {
            return Err(Error::refused(format!("etcd {version} has only v2 data, which a snapshot cannot hold"))
                .hint("to back it up, copy the data directory"));
        }
        if member.stores_in_use().0 {
            v2.found(&format!("this member has v2 data ({})", count(v2_keys(&member), "key")))?;
        }
        super::unapplied_tail(&member).inspect(|tail| tracing::warn!("{tail}"));
        snapshot::write(&member, version, file)
    })
}

/// Saves from the most advanced of the endpoints that answer.
pub async fn live(connection: &Connection, file: &Path, v2: V2Data) -> Result<Saved> {
    let (endpoint, mut client, status) = most_advanced(connection).await?;
    let revision = status.header().map_or(0, |header| header.revision());
    let patience = connection.command_timeout.unwrap_or(Duration::from_secs(30));
    if status.version().parse().is_ok_and(|minor: Minor| minor.has(Feature::V2Data)) {
        let answer = tokio::time::timeout(patience, shows_v2_data(connection, endpoint)).await;
        match answer.unwrap_or_else(|_| Err(Error::failed("the v2 API did not answer"))) {
            Ok(true) => v2.found("this cluster has v2 keys or users")?,
            Ok(false) => tracing::info!("a snapshot holds only v3 data; the server shows no v2 keys"),
            Err(error) => tracing::warn!("v2 keys, if there are any, are not in the snapshot: {}", error.message),
        }
    }
    let mut part = Part::create(file)?;
    let failed = |cause| request_failed(format!("get a snapshot from {endpoint}"), &cause);
    let mut stream = client.snapshot().await.map_err(failed)?;
    let progress = Progress::new("receiving the snapshot", status.db_size() as u64);
    let stalled = |_| Error::failed(format!("{endpoint} stopped sending its snapshot"));
    while let Some(piece) = tokio::time::timeout(patience, stream.message()).await.map_err(stalled)?.map_err(failed)? {
        part.file.append(piece.blob())?;
        progress.advance(piece.blob().len() as u64);
    }
    let verify = move || {
        snapshot::check_trailer(&part.path)?;
        part.finish(|read| {
            if read.v3.history.revision < revision {
                return Err(Error::failed(format!(
                    "the snapshot is older than revision {revision}, which the server had"
                )));
            }
            read.origin.db.as_ref().map(|db| db.check_pages()).transpose()?;
            read.v3.history.scan("verifying the snapshot", |_| Ok(()), Ok)
        })
    };
    tokio::task::spawn_blocking(verify).await.expect("verifying does not panic")
}

/// With v2 authentication on, the keys may be out of sight, but its users are v2 data too.
async fn shows_v2_data(connection: &Connection, endpoint: &str) -> Result<bool> {
    let http = Http::new(connection)?;
    let auth = http.get(endpoint, "/v2/auth/enable").await?.unwrap_or_default();
    let auth: serde_json::Value = serde_json::from_slice(&auth).unwrap_or_default();
    Ok(auth["enabled"] == true || http.shows_v2_keys(endpoint).await?)
}

async fn most_advanced(connection: &Connection) -> Result<(&str, etcd_client::Client, etcd_client::StatusResponse)> {
    let ask = async |endpoint: &String| {
        let mut client = connection.connect_to(std::slice::from_ref(endpoint)).await?;
        let status = client.status().await.map_err(|cause| request_failed(format!("reach {endpoint}"), &cause))?;
        Ok((client, status))
    };
    let answers: Vec<Result<_>> = futures_util::future::join_all(connection.endpoints.iter().map(ask)).await;
    let first_error = answers.iter().find_map(|answer| answer.as_ref().err().cloned());
    let answered = connection.endpoints.iter().zip(answers).filter_map(|(url, answer)| Some((url, answer.ok()?)));
    // A learner refuses to send one.
    match answered.max_by_key(|(_, (_, status))| (!status.is_learner(), status.raft_term(), status.raft_index())) {
        Some((url, (client, status))) => Ok((url, client, status)),
        None => Err(first_error.unwrap_or_else(|| Error::usage("no endpoint was given"))),
    }
}
