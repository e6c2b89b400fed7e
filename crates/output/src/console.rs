//! rankrun's stdout or stderr as a sink.

use rankrun_model::Channel;

use crate::folding::Folding;
use crate::lines::Lines;
use crate::queue::STALL;
use crate::{Chunk, Sink, Stream};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Small chunks are gathered up to this size while more are queued.
const BATCH: usize = 32 << 10;
/// A person may be paging through a terminal or a pipe, which must not set the pace of the ranks.
const READER_STALL: Duration = Duration::from_millis(250);

pub struct Console {
    file: File,
    /// The roles of a job each have a console on the same file, and must not write into each other's lines.
    turn: &'static Mutex<()>,
    lines: Lines,
    folding: Folding,
    dropped: Option<(u64, String)>,
}

impl Console {
    pub fn new(file: File, channel: Channel) -> Self {
        static TURNS: [Mutex<()>; 2] = [const { Mutex::new(()) }; 2];
        Self {
            turn: &TURNS[channel as usize],
            lines: Lines::new(file.is_terminal()),
            file,
            folding: Folding::new(),
            dropped: None,
        }
    }

    fn release_folded(&mut self, all: bool) {
        self.folding.release(all, |line| self.lines.say(line));
    }

    fn flush(&mut self) {
        let (mut rest, _turn) = (&self.lines.out[..], self.turn.lock());
        while !rest.is_empty() {
            match self.file.write(rest) {
                Ok(written) => rest = &rest[written..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // Another program that shares the descriptor has made it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    await_writable(&self.file)
                }
                Err(error) => {
                    self.dropped.get_or_insert((0, error.to_string())).0 += rest.len() as u64;
                    break;
                }
            }
        }
        self.lines.out.clear();
        self.lines.out.shrink_to(8 * BATCH);
    }
}

fn await_writable(file: &File) {
    let mut wanted = libc::pollfd {
        fd: file.as_raw_fd(),
        events: libc::POLLOUT,
        revents: 0,
    };
    // SAFETY: the pointer is to one valid pollfd, and the count says one.
    unsafe { libc::poll(&raw mut wanted, 1, -1) };
}

impl Sink for Console {
    fn begin(&mut self, stream: &Stream) -> io::Result<()> {
        if stream.route.folds {
            self.folding.begin(stream.id);
        }
        Ok(())
    }

    fn write(&mut self, stream: &Stream, chunk: &Chunk) -> io::Result<()> {
        if stream.route.folds {
            self.folding.write(stream.id, &chunk.bytes);
            self.release_folded(false);
        } else {
            let prefix = stream.route.console.as_deref().unwrap_or_default();
            self.lines
                .write(Instant::now(), stream.id, prefix, &chunk.bytes);
        }
        if self.lines.out.len() >= BATCH {
            self.flush();
        }
        Ok(())
    }

    fn end(&mut self, stream: &Stream) {
        self.lines.end(stream.id);
        let was_last = self.folding.end(stream.id);
        self.release_folded(was_last);
    }

    fn say(&mut self, text: &str) {
        self.release_folded(true);
        self.lines.say(text);
    }

    fn idle(&mut self) -> Option<Duration> {
        // What arrived during a slow write may complete a held line, so that write comes last.
        let again = self.lines.release_overdue(Instant::now());
        self.release_folded(false);
        let for_folding = self.folding.look_after_unfinished();
        self.flush();
        again.into_iter().chain(for_folding).min()
    }

    fn stall(&self) -> Duration {
        match self.file.metadata() {
            Ok(metadata) if metadata.is_file() => STALL,
            _ => READER_STALL,
        }
    }

    fn take_dropped(&mut self) -> Option<(u64, String)> {
        self.dropped.take()
    }
}
