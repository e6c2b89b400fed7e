//! A job with roles: the status of each, and what they add up to.

use super::Run;
use crate::RoleDir;
use crate::analysis::{Anomaly, History, NodeStatus, RankStatus, RoleStatus, RunPhase, Status};
use crate::error::Result;
use rankrun_model::spec::Role;

pub(super) fn describe(role: &Role, state: RunPhase, history: &History) -> RoleStatus {
    let attempt = history
        .attempts
        .last()
        .filter(|attempt| state.goes_on() && attempt.ended.is_none());
    let phase = match attempt {
        _ if !matches!(state, RunPhase::Running | RunPhase::Unconfirmed) => state.name(),
        None => "waiting",
        Some(attempt) if attempt.is_ready => "ready",
        Some(_) if role.service => "starting",
        Some(_) => "running",
    };
    let (address, ports) = history
        .endpoint
        .clone()
        .map(|endpoint| (endpoint.address, endpoint.ports))
        .unzip();
    let listens_at = history.endpoint.as_ref().and_then(|endpoint| {
        Some(
            endpoint
                .address
                .with_port(*endpoint.ports.get(role.ports.first()?)?),
        )
    });
    RoleStatus {
        listens_at,
        role: role.name.clone(),
        replica: role.replicas.map(|_| role.replica),
        service: role.service,
        phase,
        ready: phase == "ready",
        address,
        ports: ports.unwrap_or_default(),
    }
}

/// A rank's number means nothing without its role, so a shared node lists none.
fn add_node(nodes: &mut Vec<NodeStatus>, node: &NodeStatus) {
    let Some(known) = nodes.iter_mut().find(|known| known.host == node.host) else {
        return nodes.push(NodeStatus {
            ranks: Vec::new(),
            ..node.clone()
        });
    };
    if known.role == "idle" || node.role == "lost" {
        known.role = node.role;
    }
    known.unreachable_since = known.unreachable_since.or(node.unreachable_since);
    known.gpus.extend(node.gpus.iter().cloned());
    known.gpus.sort_by_key(|gpu| gpu.index);
    known.gpus.dedup_by_key(|gpu| gpu.index);
}

impl Status {
    /// The role that stands for the job where one is needed: a trainer, if any reports progress.
    pub fn lead_role(&self) -> Option<usize> {
        let order = |at: &usize| {
            (
                self.roles[*at]
                    .role
                    .as_ref()
                    .is_some_and(|role| role.service),
                self.roles[*at].progress.is_none(),
            )
        };
        (0..self.roles.len()).min_by_key(order)
    }

    /// Takes the job's ranks, nodes and progress from these roles.
    pub fn sum_up(&mut self, roles: Vec<Status>) {
        (
            self.ranks,
            self.nodes,
            self.flags,
            self.findings,
            self.breakpoints,
        ) = Default::default();
        for role in &roles {
            self.ranks.extend(role.ranks.iter().map(|rank| RankStatus {
                role: Some(role.name.clone()),
                ..rank.clone()
            }));
            role.nodes
                .iter()
                .for_each(|node| add_node(&mut self.nodes, node));
            self.flags.extend(role.flags.iter().map(|flag| Anomaly {
                text: format!("{}: {}", role.name, flag.text),
                ..flag.clone()
            }));
            self.findings.extend(role.findings.iter().cloned());
            self.breakpoints.extend(role.breakpoints.iter().cloned());
        }
        if let Some(held) = roles
            .iter()
            .find(|role| role.state == RunPhase::Held && self.state.goes_on())
        {
            (self.state, self.held_until, self.cause) =
                (held.state, held.held_until, held.cause.clone());
        }
        self.roles = roles;
        if let Some(lead) = self.lead_role().map(|at| self.roles[at].clone()) {
            (self.attempt, self.between_attempts, self.restarted_after) =
                (lead.attempt, lead.between_attempts, lead.restarted_after);
            (self.progress, self.readings, self.time) = (lead.progress, lead.readings, lead.time);
            (self.checkpoint, self.stragglers) = (lead.checkpoint, lead.stragglers);
        }
    }
}

impl Run {
    /// It is read in the same way as the job.
    pub fn of_role(&self, role: &RoleDir) -> Self {
        Self {
            curve_budget: self.curve_budget,
            is_brief: self.is_brief,
            allocation_end: self.allocation_end,
            ..Self::open(role.dir.clone(), self.this_host.clone(), self.asked.clone())
        }
    }

    pub(super) fn read_roles(&self) -> Result<Vec<Status>> {
        // A role's job is written a moment after its first event.
        let runs = self
            .dir
            .roles_of(&self.job)
            .into_iter()
            .filter(|role| role.dir.holds_a_run())
            .map(|role| self.of_role(&role));
        runs.filter(|run| run.job.group.role.is_some())
            .map(|run| run.status())
            .collect()
    }
}
