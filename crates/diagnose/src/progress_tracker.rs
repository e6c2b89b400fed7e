//! Decides what counts as progress on one node, and when losses have diverged.

use crate::step_line::{self, StepReport};
use rankrun_model::spec::Restart;
use rankrun_model::spec::metrics::Pattern;
use rankrun_model::{Cause, Channel, Kind, Rank};
use regex::bytes::{Regex, RegexBuilder};
use std::collections::HashMap;
use std::sync::LazyLock;

/// A longer line is judged in pieces.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Debug, Default)]
struct StreamState {
    unfinished: Vec<u8>,
    /// Indented lines continue a warning.
    is_in_warning: bool,
}

#[derive(Debug)]
pub struct ProgressTracker {
    host: String,
    pattern: Option<Regex>,
    /// Until a pattern, a file or a heartbeat takes its place.
    output_counts: bool,
    is_unreported: bool,
    most_bad_losses: Option<u32>,
    /// How many losses in a row each rank has reported that were not finite.
    bad_losses: HashMap<Rank, u32>,
    streams: HashMap<(Rank, Channel), StreamState>,
    /// The job's `metrics.pattern`.
    loss_pattern: Option<Pattern>,
    has_seen_bad_loss: bool,
    unreported_bad_loss: Option<(Rank, StepReport)>,
}

impl ProgressTracker {
    pub fn new(restart: &Restart, loss_pattern: Option<Pattern>, host: &str) -> Self {
        let compile = |pattern: &String| RegexBuilder::new(pattern).multi_line(true).build().ok();
        Self {
            host: host.into(),
            pattern: restart.progress_pattern.as_ref().and_then(compile),
            output_counts: restart.progress_pattern.is_none() && restart.progress_file.is_none(),
            is_unreported: false,
            most_bad_losses: restart.bad_losses,
            bad_losses: HashMap::new(),
            streams: HashMap::new(),
            loss_pattern,
            has_seen_bad_loss: false,
            unreported_bad_loss: None,
        }
    }

    /// Gives a cause if this output must end the attempt. Lines are judged whole, however they were written.
    pub fn handle_output(&mut self, rank: Rank, channel: Channel, output: &[u8]) -> Option<Cause> {
        let mut stream = self.streams.remove(&(rank, channel)).unwrap_or_default();
        let whole = memchr::memrchr2(b'\n', b'\r', output).map_or(0, |end| end + 1);
        let mut cause = None;
        if !self.has_seen_bad_loss && whole > 0 {
            let first = memchr::memchr2(b'\n', b'\r', output).unwrap_or(0);
            let joined = [&stream.unfinished, &output[..first]].concat();
            self.unreported_bad_loss = [&joined, &output[first..whole]]
                .into_iter()
                .find_map(|text| self.find_bad_loss(text))
                .map(|report| (rank, report));
            self.has_seen_bad_loss = self.unreported_bad_loss.is_some();
        }
        // In a flood, the first lines have already shown progress.
        for piece in output[..whole].split_inclusive(|byte| b"\n\r".contains(byte)) {
            if self.is_unreported && self.most_bad_losses.is_none() {
                break;
            }
            stream.unfinished.extend(&piece[..piece.len() - 1]);
            let line = std::mem::take(&mut stream.unfinished);
            stream.is_in_warning = self.judge(&line, stream.is_in_warning);
            if let Some(most) = self.most_bad_losses {
                cause = cause.or(self.judge_loss(rank, &rankrun_text::decode(&line), most));
            }
        }
        if whole > 0 || stream.unfinished.len() > LONGEST_LINE {
            stream.unfinished.clear();
        }
        stream.unfinished.extend(&output[whole..]);
        // A progress bar or a row of dots never ends its line.
        if !stream.unfinished.is_empty() {
            self.judge(&stream.unfinished, stream.is_in_warning);
        }
        self.streams.insert((rank, channel), stream);
        cause
    }

    /// Notes whether a line is progress. `true` if it belongs to a warning.
    fn judge(&mut self, line: &[u8], follows_warning: bool) -> bool {
        if self.is_unreported {
            return false;
        } else if let Some(pattern) = &self.pattern {
            self.is_unreported = pattern.is_match(line);
            return false;
        }
        let reports_step = || step_line::any_step(&rankrun_text::decode(line)).is_some();
        let continues = follows_warning && line.first().is_none_or(u8::is_ascii_whitespace);
        let is_warning = (continues || is_warning(line)) && !reports_step();
        self.is_unreported = self.output_counts && !is_warning;
        is_warning
    }

