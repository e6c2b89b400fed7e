//! The recorded runs as users name them, with what the scheduler knows of those that were submitted.

mod overview;
mod queue;
mod remote;
mod roles;
mod select;
mod wait;

pub use overview::{Overview, SweepOverview, overviews};
pub use queue::Queue;
pub use remote::Remote;
pub use roles::RoleChoice;
pub use select::{Selected, select, select_active, select_each, select_run, select_running};
pub use wait::until_ended;
