//! Turns the jobs of a sweep into its trials, and leaves out those that need not run again.

mod local;

pub use local::run_here;

use crate::launch::Job;
use crate::runs::overviews;
use crate::submit::pending::{self, PendingJob, Preparation};
use crate::views;
use anyhow::{Context, Result, bail};
use rankrun_config::torchrun::Flags;
use rankrun_model::spec::Template;
use rankrun_model::{Environment, FORMAT, RunId};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::RunPhase;
use rankrun_rundir::sweep::{PREFIX, Sweep, Trial, fingerprint};
use rankrun_scheduler::BatchJob;
use rankrun_text as text;
use std::collections::{HashMap, HashSet};

pub struct SweepPlan {
    pub sweep: Sweep,
    /// Those that are to be started.
    pub jobs: Vec<PendingJob>,
}

/// One trial would resume from another's checkpoint.
pub fn refuse_shared_checkpoints(jobs: &[Job]) -> Result<()> {
    let mut seen = HashSet::new();
    for Job { draft, .. } in jobs {
        let mut own = HashSet::new();
        let differs_by_run = |field: &str| {
            ["run_id", "run_dir", "role_dir", "job_id"].contains(&field)
                || field.starts_with("env.")
        };
        let mut fixed = draft
            .groups()
            .iter()
            .flat_map(|group| &group.checkpoints)
            .filter(|checkpoints| !checkpoints.dir.fields().any(differs_by_run));
        let mut is_shared = |key: (_, String, _)| own.insert(key.clone()) && !seen.insert(key);
        if let Some(checkpoints) = fixed.find(|checkpoints| {
            is_shared((
                &draft.job.workdir,
                checkpoints.dir.to_string(),
                &checkpoints.pattern,
            ))
        }) {
            bail!(
                "several runs of the sweep would share the checkpoints in {}\n  hint: put each swept setting into checkpoints.dir, as in out/${{LR}}",
                checkpoints.dir
            );
        }
    }
    Ok(())
}

/// By fingerprint, the latest earlier run that has succeeded or has not ended.
fn earlier_runs(trials: &[Trial], env: &Environment) -> HashMap<String, (RunId, RunPhase)> {
    let wanted: HashSet<_> = trials.iter().map(|trial| &trial.fingerprint).collect();
    let mut latest = HashMap::new();
    for sweep in Sweep::list(env) {
        let (is_starting, known) = (
            sweep.is_starting(),
            sweep
                .trials
                .iter()
                .filter(|trial| wanted.contains(&trial.fingerprint)),
        );
        let known = known.map(|trial| {
            (
                trial.fingerprint.clone(),
                (trial.run.clone(), sweep.run_dir(trial)),
            )
        });
        latest.extend(known.filter(|(_, (_, dir))| is_starting || dir.is_known()));
    }
    let (recorded, unstarted): (Vec<_>, Vec<_>) =
        latest.into_iter().partition(|(_, (_, dir))| dir.is_known());
    let states = overviews(
        recorded.iter().map(|(_, (_, dir))| dir.clone()).collect(),
        env,
    )
    .into_iter()
    .map(|run| run.ok().map(|run| run.state));
    let all = recorded.into_iter().zip(states).chain(
        unstarted
            .into_iter()
            .map(|trial| (trial, Some(RunPhase::Pending))),
    );
    all.filter_map(|((fingerprint, (id, _)), state)| {
        Some((
            fingerprint,
            (
                id,
                state.filter(|state| *state == RunPhase::Succeeded || !state.has_ended())?,
            ),
        ))
    })
    .collect()
}

/// An earlier run is never overwritten, so a trial that is tried again gets `DIR-2`.
fn move_beside_earlier_runs(job: &mut PendingJob) {
    let (first, mut tries) = (text::from_os(&job.run_dir), 2..);
    while RunDir::at(&job.run_dir).holds_a_run() {
        let path = format!("{first}-{}", tries.next().unwrap_or(0));
        (job.run_dir, job.draft.job.run_dir_pattern) =
            (text::to_path(&path), Some(Template::text(path)));
    }
}

impl SweepPlan {
    pub fn new(flags: &Flags, jobs: Vec<Job>, env: &Environment) -> Result<Self> {
        let mut preparation = Preparation::new(env);
        let (base, name) = (
            rankrun_rundir::new_id(preparation.time),
            jobs[0].draft.job.name.clone(),
        );
        let (mut trials, mut pending, mut dirs) = (Vec::new(), Vec::new(), HashSet::new());
        for (number, job) in (1..).zip(jobs) {
            let (masker, run) = (
                job.draft.finish().masker(env),
                RunId::try_from(format!("{base}-{number}"))?,
            );
            let settings = job
                .swept
                .iter()
                .map(|(name, value)| (name.clone(), masker.variable(name, value)))
                .collect();
            let job = preparation.prepare(run.clone(), job)?;
            if !text::from_os(&job.run_dir).contains(BatchJob::JOB_ID)
                && !dirs.insert(job.run_dir.clone())
            {
                bail!(
                    "several runs of the sweep would be recorded in {}\n  hint: put {{run_id}} or each swept setting into run_dir",
                    job.run_dir.display()
                );
            }
            trials.push(Trial {
                settings,
                fingerprint: fingerprint(&job.stored(env).0),
                run,
            });
            pending.push(job);
        }
        let (earlier, mut jobs, mut left_out) = (earlier_runs(&trials, env), Vec::new(), [0, 0]);
        for (trial, mut job) in trials.iter_mut().zip(pending) {
            match earlier
                .get(&trial.fingerprint)
                .filter(|(_, state)| !flags.has("rerun") || !state.has_ended())
            {
                Some((run, state)) => {
                    trial.run = run.clone();
                    left_out[usize::from(state.has_ended())] += 1;
                }
                None => {
                    move_beside_earlier_runs(&mut job);
                    jobs.push(job);
                }
            }
        }
        for (count, why) in left_out
            .into_iter()
            .zip([
                "pending or running already",
                "succeeded before; --rerun repeats them",
            ])
            .filter(|(count, _)| *count > 0)
        {
            rankrun_sys::report(format_args!(
                "leaving out {count} of {}: {why}",
                text::counted(trials.len(), "run")
            ));
        }
        let id = format!("{PREFIX}{base}");
        let dir = pending::root(env)?
            .context("there is no home directory to record the sweep in; set RANKRUN_RUNS")?
            .join(&id);
        Ok(Self {
            sweep: Sweep {
                format: FORMAT,
                id,
                name,
                time: preparation.time,
                trials,
                dir,
            },
            jobs,
        })
    }

    fn settings_of(&self, job: &PendingJob) -> String {
        self.sweep
            .trials
            .iter()
            .filter(|trial| trial.run == job.id)
            .map(|trial| views::runs::settings(&trial.settings))
            .collect()
    }
}
