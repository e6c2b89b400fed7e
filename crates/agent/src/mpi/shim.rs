//! `rankrun shim`: the task that an MPI launcher starts in a rank's place.

use super::{Order, Report, is_same_user, socket_address};
use crate::leftovers::Leftovers;
use crate::rank_process::exec;
use rankrun_model::secrets::Masker;
use rankrun_model::spec::Stop;
use rankrun_model::{
    Attempt, Environment, ExitStatus, Interrupt, Rank, RankPlan, Signal, exit_code,
};
use rankrun_sys::Ignore;
use rankrun_sys::process::{self, SignalEvent, SignalEvents, Worker, descriptors};
use rankrun_text as text;
use rankrun_transport::frame;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

const AGENT_TIMEOUT: Duration = Duration::from_secs(60);
const SIGNAL_TO_STEP: Duration = Duration::from_millis(300);
const RANK_VARIABLES: [&str; 4] = [
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "SLURM_PROCID",
];
/// What MPI launchers and Slurm set for each task or step. The agent's values are another step's.
const TASK_VARIABLES: &[&str] = &[
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "HFI_*",
    "HYDRA_*",
    "MPICH_*",
    "MPIR_CVAR_*",
    "MPI_LOCAL*",
    "NVIDIA_IMEX_*",
    "OMPI_*",
    "OPAL_*",
    "ORTE_*",
    "PALS_*",
    "PMIX_*",
    "PMI_*",
    "PRTE_*",
    "ROCR_VISIBLE_DEVICES",
    "SLINGSHOT_*",
    "SLURM_*",
    "ZE_AFFINITY_MASK",
];

pub fn run_shim(run: &str, attempt: Attempt) -> ! {
    process::run_guarded(
        &Stop::ALWAYS,
        None,
        |_, status| status.exit_code(),
        async |worker, arrivals| {
            serve(run, attempt, &worker, arrivals)
                .await
                .unwrap_or_else(|error| {
                    rankrun_sys::report(format_args!("error: shim: {error}"));
                    exit_code::LAUNCH
                })
        },
    )
}

/// The launcher and the agent are told at the same time, so the agent may not be listening yet.
async fn connect(run: &str, attempt: Attempt, rank: Rank) -> io::Result<UnixStream> {
    let (address, began) = (socket_address(run, attempt, rank)?, Instant::now());
    loop {
        match std::os::unix::net::UnixStream::connect_addr(&address) {
            Ok(stream) => {
                stream.set_nonblocking(true)?;
                return Some(UnixStream::from_std(stream)?)
                    .filter(is_same_user)
                    .ok_or_else(|| io::Error::other("another user holds the agent's socket"));
            }
            Err(_) if began.elapsed() < AGENT_TIMEOUT => {
                tokio::time::sleep(Duration::from_millis(10)).await
            }
            Err(error) => {
                return Err(io::Error::other(format!(
                    "no agent on {} awaits rank {rank}: {error}",
                    process::host_name()
                )));
            }
        }
    }
}

/// Adds what the launcher set for this task to the agent's environment, unless the job sets it.
fn with_task_variables(mut env: Environment, plan: &RankPlan, task: Environment) -> Environment {
    // Under mpirun, a rank must not take itself for a task of Slurm's.
    if !task.contains_key("SLURM_JOB_ID") {
        env.retain(|name, _| !name.starts_with("SLURM_") || plan.env.contains_key(name));
    }
    for (name, value) in task {
        let is_tasks = text::matches_any(TASK_VARIABLES, &name) || !env.contains_key(&name);
        if is_tasks && !plan.env.contains_key(&name) {
            env.insert(name, value);
        }
    }
    env
}

/// A container may have a `/tmp` of its own. The rank then reaches the heartbeat file and the rest
/// of the agent's temporary directory through this process's descriptor of it.
fn redirect_temp_dir(env: &mut Environment, path: &str, folder: &OwnedFd) {
    if !text::to_path(path).exists() {
        let through = format!("/proc/{}/fd/{}", std::process::id(), folder.as_raw_fd());
        for value in env.values_mut() {
            *value = value.replace(path, &through);
        }
    }
}

