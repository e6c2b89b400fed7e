//! A job as it is stored: in a run's `job.json`, and in the batch script of a queued job.

mod convert;
mod format1;
mod migration;
mod secrets;

use rankrun_model::RunState;
use rankrun_model::spec::JobDraft;
use serde::{Deserialize, Serialize};

/// A release that knows no roles would run such a job's common part alone, so it must refuse it.
const FORMAT_WITH_ROLES: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// Running it makes a new run.
    #[default]
    Record,
    /// A batch script carries it.
    Submitted,
}

impl Purpose {
    fn is_record(&self) -> bool {
        *self == Self::Record
    }
}

/// A job, or one of its roles. Its secrets are replaced by their names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoredJob {
    format: u32,
    #[serde(default, skip_serializing_if = "Purpose::is_record")]
    pub purpose: Purpose,
    job: format1::Job,
}

#[derive(Debug, thiserror::Error)]
pub enum StoredJobError {
    #[error("this is not a run's job.json: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("it has format {0}, which a newer rankrun reads")]
    Newer(u32),
    #[error("the recorded job has no command")]
    NoCommand,
    #[error("secrets are not recorded; set {} in the environment", .0.join(", "))]
    MissingSecrets(Vec<String>),
}

impl StoredJob {
    pub fn parse(json: &str) -> Result<Self, StoredJobError> {
        let stored: Self = serde_json::from_str(json)?;
        if stored.format > FORMAT_WITH_ROLES {
            Err(StoredJobError::Newer(stored.format))
        } else if stored.job.command.words.is_empty() && stored.job.roles.is_empty() {
            Err(StoredJobError::NoCommand)
        } else {
            Ok(stored)
        }
    }

    /// What `status`, `list` and `top` need. It has no variables, settings or scripts.
    pub fn public_part(&self) -> Self {
        Self {
            job: Self::public_part_of(self.job.clone()),
            ..*self
        }
    }

    fn public_part_of(whole: format1::Job) -> format1::Job {
        let without_scripts = |role| format1::Role {
            ready: None,
            alive: None,
            first_node_arguments: Vec::new(),
            other_node_arguments: Vec::new(),
            ..role
        };
        let is_ray = matches!(whole.launcher, format1::Launcher::Ray(_));
        format1::Job {
            roles: whole.roles.into_iter().map(Self::public_part_of).collect(),
            role: whole.role.map(without_scripts),
            launcher: if is_ray {
                format1::Launcher::Ray(Default::default())
            } else {
                Default::default()
            },
            name: whole.name,
            file: whole.file,
            command: whole.command,
            workdir: whole.workdir,
            nodes: whole.nodes,
            procs_per_node: whole.procs_per_node,
            metrics: whole.metrics,
            golden: whole.golden,
            restart: whole.restart,
            deadline: whole.deadline,
            allocation: whole.allocation,
            submission: whole.submission,
            ..Default::default()
        }
    }

    /// The job with names in the place of its secrets.
    pub fn load(&self) -> (JobDraft, RunState) {
        migration::load(self.job.clone())
    }
}
