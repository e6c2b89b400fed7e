//! Hands jobs to the scheduler, and records them as pending runs.

pub mod follow;
pub mod pending;

use crate::runs;
use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use pending::PendingJob;
use rankrun_config::torchrun::Flags;
use rankrun_model::spec::{JobDraft, JobSpec, SlurmOption};
use rankrun_model::{Environment, FORMAT};
use rankrun_rundir::analysis::Run;
use rankrun_rundir::stored::{Purpose, StoredJob};
use rankrun_rundir::{RunDir, SubmissionRecord};
use rankrun_scheduler::{BatchJob, BatchSweep, Scheduler, Submitted};
use rankrun_sys::{Ignore, process};
use rankrun_text as text;
use std::path::{Path, PathBuf};

pub struct Submitter<'a> {
    pub scheduler: Box<dyn Scheduler>,
    env: &'a Environment,
    typed: &'a [SlurmOption],
    /// The ids of the jobs that must succeed first.
    after: Vec<String>,
}

/// Where a sweep's logs go, and the most of its jobs that may run at once.
pub type SweepOptions<'a> = Option<(&'a Path, Option<u32>)>;

pub struct Queued {
    pub submitted: Submitted,
    pub run_dir: PathBuf,
}

/// The jobs that stand between `--after RUN` and its success.
fn jobs_to_await(word: &str, env: &Environment) -> Result<Vec<String>> {
    let (selected, mut ids) = (runs::select(env, Some(&text::to_path(word)))?, Vec::new());
    for run in selected
        .overviews(env)?
        .iter()
        .filter(|run| run.exit_code != Some(0))
    {
        match RunDir::at(&run.run_dir).submission() {
            _ if run.state.has_ended() => bail!(
                "{} has not succeeded; its state is {}",
                run.title(),
                run.state.name()
            ),
            // The array's id stands for all its tasks, of which there may be thousands.
            Some(submitted) if submitted.job.kubernetes.is_some() => bail!(
                "{} is on Kubernetes, so no scheduler can wait for it\n  hint: run `rankrun wait {word}` first",
                run.title()
            ),
            Some(submitted) if matches!(selected, runs::Selected::Sweep(_)) => {
                ids.extend(submitted.job.id.split('_').next().map(String::from))
            }
            Some(submitted) => ids.push(submitted.job.id),
            None => bail!(
                "{} was not submitted, so the scheduler cannot wait for it\n  hint: run `rankrun wait {word}` first",
                run.title()
            ),
        }
    }
    ids.sort();
    ids.dedup();
    Ok(ids)
}

/// Leaves the job the keys of only one scheduler. With `must_choose`, a job with both needs --scheduler.
pub fn choose_scheduler(flags: &Flags, draft: &mut JobDraft, must_choose: bool) -> Result<()> {
    let has_kubernetes = draft
        .groups()
        .iter()
        .any(|group| group.kubernetes.is_some());
    match flags.text("scheduler") {
        Some("slurm") => draft
            .roles
            .iter_mut()
            .chain([&mut draft.group])
            .for_each(|group| group.kubernetes = None),
        Some("kubernetes") if has_kubernetes => draft.job.slurm.clear(),
        Some("kubernetes") => {
            bail!("--scheduler kubernetes needs kubernetes.image, in the job file or by --set")
        }
        Some(other) => bail!("--scheduler: {other:?} is not slurm or kubernetes"),
        None if must_choose && has_kubernetes && !draft.job.slurm.is_empty() => {
            bail!(
                "the job has options for both Slurm and Kubernetes\n  hint: give --scheduler slurm or --scheduler kubernetes"
            )
        }
        None => {}
    }
    Ok(())
}

impl<'a> Submitter<'a> {
    pub fn new(flags: &'a Flags, job: &JobSpec, env: &'a Environment) -> Result<Self> {
        let after = flags
            .all("after")
            .map(|word| jobs_to_await(word, env).context("--after"))
            .collect::<Result<Vec<_>>>()?
            .concat();
        Ok(Self {
            scheduler: rankrun_scheduler::scheduler_for(job, env),
            env,
            typed: &flags.for_sbatch,
            after,
        })
    }

    fn refuse_unfit(&self, jobs: &[PendingJob]) -> Result<()> {
        for PendingJob { draft, .. } in jobs {
            if !draft.job.hosts.is_empty() {
                bail!(
                    "the scheduler chooses the hosts of a submitted job; to name them, use --nodelist"
                );
            } else if draft
                .groups()
                .iter()
                .all(|group| group.container.is_none() && group.kubernetes.is_none())
                && !draft.job.workdir.is_dir()
            {
                bail!(
                    "the working directory {} does not exist",
                    draft.job.workdir.display()
                );
            }
        }
        Ok(())
    }

