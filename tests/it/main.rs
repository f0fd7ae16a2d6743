//! The one integration-test binary: each further one would link wasmtime again.

mod cluster;
mod encryption;
mod install;
mod migration;
mod plugins;
mod storage;
pub mod support;
