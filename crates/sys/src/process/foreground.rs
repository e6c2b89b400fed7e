//! Runs one child after another, each as if the user had started it.

use super::{signals, tree};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal as Number};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rankrun_model::spec::Stop;
use rankrun_model::{ExitStatus, Signal};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

pub struct Foreground {
    signals: SignalFd,
    interruption: Option<Signal>,
}

impl Foreground {
    /// From now on, signals are passed on and do not end this process. Call it before any thread exists.
    pub fn new() -> io::Result<Self> {
        let signals = SignalFd::with_flags(
            &signals::block(&Stop::ALWAYS)?,
            SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
        )?;
        Ok(Self {
            signals,
            interruption: None,
        })
    }

    fn read_signals(&mut self, child: Option<u32>) -> io::Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            let signal = Signal(info.ssi_signo as i32);
            self.interruption = self
                .interruption
                .or(Stop::ALWAYS.contains(&signal).then_some(signal));
            // The child is in our process group, so it has had what came from the terminal.
            if let Some(child) =
                child.filter(|_| info.ssi_code != libc::SI_KERNEL && signal != Signal::CHLD)
            {
                tree::send(child as i32, signal);
            }
        }
        Ok(())
    }

    /// The first signal that has asked this process to end.
    pub fn interruption(&mut self) -> io::Result<Option<Signal>> {
        self.read_signals(None).map(|()| self.interruption)
    }

    /// The child gets SIGTERM if this process is killed.
    pub fn run(&mut self, mut command: Command) -> io::Result<ExitStatus> {
        let prepare = || {
            Ok(nix::sys::prctl::set_pdeathsig(Number::SIGTERM)
                .and(SigSet::empty().thread_set_mask())?)
        };
        // SAFETY: each of the two is one system call.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        loop {
            self.read_signals(Some(child.id()))?;
            if let Some(status) = child.try_wait()? {
                return Ok(super::exit_status(status));
            }
            let _ = poll(
                &mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)],
                PollTimeout::NONE,
            );
        }
    }
}
