//! Takes a run up again, after Slurm has requeued its job.

use crate::dir::EVENTS;
use crate::{NewRun, Retention, RunDir};
use rankrun_model::{Environment, EventKind, RunInfo};
use rankrun_sys::Ignore;
use std::fs::{self, File};
use std::io::Write;

fn unfinished(dir: &RunDir, key: &str) -> Option<RunInfo> {
    let mut events = dir.events().ok()?;
    let EventKind::RunStarted {
        run, requeue_key, ..
    } = events.next()?.kind
    else {
        return None;
    };
    let has_succeeded = || {
        dir.summary()
            .ok()
            .flatten()
            .is_some_and(|summary| summary.exit_code == 0)
    };
    if requeue_key.as_deref() != Some(key) || has_succeeded() {
        return None;
    }
    Some(run)
}

/// Gives the event log, to go on with.
pub(crate) fn reopen(dir: &RunDir) -> std::io::Result<File> {
    let mut events = File::options().append(true).open(dir.path().join(EVENTS))?;
    crate::dir::lock(&events, libc::F_OFD_SETLK).ignore("locking the event log");
    // The last line may be torn.
    if !fs::read(dir.path().join(EVENTS))?.ends_with(b"\n") {
        events.write_all(b"\n")?;
    }
    // The event log keeps that outcome.
    fs::remove_file(dir.path().join("summary.json")).ignore("removing the earlier summary");
    Ok(events)
}

/// The run with this key that has not succeeded: in `named`, or else among the known runs.
pub fn resume(env: &Environment, named: Option<RunDir>, key: &str) -> Option<NewRun> {
    let known = crate::list(env).into_iter().rev().map(|run| run.dir);
    let (dir, info) = named
        .into_iter()
        .chain(known)
        .find_map(|dir| unfinished(&dir, key).map(|found| (dir, found)))?;
    let events = reopen(&dir).ok()?;
    let is_in_home = crate::runs::state_root(env).is_some_and(|home| dir.path().starts_with(home));
    let retention = Retention::from_env(env)
        .ok()
        .filter(|_| is_in_home)
        .unwrap_or(Retention::Plain);
    Some(NewRun {
        dir,
        info,
        retention,
        warning: None,
        events,
    })
}
