//! Kubernetes: a job is an indexed Job for each set of nodes, and each pod starts its own launcher.

mod kubectl;
mod listing;
mod manifests;
mod merge;
mod node_sets;
mod outcome;
mod pod;
mod queue;
#[cfg(test)]
mod tests;

pub use pod::{FAILURES_VARIABLE, JOB_FILE, Pod, print_last_export, write_termination_message};
pub(crate) use queue::Kubernetes;

/// The container that runs the job.
const MAIN: &str = "rankrun";
/// The container that outlives it, to print the run directory.
const SIDECAR: &str = "record";
/// Every object of a job has this label, with the job's id.
const LABEL: &str = "rankrun/job";
/// The hidden command that pods run.
const COMMAND: &str = "in-pod";
