//! One attempt: watches its ranks, stops them together, and finds out why once all are gone.

mod conclusion;

use super::checkpoints::Saves;
use super::hang::{HangTimeouts, HangWatch};
use super::health::Health;
use super::planned::{Await, PlannedStop, Then};
use super::policy;
use super::stragglers::StragglerWatch;
use super::{GroupCoordinator, GroupTask, Phase, Verdict};
use crate::wire::{MpiLaunch, MpiNode, ToAgent};
use rankrun_diagnose::{TimedExit, blame, first_own_failure, hang, victims};
use rankrun_model::spec::Launcher;
use rankrun_model::stack_dump::StackDump;
use rankrun_model::{
    Assignment, Attempt, Cause, EventKind, ExitStatus, Interrupt, Kind, Member, NodeId, Place,
    Rank, RankExit, RankPlan, Signal, Summary,
};
use rankrun_text as text;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// When a victim exits first, the culprit is on its way out. A signal now would hide its status.
const WAIT_FOR_CULPRIT: Duration = Duration::from_secs(3);
/// A rank that died of TERM may only have got the scheduler's signal a moment before we do.
const WAIT_FOR_SIGNAL: Duration = Duration::from_millis(200);

/// Once one rank has saved and left, the others have this long to do the same.
const WAIT_FOR_SAVERS: Duration = Duration::from_secs(1800);

#[derive(Debug)]
pub struct Running {
    places: BTreeMap<NodeId, Place>,
    world_size: u32,
    started: u32,
    /// Nodes that may still have processes.
    busy: BTreeSet<NodeId>,
    exits: Vec<TimedExit>,
    plans: Vec<RankPlan>,
    pub settle_until: Option<Duration>,
    stopping: bool,
    /// The stops that every node has been sent. Each agent reports the same signal from a scheduler.
    sent_stops: Vec<Interrupt>,
    /// The attempt ends because of an outage.
    is_outage: bool,
    reason: Option<Reason>,
    /// A node that was lost after its ranks had succeeded.
    lost_after_success: Option<Cause>,
    pub watch: HangWatch,
    timeout_dump: TimeoutDump,
    /// The ranks have been asked for a checkpoint, and have until `settle_until` whatever one does.
    draining: bool,
    pub plan: Option<PlannedStop>,
    pub saves: Saves,
    pub stragglers: StragglerWatch,
    pub has_bad_loss: bool,
    pub health: Health,
    pub verdict: Verdict,
}

/// Where the other ranks were when the first timed out in a collective.
#[derive(Debug)]
enum TimeoutDump {
    NotNeeded,
    Awaited,
    Taken(StackDump),
}

/// Why an attempt was stopped, where the ranks' exits do not say.
#[derive(Debug)]
enum Reason {
    Cancelled(Summary),
    Fault {
        at: Duration,
        summary: Summary,
    },
    /// A restart that no failure caused.
    Requested,
}

impl Running {
    pub fn is_busy(&self, id: NodeId) -> bool {
        self.busy.contains(&id)
    }

    pub fn busy_nodes(&self) -> Vec<NodeId> {
        self.busy.iter().copied().collect()
    }

    pub fn members(&self) -> impl Iterator<Item = NodeId> {
        self.places.keys().copied()
    }

    pub fn exits(&self) -> &[TimedExit] {
        &self.exits
    }

    pub fn is_cancelled(&self) -> bool {
        matches!(self.reason, Some(Reason::Cancelled(_)))
    }

    /// It will not be followed by another attempt.
    pub fn is_ending(&self) -> bool {
        self.is_cancelled()
            || self
                .plan
                .as_ref()
                .is_some_and(|plan| matches!(plan.then, Then::End(_)))
    }

    pub fn first_node(&self) -> Option<NodeId> {
        self.places
            .iter()
            .find(|(_, place)| place.node_rank.0 == 0)
            .map(|(id, _)| *id)
    }

    pub fn first_rank_of(&self, id: NodeId) -> Option<Rank> {
        Some(self.places.get(&id)?.first_rank)
    }

