//! Takes a run up again, after its job was requeued or its coordinator was replaced.

use crate::dir::EVENTS;
use crate::{Error, NewRun, Retention, RunDir};
use rankrun_model::{Environment, EventKind, RunInfo};
use rankrun_sys::Ignore;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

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
    go_on_in(dir, info, env)
}

/// The launcher that is being replaced may still be writing its last lines.
fn await_unlocked(dir: &RunDir, timeout: Duration) {
    let began = Instant::now();
    while dir.is_locked() && began.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// The run with this key in `dir`, if its coordinator has gone within `timeout` and has not ended it.
pub fn resume_abandoned(
    env: &Environment,
    dir: RunDir,
    key: &str,
    timeout: Duration,
) -> Option<NewRun> {
    let info = unfinished(&dir, key)?;
    await_unlocked(&dir, timeout);
    let is_open = !dir.is_locked()
        && dir
            .summary()
            .ok()?
            .is_none_or(|summary| summary.awaits_replacement());
    is_open.then(|| go_on_in(dir, info, env))?
}

/// Goes on with another coordinator's run: in its directory if this host has that, and otherwise in a new one.
pub fn take_over(
    env: &Environment,
    run: RunInfo,
    timeout: Duration,
    asked: impl FnOnce(&RunInfo) -> Option<PathBuf>,
) -> Result<NewRun, Error> {
    let dir = RunDir::at(&run.dir);
    if dir
        .first_start()
        .is_some_and(|first| first.uuid == run.uuid)
    {
        await_unlocked(&dir, timeout);
        if let Some(resumed) = go_on_in(dir, run.clone(), env) {
            return Ok(resumed);
        }
    }
    crate::runs::create_for(env, run, asked)
}

fn go_on_in(dir: RunDir, info: RunInfo, env: &Environment) -> Option<NewRun> {
    let events = reopen(&dir).ok()?;
    crate::runs::link(env, info.id.as_str(), dir.path());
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
