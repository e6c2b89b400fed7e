//! The mirror's side: asks for what it lacks, and unpacks it.

use super::{CONTACT, Contact, Depth, FOLDER, Header, Known, Piece, Shape, Wanted};
use crate::RunDir;
use crate::dir::SUMMARY;
use flate2::read::GzDecoder;
use rankrun_sys::Ignore;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::time::{Duration, SystemTime};

const STATE: &str = "mirror/files.json";
const LARGEST_EXPORT: u64 = 2 << 30;
/// One command may ask several times.
const FRESH: Duration = Duration::from_millis(900);

#[derive(Default, Serialize, Deserialize)]
struct Copied {
    known: Known,
    /// What earlier originals have left in the file.
    base: u64,
    /// The file that holds the end of a log whose middle is missing.
    end: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    original: String,
    files: BTreeMap<String, Copied>,
    /// The nodes whose last exports have been taken.
    collected: BTreeSet<String>,
    /// When it was last brought up to date, and whether wholly.
    updated: Option<(SystemTime, bool)>,
}

/// Only one process has it open at a time.
pub struct Mirror {
    dir: RunDir,
    state: State,
    _lock: File,
}

fn next_line<T: serde::de::DeserializeOwned>(export: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = String::new();
    Ok(if export.read_line(&mut line)? == 0 {
        None
    } else {
        Some(serde_json::from_str(&line)?)
    })
}

type Pieces = Vec<(Piece, Vec<u8>)>;

fn unpack(export: &[u8]) -> io::Result<(Header, Pieces)> {
    let mut export = BufReader::new(GzDecoder::new(export).take(LARGEST_EXPORT));
    let (header, mut pieces) = (
        next_line(&mut export)?.ok_or(io::ErrorKind::UnexpectedEof)?,
        Vec::new(),
    );
    while let Some(piece) = next_line::<Piece>(&mut export)? {
        let mut bytes = Vec::new();
        (&mut export).take(piece.len).read_to_end(&mut bytes)?;
        // The job's nodes must not write elsewhere on the user's machine, or change the job that it would submit again.
        let is_inside = Path::new(&piece.path)
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        let is_own = piece.path.starts_with(FOLDER)
            || super::export::NOT_EXPORTED
                .iter()
                .any(|name| Path::new(&piece.path) == *name);
        if !is_inside || is_own || bytes.len() as u64 != piece.len {
            return Err(io::Error::other(format!(
                "the export's file {:?} is not valid",
                piece.path
            )));
        }
        pieces.push((piece, bytes));
    }
    Ok((header, pieces))
}

/// The name of the part of a log that begins `offset` bytes into the file at `path`.
fn part_name(path: &str, offset: u64) -> String {
    match path
        .rsplit_once('.')
        .and_then(|(stream, start)| Some((stream, start.parse::<u64>().ok()?)))
    {
        Some((stream, start)) => format!("{stream}.{}", start.saturating_add(offset)),
        None => format!("{path}.{offset}"),
    }
}

