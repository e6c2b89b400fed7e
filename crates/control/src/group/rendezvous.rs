//! The rendezvous: admits nodes and waits until there are enough.

use super::roster::Node;
use super::{GroupCoordinator, Phase};
use crate::state::NodeIdentity;
use crate::wire::{Join, Link, SETUP, StageReport, ToAgent};
use rankrun_model::NodeAccess;
use rankrun_model::{Cause, EventKind, Kind, NodeId, Stage, Summary};
use rankrun_plan::{JobSize, RankRequest};
use rankrun_text as text;
use std::time::Duration;

const FIRST_REPORT: Duration = Duration::from_secs(2);
const LONGEST_REPORT_GAP: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Rendezvous {
    since: Duration,
    /// When an elastic job reached its minimum.
    enough_since: Option<Duration>,
    /// Too few nodes were left, so those that come back are awaited as at the start.
    awaits_returns: bool,
    next_report: Duration,
    pub wake_at: Duration,
    /// What the job ends with if too few nodes are left to try again.
    last_failure: Option<Summary>,
}

impl Rendezvous {
    pub fn new(now: Duration, last_failure: Option<Summary>) -> Self {
        Self {
            since: now,
            enough_since: None,
            awaits_returns: false,
            next_report: now + FIRST_REPORT,
            wake_at: now,
            last_failure,
        }
    }
}

impl GroupCoordinator {
    /// Admits a node. The error is the outcome with which it is sent away.
    pub fn handle_join(
        &mut self,
        now: Duration,
        link: Link,
        join: Join,
    ) -> Result<NodeId, Box<Summary>> {
        if let Some(reason) = self.refusal_reason(&join) {
            let peer = match link {
                Link::Network { peer, .. } => format!("{} ({peer})", join.host),
                Link::Direct => join.host.clone(),
            };
            let cause = Cause::new(
                Kind::Rendezvous,
                format!("the coordinator refused {peer}: {reason}"),
            );
            self.record(None, EventKind::NodeRefused { peer, reason });
            return Err(Summary::failure(cause.on(&join.host)).into());
        }
        let position = join.claim.position();
        let identity = NodeIdentity {
            host: join.host.clone(),
            position,
        };
        let id = self
            .state
            .id_for(&identity, |id| self.roster.get(id).is_some());
        self.bad_hosts.note_joined(&join.host);
        self.terminations.forget(id);
        let started_as =
            position.and_then(|position| self.settings.expected.get(position as usize));
        let access = Some(NodeAccess {
            name: started_as.unwrap_or(&join.host).clone(),
            binary: join.binary.clone(),
        });
        self.roster.insert(id, Node::new(now, join, link));
        self.record(Some(id), EventKind::NodeJoined { position, access });
        let timeouts = (link != Link::Direct).then_some(self.timeouts);
        if timeouts.is_some() {
            self.next_node_check
                .get_or_insert(now + self.timeouts.ping_interval());
        }
        self.send(
            id,
            ToAgent::Welcome {
                run: self.settings.run.clone(),
                timeouts,
                has_console: !self.settings.launcher_starts_agents,
            },
        );
        self.send(
            id,
            ToAgent::Prepare {
                round: SETUP,
                stage: Stage::Setup,
            },
        );
        Ok(id)
    }

    fn refusal_reason(&self, join: &Join) -> Option<String> {
        let (ours, theirs) = (&self.settings, join);
        if theirs.job_key != ours.job_key {
            let (here, there) = (&ours.job_key, &theirs.job_key);
            return Some(format!(
                "another job is on this port: its id is {here:?}, not {there:?}. Use another port, or the same --rdzv-id"
            ));
        }
        if theirs.size != ours.size {
            let (here, there) = (ours.size, theirs.size);
            return Some(format!(
                "a different node count: the job has {here}, not {there}. Give every node the same --nnodes"
            ));
        }
        if matches!(self.phase, Phase::Ending(_) | Phase::Done) {
            return Some("the job has ended".into());
        }
        let (noun, position) = match theirs.claim {
            RankRequest::NodeRank(position) => ("node rank", position),
            RankRequest::FirstRank(position) => ("first rank", position),
            RankRequest::ByName => return None,
        };
        let holder = &self.roster.holder(position)?.join;
        Some(format!(
            "duplicate {noun} {position}: {} (pid {}) has it. Give each node its own, and each job its own port",
            holder.host, holder.pid
        ))
    }

