//! What a log says of one launch: each process's error, and whether training went on after it.

use super::launchers::Reports;
use super::prefix::Origin;
use super::tracebacks::{Exception, NATIVE_EXCEPTION, TRACEBACK};
use super::verdict;
use crate::Signatures;
use rankrun_model::{Cause, FinalError, Kind};
use std::collections::HashMap;
use std::time::Duration;

/// What launchers print as they start.
pub const STARTS: [&str; 4] = [
    "Setting OMP_NUM_THREADS environment variable",
    "WORLD INFO DICT",
    "The following values were not passed to `accelerate launch`",
    "Starting elastic_operator",
];
/// A running job is not judged by this, since it can ask the driver, and would exclude the node.
const LIKELY_GPU_FAULT: &str = "CUDA error: unknown error";
const MOST_SOURCES: usize = 200_000;
/// Steps after an error that show that the job went on. Other ranks may get a few steps further.
const STEPS_AFTER_CAUGHT: u32 = 3;
const STEPS_AFTER_FATAL: u32 = 20;
/// A program that is started again prints at least this many lines before its first step.
const LINES_OF_A_START: u64 = 5;
/// With no other sign of a failure, an error counts only this near to the end. Native stacks are long.
const LAST_LINES: u64 = 60;
const LAST_LINES_OF_A_MESSAGE: u64 = 12;
const LINES_OF_A_PASTE: u64 = 40;

/// The error that one rank, or one unnamed process, printed.
#[derive(Clone)]
pub struct LoggedError {
    pub line_number: u64,
    pub origin: Origin,
    pub error: FinalError,
    pub lines: Vec<String>,
    pub is_traceback: bool,
    /// Nothing caught it.
    pub ends_process: bool,
    /// Little follows it in its file. `None` until that has ended.
    is_last: Option<bool>,
}

#[derive(Clone, Default)]
pub struct Launch {
    errors: HashMap<Origin, LoggedError>,
    pub reports: Reports,
    /// A launcher's own error, which may only follow from another node's failure.
    launchers_error: Option<Cause>,
    steps_since_error: u32,
    /// The line of the first of those steps.
    first_step: u64,
    /// The errors that training went on after.
    pub survived: u64,
}

/// Such an exception only repeats that another process failed.
pub fn is_wrapper(text: &str) -> bool {
    [
        "ChildFailedError",
        "ProcessRaisedException",
        "RemoteTraceback",
    ]
    .iter()
    .any(|name| text.contains(name))
}

fn classify(text: &str, signatures: Signatures) -> FinalError {
    let mut error = signatures.classify(text, Duration::ZERO);
    if error.kind == Kind::Exception && text.contains(LIKELY_GPU_FAULT) {
        error.kind = Kind::GpuFault;
    }
    error
}

impl LoggedError {
    /// PyTorch puts the rank before a traceback only where nothing caught it.
    pub fn is_fatal(&self) -> bool {
        self.origin.by_torch && (self.is_traceback || self.error.kind == Kind::CollectiveTimeout)
    }

    /// Whether `later`, from the same origin, says more about the cause.
    fn gives_way_to(&self, later: &Self, is_chained: bool) -> bool {
        let is_specific = |logged: &Self| logged.error.kind != Kind::Exception;
        match (self.error.about_peer, later.error.about_peer) {
            (true, true) => later.error.peer.is_some() && self.error.peer.is_none(),
            (false, true) => {
                later.is_fatal() && !is_chained && !self.is_fatal() && !self.ends_process
            }
            (true, false) => later.is_traceback && !is_chained || !self.is_traceback,
            // An exception that wraps a known error says less than that.
            (false, false) if is_chained => is_specific(later) || !is_specific(self),
            (false, false) if self.ends_process => false,
            (false, false) => {
                later.is_traceback
                    && (is_specific(later) || !is_specific(self) || later.ends_process)
                    || !is_specific(self) && is_specific(later)
            }
        }
    }
}

