//! Reads a run directory into a [`Status`].

mod machines;
mod output;
mod roles;

use crate::RunDir;
use crate::analysis::sampling::seconds_between;
use crate::analysis::{
    Breakpoint, History, Progress, RankStatus, Reading, RunPhase, Status, anomalies, goodput,
};
use crate::error::Result;
use jiff::Timestamp;

use rankrun_model::spec::metrics::Pattern;
use rankrun_model::spec::{JobDraft, Role};
use rankrun_model::{Cause, FORMAT, Kind, Member, Rank, RunState, Waiting};

use std::path::PathBuf;

/// Where step and loss are read, in the place of what the job says.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub pattern: Option<Pattern>,
    pub events: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Run {
    pub dir: RunDir,
    /// As recorded, without its secrets; empty if the record is lost.
    pub job: JobDraft,
    pub state: RunState,
    /// When its Slurm job must end.
    pub allocation_end: Option<Timestamp>,
    /// How many bytes of a log or an event file are read for the curve.
    pub curve_budget: u64,
    /// What the scheduler said, if its job waits in the queue.
    pub waiting: Option<Waiting>,
    /// Only the state and the latest progress are read, and nothing of single ranks or nodes.
    pub is_brief: bool,
    sources: Sources,
    /// Without what the job says, which may differ between its roles.
    asked: Sources,
    this_host: String,
}

impl Run {
    pub fn open(dir: RunDir, this_host: String, mut sources: Sources) -> Self {
        let ((job, state), asked) = (dir.job().unwrap_or_default().load(), sources.clone());
        if sources.events.is_none() {
            sources.pattern = sources
                .pattern
                .or_else(|| job.group.metrics.pattern.as_ref()?.parse().ok());
        }
        let span = state
            .allocation
            .as_ref()
            .and_then(|allocation| allocation.span);
        let allocation_end = span.and_then(|(_, end)| Timestamp::from_second(end).ok());
        Self {
            dir,
            job,
            state,
            allocation_end,
            curve_budget: 1 << 20,
            waiting: None,
            is_brief: false,
            sources,
            asked,
            this_host,
        }
    }

    pub fn brief(dir: RunDir, this_host: String) -> Self {
        Self {
            is_brief: true,
            curve_budget: 32 << 10,
            ..Self::open(dir, this_host, Sources::default())
        }
    }

    pub fn reload(&mut self) {
        *self = Self {
            curve_budget: self.curve_budget,
            is_brief: self.is_brief,
            ..Self::open(self.dir.clone(), self.this_host.clone(), self.asked.clone())
        };
    }

    pub fn is_live(&self) -> bool {
        self.dir.liveness(&self.this_host) == crate::Liveness::Running
    }

    /// A run may have begun while some of its nodes still wait.
    fn has_open_attempt(&self, history: &History) -> bool {
        let is_open = |history: &History| {
            history.held.is_some()
                || history
                    .attempts
                    .last()
                    .is_some_and(|attempt| attempt.ended.is_none())
        };
        is_open(history)
            || self
                .dir
                .roles_of(&self.job)
                .iter()
                .any(|role| History::read(&role.dir).is_ok_and(|own| is_open(&own)))
    }

    pub fn status(&self) -> Result<Status> {
        self.read().map(|(status, _)| status)
    }