    pub(super) fn setup_done(&mut self, now: Duration, id: NodeId, report: StageReport) {
        if let Some(node) = self.roster.get_mut(id) {
            node.named_address = report.address;
        }
        match (report.failure, &self.phase) {
            (None, Phase::Rendezvous(rendezvous)) => {
                let seconds = now.saturating_sub(rendezvous.since).as_secs_f64();
                self.roster.set_procs(id, Some(report.procs));
                self.record(
                    Some(id),
                    EventKind::StageEnded {
                        stage: "setup".into(),
                        seconds,
                        failed: false,
                    },
                );
                self.try_to_start(now);
            }
            (None, _) => {
                self.roster.set_procs(id, Some(report.procs));
                self.grow(now);
            }
            (Some(cause), Phase::Rendezvous(_)) if !self.has_begun() && self.surplus() == 0 => {
                self.end(Summary::failure(cause));
            }
            (Some(cause), _) => {
                self.notice(format!(
                    "warning: {} is left out: {}",
                    self.roster.host(id),
                    cause.what
                ));
                if let Some(node) = self.roster.get_mut(id) {
                    node.leaving = Some(Summary::failure(cause.clone()));
                }
                self.dismiss(id);
                self.node_gone(now, id, cause);
            }
        }
    }

    /// The first agent for `position` has ended before it joined.
    pub(super) fn never_joined(&mut self, now: Duration, position: u32, cause: Cause) {
        if matches!(self.phase, Phase::Ending(_)) {
            return;
        }
        if self.surplus() > 0 {
            self.notice(format!("warning: {}", cause.what));
        }
        self.roster.departed.insert(position);
        if let Phase::Rendezvous(_) = self.phase {
            self.rendezvous_without(now, cause);
        }
    }

    pub(super) fn bounds(&self) -> (usize, usize) {
        match self.settings.size {
            JobSize::Nodes { min, max } => (min as usize, max as usize),
            JobSize::Ranks(ranks) => (1, ranks as usize),
        }
    }

    /// Of the agents that rankrun started, those that are there or may yet come.
    pub(super) fn remaining(&self) -> usize {
        (self.settings.expected.len() + self.roster.absent.len())
            .saturating_sub(self.roster.departed.len())
    }

    /// How many more of rankrun's own agents the job could do without.
    fn surplus(&self) -> usize {
        if self.settings.launcher_starts_agents {
            self.remaining().saturating_sub(self.bounds().0)
        } else {
            0
        }
    }

    pub(super) fn rendezvous_without(&mut self, now: Duration, cause: Cause) {
        if self.has_too_few_nodes() {
            self.end(Summary::failure(cause));
        } else {
            self.try_to_start(now);
        }
    }