impl Launch {
    /// Whether a line shows that this launch has failed and that another has begun.
    pub fn is_over_before(&self, origin: &Origin, text: &str) -> bool {
        let has_exited = || {
            origin
                .rank
                .filter(|_| origin.by_torch)
                .is_some_and(|rank| self.reports.has_listed(rank))
        };
        let starts = STARTS.iter().any(|start| text.contains(start));
        // The launchers of one job start within moments, and one may fail before another has begun.
        starts
            && (self.reports.has_ended() || self.errors.values().any(|logged| logged.ends_process))
            || text.contains(TRACEBACK) && has_exited()
            || self.reports.is_repeated_by(text)
    }

    pub fn successor(&self) -> Self {
        Self {
            survived: self.survived,
            ..Self::default()
        }
    }

    pub fn read_report(&mut self, text: &str, line_number: u64) -> bool {
        self.reports.has_launcher |= STARTS.iter().any(|start| text.contains(start));
        let is_report = self.reports.read(text, line_number);
        if is_report {
            self.steps_since_error = 0;
        }
        is_report
    }

    pub fn note_exception(
        &mut self,
        exception: Exception,
        line_number: u64,
        signatures: Signatures,
    ) {
        let Exception {
            mut origin,
            text,
            frames,
            is_traceback,
            ends_process,
            is_chained,
            is_launchers,
        } = exception;
        let error = classify(&text, signatures);
        let is_in = |words: &[&str]| words.iter().any(|word| text.contains(word));
        if is_in(&["KeyboardInterrupt", "SignalException"]) {
            let cause = Cause::new(Kind::Cancelled, "the job was interrupted by a signal")
                .shown_by(vec![text]);
            self.reports.signalled.get_or_insert(cause);
            // The signal arrived while the process was handling that exception.
            if is_chained
                && self
                    .errors
                    .get(&origin)
                    .is_some_and(|handled| !handled.ends_process && !handled.is_fatal())
            {
                self.errors.remove(&origin);
            }
            return;
        } else if is_wrapper(&text) || is_launchers && is_in(&["CalledProcessError"]) {
            // A Python launcher that has no table gives the status in this line.
            self.reports.read_wrapper(&text, line_number);
            return;
        } else if is_launchers
            && !is_in(&["failed to listen", "ddress already in use"])
            && (error.about_peer || error.kind != Kind::Environment)
        {
            let kind = if error.kind == Kind::Exception
                && !is_in(&["Rendezvous", "Store", "ocket", "onnect", "imed out"])
            {
                Kind::Exception
            } else {
                Kind::Rendezvous
            };
            let cause = Cause::of_error(kind, "the launcher failed", &text).advise(&error.advice);
            self.launchers_error = Some(cause.shown_by(frames.into_iter().chain([text]).collect()));
            return;
        } else if is_launchers {
            origin = Origin {
                label: "launcher".into(),
                host: origin.host,
                ..Origin::default()
            };
        }
        let lines = frames.into_iter().chain([text]).collect();
        self.note(
            LoggedError {
                line_number,
                origin,
                error,
                lines,
                is_traceback,
                ends_process: ends_process || is_launchers,
                is_last: None,
            },
            is_chained,
        );
    }

    pub fn note_message(
        &mut self,
        origin: Origin,
        text: &str,
        line_number: u64,
        signatures: Signatures,
    ) {
        let error = classify(text, signatures);
        // argparse exits after it has printed its error.
        let ends_process = text.contains(": error: ") && text.contains("argument");
        self.note(
            LoggedError {
                line_number,
                origin,
                error,
                lines: vec![text.into()],
                is_traceback: false,
                ends_process,
                is_last: None,
            },
            false,
        );
    }

    fn note(&mut self, mut logged: LoggedError, is_chained: bool) {
        // What follows the end of a job is only its processes dying.
        if self.reports.job_ended.is_some() {
            return;
        }
        self.steps_since_error = 0;
        let is_full = self.errors.len() >= MOST_SOURCES;
        match self.errors.get_mut(&logged.origin) {
            Some(earlier) if earlier.gives_way_to(&logged, is_chained) => {
                if is_chained {
                    logged
                        .lines
                        .insert(0, format!("before that: {}", earlier.error.line));
                    logged.ends_process |= earlier.ends_process;
                }
                logged.is_traceback |= earlier.is_traceback;
                *earlier = logged;
            }
            Some(earlier) if is_chained => {
                earlier.ends_process |= logged.ends_process;
                earlier.lines.push(format!("then: {}", logged.error.line));
            }
            Some(_) => {}
            None if is_full => {}
            None => drop(self.errors.insert(logged.origin.clone(), logged)),
        }
    }