    /// Only the lines that hold such a word are parsed, so a flood stays cheap.
    fn find_bad_loss(&self, text: &[u8]) -> Option<StepReport> {
        static NOT_FINITE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?-u)\b(?:nan|NaN|NAN|Nan|inf|Inf|INF)\b").expect("it is tested")
        });
        memchr::memchr2(b'n', b'N', text)?;
        let mut rest = text;
        while let Some(found) = NOT_FINITE.find(rest) {
            let start =
                memchr::memrchr2(b'\n', b'\r', &rest[..found.start()]).map_or(0, |at| at + 1);
            let end = memchr::memchr2(b'\n', b'\r', &rest[found.end()..])
                .map_or(rest.len(), |at| found.end() + at);
            let line = rankrun_text::visible(&rest[start..end]);
            let report = self.loss_pattern.as_ref().map_or_else(
                || step_line::read_built_in(&line),
                |pattern| step_line::read(pattern, &line),
            );
            if report.is_some_and(|report| report.loss.is_some_and(|loss| !loss.is_finite())) {
                return report;
            }
            rest = &rest[end..];
        }
        None
    }

    /// The node's first loss that was not finite, once.
    pub fn take_bad_loss(&mut self) -> Option<(Rank, StepReport)> {
        self.unreported_bad_loss.take()
    }

    /// The progress file or the heartbeat file has changed.
    pub fn handle_file_change(&mut self) {
        (self.output_counts, self.is_unreported) = (false, true);
    }

    pub fn has_progress(&self) -> bool {
        self.is_unreported
    }

    /// Takes the progress since the last call. `true` is progress in a way that the user chose.
    pub fn take_progress(&mut self) -> Option<bool> {
        std::mem::take(&mut self.is_unreported).then_some(!self.output_counts)
    }

    fn judge_loss(&mut self, rank: Rank, line: &str, most: u32) -> Option<Cause> {
        let is_finite = step_line::training_loss(line)?.is_finite();
        let count = self.bad_losses.entry(rank).or_default();
        *count = if is_finite {
            0
        } else {
            count.saturating_add(1)
        };
        (*count == most).then(|| {
            let context = format!("rank {rank} on {} reported a loss that is not finite", self.host);
            let advice = "Training diverged. Go back to an earlier checkpoint, and check the learning rate, the precision and the data.";
            let cause = Cause::of_error(Kind::BadLoss, context, format!("{most} in a row"));
            let cause = cause.on(&self.host).advise(advice).shown_by(vec![line.chars().take(500).collect()]);
            Cause { rank: Some(rank), ..cause }
        })
    }
}

/// Libraries warn while they import, and go on warning while a job hangs.
fn is_warning(line: &[u8]) -> bool {
    // PyTorch's C++ code starts a warning with `[W` and a date or a file.
    static TORCH: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)\[W(?:[0-9]{3,4} | [\w.]+:[0-9]+\])").expect("it is tested")
    });
    let holds = |sign: &str| memchr::memmem::find(line, sign.as_bytes()).is_some();
    ["Warning: ", "WARNING", "NCCL WARN"].into_iter().any(holds)
        || holds("[W") && TORCH.is_match(line)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn is_progress(restart: &Restart, writes: &[&[u8]]) -> bool {
        let mut tracker = ProgressTracker::new(restart, None, "n1");
        for write in writes {
            assert_eq!(tracker.handle_output(Rank(0), Channel::Stdout, write), None);
        }
        tracker.has_progress()
    }

    #[test]
    fn only_warnings_are_not_progress() {
        for (output, expected) in [
            ("[Worker 0] working\n", true),
            ("WARNING: a long sample\nsaved\n", true),
            ("WARNING root: step 5 loss 2.5\n", true),
            ("....", true),
            ("[W1230 01:02:03.4 socket.cpp:4] slow\n", false),
            ("[rank0]:[W reducer.cpp:12] unused\n", false),
            ("t.py:1: UserWarning: slow\n  warnings.warn(\n\n", false),
        ] {
            assert_eq!(
                is_progress(&Restart::default(), &[output.as_bytes()]),
                expected,
                "{output}"
            );
        }
    }

    #[test]
    fn only_the_training_loss_can_be_bad() {
        for (line, is_bad) in [
            ("step 5 loss 2.5 best_loss inf", false),
            ("step 5 best_val_loss=inf loss=2.5", false),
            ("step 5: val loss nan, train loss 2.5", false),
            ("step 5 aux_loss: nan loss: 2.5", false),
            ("best loss: inf", false),
            ("Test: [ 5/9] Loss: nan (2.5)", false),
            ("loss: inference done", false),
            ("step 5 | val_loss: 2.5 | train_loss: nan", true),
            ("iteration 5/9 | lm loss: NaN | loss scale: 1.0", true),
            ("    train/CrossEntropyLoss=inf", true),
        ] {
            let restart = Restart {
                bad_losses: Some(1),
                ..Restart::default()
            };
            let cause = ProgressTracker::new(&restart, None, "n1").handle_output(
                Rank(0),
                Channel::Stdout,
                format!("{line}\n").as_bytes(),
            );
            assert_eq!(cause.is_some(), is_bad, "{line}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_line_is_judged_whole_however_it_is_written(size in 1..30usize) {
            let restart = Restart { progress_pattern: Some(r"^step \d+ loss".into()), bad_losses: Some(1), ..Restart::default() };
            let writes: Vec<_> = b"loss: inference\nstep 12 loss 2.5\n".chunks(size).collect();
            prop_assert!(is_progress(&restart, &writes));
        }
    }
}
