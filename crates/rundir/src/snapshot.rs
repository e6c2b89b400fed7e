//! Copies a working directory's code, so that a job runs what was there when it was started.

use crate::error::{Error, Result};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use ignore::{DirEntry, WalkBuilder};
use rankrun_sys::Ignore;
use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

/// Marks a copy, and holds the commit and the diff.
pub const MARK: &str = ".rankrun-snapshot";

pub struct Selection<'a> {
    pub from: &'a Path,
    pub exclude: &'a [String],
    pub include: &'a [String],
    /// Files that git tracks, which count even where a pattern of its own ignores them.
    pub tracked: Vec<PathBuf>,
}

fn patterns(root: &Path, lines: &[String]) -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new(root);
    for line in lines {
        builder
            .add_line(None, line)
            .map_err(|error| Error::BadPattern(line.into(), error))?;
    }
    Ok(builder.build()?)
}

/// Git's own data, earlier copies and runs, and environments, which work only where they were made.
fn is_no_code(entry: &DirEntry) -> bool {
    let marks = [MARK, "events.jsonl", "pyvenv.cfg", "conda-meta"];
    let holds = |name: &&str| {
        entry.path().join(name).exists()
            && (*name != "events.jsonl" || entry.path().join("job.json").exists())
    };
    let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
    entry.file_name() == ".git" || entry.file_name() == MARK || is_dir && marks.iter().any(holds)
}

impl Selection<'_> {
    /// Files and links, relative to `from`.
    fn files(&self) -> Result<BTreeSet<PathBuf>> {
        let (exclude, include) = (
            patterns(self.from, self.exclude)?,
            patterns(self.from, self.include)?,
        );
        let fits = |patterns: &Gitignore, path: &Path| {
            patterns
                .matched_path_or_any_parents(path, false)
                .is_ignore()
        };
        let walk = |honouring_git: bool| {
            let exclude = exclude.clone();
            let is_wanted = move |entry: &DirEntry| {
                let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
                entry.depth() == 0
                    || !is_no_code(entry) && !exclude.matched(entry.path(), is_dir).is_ignore()
            };
            let mut walk = WalkBuilder::new(self.from);
            walk.standard_filters(honouring_git)
                .hidden(false)
                .ignore(false)
                .require_git(false);
            walk.filter_entry(is_wanted).build()
        };
        let mut files = BTreeSet::new();
        for entry in walk(true) {
            files.extend(entry?.path().strip_prefix(self.from).map(Path::to_owned));
        }
        if !include.is_empty() {
            let all = walk(false)
                .flatten()
                .filter_map(|entry| Some(entry.path().strip_prefix(self.from).ok()?.to_owned()));
            files.extend(all.filter(|path| fits(&include, path)));
        }
        files.extend(
            self.tracked
                .iter()
                .filter(|path| !fits(&exclude, path))
                .cloned(),
        );
        Ok(files)
    }

    /// Makes the copy in a new directory under `parent`: `name`, or else `name-2` and so on.
    pub fn copy_into(&self, parent: &Path, name: &str) -> Result<PathBuf> {
        let files = self.files()?;
        let copy = fresh_dir(parent, &name.replace('/', "_"))?;
        let copied = fs::create_dir(copy.join(MARK))
            .map_err(Into::into)
            .and_then(|()| {
                files.iter().try_for_each(|file| {
                    copy_one(self.from, &copy, file).map_err(Error::file("copy", file))
                })
            });
        if copied.is_err() {
            fs::remove_dir_all(&copy).ignore("removing a partial snapshot");
        }
        copied.map(|()| copy)
    }
}

fn fresh_dir(parent: &Path, name: &str) -> Result<PathBuf> {
    fs::create_dir_all(parent).map_err(Error::file("create", parent))?;
    for number in 1..100_000 {
        let path = parent.join(if number == 1 {
            name.into()
        } else {
            format!("{name}-{number}")
        });
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => {
                return made
                    .map(|()| path.clone())
                    .map_err(Error::file("create", &path));
            }
        }
    }
    Err(Error::TooManyCopies(parent.into(), name.into()))
}

/// Whether a link at `file` leads out of the tree.
fn leaves_tree(file: &Path, target: &Path) -> bool {
    let ups = target
        .components()
        .take_while(|part| matches!(part, Component::ParentDir | Component::CurDir));
    ups.filter(|part| *part == Component::ParentDir).count() >= file.components().count()
}

fn copy_one(from: &Path, to: &Path, file: &Path) -> std::io::Result<()> {
    let (source, copy) = (from.join(file), to.join(file));
    let found = match fs::symlink_metadata(&source) {
        // Git still tracks a file that has been deleted.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => found?,
    };
    fs::create_dir_all(copy.parent().unwrap_or(to))?;
    if found.is_dir() {
        fs::create_dir_all(&copy)?;
    } else if found.is_symlink() {
        let target = fs::read_link(&source)?;
        let beside = source.parent().filter(|_| leaves_tree(file, &target));
        std::os::unix::fs::symlink(
            beside.map_or(target.clone(), |folder| folder.join(&target)),
            &copy,
        )?;
    } else if found.is_file() {
        fs::copy(&source, &copy)?;
        // Build tools would take a new time for a change.
        fs::File::open(&copy)?.set_modified(found.modified()?)?;
    }
    Ok(())
}
