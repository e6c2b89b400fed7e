//! Where the time before a run's first progress went.

use serde::{Deserialize, Serialize};

/// In seconds. The parts follow one another; what ran beside another part is not counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Startup {
    pub queue: f64,
    pub rendezvous: f64,
    pub setup: f64,
    /// The wait for preloading. Without preloading, imports are part of `first_progress`.
    pub import: f64,
    pub checks: f64,
    pub first_progress: f64,
}

impl Startup {
    pub fn parts(&self) -> [(&'static str, f64); 6] {
        [
            ("queue", self.queue),
            ("rendezvous", self.rendezvous),
            ("setup", self.setup),
            ("import", self.import),
            ("checks", self.checks),
            ("first progress", self.first_progress),
        ]
    }
}
