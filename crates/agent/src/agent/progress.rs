//! Tells the coordinator that this node's ranks advance.

use crate::context::Context;
use rankrun_control::supervisor::Input;
use rankrun_control::wire::ToCoordinator;
use rankrun_diagnose::ProgressTracker;
use rankrun_model::{Attempt, Channel, Rank};
use rankrun_sys::Ignore;
use rankrun_sys::tasks::on_thread;
use std::cell::RefCell;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local};

const LONGEST_INTERVAL: Duration = Duration::from_secs(2);

pub struct ProgressReporter {
    context: Rc<Context>,
    attempt: Attempt,
    tracker: RefCell<ProgressTracker>,
    news: Notify,
}

/// A change to either is progress.
pub struct ProgressFiles {
    pub named: Option<PathBuf>,
    pub heartbeat: Option<PathBuf>,
}

fn modified(files: &ProgressFiles) -> Vec<Option<SystemTime>> {
    let time = |file: &PathBuf| file.metadata().and_then(|found| found.modified()).ok();
    files
        .named
        .iter()
        .chain(&files.heartbeat)
        .map(time)
        .collect()
}

/// Ranks only touch the heartbeat file, so it must be there.
fn restore(heartbeat: &Path) -> io::Result<()> {
    if heartbeat.exists() {
        return Ok(());
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(heartbeat.parent().unwrap_or(heartbeat))?;
    File::create_new(heartbeat)?.set_modified(UNIX_EPOCH)
}

impl ProgressReporter {
    /// The handles end the reporting.
    pub fn start(
        context: &Rc<Context>,
        attempt: Attempt,
        files: ProgressFiles,
    ) -> (Rc<Self>, Vec<AbortHandle>) {
        let restart = &context.config.group.restart;
        let interval = (restart.longest_silence() / 8).min(LONGEST_INTERVAL);
        let pattern = context
            .config
            .group
            .metrics
            .pattern
            .as_ref()
            .and_then(|pattern| pattern.parse().ok());
        let tracker = RefCell::new(ProgressTracker::new(
            restart,
            pattern,
            &context.config.join.host,
        ));
        let reporter = Rc::new(Self {
            context: Rc::clone(context),
            attempt,
            tracker,
            news: Notify::new(),
        });
        let mut tasks = vec![spawn_local(Rc::clone(&reporter).report(interval)).abort_handle()];
        if files.named.is_some() || files.heartbeat.is_some() {
            tasks.push(spawn_local(Rc::clone(&reporter).poll(files, interval)).abort_handle());
        }
        (reporter, tasks)
    }

    pub fn handle_output(&self, rank: Rank, channel: Channel, output: &[u8]) {
        let mut tracker = self.tracker.borrow_mut();
        let had_progress = tracker.has_progress();
        if let Some(cause) = tracker.handle_output(rank, channel, output) {
            self.context.supervisor.send(Input::Fault(cause));
        }
        if let Some((rank, report)) = tracker.take_bad_loss() {
            let loss = report.loss.map(|loss| loss.to_string()).unwrap_or_default();
            self.context.send(ToCoordinator::BadLoss {
                attempt: self.attempt,
                rank,
                step: report.step,
                loss,
            });
        }
        if tracker.has_progress() && !had_progress {
            self.news.notify_one();
        }
    }

    async fn report(self: Rc<Self>, interval: Duration) {
        loop {
            self.news.notified().await;
            if let Some(signalled) = self.tracker.borrow_mut().take_progress() {
                self.context.send(ToCoordinator::Progress {
                    attempt: self.attempt,
                    signalled,
                });
            }
            tokio::time::sleep(interval).await;
        }
    }

    /// A shared file system may hang, so the files are looked at on another thread.
    async fn poll(self: Rc<Self>, files: ProgressFiles, interval: Duration) {
        let (files, mut before) = (std::sync::Arc::new(files), None);
        loop {
            let files = std::sync::Arc::clone(&files);
            let now = on_thread(move || {
                if let Some(heartbeat) = &files.heartbeat {
                    restore(heartbeat).ignore("making the heartbeat file again");
                }
                modified(&files)
            })
            .await
            .ok();
            // A file that a cleaner has removed, or that was made again, shows nothing.
            let has_changed = |(before, now): (&Option<SystemTime>, &Option<SystemTime>)| {
                now != before && now.is_some_and(|time| time != UNIX_EPOCH)
            };
            if before
                .iter()
                .flatten()
                .zip(now.iter().flatten())
                .any(has_changed)
            {
                self.tracker.borrow_mut().handle_file_change();
                self.news.notify_one();
            }
            before = now.or(before);
            tokio::time::sleep(interval).await;
        }
    }
}
