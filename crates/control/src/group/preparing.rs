//! From enough nodes to a started attempt: steps, the store, and an address that all can reach.

use super::{GroupCoordinator, Phase};
use crate::wire::{Link, OfferedAddresses, Round, StageReport, StoreOffer, ToAgent};
use rankrun_model::{Address, Attempt, Cause, EventKind, Kind, NodeId, NodeRank, Stage, Summary};
use rankrun_plan::{AttemptSetup, JobSize, RankRequest, assign};
use rankrun_text as text;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// Opening the store and probing it are bounded on the agent; this is for an agent that is stuck.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct Preparing {
    pub members: Vec<NodeId>,
    pub(super) step: Step,
    began: Duration,
    round: Round,
    pending: BTreeSet<NodeId>,
    pub deadline: Option<Duration>,
}

#[derive(Debug)]
pub(super) enum Step {
    /// See `ports`, which does its own asking.
    Ports,
    /// A role waits for the job's coordinator, which knows the other roles.
    Waiting,
    Once,
    Choose,
    Before,
    Store,
    Probe(Probing),
    /// See `preflight`, which does its own asking.
    Checks,
}

#[derive(Debug)]
pub(super) struct Probing {
    offer: StoreOffer,
    /// The first is being probed.
    candidates: VecDeque<IpAddr>,
    own_addresses: BTreeMap<NodeId, IpAddr>,
    failures: Vec<String>,
}

/// What probes have shown, so that a restart of the same nodes need not probe again.
#[derive(Clone, Debug)]
pub struct KnownRoute {
    pub members: Vec<NodeId>,
    address: IpAddr,
    own_addresses: BTreeMap<NodeId, IpAddr>,
}

impl GroupCoordinator {
    pub(super) fn prepare(&mut self, now: Duration, members: Vec<NodeId>) {
        if self.role().is_some() {
            self.unpublish();
            return self.reserve_ports(now, members);
        }
        let step = if self.once_done {
            self.step_after_once()
        } else {
            Step::Once
        };
        self.begin_step(now, members, step);
    }

    pub(super) fn step_after_once(&self) -> Step {
        if self.settings.spec.checkpoints.is_some() {
            Step::Choose
        } else {
            Step::Before
        }
    }

    pub(super) fn begin_step(&mut self, now: Duration, members: Vec<NodeId>, step: Step) {
        let (round, attempt, nodes) = (
            self.next_round(),
            Attempt(self.state.attempts),
            members.len() as u32,
        );
        let asked = match step {
            Step::Once | Step::Choose | Step::Store => &members[..1],
            Step::Before => &members[..],
            Step::Probe(_) => &members[1..],
            Step::Checks | Step::Ports | Step::Waiting => &[],
        };
        for (node_rank, id) in (0..).map(NodeRank).zip(asked) {
            let message = match &step {
                Step::Once => ToAgent::Prepare {
                    round,
                    stage: Stage::Once {
                        is_continued: self.earlier_attempts > 0,
                    },
                },
                Step::Choose => ToAgent::Prepare {
                    round,
                    stage: Stage::ChooseCheckpoint(self.state.checkpoints.clone()),
                },
                Step::Before => ToAgent::Prepare {
                    round,
                    stage: Stage::Before {
                        attempt,
                        node_rank,
                        nodes,
                        resumed: self.resumed,
                        checkpoint: self
                            .resumption
                            .chosen
                            .as_ref()
                            .map(|chosen| chosen.name.clone()),
                        endpoints: self.endpoints_for(node_rank),
                    },
                },
                Step::Store => ToAgent::OpenStore { round },
                Step::Checks | Step::Ports | Step::Waiting => continue,
                Step::Probe(Probing {
                    offer, candidates, ..
                }) => ToAgent::Probe {
                    round,
                    address: candidates[0],
                    port: offer.port,
                    mark: offer.mark,
                },
            };
            self.send(*id, message);
        }
        let pending = asked.iter().copied().collect();
        let deadline = matches!(step, Step::Store | Step::Probe(_)).then_some(now + ANSWER_TIMEOUT);
        self.phase = Phase::Preparing(Preparing {
            members,
            step,
            began: now,
            round,
            pending,
            deadline,
        });
    }

    /// Ticks off an answer to the current round.
    fn answered(&mut self, id: NodeId, round: Round) -> Option<&mut Preparing> {
        let Phase::Preparing(preparing) = &mut self.phase else {
            return None;
        };
        (preparing.round == round && preparing.pending.remove(&id)).then_some(preparing)
    }