    pub fn plan_deadline(&self) -> Option<Duration> {
        self.plan.as_ref().filter(|_| !self.stopping)?.deadline()
    }

    /// From now on a rank that exits may only be following the signal.
    pub fn note_checkpoint_signal(&mut self) {
        self.draining = true;
    }

    /// Makes the planned stop the reason for the attempt's end.
    pub fn adopt_plan(&mut self) {
        match (self.plan.as_ref().map(|plan| &plan.then), &self.reason) {
            (None, _) | (_, Some(Reason::Cancelled(_))) => {}
            (Some(Then::End(summary)), _) => {
                self.reason = Some(Reason::Cancelled(*summary.clone()))
            }
            (Some(Then::Restart), _) => {
                self.reason.get_or_insert(Reason::Requested);
            }
        }
    }

    /// Settles an attempt whose ranks have gone, perhaps before its planned stop. Gives the
    /// checkpoint signal if that killed a rank.
    fn close_plan(&mut self) -> Option<Signal> {
        let plan = self.plan.as_ref()?;
        let (signal, has_saved) = (plan.signal, plan.has_new_checkpoint(self.saves.count));
        let is_end = matches!(plan.then, Then::End(_));
        let fatal = signal.filter(|signal| {
            self.exits.iter().any(|timed| {
                timed.exit.failed() && timed.exit.status == ExitStatus::Signal(*signal)
            })
        });
        // Programs that save on a signal exit with any status.
        if signal.is_some() && (has_saved || fatal.is_some() || self.all_succeeded()) {
            self.exits.clear();
            self.adopt_plan();
        } else if is_end && !self.all_succeeded() {
            self.adopt_plan();
        }
        fatal
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// A node that was training has been gone `since` then.
    pub fn note_loss(&mut self, since: Duration, is_outage: bool, cause: &Cause) {
        if matches!(self.reason, None | Some(Reason::Requested)) {
            self.reason = Some(Reason::Fault {
                at: since,
                summary: Summary::failure(cause.clone()),
            });
            self.is_outage = is_outage;
        }
    }

    /// Nothing has begun to end the attempt.
    pub fn is_undisturbed(&self) -> bool {
        !self.stopping && self.settle_until.is_none() && self.exits.len() < self.world_size as usize
    }

    pub fn silence_due(&self, timeout: HangTimeouts) -> Option<Duration> {
        self.watch.due(timeout).filter(|_| self.is_undisturbed())
    }

    pub fn awaits_stack_dump(&self) -> bool {
        matches!(self.timeout_dump, TimeoutDump::Awaited)
    }

    pub fn take_stack_dump(&mut self, dump: StackDump) {
        if self.awaits_stack_dump() {
            self.timeout_dump = TimeoutDump::Taken(dump);
        }
    }

    /// When it began to fail, if it has.
    pub fn failed_at(&self) -> Option<Duration> {
        let of_ranks = self
            .exits
            .iter()
            .filter(|timed| timed.exit.failed())
            .map(TimedExit::failed_at);
        let of_fault = match self.reason {
            Some(Reason::Fault { at, .. }) => Some(at),
            _ => None,
        };
        of_ranks.chain(of_fault).min()
    }

    pub fn has_started(&self) -> bool {
        self.started >= self.world_size
    }

    pub fn failure(&self) -> Option<Summary> {
        let own_failure_before = |at: Duration| {
            first_own_failure(&self.exits)
                .is_some_and(|first| first.exit.failed() && first.at <= at)
        };
        match &self.reason {
            Some(Reason::Cancelled(summary)) => Some(summary.clone()),
            Some(Reason::Fault { at, summary }) if !own_failure_before(*at) => {
                let mut summary = summary.clone();
                if let Some(cause) = &mut summary.cause {
                    cause.victims = victims(&self.exits);
                }
                Some(summary)
            }
            _ => blame(&self.exits).map(|summary| match &self.timeout_dump {
                TimeoutDump::Taken(dump) => hang::locate(summary, dump),
                _ => summary,
            }),
        }
    }

    fn successes(&self) -> impl Iterator<Item = Rank> {
        let exits = self.exits.iter().map(|timed| &timed.exit);
        exits
            .filter(|exit| exit.status.succeeded() && !exit.signalled)
            .map(|exit| exit.rank)
    }

    fn all_succeeded(&self) -> bool {
        self.successes().count() == self.world_size as usize
    }

    fn has_succeeded_on(&self, id: NodeId) -> bool {
        self.places.get(&id).is_some_and(|place| {
            self.successes()
                .filter_map(|rank| place.local_rank(rank))
                .count()
                == place.procs as usize
        })
    }
}

impl GroupCoordinator {
    pub(super) fn run(&mut self, now: Duration, ids: Vec<NodeId>, assignments: Vec<Assignment>) {
        let places: BTreeMap<_, _> = ids
            .iter()
            .copied()
            .zip(assignments.iter().map(|a| a.place))
            .collect();
        self.terminations = Default::default();
        let members = ids
            .iter()
            .map(|id| Member {
                node: *id,
                host: self.roster.host(*id),
                place: places[id],
            })
            .collect();
        let Assignment {
            main_address,
            main_port,
            world_size,
            ..
        } = assignments[0].clone();
        self.record(
            None,
            EventKind::AttemptStarted {
                members,
                main_address,
                main_port,
                checkpoint: self.resumption.chosen.clone(),
            },
        );
        if self.settings.spec.launcher == Launcher::Mpi {
            let mpi_node = |id: &NodeId| {
                let node = self.roster.get(*id)?;
                Some(MpiNode {
                    position: node.position().unwrap_or(0),
                    procs: places[id].procs,
                    binary: node.join.binary.clone(),
                })
            };
            let nodes = ids.iter().filter_map(mpi_node).collect();
            self.task(GroupTask::StartMpi(MpiLaunch {
                attempt: self.attempt(),
                installation: self.mpi.clone(),
                nodes,
            }));
        }
        for (id, assignment) in ids.iter().zip(assignments) {
            self.send(*id, ToAgent::Start(assignment));
        }
        self.phase = Phase::Running(Box::new(Running {
            places,
            world_size,
            started: 0,
            busy: ids.into_iter().collect(),
            exits: Vec::new(),
            plans: Vec::new(),
            settle_until: None,
            stopping: false,
            sent_stops: Vec::new(),
            is_outage: false,
            reason: None,
            lost_after_success: None,
            watch: HangWatch::new(now, &self.settings.spec),
            timeout_dump: TimeoutDump::NotNeeded,
            draining: false,
            plan: None,
            saves: Saves::default(),
            stragglers: StragglerWatch::new(now, &self.settings.spec, world_size),
            has_bad_loss: false,
            health: Health::default(),
            verdict: Verdict::Own,
        }));
        self.grow(now);
    }

