//! The guard: passes signals to the worker, and cleans up if the worker is killed.

use super::Parent;
use super::children::KILL_TIMEOUT;
use super::{TempDir, signals, tree};
use crate::Ignore;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{ForkResult, fork, setsid};
use rankrun_model::{ExitStatus, Signal};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// It parts the worker's note from its message to the next worker.
pub const START_OVER: char = '\0';

/// Returns in the worker, with its end of a socket that closes when the guard dies, and with the
/// message of the worker before it.
pub fn split(
    watched: &SigSet,
    temp_dir: &TempDir,
    parent: Option<&Parent>,
    on_worker_killed: impl FnOnce(&str, ExitStatus) -> u8,
) -> io::Result<(UnixStream, Option<String>)> {
    // A shell that execs us may leave us its children, such as the `tee` of `> >(tee log)`.
    let inherited = tree::own_children(&[]);

    let signal_fd = SignalFd::with_flags(watched, SfdFlags::SFD_CLOEXEC)?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut message = None;
    let (status, note) = loop {
        let (guard_end, worker_end) = UnixStream::pair()?;
        guard_end.set_nonblocking(true)?;
        // SAFETY: the process has one thread, so the child may go on as any program does.
        let worker = match unsafe { fork() }? {
            ForkResult::Parent { child } => child.as_raw() as u32,
            ForkResult::Child => {
                setsid()?;
                nix::sys::prctl::set_child_subreaper(true)?;
                return Ok((worker_end, message));
            }
        };
        drop(worker_end);
        let status = relay_signals(&signal_fd, &guard_end, worker);
        kill_all(&inherited);
        temp_dir.remove();
        let mut note = String::new();
        let _ = (&guard_end).read_to_string(&mut note);
        match note.split_once(START_OVER) {
            Some((_, text)) => message = Some(text.to_owned()),
            None => break (status, note),
        }
    };
    let code = match status {
        ExitStatus::Code(code) => code,
        killed => on_worker_killed(&note, killed),
    };
    if let Some(parent) = parent {
        let written = (&parent.link).write_all(&[code]);
        written.ignore("telling the batch script the exit status");
    }
    std::process::exit(code.into())
}

fn relay_signals(signal_fd: &SignalFd, mut to_worker: &UnixStream, worker: u32) -> ExitStatus {
    loop {
        let Ok(Some(info)) = signal_fd.read_signal() else {
            continue;
        };
        if Signal(info.ssi_signo as i32) != Signal::CHLD {
            let written = to_worker.write(&[signals::Received::from(info).to_byte()]);
            written.ignore("passing a signal to the worker");
        } else if let Some((_, status)) =
            std::iter::from_fn(tree::reap).find(|(pid, _)| *pid == worker)
        {
            return status;
        }
    }
}

/// Each child that dies hands us its own, until there are none.
fn kill_all(spared: &[u32]) {
    let began = Instant::now();
    loop {
        while tree::reap().is_some() {}
        let left = tree::own_children(spared);
        if left.is_empty() || began.elapsed() > KILL_TIMEOUT {
            return;
        }
        left.iter()
            .for_each(|pid| tree::send(*pid as i32, Signal::KILL));
        std::thread::sleep(Duration::from_millis(2));
    }
}
