//! Where a job keeps its checkpoints, and how a complete one is recognised.

use crate::Signal;
use crate::spec::Template;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoints {
    pub dir: Template,
    /// A glob for the names in `dir`. `None` takes the names that common trainers use.
    pub pattern: Option<String>,
    pub complete: Completeness,
    /// Checkpoints that are newer than the chosen one, and unusable, are moved aside.
    pub quarantine: bool,
    /// A copy of the last complete checkpoint replaces one that was torn while it was overwritten.
    pub keep_copy: bool,
    /// It asks the ranks to save.
    pub signal: Option<Signal>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Completeness {
    #[default]
    Auto,
    /// The checkpoint holds a file of this name.
    File(String),
    /// This shell text exits with 0.
    Run(String),
}
