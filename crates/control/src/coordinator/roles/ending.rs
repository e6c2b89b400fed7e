//! Ends a job's roles one after another, so that none loses a service that it still uses.

use super::{Roles, spec};
use crate::group::{GroupCoordinator, stopped_on_request};
use rankrun_model::{Cause, Interrupt, Kind, Signal, State, StopMode, Summary};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopOrder {
    Signal(Interrupt),
    /// `rankrun stop`.
    Request(StopMode),
    /// A role has failed for good, or all but the services have ended.
    RoleEnded,
}

#[derive(Debug)]
pub struct Ending {
    order: StopOrder,
    /// What the roles that are stopped end with.
    outcome: Summary,
    /// By group.
    is_told: Vec<bool>,
    /// The failure for which the job was held when it was stopped.
    held_for: Option<Summary>,
}

impl Roles {
    fn begin_ending(
        &mut self,
        order: StopOrder,
        outcome: Summary,
        groups: &mut [GroupCoordinator],
    ) {
        let is_told = vec![false; groups.len()];
        match &mut self.ending {
            Some(ending) => (ending.order, ending.is_told) = (order, is_told),
            None => {
                let held_for = groups
                    .iter()
                    .find_map(|group| group.held_failure().cloned())
                    .filter(|_| order != StopOrder::RoleEnded);
                for group in groups {
                    group.wind_down(&outcome);
                }
                self.ending = Some(Ending {
                    order,
                    outcome,
                    is_told,
                    held_for,
                });
            }
        }
    }

    pub fn stop(&mut self, order: StopOrder, groups: &mut [GroupCoordinator]) {
        let outcome = match order {
            // Every agent reports the scheduler's signal.
            StopOrder::Signal(_)
                if self
                    .ending
                    .as_ref()
                    .is_some_and(|ending| ending.order == order) =>
            {
                return;
            }
            StopOrder::Signal(interrupt) => groups[0].stopped_by(interrupt.signal, None),
            _ => Summary::stopped(stopped_on_request(), Signal::TERM),
        };
        self.begin_ending(order, outcome, groups);
    }

    pub fn group_ended(&mut self, at: usize, summary: &Summary, groups: &mut [GroupCoordinator]) {
        if summary.exit_code == 0 {
            self.succeeded.insert(at);
        }
        let outcome = if self.ending.is_some() {
            return;
        } else if summary.state == State::Stopped && summary.exit_code != 0 {
            summary.clone()
        } else if summary.exit_code != 0 {
            let name = summary
                .cause
                .as_ref()
                .and_then(Cause::group_name)
                .unwrap_or(spec(&groups[at]).name.clone());
            Summary::stopped(
                Cause::new(Kind::Cancelled, format!("stopped, since {name} has failed")),
                Signal::TERM,
            )
        } else if (0..groups.len())
            .all(|at| spec(&groups[at]).is_service() || self.succeeded.contains(&at))
        {
            Summary::success()
        } else {
            return;
        };
        self.begin_ending(StopOrder::RoleEnded, outcome, groups);
    }

    /// A service waits for all roles that start after it, and any other role for those that need it.
    fn has_its_turn(&self, at: usize, groups: &[GroupCoordinator]) -> bool {
        let (own, is_service) = (self.links[at].role, spec(&groups[at]).is_service());
        let comes_first = |other: &usize| {
            self.links[*other].role > own && (is_service || self.links[*other].needs.contains(&own))
        };
        groups[at].running_since().is_none()
            || (0..groups.len())
                .filter(comes_first)
                .all(|other| groups[other].is_done())
    }

    pub(super) fn stop_those_due(&mut self, now: Duration, groups: &mut [GroupCoordinator]) {
        let Some(mut ending) = self.ending.take() else {
            return;
        };
        let is_at_once = matches!(
            ending.order,
            StopOrder::Signal(Interrupt {
                mode: StopMode::Immediate,
                ..
            }) | StopOrder::Request(StopMode::Immediate)
        );
        for at in 0..groups.len() {
            if ending.is_told[at] || !is_at_once && !self.has_its_turn(at, groups) {
                continue;
            }
            ending.is_told[at] = true;
            match ending.order {
                StopOrder::Signal(interrupt) => groups[at].handle_interrupt(interrupt),
                StopOrder::Request(mode) => drop(groups[at].stop_on_request(now, mode)),
                StopOrder::RoleEnded => groups[at].stop_for(now, ending.outcome.clone()),
            }
        }
        self.ending = Some(ending);
    }

    /// A job that was held ends with that failure, whichever role ends first.
    pub fn held_for(&self) -> Option<&Summary> {
        self.ending.as_ref()?.held_for.as_ref()
    }
}