impl Mirror {
    pub fn open(dir: &RunDir) -> io::Result<Self> {
        let folder = dir.path().join(FOLDER);
        fs::create_dir_all(&folder)?;
        let lock = File::create(folder.join("lock"))?;
        lock.lock()?;
        let state = match fs::read(dir.path().join(STATE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => State::default(),
            read => serde_json::from_slice(&read?)?,
        };
        Ok(Self {
            dir: dir.clone(),
            state,
            _lock: lock,
        })
    }

    /// Whether the job writes to this very directory, on a file system that is shared after all.
    fn is_original(&self) -> bool {
        self.state.original.is_empty() && self.dir.holds_a_run()
    }

    /// `None` if it was brought up to date a moment ago.
    pub fn wanted(&self, depth: Depth) -> Option<Wanted> {
        let is_fresh = |(time, was_whole): (SystemTime, bool)| {
            time.elapsed().is_ok_and(|age| age < FRESH) && (was_whole || depth != Depth::Whole)
        };
        let known = self
            .state
            .files
            .iter()
            .map(|(path, copied)| (path.clone(), copied.known));
        (!self.state.updated.is_some_and(is_fresh)).then(|| Wanted {
            depth,
            original: self.state.original.clone(),
            known: known.collect(),
        })
    }

    #[cfg(test)]
    pub fn forget_update(&mut self) {
        self.state.updated = None;
    }

    pub fn has_collected(&self, node: &str) -> bool {
        self.state.collected.contains(node)
    }

    /// Takes the export that a node has left as it ended.
    pub fn collect(&mut self, node: String, export: &[u8]) -> io::Result<()> {
        self.state.collected.insert(node);
        self.import(export)?;
        self.save()
    }

    /// Takes the answer to [`Self::wanted`]. `true` if there is more to ask for.
    pub fn update(&mut self, export: &[u8], depth: Depth) -> io::Result<bool> {
        let has_more = self.import(export)?;
        self.state.updated = (!has_more).then(|| (SystemTime::now(), depth == Depth::Whole));
        self.save().map(|()| has_more)
    }

    pub fn set_contact(&self, contact: Contact) -> io::Result<()> {
        match self.dir.contact() {
            known if known == Some(contact) || self.is_original() => Ok(()),
            None | Some(Contact::Over) if contact == Contact::Unconfirmed => Ok(()),
            _ => self.dir.write_json(CONTACT, &contact),
        }
    }

    fn save(&self) -> io::Result<()> {
        self.dir.write(STATE, &serde_json::to_vec(&self.state)?)
    }

    fn import(&mut self, export: &[u8]) -> io::Result<bool> {
        if export.is_empty() || self.is_original() {
            return Ok(false);
        }
        let (header, pieces) = unpack(export)?;
        if self.state.original != header.original {
            (self.state.original, self.state.files) = (header.original, BTreeMap::new());
        }
        for (piece, _) in &pieces {
            let length = || {
                self.dir
                    .path()
                    .join(&piece.path)
                    .metadata()
                    .map_or(0, |file| file.len())
            };
            self.state
                .files
                .entry(piece.path.clone())
                .or_insert_with(|| Copied {
                    base: length(),
                    ..Copied::default()
                });
        }
        // With that saved, an import that is cut short can be repeated.
        self.save()?;
        self.set_contact(Contact::Live)?;
        let (summaries, rest): (Vec<_>, Vec<_>) = pieces
            .iter()
            .partition(|(piece, _)| piece.path.ends_with(SUMMARY));
        // A reader stops at the summary, so all else must be there by then.
        for (piece, bytes) in rest.into_iter().chain(summaries) {
            self.write(piece, bytes)?;
        }
        for (path, _) in self.dir.own_files() {
            if path.ends_with(SUMMARY)
                && !header
                    .summaries
                    .iter()
                    .any(|name| self.dir.path().join(name) == path)
            {
                fs::remove_file(path)?;
            }
        }
        self.set_contact(if header.is_live {
            Contact::Live
        } else {
            Contact::Over
        })?;
        Ok(header.has_more)
    }

    fn write(&mut self, piece: &Piece, bytes: &[u8]) -> io::Result<()> {
        let (shape, copied) = (
            Shape::of(&piece.path),
            self.state.files.entry(piece.path.clone()).or_default(),
        );
        copied.known.modified = piece.modified;
        if shape == Shape::Whole {
            return self.dir.write(&piece.path, bytes);
        }
        let path = self.dir.path().join(&piece.path);
        rankrun_sys::files::create_dirs(path.parent().unwrap_or(&path))?;
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)?;
        let (head, earlier_end) = (copied.base + copied.known.len, copied.end.take());
        let new = match copied.known.len.checked_sub(piece.offset) {
            Some(overlap) => {
                let new = bytes.get(overlap as usize..).unwrap_or_default();
                copied.known.len += new.len() as u64;
                new
            }
            None if shape == Shape::Log => {
                self.dir.write(
                    copied.end.insert(part_name(
                        &piece.path,
                        copied.base.saturating_add(piece.offset),
                    )),
                    bytes,
                )?;
                &[]
            }
            // It follows the head until the gap between them is filled.
            None => bytes,
        };
        file.write_all_at(new, head)?;
        file.set_len(head + new.len() as u64)?;
        if let Some(earlier) = earlier_end.filter(|earlier| Some(earlier) != copied.end.as_ref()) {
            fs::remove_file(self.dir.path().join(earlier))
                .ignore("removing the earlier end of a log");
        }
        Ok(())
    }
}
