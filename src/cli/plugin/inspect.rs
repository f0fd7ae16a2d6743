//! `migrate plugin inspect`.

use std::fmt::{self, Display};

use crate::error::{Kind, Result};
use crate::kubernetes::resource::DataPrefix;
use crate::plugin::step::{About, Plugin};
use crate::plugin::{Limits, Wasm, provider};
use crate::site::{Declared, Direction, Secrecy, Steps};
use crate::text::size;

#[derive(clap::Args)]
pub struct Args {
    /// A .wasm file or a bundled plugin
    plugin: String,
    /// A step's config, in YAML or JSON, on which its prefixes depend
    #[arg(long, value_name = "TEXT")]
    config: Option<String>,
}

#[derive(Default, serde::Serialize)]
pub struct Inspection {
    name: String,
    version: Option<String>,
    summary: Option<String>,
    world: &'static str,
    /// Both are absent for a built-in step.
    bytes: Option<u64>,
    sha256: Option<String>,
    up: Option<Declared>,
    down: Option<Declared>,
    /// Why the step cannot run with no config.
    needs_config: Option<String>,
}

impl Inspection {
    fn new(name: &str, world: &'static str, wasm: Option<&Wasm>) -> Self {
        let (bytes, sha256) = wasm.map(|wasm| (wasm.bytes().len() as u64, wasm.sha256())).unzip();
        Self { name: name.into(), world, bytes, sha256, ..Self::default() }
    }
}

impl Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |label: &str, text: Option<String>| text.map_or(Ok(()), |text| writeln!(f, "{label:11} {text}"));
        line("Plugin", Some(self.version.iter().fold(self.name.clone(), |name, version| name + " " + version)))?;
        line("Summary", self.summary.clone())?;
        line("World", Some(self.world.into()))?;
        line("Size", self.bytes.map(size))?;
        line("SHA-256", self.sha256.clone())?;
        line("Scope", self.needs_config.as_ref().map(|why| format!("unknown without --config ({why})")))?;
        let yes_or_no = |yes| if yes { "yes" } else { "no" }.to_owned();
        line("Reversible", self.up.as_ref().map(|up| yes_or_no(up.reversible)))?;
        line("Sees values", self.up.as_ref().map(|up| yes_or_no(up.needs_values)))?;
        let prefixes = |it: &Declared| format!("checks {:?}, reads {:?}, writes {:?}", it.checks, it.reads, it.writes);
        line("Up", self.up.as_ref().map(prefixes))?;
        line("Down", self.down.as_ref().map(prefixes))
    }
}

pub fn run(Args { plugin, config }: Args) -> Result<Inspection> {
    if let Some((name, wasm)) = provider::BUNDLED.into_iter().find(|(name, _)| *name == plugin) {
        return Ok(Inspection::new(name, "provider", Some(&wasm)));
    }
    let step = super::lone_step(&plugin, config.as_deref())?;
    let name = step.name.clone();
    let mut found = Inspection::new(&name, "step", step.code.wasm());
    if let Some(wasm) = step.code.wasm() {
        let About { name, version, summary } = match Plugin::load(wasm, Limits::default()) {
            Ok(loaded) => loaded.about,
            Err(_) if provider::Catalog::new(&[(name, plugin.clone().into())]).is_ok() => {
                return Ok(Inspection { world: "provider", ..found });
            }
            Err(error) => return Err(error.within(plugin)),
        };
        found = Inspection { name, version: Some(version), summary: Some(summary), ..found };
    }
    let steps = Steps::new(vec![step], &Secrecy::default(), &DataPrefix::default())?;
    match steps.declared(&name, Direction::Up) {
        Ok(up) => {
            found.down = up.reversible.then(|| steps.declared(&name, Direction::Down)).transpose()?;
            found.up = Some(up);
        }
        Err(error) if error.kind == Kind::Usage && config.is_none() => {
            found.needs_config = error.message.split_once("wrong config: ").map(|(_, objection)| objection.into());
        }
        Err(error) => return Err(error),
    }
    Ok(found)
}
