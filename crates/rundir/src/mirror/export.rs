//! The original's side: packs what a mirror lacks.

use super::{Depth, Header, Known, Piece, Shape, Wanted};
use crate::dir::{EVENTS, SUMMARY};
use crate::{Liveness, RunDir};
use flate2::Compression;
use flate2::write::GzEncoder;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

/// An export is made in the memory of the job's own container.
const MOST_BYTES: u64 = 16 << 20;
const LONGEST_HEADING: u64 = 4096;
/// The mirror has its own.
pub(super) const NOT_EXPORTED: [&str; 3] =
    ["job.json", "job.public.json", crate::submission::SUBMISSION];

/// A file of which the mirror lacks the bytes from `from` to `len`.
struct Lack {
    path: String,
    shape: Shape,
    from: u64,
    len: u64,
    modified: i64,
}

impl Lack {
    /// Without these, the run's state would be wrong.
    fn is_essential(&self) -> bool {
        self.shape == Shape::Events
            || [SUMMARY, "job.json"]
                .iter()
                .any(|name| self.path.ends_with(name))
    }

    fn write(&self, out: &mut impl Write, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let piece = Piece {
            path: self.path.clone(),
            offset,
            len: bytes.len() as u64,
            modified: self.modified,
        };
        writeln!(out, "{}", serde_json::to_string(&piece)?)?;
        out.write_all(bytes)
    }
}

fn read(file: &File, from: u64, to: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (to - from) as usize];
    file.read_exact_at(&mut bytes, from).map(|()| bytes)
}

fn first_line(file: &File) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    BufReader::new(file.take(LONGEST_HEADING))
        .read_until(b'\n', &mut line)
        .map(|_| line)
}

/// Packs at most `share` bytes from the file's end.
fn pack_end(out: &mut impl Write, file: &File, lack: &Lack, share: u64) -> io::Result<()> {
    let start = lack.len - share;
    match lack.shape {
        Shape::Whole | Shape::Events => Ok(()),
        Shape::Index => {
            lack.write(
                out,
                lack.from,
                &read(
                    file,
                    lack.from,
                    lack.from.next_multiple_of(16).min(lack.len),
                )?,
            )?;
            let start = start.next_multiple_of(16).min(lack.len);
            lack.write(out, start, &read(file, start, lack.len)?)
        }
        Shape::Log | Shape::Lines => {
            if lack.shape == Shape::Lines && lack.from == 0 {
                lack.write(out, 0, &first_line(file)?)?;
            }
            let bytes = read(file, start, lack.len)?;
            let cut = memchr::memchr2(b'\n', b'\r', &bytes).map_or(0, |end| end + 1);
            lack.write(out, start + cut as u64, &bytes[cut..])
        }
    }
}

impl RunDir {
    /// The essential files come first, and then the others by how much is lacking.
    fn lacks(&self, known: impl Fn(&str) -> Known) -> Vec<Lack> {
        let lack = |(whole, _): (std::path::PathBuf, u64)| {
            let (path, metadata) = (
                whole.strip_prefix(self.path()).ok()?.to_str()?.to_owned(),
                whole.symlink_metadata().ok()?,
            );
            let is_wanted = metadata.is_file()
                && !NOT_EXPORTED.contains(&path.as_str())
                && !path.ends_with(".partial")
                && !path.contains("requests/");
            let (shape, known, len) = (Shape::of(&path), known(&path), metadata.len());
            let modified = metadata.mtime() * 1_000_000_000 + metadata.mtime_nsec();
            let from = if shape == Shape::Whole {
                0
            } else {
                known.len.min(len)
            };
            (is_wanted && (from < len && shape != Shape::Whole || known.modified != modified))
                .then_some(Lack {
                    path,
                    shape,
                    from,
                    len,
                    modified,
                })
        };
        let mut lacks = Vec::from_iter(self.own_files().into_iter().filter_map(lack));
        lacks.sort_by_key(|lack| (!lack.is_essential(), lack.len - lack.from));
        lacks
    }

    /// It is empty until the run has begun.
    pub fn export(&self, wanted: &Wanted, this_host: &str) -> io::Result<Vec<u8>> {
        let first = File::open(self.path().join(EVENTS))
            .and_then(|file| first_line(&file))
            .unwrap_or_default();
        if first.is_empty() {
            return Ok(Vec::new());
        }
        // Asked first: a run that ends in between has its summary by the time that is listed.
        let (original, is_live) = (
            rankrun_text::decode(&first).into_owned(),
            self.liveness(this_host) == Liveness::Running,
        );
        let lacks = self.lacks(|path| {
            wanted
                .known
                .get(path)
                .copied()
                .filter(|_| wanted.original == original)
                .unwrap_or_default()
        });
        let summaries = self
            .own_files()
            .into_iter()
            .filter(|(path, _)| path.ends_with(SUMMARY));
        let header = Header {
            original,
            is_live,
            has_more: wanted.depth == Depth::Whole
                && lacks.iter().map(|lack| lack.len - lack.from).sum::<u64>() > MOST_BYTES,
            summaries: summaries
                .filter_map(|(path, _)| Some(path.strip_prefix(self.path()).ok()?.to_str()?.into()))
                .collect(),
        };
        let mut out = GzEncoder::new(Vec::new(), Compression::fast());
        writeln!(out, "{}", serde_json::to_string(&header)?)?;
        let mut left = if let Depth::Ends(bytes) = wanted.depth {
            bytes
        } else {
            MOST_BYTES
        };
        for (done, lack) in lacks.iter().enumerate() {
            // A part of a log may have been compressed meanwhile.
            let Ok(file) = File::open(self.path().join(&lack.path)) else {
                continue;
            };
            let lacking = lack.len - lack.from;
            let share = match wanted.depth {
                _ if lack.is_essential() => lacking,
                Depth::Ends(_) => lacking.min(left / (lacks.len() - done) as u64),
                Depth::Whole if left == 0 && lacking > 0 => continue,
                Depth::Whole if lack.shape == Shape::Whole => lacking,
                Depth::Whole => lacking.min(left),
            };
            left = left.saturating_sub(share);
            if lack.shape == Shape::Whole && share == lacking {
                // It may have been replaced since it was listed.
                lack.write(&mut out, 0, &read(&file, 0, file.metadata()?.len())?)?;
            } else if share == lacking || wanted.depth == Depth::Whole {
                lack.write(
                    &mut out,
                    lack.from,
                    &read(&file, lack.from, lack.from + share)?,
                )?;
            } else {
                pack_end(&mut out, &file, lack, share)?;
            }
        }
        out.finish()
    }
}
