//! What a group's coordinator must remember. Only events change it, so the event log restores it.

use rankrun_model::{
    Attempt, CheckpointHistory, Event, EventKind, GroupProgress, NodeId, RestartBudget,
};
use std::collections::BTreeMap;

/// An event without its time, which the driver adds.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingEvent {
    pub attempt: Attempt,
    pub node: Option<NodeId>,
    pub host: Option<String>,
    pub seq: u64,
    pub kind: EventKind,
}

impl From<Event> for PendingEvent {
    fn from(
        Event {
            attempt,
            node,
            host,
            seq,
            kind,
            ..
        }: Event,
    ) -> Self {
        Self {
            attempt,
            node,
            host,
            seq,
            kind,
        }
    }
}

/// A node that comes back with the same host and position is the same node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeIdentity {
    pub host: String,
    pub position: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupState {
    /// Attempts begun so far.
    pub attempts: u32,
    pub budget: RestartBudget,
    /// The nodes of the latest attempt, in node-rank order.
    pub members: Vec<NodeId>,
    pub checkpoints: CheckpointHistory,
    /// The latest attempt has not been counted in `budget`.
    is_uncounted: bool,
    /// Several launchers on one host may share an identity.
    nodes: BTreeMap<NodeIdentity, Vec<NodeId>>,
    /// The number of the next event of each node, and of the group itself.
    next_seq: BTreeMap<Option<NodeId>, u64>,
}

impl GroupState {
    pub fn restore(events: impl IntoIterator<Item = PendingEvent>) -> Self {
        let mut state = Self::default();
        for event in events {
            state.apply(&event);
        }
        state
    }

    pub fn apply(&mut self, event: &PendingEvent) {
        self.next_seq.insert(event.node, event.seq + 1);
        match (&event.kind, event.node, &event.host) {
            // A requeued job has new nodes and a new budget.
            (EventKind::RunStarted { .. }, ..) => (self.budget, self.members) = Default::default(),
            (EventKind::NodeJoined { position, .. }, Some(id), Some(host)) => {
                let identity = NodeIdentity {
                    host: host.clone(),
                    position: *position,
                };
                let ids = self.nodes.entry(identity).or_default();
                if !ids.contains(&id) {
                    ids.push(id);
                }
            }
            (EventKind::CheckpointSaved { checkpoint, .. }, ..) => {
                self.checkpoints.latest = Some(checkpoint.clone())
            }
            (EventKind::CheckpointRejected { checkpoint }, ..) => {
                self.checkpoints.rejected.push(checkpoint.clone())
            }
            // The user has changed something, so earlier failures no longer say what will work.
            (EventKind::Released, ..) => {
                self.checkpoints.rejected.clear();
                self.is_uncounted = false;
                self.budget = RestartBudget {
                    restarts: self.budget.restarts + 1,
                    ..RestartBudget::default()
                };
            }
            (
                EventKind::AttemptStarted {
                    members,
                    checkpoint,
                    ..
                },
                ..,
            ) => {
                (self.checkpoints.has_run, self.is_uncounted) = (true, true);
                self.checkpoints.latest.clone_from(checkpoint);
                self.attempts = event.attempt.0 + 1;
                self.members = members.iter().map(|member| member.node).collect();
            }
            (EventKind::RestartDecided { budget }, ..) => {
                (self.budget, self.is_uncounted) = (budget.clone(), false)
            }
            (EventKind::Continued(progress), ..) => {
                let GroupProgress {
                    attempts,
                    budget,
                    checkpoints,
                    is_uncounted,
                } = progress.clone();
                self.attempts = self.attempts.max(attempts);
                (self.budget, self.checkpoints, self.is_uncounted) =
                    (budget, checkpoints, is_uncounted);
            }
            _ => {}
        }
    }

    pub fn progress(&self) -> GroupProgress {
        GroupProgress {
            attempts: self.attempts,
            budget: self.budget.clone(),
            checkpoints: self.checkpoints.clone(),
            is_uncounted: self.is_uncounted,
        }
    }

    /// Numbers an event, and applies it.
    pub fn record(&mut self, node: Option<(NodeId, String)>, kind: EventKind) -> PendingEvent {
        let (node, host) = node.unzip();
        let attempt = match kind {
            EventKind::AttemptStarted { .. } => Attempt(self.attempts),
            _ => self.attempt(),
        };
        let seq = self.next_seq.get(&node).copied().unwrap_or(0);
        let event = PendingEvent {
            attempt,
            node,
            host,
            seq,
            kind,
        };
        self.apply(&event);
        event
    }

    /// The attempt that is running or last ran; before any, the first.
    pub fn attempt(&self) -> Attempt {
        Attempt(self.attempts.saturating_sub(1))
    }

    /// The id that a joining node has had before, or else a new one.
    pub fn id_for(&self, identity: &NodeIdentity, is_connected: impl Fn(NodeId) -> bool) -> NodeId {
        let known = self.nodes.get(identity).into_iter().flatten();
        let last = self.next_seq.keys().next_back().copied().flatten();
        known
            .copied()
            .find(|id| !is_connected(*id))
            .unwrap_or(NodeId(last.map_or(0, |id| id.0 + 1)))
    }
}
