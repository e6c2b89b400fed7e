//! The inside of a pod: its place among the job's nodes, and what it leaves behind.

use super::node_sets::node_sets;
use crate::agents::AgentStarter;
use crate::error::Error;
use crate::launch::{Allocation, Departure, GroupLaunch, Launch, ScheduledJob};
use base64::prelude::{BASE64_STANDARD, Engine};
use rankrun_model::spec::{GroupSpec, JobSpec};
use rankrun_model::{Cause, Environment, Kind, RunState, Signal, Summary, exit_code};
use rankrun_plan::launch_mode::{Caller, take_nodes};
use rankrun_plan::{JoinSettings, LaunchMode, RankRequest, Role};
use rankrun_sys::Ignore;
use std::fs::File;
use std::io::{self, Write};
use std::rc::Rc;

pub const JOB_FILE: &str = "/run/rankrun-job/job.json";
/// Only the pods of a submitted job have it.
pub const FAILURES_VARIABLE: &str = "RANKRUN_POD_FAILURES";
/// With this exit status, as after SIGKILL, the Job replaces the pod. Any other failure ends the Job.
pub(super) const REPLACE_ME: u8 = 143;
/// It begins each line of the export in the sidecar's log.
pub(super) const EXPORT_MARK: &str = "rankrun-record ";
const TERMINATION_LOG: &str = "/dev/termination-log";
/// The kubelet cuts a longer termination message.
const LONGEST_MESSAGE: usize = 4096;

/// One pod of a submitted job.
pub struct Pod {
    id: String,
    /// Of all the job's pods.
    hosts: Vec<String>,
    position: u32,
    failures: u32,
}

impl Pod {
    /// `set` is the position of this pod's Job among the job's.
    pub fn new(job: &JobSpec, id: String, set: usize, env: &Environment) -> Result<Self, Error> {
        let (sets, caller) = (node_sets(job, &id)?, Caller(env));
        let index = caller
            .number("JOB_COMPLETION_INDEX")?
            .ok_or_else(|| Error::usage("this command is for the pods of a submitted job"))?;
        Ok(Self {
            hosts: sets.iter().flat_map(|set| set.hosts()).collect(),
            position: sets.iter().take(set).map(|set| set.count).sum::<u32>() + index,
            failures: caller.number(FAILURES_VARIABLE)?.unwrap_or(0),
            id,
        })
    }

    pub fn coordinates(&self) -> bool {
        self.position == 0
    }

    /// Kubernetes may replace the first pod of a job that must not run again.
    pub fn refusal(&self, job: &JobSpec) -> Option<Summary> {
        let restarts = job.groups.iter().map(|group| group.restart.max).min()?;
        // A host's first fault is not counted.
        let allowed = restarts.saturating_add((restarts > 0).into());
        let cause = Cause::new(
            Kind::NodeLost,
            format!(
                "{} was lost, and the job has no restart left",
                self.hosts[0]
            ),
        );
        (self.coordinates() && self.failures > allowed)
            .then(|| Summary::failure(cause.on(&self.hosts[0])))
    }

    pub fn into_launch(
        self,
        job: JobSpec,
        state: RunState,
        env: Environment,
    ) -> Result<Launch, Error> {
        Launch {
            allocation: Rc::new(self),
            ..Launch::unplaced(job, state, env)
        }
        .placed()
    }

    /// Pods on the host's network share its ports, so each job has its own.
    fn port(&self) -> u16 {
        let sum = self.id.bytes().fold(0_u32, |sum, byte| {
            sum.wrapping_mul(31).wrapping_add(byte.into())
        });
        20_000 + 2 * (sum % 1700) as u16
    }
}

impl Allocation for Pod {
    fn launch_mode(&self, launch: &Launch, group: &GroupSpec) -> Result<Option<LaunchMode>, Error> {
        let (named_nodes, size) = take_nodes(group, self.hosts.clone(), "the job")?;
        let named_port = launch
            .job
            .groups
            .iter()
            .find_map(|group| group.network.coordinator_port);
        Ok(Some(LaunchMode::Join(JoinSettings {
            address: format!("{}.{}", self.hosts[0], self.id).parse()?,
            ports: vec![named_port.map_or(self.port(), |range| range.first)],
            // The coordinator of a job with roles is a process of its own.
            role: if self.coordinates() && group.role.is_none() {
                Role::Coordinator
            } else {
                Role::Agent
            },
            claim: RankRequest::NodeRank(self.position),
            size,
            job_key: self.id.clone(),
            store_at_endpoint: false,
            named_nodes,
            is_in_step: false,
        })))
    }

    /// Kubernetes starts them.
    fn start_agents(&self, _: &Launch, _: GroupLaunch, _: AgentStarter) {}

    fn job(&self) -> Option<ScheduledJob> {
        Some(ScheduledJob {
            scheduler: "Kubernetes",
            id: self.id.clone(),
            requeues: self.failures,
            replaces_launchers: true,
        })
    }

    fn node_list(&self) -> Option<String> {
        Some(rankrun_text::listed(&self.hosts))
    }

    /// The coordinator's pod alone ends the Job, so that it is not deleted before it has recorded the outcome.
    fn exit_status(&self, code: u8, departure: Departure) -> u8 {
        match departure {
            Departure::Told => 0,
            Departure::Replaceable => REPLACE_ME,
            Departure::Decided if [REPLACE_ME, Signal::KILL.exit_code()].contains(&code) => {
                exit_code::LAUNCH
            }
            Departure::Decided => code,
        }
    }
}

pub(super) fn termination_message(summary: &Summary) -> String {
    let mut summary = Summary {
        startup: None,
        killed: Vec::new(),
        recovery: None,
        ..summary.brief()
    };
    loop {
        let message = serde_json::to_string(&summary).unwrap_or_default();
        match &mut summary.cause {
            Some(cause) if message.len() > LONGEST_MESSAGE && !cause.evidence.is_empty() => {
                drop(cause.evidence.remove(0))
            }
            Some(cause) if message.len() > LONGEST_MESSAGE => {
                let half = cause.what.floor_char_boundary(cause.what.len() / 2);
                *cause = Cause {
                    rank: cause.rank,
                    ..Cause::new(cause.kind, &cause.what[..half])
                };
            }
            _ => return message,
        }
    }
}

/// In any pod, leaves the outcome in the pod's status, which outlasts its files.
pub fn write_termination_message(summary: &Summary, env: &Environment) {
    if rankrun_model::is_in_pod(env) {
        let file = File::options()
            .write(true)
            .truncate(true)
            .open(TERMINATION_LOG);
        file.and_then(|mut file| file.write_all(termination_message(summary).as_bytes()))
            .ignore("writing the termination message");
    }
}

/// A container's log is all that can be read of a pod that has ended.
pub fn print_last_export(export: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    // Whole groups of three bytes leave no padding within the text.
    export
        .chunks(6000)
        .try_for_each(|part| writeln!(out, "{EXPORT_MARK}{}", BASE64_STANDARD.encode(part)))
}
