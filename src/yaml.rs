//! Reads the YAML files that users write.

use std::path::Path;

use crate::error::{Error, IoContext, Result};

/// Parses a YAML or JSON file. The error points to the line but never quotes it, since the file may hold keys.
pub fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).cannot("read", path).map_err(|error| Error::usage(error.message))?;
    serde_saphyr::from_reader(&bytes[..]).map_err(|error| {
        let cause = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let error = Error::usage(format!("{}: {cause}", path.display()));
        // Text that was copied from a web page has them, and no editor shows them.
        match memchr::memmem::find(&bytes, "\u{a0}".as_bytes()) {
            Some(_) => error.hint("the file holds no-break spaces (U+00A0); replace them with plain ones"),
            None => error,
        }
    })
}
