//! A Slurm job: its time limit, why it is being ended, and requeueing.

use super::status::Status;
use crate::error::Error;

use rankrun_model::{Cause, Environment, Kind};
use rankrun_sys::process::{self, Children};
use rankrun_sys::{Ignore, command};
use std::process::Command;
use std::time::Duration;

/// A busy controller answers late, and Slurm's clients retry by themselves.
pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(60);
/// Slurm has begun to kill the job when some questions are asked.
const LAST_QUERY_TIMEOUT: Duration = Duration::from_secs(3);
/// Makes `squeue` print the fields that `scontrol` has under the same names.
const AS_SCONTROL: &str =
    "--format=JobId=%A StartTime=%S EndTime=%e SubmitTime=%V JobState=%T Reason=%r";

#[derive(Clone)]
pub struct SlurmJob {
    pub id: String,
    /// Names this job alone. The last task of an array shares `id` with the whole array.
    pub exact_id: String,
    env: Environment,
    /// How often the job had been requeued when this launcher started.
    pub requeues: u32,
}

/// Without the user's defaults for Slurm's clients, which would filter or reformat an answer.
pub fn for_queries(env: &Environment) -> Environment {
    let mut env = env.clone();
    env.retain(|name, _| !rankrun_text::matches_any(&["SQUEUE_*", "SINFO_*", "SCANCEL_*"], name));
    env.insert("SLURM_TIME_FORMAT".into(), "%s".into());
    env
}

impl SlurmJob {
    /// The job that a process with this environment is in.
    pub fn of(env: &Environment) -> Option<Self> {
        let mut job = Self::with_id(env.get("SLURM_JOB_ID").filter(|id| !id.is_empty())?, env);
        if let Some(array) = env.get("SLURM_ARRAY_JOB_ID")
            && let Some(task) = env.get("SLURM_ARRAY_TASK_ID")
        {
            job.exact_id = format!("{array}_{task}");
        }
        let requeues = env.get("SLURM_RESTART_COUNT");
        job.requeues = requeues.and_then(|count| count.parse().ok()).unwrap_or(0);
        Some(job)
    }

    pub fn with_id(id: &str, env: &Environment) -> Self {
        Self {
            id: id.into(),
            exact_id: id.into(),
            env: for_queries(env),
            requeues: 0,
        }
    }

    fn command(&self, words: &[&str]) -> Command {
        let argv: Vec<String> = words.iter().map(ToString::to_string).collect();
        process::command(&argv, &self.env)
    }

    /// Some sites and containers have only the second.
    fn status_commands(&self) -> [Command; 2] {
        [
            self.command(&["scontrol", "--details", "show", "job", &self.exact_id]),
            self.command(&[
                "squeue",
                "--noheader",
                AS_SCONTROL,
                "--jobs",
                &self.exact_id,
            ]),
        ]
    }

    pub(crate) async fn status(&self, children: &Children, timeout: Duration) -> Option<Status> {
        let ask = async {
            for command in self.status_commands() {
                if let Some(text) = children.output(command, timeout).await {
                    return Status::parse(&text, &self.id);
                }
            }
            None
        };
        let asked = tokio::time::timeout(timeout, ask).await;
        asked.ignore("asking Slurm about the job").flatten()
    }

    /// As [`Self::status`], where there is no event loop.
    pub(crate) fn status_blocking(&self, timeout: Duration) -> Option<Status> {
        let mut commands = self.status_commands().into_iter();
        let text = commands.find_map(|command| command::stdout_of(command, timeout))?;
        Status::parse(&text, &self.id)
    }

    /// What Slurm put into the environment, from release 23.02. The limit may have moved since.
    pub(crate) fn status_at_start(&self) -> Option<Status> {
        let end = self.env.get("SLURM_JOB_END_TIME")?;
        let now = jiff::Timestamp::now().as_second();
        let start = self.env.get("SLURM_JOB_START_TIME");
        let status = Status::of_span(start.unwrap_or(&now.to_string()), end);
        (status.number("EndTime")? > now).then_some(status)
    }

