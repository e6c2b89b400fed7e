//! The log as a sink.

use crate::{Chunk, Sink, Stream};
use rankrun_rundir::{Dropped, LogWriter};
use rankrun_sys::files::stall_timeout;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub struct Log {
    pub writer: LogWriter,
    pub dropped: Option<Dropped>,
    /// Set once it drops output.
    pub is_lossy: Arc<AtomicBool>,
}

impl Sink for Log {
    fn begin(&mut self, stream: &Stream) -> io::Result<()> {
        self.writer.begin(stream.id)
    }

    fn write(&mut self, stream: &Stream, chunk: &Chunk) -> io::Result<()> {
        if let Some(mut dropped) =
            self.writer
                .write(stream.id, chunk.offset, chunk.time, &chunk.bytes)?
        {
            self.is_lossy.store(true, Ordering::Relaxed);
            dropped.bytes += self.dropped.take().map_or(0, |earlier| earlier.bytes);
            self.dropped = Some(dropped);
        }
        Ok(())
    }

    fn end(&mut self, stream: &Stream) {
        self.writer.end(stream.id);
    }

    fn stall(&self) -> Duration {
        stall_timeout()
    }

    fn take_dropped(&mut self) -> Option<(u64, String)> {
        self.dropped
            .take()
            .map(|dropped| (dropped.bytes, dropped.reason.into()))
    }
}
