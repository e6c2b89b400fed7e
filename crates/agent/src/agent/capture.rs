//! Reads a rank's stdout and stderr, through pipes or pseudo-terminals.

use super::progress::ProgressReporter;
use crate::probe::Prober;
use crate::terminals::Terminals;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use rankrun_diagnose::{Line, Tail};
use rankrun_model::secrets::Masker;
use rankrun_model::{Attempt, Channel, Rank, RankPlan, StreamId};
use rankrun_output::{Hub, Source};
use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;
use std::time::Instant;
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

const CHUNK: usize = 64 << 10;
/// Reads that empty the largest pipe. More than that means that someone is still writing.
const DRAIN_READS: usize = 32;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]);
}

fn set_size(terminal: &impl AsRawFd, (ws_row, ws_col): (u16, u16)) {
    let size = libc::winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: this request reads one winsize, and the pointer is to one. A pipe refuses it.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) };
}

/// Our end and the rank's. Output is left as written, so the log gets no added `\r`.
fn terminal(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = nix::pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    nix::pty::grantpt(&ours)?;
    nix::pty::unlockpt(&ours)?;
    let theirs = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOCTTY)
        .open(nix::pty::ptsname_r(&ours)?)?;
    let mut settings = tcgetattr(&theirs)?;
    settings.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&theirs, SetArg::TCSANOW, &settings)?;
    set_size(&ours, size);
    Ok((ours.into(), theirs.into()))
}

struct Reader {
    file: AsyncFd<File>,
    channel: Channel,
    /// The reader of stderr has that of stdout.
    stdout: Option<Rc<Reader>>,
    source: RefCell<Source>,
    tail: Rc<RefCell<Tail>>,
    epoch: Instant,
    rank: Rank,
    progress: Rc<ProgressReporter>,
    prober: Option<Rc<Prober>>,
}

impl Reader {
    fn has_unread(&self) -> bool {
        let mut files = [PollFd::new(self.file.get_ref().as_fd(), PollFlags::POLLIN)];
        poll(&mut files, PollTimeout::ZERO) == Ok(1)
    }

    fn add_to_tail(&self, bytes: &[u8]) {
        let (mut tail, now) = (self.tail.borrow_mut(), self.epoch.elapsed());
        tail.push(now, self.channel, bytes);
        if self.stdout.as_deref().is_some_and(Reader::has_unread) {
            tail.stdout_is_behind(now);
        }
    }

    /// Passes on one chunk. `Ok(false)` is the end, which a terminal reports as an error.
    fn read(&self) -> io::Result<bool> {
        BUFFER.with_borrow_mut(|buffer| match self.file.get_ref().read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                if self.channel == Channel::Stdout {
                    self.tail.borrow_mut().stdout_has_caught_up();
                }
                Err(error)
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(true),
            Ok(0) | Err(_) => Ok(false),
            Ok(len) => {
                self.source.borrow_mut().push(&buffer[..len]);
                rankrun_sys::panics::contain(|| {
                    self.add_to_tail(&buffer[..len]);
                    self.progress
                        .handle_output(self.rank, self.channel, &buffer[..len]);
                    if let Some(prober) = &self.prober {
                        prober.handle_output(self.rank, self.channel, &buffer[..len]);
                    }
                });
                Ok(true)
            }
        })
    }

    async fn pump(&self, hub: &Hub) {
        while let Ok(mut ready) = self.file.readable().await {
            hub.room().await;
            match ready.try_io(|_| self.read()) {
                Ok(Ok(true)) => tokio::task::yield_now().await,
                Ok(_) => return,
                Err(_would_block) => {}
            }
        }
    }
}

/// One rank's two streams. Dropping it ends them.
pub struct Capture {
    readers: Vec<(Rc<Reader>, AbortHandle)>,
    tail: Rc<RefCell<Tail>>,
}

impl Capture {
    /// Also gives the rank's stdout and stderr.
    pub fn open(
        hub: &Rc<Hub>,
        attempt: Attempt,
        plan: &RankPlan,
        terminals: Terminals,
        epoch: Instant,
        progress: &Rc<ProgressReporter>,
        prober: Option<&Rc<Prober>>,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        let mut capture = Self {
            readers: Vec::new(),
            tail: Rc::default(),
        };
        let mut open = |channel: Channel| -> io::Result<OwnedFd> {
            let route = plan.route(channel);
            let size = terminals.0[channel as usize].filter(|_| route.terminal);
            let (ours, theirs) = match size.and_then(|size| terminal(size).ok()) {
                Some(ends) => ends,
                None => nix::unistd::pipe2(OFlag::O_CLOEXEC)?,
            };
            fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            let source = RefCell::new(hub.open(
                StreamId {
                    attempt,
                    rank: plan.rank,
                    channel,
                },
                route.clone(),
            ));
            let file = rankrun_sys::process::readable(File::from(ours))?;
            let reader = Rc::new(Reader {
                file,
                channel,
                stdout: capture.readers.first().map(|(stdout, _)| Rc::clone(stdout)),
                source,
                tail: Rc::clone(&capture.tail),
                epoch,
                rank: plan.rank,
                progress: Rc::clone(progress),
                prober: prober.cloned(),
            });
            let (pumped, hub) = (Rc::clone(&reader), Rc::clone(hub));
            let task = tokio::task::spawn_local(async move { pumped.pump(&hub).await });
            capture.readers.push((reader, task.abort_handle()));
            Ok(theirs)
        };
        let ends = [open(Channel::Stdout)?, open(Channel::Stderr)?];
        Ok((capture, ends))
    }

    /// Takes in all that has been written so far, whatever the back-pressure.
    pub fn drain(&self) {
        for (reader, _) in &self.readers {
            (0..DRAIN_READS)
                .take_while(|_| matches!(reader.read(), Ok(true)))
                .count();
        }
    }

    pub fn last_lines(&self, masker: &Masker) -> Vec<Line> {
        self.drain();
        self.tail.borrow().lines(masker)
    }

    pub fn resize(&self, terminals: Terminals) {
        for ((reader, _), size) in self.readers.iter().zip(terminals.0) {
            if let Some(size) = size {
                set_size(&reader.file, size);
            }
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.drain();
        self.readers.iter().for_each(|(_, task)| task.abort());
    }
}
