//! A group as one role of a job: what it shows to the job's coordinator, and what it is told by it.

use super::planned::{Await, Then};
use super::ports::Ports;
use super::preparing::Step;
use super::{GroupCoordinator, Phase};
use crate::wire::Link;
use rankrun_model::spec::Role;
use rankrun_model::{
    Address, Endpoint, Endpoints, EventKind, Interrupt, NodeId, NodeRank, Summary,
};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// Whose failure ended an attempt.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Own,
    /// The job's coordinator has yet to say, since this time.
    Awaited(Duration),
    /// The job's coordinator has found no other role at fault.
    Confirmed,
    /// Another role was down. Without a `failure`, it was being restarted on purpose.
    Victim {
        failure: Option<Box<Summary>>,
        restarts_free: bool,
    },
}

impl Verdict {
    pub fn is_victim(&self) -> bool {
        matches!(self, Self::Victim { .. })
    }

    pub fn outcome(&self, own: Summary) -> Summary {
        let Self::Victim {
            failure: Some(failure),
            ..
        } = self
        else {
            return own;
        };
        let mut failure = Summary::clone(failure);
        if let Some((cause, effect)) = failure.cause.as_mut().zip(own.cause) {
            cause.evidence.push(format!("then {}", effect.what));
        }
        failure
    }
}

/// A time during which the role could not serve the others.
#[derive(Clone, Debug)]
pub struct Downtime {
    pub began: Duration,
    pub ended: Option<Duration>,
    /// `None` for a restart that was asked for.
    pub failure: Option<Summary>,
}

#[derive(Debug, Default)]
pub struct RoleState {
    pub ports: Ports,
    /// Of the members of the next or the running attempt, in node-rank order.
    addresses: Vec<Address>,
    endpoint: Option<Endpoint>,
    /// What the attempt was told of the other roles.
    peers: BTreeMap<String, Vec<Endpoint>>,
    /// Why another role makes it restart.
    pub restart_due: Option<String>,
    /// It has begun a restart of its own, of which the job's coordinator does not know yet.
    has_restarted: bool,
    downtime: Option<Downtime>,
    /// The job is ending like this, so no attempt follows.
    job_outcome: Option<Summary>,
    /// What it ends with, whatever its ranks do from now on.
    fixed_outcome: Option<Summary>,
}

impl GroupCoordinator {
    pub(crate) fn role(&self) -> Option<&Role> {
        self.settings.spec.role.as_ref()
    }

