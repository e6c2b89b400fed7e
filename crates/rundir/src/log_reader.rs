//! Reads ranks' logs.
//!
//! A stream is `rank-3.out`, and a long one goes on in `rank-3.out.OFFSET`. A part that is compressed
//! becomes `rank-3.out.OFFSET-END.gz`. Names and sizes alone show every gap, even after a kill.

use rankrun_model::{Attempt, Channel, Rank, StreamId};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::compressed;

/// A directory of logs: a run's, or an agent's spool.
#[derive(Clone, Debug)]
pub struct Logs(PathBuf);

/// A file that holds a stream from `start` on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub start: u64,
    pub len: u64,
    pub path: PathBuf,
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// Up to `most` bytes from the stream's `offset`.
    pub fn read(&self, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.end().saturating_sub(offset)) as usize];
        let within = offset.saturating_sub(self.start);
        match File::open(&self.path) {
            Ok(file) if self.is_compressed() => compressed::read_at(&file, &mut bytes, within)?,
            Ok(file) => file.read_exact_at(&mut bytes, within)?,
            Err(error) => compressed::read_at(
                &File::open(self.successor().ok_or(error)?)?,
                &mut bytes,
                within,
            )?,
        }
        Ok(bytes)
    }

    pub fn is_compressed(&self) -> bool {
        self.path.extension().is_some_and(|end| end == "gz")
    }

    pub(crate) fn compressed_path(&self) -> PathBuf {
        let mut name = self.path.clone().into_os_string();
        name.push(format!("-{}.gz", self.end()));
        name.into()
    }

    /// The file that it has been compressed into since it was listed.
    fn successor(&self) -> Option<PathBuf> {
        let start = format!("{}-", self.path.file_name()?.to_str()?);
        let found = entries(self.path.parent()?)
            .find(|(name, _)| name.starts_with(&start) && name.ends_with(".gz"));
        found.map(|(_, entry)| entry.path())
    }
}

fn file_name(stream: StreamId) -> String {
    let extension = if stream.channel == Channel::Stdout {
        "out"
    } else {
        "err"
    };
    format!("rank-{}.{extension}", stream.rank)
}

/// Also gives the start, and the length of a compressed part.
fn parse_name(attempt: Attempt, name: &str) -> Option<(StreamId, u64, Option<u64>)> {
    let mut parts = name.strip_prefix("rank-")?.splitn(3, '.');
    let rank = Rank(parts.next()?.parse().ok()?);
    let channel = match parts.next()? {
        "out" => Channel::Stdout,
        "err" => Channel::Stderr,
        _ => return None,
    };
    let range = parts.next().unwrap_or("0");
    let (start, len) = match range
        .strip_suffix(".gz")
        .and_then(|range| range.split_once('-'))
    {
        Some((start, end)) => (
            start.parse().ok()?,
            Some(end.parse::<u64>().ok()?.checked_sub(start.parse().ok()?)?),
        ),
        None => (range.parse().ok()?, None),
    };
    Some((
        StreamId {
            attempt,
            rank,
            channel,
        },
        start,
        len,
    ))
}

fn entries(dir: &Path) -> impl Iterator<Item = (String, fs::DirEntry)> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry)))
}

/// Of two files for one part, the longer stays.
fn put_in_order(segments: &mut Vec<Segment>) {
    segments.sort_by_key(|segment| (segment.start, std::cmp::Reverse(segment.len)));
    segments.dedup_by_key(|segment| segment.start);
}

impl Logs {
    pub fn under(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn attempt_dir(&self, attempt: Attempt) -> PathBuf {
        self.0.join(format!("attempt-{attempt}"))
    }

    pub fn segment_path(&self, stream: StreamId, start: u64) -> PathBuf {
        let suffix = if start == 0 {
            String::new()
        } else {
            format!(".{start}")
        };
        self.attempt_dir(stream.attempt)
            .join(file_name(stream) + &suffix)
    }

    pub(crate) fn index_path(&self, stream: StreamId) -> PathBuf {
        self.attempt_dir(stream.attempt)
            .join("index")
            .join(file_name(stream))
    }

    pub fn attempts(&self) -> Vec<Attempt> {
        let number =
            |(name, _): (String, _)| name.strip_prefix("attempt-")?.parse().ok().map(Attempt);
        let mut attempts: Vec<_> = entries(&self.0).filter_map(number).collect();
        attempts.sort_unstable();
        attempts
    }

    /// The segments, in order, of each stream of an attempt that is `wanted`.
    pub fn streams(
        &self,
        attempt: Attempt,
        wanted: impl Fn(StreamId) -> bool,
    ) -> BTreeMap<StreamId, Vec<Segment>> {
        let mut streams = self.list(attempt, &wanted);
        // A listing can miss a part that is compressed meanwhile, under both its names.
        if streams.values().any(|segments| {
            segments
                .windows(2)
                .any(|pair| pair[0].end() < pair[1].start)
        }) {
            for (stream, segments) in self.list(attempt, &wanted) {
                let known = streams.entry(stream).or_default();
                known.extend(segments);
                put_in_order(known);
            }
        }
        streams
    }

    fn list(
        &self,
        attempt: Attempt,
        wanted: impl Fn(StreamId) -> bool,
    ) -> BTreeMap<StreamId, Vec<Segment>> {
        let mut streams = BTreeMap::<_, Vec<_>>::new();
        for (name, entry) in entries(&self.attempt_dir(attempt)) {
            if let Some((stream, start, len)) =
                parse_name(attempt, &name).filter(|(stream, ..)| wanted(*stream))
                && let Some(len) = len.or_else(|| Some(entry.metadata().ok()?.len()))
            {
                streams.entry(stream).or_default().push(Segment {
                    start,
                    len,
                    path: entry.path(),
                });
            }
        }
        streams.values_mut().for_each(put_in_order);
        streams
    }

    /// The segment that holds `offset`, or else the next one.
    pub fn segment_from(&self, stream: StreamId, offset: u64) -> Option<Segment> {
        let path = self.segment_path(stream, 0);
        match fs::metadata(&path) {
            Ok(head) if offset < head.len() => Some(Segment {
                start: 0,
                len: head.len(),
                path,
            }),
            _ => {
                let segments = self
                    .streams(stream.attempt, |other| other == stream)
                    .remove(&stream)?;
                segments
                    .into_iter()
                    .find(|segment| segment.len > 0 && offset < segment.end())
            }
        }
    }

    /// Pairs of a time (microseconds since 1970) and the offset of what was written from then on.
    pub fn index(&self, stream: StreamId) -> Vec<(i64, u64)> {
        let bytes = fs::read(self.index_path(stream)).unwrap_or_default();
        let (words, _) = bytes.as_chunks::<8>();
        words
            .as_chunks()
            .0
            .iter()
            .map(|[time, offset]| (i64::from_le_bytes(*time), u64::from_le_bytes(*offset)))
            .collect()
    }
}
