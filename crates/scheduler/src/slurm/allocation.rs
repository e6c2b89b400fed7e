//! The Slurm job that the launcher runs in.

use super::job::{QUERY_TIMEOUT, SlurmJob};
use super::own_step::{self, Moved};
use super::site::Site;
use super::srun::names_of;
use super::{agents, launch_mode, mpi, placement, pyxis};
use crate::agents::AgentStarter;
use crate::error::Error;
use crate::launch::{Allocation, Answer, GroupLaunch, Launch, ScheduledJob};
use rankrun_control::wire::MpiLaunch;
use rankrun_model::spec::{GroupSpec, Launcher, PortRange};
use rankrun_model::{AllocationStatus, Cause, Environment};
use rankrun_plan::LaunchMode;
use rankrun_sys::process::Parent;
use rankrun_sys::process::{Children, handover};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

pub struct SlurmAllocation {
    env: Environment,
    job: Option<SlurmJob>,
    /// Slurm is asked only by launches that start a step.
    site: OnceCell<Site>,
}

impl SlurmAllocation {
    pub fn of(env: &Environment) -> Option<Self> {
        let job = SlurmJob::of(env);
        (job.is_some() || env.contains_key("SLURM_JOB_NODELIST")).then(|| Self {
            env: env.clone(),
            job,
            site: OnceCell::new(),
        })
    }

    fn site(&self) -> &Site {
        self.site.get_or_init(|| Site::ask(&self.env))
    }
}

/// `rankrun own-step NAME`: takes the launch over from the batch script.
pub fn take_over_in_own_step(name: &str) -> Result<(Launch, Parent), Error> {
    let (
        Moved {
            job,
            state,
            env,
            site,
        },
        mut parent,
    ) = handover::take_over(name)
        .map_err(Error::io("cannot take the job over from the batch script"))?;
    let allocation = SlurmAllocation {
        job: SlurmJob::of(&env),
        env: env.clone(),
        site: site.into(),
    };
    let launch = Launch {
        allocation: Rc::new(allocation),
        ..Launch::new(job, state, env)?
    };
    parent.ranks_have_own_step = launch
        .modes
        .iter()
        .all(|mode| matches!(mode, LaunchMode::Allocated { .. }));
    Ok((launch, parent))
}

impl Allocation for SlurmAllocation {
    fn launch_mode(&self, launch: &Launch, group: &GroupSpec) -> Result<Option<LaunchMode>, Error> {
        launch_mode::launch_mode(launch, group)
    }

    fn start_agents(&self, launch: &Launch, group: GroupLaunch, starter: AgentStarter) {
        agents::start_agents(self.site(), launch, group, starter);
    }

    fn mpi_command<'a>(
        &'a self,
        launch: &'a Launch,
        group: GroupLaunch<'a>,
        ranks: &'a MpiLaunch,
        shim: &'a [String],
        children: &'a Children,
    ) -> Option<Answer<'a, Command>> {
        Some(Box::pin(mpi::command(
            self.site(),
            launch,
            group,
            ranks,
            shim,
            children,
        )))
    }

    fn check(&self, launch: &Launch) -> Result<(), Error> {
        for GroupLaunch { spec, mode, .. } in launch.groups() {
            if let Some(warning) =
                placement::check_placement(spec, mode, &launch.env, std::process::id())?
            {
                rankrun_sys::report(warning);
            }
            if !matches!(mode, LaunchMode::Allocated { .. }) {
                continue;
            }
            if spec.launcher == Launcher::Mpi {
                self.site()
                    .check_steps_can_overlap()
                    .map_err(|why| Error::Usage(format!("for an MPI job, {why}")))?;
            }
            if self.site().resources.is_none() {
                rankrun_sys::report(
                    "warning: scontrol does not say which GPUs the job has, so the ranks may not get all of them",
                );
            }
        }
        Ok(())
    }

    fn runs_container(&self, launch: &Launch, group: GroupLaunch) -> bool {
        group
            .spec
            .container
            .as_ref()
            .is_some_and(|container| pyxis::can_run(&container.image, &launch.env))
    }

    fn prepare(&self, launch: &mut Launch) -> Result<(), Error> {
        for (group, mode) in launch.job.groups.iter().zip(&launch.modes) {
            if let Some((container, prepared)) = pyxis::container_of(group, &launch.state) {
                crate::container::host_python::keep_out(&mut launch.env, container, prepared);
                pyxis::srun_options(group, &launch.state)?;
                pyxis::prepare_nodes(
                    &prepared.outputs,
                    self.site(),
                    &names_of(mode),
                    &mut launch.env,
                )?;
            }
        }
        own_step::move_to_own_step(launch, || self.site());
        Ok(())
    }

    fn job(&self) -> Option<ScheduledJob> {
        self.job.as_ref().map(|job| ScheduledJob {
            scheduler: "Slurm",
            id: job.id.clone(),
            requeues: job.requeues,
            replaces_launchers: false,
        })
    }

    fn node_list(&self) -> Option<String> {
        self.env
            .get("SLURM_JOB_NODELIST")
            .filter(|list| !list.is_empty())
            .cloned()
    }

    fn holds(&self, mode: &LaunchMode) -> bool {
        placement::runs_in_allocation(mode, &self.env)
    }

    fn known_gpus(&self) -> Option<BTreeMap<String, u32>> {
        Some(self.site.get()?.resources.clone()?.gpus)
    }

    fn open_ports(&self) -> Option<PortRange> {
        self.site.get()?.srun_ports
    }

    fn status<'a>(
        &'a self,
        children: &'a Children,
        timeout: Duration,
        is_first: bool,
    ) -> Answer<'a, Option<AllocationStatus>> {
        Box::pin(async move {
            let job = self.job.as_ref()?;
            let status = job
                .status(children, timeout)
                .await
                .or_else(|| job.status_at_start().filter(|_| is_first))?;
            Some(AllocationStatus {
                seconds_queued: status.seconds_queued(),
                span: status.span(),
                gpus: status.resources.map(|resources| resources.gpus),
            })
        })
    }

    fn span(&self) -> Option<(i64, i64)> {
        let job = self.job.as_ref()?;
        job.status_blocking(QUERY_TIMEOUT)
            .or_else(|| job.status_at_start())?
            .span()
    }

    fn stop_reason<'a>(&'a self, children: &'a Children) -> Answer<'a, Option<Cause>> {
        Box::pin(async { self.job.as_ref()?.stop_cause(children).await })
    }

    fn drained_nodes<'a>(&'a self, children: &'a Children) -> Answer<'a, Vec<String>> {
        Box::pin(async {
            match self.job.as_ref().zip(self.node_list()) {
                Some((job, nodes)) => job.drained_among(children, &nodes).await,
                None => Vec::new(),
            }
        })
    }

    fn requeue<'a>(
        &'a self,
        children: &'a Children,
        bad_hosts: &'a [String],
    ) -> Answer<'a, Result<(), Error>> {
        Box::pin(async {
            match &self.job {
                Some(job) => job.requeue(children, bad_hosts).await,
                None => Ok(()),
            }
        })
    }

    fn diagnostics(&self) -> Vec<(&'static str, Vec<String>)> {
        let words = |line: &str| line.split(' ').map(String::from).collect();
        let job = self.job.as_ref().map(|job| {
            (
                "slurm-job.txt",
                words(&format!("scontrol --details show job {}", job.exact_id)),
            )
        });
        [("slurm-config.txt", words("scontrol show config"))]
            .into_iter()
            .chain(job)
            .collect()
    }
}
