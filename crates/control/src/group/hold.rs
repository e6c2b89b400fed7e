//! Keeps the nodes of a job that has failed for good, so that the user can fix it and restart.

use super::{GroupCoordinator, GroupTask, Phase};
use rankrun_model::{EventKind, Summary};
use std::time::Duration;

#[derive(Debug)]
pub struct Held {
    pub failure: Summary,
    pub until: Duration,
}

impl GroupCoordinator {
    /// No change to the code mends a node, so a node's fault is not held.
    pub(super) fn hold_or_end(&mut self, now: Duration, failure: Summary) {
        let failure = self.in_role(failure);
        let is_node_fault = failure
            .cause
            .as_ref()
            .is_some_and(|cause| self.is_nodes_fault(cause));
        let hold = self
            .settings
            .spec
            .restart
            .hold
            .filter(|hold| !hold.is_zero());
        let Some(hold) = hold.filter(|_| !is_node_fault && !self.has_too_few_nodes()) else {
            return self.end(failure);
        };
        let failure = Summary {
            attempts: self.state.attempts,
            ..failure
        };
        self.record(
            None,
            EventKind::Held {
                seconds: hold.as_secs_f64(),
                cause: failure.cause.clone(),
            },
        );
        self.task(GroupTask::AnnounceHold(failure.clone(), hold));
        self.phase = Phase::Held(Box::new(Held {
            failure,
            until: now + hold,
        }));
    }

    /// Ends a held job with the status of its failure.
    pub(super) fn end_hold(&mut self) {
        if let Phase::Held(held) = &self.phase {
            self.end(held.failure.clone());
        }
    }

    pub(super) fn release(&mut self, now: Duration) {
        self.record(None, EventKind::Released);
        self.notice("restarting, as `rankrun restart` asked".into());
        self.resumption = Default::default();
        self.start_again(now, None);
    }
}
