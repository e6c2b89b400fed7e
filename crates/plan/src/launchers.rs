//! What each launcher's programs expect, beside or in the place of torchrun's variables.

use crate::Node;
use crate::draft::Draft;
use rankrun_model::LocalRank;
use rankrun_model::spec::{Launcher, Program};
use std::ffi::OsString;
use std::path::Path;

pub fn set_variables(node: &Node, plan: &mut Draft) {
    let assignment = node.assignment;
    let (place, nodes) = (assignment.place, assignment.nodes);
    let (address, port) = (&assignment.main_address, assignment.port_text());
    let origin = "the launcher";
    let mut set_all = |variables: &[(&str, &dyn std::fmt::Display)]| {
        for (name, value) in variables {
            plan.set(name, value, origin);
        }
    };
    match node.group.launcher {
        Launcher::Torch | Launcher::Mpi => {}
        Launcher::Accelerate(_) => set_all(&[
            ("ACCELERATE_MACHINE_RANK", &place.node_rank),
            ("ACCELERATE_MAIN_PROCESS_IP", address),
            ("ACCELERATE_NUM_MACHINES", &nodes),
            ("ACCELERATE_NUM_PROCESSES", &assignment.world_size),
        ]),
        Launcher::Deepspeed { .. } => set_all(&[
            ("CROSS_RANK", &place.node_rank),
            ("CROSS_SIZE", &nodes),
            ("LOCAL_SIZE", &place.procs),
        ]),
        Launcher::PerNode => {
            let procs = node.facts.prepared.procs_inside;
            set_all(&[
                ("MASTER_ADDR", address),
                ("MASTER_PORT", &port),
                ("NODE_RANK", &place.node_rank),
                ("NNODES", &nodes),
                ("NPROC_PER_NODE", &procs),
                ("PET_MASTER_ADDR", address),
                ("PET_MASTER_PORT", &port),
                ("PET_NODE_RANK", &place.node_rank),
                ("PET_NNODES", &nodes),
                ("PET_NPROC_PER_NODE", &procs),
            ]);
        }
        Launcher::Jax => set_for_jax(node, plan),
        Launcher::Ray(_) => hide_mpi(node, plan),
    }
}

/// With these, a library in one of Ray's workers takes itself for a task of the scheduler's step.
fn hide_mpi(node: &Node, plan: &mut Draft) {
    const OF_MPI: [&str; 7] = [
        "PMI_*",
        "PMIX_*",
        "MPI_*",
        "OMPI_*",
        "I_MPI_*",
        "SLURM_MPI_*",
        "SLURM_PMI*",
    ];
    for name in node
        .facts
        .env
        .keys()
        .filter(|name| rankrun_text::matches_any(&OF_MPI, name))
    {
        plan.put(
            name,
            None::<&str>,
            "the launcher: Ray must not see MPI's variables",
        );
    }
}

fn set_for_jax(node: &Node, plan: &mut Draft) {
    const ORIGIN: &str = "the launcher: JAX reads its rank from Slurm's variables";
    let (assignment, env) = (node.assignment, &node.facts.env);
    let (address, port) = (assignment.main_address.to_string(), assignment.port_text());
    let endpoint = if address.contains(':') {
        format!("[{address}]:{port}")
    } else {
        format!("{address}:{port}")
    };
    plan.set("JAX_COORDINATOR_ADDRESS", endpoint, "the launcher");
    plan.set("SLURM_NTASKS", assignment.world_size, ORIGIN);
    plan.set("SLURM_PROCID", plan.rank, ORIGIN);
    plan.set("SLURM_LOCALID", plan.local_rank, ORIGIN);
    for (name, value) in [("SLURM_JOB_ID", "0"), ("SLURM_STEP_NODELIST", &address)] {
        if !env.contains_key(name) {
            plan.set(name, value, ORIGIN);
        }
    }
    // Left to itself, JAX would give each process the one GPU of its local rank.
    let share = node.facts.prepared.gpus / assignment.place.procs.max(1);
    let devices = match plan.get("CUDA_VISIBLE_DEVICES").flatten() {
        Some(list) => 0..list.split(',').count() as u32,
        None => plan.local_rank.0 * share..(plan.local_rank.0 + 1) * share,
    };
    if !devices.is_empty() && !env.contains_key("JAX_LOCAL_DEVICE_IDS") {
        let ids: Vec<_> = devices.map(|id| id.to_string()).collect();
        plan.set("JAX_LOCAL_DEVICE_IDS", ids.join(","), "the launcher");
    }
}

/// DeepSpeed's launcher puts `--local_rank` first among the script's arguments.
pub fn add_arguments(node: &Node, local: LocalRank, words: &mut Vec<OsString>) {
    if node.group.launcher
        != (Launcher::Deepspeed {
            local_rank_arg: true,
        })
    {
        return;
    }
    let is_python = |word: &OsString| {
        Path::new(word)
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
    };
    let python = words.iter().position(is_python);
    let mut script = match python.filter(|_| node.group.command.program == Program::Executable) {
        Some(python) => python + 1,
        None => 0,
    };
    while script > 0
        && words
            .get(script)
            .is_some_and(|word| word.as_encoded_bytes().starts_with(b"-"))
    {
        script += 1 + usize::from(matches!(words[script].to_str(), Some("-W" | "-X")));
    }
    words.insert(
        (script + 1).min(words.len()),
        format!("--local_rank={local}").into(),
    );
}
