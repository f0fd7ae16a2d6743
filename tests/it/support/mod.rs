//! Real servers, fixtures and the `migrate` binary, for every test module.

pub mod apiserver;
pub mod etcd;
pub mod fixture;
pub mod process;
pub mod tls;

pub use apiserver::ApiServer;
pub use etcd::{Etcd, Node};
pub use etcd_migrate::client::block_on;
pub use etcd_migrate::version::Minor;
pub use fixture::{Fixture, tree};
pub use process::{Run, eventually, migrate, migrate_to, run};
pub use tls::Pki;
