//! The one place to which a process hands output.

use crate::console::Console;
use crate::files::Files;
use crate::log::Log;
use crate::queue::{Item, SinkQueue};
use crate::spool::{Readers, Spool};
use crate::{Chunk, Sink, Stream};
use rankrun_model::{Channel, Loss, Route, StreamId};
use rankrun_rundir::{LogWriter, Logs, Retention};
use rankrun_sys::files::stall_timeout;
use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

/// At the end, a console that has taken nothing for this long is left behind.
const CONSOLE_STALL: Duration = Duration::from_secs(10);

pub struct Hub {
    /// stdout and stderr, which are one outlet where they are one file.
    consoles: [Arc<SinkQueue>; 2],
    logs: Logs,
    log: Arc<SinkQueue>,
    /// The log fails or drops output, so the other destinations cannot count on catching up from it.
    log_is_lossy: Arc<AtomicBool>,
    /// Only where the log is a spool.
    spool_readers: Option<Readers>,
    files: OnceCell<Option<Arc<SinkQueue>>>,
    shipper: Option<Arc<SinkQueue>>,
    shows_ranks: bool,
}

/// One stream's way in. Dropping it ends the stream.
pub struct Source {
    stream: Arc<Stream>,
    outlets: Vec<Arc<SinkQueue>>,
    offset: u64,
}

fn say(console: &SinkQueue, text: &str) {
    console.push(Item::Say(format!("rankrun: {text}")));
}

fn warner(console: &Arc<SinkQueue>) -> impl FnOnce(String) + Send + use<> {
    let console = Arc::clone(console);
    move |text| say(&console, &text)
}

fn open_consoles(logs: &Logs, is_detached: bool) -> io::Result<[Arc<SinkQueue>; 2]> {
    let [out, err] = [io::stdout().as_fd(), io::stderr().as_fd()]
        .map(|fd| fd.try_clone_to_owned().map(File::from));
    // A detached job's stdout is /dev/null, and its stderr is for errors at the start.
    let (out, err) = if is_detached {
        out.and_then(|out| Ok((out.try_clone()?, out)))?
    } else {
        (out?, err?)
    };
    let identity = |file: &File| {
        file.metadata()
            .map(|metadata| (metadata.dev(), metadata.ino()))
            .ok()
    };
    let start = |name, file, channel| {
        SinkQueue::start(name, Some(logs.clone()), Console::new(file, channel), drop)
    };
    if identity(&out) == identity(&err) {
        let both = start("the console", err, Channel::Stderr)?;
        return Ok([Arc::clone(&both), both]);
    }
    Ok([
        start("stdout", out, Channel::Stdout)?,
        start("stderr", err, Channel::Stderr)?,
    ])
}

impl Hub {
    /// For a coordinator, whose log is the run directory's.
    pub fn for_run(logs: Logs, retention: Retention, is_detached: bool) -> io::Result<Rc<Self>> {
        // A destination that fell behind before the cap was reached would lose what follows it.
        let is_lossy = Arc::new(AtomicBool::new(matches!(retention, Retention::DropPast(_))));
        let log = Log {
            writer: LogWriter::new(logs.clone(), retention),
            dropped: None,
            is_lossy: Arc::clone(&is_lossy),
        };
        Ok(Rc::new(Self::new(logs, log, is_lossy, None, is_detached)?))
    }

    /// For an agent elsewhere, which logs to a spool and ships to its coordinator.
    pub fn for_agent(spool: Logs, shipper: impl Sink, shows_ranks: bool) -> io::Result<Rc<Self>> {
        let readers = Readers::default();
        let hub = Self::new(
            spool.clone(),
            Spool::new(spool.clone(), Arc::clone(&readers)),
            Arc::default(),
            Some(readers),
            false,
        )?;
        let shipper = SinkQueue::start("the run directory", Some(spool), shipper, drop)?;
        for queue in hub.consoles.iter().chain([&shipper]) {
            hub.add_reader(queue);
        }
        Ok(Rc::new(Self {
            shipper: Some(shipper),
            shows_ranks,
            ..hub
        }))
    }

    fn add_reader(&self, queue: &Arc<SinkQueue>) {
        if let Some(Ok(mut readers)) = self.spool_readers.as_ref().map(|readers| readers.lock()) {
            readers.push(Arc::clone(queue));
        }
    }

