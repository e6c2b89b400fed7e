//! Asks the scheduler about submitted runs that are not running, as seldom as it can.

use rankrun_model::secrets::Masker;
use rankrun_model::{Cause, Environment, Kind, QueuedJob, Signal, Summary, Waiting};
use rankrun_rundir::analysis::Run;
use rankrun_rundir::{RunDir, SubmissionRecord};
use rankrun_scheduler::{QueueState, Scheduler};
use rankrun_sys::Ignore;
use rankrun_text as text;
use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom};

use std::path::Path;
use std::time::{Duration, Instant};

/// The pause between two questions grows with the wait. Sites ask that their controller is not polled more often.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MOST_FAILED_QUERIES: u32 = 5;
const EVIDENCE_LINES: usize = 10;
const EVIDENCE_BYTES: u64 = 4096;

pub struct Queue {
    scheduler: Box<dyn Scheduler>,
    masker: Masker,
    began: Instant,
    asked: Option<Instant>,
    states: HashMap<QueuedJob, QueueState>,
    failed_queries: u32,
}

/// Its record, if the job may still be in the queue, or be put back into it.
fn open_submission(dir: &RunDir) -> Option<SubmissionRecord> {
    let may_be_requeued = |cause: Cause| {
        matches!(cause.kind, Kind::Preempted | Kind::Deadline) || cause.kind.is_node_fault()
    };
    let submitted = dir
        .submission()
        .filter(|submitted| submitted.outcome.is_none())?;
    dir.summary()
        .ok()
        .flatten()
        .is_none_or(|summary| summary.cause.is_some_and(may_be_requeued))
        .then_some(submitted)
}

/// `None` if there is no such file.
fn last_lines(path: &Path) -> Option<Vec<String>> {
    let (mut file, mut bytes) = (std::fs::File::open(path).ok()?, Vec::new());
    let skipped = file.metadata().ok()?.len().saturating_sub(EVIDENCE_BYTES);
    file.seek(SeekFrom::Start(skipped))
        .and_then(|_| file.take(EVIDENCE_BYTES).read_to_end(&mut bytes))
        .ok()?;
    let lines: Vec<_> = bytes
        .split(|byte| *byte == b'\n')
        .skip(usize::from(skipped > 0))
        .map(text::visible)
        .filter(|line| !line.is_empty())
        .collect();
    Some(lines[lines.len().saturating_sub(EVIDENCE_LINES)..].to_vec())
}

/// The outcome of a job that has left the queue, in case its run never began. `output` is the end of its log, if it has one.
fn outcome(id: &str, state: &QueueState, output: Option<Vec<String>>) -> Option<Summary> {
    let cancelled =
        |what: String| Summary::stopped(Cause::new(Kind::Cancelled, what), Signal::TERM);
    let failed = |what: String| {
        Summary::failure(
            Cause::new(Kind::Unknown, what).shown_by(output.clone().unwrap_or_default()),
        )
    };
    Some(match state {
        QueueState::Waiting(_) | QueueState::Running => return None,
        QueueState::Ended { exit_code: 0, .. } => Summary::success(),
        QueueState::Ended {
            state,
            reason,
            exit_code,
            was_cancelled,
        } => {
            let reason = reason
                .as_ref()
                .map(|reason| format!(" ({reason})"))
                .unwrap_or_default();
            if *was_cancelled {
                cancelled(format!("job {id} was cancelled before it started{reason}"))
            } else {
                Summary {
                    exit_code: *exit_code,
                    ..failed(format!(
                        "job {id} ended as {state}{reason} before its run began"
                    ))
                }
            }
        }
        QueueState::Forgotten if output.is_some() => {
            failed(format!("job {id} ended before its run began"))
        }
        QueueState::Forgotten => cancelled(format!("job {id} left the queue without starting")),
    })
}

impl Queue {
    pub fn new(env: &Environment) -> Self {
        Self {
            scheduler: rankrun_scheduler::scheduler(env),
            masker: Masker::new(env),
            began: Instant::now(),
            asked: None,
            states: HashMap::new(),
            failed_queries: 0,
        }
    }

    pub fn may_hold(dir: &RunDir) -> bool {
        open_submission(dir).is_some()
    }

    /// Whether the run may still start, or start again. A scheduler that stays silent is given up on.
    pub fn is_undecided(&self, dir: &RunDir) -> bool {
        Self::may_hold(dir) && self.failed_queries < MOST_FAILED_QUERIES
    }

    /// Tells each run whether it waits in the queue, and records the end of those that have left it.
    pub fn update(&mut self, runs: &mut [Run]) {
        let records: Vec<_> = runs
            .iter()
            .map(|run| open_submission(&run.dir).filter(|_| !run.is_live()))
            .collect();
        let pause = (self.began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        if records.iter().any(Option::is_some)
            && self.asked.is_none_or(|asked| asked.elapsed() >= pause)
        {
            let mut by_owner = BTreeMap::<u32, Vec<QueuedJob>>::new();
            for record in records.iter().flatten() {
                by_owner
                    .entry(record.user)
                    .or_default()
                    .push(record.job.clone());
            }
            self.states = by_owner
                .iter()
                .flat_map(|(owner, jobs)| self.scheduler.states(jobs, *owner))
                .collect();
            self.asked = Some(Instant::now());
            self.failed_queries = if self.states.is_empty() {
                self.failed_queries + 1
            } else {
                0
            };
        }
        for (run, record) in runs.iter_mut().zip(records) {
            run.waiting = record.and_then(|record| self.apply(&run.dir, record));
        }
    }

    fn apply(&self, dir: &RunDir, mut record: SubmissionRecord) -> Option<Waiting> {
        let unbegun = |reason: &str| {
            (!dir.holds_a_run()).then(|| Waiting {
                reason: Some(reason.into()),
                expected_start: None,
            })
        };
        match self.states.get(&record.job) {
            None => unbegun("the scheduler does not answer"),
            Some(QueueState::Waiting(waiting)) => Some(waiting.clone()),
            Some(QueueState::Running) => unbegun("starting"),
            Some(ended) => {
                let output = record.output.as_deref().and_then(last_lines);
                record.outcome = outcome(
                    &record.job.id,
                    ended,
                    output.map(|lines| lines.iter().map(|line| self.masker.output(line)).collect()),
                );
                match dir
                    .write_submission(&record)
                    .ignore("recording the end of a job")
                {
                    Some(()) => None,
                    None => unbegun("it has left the queue, which only its owner can record"),
                }
            }
        }
    }

    /// Cancels the jobs of runs that are pending.
    pub fn cancel(&self, dirs: &[RunDir]) -> anyhow::Result<()> {
        let records: Vec<_> = dirs
            .iter()
            .filter_map(|dir| Some((dir, dir.submission()?)))
            .collect();
        self.scheduler.cancel(&Vec::from_iter(
            records.iter().map(|(_, record)| record.job.clone()),
        ))?;
        for (dir, record) in records {
            let cause = Cause::new(
                Kind::Cancelled,
                "stopped by `rankrun stop` before it started",
            );
            dir.write_submission(&SubmissionRecord {
                outcome: Some(Summary::stopped(cause, Signal::TERM)),
                ..record
            })?;
        }
        Ok(())
    }
}
