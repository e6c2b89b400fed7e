//! A job: its groups, and what they have in common.

use super::{Behaviour, Deadline, GroupSpec, Host, Launcher, SlurmOption, Snapshot, Template};
use crate::Environment;
use crate::secrets::Masker;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// It does not change once a front end has made it. What a run finds out is in [`crate::RunState`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    /// The job file, as an absolute path, for the record.
    #[serde(with = "rankrun_text::os")]
    pub file: Option<PathBuf>,
    /// An absolute path.
    #[serde(with = "rankrun_text::os")]
    pub workdir: PathBuf,
    #[serde(with = "rankrun_text::os")]
    pub run_dir: Option<PathBuf>,
    /// Gives `run_dir` as the run starts, where no flag has.
    pub run_dir_pattern: Option<Template>,
    /// Hosts to reach over ssh, in node-rank order.
    pub hosts: Vec<Host>,
    pub forward_env: Forward,
    pub deadline: Option<Deadline>,
    pub webhook: Option<String>,
    pub snapshot: Option<Snapshot>,
    pub slurm: Vec<SlurmOption>,
    pub groups: Vec<GroupSpec>,
    pub source: Option<super::JobSource>,
}

impl JobSpec {
    /// The signals that end the job once they are passed on.
    pub fn stop_signals(&self) -> Vec<crate::Signal> {
        self.groups
            .iter()
            .flat_map(|group| group.stop.signals.clone())
            .collect()
    }
    /// Knows the secrets of `env` and those that the job brings.
    pub fn masker(&self, env: &Environment) -> Masker {
        let mut masker = Masker::new(env);
        for group in &self.groups {
            group.teach_secrets(&mut masker);
        }
        if let Some(url) = &self.webhook {
            masker.learn("RANKRUN_WEBHOOK", url);
        }
        masker
    }
}

/// A job of one group, while front ends lay their settings over it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobDraft {
    /// Its `groups` are still empty.
    pub job: JobSpec,
    pub group: GroupSpec,
    /// What the user may not have meant.
    pub warnings: Vec<String>,
    /// Where the number of ranks on a node was given, for warnings about it.
    pub procs_place: Option<String>,
}

impl JobDraft {
    pub fn finish(&self) -> JobSpec {
        let mut group = GroupSpec {
            name: self.group.torch.role.clone(),
            workdir: self.job.workdir.clone(),
            behaviour: self.behaviour(),
            ..self.group.clone()
        };
        let mut deadline = self.job.deadline.clone();
        if let Some(checkpoints) = &mut group.checkpoints {
            // A program that can save on request should do so before a time limit, too.
            if checkpoints.signal.is_some() {
                deadline.get_or_insert_default();
            }
            checkpoints.signal = checkpoints.signal.or_else(|| deadline.as_ref()?.signal);
        }
        JobSpec {
            groups: vec![group],
            deadline,
            ..self.job.clone()
        }
    }

    /// This is the only place that asks which front end was used.
    fn behaviour(&self) -> Behaviour {
        let (group, is_job_file) = (&self.group, self.job.file.is_some());
        let GroupSpec {
            checks, restart, ..
        } = group;
        let tasks = || {
            SlurmOption::value_in(&self.job.slurm, "ntasks-per-node")?
                .parse()
                .ok()
        };
        // torchrun restarts at once, so its form waits only enough not to spin.
        let backoff = Duration::from_millis(if is_job_file { 1000 } else { 50 });
        Behaviour {
            awaits_checks: is_job_file
                || checks.only
                || checks.stop.iter().any(|&check| checks.runs(check)),
            stops_on_xid: group.monitor.stop_on_xid.unwrap_or(true),
            restarts_by_cause: is_job_file,
            spared_file: self.job.file.clone(),
            backoff: restart.backoff.unwrap_or(backoff),
            offers_heartbeat: is_job_file || restart.hang_timeout.is_some(),
            python_stacks: is_job_file || !group.preload.is_empty(),
            interface_is_optional: is_job_file,
            sets_shell_variables: is_job_file,
            finds_nodes: is_job_file,
            default_procs: match &group.launcher {
                Launcher::Accelerate(accelerate) => accelerate.procs,
                Launcher::Mpi => tasks(),
                Launcher::Torch if !is_job_file => Some(1),
                _ => None,
            },
            is_described: is_job_file,
        }
    }
}

/// Which of the caller's variables reach ssh hosts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Forward {
    /// All but those that describe the caller's own host or login, as under `srun`.
    #[default]
    Everything,
    /// These names; a trailing `*` matches any ending.
    Named(Vec<String>),
}
