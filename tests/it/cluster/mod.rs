//! `migrate cluster`, on real servers. The simulation is beside the decision, in `src/cluster/roll`.

mod chaos;
mod convert;
mod drivers;
mod harness;
mod rehearse;
mod roll;
mod status;
