//! Has the ranks watched, on request and from time to time, and records whom the others wait for.

use super::{GroupCoordinator, GroupTask};
use crate::wire::{ProfileOrder, Round, ToAgent};
use rankrun_diagnose::stragglers::analyse;
use rankrun_model::profile::{RankProfile, Straggler};
use rankrun_model::spec::GroupSpec;
use rankrun_model::{Answer, EventKind, NodeId};
use rankrun_text as text;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Windows and pauses grow with the attempt's age, from these to the longest.
const SHORTEST_WINDOW: Duration = Duration::from_secs(5);
const LONGEST_WINDOW: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// In a larger job the pauses are longer, so that the coordinator's load stays level.
const NODES_PER_PAUSE: usize = 256;
pub const LONGEST_REQUEST: Duration = Duration::from_secs(600);
/// Agents bound their own part by less.
const LATE: Duration = Duration::from_secs(10);

/// One attempt's search for stragglers.
#[derive(Debug)]
pub struct StragglerWatch {
    /// `None` where only requests start a window.
    next: Option<Duration>,
    window: Option<Window>,
    /// What the last window found. A finding is recorded when the next one agrees.
    suspected: Vec<Straggler>,
    recorded: Vec<Straggler>,
}

#[derive(Debug)]
struct Window {
    round: Round,
    until: Duration,
    pending: BTreeSet<NodeId>,
    profiles: Vec<RankProfile>,
    /// By reason, the hosts with ranks that could not be watched.
    missing: BTreeMap<String, Vec<String>>,
    requests: Vec<String>,
}

fn is_same(a: &Straggler, b: &Straggler) -> bool {
    a.host == b.host && (a.rank == b.rank || a.rank.is_none() || b.rank.is_none())
}

impl StragglerWatch {
    pub fn new(now: Duration, spec: &GroupSpec, world_size: u32) -> Self {
        let is_automatic = world_size > 1
            && !spec.is_service()
            && spec.monitor.every.is_some()
            && rankrun_plan::may_get_bootstrap(spec);
        Self {
            next: is_automatic.then_some(now + SHORTEST_PAUSE),
            window: None,
            suspected: Vec::new(),
            recorded: Vec::new(),
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.window
            .as_ref()
            .map(|window| window.until)
            .or(self.next)
    }

    /// The requests that will get no report, since the attempt has ended.
    pub fn unanswered(&mut self) -> Vec<String> {
        self.window
            .take()
            .map(|window| window.requests)
            .unwrap_or_default()
    }
}

impl GroupCoordinator {
    /// A request replaces the window that is open. `false` where no ranks run.
    pub(super) fn open_window(
        &mut self,
        now: Duration,
        window: Duration,
        request: Option<&String>,
    ) -> bool {
        let round = self.next_round();
        let Some(running) = self
            .running(self.attempt())
            .filter(|running| !running.is_stopping())
        else {
            return false;
        };
        let (nodes, mut requests) = (running.busy_nodes(), running.stragglers.unanswered());
        requests.extend(request.cloned());
        let order = ProfileOrder {
            round,
            window,
            is_requested: !requests.is_empty(),
        };
        running.stragglers.window = Some(Window {
            round,
            until: now + window + LATE,
            pending: nodes.iter().copied().collect(),
            profiles: Vec::new(),
            missing: BTreeMap::new(),
            requests,
        });
        self.broadcast(nodes, &ToAgent::Profile(order));
        true
    }

    pub(super) fn watch_stragglers(&mut self, now: Duration) {
        let Some(running) = self.running(self.attempt()) else {
            return;
        };
        if running.stragglers.deadline().is_none_or(|at| now < at) {
            return;
        } else if running.stragglers.window.is_some() {
            return self.close_window(now);
        }
        let window =
            (now.saturating_sub(running.watch.began) / 20).clamp(SHORTEST_WINDOW, LONGEST_WINDOW);
        if running.is_stopping() {
            running.stragglers.next = None;
        }
        self.open_window(now, window, None);
    }

    pub(super) fn profiled(
        &mut self,
        now: Duration,
        id: NodeId,
        round: Round,
        ranks: Vec<RankProfile>,
        missing: Option<String>,
    ) {
        let host = self.roster.host(id);
        let window = self
            .running(self.attempt())
            .and_then(|running| running.stragglers.window.as_mut());
        if let Some(window) = window.filter(|window| window.round == round)
            && window.pending.remove(&id)
        {
            window.profiles.extend(ranks);
            if let Some(why) = missing {
                window.missing.entry(why).or_default().push(host);
            }
            if window.pending.is_empty() {
                self.close_window(now);
            }
        }
    }

    fn close_window(&mut self, now: Duration) {
        let Some(running) = self.running(self.attempt()) else {
            return;
        };
        let (age, nodes) = (
            now.saturating_sub(running.watch.began),
            running.busy_nodes().len(),
        );
        let watch = &mut running.stragglers;
        let Some(mut window) = watch.window.take() else {
            return;
        };
        let mut report = analyse(&window.profiles);
        let found = report.stragglers.clone();
        let suspected = std::mem::replace(&mut watch.suspected, found.clone());
        let is_known = |straggler: &Straggler, among: &[Straggler]| {
            among.iter().any(|other| is_same(straggler, other))
        };
        let confirmed: Vec<_> = found
            .iter()
            .filter(|straggler| {
                !window.requests.is_empty()
                    || is_known(straggler, &suspected)
                    || is_known(straggler, &watch.recorded)
            })
            .cloned()
            .collect();
        let news: Vec<_> = confirmed
            .iter()
            .filter(|straggler| !is_known(straggler, &watch.recorded))
            .map(|straggler| straggler.what.clone())
            .collect();
        let has_changed = report.ranks_seen > 1 && confirmed != watch.recorded;
        let pause = (age / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
            * nodes.div_ceil(NODES_PER_PAUSE).max(1) as u32;
        watch.next = watch.next.map(|_| {
            if confirmed.len() < found.len() && suspected.is_empty() {
                now
            } else {
                now + pause
            }
        });
        if has_changed {
            watch.recorded.clone_from(&confirmed);
            self.record(
                None,
                EventKind::Stragglers {
                    stragglers: confirmed,
                },
            );
        }
        if let Some(first) = news.first().filter(|_| window.requests.is_empty()) {
            self.notice(format!("warning: straggler: {first}"));
        }
        for id in &window.pending {
            window
                .missing
                .entry("its node did not answer".into())
                .or_default()
                .push(self.roster.host(*id));
        }
        report.missing = window
            .missing
            .iter()
            .map(|(why, hosts)| format!("a rank on {} was not seen: {why}", text::listed(hosts)))
            .collect();
        for name in window.requests {
            self.task(GroupTask::Answer(name, Answer::Stragglers(report.clone())));
        }
    }
}
