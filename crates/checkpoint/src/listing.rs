//! The entries of the directory that may be checkpoints, newest first.

use crate::Directory;
use crate::contents::{is_gone, nanoseconds};
use crate::layouts::is_bookkeeping;
use globset::{Glob, GlobMatcher};
use rankrun_text as text;
use std::collections::BTreeMap;
use std::{fs, io};

/// Without `match`, these are the directories and the files that count.
const USUAL_DIRECTORIES: &str =
    "{{checkpoint-,checkpoint_,step-,step_,global_step,iter_}[0-9]*,*.ckpt}";
const USUAL_FILES: &str = "*.{ckpt,pt,pth}";

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    /// Of the entry itself. A directory's changes only when a file is added to it or removed.
    pub modified: i64,
    pub is_dir: bool,
}

/// A name without its numbers, which all checkpoints of one series share.
pub fn series_of(name: &str) -> String {
    let parts = name.split(|c: char| c.is_ascii_digit());
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join("#")
}

/// Whether the first number in a name is a fraction, such as a loss, and so says nothing of its age.
fn leads_with_fraction(name: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let after = name
        .trim_start_matches(|c| !is_digit(c))
        .trim_start_matches(is_digit);
    after
        .strip_prefix('.')
        .is_some_and(|rest| rest.starts_with(is_digit))
}

/// Within a series the numbers decide, because copying a directory changes its times.
pub fn newest_first(entries: Vec<Entry>) -> Vec<Entry> {
    let mut series = BTreeMap::<String, Vec<Entry>>::new();
    for entry in entries {
        series
            .entry(series_of(&entry.name))
            .or_default()
            .push(entry);
    }
    for members in series.values_mut() {
        members.sort_by(|a, b| text::natural_order(&a.name, &b.name));
        if members.iter().any(|entry| leads_with_fraction(&entry.name)) {
            members.sort_by_key(|entry| entry.modified);
        }
    }
    let take_newest = || {
        let newest = series
            .values_mut()
            .max_by_key(|members| members.last().map(|last| last.modified));
        newest?.pop()
    };
    std::iter::from_fn(take_newest).collect()
}

fn matcher(pattern: &str) -> io::Result<GlobMatcher> {
    Ok(Glob::new(pattern)
        .map_err(io::Error::other)?
        .compile_matcher())
}

impl Directory {
    /// A directory that does not exist yet has no entries.
    pub(crate) fn list(&self) -> io::Result<Vec<Entry>> {
        let Some(pattern) = &self.spec.pattern else {
            let (directories, files) = (matcher(USUAL_DIRECTORIES)?, matcher(USUAL_FILES)?);
            let mut entries = self.children("", &matcher("*")?)?;
            entries.retain(|entry| {
                if entry.is_dir { &directories } else { &files }.is_match(&entry.name)
            });
            return Ok(newest_first(entries));
        };
        let (mut parents, mut entries) = (vec![String::new()], Vec::new());
        for part in pattern.split('/') {
            let part = matcher(part)?;
            entries.clear();
            for parent in &parents {
                entries.extend(self.children(parent, &part)?);
            }
            parents = entries
                .iter()
                .filter(|entry| entry.is_dir)
                .map(|entry| format!("{}/", entry.name))
                .collect();
        }
        Ok(newest_first(entries))
    }

    fn children(&self, parent: &str, pattern: &GlobMatcher) -> io::Result<Vec<Entry>> {
        let listing = match fs::read_dir(self.path.join(text::to_path(parent))) {
            Err(error) if is_gone(&error) => return Ok(Vec::new()),
            listing => listing?,
        };
        let mut entries = Vec::new();
        for found in listing {
            let found = found?;
            let name = text::from_os(found.file_name());
            if name.starts_with('.') || !pattern.is_match(&name) || is_bookkeeping(&name) {
                continue;
            }
            match fs::metadata(found.path()) {
                Err(error) if is_gone(&error) => {}
                Err(error) => return Err(error),
                Ok(metadata) => entries.push(Entry {
                    name: format!("{parent}{name}"),
                    modified: nanoseconds(metadata.modified()?),
                    is_dir: metadata.is_dir(),
                }),
            }
        }
        Ok(entries)
    }
}
