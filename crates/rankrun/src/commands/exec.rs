//! `rankrun exec` and `rankrun attach`: reach a rank's node through ssh or the scheduler.

use crate::runs::{self, Overview, Remote, RoleChoice};
use anyhow::{Context, Result, bail, ensure};
use rankrun_agent::visit::{Purpose, Visit};
use rankrun_model::{Environment, Member, NodeAccess, QueuedJob, Rank};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::{History, Run, Status};
use rankrun_sys::process::{self, side_by_side};
use rankrun_text as text;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

#[derive(clap::Args)]
pub struct ExecOptions {
    /// A run directory, id, job id or name [default: the only run that is pending or running]
    run: Option<PathBuf>,
    #[command(flatten)]
    role: RoleChoice,
    /// Beside this rank [default: 0]
    #[arg(short, long, value_name = "N")]
    rank: Option<u32>,
    /// Beside every rank at once, with the rank before each line
    #[arg(long, conflicts_with = "rank", requires = "command")]
    all: bool,
    /// The command [default: a shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct AttachOptions {
    /// A run directory, id, job id or name [default: the only run that is pending or running]
    run: Option<PathBuf>,
    #[command(flatten)]
    role: RoleChoice,
    /// This rank [default: the first that waits]
    #[arg(short, long, value_name = "N")]
    rank: Option<u32>,
}

struct LiveRun {
    run: Run,
    status: Status,
    history: History,
    title: String,
}

impl LiveRun {
    fn open(dir: RunDir, command: &str) -> Result<Self> {
        let run = Run::brief(dir, process::host_name());
        let ((status, history), title) = (run.read()?, Overview::of(&run)?.title());
        if !status.state.goes_on() {
            bail!(
                "{title} is not running; its state is {}",
                status.state.name()
            );
        } else if run.dir.path().join("events.jsonl").metadata()?.uid() != process::user_id() {
            bail!("only the owner of {title} may use `rankrun {command}`");
        }
        Ok(Self {
            run,
            status,
            history,
            title,
        })
    }

    /// The node of a rank, or all nodes.
    fn nodes(&self, rank: Option<Rank>) -> Result<Vec<(&Member, &NodeAccess)>> {
        let attempt = self
            .history
            .attempts
            .last()
            .with_context(|| format!("no rank of {} has started yet", self.title))?;
        let mut members: Vec<_> = attempt
            .ranks()
            .filter(|(own, _)| rank.is_none_or(|rank| rank == *own))
            .map(|(_, member)| member)
            .collect();
        members.dedup_by_key(|member| member.node);
        if let (Some(rank), []) = (rank, &members[..]) {
            bail!(
                "{} has no rank {rank}, only {}",
                self.title,
                text::ranges(attempt.ranks().map(|(rank, _)| rank.0))
            );
        }
        let accesses = members
            .into_iter()
            .map(|member| Some((member, self.history.access.get(&member.node)?)));
        accesses.collect::<Option<_>>().with_context(|| {
            format!(
                "{} was started by an earlier release of rankrun, whose ranks cannot be reached",
                self.title
            )
        })
    }

    fn commands(
        &self,
        rank: Option<Rank>,
        purpose: Purpose,
        on_terminal: bool,
        env: &Environment,
    ) -> Result<Vec<Command>> {
        let (nodes, run) = (
            self.nodes(rank)?,
            self.history.run.as_ref().context("the run has not begun")?,
        );
        let visit = Visit {
            run: run.uuid.clone(),
            rank,
            purpose,
            is_inside: false,
        }
        .words();
        let words = |access: &NodeAccess| [&[text::from_os(&access.binary)][..], &visit].concat();
        let (names, has_hosts) = (
            Vec::from_iter(nodes.iter().map(|(_, access)| access.name.clone())),
            !self.run.job.job.hosts.is_empty(),
        );
        let remote = Remote::of(&self.run.dir).map(|remote| remote.record.job);
        let allocation = self.run.state.allocation.as_ref().filter(|_| !has_hosts);
        let queued = remote.clone().or(allocation.map(|held| QueuedJob {
            id: held.job_id.clone(),
            ..QueuedJob::default()
        }));
        let reach = |job: QueuedJob| {
            rankrun_scheduler::scheduler_of(&job, env).commands_in(
                &job,
                &names,
                &words(nodes[0].1),
                on_terminal,
            )
        };
        if let Some(commands) = queued.and_then(reach) {
            return Ok(commands);
        }
        ensure!(
            remote.is_none(),
            "not all of these pods are running: {}",
            text::listed(&names)
        );
        let command = |(member, access): (&Member, &NodeAccess)| {
            Ok(if member.host == process::host_name() && !has_hosts {
                process::command(
                    &[&[text::from_os(std::env::current_exe()?)][..], &visit].concat(),
                    env,
                )
            } else {
                rankrun_scheduler::command_on(&access.name, &words(access), on_terminal, env)
            })
        };
        nodes.into_iter().map(command).collect()
    }

