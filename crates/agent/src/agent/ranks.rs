//! The processes of one attempt on this node.

use super::capture::Capture;
use super::progress::{ProgressFiles, ProgressReporter};
use crate::context::Context;
use crate::leftovers::Leftovers;
use crate::mpi::{self, Order};
use crate::preload::ForkedProcess;
use crate::probe::Prober;
use crate::python_bootstrap;
use crate::rank_process::{Ending, exec};
use crate::terminals::Terminals;
use rankrun_control::wire::ToCoordinator;
use rankrun_model::secrets::Masker;
use rankrun_model::spec::Launcher;
use rankrun_model::{
    Attempt, Channel, Environment, ExitStatus, LocalRank, OutputTail, RankPlan, RunInfo, Signal,
};
use rankrun_plan::PreloadSpec;
use rankrun_sys::Ignore;
use rankrun_sys::hardware::OomDetector;
use rankrun_text as text;
use std::cell::RefCell;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::AbortHandle;

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const LARGEST_ERROR_FILE: u64 = 1 << 20;

pub struct RankEvent {
    pub attempt: Attempt,
    pub local: LocalRank,
    pub change: Change,
}

pub enum Change {
    /// With its pid.
    Started(u32),
    Ended(Ending),
}

enum Handle {
    None,
    Child(u32),
    Shim(UnboundedSender<Order>),
}

struct Rank {
    capture: Capture,
    handle: Handle,
    error_file: Option<PathBuf>,
}

pub struct Ranks {
    context: Rc<Context>,
    pub attempt: Attempt,
    report: Rc<dyn Fn(RankEvent)>,
    ranks: Vec<Rank>,
    leftovers: Rc<Leftovers>,
    /// It knows the secrets of all ranks.
    masker: Masker,
    signalled: bool,
    progress: Rc<ProgressReporter>,
    prober: Option<Rc<Prober>>,
    heartbeat: Option<PathBuf>,
    oom: Rc<RefCell<OomDetector>>,
    tasks: Vec<AbortHandle>,
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.tasks.iter().for_each(AbortHandle::abort);
        self.context.lifelines.cut();
    }
}

/// Makes the directory of a rank's `@record` file, without an earlier attempt's file in it.
fn clear_error_file(plan: &RankPlan) -> Option<PathBuf> {
    let path = text::to_path(plan.env.get("TORCHELASTIC_ERROR_FILE")?.as_deref()?);
    fs::create_dir_all(path.parent()?).ok()?;
    let _ = fs::remove_file(&path);
    Some(path)
}

impl Ranks {
    pub fn new(
        context: Rc<Context>,
        attempt: Attempt,
        cwd: &Path,
        masker: Masker,
        report: Rc<dyn Fn(RankEvent)>,
    ) -> Self {
        let group = &context.config.group;
        let make_heartbeat = || {
            let path = context.worker.temp_dir.path().ok()?.join("heartbeat");
            fs::write(&path, "").ok().map(|()| path)
        };
        let heartbeat = group
            .behaviour
            .offers_heartbeat
            .then(make_heartbeat)
            .flatten();
        let named = group
            .restart
            .progress_file
            .as_ref()
            .map(|file| cwd.join(file));
        let (progress, mut tasks) = ProgressReporter::start(
            &context,
            attempt,
            ProgressFiles {
                named,
                heartbeat: heartbeat.clone(),
            },
        );
        let oom = Rc::new(RefCell::new(OomDetector::new(
            group.launcher != Launcher::Mpi,
        )));
        let leftovers = Rc::new(Leftovers::new(&context.worker.children));
        let (watched, sampled) = (Rc::clone(&oom), Rc::clone(&leftovers));
        let keep_looking = async move {
            loop {
                tokio::time::sleep(SAMPLE_EVERY).await;
                watched.borrow_mut().look();
                sampled.sample().await;
            }
        };
        tasks.push(tokio::task::spawn_local(keep_looking).abort_handle());

        Self {
            context,
            attempt,
            report,
            ranks: Vec::new(),
            leftovers,
            masker,
            signalled: false,
            prober: None,
            progress,
            heartbeat,
            oom,
            tasks,
        }
    }

