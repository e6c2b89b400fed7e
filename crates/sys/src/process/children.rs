//! Starts, signals, reaps and sweeps up the worker's children.

use super::tree;
use crate::Ignore;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, getpgid, getpid, getppid, setsid};
use rankrun_model::{ExitStatus, Signal};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Notify, oneshot};

/// A process that SIGKILL has not ended after this is stuck in the kernel. One that only waits for a
/// stalled file system must not be taken for that.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(300);
/// From TERM to KILL for a process that has left its rank's group.
const STRAY_GRACE: Duration = Duration::from_secs(2);
/// Adopting an orphan raises no signal, so a sweep also looks this often.
const SWEEP_RECHECK: Duration = Duration::from_millis(50);
/// For this long, a signal that Slurm sent to every process need not be passed on.
const SIGNAL_TO_ALL: Duration = Duration::from_secs(2);

pub struct Child {
    pub pid: u32,
    exit: oneshot::Receiver<ExitStatus>,
    stdio: [Option<OwnedFd>; 3],
}

impl Child {
    /// It may be dropped and called again until it has given the status.
    pub async fn exit(&mut self) -> ExitStatus {
        (&mut self.exit)
            .await
            .unwrap_or(ExitStatus::Signal(Signal::KILL))
    }

    fn take(&mut self, number: usize) -> io::Result<OwnedFd> {
        self.stdio[number]
            .take()
            .ok_or_else(|| io::Error::other("the stream is not piped"))
    }

    pub fn stdin(&mut self) -> io::Result<pipe::Sender> {
        pipe::Sender::from_owned_fd(self.take(0)?)
    }

    pub fn stdout(&mut self) -> io::Result<pipe::Receiver> {
        pipe::Receiver::from_owned_fd(self.take(1)?)
    }

    pub fn stderr(&mut self) -> io::Result<pipe::Receiver> {
        pipe::Receiver::from_owned_fd(self.take(2)?)
    }
}

/// The first MiB of a stream, as far as it can be read.
async fn text_of(stream: io::Result<pipe::Receiver>) -> String {
    let mut bytes = Vec::new();
    if let Ok(stream) = stream {
        stream
            .take(1 << 20)
            .read_to_end(&mut bytes)
            .await
            .ignore("reading a command's output");
    }
    rankrun_text::decode(&bytes).into()
}

struct Shared {
    awaited: RefCell<HashMap<u32, oneshot::Sender<ExitStatus>>>,
    reaped: Notify,
    /// Children that serve the launcher, and are no part of an attempt.
    helpers: RefCell<BTreeSet<u32>>,
    /// The caller's limit on open files, which children get back.
    open_files: (u64, u64),
    signal_to_all: Cell<Option<(Signal, Instant)>>,
}

#[derive(Clone)]
pub struct Children(Rc<Shared>);

impl Children {
    pub(super) fn new() -> io::Result<Self> {
        let open_files = getrlimit(Resource::RLIMIT_NOFILE)?;
        // The store needs a descriptor for every rank of the job.
        let raised = setrlimit(Resource::RLIMIT_NOFILE, open_files.1, open_files.1);
        raised.ignore("raising the limit on open files");
        Ok(Self(Rc::new(Shared {
            awaited: RefCell::default(),
            reaped: Notify::new(),
            helpers: RefCell::default(),
            open_files,
            signal_to_all: Cell::new(None),
        })))
    }

    pub fn open_file_limit(&self) -> u64 {
        self.0.open_files.0
    }

    /// Starts a child in a session of its own. It dies with the worker.
    pub fn spawn(&self, command: Command) -> io::Result<Child> {
        self.spawn_with(command, Signal::KILL, || Ok(()))
    }

