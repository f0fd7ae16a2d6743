//! The built-in site step: keys under a directory that would never expire get a lease.

use std::time::Duration;

use serde::Deserialize;

use super::Direction;
use super::task::Stored;
use crate::format::record::Lease;
use crate::online::{Edit, Fate};

pub const NAME: &str = "attach-lease";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    prefix: Option<String>,
    duration: Option<String>,
}

pub struct AttachLease {
    /// Ends in a slash, so that `events` does not cover `events.example.com`.
    pub directory: String,
    pub duration: Duration,
}

impl AttachLease {
    /// `data_prefix` ends in a slash. The error says what is wrong with the config.
    pub fn configure(config: serde_json::Value, data_prefix: &str) -> Result<Self, String> {
        let Config { prefix, duration } = serde_json::from_value(config).map_err(|cause| cause.to_string())?;
        let prefix = prefix.unwrap_or_else(|| format!("{data_prefix}events"));
        let directory = format!("{}/", prefix.trim_end_matches('/'));
        if data_prefix.starts_with(&directory) {
            return Err("this `prefix` would make all of the cluster's keys expire".into());
        }
        let duration = super::file::duration(duration.as_deref().unwrap_or("1h"))
            .map_err(|error| format!("`duration`: {}", error.message))?;
        if !(1..=Lease::MAX_TTL as u64).contains(&duration.as_secs()) {
            return Err(format!("`duration` must be from 1 to {} seconds", Lease::MAX_TTL));
        }
        Ok(Self { directory, duration })
    }
}

/// `leases` are those that the step has granted; on the way up, the last is the one to attach.
pub fn edit(entry: &Stored, direction: Direction, leases: &[i64]) -> Edit {
    let lease = match direction {
        // A dry run has granted none.
        Direction::Up if entry.lease == 0 => leases.last().copied().unwrap_or(0),
        Direction::Down if leases.contains(&entry.lease) => 0,
        _ => return Edit::default(),
    };
    Edit { fate: Fate::Put { value: entry.value.into(), lease }, adds: Vec::new() }
}
