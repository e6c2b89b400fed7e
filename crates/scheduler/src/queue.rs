//! A queue that takes jobs and runs them later.

use crate::error::Error;
use rankrun_model::spec::{JobSpec, SlurmOption};
use rankrun_model::{Environment, QueuedJob, RunId, Summary, Waiting};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct BatchJob<'a> {
    pub id: &'a RunId,
    /// Without its secrets.
    pub job: &'a JobSpec,
    /// The job as it is stored, which `rankrun run -` reads.
    pub json: String,
    /// These must reach the job as variables, and be stored nowhere.
    pub secrets: Environment,
    /// With [`Self::JOB_ID`] in the place of the job's id.
    pub run_dir: &'a Path,
    /// The scheduler's options that were given on the command line.
    pub typed: &'a [SlurmOption],
    /// The ids of the jobs that must succeed first.
    pub after: &'a [String],
}

impl BatchJob<'_> {
    pub const JOB_ID: &'static str = "\0";
}

/// Many jobs that differ in their settings.
pub struct BatchSweep<'a> {
    pub jobs: &'a [BatchJob<'a>],
    /// The most that may run at once.
    pub limit: Option<u32>,
    /// For the scheduler's logs that cannot go into each run's directory.
    pub log_dir: &'a Path,
}

#[derive(Clone, Debug, PartialEq)]
pub enum QueueState {
    Waiting(Waiting),
    Running,
    /// `state` and `reason` are the scheduler's words.
    Ended {
        state: String,
        reason: Option<String>,
        exit_code: u8,
        was_cancelled: bool,
    },
    /// It ended some time ago.
    Forgotten,
}

pub struct Submitted {
    pub job: QueuedJob,
    /// The files of its stdout and its stderr. `None` where only the running job knows.
    pub logs: Vec<Option<PathBuf>>,
}

pub struct JobStatus {
    /// In the scheduler's word.
    pub state: String,
    /// Why it has not started.
    pub waits_for: Option<String>,
    /// Once it has ended.
    pub exit_code: Option<u8>,
    /// When it must end, in seconds since 1970.
    pub end: Option<i64>,
    pub logs: [Option<PathBuf>; 2],
}

/// What a job's options say of the allocation that it would get.
pub struct AssumedAllocation {
    pub nodes: Option<u32>,
    pub seconds: Option<i64>,
    pub gpus_per_node: Option<u32>,
}

pub trait Scheduler: Send + Sync {
    /// The text that [`Self::submit`] would hand over.
    fn script(&self, job: &BatchJob) -> Result<String, Error>;

    /// `None` where the options only asked for a test.
    fn submit(&self, job: &BatchJob) -> Result<Option<Submitted>, Error>;

    /// The texts that [`Self::submit_sweep`] would hand over.
    fn sweep_scripts(&self, sweep: &BatchSweep) -> Result<Vec<String>, Error>;

    /// Reports each job that is in the queue, with its position, even if a later one is refused.
    fn submit_sweep(
        &self,
        sweep: &BatchSweep,
        submitted: &mut dyn FnMut(usize, Submitted),
    ) -> Result<(), Error>;

    /// Asks about all these jobs of one user at once. A job is left out if its cluster does not answer.
    fn states(&self, jobs: &[QueuedJob], user: u32) -> HashMap<QueuedJob, QueueState>;

    /// `None` if it does not answer, or has forgotten the job.
    fn status(&self, _job_id: &str, _timeout: Duration) -> Option<JobStatus> {
        None
    }

    fn cancel(&self, jobs: &[QueuedJob]) -> Result<(), Error>;

    /// The commands that together run `words` once on each of these nodes of a running job. `None` if the job does not hold them.
    fn commands_in(
        &self,
        job: &QueuedJob,
        nodes: &[String],
        words: &[String],
        on_terminal: bool,
    ) -> Option<Vec<std::process::Command>>;

    /// Only where its jobs share no file system with their submitter.
    fn remote_records(&self) -> Option<&dyn RemoteRecords> {
        None
    }

    fn assume(&self, job: &JobSpec) -> AssumedAllocation;

    /// A partition that suits a first job, with its GPUs on each node.
    fn suggest_partition(&self) -> Option<(String, u32)> {
        None
    }
}

/// Reaches the run directory of a job on its own nodes. It goes by what [`Scheduler::states`] has last seen.
pub trait RemoteRecords: Sync {
    /// Runs rankrun with `words` beside the job's coordinator, and gives its output. `None` if the coordinator's node does not run.
    fn run_beside_coordinator(
        &self,
        job: &QueuedJob,
        words: &[&str],
        input: &str,
        timeout: Duration,
    ) -> Option<Result<Vec<u8>, Error>>;

    /// The names of the coordinator's nodes that have ended, the oldest first.
    fn ended_nodes(&self, job: &QueuedJob) -> Vec<String>;

    /// The export of the run directory that such a node has left. It is empty if there is none.
    fn last_export(&self, job: &QueuedJob, node: &str) -> Result<Vec<u8>, Error>;

    /// The outcome of a job that has ended. `recorded` is its run's own, which the scheduler may know more about.
    fn outcome(&self, job: &QueuedJob, recorded: Option<Summary>) -> Summary;
}
