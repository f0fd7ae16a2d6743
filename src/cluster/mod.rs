//! Whole clusters: their health, the rolling upgrade and rollback, its rehearsal, and conversion while stopped.

pub mod file;
pub mod live;
pub mod roll;
