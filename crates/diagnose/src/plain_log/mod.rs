//! The cause in the log of a job that never used rankrun, read as a stream in bounded memory.
//!
//! One automaton skips to the lines that may matter. After such a line every line is read, until
//! tracebacks have ended and it is clear whether the program went on. A log may hold several
//! launches. Each is judged by itself, and the first failure leads.

mod launch;
mod launchers;
mod prefix;
mod suspicious;
mod tracebacks;
mod verdict;

use crate::tail::readable;
use crate::{Signatures, step_line};
use aho_corasick::{AhoCorasick, AhoCorasickKind};
use launch::Launch;
use memchr::{memchr2, memrchr2};
use rankrun_model::secrets::Masker;
use rankrun_model::{Cause, Kind};
use tracebacks::{Reading, Tracebacks};

/// Lines that are read one by one after the last that mattered.
const ATTENTION: u32 = 2000;
const MOST_LAUNCHES: usize = 4;
/// Of the log's end, for the lines to show where nothing is recognised.
const KEPT_BYTES: usize = 8 << 10;
/// A long line is cut to its start, and this much around what matters in it.
const EXCERPT: usize = 200;

#[derive(Clone)]
pub struct LogScan<'a> {
    signatures: Signatures<'a>,
    masker: Masker,
    triggers: AhoCorasick,
    /// Counts the lines that were read one by one, to keep them in order.
    line_number: u64,
    attention: u32,
    tracebacks: Tracebacks,
    launch: Launch,
    /// The causes of the launches before it.
    failures: Vec<Cause>,
    end: Vec<u8>,
    suspicious: Vec<String>,
    /// They may explain an exit status that no known error does.
    alarming: Vec<String>,
}

fn excerpt(line: &[u8], at: usize) -> Vec<u8> {
    // Cutting at spaces keeps a secret whole, so that it is still recognised.
    let space_before = |at: usize| memchr::memrchr(b' ', &line[..at]).unwrap_or(0);
    [
        &line[..space_before(EXCERPT)],
        " …".as_bytes(),
        &line[space_before(at - EXCERPT / 2).max(at.saturating_sub(EXCERPT))..],
    ]
    .concat()
}

