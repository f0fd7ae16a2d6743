//! Whole clusters: their health, the rolling upgrade and rollback, its rehearsal, and conversion while stopped.

pub mod convert;
pub mod driver;
pub mod file;
pub mod live;
mod offline;
pub mod preflight;
pub mod rehearse;
pub mod roll;
pub mod roller;
mod state;
