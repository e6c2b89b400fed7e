//! Tells the coordinator of an attempt's saves, and keeps the copy that `keep_copy` asks for.

use crate::context::{Context, run_blocking};
use rankrun_checkpoint::{Directory, Watch};
use rankrun_control::wire::{Round, ToCoordinator};
use rankrun_model::{Attempt, Cause, Checkpoint, NodeFacts, RunInfo};
use rankrun_sys::tasks::{on_thread, timeout};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_local};

const USUAL_PAUSE: Duration = Duration::from_millis(250);
/// A copy must be made before the program overwrites the original again.
const PAUSE_WITH_COPY: Duration = Duration::from_millis(50);
/// While a stop waits, every step after the save is lost.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Lasts as long as its agent.
pub struct SaveWatcher {
    context: Rc<Context>,
    /// The directory as it was before the attempt.
    prepared: RefCell<Option<(Arc<Directory>, Watch)>>,
    current: RefCell<Option<(Rc<Control>, JoinHandle<()>)>>,
    /// The checkpoint to copy next. A newer one replaces it.
    to_copy: RefCell<Option<Checkpoint>>,
    is_copying: Cell<bool>,
    said: RefCell<BTreeSet<String>>,
}

/// How one attempt's task is steered.
#[derive(Default)]
struct Control {
    wake: Notify,
    /// The coordinator's latest request, and its time.
    asked: Cell<Option<(Round, Instant)>>,
    has_ended: Cell<bool>,
}

/// A look that `took` long makes the pause longer, to spare the file system.
fn pause(usual: Duration, waited: Option<Duration>, is_saving: bool, took: Duration) -> Duration {
    let (least, factor) = match waited {
        Some(_) if is_saving => (SHORTEST_PAUSE, 2),
        Some(waited) => ((waited / 1000).clamp(SHORTEST_PAUSE, usual), 4),
        None => (usual, 20),
    };
    (took * factor).clamp(least, LONGEST_PAUSE)
}

impl SaveWatcher {
    pub fn new(context: &Rc<Context>) -> Rc<Self> {
        Rc::new(Self {
            context: Rc::clone(context),
            prepared: RefCell::default(),
            current: RefCell::default(),
            to_copy: RefCell::default(),
            is_copying: Cell::new(false),
            said: RefCell::default(),
        })
    }

    /// Call it on the attempt's first node, before its ranks start.
    pub async fn prepare(&self, run: &RunInfo, facts: &NodeFacts) -> Result<(), Cause> {
        if let Some(directory) = super::open(&self.context, run, facts) {
            let watch = super::before_attempt(&directory, &facts.host, Watch::new).await?;
            self.prepared.replace(Some((directory, watch)));
        }
        Ok(())
    }

    /// The attempt's own checkpoint may not have been copied yet.
    pub fn note_chosen(&self, chosen: Option<Checkpoint>) {
        self.to_copy.replace(chosen);
    }

    pub fn attempt_began(self: &Rc<Self>, attempt: Attempt, is_first_node: bool) {
        let start = |(directory, watch)| {
            let control = Rc::<Control>::default();
            (
                Rc::clone(&control),
                spawn_local(Rc::clone(self).follow(attempt, directory, watch, control)),
            )
        };
        if let Some((_, earlier)) = self
            .current
            .replace(self.prepared.take().filter(|_| is_first_node).map(start))
        {
            earlier.abort();
        }
    }

    pub fn look_now(&self, round: Round) {
        if let Some((control, _)) = &*self.current.borrow() {
            control.asked.set(Some((round, Instant::now())));
            control.wake.notify_one();
        }
    }

    /// Takes a last look, for what the ranks saved just before they ended.
    pub async fn attempt_ended(&self) {
        if let Some((control, task)) = self.current.take() {
            control.has_ended.set(true);
            control.wake.notify_one();
            drop(task.await);
        }
    }

    fn warn_once(&self, text: String) {
        if self.said.borrow_mut().insert(text.clone()) {
            self.context.notice(format!("warning: {text}"));
        }
    }

    async fn follow(
        self: Rc<Self>,
        attempt: Attempt,
        directory: Arc<Directory>,
        mut watch: Watch,
        control: Rc<Control>,
    ) {
        let usual = if directory.spec.keep_copy {
            PAUSE_WITH_COPY
        } else {
            USUAL_PAUSE
        };
        let (mut told, mut told_at, mut next_pause) = ((None, None), Instant::now(), usual);
        loop {
            if directory.spec.keep_copy
                && self.to_copy.borrow().is_some()
                && !self.is_copying.replace(true)
            {
                spawn_local(Rc::clone(&self).copy(Arc::clone(&directory)));
            }
            drop(timeout(next_pause, control.wake.notified()).await);
            let (asked, is_last, began) =
                (control.asked.get(), control.has_ended.get(), Instant::now());
            let (shared, now) = (Arc::clone(&directory), self.context.epoch.elapsed());
            let Ok((outcome, returned)) =
                on_thread(move || (watch.look(&shared, now), watch)).await
            else {
                return self.warn_once(
                    "checkpoints are no longer watched: no thread can be started".into(),
                );
            };
            watch = returned;
            let (report, has_advanced) = outcome.unwrap_or_else(|error| {
                self.warn_once(format!(
                    "cannot watch {}: {error}",
                    directory.path.display()
                ));
                Default::default()
            });
            next_pause = pause(
                usual,
                asked.map(|(_, at)| at.elapsed()),
                report.saving.is_some(),
                began.elapsed(),
            );
            if let Some((newest, _)) = report.saved.last() {
                self.to_copy.replace(Some(newest.clone()));
            }
            let state = (asked.map(|(round, _)| round), report.saving.clone());
            if state != told
                || !report.saved.is_empty()
                || has_advanced && told_at.elapsed() >= USUAL_PAUSE
            {
                self.context.send(ToCoordinator::Saves {
                    attempt,
                    answers: state.0,
                    report,
                });
                (told, told_at) = (state, Instant::now());
            }
            if is_last {
                return;
            }
        }
    }

    async fn copy(self: Rc<Self>, directory: Arc<Directory>) {
        while let Some(version) = self.to_copy.take() {
            let (directory, name) = (Arc::clone(&directory), version.name.clone());
            if let Err(error) = run_blocking(move || directory.keep_copy(&version)).await {
                self.warn_once(format!("cannot keep a copy of {name}: {error}"));
            }
        }
        self.is_copying.set(false);
    }
}
