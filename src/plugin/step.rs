//! Calls a component of the `step` world.

use wasmtime::component::{ComponentNamedList, ComponentType, Instance, InstancePre, Lift, Linker, Lower, TypedFunc};

use super::{Guest, Limits, Pool, Sandbox, Wasm, engine};
use crate::error::{Error, Result};
use crate::text::printable;

mod bindings {
    wasmtime::component::bindgen!({ path: "wit/step.wit", world: "step" });
}

pub use bindings::exports::etcd_migrate::plugin::migration::{About, Action, Change, Direction, NewKey, Scope};

const INTERFACE: &str = "migration";
const EXPORT: &str = "etcd-migrate:plugin/migration@1.0.0";

pub const BUNDLED: [(&str, Wasm); 3] = [
    ("rename-prefix", Wasm::bundled(include_bytes!("bundled/rename-prefix.wasm"))),
    ("drop-prefix", Wasm::bundled(include_bytes!("bundled/drop-prefix.wasm"))),
    ("kubelet-paths", Wasm::bundled(include_bytes!("bundled/kubelet-paths.wasm"))),
];

const MAX_TEXT_CHARS: usize = 1000;

/// The WIT's `entry`, borrowed so that a value is copied once, straight into the guest.
#[derive(Clone, Copy, ComponentType, Lower)]
#[component(record)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// What a plugin said, as one bounded line.
fn tame(text: &str) -> String {
    printable(text.chars().take(MAX_TEXT_CHARS).collect::<String>())
}

/// A compiled step.
#[derive(Clone)]
pub struct Plugin {
    linked: InstancePre<Guest<()>>,
    limits: Limits,
    pub about: About,
}

impl Plugin {
    pub fn load(wasm: &Wasm, limits: Limits) -> Result<Self> {
        let component = wasm.compile(INTERFACE)?;
        let linked = Linker::new(engine()?).instantiate_pre(&component).map_err(|cause| {
            Error::usage(format!("it does not fit the `step` world: {}", tame(&format!("{cause:#}"))))
        })?;
        let (mut sandbox, instance) = start(&linked, limits)?;
        let (about,): (About,) = call(&mut sandbox, &instance, "describe", ())?;
        let about = About { name: tame(&about.name), version: tame(&about.version), summary: tame(&about.summary) };
        Ok(Self { linked, limits, about })
    }

    /// `config` is JSON. The inner error is the plugin's objection to it.
    pub fn configure(&self, config: &str, direction: Direction) -> Result<Result<Configured, String>> {
        Ok(self.instance(config, direction)?.map(|(_, scope)| Configured {
            plugin: self.clone(),
            config: config.into(),
            direction,
            pool: Pool::default(),
            scope,
        }))
    }

    fn instance(&self, config: &str, direction: Direction) -> Result<Result<(Running, Scope), String>> {
        let (mut sandbox, instance) = start(&self.linked, self.limits)?;
        let (scope,): (Result<Scope, String>,) = call(&mut sandbox, &instance, "configure", (config, direction))?;
        Ok(scope.map(|scope| ((sandbox, instance), scope)).map_err(|reason| tame(&reason)))
    }
}

type Running = (Sandbox<()>, Instance);

fn start(linked: &InstancePre<Guest<()>>, limits: Limits) -> Result<Running> {
    let mut sandbox = Sandbox::new((), limits)?;
    let instance = sandbox.call(|store| linked.instantiate(store))?;
    Ok((sandbox, instance))
}

fn call<P, R>(sandbox: &mut Sandbox<()>, instance: &Instance, name: &str, parameters: P) -> Result<R>
where
    P: ComponentNamedList + Lower,
    R: ComponentNamedList + Lift + 'static,
{
    sandbox.call(|store| {
        let interface = instance.get_export_index(&mut *store, None, EXPORT);
        let index = instance.get_export_index(&mut *store, interface.as_ref(), name);
        let index = index.ok_or_else(|| wasmtime::format_err!("it has no function `{name}`"))?;
        let function: TypedFunc<P, R> = instance.get_typed_func(&mut *store, index)?;
        function.call(store, parameters)
    })
}

/// A step with its config and direction. Any number of threads may call it at once.
pub struct Configured {
    plugin: Plugin,
    config: String,
    direction: Direction,
    pool: Pool<(), Instance>,
    pub scope: Scope,
}

impl Configured {
    /// The inner error is a veto.
    pub fn check(&self, batch: &[Entry]) -> Result<Result<(), String>> {
        self.call("check", batch)
    }

    /// The inner error is the plugin's own.
    pub fn transform(&self, batch: &[Entry]) -> Result<Result<Vec<Change>, String>> {
        self.call("transform", batch)
    }

    fn call<R: Lift + 'static>(&self, name: &str, batch: &[Entry]) -> Result<Result<R, String>> {
        let start = || Ok(self.plugin.instance(&self.config, self.direction)?.map_err(Error::failed)?.0);
        let (answer,): (Result<R, String>,) =
            self.pool.with(start, |sandbox, instance| call(sandbox, instance, name, (batch,)))?;
        Ok(answer.map_err(|reason| tame(&reason)))
    }
}
