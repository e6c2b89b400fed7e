//! An agent's side of its session: heartbeats, connecting again, and fencing.

use super::{Command, LONGEST_KILL_WAIT, ORPHANED_GRACE, Supervisor};
use crate::sequence::Sequence;
use crate::wire::{Envelope, NodeTimeouts, ToCoordinator};
use rankrun_model::{Cause, ConnectionEvent, Kind, Summary};
use rankrun_text as text;
use std::time::Duration;

const WELCOME_TIMEOUT: Duration = Duration::from_secs(300);
/// Earlier attempts to connect go on meanwhile.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);
/// A whole job may be waiting for this node to find its new coordinator.
const REJOIN_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub enum Link {
    Joining {
        since: Duration,
    },
    /// In the coordinator's own process, where nothing can come between them.
    Direct,
    Leased(Lease),
    /// The node has killed its ranks or is doing so, and then joins again.
    Fenced,
    /// The agent winds up alone, with this outcome.
    Ended(Box<Summary>),
    Exited,
}

/// The right to run ranks.
#[derive(Debug)]
pub struct Lease {
    timeouts: NodeTimeouts,
    /// The sending of the last answered ping. The lease therefore ends here before the coordinator
    /// can give this node's ranks to another.
    renewed: Duration,
    /// The same for the last ping that the coordinator's kernel has acknowledged.
    kernel_answered: Duration,
    next_ping: Duration,
    is_connected: bool,
    is_unreachable: bool,
    has_console: bool,
}

impl Lease {
    fn expiry(&self) -> Duration {
        self.timeouts.expiry(self.renewed, self.kernel_answered)
    }
}

impl Supervisor {
    pub(super) fn is_linked(&self) -> bool {
        matches!(
            self.link,
            Link::Joining { .. } | Link::Direct | Link::Leased(_)
        )
    }

    pub(super) fn join(&mut self, now: Duration) {
        (self.link, self.sequence) = (Link::Joining { since: now }, Sequence::default());
        self.set_uploads(0);
        self.commands
            .push_back(Command::Send(Envelope::alone(ToCoordinator::Join(
                self.join.clone(),
            ))));
    }

    pub(super) fn welcomed(
        &mut self,
        now: Duration,
        timeouts: Option<NodeTimeouts>,
        has_console: bool,
    ) {
        let Link::Joining { since } = self.link else {
            return;
        };
        let lease = |timeouts| Lease {
            timeouts,
            renewed: since,
            kernel_answered: since,
            next_ping: now,
            is_connected: true,
            is_unreachable: false,
            has_console,
        };
        (self.link, self.rejoin_until) =
            (timeouts.map(lease).map_or(Link::Direct, Link::Leased), None);
    }

    pub(super) fn send(&mut self, message: ToCoordinator) {
        let is_passing = matches!(
            message,
            ToCoordinator::Ping { .. } | ToCoordinator::Progress { .. } | ToCoordinator::Sampled(_)
        );
        let envelope = match &self.link {
            // Samples would fill the connection, and keep the pings from being acknowledged.
            Link::Leased(lease)
                if lease.is_unreachable && matches!(message, ToCoordinator::Sampled(_)) =>
            {
                return;
            }
            Link::Joining { .. } | Link::Leased(_) if !is_passing => {
                self.sequence.reliable(message)
            }
            _ if self.is_linked() => self.sequence.unreliable(message),
            _ => return,
        };
        self.commands.push_back(Command::Send(envelope));
    }

    pub(super) fn ping_answered(&mut self, now: Duration, sent: Duration) {
        let Link::Leased(lease) = &mut self.link else {
            return;
        };
        lease.renewed = sent.min(now).max(lease.renewed);
        if now < lease.renewed + lease.timeouts.unreachable()
            && std::mem::take(&mut lease.is_unreachable)
            && lease.has_console
        {
            self.commands
                .push_back(Command::Print("the coordinator answered again".into()));
        }
    }

    pub(super) fn link_deadline(&self) -> Option<Duration> {
        match &self.link {
            Link::Leased(lease) => Some(lease.next_ping.min(lease.expiry())),
            Link::Fenced if self.current.is_none() => Some(self.next_reconnect),
            _ => None,
        }
    }

