//! Slurm as a queue: submitting jobs, asking what has become of them, and reaching into them.

use super::job::{QUERY_TIMEOUT, SlurmJob, for_queries};
use super::sbatch::Batch;
use super::site::Site;
use super::{arrays, batch, squeue, srun, variables};
use crate::error::Error;
use crate::queue::{
    AssumedAllocation, BatchJob, BatchSweep, JobStatus, QueueState, Scheduler, Submitted,
};
use rankrun_model::spec::JobSpec;
use rankrun_model::{Environment, QueuedJob};
use rankrun_sys::{command, process};
use rankrun_text as text;
use std::collections::{BTreeMap, HashMap};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

/// Slurm's default `MaxArraySize`.
const LARGEST_ARRAY: usize = 1001;

pub struct Slurm {
    env: Environment,
    site: OnceLock<Site>,
}

impl Slurm {
    pub fn new(env: &Environment) -> Self {
        Self {
            env: env.clone(),
            site: OnceLock::new(),
        }
    }

    fn site(&self) -> &Site {
        self.site.get_or_init(|| Site::configured(&self.env))
    }

    fn submitted(&self, batch: &Batch, id: String, other_cluster: Option<String>) -> Submitted {
        let asked_from = other_cluster.is_none().then(process::host_name);
        Submitted {
            logs: batch.logs(&id),
            job: QueuedJob {
                id,
                cluster: other_cluster.or_else(|| self.site().cluster.clone()),
                asked_from,
                kubernetes: None,
            },
        }
    }

    /// The key is `None` for this host's own cluster.
    fn by_cluster<'a>(
        &self,
        jobs: &'a [QueuedJob],
    ) -> BTreeMap<Option<&'a str>, Vec<&'a QueuedJob>> {
        let (host, mut clusters) = (Some(process::host_name()), BTreeMap::<_, Vec<_>>::new());
        for job in jobs {
            let is_here = job.asked_from == host || job.cluster == self.site().cluster;
            clusters
                .entry(job.cluster.as_deref().filter(|_| !is_here))
                .or_default()
                .push(job);
        }
        clusters
    }

    fn parts(&self, sweep: &BatchSweep) -> Vec<arrays::Part> {
        arrays::parts(
            sweep,
            self.site().largest_array.unwrap_or(LARGEST_ARRAY),
            &self.env,
        )
    }
}

fn jobs_of<'a>(part: &arrays::Part, sweep: &'a BatchSweep) -> Vec<&'a str> {
    part.jobs
        .iter()
        .map(|position| sweep.jobs[*position].json.as_str())
        .collect()
}

/// Writes the tasks of one array as `7_[0-3]`, which scancel sends as one request.
fn folded(jobs: &[&QueuedJob]) -> Vec<String> {
    let (mut words, mut arrays) = (Vec::new(), BTreeMap::<_, Vec<u32>>::new());
    for job in jobs {
        match job.id.split_once('_') {
            Some((array, task)) => arrays.entry(array).or_default().extend(task.parse::<u32>()),
            None => words.push(job.id.clone()),
        }
    }
    words.extend(
        arrays
            .into_iter()
            .map(|(array, tasks)| format!("{array}_[{}]", text::ranges(tasks))),
    );
    words
}

impl Scheduler for Slurm {
    fn script(&self, job: &BatchJob) -> Result<String, Error> {
        Batch::of_one(job, &self.env).script(&[&job.json])
    }

    fn submit(&self, job: &BatchJob) -> Result<Option<Submitted>, Error> {
        let batch = Batch::of_one(job, &self.env);
        Ok(batch
            .submit(&[&job.json])?
            .map(|(id, cluster)| self.submitted(&batch, id, cluster)))
    }

    fn sweep_scripts(&self, sweep: &BatchSweep) -> Result<Vec<String>, Error> {
        self.parts(sweep)
            .iter()
            .map(|part| part.batch.script(&jobs_of(part, sweep)))
            .collect()
    }

    fn submit_sweep(
        &self,
        sweep: &BatchSweep,
        submitted: &mut dyn FnMut(usize, Submitted),
    ) -> Result<(), Error> {
        let mut ids = Vec::<String>::new();
        for mut part in self.parts(sweep) {
            if let Some(earlier) = part.follows {
                part.batch.depend_on(format!("afterany:{}", ids[earlier]));
            }
            let Some((id, cluster)) = part.batch.submit(&jobs_of(&part, sweep))? else {
                return Ok(());
            };
            for (task, position) in part.jobs.iter().enumerate() {
                let own = if part.jobs.len() > 1 {
                    format!("{id}_{task}")
                } else {
                    id.clone()
                };
                submitted(*position, self.submitted(&part.batch, own, cluster.clone()));
            }
            ids.push(id);
        }
        Ok(())
    }

