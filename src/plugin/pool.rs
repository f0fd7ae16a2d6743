//! How work reaches guests: in small batches, each on an instance that no other thread is using.

use std::sync::{Mutex, PoisonError};

use super::Sandbox;
use crate::error::Result;

/// Small enough to stay in a core's cache while it is copied into a guest and out again.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_ITEMS: usize = 256;
/// Some guests, Python among them, leak each batch. An instance that has grown this much is replaced.
const MAX_GROWTH: usize = 16 << 20;

/// Never an empty batch. An item that is larger than a batch goes alone.
pub fn batches<T>(mut items: &[T], bytes_of: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let has_room = |item: &&T| {
            bytes += bytes_of(item);
            bytes <= BATCH_BYTES
        };
        items.split_off(..items.iter().take(BATCH_ITEMS).take_while(has_room).count().max(1))
    })
}

/// Idle instances of one guest: each sandbox with its exports `E` and the memory that it started with.
pub struct Pool<T: 'static, E>(Mutex<Vec<(Sandbox<T>, E, usize)>>);

impl<T, E> Default for Pool<T, E> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T, E> Pool<T, E> {
    /// Lends an idle instance, or one from `start`. An instance whose call fails is dropped.
    pub fn with<R>(
        &self,
        start: impl FnOnce() -> Result<(Sandbox<T>, E)>,
        call: impl FnOnce(&mut Sandbox<T>, &E) -> Result<R>,
    ) -> Result<R> {
        let idle = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let reused = idle().pop();
        let (mut sandbox, exports, fresh_memory) = match reused {
            Some(instance) => instance,
            None => {
                let (sandbox, exports) = start()?;
                let memory = sandbox.memory_used();
                (sandbox, exports, memory)
            }
        };
        let answer = call(&mut sandbox, &exports)?;
        if sandbox.memory_used() < fresh_memory + MAX_GROWTH {
            idle().push((sandbox, exports, fresh_memory));
        }
        Ok(answer)
    }
}
