//! Stops that can wait: for the save that is under way, or for a new checkpoint.
//!
//! The first node looks at the directory before the signal is sent, so that a checkpoint from
//! before the request is not taken for its answer.

use super::GroupCoordinator;
use crate::wire::{Round, ToAgent};
use rankrun_model::{Interrupt, Signal, Summary};
use rankrun_text as text;
use std::time::Duration;

/// A slow file system holds the signal back for no longer than this.
const LOOK_BEFORE_SIGNAL: Duration = Duration::from_secs(1);
const LOOK_BEFORE_STOP: Duration = Duration::from_secs(10);
/// The longest that a stop waits for the save that is under way.
const LONGEST_SAVE: Duration = Duration::from_secs(1800);

#[derive(Clone, Debug)]
pub enum Then {
    /// Outside the budget.
    Restart,
    End(Box<Summary>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Await {
    CurrentSave,
    /// The ranks train on meanwhile, so only a deadline limits this wait.
    NewCheckpoint {
        until: Option<Duration>,
    },
}

#[derive(Debug)]
pub struct PlannedStop {
    pub then: Then,
    awaits: Await,
    /// It begins the messages.
    why: String,
    round: Round,
    stage: Stage,
    /// The signal that the ranks have had.
    pub signal: Option<Signal>,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Looking {
        until: Duration,
    },
    /// With the number of checkpoints that the attempt had saved by then.
    Waiting {
        saved_before: usize,
        until: Option<Duration>,
    },
}

impl PlannedStop {
    pub fn deadline(&self) -> Option<Duration> {
        match self.stage {
            Stage::Looking { until } => Some(until),
            Stage::Waiting { until, .. } => until,
        }
    }

    pub fn has_new_checkpoint(&self, saved: usize) -> bool {
        matches!(self.stage, Stage::Waiting { saved_before, .. } if saved > saved_before)
    }
}

impl GroupCoordinator {
    /// `false` where the ranks are not running, or are already being stopped for good.
    pub(super) fn plan_stop(
        &mut self,
        now: Duration,
        then: Then,
        awaits: Await,
        why: String,
    ) -> bool {
        let (round, has_checkpoints) =
            (self.next_round(), self.settings.spec.checkpoints.is_some());
        let Some(running) = self
            .running(self.attempt())
            .filter(|running| running.is_undisturbed() && !running.is_ending())
        else {
            return false;
        };
        let look = if awaits == Await::CurrentSave {
            LOOK_BEFORE_STOP
        } else {
            LOOK_BEFORE_SIGNAL
        };
        let (signal, first) = (
            running.plan.take().and_then(|plan| plan.signal),
            running.first_node(),
        );
        running.plan = Some(PlannedStop {
            then,
            awaits,
            why,
            round,
            stage: Stage::Looking { until: now + look },
            signal,
        });
        match first.filter(|_| has_checkpoints) {
            Some(first) => self.send(first, ToAgent::WatchSaves { round }),
            None => self.advance_plan(now, Some(round)),
        }
        true
    }

    /// Call it on each report of the first node, with the round that it `answers`, and at the plan's deadline.
    pub(super) fn advance_plan(&mut self, now: Duration, answers: Option<Round>) {
        let signal = self.checkpoint_signal();
        let Some(running) = self
            .running(self.attempt())
            .filter(|running| !running.is_stopping())
        else {
            return;
        };
        let (saved, saving) = (running.saves.count, running.saves.saving.clone());
        let Some(plan) = &mut running.plan else {
            return;
        };
        let (why, is_late) = (
            plan.why.clone(),
            plan.deadline().is_some_and(|at| now >= at),
        );
        match (plan.stage, plan.awaits, saving) {
            (Stage::Looking { .. }, ..) if answers != Some(plan.round) && !is_late => {}
            (Stage::Looking { .. }, Await::CurrentSave, None) => self.carry_out_plan(Some(why)),
            (Stage::Looking { .. }, Await::CurrentSave, Some(name)) => {
                plan.stage = Stage::Waiting {
                    saved_before: saved,
                    until: Some(now + LONGEST_SAVE),
                };
                self.notice(format!("{why}; waiting for the save of {name} to finish"));
            }
            (Stage::Looking { .. }, Await::NewCheckpoint { until }, _) => {
                plan.stage = Stage::Waiting {
                    saved_before: saved,
                    until,
                };
                plan.signal = signal;
                let limit = until
                    .map(|until| format!(" up to {}", text::duration(until.saturating_sub(now))))
                    .unwrap_or_default();
                match signal {
                    Some(signal) => {
                        running.note_checkpoint_signal();
                        self.notice(format!("{why}; sending {signal} and waiting{limit} for a checkpoint"));
                        self.handle_signal(signal);
                    }
                    None => self.notice(format!("{why}; waiting{limit} for the next checkpoint, since the job names no checkpoint signal")),
                }
            }
            (Stage::Waiting { .. }, awaits, None)
                if awaits == Await::CurrentSave || plan.has_new_checkpoint(saved) =>
            {
                self.carry_out_plan(None)
            }
            (Stage::Waiting { .. }, ..) if is_late => self.carry_out_plan(Some(
                "warning: no new checkpoint was complete in time".into(),
            )),
            (Stage::Waiting { .. }, ..) => {}
        }
    }

    pub(super) fn checkpoint_signal(&self) -> Option<Signal> {
        self.settings.spec.checkpoints.as_ref()?.signal
    }

    fn carry_out_plan(&mut self, say: Option<String>) {
        if let Some(running) = self.running(self.attempt()) {
            running.adopt_plan();
        }
        if let Some(text) = say {
            self.notice(text);
        }
        self.stop_ranks(Interrupt::TERMINATE);
    }
}
