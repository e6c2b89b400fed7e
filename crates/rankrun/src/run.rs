//! Runs a job from this process.

use crate::snapshot;
use anyhow::{Context, Result, bail};
use rankrun_coordinator::View;
use rankrun_model::hardware::Vendor;
use rankrun_model::spec::JobSpec;
use rankrun_model::{AllocationInfo, Environment, RunState};
use rankrun_plan::LaunchMode;
use rankrun_scheduler::container::{self, Entry};
use rankrun_scheduler::{GroupLaunch, Launch};
use rankrun_sys::{Ignore, process};
use serde::{Deserialize, Serialize};
use std::convert::Infallible;
use std::io::Write;
use std::path::PathBuf;

/// A job on its way from one of rankrun's processes to another. It is never stored.
#[derive(Serialize, Deserialize)]
pub struct Handed {
    pub job: JobSpec,
    pub state: RunState,
}

/// Finds the job's allocation, and decides how each group is launched.
pub fn decide(job: JobSpec, state: RunState, env: Environment) -> Result<Launch> {
    let mut launch = Launch::new(job, state, env)?;
    if launch.state.allocation.is_none()
        && let Some(scheduled) = launch.allocation.job()
    {
        let mut fields = launch.job.groups.iter().flat_map(|group| group.fields());
        let span = fields
            .any(|field| field.starts_with("minutes_"))
            .then(|| launch.allocation.span());
        launch.state.allocation = Some(AllocationInfo {
            job_id: scheduled.id,
            span: span.flatten(),
        });
    }
    Ok(launch)
}

/// Runs the job and exits with its status. Call it before any thread exists.
pub fn run(job: JobSpec, state: RunState, env: Environment, view: View) -> Result<Infallible> {
    let mut launch = decide(job, state, env)?;
    if let Some(nodes) = launch.assumed_nodes {
        bail!(
            "the roles need {nodes} nodes, and nothing says where they are; use `rankrun submit` or --hosts"
        );
    }
    for GroupLaunch { spec, mode, .. } in launch.groups() {
        if let Some(nodes) = mode.nodes_lacking(spec) {
            bail!(
                "the job needs {nodes} nodes, and nothing says where they are; use `rankrun submit`, --hosts, \
                 rendezvous.address with rendezvous.node_rank, or --nnodes 1"
            );
        } else if spec.restart.spares > 0 && !mode.takes_spares() {
            bail!(
                "spares need an allocation, a host list or a c10d rendezvous; here, give --spares 0"
            );
        }
    }
    let allocation = launch.allocation.clone();
    let is_own = |mode: &LaunchMode| {
        matches!(mode, LaunchMode::Local | LaunchMode::Ssh { .. }) && !allocation.holds(mode)
    };
    if launch.state.is_detached && !launch.modes.iter().all(is_own) {
        bail!(
            "--detach is for jobs on this machine or over ssh\n  hint: under a scheduler, use `rankrun submit`"
        );
    }
    allocation.check(&launch)?;
    snapshot::take(&launch.job, &mut launch.state, &launch.env)?;
    let runs = rankrun_rundir::root(&launch.env).and_then(|root| std::path::absolute(root).ok());
    container::prepare(&mut launch, runs)?;
    // A launcher that has entered its container was detached before that.
    if launch.state.is_detached
        && !launch
            .state
            .containers
            .values()
            .any(|container| container.entered)
    {
        process::detach::detach().context("cannot detach")?;
    }
    // A launcher that is an agent too starts again inside the container.
    let mut state = launch.state.clone();
    if let Some(entry) = launch
        .hosted_group()
        .and_then(|group| Entry::take(group.spec, &mut state))
    {
        let handed = serde_json::to_vec(&Handed {
            job: launch.job.clone(),
            state,
        })?;
        return Ok(entry.enter_with(&launch.env, "run-handed", &handed)?);
    }
    allocation.prepare(&mut launch)?;
    rankrun_coordinator::launch(launch, view, None)
}

/// `rankrun run-handed PATH`.
pub fn run_handed(path: &str, env: Environment, view: View) -> Result<Infallible> {
    let json = process::inherited::take_over(path).context("cannot take the job over")?;
    let Handed { job, state } = serde_json::from_str(&json)?;
    run(job, state, env, view)
}

/// `rankrun prepare-node FOLDER...`: readies this node for a container that Pyxis starts.
pub fn prepare_node(folders: &[PathBuf], env: &Environment) -> Result<()> {
    container::create_folders(folders)?;
    let hardware =
        rankrun_agent::hardware::describe(&Default::default(), env).ignore("looking for GPUs");
    if hardware.is_some_and(|hardware| hardware.gpus.iter().any(|gpu| gpu.vendor == Vendor::Nvidia))
    {
        crate::views::stdout()
            .write_all(format!("{}\n", rankrun_scheduler::slurm::HAS_NVIDIA_GPUS).as_bytes())?;
    }
    Ok(())
}
