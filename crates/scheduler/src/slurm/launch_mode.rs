//! Decides whether a group takes the nodes of the allocation, or of the step that it was started in.

use crate::error::Error;
use crate::launch::Launch;
use rankrun_model::spec::{Backend, GroupSpec, Host, Launcher, NodeCount};
use rankrun_plan::launch_mode::{Caller, is_one_node, join_settings, take_nodes};
use rankrun_plan::{JoinSettings, LaunchMode, LaunchModeError, RankRequest};
use rankrun_text::{self as text, hostlist};

pub fn launch_mode(launch: &Launch, group: &GroupSpec) -> Result<Option<LaunchMode>, Error> {
    let (caller, rendezvous) = (Caller(&launch.env), &group.rendezvous);
    let own_node = caller.text("SLURMD_NODENAME");
    // A shell from `--pty` is a step too, but it is not one of several copies of this command.
    let tasks = caller
        .number("SLURM_STEP_NUM_TASKS")?
        .filter(|_| caller.text("SLURM_PTY_PORT").is_none());
    let takes_allocation = group.behaviour.finds_nodes && tasks.is_none();
    let is_told = rendezvous.address.is_some()
        || rendezvous.backend == Backend::C10d
        || rendezvous.node_rank.is_some();
    let keeps_its_nodes = is_one_node(group) || group.nodes != NodeCount::All && is_told;
    if keeps_its_nodes && !takes_allocation || rendezvous.world_size.is_some() {
        return Ok(None);
    }
    let Some(mut nodes) = caller.read("SLURM_JOB_NODELIST", hostlist::expand)? else {
        return Ok(None);
    };
    if tasks > Some(1) {
        return under_srun(group, &caller).map(Some);
    }
    nodes.retain(|node| launch.may_use(node));
    if let Some(own) = own_node.filter(|own| is_one_node(group) && launch.may_use(own)) {
        nodes = vec![own.into()];
    }
    let (nodes, size) = take_nodes(group, nodes, "the allocation")?;
    let needs_step =
        group.launcher == Launcher::Mpi || !group.srun.is_empty() || group.container.is_some();
    if !needs_step && own_node.is_some_and(|own| nodes == [own]) {
        return Ok(Some(LaunchMode::Local));
    }
    let nodes = nodes
        .into_iter()
        .map(|name| Host { name, slots: None })
        .collect();
    Ok(Some(LaunchMode::Allocated { nodes, size }))
}

/// `srun rankrun …` with no address: the step says who and where the others are.
fn under_srun(group: &GroupSpec, caller: &Caller) -> Result<LaunchMode, Error> {
    let nodes = caller
        .read("SLURM_STEP_NODELIST", hostlist::expand)?
        .unwrap_or_default();
    let tasks = caller.number("SLURM_STEP_NUM_TASKS")?.unwrap_or(0);
    if tasks as usize != nodes.len() {
        return Err(Error::Usage(format!(
            "srun started rankrun {tasks} times on {}; use srun --ntasks-per-node=1, or leave srun out",
            text::counted(nodes.len(), "node")
        )));
    }
    let (nodes, size) = take_nodes(group, nodes, "the srun step")?;
    if nodes.len() != tasks as usize {
        return Err(LaunchModeError::SurplusLaunchers {
            size,
            provider: "the srun step",
            offered: tasks,
        }
        .into());
    }
    let (job_id, step) = (
        caller.number("SLURM_JOB_ID")?.unwrap_or(0),
        caller.number("SLURM_STEP_ID")?.unwrap_or(0),
    );
    let claim = RankRequest::NodeRank(caller.number("SLURM_NODEID")?.unwrap_or(0));
    Ok(LaunchMode::Join(JoinSettings {
        address: group
            .rendezvous
            .address
            .clone()
            .map_or_else(|| nodes[0].parse(), Ok)?,
        ports: step_ports(job_id, step),
        job_key: format!("slurm-{job_id}.{step}"),
        store_at_endpoint: false,
        named_nodes: nodes,
        is_in_step: true,
        ..join_settings(&group.rendezvous, 0, claim, size)
    }))
}

/// Ports that every task of a step can work out alone: even ones, below the ephemeral range.
fn step_ports(job_id: u32, step: u32) -> Vec<u16> {
    let start = u64::from(job_id) * 31 + u64::from(step) * 7;
    (0..8)
        .map(|nth| 20_000 + 2 * ((start + nth * 211) % 1700) as u16)
        .collect()
}