    /// A later line of an exception's message, which may hold its real reason.
    pub fn add_detail(&mut self, origin: &Origin, text: &str, signatures: Signatures) {
        let Some(logged) = self
            .errors
            .get_mut(origin)
            .filter(|logged| logged.lines.len() < 16)
        else {
            return;
        };
        let is_reason = logged
            .lines
            .last()
            .is_some_and(|before| before.trim() == "Last error:");
        logged.lines.push(text.into());
        let is_known = signatures.recognise(text).is_some()
            && (is_reason || logged.error.kind == Kind::Exception);
        let line = format!("{} {}", logged.error.line, text.trim());
        if is_known {
            logged.error = FinalError {
                line,
                ..classify(text, signatures)
            };
        } else if is_reason || logged.error.line.ends_with(':') {
            logged.error.line = line;
        }
    }

    /// Takes a line that reports a step, and forgets the errors that training has gone on after. `true` if
    /// so many steps have followed that they must be another launch's, or that nothing is left to judge.
    pub fn note_step(&mut self, line_number: u64) -> bool {
        if self.steps_since_error == 0 {
            self.first_step = line_number;
        }
        self.steps_since_error += 1;
        let before = self.errors.len();
        // torchrun reports a failure before it restarts its ranks, and prints its table only at the end.
        let has_restarted = self.reports.is_restarting();
        if self.steps_since_error == STEPS_AFTER_CAUGHT && has_restarted {
            (self.errors, self.reports) = Default::default();
        } else if self.steps_since_error == STEPS_AFTER_CAUGHT && !self.reports.has_ended() {
            let first_step = self.first_step;
            self.errors.retain(|_, logged| {
                logged.is_fatal()
                    || logged.ends_process && logged.line_number + LINES_OF_A_START < first_step
            });
        }
        self.survived += (before - self.errors.len()) as u64;
        self.steps_since_error >= STEPS_AFTER_FATAL
    }

    /// Its file has ended at `line_number`, or the next launch has begun.
    pub fn close(&mut self, line_number: u64) {
        for logged in self.errors.values_mut() {
            let is_native = logged
                .lines
                .iter()
                .any(|line| line.contains(NATIVE_EXCEPTION) || line.contains("ProcessGroupNCCL"));
            let near = if logged.is_traceback || is_native || line_number <= LINES_OF_A_PASTE {
                LAST_LINES
            } else {
                LAST_LINES_OF_A_MESSAGE
            };
            logged
                .is_last
                .get_or_insert(line_number - logged.line_number <= near);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.reports.has_ended()
            || self.reports.has_failures()
            || self
                .errors
                .values()
                .any(|logged| logged.ends_process || logged.is_fatal())
    }

    pub fn merge(&mut self, other: Self) {
        for (mut origin, logged) in other.errors {
            while origin.rank.is_none() && self.errors.contains_key(&origin) {
                origin.label.push('+');
            }
            self.errors.entry(origin).or_insert(logged);
        }
        self.survived += other.survived;
        self.launchers_error = self.launchers_error.take().or(other.launchers_error);
        self.reports.merge(other.reports);
    }

    /// `None` if it shows no failure.
    pub fn cause(self) -> Option<Cause> {
        let has_failed = self.has_failed();
        let mut errors: Vec<_> = self.errors.into_values().collect();
        // Libraries warn of broken connections when a job ends well, too.
        let counts = |logged: &LoggedError| {
            logged.is_last == Some(true)
                && (!logged.error.about_peer
                    || logged.is_traceback
                    || logged.error.kind == Kind::CollectiveTimeout
                    || ["Error", "NET/IB"]
                        .iter()
                        .any(|word| logged.error.line.contains(word)))
        };
        if !has_failed && !errors.iter().any(counts) {
            errors.clear();
        }
        errors.sort_by_key(|logged| (logged.line_number, logged.origin.rank));
        verdict::decide(errors, self.reports, self.launchers_error)
    }
}
