//! The words for the start and the end of a run, which the command line supplies.

use rankrun_model::{RunInfo, Summary};
use rankrun_scheduler::Launch;

#[derive(Clone, Copy)]
pub struct View {
    pub banner: fn(&Launch, &RunInfo) -> String,
    pub closing: fn(&Summary, Option<&RunInfo>) -> String,
    /// Follows the closing words of a job that is held for this long.
    pub held: fn(&Launch, &RunInfo, std::time::Duration) -> String,
    /// Follows the closing words.
    pub locations: fn(&Launch, &RunInfo, &Summary) -> String,
}

/// A view that panics says nothing, and the job goes on.
pub fn render(view: impl FnOnce() -> String) -> String {
    rankrun_sys::panics::contain(view).unwrap_or_default()
}
