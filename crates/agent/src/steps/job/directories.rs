//! Makes, empties and shares folders. Each runs on a thread, since a file server may stall.

use super::Runner;
use rankrun_model::Cause;
use rankrun_model::spec::{Caches, Script, Template};
use rankrun_plan::{caches, cleaning};
use rankrun_text as text;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

fn empty(folder: &Path, precious: &[(&str, PathBuf)]) -> io::Result<()> {
    let folder = match fs::canonicalize(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        real => real?,
    };
    let real = |(what, path): &(_, PathBuf)| Some((*what, fs::canonicalize(path).ok()?));
    let precious: Vec<(&str, PathBuf)> = precious.iter().filter_map(real).collect();
    let precious: Vec<_> = precious
        .iter()
        .map(|(what, path)| (*what, path.as_path()))
        .collect();
    if let Some(why) = cleaning::refusal_reason(&folder, &precious) {
        return Err(io::Error::other(format!("refused, since {why}")));
    }
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        let removed = if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            fs::remove_dir_all(entry.path())
        } else {
            fs::remove_file(entry.path())
        };
        match removed {
            // Another node that shares the directory is emptying it too, or has finished.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty
                ) => {}
            removed => removed?,
        }
    }
    Ok(())
}

/// `chmod -R g+w`, on what is this user's.
fn let_group_write(root: PathBuf) -> io::Result<()> {
    let (user, mut paths) = (nix::unistd::geteuid(), vec![root]);
    while let Some(path) = paths.pop() {
        let Some(found) = fs::symlink_metadata(&path)
            .ok()
            .filter(|found| !found.is_symlink())
        else {
            continue;
        };
        if found.uid() == user.as_raw() && found.mode() & 0o020 == 0 {
            fs::set_permissions(&path, PermissionsExt::from_mode(found.mode() | 0o020))?;
        }
        if found.is_dir() {
            paths.extend(
                fs::read_dir(&path)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path()),
            );
        }
    }
    Ok(())
}

impl Runner<'_> {
    async fn on_disk(
        &self,
        doing: &str,
        path: &Path,
        work: impl FnOnce(PathBuf) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Cause> {
        let target = path.to_owned();
        let task = rankrun_sys::tasks::on_thread(move || work(target));
        let why = match rankrun_sys::tasks::timeout(Script::DEFAULT_TIMEOUT, task).await {
            Ok(Ok(Ok(()))) => return Ok(()),
            Ok(Ok(Err(error))) => error.to_string(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("not done after {}", text::duration(Script::DEFAULT_TIMEOUT)),
        };
        Err(self.lacks(format!("cannot {doing} {}: {why}", path.display())))
    }

    pub(super) async fn make_dirs(&self, paths: Vec<PathBuf>) -> Result<(), Cause> {
        for path in paths {
            self.on_disk("create", &path, fs::create_dir_all).await?;
        }
        Ok(())
    }

    pub(super) async fn clean(&self, template: &Template) -> Result<(), Cause> {
        let (scope, group) = (self.scope(), self.group());
        let env = scope.environment();
        let is_empty = |field: &&str| {
            scope
                .fill(&Template::field(field), &env)
                .is_none_or(|value| value.is_empty())
        };
        if let Some(field) = template.fields().find(is_empty) {
            return Err(self.lacks(format!(
                "cannot empty {template}: refused, since {{{field}}} is empty"
            )));
        }
        let home = env.get("HOME").map(|home| text::to_path(home));
        let precious = [
            ("the home directory", home.as_ref()),
            ("the workspace", Some(&group.workdir)),
            ("the working directory", Some(&self.facts.cwd)),
            ("the job file", group.behaviour.spared_file.as_ref()),
            ("the run directory", Some(&self.run.dir)),
        ];
        let precious: Vec<_> = precious
            .into_iter()
            .filter_map(|(what, path)| Some((what, path?.clone())))
            .collect();
        self.on_disk("empty", &scope.path(template), move |path| {
            empty(&path, &precious)
        })
        .await
    }

    pub(super) async fn share(&self, template: &Template) -> Result<(), Cause> {
        let work = |path| fs::canonicalize(path).map_or(Ok(()), let_group_write);
        self.on_disk("let the group write to", &self.scope().path(template), work)
            .await
    }

    pub(super) async fn make_caches(&self, moved: &Caches) -> Result<(), Cause> {
        if moved.recreate {
            self.clean(&moved.root).await?;
        }
        let root = self.scope().path(&moved.root);
        if let Some(text) = caches::warning(moved, &root) {
            self.context.notice(format!("warning: {text}"));
        }
        // Where nodes share the root after all, another may be emptying it.
        match self.restore_caches().await {
            Err(_) if moved.recreate => self.make_dirs(vec![root]).await,
            made => made,
        }
    }

    pub(super) async fn restore_caches(&self) -> Result<(), Cause> {
        let folders = |moved: &Caches| caches::folders(moved, &self.scope().path(&moved.root));
        self.make_dirs(self.group().caches.iter().flat_map(folders).collect())
            .await
    }
}
