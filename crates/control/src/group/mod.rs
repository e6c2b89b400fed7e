//! A group's decisions: who takes part, when an attempt starts and stops, and how the group ends.
//!
//! ```text
//! Rendezvous ► Preparing (once, checkpoint, before, store, probes) ─► Running ─► Ending ─► Done
//!     ▲                                                                  │          ▲
//!     └─────────────────────── restart ──────────────────────────────────┴─► Held ──┘
//! ```

mod absence;
mod bad_hosts;
mod checkpoints;
mod ending;
mod hang;
mod health;
mod hold;
mod liveness;
mod planned;
mod policy;
mod ports;
mod preflight;
mod preparing;
mod rendezvous;
mod replacement;
mod requests;
mod role;
mod roster;
mod running;
mod stragglers;

pub(crate) use requests::{NOT_RUNNING, stopped_on_request};
pub(crate) use role::{Downtime, Verdict};

use crate::state::{GroupState, PendingEvent};

use crate::wire::{
    MpiInstallation, MpiLaunch, NodeTimeouts, Round, SETUP, ToAgent, ToCoordinator, Upload,
};
use planned::{Await, Then};
use rankrun_model::health::Sample;
use rankrun_model::spec::{Deadline, GroupSpec};
use rankrun_model::stack_dump::StackDump;
use rankrun_model::{
    Answer, Attempt, Cause, EventKind, Interrupt, Kind, NodeId, RankPlan, RunInfo, Signal, Stage,
    StopMode, Summary,
};
use rankrun_plan::JobSize;
use roster::Roster;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct GroupSettings {
    pub run: RunInfo,
    pub size: JobSize,
    /// Tells this job from another on the same port.
    pub job_key: String,
    /// The nodes' names in order, where they are known beforehand.
    pub expected: Vec<String>,
    /// rankrun started the agents, so no further one will come.
    pub launcher_starts_agents: bool,
    pub spec: GroupSpec,
}

impl GroupSettings {
    /// An agent joins only once its image is imported, which may take any time. If that fails, the
    /// exit of its `srun` or `ssh` ends the wait.
    fn join_timeout(&self) -> Duration {
        const A_YEAR: Duration = Duration::from_secs(365 * 86_400);
        let timeout = self.spec.rendezvous.join_timeout;
        let is_default = timeout == rankrun_model::spec::Rendezvous::default().join_timeout;
        if self.launcher_starts_agents && is_default && self.spec.container.is_some() {
            A_YEAR
        } else {
            timeout
        }
    }

    /// Whether nodes have steps to run after their ranks, so that the job needs them to the end.
    fn has_after_steps(&self) -> bool {
        let outcome = Box::new(Summary::success());
        !rankrun_plan::job_steps(&self.spec, &Stage::After { outcome }).is_empty()
    }
}

/// What the job's coordinator does for the group.
#[derive(Debug)]
pub(crate) enum Command {
    Send(NodeId, ToAgent),
    /// Close the node's connection once what was sent has left.
    Close(NodeId),
    Lost(NodeId),
    Task(GroupTask),
    Exit(Summary),
}

/// What the driver does for the group.
#[derive(Clone, Debug, PartialEq)]
pub enum GroupTask {
    Record(PendingEvent),
    RecordPlans(Attempt, Vec<RankPlan>),
    /// With the host that took them.
    RecordSamples(String, Vec<(jiff::Timestamp, Sample)>),
    /// Answer with [`GroupCoordinator::handle_recorded`].
    RecordUpload {
        node: NodeId,
        host: String,
        upload: Upload,
    },
    RecordDiff(Attempt, String),
    RecordStacks(StackDump),
    /// With the name of the request.
    Answer(String, Answer),
    /// An attempt has failed and another follows. The text says how it is counted.
    AnnounceRestart(Cause, String),
    /// The job has failed, and waits this long for `rankrun restart`.
    AnnounceHold(Summary, Duration),
    /// Start agents again on these of the group's nodes.
    StartAgents {
        generation: u32,
        positions: Vec<u32>,
    },
    /// Run `srun` or `mpirun`, and answer when it has exited.
    StartMpi(MpiLaunch),
    /// The attempt has ended, so its MPI launcher must too.
    StopMpi,
    /// The group has ended.
    RecordOutcome(Summary),
}

