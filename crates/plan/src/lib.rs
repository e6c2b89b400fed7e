//! Planning, as pure functions.
//!
//! [`detect_launch_mode`] decides how agents come to run. [`prepare`] lists a node's steps, from which its
//! agent gets `NodeFacts`. [`assign`] numbers an attempt. [`plan`] turns the job, the facts and the
//! assignment into each rank's command, variables and outputs.

pub mod activation;
mod assign;

pub mod caches;
pub mod cleaning;

pub mod draft;
pub mod env_layers;
pub mod env_rules;
mod error;
pub mod hardware;
mod job_size;
mod job_steps;
pub mod launch_mode;
mod launchers;
mod node;
pub mod nvshmem;
mod placeholders;
mod prepare;
mod python;
mod ranks;
pub mod renamed;
pub mod roles;
mod routes;
mod scope;
mod variables;

pub use assign::{AttemptSetup, assign};
pub use error::{LaunchModeError, PlacementError, PlanError, PreloadError};
pub use job_size::JobSize;
pub use job_steps::{JobStep, builds_once, has_job_steps, job_steps, needs_python};
pub use launch_mode::{JoinSettings, LaunchMode, RankRequest, Role, StoreEndpoint};
pub use node::Node;
pub use prepare::{Step, prepare};
pub use python::{PreloadSpec, READ_AT_LOAD, gets_bootstrap, may_get_bootstrap, preload_spec};
pub use ranks::{drafts, plan};
pub use scope::{Scope, at_start, ray_dir, run_dir};
