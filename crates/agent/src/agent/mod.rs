//! Drives a [`Supervisor`], which runs on the supervision thread, and carries out its commands here.

mod breakpoints;
mod capture;
mod inspection;
mod progress;
mod ranks;
mod store;

use crate::Error;
use crate::probe::Prober;
pub use store::StoreListener;

use crate::checkpoints::{self, SaveWatcher};
use crate::context::{Config, Context, Lifelines};
use crate::hardware::NodeHealth;
use crate::preload::Preloader;
use crate::terminals::Terminals;
use crate::{stack_dump, steps};
use rankrun_control::Supervisor;
use rankrun_control::supervisor::{AgentExit, Command, Input};
use rankrun_control::wire::{Envelope, MpiInstallation, Round, StageReport, ToCoordinator};

use rankrun_model::{Assignment, Cause, Kind, NodeFacts, RunInfo, Stage};
use rankrun_output::Hub;
use rankrun_sys::Ignore;
use rankrun_sys::channel::{Inbox, Outbox};
use rankrun_sys::process::{SignalEvent, SignalEvents, Worker};
use ranks::{RankEvent, Ranks};
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::{AbortHandle, JoinHandle, spawn_local};

/// An address that drops packets is given up after this. An outage of this length is noticed first.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// An attempt's end waits for its dumps for no longer than this.
const RECORDS_TIMEOUT: Duration = Duration::from_secs(60);

