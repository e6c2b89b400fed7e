//! One destination: its queue, its thread and its account of what was lost.

use rankrun_model::{Loss, Route, StreamId};
use rankrun_rundir::Logs;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::Notify;

const QUEUE_BYTES: usize = 4 << 20;
/// What a chunk costs in the queue beside its bytes.
const OVERHEAD: usize = 96;
const CATCH_UP_BYTES: u64 = 64 << 10;
/// A destination that can catch up from the log holds ranks back only while it has advanced within this.
pub(crate) const STALL: Duration = Duration::from_secs(5);

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Stream {
    pub id: StreamId,
    pub route: Route,
    /// The offset up to which the log has written or dropped this stream.
    pub(crate) logged: AtomicU64,
}

#[derive(Clone)]
pub struct Chunk {
    pub offset: u64,
    /// Microseconds since 1970.
    pub time: i64,
    pub bytes: Arc<[u8]>,
}

/// A destination. Its methods may block for any time.
pub trait Sink: Send + 'static {
    fn begin(&mut self, _stream: &Stream) -> io::Result<()> {
        Ok(())
    }

    /// A gap in the offsets means that bytes were lost before they got here.
    fn write(&mut self, stream: &Stream, chunk: &Chunk) -> io::Result<()>;

    fn end(&mut self, stream: &Stream);

    fn say(&mut self, _text: &str) {}

    /// The queue is empty. Gives the time after which it wants to be called again.
    fn idle(&mut self) -> Option<Duration> {
        None
    }

    /// Ranks that have to wait for it do so only while it has advanced within this.
    fn stall(&self) -> Duration {
        STALL
    }

    /// Bytes that it took without an error and later dropped, and why.
    fn take_dropped(&mut self) -> Option<(u64, String)> {
        None
    }
}

pub(crate) enum Item {
    Begin(Arc<Stream>),
    Data(Arc<Stream>, Chunk),
    /// Stands in the queue for a stream's entry in `behind`.
    CatchUp(Arc<Stream>),
    End(Arc<Stream>),
    Say(String),
}

struct QueueState {
    items: VecDeque<Item>,
    bytes: usize,
    /// What did not fit into the queue, and when it began to arrive.
    behind: HashMap<StreamId, (Range<u64>, i64)>,
    /// Bytes accepted and not yet delivered or counted as lost.
    owed: u64,
    working: bool,
    sleeping: bool,
    advanced: Instant,
    losses: BTreeMap<String, u64>,
}

pub(crate) struct SinkQueue {
    name: String,
    /// Where to catch up from. The log itself has nowhere.
    log: Option<Logs>,
    stall: Duration,
    state: Mutex<QueueState>,
    filled: Condvar,
    drained: Notify,
}

