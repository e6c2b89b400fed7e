//! What a stage's steps make of the job's outcome. The last stage may change the exit status.

use crate::wire::StageReport;
use rankrun_model::{Cause, Stage, State, Summary, exit_code};

#[derive(Debug)]
pub struct StageOutcome {
    /// What the coordinator had decided. Only the last stage has it.
    given: Option<Summary>,
    current: Option<Summary>,
    failure: Option<Cause>,
    notices: Vec<String>,
}

impl StageOutcome {
    pub fn new(stage: &Stage) -> Self {
        let given = match stage {
            Stage::After { outcome } => Some((**outcome).clone()),
            _ => None,
        };
        Self {
            current: given.clone(),
            given,
            failure: None,
            notices: Vec::new(),
        }
    }

    /// After the ranks: how the job ends, unless a further step overrules it.
    pub fn current(&self) -> Option<&Summary> {
        self.current.as_ref()
    }

    /// The last steps all run. Any other stage ends at its first failure.
    pub fn goes_on(&self) -> bool {
        self.failure.is_none() || self.given.is_some()
    }

    /// What the user must be told.
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }

    pub fn handle_failed_step(&mut self, cause: Cause) {
        // Only one failure can be the job's cause, so the others are said.
        if self.failure.is_some()
            || self
                .given
                .as_ref()
                .is_some_and(|given| given.exit_code != 0)
        {
            self.notices.push(format!("warning: {}", cause.what));
        }
        self.failure.get_or_insert(cause);
    }

    /// A hook with `sets_outcome` has exited. `cause` stands for a `code` other than 0.
    pub fn handle_hook_status(&mut self, hook: &str, code: u8, cause: Cause) {
        if let Some(old) = self
            .current
            .as_ref()
            .map(|summary| summary.exit_code)
            .filter(|old| *old != code)
        {
            self.notices.push(format!(
                "{hook} changed the exit status from {old} to {code}"
            ));
            self.replace(
                code,
                if code == 0 {
                    Summary::success()
                } else {
                    Summary::failure(cause)
                },
            );
        }
    }

    pub fn handle_golden_failure(&mut self, cause: Cause) {
        self.replace(exit_code::GOLDEN, Summary::failure(cause));
    }

    fn replace(&mut self, exit_code: u8, summary: Summary) {
        if let Some(current) = &mut self.current {
            *current = Summary {
                exit_code,
                attempts: current.attempts,
                ..summary
            };
        }
    }

    /// It excuses the ranks, but not a failure that kept them from starting.
    pub fn allow_failure(&mut self) {
        if let Some(outcome) = &mut self.current
            && outcome.state == State::Failed
            && outcome.attempts > 0
        {
            (outcome.exit_code, outcome.exit_code_from_rank) = (0, false);
        }
    }

    pub fn finish(self, procs: u32, nodes: Option<u32>) -> StageReport {
        let changed = self
            .current
            .filter(|current| Some(current) != self.given.as_ref());
        // Nothing excuses a step that failed.
        let overruled = changed.map(|summary| match &self.failure {
            Some(cause) if summary.exit_code == 0 => Summary::failure(cause.clone()),
            _ => summary,
        });
        StageReport {
            procs,
            nodes,
            failure: self.failure,
            overruled,
            ..StageReport::default()
        }
    }
}