#[derive(Debug)]
enum Phase {
    Rendezvous(rendezvous::Rendezvous),
    Preparing(preparing::Preparing),
    Running(Box<running::Running>),
    Held(Box<hold::Held>),
    Ending(ending::Ending),
    Done,
}

impl Phase {
    fn name(&self) -> &'static str {
        match self {
            Self::Rendezvous(_) => "waiting for nodes",
            Self::Preparing(_) => "preparing an attempt",
            Self::Running(_) => "running",
            Self::Held(_) => "held",
            Self::Ending(_) => "ending",
            Self::Done => "over",
        }
    }
}

#[derive(Debug)]
pub struct GroupCoordinator {
    settings: GroupSettings,
    roster: Roster,
    bad_hosts: bad_hosts::BadHosts,
    phase: Phase,
    logged_phase: &'static str,
    state: GroupState,
    /// The attempts that had begun before this coordinator did.
    earlier_attempts: u32,
    round: Round,
    once_done: bool,
    /// No attempt starts before this: a lost node must have killed its ranks, or a back-off pass.
    fence: Duration,
    timeouts: NodeTimeouts,
    next_node_check: Option<Duration>,
    /// When a node was last found silent.
    last_outage: Option<Duration>,
    /// Hosts whose return has not been reported yet.
    reachable_again: Vec<String>,
    /// By position, the generations of the agents that were started again.
    starts: BTreeMap<u32, Vec<u32>>,
    route: Option<preparing::KnownRoute>,
    resumed: bool,
    resumption: checkpoints::Resumption,
    /// That of the latest attempt that failed.
    last_failure: Option<Summary>,
    preflight: Option<preflight::Preflight>,
    /// What the last preflight found, so that a restart does not repeat it.
    findings: Vec<rankrun_model::findings::Finding>,
    stack_dump: Option<hang::PendingStackDump>,
    /// Why the job is stopped, where the signal that does it would not say.
    stop_cause: Option<Cause>,
    /// The requests that the next stack dump answers.
    awaiting_stacks: Vec<String>,
    mpi: MpiInstallation,
    role: role::RoleState,
    terminations: replacement::Terminations,
    commands: VecDeque<Command>,
}

impl GroupCoordinator {
    /// `opening` is recorded first.
    pub fn new(
        now: Duration,
        settings: GroupSettings,
        mut state: GroupState,
        opening: Vec<EventKind>,
    ) -> Self {
        let record = |kind| Command::Task(GroupTask::Record(state.record(None, kind)));
        let commands = opening.into_iter().map(record).collect();
        Self {
            phase: Phase::Rendezvous(rendezvous::Rendezvous::new(now, None)),
            logged_phase: "",
            earlier_attempts: state.attempts,
            timeouts: NodeTimeouts::of(&settings.spec.restart, settings.size),
            // Roles take their turns at these steps, which is not worth it where there are none.
            once_done: settings.spec.role.is_some()
                && rankrun_plan::job_steps(
                    &settings.spec,
                    &Stage::Once {
                        is_continued: false,
                    },
                )
                .is_empty(),
            settings,
            roster: Roster::new(state.members.clone()),
            bad_hosts: Default::default(),
            stack_dump: None,
            stop_cause: None,
            state,
            round: 0,

            fence: now,
            next_node_check: None,
            last_outage: None,
            reachable_again: Vec::new(),
            starts: BTreeMap::new(),
            route: None,
            resumed: false,
            resumption: Default::default(),
            last_failure: None,
            preflight: None,
            findings: Vec::new(),
            awaiting_stacks: Vec::new(),
            mpi: MpiInstallation::default(),
            role: Default::default(),
            terminations: Default::default(),
            commands,
        }
    }

    pub fn settings(&self) -> &GroupSettings {
        &self.settings
    }

    pub fn state(&self) -> &GroupState {
        &self.state
    }

    pub(crate) fn poll_command(&mut self) -> Option<Command> {
        let phase = self.phase.name();
        if std::mem::replace(&mut self.logged_phase, phase) != phase {
            tracing::debug!(attempt = self.state.attempts, "the job is {phase}");
        }
        self.commands.pop_front()
    }