    fn new(
        logs: Logs,
        log: impl Sink,
        log_is_lossy: Arc<AtomicBool>,
        spool_readers: Option<Readers>,
        is_detached: bool,
    ) -> io::Result<Self> {
        let (consoles, is_spool) = (open_consoles(&logs, is_detached)?, spool_readers.is_some());
        let (is_lossy, warn) = (Arc::clone(&log_is_lossy), warner(&consoles[1]));
        let on_failure = move |text| {
            is_lossy.store(true, Ordering::Relaxed);
            if !is_spool {
                warn(text);
            }
        };
        let log = SinkQueue::start("the run directory", None, log, on_failure)?;
        Ok(Self {
            consoles,
            logs,
            log,
            log_is_lossy,
            spool_readers,
            files: OnceCell::new(),
            shipper: None,
            shows_ranks: true,
        })
    }

    pub fn open(&self, id: StreamId, route: Route) -> Source {
        let mut outlets = Vec::from_iter(self.shipper.clone());
        if route.console.is_some() && self.shows_ranks {
            outlets.push(Arc::clone(&self.consoles[id.channel as usize]));
        }
        if route
            .files
            .iter()
            .any(|file| self.shipper.is_none() || !file.by_coordinator)
        {
            let start = || {
                SinkQueue::start(
                    "the job's log files",
                    Some(self.logs.clone()),
                    Files::new(self.shipper.is_none()),
                    warner(&self.consoles[1]),
                )
            };
            outlets.extend(
                self.files
                    .get_or_init(|| {
                        start()
                            .inspect(|queue| self.add_reader(queue))
                            .inspect_err(|error| {
                                self.say(&format!("warning: cannot write log files: {error}"))
                            })
                            .ok()
                    })
                    .clone(),
            );
        }
        // The log comes last, so that a spool knows by then who has fallen behind.
        outlets.push(Arc::clone(&self.log));
        let stream = Arc::new(Stream {
            id,
            route,
            logged: AtomicU64::new(0),
        });
        outlets
            .iter()
            .for_each(|queue| queue.push(Item::Begin(Arc::clone(&stream))));
        Source {
            stream,
            outlets,
            offset: 0,
        }
    }

    /// Prints `rankrun: ` and the text on stderr.
    pub fn say(&self, text: &str) {
        say(&self.consoles[Channel::Stderr as usize], text);
    }

    /// Prints the text on stderr as it is.
    pub fn print(&self, text: String) {
        self.consoles[Channel::Stderr as usize].push(Item::Say(text));
    }

    /// The back-pressure that ranks feel. It ends if the log stalls for longer than any file system should.
    pub async fn room(&self) {
        if let Some(shipper) = &self.shipper {
            shipper.room().await;
        }
        self.log.room().await;
        if self.log_is_lossy.load(Ordering::Relaxed) {
            for queue in self
                .consoles
                .iter()
                .chain(self.files.get().into_iter().flatten())
            {
                queue.room().await;
            }
        }
    }

    /// As [`Self::flush`], for the consoles alone.
    pub async fn flush_consoles(&self) {
        for queue in &self.consoles {
            queue.flush(CONSOLE_STALL).await;
        }
    }

    /// Waits until all that was handed in is delivered or given up on, and says what was lost.
    pub async fn flush(&self) -> Vec<Loss> {
        self.log.flush(stall_timeout()).await;
        // A spool's losses matter only where they keep another outlet from catching up.
        let mut losses = if self.spool_readers.is_some() {
            Vec::new()
        } else {
            self.log.take_losses()
        };
        let files = self
            .shipper
            .iter()
            .chain(self.files.get().into_iter().flatten());
        let consoles = self.consoles.iter().map(|queue| (queue, CONSOLE_STALL));
        for (queue, stall) in files.map(|queue| (queue, stall_timeout())).chain(consoles) {
            queue.flush(stall).await;
            losses.extend(queue.take_losses());
        }
        losses
    }
}

impl Source {
    pub fn push(&mut self, bytes: &[u8]) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.push_at(self.offset, now.as_micros() as i64, bytes);
    }

    /// For output that another node has shipped. Bytes that came before are ignored.
    pub fn push_at(&mut self, offset: u64, time: i64, bytes: &[u8]) {
        let Some(end) = offset
            .checked_add(bytes.len() as u64)
            .filter(|end| offset >= self.offset && *end > offset)
        else {
            return;
        };
        self.offset = end;
        let chunk = Chunk {
            offset,
            time,
            bytes: bytes.into(),
        };
        for queue in &self.outlets {
            queue.push(Item::Data(Arc::clone(&self.stream), chunk.clone()));
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.outlets
            .iter()
            .for_each(|queue| queue.push(Item::End(Arc::clone(&self.stream))));
    }
}
