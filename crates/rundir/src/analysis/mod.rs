//! What a run directory says of its run: during it, after it, or after a kill in mid-write.
//!
//! A [`Run`] reads the directory into a [`Status`], from which every view is drawn. Large files
//! are only sampled, so the cost depends on the number of ranks and not on the length of the run.

mod anomalies;
pub mod goodput;
mod history;
pub mod inputs;
pub mod monitor_csv;
mod progress;
pub mod prometheus;
mod recovery;
pub mod resources;
mod run;
mod sampling;
mod status;

pub use history::{AttemptHistory, History};
pub use progress::Reading;
pub use recovery::recovery;
pub use run::{Run, Sources};
pub use status::{
    Anomaly, AnomalyKind, Breakpoint, GpuStatus, NodeStatus, Progress, RankStatus, RoleStatus,
    RunPhase, Status, any_number,
};
