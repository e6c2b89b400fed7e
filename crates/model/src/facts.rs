//! What a node's setup leaves behind, as the input to planning.

use crate::spec::GroupSpec;
use crate::{Changes, Environment};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
}

/// Holds the whole environment, secrets too, so it never leaves its node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub host: String,
    /// What ranks inherit.
    pub env: Environment,
    pub cwd: PathBuf,
    pub run_state: crate::RunState,
    pub python: Option<PathBuf>,
    /// How many ranks this node runs.
    pub procs: u32,
    /// The root of torchrun's layout of logs and error files on this node.
    pub elastic_dir: Option<PathBuf>,
    pub interfaces: Vec<Interface>,
    /// The host's own name gives no address that other nodes could use.
    pub name_is_local_only: bool,
    pub prepared: crate::Prepared,
    /// By local rank; empty where the job asks nothing of the hardware.
    pub placements: Vec<crate::hardware::Placement>,
}

impl NodeFacts {
    /// The interface that gives the main address.
    pub fn main_interface<'a>(&self, group: &'a GroupSpec) -> Option<&'a str> {
        let name = group.network.interface.as_deref()?;
        let is_absent =
            !self.interfaces.is_empty() && self.interfaces.iter().all(|known| known.name != name);
        Some(name).filter(|_| !is_absent || !group.behaviour.interface_is_optional)
    }

    pub fn set_up(&mut self, changes: Changes) {
        changes.apply(&mut self.env);
        self.prepared.setup.extend(changes);
    }

    /// The node's environment with what `before` exported.
    pub fn exported_env(&self) -> Environment {
        let mut env = self.env.clone();
        self.prepared.exported.apply(&mut env);
        env
    }
}
