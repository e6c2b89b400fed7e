//! The nodes that have joined, and their order.

use crate::wire::{Join, Link};
use rankrun_model::{Cause, NodeId, Summary};
use rankrun_text as text;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

#[derive(Debug)]
pub struct Node {
    pub join: Join,
    pub link: Link,

    pub last_heard: Duration,
    /// When its kernel last acknowledged data that its agent did not answer.
    pub kernel_answered: Duration,
    /// Its silence has been reported.
    pub is_unreachable: bool,
    /// When its agent's process seemed to end.
    pub closed_at: Option<Duration>,
    pub was_reset: bool,
    /// The `ssh` or `srun` task that started its agent has ended.
    pub has_ended: bool,
    /// The `ssh` or `srun` that started its agent was killed.
    pub launcher_killed: bool,
    /// It was lost, and stays a spare until an attempt starts for another reason.
    pub has_returned: bool,

    /// Its number of ranks, known once it is set up.
    pub procs: Option<u32>,
    /// Its address on the interface that the job names.
    pub named_address: Option<std::net::IpAddr>,
    /// It leaves with this outcome once its ranks are gone.
    pub leaving: Option<Summary>,
    /// It had a fault, so it is used only where no other node can be.
    pub suspect: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Silent,
    /// Its agent's process has ended, and its ranks with it.
    Closed,
    /// Its agent lost us first, and has killed its ranks.
    Fenced,
    Down,
    Replaced,
}

/// A lost node that may come back.
#[derive(Debug)]
pub struct Absence {
    pub position: Option<u32>,
    pub until: Duration,
    /// At `until`, rankrun starts a new agent there.
    pub can_be_started: bool,
    pub cause: Cause,
}

impl Node {
    pub fn new(now: Duration, join: Join, link: Link) -> Self {
        Self {
            has_returned: join.rejoins,
            join,
            link,
            last_heard: now,
            kernel_answered: now,
            is_unreachable: false,
            closed_at: None,
            was_reset: false,
            has_ended: false,
            launcher_killed: false,
            procs: None,
            named_address: None,
            leaving: None,
            suspect: false,
        }
    }

    pub fn position(&self) -> Option<u32> {
        self.join.claim.position()
    }

    fn order(&self, other: &Self) -> Ordering {
        fn name(node: &Node) -> &str {
            node.join
                .local_address
                .as_ref()
                .map_or(&node.join.host, |address| address.as_str())
        }
        (self.position().cmp(&other.position()))
            .then_with(|| text::natural_order(name(self), name(other)))
            .then(self.join.pid.cmp(&other.join.pid))
    }
}

#[derive(Debug, Default)]
pub struct Roster {
    nodes: BTreeMap<NodeId, Node>,
    seen: BTreeSet<NodeId>,
    holders: BTreeMap<u32, NodeId>,
    ready: usize,
    ready_ranks: u64,
    /// The nodes of the latest attempt, in node-rank order.
    selected: Vec<NodeId>,
    is_selected: BTreeSet<NodeId>,
    pub absent: BTreeMap<NodeId, Absence>,
    /// The node that last had each position.
    last_holders: BTreeMap<u32, NodeId>,
    /// Nodes that have had a fault, which an outage does not undo.
    suspects: BTreeSet<NodeId>,
    /// The positions of the nodes that joined and left, or that could not be started.
    pub departed: BTreeSet<u32>,
}

impl Roster {
    pub fn new(selected: Vec<NodeId>) -> Self {
        Self {
            is_selected: selected.iter().copied().collect(),
            selected,
            ..Self::default()
        }
    }
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Option<&mut Node> {
        self.nodes.get_mut(&id)
    }

    pub fn host(&self, id: NodeId) -> String {
        self.get(id)
            .map(|node| node.join.host.clone())
            .unwrap_or_default()
    }

    /// The node that has claimed this node rank or first rank.
    pub fn holder(&self, position: u32) -> Option<&Node> {
        self.get(self.id_at(position)?)
    }

    pub fn id_at(&self, position: u32) -> Option<NodeId> {
        self.holders.get(&position).copied()
    }

    pub fn take_absence(&mut self, position: u32) -> Option<Absence> {
        self.absent.remove(self.last_holders.get(&position)?)
    }

    pub fn ever_joined(&self) -> usize {
        self.seen.len()
    }

    pub fn joined(&self) -> usize {
        self.nodes.len()
    }

    pub fn ready(&self) -> usize {
        self.ready
    }

