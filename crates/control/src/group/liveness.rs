//! Tells a node that is silent from one that is lost.

use super::roster::{Loss, Node};
use super::{Command, GroupCoordinator, Phase};
use crate::wire::{Join, Link, ToAgent};
use rankrun_model::{Cause, ConnectionEvent, EventKind, Kind, NodeId};
use rankrun_text as text;
use std::time::Duration;

/// A live agent whose connection was closed connects again within this.
const AFTER_CLOSE: Duration = Duration::from_millis(500);

/// For a node on which neither another attempt nor the outcome depends.
const WHEN_NOT_NEEDED: Duration = Duration::from_secs(10);
/// The longest that TCP waits between retransmissions, for which ranks may stay stalled after an outage.
const LONGEST_RETRANSMISSION: Duration = Duration::from_secs(120);

impl GroupCoordinator {
    pub(super) fn heard_from(&mut self, now: Duration, id: NodeId) {
        let Some(node) = self
            .roster
            .get_mut(id)
            .filter(|node| node.link != Link::Direct)
        else {
            return;
        };
        let silence = now.saturating_sub(std::mem::replace(&mut node.last_heard, now));
        (node.closed_at, node.was_reset) = (None, false);
        if std::mem::take(&mut node.is_unreachable) {
            self.reachable_again.push(node.join.host.clone());
            self.record(
                Some(id),
                EventKind::NodeReachable {
                    seconds: silence.as_secs_f64(),
                },
            );
        }
        if silence > self.timeouts.ping_interval() * 2 {
            self.note_outage(now, id, silence);
        }
    }

    /// Ranks wait for each other, so an outage on one node is not a hang of the others.
    fn note_outage(&mut self, now: Duration, id: NodeId, silence: Duration) {
        self.last_outage = Some(now);
        if let Phase::Running(running) = &mut self.phase
            && running.is_busy(id)
        {
            running
                .watch
                .excuse_until(now + silence.min(LONGEST_RETRANSMISSION));
        }
    }

    pub fn handle_connection(&mut self, now: Duration, id: NodeId, event: ConnectionEvent) {
        let is_needed = self.is_needed(id);
        let Some(node) = self.roster.get_mut(id) else {
            return;
        };
        match event {
            ConnectionEvent::PeerSuspended => node.kernel_answered = now,
            ConnectionEvent::Failed => {}
            _ if node.link == Link::Direct => self.lose(now, id, Loss::Closed),
            ConnectionEvent::Closed if !is_needed => self.lose(now, id, Loss::Closed),
            ConnectionEvent::Closed => node.closed_at = Some(now),
            // By itself a reset proves nothing, since a firewall may have sent it.
            ConnectionEvent::Reset if node.has_ended => node.closed_at = Some(now),
            ConnectionEvent::Reset => node.was_reset = true,
        }
    }

    /// A launcher that asks for the place of one that has stopped answering is its replacement.
    pub fn make_way_for(&mut self, now: Duration, join: &Join) {
        let holder = join
            .claim
            .position()
            .filter(|_| join.job_key == self.settings.job_key)
            .and_then(|position| self.roster.id_at(position));
        match holder.and_then(|id| Some((id, self.roster.get(id)?))) {
            Some((id, node))
                if node.closed_at.is_some() || node.was_reset && node.join.host == join.host =>
            {
                self.lose(now, id, Loss::Closed)
            }
            Some((id, node)) if node.is_unreachable => self.lose(now, id, Loss::Replaced),
            _ => {}
        }
    }

    pub fn handle_fenced(&mut self, now: Duration, id: NodeId) {
        self.lose(now, id, Loss::Fenced);
    }

    fn is_needed(&self, id: NodeId) -> bool {
        match &self.phase {
            Phase::Running(running) => !running.is_cancelled() || running.is_draining(),
            Phase::Ending(ending) => ending.is_success() && self.roster.is_selected(id),
            Phase::Done => false,
            Phase::Rendezvous(_) | Phase::Preparing(_) | Phase::Held(_) => true,
        }
    }

