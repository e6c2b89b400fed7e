//! Samples the node while it has a part in the job, and acts on what the GPU driver reports.

use super::NodeHealth;
use rankrun_sys::tasks::on_thread;

use jiff::Timestamp;
use rankrun_control::supervisor::Input;
use rankrun_control::wire::ToCoordinator;
use rankrun_diagnose::{GpuFaults, GpuVerdict, Occasion};
use rankrun_model::health::Sample;
use rankrun_model::profile::GpuProfile;
use rankrun_model::{Assignment, Cause, LocalRank, NodeFacts, RunInfo};
use rankrun_plan::hardware::gpus_in_use;
use rankrun_sys::hardware::Sampler;
use rankrun_sys::panics::contain;
use std::rc::Rc;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

/// A shorter job pays nothing for the monitor.
const FIRST_SAMPLE: Duration = Duration::from_millis(500);

/// In a larger job, nodes send several samples at once, so that the coordinator's load stays level.
const NODES_PER_BATCH: u32 = 256;

/// The agent stands still for this long at most, once in an attempt, if the driver is stuck.
const FAILURE_SAMPLE_TIMEOUT: Duration = Duration::from_secs(1);

impl NodeHealth {
    pub fn attempt_began(
        self: &Rc<Self>,
        run: &RunInfo,
        facts: &NodeFacts,
        assignment: &Assignment,
    ) {
        let group = &self.context.config.group;
        let faults = GpuFaults::new(
            &facts.host,
            assignment.place,
            gpus_in_use(facts),
            group.behaviour.stops_on_xid,
        );
        self.nodes.set(assignment.nodes);
        if let (None, Some(every)) = (self.faults.replace(Some(faults)), group.monitor.every) {
            let sampler = Sampler::new(
                &group.bind.machine.root(),
                self.scope(run, facts).environment(),
            );
            tokio::task::spawn_local(Rc::clone(self).monitor(Arc::new(Mutex::new(sampler)), every));
        }
    }

    pub fn rank_started(&self, local: LocalRank, pid: u32) {
        if let Some(faults) = self.faults.borrow_mut().as_mut() {
            faults.handle_rank_started(local, pid);
        }
    }

    /// Gives the GPU fault, if there was one, that explains the rank's failure.
    pub fn rank_ended(&self, local: LocalRank, failed: bool) -> Option<Cause> {
        if failed && !self.faults.borrow().as_ref()?.has_failed() {
            self.sample_at_failure();
        }
        self.faults
            .borrow_mut()
            .as_mut()?
            .handle_rank_exited(local, failed)
    }

    /// From the latest sample. In a container the driver knows other pids, so the local rank decides there.
    pub fn gpu_of(&self, local: LocalRank, pid: u32) -> Option<GpuProfile> {
        let gpus = self.latest_gpus.borrow();
        let by_position = || {
            gpus.get(local.0 as usize)
                .filter(|gpu| !gpu.pids.is_empty())
        };
        let mut used = gpus.iter().filter(|gpu| gpu.pids.contains(&pid));
        // A rank may also have a context on GPU 0.
        let gpu = used.next_back().or_else(by_position)?;
        Some(GpuProfile {
            collectives: None,
            busy: gpu.busy_percent.map(|percent| percent as f32 / 100.0),
            throttled_by: gpu.throttled_by.clone(),
        })
    }

    /// A rank dies of a GPU fault before the next sample is due, with an error that a bad kernel
    /// gives too. This blocks, because the coordinator must hear of the fault before the exit.
    fn sample_at_failure(&self) {
        let Some(sampler) = self.gpu_sampler.get() else {
            return;
        };
        let (take_sample, (sender, answer)) = (self.sampling(sampler), mpsc::channel());
        drop(on_thread(move || drop(sender.send(take_sample()))));
        if let Ok(Some(sample)) = answer.recv_timeout(FAILURE_SAMPLE_TIMEOUT) {
            self.act_on(&sample, Occasion::Failure);
            if !sample.incidents.is_empty() {
                self.context
                    .send(ToCoordinator::Sampled(vec![(Timestamp::now(), sample)]));
            }
        }
    }

    /// The call blocks on the GPU driver.
    fn sampling(&self, sampler: &Arc<Mutex<Sampler>>) -> impl FnOnce() -> Option<Sample> + use<> {
        let ranks = self
            .faults
            .borrow()
            .as_ref()
            .map(GpuFaults::running_ranks)
            .unwrap_or_default();
        let sampler = Arc::clone(sampler);
        move || contain(|| Some(sampler.lock().ok()?.sample(&ranks)))?
    }

    fn act_on(&self, sample: &Sample, occasion: Occasion) {
        let judge = || {
            Some(
                self.faults
                    .borrow_mut()
                    .as_mut()?
                    .handle_sample(sample, occasion),
            )
        };
        for verdict in contain(judge).flatten().unwrap_or_default() {
            match verdict {
                GpuVerdict::EndAttempt(cause) => {
                    self.context.supervisor.send(Input::Fault(cause));
                }
                GpuVerdict::Warn { what, needs_repair } => {
                    self.context.notice(format!("warning: {what}"));
                    if needs_repair {
                        self.context.send(ToCoordinator::Degraded);
                    }
                }
            }
        }
    }

    async fn monitor(self: Rc<Self>, sampler: Arc<Mutex<Sampler>>, every: Duration) {
        let mut ticks = interval_at(Instant::now() + every.min(FIRST_SAMPLE), every);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        for count in 0_u32.. {
            tokio::select! {
                _ = ticks.tick() => {}
                () = self.sample_now.notified() => {}
            }
            let take_sample = self.sampling(&sampler);
            let Ok(Some(sample)) = on_thread(take_sample).await else {
                return;
            };
            batch.push((Timestamp::now(), sample.clone()));
            if count.is_multiple_of(self.nodes.get().div_ceil(NODES_PER_BATCH))
                || !sample.incidents.is_empty()
            {
                self.context
                    .send(ToCoordinator::Sampled(std::mem::take(&mut batch)));
            }
            if !sample.gpus.is_empty() {
                self.latest_gpus.borrow_mut().clone_from(&sample.gpus);
                let is_first = self.gpu_sampler.set(Arc::clone(&sampler)).is_ok();
                self.act_on(
                    &sample,
                    if is_first {
                        Occasion::First
                    } else {
                        Occasion::Regular
                    },
                );
            }
        }
    }
}
