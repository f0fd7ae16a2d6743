//! etcd's own configuration, translated between versions.
//!
//! A reader finds the settings in a file and where they stand, `rules` decides what becomes of each, and `edit`
//! changes only those bytes, so that comments and unrelated lines stay.

mod config_file;
mod edit;
mod flags;
mod manifest;
mod rules;
mod shell;
mod tree;

use std::fmt::{self, Display};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub use flags::{Release, known_flags};
pub use manifest::image_release;
use rules::Setting;
use serde::Serialize;
pub use shell::shell_quoted;

use crate::error::{Error, IoContext, Result};

/// Far above any real configuration, and small enough that nothing here needs to stream.
pub const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// Without it, behaviour that rests on a default which differs between the two versions cannot be kept.
    pub from: Option<Release>,
    pub to: Release,
}

#[derive(Debug, Serialize)]
pub struct Translation<T> {
    pub output: T,
    pub changes: Vec<Change>,
}

/// Names a setting but never quotes its value, which may be a password.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    pub setting: String,
    pub action: Action,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Says the same in the target's words.
    Replaced,
    /// Keeps behaviour that was a default before.
    Added,
    /// Had no effect.
    Removed,
    /// Had an effect for which the target has no setting.
    Lost,
    /// Unchanged, but worth a look.
    Kept,
}

impl Change {
    fn new(setting: &str, action: Action, detail: impl Display) -> Self {
        Self { setting: setting.into(), action, detail: detail.to_string() }
    }

    pub fn is_loss(&self) -> bool {
        self.action == Action::Lost
    }
}

impl Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = match self.action {
            Action::Replaced => "replaced",
            Action::Added => "added",
            Action::Removed => "removed",
            Action::Lost => "lost",
            Action::Kept => "kept",
        };
        write!(f, "{action} {}: {}", self.setting, self.detail)
    }
}

/// Translates etcd's arguments. The program's name, and a wrapper's words before it, may be part of the list.
pub fn translate_arguments(arguments: &[String], route: &Route) -> Result<Translation<Vec<String>>> {
    let words: Vec<_> = arguments.iter().map(String::as_str).collect();
    let found = shell::flags_among(&words);
    let settings: Vec<_> = found.iter().map(|(_, setting)| setting.clone()).collect();
    let Translation { output: replacements, changes } = rules::translate(&settings, route)?;
    let mut output = arguments.to_vec();
    for ((place, old), new) in found.into_iter().zip(replacements).rev() {
        let spell = |new: Setting| match new == old {
            true => arguments[place.clone()].to_vec(),
            false => vec![new.as_flag()],
        };
        output.splice(place.clone(), new.into_iter().flat_map(spell));
    }
    Ok(Translation { output, changes })
}

/// Translates a static-pod manifest, a YAML configuration file, or flags and variables in shell or systemd syntax.
///
/// A manifest gets `image`, or else its own image with the target's tag.
pub fn translate_text(text: &str, route: &Route, image: Option<&str>) -> Result<Translation<String>> {
    let clean = normalise(text)?;
    let mut translation = match tree::parse(&clean) {
        Ok(root) if manifest::is_one(&root) => manifest::translate(&clean, &root, route, image),
        _ if image.is_some() => Err(Error::usage("an image was given, but this is not a pod manifest")),
        Ok(root) if config_file::is_one(&root) => config_file::translate(&clean, &root, route),
        Err(error) if tree::looks_like_yaml(&clean) => Err(error),
        _ => shell::translate(&clean, route),
    }?;
    if text.contains("\r\n") {
        translation.output = translation.output.replace('\n', "\r\n");
    }
    Ok(translation)
}

/// The image of a static-pod manifest's etcd container.
pub fn manifest_image(text: &str) -> Result<String> {
    manifest::image(&tree::parse(&normalise(text)?)?)
}

fn normalise(text: &str) -> Result<String> {
    if text.len() > MAX_SIZE {
        return Err(Error::usage("it is larger than 1 MiB, which no etcd configuration is"));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Replaces a file's content in one step, keeping its owner and mode.
///
/// The temporary file's name starts with a dot, so that a kubelet watching the folder never takes it for a pod.
pub fn replace_file(path: &Path, text: &str) -> Result<()> {
    let replace = || {
        let path = path.canonicalize()?;
        let folder = path.parent().expect("a file is in a folder");
        let old = path.metadata()?;
        let mut new = tempfile::Builder::new().prefix(".migrate-").tempfile_in(folder)?;
        new.write_all(text.as_bytes())?;
        std::os::unix::fs::fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
        new.as_file().set_permissions(old.permissions())?;
        new.as_file().sync_all()?;
        new.persist(&path)?;
        std::fs::File::open(folder)?.sync_all()
    };
    replace().cannot("replace", path)
}

#[cfg(test)]
mod tests;
