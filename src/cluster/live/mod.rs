//! Looking at a running cluster.

mod compare;
mod lock;
mod observer;
mod status;

pub use compare::{Comparison, compare};
pub use lock::RollerLock;
pub use observer::{Address, Look, Observer};
pub use status::{Status, discover, status};
