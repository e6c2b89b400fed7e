//! The agent, which owns the processes of one group on one node.

mod agent;
mod checkpoints;
mod code;
mod context;
mod error;
pub mod hardware;
mod leftovers;
pub mod mpi;
mod ports;
mod preload;
mod probe;
mod python_bootstrap;
mod rank_process;
mod ray;
mod remote;
mod stack_dump;
mod standalone;
pub mod steps;
mod terminals;
mod uplink;
pub mod visit;

pub use agent::{Agent, Outgoing, StoreListener, Uplink};
pub use context::Config;
pub use error::Error;
pub use remote::{Remote, interrupted};
pub use standalone::{AgentBootstrap, report_killed_worker, run_agent};
