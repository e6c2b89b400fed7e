//! The nouns that all of rankrun shares. Nothing here does I/O.

pub mod findings;
pub mod hardware;
pub mod health;

mod address;
mod assignment;
mod cause;
mod checkpoint;
mod connection;
mod endpoint;
mod event;
mod exit;
mod facts;
mod ids;
mod launch;
mod prepared;
pub mod profile;
mod request;
mod run_state;
pub mod secrets;
mod signal;
mod signature;
pub mod spec;
pub mod stack_dump;
mod startup;
mod startup_clock;

pub use address::{Address, host_and_port, listen_address};
pub use assignment::{Assignment, Place, RunInfo, StoreOwner};
pub use cause::{Cause, Kind, Leftover, State, Summary, exit_code};
pub use checkpoint::{Checkpoint, CheckpointChoice, CheckpointHistory, Recovery, SaveReport};
pub use connection::ConnectionEvent;
pub use endpoint::{Endpoint, Endpoints};
pub use event::{Event, EventKind, GroupProgress, Loss, Member, NodeAccess, RestartBudget};
pub use exit::{ExitStatus, FinalError, OutputTail, RankExit};
pub use facts::{Interface, NodeFacts};
pub use ids::{
    AgentId, Attempt, Channel, ConnectionId, GroupId, LocalRank, NodeId, NodeRank, Rank, RunId,
    StreamId,
};
pub use launch::{FileCopy, RankPlan, Route, Stage};
pub use prepared::{Change, Changes, Position, Prepared, PythonEnvironment, SoftLimit};
pub use request::{Answer, Request};
pub use run_state::{
    AllocationInfo, AllocationStatus, Code, ContainerState, KubernetesPlace, QueuedJob, RunState,
    Submission, TakenSnapshot, Waiting, start_time,
};
pub use signal::{Interrupt, Signal, StopMode};
pub use signature::Signature;
pub use startup::Startup;
pub use startup_clock::StartupClock;

pub type Environment = std::collections::BTreeMap<String, String>;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The version of the run directory and of every `--json` output.
pub const FORMAT: u32 = 1;

/// Whether the process with this environment runs on Kubernetes.
pub fn is_in_pod(env: &Environment) -> bool {
    env.contains_key("KUBERNETES_SERVICE_HOST")
}
