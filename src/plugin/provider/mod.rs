//! Encryption providers as plugins.
