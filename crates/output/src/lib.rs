//! Carries ranks' output to the log, the console, other files and the coordinator.
//!
//! Each destination is a [`Sink`] with its own thread and a bounded queue, so none can stall
//! another. The log is the one that counts: ranks wait for it while it advances, and the others
//! catch up from it when their queue has overflowed. Where the log drops output, ranks wait for
//! the others too. What cannot be delivered is counted.

mod console;
pub mod debug_log;
mod files;
pub mod fold;
mod folding;
mod hub;
mod lines;
mod log;
mod queue;
mod spool;

pub use hub::{Hub, Source};
pub use queue::{Chunk, Sink, Stream};
