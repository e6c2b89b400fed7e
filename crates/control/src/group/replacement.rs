//! In a job whose launchers others start: which of them SIGTERM has reached, and how the run passes
//! from a coordinator that leaves to the one that replaces it.

use super::policy::{self, Decision, Nodes, Reach};
use super::{Command, GroupCoordinator, Phase};
use crate::wire::{Join, Link, ToAgent};
use rankrun_model::{Cause, EventKind, GroupProgress, Kind, NodeId, Signal, State, Summary};
use rankrun_text as text;
use std::collections::BTreeSet;
use std::time::Duration;

/// Whoever ends a whole job has signalled all its launchers within this.
const WAIT_FOR_OTHERS: Duration = Duration::from_secs(1);

/// The launchers that have had SIGTERM since the latest attempt began.
#[derive(Debug, Default)]
pub struct Terminations {
    /// In the order in which they had it.
    hosts: Vec<String>,
    nodes: BTreeSet<NodeId>,
    /// It may also be SIGKILL, which its worker outlives.
    of_coordinator: Option<Signal>,
    /// Until then the attempt's end waits for the signal to reach the other nodes.
    pub wait_until: Option<Duration>,
    /// The coordinator is one of them, and restarts are left.
    hands_over: bool,
}

impl Terminations {
    pub fn has_any(&self) -> bool {
        !self.hosts.is_empty()
    }

    /// Another launcher has this node's id now.
    pub fn forget(&mut self, id: NodeId) {
        self.nodes.remove(&id);
    }
}

impl GroupCoordinator {
    fn note_termination(&mut self, now: Duration, host: String) {
        let terminations = &mut self.terminations;
        if !terminations.has_any() {
            terminations.wait_until = Some(now + WAIT_FOR_OTHERS);
        }
        if !terminations.hosts.contains(&host) {
            terminations.hosts.push(host);
        }
        self.conclude_if_due(now);
    }

    pub(crate) fn node_terminated(&mut self, now: Duration, id: NodeId) {
        self.terminations.nodes.insert(id);
        self.note_termination(now, self.roster.host(id));
    }

    pub(crate) fn coordinator_terminated(
        &mut self,
        now: Duration,
        host: String,
        signal: Signal,
        hands_over: bool,
    ) {
        (
            self.terminations.of_coordinator,
            self.terminations.hands_over,
        ) = (Some(signal), hands_over);
        self.note_termination(now, host);
    }

    /// The nodes whose launchers stay.
    fn unsignalled(&self) -> Vec<NodeId> {
        let mut ids = self.roster.remote_ids();
        ids.retain(|id| !self.terminations.nodes.contains(id));
        ids
    }

    fn is_partly_terminated(&self) -> bool {
        self.terminations.has_any()
            && (self.terminations.of_coordinator.is_none() || !self.unsignalled().is_empty())
    }

    pub(super) fn awaits_terminations(&self) -> bool {
        self.terminations.wait_until.is_some()
            && self.terminations.of_coordinator != Some(Signal::KILL)
            && matches!(&self.phase, Phase::Running(running) if running.is_cancelled())
            && self.is_partly_terminated()
    }

    /// Names the hosts in the cause of a stop, unless SIGTERM has reached every node.
    pub(super) fn naming_terminated(&self, mut summary: Summary) -> Summary {
        let signal = self.terminations.of_coordinator.unwrap_or(Signal::TERM);
        let is_plain_stop = summary.state == State::Stopped
            && summary.exit_code == signal.exit_code()
            && self.stop_cause.is_none();
        let Terminations {
            hosts, hands_over, ..
        } = &self.terminations;
        let Some(cause) = summary
            .cause
            .as_mut()
            .filter(|cause| is_plain_stop && cause.kind == Kind::Cancelled)
        else {
            return summary;
        };
        if self.is_partly_terminated() {
            let names = text::listed(hosts);
            let named = if *hands_over {
                Cause::new(Kind::NodeLost, format!("{names} left the job on {signal}"))
                    .advise("The run goes on when a launcher is started in the place of this one.")
            } else {
                Cause::new(
                    Kind::Cancelled,
                    format!("stopped by {signal}, which only {names} got"),
                )
            };
            *cause = named.on(&hosts[0]);
        } else if self.terminations.has_any() {
            cause.host = None;
        }
        summary
    }

    /// Lets all nodes go without their last steps, if the run is to go on with another coordinator.
    pub(super) fn hand_over_if_due(&mut self, outcome: &Summary) {
        let staying = self.unsignalled();
        if !self.terminations.hands_over || outcome.exit_code == 0 || staying.is_empty() {
            return;
        }
        for id in self.roster.ids() {
            if staying.binary_search(&id).is_ok() {
                self.send(id, ToAgent::Handover);
                self.commands.push_back(Command::Lost(id));
            } else {
                self.send(id, ToAgent::Dismissed(outcome.brief()));
            }
            self.roster.remove(id);
            self.commands.push_back(Command::Close(id));
        }
    }

    /// Whether another coordinator would start the group again.
    pub(crate) fn could_restart(&self) -> bool {
        let goes_on = match &self.phase {
            Phase::Rendezvous(_) | Phase::Preparing(_) => true,
            Phase::Running(running) => !running.is_ending(),
            Phase::Held(_) | Phase::Ending(_) | Phase::Done => false,
        };
        goes_on && policy::has_restarts_left(&self.state.budget, &self.settings.spec)
    }

    /// Goes on from where the coordinator on `host` had got.
    pub(crate) fn continue_from(&mut self, progress: GroupProgress, host: &str) {
        let (mut budget, is_uncounted) = (progress.budget.clone(), progress.is_uncounted);
        self.once_done |= progress.attempts > 0;
        self.record(None, EventKind::Continued(progress));
        self.earlier_attempts = self.state.attempts;
        let cause = Cause::new(
            Kind::NodeLost,
            format!("{host}, which coordinated the job, was replaced"),
        )
        .on(host);
        if is_uncounted
            && let Decision::Restart { counted, .. } = policy::decide(
                &mut budget,
                &self.settings.spec,
                &cause,
                Reach::default(),
                Nodes::Possible,
            )
        {
            self.record(None, EventKind::RestartDecided { budget });
            self.notice(format!("{}; {counted}", cause.what));
        }
    }

    /// The group had succeeded under an earlier coordinator.
    pub(crate) fn skip(&mut self) {
        if let Phase::Rendezvous(_) | Phase::Preparing(_) = self.phase {
            for id in self.roster.ids() {
                self.send(id, ToAgent::Finish(Summary::success()));
                self.roster.remove(id);
                self.commands.push_back(Command::Close(id));
            }
            self.end(Summary::success());
        }
    }

    /// Why a launcher must wait for its place: the one that it replaces is still there.
    pub(crate) fn reason_to_wait(&self, join: &Join, link: Link) -> Option<String> {
        let holder = self.roster.holder(join.claim.position()?)?;
        let is_elsewhere = match (holder.link, link) {
            (Link::Network { peer: known, .. }, Link::Network { peer, .. })
            | (
                Link::Direct,
                Link::Network {
                    peer,
                    reached_at: known,
                },
            ) => peer != known,
            (_, Link::Direct) => false,
        };
        // A pod has the name of the one that it replaces, and another address.
        let is_namesake = holder.join.host == join.host && is_elsewhere;
        (join.job_key == self.settings.job_key && (holder.leaving.is_some() || is_namesake)).then(
            || {
                format!(
                    "the launcher that had this place on {} has not left yet",
                    holder.join.host
                )
            },
        )
    }
}
