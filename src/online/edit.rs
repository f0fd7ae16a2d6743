//! What is to become of a key.

use super::Entry;

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Fate {
    #[default]
    Keep,
    /// A lease of 0 is none: pass the entry's own to keep it.
    Put {
        value: Vec<u8>,
        lease: i64,
    },
    Delete,
}

/// What becomes of one entry. All of it takes effect together.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Edit {
    pub fate: Fate,
    /// Keys that must not exist yet, and their values. They get the entry's lease.
    pub adds: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Edit {
    /// A new value under the same lease.
    pub fn replace(entry: &Entry, value: Vec<u8>) -> Self {
        Self { fate: Fate::Put { value, lease: entry.lease }, adds: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.fate == Fate::Keep && self.adds.is_empty()
    }

    /// A key is named in a comparison and in its write.
    pub fn request_bytes(&self, key: &[u8]) -> usize {
        let value = if let Fate::Put { value, .. } = &self.fate { value.len() } else { 0 };
        2 * key.len() + value + self.adds.iter().map(|(key, value)| 2 * key.len() + value.len()).sum::<usize>()
    }
}