    /// `last_signal` is what the child gets if the worker dies. `in_child` runs between fork and
    /// exec, after our own settings, and must neither allocate nor lock.
    pub fn spawn_with(
        &self,
        command: Command,
        last_signal: Signal,
        in_child: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Child> {
        self.spawn_with_blocked_signals(command, SigSet::empty(), last_signal, in_child)
    }

    /// `blocked` is never unblocked, since one of them may be pending from just after the fork.
    fn spawn_with_blocked_signals(
        &self,
        mut command: Command,
        blocked: SigSet,
        last_signal: Signal,
        in_child: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Child> {
        let (worker, (soft, hard)) = (getpid(), self.0.open_files);
        let last_signal = nix::sys::signal::Signal::try_from(last_signal.0)?;
        let prepare = move || {
            setsid()?;
            nix::sys::prctl::set_pdeathsig(last_signal)?;
            if getppid() != worker {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            blocked.thread_set_mask()?;
            in_child()
        };
        super::log_command(&command);
        // SAFETY: `prepare` makes only system calls, and `in_child` is bound to do the same.
        let spawned = unsafe { command.pre_exec(prepare) }.spawn();
        let mut child = spawned.inspect_err(|error| tracing::debug!(%error, "it did not start"))?;
        tracing::debug!(pid = child.id(), "it started");
        let stdio = [
            child.stdin.take().map(Into::into),
            child.stdout.take().map(Into::into),
            child.stderr.take().map(Into::into),
        ];
        Ok(Child {
            stdio,
            ..self.adopt(child.id())
        })
    }

    /// Awaits a process that is our child, or will be, and has not been reaped.
    fn adopt(&self, pid: u32) -> Child {
        let (sender, exit) = oneshot::channel();
        self.0.awaited.borrow_mut().insert(pid, sender);
        Child {
            pid,
            exit,
            stdio: [None, None, None],
        }
    }

    /// As [`Self::adopt`] for an orphan that has fallen to us, unless it has been reaped already.
    pub fn adopt_living(&self, pid: u32) -> Option<Child> {
        nix::sys::signal::kill(
            Pid::from_raw(i32::try_from(pid).ok().filter(|pid| *pid > 1)?),
            None,
        )
        .ok()
        .map(|()| self.adopt(pid))
    }

    /// The stdout of a short command that succeeds within `timeout`.
    pub async fn output(&self, command: Command, timeout: Duration) -> Option<String> {
        self.ask(command, timeout).await.ok()
    }

    /// As [`Self::output`], with the command's own reason where it fails.
    ///
    /// It blocks SIGTERM, which Slurm sends to every process just when we must ask it why.
    pub async fn ask(&self, mut command: Command, timeout: Duration) -> io::Result<String> {
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // Starting a program blocks while a directory of PATH stalls, so the search is tried on a thread first.
        let name = command.get_program().to_owned();
        let path = command
            .get_envs()
            .find(|(name, _)| *name == "PATH")
            .and_then(|(_, path)| path)
            .unwrap_or_default()
            .to_owned();
        let search = crate::tasks::on_thread(move || {
            std::env::split_paths(&path).any(|folder| folder.join(&name).exists())
        });
        crate::tasks::timeout(timeout, search)
            .await
            .map_err(|_| crate::timed_out(timeout))?
            .ignore("looking for a program");
        let term = SigSet::from(nix::sys::signal::Signal::SIGTERM);
        let mut child = self.spawn_with_blocked_signals(command, term, Signal::KILL, || Ok(()))?;
        let pid = child.pid;
        self.mark_as_helper(pid);
        let (stdout, stderr) = (child.stdout(), child.stderr());
        let run = async { tokio::join!(text_of(stdout), text_of(stderr), child.exit()) };
        let outcome = crate::tasks::timeout(timeout, run).await;
        self.signal_group(pid, Signal::KILL);
        tracing::trace!(pid, ?outcome, "its output");
        let answer = match outcome {
            Err(_) => Err(crate::timed_out(timeout)),
            Ok((out, _, status)) if status.succeeded() => Ok(out),
            Ok((_, err, status)) => Err(io::Error::other(
                err.trim()
                    .lines()
                    .next_back()
                    .map_or_else(|| format!("it {status}"), Into::into),
            )),
        };
        answer.inspect_err(|error| tracing::debug!(pid, %error, "it failed"))
    }

    pub(super) fn reap(&self) {
        while let Some((pid, status)) = tree::reap() {
            self.0.helpers.borrow_mut().remove(&pid);
            if let Some(awaiting) = self.0.awaited.borrow_mut().remove(&pid) {
                let _ = awaiting.send(status);
            }
        }
        self.0.reaped.notify_waiters();
    }

    pub(super) fn note_signal_to_all(&self, signal: Signal) {
        self.0.signal_to_all.set(Some((signal, Instant::now())));
    }

    /// Once a child is reaped its pid may be another's, so it is signalled only before.
    fn send(&self, pid: u32, target: i32, signal: Signal) {
        let has_it = self
            .0
            .signal_to_all
            .get()
            .is_some_and(|(sent, at)| sent == signal && at.elapsed() < SIGNAL_TO_ALL);
        if self.0.awaited.borrow().contains_key(&pid) && !has_it {
            tree::send(target, signal);
        }
    }

    pub fn signal(&self, pid: u32, signal: Signal) {
        self.send(pid, pid as i32, signal);
    }

    /// Wakes the group too: a stopped process would sit on the signal for the whole grace period.
    pub fn signal_group(&self, pid: u32, signal: Signal) {
        self.send(pid, -(pid as i32), signal);
        self.send(pid, -(pid as i32), Signal::CONT);
    }

    /// Keeps a child out of [`Self::sweep_attempt`].
    pub fn mark_as_helper(&self, pid: u32) {
        self.0.helpers.borrow_mut().insert(pid);
    }

    /// The process is part of the attempt from now on.
    pub fn unmark_as_helper(&self, pid: u32) {
        self.0.helpers.borrow_mut().remove(&pid);
    }

    /// As [`Self::sweep`], which also spares the helpers.
    pub async fn sweep_attempt(
        &self,
        spared: &[u32],
        signalled: &[u32],
        grace: Duration,
    ) -> Vec<u32> {
        self.sweep(&self.with_helpers(spared), signalled, grace)
            .await
    }

    fn with_helpers(&self, spared: &[u32]) -> Vec<u32> {
        self.0
            .helpers
            .borrow()
            .iter()
            .chain(spared)
            .copied()
            .collect()
    }

    /// The children that [`Self::sweep_attempt`] would end.
    pub fn of_attempt(&self, spared: &[u32]) -> Vec<u32> {
        tree::own_children(&self.with_helpers(spared))
    }

    pub fn current(&self) -> Vec<u32> {
        tree::own_children(&[])
    }

    /// Ends every process below the worker but the `spared` children, and gives those that it could not.
    ///
    /// Members of the `signalled` groups have had their signal, and get `grace`. Others get TERM and
    /// a shorter time.
    pub async fn sweep(&self, spared: &[u32], signalled: &[u32], grace: Duration) -> Vec<u32> {
        let (mut waited, mut looked) = (Duration::ZERO, Instant::now());
        let mut asked = BTreeSet::new();
        loop {
            let reaped = self.0.reaped.notified();
            let left = tree::own_children(spared);
            // A longer gap is a suspend, in which nobody could exit.
            waited += std::mem::replace(&mut looked, Instant::now())
                .elapsed()
                .min(SWEEP_RECHECK * 20);
            if left.is_empty() || waited > grace + KILL_TIMEOUT {
                return left;
            }
            for pid in left {
                let group = getpgid(Some(Pid::from_raw(pid as i32)))
                    .map_or(0, |group| group.as_raw() as u32);
                let has_signal = signalled.contains(&group);
                if waited
                    >= if has_signal {
                        grace
                    } else {
                        grace.min(STRAY_GRACE)
                    }
                {
                    tree::send(pid as i32, Signal::KILL);
                } else if !has_signal && asked.insert(pid) {
                    tree::send(pid as i32, Signal::TERM);
                    tree::send(pid as i32, Signal::CONT);
                }
            }
            let _ = tokio::time::timeout(SWEEP_RECHECK, reaped).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::signal::{Signal::SIGTERM, raise};
    use nix::sys::wait::{WaitStatus, waitpid};

    #[test]
    fn a_blocking_child_survives_a_signal_that_came_before_its_exec() {
        let term = SigSet::from(SIGTERM);
        term.thread_block().unwrap();
        let mut command = Command::new("true");
        // SAFETY: raising a signal is one system call.
        unsafe { command.pre_exec(|| Ok(raise(SIGTERM)?)) };
        let children = Children::new().unwrap();
        let child = children.spawn_with_blocked_signals(command, term, Signal::KILL, || Ok(()));
        let pid = Pid::from_raw(child.unwrap().pid as i32);
        assert_eq!(waitpid(pid, None), Ok(WaitStatus::Exited(pid, 0)));
    }
}
