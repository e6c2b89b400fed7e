//! Lets a process of the same user on this host read what another has published, and enter its container.

use crate::Ignore;
use nix::sched::{CloneFlags, setns};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// It can be found for as long as the file is open, and no disk ever holds it.
pub fn publish(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
    file.write_all(content).map(|()| file)
}

pub struct Neighbour(PathBuf);

fn entries(dir: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

impl Neighbour {
    /// The process that has published under this name, with the content.
    pub fn find(name: &str) -> Option<(Self, Vec<u8>)> {
        let link = PathBuf::from(format!("/memfd:{name} (deleted)"));
        // Root could read any user's, and would then run what that user wants.
        let mut own = entries("/proc".into()).filter(|process| {
            process
                .metadata()
                .is_ok_and(|found| found.uid() == super::user_id())
        });
        own.find_map(|process| {
            let file = entries(process.join("fd"))
                .find(|file| fs::read_link(file).is_ok_and(|target| target == link))?;
            Some((Self(process), fs::read(file).ok()?))
        })
    }

    /// A path as that process sees it.
    pub fn path(&self, absolute: &std::path::Path) -> PathBuf {
        self.0
            .join("root")
            .join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    /// Gives this process the other's view of the file systems. Call it before any thread exists.
    pub fn join_container(&self) -> io::Result<()> {
        let (root, mut namespaces) = (File::open(self.0.join("root"))?, Vec::new());
        for (name, kind) in [
            ("ns/user", CloneFlags::CLONE_NEWUSER),
            ("ns/mnt", CloneFlags::CLONE_NEWNS),
        ] {
            if fs::read_link(self.0.join(name))? != fs::read_link(format!("/proc/self/{name}"))? {
                namespaces.push((File::open(self.0.join(name))?, kind));
            }
        }
        for (namespace, kind) in &namespaces {
            setns(namespace, *kind)?;
        }
        if !namespaces.is_empty() {
            nix::unistd::fchdir(root)
                .and_then(|()| nix::unistd::chroot("."))
                .ignore("taking the container's root");
        }
        Ok(())
    }
}
