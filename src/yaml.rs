//! Reads the YAML files that users write.

use std::path::Path;

use crate::error::{Error, IoContext, Result};

/// Parses a YAML or JSON file. The error points to the line but never quotes it, since the file may hold keys.
pub fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).cannot("read", path).map_err(|error| Error::usage(error.message))?;
    serde_saphyr::from_reader(&bytes[..]).map_err(|error| {
        let cause = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        Error::usage(format!("{}: {cause}", path.display()))
    })
}