    pub(super) fn stage_done(
        &mut self,
        now: Duration,
        id: NodeId,
        round: Round,
        report: StageReport,
    ) {
        if matches!(&self.phase, Phase::Preparing(preparing) if matches!(preparing.step, Step::Ports) && preparing.round == round)
        {
            return self.ports_reserved(now, id, report.ports_taken);
        }
        let Some(preparing) = self.answered(id, round) else {
            return;
        };
        let (once, choose) = (
            matches!(preparing.step, Step::Once),
            matches!(preparing.step, Step::Choose),
        );
        let fewer = report
            .nodes
            .filter(|nodes| (1..preparing.members.len() as u32).contains(nodes));
        preparing
            .members
            .truncate(fewer.map_or(usize::MAX, |nodes| nodes as usize));
        let kept = fewer.map(|_| preparing.members.clone());
        if let Some(kept) = &kept {
            preparing.pending = kept
                .iter()
                .copied()
                .filter(|id| preparing.pending.contains(id))
                .collect();
        }
        let seconds = now.saturating_sub(preparing.began).as_secs_f64();
        let members = preparing
            .pending
            .is_empty()
            .then(|| preparing.members.clone());
        if let Some((nodes, kept)) = fewer.zip(kept) {
            self.roster.select(&kept);
            self.settings.size = JobSize::exactly(nodes);
        }
        let stage = if once {
            "once"
        } else if choose {
            "checkpoint"
        } else {
            "before"
        }
        .into();
        self.record(
            Some(id),
            EventKind::StageEnded {
                stage,
                seconds,
                failed: report.failure.is_some(),
            },
        );
        if let Some(cause) = report.failure {
            return self.failed_to_start(now, cause);
        }
        self.once_done = true;
        self.roster.set_procs(id, Some(report.procs));
        if choose && !self.checkpoint_chosen(now, report.checkpoint) {
            return;
        }
        if let Some(members) = members {
            let next = if once && self.role().is_some() {
                Step::Waiting
            } else if once {
                self.step_after_once()
            } else if choose {
                Step::Before
            } else {
                Step::Store
            };
            self.begin_step(now, members, next);
        }
    }

    /// A node that fails its checks gives way to a spare. Anything else fails the job.
    pub(super) fn failed_to_start(&mut self, now: Duration, cause: Cause) {
        if let (Kind::CheckFailed, Some(host)) = (cause.kind, &cause.host) {
            let healthy = self.roster.healthy();
            self.roster.suspect(host);
            if (self.bounds().0..healthy).contains(&self.roster.healthy()) {
                self.notice(format!("warning: going on without {host}: {}", cause.what));
                return self.start_again(now, Some(Summary::failure(cause)));
            }
        }
        self.hold_or_end(now, Summary::failure(cause));
    }

    pub(super) fn store_opened(
        &mut self,
        now: Duration,
        id: NodeId,
        round: Round,
        offer: Result<StoreOffer, Cause>,
    ) {
        let Some(members) = self
            .answered(id, round)
            .map(|preparing| preparing.members.clone())
        else {
            return;
        };
        let offer = match offer {
            Ok(offer) => offer,
            Err(cause) => return self.end(Summary::failure(cause)),
        };
        let loopback = IpAddr::V4(Ipv4Addr::LOCALHOST);
        let mut candidates = match &offer.addresses {
            OfferedAddresses::Given(address) => {
                return self.start(now, members, address.clone(), &offer, &BTreeMap::new());
            }
            OfferedAddresses::OfInterface(addresses) => addresses.clone(),
            OfferedAddresses::Any(_) if members.len() == 1 => vec![loopback],
            OfferedAddresses::Any(addresses) => {
                let in_use = self.link_address(id, self.reached_at(&members));
                in_use
                    .into_iter()
                    .chain(addresses.iter().copied())
                    .chain([loopback])
                    .collect()
            }
        };
        let mut seen = BTreeSet::new();
        candidates.retain(|address| seen.insert(*address));
        match (
            self.route.clone().filter(|route| route.members == members),
            &candidates[..],
        ) {
            (Some(route), _) => self.start(
                now,
                members,
                route.address.into(),
                &offer,
                &route.own_addresses,
            ),
            (_, [address, ..]) if members.len() == 1 => {
                self.start(now, members, (*address).into(), &offer, &BTreeMap::new())
            }
            _ => {
                let probing = Probing {
                    offer,
                    candidates: candidates.into(),
                    own_addresses: BTreeMap::new(),
                    failures: Vec::new(),
                };
                self.probe_next(now, members, probing);
            }
        }
    }

    /// The address at which the other hosts reached the coordinator.
    fn reached_at(&self, members: &[NodeId]) -> Option<IpAddr> {
        members
            .iter()
            .find_map(|id| match self.roster.get(*id)?.link {
                Link::Network { reached_at, .. } if !reached_at.is_loopback() => Some(reached_at),
                _ => None,
            })
    }

    /// A node's address on the network that its link uses.
    fn link_address(&self, id: NodeId, coordinators: Option<IpAddr>) -> Option<IpAddr> {
        self.roster
            .get(id)?
            .join
            .link_address
            .filter(|address| !address.is_loopback())
            .or(coordinators)
    }

    fn probe_next(&mut self, now: Duration, members: Vec<NodeId>, probing: Probing) {
        if !probing.candidates.is_empty() {
            return self.begin_step(now, members, Step::Probe(probing));
        }
        let host = self.roster.host(members[0]);
        let what = format!(
            "{host} has no address that all other nodes reach on port {}",
            probing.offer.port
        );
        let advice = "Check firewalls and routes, or name the network with --interface or the address with --master-addr.";
        self.end(Summary::failure(
            Cause::new(Kind::Network, what)
                .on(host)
                .shown_by(probing.failures)
                .advise(advice),
        ));
    }

