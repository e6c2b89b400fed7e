//! The decisions that concern a job's allocation: its time limit, preemption, requeueing and idle GPUs.

use super::time_limit::{Action, End, FIRST_QUERY};
use super::{Command, Coordinator, Routed, Term};
use crate::group::GroupCoordinator;
use crate::wire::Round;
use rankrun_model::spec::{Deadline, Launcher};
use rankrun_model::{AllocationStatus, Cause, EventKind, Kind, Signal, Summary};
use rankrun_text as text;
use std::time::Duration;

pub(super) const FIRST_DRAIN_QUERY: Duration = Duration::from_secs(2);
const LONGEST_DRAIN_PAUSE: Duration = Duration::from_secs(120);
const NO_END_TIME: &str = "warning: the scheduler does not give the job's time limit, so the ranks may get no signal before it\n  hint: set deadline.limit";

impl Coordinator {
    pub(super) fn allocation_answered(
        &mut self,
        now: Duration,
        round: Round,
        clock: i64,
        status: Option<AllocationStatus>,
    ) {
        let real_time = self.real_time;
        let end = |(_, timestamp): (i64, i64)| End {
            timestamp,
            at: real_time + Duration::from_secs((timestamp - clock).max(0) as u64),
        };
        let answer = status.as_ref().map(|status| status.span.map(end));
        match status {
            _ if round != FIRST_QUERY => {}
            Some(AllocationStatus {
                seconds_queued,
                gpus,
                ..
            }) => {
                if let Some(seconds) = seconds_queued {
                    self.each_group(|group| {
                        group.handle_event(EventKind::Queued {
                            seconds: seconds as f64,
                        })
                    });
                }
                self.settings.allocated_gpus = gpus.or(self.settings.allocated_gpus.take());
                self.warn_of_unused_gpus();
            }
            None if self
                .settings
                .deadline
                .as_ref()
                .is_some_and(|deadline| deadline.limit.is_none()) =>
            {
                self.notice(NO_END_TIME.into())
            }
            None => {}
        }
        let action = self
            .time_limit
            .as_mut()
            .and_then(|limit| limit.handle_answer(real_time, round, answer));
        self.act_on_time_limit(now, action);
    }

    pub(super) fn act_on_time_limit(&mut self, now: Duration, action: Option<Action>) {
        match action {
            Some(Action::Query { round, timeout }) => self
                .commands
                .push_back(Command::QueryAllocation { round, timeout }),
            Some(Action::Signal { left }) => {
                let cause = Cause::new(
                    Kind::Deadline,
                    format!("the time limit was {} away", text::duration(left)),
                );
                // The rest is for the last steps and for requeueing.
                self.ask_for_checkpoint(now, &cause, left * 4 / 5);
            }
            None => {}
        }
    }

    fn ask_for_checkpoint(&mut self, now: Duration, cause: &Cause, timeout: Duration) {
        if let Some(deadline) = self.settings.deadline.clone() {
            self.each_task(|group| group.handle_deadline(now, cause.clone(), &deadline, timeout));
        }
    }

    /// `reason` is why the scheduler sent SIGTERM. `None` is a plain cancellation.
    pub(super) fn stop_reason_known(
        &mut self,
        now: Duration,
        reason: Option<Cause>,
    ) -> Vec<Routed> {
        let Term::Asking { deferred, .. } = &mut self.term else {
            return Vec::new();
        };
        let deferred = std::mem::take(deferred);
        self.term = Term::EndsTheJob;
        let has_own_signal = |deadline: &Deadline| {
            self.groups.iter().any(|group| {
                deadline
                    .signal_for(&group.settings().spec)
                    .is_some_and(|signal| signal != Signal::TERM)
            })
        };
        match (reason, &self.settings.deadline) {
            (Some(cause), Some(deadline))
                if cause.kind == Kind::Preempted && has_own_signal(deadline) =>
            {
                self.term = Term::Replaced;
                self.ask_for_checkpoint(now, &cause, deadline.margin);
            }
            (Some(cause), _) => self.each_group(|group| group.handle_stop_cause(cause.clone())),
            (None, _) => {}
        }
        deferred
    }

    /// Asks often at first, since a node that was drained just as the job began is worth leaving soon.
    pub(super) fn drained_answered(&mut self, now: Duration, hosts: &[String]) {
        self.next_drain_query = Some(now + now.clamp(FIRST_DRAIN_QUERY, LONGEST_DRAIN_PAUSE));
        self.each_group(|group| group.handle_drained(now, hosts));
    }

    /// The hosts to do without, if the job should run again to continue this run.
    pub(super) fn decide_requeue(&mut self, summary: &Summary) -> Option<Vec<String>> {
        let (requeues, cause) = (self.settings.requeues?, summary.cause.as_ref()?);
        let most = self
            .settings
            .deadline
            .as_ref()
            .filter(|deadline| deadline.requeue)?
            .max_requeues;
        let could_go_on = matches!(cause.kind, Kind::Deadline | Kind::Preempted)
            || self.groups.iter().any(|group| group.is_nodes_fault(cause));
        if !could_go_on {
            return None;
        }
        let bad_hosts: Vec<_> = self
            .groups
            .iter()
            .flat_map(GroupCoordinator::bad_hosts)
            .collect();
        self.notice(match &bad_hosts[..] {
            _ if requeues >= most => format!("not requeueing: deadline.max_requeues is {most}"),
            [] => "requeueing, to continue this run".into(),
            bad => format!(
                "requeueing, to continue this run without {}",
                text::listed(bad)
            ),
        });
        (requeues < most).then_some(bad_hosts)
    }

    /// Tells once, when every group has started, whether the ranks leave allocated GPUs idle.
    pub(super) fn warn_of_unused_gpus(&mut self) {
        let sizes: Option<Vec<_>> = self
            .groups
            .iter()
            .map(GroupCoordinator::running_size)
            .collect();
        let (Some(gpus), Some(sizes)) = (&self.settings.allocated_gpus, sizes) else {
            return;
        };
        if !std::mem::take(&mut self.settings.runs_in_allocation) {
            return;
        }
        let specs = || self.groups.iter().map(|group| &group.settings().spec);
        let spares: u32 = specs().map(|spec| spec.restart.spares).sum();
        let (nodes, ranks) = sizes
            .iter()
            .fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
        let total: u32 = gpus.values().sum();
        let allocated = total.saturating_sub(spares * (total / gpus.len().max(1) as u32));
        // One process of these launchers drives all of a node's GPUs.
        let is_short =
            if specs().any(|spec| matches!(spec.launcher, Launcher::Jax | Launcher::PerNode)) {
                total > 0 && nodes + (spares as usize) < gpus.len()
            } else {
                ranks < allocated
            };
        if is_short {
            self.notice(format!(
                "warning: the allocation has {}, but the job has only {} on {}\n  hint: --nnodes all --nproc-per-node gpu starts one rank for each GPU",
                text::counted(allocated, "GPU"), text::counted(ranks, "rank"), text::counted(nodes, "node"),
            ));
        }
    }
}
