//! The variables that rankrun gives a rank.

use crate::PlanError;
use crate::draft::Draft;
use crate::{Node, env_rules, launchers};
use rankrun_model::StoreOwner;

use rankrun_text::{from_os, to_path};

/// Later layers win.
pub fn set_all(node: &Node, plan: &mut Draft) -> Result<(), PlanError> {
    let prepared = &node.facts.prepared;
    let is_rank = !node.group.launcher.is_per_node();

    if node.group.behaviour.sets_shell_variables
        && node
            .facts
            .env
            .get("PWD")
            .is_some_and(|old| to_path(old) != plan.cwd)
    {
        plan.set("PWD", from_os(&node.facts.cwd), "the working directory");
    }
    for setting in env_rules::late_settings(node.group) {
        let value = node.fill(&setting.value, plan);
        plan.set(&setting.name, value, setting.source.origin());
    }
    if is_rank {
        set_rank_variables(node, plan);
    }
    for (name, value) in node.scope().role_variables() {
        plan.set(&name, value, "the role");
    }
    if node.group.checkpoints.is_some() {
        let path = prepared.checkpoint.as_deref().unwrap_or("{checkpoint}");
        plan.put(
            "RANKRUN_CHECKPOINT",
            Some(path).filter(|path| !path.is_empty()),
            "checkpoints",
        );
    }
    set_defaults(node, plan);
    if node.group.torch.virtual_local_rank {
        show_one_gpu(node, plan)?;
    }
    crate::hardware::bind_rank(node, plan);
    if node.in_agent_step && is_rank {
        correct_slurm_task(node, plan);
    }
    launchers::set_variables(node, plan);
    for rule in &node.group.env {
        let current = node.variable(&rule.name, plan);
        let fill = |template: &_| Some(node.fill(template, plan));
        let value = env_rules::outcome(rule, current, node.facts, fill).flatten();
        // A default that gave way has changed nothing.
        if rule.default.is_none() || value.as_deref() != current {
            plan.put(&rule.name, value, "env");
        }
    }
    for (name, change) in &prepared.exported.0 {
        plan.put(name, change.value.as_ref(), &change.origin);
    }
    crate::hardware::narrow_lists(node, plan);
    Ok(())
}

/// torchrun's variables, which win over inherited ones.
fn set_rank_variables(node: &Node, plan: &mut Draft) {
    let Node {
        group,
        run,
        assignment,
        ..
    } = node;
    let (rank, local) = (plan.rank, plan.local_rank);
    let error_file = node
        .attempt_dir()
        .map(|dir| from_os(dir.join(format!("{local}/error.json"))));
    let agent_store = if assignment.store == StoreOwner::Agent {
        "True"
    } else {
        "False"
    };
    let run_id = if group.role.is_some() {
        &run.id
    } else {
        &run.uuid
    };
    let variables: [(&str, &dyn std::fmt::Display); 17] = [
        ("RANK", &rank),
        ("WORLD_SIZE", &assignment.world_size),
        ("LOCAL_RANK", &local),
        ("LOCAL_WORLD_SIZE", &assignment.place.procs),
        ("GROUP_RANK", &assignment.place.node_rank),
        ("GROUP_WORLD_SIZE", &assignment.nodes),
        ("ROLE_RANK", &rank),
        ("ROLE_WORLD_SIZE", &assignment.world_size),
        ("ROLE_NAME", &group.torch.role),
        ("MASTER_ADDR", &assignment.main_address),
        ("MASTER_PORT", &assignment.port_text()),
        ("TORCHELASTIC_RESTART_COUNT", &assignment.restarts),
        ("TORCHELASTIC_MAX_RESTARTS", &group.restart.max),
        (
            "TORCHELASTIC_RUN_ID",
            &group.rendezvous.id.as_deref().unwrap_or(run_id.as_str()),
        ),
        ("TORCHELASTIC_USE_AGENT_STORE", &agent_store),
        ("TORCHELASTIC_ERROR_FILE", &error_file.unwrap_or_default()),
        (
            "TORCHELASTIC_SIGNALS_TO_HANDLE",
            &group.torch.signals_to_handle,
        ),
    ];
    for (name, value) in variables {
        plan.set(name, value, "rank variable");
    }
}

/// Variables that give way to the user's own.
fn set_defaults(node: &Node, plan: &mut Draft) {
    let Node {
        group,
        facts,
        assignment,
        ..
    } = node;
    let mut default = |name: &str, value: &str, origin: &str| {
        let is_ruled = group.env.iter().any(|rule| rule.name == name);
        if !facts.env.contains_key(name) && !is_ruled {
            plan.set(name, value, origin);
        }
    };
    default("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", "torchrun's default");
    if assignment.place.procs > 1 {
        default("OMP_NUM_THREADS", "1", "torchrun's default");
    }
    if let Some(interface) = &group.network.interface {
        default("NCCL_SOCKET_IFNAME", interface, "the named interface");
    }
    // NCCL takes a prefix of names too; Gloo does not.
    if let Some(interface) = facts.main_interface(group) {
        default("GLOO_SOCKET_IFNAME", interface, "the named interface");
    } else if facts.name_is_local_only
        && let Some(own) = assignment.own_address.filter(|own| !own.is_loopback())
        && let Some(interface) = facts
            .interfaces
            .iter()
            .find(|interface| interface.address == own)
    {
        // Gloo would offer its peers whatever the host's name resolves to.
        default(
            "GLOO_SOCKET_IFNAME",
            &interface.name,
            "the host's name resolves to loopback",
        );
    }
}

fn show_one_gpu(node: &Node, plan: &mut Draft) -> Result<(), PlanError> {
    const ORIGIN: &str = "--virtual-local-rank";
    let env = &node.facts.env;
    let hip = env
        .get("HIP_VISIBLE_DEVICES")
        .filter(|list| !list.is_empty());
    let name = if hip.is_some() {
        "HIP_VISIBLE_DEVICES"
    } else {
        "CUDA_VISIBLE_DEVICES"
    };
    let local = plan.local_rank;
    let device = match env.get(name) {
        Some(list) => list
            .split(',')
            .nth(local.0 as usize)
            .map(|device| device.trim().to_owned())
            .ok_or_else(|| PlanError::NoGpuForRank {
                local,
                variable: name,
                list: list.clone(),
            })?,
        None => local.to_string(),
    };
    plan.set("LOCAL_RANK", 0, ORIGIN);
    plan.set("CUDA_VISIBLE_DEVICES", &device, ORIGIN);
    plan.set(name, &device, ORIGIN);
    Ok(())
}

/// Lightning, JAX and others take the Slurm task for the rank.
fn correct_slurm_task(node: &Node, plan: &mut Draft) {
    let assignment = node.assignment;
    for (name, value) in [
        ("SLURM_PROCID", plan.rank.0),
        ("SLURM_LOCALID", plan.local_rank.0),
        ("SLURM_NODEID", assignment.place.node_rank.0),
        ("SLURM_NTASKS", assignment.world_size),
        ("SLURM_NPROCS", assignment.world_size),
        ("SLURM_NTASKS_PER_NODE", assignment.place.procs),
        ("SLURM_NNODES", assignment.nodes),
    ] {
        plan.set(name, value, "the rank as a Slurm task");
    }
}
