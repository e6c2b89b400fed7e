//! The owner's requests, and moving away from nodes that are about to fail or to be repaired.

use super::planned::{Await, Then};
use super::stragglers::LONGEST_REQUEST;
use super::{GroupCoordinator, GroupTask, Phase};
use rankrun_model::{Answer, Cause, Interrupt, Kind, NodeId, Request, Signal, StopMode, Summary};
use rankrun_plan::JobSize;
use rankrun_text as text;
use std::time::Duration;

pub(crate) const NOT_RUNNING: &str = "its ranks are not running at the moment";

/// Schedulers and users often leave out the domain.
fn is_same_host(a: &str, b: &str) -> bool {
    let is_short_for = |short: &str, long: &str| {
        long.strip_prefix(short)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    is_short_for(a, b) || is_short_for(b, a)
}

pub(crate) fn stopped_on_request() -> Cause {
    Cause::new(Kind::Cancelled, "stopped by `rankrun stop`")
}

impl GroupCoordinator {
    pub fn handle_request(&mut self, now: Duration, name: String, request: Request) {
        let outcome = match request {
            Request::Stop => Ok(self.stop_on_request(now, StopMode::Graceful)),
            Request::Kill => Ok(self.stop_on_request(now, StopMode::Immediate)),
            Request::Restart => self.restart_on_request(now, false, &[]),
            Request::PlannedRestart { save, exclude } => {
                self.restart_on_request(now, save, &exclude)
            }
            Request::Stacks if self.request_stack_dump(now) => {
                return self.awaiting_stacks.push(name);
            }
            Request::Stragglers { seconds }
                if self.open_window(
                    now,
                    Duration::from_secs(seconds.max(1).into()).min(LONGEST_REQUEST),
                    Some(&name),
                ) =>
            {
                return;
            }
            Request::Stacks | Request::Stragglers { .. } => Err(NOT_RUNNING.into()),
        };
        self.task(GroupTask::Answer(
            name,
            outcome.unwrap_or_else(Answer::Refused),
        ));
    }

    /// The first request lets a save finish. A second one does not.
    pub(crate) fn stop_on_request(&mut self, now: Duration, mode: StopMode) -> Answer {
        let cause = stopped_on_request();
        let then = Then::End(Summary::stopped(cause.clone(), Signal::TERM).into());
        self.handle_stop_cause(cause);
        let may_wait = mode == StopMode::Graceful && self.settings.spec.checkpoints.is_some();
        if !(may_wait
            && self.plan_stop(
                now,
                then,
                Await::CurrentSave,
                "stopping, as `rankrun stop` asked".into(),
            ))
        {
            self.handle_interrupt(Interrupt {
                signal: Signal::TERM,
                mode,
            });
        }
        Answer::Done
    }

    fn restart_on_request(
        &mut self,
        now: Duration,
        save: bool,
        exclude: &[String],
    ) -> Result<Answer, String> {
        if save && self.settings.spec.checkpoints.is_none() {
            return Err(
                "the job has no `checkpoints` key, so rankrun cannot tell when it has saved".into(),
            );
        }
        let mut excluded = Vec::new();
        for host in exclude {
            let ids = self.nodes_named(host);
            if ids.is_empty() {
                return Err(format!("{host} is not one of its nodes"));
            }
            excluded.extend(ids);
        }
        let needed = match self.settings.size {
            JobSize::Nodes { min, .. } => min as usize,
            JobSize::Ranks(_) => self.roster.joined(),
        };
        let left = self.roster.healthy_without(&excluded);
        if !excluded.is_empty() && left < needed {
            return Err(format!(
                "it needs {}, and without {} it has {left}\n  hint: --spares keeps nodes ready to take the place of others",
                text::counted(needed, "healthy node"),
                text::listed(exclude)
            ));
        }
        let is_held = matches!(self.phase, Phase::Held(_));
        if !is_held
            && !self
                .running(self.attempt())
                .is_some_and(|running| running.is_undisturbed() && !running.is_ending())
        {
            return Err(NOT_RUNNING.into());
        }
        self.avoid(&excluded);
        if is_held {
            self.release(now);
            return Ok(Answer::Done);
        }
        let without = if exclude.is_empty() {
            String::new()
        } else {
            format!(" without {}", text::listed(exclude))
        };
        let awaits = if save {
            Await::NewCheckpoint { until: None }
        } else {
            Await::CurrentSave
        };
        self.plan_stop(
            now,
            Then::Restart,
            awaits,
            format!("restarting{without}, as `rankrun restart` asked"),
        );
        Ok(Answer::Done)
    }

    /// By the name that the node gives itself, or that under which rankrun started it.
    fn nodes_named(&self, name: &str) -> Vec<NodeId> {
        let is_named = |id: &NodeId| {
            let started_as = self
                .roster
                .get(*id)
                .and_then(|node| self.settings.expected.get(node.position()? as usize));
            is_same_host(&self.roster.host(*id), name)
                || started_as.is_some_and(|other| other == name)
        };
        self.roster.ids().into_iter().filter(is_named).collect()
    }

    fn avoid(&mut self, ids: &[NodeId]) {
        for id in ids {
            let host = self.roster.host(*id);
            self.roster.suspect(&host);
            self.bad_hosts.insert(&host);
        }
    }

    /// Whether the job could move to other nodes without losing work.
    pub fn can_move(&self) -> bool {
        self.settings.spec.checkpoints.is_some() && self.settings.spec.restart.spares > 0
    }

    /// The scheduler will take these nodes out of service when the job has ended.
    pub fn handle_drained(&mut self, now: Duration, hosts: &[String]) {
        let ids: Vec<_> = hosts
            .iter()
            .flat_map(|host| self.nodes_named(host))
            .collect();
        self.move_away(now, &ids, "is being drained");
    }

    /// Moves after the next checkpoint, if each of `ids` that is in use can be replaced.
    pub(super) fn move_away(&mut self, now: Duration, ids: &[NodeId], why: &str) {
        let is_due = |id: &&NodeId| {
            self.roster.is_selected(**id) && self.roster.get(**id).is_some_and(|node| !node.suspect)
        };
        let hosts: Vec<_> = ids
            .iter()
            .filter(is_due)
            .map(|id| self.roster.host(*id))
            .collect();
        let can_replace = self
            .running_size()
            .is_some_and(|(nodes, _)| self.roster.healthy_without(ids) >= nodes);
        if hosts.is_empty() || !can_replace || self.settings.spec.checkpoints.is_none() {
            return;
        }
        self.avoid(ids);
        if self
            .running(self.attempt())
            .is_some_and(|running| running.plan.is_none())
        {
            let why = format!("moving to a spare, since {} {why}", text::listed(&hosts));
            self.plan_stop(
                now,
                Then::Restart,
                Await::NewCheckpoint { until: None },
                why,
            );
        }
    }
}
