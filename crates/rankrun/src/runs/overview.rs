//! A run in one row, and a sweep as its rows.

use super::Queue;
use anyhow::Result;
use jiff::Timestamp;
use rankrun_model::{Environment, FORMAT, Kind, Waiting, exit_code};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::{Run, RunPhase, any_number};
use rankrun_rundir::sweep::{Sweep, Trial};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Clone, Serialize)]
pub struct Overview {
    pub id: String,
    pub name: String,
    pub job_id: Option<String>,
    /// Until it has begun, when it was submitted.
    pub started: Timestamp,
    /// `None` until it has begun.
    pub seconds: Option<f64>,
    pub state: RunPhase,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Waiting>,
    pub exit_code: Option<u8>,
    pub kind: Option<Kind>,
    /// Its cause, in one sentence.
    pub what: Option<String>,
    /// Those that do not have the job file's own value.
    pub settings: Environment,
    pub step: Option<u64>,
    #[serde(serialize_with = "any_number")]
    pub loss: Option<f64>,
    #[serde(with = "rankrun_text::os")]
    pub run_dir: PathBuf,
}

impl Overview {
    pub fn of(run: &Run) -> Result<Self> {
        let status = run.status()?;
        Ok(Self {
            seconds: status.has_begun.then_some(status.seconds),
            kind: status.cause.as_ref().map(|cause| cause.kind),
            what: status.cause.map(|cause| cause.what),
            settings: run.settings(true),
            step: status.progress.as_ref().and_then(|progress| progress.step),
            loss: status.progress.and_then(|progress| progress.loss),
            id: status.id,
            name: status.name,
            job_id: status.job_id,
            started: status.started,
            state: status.state,
            queue: status.queue,
            exit_code: status.exit_code,
            run_dir: status.run_dir,
        })
    }

    /// A trial that has no record.
    pub fn unstarted(sweep: &Sweep, trial: &Trial, will_start: bool) -> Self {
        Self {
            id: trial.run.to_string(),
            name: sweep.name.clone(),
            job_id: None,
            started: sweep.time,
            seconds: None,
            state: if will_start {
                RunPhase::Pending
            } else {
                RunPhase::Stopped
            },
            queue: will_start.then(Waiting::default),
            exit_code: None,
            kind: None,
            what: (!will_start).then(|| "it was not started, or its record was removed".into()),
            settings: trial.settings.clone(),
            step: None,
            loss: None,
            run_dir: sweep.run_dir(trial).path().into(),
        }
    }

    /// As in `train (run 20260101-120000-3f2a1c, job 42)`.
    pub fn title(&self) -> String {
        format!(
            "{} (run {}{})",
            self.name,
            self.id,
            self.job_id
                .as_ref()
                .map(|id| format!(", job {id}"))
                .unwrap_or_default()
        )
    }

    /// The first that is not 0, of runs that have ended.
    pub fn exit_status<'a>(runs: impl IntoIterator<Item = &'a Self>) -> u8 {
        runs.into_iter()
            .map(|run| run.exit_code.unwrap_or(exit_code::LAUNCH))
            .find(|code| *code != 0)
            .unwrap_or(0)
    }
}

/// The scheduler is asked once for all of them.
pub fn overviews(dirs: Vec<RunDir>, env: &Environment) -> Vec<Result<Overview>> {
    let host = rankrun_sys::process::host_name();
    let mut runs: Vec<_> = dirs
        .into_iter()
        .map(|dir| Run::brief(dir, host.clone()))
        .collect();
    Queue::new(env).update(&mut runs);
    runs.iter().map(Overview::of).collect()
}

#[derive(Serialize)]
pub struct SweepOverview {
    pub format: u32,
    pub id: String,
    pub name: String,
    pub state: RunPhase,
    pub exit_code: Option<u8>,
    /// How many of its runs are in each state.
    pub counts: BTreeMap<&'static str, usize>,
    pub runs: Vec<Overview>,
}

impl SweepOverview {
    pub fn read(sweep: &Sweep, env: &Environment) -> Result<Self> {
        let will_start = sweep.is_starting();
        let dirs: Vec<_> = sweep
            .trials
            .iter()
            .map(|trial| Some(sweep.run_dir(trial)).filter(RunDir::is_known))
            .collect();
        let mut recorded = overviews(dirs.iter().flatten().cloned().collect(), env).into_iter();
        let row = |(trial, dir): (&Trial, &Option<RunDir>)| {
            dir.as_ref()
                .and_then(|_| recorded.next())
                .unwrap_or_else(|| Ok(Overview::unstarted(sweep, trial, will_start)))
        };
        let runs: Vec<_> = sweep
            .trials
            .iter()
            .zip(&dirs)
            .map(row)
            .collect::<Result<_>>()?;
        let mut counts = BTreeMap::new();
        for run in &runs {
            *counts.entry(run.state.name()).or_default() += 1;
        }
        let any = |is: fn(RunPhase) -> bool| runs.iter().any(|run| is(run.state));
        let state = [
            (any(RunPhase::goes_on), RunPhase::Running),
            (any(|state| state == RunPhase::Pending), RunPhase::Pending),
            (
                any(|state| matches!(state, RunPhase::Failed | RunPhase::Lost)),
                RunPhase::Failed,
            ),
            (any(|state| state == RunPhase::Stopped), RunPhase::Stopped),
        ];
        let state = state
            .into_iter()
            .find(|(holds, _)| *holds)
            .map_or(RunPhase::Succeeded, |(_, state)| state);
        Ok(Self {
            format: FORMAT,
            id: sweep.id.clone(),
            name: sweep.name.clone(),
            state,
            exit_code: state.has_ended().then(|| Overview::exit_status(&runs)),
            counts,
            runs,
        })
    }
}
