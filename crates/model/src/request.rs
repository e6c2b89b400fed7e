//! What the owner of a running job may ask of it.

use crate::stack_dump::StackDump;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Stop,
    Kill,
    Restart,
    /// With `save`, it waits for a new checkpoint. The next attempt does without the hosts in `exclude`.
    PlannedRestart {
        save: bool,
        exclude: Vec<String>,
    },
    Stacks,
    Stragglers {
        seconds: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    Refused(String),
    Stacks(StackDump),
    Stragglers(crate::profile::StragglerReport),
}
