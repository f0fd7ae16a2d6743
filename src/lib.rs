//! Upgrades, rolls back, converts, re-encrypts and inspects etcd data. `docs/architecture.md` is the map.

pub mod cli;
pub mod client;
pub mod cluster;
pub mod config;
pub mod encryption;
pub mod error;
pub mod format;
pub mod http;
pub mod kubernetes;
pub mod member;
pub mod migration;
pub mod online;
pub mod parallel;
pub mod plan;
pub mod plugin;
pub mod progress;
pub mod site;
pub mod steps;
pub mod table;
pub mod text;
pub mod tool;
pub mod version;
pub mod yaml;
