//! Whether a checkpoint is complete.

use crate::Directory;
use crate::contents::Contents;
use crate::formats::{Integrity, integrity};
use crate::layouts::{Finding, Layout, is_temporary, unfinished_part};
use crate::listing::{Entry, series_of};
use rankrun_model::spec::Completeness;
use rankrun_text as text;
use std::collections::BTreeMap;
use std::io;

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Complete,
    /// Nothing shows that it is incomplete, and nothing would.
    Unverified,
    /// With the reason.
    Incomplete(String),
}

impl Directory {
    /// `listing` is the whole directory. See [`Layout::judge`] for `trusts_times`.
    pub(crate) fn judge(
        &self,
        contents: &Contents,
        listing: &[Entry],
        trusts_times: bool,
    ) -> io::Result<Verdict> {
        let (is_complete, why) = match &self.spec.complete {
            // A marker is often written just before the rename.
            _ if is_temporary(&contents.version.name) => (false, "it has a temporary name".into()),
            Completeness::Auto => return self.judge_by_content(contents, listing, trusts_times),
            Completeness::File(name) => (
                contents.is_dir && contents.path.join(text::to_path(name)).try_exists()?,
                format!("it lacks {name}"),
            ),
            Completeness::Run(_) => (
                (self.command)(&contents.path)?,
                "checkpoints.complete.run says so".into(),
            ),
        };
        Ok(if is_complete {
            Verdict::Complete
        } else {
            Verdict::Incomplete(why)
        })
    }

    fn judge_by_content(
        &self,
        contents: &Contents,
        listing: &[Entry],
        trusts_times: bool,
    ) -> io::Result<Verdict> {
        let finding = Layout::of(contents).map(|layout| layout.judge(contents, trusts_times));
        let mut has_precedent = false;
        let fault = match &finding {
            _ if contents.version.bytes == 0 => Some("it is empty".into()),
            Some(Finding::Unfinished(why)) => Some(why.clone()),
            Some(Finding::Finished) => None,
            Some(Finding::Plausible) | None => {
                let usual = self.usual_files(contents, listing)?;
                has_precedent = usual.is_some();
                let own = count_files(contents, i64::MAX);
                let lacking = usual.into_iter().flatten().find(|(series, (count, _))| {
                    own.get(series).is_none_or(|(own, _)| own < count)
                });
                let lacking = lacking.map(|(_, (_, example))| {
                    format!("it has fewer files like {example} than the checkpoints before it")
                });
                unfinished_part(contents)
                    .or_else(|| file_in_progress(contents))
                    .or(lacking)
            }
        };
        if let Some(why) = fault {
            return Ok(Verdict::Incomplete(why));
        }
        let mut all_are_whole = true;
        for file in contents
            .files
            .iter()
            .filter(|file| !is_temporary(&file.name))
        {
            match integrity(&file.path)? {
                Integrity::Torn => {
                    return Ok(Verdict::Incomplete(format!("{} is truncated", file.name)));
                }
                Integrity::Unknown => all_are_whole = false,
                Integrity::Whole => {}
            }
        }
        let is_verified = finding.is_some()
            || contents.was_renamed
            || all_are_whole && (has_precedent || !contents.is_dir);
        Ok(if is_verified {
            Verdict::Complete
        } else {
            Verdict::Unverified
        })
    }

    /// The files that the two checkpoints before this one both have.
    fn usual_files(
        &self,
        contents: &Contents,
        listing: &[Entry],
    ) -> io::Result<Option<FileCounts>> {
        let (name, mut usual) = (&contents.version.name, None::<FileCounts>);
        let series = series_of(name);
        let earlier = listing
            .iter()
            .skip_while(|entry| entry.name != *name)
            .skip(1);
        for entry in earlier
            .filter(|entry| contents.is_dir && series_of(&entry.name) == series)
            .take(2)
        {
            let Some(before) = self.contents(&entry.name)? else {
                continue;
            };
            // What was added to it later, such as converted weights, is not part of a save.
            let counts = count_files(&before, contents.version.modified);
            let usual = usual.get_or_insert_with(|| counts.clone());
            usual.retain(|series, (count, _)| {
                *count = counts.get(series).map_or(0, |(other, _)| *other.min(count));
                *count > 0
            });
        }
        Ok(usual.filter(|usual| !usual.is_empty()))
    }
}

/// By series of names, the number of files and one of their names.
type FileCounts = BTreeMap<String, (usize, String)>;

fn count_files(contents: &Contents, until: i64) -> FileCounts {
    let mut counts = FileCounts::new();
    for file in contents
        .files
        .iter()
        .filter(|file| file.modified <= until && !is_temporary(&file.name))
    {
        counts
            .entry(series_of(&file.name))
            .or_insert((0, file.name.clone()))
            .0 += 1;
    }
    counts
}

/// An older temporary file is only left over from a save that has been repeated since.
fn file_in_progress(contents: &Contents) -> Option<String> {
    let mut files = contents.files.iter();
    let file = files
        .find(|file| file.modified == contents.version.modified && is_temporary(&file.name))?;
    Some(format!("{} was not renamed", file.name))
}
