//! Which resource a storage key belongs to.
