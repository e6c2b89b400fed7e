//! From what ranks printed and how they exited to one cause. Nothing here does I/O.
//!
//! An agent keeps a [`Tail`] for each rank and reads it with [`output_tail`] when the rank exits.
//! The coordinator gives all exits of an attempt to [`blame`], after teardown.

pub mod activity;
mod blame;
pub mod client;
mod exit_error;
pub mod flight;
mod gpu_errors;
mod gpu_faults;
pub mod hang;
pub mod loading;
mod plain_log;
mod progress_tracker;
pub mod samples;
mod signatures;
pub mod step_line;
pub mod stragglers;
mod tail;
mod xids;

pub use blame::{TimedExit, blame, first_own_failure, killed_for_memory, left_early, victims};
pub use exit_error::output_tail;
pub use gpu_faults::{GpuFaults, GpuVerdict, Occasion};
pub use plain_log::LogScan;
pub use progress_tracker::ProgressTracker;
pub use signatures::Signatures;
pub use tail::{Line, Tail};
pub use xids::Xid;
