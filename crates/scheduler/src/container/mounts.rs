//! The directories that a container must share with its host.

use crate::error::Error;
use rankrun_model::spec::{Container, GroupSpec, JobSpec, Mount, Piece, Template, paths};
use rankrun_model::{ContainerState, Environment};
use rankrun_text as text;
use std::path::{Path, PathBuf};

/// The part of a directory's path that is the same on every node.
fn fixed_part(path: &Template) -> Option<PathBuf> {
    match &path.0[..] {
        [Piece::Text(whole)] => Some(text::to_path(whole)),
        [Piece::Text(start), ..] => Some(paths::directory_of(start)),
        _ => None,
    }
}

/// Directories that the job writes to. They must exist on the host before they can be passed in.
///
/// `runs` holds the run directories. Without `has_workdir`, that directory is the image's own.
pub fn output_folders(
    job: &JobSpec,
    group: &GroupSpec,
    start_dir: &Path,
    runs: Option<PathBuf>,
    has_workdir: bool,
    env: &Environment,
) -> Vec<PathBuf> {
    let dirs = &group.dirs;
    let named = (dirs
        .create
        .iter()
        .chain(&dirs.clean)
        .chain(&dirs.group_writable))
    .chain(group.caches.iter().map(|caches| &caches.root))
    .chain(group.checkpoints.iter().map(|checkpoints| &checkpoints.dir))
    .filter_map(fixed_part);
    let log_files = group
        .logs
        .path
        .iter()
        .filter_map(|path| match path.0.first()? {
            Piece::Text(start) => Some(paths::directory_of(start)),
            Piece::Field { .. } => None,
        });
    let run_dir = job.run_dir.clone().or_else(|| {
        Some(paths::absolute(
            &fixed_part(job.run_dir_pattern.as_ref()?)?,
            &group.workdir,
            env,
        ))
    });
    let own = [group.logs.dir.clone(), run_dir, runs];
    let folders = named.chain(log_files).chain(own.into_iter().flatten());
    let mut folders: Vec<_> = folders
        .map(|path| paths::absolute(&path, start_dir, env))
        .collect();
    let is_images = |path: &Path| !has_workdir && path.starts_with(&group.workdir);
    folders.retain(|path| path != "/" && path != "/dev/null" && !is_images(path));
    folders
}

/// The user's mounts, and those of the paths that must look the same inside.
pub fn mounts(container: &Container, state: &ContainerState) -> Result<Vec<Mount>, Error> {
    let binary = std::env::current_exe().map_err(Error::io("cannot find the rankrun binary"))?;
    let mut shared = [&state.inputs[..], &state.outputs, &[binary]].concat();

    shared.sort();
    let mut mounts: Vec<Mount> = Vec::new();
    for path in shared {
        let mut known = mounts
            .iter()
            .chain(container.mounts.iter().filter(|own| own.target == path));
        if !known.any(|mount| path.starts_with(&mount.target)) {
            mounts.push(Mount {
                source: path.clone(),
                target: path,
                read_only: false,
            });
        }
    }
    mounts.extend(container.mounts.iter().cloned());
    // A directory must be mounted before what is inside it.
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(mounts)
}

/// Both runtimes take `SOURCE:TARGET[:ro]` and neither can quote these.
pub fn mount_word(mount: &Mount, forbidden: &[char]) -> Result<String, Error> {
    let (source, target) = (&text::from_os(&mount.source), &text::from_os(&mount.target));
    match [source, target]
        .iter()
        .find(|path| path.contains(forbidden))
    {
        Some(path) => Err(Error::Usage(format!(
            "{path:?} cannot be passed into the container: it holds one of {forbidden:?}"
        ))),
        None => Ok(format!(
            "{source}:{target}{}",
            if mount.read_only { ":ro" } else { "" }
        )),
    }
}