    pub(super) fn in_role(&self, mut summary: Summary) -> Summary {
        if let Some((cause, role)) = summary.cause.as_mut().zip(self.role()) {
            cause.within(role);
        }
        summary
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    pub(crate) fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    pub(crate) fn held_failure(&self) -> Option<&Summary> {
        if let Phase::Held(held) = &self.phase {
            Some(&held.failure)
        } else {
            None
        }
    }

    pub(crate) fn running_since(&self) -> Option<Duration> {
        if let Phase::Running(running) = &self.phase {
            Some(running.watch.began)
        } else {
            None
        }
    }

    fn waiting_members(&self) -> Option<Vec<NodeId>> {
        match &self.phase {
            Phase::Preparing(preparing) if matches!(preparing.step, Step::Waiting) => {
                Some(preparing.members.clone())
            }
            _ => None,
        }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(&self.phase, Phase::Preparing(preparing) if matches!(preparing.step, Step::Waiting))
    }

    /// Its nodes have been set up and have their ports, now or in an earlier attempt.
    pub(crate) fn is_set_up(&self) -> bool {
        self.role.ports.are_settled
    }

    pub(crate) fn has_done_once(&self) -> bool {
        self.once_done
    }

    /// The address at which nodes on other hosts have reached the coordinator's.
    pub(crate) fn address_from_afar(&self) -> Option<IpAddr> {
        self.roster
            .ids()
            .into_iter()
            .find_map(|id| match self.roster.get(id)?.link {
                Link::Network { peer, reached_at } if peer != reached_at && !peer.is_loopback() => {
                    Some(reached_at)
                }
                _ => None,
            })
    }

    /// Settles where its next attempt listens, if that is due. `true` if it has moved.
    pub(crate) fn publish(&mut self, from_afar: Option<IpAddr>) -> bool {
        let Some(members) = self.waiting_members() else {
            return false;
        };

        let address = |id: &NodeId| {
            let node = self.roster.get(*id)?;
            // The coordinator's own host may have reached it at an address that no other can.
            let is_here = !matches!(node.link, Link::Network { peer, reached_at } if peer != reached_at && !peer.is_loopback());
            node.named_address
                .or(from_afar.filter(|_| is_here))
                .or(node.join.link_address)
        };
        self.role.addresses = members
            .iter()
            .map(|id| address(id).unwrap_or(Ipv4Addr::LOCALHOST.into()).into())
            .collect();
        let (endpoint, earlier) = (self.endpoint_of(NodeRank(0)), self.role.endpoint.take());
        if let Some(endpoint) = endpoint.clone().filter(|_| endpoint != earlier) {
            self.record(None, EventKind::Listening { endpoint });
        }
        self.role.endpoint = endpoint;
        earlier.is_some() && earlier != self.role.endpoint
    }

    pub(crate) fn is_unpublished(&self) -> bool {
        self.is_waiting() && self.role.addresses.is_empty()
    }

    /// Its nodes may change.
    pub(super) fn unpublish(&mut self) {
        self.role.addresses.clear();
    }

    pub(crate) fn endpoint(&self) -> Option<&Endpoint> {
        self.role.endpoint.as_ref()
    }

    fn endpoint_of(&self, node_rank: NodeRank) -> Option<Endpoint> {
        let ports = self
            .role()?
            .ports
            .iter()
            .cloned()
            .zip(self.role.ports.numbers.iter().copied())
            .collect();
        Some(Endpoint {
            address: self.role.addresses.get(node_rank.0 as usize)?.clone(),
            ports,
        })
    }

    pub(super) fn endpoints_for(&self, node_rank: NodeRank) -> Option<Box<Endpoints>> {
        Some(Box::new(Endpoints {
            own: self.endpoint_of(node_rank)?,
            roles: self.role.peers.clone(),
        }))
    }

    pub(crate) fn run_once(&mut self, now: Duration) {
        if let Some(members) = self.waiting_members() {
            self.begin_step(now, members, Step::Once);
        }
    }

    /// Lets an attempt that waits begin.
    pub(crate) fn proceed(&mut self, now: Duration, peers: BTreeMap<String, Vec<Endpoint>>) {
        if let Some(members) = self.waiting_members() {
            (self.role.peers, self.role.restart_due) = (peers, None);
            if self
                .role()
                .is_some_and(|role| !role.service && role.ready.is_none())
            {
                self.note_recovery(now);
            }
            self.begin_step(now, members, self.step_after_once());
        }
    }

    pub(super) fn note_restart(&mut self) {
        self.role.has_restarted |= self.role.restart_due.is_none() && self.has_begun();
    }

    /// Gives, once, the time since which it has been down for a restart of its own.
    pub(crate) fn take_restart(&mut self) -> Option<Duration> {
        std::mem::take(&mut self.role.has_restarted).then_some(self.role.downtime.as_ref()?.began)
    }

    /// The restart is not counted, and lets a save finish.
    pub(crate) fn restart_for(&mut self, why: String) {
        self.role.restart_due.get_or_insert(why);
    }

    pub(crate) fn carry_out_restart(&mut self, now: Duration) {
        if let Some(why) = self.role.restart_due.clone()
            && self
                .running(self.attempt())
                .is_some_and(|running| running.plan.is_none() && running.is_undisturbed())
        {
            self.plan_stop(now, Then::Restart, Await::CurrentSave, why);
        }
    }

    /// Its ranks are still those that another role has made it give up.
    pub(crate) fn is_being_restarted(&self) -> bool {
        self.role.restart_due.is_some() && self.running_since().is_some()
    }

    pub(crate) fn release_if_held(&mut self, now: Duration) {
        if self.held_failure().is_some() {
            self.release(now);
        }
    }

    /// While a role that it needs is down, its silence and its failed probes are not its own fault.
    pub(crate) fn excuse_until(&mut self, time: Duration) {
        if let Some(running) = self.running(self.attempt()) {
            running.watch.excuse_until(time);
        }
    }

    pub(super) fn note_downtime(&mut self, began: Duration, failure: Option<Summary>) {
        self.role.downtime = self.role().map(|_| Downtime {
            began,
            ended: None,
            failure,
        });
    }

    pub(super) fn note_recovery(&mut self, now: Duration) {
        if let Some(downtime) = &mut self.role.downtime {
            downtime.ended.get_or_insert(now);
        }
    }

    /// The one that is beginning, or else the latest.
    pub(crate) fn downtime(&self, now: Duration) -> Option<Downtime> {
        match &self.phase {
            Phase::Running(running)
                if !running.is_cancelled()
                    && (running.is_stopping() || running.failed_at().is_some()) =>
            {
                Some(Downtime {
                    began: running.failed_at().unwrap_or(now),
                    ended: None,
                    failure: running.failure().map(|failure| self.in_role(failure)),
                })
            }
            Phase::Done
                if self
                    .role
                    .downtime
                    .as_ref()
                    .is_some_and(|downtime| downtime.failure.is_none()) =>
            {
                None
            }
            _ => self.role.downtime.clone(),
        }
    }

    /// Call it when the attempt's ranks have all gone.
    pub(super) fn awaits_verdict(&mut self, now: Duration) -> bool {
        let is_asked = self.role().is_some() && self.role.job_outcome.is_none();
        let Some(running) = self
            .running(self.attempt())
            .filter(|running| is_asked && !running.is_ending())
        else {
            return false;
        };
        if running.verdict == Verdict::Own && running.failure().is_some() {
            running.verdict = Verdict::Awaited(now);
        }
        matches!(running.verdict, Verdict::Awaited(_))
    }

    pub(crate) fn awaits_verdict_since(&self) -> Option<Duration> {
        match &self.phase {
            Phase::Running(running) if let Verdict::Awaited(since) = running.verdict => Some(since),
            _ => None,
        }
    }

    pub(crate) fn give_verdict(&mut self, now: Duration, verdict: Verdict) {
        if let Some(running) = self.running(self.attempt()) {
            running.verdict = verdict;
        }
        self.conclude_if_due(now);
    }

    /// The job is ending with `outcome`. Ranks that run go on until their turn to be stopped.
    pub(crate) fn wind_down(&mut self, outcome: &Summary) {
        let is_failing =
            matches!(&self.phase, Phase::Running(running) if running.failed_at().is_some());
        // What becomes of a service that nobody needs any more changes nothing.
        if self.settings.spec.is_service() && (outcome.exit_code == 0 || !is_failing) {
            self.role.fixed_outcome = Some(outcome.clone());
        }
        self.role.job_outcome = Some(outcome.clone());
    }

    /// What an attempt that has ended with `failure` makes the group end with, if the job is ending.
    pub(super) fn outcome_of_ending_job(
        &self,
        failure: Option<Summary>,
        has_succeeded: bool,
    ) -> Option<Summary> {
        let of_job = self.role.job_outcome.clone()?;
        Some(
            self.role
                .fixed_outcome
                .clone()
                .or(failure)
                .unwrap_or(if has_succeeded {
                    Summary::success()
                } else {
                    of_job
                }),
        )
    }

    /// Its turn has come, in a job that another role has ended. Ranks that are saving or stopping are left to it.
    pub(crate) fn stop_for(&mut self, now: Duration, outcome: Summary) {
        match &self.phase {
            Phase::Rendezvous(_) | Phase::Preparing(_) => self.end(outcome),
            Phase::Running(running) if running.is_ending() || !running.is_undisturbed() => {}
            Phase::Running(_) if self.settings.spec.checkpoints.is_some() => {
                self.plan_stop(
                    now,
                    Then::End(outcome.into()),
                    Await::CurrentSave,
                    "stopping, since the job is ending".into(),
                );
            }
            Phase::Running(_) => self.cancel_attempt(Interrupt::TERMINATE, outcome),
            Phase::Held(_) => self.end_hold(),
            Phase::Ending(_) | Phase::Done => {}
        }
    }
}