    /// `nodes` is a host list. A node that is in several partitions is named once for each.
    pub(crate) async fn drained_among(&self, children: &Children, nodes: &str) -> Vec<String> {
        let command = self.command(&[
            "sinfo",
            "--noheader",
            "--Node",
            "--states=drain",
            "--format=%N",
            "--nodes",
            nodes,
        ]);
        let listed = children
            .output(command, QUERY_TIMEOUT)
            .await
            .unwrap_or_default();
        let names: std::collections::BTreeSet<_> =
            listed.split_whitespace().map(String::from).collect();
        names.into_iter().collect()
    }

    fn is_being_requeued(&self, status: &Status) -> bool {
        status.number("Restarts") > Some(self.requeues.into())
    }

    /// Why Slurm has sent TERM. `None` is a plain cancellation.
    pub(crate) async fn stop_cause(&self, children: &Children) -> Option<Cause> {
        self.stop_cause_in(&self.status(children, LAST_QUERY_TIMEOUT).await?)
    }

    fn stop_cause_in(&self, status: &Status) -> Option<Cause> {
        if status.text("Reason") == "TimeLimit" || status.text("JobState") == "TIMEOUT" {
            let advice =
                "Ask for more time, or set `deadline` to checkpoint and requeue before the limit.";
            Some(Cause::new(Kind::Deadline, "the job reached Slurm's time limit").advise(advice))
        } else if self.is_being_requeued(status) {
            Some(Cause::new(
                Kind::Preempted,
                "Slurm preempted or requeued the job",
            ))
        } else {
            let is_preempted =
                status.number("PreemptTime").is_some() || status.text("JobState") == "PREEMPTED";
            is_preempted.then(|| Cause::new(Kind::Preempted, "Slurm preempted the job"))
        }
    }

    /// Only a pending job's nodes can be changed, so this goes on after Slurm has begun to end us.
    pub(crate) async fn requeue(
        &self,
        children: &Children,
        bad_hosts: &[String],
    ) -> Result<(), Error> {
        let id = &self.exact_id;
        let status = self.status(children, LAST_QUERY_TIMEOUT).await;
        let status = status.unwrap_or_default();
        if !self.is_being_requeued(&status) {
            let command = self.command(&["scontrol", "requeue", id]);
            children.ask(command, QUERY_TIMEOUT).await.map_err(|why| {
                Error::Command(format!("`scontrol requeue {id}` failed: {why}. The job must be a batch job that allows it."))
            })?;
        }
        if bad_hosts.is_empty() {
            return Ok(());
        }
        let earlier =
            Some(status.text("ExcNodeList")).filter(|list| !["", "(null)"].contains(list));
        // Slurm knows most nodes without their domain.
        let names = bad_hosts.iter().filter_map(|host| host.split('.').next());
        let names: Vec<_> = earlier.into_iter().chain(names).collect();
        let list = format!("ExcNodeList={}", names.join(","));
        let command = self.command(&["scontrol", "update", &format!("JobId={id}"), &list]);
        let updated = children.ask(command, LAST_QUERY_TIMEOUT).await;
        updated.map(drop).map_err(|why| {
            Error::Command(format!("the job is requeued, but without {list}: {why}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_of_a_stop_follows_scontrol() {
        let job = SlurmJob::with_id("7", &Environment::new());
        let kind = |text| {
            let status = Status::parse(&format!("JobId=7 {text}"), "7").unwrap();
            job.stop_cause_in(&status).map(|cause| cause.kind)
        };
        assert_eq!(
            kind("Reason=None Restarts=0 PreemptTime=None Comment=x Reason=TimeLimit"),
            None
        );
        assert_eq!(kind("Reason=TimeLimit Restarts=0"), Some(Kind::Deadline));
        assert_eq!(
            kind("Reason=None Restarts=0 PreemptTime=1700000000"),
            Some(Kind::Preempted)
        );
        assert_eq!(kind("Reason=None Restarts=1"), Some(Kind::Preempted));
    }
}
