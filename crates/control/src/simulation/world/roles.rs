//! Services, their probes and their clients.

use super::{AgentInput, GroupAttempt, Shape, World};
use crate::wire::{Round, ToCoordinator};
use rankrun_model::spec::{GroupSpec, Role};
use rankrun_model::{EventKind, GroupId, Stage};

impl Shape {
    pub fn groups(&self) -> usize {
        self.roles.len().max(1)
    }

    pub(super) fn has_succeeded_before(&self, group: usize) -> bool {
        self.continuation
            .as_ref()
            .is_some_and(|earlier| earlier.groups[group].is_none())
    }

    pub(super) fn spec_of(&self, group: usize, common: &GroupSpec) -> GroupSpec {
        let mut spec = common.clone();
        if let Some((role, with)) = self.roles.get(group) {
            (spec.name, spec.role, spec.restart.with) =
                (role.group_name(), Some(role.clone()), with.clone());
        }
        if spec.is_service() {
            (
                spec.checkpoints,
                spec.restart.hang_timeout,
                spec.restart.start_timeout,
            ) = (None, None, None);
        }
        spec
    }
}

impl World {
    fn role_of(&self, group: GroupId) -> Option<&Role> {
        self.shape.roles.get(group.0 as usize).map(|(role, _)| role)
    }

    pub(super) fn is_service(&self, node: usize) -> bool {
        self.role_of(self.group_of(node))
            .is_some_and(|role| role.service)
    }

    /// On each host, a third of all ports are in use.
    pub(super) fn note_stage(&mut self, node: usize, stage: &Stage) {
        let is_taken = |port: &u16| port.is_multiple_of(3);
        match stage {
            Stage::ReservePorts(ports) => {
                self.nodes[node].ports_taken = ports.iter().copied().filter(is_taken).collect()
            }
            Stage::Before {
                endpoints: Some(endpoints),
                ..
            } => assert!(
                !endpoints.own.ports.values().any(is_taken),
                "a role got a port that is in use"
            ),
            Stage::Before { .. } => assert!(
                self.shape.roles.is_empty(),
                "a role starts without its address"
            ),
            _ => {}
        }
    }

    /// A service whose attempt is broken does not answer.
    pub(super) fn report_health(
        &mut self,
        node: usize,
        attempt: GroupAttempt,
        answers: Option<Round>,
    ) {
        if self.is_service(node) && !self.broken.contains(&attempt) {
            self.tell_agent(
                node,
                AgentInput::Send(ToCoordinator::Health {
                    attempt: attempt.1,
                    answers,
                    problem: None,
                }),
            );
        }
    }

    /// The ranks of the roles that need this one lose their connections.
    pub(super) fn break_clients(&mut self, server: GroupId) {
        let needs_it = |client: &GroupAttempt| {
            self.role_of(client.0)
                .zip(self.role_of(server))
                .is_some_and(|(client, server)| client.needs.contains(&server.name))
        };
        for client in Vec::from_iter(self.training.keys().copied().filter(needs_it)) {
            self.break_connections(client);
        }
    }

    /// Checks the latest event.
    pub(super) fn check_order(&self) {
        let Some((group, event)) = self.events.last() else {
            return;
        };
        let (Some(role), EventKind::AttemptStarted { .. }) = (self.role_of(*group), &event.kind)
        else {
            return;
        };
        for other in (0..self.shape.groups() as u32)
            .map(GroupId)
            .filter(|other| {
                self.role_of(*other)
                    .is_some_and(|other| role.needs.contains(&other.name))
            })
        {
            let was_ready = self.events_of(other).any(|event| {
                matches!(
                    event.kind,
                    EventKind::Ready { .. } | EventKind::RunEnded { .. }
                )
            });
            assert!(was_ready, "a role starts before one that it needs");
        }
    }
}
