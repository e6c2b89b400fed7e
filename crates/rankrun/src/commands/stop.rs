//! `rankrun stop`: cancels what is pending, and stops what runs.

use super::request::{TIMEOUT, ask, is_over};
use crate::runs::{self, Overview, Queue, Remote, Selected};
use crate::views;
use anyhow::{Context, Result, bail};
use rankrun_model::{Environment, Request};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::RunPhase;
use rankrun_rundir::sweep::Sweep;
use rankrun_text as text;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(50);
/// A pod may end before it has passed the answer on. A job that is still there after this is deleted.
const UNANSWERED: Duration = Duration::from_secs(20);
const REQUESTS_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// A run or a sweep, by directory, id, job id or name [default: the only run that is pending or running]
    run: Option<PathBuf>,
    /// Kill the ranks without a grace period
    #[arg(long)]
    now: bool,
}

fn dirs_of(runs: &[Overview], is_chosen: fn(RunPhase) -> bool) -> Vec<RunDir> {
    runs.iter()
        .filter(|run| is_chosen(run.state))
        .map(|run| RunDir::at(&run.run_dir))
        .collect()
}

/// Whether they have all ended in time.
fn stop_running(dirs: &[RunDir], request: &Request, env: &Environment) -> Result<bool> {
    let (mut queue, mut unasked) = (Queue::for_whole_records(env), Vec::new());
    for some in dirs.chunks(REQUESTS_AT_ONCE) {
        std::thread::scope(|scope| {
            let asking: Vec<_> = some
                .iter()
                .map(|dir| {
                    (
                        dir,
                        scope.spawn(|| ask(dir, request.clone(), Duration::ZERO, env)),
                    )
                })
                .collect();
            let refusal = |(dir, thread): (&RunDir, std::thread::ScopedJoinHandle<Result<_>>)| {
                let error = thread.join().ok()?.err()?;
                unasked.extend(Remote::of(dir).map(|remote| remote.dir));
                Some(error).filter(|_| !is_over(dir) && !unasked.contains(dir))
            };
            asking.into_iter().find_map(refusal).map_or(Ok(()), Err)
        })?;
    }
    let began = Instant::now();
    let has_ended = |dir: &RunDir| {
        Remote::of(dir).map_or_else(|| is_over(dir), |remote| remote.record.outcome.is_some())
    };
    while !dirs.iter().all(has_ended) && began.elapsed() < TIMEOUT {
        std::thread::sleep(POLL);
        queue.update_mirrors(dirs);
        if began.elapsed() > UNANSWERED {
            queue.cancel(&std::mem::take(&mut unasked))?;
        }
    }
    // The record is here now, so nothing of these needs to stay on the cluster.
    queue.cancel(&Vec::from_iter(
        dirs.iter()
            .filter(|dir| Remote::of(dir).is_some() && has_ended(dir))
            .cloned(),
    ))?;
    Ok(dirs.iter().all(has_ended))
}

fn stop_sweep(
    sweep: &Sweep,
    selected: &Selected,
    request: &Request,
    env: &Environment,
) -> Result<String> {
    if sweep.is_starting() {
        sweep
            .stop_starting()
            .with_context(|| format!("cannot write to {}", sweep.dir.display()))?;
    }
    let runs = selected.overviews(env)?;
    let (pending, running) = (
        dirs_of(&runs, |state| state == RunPhase::Pending),
        dirs_of(&runs, RunPhase::goes_on),
    );
    if pending.is_empty() && running.is_empty() {
        bail!("{} is not running", sweep.id);
    }
    Queue::new(env).cancel(&pending)?;
    let mut has_ended = stop_running(&running, request, env)?;
    // A run may have been about to start.
    let began = Instant::now();
    while has_ended && sweep.is_starting() && began.elapsed() < TIMEOUT {
        has_ended = stop_running(
            &Vec::from_iter(selected.dirs().into_iter().filter(|dir| !is_over(dir))),
            request,
            env,
        )?;
        std::thread::sleep(POLL);
    }
    let state = if has_ended {
        "stopped"
    } else {
        "still stopping; --now kills them"
    };
    Ok(format!(
        "{} {}: {} cancelled, and {} {state}",
        sweep.name,
        sweep.id,
        text::counted(pending.len(), "pending run"),
        running.len()
    ))
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let selected = runs::select_active(env, options.run.as_deref(), "stop")?;
    let request = if options.now {
        Request::Kill
    } else {
        Request::Stop
    };
    let said = if let Selected::Sweep(sweep) = &selected {
        stop_sweep(sweep, &selected, &request, env)?
    } else {
        let run = selected.overviews(env)?.remove(0);
        let done = match run.state {
            RunPhase::Pending => {
                let mut queue = Queue::new(env);
                queue.update_mirrors(&selected.dirs());
                queue
                    .cancel(&selected.dirs())
                    .map(|()| "was pending, and is cancelled")?
            }
            state if state.has_ended() => bail!(
                "{} is not running; its state is {}",
                run.title(),
                state.name()
            ),
            _ if stop_running(&selected.dirs(), &request, env)? => "has stopped",
            _ => "is still stopping; --now kills it",
        };
        format!("{} {done}", run.title())
    };
    writeln!(views::stdout(), "{said}")?;
    Ok(0)
}
