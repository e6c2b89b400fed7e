//! What is settled about a run after its job was specified, and before its ranks start.

use crate::spec::{GroupSpec, Runtime};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunState {
    pub submission: Option<Submission>,
    pub allocation: Option<AllocationInfo>,
    pub snapshot: Option<TakenSnapshot>,
    /// If there are any, only these of the hosts or of the allocated nodes are used.
    pub only_nodes: Vec<String>,
    /// The job has left its terminal, and has no console.
    pub is_detached: bool,
    /// By the name of the group.
    pub containers: BTreeMap<String, ContainerState>,
}

impl RunState {
    /// Where a group's ranks start: the snapshot, or else its working directory.
    pub fn start_dir<'a>(&'a self, group: &'a GroupSpec) -> &'a Path {
        self.snapshot
            .as_ref()
            .map_or(&group.workdir, |taken| &taken.dir)
    }
}

/// What `rankrun submit` settles, so that it can name the run directory before the job starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub id: crate::RunId,
    /// The value of `{start_time}`.
    pub time: String,
    pub code: Option<Code>,
}

impl Submission {
    pub fn new(id: crate::RunId, time: jiff::Timestamp, code: Option<Code>) -> Self {
        Self {
            id,
            time: start_time(time),
            code,
        }
    }
}

/// A time as `{start_time}` shows it.
pub fn start_time(time: jiff::Timestamp) -> String {
    time.strftime("%Y%m%d_%H%M%S").to_string()
}

/// A job in a scheduler's queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QueuedJob {
    pub id: String,
    /// Several clusters may share a home, and each has a job of this id.
    pub cluster: Option<String>,
    /// A host whose own cluster that is.
    pub asked_from: Option<String>,
    /// Such a job shares no file system with its submitter, whose run directory is a mirror.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesPlace>,
}

/// Where `kubectl` has created a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KubernetesPlace {
    /// A `kubectl` inside a pod has neither a context nor a server.
    pub context: Option<String>,
    pub server: Option<String>,
    pub namespace: Option<String>,
}

/// What a scheduler says of a job that has not started, or that waits again.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Waiting {
    pub reason: Option<String>,
    pub expected_start: Option<jiff::Timestamp>,
    /// What keeps it from starting, where waiting alone may not help.
    #[serde(skip)]
    pub cause: Option<Box<crate::Cause>>,
}

/// The state of a Git work tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Code {
    pub commit: String,
    /// The SHA-256 of the changes to tracked files, if there are any.
    pub diff: Option<String>,
}

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "commit {:.10}", self.commit)?;
        self.diff.as_ref().map_or(Ok(()), |diff| {
            write!(f, " with uncommitted changes {diff:.8}")
        })
    }
}

/// The scheduler's job that a run is in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocationInfo {
    pub job_id: String,
    /// Its start and end in seconds since 1970, where it has a limit and the job asks for it.
    pub span: Option<(i64, i64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TakenSnapshot {
    #[serde(with = "rankrun_text::os")]
    pub dir: PathBuf,
    pub commit: Option<String>,
    /// Tracked files differed from the commit.
    pub modified: bool,
}

/// How a group's container is entered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContainerState {
    pub runtime: Runtime,
    #[serde(with = "rankrun_text::os")]
    pub workdir: PathBuf,
    /// Directories that look the same inside.
    #[serde(with = "rankrun_text::os")]
    pub inputs: Vec<PathBuf>,
    /// The same, and made on each host first.
    #[serde(with = "rankrun_text::os")]
    pub outputs: Vec<PathBuf>,
    /// The launcher's own runtime, for a host whose `PATH` has none.
    #[serde(with = "rankrun_text::os")]
    pub apptainer: Option<PathBuf>,
    /// The process that holds this is inside.
    pub entered: bool,
}

/// What a scheduler says of a running job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AllocationStatus {
    pub seconds_queued: Option<i64>,
    /// Its start and end in seconds since 1970, if it has a time limit.
    pub span: Option<(i64, i64)>,
    /// Every node of the job, with its number of GPUs.
    pub gpus: Option<BTreeMap<String, u32>>,
}
