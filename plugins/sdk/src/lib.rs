//! Write a site step for `migrate`: implement [`Step`] on the type of its config, and name that type in [`export!`].

pub mod kubernetes;

#[doc(hidden)]
pub mod bindings {
    wit_bindgen::generate!({ world: "step", pub_export_macro: true, export_macro_name: "export_world" });
}

use bindings::exports::etcd_migrate::plugin::migration as wit;
pub use wit::{Direction, Entry};

/// Errors are text for the operator. Never put a value in one.
pub type Result<T = (), E = String> = std::result::Result<T, E>;

/// A step, deserialised from the `config` of its entry in the steps file.
pub trait Step: serde::de::DeserializeOwned + 'static {
    /// The keys that the step touches. An error rejects the config.
    fn scope(&self, direction: Direction) -> Result<Scope>;

    /// Vetoes the migration, before anything is changed, by returning the reason.
    ///
    /// Called with batches of the keys under [`Scope::checks`], or once with an empty batch if there are none.
    fn check(&self, _direction: Direction, _batch: &[Entry]) -> Result {
        Ok(())
    }

    /// What happens to one of the keys under [`Scope::reads`].
    fn up(&self, _entry: &Entry) -> Result<Change> {
        Ok(Change::keep())
    }

    /// Undoes [`Step::up`]. Called only if the scope is [`Scope::reversible`].
    fn down(&self, _entry: &Entry) -> Result<Change> {
        Err("the step says that it is reversible, but does not implement `down`".into())
    }
}

/// The key prefixes that a step touches. The empty prefix covers every key.
pub struct Scope(wit::Scope);

impl Default for Scope {
    fn default() -> Self {
        Self(wit::Scope { checks: vec![], reads: vec![], writes: vec![], needs_values: true, reversible: false })
    }
}

impl Scope {
    /// Reads and writes the keys under `prefix`.
    pub fn edits(prefix: impl AsRef<[u8]>) -> Self {
        Self::default().reads(&prefix).writes(&prefix)
    }

    /// Shows these keys to [`Step::check`].
    pub fn checks(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.0.checks.push(prefix.as_ref().into());
        self
    }

    /// Shows these keys to [`Step::up`] or [`Step::down`].
    pub fn reads(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.0.reads.push(prefix.as_ref().into());
        self
    }

    /// Allows keys to be added, changed and deleted here.
    pub fn writes(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.0.writes.push(prefix.as_ref().into());
        self
    }

    /// Shows every value as empty, which is faster and keeps secrets out of the plugin.
    pub fn keys_only(mut self) -> Self {
        self.0.needs_values = false;
        self
    }

    pub fn reversible(mut self, reversible: bool) -> Self {
        self.0.reversible = reversible;
        self
    }
}

/// What happens to one key. Its lease stays, and a key that is added shares that lease.
pub struct Change(Vec<wit::Action>);

impl Change {
    pub fn keep() -> Self {
        Self(Vec::new())
    }

    pub fn replace(value: impl Into<Vec<u8>>) -> Self {
        Self(vec![wit::Action::Replace(value.into())])
    }

    pub fn delete() -> Self {
        Self(vec![wit::Action::Delete])
    }

    pub fn rename(key: impl Into<Vec<u8>>) -> Self {
        Self::delete().and_copy(key)
    }

    /// Also adds a key with the entry's old value. The key must not exist yet.
    pub fn and_copy(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.0.push(wit::Action::Add(wit::NewKey { key: key.into(), value: None }));
        self
    }

    /// Also adds a key, which must not exist yet.
    pub fn and_add(mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Self {
        self.0.push(wit::Action::Add(wit::NewKey { key: key.into(), value: Some(value.into()) }));
        self
    }
}

impl Entry {
    /// The key, for a message.
    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.key)
    }
}

/// Makes a [`Step`] the crate's plugin. Its name, version and summary are those in `Cargo.toml`.
#[macro_export]
macro_rules! export {
    ($step:ty) => {
        const _: () = {
            impl $crate::glue::Package for $step {
                const ABOUT: [&str; 3] =
                    [env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"), env!("CARGO_PKG_DESCRIPTION")];
            }
            #[allow(dead_code)] // In the step's native unit tests, where nothing is exported.
            type Exported = $crate::glue::Plugin<$step>;
            #[cfg(target_arch = "wasm32")]
    $crate::bindings::export_world!(Exported with_types_in $crate::bindings);
        };
    };
}

#[doc(hidden)]
pub mod glue {
    use std::any::Any;
    use std::cell::RefCell;
    use std::collections::BTreeMap;

    use serde_json::value::RawValue;

    use super::{Direction, Entry, Result, Step, wit};

    pub trait Package {
        const ABOUT: [&str; 3];
    }

    pub struct Plugin<S>(S);

    thread_local!(static CONFIGURED: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) });

    fn configured<S: Step, T>(work: impl FnOnce(&S, Direction) -> Result<T>) -> Result<T> {
        CONFIGURED.with_borrow(|state| {
            let (step, direction) = state.as_ref().and_then(|state| state.downcast_ref()).ok_or("not configured")?;
            work(step, *direction)
        })
    }

    /// Names the field in place of serde's position, which is in JSON that the operator never saw.
    fn objection(config: &str, error: &serde_json::Error) -> String {
        let position = format!(" at line {} column {}", error.line(), error.column());
        let message = error.to_string().trim_end_matches(&position).to_owned();
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(config).unwrap_or_default();
        let holds_error = |value: &RawValue| {
            let start = value.get().as_ptr().addr() - config.as_ptr().addr();
            (start..=start + value.get().len()).contains(&error.column())
        };
        match fields.iter().find(|(_, value)| holds_error(value)) {
            Some((field, _)) => format!("`{field}`: {message}"),
            None => message,
        }
    }

    impl<S: Step + Package> wit::Guest for Plugin<S> {
        fn describe() -> wit::About {
            let [name, version, summary] = S::ABOUT.map(String::from);
            wit::About { name, version, summary }
        }

        fn configure(config: String, direction: Direction) -> Result<wit::Scope> {
            let step: S = serde_json::from_str(&config).map_err(|error| objection(&config, &error))?;
            let scope = step.scope(direction)?;
            CONFIGURED.set(Some(Box::new((step, direction))));
            Ok(scope.0)
        }

        fn check(batch: Vec<Entry>) -> Result {
            configured(|step: &S, direction| step.check(direction, &batch))
        }

        fn transform(batch: Vec<Entry>) -> Result<Vec<wit::Change>> {
            configured(|step: &S, direction| {
                let mut changes = Vec::new();
                for (position, entry) in (0..).zip(&batch) {
                    let change = match direction {
                        Direction::Up => step.up(entry),
                        Direction::Down => step.down(entry),
                    };
                    let actions = change.map_err(|reason| format!("{}: {reason}", entry.name()))?.0;
                    changes.extend(actions.into_iter().map(|action| wit::Change { entry: position, action }));
                }
                Ok(changes)
            })
        }
    }
}
