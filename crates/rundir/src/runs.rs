//! Where runs live: making a new one, and finding the old ones.

use crate::dir::EVENTS;
use crate::error::{Error, Result};
use crate::{Retention, RunDir};
use jiff::Timestamp;
use rankrun_model::{Environment, RunId, RunInfo};
use rankrun_sys::Ignore;
use rankrun_text as text;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// A run directory that this process has claimed.
pub struct NewRun {
    pub dir: RunDir,
    pub info: RunInfo,
    pub retention: Retention,
    /// Why the run is not where it should be.
    pub warning: Option<String>,
    pub(crate) events: File,
}

fn variable(env: &Environment, name: &str) -> Option<PathBuf> {
    env.get(name)
        .filter(|value| !value.is_empty())
        .map(|value| text::to_path(value))
}

pub(crate) fn state_root(env: &Environment) -> Option<PathBuf> {
    if let Some(own) = variable(env, "RANKRUN_STATE") {
        return Some(own.join("runs"));
    }
    let state = variable(env, "XDG_STATE_HOME").filter(|path| path.is_absolute());
    Some(
        state
            .or_else(|| Some(variable(env, "HOME")?.join(".local/state")))?
            .join("rankrun/runs"),
    )
}

/// The directory that holds the runs whose directory nobody chose.
pub fn root(env: &Environment) -> Option<PathBuf> {
    variable(env, "RANKRUN_RUNS").or_else(|| state_root(env))
}

/// Creating the event log claims the directory, so that two runs never share one.
pub(crate) fn claim(path: &Path) -> io::Result<File> {
    rankrun_sys::files::create_dirs(path)?;
    let events = File::options()
        .append(true)
        .create_new(true)
        .open(path.join(EVENTS))?;
    // Where the file system has no locks, readers go by the heartbeat.
    crate::dir::lock(&events, libc::F_OFD_SETLK).ignore("locking the event log");
    Ok(events)
}

pub fn new_id(now: Timestamp) -> RunId {
    let time = now.to_zoned(jiff::tz::TimeZone::UTC);
    RunId::try_from(format!(
        "{}-{:06x}",
        time.strftime("%Y%m%d-%H%M%S"),
        fastrand::u32(..1 << 24)
    ))
    .expect("it holds only digits, letters and dashes")
}

pub(crate) fn new_uuid() -> RunId {
    RunId::try_from(uuid::Uuid::new_v4().to_string())
        .expect("it holds only digits, letters and dashes")
}

impl RunDir {
    /// Fails if the directory is another run's. One whose job left the queue without starting gives way.
    pub fn vacate_for(&self, id: &RunId) -> Result<()> {
        match self.submission().filter(|submitted| submitted.id != *id) {
            _ if self.holds_a_run() => Err(Error::Taken(self.path().into())),
            Some(submitted) if submitted.outcome.is_none() => {
                Err(Error::Reserved(self.path().into(), submitted.job.id))
            }
            Some(_) => {
                fs::remove_file(self.path().join("job.json")).ignore("removing the earlier job");
                Ok(fs::remove_file(
                    self.path().join(crate::submission::SUBMISSION),
                )?)
            }
            None => Ok(()),
        }
    }
}

/// Makes the run directory. `asked` gives the user's choice, which may depend on the run's id.
/// A submitted job has its `id` already.
pub fn create(
    env: &Environment,
    id: Option<RunId>,
    asked: impl FnOnce(&RunInfo) -> Option<PathBuf>,
) -> Result<NewRun> {
    let started = Timestamp::now();
    let info = RunInfo {
        id: id.unwrap_or_else(|| new_id(started)),
        uuid: new_uuid(),
        dir: PathBuf::new(),
        started,
    };
    create_for(env, info, asked)
}

pub(crate) fn create_for(
    env: &Environment,
    mut info: RunInfo,
    asked: impl FnOnce(&RunInfo) -> Option<PathBuf>,
) -> Result<NewRun> {
    let mut retention = Retention::Plain;
    let mut warning = None;
    let chosen = asked(&info);
    let (path, events) = match chosen
        .clone()
        .or_else(|| Some(variable(env, "RANKRUN_RUNS")?.join(info.id.as_str())))
    {
        Some(path) => match RunDir::at(&path)
            .vacate_for(&info.id)
            .map(|()| claim(&path))?
        {
            Ok(events) => (path, events),
            Err(_) if path.join(EVENTS).exists() => {
                return Err(Error::Taken(path));
            }
            Err(error) => return Err(Error::file("make the run directory", &path)(error)),
        },
        None => {
            retention = Retention::from_env(env)?;
            let home = state_root(env).map(|root| root.join(info.id.as_str()));
            let temporary = [
                variable(env, "TMPDIR"),
                Some("/tmp".into()),
                Some("/dev/shm".into()),
            ];
            let fallbacks = temporary
                .into_iter()
                .flatten()
                .map(|dir| dir.join(format!("rankrun-run-{}", info.id)));
            let mut places = home.clone().into_iter().chain(fallbacks);
            let (path, events) = places
                .find_map(|path| claim(&path).ok().map(|events| (path, events)))
                .ok_or(Error::NoPlace)?;
            if Some(&path) != home.as_ref() {
                warning = Some(format!(
                    "warning: the home cannot be written, so this run is recorded in {}",
                    path.display()
                ));
            }
            (path, events)
        }
    };
    let path = std::path::absolute(path)?;
    if chosen.is_some() {
        link(env, info.id.as_str(), &path);
    }
    info.dir.clone_from(&path);
    Ok(NewRun {
        dir: RunDir::at(path),
        info,
        retention,
        warning,
        events,
    })
}

/// Only so that `list` finds a run that is elsewhere; the run does not depend on it.
pub(crate) fn link(env: &Environment, id: &str, path: &Path) {
    if let Some(root) = root(env).filter(|root| !root.join(id).exists()) {
        fs::create_dir_all(&root)
            .and_then(|()| std::os::unix::fs::symlink(path, root.join(id)))
            .ignore("linking the run into the list of runs");
    }
}

pub(crate) fn entries(env: &Environment) -> impl Iterator<Item = fs::DirEntry> {
    root(env)
        .and_then(|root| fs::read_dir(root).ok())
        .into_iter()
        .flatten()
        .flatten()
}

#[derive(Clone, Debug)]
pub struct KnownRun {
    pub id: RunId,
    /// When it was submitted, or else started.
    pub time: Timestamp,
    pub dir: RunDir,
}

impl KnownRun {
    pub fn at(path: &Path) -> Option<Self> {
        let dir = RunDir::at(fs::canonicalize(path).ok()?);
        let (id, time) = match dir.submission() {
            Some(submitted) => (submitted.id, submitted.time),
            None => dir.first_start().map(|run| (run.id, run.started))?,
        };
        Some(Self { id, time, dir })
    }

    pub fn name(&self) -> Option<String> {
        self.dir
            .submission()
            .map(|submitted| submitted.name)
            .or_else(|| Some(self.dir.job()?.load().0.job.name))
    }
}

/// The oldest first.
pub fn list(env: &Environment) -> Vec<KnownRun> {
    let mut runs: Vec<_> = entries(env)
        .filter_map(|entry| KnownRun::at(&entry.path()))
        .collect();
    runs.sort_by(|a, b| {
        a.time
            .cmp(&b.time)
            .then_with(|| text::natural_order(a.id.as_str(), b.id.as_str()))
    });
    runs.dedup_by(|a, b| a.dir == b.dir);
    runs
}
