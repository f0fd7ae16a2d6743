//! Kubernetes' encryption at rest.
