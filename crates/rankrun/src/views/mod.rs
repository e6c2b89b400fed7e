//! Facts as text for people.

mod curve;
pub mod figures;
pub mod job;
pub mod log_printer;
pub mod outcome;
pub mod plan;
pub mod report;
pub mod roles;
pub mod runs;
pub mod selftest;
pub mod status;
pub mod top;
pub mod topology;

use std::fs::{self, OpenOptions};
use std::io::{self, IsTerminal, Write};
use std::path::Path;

/// A stream whose reader may leave, as `| head` does. That ends no command and changes no exit status.
pub struct MayClose<W>(pub W);

pub fn unless_closed<T>(result: io::Result<T>, instead: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(instead),
        result => result,
    }
}

impl<W: Write> Write for MayClose<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(self.0.flush(), ())
    }
}

pub fn stdout() -> impl Write {
    MayClose(io::stdout().lock())
}

pub fn stderr() -> impl Write {
    MayClose(io::stderr())
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut out = io::BufWriter::with_capacity(1 << 16, stdout());
    serde_json::to_writer(&mut out, value)?;
    writeln!(out).and_then(|()| out.flush())
}

/// Replaces a regular file whole or not at all.
pub fn write_file(path: &Path, content: &[u8], options: &mut OpenOptions) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return fs::write(path, content);
    }
    let written = options
        .create(true)
        .write(true)
        .truncate(true)
        .open(&partial)
        .and_then(|mut file| file.write_all(content))
        .and_then(|()| fs::rename(&partial, path));
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

/// Colours text for a terminal, unless `NO_COLOR` is set.
pub fn paint(text: &str, colour: Colour, destination: &impl IsTerminal) -> String {
    let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    if destination.is_terminal() && !refused {
        format!("\x1b[1;{}m{text}\x1b[0m", colour as u8)
    } else {
        text.into()
    }
}

pub const VIEW: rankrun_coordinator::View = rankrun_coordinator::View {
    banner: outcome::banner,
    closing: outcome::closing,
    held: outcome::held,
    locations: job::locations,
};
