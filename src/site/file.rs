//! The steps file.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_saphyr::Spanned;

use super::attach_lease;
use crate::error::{Error, Result};
use crate::plugin::step::BUNDLED;
use crate::plugin::{Limits, Wasm};
use crate::version::Minor;

const MAX_NAME_CHARS: usize = 128;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// None when every step has been commented out. The field itself is required: an empty file may be a failed copy.
    #[serde(deserialize_with = "Option::deserialize")]
    steps: Option<Vec<Written>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    name: Spanned<String>,
    plugin: Spanned<String>,
    config: Option<BTreeMap<String, Spanned<serde_json::Value>>>,
    at: Option<Spanned<Minor>>,
    sha256: Option<Spanned<String>>,
    timeout: Option<Spanned<String>>,
    memory: Option<Spanned<String>>,
}

#[derive(Clone)]
pub enum Code {
    AttachLease,
    Bundled(&'static str, Wasm),
    File(Wasm),
}

impl Code {
    /// A bundled plugin by its name, or else a file.
    pub fn find(plugin: &str, relative_to: &Path) -> Result<Self> {
        if plugin == attach_lease::NAME {
            return Ok(Self::AttachLease);
        }
        if let Some((name, wasm)) = BUNDLED.into_iter().find(|(name, _)| *name == plugin) {
            return Ok(Self::Bundled(name, wasm));
        }
        if !plugin.contains(['/', '.']) {
            let names = BUNDLED.map(|(name, _)| name).join(", ");
            return Err(Error::usage(format!("there is no bundled plugin {plugin:?}"))
                .hint(format!("name one of {names}, {}, or give the path of a .wasm file", attach_lease::NAME)));
        }
        Wasm::read(&relative_to.join(plugin)).map(Self::File)
    }

    pub fn wasm(&self) -> Option<&Wasm> {
        match self {
            Self::AttachLease => None,
            Self::Bundled(_, wasm) | Self::File(wasm) => Some(wasm),
        }
    }
}

/// What must stay the same under a recorded name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// `sha256:...` of a file. A bundled plugin goes by its name, since its bytes change with each compiler.
    pub code: String,
    /// A hash, since a config may hold secrets.
    pub config_sha256: String,
    pub at: Option<Minor>,
}

impl Fingerprint {
    /// "plugin and config", or nothing.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let parts = [
            ("plugin", self.code != other.code),
            ("config", self.config_sha256 != other.config_sha256),
            ("`at`", self.at != other.at),
        ];
        let changed: Vec<_> = parts.iter().filter(|part| part.1).map(|part| part.0).collect();
        (!changed.is_empty()).then(|| changed.join(" and "))
    }
}

/// One entry of a steps file.
#[derive(Clone)]
pub struct Step {
    pub name: String,
    /// As the file names it.
    pub plugin: String,
    pub code: Code,
    /// JSON with sorted keys.
    pub config: String,
    pub limits: Limits,
    pub fingerprint: Fingerprint,
    /// "FILE: line N" of the step, and of each field of its config.
    place: String,
    field_places: Vec<(String, String)>,
}

impl Step {
    pub fn new(name: String, plugin: String, code: Code, mut config: serde_json::Value) -> Self {
        config.sort_all_objects();
        let config = config.to_string();
        let fingerprint = Fingerprint {
            code: match &code {
                Code::AttachLease => attach_lease::NAME.into(),
                Code::Bundled(name, _) => (*name).into(),
                Code::File(wasm) => format!("sha256:{}", wasm.sha256()),
            },
            config_sha256: hex::encode(ring::digest::digest(&ring::digest::SHA256, config.as_bytes())),
            at: None,
        };
        let (limits, place) = (Limits::default(), "--config".into());
        Self { name, plugin, code, config, limits, fingerprint, place, field_places: Vec::new() }
    }

    /// Points to the first field that the plugin's objection quotes, or else to the step.
    pub fn wrong_config(&self, objection: &str) -> Error {
        let mut quoted = objection.split('`').skip(1).step_by(2);
        let field = quoted.find_map(|name| self.field_places.iter().find(|(field, _)| field == name));
        Error::usage(format!("{}: wrong config: {objection}", field.map_or(&self.place, |(_, place)| place)))
    }
}

pub fn read(path: &Path) -> Result<Vec<Step>> {
    let mut names = HashSet::new();
    let File { steps } = crate::yaml::read(path)?;
    let convert = |written: Written| {
        let name = &written.name.value;
        let well_formed = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.len() <= MAX_NAME_CHARS
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !well_formed {
            return Err(Error::usage(format!("{}: {name:?} cannot be a step's name", place(path, &written.name)))
                .hint(format!(
                    "use up to {MAX_NAME_CHARS} letters, digits and - _ . and begin with a letter or digit"
                )));
        }
        if !names.insert(name.clone()) {
            return Err(Error::usage(format!("{}: a second step is named {name}", place(path, &written.name))));
        }
        written.resolve(path).map_err(|error| error.within(format!("step {name}")))
    };
    steps.into_iter().flatten().map(convert).collect()
}

fn place<T>(path: &Path, field: &Spanned<T>) -> String {
    format!("{}: line {}", path.display(), field.referenced.line())
}

/// Reads an optional field, and points to its line if that fails.
fn optional<T, R>(path: &Path, field: &Option<Spanned<T>>, read: impl Fn(&T) -> Result<R>) -> Result<Option<R>> {
    field.as_ref().map(|field| read(&field.value).map_err(|error| error.within(place(path, field)))).transpose()
}

impl Written {
    fn resolve(&self, path: &Path) -> Result<Step> {
        let code = Code::find(&self.plugin.value, path.parent().unwrap_or(path))
            .map_err(|error| error.within(place(path, &self.plugin)))?;
        optional(path, &self.sha256, |pin| check_pin(&code, pin))?;
        let fields = || self.config.iter().flatten();
        let config = fields().map(|(field, value)| (field.clone(), value.value.clone())).collect();
        let mut step = Step::new(self.name.value.clone(), self.plugin.value.clone(), code, config);
        step.place = place(path, &self.name);
        step.field_places = fields().map(|(field, value)| (field.clone(), place(path, value))).collect();
        step.fingerprint.at = optional(path, &self.at, |at| at.supported().map_err(|e| Error::usage(e.message)))?;
        step.limits.time = optional(path, &self.timeout, |text| duration(text))?.unwrap_or(step.limits.time);
        let bytes = |text: &String| match text.parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(size.as_u64() as usize),
            Err(_) => Err(Error::usage(format!("{text:?} is not a size; write it as 512MiB"))),
        };
        step.limits.memory = optional(path, &self.memory, bytes)?.unwrap_or(step.limits.memory);
        Ok(step)
    }
}

pub fn duration(text: &str) -> Result<Duration> {
    humantime::parse_duration(text)
        .map_err(|_| Error::usage(format!("{text:?} is not a duration; write it as 30s or 1h")))
}

fn check_pin(code: &Code, pin: &str) -> Result<()> {
    let actual = code.wasm().ok_or_else(|| Error::usage("a built-in step has no file to pin"))?.sha256();
    if pin.trim().trim_start_matches("sha256:").eq_ignore_ascii_case(&actual) {
        return Ok(());
    }
    Err(Error::refused("the plugin does not match its sha256 pin")
        .note(format!("Its SHA-256 is {actual}."))
        .hint("restore the pinned file, or change the pin if you trust this one"))
}
