//! What `rankrun submit` leaves in a run directory, so that the run exists before it starts.

use crate::stored::StoredJob;
use crate::{RunDir, runs};
use jiff::Timestamp;
use rankrun_model::{Environment, QueuedJob, RunId, Summary};
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::path::PathBuf;

pub(crate) const SUBMISSION: &str = "submission.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubmissionRecord {
    pub format: u32,
    pub id: RunId,
    pub name: String,
    pub time: Timestamp,
    pub job: QueuedJob,
    /// Who submitted it.
    pub user: u32,
    /// The scheduler's own log of the job, where its name is known.
    #[serde(with = "rankrun_text::os")]
    pub output: Option<PathBuf>,
    /// How the job left the queue. A scheduler soon forgets that. If the run has begun, its own record counts.
    pub outcome: Option<Summary>,
}

impl RunDir {
    pub fn submission(&self) -> Option<SubmissionRecord> {
        serde_json::from_slice(&std::fs::read(self.path().join(SUBMISSION)).ok()?).ok()
    }

    pub fn write_submission(&self, record: &SubmissionRecord) -> io::Result<()> {
        self.write_json(SUBMISSION, record)
    }

    /// Makes the run known to every command.
    pub fn record_submitted(
        &self,
        record: &SubmissionRecord,
        job: &StoredJob,
        env: &Environment,
    ) -> io::Result<()> {
        rankrun_sys::files::create_dirs(self.path())?;
        self.write_submission(record)?;
        runs::link(env, record.id.as_str(), self.path());
        match rankrun_sys::files::private()
            .create_new(true)
            .open(self.path().join("job.json"))
        {
            Ok(mut file) => file.write_all(&serde_json::to_vec_pretty(job)?),
            // The job has started, and has written its own.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            Err(error) => Err(error),
        }
    }
}