    pub fn deadline(&self) -> Option<Duration> {
        let phase = match &self.phase {
            Phase::Rendezvous(rendezvous) => Some(rendezvous.wake_at),
            Phase::Preparing(preparing) => preparing.deadline,
            Phase::Running(running) => {
                // Ranks that are being looked at are not stopped yet.
                let settle = running
                    .settle_until
                    .filter(|_| !running.awaits_stack_dump());
                settle
                    .into_iter()
                    .chain(running.plan_deadline())
                    .chain(self.terminations.wait_until)
                    .chain(running.stragglers.deadline())
                    .chain(self.ready_deadline())
                    .chain(running.silence_due(hang::HangTimeouts::of(&self.settings.spec.restart)))
                    .min()
            }
            Phase::Held(held) => Some(held.until),
            Phase::Ending(_) => None,
            Phase::Done => return None,
        };
        let dump = self.stack_dump.as_ref().map(|stack_dump| stack_dump.until);
        phase
            .into_iter()
            .chain(self.next_node_check)
            .chain(dump)
            .min()
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        if self.next_node_check.is_some_and(|at| now >= at) {
            self.next_node_check = Some(now + self.timeouts.ping_interval());
            self.check_nodes(now);
            self.check_absent(now);
        }
        self.watch(now);
        match self.phase {
            Phase::Rendezvous(_) => self.try_to_start(now),
            Phase::Preparing(_) => self.preparing_timeout(now),
            Phase::Running(_) => {
                self.advance_plan(now, None);
                self.watch_stragglers(now);
                self.check_ready_deadline(now);
                self.settle(now);
                if self
                    .terminations
                    .wait_until
                    .take_if(|until| now >= *until)
                    .is_some()
                {
                    self.conclude_if_due(now);
                }
            }
            Phase::Held(ref held) if now >= held.until => self.end_hold(),
            Phase::Held(_) | Phase::Ending(_) | Phase::Done => {}
        }
    }

    pub fn handle_message(&mut self, now: Duration, id: NodeId, message: ToCoordinator) {
        let Some(node) = self.roster.get(id) else {
            return;
        };
        message.log(&node.join.host);
        self.heard_from(now, id);
        match message {
            ToCoordinator::Join(_) | ToCoordinator::Resume(_) => {}
            ToCoordinator::FoundMpi(installation) => self.mpi = installation,
            ToCoordinator::Ping { sent } => self.send(id, ToAgent::Pong { sent }),
            ToCoordinator::StageDone { round, report } => match self.phase {
                Phase::Ending(_) => self.after_done(id, round, *report),
                _ if round == SETUP => self.setup_done(now, id, *report),
                _ => self.stage_done(now, id, round, *report),
            },
            ToCoordinator::StoreOpened { round, offer } => self.store_opened(now, id, round, offer),
            ToCoordinator::Probed { round, from } => self.probed(now, id, round, from),
            ToCoordinator::Planned { attempt, plans } => self.planned(id, attempt, plans),
            ToCoordinator::RankStarted { attempt, rank, pid } => {
                self.rank_started(now, id, attempt, rank, pid)
            }
            ToCoordinator::RankExited { attempt, exit } => {
                self.rank_exited(now, id, attempt, *exit)
            }
            ToCoordinator::Fault { attempt, cause } => {
                self.bad_hosts.note_cause(&cause);
                self.handle_fault(now, attempt, Summary::failure(cause))
            }
            ToCoordinator::Cleared { attempt } => self.cleared(now, id, attempt),
            ToCoordinator::Progress { attempt, signalled } => {
                self.progressed(now, attempt, signalled)
            }
            ToCoordinator::StacksDumped { round, snapshot } => {
                self.stacks_dumped(now, id, Some((round, snapshot)))
            }
            ToCoordinator::Preloaded { modules, waited } => self.record(
                Some(id),
                EventKind::Preloaded {
                    modules,
                    waited: waited.as_secs_f64(),
                },
            ),
            ToCoordinator::Saves {
                attempt,
                answers,
                report,
            } => self.saves_reported(now, attempt, answers, report),
            ToCoordinator::Profiled {
                round,
                ranks,
                missing,
            } => self.profiled(now, id, round, ranks, missing),
            ToCoordinator::BadLoss {
                attempt,
                rank,
                step,
                loss,
            } => {
                if self
                    .running(attempt)
                    .is_some_and(|running| !std::mem::replace(&mut running.has_bad_loss, true))
                {
                    self.record(Some(id), EventKind::BadLoss { rank, step, loss });
                }
            }
            ToCoordinator::Breakpoint {
                attempt,
                rank,
                place,
            } => self.at_breakpoint(now, id, attempt, rank, place),
            ToCoordinator::Health {
                attempt,
                answers,
                problem,
            } => self.health_reported(now, id, attempt, answers, problem),
            ToCoordinator::Degraded => self.move_away(now, &[id], "has a GPU that needs repair"),
            ToCoordinator::Interrupted(interrupt) => self.node_interrupted(now, id, interrupt),
            ToCoordinator::OutputLost(loss) => self.record(Some(id), EventKind::OutputLost(loss)),
            ToCoordinator::PreflightDone { round, answer } => self.checked(now, id, round, answer),
            ToCoordinator::Sampled(samples) => {
                self.task(GroupTask::RecordSamples(self.roster.host(id), samples))
            }
            ToCoordinator::Upload(upload) => self.task(GroupTask::RecordUpload {
                node: id,
                host: self.roster.host(id),
                upload,
            }),
            ToCoordinator::LeftBehind(processes) => {
                self.record(Some(id), EventKind::LeftoversKilled { processes })
            }
            ToCoordinator::Code {
                attempt,
                code,
                diff,
            } => {
                self.record(Some(id), EventKind::CodeRecorded { code });
                if !diff.is_empty() {
                    self.task(GroupTask::RecordDiff(attempt, diff));
                }
            }
            ToCoordinator::Notice(text) => self.record(Some(id), EventKind::Notice { text }),
        }
    }

