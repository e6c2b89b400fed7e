//! Chooses a role's ports: numbers that are free on all its nodes and spares.

use super::preparing::Step;
use super::{GroupCoordinator, Phase};
use crate::wire::ToAgent;
use rankrun_model::{Cause, Kind, NodeId, Stage, Summary};
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

/// Below the ephemeral range, and apart from the ports of rankrun's stores and of Kubernetes' services.
const RANGE: std::ops::Range<u16> = 15_000..20_000;
const MOST_ROUNDS: u32 = 50;

#[derive(Debug, Default)]
pub struct Ports {
    /// In the order of their names.
    pub numbers: Vec<u16>,
    /// From then on they stay the same.
    pub are_settled: bool,
    rounds: u32,
    pending: BTreeSet<NodeId>,
    taken: BTreeSet<u16>,
}

impl GroupCoordinator {
    pub(super) fn reserve_ports(&mut self, now: Duration, members: Vec<NodeId>) {
        let count = self.role().map_or(0, |role| role.ports.len());
        let ports = &mut self.role.ports;
        ports.are_settled |= count == 0;
        if ports.are_settled {
            return self.begin_step(now, members, Step::Waiting);
        }
        ports.rounds += 1;
        let mut seed = DefaultHasher::new();
        (
            &self.settings.run.uuid,
            &self.settings.spec.name,
            ports.rounds,
        )
            .hash(&mut seed);
        let (mut rng, taken) = (
            fastrand::Rng::with_seed(seed.finish()),
            std::mem::take(&mut ports.taken),
        );
        ports.numbers.retain(|port| !taken.contains(port));
        while ports.numbers.len() < count {
            let port = rng.u16(RANGE);
            if !ports.numbers.contains(&port) {
                ports.numbers.push(port);
            }
        }
        // A node that is still being set up must not be given another stage.
        let asked = Vec::from_iter(self.roster.ids().into_iter().filter(|id| {
            self.roster
                .get(*id)
                .is_some_and(|node| node.procs.is_some())
        }));
        ports.pending = asked.iter().copied().collect();
        let stage = Stage::ReservePorts(ports.numbers.clone());
        self.begin_step(now, members, Step::Ports);
        self.broadcast(
            asked,
            &ToAgent::Prepare {
                round: self.round,
                stage,
            },
        );
    }

    /// A spare that has gone has taken none.
    pub(super) fn ports_reserved(&mut self, now: Duration, id: NodeId, taken: Vec<u16>) {
        let (Phase::Preparing(preparing), ports) = (&self.phase, &mut self.role.ports) else {
            return;
        };
        if !matches!(preparing.step, Step::Ports) || !ports.pending.remove(&id) {
            return;
        }
        ports.taken.extend(taken);
        if !ports.pending.is_empty() {
            return;
        }
        ports.are_settled = ports.taken.is_empty();
        if ports.are_settled || ports.rounds < MOST_ROUNDS {
            return self.reserve_ports(now, preparing.members.clone());
        }
        let what = format!(
            "no port from {} to {} is free on all its nodes",
            RANGE.start,
            RANGE.end - 1
        );
        self.end(Summary::failure(Cause::new(Kind::Network, what)));
    }
}
