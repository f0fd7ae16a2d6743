//! Calls components of the `provider` world, and lends them ciphers and a KMS.

mod host;
mod key;
mod kms;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Store, UpdateDeadline};

use self::bindings::etcd_migrate::plugin::crypto::Cipher;
pub use self::bindings::etcd_migrate::plugin::crypto::Fault;
use self::bindings::exports::etcd_migrate::plugin::envelope;
pub use self::envelope::{Freshness, Opened};
use self::host::Host;
pub use self::key::Secret;
use self::kms::Kms;
pub use self::kms::{Address, Api};
use super::engine::TICK;
use super::{Guest, Limits, Pool, Sandbox, Wasm, batches, engine};
use crate::error::{Error, Result};
use crate::text::printable;

mod bindings {
    wasmtime::component::bindgen!({
        path: "wit/provider.wit",
        world: "provider",
        imports: { default: trappable },
        ownership: Borrowing { duplicate_if_necessary: false },
        with: { "etcd-migrate:plugin/crypto.key": super::key::Key },
    });
}

pub const BUNDLED: [(&str, Wasm); 5] = [
    ("aesgcm", Wasm::bundled(include_bytes!("../bundled/aesgcm.wasm"))),
    ("aescbc", Wasm::bundled(include_bytes!("../bundled/aescbc.wasm"))),
    ("secretbox", Wasm::bundled(include_bytes!("../bundled/secretbox.wasm"))),
    ("kms-v1", Wasm::bundled(include_bytes!("../bundled/kms-v1.wasm"))),
    ("kms-v2", Wasm::bundled(include_bytes!("../bundled/kms-v2.wasm"))),
];

/// One key of a provider, or one KMS.
#[derive(Clone, PartialEq)]
pub struct Settings {
    pub name: String,
    pub key: Option<Secret>,
    pub kms: Option<Address>,
    /// JSON.
    pub options: String,
}

type Linked = bindings::ProviderPre<Guest<Host>>;

/// The providers by name. A bundled one is compiled when it is first asked for.
pub struct Catalog(HashMap<String, Linked>);

impl Catalog {
    /// `site` providers come before bundled ones of the same name.
    pub fn new(site: &[(String, PathBuf)]) -> Result<Self> {
        let mut linked = HashMap::new();
        for (name, path) in site {
            let provider = link(&Wasm::read(path)?).map_err(|error| error.within(path.display()))?;
            if linked.insert(name.clone(), provider).is_some() {
                return Err(Error::usage(format!("--provider {name} is given twice")));
            }
        }
        Ok(Self(linked))
    }

    pub fn provider(&mut self, name: &str, settings: Settings) -> Result<Provider> {
        if !self.0.contains_key(name) {
            let bundled = BUNDLED.into_iter().find(|(bundled, _)| *bundled == name);
            let (_, wasm) = bundled.ok_or_else(|| Error::usage(format!("there is no provider {name}")))?;
            self.0.insert(name.into(), link(&wasm)?);
        }
        let kms = settings.kms.clone().map(|address| Kms::new(&settings.name, address));
        Ok(Provider { name: name.into(), linked: self.0[name].clone(), settings, kms, instances: Pool::default() })
    }
}

fn link(wasm: &Wasm) -> Result<Linked> {
    let component = wasm.compile("envelope")?;
    let mut linker = Linker::new(engine()?);
    bindings::Provider::add_to_linker::<Guest<Host>, HasSelf<Host>>(&mut linker, |guest| &mut guest.data)
        .and_then(|()| linker.instantiate_pre(&component))
        .and_then(Linked::new)
        .map_err(|cause| {
            Error::usage(format!("it does not fit the `provider` world: {}", printable(format!("{cause:#}"))))
        })
}

/// A provider with its settings. Each thread that calls it gets an instance of its own.
pub struct Provider {
    name: String,
    linked: Linked,
    settings: Settings,
    kms: Option<Arc<Kms>>,
    instances: Pool<Host, bindings::Provider>,
}

impl Provider {
    pub fn prefix(&self) -> Result<String> {
        self.call(|guest, store, settings| guest.call_prefix(store, settings))
    }

    /// Takes etcd keys with plaintexts, and gives whole stored values.
    pub fn seal(&self, values: &[(&[u8], &[u8])]) -> Result<Vec<Vec<u8>>> {
        self.in_batches(values, |batch| {
            let sealed = self.call(|guest, store, settings| guest.call_seal(store, settings, batch))?;
            sealed.map_err(|_| Error::failed(format!("provider {} cannot seal with its key or settings", self.name)))
        })
    }

    /// Takes etcd keys with stored values that lack the prefix.
    pub fn open(&self, values: &[(&[u8], &[u8])]) -> Result<Vec<Result<Opened, Fault>>> {
        self.in_batches(values, |batch| self.call(|guest, store, settings| guest.call_open(store, settings, batch)))
    }

    /// Makes a round trip through the KMS, if there is one. Fails if its key has changed since its first use.
    pub fn probe(&self) -> Result<()> {
        self.kms.as_ref().map_or(Ok(()), Kms::check_session)
    }

    /// What the KMS said when it last declined to unwrap a key.
    pub fn last_refusal(&self) -> Option<String> {
        self.kms.as_ref()?.last_refusal()
    }

    fn in_batches<T>(
        &self,
        values: &[(&[u8], &[u8])],
        call: impl Fn(&[envelope::Value]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::with_capacity(values.len());
        for batch in batches(values, |(path, data)| path.len() + data.len()) {
            let batch: Vec<_> = batch.iter().map(|(path, data)| envelope::Value { path, data }).collect();
            let answered = call(&batch)?;
            if answered.len() != batch.len() {
                let (name, given, asked) = (&self.name, answered.len(), batch.len());
                return Err(Error::failed(format!("provider {name} gave {given} answers for {asked} values")));
            }
            answers.extend(answered);
        }
        Ok(answers)
    }

    fn call<T>(
        &self,
        call: impl FnOnce(&envelope::Guest, &mut Store<Guest<Host>>, envelope::Settings) -> wasmtime::Result<T>,
    ) -> Result<T> {
        let Settings { name, key, options, .. } = &self.settings;
        let attempt = |sandbox: &mut Sandbox<Host>, exports: &bindings::Provider| {
            sandbox.call(|store| {
                let host = &mut store.data_mut().data;
                host.waited = Default::default();
                let key = key.clone().map(|secret| host.lend(secret)).transpose()?;
                call(exports.etcd_migrate_plugin_envelope(), store, envelope::Settings { name, key, options })
            })
        };
        self.instances.with(|| self.start(), attempt).map_err(|error| error.within(format!("provider {}", self.name)))
    }

    fn start(&self) -> Result<(Sandbox<Host>, bindings::Provider)> {
        let mut sandbox = Sandbox::new(Host::new(self.kms.clone()), Limits::default())?;
        let exports = sandbox.call(|store| {
            store.epoch_deadline_callback(|mut store| {
                let ticks = std::mem::take(&mut store.data_mut().data.waited).div_duration_f64(TICK) as u64;
                Ok(if ticks == 0 { UpdateDeadline::Interrupt } else { UpdateDeadline::Continue(ticks) })
            });
            self.linked.instantiate(store)
        })?;
        Ok((sandbox, exports))
    }
}