    /// The nodes and the ranks of the attempt that is running.
    pub fn running_size(&self) -> Option<(usize, u32)> {
        let Phase::Running(running) = &self.phase else {
            return None;
        };
        Some((running.places.len(), running.world_size))
    }

    pub(super) fn running(&mut self, attempt: Attempt) -> Option<&mut Running> {
        let current = self.attempt() == attempt;
        match &mut self.phase {
            Phase::Running(running) if current => Some(running),
            _ => None,
        }
    }

    fn runs_on(&mut self, id: NodeId, attempt: Attempt, rank: Rank) -> bool {
        self.running(attempt)
            .and_then(|running| running.places.get(&id)?.local_rank(rank))
            .is_some()
    }

    pub(super) fn planned(&mut self, id: NodeId, attempt: Attempt, plans: Vec<RankPlan>) {
        let Some(running) = self.running(attempt).filter(|running| running.is_busy(id)) else {
            return;
        };
        running.plans.extend(plans);
        if running.plans.len() >= running.world_size as usize {
            self.record_plans();
        }
    }

    fn record_plans(&mut self) {
        let attempt = self.attempt();
        let Some(running) = self
            .running(attempt)
            .filter(|running| !running.plans.is_empty())
        else {
            return;
        };
        let mut plans = std::mem::take(&mut running.plans);
        plans.sort_by_key(|plan| plan.rank);
        self.task(GroupTask::RecordPlans(attempt, plans));
    }