impl SinkQueue {
    /// `warn` is called on the outlet's thread at its first failure.
    pub fn start(
        name: &str,
        log: Option<Logs>,
        sink: impl Sink,
        warn: impl FnOnce(String) + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let state = QueueState {
            items: VecDeque::new(),
            bytes: 0,
            behind: HashMap::new(),
            owed: 0,
            working: false,
            sleeping: false,
            advanced: Instant::now(),
            losses: BTreeMap::new(),
        };
        let queue = Arc::new(Self {
            name: name.into(),
            log,
            stall: sink.stall(),
            state: Mutex::new(state),
            filled: Condvar::new(),
            drained: Notify::new(),
        });
        let shared = Arc::clone(&queue);
        std::thread::Builder::new()
            .name("output".into())
            .spawn(move || shared.serve(sink, warn))?;
        Ok(queue)
    }

    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, item: Item) {
        let mut state = self.lock();
        if !state.working {
            (state.working, state.advanced) = (true, Instant::now());
        }
        if let Item::Data(stream, chunk) = &item {
            let end = chunk.offset + chunk.bytes.len() as u64;
            if let Some((range, _)) = state.behind.get_mut(&stream.id) {
                let added = end - std::mem::replace(&mut range.end, end);
                state.owed += added;
                return;
            }
            state.owed += chunk.bytes.len() as u64;
            // Twice the mark at which producers wait, so that their last chunks still fit.
            if state.bytes >= 2 * QUEUE_BYTES {
                state
                    .behind
                    .insert(stream.id, (chunk.offset..end, chunk.time));
                return state.items.push_back(Item::CatchUp(Arc::clone(stream)));
            }
            state.bytes += chunk.bytes.len() + OVERHEAD;
        }
        state.items.push_back(item);
        if std::mem::take(&mut state.sleeping) {
            self.filled.notify_one();
        }
    }

    /// Waits while `must_wait` holds and the sink has advanced within `stall`. False on a stall.
    async fn wait(&self, stall: Duration, must_wait: impl Fn(&QueueState) -> bool) -> bool {
        loop {
            let drained = self.drained.notified();
            let timeout = {
                let state = self.lock();
                if !must_wait(&state) {
                    return true;
                }
                stall.saturating_sub(state.advanced.elapsed())
            };
            if timeout.is_zero() {
                return false;
            }
            let (timeout, began) = (timeout.min(LOOK_EVERY), Instant::now());
            let _ = tokio::time::timeout(timeout, drained).await;
            if began.elapsed() > timeout + LOOK_EVERY {
                // This process was suspended, and the destination's thread with it.
                self.lock().advanced = Instant::now();
            }
        }
    }

    pub async fn room(&self) {
        self.wait(self.stall, |state| state.bytes >= QUEUE_BYTES)
            .await;
    }

    /// Waits until all is delivered. After a stall, what is left counts as lost.
    pub async fn flush(&self, stall: Duration) {
        if !self.wait(stall, |state| state.working).await {
            let mut state = self.lock();
            let owed = std::mem::take(&mut state.owed);
            *state
                .losses
                .entry("it had stopped taking any".into())
                .or_default() += owed;
            state.items.retain(|item| matches!(item, Item::Say(_)));
            state.behind.clear();
            state.bytes = 0;
        }
    }

    /// Whether it has more than `backlog` bytes to deliver, or has yet to read a stream up to `end` from the log.
    pub fn may_lack(&self, stream: StreamId, end: u64, backlog: u64) -> bool {
        let state = self.lock();
        state.owed > backlog
            || state
                .behind
                .get(&stream)
                .is_some_and(|(range, _)| range.start < end)
    }

    pub fn take_losses(&self) -> Vec<Loss> {
        let losses = std::mem::take(&mut self.lock().losses)
            .into_iter()
            .filter(|(_, bytes)| *bytes > 0);
        losses
            .map(|(reason, bytes)| Loss {
                destination: self.name.clone(),
                bytes,
                reason,
            })
            .collect()
    }

    fn next_item(&self, sink: &mut impl Sink) -> Item {
        let mut state = self.lock();
        loop {
            if let Some(item) = state.items.pop_front() {
                return item;
            }
            drop(state);
            let again = sink.idle();
            state = self.lock();
            if let Some((bytes, reason)) = sink.take_dropped() {
                *state.losses.entry(reason).or_default() += bytes;
            }
            if state.items.is_empty() {
                (state.working, state.sleeping) = (false, true);
                self.drained.notify_waiters();
                state = match again {
                    Some(span) => {
                        self.filled
                            .wait_timeout(state, span)
                            .unwrap_or_else(PoisonError::into_inner)
                            .0
                    }
                    None => self
                        .filled
                        .wait(state)
                        .unwrap_or_else(PoisonError::into_inner),
                };
            }
        }
    }

    fn serve(&self, mut sink: impl Sink, warn: impl FnOnce(String)) {
        let mut warn = Some(warn);
        loop {
            let item = self.next_item(&mut sink);
            let (settled, failure) = match &item {
                Item::Begin(stream) => (0, sink.begin(stream).err().map(|error| error.to_string())),
                Item::Data(stream, chunk) => (
                    chunk.bytes.len() as u64,
                    sink.write(stream, chunk)
                        .err()
                        .map(|error| error.to_string()),
                ),
                Item::CatchUp(stream) => self.catch_up(stream, &mut sink),
                Item::End(stream) => {
                    if self.lock().behind.contains_key(&stream.id) {
                        self.push(Item::End(Arc::clone(stream)));
                    } else {
                        sink.end(stream);
                    }
                    (0, None)
                }
                Item::Say(text) => {
                    sink.say(text);
                    (0, None)
                }
            };
            let mut state = self.lock();
            state.advanced = Instant::now();
            state.owed = state.owed.saturating_sub(settled);
            if let Item::Data(stream, chunk) = &item {
                let was_full = state.bytes >= QUEUE_BYTES / 2;
                state.bytes = state.bytes.saturating_sub(chunk.bytes.len() + OVERHEAD);
                if was_full && state.bytes < QUEUE_BYTES / 2 {
                    self.drained.notify_waiters();
                }
                self.mark_logged(stream, chunk.offset + settled);
            }
            if let Some(reason) = failure {
                *state.losses.entry(reason.clone()).or_default() += settled;
                drop(state);
                if let Some(warn) = warn.take() {
                    warn(format!(
                        "warning: output is being dropped from {}: {reason}. The job goes on.",
                        self.name
                    ));
                }
            }
        }
    }

    fn mark_logged(&self, stream: &Stream, offset: u64) {
        if self.log.is_none() {
            stream.logged.store(offset, Ordering::Release);
        }
    }

    /// Delivers the next part of what overflowed. Gives its length, and why it was lost if it was.
    fn catch_up(&self, stream: &Arc<Stream>, sink: &mut impl Sink) -> (u64, Option<String>) {
        let Some((range, time)) = self.lock().behind.get(&stream.id).cloned() else {
            return (0, None);
        };
        let (len, failure) = match self.log.as_ref().map(|log| read_back(log, stream, &range)) {
            Some(Ok(bytes)) => {
                let chunk = Chunk {
                    offset: range.start,
                    time,
                    bytes: bytes.into(),
                };
                (
                    chunk.bytes.len() as u64,
                    sink.write(stream, &chunk)
                        .err()
                        .map(|error| error.to_string()),
                )
            }
            Some(Err(missing)) => (
                missing,
                Some("it fell behind, and the log did not have them".into()),
            ),
            None => (
                range.end - range.start,
                Some("it had stopped taking any".into()),
            ),
        };
        self.mark_logged(stream, range.start + len);
        let mut state = self.lock();
        match state.behind.get_mut(&stream.id) {
            Some((rest, _)) if rest.start + len < rest.end => {
                rest.start += len;
                state.items.push_back(Item::CatchUp(Arc::clone(stream)));
            }
            _ => drop(state.behind.remove(&stream.id)),
        }
        (len, failure)
    }
}

/// The first bytes of `range` from the log, or how many of them it lacks.
fn read_back(log: &Logs, stream: &Stream, range: &Range<u64>) -> Result<Vec<u8>, u64> {
    let asked = Instant::now();
    while stream.logged.load(Ordering::Acquire) <= range.start && asked.elapsed() < STALL {
        std::thread::sleep(Duration::from_millis(2));
    }
    let end = Some(stream.logged.load(Ordering::Acquire))
        .filter(|end| *end > range.start)
        .unwrap_or(range.end)
        .min(range.end);
    let wanted = end - range.start;
    match log.segment_from(stream.id, range.start) {
        Some(segment) if segment.start <= range.start => segment
            .read(range.start, wanted.min(CATCH_UP_BYTES))
            .map_err(|_| wanted),
        Some(segment) => Err(wanted.min(segment.start - range.start)),
        None => Err(wanted),
    }
}
