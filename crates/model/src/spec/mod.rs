//! The specification of a job. Every front end produces one, and nothing after them asks which did.

pub mod bind;
mod checkpoints;
pub mod checks;
mod faults;
mod group;
mod job;
mod launcher;
mod logs;
pub mod metrics;
mod nodes;
pub mod paths;
pub mod presets;
mod ranks;
pub mod ray;
mod role;
mod site;
mod source;
mod steps;
pub mod template;
mod variables;

pub use checkpoints::{Checkpoints, Completeness};
pub use faults::{Deadline, Restart};
pub use group::{Behaviour, Command, GroupSpec, Network, Program, Stop, Torch};
pub use job::{Forward, JobDraft, JobSpec};
pub use launcher::{Accelerate, Launcher};
pub use logs::{Logs, StreamMap};
pub use nodes::{Backend, Host, NodeCount, PortRange, ProcCount, Rendezvous};
pub use ranks::{RankChoice, Ranks, Wrap};
pub use role::{Liveness, Probe, Readiness, Role, RoleField, RolePart};
pub use site::{Container, Kubernetes, Mount, Runtime, SlurmOption};
pub use source::{JobSource, Origin};
pub use steps::{
    Caches, Dirs, Hooks, LIMITS, Limit, LimitValue, Script, Setup, SetupAction, Snapshot, Uv,
};
pub use template::{Argument, Piece, Template};
pub use variables::{EnvFile, EnvRule, Setting, SettingSource};
