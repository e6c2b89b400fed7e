//! Notices an attempt that has stopped advancing, and asks the nodes where their ranks are.

use super::{GroupCoordinator, GroupTask, Phase};
use crate::wire::{Round, ToAgent};
use rankrun_diagnose::hang;
use rankrun_model::spec::GroupSpec;
use rankrun_model::stack_dump::{Activity, NodeSnapshot, RankSnapshot, StackDump};
use rankrun_model::{Answer, Attempt, EventKind, NodeId, Rank, Summary, exit_code};
use rankrun_text as text;
use std::collections::BTreeSet;
use std::time::Duration;

/// Agents bound their own part of a stack dump by less.
const STACK_DUMP_TIMEOUT: Duration = Duration::from_secs(15);

const SHUTDOWN: Duration = Duration::from_secs(10);
const MOST_BREAKPOINTS_SHOWN: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct HangTimeouts {
    /// The silence that ends an attempt, or else is only reported.
    pub silence: Duration,
    pub kills: bool,
    /// Until the first progress. It ends the attempt.
    pub start: Option<Duration>,
}

impl HangTimeouts {
    pub fn of(restart: &rankrun_model::spec::Restart) -> Self {
        Self {
            silence: restart.longest_silence(),
            kills: restart.hang_timeout.is_some(),
            start: restart.start_allowance(),
        }
    }
}

/// One attempt's progress.
#[derive(Debug)]
pub struct HangWatch {
    pub began: Duration,
    last_progress: Option<Duration>,
    /// Some progress came by a pattern, a file or a heartbeat.
    pub signalled: bool,
    /// This silence has been acted on.
    noticed: bool,
    /// Until then, a rank that is shutting down may still give its exit code.
    exit_grace: Option<Duration>,
    /// Silence before this is an outage's.
    excused_until: Duration,
    /// While any rank is at a breakpoint, silence means nothing.
    at_breakpoints: BTreeSet<Rank>,
    /// A service is silent while nobody calls it.
    may_idle: bool,
}

impl HangWatch {
    pub fn new(now: Duration, spec: &GroupSpec) -> Self {
        Self {
            may_idle: spec.is_service() && spec.restart.hang_timeout.is_none(),
            began: now,
            last_progress: None,
            signalled: false,
            noticed: false,
            exit_grace: None,
            excused_until: now,
            at_breakpoints: BTreeSet::new(),
        }
    }

    pub fn excuse_until(&mut self, time: Duration) {
        (self.excused_until, self.noticed) = (self.excused_until.max(time), false);
    }

    pub fn is_excused(&self, now: Duration) -> bool {
        now < self.excused_until || !self.at_breakpoints.is_empty()
    }

    /// The silence that is allowed now, and whether it ends the attempt.
    fn allowance(&self, timeout: HangTimeouts) -> (Duration, bool) {
        match (self.last_progress, timeout.start) {
            (None, Some(start)) => (start, true),
            _ => (timeout.silence, timeout.kills),
        }
    }

    pub fn due(&self, timeout: HangTimeouts) -> Option<Duration> {
        let due = self
            .last_progress
            .unwrap_or(self.began)
            .max(self.excused_until)
            + self.allowance(timeout).0;
        (!self.noticed && !self.may_idle && self.at_breakpoints.is_empty())
            .then(|| due.max(self.exit_grace.unwrap_or_default()))
    }
}

#[derive(Debug)]
pub struct PendingStackDump {
    round: Round,
    attempt: Attempt,
    pending: BTreeSet<NodeId>,
    nodes: Vec<NodeSnapshot>,
    pub until: Duration,
}

impl GroupCoordinator {
    pub(super) fn progressed(&mut self, now: Duration, attempt: Attempt, signalled: bool) {
        let Some(running) = self.running(attempt) else {
            return;
        };
        let watch = &mut running.watch;
        // Once one rank gives a chosen signal, the other nodes' plain output no longer counts.
        if watch.signalled && !signalled {
            return;
        }
        (watch.signalled, watch.noticed) = (watch.signalled || signalled, false);
        if watch.last_progress.replace(now).is_none() {
            self.record(None, EventKind::FirstProgress);
        }
    }

    pub(super) fn at_breakpoint(
        &mut self,
        now: Duration,
        id: NodeId,
        attempt: Attempt,
        rank: Rank,
        place: Option<String>,
    ) {
        let Some(running) = self.running(attempt) else {
            return;
        };
        running.watch.excuse_until(now);
        let at_breakpoints = &mut running.watch.at_breakpoints;
        match &place {
            Some(place) => {
                at_breakpoints.insert(rank);
                // In a large job, every rank may reach the same line.
                if at_breakpoints.len() <= MOST_BREAKPOINTS_SHOWN {
                    let (host, run) = (self.roster.host(id), self.settings.run.id.clone());
                    let role = self
                        .role()
                        .map(|role| format!(" --role {}", role.group_name()))
                        .unwrap_or_default();
                    self.notice(format!("rank {rank} on {host} waits at a breakpoint in {place}\n  hint: `rankrun attach {run}{role} --rank {rank}` connects your terminal to it"));
                }
            }
            None => {
                at_breakpoints.remove(&rank);
            }
        }
        self.record(Some(id), EventKind::Breakpoint { rank, place });
    }

