//! A job's checkpoint directory: which checkpoint to resume from, and when a save has finished.
//!
//! Every call may block on the file system. Nothing here deletes what the program wrote.

mod aside;
mod choice;
mod contents;
mod formats;
mod layouts;
mod listing;
#[cfg(test)]
mod tests;
mod verdict;
mod watch;

pub use watch::Watch;

use rankrun_model::spec::Checkpoints;
use std::io;
use std::path::{Path, PathBuf};

/// Runs the job's `complete.run` for one checkpoint.
pub type Command = Box<dyn Fn(&Path) -> io::Result<bool> + Send + Sync>;

pub struct Directory {
    pub path: PathBuf,
    pub spec: Checkpoints,
    pub command: Command,
}
