//! A job: its groups, and what they have in common.

use super::{
    Behaviour, Deadline, GroupSpec, Host, Launcher, ProcCount, Role, SlurmOption, Snapshot,
    Template,
};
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
    /// In a job with roles: what they have in common, and then each as the job file has it. They are for the record.
    pub written: Vec<GroupSpec>,
    pub source: Option<super::JobSource>,
}

impl JobSpec {
    /// What a record holds: one group, or without one the roles as they were written.
    pub fn as_draft(&self, group: Option<&GroupSpec>) -> JobDraft {
        let mut parts = group
            .map_or(self.written.clone(), |group| vec![group.clone()])
            .into_iter();
        let job = Self {
            groups: Vec::new(),
            written: Vec::new(),
            ..self.clone()
        };
        JobDraft {
            job,
            group: parts.next().unwrap_or_default(),
            roles: parts.collect(),
            ..JobDraft::default()
        }
    }

    pub fn has_roles(&self) -> bool {
        self.groups.iter().any(|group| group.role.is_some())
    }

    pub fn has_kubernetes(&self) -> bool {
        self.groups.iter().any(|group| group.kubernetes.is_some())
    }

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

/// A job while front ends lay their settings over it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobDraft {
    /// Its `groups` are still empty.
    pub job: JobSpec,
    /// In a job with roles, it holds only what they have in common.
    pub group: GroupSpec,
    /// As the job file has them, each with all its replicas.
    pub roles: Vec<GroupSpec>,
    /// What the user may not have meant.
    pub warnings: Vec<String>,
    /// Where the number of ranks on a node was given, for warnings about it.
    pub procs_place: Option<String>,
}

impl JobDraft {
    /// The one group, or each role.
    pub fn groups(&self) -> &[GroupSpec] {
        if self.roles.is_empty() {
            std::slice::from_ref(&self.group)
        } else {
            &self.roles
        }
    }

    pub fn finish(&self) -> JobSpec {
        let mut groups = if self.roles.is_empty() {
            vec![self.group.clone()]
        } else {
            self.roles
                .iter()
                .cloned()
                .flat_map(super::ray::expand)
                .flat_map(replicas)
                .collect()
        };
        // A role beside another follows it to its spares.
        for at in 0..groups.len() {
            let host_of = |group: &&GroupSpec| {
                groups.iter().find(|other| {
                    Some(other.role_name())
                        == group.role.as_ref().and_then(|role| role.beside.as_deref())
                })
            };
            let owner = std::iter::successors(Some(&groups[at]), host_of)
                .take(groups.len())
                .last();
            groups[at].restart.spares = owner.map_or(0, |owner| owner.restart.spares);
        }
        let mut deadline = self.job.deadline.clone();
        for group in &mut groups {
            group.name = group
                .role
                .as_ref()
                .map_or(group.torch.role.clone(), Role::group_name);
            (group.workdir, group.behaviour) = (self.job.workdir.clone(), self.behaviour(group));
            if let Some(checkpoints) = &mut group.checkpoints {
                // A program that can save on request should do so before a time limit, too.
                if checkpoints.signal.is_some() {
                    deadline.get_or_insert_default();
                }
                checkpoints.signal = checkpoints
                    .signal
                    .or_else(|| self.job.deadline.as_ref()?.signal);
            }
        }
        let written = self
            .roles
            .first()
            .map(|_| &self.group)
            .into_iter()
            .chain(&self.roles)
            .cloned()
            .collect();
        JobSpec {
            groups,
            written,
            deadline,
            ..self.job.clone()
        }
    }

    /// This is the only place that asks which front end was used.
    fn behaviour(&self, group: &GroupSpec) -> Behaviour {
        let is_job_file = self.job.file.is_some();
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

/// A role's groups.
fn replicas(mut group: GroupSpec) -> Vec<GroupSpec> {
    let Some(role) = group.role.clone() else {
        return vec![group];
    };
    group.torch.role.clone_from(&role.name);
    // A server that makes a process group of its own would wait for an agent's store on that port.
    if role.service {
        group.torch.store = crate::StoreOwner::RankZero;
    }
    if role.gpus == Some(0) && group.procs_per_node == Some(ProcCount::Gpu) {
        group.procs_per_node = Some(ProcCount::Number(1));
    }
    let of_replica = |replica| {
        let mut own = GroupSpec {
            role: Some(Role {
                replica,
                ..role.clone()
            }),
            ..group.clone()
        };
        if replica > 0 {
            (own.hooks.once, own.dirs.clean, own.metrics.listen) = Default::default();
        }
        own
    };
    (0..role.replica_count()).map(of_replica).collect()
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
