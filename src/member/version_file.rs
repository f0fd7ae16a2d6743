//! Kubernetes' `version.txt`, which holds `3.5.21/etcd3`.

use std::fmt;

use super::layout::Layout;
use crate::error::{IoContext, Result};
use crate::version::{Minor, Storage, parse_version};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct VersionFile {
    pub version: semver::Version,
    pub storage: Storage,
}

impl VersionFile {
    /// `None` if the file is missing or makes no sense: the data decides, and the file is then written anew.
    pub fn read(layout: &Layout) -> Result<Option<Self>> {
        let path = layout.version_file();
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.cannot("read", &path)?,
        };
        let parsed = Self::parse(&String::from_utf8_lossy(&bytes));
        if parsed.is_none() && !bytes.is_empty() {
            tracing::warn!("{} is not of the form 3.5.21/etcd3, so it is ignored", path.display());
        }
        Ok(parsed)
    }

    fn parse(text: &str) -> Option<Self> {
        let (version, storage) = text.trim_start_matches('\u{feff}').split_once('/')?;
        Some(Self {
            version: parse_version(version).ok()?,
            storage: clap::ValueEnum::from_str(storage.trim(), true).ok()?,
        })
    }

    /// Whether it can be true of data at `version`: it may be one minor ahead until the new etcd has raised that.
    pub fn fits(&self, version: Minor) -> bool {
        self.minor() == version || Some(self.minor()) == version.next()
    }

    pub fn minor(&self) -> Minor {
        Minor::from(&self.version)
    }
}

impl fmt::Display for VersionFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.version, self.storage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_as_editors_save_it() {
        for text in ["3.5.21/etcd3", "3.5.21/etcd3\r\n", "\u{feff}3.5.21/etcd3\n", " v3.5.21 / ETCD3 \n\n"] {
            assert_eq!(VersionFile::parse(text).unwrap().to_string(), "3.5.21/etcd3", "{text:?}");
        }
        assert_eq!([VersionFile::parse("3.5.21"), VersionFile::parse("3.5.21/etcd4")], [None, None]);
    }
}
