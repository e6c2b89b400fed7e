//! Asks the scheduler about submitted runs that are not running, as seldom as it can.

use rankrun_model::secrets::Masker;
use rankrun_model::{Cause, Environment, Kind, QueuedJob, Signal, Summary, Waiting};
use rankrun_rundir::analysis::Run;
use rankrun_rundir::mirror::Depth;
use rankrun_rundir::{RunDir, SubmissionRecord};
use rankrun_scheduler::QueueState;
use rankrun_sys::Ignore;
use rankrun_text as text;
use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom};

use std::path::Path;
use std::time::{Duration, Instant};

use super::Remote;

/// The pause between two questions grows with the wait. Sites ask that their controller is not polled more often.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A mirror is all that the user sees of its run.
const LONGEST_PAUSE_OF_A_MIRROR: Duration = Duration::from_secs(5);
const MIRRORS_AT_ONCE: usize = 8;
const MOST_FAILED_QUERIES: u32 = 5;
const EVIDENCE_LINES: usize = 10;
const EVIDENCE_BYTES: u64 = 4096;

pub struct Queue {
    env: Environment,
    /// How much of their originals mirrors get.
    depth: Depth,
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
    let summary = dir.summary().ok().flatten();
    // A mirror is complete only once its job has left the queue.
    (submitted.job.kubernetes.is_some()
        || summary.is_none_or(|summary| summary.cause.is_some_and(may_be_requeued)))
    .then_some(submitted)
}

type Jobs<'a> = Vec<(&'a RunDir, &'a SubmissionRecord)>;

/// Those that one query can be about.
fn by_queue<'a>(
    jobs: impl Iterator<Item = (&'a RunDir, &'a SubmissionRecord)>,
) -> BTreeMap<(bool, u32), Jobs<'a>> {
    let mut queues = BTreeMap::<_, Jobs>::new();
    for (dir, record) in jobs {
        queues
            .entry((record.job.kubernetes.is_some(), record.user))
            .or_default()
            .push((dir, record));
    }
    queues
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
            env: env.clone(),
            depth: Depth::BRIEF,
            masker: Masker::new(env),
            began: Instant::now(),
            asked: None,
            states: HashMap::new(),
            failed_queries: 0,
        }
    }

    /// For a command that reads whole logs.
    pub fn for_whole_records(env: &Environment) -> Self {
        Self {
            depth: Depth::Whole,
            ..Self::new(env)
        }
    }

    /// Brings those of `dirs` that are mirrors up to date.
    pub fn update_mirrors(&mut self, dirs: &[RunDir]) {
        let mirrors = dirs
            .iter()
            .filter_map(Remote::of)
            .filter(|remote| remote.record.outcome.is_none());
        self.update(&mut Vec::from_iter(mirrors.map(|remote| {
            Run::brief(remote.dir, rankrun_sys::process::host_name())
        })));
    }

    pub fn may_hold(dir: &RunDir) -> bool {
        open_submission(dir).is_some()
    }

    /// Whether the run may still start, or start again. A scheduler that stays silent is given up on.
    pub fn is_undecided(&self, dir: &RunDir) -> bool {
        open_submission(dir).is_some_and(|record| {
            record.job.kubernetes.is_some() || self.failed_queries < MOST_FAILED_QUERIES
        })
    }

    /// Tells each run whether it waits in the queue, and records the end of those that have left it.
    pub fn update(&mut self, runs: &mut [Run]) {
        let records: Vec<_> = runs
            .iter()
            .map(|run| {
                open_submission(&run.dir)
                    .filter(|record| record.job.kubernetes.is_some() || !run.is_live())
            })
            .collect();
        let has_mirrors = records
            .iter()
            .flatten()
            .any(|record| record.job.kubernetes.is_some());
        let pause = (self.began.elapsed() / 10).clamp(
            SHORTEST_PAUSE,
            if has_mirrors {
                LONGEST_PAUSE_OF_A_MIRROR
            } else {
                LONGEST_PAUSE
            },
        );
        if records.iter().any(Option::is_some)
            && self.asked.is_none_or(|asked| asked.elapsed() >= pause)
        {
            let open = runs
                .iter()
                .zip(&records)
                .filter_map(|(run, record)| Some((&run.dir, record.as_ref()?)));
            self.states = by_queue(open)
                .into_values()
                .flat_map(|jobs| self.ask(&jobs))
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

    /// `jobs` are of one queue and one owner.
    fn ask(&self, jobs: &[(&RunDir, &SubmissionRecord)]) -> HashMap<QueuedJob, QueueState> {
        let (_, first) = jobs[0];
        let scheduler = rankrun_scheduler::scheduler_of(&first.job, &self.env);
        let states = scheduler.states(
            &Vec::from_iter(jobs.iter().map(|(_, record)| record.job.clone())),
            first.user,
        );
        let Some(records) = scheduler.remote_records() else {
            return states;
        };
        let update = |remote: Remote| {
            if let Err(error) = remote.update(records, states.get(&remote.record.job), self.depth) {
                rankrun_sys::report(format_args!(
                    "warning: cannot bring {} up to date: {error:#}",
                    remote.dir.path().display()
                ));
            }
        };
        for some in jobs.chunks(MIRRORS_AT_ONCE) {
            std::thread::scope(|scope| {
                for remote in some.iter().filter_map(|(dir, _)| Remote::of(dir)) {
                    scope.spawn(|| update(remote));
                }
            });
        }
        states
    }

    fn apply(&self, dir: &RunDir, mut record: SubmissionRecord) -> Option<Waiting> {
        let unbegun = |reason: &str| {
            (!dir.holds_a_run()).then(|| Waiting {
                reason: Some(reason.into()),
                ..Waiting::default()
            })
        };
        match self.states.get(&record.job) {
            None => unbegun("the scheduler does not answer"),
            Some(QueueState::Waiting(waiting)) => Some(waiting.clone()),
            Some(QueueState::Running) => unbegun("starting"),
            Some(_) if record.job.kubernetes.is_some() => None,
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

    /// Takes the jobs of these runs out of the queue.
    pub fn cancel(&self, dirs: &[RunDir]) -> anyhow::Result<()> {
        let records: Vec<_> = dirs
            .iter()
            .filter_map(|dir| Some((dir, dir.submission()?)))
            .collect();
        for jobs in by_queue(records.iter().map(|(dir, record)| (*dir, record))).into_values() {
            let scheduler = rankrun_scheduler::scheduler_of(&jobs[0].1.job, &self.env);
            scheduler.cancel(&Vec::from_iter(
                jobs.iter().map(|(_, record)| record.job.clone()),
            ))?;
        }
        for (dir, record) in records
            .into_iter()
            .filter(|(_, record)| record.outcome.is_none())
        {
            let when = if dir.logs().attempts().is_empty() {
                " before it started"
            } else {
                ""
            };
            let mut cause = Cause::new(Kind::Cancelled, format!("stopped by `rankrun stop`{when}"));
            if let Some(QueueState::Waiting(Waiting {
                cause: Some(obstacle),
                ..
            })) = self.states.get(&record.job)
            {
                cause.evidence.push(obstacle.what.clone());
            }
            let outcome = Summary::stopped(cause, Signal::TERM);
            match Remote::of(dir) {
                Some(remote) => remote.close_with(outcome)?,
                None => dir.write_submission(&SubmissionRecord {
                    outcome: Some(outcome),
                    ..record
                })?,
            }
        }
        Ok(())
    }
}
