//! Follows the saves of one attempt.

use crate::Directory;
use crate::contents::Contents;
use crate::listing::Entry;
use crate::verdict::Verdict;
use rankrun_model::{Checkpoint, SaveReport};
use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

/// A checkpoint that cannot be verified counts as complete when it has not changed for this long.
const QUIET: Duration = Duration::from_secs(1);
/// An incomplete checkpoint that has not changed for this long is no longer being saved.
const ABANDONED: Duration = Duration::from_secs(120);

#[derive(Debug)]
struct Known {
    modified: i64,
    /// `None` if its files have not been looked at.
    version: Option<Checkpoint>,
    save: Option<Save>,
}

/// A save that has not finished.
#[derive(Clone, Copy, Debug)]
struct Save {
    began: Duration,
    changed: Duration,
}

#[derive(Debug)]
pub struct Watch {
    known: BTreeMap<String, Known>,
    /// By the file system's clock, a time before any save that is under way.
    idle_at: i64,
}

/// Overwriting a file does not change its directory, so the files of these are always looked at.
fn likely_overwritten(listing: &[Entry]) -> [Option<&Entry>; 2] {
    [
        listing.first(),
        listing.iter().max_by_key(|entry| entry.modified),
    ]
}

impl Watch {
    /// Call it before the ranks start.
    pub fn new(directory: &Directory) -> io::Result<Self> {
        let (listing, mut known) = (directory.list()?, BTreeMap::new());
        for entry in &listing {
            let mut version = None;
            if likely_overwritten(&listing).contains(&Some(entry)) {
                version = directory
                    .contents(&entry.name)?
                    .map(|contents| contents.version);
            }
            known.insert(
                entry.name.clone(),
                Known {
                    modified: entry.modified,
                    version,
                    save: None,
                },
            );
        }
        let idle_at = known
            .values()
            .filter_map(|known| Some(known.version.as_ref()?.modified))
            .max();
        Ok(Self {
            known,
            idle_at: idle_at.unwrap_or(0),
        })
    }

    /// `now` counts from any fixed start. Also gives whether an unfinished save has advanced.
    pub fn look(&mut self, directory: &Directory, now: Duration) -> io::Result<(SaveReport, bool)> {
        let (listing, mut report, mut has_advanced) =
            (directory.list()?, SaveReport::default(), false);
        let (likely, mut earlier) = (
            likely_overwritten(&listing),
            std::mem::take(&mut self.known),
        );
        // A save that has been renamed into place goes on under its new name.
        let renamed = earlier.iter().filter(|(name, known)| {
            known.save.is_some() && listing.iter().all(|entry| entry.name != **name)
        });
        let first_began = renamed
            .filter_map(|(_, known)| Some(known.save?.began))
            .min();
        let mut outcome = Ok(());
        for entry in listing.iter().rev() {
            let mut known = earlier.remove(&entry.name).unwrap_or(Known {
                modified: i64::MIN,
                version: None,
                save: None,
            });
            let is_touched =
                std::mem::replace(&mut known.modified, entry.modified) != entry.modified;
            let is_due = is_touched || known.save.is_some() || likely.contains(&Some(entry));
            let mut follow = || {
                let Some(contents) = directory.contents(&entry.name)? else {
                    return Ok(());
                };
                let before = known.version.replace(contents.version.clone());
                // Older files show a checkpoint that is being removed or renamed, and not saved.
                let is_written = contents.version.modified >= self.idle_at
                    && before.map_or(is_touched, |before| before != contents.version);
                if is_written {
                    has_advanced = true;
                    known.save = Some(Save {
                        began: known
                            .save
                            .map(|save| save.began)
                            .or(first_began)
                            .unwrap_or(now),
                        changed: now,
                    });
                }
                let Some(save) = known.save else {
                    return Ok(());
                };
                let is_complete = match directory.judge(&contents, &listing, true)? {
                    Verdict::Complete => true,
                    Verdict::Unverified => now - save.changed >= QUIET,
                    Verdict::Incomplete(_) => false,
                };
                // The verdict may be about files that were written since they were listed.
                if is_complete
                    && directory
                        .contents(&entry.name)?
                        .is_some_and(|again| again.version == contents.version)
                {
                    let seconds = write_seconds(&contents, self.idle_at)
                        .max((save.changed - save.began).as_secs_f64());
                    (known.save, self.idle_at) =
                        (None, self.idle_at.max(contents.version.modified));
                    report.saved.push((contents.version, seconds));
                }
                Ok(())
            };
            if is_due {
                outcome = outcome.and(follow());
            }
            self.known.insert(entry.name.clone(), known);
        }
        let is_saving = |known: &Known| {
            let is_latest = known
                .version
                .as_ref()
                .is_some_and(|version| version.modified >= self.idle_at);
            is_latest
                && known
                    .save
                    .is_some_and(|save| now - save.changed < ABANDONED)
        };
        report.saving = self
            .known
            .iter()
            .find(|(_, known)| is_saving(known))
            .map(|(name, _)| name.clone());
        outcome.map(|()| (report, has_advanced))
    }
}

/// From the first trace of a save in the files' times to the last.
fn write_seconds(contents: &Contents, idle_at: i64) -> f64 {
    let times = contents
        .files
        .iter()
        .flat_map(|file| [Some(file.modified), file.created])
        .flatten();
    let first = times.filter(|time| *time > idle_at).min();
    first
        .map_or(0, |first| contents.version.modified - first)
        .max(0) as f64
        / 1e9
}
