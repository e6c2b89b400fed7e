//! A run whose directory is on its job's own nodes, so that the user's is a mirror.

use anyhow::{Context, Result};
use rankrun_model::{Answer, Environment, Request, Summary};
use rankrun_rundir::mirror::{Contact, Depth, Mirror};
use rankrun_rundir::{RunDir, SubmissionRecord};
use rankrun_scheduler::{QueueState, RemoteRecords};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Remote {
    pub dir: RunDir,
    pub record: SubmissionRecord,
}

impl Remote {
    /// `dir` may be that of one of its roles.
    pub fn of(dir: &RunDir) -> Option<Self> {
        let dir = dir.of_whole_job();
        let record = dir
            .submission()
            .filter(|record| record.job.kubernetes.is_some())?;
        Some(Self { dir, record })
    }

    /// Brings the mirror up to date. `state` is `None` if the scheduler does not answer.
    pub fn update(
        &self,
        records: &dyn RemoteRecords,
        state: Option<&QueueState>,
        depth: Depth,
    ) -> Result<()> {
        let (job, mut mirror) = (&self.record.job, Mirror::open(&self.dir)?);
        // Another command may have seen its end while this one waited for the mirror.
        if self
            .dir
            .submission()
            .is_none_or(|record| record.outcome.is_some())
        {
            return Ok(());
        }
        let Some(state) = state else {
            return Ok(mirror.set_contact(Contact::Unconfirmed)?);
        };
        let mut lost = None;
        for node in records.ended_nodes(job) {
            if !mirror.has_collected(&node) {
                match records.last_export(job, &node) {
                    Ok(export) => mirror.collect(node, &export)?,
                    Err(error) => lost = Some(error),
                }
            }
        }
        if let QueueState::Ended { .. } | QueueState::Forgotten = state {
            if let Some(error) = lost {
                rankrun_sys::report(format_args!(
                    "warning: the end of the record of job {} cannot be read: {error}",
                    job.id
                ));
            }
            return self.close(
                &mirror,
                records.outcome(job, self.dir.summary().ok().flatten()),
            );
        }
        while let Some(wanted) = mirror.wanted(depth) {
            let words = ["export", self.record.id.as_str()];
            match records.run_beside_coordinator(
                job,
                &words,
                &serde_json::to_string(&wanted)?,
                TIMEOUT,
            ) {
                Some(Ok(export)) if mirror.update(&export, depth)? => continue,
                Some(Ok(_)) => {}
                Some(Err(error)) => {
                    tracing::debug!(%error, "the run directory was not exported");
                    mirror.set_contact(Contact::Unconfirmed)?;
                }
                // Its container has ended, and the rest of the record comes when its pod has.
                None if *state == QueueState::Running => {
                    mirror.set_contact(Contact::Unconfirmed)?
                }
                None => mirror.set_contact(Contact::Over)?,
            }
            break;
        }
        Ok(())
    }

    fn close(&self, mirror: &Mirror, outcome: Summary) -> Result<()> {
        if self.dir.holds_a_run() {
            self.dir.write_json("summary.json", &outcome)?;
        }
        mirror.set_contact(Contact::Over)?;
        Ok(self.dir.write_submission(&SubmissionRecord {
            outcome: Some(outcome),
            ..self.record.clone()
        })?)
    }

    /// Records the end of a job that has been deleted.
    pub fn close_with(&self, outcome: Summary) -> Result<()> {
        self.close(&Mirror::open(&self.dir)?, outcome)
    }

    /// Passes a request on to the original of `dir`.
    pub fn ask(
        &self,
        dir: &RunDir,
        request: &Request,
        timeout: Duration,
        env: &Environment,
    ) -> Result<Answer> {
        let (job, seconds) = (&self.record.job, timeout.as_secs().to_string());
        let role = dir
            .path()
            .file_name()
            .and_then(|name| name.to_str())
            .filter(|_| *dir != self.dir);
        let words = Vec::from_iter(
            ["ask", self.record.id.as_str(), &seconds]
                .into_iter()
                .chain(role),
        );
        let (scheduler, input) = (
            rankrun_scheduler::scheduler_of(job, env),
            serde_json::to_string(request)?,
        );
        let answer = scheduler.remote_records().and_then(|records| {
            records.run_beside_coordinator(job, &words, &input, timeout + TIMEOUT)
        });
        Ok(serde_json::from_slice(&answer.with_context(|| {
            format!("job {} is not running", job.id)
        })??)?)
    }
}
