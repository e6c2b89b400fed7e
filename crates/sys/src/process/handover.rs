//! Lets a process that another program starts on this host do this process's work.
//!
//! The successor gets this process's standard streams, directory, limits and CPUs. This process
//! stays as its parent in all but name: it passes signals on, and exits with its status.

use super::{Parent, descriptors, limits, signals};
use crate::Ignore;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, fchdir, setsid};
use rankrun_model::{Signal, SoftLimit, exit_code};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// For the starting program to report the successor's end, before this process exits.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const THIS_PROCESS: Pid = Pid::from_raw(0);

#[derive(Serialize, Deserialize)]
struct Inheritance<T> {
    work: T,
    limits: Vec<SoftLimit>,
    cpus: Vec<usize>,
}

/// Waits for a successor, which calls [`take_over`] with its name.
pub struct Offer {
    name: String,
    listener: UnixListener,
}

impl Offer {
    pub fn new() -> io::Result<Self> {
        let name = format!("rankrun-{:016x}", crate::random_number()?);
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { name, listener })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    fn accept(self, starter: &mut Child) -> io::Result<UnixStream> {
        let began = Instant::now();
        while began.elapsed() < START_TIMEOUT {
            if let Ok((link, _)) = self.listener.accept() {
                let peer = getsockopt(&link, PeerCredentials)?;
                if peer.uid() != super::user_id() {
                    continue;
                }
                let mounts = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
                if mounts(&peer.pid().to_string()) != mounts("self") {
                    return Err(io::Error::new(
                        io::ErrorKind::Unsupported,
                        "the new process sees other file systems",
                    ));
                }
                return Ok(link);
            } else if let Some(status) = starter.try_wait()? {
                return Err(io::Error::other(status.to_string()));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Runs `starter`, and gives `work` to the successor. It returns only if nothing was handed over.
    /// `ending` are the signals that end the job. The error is `Unsupported` if the successor was refused.
    pub fn hand_over(
        self,
        mut starter: Command,
        work: &impl Serialize,
        ending: &[Signal],
    ) -> io::Result<Infallible> {
        let allowed = sched_getaffinity(THIS_PROCESS)?;
        let is_allowed = |cpu: &usize| allowed.is_set(*cpu) == Ok(true);
        let inheritance = serde_json::to_vec(&Inheritance {
            work,
            limits: limits::current(),
            cpus: (0..CpuSet::count()).filter(is_allowed).collect(),
        })?;
        let mut as_path = File::options();
        let directory = as_path.read(true).custom_flags(libc::O_PATH).open(".")?;
        // SAFETY: setsid is one system call. It keeps signals for our process group from the starter.
        unsafe { starter.pre_exec(|| Ok(setsid().map(drop)?)) };
        super::log_command(&starter);
        let mut starter = starter.stdin(Stdio::null()).spawn()?;
        let mut link = self.accept(&mut starter).inspect_err(|_| {
            if let Ok(None) = starter.try_wait() {
                super::send(starter.id() as i32, Signal::TERM);
            }
        })?;
        let watched = signals::block(ending)?;
        let signal_fd = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let files = [
            stdin.as_fd(),
            stdout.as_fd(),
            stderr.as_fd(),
            directory.as_fd(),
        ];
        descriptors::send(&link, &files)?;
        link.write_all(&inheritance)?;
        let code = relay_signals(&signal_fd, &link).unwrap_or_else(|error| {
            let text = format!("rankrun: error: its step ended without a result: {error}\n");
            io::stderr()
                .write_all(text.as_bytes())
                .ignore("printing an error");
            exit_code::LAUNCH
        });
        let ended = Instant::now();
        while matches!(starter.try_wait(), Ok(None)) && ended.elapsed() < EXIT_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
        }
        std::process::exit(code.into())
    }
}

/// Passes signals to the successor until it sends its exit status.
fn relay_signals(signal_fd: &SignalFd, mut link: &UnixStream) -> io::Result<u8> {
    loop {
        let mut sources =
            [link.as_fd(), signal_fd.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if poll(&mut sources, PollTimeout::NONE)
            .ignore("waiting for the step")
            .is_none()
        {
            continue;
        }
        if sources[0].any() == Some(true) {
            let mut code = [0];
            return link.read_exact(&mut code).map(|()| code[0]);
        }
        if let Some(info) = signal_fd.read_signal()?
            && Signal(info.ssi_signo as i32) != Signal::CHLD
        {
            let written = link.write_all(&[signals::Received::from(info).to_byte()]);
            written.ignore("passing a signal to the step");
        }
    }
}

/// Takes the place of the process that made the [`Offer`] of this name.
pub fn take_over<T: DeserializeOwned>(name: &str) -> io::Result<(T, Parent)> {
    let link = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if getsockopt(&link, PeerCredentials)?.uid() != super::user_id() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let files: [OwnedFd; 4] = descriptors::receive(&link)?
        .try_into()
        .map_err(|_| io::Error::from(io::ErrorKind::UnexpectedEof))?;
    let [stdin, stdout, stderr, directory] = files;
    dup2_stdin(stdin)?;
    dup2_stdout(stdout)?;
    dup2_stderr(stderr)?;
    fchdir(directory)?;
    // It is read without a buffer, since signals follow on the same socket.
    let mut reader = serde_json::Deserializer::from_reader(&link);
    let Inheritance { work, limits, cpus } = Inheritance::deserialize(&mut reader)?;
    limits::setter(&limits)().ignore("taking over the limits");
    let mut allowed = CpuSet::new();
    cpus.into_iter().try_for_each(|cpu| allowed.set(cpu))?;
    sched_setaffinity(THIS_PROCESS, &allowed).ignore("taking over the CPUs");
    let parent = Parent {
        link,
        ranks_have_own_step: false,
    };
    Ok((work, parent))
}