    /// This process gives way to the command, which so gets its terminal and its signals.
    fn visit(
        &self,
        rank: u32,
        purpose: Purpose,
        on_terminal: bool,
        env: &Environment,
    ) -> Result<u8> {
        let mut command = self
            .commands(Some(Rank(rank)), purpose, on_terminal, env)?
            .remove(0);
        process::log_command(&command);
        Err(command.exec())
            .with_context(|| format!("cannot run {}", command.get_program().display()))
    }
}

pub fn exec(options: ExecOptions, env: &Environment) -> Result<u8> {
    let (dir, purpose) = (
        runs::select_active(env, options.run.as_deref(), "exec")?.into_run()?,
        Purpose::Run(options.command.iter().map(text::from_os).collect()),
    );
    if options.all {
        let mut commands = Vec::new();
        for (role, dir) in options.role.records(&dir)? {
            // Of several roles, one that is waiting or has ended has no ranks to reach.
            let is_one_of_all = role.is_some() && options.role.role.is_none();
            let prefix = role.map(|role| format!("{role} ")).unwrap_or_default();
            match LiveRun::open(dir, "exec")
                .and_then(|run| run.commands(None, purpose.clone(), false, env))
            {
                Ok(own) => {
                    commands.extend(own.into_iter().map(|command| (prefix.clone(), command)))
                }
                Err(why) if is_one_of_all => rankrun_sys::report(format_args!("warning: {why}")),
                Err(why) => return Err(why),
            }
        }
        ensure!(!commands.is_empty(), "no role has ranks to reach");
        return side_by_side::run(commands).context("cannot reach the nodes");
    }
    LiveRun::open(options.role.one(&dir)?, "exec")?.visit(
        options.rank.unwrap_or(0),
        purpose,
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        env,
    )
}

pub fn attach(options: &AttachOptions, env: &Environment) -> Result<u8> {
    let dir = runs::select_active(env, options.run.as_deref(), "attach")?.into_run()?;
    let waiting_role = || {
        LiveRun::open(dir.clone(), "attach")
            .ok()?
            .status
            .breakpoints
            .first()?
            .role
            .clone()
    };
    let role = RoleChoice {
        role: options.role.role.clone().or_else(waiting_role),
    };
    let run = LiveRun::open(role.one(&dir)?, "attach")?;
    let waiting = &run.status.breakpoints;
    let Some(at) = waiting
        .iter()
        .find(|at| options.rank.is_none_or(|rank| rank == at.rank))
    else {
        match options.rank.filter(|_| !waiting.is_empty()) {
            Some(rank) => bail!(
                "rank {rank} does not wait at a breakpoint; {} does",
                text::numbered("rank", waiting.iter().map(|at| at.rank))
            ),
            None => bail!(
                "no rank of {} waits at a breakpoint\n  hint: put breakpoint() into the program; `rankrun stacks` shows where the ranks are now",
                run.title
            ),
        }
    };
    rankrun_sys::report(format_args!(
        "attaching to rank {} in {}; `continue` lets it go on, and Ctrl-D leaves it waiting",
        at.rank, at.place
    ));
    run.visit(at.rank, Purpose::Debug, false, env)
}
