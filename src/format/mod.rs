//! etcd's files as bytes, and nothing else. `docs/formats.md` has the facts that these modules rest on.

pub mod bolt;
pub mod raft;
pub mod record;
pub mod request;
pub mod snap;
pub mod trailer;
pub mod v2;
pub mod wal;
pub mod wire;
