//! The end of a run: the last output, the record, the closing summary and the requeue.

use super::{Driver, Group};
use crate::remote_output::RemoteOutput;
use crate::supervision::Work;
use crate::view::render;
use rankrun_model::{EventKind, Recovery, StopMode, Summary};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::{self, Run, Sources};
use rankrun_sys::Ignore;
use rankrun_sys::files::stall_timeout;
use rankrun_sys::process::{SignalEvent, SignalEvents, host_name};
use rankrun_sys::tasks::{on_thread, timeout};
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

/// For `srun` and `ssh` to exit by themselves.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// What a user who has asked for the end still waits: for all output, and then for each last step.
const HURRIED: Duration = Duration::from_millis(500);

/// The job holds its nodes while its record is read back.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// Waits in a way that a signal cuts short.
struct Waiter {
    signals: SignalEvents,
    work: async_channel::Receiver<Work>,
    remote_output: Rc<RemoteOutput>,
    is_hurried: bool,
}

impl Waiter {
    /// `None` if it was cut short.
    async fn wait<T>(&mut self, step: impl Future<Output = T>) -> Option<T> {
        let (mut step, mut until) = (std::pin::pin!(step), Instant::now() + HURRIED);
        loop {
            tokio::select! {
                biased;
                done = &mut step => return Some(done),
                () = sleep_until(until), if self.is_hurried => return None,
                Some(signal) = self.signals.recv() => match signal {
                    // A scheduler kills the job when its own limit is up.
                    SignalEvent::Interrupt(interrupt) if interrupt.mode == StopMode::WaitForScheduler => {}
                    SignalEvent::Interrupt(_) | SignalEvent::GuardGone if !self.is_hurried => (self.is_hurried, until) = (true, Instant::now() + HURRIED),
                    _ => {}
                },
                Ok(work) = self.work.recv() => if let Work::Output(agent, stream) = work {
                    self.remote_output.connected(agent, stream);
                },
            }
        }
    }
}

/// It needs the ranks' output, so it is added to an outcome that has already been recorded.
async fn read_recovery(dir: RunDir) -> Option<Box<Recovery>> {
    let read = move || {
        let (status, history) = Run::open(dir, host_name(), Sources::default())
            .read()
            .ok()?;
        Some(Box::new(analysis::recovery(&status, &history)))
    };
    timeout(READ_TIMEOUT, on_thread(read)).await.ok()?.ok()?
}

impl Driver {
    async fn settle_output(&mut self) {
        let hubs: Vec<_> = self
            .groups
            .iter()
            .map(|group| Rc::clone(&group.journal.hub))
            .collect();
        if !self.remote_output.await_all(&hubs).await {
            self.console.say("warning: a node stopped sending its output before the end; its logs may be incomplete");
        }
        for (group, hub) in self.groups.iter_mut().zip(hubs) {
            for loss in hub.flush().await {
                group.journal.late_event(EventKind::OutputLost(loss));
            }
        }
        self.busy = None;
        timeout(SHUTDOWN_TIMEOUT, self.all_done.recv())
            .await
            .ignore("waiting for the agents to exit");
    }

    async fn settle_record(&self, waiter: &mut Waiter) {
        for journal in self
            .groups
            .iter()
            .map(|group| &group.journal)
            .chain(&self.job_journal)
        {
            let why = match waiter
                .wait(timeout(stall_timeout(), journal.recorder.flush()))
                .await
            {
                Some(Ok(None)) => continue,
                Some(Ok(Some(error))) => error.to_string(),
                None | Some(Err(_)) => "its disk does not answer".into(),
            };
            self.console.say(&format!(
                "warning: the record of this run is incomplete: {why}"
            ));
        }
    }

    pub(super) async fn finish(
        mut self,
        mut summary: Summary,
        requeue: Option<Vec<String>>,
        signals: SignalEvents,
    ) -> Summary {
        let mut waiter = Waiter {
            signals,
            work: self.work.clone(),
            remote_output: Rc::clone(&self.remote_output),
            is_hurried: self.is_hurried,
        };
        if let Some(journal) = &mut self.job_journal {
            journal.late_event(EventKind::RunEnded {
                summary: summary.clone(),
            });
            summary = journal.conclude(summary);
        }
        waiter.wait(self.settle_output()).await;
        self.settle_record(&mut waiter).await;
        // Of a job with roles, it is that of the first which is no service.
        let lead = self
            .groups
            .iter()
            .zip(&self.launch.job.groups)
            .find(|(_, spec)| !spec.is_service());
        if let Some((Group { journal, .. }, _)) =
            lead.filter(|(group, _)| group.journal.has_recovery)
        {
            summary.recovery = waiter
                .wait(read_recovery(RunDir::at(&journal.run.dir)))
                .await
                .flatten();
            let recorder = &self.job_journal.as_ref().unwrap_or(journal).recorder;
            recorder.summary(summary.clone());
            waiter.wait(timeout(READ_TIMEOUT, recorder.flush())).await;
        }
        let Self {
            view,
            launch,
            run,
            console,
            ..
        } = &self;
        console.print(render(|| {
            (view.closing)(&summary, Some(run)) + &(view.locations)(launch, run, &summary)
        }));
        let is_shown = waiter.wait(console.flush_consoles()).await.is_some();
        if let Some(webhook) = self.webhook()
            && let Some(why) = webhook.post(webhook.end(&summary)).await
        {
            console.say(&why);
        }
        if let Some(bad_hosts) = requeue
            && let Err(error) = launch
                .allocation
                .requeue(&self.worker.children, &bad_hosts)
                .await
        {
            console.say(&format!("error: {error}"));
        }
        if is_shown {
            waiter.wait(console.flush_consoles()).await;
        }
        summary
    }
}