    /// A signal that ends the job has reached the coordinator's own process.
    pub fn handle_interrupt(&mut self, interrupt: Interrupt) {
        self.cancel(interrupt, None);
    }

    /// Ends a job that is still short of nodes.
    pub fn handle_give_up(&mut self, summary: Summary) {
        if let Phase::Rendezvous(_) = self.phase {
            self.end(summary);
        }
    }

    pub fn handle_recorded(&mut self, id: NodeId) {
        self.send(id, ToAgent::Recorded);
    }

    /// A signal for every rank of the job.
    pub fn handle_signal(&mut self, signal: Signal) {
        self.record(None, EventKind::Signalled { signal });
        if let Phase::Running(running) = &self.phase {
            self.broadcast(running.busy_nodes(), &ToAgent::Pass(signal));
        }
    }

    /// Numbers and records an event of the driver's own.
    pub fn handle_event(&mut self, kind: EventKind) {
        self.record(None, kind);
    }

    /// Gives the reason for the interrupt that follows.
    pub fn handle_stop_cause(&mut self, cause: Cause) {
        self.stop_cause = Some(cause);
    }

    /// Ends the job for `cause`. The ranks have `timeout` to save.
    pub fn handle_deadline(
        &mut self,
        now: Duration,
        cause: Cause,
        deadline: &Deadline,
        timeout: Duration,
    ) {
        let (why, until) = (cause.what.clone(), now + timeout);
        let summary = Summary::stopped(cause, Signal::TERM);
        let (signal, has_checkpoints) = (
            deadline.signal_for(&self.settings.spec),
            self.settings.spec.checkpoints.is_some(),
        );
        match self.phase {
            Phase::Rendezvous(_) | Phase::Preparing(_) => self.end(summary),
            Phase::Running(_) => {
                let (then, awaits) = (
                    Then::End(summary.clone().into()),
                    Await::NewCheckpoint { until: Some(until) },
                );
                if !(has_checkpoints && self.plan_stop(now, then, awaits, why)) {
                    self.drain(until, signal.filter(|_| !has_checkpoints), summary);
                }
            }
            Phase::Held(_) => self.end_hold(),
            Phase::Ending(_) | Phase::Done => {}
        }
    }

    /// The hosts that have been lost, or have had a fault of their own.
    pub fn bad_hosts(&self) -> Vec<String> {
        self.bad_hosts.among(self.roster.ever_joined())
    }

    /// Whether other nodes could fare better than those on which the job ended for `cause`.
    pub fn is_nodes_fault(&self, cause: &Cause) -> bool {
        match cause.kind {
            Kind::CheckFailed => cause
                .host
                .as_ref()
                .is_some_and(|host| self.bad_hosts().contains(host)),
            kind => kind.is_node_fault(),
        }
    }

    /// Of the agents that rankrun started, too few are left for another attempt.
    fn has_too_few_nodes(&self) -> bool {
        self.settings.launcher_starts_agents && self.remaining() < self.bounds().0
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.state.attempts > self.earlier_attempts
    }