    pub(super) fn watch(&mut self, now: Duration) {
        if self
            .stack_dump
            .as_ref()
            .is_some_and(|stack_dump| now >= stack_dump.until)
        {
            self.close_stack_dump(now);
        }
        let timeout = HangTimeouts::of(&self.settings.spec.restart);
        if let Phase::Running(running) = &mut self.phase
            && running.silence_due(timeout).is_some_and(|due| now >= due)
        {
            running.watch.noticed = true;
            self.request_stack_dump(now);
        }
    }

    /// Asks where the ranks are. `false` where no attempt runs.
    pub(super) fn request_stack_dump(&mut self, now: Duration) -> bool {
        let Phase::Running(running) = &self.phase else {
            return false;
        };
        // One that outlasted its attempt would say nothing about this one.
        if self
            .stack_dump
            .as_ref()
            .is_none_or(|stack_dump| stack_dump.attempt != self.attempt())
        {
            let members: Vec<_> = running
                .members()
                .filter(|id| self.roster.get(*id).is_some())
                .collect();
            let round = self.next_round();
            self.broadcast(members.clone(), &ToAgent::DumpStacks { round });
            let (attempt, until) = (self.attempt(), now + STACK_DUMP_TIMEOUT);
            self.stack_dump = Some(PendingStackDump {
                round,
                attempt,
                pending: members.into_iter().collect(),
                nodes: Vec::new(),
                until,
            });
        }
        true
    }

    /// `None` for a node that has gone.
    pub(super) fn stacks_dumped(
        &mut self,
        now: Duration,
        id: NodeId,
        answer: Option<(Round, NodeSnapshot)>,
    ) {
        let is_current = |stack_dump: &&mut PendingStackDump| {
            answer
                .as_ref()
                .is_none_or(|(round, _)| *round == stack_dump.round)
        };
        let Some(stack_dump) = self.stack_dump.as_mut().filter(is_current) else {
            return;
        };
        if stack_dump.pending.remove(&id) {
            stack_dump
                .nodes
                .extend(answer.map(|(_, snapshot)| snapshot));
            if stack_dump.pending.is_empty() {
                self.close_stack_dump(now);
            }
        }
    }

    fn close_stack_dump(&mut self, now: Duration) {
        let Some(PendingStackDump {
            attempt,
            pending,
            nodes,
            ..
        }) = self.stack_dump.take()
        else {
            return;
        };
        let dump = hang::assemble(
            nodes,
            pending.iter().map(|id| self.roster.host(*id)).collect(),
        );
        self.task(GroupTask::RecordStacks(dump.clone()));
        for name in std::mem::take(&mut self.awaiting_stacks) {
            self.task(GroupTask::Answer(name, Answer::Stacks(dump.clone())));
        }
        self.act_on_silence(now, attempt, &dump);
        if let Some(running) = self.running(attempt) {
            running.take_stack_dump(dump);
            self.settle(now);
            self.conclude_if_due(now);
        }
    }

    /// Progress that came during the stack dump has called it off.
    fn act_on_silence(&mut self, now: Duration, attempt: Attempt, dump: &StackDump) {
        let timeout = HangTimeouts::of(&self.settings.spec.restart);
        let Some(running) = self
            .running(attempt)
            .filter(|running| running.watch.noticed && running.is_undisturbed())
        else {
            return;
        };
        let is_leaving = |snapshot: &RankSnapshot| {
            snapshot.activity == Activity::Exiting && snapshot.error.is_none()
        };
        if running.watch.exit_grace.is_none() && dump.ranks.iter().any(is_leaving) {
            (running.watch.exit_grace, running.watch.noticed) = (Some(now + SHUTDOWN), false);
            return;
        }
        let (allowed, kills) = running.watch.allowance(timeout);
        let lead = match running.watch.last_progress {
            Some(_) => format!("no progress for {}", text::duration(allowed)),
            None => format!(
                "no progress within {} of the start",
                text::duration(allowed)
            ),
        };
        let cause = hang::explain(dump, running.exits(), &lead);
        if kills {
            self.handle_fault(
                now,
                attempt,
                Summary {
                    exit_code: exit_code::TIME_OUT,
                    ..Summary::failure(cause)
                },
            );
        } else {
            let evidence: String = cause
                .evidence
                .iter()
                .map(|line| format!("\n    | {line}"))
                .collect();
            self.notice(format!(
                "warning: {}. Nothing is killed without --hang-timeout.{evidence}",
                cause.what
            ));
        }
    }
}
