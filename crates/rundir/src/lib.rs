//! The run directory, written and read. `docs/formats.md` describes its format.

pub mod analysis;
pub mod code;
mod compressed;
mod cursor;
mod dir;
mod error;
mod event_log;
mod log_reader;
mod log_writer;
mod merged;
pub mod mirror;
mod monitor_rows;
mod monitor_writer;
mod pruning;
mod recorder;
mod requests;
mod resume;
mod roles;
mod runs;
pub mod snapshot;
mod steps;
pub mod stored;
mod submission;
pub mod sweep;

pub use cursor::Breaks;
pub use dir::{Liveness, RunDir};
pub use error::Error;
pub use log_reader::{Logs, Segment};
pub use log_writer::{Dropped, LogWriter, Retention};
pub use merged::{Line, Merged};
pub use recorder::Recorder;
pub use resume::{resume, resume_abandoned, take_over};
pub use roles::RoleDir;
pub use runs::{KnownRun, NewRun, create, list, new_id, root};
pub use submission::SubmissionRecord;
