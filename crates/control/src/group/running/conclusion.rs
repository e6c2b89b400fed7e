//! What follows an attempt whose ranks have all gone: another one, a hold, or the end.

use super::{Reason, Running};
use crate::group::policy::{self, Decision, Nodes, Reach};
use crate::group::{GroupCoordinator, GroupTask, Phase, Verdict};
use rankrun_model::spec::Launcher;
use rankrun_model::{Answer, Cause, EventKind, ExitStatus, Kind, Signal, StopMode, Summary};
use rankrun_text as text;
use std::collections::BTreeSet;
use std::time::Duration;

impl GroupCoordinator {
    pub(in crate::group) fn conclude_if_due(&mut self, now: Duration) {
        if matches!(&self.phase, Phase::Running(running) if running.busy.is_empty() && !running.awaits_stack_dump())
            && !self.awaits_terminations()
            && !self.awaits_verdict(now)
        {
            self.record_plans();
            if let Phase::Running(running) = std::mem::replace(&mut self.phase, Phase::Done) {
                self.conclude(now, *running);
            }
        }
    }

    fn conclude(&mut self, now: Duration, mut running: Running) {
        for name in running.stragglers.unanswered() {
            self.task(GroupTask::Answer(
                name,
                Answer::Refused("its ranks have ended meanwhile".into()),
            ));
        }
        if let Some(signal) = running.close_plan() {
            self.notice(format!("warning: {signal} killed the ranks, so they saved nothing\n  hint: name a checkpoint signal only if the program handles it"));
        }
        if let Some(name) = running.saves.saving.as_ref().filter(|_| running.stopping) {
            self.notice(format!(
                "warning: {name} was still being saved when the ranks were stopped"
            ));
        }
        self.report_killed(&running);
        let is_requested = matches!(running.reason, Some(Reason::Requested));
        let unexplained =
            || Summary::failure(Cause::new(Kind::Unknown, "not every rank ran to its end"));
        let failure = running
            .failure()
            .or_else(|| (!is_requested && !running.all_succeeded()).then(unexplained));
        let failure = failure.map(|summary| self.in_role(self.naming_terminated(summary)));
        self.note_downtime(running.failed_at().unwrap_or(now), failure.clone());
        // The restart policy goes by the group's own failure, even where another role is named as the cause.
        let (cause, is_excused) = (
            failure.as_ref().and_then(|summary| summary.cause.clone()),
            matches!(
                running.verdict,
                Verdict::Victim {
                    restarts_free: true,
                    ..
                }
            ),
        );
        let failure = failure.map(|own| running.verdict.outcome(own));
        let final_outcome = self.outcome_of_ending_job(failure.clone(), running.all_succeeded());
        self.record(
            None,
            EventKind::AttemptEnded {
                cause: final_outcome
                    .as_ref()
                    .or(failure.as_ref())
                    .and_then(|summary| summary.cause.clone()),
            },
        );
        if self.settings.spec.launcher == Launcher::Mpi {
            self.task(GroupTask::StopMpi);
        }
        if let Some(outcome) = final_outcome {
            return self.end(outcome);
        }
        let has_resume_test = self
            .settings
            .spec
            .golden
            .as_ref()
            .is_some_and(|golden| golden.resume.is_some());
        let (Some(summary), Some(cause)) = (failure, cause) else {
            let succeeded = running.all_succeeded();
            return match running
                .lost_after_success
                .filter(|_| self.settings.has_after_steps())
            {
                _ if !succeeded => self.restart(now),
                Some(cause) => self.end(Summary::failure(cause)),
                None if has_resume_test && !self.resumed => {
                    self.resumed = true;
                    self.notice(
                        "the ranks have succeeded; resuming, to compare the two runs".into(),
                    );
                    self.restart(now)
                }
                None => self.end(Summary::success()),
            };
        };
        if running.is_cancelled() {
            return self.end(summary);
        }
        let is_outage = running.is_outage && cause.kind == Kind::NodeLost;
        if cause.kind.is_node_fault() && !is_outage {
            let also: BTreeSet<_> = cause.also.iter().collect();
            let exits = running.exits.iter();
            let with_same_fault = exits.filter(|exit| also.contains(&exit.exit.rank));
            let hosts: BTreeSet<_> = with_same_fault
                .map(|exit| &exit.host)
                .chain(&cause.host)
                .collect();
            for host in hosts {
                self.roster.suspect(host);
                self.bad_hosts.insert(host);
            }
        }
        let min = self.bounds().0;
        let nodes = match (
            self.roster.healthy() >= min,
            !self.settings.launcher_starts_agents || self.remaining() >= min,
        ) {
            (true, _) => Nodes::EnoughHealthy,
            (false, true) => Nodes::Possible,
            (false, false) => Nodes::TooFew,
        };
        let reach = Reach {
            step: running
                .exits
                .iter()
                .filter_map(|exit| exit.exit.words.step)
                .max(),
            signalled_progress: running.watch.signalled,
            lasted: now.saturating_sub(running.watch.began),
            has_saved: running.saves.count > 0,
        };
        let mut budget = self.state.budget.clone();
        let unloadable = (!running.verdict.is_victim())
            .then(|| self.unloadable(&cause, &summary, reach))
            .flatten();
        if unloadable.is_some() {
            // The next attempt reads other input, so the same error says nothing about it.
            (budget.last_error, budget.failures_without_progress) = (None, 0);
        }
        let decision = if is_outage {
            policy::uncounted(&mut budget, nodes, "after an outage")
        } else if is_excused {
            policy::uncounted(&mut budget, nodes, "since another role was down")
        } else {
            policy::decide(&mut budget, &self.settings.spec, &cause, reach, nodes)
        };
        match decision {
            Decision::GiveUp(why) => {
                if let Some(why) = why {
                    self.notice(why);
                }
                self.hold_or_end(now, summary);
            }
            Decision::Restart { delay, counted } => {
                if unloadable.is_some() {
                    budget.last_error = None;
                }
                self.record(None, EventKind::RestartDecided { budget });
                self.fence = self.fence.max(now + delay);
                let after = if delay.is_zero() {
                    String::new()
                } else {
                    format!(", in {}", text::duration(delay))
                };
                self.notice(format!("{}; {counted}{after}", cause.what));
                self.task(GroupTask::AnnounceRestart(
                    summary.cause.clone().unwrap_or(cause),
                    counted,
                ));
                if let Some(checkpoint) = unloadable {
                    self.notice(format!("warning: two attempts have failed while loading {}; falling back to the checkpoint before it", checkpoint.name));
                    self.record(None, EventKind::CheckpointRejected { checkpoint });
                }
                self.last_failure = Some(summary.clone());
                self.start_again(now, Some(summary));
            }
        }
    }

    /// A rank that was told to stop may have been saving.
    fn report_killed(&mut self, running: &Running) {
        let had_grace = running
            .sent_stops
            .iter()
            .all(|stop| stop.mode == StopMode::Graceful);
        let exits = running.exits.iter().map(|timed| &timed.exit);
        let killed =
            exits.filter(|exit| exit.signalled && exit.status == ExitStatus::Signal(Signal::KILL));
        let ranks = Vec::from_iter(killed.map(|exit| exit.rank.0));
        if had_grace && !ranks.is_empty() && (running.is_cancelled() || self.terminations.has_any())
        {
            self.notice(format!(
                "warning: {} did not exit within the grace period of {}, so any save was cut short by SIGKILL\n  hint: stop.grace gives more time",
                text::numbered("rank", ranks), text::duration(self.settings.spec.stop.grace)
            ));
        }
    }

    fn restart(&mut self, now: Duration) {
        if self.has_too_few_nodes() {
            return self.end(Summary::failure(Cause::new(
                Kind::NodeLost,
                policy::TOO_FEW,
            )));
        }
        self.start_again(now, None);
    }
}
