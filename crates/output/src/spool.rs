//! An agent's local copy of its output, from which the other destinations catch up.

use crate::queue::SinkQueue;
use crate::{Chunk, Sink, Stream};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use rankrun_model::StreamId;
use rankrun_rundir::Logs;
use rankrun_sys::Ignore;
use rankrun_sys::files::{is_nearly_full, stall_timeout};
use std::collections::{HashMap, VecDeque};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

const SEGMENT: u64 = 1 << 20;
/// Past this, where space is scarce, the oldest output is removed even if a destination still lacks it.
const CAP: u64 = 1 << 30;
const PRUNE_EVERY: Duration = Duration::from_secs(1);

/// The destinations that read from a spool.
pub type Readers = Arc<Mutex<Vec<Arc<SinkQueue>>>>;

/// It holds only what a destination still lacks, and the latest output.
pub struct Spool {
    logs: Logs,
    readers: Readers,
    open: HashMap<StreamId, (File, Range<u64>)>,
    /// Finished segments, the oldest first.
    closed: VecDeque<(StreamId, Range<u64>)>,
    closed_bytes: u64,
}

/// A spool in memory takes that from the ranks.
fn is_scarce(folder: &Path) -> bool {
    is_nearly_full(folder)
        || statfs(folder).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
}

impl Spool {
    pub fn new(logs: Logs, readers: Readers) -> Self {
        Self {
            logs,
            readers,
            open: HashMap::new(),
            closed: VecDeque::new(),
            closed_bytes: 0,
        }
    }

    fn close(&mut self, id: StreamId) {
        if let Some((_, range)) = self.open.remove(&id) {
            self.closed_bytes += range.end - range.start;
            self.closed.push_back((id, range));
        }
        self.prune();
    }

    fn prune(&mut self) {
        let readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some((id, range)) = self.closed.pop_front_if(|(id, range)| {
            let is_needed = || {
                readers
                    .iter()
                    .any(|reader| reader.may_lack(*id, range.end, SEGMENT))
            };
            self.closed_bytes > CAP && is_scarce(self.logs.path())
                || self.closed_bytes > SEGMENT && !is_needed()
        }) {
            self.closed_bytes -= range.end - range.start;
            fs::remove_file(self.logs.segment_path(id, range.start))
                .ignore("removing shipped output");
        }
    }
}

impl Sink for Spool {
    fn write(&mut self, stream: &Stream, chunk: &Chunk) -> io::Result<()> {
        let is_full = |(_, range): &(File, Range<u64>)| {
            range.end != chunk.offset || range.end - range.start >= SEGMENT
        };
        if self.open.get(&stream.id).is_none_or(is_full) {
            self.close(stream.id);
            let path = self.logs.segment_path(stream.id, chunk.offset);
            // A cleaner may have removed the private directory above.
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path.parent().unwrap_or(&path))?;
            self.open
                .insert(stream.id, (File::create(path)?, chunk.offset..chunk.offset));
        }
        if let Some((file, range)) = self.open.get_mut(&stream.id) {
            file.write_all(&chunk.bytes)?;
            range.end += chunk.bytes.len() as u64;
        }
        Ok(())
    }

    fn end(&mut self, stream: &Stream) {
        self.close(stream.id);
    }

    /// A destination may catch up long after the last output.
    fn idle(&mut self) -> Option<Duration> {
        self.prune();
        (self.closed_bytes > SEGMENT).then_some(PRUNE_EVERY)
    }

    fn stall(&self) -> Duration {
        stall_timeout()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::Item;
    use rankrun_model::{Attempt, Channel, Rank};
    use std::sync::mpsc::{SyncSender, sync_channel};

    /// It takes a chunk, or a stream's end, only when the test receives.
    struct Slow(SyncSender<()>);

    impl Sink for Slow {
        fn write(&mut self, _: &Stream, _: &Chunk) -> io::Result<()> {
            self.0.send(()).map_err(io::Error::other)
        }

        fn end(&mut self, _: &Stream) {
            self.0.send(()).unwrap();
        }
    }

    #[test]
    fn output_is_freed_when_a_destination_catches_up_after_the_last_write() {
        let folder = tempfile::tempdir().unwrap();
        let (logs, (sender, taken)) = (Logs::under(folder.path()), sync_channel(0));
        let reader = SinkQueue::start("slow", None, Slow(sender), drop).unwrap();
        let mut spool = Spool::new(logs.clone(), Arc::new(vec![Arc::clone(&reader)].into()));
        let stream = Arc::new(Stream {
            id: StreamId {
                attempt: Attempt(0),
                rank: Rank(0),
                channel: Channel::Stdout,
            },
            route: Default::default(),
            logged: Default::default(),
        });
        for part in 0..4 {
            let chunk = Chunk {
                offset: part * SEGMENT,
                time: 0,
                bytes: vec![0; SEGMENT as usize].into(),
            };
            reader.push(Item::Data(Arc::clone(&stream), chunk.clone()));
            spool.write(&stream, &chunk).unwrap();
        }
        reader.push(Item::End(Arc::clone(&stream)));
        let first = logs.segment_path(stream.id, 0);
        assert_eq!((spool.idle(), first.exists()), (Some(PRUNE_EVERY), true));
        assert_eq!(taken.iter().take(5).count(), 5);
        assert_eq!((spool.idle(), first.exists()), (None, false));
    }
}
