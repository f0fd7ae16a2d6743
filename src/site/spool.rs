//! The rows that steps add to a member, kept until it is written.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, IoContext, Result};
use crate::format::record::{KeyValue, Rev};
use crate::member::{Batch, Row, RowSource};

const BATCH_BYTES: usize = 512 << 10;
/// A row's header in a db page.
const ROW_OVERHEAD: usize = 16;

enum Piece {
    Held(Batch),
    /// Each row is two lengths of four bytes, its key and its value.
    Spilled {
        offset: u64,
        length: usize,
        checksum: u32,
    },
}

/// What does not fit in memory goes to a file with no name, of which nothing outlives the process.
pub struct Spool {
    pieces: Vec<Piece>,
    open: Batch,
    /// How many more bytes may be held.
    pub allowance: usize,
    folder: PathBuf,
    file: Option<File>,
    file_length: u64,
    bytes: u64,
}

impl Spool {
    pub fn new(folder: &Path, allowance: usize) -> Self {
        let (pieces, open, file, file_length, bytes) = Default::default();
        Self { pieces, open, allowance, folder: folder.into(), file, file_length, bytes }
    }

    /// The batch to add the next rows to.
    pub fn batch_in_progress(&mut self) -> Result<&mut Batch> {
        if self.open.pairs().buffer_len() >= BATCH_BYTES {
            self.flush()?;
        }
        Ok(&mut self.open)
    }

    pub fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.open);
        let size = batch.pairs().buffer_len() + ROW_OVERHEAD * batch.pairs().len();
        self.bytes += size as u64;
        if let Some(left) = self.allowance.checked_sub(size) {
            self.allowance = left;
            self.pieces.push(Piece::Held(batch));
            return Ok(());
        }
        let mut bytes = Vec::with_capacity(size);
        for (key, value) in batch.pairs().iter() {
            bytes.extend([key, value].iter().flat_map(|part| (part.len() as u32).to_le_bytes()));
            bytes.extend_from_slice(key);
            bytes.extend_from_slice(value);
        }
        let file = match &self.file {
            Some(file) => file,
            None => {
                self.file.insert(tempfile::tempfile_in(&self.folder).cannot("make a temporary file in", &self.folder)?)
            }
        };
        file.write_all_at(&bytes, self.file_length).cannot("write a temporary file in", &self.folder)?;
        self.pieces.push(Piece::Spilled {
            offset: self.file_length,
            length: bytes.len(),
            checksum: crc32c::crc32c(&bytes),
        });
        self.file_length += bytes.len() as u64;
        Ok(())
    }
}

fn decode(mut bytes: &[u8]) -> Option<Batch> {
    let mut batch = Batch::with_capacity(bytes.len());
    while !bytes.is_empty() {
        let mut length = || Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize);
        let (key_length, value_length) = (length()?, length()?);
        let (raw_key, raw_value) = (bytes.split_off(..key_length)?, bytes.split_off(..value_length)?);
        let (rev, tombstone) = Rev::parse(raw_key)?;
        batch.copy(&Row { rev, tombstone, kv: KeyValue::parse(raw_value)?, raw_key, raw_value });
    }
    Some(batch)
}

impl RowSource for Spool {
    fn batches(&self) -> usize {
        self.pieces.len()
    }

    fn batch(&self, n: usize) -> Result<Cow<'_, Batch>> {
        match &self.pieces[n] {
            Piece::Held(batch) => Ok(Cow::Borrowed(batch)),
            Piece::Spilled { offset, length, checksum } => {
                let mut bytes = vec![0; *length];
                let file = self.file.as_ref().expect("a piece was spilled to it");
                file.read_exact_at(&mut bytes, *offset).cannot("read a temporary file in", &self.folder)?;
                let batch = (crc32c::crc32c(&bytes) == *checksum).then(|| decode(&bytes)).flatten();
                let damaged = || Error::failed(format!("a temporary file in {} is damaged", self.folder.display()));
                batch.map(Cow::Owned).ok_or_else(damaged)
            }
        }
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_beyond_the_allowance_come_back_from_a_file_with_no_name() {
        let folder = tempfile::tempdir().unwrap();
        let (mut spool, mut expected) = (Spool::new(folder.path(), 1 << 20), Batch::default());
        for main in 2..40 {
            let (key, value) = (format!("/{main}"), vec![main as u8; 100_000]);
            for batch in [spool.batch_in_progress().unwrap(), &mut expected] {
                batch
                    .put(Rev { main, sub: 0 }, &KeyValue { key: key.as_bytes(), value: &value, ..KeyValue::default() });
                batch.delete(Rev { main, sub: 1 }, b"/gone");
            }
        }
        spool.flush().unwrap();
        assert!(spool.file_length > 2 << 20 && folder.path().read_dir().unwrap().next().is_none());
        let batches: Vec<_> = (0..spool.batches()).map(|n| spool.batch(n).unwrap()).collect();
        assert!(batches.iter().flat_map(|batch| batch.pairs().iter()).eq(expected.pairs().iter()));

        spool.file.as_ref().unwrap().write_all_at(b"?", 1000).unwrap();
        assert!((0..spool.batches()).any(|n| spool.batch(n).is_err()));
    }
}
