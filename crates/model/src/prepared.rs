//! What a job's own steps have done to a node's environment.

use crate::{Attempt, Environment, NodeRank};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// `None` unsets.
    pub value: Option<String>,
    pub origin: String,
}

/// By the variable's name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes(pub BTreeMap<String, Change>);

impl Changes {
    pub fn put(&mut self, name: &str, value: Option<String>, origin: &str) {
        let origin = origin.into();
        self.0.insert(name.into(), Change { value, origin });
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>, origin: &str) {
        self.put(name, Some(value.into()), origin);
    }

    /// What turns `before` into `after`.
    pub fn between(before: &Environment, after: &Environment, origin: &str) -> Self {
        let mut changes = Self::default();
        for name in before.keys().chain(after.keys()) {
            if before.get(name) != after.get(name) {
                changes.put(name, after.get(name).cloned(), origin);
            }
        }
        changes
    }

    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn apply(&self, env: &mut Environment) {
        for (name, change) in &self.0 {
            match &change.value {
                Some(value) => env.insert(name.clone(), value.clone()),
                None => env.remove(name),
            };
        }
    }
}

/// A node's part in an attempt, as far as it is known before ranks are numbered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub attempt: Attempt,
    pub node_rank: NodeRank,
    pub nodes: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SoftLimit {
    pub resource: String,
    /// `None` is unlimited.
    pub value: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PythonEnvironment {
    Venv(PathBuf),
    /// A name, or an absolute prefix.
    Conda(PathBuf),
}

impl PythonEnvironment {
    pub fn name(&self) -> &Path {
        let (Self::Venv(name) | Self::Conda(name)) = self;
        name
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prepared {
    /// What setup changed. The node's environment already holds it.
    pub setup: Changes,
    /// What `before` and the steps after it export, which wins over all else.
    pub exported: Changes,
    /// Under the per-node launcher: how many ranks the node's one process should start.
    pub procs_inside: u32,
    pub gpus: u32,
    /// How many GPUs a role has to itself on this node.
    pub own_gpus: Option<u32>,
    /// In a job with roles, for the latest attempt.
    pub endpoints: Option<Box<crate::Endpoints>>,
    /// When the stage began, in seconds since 1970.
    pub now: i64,
    /// Steps that could set variables were passed over, since this is only a plan.
    pub incomplete: bool,
    /// In the latest attempt.
    pub position: Option<Position>,
    /// This is the second half of a resume test.
    pub resumed: bool,
    /// It is settled before the first `before` hook, so that all attempts use the same.
    pub checkpoint_dir: Option<PathBuf>,
    /// The path of the attempt's checkpoint. It is empty if there is none, and `None` if it is not known.
    pub checkpoint: Option<String>,
    /// How many of its nodes a `before` hook has asked for.
    pub nodes_in_use: Option<u32>,
    pub limits: Vec<SoftLimit>,
    /// Environments that did not exist at setup, and that `once` may make.
    pub awaited: Vec<PythonEnvironment>,
    /// The variables and the directory left by steps that a restart does not repeat.
    pub remembered: BTreeMap<String, (Changes, Option<PathBuf>)>,
}
