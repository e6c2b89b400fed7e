//! Tells the coordinator while a rank waits at a breakpoint.
//!
//! The rank holds a connection open for that long, so even its death ends the wait.

use crate::context::Context;
use rankrun_control::wire::ToCoordinator;
use rankrun_model::{Attempt, Rank};
use rankrun_sys::Ignore;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::task::{AbortHandle, spawn_local};

/// A breakpoint that was forgotten must not hold the nodes until the time limit.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);
const LONGEST_PLACE: u64 = 512;

/// `folder` is where the rank's Python process answers.
pub fn listen(
    context: &Rc<Context>,
    attempt: Attempt,
    rank: Rank,
    folder: &Path,
) -> io::Result<AbortHandle> {
    let (listener, context) = (
        rankrun_sys::files::with_short_path(folder, "breakpoints", |path| {
            UnixListener::bind(path)
        })?,
        Rc::clone(context),
    );
    let timeout = context
        .config
        .group
        .restart
        .breakpoint_timeout
        .unwrap_or(DEFAULT_TIMEOUT);
    let serve = async move {
        while let Ok((connection, _)) = listener.accept().await {
            let (mut connection, mut place) = (BufReader::new(connection), Vec::new());
            (&mut connection)
                .take(LONGEST_PLACE)
                .read_until(b'\n', &mut place)
                .await
                .ignore("reading a breakpoint's place");
            context.send(ToCoordinator::Breakpoint {
                attempt,
                rank,
                place: Some(rankrun_text::visible(&place)),
            });
            connection
                .write_all(format!("{}\n", timeout.as_secs_f64()).as_bytes())
                .await
                .ignore("answering a rank at a breakpoint");
            tokio::io::copy(&mut connection, &mut tokio::io::sink())
                .await
                .ignore("waiting for a rank to go on");
            context.send(ToCoordinator::Breakpoint {
                attempt,
                rank,
                place: None,
            });
        }
    };
    Ok(spawn_local(serve).abort_handle())
}