    /// Call it before any rank starts, so that no line is missed.
    pub fn probe_with(&mut self, prober: Option<Rc<Prober>>) {
        self.tasks.extend(
            prober
                .clone()
                .map(|prober| tokio::task::spawn_local(prober.watch()).abort_handle()),
        );
        self.prober = prober;
    }

    pub fn check_health(&mut self, round: rankrun_control::wire::Round) {
        self.tasks.extend(
            self.prober
                .clone()
                .map(|prober| tokio::task::spawn_local(prober.check(round)).abort_handle()),
        );
    }

    /// Starts the next local rank. What becomes of it is reported.
    ///
    /// With `answers`, it gets the bootstrap and leaves its stacks in that directory.
    pub fn start(
        &mut self,
        run: &RunInfo,
        plan: &RankPlan,
        inherited: &Environment,
        terminals: Terminals,
        answers: Option<&std::path::Path>,
        fork: Option<(ForkedProcess, &PreloadSpec)>,
    ) -> io::Result<()> {
        let (context, attempt, local) = (&self.context, self.attempt, plan.local_rank);
        let error_file = clear_error_file(plan);
        let (capture, ends) = Capture::open(
            &context.hub,
            attempt,
            plan,
            terminals,
            context.epoch,
            &self.progress,
            self.prober.as_ref(),
        )?;
        let mut env = plan.environment(inherited);
        self.masker.learn_rank(plan);
        env.extend(
            self.heartbeat
                .iter()
                .map(|path| ("RANKRUN_HEARTBEAT".into(), text::from_os(path))),
        );
        if let Some(folder) = answers {
            // A full temporary directory costs the stacks, and not the job.
            python_bootstrap::answer_in(folder, &mut env)
                .and_then(|()| match fork {
                    Some(_) => Ok(()),
                    None => python_bootstrap::load(&context.worker.temp_dir, &mut env),
                })
                .ignore("preparing a rank for stack dumps");
            self.tasks.extend(
                super::breakpoints::listen(context, attempt, plan.rank, folder)
                    .ignore("listening for breakpoints"),
            );
        }
        let (on_start, on_end) = (Rc::clone(&self.report), Rc::clone(&self.report));
        let started = move |pid| {
            on_start(RankEvent {
                attempt,
                local,
                change: Change::Started(pid),
            })
        };
        let ended = move |ending| {
            on_end(RankEvent {
                attempt,
                local,
                change: Change::Ended(ending),
            })
        };
        let handle = if context.config.group.launcher == Launcher::Mpi {
            Handle::Shim(mpi::await_shim(
                context,
                (run, attempt),
                plan,
                env,
                ends,
                started,
                ended,
            )?)
        } else {
            let child = match fork {
                Some((forked, preload_spec)) => {
                    Ok(forked.start_rank(preload_spec, plan, &env, ends))
                }
                None => exec(
                    &context.worker.children,
                    plan,
                    &env,
                    context.config.shares_stdin,
                    ends,
                ),
            };
            match child {
                Ok(mut child) => {
                    let pid = child.pid;
                    context.lifelines.add(pid);
                    started(pid);
                    tokio::task::spawn_local(
                        async move { ended(Ending::Exited(child.exit().await)) },
                    );
                    Handle::Child(pid)
                }
                Err((why, status)) => {
                    ended(Ending::NotStarted(why, status));
                    Handle::None
                }
            }
        };
        self.ranks.push(Rank {
            capture,
            handle,
            error_file,
        });
        Ok(())
    }

