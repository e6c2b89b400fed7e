//! Whether a role is ready, and whether it still works.

use super::{GroupCoordinator, Phase};
use crate::wire::{Round, ToAgent};
use rankrun_model::{Attempt, Cause, EventKind, Kind, NodeId, Summary};
use rankrun_text as text;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Of one attempt.
#[derive(Debug, Default)]
pub struct Health {
    is_ready: bool,
    ready_nodes: BTreeSet<NodeId>,
    /// What the latest probe that failed has found.
    problem: Option<String>,
    failures_in_a_row: BTreeMap<NodeId, u32>,
    /// The latest check that the job's coordinator asked for, and whether it has passed.
    check: Option<(Round, bool)>,
}

impl GroupCoordinator {
    /// Whether the roles that need it can work with it now.
    pub(crate) fn is_ready(&self) -> bool {
        matches!(&self.phase, Phase::Running(running) if running.health.is_ready && running.is_undisturbed())
            && self.role.restart_due.is_none()
    }

    pub(super) fn note_if_ready(&mut self, now: Duration) {
        let (Some(role), Phase::Running(running)) = (&self.settings.spec.role, &mut self.phase)
        else {
            return;
        };
        let health = &running.health;
        let is_ready = match &role.ready {
            Some(ready) if ready.every_node => {
                health.ready_nodes.len() == running.members().count()
            }
            Some(_) => !health.ready_nodes.is_empty(),
            // Any other role is ready when it has succeeded.
            None => role.service && running.has_started(),
        };
        if is_ready
            && running.is_undisturbed()
            && !std::mem::replace(&mut running.health.is_ready, true)
        {
            let seconds = now.saturating_sub(running.watch.began).as_secs_f64();
            self.note_recovery(now);
            self.record(None, EventKind::Ready { seconds });
        }
    }

    pub(super) fn health_reported(
        &mut self,
        now: Duration,
        id: NodeId,
        attempt: Attempt,
        answers: Option<Round>,
        problem: Option<String>,
    ) {
        let allowed = self
            .role()
            .and_then(|role| role.alive.as_ref())
            .map(|alive| alive.failures);
        let Some(running) = self
            .running(attempt)
            .filter(|running| running.is_undisturbed())
        else {
            return;
        };
        let (has_passed, health) = (problem.is_none(), &mut running.health);
        health.problem = problem.or(health.problem.take());
        if let Some(round) = answers {
            health.check = health
                .check
                .map(|(asked, had_passed)| (asked, had_passed || asked == round && has_passed));
        } else if !health.is_ready {
            health.ready_nodes.extend(has_passed.then_some(id));
            self.note_if_ready(now);
        } else {
            let failures = health.failures_in_a_row.entry(id).or_default();
            *failures = if has_passed || running.watch.is_excused(now) {
                0
            } else {
                *failures + 1
            };
            if let Some(count) = allowed.filter(|allowed| *failures >= *allowed) {
                let what = format!(
                    "has stopped answering: {} in a row failed",
                    text::counted(count, "probe")
                );
                let advice = "If it was only busy, raise alive.failures or alive.timeout.";
                self.fail_probe(now, Some(id), &what, advice);
            }
        }
    }

    /// A probe's failure as a cause. Without a node, it is that of the first that is not ready.
    fn probe_failure(&self, id: Option<NodeId>, what: &str, advice: &str) -> Option<Summary> {
        let Phase::Running(running) = &self.phase else {
            return None;
        };
        let is_late =
            |id: &NodeId| !running.health.is_ready && !running.health.ready_nodes.contains(id);
        let id = id
            .or(running
                .first_node()
                .into_iter()
                .chain(running.members())
                .find(is_late))
            .or(running.first_node())?;
        let (rank, host) = (running.first_rank_of(id)?, self.roster.host(id));
        let cause = Cause {
            rank: Some(rank),
            ..Cause::new(Kind::Hang, format!("rank {rank} on {host} {what}"))
        };
        Some(
            self.in_role(Summary::failure(
                cause
                    .on(host)
                    .shown_by(Vec::from_iter(running.health.problem.clone()))
                    .advise(advice),
            )),
        )
    }

    fn fail_probe(&mut self, now: Duration, id: Option<NodeId>, what: &str, advice: &str) {
        if let Some(failure) = self.probe_failure(id, what, advice) {
            self.handle_fault(now, self.attempt(), failure);
        }
    }

    pub(super) fn ready_deadline(&self) -> Option<Duration> {
        let (ready, Phase::Running(running)) = (self.role()?.ready.as_ref()?, &self.phase) else {
            return None;
        };
        (!running.health.is_ready && running.is_undisturbed())
            .then(|| running.watch.began + ready.timeout)
    }

    pub(super) fn check_ready_deadline(&mut self, now: Duration) {
        if let Some(ready) = self
            .role()
            .and_then(|role| role.ready.as_ref())
            .filter(|_| self.ready_deadline().is_some_and(|at| now >= at))
        {
            let what = format!("was not ready within {}", text::duration(ready.timeout));
            self.fail_probe(
                now,
                None,
                &what,
                "Check that `ready` fits the program, or give it a longer timeout.",
            );
        }
    }

    /// Has a ready service probed once more, whatever its schedule. `false` if it has no such probe.
    pub(crate) fn check_health(&mut self) -> bool {
        let (round, can_be_probed) = (
            self.next_round(),
            self.is_ready()
                && self
                    .role()
                    .is_some_and(|role| role.service && role.health_probe().is_some()),
        );
        let Some(running) = self.running(self.attempt()).filter(|_| can_be_probed) else {
            return false;
        };
        (running.health.check, running.health.problem) = (Some((round, false)), None);
        if let Some(first) = running.first_node() {
            self.send(first, ToAgent::CheckHealth { round });
        }
        true
    }

    /// While the latest such check has not passed.
    pub(crate) fn failed_check(&self) -> Option<Summary> {
        let is_open = matches!(&self.phase, Phase::Running(running) if running.health.check.is_some_and(|(_, has_passed)| !has_passed));
        is_open.then(|| {
            self.probe_failure(
                None,
                "does not answer its probe",
                "With `alive`, rankrun notices this by itself, and can restart the role.",
            )
        })?
    }

    /// A service must not end by itself, whatever its exit code.
    pub(super) fn note_if_service_left(&mut self, now: Duration) {
        let Phase::Running(running) = &self.phase else {
            return;
        };
        let Some(last) = running.exits().last().filter(|last| {
            self.settings.spec.is_service() && last.exit.status.succeeded() && !last.exit.signalled
        }) else {
            return;
        };
        if running.failed_at().is_none() {
            let what = format!(
                "rank {} on {} exited with code 0, but a service must run until it is stopped",
                last.exit.rank, last.host
            );
            let cause = Cause {
                rank: Some(last.exit.rank),
                ..Cause::new(Kind::EarlyExit, what)
            };
            let cause = cause
                .on(&last.host)
                .shown_by(last.exit.words.lines.clone())
                .advise("Keep the program in the foreground, or leave out `service`.");
            self.handle_fault(now, self.attempt(), Summary::failure(cause));
        }
    }
}