    pub fn read(&self) -> Result<(Status, History)> {
        // Asked first: a run that ends in between then has its outcome by the time that is read.
        let (submitted, has_begun) = (self.dir.submission(), self.dir.holds_a_run());
        let (is_locked, liveness) = (self.dir.is_locked(), self.dir.liveness(&self.this_host));
        let history = if has_begun || submitted.is_none() {
            History::read(&self.dir)?
        } else {
            History::default()
        };
        let recorded = history.ended.as_ref().map(|(_, summary)| summary.clone());
        let summary = match self.dir.summary() {
            Err(error) if recorded.is_none() => return Err(error),
            summary => summary.ok().flatten().or(recorded),
        };
        let summary = if has_begun {
            summary
        } else {
            submitted
                .as_ref()
                .and_then(|submitted| submitted.outcome.clone())
        };
        let state = RunPhase::of(
            liveness,
            is_locked,
            history.held.is_some(),
            summary.as_ref(),
        );
        // A job that was requeued has an outcome, which is not its last.
        let is_pending = if has_begun {
            self.waiting.is_some() && (state.has_ended() || !self.has_open_attempt(&history))
        } else {
            summary.is_none()
        };
        let (state, summary) = if is_pending {
            (RunPhase::Pending, None)
        } else {
            (state, summary)
        };
        let (held_until, held_for) = history
            .held
            .clone()
            .filter(|_| state == RunPhase::Held)
            .unzip();
        let mut ranks = rank_states(&history, state);
        let nodes = if self.is_brief {
            Vec::new()
        } else {
            machines::read(&self.dir, &history, &mut ranks)
        };
        let (source, readings) = self.read_output(&history, &mut ranks);
        let until = match (&history.ended, state) {
            (None, _) if !has_begun && let Some(submitted) = &submitted => submitted.time,
            (Some((time, _)), _) => *time,
            (None, RunPhase::Running | RunPhase::Held) => Timestamp::now(),
            _ => {
                let seen = ranks
                    .iter()
                    .map(|rank| rank.last_output_time)
                    .chain(nodes.iter().map(|node| node.sampled));
                let heartbeat = self
                    .dir
                    .heartbeat()
                    .and_then(|time| time.try_into().ok())
                    .filter(|_| state.goes_on());
                seen.chain([history.last_event, heartbeat])
                    .flatten()
                    .max()
                    .unwrap_or_else(Timestamp::now)
            }
        };
        let started = history.run.as_ref().map_or(until, |run| run.started);
        let is_running = state == RunPhase::Running;
        let between_attempts = state.goes_on()
            && history
                .attempts
                .last()
                .is_some_and(|last| last.ended.is_some());
        let role = self.job.group.role.as_ref();
        let mut status = Status {
            role: role.map(|role| roles::describe(role, state, &history)),
            roles: Vec::new(),
            between_attempts,
            format: FORMAT,
            id: history
                .run
                .as_ref()
                .map(|run| &run.id)
                .or(submitted.as_ref().map(|submitted| &submitted.id))
                .map(ToString::to_string)
                .unwrap_or_default(),
            name: role.map_or_else(
                || {
                    submitted
                        .as_ref()
                        .map_or(&self.job.job.name, |submitted| &submitted.name)
                        .clone()
                },
                Role::group_name,
            ),
            submitted: submitted.as_ref().map(|submitted| submitted.time),
            queue: is_pending.then(|| self.waiting.clone().unwrap_or_default()),
            has_begun,
            breakpoints: history
                .attempts
                .last()
                .filter(|attempt| state.goes_on() && attempt.ended.is_none())
                .iter()
                .flat_map(|attempt| &attempt.breakpoints)
                .map(|(rank, place)| Breakpoint {
                    rank: rank.0,
                    role: role.map(Role::group_name),
                    place: place.clone(),
                })
                .collect(),
            run_dir: self.dir.path().into(),
            job_id: submitted.map(|submitted| submitted.job.id).or(self
                .state
                .allocation
                .as_ref()
                .map(|allocation| allocation.job_id.clone())),
            state,
            exit_code: summary.as_ref().map(|summary| summary.exit_code),
            cause: summary
                .and_then(|summary| summary.cause)
                .or(held_for.flatten())
                .or_else(|| {
                    self.waiting
                        .as_ref()
                        .filter(|_| is_pending)?
                        .cause
                        .as_deref()
                        .cloned()
                })
                .or_else(|| (state == RunPhase::Lost).then(vanished)),
            started,
            until,
            seconds: seconds_between(started, until),
            attempt: history.attempts.last().map(|attempt| attempt.number.0),
            restarted_after: history
                .attempts
                .iter()
                .nth_back(usize::from(!between_attempts))
                .and_then(|attempt| attempt.cause.clone()),
            held_until,
            checkpoint: history.latest_checkpoint.clone(),
            progress: progress(source, &readings, is_running),
            allocation_seconds_left: self
                .allocation_end
                .filter(|_| is_running)
                .map(|end| seconds_between(until, end)),
            flags: anomalies::flags(history.attempts.last(), &readings, &ranks, until),
            stragglers: history
                .attempts
                .last()
                .map(|attempt| attempt.stragglers.clone())
                .unwrap_or_default(),
            findings: history.findings.clone(),
            time: goodput::spans(started, until, &history.attempts, &readings),
            nodes,
            ranks,
            readings,
        };
        if !self.job.roles.is_empty() && !is_pending {
            status.sum_up(self.read_roles()?);
        }
        Ok((status, history))
    }
}

fn vanished() -> Cause {
    Cause::new(
        Kind::NodeLost,
        "the launcher ended without recording an outcome",
    )
    .advise("It was killed, or its host went down. The scheduler may know why.")
}

fn rank_states(history: &History, run: RunPhase) -> Vec<RankStatus> {
    let Some(attempt) = history.attempts.last() else {
        return Vec::new();
    };
    let describe = |(rank, member): (Rank, &Member)| {
        let (pid, exit) = (
            attempt.pids.get(&rank).copied(),
            attempt.exits.get(&rank).copied(),
        );
        let is_gone = !run.goes_on()
            || attempt.ended.is_some()
            || matches!(history.hosts.get(&member.host), Some(Some(_)));
        let state = match exit {
            Some((_, true)) => "stopped",
            Some((status, _)) if status.succeeded() => "done",
            Some(_) => "failed",
            None if is_gone => "lost",
            None if run == RunPhase::Unconfirmed => run.name(),
            None if pid.is_some() => "running",
            None => "starting",
        };
        RankStatus {
            rank: rank.0,
            host: member.host.clone(),
            pid,
            state,
            exit: exit.map(|(status, _)| status),
            ..RankStatus::default()
        }
    };
    attempt.ranks().map(describe).collect()
}

fn progress(source: String, readings: &[Reading], is_running: bool) -> Option<Progress> {
    let (last, step_seconds) = (readings.last()?, anomalies::pace(readings));
    let seconds_left = || Some(last.total?.checked_sub(last.step?)? as f64 * step_seconds?);
    Some(Progress {
        source,
        time: last.time,
        step: last.step,
        total: last.total,
        epoch: last.epoch,
        loss: readings.iter().rev().find_map(|reading| reading.loss),
        step_seconds,
        seconds_left: (is_running && last.epoch.is_none())
            .then(seconds_left)
            .flatten(),
    })
}
