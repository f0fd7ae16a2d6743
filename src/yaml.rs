//! Reads the YAML files that users write.

use std::path::Path;

use crate::error::{Error, IoContext, Result};

/// Parses a YAML or JSON file. The error points to the line but never quotes it, since the file may hold keys.
pub fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let file = std::fs::File::open(path).cannot("open", path).map_err(|error| Error::usage(error.message))?;
    serde_saphyr::from_reader(file)
        .map_err(|error| Error::usage(format!("{}: {}", path.display(), error.without_snippet())))
}
