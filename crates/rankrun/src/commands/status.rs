//! `rankrun status`, and how the other views choose their run.

use crate::runs::{self, Queue, RoleChoice, Selected, SweepOverview};
use crate::views;
use anyhow::{Context, Result};
use jiff::Timestamp;
use rankrun_model::spec::metrics::Pattern;
use rankrun_model::{Environment, listen_address};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::{Run, Sources, Status, prometheus};
use std::path::PathBuf;

use rankrun_sys::process;
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

/// A view does not wait longer for a busy Slurm controller.
const SCHEDULER_TIMEOUT: Duration = Duration::from_millis(700);

#[derive(clap::Args)]
pub struct Choice {
    /// A run directory, id, job id or name [default: the latest run]
    pub run: Option<PathBuf>,
    #[command(flatten)]
    pub role: RoleChoice,
    /// Read progress by this regular expression, with groups named step, total, loss, seconds or ms
    #[arg(long, value_name = "REGEX")]
    pattern: Option<Pattern>,
    /// Read progress from the TensorBoard events in this directory
    #[arg(long, value_name = "DIR", conflicts_with = "pattern")]
    events: Option<PathBuf>,
}

/// A run that is read again and again.
pub struct Watched {
    pub run: Run,
    queue: Queue,
    role: RoleChoice,
}

impl Watched {
    /// Of the job, or of what `--role` names once the job has begun.
    pub fn status(&self) -> Result<Status> {
        let mut status = self.run.status()?;
        if self.role.role.is_none() || status.roles.is_empty() {
            return Ok(status);
        }
        let (chosen, mut roles) = (
            self.role.all(&self.run.dir)?,
            std::mem::take(&mut status.roles),
        );
        roles.retain(|role| chosen.iter().any(|each| each.name == role.name));
        if roles.len() == 1 {
            return Ok(roles.remove(0));
        }
        status.sum_up(roles);
        Ok(status)
    }

    pub fn refresh(&mut self) -> &Run {
        // A pending run's record is completed when it starts.
        if self.run.waiting.is_some() {
            self.run.reload();
        }
        self.queue.update(std::slice::from_mut(&mut self.run));
        &self.run
    }
}

impl Choice {
    pub fn read(&self, dir: RunDir) -> Result<Run> {
        let (pattern, events) = (self.pattern.clone(), self.events.clone());
        if let Some(events) = &events {
            events
                .read_dir()
                .with_context(|| format!("--events: cannot read {}", events.display()))?;
        }
        Ok(Run::open(
            dir,
            process::host_name(),
            Sources { pattern, events },
        ))
    }

    /// As [`Self::read`], with what the scheduler says.
    pub fn open(&self, dir: RunDir, env: &Environment) -> Result<Watched> {
        self.role.all(&dir)?;
        let mut run = self.read(dir)?;
        if let Some(allocation) = run.state.allocation.as_ref().filter(|_| run.is_live()) {
            // Asked anew, since a limit can be changed.
            run.allocation_end = allocation_end(&allocation.job_id, env).or(run.allocation_end);
        }
        let mut watched = Watched {
            run,
            queue: Queue::new(env),
            role: self.role.clone(),
        };
        watched.refresh();
        Ok(watched)
    }
}

fn allocation_end(job_id: &str, env: &Environment) -> Option<Timestamp> {
    let end = rankrun_scheduler::default_scheduler(env)
        .status(job_id, SCHEDULER_TIMEOUT)?
        .end?;
    Timestamp::from_second(end).ok()
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    /// Add a line for each node
    #[arg(long)]
    nodes: bool,
    /// Add a line for each rank
    #[arg(long)]
    ranks: bool,
    /// Print Prometheus metrics
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// Serve Prometheus metrics on this loopback port, or ADDRESS:PORT, until interrupted
    #[arg(long, value_name = "PORT", value_parser = listen_address, conflicts_with_all = ["json", "role"])]
    listen: Option<SocketAddr>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn show_sweep(sweep: &SweepOverview, json: bool) -> Result<u8> {
    if json {
        views::print_json(sweep)?;
    } else {
        views::stdout().write_all(views::runs::sweep(sweep).as_bytes())?;
    }
    Ok(0)
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let (word, needs_a_run) = (
        options.choice.run.as_deref(),
        options.choice.role.role.is_some()
            || options.nodes
            || options.ranks
            || options.prometheus
            || options.listen.is_some(),
    );
    let dir = match if needs_a_run {
        Selected::Run(runs::select_run(env, word)?)
    } else {
        runs::select(env, word)?
    } {
        Selected::Run(dir) => dir,
        Selected::Sweep(sweep) => {
            return show_sweep(&SweepOverview::read(&sweep, env)?, options.json);
        }
    };
    let watched = options.choice.open(dir, env)?;
    if let Some(address) = options.listen {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        writeln!(
            views::stderr(),
            "rankrun: metrics are at http://{}/metrics",
            listener.local_addr()?
        )?;
        let watched = std::sync::Mutex::new(watched);
        prometheus::serve(&listener, move || {
            watched
                .lock()
                .unwrap_or_else(|poisoned| poisoned.into_inner())
                .refresh()
                .clone()
        });
    }
    let status = watched.status()?;
    if options.json {
        views::print_json(&status)?;
        return Ok(0);
    }
    let text = if options.prometheus {
        prometheus::exposition(&status)
    } else {
        views::status::show(&status, options.nodes, options.ranks)
    };
    views::stdout().write_all(text.as_bytes())?;
    Ok(0)
}
