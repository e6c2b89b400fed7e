//! The checkpoint that each attempt resumes from, and when to fall back to an earlier one.

use super::GroupCoordinator;
use super::policy::Reach;
use crate::wire::Round;
use rankrun_diagnose::loading::{self, Suspicion};
use rankrun_model::{
    Attempt, Cause, Checkpoint, CheckpointChoice, EventKind, Kind, SaveReport, Summary,
};
use std::time::Duration;

/// A program that reports no steps is taken to have loaded its checkpoint after this long.
const LONGEST_LOAD: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Resumption {
    /// For the attempt that is being prepared or runs.
    pub chosen: Option<Checkpoint>,
    fell_back: bool,
    /// The last attempt failed while it loaded this one.
    failed_once: Option<Checkpoint>,
}

/// What the first node has reported of one attempt's saves.
#[derive(Debug, Default)]
pub struct Saves {
    pub count: usize,
    pub saving: Option<String>,
}

impl GroupCoordinator {
    /// `false` if the attempt must not start.
    pub(super) fn checkpoint_chosen(&mut self, now: Duration, choice: CheckpointChoice) -> bool {
        let CheckpointChoice { chosen, fell_back } = choice;
        // Training from the start could make the program overwrite or rotate the only checkpoint.
        if fell_back && chosen.is_none() {
            let what = "no checkpoint is left that the program can load";
            self.notice(format!("error: {what}\n  hint: to start without one, move the checkpoints out of their directory"));
            let failure = self.last_failure.take();
            self.hold_or_end(
                now,
                failure.unwrap_or_else(|| Summary::failure(Cause::new(Kind::Environment, what))),
            );
            return false;
        }
        (self.resumption.chosen, self.resumption.fell_back) = (chosen, fell_back);
        true
    }

    pub(super) fn saves_reported(
        &mut self,
        now: Duration,
        attempt: Attempt,
        answers: Option<Round>,
        report: SaveReport,
    ) {
        let Some(running) = self.running(attempt) else {
            return;
        };
        // A long save is no hang while its files grow.
        if report.saving.is_some() || !report.saved.is_empty() {
            running.watch.excuse_until(now);
        }
        running.saves.count += report.saved.len();
        running.saves.saving = report.saving;
        for (checkpoint, seconds) in report.saved {
            self.record(
                None,
                EventKind::CheckpointSaved {
                    checkpoint,
                    seconds,
                },
            );
        }
        self.advance_plan(now, answers);
    }

    /// Gives the checkpoint to fall back from, if this is the second failure in a row to load it.
    pub(super) fn unloadable(
        &mut self,
        cause: &Cause,
        summary: &Summary,
        reach: Reach,
    ) -> Option<Checkpoint> {
        let earlier = self.resumption.failed_once.take();
        let chosen = self.resumption.chosen.clone()?;
        let has_trained = reach.has_saved || reach.signalled_progress || reach.step > Some(0);
        let suspicion = loading::suspicion(cause, summary.exit_code).filter(|_| !has_trained)?;
        // Without evidence, only one step back is tried, and only where it can be undone.
        let quarantines = self.settings.spec.checkpoints.as_ref()?.quarantine;
        if suspicion == Suspicion::Possible
            && (self.resumption.fell_back || quarantines || reach.lasted > LONGEST_LOAD)
        {
            return None;
        } else if earlier.as_ref() != Some(&chosen) {
            self.resumption.failed_once = Some(chosen);
            return None;
        }
        Some(chosen)
    }
}
