//! `encryption rewrite --snapshot`.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use crate::encryption::{Keyring, Rewritten, offline};
use crate::error::{Error, IoContext, Result};
use crate::member::Member;
use crate::tool::snapshot;

/// Replaces the file. The new one has the same owner and mode 0600, since it may hold what was encrypted before.
pub fn rewrite(file: &Path, keyring: &Keyring, all: bool) -> Result<Rewritten> {
    // Replacing a symbolic link would leave the old bytes in its target.
    let file = file.canonicalize().cannot("open", file)?;
    if file.is_dir() || !snapshot::has_trailer(&file)? {
        return Err(Error::refused(format!(
            "{} is not a whole snapshot: it does not end in a checksum",
            file.display()
        ))
        .hint("for a data directory, or the db inside one, pass the directory as --data-dir"));
    }
    snapshot::check_trailer(&file)?;
    let old = file.metadata().cannot("examine", &file)?;
    let mut member = Member::load_snapshot(&file)?;
    let tally = offline::rewrite_with(&mut member, keyring, all)?;
    snapshot::write(&member, member.origin.version, &file)?;
    let mut result = tally.finish();
    if let Err(error) = chown(&file, Some(old.uid()), Some(old.gid())).cannot("restore the owner of", &file) {
        result.warnings.push(error.message);
    }
    Ok(result)
}
