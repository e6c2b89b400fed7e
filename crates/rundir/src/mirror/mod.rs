//! A copy of a run directory that is on a file system which the user's machine does not have.
//!
//! The mirror says what it has, and the original answers with an export of the rest. An export is
//! gzip: a line with its `Header`, and then for each `Piece` a line and its bytes.

mod export;
mod import;
#[cfg(test)]
mod tests;

pub use import::Mirror;

use crate::RunDir;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub(crate) const FOLDER: &str = "mirror";
const CONTACT: &str = "mirror/contact.json";

/// What was last heard of the original's launcher.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contact {
    Live,
    /// It was live, and cannot be asked now.
    Unconfirmed,
    Over,
}

impl RunDir {
    /// `None` unless it is a mirror.
    pub(crate) fn contact(&self) -> Option<Contact> {
        serde_json::from_slice(&std::fs::read(self.path().join(CONTACT)).ok()?).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Depth {
    /// The events, and of long files only their ends, within about so many bytes.
    Ends(u64),
    /// All of every file, in as many exports as that takes.
    Whole,
}

impl Depth {
    /// Enough for a run's state and progress.
    pub const BRIEF: Self = Self::Ends(2 << 20);
}

/// What a mirror asks for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Wanted {
    depth: Depth,
    /// The original that `known` is about.
    original: String,
    known: BTreeMap<String, Known>,
}

impl Wanted {
    pub fn from_scratch(depth: Depth) -> Self {
        Self {
            depth,
            original: String::new(),
            known: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Known {
    /// The mirror has the file up to here without a gap.
    len: u64,
    /// When the file was last written, in nanoseconds since 1970.
    modified: i64,
}

#[derive(Serialize, Deserialize)]
struct Header {
    /// The first event. A coordinator that is replaced may begin another directory for the same run.
    original: String,
    is_live: bool,
    has_more: bool,
    /// A run that goes on again removes its summaries, so those that it has are listed.
    summaries: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Piece {
    path: String,
    offset: u64,
    len: u64,
    modified: i64,
}

/// How a file changes, and where it may be cut.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// It is replaced as a whole.
    Whole,
    /// It grows, and is of no use with a gap.
    Events,
    /// A rank's output, whose parts are named by their offsets.
    Log,
    /// It grows by records of 16 bytes.
    Index,
    /// It grows by lines, of which the first may be a heading.
    Lines,
}

impl Shape {
    fn of(path: &str) -> Self {
        let parts = Vec::from_iter(path.split('/'));
        let own = if let [crate::roles::FOLDER, _, rest @ ..] = &parts[..] {
            rest
        } else {
            &parts[..]
        };
        match own {
            [crate::dir::EVENTS] => Self::Events,
            ["logs", _, "index", _] => Self::Index,
            ["logs", _, name] if !name.ends_with(".gz") => Self::Log,
            ["monitor" | "steps" | "debug", ..] => Self::Lines,
            _ => Self::Whole,
        }
    }
}
