//! One guest's bounds on memory, time and output, and what is said when it breaks them.

use std::time::Duration;

use wasmtime::{ResourceLimiter, Store, Trap};

use super::engine::{TICK, engine};
use crate::error::{Error, Result};
use crate::text::{printable, size};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes in all the memories and tables of one instance.
    pub memory: usize,
    /// For one call, including the time that it spends in the host.
    pub time: Duration,
    /// Bytes that one call may hand to the host.
    pub output: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: 256 << 20, time: Duration::from_secs(10), output: 32 << 20 }
    }
}

/// What a store holds: the host's `data` for this guest, and the guest's use of memory.
pub struct Guest<T> {
    pub data: T,
    memory: Memory,
}

struct Memory {
    used: usize,
    limit: usize,
}

impl Memory {
    /// Traps instead of failing the allocation, which a guest would report as a crash of its own.
    fn take(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        self.used = self.used.saturating_add(bytes);
        wasmtime::ensure!(self.used <= self.limit, "out of memory");
        Ok(true)
    }
}

impl ResourceLimiter for Memory {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        self.take(desired - current)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        self.take((desired - current).saturating_mul(size_of::<usize>()))
    }

    fn memories(&self) -> usize {
        16
    }
}

/// A store for one instance. After a failed call the instance refuses further ones: make a new sandbox.
pub struct Sandbox<T: 'static> {
    store: Store<Guest<T>>,
    limits: Limits,
}

impl<T> Sandbox<T> {
    pub fn new(data: T, limits: Limits) -> Result<Self> {
        let mut store = Store::new(engine()?, Guest { data, memory: Memory { used: 0, limit: limits.memory } });
        store.limiter(|guest| &mut guest.memory);
        store.set_hostcall_fuel(limits.output);
        Ok(Self { store, limits })
    }

    pub fn memory_used(&self) -> usize {
        self.store.data().memory.used
    }

    /// Instantiates or calls the guest within the limits. An [`Error`] that a host function raised comes out as it is.
    pub fn call<R>(&mut self, call: impl FnOnce(&mut Store<Guest<T>>) -> wasmtime::Result<R>) -> Result<R> {
        // One more, because the first tick may be about to come.
        self.store.set_epoch_deadline(self.limits.time.div_duration_f64(TICK).ceil().min(1e12) as u64 + 1);
        call(&mut self.store).map_err(|cause| self.explain(&cause))
    }

    fn explain(&self, cause: &wasmtime::Error) -> Error {
        let Limits { memory, time, output } = self.limits;
        if let Some(own) = cause.downcast_ref::<Error>() {
            return own.clone();
        }
        let text = printable(cause.root_cause().to_string());
        Error::failed(match cause.downcast_ref::<Trap>() {
            _ if self.memory_used() > memory => {
                format!("the plugin asked for more than its {} of memory", size(memory as u64))
            }
            Some(Trap::Interrupt) => {
                format!("the plugin did not answer within its time limit of {}", humantime::format_duration(time))
            }
            Some(Trap::UnreachableCodeReached) => "the plugin trapped: it panicked or aborted".into(),
            Some(Trap::HostcallFuelExhausted) => {
                format!("the plugin returned more than its limit of {} from one call", size(output as u64))
            }
            Some(_) => format!("the plugin trapped: {}", text.trim_prefix("wasm trap: ")),
            None => format!("the plugin broke its contract: {text}"),
        })
    }
}
