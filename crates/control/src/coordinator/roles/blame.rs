//! Finds the role whose failure came first. A client often exits before the server that it has lost.

use super::{Roles, spec};
use crate::group::{Downtime, GroupCoordinator, Verdict};
use rankrun_diagnose::client::may_have_lost_a_peer;
use rankrun_model::{Kind, Summary};
use std::time::Duration;

/// For a service to pass its probe, or else to exit and so show why it does not.
const WAIT_FOR_PROBE: Duration = Duration::from_secs(5);
/// For a role without a probe to exit.
const WAIT_FOR_EXIT: Duration = Duration::from_secs(1);
/// A client may tell its server to exit, and end a moment later.
const WAIT_FOR_CLIENT: Duration = Duration::from_secs(2);
/// A client may notice a loss only when its server is already back.
const LATE_NOTICE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Inquiry {
    /// When it is looked at again, if nothing happens before.
    pub until: Duration,
    /// It is not closed before this, unless another role is found at fault.
    earliest: Duration,
    /// When it is closed, whatever the probes say.
    latest: Duration,
    /// The groups whose probes it waits for.
    probed: Vec<usize>,
}

struct Culprit {
    group: usize,
    down: Downtime,
    /// It may only have lost a peer itself.
    is_effect: bool,
}

fn is_clients(failure: Option<&Summary>) -> bool {
    failure
        .and_then(|failure| failure.cause.as_ref())
        .is_some_and(may_have_lost_a_peer)
}

fn kind_of(downtime: &Downtime) -> Option<Kind> {
    Some(downtime.failure.as_ref()?.cause.as_ref()?.kind)
}

impl Roles {
    /// The groups that could make this one fail. An error of its own has only the roles that it uses behind it.
    fn suspects(&self, at: usize, is_client: bool, groups: &[GroupCoordinator]) -> Vec<usize> {
        let (links, is_service) = (&self.links[at], spec(&groups[at]).is_service());
        let is_suspect = |other: &usize| {
            let role = self.links[*other].role;
            let is_used = links.needs.contains(&role)
                || links.names.contains(&role)
                || !is_service && spec(&groups[*other]).is_service();
            role != links.role && (is_client || is_used)
        };
        (0..groups.len()).filter(is_suspect).collect()
    }

    /// The first of the suspects to go down. One that has only lost a peer itself comes last.
    fn culprit(
        &self,
        now: Duration,
        at: usize,
        own: &Downtime,
        groups: &[GroupCoordinator],
    ) -> Option<Culprit> {
        let is_client = is_clients(own.failure.as_ref());
        let candidates = self
            .suspects(at, is_client, groups)
            .into_iter()
            .filter_map(|other| {
                let down = groups[other].downtime(now)?;
                let is_effect = is_clients(down.failure.as_ref())
                    && !(spec(&groups[other]).is_service() && kind_of(&down) == Some(Kind::Hang));
                let is_from_outside = kind_of(&down).is_some_and(Kind::is_from_outside);
                let came_first = down.began <= own.began || is_client && !is_effect;
                let was_down = down.ended.is_none_or(|ended| {
                    own.began
                        < ended
                            + if is_client {
                                LATE_NOTICE
                            } else {
                                Duration::ZERO
                            }
                });
                // A role that is stopped on purpose explains only a lost connection.
                let could_cause = is_client || down.failure.is_some();
                (came_first && was_down && could_cause && !is_from_outside).then_some(Culprit {
                    group: other,
                    down,
                    is_effect,
                })
            });
        candidates.min_by_key(|found| {
            (
                found.is_effect,
                found.down.failure.is_none(),
                found.down.began,
            )
        })
    }

    fn victim_of(
        &self,
        at: usize,
        Culprit { group, down, .. }: Culprit,
        groups: &[GroupCoordinator],
    ) -> Verdict {
        let (links, of_culprit) = (&self.links[at], &self.links[group]);
        // It then waits for the culprit, whose own budget limits these restarts.
        let will_wait = links.needs.contains(&of_culprit.role) && spec(&groups[at]).restart.max > 0;
        let restarts_free = down.ended.is_none()
            && (will_wait || of_culprit.restarts_with.contains(&links.role))
            || groups[at].is_being_restarted();
        Verdict::Victim {
            failure: down.failure.map(Box::new),
            restarts_free,
        }
    }

    fn open_inquiry(
        &self,
        since: Duration,
        at: usize,
        own: &Downtime,
        groups: &mut [GroupCoordinator],
    ) -> Inquiry {
        let mut inquiry = Inquiry {
            until: since,
            earliest: since,
            latest: since + WAIT_FOR_PROBE,
            probed: Vec::new(),
        };
        if spec(&groups[at]).is_service() && kind_of(own) == Some(Kind::EarlyExit) {
            let has_clients = groups
                .iter()
                .any(|group| !spec(group).is_service() && group.running_since().is_some());
            inquiry.earliest += if has_clients {
                WAIT_FOR_CLIENT
            } else {
                Duration::ZERO
            };
        } else if is_clients(own.failure.as_ref()) {
            for other in self.suspects(at, true, groups) {
                if groups[other].check_health() {
                    inquiry.probed.push(other);
                } else if groups[other].running_since().is_some() {
                    inquiry.earliest = since + WAIT_FOR_EXIT;
                }
            }
        }

        inquiry
    }

    /// `None` while the inquiry goes on.
    fn verdict(
        &mut self,
        now: Duration,
        since: Duration,
        at: usize,
        groups: &mut [GroupCoordinator],
    ) -> Option<Verdict> {
        let Some(own) = groups[at].downtime(now).filter(|_| self.ending.is_none()) else {
            return Some(Verdict::Confirmed);
        };
        let mut culprit = self.culprit(now, at, &own, groups);
        if let Some(culprit) = culprit.take_if(|culprit| !culprit.is_effect) {
            return Some(self.victim_of(at, culprit, groups));
        }
        let mut inquiry = self
            .inquiries
            .remove(&at)
            .unwrap_or_else(|| self.open_inquiry(since, at, &own, groups));
        // The roles that start first are those that the others pass requests on to.
        let silent = inquiry
            .probed
            .iter()
            .filter_map(|other| Some((self.links[*other].role, groups[*other].failed_check()?)))
            .min_by_key(|(role, _)| *role);
        match silent {
            Some((_, failure)) if now >= inquiry.latest => {
                return Some(Verdict::Victim {
                    failure: Some(failure.into()),
                    restarts_free: false,
                });
            }
            None if now >= inquiry.earliest => {
                return Some(culprit.map_or(Verdict::Confirmed, |culprit| {
                    self.victim_of(at, culprit, groups)
                }));
            }
            Some(_) => inquiry.until = inquiry.latest,
            None => inquiry.until = inquiry.earliest,
        }
        self.inquiries.insert(at, inquiry);
        None
    }

    pub(super) fn settle_inquiries(&mut self, now: Duration, groups: &mut [GroupCoordinator]) {
        for at in 0..groups.len() {
            if let Some(verdict) = groups[at]
                .awaits_verdict_since()
                .and_then(|since| self.verdict(now, since, at, groups))
            {
                groups[at].give_verdict(now, verdict);
            }
        }
        self.inquiries
            .retain(|at, _| groups[*at].awaits_verdict_since().is_some());
    }
}
