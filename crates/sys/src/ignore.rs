//! Errors that must not stop the job, and that the debug log should still show.

use std::fmt::Display;
use std::panic::Location;

pub trait Ignore<T> {
    /// Gives up on a result. `doing` says what failed, as in "removing the temporary directory".
    fn ignore(self, doing: &str) -> Option<T>;
}

impl<T, E: Display> Ignore<T> for Result<T, E> {
    #[track_caller]
    fn ignore(self, doing: &str) -> Option<T> {
        let place = Location::caller();
        self.inspect_err(|error| tracing::debug!(%place, "ignored an error while {doing}: {error}"))
            .ok()
    }
}
