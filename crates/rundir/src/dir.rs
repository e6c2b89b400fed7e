//! One run's files.

use crate::Logs;
use crate::error::{Error, Result};
use crate::mirror::Contact;
use crate::stored::StoredJob;
use rankrun_model::spec::ProcCount;
use rankrun_model::{Attempt, Event, EventKind, FORMAT, Member, Summary};
use rankrun_sys::Ignore;
use serde::Serialize;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub(crate) const EVENTS: &str = "events.jsonl";
pub(crate) const SUMMARY: &str = "summary.json";
/// The files that hold an environment or code, and so are the owner's alone.
const PRIVATE: [&str; 4] = ["job.json", "env.txt", "plans/", "code/"];
/// The coordinator touches `events.jsonl` this often, for readers on other hosts.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(10);
/// Allows for a file system's attribute cache and for clocks that differ.
const SILENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunDir(PathBuf);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Running,
    /// Its launcher has gone, whether or not it left a summary.
    Over,
}

impl RunDir {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn holds_a_run(&self) -> bool {
        self.0.join(EVENTS).is_file()
    }

    /// It holds a run, or waits for one that was submitted.
    pub fn is_known(&self) -> bool {
        self.holds_a_run() || self.0.join(crate::submission::SUBMISSION).is_file()
    }

    pub fn first_start(&self) -> Option<rankrun_model::RunInfo> {
        match self.events().ok()?.next()?.kind {
            EventKind::RunStarted { run, .. } => Some(run),
            _ => None,
        }
    }

    pub fn logs(&self) -> Logs {
        Logs::under(self.0.join("logs"))
    }

    pub fn plan_name(attempt: Attempt) -> String {
        format!("plans/attempt-{attempt}.json")
    }

    /// Writes a whole file or none of it.
    pub fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let (path, partial) = (self.0.join(name), self.0.join(format!("{name}.partial")));
        if let Some(parent) = path.parent().filter(|_| name.contains('/')) {
            rankrun_sys::files::create_dirs(parent)?;
        }
        let write = || {
            let is_private = PRIVATE.iter().any(|private| name.starts_with(private));
            let mut file = if is_private {
                rankrun_sys::files::private()
                    .truncate(true)
                    .open(&partial)?
            } else {
                File::create(&partial)?
            };
            file.write_all(content)?;
            // After a power loss, a finished run must not look alive.
            if name == SUMMARY {
                file.sync_data()?;
            }
            fs::rename(&partial, path)
        };
        write().inspect_err(|_| {
            fs::remove_file(&partial).ignore("removing a partial file");
        })?;
        if name == SUMMARY {
            // Some file systems cannot sync a directory.
            File::open(&self.0)
                .and_then(|dir| dir.sync_all())
                .ignore("syncing the run directory");
        }
        Ok(())
    }

    /// Writes `job.json`, and the part of it that others may read.
    pub fn write_job(&self, job: &StoredJob) -> io::Result<()> {
        self.write_json("job.json", job)?;
        self.write_json("job.public.json", &job.public_part())
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let mut json = serde_json::to_vec_pretty(value)?;
        json.push(b'\n');
        self.write(name, &json)
    }

    /// `None` while the run goes on, or if its launcher was killed.
    pub fn summary(&self) -> Result<Option<Summary>> {
        let path = self.0.join(SUMMARY);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(Error::file("read", &path))?,
        };
        let damaged = |error| Error::Damaged(path.clone(), error);
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        if let Some(format) = json["format"]
            .as_u64()
            .filter(|format| *format > FORMAT.into())
        {
            return Err(Error::Newer(path, format));
        }
        serde_json::from_value(json).map_err(damaged)
    }

    /// `None` if the record is lost or damaged. Another user gets only its public part.
    pub fn job(&self) -> Option<StoredJob> {
        let read = |name| fs::read_to_string(self.0.join(name)).ok();
        StoredJob::parse(&read("job.json").or_else(|| read("job.public.json"))?).ok()
    }

    /// The events in order. A line that a kill or a full disk tore is passed over.
    pub fn events(&self) -> Result<impl Iterator<Item = Event> + use<>> {
        let path = self.0.join(EVENTS);
        let file = File::open(&path).map_err(Error::file("read", &path))?;
        let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        Ok(lines
            .filter_map(|line| serde_json::from_slice(&line).ok())
            .filter(is_possible))
    }

    /// A requeued job may have moved to another host.
    fn coordinator_host(&self) -> Option<String> {
        let host = |event: Event| match event.kind {
            EventKind::RunStarted {
                coordinator_host, ..
            } => Some(coordinator_host),
            _ => None,
        };
        self.events().ok()?.filter_map(host).last()
    }

    /// Whether a launcher holds its lock, which some file systems show only on its own host.
    pub fn is_locked(&self) -> bool {
        self.of_whole_job().contact().map_or_else(
            || self.ask_lock().unwrap_or(false),
            |contact| contact == Contact::Live,
        )
    }

    fn ask_lock(&self) -> io::Result<bool> {
        Ok(lock(&File::open(self.0.join(EVENTS))?, libc::F_OFD_GETLK)? != libc::F_UNLCK)
    }

    /// The launcher's last sign of life.
    pub fn heartbeat(&self) -> Option<SystemTime> {
        self.0.join(EVENTS).metadata().ok()?.modified().ok()
    }

    /// On the coordinator's host its lock on `events.jsonl` tells. Elsewhere its heartbeat does, since
    /// a file server may keep the lock of a host that has died.
    pub fn liveness(&self, this_host: &str) -> Liveness {
        let is_fresh = self
            .heartbeat()
            .is_some_and(|at| at.elapsed().unwrap_or_default() < SILENCE);
        let running = match self.ask_lock() {
            _ if self.0.join(SUMMARY).exists() => false,
            _ if let Some(contact) = self.of_whole_job().contact() => contact != Contact::Over,
            Ok(held)
                if held != is_fresh && self.coordinator_host().as_deref() == Some(this_host) =>
            {
                held
            }
            _ => is_fresh,
        };
        if running {
            Liveness::Running
        } else {
            Liveness::Over
        }
    }
}

/// A damaged count would make readers run out of memory.
fn is_possible(event: &Event) -> bool {
    let EventKind::AttemptStarted { members, .. } = &event.kind else {
        return true;
    };
    let fits = |first: u32, member: &Member| {
        let is_next = member.place.first_rank.0 == first && member.place.procs <= ProcCount::MOST;
        first.checked_add(member.place.procs).filter(|_| is_next)
    };
    members.iter().try_fold(0, fits).is_some()
}

/// Takes or asks about a lock on the whole file, and gives the kind that is in the way. Unlike
/// `flock`, these locks reach other hosts on GPFS too, and asking takes none.
pub(crate) fn lock(file: &File, command: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: all zeros is a valid `flock`, and means the whole file.
    let mut region: libc::flock = unsafe { std::mem::zeroed() };
    region.l_type = libc::F_WRLCK as _;
    // SAFETY: the descriptor is open, and the kernel writes only within the `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut region) } {
        0 => Ok(region.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
