//! Paged reads and guarded writes on a running cluster.