    pub fn ready_ranks(&self) -> u64 {
        self.ready_ranks
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    fn ids_where(&self, fits: impl Fn(&Node) -> bool) -> Vec<NodeId> {
        self.nodes
            .iter()
            .filter(|(_, node)| fits(node))
            .map(|(id, _)| *id)
            .collect()
    }

    pub fn remote_ids(&self) -> Vec<NodeId> {
        self.ids_where(|node| node.link != Link::Direct)
    }

    /// Also those whose connection has ended.
    pub fn silent_since(&self, time: Duration) -> Vec<NodeId> {
        self.ids_where(|node| {
            node.link != Link::Direct && (node.last_heard < time || node.closed_at.is_some())
        })
    }

    pub fn in_order(&self) -> Vec<&Node> {
        let mut nodes: Vec<_> = self.nodes.values().collect();
        nodes.sort_by(|a, b| a.order(b));
        nodes
    }

    pub fn insert(&mut self, id: NodeId, mut node: Node) {
        self.absent.remove(&id);
        if let Some(position) = node.position() {
            node.has_returned |= self.departed.remove(&position);
            self.take_absence(position);
            self.last_holders.insert(position, id);
        }
        node.suspect = self.suspects.remove(&id) && node.has_returned;
        self.seen.insert(id);
        self.holders
            .extend(node.position().map(|position| (position, id)));
        self.nodes.insert(id, node);
    }

    pub fn remove(&mut self, id: NodeId) {
        self.set_procs(id, None);
        if let Some(node) = self.nodes.remove(&id) {
            self.departed.extend(node.position());
            self.suspects.extend(node.suspect.then_some(id));
            node.position()
                .map(|position| self.holders.remove(&position));
        }
    }

    pub fn set_procs(&mut self, id: NodeId, procs: Option<u32>) {
        let Some(node) = self.nodes.get_mut(&id) else {
            return;
        };
        let before = std::mem::replace(&mut node.procs, procs);
        self.ready = self.ready + usize::from(procs.is_some()) - usize::from(before.is_some());
        self.ready_ranks =
            self.ready_ranks + u64::from(procs.unwrap_or(0)) - u64::from(before.unwrap_or(0));
    }

    pub fn suspect(&mut self, host: &str) {
        self.nodes
            .values_mut()
            .filter(|node| node.join.host == host)
            .for_each(|node| node.suspect = true);
    }

    /// Ready nodes that have had no fault.
    pub fn healthy(&self) -> usize {
        self.healthy_without(&[])
    }

    pub fn healthy_without(&self, ids: &[NodeId]) -> usize {
        let nodes = self.nodes.iter();
        nodes
            .filter(|(id, node)| node.procs.is_some() && !node.suspect && !ids.contains(id))
            .count()
    }

    pub fn is_selected(&self, id: NodeId) -> bool {
        self.is_selected.contains(&id)
    }

    /// Healthy nodes that are a reason to restart with more.
    pub fn newcomers(&self) -> usize {
        let is_new = |id, node: &Node| {
            node.procs.is_some() && !node.suspect && !node.has_returned && !self.is_selected(id)
        };
        self.nodes
            .iter()
            .filter(|(id, node)| is_new(**id, node))
            .count()
    }

    pub fn select(&mut self, ids: &[NodeId]) {
        (self.selected, self.is_selected) = (ids.into(), ids.iter().copied().collect());
    }

    /// Chooses the nodes of the next attempt: at least `min` if there are, and at most `max`.
    ///
    /// With `keep_ranks` a newcomer takes the node rank that fell free, so that the others keep theirs.
    pub fn select_nodes(&mut self, min: usize, max: usize, keep_ranks: bool) -> Vec<NodeId> {
        let selected = &self.is_selected;
        let mut chosen = self.ids_where(|node| node.procs.is_some());
        let order = |a: &NodeId, b: &NodeId| self.nodes[a].order(&self.nodes[b]);
        let preference = |id: &NodeId| {
            (
                self.nodes[id].suspect,
                !selected.contains(id),
                self.nodes[id].is_unreachable,
            )
        };
        chosen.sort_by(|a, b| preference(a).cmp(&preference(b)).then_with(|| order(a, b)));
        chosen.truncate(self.healthy().clamp(min, max));
        chosen.sort_by(order);
        if keep_ranks {
            let staying: BTreeSet<_> = chosen.iter().copied().collect();
            let mut newcomers: VecDeque<_> = chosen
                .into_iter()
                .filter(|id| !selected.contains(id))
                .collect();
            let fill = |id: &NodeId| {
                if staying.contains(id) {
                    Some(*id)
                } else {
                    newcomers.pop_front()
                }
            };
            chosen = self.selected.iter().filter_map(fill).collect();
            chosen.extend(newcomers);
        }
        self.select(&chosen);
        chosen
    }
}
