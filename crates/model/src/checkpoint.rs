//! What the first node and the coordinator tell each other about checkpoints.

use crate::Cause;
use serde::{Deserialize, Serialize};

/// One version of a checkpoint. If the program writes the same name again, that is another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Its path within the checkpoint directory.
    pub name: String,
    /// The last change to any of its files, in nanoseconds since 1970 by the file system's clock.
    pub modified: i64,
    pub bytes: u64,
}

/// What the choice of a checkpoint depends on, beside the directory's content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckpointHistory {
    /// An earlier attempt of this run may have written to the directory.
    pub has_run: bool,
    /// The latest that was chosen or saved. It is not examined again unless it has changed.
    pub latest: Option<Checkpoint>,
    /// The program has failed to load these.
    pub rejected: Vec<Checkpoint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckpointChoice {
    pub chosen: Option<Checkpoint>,
    /// A rejected checkpoint was passed over.
    pub fell_back: bool,
}

/// What has happened in the checkpoint directory since the last report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SaveReport {
    /// The checkpoints that have become complete, each with the seconds that writing it took.
    pub saved: Vec<(Checkpoint, f64)>,
    /// The name of one that is being written.
    pub saving: Option<String>,
}

/// What faults have cost a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recovery {
    /// The checkpoint that the last attempt was given.
    pub resumed_from: Option<String>,
    /// `None` where the program reports no steps.
    pub steps_repeated: Option<u64>,
    /// The share of the run's time that went into steps that were kept.
    pub goodput: Option<f64>,
    /// The run's first failure, where that was not in its last attempt.
    pub first_cause: Option<Cause>,
    pub failures: u32,
    /// The median over the run's saves.
    pub save_seconds: Option<f64>,
    pub recommended_interval_seconds: Option<f64>,
}