    fn with_batches<T>(
        &self,
        jobs: &[PendingJob],
        act: impl FnOnce(&[BatchJob], &[StoredJob]) -> Result<T>,
    ) -> Result<T> {
        let (records, secrets): (Vec<_>, Vec<_>) =
            jobs.iter().map(|job| job.stored(self.env)).unzip();
        let specs: Vec<JobSpec> = records
            .iter()
            .map(|stored| stored.load().0.finish())
            .collect();
        let mut batches = Vec::new();
        for (((job, spec), stored), secrets) in jobs.iter().zip(&specs).zip(&records).zip(secrets) {
            let mut carried = stored.clone();
            carried.purpose = Purpose::Submitted;
            batches.push(BatchJob {
                id: &job.id,
                job: spec,
                json: serde_json::to_string(&carried)?,
                secrets,
                run_dir: &job.run_dir,
                typed: self.typed,
                after: &self.after,
            });
        }
        act(&batches, &records)
    }

    pub fn scripts(&self, jobs: &[PendingJob], sweep: SweepOptions) -> Result<Vec<String>> {
        self.refuse_unfit(jobs)?;
        self.with_batches(jobs, |jobs, _| {
            Ok(match sweep {
                Some((log_dir, limit)) => self.scheduler.sweep_scripts(&BatchSweep {
                    jobs,
                    limit,
                    log_dir,
                })?,
                None => vec![self.scheduler.script(&jobs[0])?],
            })
        })
    }

    fn record(
        &self,
        job: &PendingJob,
        stored: &StoredJob,
        submitted: Submitted,
        time: Timestamp,
    ) -> Queued {
        let run_dir = text::to_path(
            &text::from_os(&job.run_dir).replace(BatchJob::JOB_ID, &submitted.job.id),
        );
        let record = SubmissionRecord {
            format: FORMAT,
            id: job.id.clone(),
            name: job.draft.job.name.clone(),
            time,
            job: submitted.job.clone(),
            user: process::user_id(),
            output: submitted.logs.last().cloned().flatten(),
            outcome: None,
        };
        // The job is in the queue, so its id must be shown whatever else fails.
        if let Err(error) = RunDir::at(&run_dir).record_submitted(&record, stored, self.env) {
            rankrun_sys::report(format_args!(
                "warning: job {} is unknown to rankrun until it starts, since {} cannot be written: {error}",
                record.job.id,
                run_dir.display()
            ));
        }
        Queued { submitted, run_dir }
    }

    /// Adds to `queued` each job that the scheduler has taken, even if it refuses a later one.
    pub fn submit(
        &self,
        mut jobs: Vec<PendingJob>,
        sweep: SweepOptions,
        time: Timestamp,
        queued: &mut Vec<Queued>,
    ) -> Result<()> {
        self.refuse_unfit(&jobs)?;
        // A job that has left the queue no longer holds its run directory.
        let holders = jobs
            .iter()
            .map(|job| RunDir::at(&job.run_dir))
            .filter(runs::Queue::may_hold);
        runs::Queue::new(self.env).update(&mut Vec::from_iter(
            holders.map(|dir| Run::brief(dir, process::host_name())),
        ));
        jobs.iter()
            .try_for_each(|job| RunDir::at(&job.run_dir).vacate_for(&job.id))?;
        let copies = pending::take_snapshots(&mut jobs, self.env)?;
        let outcome = self.with_batches(&jobs, |batches, records| {
            let mut note = |position: usize, submitted| {
                queued.push(self.record(&jobs[position], &records[position], submitted, time))
            };
            Ok(match sweep {
                Some((log_dir, limit)) => self.scheduler.submit_sweep(
                    &BatchSweep {
                        jobs: batches,
                        limit,
                        log_dir,
                    },
                    &mut note,
                ),
                None => self
                    .scheduler
                    .submit(&batches[0])
                    .map(|taken| taken.into_iter().for_each(|submitted| note(0, submitted))),
            })
        })?;
        if queued.is_empty()
            && matches!(outcome, Ok(()) | Err(rankrun_scheduler::Error::Refused(_)))
        {
            for copy in copies {
                std::fs::remove_dir_all(copy).ignore("removing the unused snapshot");
            }
            for job in jobs {
                std::fs::remove_dir(job.run_dir).ignore("removing the unused run directory");
            }
        }
        Ok(outcome?)
    }
}
