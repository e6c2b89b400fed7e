//! `rankrun in-pod`: what the containers of a job on Kubernetes run.

use crate::views::{self, VIEW};
use anyhow::{Context, Result, ensure};
use rankrun_model::spec::{JobDraft, Rendezvous};
use rankrun_model::{AllocationInfo, Environment, GroupId, Request};
use rankrun_plan::LaunchMode;
use rankrun_rundir::RunDir;
use rankrun_rundir::mirror::{Depth, Wanted};
use rankrun_rundir::stored::StoredJob;
use rankrun_scheduler::Launch;
use rankrun_scheduler::kubernetes::{self, JOB_FILE, Pod};
use rankrun_sys::process::{self, init};
use std::io::Write;
use std::time::Duration;

/// The kubelet begins a new log at 10 MiB, and an export grows by a third as text.
const LARGEST_LAST_EXPORT: usize = 6 << 20;

/// When the first pod fails, Kubernetes deletes those that have not ended yet, with their logs.
const HEAD_START: Duration = Duration::from_secs(2);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run this pod's part of the job
    Run(RunOptions),
    /// Print the run directory when the pod ends
    Keep { run: String },
    /// Print what the mirror on stdin lacks
    Export { run: String },
    /// Pass on the request on stdin, and print the answer
    Ask {
        run: String,
        seconds: u64,
        role: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct RunOptions {
    job_id: String,
    /// The position of this pod's Job among the job's
    set: usize,
    /// Stay in the container's working directory
    #[arg(long)]
    stay: bool,
    /// In a job with roles, be only this group's agent
    #[arg(long)]
    group: Option<u32>,
    /// In a job with roles, be only the coordinator
    #[arg(long)]
    coordinator: bool,
}

fn run_dir(run: &str, env: &Environment) -> Result<RunDir> {
    Ok(RunDir::at(
        rankrun_rundir::root(env)
            .context("RANKRUN_STATE is not set")?
            .join(run),
    ))
}

/// The submitter's directory is used only where the job names it, or the pod has the same files.
fn choose_workdir(JobDraft { job, .. }: &mut JobDraft, stay: bool) -> Result<()> {
    let is_named = job
        .source
        .as_ref()
        .is_some_and(|source| source.cwd != job.workdir);
    let is_shared = job.workdir.is_dir() && job.file.as_ref().is_none_or(|file| file.is_file());
    if stay || !is_named && !is_shared {
        job.workdir = crate::load::current_dir()?;
    }
    ensure!(
        job.workdir.is_dir(),
        "the working directory {} does not exist in the pod",
        job.workdir.display()
    );
    Ok(())
}

/// A process is the subreaper of one group at most, so each role on this node gets its own.
fn run_roles(launch: &Launch, coordinates: bool) -> Result<u8> {
    let is_here = |mode: &LaunchMode| matches!(mode, LaunchMode::Join(join) if join.claim.position().is_some());
    let agents = launch
        .groups()
        .filter(|group| is_here(group.mode))
        .map(|group| format!("--group={}", group.id));
    let binary = std::env::current_exe()?;
    let command = |flag: String| {
        let mut command = std::process::Command::new(&binary);
        command.args(std::env::args_os().skip(1)).arg(flag);
        command
    };
    let flags = coordinates
        .then(|| "--coordinator".into())
        .into_iter()
        .chain(agents);
    Ok(init::supervise(flags.map(command).collect(), coordinates)?)
}

fn run_job(options: RunOptions, env: Environment) -> Result<u8> {
    let json =
        std::fs::read_to_string(JOB_FILE).with_context(|| format!("cannot read {JOB_FILE}"))?;
    let (mut draft, mut state) = StoredJob::parse(&json)?.with_secrets(&env)?.load();
    choose_workdir(&mut draft, options.stay)?;
    for group in draft.roles.iter_mut().chain([&mut draft.group]) {
        let Rendezvous {
            id,
            join_timeout,
            last_call,
            ..
        } = group.rendezvous.clone();
        // The pod is the container, and the Job says where the nodes meet.
        (group.container, group.rendezvous) = (
            None,
            Rendezvous {
                id,
                join_timeout,
                last_call,
                ..Rendezvous::default()
            },
        );
    }
    state.allocation = Some(AllocationInfo {
        job_id: options.job_id.clone(),
        span: None,
    });
    let job = draft.finish();
    let pod = Pod::new(&job, options.job_id, options.set, &env)?;
    if let Some(summary) = pod.refusal(&job) {
        writeln!(
            views::stderr(),
            "{}",
            views::outcome::closing(&summary, None)
        )?;
        kubernetes::write_termination_message(&summary, &env);
        return Ok(summary.exit_code);
    }
    let coordinates = pod.coordinates();
    let mut launch = pod.into_launch(job, state, env)?;
    launch.own_group = options.group.map(GroupId);
    if launch.job.has_roles() && options.group.is_none() && !options.coordinator {
        return run_roles(&launch, coordinates);
    }
    rankrun_coordinator::launch(launch, VIEW, None)
}

fn keep(dir: &RunDir) -> Result<()> {
    init::await_stop_signal()?;
    let mut budget = 32 << 20;
    loop {
        let export = dir.export(
            &Wanted::from_scratch(Depth::Ends(budget)),
            &process::host_name(),
        )?;
        if export.len() <= LARGEST_LAST_EXPORT || budget == 0 {
            kubernetes::print_last_export(&export)?;
            break;
        }
        budget /= 2;
    }
    if dir
        .summary()
        .ok()
        .flatten()
        .is_some_and(|summary| summary.exit_code != 0 && !summary.awaits_replacement())
    {
        std::thread::sleep(HEAD_START);
    }
    Ok(())
}

pub fn run(command: Command, env: Environment) -> Result<u8> {
    let (input, host) = (std::io::stdin(), process::host_name());
    match command {
        Command::Run(options) => return run_job(options, env),
        Command::Keep { run } => keep(&run_dir(&run, &env)?)?,
        Command::Export { run } => views::stdout().write_all(
            &run_dir(&run, &env)?.export(&serde_json::from_reader(input.lock())?, &host)?,
        )?,
        Command::Ask { run, seconds, role } => {
            let (request, dir): (Request, _) =
                (serde_json::from_reader(input.lock())?, run_dir(&run, &env)?);
            let dir = role.map_or(dir.clone(), |role| dir.of_role(&role));
            views::print_json(&dir.ask(
                request,
                process::user_id(),
                &host,
                Duration::from_secs(seconds),
            )?)?;
        }
    }
    Ok(0)
}
