//! A private temporary directory that goes when the job does.

use crate::Ignore;
use std::cell::OnceCell;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

/// Named before the split, so that the guard can remove it too, and made on first use.
pub struct TempDir {
    candidates: Vec<PathBuf>,
    /// systemd-tmpfiles leaves a locked directory alone.
    lock: OnceCell<Option<File>>,
}

fn is_ours(path: &PathBuf) -> bool {
    fs::symlink_metadata(path)
        .is_ok_and(|found| found.is_dir() && found.uid() == nix::unistd::geteuid().as_raw())
}

impl TempDir {
    pub(super) fn choose() -> Self {
        let name = format!(
            "rankrun-{:016x}",
            crate::random_number().unwrap_or_else(|_| fastrand::u64(..))
        );
        let roots = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()];
        Self {
            lock: OnceCell::new(),
            candidates: roots
                .iter()
                .filter(|root| root.is_absolute())
                .map(|root| root.join(&name))
                .collect(),
        }
    }

    pub fn path(&self) -> io::Result<PathBuf> {
        let make = |path: &&PathBuf| DirBuilder::new().mode(0o700).create(path).is_ok();
        let found = self
            .candidates
            .iter()
            .find(|path| is_ours(path))
            .or_else(|| self.candidates.iter().find(make));
        if let Some(path) = found {
            self.lock.get_or_init(|| {
                File::open(path)
                    .ok()
                    .filter(|folder| folder.try_lock_shared().is_ok())
            });
        }
        found
            .cloned()
            .ok_or_else(|| io::Error::other("no temporary directory can be written; set TMPDIR"))
    }

    pub(super) fn remove(&self) {
        if let Some(path) = self.candidates.iter().find(|path| is_ours(path)) {
            fs::remove_dir_all(path).ignore("removing the temporary directory");
        }
    }
}