    pub fn output_tail(&self, local: LocalRank, ending: Ending) -> OutputTail {
        let status = ending.status();
        let Some(rank) = self.ranks.get(local.0 as usize) else {
            return OutputTail::default();
        };
        let mut lines = rank.capture.last_lines(&self.masker);
        let now = self.context.epoch.elapsed();
        if let Ending::NotStarted(why, _) = &ending {
            lines.push(rankrun_diagnose::Line {
                at: now,
                channel: Channel::Stderr,
                text: self.masker.output(why),
            });
        }
        let read = |path: &PathBuf| {
            let mut bytes = Vec::new();
            fs::File::open(path)
                .ok()?
                .take(LARGEST_ERROR_FILE)
                .read_to_end(&mut bytes)
                .ok()
                .map(|_| self.masker.output(&text::decode(&bytes)).into_bytes())
        };
        let recorded = rank
            .error_file
            .as_ref()
            .filter(|_| !status.succeeded())
            .and_then(read);
        let mut tail = rankrun_diagnose::output_tail(
            &lines,
            status,
            recorded.as_deref(),
            now,
            rankrun_diagnose::Signatures(&self.context.config.group.signatures),
        );
        let pid = if let Handle::Child(pid) = rank.handle {
            Some(pid)
        } else {
            None
        };
        if !status.succeeded()
            && !self.signalled
            && let Some(counter) = self.oom.borrow_mut().evidence(pid)
        {
            tail.error = rankrun_diagnose::killed_for_memory(status, tail.error.as_ref(), &counter)
                .or(tail.error);
        }
        if let Ending::EndedByLauncher(_) = ending {
            tail.error.get_or_insert_with(mpi::ended_by_launcher);
        } else if let Handle::Shim(_) = rank.handle {
            tail.error = tail.error.or_else(|| mpi::lost_peer(status));
        }
        tail
    }

    /// The error that a rank would be found to have died of, if it failed now.
    pub fn error_so_far(&self, local: LocalRank) -> Option<rankrun_model::FinalError> {
        rankrun_sys::panics::contain(|| {
            self.output_tail(local, Ending::Exited(ExitStatus::Code(1)))
        })?
        .error
    }

    pub fn signal(&mut self, signal: Signal, whole_group: bool) {
        self.signalled |= whole_group;
        let children = &self.context.worker.children;
        for rank in &self.ranks {
            match &rank.handle {
                Handle::Child(pid) if whole_group => children.signal_group(*pid, signal),
                Handle::Child(pid) => children.signal(*pid, signal),
                Handle::Shim(orders) => drop(orders.send(Order::Signal {
                    signal,
                    whole_group,
                })),
                Handle::None => {}
            }
        }
    }

    pub fn resize(&mut self, terminals: Terminals) {
        self.ranks
            .iter()
            .for_each(|rank| rank.capture.resize(terminals));
        self.signal(Signal::WINCH, false);
    }

    pub fn linger(&self) -> impl Future<Output = ()> + use<> {
        let (context, leftovers, masker) = (
            Rc::clone(&self.context),
            Rc::clone(&self.leftovers),
            self.masker.clone(),
        );
        let shims: Vec<_> = self
            .ranks
            .iter()
            .filter_map(|rank| {
                if let Handle::Shim(orders) = &rank.handle {
                    Some(orders.clone())
                } else {
                    None
                }
            })
            .collect();
        async move {
            // A shim waits for what its own rank has left.
            for orders in shims {
                orders.closed().await;
            }
            let left = leftovers
                .linger(context.config.group.stop.linger, &masker, |text| {
                    context.notice(text)
                })
                .await;
            if !left.is_empty() {
                context.send(ToCoordinator::LeftBehind(left));
            }
        }
    }

    /// Ends all processes of the attempt, and gives those that would not end.
    pub fn sweep(&self, grace: Duration) -> impl Future<Output = Vec<u32>> + use<> {
        let (mut groups, mut shims) = (Vec::new(), Vec::new());
        for rank in &self.ranks {
            match &rank.handle {
                Handle::Child(pid) if self.signalled => groups.push(*pid),
                Handle::Shim(orders) => {
                    shims.extend(orders.send(Order::Kill).map(|()| orders.clone()))
                }
                _ => {}
            }
        }
        let (children, spared) = (
            self.context.worker.children.clone(),
            self.leftovers.spared.clone(),
        );
        async move {
            for orders in shims {
                orders.closed().await;
            }
            children.sweep_attempt(&spared, &groups, grace).await
        }
    }
}
