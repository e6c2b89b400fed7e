//! Where a job's nodes come from: one directory each for the local machine, ssh, Slurm and Kubernetes.
//!
//! A [`Scheduler`] is a queue that takes jobs. An [`Allocation`] is the nodes of a job that is running.

mod agents;
pub mod container;
mod error;
pub mod kubernetes;
mod launch;
mod local;
pub mod mpi;
mod queue;
mod relay;
mod roles;
pub mod slurm;
mod ssh;

pub use agents::{AgentSetup, AgentStarter};
pub use error::Error;
pub use launch::{Allocation, Answer, Departure, GroupLaunch, Launch, ScheduledJob};
pub use queue::{
    AssumedAllocation, BatchJob, BatchSweep, JobStatus, QueueState, RemoteRecords, Scheduler,
    Submitted,
};
pub use ssh::command_on;

use rankrun_model::spec::{GroupSpec, JobSpec};
use rankrun_model::{Environment, QueuedJob, RunState};
use rankrun_plan::LaunchMode;
use std::rc::Rc;

/// The queue of a job that names none.
pub fn default_scheduler(env: &Environment) -> Box<dyn Scheduler> {
    Box::new(slurm::Slurm::new(env))
}

/// The queue that `rankrun submit` hands this job to.
pub fn scheduler_for(job: &JobSpec, env: &Environment) -> Box<dyn Scheduler> {
    if job.has_kubernetes() && job.slurm.is_empty() {
        Box::new(kubernetes::Kubernetes::new(env))
    } else {
        default_scheduler(env)
    }
}

/// The queue that has taken this job.
pub fn scheduler_of(job: &QueuedJob, env: &Environment) -> Box<dyn Scheduler> {
    if job.kubernetes.is_some() {
        Box::new(kubernetes::Kubernetes::new(env))
    } else {
        default_scheduler(env)
    }
}

/// The allocation that a process with this environment is in. Outside any, it is this machine.
pub fn current_allocation(env: &Environment) -> Rc<dyn Allocation> {
    match slurm::SlurmAllocation::of(env) {
        Some(allocation) => Rc::new(allocation),
        None => Rc::new(local::Local),
    }
}

impl Launch {
    /// Its groups have no launch modes yet.
    pub fn unplaced(job: JobSpec, state: RunState, env: Environment) -> Self {
        Self {
            job,
            state,
            allocation: current_allocation(&env),
            env,
            modes: Vec::new(),
            gpu_claims: Vec::new(),
            assumed_nodes: None,
            own_group: None,
        }
    }

    /// Decides how the agents of each group come to run.
    pub fn new(job: JobSpec, state: RunState, env: Environment) -> Result<Self, Error> {
        Self::unplaced(job, state, env).placed()
    }

    pub(crate) fn placed(mut self) -> Result<Self, Error> {
        if self.job.has_roles() {
            return self.place_roles().map(|()| self);
        }
        self.modes = self
            .job
            .groups
            .iter()
            .map(|group| self.mode_of(group))
            .collect::<Result<_, _>>()?;
        Ok(self)
    }

    fn mode_of(&self, group: &GroupSpec) -> Result<LaunchMode, Error> {
        for allocation in [&ssh::Ssh, &*self.allocation] {
            if let Some(mode) = allocation.launch_mode(self, group)? {
                return check_mode(group, mode);
            }
        }
        let mode = rankrun_plan::launch_mode::detect_launch_mode(
            group,
            &self.env,
            rankrun_sys::network::full_host_name,
        );
        check_mode(group, mode?)
    }

    /// What starts the agents in this mode.
    pub fn nodes_of(&self, mode: &LaunchMode) -> Rc<dyn Allocation> {
        match mode {
            LaunchMode::Allocated { .. } => Rc::clone(&self.allocation),
            LaunchMode::Ssh { .. } => Rc::new(ssh::Ssh),
            LaunchMode::Local | LaunchMode::Join(_) => Rc::new(local::Local),
        }
    }
}

