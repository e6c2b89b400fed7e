//! The mistakes that show only once a job has all its flags.

use rankrun_model::Environment;
use rankrun_model::spec::{GroupSpec, JobDraft, Launcher, ProcCount, Program};
use rankrun_text as text;
use std::path::PathBuf;

/// With those that reading the job has found.
pub fn warnings(draft: &JobDraft, env: &Environment) -> Vec<String> {
    let mut warnings = draft.warnings.clone();
    if draft
        .groups()
        .iter()
        .any(|group| group.checkpoints.is_none() && group.fields().contains(&"checkpoint"))
    {
        warnings.push("{checkpoint} stays as it is, since the job has no `checkpoints` key".into());
    }
    warnings.extend(idle_gpus(draft, env));
    warnings
}

fn idle_gpus(draft: &JobDraft, env: &Environment) -> Option<String> {
    let job = draft.finish();
    let group: &GroupSpec = job
        .groups
        .first()
        .filter(|group| (!job.slurm.is_empty() || job.has_kubernetes()) && group.role.is_none())?;
    // One process of these launchers drives all of a node's GPUs.
    let gpus = rankrun_scheduler::scheduler_for(&job, env)
        .assume(&job)
        .gpus_per_node
        .filter(|_| !matches!(group.launcher, Launcher::Jax | Launcher::PerNode))?;
    let ranks = match group.procs_per_node {
        Some(ProcCount::Number(count)) => count,
        None if group.procs_variable.is_none() => group.behaviour.default_procs?,
        _ => return None,
    };
    let place = draft
        .procs_place
        .as_ref()
        .map(|place| format!("{place}: "))
        .unwrap_or_default();
    let fix = if job.file.is_some() {
        "`procs_per_node: gpu`"
    } else {
        "--nproc-per-node gpu"
    };
    (ranks < gpus).then(|| format!("{place}the job asks for {gpus} GPUs on each node, but starts only {} there; write {fix}, or ask for fewer", text::counted(ranks, "rank")))
}

/// Refuses roles that do not fit the nodes and GPUs that the job would get.
pub fn roles_fit(draft: &JobDraft, env: &Environment) -> anyhow::Result<()> {
    if draft.roles.is_empty() {
        return Ok(());
    }
    // A job that is submitted from within an allocation gets one of its own.
    let mut launch =
        rankrun_scheduler::Launch::unplaced(draft.finish(), Default::default(), env.clone());
    let (least, listed) = (
        rankrun_plan::roles::nodes_needed(&launch.job.groups).0,
        launch.job.hosts.len() as u32,
    );
    let assumed = rankrun_scheduler::scheduler_for(&launch.job, env).assume(&launch.job);
    launch.assume_nodes(
        assumed
            .nodes
            .or(Some(listed).filter(|count| *count > 0))
            .unwrap_or(least),
    )?;
    for (claims, gpus) in launch
        .gpu_claims
        .iter()
        .flatten()
        .zip(assumed.gpus_per_node.into_iter().cycle())
    {
        claims.own(gpus)?;
    }
    Ok(())
}

/// The script of a torchrun command, if it is not there.
pub fn missing_script(draft: &JobDraft) -> Option<PathBuf> {
    let JobDraft { job, group, .. } = draft;
    let word = group
        .command
        .words
        .first()
        .filter(|word| word.fields().next().is_none())?;
    let may_appear = !job.hosts.is_empty()
        || group.container.is_some()
        || group.kubernetes.is_some()
        || !group.hooks.once.is_empty()
        || !group.hooks.before.is_empty();
    let path = job.workdir.join(text::to_path(&word.to_string()));
    (job.file.is_none()
        && group.command.program == Program::Script
        && !may_appear
        && !path.exists())
    .then_some(path)
}
