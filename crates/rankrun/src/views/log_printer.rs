//! Lines of logs as text or JSON.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use rankrun_model::{Attempt, StreamId};
use rankrun_output::fold::Folder;
use rankrun_rundir::Line;
use serde_json::json;
use std::io::{self, Write};
use std::time::Instant;

#[derive(Clone, Copy)]
pub struct Style {
    pub json: bool,
    pub fold: bool,
    pub timestamps: bool,
    /// Lines say whose they are.
    pub prefix: bool,
    pub on_terminal: bool,
}

pub struct Printer<W> {
    out: W,
    style: Style,
    /// The name of the role whose lines these are.
    role: Option<String>,
    zone: TimeZone,
    attempt: Attempt,
    /// By rank.
    hosts: Vec<String>,
    /// The stream whose line has not been ended.
    open: Option<StreamId>,
    folder: Folder,
    /// The latest line's time and when it was read, since its node's clock need not be ours.
    latest: (i64, Instant),
}

fn timestamp(microseconds: i64) -> Timestamp {
    Timestamp::from_microsecond(microseconds).unwrap_or_default()
}

impl<W: Write> Printer<W> {
    pub fn new(out: W, style: Style, role: Option<String>) -> Self {
        Self {
            role,
            out,
            style,
            zone: if style.timestamps {
                TimeZone::system()
            } else {
                TimeZone::UTC
            },
            attempt: Attempt(0),
            hosts: Vec::new(),
            open: None,
            folder: Folder::default(),
            latest: (0, Instant::now()),
        }
    }

    /// Whether bytes pass through as they are.
    pub fn is_raw(&self) -> bool {
        let Style {
            json,
            fold,
            timestamps,
            prefix,
            ..
        } = self.style;
        !(json || fold || timestamps || prefix)
    }

    pub fn begin(
        &mut self,
        attempt: Attempt,
        hosts: Vec<String>,
        announced: bool,
    ) -> io::Result<()> {
        (self.attempt, self.hosts) = (attempt, hosts);
        if announced && !self.style.json {
            self.close_line()?;
            let role = self
                .role
                .as_ref()
                .map(|role| format!("{role}, "))
                .unwrap_or_default();
            writeln!(self.out, "==> {role}attempt {attempt} <==")?;
        }
        Ok(())
    }

    fn print_json(&mut self, mut line: serde_json::Value) -> io::Result<()> {
        if let Some(role) = &self.role {
            line["role"] = role.as_str().into();
        }
        writeln!(self.out, "{line}")
    }

    fn close_line(&mut self) -> io::Result<()> {
        self.open.take().map_or(Ok(()), |_| writeln!(self.out))
    }

    fn print_time(&mut self, time: i64) -> io::Result<()> {
        if self.style.timestamps {
            write!(
                self.out,
                "{} ",
                self.zone.to_datetime(timestamp(time)).strftime("%F %T%.3f")
            )
        } else {
            Ok(())
        }
    }

    pub fn note_gap(&mut self, line: &Line) -> io::Result<()> {
        if line.dropped == 0 {
            return Ok(());
        }
        self.out.flush()?;
        let (bytes, StreamId { rank, channel, .. }) = (line.dropped, line.stream);
        writeln!(
            crate::views::stderr(),
            "rankrun: {bytes} bytes of rank {rank}'s {} were dropped here",
            channel.name()
        )
    }

    pub fn print(&mut self, line: &Line) -> io::Result<()> {
        self.note_gap(line)?;
        let Line {
            stream,
            time,
            bytes,
            ..
        } = *line;
        if self.style.fold {
            self.release_folded(time)?;
            self.folder.push(time, stream.rank, bytes);
            self.latest = (time, Instant::now());
            return Ok(());
        } else if self.style.json {
            let text = rankrun_text::decode(bytes.strip_suffix(b"\n").unwrap_or(bytes));
            let host = self.hosts.get(stream.rank.0 as usize);
            let line = json!({"time": timestamp(time), "attempt": stream.attempt, "rank": stream.rank, "host": host, "stream": stream.channel, "text": text});
            return self.print_json(line);
        }
        // A bar that returns to the line's start would write over the prefix.
        let is_bar = self.style.on_terminal && !self.is_raw() && bytes.contains(&b'\r');
        if self.open != Some(stream) || is_bar {
            self.close_line()?;
            self.print_time(time)?;
            if self.style.prefix {
                match &self.role {
                    Some(role) => write!(self.out, "[{role}:{}] ", stream.rank)?,
                    None => write!(self.out, "[{}] ", stream.rank)?,
                }
            }
        }
        self.open = (!is_bar && !bytes.ends_with(b"\n")).then_some(stream);
        if is_bar {
            writeln!(self.out, "{}", line.visible())
        } else {
            self.out.write_all(bytes)
        }
    }

    fn release_folded(&mut self, now: i64) -> io::Result<()> {
        while let Some(mut line) = self.folder.pop(now) {
            if self.style.json {
                line.ranks.sort_unstable();
                let line = json!({"time": timestamp(line.time), "attempt": self.attempt, "ranks": line.ranks, "text": *line.text});
                self.print_json(line)?;
            } else {
                self.print_time(line.time)?;
                let role = self
                    .role
                    .as_ref()
                    .map(|role| format!("{role} "))
                    .unwrap_or_default();
                writeln!(self.out, "{role}{}{}", line.prefix(), line.text)?;
            }
        }
        Ok(())
    }

    /// Nothing more has been written: for now, or in this attempt if `is_end`.
    pub fn pause(&mut self, is_end: bool) -> io::Result<()> {
        let (time, seen) = self.latest;
        self.release_folded(if is_end {
            i64::MAX
        } else {
            time.saturating_add(seen.elapsed().as_micros() as i64)
        })?;
        if is_end && !self.is_raw() {
            self.close_line()?;
        }
        self.out.flush()
    }
}