    pub(crate) fn stopped_by(&self, signal: Signal, host: Option<String>) -> Summary {
        match self.stop_cause.clone() {
            Some(cause) => Summary::stopped(cause, signal),
            None => Summary::stopped_by(signal, host),
        }
    }

    fn cancel(&mut self, interrupt: Interrupt, host: Option<String>) {
        let summary = self.stopped_by(interrupt.signal, host);
        match self.phase {
            Phase::Rendezvous(_) | Phase::Preparing(_) => self.end(summary),
            Phase::Running(_) => self.cancel_attempt(interrupt, summary),
            Phase::Held(_) => self.end_hold(),
            Phase::Ending(_) => self.interrupt_ending(interrupt, summary),
            Phase::Done => {}
        }
    }

    /// Where nodes come and go, a signal to one launcher means only that its node leaves.
    fn node_interrupted(&mut self, now: Duration, id: NodeId, interrupt: Interrupt) {
        let could_go_on = !self.settings.launcher_starts_agents
            && interrupt.mode != StopMode::WaitForScheduler
            && policy::has_restarts_left(&self.state.budget, &self.settings.spec);
        let in_attempt = self.roster.is_selected(id) || !self.has_begun();
        let Some(node) = self.roster.get_mut(id) else {
            return;
        };
        let host = node.join.host.clone();
        let is_ending = match &self.phase {
            Phase::Running(running) => running.is_cancelled(),
            phase => matches!(phase, Phase::Ending(_) | Phase::Held(_)),
        };
        if in_attempt && !could_go_on || is_ending {
            return self.cancel(interrupt, Some(host));
        }
        node.leaving = Some(Summary::stopped_by(interrupt.signal, Some(host.clone())));
        let cause = Cause::new(
            Kind::NodeLost,
            format!("{host} left the job on {}", interrupt.signal),
        )
        .on(host);
        match &self.phase {
            Phase::Running(running) if running.is_busy(id) => {
                self.handle_fault(now, self.attempt(), Summary::failure(cause));
            }
            _ => {
                self.dismiss(id);
                self.node_gone(now, id, cause);
            }
        }
    }

    fn node_gone(&mut self, now: Duration, id: NodeId, cause: Cause) {
        // It may come back with other addresses.
        self.route.take_if(|route| route.members.contains(&id));
        match self.phase {
            Phase::Rendezvous(_) => self.rendezvous_without(now, cause),
            Phase::Preparing(_) => self.prepare_without(now, id, cause),
            Phase::Running(_) => self.run_without(now, id, cause),
            Phase::Held(_) if self.has_too_few_nodes() => self.end_hold(),
            Phase::Held(_) => {}
            Phase::Ending(_) => self.end_without(id, cause),
            Phase::Done => {}
        }
        self.stacks_dumped(now, id, None);
    }

    /// Sends off a node that is parting.
    fn dismiss(&mut self, id: NodeId) {
        if let Some(summary) = self.roster.get_mut(id).and_then(|node| node.leaving.take()) {
            self.send(id, ToAgent::Dismissed(summary));
            self.roster.remove(id);
            self.commands.push_back(Command::Close(id));
        }
    }

    /// The attempt that is running or last ran; before any, the first.
    fn attempt(&self) -> Attempt {
        self.state.attempt()
    }

    fn next_round(&mut self) -> Round {
        self.round += 1;
        self.round
    }

    fn send(&mut self, id: NodeId, message: ToAgent) {
        if let Some(node) = self.roster.get(id) {
            message.log(&node.join.host);
            self.commands.push_back(Command::Send(id, message));
        }
    }

    fn broadcast(&mut self, ids: Vec<NodeId>, message: &ToAgent) {
        for id in ids {
            self.send(id, message.clone());
        }
    }

    fn task(&mut self, task: GroupTask) {
        self.commands.push_back(Command::Task(task));
    }

    fn record(&mut self, id: Option<NodeId>, kind: EventKind) {
        tracing::debug!(node = ?id, "event: {kind:?}");
        let node = id.and_then(|id| Some((id, self.roster.get(id)?.join.host.clone())));
        let event = self.state.record(node, kind);
        self.task(GroupTask::Record(event));
    }

    /// Tells the user, at every launcher that has a console of its own.
    fn notice(&mut self, text: String) {
        if !self.settings.launcher_starts_agents {
            self.broadcast(self.roster.remote_ids(), &ToAgent::Notice(text.clone()));
        }
        self.record(None, EventKind::Notice { text });
    }
}
