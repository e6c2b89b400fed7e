//! The files of one checkpoint at one moment.

use rankrun_model::Checkpoint;
use rankrun_text as text;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use walkdir::WalkDir;

#[derive(Clone, Debug)]
pub struct File {
    /// Its path within the checkpoint, or its own name if it is the checkpoint.
    pub name: String,
    pub path: PathBuf,
    pub modified: i64,
    /// Not every file system records it.
    pub created: Option<i64>,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Contents {
    pub version: Checkpoint,
    pub path: PathBuf,
    pub is_dir: bool,
    pub files: Vec<File>,
    /// Its inode changed after its last write, as it does when it is renamed into place.
    pub was_renamed: bool,
}

pub fn nanoseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_nanos() as i64)
}

/// The program renames and removes files while they are being looked at.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle
    )
}

/// The last part of a path.
pub fn base_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

impl Contents {
    /// `None` if there is nothing at `path`.
    pub fn read(path: &Path, name: &str) -> io::Result<Option<Self>> {
        let own = match path.metadata() {
            Err(error) if is_gone(&error) => return Ok(None),
            own => own?,
        };
        let mut files = Vec::new();
        for found in WalkDir::new(path).follow_links(true).sort_by_file_name() {
            let (metadata, path_of_file) =
                match found.and_then(|found| Ok((found.metadata()?, found.into_path()))) {
                    Err(error) if error.io_error().is_none_or(is_gone) => continue,
                    found => found?,
                };
            if metadata.is_file() {
                let inside = path_of_file
                    .strip_prefix(path)
                    .ok()
                    .filter(|_| own.is_dir());
                files.push(File {
                    name: inside.map_or(base_name(name).into(), text::from_os),
                    modified: nanoseconds(metadata.modified()?),
                    created: metadata.created().ok().map(nanoseconds),
                    bytes: metadata.len(),
                    path: path_of_file,
                });
            }
        }
        let own_time = nanoseconds(own.modified()?);
        let modified = files
            .iter()
            .map(|file| file.modified)
            .max()
            .unwrap_or(own_time);
        let changed = own
            .ctime()
            .saturating_mul(1_000_000_000)
            .saturating_add(own.ctime_nsec());
        Ok(Some(Self {
            version: Checkpoint {
                name: name.into(),
                modified,
                bytes: files.iter().map(|file| file.bytes).sum(),
            },
            path: path.into(),
            is_dir: own.is_dir(),
            files,
            was_renamed: changed > modified.max(own_time),
        }))
    }

    pub fn file(&self, name: &str) -> Option<&File> {
        self.files.iter().find(|file| file.name == name)
    }
}

impl crate::Directory {
    pub(crate) fn contents(&self, name: &str) -> io::Result<Option<Contents>> {
        Contents::read(&self.path.join(text::to_path(name)), name)
    }
}
