//! Keeps the agents of a job whose launchers others start ready to go on with another coordinator.

use super::sessions::Member;
use super::{Command, Coordinator, Input, Routed};
use crate::group::GroupCoordinator;
use crate::wire::{Continuation, Join, ToAgent, ToCoordinator};
use rankrun_model::{Cause, Interrupt, Kind, Signal, Summary};
use std::time::Duration;

#[derive(Debug, Default)]
pub struct Continuity {
    /// What the agents have.
    sent: Option<Box<Continuation>>,
    /// The age of the latest that was taken from an agent.
    adopted: u64,
    pub is_handing_over: bool,
    /// By group.
    pub succeeded: std::collections::BTreeSet<usize>,
}

/// It grows as the run goes on, and is 0 until a group has begun.
fn age(continuation: &Continuation) -> u64 {
    let groups = continuation.groups.iter();
    groups
        .map(|group| {
            group
                .as_ref()
                .map_or(u32::MAX, |group| group.attempts + group.budget.restarts)
        })
        .map(u64::from)
        .sum()
}

impl Coordinator {
    fn continuation(&self) -> Option<Box<Continuation>> {
        let origin = self.settings.origin.as_ref()?;
        let groups = || {
            self.groups
                .iter()
                .enumerate()
                .map(|(at, group)| Some(group).filter(|_| !self.continuity.succeeded.contains(&at)))
        };
        let open = || groups().flatten();
        let could_go_on = open().any(|group| !group.settings().spec.is_service())
            && open().all(GroupCoordinator::could_restart);
        (could_go_on || self.continuity.is_handing_over).then(|| {
            Box::new(Continuation {
                origin: origin.clone(),
                groups: groups()
                    .map(|group| Some(group?.state().progress()))
                    .collect(),
            })
        })
    }

    /// Call it before anything that follows from a change of state is sent.
    pub(super) fn share_continuation(&mut self) {
        let continuation = self.continuation();
        if continuation != self.continuity.sent {
            self.continuity.sent = continuation;
            for member in self.sessions.remote_members() {
                self.send_continuation(member);
            }
        }
    }

    pub(super) fn send_continuation(&mut self, member: Member) {
        if self.settings.origin.is_some() {
            let message = ToAgent::Continuation(self.continuity.sent.clone());
            self.sessions.send(member, message, &mut self.commands);
        }
    }

    /// Takes up the run of an earlier coordinator, if the agent brings one. The error is the answer to the agent.
    pub(super) fn adopt(&mut self, join: &Join) -> Result<(), ToAgent> {
        let (Some(own), Some(theirs)) = (&self.settings.origin, &join.continuation) else {
            return Ok(());
        };
        if theirs.origin.job != own.job {
            let what = format!(
                "the job of {} has lost its coordinator, and another job has its port now",
                join.host
            );
            return Err(ToAgent::Finish(Summary::failure(
                Cause::new(Kind::NodeLost, what).on(&theirs.origin.host),
            )));
        } else if theirs.origin.coordinator == own.coordinator
            || age(theirs) <= self.continuity.adopted
            || self.groups.iter().any(GroupCoordinator::has_begun)
        {
            return Ok(());
        } else if theirs.origin.run.uuid != own.run.uuid {
            self.commands
                .push_back(Command::StartOver(theirs.origin.run.clone()));
            return Err(ToAgent::Later {
                why: "the coordinator is starting".into(),
                timeout: own.timeout,
            });
        }
        self.continuity.adopted = age(theirs);
        for (group, progress) in self.groups.iter_mut().zip(theirs.groups.clone()) {
            match progress {
                Some(progress) => group.continue_from(progress, &theirs.origin.host),
                None => group.skip(),
            }
        }
        Ok(())
    }

    /// Notes which launcher SIGTERM or SIGKILL has reached, before the signal is acted on.
    pub(super) fn note_termination(&mut self, now: Duration, routed: &Routed) {
        let Some(origin) = &self.settings.origin else {
            return;
        };
        match *routed {
            Routed::Message((group, node), ToCoordinator::Interrupted(Interrupt::TERMINATE)) => {
                self.group(group).node_terminated(now, node)
            }
            Routed::Other(Input::Interrupt(interrupt))
                if interrupt == Interrupt::TERMINATE || interrupt.signal == Signal::KILL =>
            {
                let (host, hands_over) = (origin.host.clone(), self.continuation().is_some());
                self.continuity.is_handing_over = hands_over;
                self.commands
                    .extend(hands_over.then_some(Command::AwaitReplacement));
                self.each_group(|group| {
                    group.coordinator_terminated(now, host.clone(), interrupt.signal, hands_over)
                });
            }
            _ => {}
        }
    }
}