    fn states(&self, jobs: &[QueuedJob], user: u32) -> HashMap<QueuedJob, QueueState> {
        let mut states = HashMap::new();
        for (cluster, jobs) in self.by_cluster(jobs) {
            if let Some(listed) = squeue::of_user(user, cluster, &self.env) {
                states.extend(jobs.into_iter().map(|job| {
                    (
                        job.clone(),
                        listed
                            .get(&job.id)
                            .cloned()
                            .unwrap_or(QueueState::Forgotten),
                    )
                }));
            }
        }
        states
    }

    fn cancel(&self, jobs: &[QueuedJob]) -> Result<(), Error> {
        for (cluster, jobs) in self.by_cluster(jobs) {
            let mut argv = vec!["scancel".to_owned()];
            argv.extend(cluster.map(|name| format!("--clusters={name}")));
            argv.extend(folded(&jobs));
            let reply = command::ask(&argv, &for_queries(&self.env), "")
                .map_err(Error::io("cannot run scancel"))?;
            if !reply.succeeded {
                return Err(Error::Command(reply.stderr));
            }
        }
        Ok(())
    }

    fn commands_in(
        &self,
        job: &QueuedJob,
        nodes: &[String],
        words: &[String],
        on_terminal: bool,
    ) -> Option<Vec<Command>> {
        let job_id = &job.id;
        let resources = SlurmJob::with_id(job_id, &self.env)
            .status_blocking(QUERY_TIMEOUT)?
            .resources?;
        // Slurm knows most nodes without their domain.
        let known = |node: &String| {
            [node.as_str(), node.split('.').next()?]
                .into_iter()
                .find(|name| resources.gpus.contains_key(*name))
                .map(String::from)
        };
        let nodes: Vec<_> = nodes.iter().map(known).collect::<Option<_>>()?;
        let mut env = self.env.clone();
        variables::leave_job(&mut env);
        let mut options = srun::one_task_on_each(&nodes, &env);
        options.extend([
            format!("--jobid={job_id}"),
            "--job-name=rankrun-exec".into(),
            "--chdir=/".into(),
            "--quiet".into(),
            "--quit-on-interrupt".into(),
        ]);
        options.extend(on_terminal.then(|| "--pty".into()));
        let mut site = Site::default();
        site.resources = Some(resources);
        Some(vec![srun::srun(&site, &nodes, &options, words, &env)])
    }

    fn status(&self, job_id: &str, timeout: Duration) -> Option<JobStatus> {
        let status = SlurmJob::with_id(job_id, &self.env).status_blocking(timeout)?;
        let (state, reason) = (status.text("JobState"), status.text("Reason"));
        let log = |name| {
            Some(status.text(name))
                .filter(|path| !path.is_empty() && !path.contains('%'))
                .map(text::to_path)
        };
        Some(JobStatus {
            state: state.into(),
            waits_for: (state == "PENDING" && reason != "None").then(|| reason.into()),
            exit_code: squeue::exit_status(state, status.text("ExitCode")),
            end: status.span().map(|(_, end)| end),
            logs: ["StdOut", "StdErr"].map(log),
        })
    }

    fn assume(&self, job: &JobSpec) -> AssumedAllocation {
        batch::assume(job, &self.env)
    }

    fn suggest_partition(&self) -> Option<(String, u32)> {
        let listed = command::answer(&["sinfo", "--noheader", "--format=%P %G"], &self.env)?;
        partition(&listed).map(|(name, gpus)| (name.into(), gpus))
    }
}

/// From lines of `sinfo`: a partition with GPUs if there is one, else the default; and its GPUs.
fn partition(listed: &str) -> Option<(&str, u32)> {
    let gpus = |gres: &str| {
        let gpu = gres.split(',').find(|gres| gres.starts_with("gpu:"))?;
        gpu.split('(').next()?.rsplit(':').next()?.parse().ok()
    };
    let partitions = listed
        .lines()
        .rev()
        .filter_map(|line| line.trim().split_once(' '));
    let partitions = partitions.map(|(name, gres)| (name, gpus(gres).unwrap_or(0)));
    let (name, gpus) = partitions.max_by_key(|(name, gpus)| (*gpus > 0, name.ends_with('*')))?;
    Some((name.trim_end_matches('*'), gpus))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_partition_with_gpus_goes_before_the_default() {
        let listed = "cpu* (null)\nbig gpu:a100:8(S:0-1),nic:4\nsmall gpu:1\n";
        assert_eq!(super::partition(listed), Some(("big", 8)));
        assert_eq!(super::partition("a (null)\nb* (null)\n"), Some(("b", 0)));
    }
}
