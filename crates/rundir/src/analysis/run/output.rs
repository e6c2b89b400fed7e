//! Each rank's last words, and the run's steps from its output or its TensorBoard events.

use super::Run;
use crate::analysis::sampling::parts;
use crate::analysis::{AttemptHistory, History, RankStatus, Reading, progress};
use crate::{Breaks, Merged};
use jiff::Timestamp;
use rankrun_diagnose::step_line::{StepReport, read_built_in};
use rankrun_model::spec::{Template, paths};
use rankrun_model::{Environment, RunInfo};
use rankrun_text as text;
use std::ops::ControlFlow;
use std::path::PathBuf;

const WINDOWS: u64 = 64;
/// How far back from its end a rank's stream is searched for a step.
const LAST_LINES: usize = 16;
const LONGEST_LINE: usize = 2000;
/// verl prints about a hundred metrics on each.
const LONGEST_STEP_LINE: usize = 8000;
/// The curve leaves out the attempts before these.
const LATEST_ATTEMPTS: usize = 50;
/// Megatron-LM's flag and the Hugging Face Trainer's.
const EVENT_FLAGS: [&str; 3] = ["--tensorboard-dir", "--logging_dir", "--logging-dir"];

impl Run {
    fn report(&self, line: &str) -> Option<StepReport> {
        let line = &line[..line.floor_char_boundary(LONGEST_STEP_LINE)];
        match &self.sources.pattern {
            Some(pattern) => rankrun_diagnose::step_line::read(pattern, line),
            None => read_built_in(line),
        }
    }