    fn loss_of(&self, now: Duration, id: NodeId, node: &Node) -> Option<Loss> {
        let is_failing = matches!(&self.phase, Phase::Running(running) if running.is_stopping());
        let expiry = if !self.is_needed(id) {
            node.last_heard + self.timeouts.silent.min(WHEN_NOT_NEEDED)
        } else if is_failing {
            node.last_heard + self.timeouts.silent
        } else {
            self.timeouts.expiry(node.last_heard, node.kernel_answered)
        };
        if node.closed_at.is_some_and(|at| now >= at + AFTER_CLOSE) {
            Some(Loss::Closed)
        } else {
            (now >= expiry).then_some(Loss::Silent)
        }
    }

    pub(super) fn check_nodes(&mut self, now: Duration) {
        let mut unreachable = Vec::new();
        for id in self
            .roster
            .silent_since(now.saturating_sub(self.timeouts.unreachable()))
        {
            let Some(node) = self.roster.get(id) else {
                continue;
            };
            let silence = now.saturating_sub(node.last_heard);
            if let Some(loss) = self.loss_of(now, id, node) {
                self.lose(now, id, loss);
            } else if node.closed_at.is_none() {
                if self
                    .roster
                    .get_mut(id)
                    .is_some_and(|node| !std::mem::replace(&mut node.is_unreachable, true))
                {
                    unreachable.push(self.roster.host(id));
                    self.record(Some(id), EventKind::NodeUnreachable);
                }
                self.send(id, ToAgent::KeepAlive);
                self.note_outage(now, id, silence);
            }
        }
        // One line for all keeps an outage of many nodes readable, and is sent to none of them.
        let (back, timeout) = (
            std::mem::take(&mut self.reachable_again),
            text::duration(self.timeouts.silent),
        );
        for (hosts, text) in [
            (
                &unreachable,
                format!(
                    "warning: no answer from {}; the job goes on, and waits for up to {timeout}",
                    text::listed(&unreachable)
                ),
            ),
            (&back, format!("{} answered again", text::listed(&back))),
        ] {
            if !hosts.is_empty() && !matches!(self.phase, Phase::Done) {
                self.record(None, EventKind::Notice { text });
            }
        }
    }

    pub(super) fn lose(&mut self, now: Duration, id: NodeId, loss: Loss) {
        let is_needed = self.is_needed(id);
        let Some(node) = self
            .roster
            .get(id)
            .filter(|_| !matches!(self.phase, Phase::Done))
        else {
            return;
        };
        let (host, last_heard) = (node.join.host.clone(), node.last_heard);
        let is_busy = matches!(&self.phase, Phase::Running(running) if running.is_busy(id));
        if is_busy && matches!(loss, Loss::Silent | Loss::Down | Loss::Replaced) {
            // It may be training still.
            self.fence = self
                .fence
                .max(last_heard + self.timeouts.silent + self.timeouts.fence_margin());
        }
        // Agents also go because the job is ending.
        if is_needed && !matches!(self.phase, Phase::Ending(_)) && !node.launcher_killed
            || loss == Loss::Down
        {
            self.bad_hosts.note_lost(&host);
        }
        let reason = match loss {
            Loss::Silent => format!(
                "nothing was heard from it for {}",
                text::duration(Duration::from_secs(
                    now.saturating_sub(last_heard).as_secs()
                ))
            ),
            Loss::Closed if node.launcher_killed => {
                "the program that started its agent was killed".into()
            }
            Loss::Closed => "its connection was closed".into(),
            Loss::Fenced => "it heard nothing from the coordinator, and killed its ranks".into(),
            Loss::Replaced => {
                "it stopped answering, and another launcher has come in its place".into()
            }
            Loss::Down => "the scheduler says that it is down".into(),
        };
        let advice = "Check whether the node is up and can be reached, and what ended its agent.";
        let cause = Cause::new(Kind::NodeLost, format!("{host} was lost: {reason}"))
            .on(host)
            .advise(advice);
        // An error of a rank after this time is an effect of the loss.
        let since = match node.closed_at {
            Some(at) => at,
            None if loss == Loss::Closed => now,
            None => last_heard + self.timeouts.ping_interval(),
        };
        let is_outage = self.await_return(now, id, loss, &cause);
        self.record(Some(id), EventKind::NodeLost { reason });
        self.roster.remove(id);
        self.commands
            .extend([Command::Lost(id), Command::Close(id)]);
        if let Phase::Running(running) = &mut self.phase
            && is_busy
        {
            running.note_loss(since, is_outage, &cause);
        }
        self.node_gone(now, id, cause);
    }
}
