//! The built-in site step: keys under a directory that would never expire get a lease.

use std::time::Duration;

use super::Direction;
use super::task::Stored;
use crate::format::record::Lease;
use crate::online::{Edit, Fate};

pub const NAME: &str = "attach-lease";

pub struct AttachLease {
    /// Ends in a slash, so that `events` does not cover `events.example.com`.
    pub directory: String,
    pub duration: Duration,
}

impl AttachLease {
    /// `data_prefix` ends in a slash. The error says what is wrong with the config.
    pub fn configure(config: serde_json::Map<String, serde_json::Value>, data_prefix: &str) -> Result<Self, String> {
        let (mut prefix, mut duration) = (format!("{data_prefix}events"), "1h".to_owned());
        for (field, value) in config {
            let setting = match field.as_str() {
                "prefix" => &mut prefix,
                "duration" => &mut duration,
                _ => return Err(format!("unknown field `{field}`, expected `prefix` or `duration`")),
            };
            *setting = value.as_str().map_or_else(|| value.to_string(), String::from);
        }
        let directory = format!("{}/", prefix.trim_end_matches('/'));
        if data_prefix.starts_with(&directory) {
            return Err("this `prefix` would make all of the cluster's keys expire".into());
        }
        let duration = super::file::duration(&duration).map_err(|error| format!("`duration`: {}", error.message))?;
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
