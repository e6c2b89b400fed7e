//! Removes a run's record, and nothing that its job put beside it.

use crate::RunDir;
use crate::dir::EVENTS;
use rankrun_sys::Ignore;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// What rankrun writes into a run directory, beside the events.
const OWN_FILES: [&str; 8] = [
    "comparison.html",
    crate::submission::SUBMISSION,
    "job.public.json",
    "job.json",
    "stacks.json",
    "env.txt",
    "report.html",
    "summary.json",
];
const OWN_FOLDERS: [&str; 10] = [
    crate::mirror::FOLDER,
    "ray",
    "code",
    "debug",
    "dumps",
    "plans",
    "requests",
    "logs",
    "monitor",
    "steps",
];

impl RunDir {
    /// What rankrun wrote, each with its size. A directory follows its files, and the events come last,
    /// so that a removal that was cut short can be repeated.
    pub fn own_files(&self) -> Vec<(PathBuf, u64)> {
        let (mut found, roles) = (Vec::new(), self.roles());
        for role in &roles {
            found.extend(role.dir.own_files());
        }
        let folders = roles.iter().map(|role| role.dir.path().to_owned()).chain(
            roles
                .first()
                .map(|_| self.path().join(crate::roles::FOLDER)),
        );
        found.extend(
            folders
                .filter(|folder| folder.is_dir())
                .map(|folder| (folder, 0)),
        );
        for name in OWN_FOLDERS.iter().chain(&OWN_FILES).chain(&[EVENTS]) {
            walk(self.path().join(name), &mut found);
        }
        found
    }

    /// Gives whether the directory itself has gone too.
    pub fn remove_record(&self) -> io::Result<bool> {
        for (path, _) in self.own_files() {
            if path.symlink_metadata()?.is_dir() {
                fs::remove_dir(&path).ignore("removing a run's directory");
            } else {
                fs::remove_file(&path)?;
            }
        }
        Ok(fs::remove_dir(self.path()).is_ok())
    }
}

/// A job may keep its own files in directories with such common names, beside rankrun's.
fn is_foreign(path: &Path) -> bool {
    let name = |path: &Path| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let has_pid = |stem: &str| {
        stem.rsplit_once('-')
            .is_some_and(|(_, pid)| pid.parse::<u32>().is_ok())
    };
    match path.parent().map(name).as_deref() {
        Some("code" | "dumps" | "logs" | "ray") => !name(path).starts_with("attempt-"),
        Some("debug") => !name(path).strip_suffix(".log").is_some_and(has_pid),
        _ => false,
    }
}

fn walk(path: PathBuf, found: &mut Vec<(PathBuf, u64)>) {
    let Ok(metadata) = path.symlink_metadata() else {
        return;
    };
    if metadata.is_dir() {
        let entries = fs::read_dir(&path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        entries
            .filter(|entry| !is_foreign(entry))
            .for_each(|entry| walk(entry, found));
    }
    found.push((path, metadata.len()));
}