    pub(super) fn probed(&mut self, now: Duration, id: NodeId, round: Round, from: Option<IpAddr>) {
        let Some(Preparing {
            step: Step::Probe(probing),
            pending,
            ..
        }) = self.answered(id, round)
        else {
            return;
        };
        probing
            .own_addresses
            .extend(from.map(|address| (id, address)));
        if from.is_some() && !pending.is_empty() {
            return;
        }
        let Phase::Preparing(Preparing {
            step: Step::Probe(mut probing),
            members,
            began,
            ..
        }) = std::mem::replace(&mut self.phase, Phase::Done)
        else {
            return;
        };
        if from.is_none() && self.last_outage >= Some(began) {
            // The failure says nothing about this address.
            return self.probe_next(now, members, probing);
        }
        let Some(address) = probing.candidates.pop_front() else {
            return;
        };
        if from.is_none() {
            probing
                .failures
                .push(format!("{} cannot reach {address}", self.roster.host(id)));
            probing.own_addresses.clear();
            return self.probe_next(now, members, probing);
        }
        let mut own_addresses = probing.own_addresses;
        own_addresses.insert(members[0], address);
        self.route = Some(KnownRoute {
            members: members.clone(),
            address,
            own_addresses: own_addresses.clone(),
        });
        self.start(now, members, address.into(), &probing.offer, &own_addresses);
    }

    fn start(
        &mut self,
        now: Duration,
        members: Vec<NodeId>,
        address: Address,
        offer: &StoreOffer,
        probed: &BTreeMap<NodeId, IpAddr>,
    ) {
        let coordinators = self.reached_at(&members);
        let describe = |id: &NodeId| {
            let procs = self
                .roster
                .get(*id)
                .and_then(|node| node.procs)
                .unwrap_or(0);
            (
                procs,
                probed
                    .get(id)
                    .copied()
                    .or_else(|| self.link_address(*id, coordinators)),
            )
        };
        let nodes: Vec<_> = members.iter().map(describe).collect();
        let (attempt, restarts) = (Attempt(self.state.attempts), self.state.budget.restarts);
        let assignments = assign(
            &AttemptSetup {
                attempt,
                restarts,
                address,
                port: offer.port,
                store: offer.owner,
            },
            &nodes,
        );
        for (id, assignment) in members.iter().zip(&assignments) {
            let (first, world) = (assignment.place.first_rank.0, assignment.world_size);
            if let (Some(node), JobSize::Ranks(wanted)) = (self.roster.get(*id), self.settings.size)
                && (node.join.claim != RankRequest::FirstRank(first) || world != wanted)
            {
                let host = &node.join.host;
                let what = format!(
                    "the hosts' ranks do not fit together: {host} would start at rank {first} of {world}"
                );
                let advice = "Each host's first rank must be the sum of the ranks before it, and all must add up to the world size.";
                return self.end(Summary::failure(
                    Cause::new(Kind::Rendezvous, what).on(host).advise(advice),
                ));
            }
        }
        self.check_and_run(now, members, assignments);
    }

    /// Holds the attempt back. The checks' answers carry the round that this returns.
    pub(super) fn await_checks(&mut self, now: Duration, members: Vec<NodeId>) -> Round {
        self.begin_step(now, members, Step::Checks);
        self.round
    }

    pub(super) fn awaits_checks(&self, round: Round) -> bool {
        matches!(&self.phase, Phase::Preparing(preparing) if preparing.round == round)
    }

    pub(super) fn preparing_timeout(&mut self, now: Duration) {
        let Phase::Preparing(preparing) = &mut self.phase else {
            return;
        };
        if let Some((deadline, outage)) = preparing.deadline.as_mut().zip(self.last_outage) {
            *deadline = (outage + ANSWER_TIMEOUT).max(*deadline);
        }
        if preparing.deadline.is_some_and(|deadline| now >= deadline) {
            let hosts: Vec<_> = preparing
                .pending
                .iter()
                .map(|id| self.roster.host(*id))
                .collect();
            let what = format!(
                "{} did not answer about the store within {}",
                text::listed(&hosts),
                text::duration(ANSWER_TIMEOUT)
            );
            self.end(Summary::failure(Cause::new(Kind::Rendezvous, what)));
        }
    }

    pub(super) fn prepare_without(&mut self, now: Duration, id: NodeId, cause: Cause) {
        if matches!(&self.phase, Phase::Preparing(preparing) if preparing.members.contains(&id)) {
            self.phase = Phase::Rendezvous(super::rendezvous::Rendezvous::new(
                now,
                Some(Summary::failure(cause.clone())),
            ));
            self.rendezvous_without(now, cause);
        } else {
            self.ports_reserved(now, id, Vec::new());
        }
    }

    pub(super) fn start_again(&mut self, now: Duration, last_failure: Option<Summary>) {
        self.note_restart();
        self.terminations = Default::default();
        self.phase = Phase::Rendezvous(super::rendezvous::Rendezvous::new(now, last_failure));
        self.check_absent(now);
        self.try_to_start(now);
    }
}