    pub(super) fn check_link(&mut self, now: Duration) {
        let host = &self.join.host;
        match &mut self.link {
            Link::Joining { .. } | Link::Fenced
                if self.rejoin_until.is_some_and(|until| now >= until) =>
            {
                self.give_up(
                    now,
                    format!("{host} lost the coordinator, and could not join again"),
                    now,
                )
            }
            Link::Joining { since } if now >= *since + WELCOME_TIMEOUT => {
                let what = format!(
                    "the coordinator did not answer within {}",
                    text::duration(WELCOME_TIMEOUT)
                );
                self.handle_abandon(now, Cause::new(Kind::Rendezvous, what));
            }
            Link::Fenced if self.current.is_none() => self.reconnect(now),
            Link::Leased(lease) if now >= lease.expiry() => {
                let silence = text::duration(lease.expiry() - lease.renewed);
                self.fence(
                    now,
                    format!("{host} heard nothing from the coordinator for {silence}"),
                );
            }
            Link::Leased(lease) if now >= lease.next_ping => {
                let (timeouts, is_connected) = (lease.timeouts, lease.is_connected);
                lease.next_ping = now + timeouts.ping_interval();
                let is_silent = now > lease.renewed + timeouts.unreachable();
                let is_cut_off = is_silent && now > lease.kernel_answered + timeouts.unreachable();
                if is_silent
                    && !std::mem::replace(&mut lease.is_unreachable, true)
                    && lease.has_console
                {
                    let timeout = text::duration(timeouts.silent);
                    self.commands.push_back(Command::Print(format!("warning: no answer from the coordinator; the job goes on, and waits for up to {timeout}")));
                }
                self.send(ToCoordinator::Ping { sent: now });
                if is_cut_off || !is_connected {
                    self.reconnect(now);
                }
                if is_silent {
                    self.stop_alone(now);
                }
            }
            _ => {}
        }
    }

    /// Obeys a signal that the coordinator cannot be asked about.
    fn stop_alone(&mut self, now: Duration) {
        match (self.interrupt, &self.current) {
            (Some(interrupt), None) => self.leave(
                now,
                Summary::stopped_by(interrupt.signal, Some(self.join.host.clone())),
                now,
            ),
            (Some(interrupt), Some(current)) if current.kill_at.is_none() => {
                self.stop(now, interrupt)
            }
            _ => {}
        }
    }

    fn reconnect(&mut self, now: Duration) {
        if now >= self.next_reconnect {
            let follows = self.join.continuation.is_some() || self.run.is_none();
            let awaits_replacement = follows && matches!(self.link, Link::Fenced);
            self.next_reconnect = now
                + if awaits_replacement {
                    REJOIN_INTERVAL
                } else {
                    RECONNECT_INTERVAL
                };
            self.commands.push_back(Command::Reconnect { follows });
        }
    }

    /// The time until which this node would wait for a launcher to take the coordinator's place.
    fn replacement_due(&self, now: Duration) -> Option<Duration> {
        let continuation = self.join.continuation.as_ref()?;
        (self.interrupt.is_none() && self.final_outcome.is_none())
            .then(|| now + continuation.origin.timeout)
    }

    /// Ranks that still run are killed by `kill_at`.
    pub(super) fn lose_coordinator(&mut self, now: Duration, what: String, kill_at: Duration) {
        match (self.replacement_due(now), &self.link) {
            (Some(_), Link::Fenced) => {}
            (Some(until), Link::Leased(_)) => {
                let timeout = text::duration(until - now);
                self.commands.push_back(Command::Print(format!(
                    "{what}; waiting up to {timeout} for a launcher to take its place"
                )));
                (self.link, self.rejoin_until, self.join.rejoins) =
                    (Link::Fenced, Some(until), true);
                self.set_uploads(0);
                self.end_ranks(now, kill_at);
            }
            _ => self.give_up(now, what, kill_at),
        }
    }