impl<'a> LogScan<'a> {
    pub fn new(
        signatures: Signatures<'a>,
        masker: Masker,
    ) -> Result<Self, aho_corasick::BuildError> {
        let known = signatures
            .all()
            .flat_map(|signature| &signature.any)
            .map(String::as_str);
        let patterns = known
            .chain(launchers::TRIGGERS)
            .chain(launch::STARTS)
            .chain(tracebacks::TRIGGERS);
        let triggers = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::DFA))
            .prefilter(false)
            .build(patterns);
        Ok(Self {
            signatures,
            masker,
            triggers: triggers?,
            line_number: 0,
            attention: 0,
            tracebacks: Tracebacks::default(),
            launch: Launch::default(),
            failures: Vec::new(),
            end: Vec::new(),
            suspicious: Vec::new(),
            alarming: Vec::new(),
        })
    }

    /// Takes the next whole lines. CR ends a line too.
    pub fn push(&mut self, mut text: &[u8]) {
        self.end
            .extend(&text[text.len().saturating_sub(KEPT_BYTES)..]);
        self.end.drain(..self.end.len().saturating_sub(KEPT_BYTES));
        while !text.is_empty() {
            if self.attention == 0 {
                let Some(hit) = self.triggers.find(text) else {
                    return;
                };
                text = &text[memrchr2(b'\n', b'\r', &text[..hit.start()]).map_or(0, |at| at + 1)..];
            }
            let (line, rest) =
                text.split_at(memchr2(b'\n', b'\r', text).map_or(text.len(), |at| at + 1));
            if !line.trim_ascii().is_empty() {
                self.read_line(line);
            }
            text = rest;
        }
    }

    fn read_line(&mut self, bytes: &[u8]) {
        let hit = self.triggers.find_iter(bytes).last().map(|hit| hit.start());
        self.attention = if hit.is_some() {
            ATTENTION
        } else {
            self.attention.saturating_sub(1)
        };
        self.line_number += 1;
        let line = match hit.filter(|at| *at > 2 * EXCERPT) {
            Some(at) => readable(&excerpt(bytes, at), &self.masker),
            None => readable(bytes, &self.masker),
        };
        let (origin, text) = prefix::split(&line);
        if self.launch.is_over_before(&origin, text) {
            self.begin_launch();
        }
        if self.launch.read_report(text, self.line_number) {
            return;
        }
        match self
            .tracebacks
            .read(&origin, text, self.launch.reports.entry_rank())
        {
            Reading::Part => {}
            Reading::Exception(exception) => {
                self.launch
                    .note_exception(exception, self.line_number, self.signatures)
            }
            Reading::Detail(origin) => self.launch.add_detail(&origin, text, self.signatures),
            Reading::Other
                if hit.is_some()
                    && !suspicious::is_warning(&line)
                    && (self.signatures.recognise(text).is_some()
                        || text.contains(tracebacks::NATIVE_EXCEPTION)) =>
            {
                self.launch.note_message(
                    origin.with_hints(text),
                    text,
                    self.line_number,
                    self.signatures,
                )
            }
            Reading::Other => self.read_ordinary(text),
        }
        if self.attention == 0 {
            self.tracebacks = Tracebacks::default();
            self.line_number += u64::from(ATTENTION);
        }
    }

    fn read_ordinary(&mut self, text: &str) {
        // Weights & Biases sums a run up after it has crashed.
        let is_step = if text.contains("%|") {
            step_line::read_built_in(text).is_some_and(|bar| bar.step > Some(0))
        } else {
            !text.contains("wandb: ")
                && (step_line::any_step(text).is_some() || step_line::any_loss(text).is_some())
        };
        if is_step && self.launch.note_step(self.line_number) {
            self.begin_launch();
            self.attention = 0;
        }
    }

    fn begin_launch(&mut self) {
        let next = self.launch.successor();
        let mut launch = std::mem::replace(&mut self.launch, next);
        launch.close(self.line_number);
        if launch.has_failed() && self.failures.len() < MOST_LAUNCHES {
            self.failures.extend(launch.cause());
        }
    }

    fn close_file(&mut self) {
        self.launch.close(self.line_number);
        let end = std::mem::take(&mut self.end);
        let lines = end
            .split(|byte| b"\n\r".contains(byte))
            .skip(usize::from(end.len() == KEPT_BYTES));
        let lines: Vec<_> = lines
            .map(|line| readable(line, &self.masker))
            .filter(|line| !line.is_empty())
            .collect();
        self.suspicious.extend(suspicious::among_last(&lines));
        self.alarming.extend(suspicious::beside_a_status(&lines));
    }

    /// Takes in what another file of the same job held.
    pub fn merge(&mut self, mut other: Self) {
        self.close_file();
        other.close_file();
        self.launch.merge(other.launch);
        self.failures.extend(other.failures);
        self.suspicious.extend(other.suspicious);
        self.alarming.extend(other.alarming);
    }

    pub fn cause(mut self) -> Cause {
        self.close_file();
        let survived = self.launch.survived;
        let mut last = self.launch.cause();
        if let Some(cause) = last.as_mut().filter(|cause| {
            cause.error.is_none() && matches!(cause.kind, Kind::ExitCode | Kind::Signal)
        }) {
            self.alarming
                .retain(|line| !cause.evidence.iter().any(|known| line.contains(known)));
            cause.evidence.extend(self.alarming);
        }
        let ends_well = last.is_none();
        let mut failures = self.failures.into_iter().chain(last);
        let Some(mut first) = failures.next() else {
            return suspicious::without_cause(self.suspicious, survived);
        };
        let mut later: Vec<_> = failures
            .map(|cause| format!("a later launch: {}", cause.what))
            .collect();
        later.dedup();
        first.evidence.extend(later);
        first
            .evidence
            .extend(ends_well.then(|| "the last launch in the log shows no failure".into()));
        first
    }
}

#[cfg(test)]
mod tests;
