//! The wasmtime host, and the components that are bundled with it.

mod cache;
mod engine;
mod pool;
pub mod provider;
mod sandbox;
pub mod step;

pub use engine::{Wasm, engine};
pub use pool::{Pool, batches};
pub use sandbox::{Guest, Limits, Sandbox};