    pub(super) fn rank_started(
        &mut self,
        now: Duration,
        id: NodeId,
        attempt: Attempt,
        rank: Rank,
        pid: u32,
    ) {
        if self.runs_on(id, attempt, rank) {
            self.record(Some(id), EventKind::RankStarted { rank, pid });
            if let Some(running) = self.running(attempt) {
                running.started += 1;
            }
            self.note_if_ready(now);
        }
    }

    /// An MPI launcher that exits early leaves ranks that would be awaited in vain.
    pub fn handle_mpi_exit(&mut self, now: Duration, attempt: Attempt, mut cause: Cause) {
        let unstarted = self.running(attempt).map_or(0, |running| {
            running.world_size.saturating_sub(running.started)
        });
        if unstarted > 0 {
            cause.what += &format!(" before {} had started", text::counted(unstarted, "rank"));
            self.handle_fault(now, attempt, Summary::failure(cause));
        }
    }

    pub(super) fn rank_exited(
        &mut self,
        now: Duration,
        id: NodeId,
        attempt: Attempt,
        exit: RankExit,
    ) {
        if !self.runs_on(id, attempt, exit.rank) {
            return;
        }
        self.record(Some(id), EventKind::RankExited(exit.clone()));
        let host = self.roster.host(id);
        let Some(running) = self.running(attempt) else {
            return;
        };
        let from_outside = [Signal::TERM, Signal::INT, Signal::HUP]
            .map(ExitStatus::Signal)
            .contains(&exit.status);
        let timed_out = exit.words.error.as_ref().is_some_and(|error| {
            error.about_peer && matches!(error.kind, Kind::CollectiveTimeout | Kind::Rendezvous)
        });
        let needs_dump = timed_out
            && !running.stopping
            && !running.draining
            && matches!(running.timeout_dump, TimeoutDump::NotNeeded);
        if needs_dump {
            running.timeout_dump = TimeoutDump::Awaited;
        }
        let is_saving_to_restart = running.draining && !running.is_ending();
        let has_crashed = exit.failed()
            && !exit.is_victim()
            && (exit.words.error.is_some() || matches!(exit.status, ExitStatus::Signal(_)));
        if is_saving_to_restart && !running.stopping {
            let until = if has_crashed {
                now
            } else {
                now + WAIT_FOR_SAVERS
            };
            running.settle_until = Some(
                running
                    .settle_until
                    .map_or(until, |earlier| earlier.min(until)),
            );
        } else if !running.stopping && !running.draining {
            if exit.failed() && !exit.is_victim() {
                let until = if from_outside {
                    now + WAIT_FOR_SIGNAL
                } else {
                    now
                };
                running.settle_until = Some(
                    running
                        .settle_until
                        .map_or(until, |earlier| earlier.min(until)),
                );
            } else if exit.failed() && running.settle_until.is_none() {
                let one_has_left = running
                    .exits
                    .iter()
                    .any(|earlier| !earlier.exit.is_victim());
                running.settle_until = Some(if one_has_left {
                    now
                } else {
                    now + WAIT_FOR_CULPRIT
                });
            } else if !exit.failed() && running.settle_until.is_some() {
                running.settle_until = Some(now);
            }
        }
        running.exits.push(TimedExit {
            at: now,
            host,
            exit,
        });
        if needs_dump {
            self.request_stack_dump(now);
        }
        self.note_if_service_left(now);
        self.settle(now);
    }

    pub(super) fn settle(&mut self, now: Duration) {
        if self.running(self.attempt()).is_some_and(|running| {
            !running.awaits_stack_dump() && running.settle_until.is_some_and(|until| now >= until)
        }) {
            self.stop_ranks(Interrupt::TERMINATE);
        }
    }

    pub(super) fn stop_ranks(&mut self, interrupt: Interrupt) {
        let Some(running) = self.running(self.attempt()) else {
            return;
        };
        running.settle_until = None;
        let is_new = interrupt != Interrupt::TERMINATE && !running.sent_stops.contains(&interrupt);
        if !std::mem::replace(&mut running.stopping, true) || is_new {
            running.sent_stops.push(interrupt);
            let busy = running.busy_nodes();
            self.broadcast(busy, &ToAgent::Stop(interrupt));
        }
    }