/// The supervisor's end of the connection to its coordinator.
pub struct Uplink {
    pub incoming: Inbox<Input>,
    /// It closes after the supervisor's last message.
    pub outgoing: UnboundedReceiver<Outgoing>,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are messages")]
pub enum Outgoing {
    Message(Envelope<ToCoordinator>),
    Reconnect { follows: bool },
}

/// What this thread's own tasks have finished.
enum Done {
    Stage(Round, Box<NodeFacts>, Box<StageReport>),
    Rank(RankEvent),
    Spawn,
    Linger,
    Sweep(Vec<u32>),
}

pub struct Agent {
    context: Rc<Context>,
    commands: async_channel::Receiver<Command>,
    done: UnboundedSender<Done>,
    finished: UnboundedReceiver<Done>,
    run: Option<RunInfo>,
    store: StoreListener,
    facts: NodeFacts,
    terminals: Terminals,
    ranks: Option<Ranks>,
    /// The ranks of the latest attempt, which outlast `ranks` since their dumps do.
    subjects: Vec<stack_dump::Target>,
    /// How they were started, for `rankrun exec`. It outlasts them too, for a job that is held.
    published: Option<std::fs::File>,
    store_port: u16,
    health: Rc<NodeHealth>,
    saves: Rc<SaveWatcher>,
    ports: crate::ports::ReservedPorts,
    preloader: Option<Rc<Preloader>>,
    stage: Option<AbortHandle>,
    sweep: Option<AbortHandle>,
    /// It finds out which code the attempt runs.
    code: Option<JoinHandle<()>>,
}

async fn supervise(
    mut supervisor: Supervisor,
    epoch: Instant,
    inputs: async_channel::Receiver<Input>,
    mut outbox: Outbox<Command>,
    uplink: UnboundedSender<Outgoing>,
    lifelines: Lifelines,
) {
    loop {
        while let Some(command) = supervisor.poll_command() {
            match command {
                Command::Send(envelope) => drop(uplink.send(Outgoing::Message(envelope))),
                Command::Reconnect { follows } => {
                    drop(uplink.send(Outgoing::Reconnect { follows }))
                }
                Command::Sweep {
                    grace: Duration::ZERO,
                } => {
                    lifelines.cut();
                    outbox.push(command);
                }
                Command::Exit(_) => {
                    drop((inputs, uplink));
                    outbox.push(command);
                    return outbox.flush().await;
                }
                _ => outbox.push(command),
            }
        }
        match outbox
            .wait_for(&inputs, supervisor.deadline().map(|at| epoch + at))
            .await
        {
            Some(input) => supervisor.handle(epoch.elapsed(), input),
            None => supervisor.handle_timeout(epoch.elapsed()),
        }
    }
}

fn replace_task(slot: &mut Option<AbortHandle>, task: impl Future<Output = ()> + 'static) {
    if let Some(earlier) = slot.replace(spawn_local(task).abort_handle()) {
        earlier.abort();
    }
}

impl Agent {
    /// Starts the supervisor. The caller carries its messages, on the supervision thread.
    pub fn start(
        config: Config,
        mut store: StoreListener,
        worker: Rc<Worker>,
        hub: Rc<Hub>,
    ) -> std::io::Result<(Self, Uplink)> {
        let ((inbox, inputs), (outbox, commands), epoch) =
            (Inbox::new(), Outbox::new(), Instant::now());
        let ((uplink, outgoing), (done, finished)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let supervisor = Supervisor::new(
            Duration::ZERO,
            config.join.clone(),
            config.group.stop.grace,
            config.coordinator_decides_term,
        );
        let lifelines = Lifelines::default();
        worker.supervision()?.spawn(supervise(
            supervisor,
            epoch,
            inputs,
            outbox,
            uplink,
            lifelines.clone(),
        ));
        let facts = NodeFacts {
            host: config.join.host.clone(),
            env: config.env.clone(),
            run_state: config.state.clone(),
            ..NodeFacts::default()
        };
        let context = Rc::new(Context {
            config,
            worker,
            hub,
            supervisor: inbox.clone(),
            epoch,
            lifelines,
            holds_uploads: Default::default(),
        });
        store.warn_through(&context);
        let agent = Self {
            terminals: context.config.terminals,
            health: NodeHealth::new(&context),
            saves: SaveWatcher::new(&context),
            ports: Default::default(),
            preloader: Preloader::for_job(&context),
            context,
            commands,
            done,
            finished,
            store,
            facts,
            run: None,
            ranks: None,
            subjects: Vec::new(),
            store_port: 0,
            published: None,
            stage: None,
            sweep: None,
            code: None,
        };
        Ok((
            agent,
            Uplink {
                incoming: inbox,
                outgoing,
            },
        ))
    }

    /// Runs until the job ends for this node.
    pub async fn run(mut self, signals: &mut SignalEvents) -> AgentExit {
        loop {
            tokio::select! {
                biased;
                Some(done) = self.finished.recv() => self.take_in(done),
                Some(signal) = signals.recv() => self.handle_signal(signal),
                Ok(command) = self.commands.recv() => {
                    if let Some(exit) = self.carry_out(command).await {
                        return exit;
                    }
                }
            }
        }
    }

    fn tell(&self, input: Input) {
        self.context.supervisor.send(input);
    }

    fn handle_signal(&mut self, event: SignalEvent) {
        match event {
            SignalEvent::Interrupt(interrupt) => self.tell(Input::Interrupt(interrupt)),
            // A scheduler sends its checkpoint signal to every role, and a service would die of it.
            SignalEvent::Pass(_) if self.context.config.group.is_service() => {}
            SignalEvent::Pass(signal) => self.tell(Input::Signal(signal)),
            SignalEvent::Resize => {
                self.terminals = Terminals::of_this_process();
                if let Some(ranks) = &mut self.ranks {
                    ranks.resize(self.terminals);
                }
            }
            SignalEvent::Stopped(pid, signal) => {
                if let Some(subject) = self
                    .subjects
                    .iter()
                    .find(|subject| subject.pid == Some(pid))
                {
                    self.context.notice(format!("warning: rank {} was stopped by {signal}; `kill -CONT {pid}` lets it go on", subject.rank));
                }
            }
            SignalEvent::GuardGone => {
                let host = &self.facts.host;
                self.tell(Input::Abandon(
                    Cause::new(Kind::NodeLost, format!("rankrun was killed on {host}")).on(host),
                ));
            }
        }
    }

    fn take_in(&mut self, done: Done) {
        match done {
            Done::Stage(round, facts, report) => {
                self.facts = *facts;
                self.tell(Input::StageDone(round, *report));
            }
            Done::Spawn => self.tell(Input::Spawned),
            Done::Linger => self.tell(Input::Lingered),
            Done::Sweep(survivors) => self.tell(Input::Swept(survivors)),
            Done::Rank(event) => self.rank_changed(event),
        }
    }

    fn rank_changed(
        &mut self,
        RankEvent {
            attempt,
            local,
            change,
        }: RankEvent,
    ) {
        let Some(ranks) = self.ranks.as_ref().filter(|ranks| ranks.attempt == attempt) else {
            return;
        };
        if let Some(subject) = self.subjects.get_mut(local.0 as usize) {
            subject.pid = if let ranks::Change::Started(pid) = change {
                Some(pid)
            } else {
                None
            };
        }
        match change {
            ranks::Change::Started(pid) => {
                self.health.rank_started(local, pid);
                self.tell(Input::RankStarted(local, pid));
            }
            ranks::Change::Ended(ending) => {
                let status = ending.status();
                let tail = rankrun_sys::panics::contain(|| ranks.output_tail(local, ending));
                if let Some(cause) = self.health.rank_ended(local, !status.succeeded()) {
                    self.tell(Input::Fault(cause));
                }
                self.tell(Input::RankExited(local, status, tail.unwrap_or_default()));
            }
        }
    }

    /// Gives the outcome if the command was the last.
    async fn carry_out(&mut self, command: Command) -> Option<AgentExit> {
        let context = Rc::clone(&self.context);
        match command {
            Command::Send(_) | Command::Reconnect { .. } => {}
            Command::Welcomed(run) => {
                rankrun_output::debug_log::keep_in(&run.dir);
                self.run = Some(run);
            }
            Command::RunStage { round, stage } => self.run_stage(round, stage),
            Command::OpenStore { round } => {
                let (group, facts) = (&context.config.group, &self.facts);
                let owner = rankrun_plan::Scope {
                    group,
                    run: self.run.as_ref()?,
                    facts,
                    position: None,
                }
                .store_owner();
                let offer = self.store.open(facts, facts.main_interface(group), owner);
                context.send(ToCoordinator::StoreOpened { round, offer });
            }
            Command::Probe {
                round,
                address,
                port,
                mark,
            } => drop(spawn_local(async move {
                let probe = rankrun_store::probe((address, port).into(), mark);
                let from = rankrun_sys::tasks::timeout(PROBE_TIMEOUT, probe)
                    .await
                    .ok()
                    .flatten();
                context.send(ToCoordinator::Probed { round, from });
            })),
            Command::Preflight { round, order } => {
                self.health
                    .inspect(self.run.as_ref()?, &self.facts, round, order)
            }
            Command::Spawn(assignment) => {
                self.store
                    .attempt_began(&assignment, &context.config.group, &self.facts)
                    .await;
                if let Err(why) = self.spawn(&assignment).await {
                    let host = &self.facts.host;
                    self.tell(Input::Fault(
                        Cause::of_error(
                            Kind::Environment,
                            format!("{host} cannot start its ranks"),
                            context
                                .config
                                .group
                                .masker(&self.facts.exported_env())
                                .output(&why.to_string()),
                        )
                        .on(host),
                    ));
                }
                let _ = self.done.send(Done::Spawn);
            }
            Command::DumpStacks { round } => self.stack_dump(round),
            Command::Profile(order) => self.profile(order),
            Command::WatchSaves { round } => self.saves.look_now(round),
            Command::CheckHealth { round } => self.ranks.as_mut()?.check_health(round),
            Command::SignalGroups(signal) => self.ranks.as_mut()?.signal(signal, true),
            Command::SignalRanks(signal) => self.ranks.as_mut()?.signal(signal, false),
            Command::Linger => {
                let (linger, done) = (self.ranks.as_ref()?.linger(), self.done.clone());
                replace_task(&mut self.sweep, async move {
                    linger.await;
                    drop(done.send(Done::Linger))
                });
            }
            Command::Sweep { grace } => self.sweep(grace)?,
            Command::HoldUploads(holds) => drop(context.holds_uploads.send_replace(holds)),
            Command::ReleaseRanks => {
                self.ranks = None;
                self.store.attempt_ended();
            }
            Command::WindUp { was_told } => {
                context.config.shipping.as_ref()?.job_has_ended(was_told)
            }
            Command::Print(text) => context.hub.say(&text),
            Command::Exit(exit) => {
                replace_task(&mut self.stage, async {});
                return Some(exit);
            }
        }
        None
    }

    /// What the attempt has left for the run directory is sent before the coordinator hears of its end.
    fn sweep(&mut self, grace: Duration) -> Option<()> {
        let (ranks, run_dir) = (self.ranks.as_ref()?, self.run.as_ref()?.dir.clone());
        let (sweep, attempt, done) = (ranks.sweep(grace), ranks.attempt, self.done.clone());
        let (context, code, saves) = (
            Rc::clone(&self.context),
            self.code.take(),
            Rc::clone(&self.saves),
        );
        let ray_dir = self
            .run
            .as_ref()
            .zip(self.facts.prepared.position)
            .filter(|_| context.config.group.is_ray_node());
        let ray_dir = ray_dir.map(|(run, position)| rankrun_plan::ray_dir(run, position.node_rank));
        let folders = self
            .subjects
            .iter()
            .filter_map(|subject| subject.folder.clone())
            .collect();
        replace_task(&mut self.sweep, async move {
            let survivors = sweep.await;
            let send_records = async {
                saves.attempt_ended().await;
                stack_dump::keep_timeout_dumps(&context, attempt, folders, run_dir).await;
                if let Some(dir) = ray_dir {
                    crate::ray::keep_logs(&context, attempt, dir).await;
                }
                if let Some(code) = code {
                    code.await.ignore("recording the code");
                }
            };
            rankrun_sys::tasks::timeout(RECORDS_TIMEOUT, send_records)
                .await
                .ignore("sending the attempt's records");
            drop(done.send(Done::Sweep(survivors)));
        });
        Some(())
    }

    fn run_stage(&mut self, round: Round, stage: Stage) {
        let Some(run) = self.run.clone() else {
            return;
        };
        let (context, mut facts) = (Rc::clone(&self.context), Box::new(self.facts.clone()));
        let (health, preloader) = (Rc::clone(&self.health), self.preloader.clone());
        let (done, saves) = (self.done.clone(), Rc::clone(&self.saves));
        let ports_taken = self.ports.follow(&stage, &facts.host);
        replace_task(&mut self.stage, async move {
            let mut report = match ports_taken {
                Ok(ports_taken) => StageReport {
                    ports_taken,
                    ..steps::run(&context, &run, &stage, &mut facts).await
                },
                Err(cause) => StageReport {
                    failure: Some(cause),
                    ..StageReport::default()
                },
            };
            if report.failure.is_none() {
                report.failure = health.prepare(&run, &stage, &mut facts).await.err();
            }
            match &stage {
                _ if report.failure.is_some() => {}
                Stage::ChooseCheckpoint(history) => {
                    match checkpoints::choose(&context, &run, &mut facts, history.clone()).await {
                        Ok(choice) => {
                            saves.note_chosen(choice.chosen.clone());
                            report.checkpoint = choice;
                        }
                        Err(cause) => report.failure = Some(cause),
                    }
                }
                Stage::Before { node_rank, .. } if node_rank.0 == 0 => {
                    report.failure = saves.prepare(&run, &facts).await.err()
                }
                _ => {}
            }
            if let Some(preloader) = preloader.filter(|_| report.failure.is_none()) {
                preloader.follow(&run, &stage, &facts).await;
            }
            if let Stage::Before { node_rank, .. } = stage
                && node_rank.0 == 0
                && context.config.group.launcher == rankrun_model::spec::Launcher::Mpi
            {
                let env = facts.exported_env();
                let found = crate::mpi::find_installation(&context.worker.children, &env).await;
                let agent_step = context.config.step_name.clone();
                context.send(ToCoordinator::FoundMpi(MpiInstallation {
                    agent_step,
                    ..found
                }));
            }
            if matches!(stage, Stage::After { .. }) && context.config.shipping.is_some() {
                for loss in context.hub.flush().await {
                    context.send(ToCoordinator::OutputLost(loss));
                }
            }
            report.failure = report
                .failure
                .map(|cause| cause.masked(&context.config.group.masker(&facts.exported_env())));
            let _ = done.send(Done::Stage(round, facts, Box::new(report)));
        });
    }

    async fn spawn(&mut self, assignment: &Assignment) -> Result<(), Error> {
        let done = self.done.clone();
        let masker = self.context.config.group.masker(&self.facts.exported_env());
        let ranks = self.ranks.insert(Ranks::new(
            Rc::clone(&self.context),
            assignment.attempt,
            &self.facts.cwd,
            masker.clone(),
            Rc::new(move |event| drop(done.send(Done::Rank(event)))),
        ));
        let (config, facts) = (&self.context.config, &self.facts);
        let run = self
            .run
            .as_ref()
            .ok_or_else(|| std::io::Error::other("it has not joined"))?;
        if assignment.place.procs != facts.procs {
            return Err(Error::RankCount {
                counted: facts.procs,
                assigned: assignment.place.procs,
            });
        }
        let node = rankrun_plan::Node {
            group: &config.group,
            run,
            facts,
            assignment,
            in_agent_step: config.in_agent_step,
        };
        let plans = rankrun_plan::plan(node)?;
        ranks.probe_with(Prober::new(&self.context, node.scope()).await);
        if config.group.is_ray_node() {
            crate::ray::make_dir(&rankrun_plan::ray_dir(run, assignment.place.node_rank))?;
        }
        self.health.attempt_began(run, facts, assignment);
        self.saves
            .attempt_began(assignment.attempt, assignment.place.node_rank.0 == 0);
        let temp_dir = &self.context.worker.temp_dir;
        let subject = |plan: &rankrun_model::RankPlan| stack_dump::Target {
            rank: plan.rank,
            pid: None,
            error: None,
            folder: rankrun_plan::gets_bootstrap(&config.group, &plan.argv)
                .then(|| temp_dir.path().ok())
                .flatten()
                .map(|root| root.join(format!("stacks/{}-{}", assignment.attempt, plan.rank))),
        };
        (self.subjects, self.store_port) =
            (plans.iter().map(subject).collect(), assignment.main_port);
        let forks = async { self.preloader.as_ref()?.forks(&plans, facts).await };
        let (preload_spec, forks) = forks.await.unzip();
        let mut forks = forks.into_iter().flatten();
        let started = plans
            .iter()
            .zip(&self.subjects)
            .try_for_each(|(plan, subject)| {
                let fork = forks.next().flatten().zip(preload_spec.as_ref());
                ranks.start(
                    run,
                    plan,
                    &facts.env,
                    self.terminals,
                    subject.folder.as_deref(),
                    fork,
                )
            });
        self.published =
            crate::visit::publish(config, &run.uuid, &plans, &self.subjects, &facts.env)
                .ignore("publishing the ranks for `rankrun exec`");
        if assignment.place.node_rank.0 == 0 && config.state.snapshot.is_none() {
            self.code = Some(spawn_local(crate::code::record(
                Rc::clone(&self.context),
                assignment.attempt,
                facts.cwd.clone(),
                masker.clone(),
            )));
        }
        let plans = plans.into_iter().map(|plan| plan.masked(&masker)).collect();
        self.context.send(ToCoordinator::Planned {
            attempt: assignment.attempt,
            plans,
        });
        Ok(started?)
    }
}
