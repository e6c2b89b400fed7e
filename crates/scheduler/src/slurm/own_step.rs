//! Moves a launcher out of its batch script and into a step of its own.
//!
//! Slurm signals only the first process of each step, and kills the rest of the batch step as soon
//! as the script's shell has died. `scancel --signal` passes over the batch step altogether. In a
//! step of its own the launcher gets every signal, and all of `KillWait`. The process that the
//! script started stays behind, to pass on signals and the exit status.

use super::placement::is_in_batch_script;
use super::site::Site;
use super::srun::{one_task_on_each, srun};
use crate::launch::Launch;
use rankrun_model::RunState;
use rankrun_model::spec::JobSpec;
use std::io;

use rankrun_model::Environment;

use rankrun_plan::LaunchMode;
use rankrun_sys::command;
use rankrun_sys::process::{self, handover};
use rankrun_text as text;
use serde::{Deserialize, Serialize};
use std::convert::Infallible;

/// These only start a program. Others, such as profilers and container runtimes, act on all that
/// is below them, which ranks in another step would not be.
const PLAIN_PARENTS: &[&str] = &[
    "bash",
    "busybox",
    "csh",
    "dash",
    "fish",
    "ksh*",
    "make",
    "mamba",
    "micromamba",
    "pixi",
    "python*",
    "rankrun",
    "sh",
    "tcsh",
    "timeout",
    "uv",
    "zsh*",
];

#[derive(Serialize, Deserialize)]
pub struct Moved {
    pub job: JobSpec,
    pub state: RunState,
    pub env: Environment,
    pub site: Site,
}

/// The programs between this process and the batch script's, that one included. `None` outside one.
fn parents_in_script(env: &Environment) -> Option<Vec<String>> {
    let script = env.get("SLURM_TASK_PID")?.parse().ok()?;
    process::programs_up_to(script).filter(|_| is_in_batch_script(env))
}

fn why_ranks_cannot_move(site: &Site, parents: &[String]) -> Option<String> {
    if let Some(parent) = parents
        .iter()
        .find(|name| !text::matches_any(PLAIN_PARENTS, name))
    {
        Some(format!("it was started by {parent}"))
    } else if process::has_memory_policy() {
        Some("it was started with a NUMA memory policy".into())
    } else {
        site.resources
            .is_none()
            .then(|| "scontrol does not say which GPUs the job has".into())
    }
}

fn move_launcher(launch: &Launch, site: &Site, parents: &[String]) -> io::Result<Infallible> {
    let Launch {
        job, state, env, ..
    } = launch;
    site.check_steps_can_overlap().map_err(io::Error::other)?;
    let node = [env.get("SLURMD_NODENAME").cloned().unwrap_or_default()];
    let mut options = one_task_on_each(&node, env);
    options.push("--input=none".into());
    if !launch.modes.contains(&LaunchMode::Local) {
        options.push("--gres=none".into());
    } else if let Some(why) = why_ranks_cannot_move(site, parents) {
        return Err(io::Error::other(why));
    }
    let offer = handover::Offer::new()?;
    let words = [
        std::env::current_exe()?,
        "own-step".into(),
        offer.name().into(),
    ];
    let (mut srun, said) = (
        srun(site, &node, &options, &words, env),
        command::memory_file()?,
    );
    srun.stdout(said.try_clone()?).stderr(said.try_clone()?);
    let moved = Moved {
        job: job.clone(),
        state: state.clone(),
        env: env.clone(),
        site: site.clone(),
    };
    let Err(error) = offer.hand_over(srun, &moved, &job.stop_signals());
    // What the step prints after a refusal only follows from it.
    if error.kind() == io::ErrorKind::Unsupported {
        return Err(error);
    }
    Err(command::text_of(&said)?
        .lines()
        .last()
        .map_or(error, io::Error::other))
}

/// Returns only if the launcher stays in this process. Call it before any thread exists.
pub fn move_to_own_step<'a>(launch: &Launch, site: impl Fn() -> &'a Site) {
    let Some(parents) = parents_in_script(&launch.env) else {
        return;
    };
    let is_needed = |group: crate::launch::GroupLaunch| match group.mode {
        // A launcher that is inside a container could not leave it.
        LaunchMode::Local => group.spec.container.is_none(),
        // After `exec`, rankrun is the batch step's first process.
        LaunchMode::Allocated { .. } | LaunchMode::Ssh { .. } => {
            !parents.is_empty() && !site().spares_orphans()
        }
        LaunchMode::Join(_) => false,
    };
    if !launch.groups().any(is_needed) {
        return;
    }

    let Err(why) = move_launcher(launch, site(), &parents);
    let consequence = if parents.is_empty() {
        "`scancel --signal` needs --batch to reach the ranks"
    } else {
        "scancel or the time limit may kill it without notice"
    };
    rankrun_sys::report(format_args!(
        "warning: rankrun stays in the batch step, so {consequence}: {why:#}"
    ));
}
