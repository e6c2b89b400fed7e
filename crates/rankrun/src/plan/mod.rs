//! A launch as a value, for `rankrun plan`. Nothing is run or changed.

pub mod preview;
pub mod variables;

use rankrun_agent::steps::count_procs;
use rankrun_model::spec::{GroupSpec, Host, JobDraft, JobSpec, NodeCount, ProcCount};
use rankrun_model::{
    AllocationInfo, Cause, Environment, Kind, RunState, Stage, Summary, TakenSnapshot,
};
use rankrun_plan::roles::nodes_needed;
use rankrun_plan::{JobStep, LaunchMode, job_steps};
use rankrun_scheduler::Launch;

#[derive(serde::Serialize)]
pub struct PlannedStep {
    pub stage: &'static str,
    pub step: String,
}

pub fn steps(job: &JobSpec, group: &GroupSpec) -> Vec<PlannedStep> {
    let after = |outcome| Stage::After {
        outcome: Box::new(outcome),
    };
    let always = job_steps(group, &after(Summary::success()));
    let mut on_failure = job_steps(
        group,
        &after(Summary::failure(Cause::new(Kind::Unknown, ""))),
    );
    on_failure.truncate(on_failure.len() - always.len());
    let stages = [
        ("setup", job_steps(group, &Stage::Setup)),
        (
            "once",
            job_steps(
                group,
                &Stage::Once {
                    is_continued: false,
                },
            ),
        ),
        ("before", job_steps(group, &preview::first_attempt())),
        ("on_failure", on_failure),
        ("after", always),
    ];
    let snapshot = job
        .snapshot
        .iter()
        .map(|copy| format!("copy {} into {}", job.workdir.display(), copy.to.display()));
    let container = group
        .container
        .iter()
        .map(|container| format!("enter the container {}", container.image));
    let mut steps: Vec<_> = snapshot
        .chain(container)
        .map(|step| PlannedStep {
            stage: "start",
            step,
        })
        .collect();
    for (stage, of_stage) in stages {
        let shown = of_stage.iter().filter(|step| !step.is_housekeeping());
        steps.extend(
            shown
                .map(JobStep::to_string)
                .map(|step| PlannedStep { stage, step }),
        );
    }
    steps
}

/// The launch that the job would have. A group that finds its nodes is planned for its cluster, of
/// which this machine may be no part.
pub fn assumed_launch(
    draft: &JobDraft,
    state: RunState,
    env: Environment,
) -> anyhow::Result<Launch> {
    let mut launch = crate::run::decide(draft.finish(), state, env)?;
    if launch.job.has_roles() {
        assume_for_roles(&mut launch)?;
    }
    let Launch {
        job,
        state,
        env,
        modes,
        ..
    } = &mut launch;
    let assumed = rankrun_scheduler::scheduler_for(job, env).assume(job);
    for (group, mode) in job
        .groups
        .iter_mut()
        .zip(modes)
        .filter(|(group, _)| group.behaviour.finds_nodes && group.role.is_none())
    {
        let is_open = group.nodes == NodeCount::All
            && *mode == LaunchMode::Local
            && state.allocation.is_none();
        let asked = assumed
            .nodes
            .filter(|count| is_open && (2..=NodeCount::MOST).contains(count));
        if let Some(count) = mode.nodes_lacking(group).or(asked) {
            *mode = LaunchMode::assumed(count);
            state.allocation = Some(assumed_job(assumed.seconds));
        }
        assume_gpus(group, &job.hosts, assumed.gpus_per_node, env);
    }
    if let Some(copy) = &job.snapshot {
        state.snapshot.get_or_insert(TakenSnapshot {
            dir: copy.to.join(&job.name),
            commit: None,
            modified: false,
        });
    }
    Ok(launch)
}

fn assumed_job(seconds: Option<i64>) -> AllocationInfo {
    let now = jiff::Timestamp::now().as_second();
    AllocationInfo {
        job_id: "<job id>".into(),
        span: seconds.map(|length| (now, now + length)),
    }
}

/// Gives the roles the nodes and the GPUs that the job's options ask for, and refuses what does not fit them.
pub fn assume_for_roles(launch: &mut Launch) -> anyhow::Result<()> {
    let assumed = rankrun_scheduler::scheduler_for(&launch.job, &launch.env).assume(&launch.job);
    let has_nodes = launch.state.allocation.is_some() || !launch.job.hosts.is_empty();
    if !has_nodes
        && (launch.assumed_nodes.is_some()
            || !launch.job.slurm.is_empty()
            || launch.job.has_kubernetes())
    {
        launch.assume_nodes(assumed.nodes.unwrap_or(nodes_needed(&launch.job.groups).0))?;
        launch.state.allocation = Some(assumed_job(assumed.seconds));
    }
    let (is_here, mut has_guessed) = (
        launch.modes.iter().all(|mode| *mode == LaunchMode::Local),
        false,
    );
    for (group, on_nodes) in launch.job.groups.iter().zip(&mut launch.gpu_claims) {
        let described = group.bind.machine != Default::default();
        let found = count_procs(ProcCount::Gpu, &group.bind.machine, &launch.env).ok();
        let known = if described {
            found
        } else {
            assumed.gpus_per_node.or(found.filter(|_| is_here))
        };
        for claims in on_nodes {
            let counts_gpus = group.procs_per_node == Some(ProcCount::Gpu);
            let guess = claims.fewest(counts_gpus);
            has_guessed |= known.is_none() && guess > 0;
            claims.assumed = Some(known.unwrap_or(guess));
            claims.own(known.unwrap_or(guess))?;
        }
    }
    if has_guessed {
        rankrun_sys::report(
            "warning: the nodes' GPUs are not known here, so each is taken to have as many as its roles need",
        );
    }
    Ok(())
}

/// Gives a group that counts its ranks by GPUs a number, if this machine has none.
fn assume_gpus(group: &mut GroupSpec, hosts: &[Host], asked: Option<u32>, env: &Environment) {
    let Ok(wanted) = rankrun_plan::activation::rank_count(group, None, env) else {
        return;
    };
    let by_gpu = matches!(wanted, Some(ProcCount::Gpu | ProcCount::Auto))
        || wanted.is_none() && hosts.iter().all(|host| host.slots.is_none());
    let needs_number = by_gpu
        && group.procs_variable.is_none()
        && (asked.is_some() || wanted == Some(ProcCount::Gpu));
    if needs_number && count_procs(ProcCount::Gpu, &group.bind.machine, env).is_err() {
        group.procs_per_node = Some(ProcCount::Number(asked.unwrap_or(1)));
        if asked.is_none() {
            rankrun_sys::report(
                "warning: there is no GPU here, so this plan takes 1 for each node; --nproc-per-node gives another number",
            );
        }
    }
}
