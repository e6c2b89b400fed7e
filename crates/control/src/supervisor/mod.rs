//! An agent's decisions: when its ranks start, are signalled and are killed.

mod link;

use crate::clock::RunningClock;
use crate::sequence::Sequence;
use crate::wire::{Envelope, Join, Round, SETUP, StageReport, ToAgent, ToCoordinator};
use link::Link;
use rankrun_model::{
    Assignment, Cause, ConnectionEvent, ExitStatus, Interrupt, Kind, LocalRank, OutputTail,
    RankExit, RunInfo, Signal, Stage, StopMode, Summary,
};
use rankrun_text as text;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

/// What ranks get to exit once nobody is left to record it.
const ORPHANED_GRACE: Duration = Duration::from_secs(2);
/// Slurm's `KillWait` is at most this, so the wait is bounded even if its kill never comes.
const LONGEST_KILL_WAIT: Duration = Duration::from_secs(65_535);
/// A signal that arrives by two routes within this time is one signal.
const ECHO: Duration = Duration::from_millis(500);
/// Uploads wait in memory until they are recorded.
const MOST_UPLOADS: usize = 64;
/// The round of an `After` stage that no coordinator asked for.
const UNASKED: Round = Round::MAX;

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Send(Envelope<ToCoordinator>),
    /// Try to open a new connection. Answer with [`Input::Reconnected`] or [`Input::Refused`], or not at all.
    Reconnect {
        /// Another coordinator at the job's address will do too.
        follows: bool,
    },
    /// Answer with [`Input::StageDone`]. It replaces any stage that is running.
    RunStage {
        round: Round,
        stage: Stage,
    },
    /// Answer with [`ToCoordinator::StoreOpened`] through [`Input::Send`].
    OpenStore {
        round: Round,
    },
    /// Answer with [`ToCoordinator::Probed`] through [`Input::Send`].
    Probe {
        round: Round,
        address: IpAddr,
        port: u16,
        mark: u64,
    },
    /// Answer with [`ToCoordinator::PreflightDone`] through [`Input::Send`].
    Preflight {
        round: Round,
        order: crate::preflight::Order,
    },
    Spawn(Assignment),
    /// Answer with [`ToCoordinator::StacksDumped`] through [`Input::Send`].
    DumpStacks {
        round: Round,
    },
    /// Answer with [`ToCoordinator::Profiled`] through [`Input::Send`].
    Profile(crate::wire::ProfileOrder),
    /// Answer with [`ToCoordinator::Saves`] through [`Input::Send`].
    WatchSaves {
        round: Round,
    },
    /// Answer with [`ToCoordinator::Health`] through [`Input::Send`].
    CheckHealth {
        round: Round,
    },
    /// To each live rank's process group.
    SignalGroups(Signal),
    /// To each live rank's main process alone.
    SignalRanks(Signal),
    /// Wait while what the ranks have left is busy. Answer with [`Input::Lingered`]. A sweep replaces it.
    Linger,
    /// Whether to send no further [`ToCoordinator::Upload`] for now.
    HoldUploads(bool),
    /// End every process of the attempt, leaving the ranks' own groups `grace`. Answer with
    /// [`Input::Swept`]. It replaces any sweep that is running.
    Sweep {
        grace: Duration,
    },
    Print(String),
    /// The coordinator has admitted this node.
    Welcomed(RunInfo),
    /// No process of the attempt is left.
    ReleaseRanks,
    /// The agent runs its last steps alone, so they must not wait for output to reach the coordinator.
    WindUp {
        was_told: bool,
    },
    Exit(AgentExit),
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentExit {
    pub summary: Summary,
    pub run: Option<RunInfo>,
    /// The summary is the coordinator's, which has therefore recorded it.
    pub was_told: bool,
    /// The job may go on with another launcher in this one's place.
    pub is_replaceable: bool,
    /// It has lost a coordinator that had not admitted it yet, so it may look for another.
    pub may_retry: bool,
}

