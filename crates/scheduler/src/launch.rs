//! A job that is about to run, and the nodes that it runs on.

use crate::agents::AgentStarter;
use crate::error::Error;
use rankrun_control::wire::MpiLaunch;
use rankrun_model::spec::{GroupSpec, JobSpec, PortRange};
use rankrun_model::{AllocationStatus, Cause, Environment, GroupId, RunState};
use rankrun_plan::LaunchMode;
use rankrun_plan::roles::gpus::GpuClaims;
use rankrun_sys::process::Children;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

pub struct Launch {
    pub job: JobSpec,
    pub state: RunState,
    /// The caller's.
    pub env: Environment,
    /// The one that the launcher is in.
    pub allocation: Rc<dyn Allocation>,
    /// One for each group.
    pub modes: Vec<LaunchMode>,
    /// In a job with roles, for each group and each of its nodes.
    pub gpu_claims: Vec<Vec<GpuClaims>>,
    /// The roles need so many nodes and have none, so they can be planned but not run.
    pub assumed_nodes: Option<u32>,
    /// Where others start the launchers of a job with roles: the group whose agent this one is.
    pub own_group: Option<GroupId>,
}

#[derive(Clone, Copy)]
pub struct GroupLaunch<'a> {
    pub id: GroupId,
    pub spec: &'a GroupSpec,
    pub mode: &'a LaunchMode,
}

impl Launch {
    pub fn groups(&self) -> impl Iterator<Item = GroupLaunch<'_>> {
        let pairs = self.job.groups.iter().zip(&self.modes);
        (0..).zip(pairs).map(|(id, (spec, mode))| GroupLaunch {
            id: GroupId(id),
            spec,
            mode,
        })
    }

    /// `position` counts among the group's nodes.
    pub fn gpu_claims_of(&self, group: GroupId, position: usize) -> Option<&GpuClaims> {
        self.gpu_claims.get(group.0 as usize)?.get(position)
    }

    /// The group whose agent runs in the launcher's own process. A process is the subreaper of one
    /// group at most, so in a job with roles each has agents of its own.
    pub fn hosted_group(&self) -> Option<GroupLaunch<'_>> {
        self.groups().find(|group| {
            Some(group.id) == self.own_group
                || group.spec.role.is_none() && group.mode.nodes().is_empty()
        })
    }

    /// Whether the run may use this one of the hosts or of the allocated nodes.
    pub(crate) fn may_use(&self, node: &str) -> bool {
        self.state.only_nodes.is_empty() || self.state.only_nodes.iter().any(|name| name == node)
    }
}

/// The scheduler's job that an allocation belongs to.
#[derive(Clone, Debug)]
pub struct ScheduledJob {
    pub scheduler: &'static str,
    /// It stays the same when the job is requeued.
    pub id: String,
    /// Where it `replaces_launchers`, how often this one has been replaced.
    pub requeues: u32,
    /// It starts a launcher on each node and replaces those that fail, but answers no query from them.
    pub replaces_launchers: bool,
}

/// On what terms a launcher leaves its job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    /// The outcome is its own verdict.
    Decided,
    /// The coordinator has ended the job, and has recorded the outcome.
    Told,
    /// The job may go on with another launcher in its place.
    Replaceable,
}

pub type Answer<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// The nodes of a running job. The defaults fit machines that no scheduler manages.
pub trait Allocation {
    /// The mode in which `group` takes these nodes, if it does.
    fn launch_mode(&self, launch: &Launch, group: &GroupSpec) -> Result<Option<LaunchMode>, Error>;

    /// Starts an agent on each of `starter`'s nodes, and reports each one's end to it.
    fn start_agents(&self, launch: &Launch, group: GroupLaunch, starter: AgentStarter);

    /// The command that starts `shim` in each rank's place, where that is not `mpirun`.
    fn mpi_command<'a>(
        &'a self,
        _: &'a Launch,
        _: GroupLaunch<'a>,
        _: &'a MpiLaunch,
        _shim: &'a [String],
        _: &'a Children,
    ) -> Option<Answer<'a, Command>> {
        None
    }

    /// Readies the nodes. It may move the launcher into another process and not return, so call it
    /// before any thread exists.
    fn prepare(&self, _: &mut Launch) -> Result<(), Error> {
        Ok(())
    }

    /// Refuses a launch that does not fit the allocation, and warns of one that may not be meant.
    fn check(&self, _: &Launch) -> Result<(), Error> {
        Ok(())
    }

    /// Whether it starts agents inside the group's container by itself.
    fn runs_container(&self, _: &Launch, _: GroupLaunch) -> bool {
        false
    }

    fn job(&self) -> Option<ScheduledJob> {
        None
    }

    /// The names of all its nodes, as the scheduler writes them.
    fn node_list(&self) -> Option<String> {
        None
    }

    /// Whether ranks that start in `mode` use this allocation's resources.
    fn holds(&self, _: &LaunchMode) -> bool {
        false
    }

    /// The GPUs of each node, if [`Self::prepare`] has found them out.
    fn known_gpus(&self) -> Option<BTreeMap<String, u32>> {
        None
    }

    /// Ports on which the nodes are known to reach the launcher.
    fn open_ports(&self) -> Option<PortRange> {
        None
    }

    /// `is_first` accepts what the job was told as it started, where nobody answers.
    fn status<'a>(
        &'a self,
        _: &'a Children,
        _timeout: Duration,
        _is_first: bool,
    ) -> Answer<'a, Option<AllocationStatus>> {
        Box::pin(async { None })
    }

    /// Its start and end in seconds since 1970. It waits for the answer.
    fn span(&self) -> Option<(i64, i64)> {
        None
    }

    /// Why the scheduler has sent SIGTERM. `None` is a plain cancellation.
    fn stop_reason<'a>(&'a self, _: &'a Children) -> Answer<'a, Option<Cause>> {
        Box::pin(async { None })
    }

    /// Its nodes that will be taken out of service when the job has ended.
    fn drained_nodes<'a>(&'a self, _: &'a Children) -> Answer<'a, Vec<String>> {
        Box::pin(async { Vec::new() })
    }

    fn requeue<'a>(
        &'a self,
        _: &'a Children,
        _bad_hosts: &'a [String],
    ) -> Answer<'a, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    /// What the launcher exits with, where the job's own status is `code`.
    fn exit_status(&self, code: u8, _: Departure) -> u8 {
        code
    }

    /// For a bug report: file names, each with the command that gives its content.
    fn diagnostics(&self) -> Vec<(&'static str, Vec<String>)> {
        Vec::new()
    }
}
