//! Tests of storage.

mod config;
