//! The one error type: what failed, what state the data is in, and what to do next.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Decides the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The work failed, or a check found a fault.
    Failed = 1,
    /// The command line, or a file that the user wrote, is wrong.
    Usage = 2,
    /// The request is well formed but unsafe or impossible. Nothing was changed.
    Refused = 3,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    /// Lines that explain the cause or give the state of the data.
    pub notes: Vec<String>,
    /// What the operator can do next.
    pub hints: Vec<String>,
}

impl Error {
    fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), notes: Vec::new(), hints: Vec::new() }
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(Kind::Failed, message)
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub fn refused(message: impl Display) -> Self {
        Self::new(Kind::Refused, message)
    }

    /// A file holds bytes that etcd cannot have written.
    pub fn damaged(path: &Path, offset: u64, what: impl Display) -> Self {
        Self::failed(format!("{} is damaged at byte {offset}: {what}", path.display()))
            .hint("replace this member from a healthy cluster, or restore it from a snapshot")
    }

    #[must_use]
    pub fn note(mut self, note: impl Display) -> Self {
        self.notes.push(note.to_string());
        self
    }

    #[must_use]
    pub fn hint(mut self, hint: impl Display) -> Self {
        self.hints.push(hint.to_string());
        self
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn within(mut self, context: impl Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.notes.iter().try_for_each(|note| write!(f, "\n  {note}"))?;
        self.hints.iter().try_for_each(|hint| write!(f, "\n  hint: {hint}"))
    }
}

impl std::error::Error for Error {}

pub trait IoContext<T> {
    /// Turns an I/O error into "cannot VERB PATH: cause".
    fn cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| {
            let error = Error::failed(format!("cannot {verb} {}: {cause}", path.display()));
            match cause.kind() {
                io::ErrorKind::PermissionDenied => error.hint("run the command as the file's owner or as root"),
                io::ErrorKind::StorageFull => error.hint("free some space, then run the same command again"),
                _ => error,
            }
        })
    }
}
