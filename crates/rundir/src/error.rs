//! Why a run directory cannot be made, found, read or asked.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {verb} {}", .path.display())]
    File {
        verb: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{} is damaged", .0.display())]
    Damaged(PathBuf, #[source] serde_json::Error),
    #[error("{} has format {}; a newer rankrun reads it", .0.display(), .1)]
    Newer(PathBuf, u64),
    #[error("{} holds an earlier run, which is never overwritten; choose another --run-dir", .0.display())]
    Taken(PathBuf),
    #[error("neither the home nor a temporary directory can be written; give --run-dir")]
    NoPlace,
    #[error("RANKRUN_LOG_CAP_MB: {0:?} is not a number above 0")]
    BadCap(String),
    #[error("{} is the run directory of the submitted job {}; choose another --run-dir, or cancel that with `rankrun stop {}`", .0.display(), .1, .1)]
    Reserved(PathBuf, String),
    #[error("only the owner of {} (user {}) may stop, restart or inspect it", .0.display(), .1)]
    NotOwner(PathBuf, u32),
    #[error("{} is not running", .0.display())]
    NotRunning(PathBuf),
    #[error("{} ended before it answered", .0.display())]
    EndedUnanswered(PathBuf),
    #[error("the launcher of {} did not answer within {}", .0.display(), rankrun_text::duration(*.1))]
    NoAnswer(PathBuf, Duration),
    #[error("{0:?} is not a pattern")]
    BadPattern(String, #[source] ignore::Error),
    #[error(transparent)]
    Walk(#[from] ignore::Error),
    #[error("{} holds too many copies called {}", .0.display(), .1)]
    TooManyCopies(PathBuf, String),
}

impl Error {
    pub(crate) fn file(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File {
            verb,
            path: path.into(),
            source,
        }
    }
}
