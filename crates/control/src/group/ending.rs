//! The end of the job: last steps on every node, then one outcome for all.

use super::{Command, GroupCoordinator, GroupTask, Phase};
use crate::wire::{Round, StageReport, ToAgent};
use rankrun_model::{Cause, EventKind, Interrupt, NodeId, Stage, State, StopMode, Summary};
use std::collections::BTreeSet;

#[derive(Debug)]
pub struct Ending {
    outcome: Summary,
    round: Round,
    pending: BTreeSet<NodeId>,
    /// The outcomes that nodes report where they differ from `outcome`.
    overruled: Vec<Summary>,
}

impl Ending {
    pub fn is_success(&self) -> bool {
        self.outcome.state == State::Succeeded
    }
}

impl GroupCoordinator {
    /// Call it only when no rank is running.
    pub(super) fn end(&mut self, outcome: Summary) {
        let outcome = Summary {
            attempts: self.state.attempts,
            ..self.in_role(self.naming_terminated(outcome))
        };
        self.hand_over_if_due(&outcome);
        let (round, ids) = (self.next_round(), self.roster.ids());
        let stage = Stage::After {
            outcome: Box::new(outcome.brief()),
        };
        self.broadcast(ids.clone(), &ToAgent::Prepare { round, stage });
        self.phase = Phase::Ending(Ending {
            outcome,
            round,
            pending: ids.into_iter().collect(),
            overruled: Vec::new(),
        });
        self.finish_if_due();
    }

    pub(super) fn after_done(&mut self, id: NodeId, round: Round, report: StageReport) {
        let Phase::Ending(ending) = &mut self.phase else {
            return;
        };
        if ending.round == round && ending.pending.remove(&id) {
            let failed_step = report
                .failure
                .filter(|_| ending.outcome.exit_code == 0)
                .map(Summary::failure);
            ending.overruled.extend(report.overruled.or(failed_step));
            self.finish_if_due();
        }
    }

    pub(super) fn end_without(&mut self, id: NodeId, cause: Cause) {
        let Phase::Ending(ending) = &self.phase else {
            return;
        };
        let failure =
            (self.settings.has_after_steps() && self.roster.is_selected(id)).then_some(cause);
        self.after_done(
            id,
            ending.round,
            StageReport {
                failure,
                ..StageReport::default()
            },
        );
    }

    pub(super) fn interrupt_ending(&mut self, interrupt: Interrupt, stopped: Summary) {
        let Phase::Ending(ending) = &mut self.phase else {
            return;
        };
        let outcome = &ending.outcome;
        // The signal that killed the ranks has only now reached us.
        let late =
            outcome.state == State::Failed && outcome.exit_code == interrupt.signal.exit_code();
        let cut_short = interrupt.mode == StopMode::Immediate;
        if late || cut_short && outcome.exit_code == 0 {
            ending.overruled.insert(0, stopped);
        }
        if cut_short {
            ending.pending.clear();
            self.finish_if_due();
        }
    }

    fn finish_if_due(&mut self) {
        let Phase::Ending(ending) = &self.phase else {
            return;
        };
        if !ending.pending.is_empty() {
            return;
        }
        // Where nodes disagree, a failure wins.
        let overruled = ending
            .overruled
            .iter()
            .find(|summary| summary.exit_code != 0)
            .or(ending.overruled.first());
        let mut summary = Summary {
            attempts: self.state.attempts,
            ..self.in_role(overruled.unwrap_or(&ending.outcome).clone())
        };
        // The nodes had only a brief copy.
        if summary.cause == ending.outcome.brief().cause {
            summary.cause.clone_from(&ending.outcome.cause);
        }
        self.phase = Phase::Done;
        self.record(
            None,
            EventKind::RunEnded {
                summary: summary.clone(),
            },
        );
        let brief = summary.brief();
        for id in self.roster.ids() {
            self.send(id, ToAgent::Finish(brief.clone()));
            self.commands.push_back(Command::Close(id));
        }
        self.task(GroupTask::RecordOutcome(summary.clone()));
        self.commands.push_back(Command::Exit(summary));
    }
}
