//! Decides whether a coordinator begins a run or goes on with one.

use crate::error::Error;
use rankrun_model::{RunId, RunInfo};
use rankrun_plan::LaunchMode;
use rankrun_rundir::{NewRun, RunDir};
use rankrun_scheduler::Launch;
use rankrun_sys::Ignore;
use rankrun_sys::process::Worker;
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::Duration;

/// After its ranks have gone, a launcher has finished its record within this.
const LAST_STEPS: Duration = Duration::from_secs(10);

/// The same in every part of a requeued job.
pub fn requeue_key(launch: &Launch) -> Option<String> {
    match (launch.allocation.job(), launch.modes.first()?) {
        (Some(job), _) => Some(format!("{}/{}", job.id, launch.job.name)),
        (None, LaunchMode::Join(join)) if launch.job.groups[0].restart.max > 0 => Some(format!(
            "{}/{:x}",
            join.address.with_port(join.ports[0]),
            fingerprint(launch)
        )),
        (None, _) => None,
    }
}

/// The same for launchers that were started with the same command.
pub fn fingerprint(launch: &Launch) -> u64 {
    let mut hasher = DefaultHasher::new();
    for group in &launch.job.groups {
        format!("{:?}", (&group.command, &group.arguments, group.nodes)).hash(&mut hasher);
    }
    hasher.finish()
}

/// What a worker tells the one after it, once agents have brought it another coordinator's run.
#[derive(Serialize, Deserialize)]
pub struct StartOver {
    pub own: RunInfo,
    pub theirs: RunInfo,
}

/// A new run, or the one that a requeued job or a replaced coordinator has begun.
pub fn open_run(launch: &Launch, worker: &Worker) -> Result<NewRun, Error> {
    let Launch {
        job, state, env, ..
    } = launch;
    let asked = |run: &RunInfo| rankrun_plan::run_dir(job, state, run, env);
    let patience = job
        .groups
        .iter()
        .map(|group| group.stop.grace)
        .max()
        .unwrap_or_default()
        + LAST_STEPS;
    if let Some(StartOver { own, theirs }) = worker
        .message
        .as_deref()
        .and_then(|json| serde_json::from_str(json).ok())
    {
        let unused = RunDir::at(own.dir);
        if unused.logs().attempts().is_empty() {
            unused
                .remove_record()
                .ignore("removing the run that gives way");
        }
        return Ok(rankrun_rundir::take_over(env, theirs, patience, asked)?);
    }
    let id = state
        .submission
        .as_ref()
        .map(|submitted| submitted.id.clone());
    let resume = || {
        let Some(scheduled) = launch.allocation.job() else {
            return rankrun_rundir::resume_abandoned(
                env,
                RunDir::at(job.run_dir.as_ref()?),
                &requeue_key(launch)?,
                patience,
            );
        };
        // Kubernetes does not count the pods that it has ended to suspend their Job.
        (scheduled.requeues > 0 || scheduled.replaces_launchers).then_some(())?;
        let as_submitted = |id: &RunId| {
            let run = RunInfo {
                id: id.clone(),
                uuid: id.clone(),
                dir: PathBuf::new(),
                started: jiff::Timestamp::now(),
            };
            asked(&run)
        };
        let named = id.as_ref().and_then(as_submitted).or(job.run_dir.clone());
        rankrun_rundir::resume(env, named.map(RunDir::at), &requeue_key(launch)?)
    };
    match resume() {
        Some(resumed) => Ok(resumed),
        None => Ok(rankrun_rundir::create(env, id, asked)?),
    }
}
