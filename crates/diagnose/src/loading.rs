//! Whether a failure before the first step may come from loading a checkpoint.

use rankrun_model::{Cause, Kind, Signal};

/// Parts of the words in the tracebacks and messages of code that reads a checkpoint.
const LOADING: [&str; 9] = [
    "load",
    "resum",
    "restor",
    "pickl",
    "checkpoint",
    "ckpt",
    "state_dict",
    "safetensor",
    "corrupt",
];
/// No content of a checkpoint causes these.
const MISTAKES_IN_CODE: [&str; 4] = [
    "SyntaxError",
    "IndentationError",
    "NameError",
    "UnboundLocalError",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suspicion {
    /// Nothing shows where the program was.
    Possible,
    /// Its last lines are about loading.
    Likely,
}

pub fn suspicion(cause: &Cause, exit_code: u8) -> Option<Suspicion> {
    let crashes = [Signal::SEGV, Signal::BUS, Signal::ABRT].map(Signal::exit_code);
    let could_be = match cause.kind {
        Kind::Exception => !MISTAKES_IN_CODE.iter().any(|name| {
            cause
                .error
                .as_ref()
                .is_some_and(|error| error.starts_with(name))
        }),
        Kind::ExitCode => true,
        Kind::Signal => crashes.contains(&exit_code),
        _ => false,
    };
    let is_about_loading = |line: &String| {
        let line = line.to_ascii_lowercase().replace("loader", "");
        LOADING.iter().any(|word| line.contains(word))
    };
    let is_likely = cause
        .evidence
        .iter()
        .chain(&cause.error)
        .any(is_about_loading);
    could_be.then_some(if is_likely {
        Suspicion::Likely
    } else {
        Suspicion::Possible
    })
}

/// A line such as "resuming at step 20" names a step, but does not show that one was taken.
pub(crate) fn announces_resume(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    ["resum", "restor", "loading", "loaded", "continuing"]
        .iter()
        .any(|word| line.contains(word))
}