    pub(super) fn try_later(&mut self, now: Duration, why: String, timeout: Duration) {
        if self.rejoin_until.is_none() {
            self.rejoin_until = Some(now + timeout);
            self.commands
                .push_back(Command::Print(format!("waiting to join: {why}")));
        }
        (self.link, self.next_reconnect) = (Link::Fenced, now + REJOIN_INTERVAL);
    }

    /// The lease has ended, so the coordinator may give this node's ranks to another.
    pub(super) fn fence(&mut self, now: Duration, what: String) {
        let rejoin_until = match &self.link {
            Link::Leased(lease) => {
                Some(lease.renewed + lease.timeouts.rejoin).max(self.replacement_due(now))
            }
            _ => self.rejoin_until,
        };
        if rejoin_until.is_none_or(|until| now >= until)
            || self.interrupt.is_some()
            || self.final_outcome.is_some()
        {
            return self.give_up(now, what, now);
        }
        if matches!(&self.link, Link::Leased(lease) if lease.has_console) {
            self.commands.push_back(Command::Print(format!(
                "warning: {what}; it kills its ranks, and tries to join again"
            )));
        }
        (self.link, self.rejoin_until, self.join.rejoins) = (Link::Fenced, rejoin_until, true);
        self.set_uploads(0);
        self.kill(now);
    }

    pub(super) fn handle_connection(&mut self, now: Duration, event: ConnectionEvent) {
        match (&mut self.link, event) {
            (Link::Leased(lease), ConnectionEvent::PeerSuspended) => {
                // The report comes as a ping is sent, and is about the one before.
                lease.kernel_answered = now.saturating_sub(lease.timeouts.ping_interval() * 2);
            }
            (_, ConnectionEvent::PeerSuspended) => {}
            (Link::Leased(lease), _) => {
                (lease.is_connected, self.next_reconnect) = (false, now);
                self.reconnect(now);
            }
            (Link::Joining { .. }, _) if self.rejoin_until.is_some() => self.link = Link::Fenced,
            (Link::Joining { .. } | Link::Direct, _) => self.handle_coordinator_gone(now),
            _ => {}
        }
    }

    pub(super) fn handle_reconnected(&mut self, now: Duration) {
        match &mut self.link {
            Link::Leased(lease) => {
                (lease.is_connected, lease.next_ping) =
                    (true, now + lease.timeouts.ping_interval());
                let resume = Envelope::alone(ToCoordinator::Resume(self.join.agent));
                self.commands.extend(
                    [resume]
                        .into_iter()
                        .chain(self.sequence.replay())
                        .map(Command::Send),
                );
                self.send(ToCoordinator::Ping { sent: now });
            }
            Link::Fenced | Link::Joining { .. } if self.current.is_none() => self.join(now),
            _ => {}
        }
    }

    /// Nothing listens at the coordinator's address. While the old connection stands, that may be a firewall.
    pub(super) fn handle_coordinator_gone(&mut self, now: Duration) {
        let expiry = match &self.link {
            Link::Leased(lease) if lease.is_connected => return,
            Link::Leased(lease) => lease.expiry(),
            _ => now,
        };
        let stopping = self.current.as_ref().and_then(|current| current.kill_at);
        let what = format!(
            "{} lost the coordinator: its connection was closed",
            self.join.host
        );
        self.lose_coordinator(
            now,
            what,
            expiry.min(stopping.unwrap_or(now + ORPHANED_GRACE)),
        );
    }

    fn give_up(&mut self, now: Duration, what: String, kill_at: Duration) {
        self.may_retry = self.run.is_none() && self.interrupt.is_none();
        let advice = "The launcher that coordinates the job was killed, or cannot be reached. Its own output may say more.";
        let lost = || Summary::failure(Cause::new(Kind::NodeLost, what).advise(advice));
        let summary = self
            .final_outcome
            .clone()
            .filter(|_| self.has_finished)
            .unwrap_or_else(lost);
        // No attempt follows once the scheduler is ending the job, so ranks that save need not be fenced.
        self.leave(
            now,
            summary,
            if self.scheduler_is_stopping {
                now + LONGEST_KILL_WAIT
            } else {
                kill_at
            },
        );
    }
}
