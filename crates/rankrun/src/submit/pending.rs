//! Gives jobs that will start later their run ids, their directories and their snapshot.

use crate::launch::Job;
use crate::load::current_dir;
use crate::snapshot;
use anyhow::{Context, Result};
use jiff::Timestamp;
use rankrun_model::spec::{JobDraft, Template, paths};
use rankrun_model::{AllocationInfo, Environment, RunId, RunInfo, RunState, Submission};
use rankrun_rundir::stored::StoredJob;
use rankrun_scheduler::BatchJob;
use rankrun_text as text;
use std::collections::HashMap;
use std::path::PathBuf;

pub struct PendingJob {
    pub id: RunId,
    pub draft: JobDraft,
    pub state: RunState,
    /// It may hold [`BatchJob::JOB_ID`].
    pub run_dir: PathBuf,
}

/// What the jobs of one command have in common.
pub struct Preparation<'a> {
    pub time: Timestamp,
    env: &'a Environment,
    /// By working directory.
    code: HashMap<PathBuf, Option<rankrun_model::Code>>,
}

impl<'a> Preparation<'a> {
    pub fn new(env: &'a Environment) -> Self {
        Self {
            time: Timestamp::now(),
            env,
            code: HashMap::new(),
        }
    }

    pub fn prepare(
        &mut self,
        id: RunId,
        Job {
            mut draft,
            mut state,
            ..
        }: Job,
    ) -> Result<PendingJob> {
        // Its `run_dir` is then a path in its pods, and the directory here is a mirror of that.
        let is_remote = draft.finish().has_kubernetes();
        let (job, env) = (&mut draft.job, self.env);
        let code = self.code.entry(job.workdir.clone()).or_insert_with(|| {
            job.snapshot
                .is_none()
                .then(|| rankrun_rundir::code::current(&job.workdir, env))?
        });
        state.submission = Some(Submission::new(id.clone(), self.time, code.clone()));
        let root = root(env)?;
        if let Some(dir) = job.run_dir.take() {
            job.run_dir_pattern = Some(Template::text(text::from_os(dir)));
        } else if job.run_dir_pattern.is_none()
            && !is_remote
            && let Some(root) = &root
            && env.get("RANKRUN_RUNS").is_some_and(|runs| !runs.is_empty())
        {
            let mut pattern = Template::text(text::from_os(root.join("")));
            pattern.push_field("run_id");
            job.run_dir_pattern = Some(pattern);
        }
        let run = RunInfo {
            uuid: id.clone(),
            id: id.clone(),
            dir: PathBuf::new(),
            started: self.time,
        };
        let allocation = Some(AllocationInfo {
            job_id: BatchJob::JOB_ID.into(),
            span: None,
        });
        let asked = rankrun_plan::run_dir(
            job,
            &RunState {
                allocation,
                ..state.clone()
            },
            &run,
            env,
        );
        let run_dir = asked
            .filter(|_| !is_remote)
            .or(root.map(|root| root.join(id.as_str())))
            .context("there is no home directory; give --run-dir")?;
        Ok(PendingJob {
            id,
            draft,
            state,
            run_dir,
        })
    }
}

/// The directory of the runs, as an absolute path.
pub fn root(env: &Environment) -> Result<Option<PathBuf>> {
    rankrun_rundir::root(env)
        .map(|root| Ok(paths::absolute(&root, &current_dir()?, env)))
        .transpose()
}

impl PendingJob {
    /// Also gives the secrets that were taken out.
    pub fn stored(&self, env: &Environment) -> (StoredJob, Environment) {
        StoredJob::new(&self.draft, &self.state, &self.draft.finish().masker(env))
    }
}

/// Jobs that ask for the same snapshot share one. Gives the directories that were made.
pub fn take_snapshots(jobs: &mut [PendingJob], env: &Environment) -> Result<Vec<PathBuf>> {
    let (mut taken, mut made) = (Vec::new(), Vec::new());
    for PendingJob { draft, state, .. } in
        jobs.iter_mut().filter(|job| job.state.snapshot.is_none())
    {
        let asked = (draft.job.workdir.clone(), draft.job.snapshot.clone());
        state.snapshot = taken
            .iter()
            .find(|(known, _)| *known == asked)
            .map(|(_, copy)| Clone::clone(copy));
        made.extend(
            snapshot::take(&draft.job, state, env)?
                .inspect(|_| taken.extend(state.snapshot.clone().map(|copy| (asked, copy)))),
        );
    }
    Ok(made)
}
