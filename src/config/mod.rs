//! etcd's own configuration, translated between versions.