async fn serve(
    run: &str,
    attempt: Attempt,
    worker: &Worker,
    mut arrivals: SignalEvents,
) -> io::Result<u8> {
    let task = process::environment();
    let rank = RANK_VARIABLES
        .iter()
        .find_map(|name| task.get(*name)?.parse().ok())
        .map(Rank);
    let mut stream = tokio::select! {
        stream = connect(run, attempt, rank.ok_or_else(|| io::Error::other("srun or mpirun starts this command"))?) => stream?,
        _ = arrivals.recv() => return Ok(exit_code::LAUNCH),
    };
    let mut files = stream
        .async_io(tokio::io::Interest::READABLE, || {
            descriptors::receive(&stream)
        })
        .await?;
    let folder = files.drain(files.len().min(2)..).next();
    let (
        Ok(streams),
        Order::Run {
            plan,
            env,
            temp_dir,
            linger,
        },
    ) = (
        files.try_into(),
        frame::read(&mut stream, frame::LARGEST).await?,
    )
    else {
        return Err(io::Error::other("the agent sent no plan"));
    };
    let mut env = with_task_variables(env, &plan, task);
    if let Some((path, folder)) = temp_dir.zip(folder.as_ref()) {
        redirect_temp_dir(&mut env, &path, folder);
    }
    let (mut reader, mut writer) = stream.into_split();
    let children = &worker.children;
    let leftovers = Leftovers::new(children);
    let mut child = match exec(children, &plan, &env, true, streams) {
        Ok(child) => child,
        Err((why, status)) => {
            return frame::write(&mut writer, &Report::NotStarted(why, status))
                .await
                .map(|()| status.exit_code());
        }
    };
    frame::write(&mut writer, &Report::Started(child.pid)).await?;
    let (sender, mut orders) = mpsc::unbounded_channel();
    tokio::task::spawn_local(async move {
        while let Ok(order) = frame::read(&mut reader, frame::LARGEST).await {
            let _ = sender.send(order);
        }
        sender.send(Order::Kill)
    });
    let (pid, mut by_launcher, mut stopping) = (child.pid, false, false);
    let status = loop {
        tokio::select! {
            biased;
            status = child.exit() => break status,
            Some(arrival) = arrivals.recv() => match arrival {
                SignalEvent::Interrupt(Interrupt { signal, .. }) if !stopping => {
                    (by_launcher, stopping) = (true, true);
                    children.signal_group(pid, signal);
                }
                SignalEvent::GuardGone => {
                    by_launcher = true;
                    children.signal_group(pid, Signal::KILL);
                }
                // The agent gets these too, and passes them on once.
                _ => {}
            },
            Some(order) = orders.recv() => match order {
                Order::Signal { signal, whole_group: false } => children.signal(pid, signal),
                Order::Signal { signal, .. } if !std::mem::replace(&mut stopping, true) => children.signal_group(pid, signal),
                Order::Kill => children.signal_group(pid, Signal::KILL),
                _ => {}
            },
        }
    };
    // Slurm signals every process of a step, and may reach the rank before us.
    if !stopping && matches!(status, ExitStatus::Signal(Signal::TERM | Signal::KILL)) {
        by_launcher = tokio::time::timeout(SIGNAL_TO_STEP, arrivals.recv())
            .await
            .is_ok();
    }
    let by_launcher = by_launcher && matches!(status, ExitStatus::Signal(_));
    frame::write(
        &mut writer,
        &Report::Exited {
            status,
            by_launcher,
        },
    )
    .await
    .ignore("reporting the rank's exit");
    if status.succeeded() && !stopping {
        let (notices, mut noticed) = mpsc::unbounded_channel();
        let masker = Masker::new(&env);
        let mut lingering =
            std::pin::pin!(leftovers.linger(linger, &masker, |text| drop(notices.send(text))));
        loop {
            tokio::select! {
                left = &mut lingering => {
                    if !left.is_empty() {
                        frame::write(&mut writer, &Report::LeftBehind(left)).await.ignore("reporting what the rank has left");
                    }
                    break;
                }
                Some(text) = noticed.recv() => drop(frame::write(&mut writer, &Report::Notice(text)).await),
                order = orders.recv() => if !matches!(order, Some(Order::Signal { whole_group: false, .. })) { break },
                Some(SignalEvent::Interrupt(_) | SignalEvent::GuardGone) = arrivals.recv() => break,
            }
        }
    }
    children.sweep(&[], &[], Duration::ZERO).await;
    Ok(status.exit_code())
}
