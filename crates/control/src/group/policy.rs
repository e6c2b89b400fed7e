//! Whether a failed attempt is followed by another.

use rankrun_model::spec::GroupSpec;
use rankrun_model::{Cause, Kind, RestartBudget};
use std::time::Duration;

/// The wait doubles up to this many times the first.
const LONGEST_BACKOFF: u32 = 60;
/// Where nothing counts steps, an attempt that lasted this long is taken to have got further.
const LONG_ATTEMPT: Duration = Duration::from_secs(600);

pub const TOO_FEW: &str = "too few nodes are left to restart";

/// What is left to restart on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nodes {
    EnoughHealthy,
    /// Enough with nodes that have had a fault, or that may yet join.
    Possible,
    TooFew,
}

/// How far an attempt got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    /// The highest step that its output reports.
    pub step: Option<u64>,
    /// It gave progress in a way that the user chose.
    pub signalled_progress: bool,
    pub lasted: Duration,
    /// It completed a checkpoint.
    pub has_saved: bool,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Restart {
        delay: Duration,
        counted: String,
    },
    /// With a reason, where the budget is not the reason.
    GiveUp(Option<String>),
}

/// What stays the same when an error repeats, on whichever rank and with whichever numbers.
fn error_fingerprint(cause: &Cause) -> Option<String> {
    let repeats = matches!(
        cause.kind,
        Kind::Exception
            | Kind::Environment
            | Kind::CudaOom
            | Kind::BadLoss
            | Kind::DiskFull
            | Kind::SharedMemory
    );
    let error = cause.error.as_ref().filter(|_| repeats)?;
    Some(error.replace(|c: char| c.is_ascii_digit(), ""))
}

pub fn has_restarts_left(budget: &RestartBudget, group: &GroupSpec) -> bool {
    budget.counted < group.restart.max
}

/// For what is not the group's fault, which leaves the budget alone.
pub fn uncounted(budget: &mut RestartBudget, nodes: Nodes, why: &str) -> Decision {
    if nodes == Nodes::TooFew {
        return Decision::GiveUp(Some(TOO_FEW.into()));
    }
    budget.restarts += 1;
    Decision::Restart {
        delay: Duration::ZERO,
        counted: format!("restarting {why} (not counted toward --max-restarts)"),
    }
}

pub fn decide(
    budget: &mut RestartBudget,
    group: &GroupSpec,
    cause: &Cause,
    reach: Reach,
    nodes: Nodes,
) -> Decision {
    let got_further = reach.has_saved
        || match reach.step {
            Some(_) => reach.step > budget.furthest_step,
            None => reach.signalled_progress || reach.lasted >= LONG_ATTEMPT,
        };
    budget.furthest_step = budget.furthest_step.max(reach.step);
    budget.failures_without_progress = if got_further {
        1
    } else {
        budget.failures_without_progress + 1
    };
    let earlier_error = std::mem::replace(&mut budget.last_error, error_fingerprint(cause));
    let may_be_free = match nodes {
        Nodes::EnoughHealthy => group.behaviour.restarts_by_cause || group.restart.spares > 0,
        Nodes::Possible | Nodes::TooFew => {
            group.behaviour.restarts_by_cause && group.restart.max > 0
        }
    };
    let is_free = may_be_free
        && cause.kind.is_node_fault()
        && cause
            .host
            .as_ref()
            .is_some_and(|host| budget.free_restart_used.insert(host.clone()));
    if !is_free && !has_restarts_left(budget, group) {
        return Decision::GiveUp(None);
    } else if nodes == Nodes::TooFew {
        return Decision::GiveUp(Some(TOO_FEW.into()));
    } else if group.behaviour.restarts_by_cause
        && !got_further
        && earlier_error.is_some()
        && earlier_error == budget.last_error
    {
        return Decision::GiveUp(Some(
            "the same error came twice without progress; a restart would not help".into(),
        ));
    }
    budget.restarts += 1;
    if is_free {
        return Decision::Restart {
            delay: Duration::ZERO,
            counted: "restarting after a node failure (not counted toward --max-restarts)".into(),
        };
    }
    budget.counted += 1;
    let factor = budget
        .failures_without_progress
        .checked_sub(2)
        .map_or(0, |doublings| 2u32.saturating_pow(doublings));
    Decision::Restart {
        delay: group.behaviour.backoff * factor.min(LONGEST_BACKOFF),
        counted: format!("restart {} of {}", budget.counted, group.restart.max),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait in seconds after each (kind, step reached), or `None` where the job gives up.
    fn waits(follows_cause: bool, max_restarts: u32, failures: &[(Kind, u64)]) -> Vec<Option<u64>> {
        let (mut group, mut budget) = (GroupSpec::default(), RestartBudget::default());
        group.restart.max = max_restarts;
        group.behaviour.restarts_by_cause = follows_cause;
        group.behaviour.backoff = Duration::from_secs(1);
        let decide = |&(kind, step): &(Kind, u64)| {
            let cause = Cause::of_error(
                kind,
                format!("rank {step} failed"),
                format!("KeyError: {step}"),
            )
            .on("n1");
            match decide(
                &mut budget,
                &group,
                &cause,
                Reach {
                    step: Some(step),
                    ..Reach::default()
                },
                Nodes::Possible,
            ) {
                Decision::Restart { delay, .. } => Some(delay.as_secs()),
                Decision::GiveUp(_) => None,
            }
        };
        failures.iter().map(decide).collect()
    }

    #[test]
    fn the_same_exception_stops_a_job_file_unless_it_got_further() {
        let failures = [
            (Kind::Exception, 5),
            (Kind::Exception, 9),
            (Kind::Exception, 9),
        ];
        assert_eq!(waits(true, 9, &failures), [Some(0), Some(0), None]);
        assert_eq!(waits(false, 9, &failures), [Some(0), Some(0), Some(1)]);
    }

    #[test]
    fn the_wait_doubles_until_there_is_progress() {
        let failures = [1, 1, 1, 1, 2].map(|step| (Kind::Signal, step));
        assert_eq!(waits(true, 9, &failures), [0, 1, 2, 4, 0].map(Some));
    }

    #[test]
    fn a_nodes_first_fault_is_not_counted() {
        let failures = [1, 2, 3].map(|step| (Kind::GpuFault, step));
        assert_eq!(waits(true, 1, &failures), [Some(0), Some(0), None]);
        assert_eq!(waits(false, 1, &failures[..2]), [Some(0), None]);
    }
}
