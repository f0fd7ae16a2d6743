//! The one wasmtime engine, and what it takes for a file to be loaded into it.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use wasmtime::component::Component;
use wasmtime::{Config, Engine};

use super::cache;
use crate::error::{Error, IoContext, Result};
use crate::text::{printable, sample, size};

/// The package in `wit/`.
const PACKAGE: &str = "etcd-migrate:plugin";
const WIT_VERSION: semver::Version = semver::Version::new(1, 0, 0);

const MAX_FILE_BYTES: u64 = 128 << 20;

/// How often running guests are asked whether their time is up.
pub(super) const TICK: Duration = Duration::from_millis(50);

/// Started on first use, so that a run with no plugins pays nothing for it.
pub fn engine() -> Result<&'static Engine> {
    static ENGINE: OnceLock<Result<Engine>> = OnceLock::new();
    let start = || {
        tracing::debug!("starting wasmtime");
        let mut config = Config::new();
        config.epoch_interruption(true).wasm_backtrace_max_frames(None);
        let engine = Engine::new(&config).map_err(|cause| Error::failed(format!("cannot start wasmtime: {cause}")))?;
        let ticking = engine.clone();
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(TICK);
                ticking.increment_epoch();
            }
        });
        Ok(engine)
    };
    ENGINE.get_or_init(start).as_ref().map_err(Clone::clone)
}

/// The bytes of a component. What is hashed is what is compiled, whatever happens to the file in between.
#[derive(Clone)]
pub struct Wasm(Cow<'static, [u8]>);

impl Wasm {
    pub const fn bundled(bytes: &'static [u8]) -> Self {
        Self(Cow::Borrowed(bytes))
    }

    /// Reads a file, and refuses one that does not begin as a component does. Does not start wasmtime.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .cannot("read", path)
            .map_err(|error| Error::usage(error.message))?;
        let path = path.display();
        match bytes[..] {
            [0, b'a', b's', b'm', _, _, 1, 0, ..] if bytes.len() as u64 > MAX_FILE_BYTES => {
                Err(Error::usage(format!("{path} is larger than the limit of {}", size(MAX_FILE_BYTES))))
            }
            [0, b'a', b's', b'm', _, _, 1, 0, ..] => Ok(Self(bytes.into())),
            [0, b'a', b's', b'm', ..] => Err(Error::usage(format!("{path} is a core module, not a component"))
                .hint("link it with wasm-component-ld, as a project from `migrate plugin new` does")),
            _ => Err(Error::usage(format!("{path} is not a WebAssembly component"))
                .hint("name the .wasm file that the plugin's build wrote")),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn sha256(&self) -> String {
        hex::encode(ring::digest::digest(&ring::digest::SHA256, &self.0))
    }

    /// Compiles it, or takes it from the cache, and checks that it exports `interface` of our package in a version
    /// that we speak and imports nothing from elsewhere.
    pub fn compile(&self, interface: &str) -> Result<Component> {
        let engine = engine()?;
        let component = cache::get_or_compile(engine, self, || {
            Component::new(engine, self.bytes()).map_err(|cause| {
                Error::usage(format!("it is not a valid WebAssembly component: {}", printable(format!("{cause:#}"))))
            })
        })?;
        let types = component.component_type();
        let ours = format!("{PACKAGE}/");
        let foreign = sample(types.imports(engine).map(|(name, _)| name).filter(|name| !name.starts_with(&ours)));
        if !foreign.is_empty() {
            return Err(Error::usage(format!("it imports {foreign}"))
                .note("A plugin has no files, network, environment or clock.")
                .hint("build it without WASI: Rust for wasm32-unknown-unknown, componentize-py with --stub-wasi"));
        }
        let wanted = format!("{PACKAGE}/{interface}@");
        match types.exports(engine).find_map(|(name, _)| name.strip_prefix(&wanted)) {
            Some(version) if version.parse().is_ok_and(|version| speaks(&version)) => {}
            Some(version) => {
                return Err(Error::usage(format!(
                    "it was built for version {version} of the WIT package {PACKAGE}, and this migrate has {WIT_VERSION}"
                ))
                .hint("rebuild the plugin against the WIT that `migrate plugin new` writes, or use another migrate"));
            }
            None => {
                return Err(Error::usage(format!("it does not export {wanted}{WIT_VERSION}"))
                    .note(format!("It exports: {}", sample(types.exports(engine).map(|(name, _)| printable(name))))));
            }
        }
        drop(types);
        Ok(component)
    }
}

fn speaks(version: &semver::Version) -> bool {
    let oldest = semver::Version::new(WIT_VERSION.major, 0, 0);
    *version >= oldest && (version.major, version.minor) <= (WIT_VERSION.major, WIT_VERSION.minor)
}
