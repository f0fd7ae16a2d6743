//! The rolling upgrade and rollback as a pure function: a goal and an observed cluster in, the next action out.
//! Nothing here touches a socket, a file or a clock.

mod action;
mod decide;
mod flight;
mod forecast;
mod goal;
mod observation;
#[cfg(test)]
mod simulation;

pub use action::{Action, Reason};
pub use decide::{Roll, health};
pub use flight::Flight;
pub use forecast::forecast;
pub use goal::{Facts, Goal, Seat, check_direction};
pub use observation::{Binary, Observation, Report, Seen};
