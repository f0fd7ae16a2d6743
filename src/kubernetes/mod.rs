//! How Kubernetes lays out its keys and objects in etcd.

mod crd;
pub mod object;
mod protobuf;
pub mod resource;
mod schema;