fn check_mode(group: &GroupSpec, mode: LaunchMode) -> Result<LaunchMode, Error> {
    let is_started_on_each_node =
        matches!(mode, LaunchMode::Join(_)) && mode.nodes_lacking(group).is_none();
    if is_started_on_each_node && group.launcher == rankrun_model::spec::Launcher::Mpi {
        Err(Error::usage(
            "an MPI job is started once, not on each node: leave out srun, --node-rank and --rdzv-endpoint, \
             and use --nnodes in an allocation or --hosts outside one",
        ))
    } else {
        Ok(mode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rankrun_config::torchrun::{self, Flags};
    use rankrun_plan::{JobSize, RankRequest, Role};

    fn mode(flags: &str, env: &str) -> Result<LaunchMode, String> {
        let pairs = env
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='));
        let env = pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let words: Vec<String> = format!("{flags} t.py")
            .split_whitespace()
            .map(String::from)
            .collect();
        let group =
            torchrun::job(&Flags::parse(&words, &env).unwrap(), &env, "/".as_ref()).unwrap();
        let job = group.finish();
        if env.contains_key("JOB_COMPLETION_INDEX") {
            return rankrun_plan::launch_mode::detect_launch_mode(&job.groups[0], &env, || {
                "train-2.workers.svc".into()
            })
            .map_err(|error| error.to_string());
        }
        let launch = Launch::new(job, Default::default(), env);
        launch
            .map(|launch| launch.modes[0].clone())
            .map_err(|error| error.to_string())
    }

    fn joined(flags: &str, env: &str) -> (String, Role, RankRequest) {
        match mode(flags, env) {
            Ok(LaunchMode::Join(j)) => (j.address.with_port(j.ports[0]), j.role, j.claim),
            other => panic!("{other:?}"),
        }
    }

    const BATCH: &str = "SLURM_JOB_NODELIST=n[1-3] SLURMD_NODENAME=n1 SLURM_JOB_ID=1";

    #[test]
    fn a_torchrun_command_keeps_its_nodes() {
        assert_eq!(mode("", BATCH), Ok(LaunchMode::Local));
        assert_eq!(mode("", "WORLD_SIZE=4 RANK=1"), Ok(LaunchMode::Local));
        let by_hand = joined("--nnodes 2 --master-addr n1 --node-rank 1", BATCH);
        assert_eq!(
            by_hand,
            ("n1:29500".into(), Role::Agent, RankRequest::NodeRank(1))
        );
        let c10d = joined("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1", BATCH);
        assert_eq!(
            c10d,
            ("n1:29400".into(), Role::ByAddress, RankRequest::ByName)
        );
    }

    #[test]
    fn an_allocation_gives_the_nodes() {
        let two = LaunchMode::Allocated {
            nodes: ["n1", "n2"]
                .map(|name| rankrun_model::spec::Host {
                    name: name.into(),
                    slots: None,
                })
                .into(),
            size: JobSize::exactly(2),
        };
        assert_eq!(mode("--nnodes 2", BATCH), Ok(two));
        assert!(
            mode("--nnodes 4", BATCH)
                .unwrap_err()
                .contains("the allocation has 3")
        );
        let step =
            format!("{BATCH} SLURM_STEP_NODELIST=n[2-3] SLURM_NODEID=1 SLURM_STEP_NUM_TASKS=");
        assert_eq!(
            joined("--nnodes all", &format!("{step}2")),
            ("n2:20062".into(), Role::Agent, RankRequest::NodeRank(1))
        );
        assert!(
            mode("--nnodes all", &format!("{step}4"))
                .unwrap_err()
                .contains("--ntasks-per-node=1")
        );
    }

    #[test]
    fn platforms_fill_in_what_was_left_out() {
        let platform = joined(
            "--nnodes all",
            "WORLD_SIZE=2 RANK=1 MASTER_ADDR=m MASTER_PORT=7,8",
        );
        assert_eq!(
            platform,
            ("m:7".into(), Role::Agent, RankRequest::NodeRank(1))
        );
        assert_eq!(
            joined("--nnodes all", "WORLD_SIZE=2 RANK=0").0,
            "127.0.0.1:23457"
        );
        let pod = joined("--nnodes 3", "JOB_COMPLETION_INDEX=2");
        assert_eq!(
            pod,
            (
                "train-0.workers.svc:29500".into(),
                Role::Agent,
                RankRequest::NodeRank(2)
            )
        );
        assert_eq!(mode("--nnodes all", ""), Ok(LaunchMode::Local));
        assert!(
            mode("--nnodes 2 --node-rank 2", "")
                .unwrap_err()
                .contains("outside")
        );
    }
}
