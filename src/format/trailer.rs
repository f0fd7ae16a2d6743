//! The end of a snapshot file (`etcdutl/snapshot/v3_snapshot.go`): after the db's pages, their SHA-256.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ring::digest::{Context, Digest, SHA256, SHA256_OUTPUT_LEN};

use crate::error::{Error, IoContext, Result};
use crate::progress::Progress;

const TRAILER: u64 = SHA256_OUTPUT_LEN as u64;
/// Every page size is a multiple of it, which is how etcd tells a snapshot from a bare db.
const SECTOR: u64 = 512;

/// Whether the file's size is that of a db with a checksum.
pub fn has_trailer(path: &Path) -> Result<bool> {
    Ok(path.metadata().cannot("open", path)?.len() % SECTOR == TRAILER)
}

/// Whether the file's size is that of a db alone.
pub fn is_bare_db(path: &Path) -> Result<bool> {
    Ok(path.metadata().cannot("open", path)?.len().is_multiple_of(SECTOR))
}

/// Fails unless the file ends in the SHA-256 of all that is before it.
pub fn check_trailer(path: &Path) -> Result<()> {
    if !has_trailer(path)? {
        return Err(Error::failed(format!("{} does not end in a checksum", path.display()))
            .note("It is cut short, or it is a db copied from a data directory."));
    }
    let mut file = File::open(path).cannot("open", path)?;
    let length = file.metadata().cannot("examine", path)?.len() - TRAILER;
    let (computed, mut stored) = (sha256(&mut file, length).cannot("read", path)?, [0; SHA256_OUTPUT_LEN]);
    file.read_exact(&mut stored).cannot("read", path)?;
    if computed.as_ref() != stored {
        return Err(Error::failed(format!("the checksum of {} is wrong", path.display()))
            .note("The file was damaged after it was saved.")
            .hint("use another copy, or an earlier snapshot"));
    }
    Ok(())
}

/// Of the next `length` bytes.
pub fn sha256(file: &mut File, length: u64) -> std::io::Result<Digest> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; 256 << 10]);
    let progress = Progress::new("computing the checksum", length);
    let mut left = length as usize;
    while left > 0 {
        let piece = &mut buffer[..left.min(256 << 10)];
        file.read_exact(piece)?;
        context.update(piece);
        left -= piece.len();
        progress.advance(piece.len() as u64);
    }
    Ok(context.finish())
}