    fn read_last_lines(&self, attempt: &AttemptHistory, ranks: &mut [RankStatus]) {
        let (mut current, mut looked_at) = (None, 0);
        let mut logs = Merged::new(
            self.dir.logs(),
            attempt.number,
            Breaks::NewlineOrReturn,
            |_| true,
        );
        logs.ends(|line| {
            looked_at = if current.replace(line.stream) == Some(line.stream) {
                looked_at + 1
            } else {
                1
            };
            let (mut text, time) = (line.visible(), Timestamp::from_microsecond(line.time).ok());
            let Some(rank) = ranks.get_mut(line.stream.rank.0 as usize) else {
                return ControlFlow::Break(());
            };
            let report = self.report(&text);
            if !text.is_empty() && time > rank.last_output_time {
                text.truncate(text.floor_char_boundary(LONGEST_LINE));
                (rank.last_output, rank.last_output_time) = (Some(text), time);
            }
            if let Some(report) = report {
                rank.step = rank.step.or(report.step);
                rank.loss = rank.loss.or(report.loss);
                rank.step_seconds = rank.step_seconds.or(report.seconds);
            }
            if report.is_some() || looked_at >= LAST_LINES {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
    }

    /// Trainers print on the first rank or the last. `hint` is one that was seen to.
    fn steps_in_output(
        &self,
        attempt: &AttemptHistory,
        hint: Option<u32>,
        budget: u64,
    ) -> Option<(u32, Vec<Reading>)> {
        let last = attempt.ranks().last()?.0.0;
        let mut candidates = Vec::from_iter(hint);
        candidates.extend([0, last].into_iter().filter(|rank| Some(*rank) != hint));
        let mut without_loss = None;
        for rank in candidates {
            let mut report = Vec::new();
            let mut logs = Merged::new(
                self.dir.logs(),
                attempt.number,
                Breaks::NewlineOrReturn,
                |stream| stream.rank.0 == rank,
            );
            logs.sample(
                |length| parts(length, budget, WINDOWS),
                |line| {
                    report.extend(
                        self.report(&line.visible())
                            .map(|report| (line.time, report)),
                    )
                },
            );
            let readings = progress::readings(attempt.number, report);
            if readings.iter().any(|reading| reading.loss.is_some()) {
                return Some((rank, readings));
            }
            without_loss = without_loss.or((!readings.is_empty()).then_some((rank, readings)));
        }
        without_loss
    }

    fn steps_in_events(
        &self,
        dir: PathBuf,
        run: &RunInfo,
        history: &History,
    ) -> (String, Vec<Reading>) {
        let curve = rankrun_metrics::read_curve(&dir, run.started.into(), |length| {
            parts(length, 8 * self.curve_budget, WINDOWS)
        });
        let of_attempt = |attempt: &AttemptHistory| {
            let span = attempt.started.as_microsecond()
                ..=attempt.ended.map_or(i64::MAX, Timestamp::as_microsecond);
            progress::readings(
                attempt.number,
                curve
                    .iter()
                    .filter(|(time, _)| span.contains(time))
                    .copied()
                    .collect(),
            )
        };
        (
            format!("the TensorBoard events in {}", dir.display()),
            history.attempts.iter().flat_map(of_attempt).collect(),
        )
    }

    fn path(&self, template: &Template, run: &RunInfo) -> PathBuf {
        let path = template.render(|field| match field {
            "run_dir" => text::from_os(std::path::absolute(self.dir.path()).unwrap_or_default()),
            _ => rankrun_plan::at_start(&self.state, run, field).unwrap_or_default(),
        });
        paths::absolute(
            &text::to_path(&path),
            self.state.start_dir(&self.job.group),
            &Environment::new(),
        )
    }

    /// Where the job's golden values or its own arguments say that its events are.
    fn likely_events(&self) -> Option<Template> {
        let job = &self.job.group;
        let words: Vec<&Template> = job
            .command
            .words
            .iter()
            .chain(job.arguments.iter().flat_map(|argument| &argument.0))
            .collect();
        let named = words.iter().enumerate().find_map(|(position, word)| {
            let word = word.to_string();
            match word.split_once('=') {
                Some((flag, path)) => EVENT_FLAGS.contains(&flag).then(|| Template::text(path)),
                None => words
                    .get(position + 1)
                    .filter(|_| EVENT_FLAGS.contains(&word.as_str()))
                    .copied()
                    .cloned(),
            }
        });
        job.golden
            .as_ref()
            .map(|golden| golden.events.clone())
            .or(named)
    }

    /// Fills in the ranks' last lines, and gives the steps with where they were read.
    pub(super) fn read_output(
        &self,
        history: &History,
        ranks: &mut [RankStatus],
    ) -> (String, Vec<Reading>) {
        let (Some(run), Some(latest)) = (&history.run, history.attempts.last()) else {
            return Default::default();
        };
        if !self.is_brief {
            self.read_last_lines(latest, ranks);
        }
        let of_job = self
            .job
            .group
            .metrics
            .events
            .as_ref()
            .filter(|_| self.sources.pattern.is_none());
        let asked = self
            .sources
            .events
            .clone()
            .or(of_job.map(|events| self.path(events, run)));
        if let Some(found) = asked
            .map(|dir| self.steps_in_events(dir, run, history))
            .filter(|(_, readings)| !readings.is_empty())
        {
            return found;
        }
        let speaker = ranks
            .iter()
            .find(|rank| rank.loss.is_some())
            .or(ranks.iter().find(|rank| rank.step.is_some()));
        let attempts = &history.attempts[history.attempts.len().saturating_sub(LATEST_ATTEMPTS)..];
        let mut found = (String::new(), Vec::new());
        for attempt in attempts {
            let share = if attempt.number == latest.number {
                1
            } else {
                attempts.len() as u64 - 1
            };
            if let Some((rank, readings)) = self.steps_in_output(
                attempt,
                speaker.map(|rank| rank.rank),
                self.curve_budget / share,
            ) {
                found.0 = format!("the output of rank {rank}");
                found.1.extend(readings);
            }
        }
        // Output comes first, since writers hold events back for up to two minutes.
        let lacks_loss = found.1.iter().all(|reading| reading.loss.is_none());
        let likely = self
            .likely_events()
            .filter(|_| lacks_loss)
            .map(|events| self.steps_in_events(self.path(&events, run), run, history));
        likely
            .filter(|(_, readings)| !readings.is_empty())
            .unwrap_or(found)
    }
}