    /// Starts an attempt if one can start, and otherwise works out when to look again.
    pub(super) fn try_to_start(&mut self, now: Duration) {
        let ((min, max), ready) = (self.bounds(), self.roster.ready());
        let (enough, complete) = match self.settings.size {
            JobSize::Ranks(ranks) => (self.roster.ready_ranks() >= u64::from(ranks), true),
            JobSize::Nodes { .. } if self.settings.launcher_starts_agents => {
                (ready >= min, ready >= self.remaining())
            }
            JobSize::Nodes { .. } => (ready >= min, ready >= max),
        };
        let Phase::Rendezvous(rendezvous) = &mut self.phase else {
            return;
        };
        if enough {
            let since = *rendezvous.enough_since.get_or_insert(now);
            let is_restart = self.state.attempts > self.earlier_attempts;
            let awaits_returns = rendezvous.awaits_returns
                && ready < max
                && (self.roster.joined() > ready || !self.roster.absent.is_empty());
            let call = if complete || is_restart && !awaits_returns {
                since
            } else {
                since + self.settings.spec.rendezvous.last_call
            };
            rendezvous.wake_at = call.max(self.fence);
            if now >= rendezvous.wake_at {
                // Hosts with ranks of their own cannot stand in for each other.
                let min = if let JobSize::Ranks(_) = self.settings.size {
                    ready
                } else {
                    min
                };
                let members =
                    self.roster
                        .select_nodes(min, max, self.settings.launcher_starts_agents);
                self.prepare(now, members);
            }
            return;
        }
        rendezvous.enough_since = None;
        rendezvous.awaits_returns |= !self.roster.absent.is_empty();
        let waited = now.saturating_sub(rendezvous.since);
        let give_up_at = rendezvous.since + self.settings.join_timeout();
        // Setup has timeouts of its own.
        let short = self.roster.joined() < min || ready == self.roster.joined();
        let report_due = now >= rendezvous.next_report;
        if report_due {
            rendezvous.next_report = now + (waited * 2).clamp(FIRST_REPORT, LONGEST_REPORT_GAP);
        }
        rendezvous.wake_at = if give_up_at > now {
            rendezvous.next_report.min(give_up_at)
        } else {
            rendezvous.next_report
        };
        if short && now >= give_up_at && self.roster.absent.is_empty() {
            let earlier = rendezvous
                .last_failure
                .take()
                .and_then(|summary| summary.cause);
            let what = format!(
                "no rendezvous within {}: {}",
                text::duration(self.settings.join_timeout()),
                self.join_status()
            );
            let advice = "Check that the missing nodes were started and can reach the coordinator's address and port. --rdzv-conf join_timeout=SECONDS waits longer.";
            let evidence = earlier
                .map(|cause| format!("before that, {}", cause.what))
                .into_iter()
                .collect();
            self.end(Summary::failure(
                Cause::new(Kind::Rendezvous, what)
                    .shown_by(evidence)
                    .advise(advice),
            ));
        } else if short && report_due {
            self.notice(format!(
                "waiting for {}: {}",
                self.settings.size,
                self.join_status()
            ));
        }
    }

    /// Who has joined and who has not.
    fn join_status(&self) -> String {
        let nodes = self.roster.in_order();
        let name = |node: &&Node| match node.join.claim {
            RankRequest::NodeRank(rank) if self.settings.expected.is_empty() => {
                format!("{} (node rank {rank})", node.join.host)
            }
            RankRequest::FirstRank(rank) => format!("{} (from rank {rank})", node.join.host),
            _ => node.join.host.clone(),
        };
        let joined: Vec<_> = nodes.iter().map(name).collect();
        let absent = |count: usize| {
            (0..count as u32).filter(|position| self.roster.holder(*position).is_none())
        };
        let (expected, (min, _)) = (&self.settings.expected, self.bounds());
        let missing = match (
            self.settings.size,
            nodes.first().map(|node| &node.join.claim),
        ) {
            (JobSize::Ranks(ranks), _) => text::counted(
                u64::from(ranks).saturating_sub(self.roster.ready_ranks()),
                "more rank",
            ),
            _ if !expected.is_empty() => text::listed(
                &absent(expected.len())
                    .map(|at| &expected[at as usize])
                    .collect::<Vec<_>>(),
            ),
            (_, Some(RankRequest::NodeRank(_))) => text::numbered("node rank", absent(min)),
            _ => text::counted(min.saturating_sub(nodes.len()), "more node"),
        };
        let joined = if joined.is_empty() {
            "none".into()
        } else {
            text::listed(&joined)
        };
        format!("joined: {joined}; missing: {missing}")
    }
}