#[derive(Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "an input is handled at once, and few are queued"
)]
pub enum Input {
    Message(Envelope<ToAgent>),
    Connection(ConnectionEvent),
    /// Messages take a new connection from now on.
    Reconnected,
    /// The coordinator's host has answered an attempt to connect, but the coordinator is not there.
    Refused,
    /// A message on which the supervisor has no decision to make.
    Send(ToCoordinator),
    /// A signal that ends the job has reached this node.
    Interrupt(Interrupt),
    /// A signal for the ranks has reached this node.
    Signal(Signal),
    /// The agent must go at once, without running any further step.
    Abandon(Cause),
    /// The node could not start its ranks, or must not keep them.
    Fault(Cause),
    StageDone(Round, StageReport),
    RankStarted(LocalRank, u32),
    /// [`Command::Spawn`] has been carried out. Only MPI ranks may start later.
    Spawned,
    RankExited(LocalRank, ExitStatus, OutputTail),
    Lingered,
    /// With the processes that even SIGKILL did not end in time.
    Swept(Vec<u32>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RankState {
    Expected,
    Running,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Teardown {
    NotBegun,
    /// The ranks have succeeded, and what they left may finish its work.
    Lingering,
    /// The ranks have exited, and what they left is being ended.
    Sweeping,
    Killing,
    /// Nothing is left, though some exits may still be on their way to us.
    Swept,
}

/// The ranks of one attempt.
#[derive(Debug)]
struct Ranks {
    assignment: Assignment,
    ranks: Vec<RankState>,
    /// Set once they have been told to stop.
    kill_at: Option<Duration>,
    teardown: Teardown,
    is_spawning: bool,
    has_failed: bool,
}

/// It is driven as [`crate::Coordinator`] is.
#[derive(Debug)]
pub struct Supervisor {
    join: Join,
    grace: Duration,
    clock: RunningClock,
    link: Link,
    sequence: Sequence<ToCoordinator>,
    next_reconnect: Duration,
    /// Until when a node that has fenced itself tries to join again.
    rejoin_until: Option<Duration>,
    /// A node that joins again is not set up again.
    setup: Option<StageReport>,
    /// The outcome that the `After` stage was given, and what this node has made of it.
    final_outcome: Option<Summary>,
    /// The `After` stage is over, so only the coordinator's last word is missing.
    has_finished: bool,
    after_round: Option<Round>,
    interrupt: Option<Interrupt>,
    run: Option<RunInfo>,
    current: Option<Ranks>,
    /// Steps have run here, and `After` has not begun.
    owes_after: bool,
    /// Slurm's TERM may mean preemption, for which the job has a signal of its own.
    coordinator_decides_term: bool,
    was_told: bool,
    was_dismissed: bool,
    may_retry: bool,
    scheduler_is_stopping: bool,
    /// Those that the coordinator has not recorded yet.
    uploads: usize,
    last_passed: Option<(Signal, bool, Duration)>,
    commands: VecDeque<Command>,
}

impl Supervisor {
    pub fn new(now: Duration, join: Join, grace: Duration, coordinator_decides_term: bool) -> Self {
        let mut supervisor = Self {
            join,
            grace,
            clock: RunningClock::new(now),
            link: Link::Joining { since: now },
            next_reconnect: now,
            rejoin_until: None,
            setup: None,
            final_outcome: None,
            has_finished: false,
            after_round: None,
            interrupt: None,
            sequence: Sequence::default(),
            run: None,
            current: None,
            owes_after: false,
            coordinator_decides_term,
            was_told: false,
            was_dismissed: false,
            may_retry: false,
            scheduler_is_stopping: false,
            uploads: 0,
            last_passed: None,
            commands: VecDeque::new(),
        };
        supervisor.join(now);
        supervisor
    }

    pub fn handle(&mut self, real_time: Duration, input: Input) {
        let now = self.clock.now(real_time);
        match input {
            Input::Message(envelope) => self.handle_message(now, envelope),
            Input::Connection(event) => self.handle_connection(now, event),
            Input::Reconnected => self.handle_reconnected(now),
            Input::Refused if !matches!(self.link, Link::Joining { .. }) => {
                self.handle_coordinator_gone(now)
            }
            Input::Refused => {}
            Input::Send(message) => {
                if matches!(message, ToCoordinator::Upload(_)) && self.is_linked() {
                    self.set_uploads(self.uploads + 1);
                }
                self.send(message);
            }
            Input::Lingered => {
                if let Some(current) = self
                    .current
                    .as_mut()
                    .filter(|current| current.teardown == Teardown::Lingering)
                {
                    current.teardown = Teardown::Sweeping;
                    self.commands.push_back(Command::Sweep {
                        grace: self.grace.min(ORPHANED_GRACE),
                    });
                }
            }
            Input::Interrupt(interrupt) => self.handle_interrupt(now, interrupt),
            Input::Signal(signal) => self.pass(now, signal, false),
            Input::Abandon(cause) => self.handle_abandon(now, cause),
            Input::Fault(cause) => self.handle_fault(now, cause),
            Input::StageDone(round, report) => self.handle_stage_done(round, report),
            Input::RankStarted(local, pid) => self.handle_rank_started(local, pid),
            Input::Spawned => self.handle_spawned(now),
            Input::RankExited(local, status, tail) => {
                self.handle_rank_exited(now, local, status, tail)
            }
            Input::Swept(survivors) => self.handle_swept(now, &survivors),
        }
    }

    fn set_uploads(&mut self, count: usize) {
        if (count >= MOST_UPLOADS) != (self.uploads >= MOST_UPLOADS) {
            self.commands
                .push_back(Command::HoldUploads(count >= MOST_UPLOADS));
        }
        self.uploads = count;
    }

    fn handle_spawned(&mut self, now: Duration) {
        let Some(current) = &mut self.current else {
            return;
        };
        current.is_spawning = false;
        if current.kill_at.is_some() {
            current.forget_unstarted();
            self.advance(now);
        }
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        let command = self.commands.pop_front()?;
        match &command {
            Command::Send(envelope) => envelope.body.log(&self.join.host),
            _ => tracing::debug!("the agent does {command:?}"),
        }
        Some(command)
    }

    pub fn deadline(&self) -> Option<Duration> {
        if let Link::Exited = self.link {
            return None;
        }
        let current = self
            .current
            .as_ref()
            .filter(|current| current.teardown == Teardown::NotBegun);
        let kill_at = current.and_then(|current| current.kill_at);
        Some(
            self.clock
                .next_look(self.link_deadline().into_iter().chain(kill_at).min()),
        )
    }

    fn handle_message(&mut self, now: Duration, envelope: Envelope<ToAgent>) {
        if !self.is_linked() || !self.sequence.accepts(&envelope) {
            return;
        }
        let message = envelope.body;
        message.log(&self.join.host);
        let command = match message {
            ToAgent::Welcome {
                run,
                timeouts,
                has_console,
            } => {
                self.welcomed(now, timeouts, has_console);
                if self
                    .run
                    .replace(run.clone())
                    .is_some_and(|earlier| earlier.id != run.id)
                {
                    self.setup = None;
                }
                Command::Welcomed(run)
            }
            ToAgent::Pong { sent } => return self.ping_answered(now, sent),
            ToAgent::KeepAlive => return,
            ToAgent::Recorded => return self.set_uploads(self.uploads.saturating_sub(1)),
            ToAgent::Expired => {
                return self.fence(
                    now,
                    format!("the coordinator has given {} up", self.join.host),
                );
            }
            ToAgent::Continuation(continuation) => return self.join.continuation = continuation,
            ToAgent::Handover => {
                return self.lose_coordinator(now, "the coordinator has left the job".into(), now);
            }
            ToAgent::Later { why, timeout } => return self.try_later(now, why, timeout),
            ToAgent::Dismissed(summary) => {
                (self.owes_after, self.was_told, self.was_dismissed) = (false, true, true);
                return self.leave(now, summary, now);
            }
            ToAgent::Finish(summary) => {
                // A node that comes back too late has not had its last steps.
                self.owes_after &= self.rejoin_until.is_some();
                self.was_told = true;
                return self.leave(now, summary, now);
            }
            ToAgent::Stop(interrupt) => return self.stop(now, interrupt),
            ToAgent::Pass(signal) => return self.pass(now, signal, true),
            ToAgent::Notice(text) => Command::Print(text),
            ToAgent::DumpStacks { round } => Command::DumpStacks { round },
            ToAgent::Profile(order) => Command::Profile(order),
            ToAgent::WatchSaves { round } => Command::WatchSaves { round },
            ToAgent::CheckHealth { round } => Command::CheckHealth { round },
            ToAgent::Preflight { round, order } if self.run.is_some() => {
                Command::Preflight { round, order }
            }
            ToAgent::Preflight { .. } => return,
            _ if self.run.is_none() || self.current.is_some() => return,
            ToAgent::Prepare { round: SETUP, .. } if let Some(report) = self.setup.clone() => {
                return self.send(ToCoordinator::StageDone {
                    round: SETUP,
                    report: report.into(),
                });
            }
            ToAgent::Prepare { round, stage } => {
                self.owes_after = !matches!(stage, Stage::After { .. });
                if let Stage::After { outcome } = &stage {
                    (self.final_outcome, self.after_round) = (Some(*outcome.clone()), Some(round));
                }
                Command::RunStage { round, stage }
            }
            ToAgent::OpenStore { round } => Command::OpenStore { round },
            ToAgent::Probe {
                round,
                address,
                port,
                mark,
            } => Command::Probe {
                round,
                address,
                port,
                mark,
            },
            ToAgent::Start(assignment) => {
                self.current = Some(Ranks {
                    ranks: vec![RankState::Expected; assignment.place.procs.min(1 << 16) as usize],
                    assignment: assignment.clone(),
                    kill_at: None,
                    teardown: Teardown::NotBegun,
                    is_spawning: true,
                    has_failed: false,
                });
                Command::Spawn(assignment)
            }
        };
        self.commands.push_back(command);
    }

    pub fn handle_timeout(&mut self, real_time: Duration) {
        let now = self.clock.now(real_time);
        self.check_link(now);
        if self.current.as_ref().is_some_and(|g| {
            g.teardown == Teardown::NotBegun && g.kill_at.is_some_and(|at| now >= at)
        }) {
            self.kill(now);
        }
    }

    fn handle_abandon(&mut self, now: Duration, cause: Cause) {
        self.owes_after = false;
        self.leave(now, Summary::failure(cause), now);
        self.kill(now);
        self.advance(now);
    }

    fn handle_interrupt(&mut self, now: Duration, interrupt: Interrupt) {
        self.send(ToCoordinator::Interrupted(interrupt));
        self.interrupt = Some(interrupt);
        self.scheduler_is_stopping |= interrupt.mode == StopMode::WaitForScheduler;
        let is_left_to_coordinator = self.coordinator_decides_term && self.is_linked();
        if interrupt.mode != StopMode::WaitForScheduler || !is_left_to_coordinator {
            self.stop(now, interrupt);
        }
        if interrupt.mode == StopMode::Immediate
            || matches!(self.link, Link::Joining { .. } | Link::Fenced)
        {
            // The run ends for a node that was waiting for a new coordinator.
            self.owes_after &=
                interrupt.mode != StopMode::Immediate && self.join.continuation.is_some();
            self.leave(
                now,
                Summary::stopped_by(interrupt.signal, Some(self.join.host.clone())),
                now,
            );
            self.advance(now);
        }
    }

    fn pass(&mut self, now: Duration, signal: Signal, relayed: bool) {
        let echo = self
            .last_passed
            .take()
            .is_some_and(|(last, by, at)| last == signal && by != relayed && now < at + ECHO);
        if !echo && self.current.is_some() {
            self.last_passed = Some((signal, relayed, now));
            self.commands.push_back(Command::SignalRanks(signal));
        }
    }

    fn handle_stage_done(&mut self, round: Round, report: StageReport) {
        if round == SETUP && report.failure.is_none() {
            self.setup = Some(report.clone());
        } else if Some(round) == self.after_round {
            let own = report
                .overruled
                .clone()
                .or(report.failure.clone().map(Summary::failure));
            (self.final_outcome, self.has_finished) = (own.or(self.final_outcome.take()), true);
        }
        match &self.link {
            Link::Ended(summary) if round == UNASKED => self.exit(*summary.clone()),
            _ => self.send(ToCoordinator::StageDone {
                round,
                report: report.into(),
            }),
        }
    }

    fn handle_fault(&mut self, now: Duration, cause: Cause) {
        if let Some(current) = &self.current {
            self.send(ToCoordinator::Fault {
                attempt: current.assignment.attempt,
                cause,
            });
            self.stop(now, Interrupt::TERMINATE);
        }
    }

    /// Whether this rank may still be started.
    fn expects(&self, local: LocalRank) -> bool {
        self.current
            .as_ref()
            .and_then(|current| current.ranks.get(local.0 as usize))
            == Some(&RankState::Expected)
    }

    fn handle_rank_started(&mut self, local: LocalRank, pid: u32) {
        if self.expects(local)
            && let Some(current) = &mut self.current
        {
            current.ranks[local.0 as usize] = RankState::Running;
            let (attempt, rank) = (
                current.assignment.attempt,
                current.assignment.place.rank(local),
            );
            self.send(ToCoordinator::RankStarted { attempt, rank, pid });
        }
    }

    fn handle_rank_exited(
        &mut self,
        now: Duration,
        local: LocalRank,
        status: ExitStatus,
        words: OutputTail,
    ) {
        let Some(current) = &mut self.current else {
            return;
        };
        let Some(state) = current
            .ranks
            .get_mut(local.0 as usize)
            .filter(|state| **state != RankState::Gone)
        else {
            return;
        };
        *state = RankState::Gone;
        current.has_failed |= !status.succeeded();
        let (attempt, rank) = (
            current.assignment.attempt,
            current.assignment.place.rank(local),
        );
        let exit = RankExit {
            rank,
            status,
            signalled: current.kill_at.is_some(),
            words,
        };
        self.send(ToCoordinator::RankExited {
            attempt,
            exit: exit.into(),
        });
        self.advance(now);
    }

    fn handle_swept(&mut self, now: Duration, survivors: &[u32]) {
        let Some(current) = &mut self.current else {
            return;
        };
        current.teardown = Teardown::Swept;
        if !survivors.is_empty() {
            current.ranks.fill(RankState::Gone);
            let pids = text::ranges(survivors.iter().copied());
            let cause = Cause::new(
                Kind::NodeLost,
                format!("on {}, SIGKILL did not end pid {pids}", self.join.host),
            );
            let advice = "They are stuck in the kernel, often in a GPU, network or file-system driver. Have the node checked.";
            self.handle_fault(now, cause.on(&self.join.host).advise(advice));
        }
        self.advance(now);
    }

    fn stop(&mut self, now: Duration, interrupt: Interrupt) {
        let Some(current) = &mut self.current else {
            return;
        };
        match (interrupt.mode, current.kill_at) {
            (StopMode::Immediate, _) => self.kill(now),
            (StopMode::WaitForScheduler, Some(_)) => {
                current.kill_at = Some(now + LONGEST_KILL_WAIT)
            }
            (_, Some(_)) => {}
            (mode, None) => {
                current.kill_at = Some(
                    now + if mode == StopMode::WaitForScheduler {
                        LONGEST_KILL_WAIT
                    } else {
                        self.grace
                    },
                );
                current.forget_unstarted();
                self.commands
                    .push_back(Command::SignalGroups(interrupt.signal));
                self.advance(now);
            }
        }
    }

    fn kill(&mut self, now: Duration) {
        let Some(current) = &mut self.current else {
            return;
        };
        if matches!(
            current.teardown,
            Teardown::NotBegun | Teardown::Lingering | Teardown::Sweeping
        ) {
            current.kill_at = Some(now);
            current.teardown = Teardown::Killing;
            current.forget_unstarted();
            self.commands.push_back(Command::Sweep {
                grace: Duration::ZERO,
            });
        }
    }

    /// Leaves the job. Ranks that still run are killed by `kill_at`.
    fn leave(&mut self, now: Duration, summary: Summary, kill_at: Duration) {
        if matches!(self.link, Link::Ended(_) | Link::Exited) {
            return;
        }
        tracing::debug!(?summary, "the agent leaves the job");
        self.link = Link::Ended(summary.into());
        self.set_uploads(0);
        self.end_ranks(now, kill_at);
    }

    fn end_ranks(&mut self, now: Duration, kill_at: Duration) {
        match &self.current {
            None => self.advance(now),
            Some(current) if kill_at <= now || current.teardown != Teardown::NotBegun => {
                self.kill(now)
            }
            Some(_) => {
                self.stop(now, Interrupt::TERMINATE);
                if let Some(current) = &mut self.current {
                    current.kill_at = Some(kill_at);
                    if current.teardown == Teardown::Sweeping {
                        self.kill(now);
                    }
                }
            }
        }
    }

    /// Takes the next step of the teardown, if it is due.
    fn advance(&mut self, now: Duration) {
        if let Some(current) = &mut self.current {
            if current.ranks.iter().any(|state| *state != RankState::Gone) {
                return;
            }
            match current.teardown {
                Teardown::NotBegun if current.kill_at.is_none() && !current.has_failed => {
                    current.teardown = Teardown::Lingering;
                    return self.commands.push_back(Command::Linger);
                }
                Teardown::Lingering if current.kill_at.is_none() => return,
                Teardown::NotBegun | Teardown::Lingering => {
                    current.teardown = Teardown::Sweeping;
                    let grace = current
                        .kill_at
                        .map_or(self.grace.min(ORPHANED_GRACE), |at| at.saturating_sub(now));
                    return self.commands.push_back(Command::Sweep { grace });
                }
                Teardown::Sweeping | Teardown::Killing => return,
                Teardown::Swept => {
                    let attempt = current.assignment.attempt;
                    self.current = None;
                    self.commands.push_back(Command::ReleaseRanks);
                    self.send(ToCoordinator::Cleared { attempt });
                }
            }
        }
        if let Link::Ended(summary) = &self.link {
            if std::mem::take(&mut self.owes_after) {
                self.commands.push_back(Command::WindUp {
                    was_told: self.was_told,
                });
                let stage = Stage::After {
                    outcome: summary.clone(),
                };
                self.commands.push_back(Command::RunStage {
                    round: UNASKED,
                    stage,
                });
            } else {
                self.exit(*summary.clone());
            }
        }
    }

    fn exit(&mut self, summary: Summary) {
        self.link = Link::Exited;
        let could_go_on = self.join.continuation.is_some() || self.run.is_none();
        self.commands.push_back(Command::Exit(AgentExit {
            is_replaceable: self.was_dismissed
                || self.interrupt.is_some() && could_go_on && summary.exit_code != 0,
            summary,
            run: self.run.clone(),
            was_told: self.was_told,
            may_retry: self.may_retry,
        }));
    }
}

impl Ranks {
    fn forget_unstarted(&mut self) {
        // Their starts are on the way.
        if self.is_spawning {
            return;
        }
        for state in self
            .ranks
            .iter_mut()
            .filter(|state| **state == RankState::Expected)
        {
            *state = RankState::Gone;
        }
    }
}