    /// Ends the attempt for a reason that no rank's exit shows.
    pub fn handle_fault(&mut self, now: Duration, attempt: Attempt, summary: Summary) {
        let Some(running) = self.running(attempt) else {
            return;
        };
        if matches!(running.reason, None | Some(Reason::Requested)) {
            running.reason = Some(Reason::Fault { at: now, summary });
        }
        self.stop_ranks(Interrupt::TERMINATE);
    }

    /// Lets the ranks save and exit by themselves. Without a `signal`, they are already stopping.
    pub(super) fn drain(&mut self, until: Duration, signal: Option<Signal>, summary: Summary) {
        let is_open = |running: &&mut Running| !running.is_ending() && !running.all_succeeded();
        let Some(running) = self.running(self.attempt()).filter(is_open) else {
            return;
        };
        let what = summary
            .cause
            .as_ref()
            .map(|cause| cause.what.clone())
            .unwrap_or_default();
        running.reason = Some(Reason::Cancelled(summary));
        if !running.stopping {
            running.settle_until = running.settle_until.map(|earlier| earlier.min(until));
        }
        if let Some(signal) = signal.filter(|_| running.is_undisturbed()) {
            (running.draining, running.settle_until) = (true, Some(until));
            self.notice(format!(
                "{what}; sending {signal} and waiting for the ranks to exit"
            ));
            self.handle_signal(signal);
        }
    }

    /// Takes in a node that came late, unless ranks have begun to finish.
    pub(super) fn grow(&mut self, now: Duration) {
        let Phase::Running(running) = &self.phase else {
            return;
        };
        let size = running.places.len();
        if size < self.bounds().1
            && running.exits.is_empty()
            && running.plan.is_none()
            && self.roster.newcomers() > 0
        {
            let why = format!(
                "a node has joined; restarting to grow from {}",
                text::counted(size, "node")
            );
            let awaits = match self.checkpoint_signal() {
                Some(_) => Await::NewCheckpoint { until: None },
                None => Await::CurrentSave,
            };
            self.plan_stop(now, Then::Restart, awaits, why);
        }
    }

    pub(super) fn cancel_attempt(&mut self, interrupt: Interrupt, summary: Summary) {
        let would_restart = policy::has_restarts_left(&self.state.budget, &self.settings.spec);
        let Some(running) = self.running(self.attempt()) else {
            return;
        };
        let killed_by_it = |failure: &Summary| failure.exit_code == interrupt.signal.exit_code();
        if std::mem::take(&mut running.draining) || !running.is_cancelled() {
            // A signal during the grace period does not undo a failure that ends the job anyway.
            let is_final = running.stopping && !would_restart && !running.is_outage;
            let failure = running
                .failure()
                .filter(|failure| is_final && !killed_by_it(failure));
            running.reason = Some(Reason::Cancelled(failure.unwrap_or(summary)));
            self.record(
                None,
                EventKind::Signalled {
                    signal: interrupt.signal,
                },
            );
        }
        self.stop_ranks(interrupt);
    }

    pub(super) fn run_without(&mut self, now: Duration, id: NodeId, cause: Cause) {
        let attempt = self.attempt();
        let Some(running) = self.running(attempt) else {
            return;
        };
        if running.is_busy(id) && !running.has_succeeded_on(id) {
            self.handle_fault(now, attempt, Summary::failure(cause));
            self.cleared(now, id, attempt);
        } else if running.places.contains_key(&id) {
            running.lost_after_success.get_or_insert(cause);
            if running.is_busy(id) {
                self.cleared(now, id, attempt);
            }
        }
    }

    pub(super) fn cleared(&mut self, now: Duration, id: NodeId, attempt: Attempt) {
        let Some(running) = self.running(attempt) else {
            return;
        };
        running.busy.remove(&id);
        self.dismiss(id);
        self.conclude_if_due(now);
    }
}
