//! How Kubernetes lays out its keys and objects in etcd.

pub mod resource;
