//! Activates conda, venv and uv environments, at once or when `once` has made them.

use super::Runner;
use super::shell::Call;
use rankrun_model::spec::{Script, SetupAction, Uv, paths};
use rankrun_model::{Cause, Kind, PythonEnvironment};
use rankrun_plan::{Scope, activation, builds_once};
use rankrun_text as text;
use std::path::{Path, PathBuf};
use std::time::Duration;

fn has(folder: &Path, name: &str) -> bool {
    folder.join(name).exists()
}

/// Where uv keeps a project's environment: beside the lock file, which a workspace shares.
fn uv_environment(uv: &Uv, scope: &Scope) -> Option<PathBuf> {
    let env = scope.environment();
    let start = paths::absolute(&uv.project, &scope.facts.cwd, &env);
    let project = start
        .ancestors()
        .find(|folder| folder.join("pyproject.toml").is_file());
    let project = project.or((!uv.optional).then_some(&start))?;
    let root = project
        .ancestors()
        .find(|folder| folder.join("uv.lock").is_file())
        .unwrap_or(project);
    let named = env
        .get("UV_PROJECT_ENVIRONMENT")
        .filter(|named| !named.is_empty());
    Some(paths::absolute(
        &text::to_path(named.map_or(".venv", String::as_str)),
        root,
        &env,
    ))
}

/// The environment that a setup step names. `None` where it is optional and absent.
pub fn named(action: &SetupAction, scope: &Scope) -> Option<PythonEnvironment> {
    match action {
        SetupAction::Venv(path) => Some(PythonEnvironment::Venv(scope.path(path))),
        SetupAction::Uv(uv) => {
            let prefix = uv_environment(uv, scope)?;
            (!uv.optional || has(&prefix, "pyvenv.cfg")).then_some(PythonEnvironment::Venv(prefix))
        }
        SetupAction::Conda(name) => {
            let (typed, path) = (scope.fill(name, &scope.environment())?, scope.path(name));
            let is_path = typed.contains('/') || typed.starts_with('.') || has(&path, "conda-meta");
            Some(PythonEnvironment::Conda(if is_path {
                path
            } else {
                text::to_path(&typed)
            }))
        }
        _ => None,
    }
}

fn exists(environment: &PythonEnvironment) -> bool {
    match environment {
        PythonEnvironment::Venv(prefix) => has(prefix, "bin/python"),
        PythonEnvironment::Conda(name) => name.is_relative() || has(name, "conda-meta"),
    }
}

impl Runner<'_> {
    pub(super) async fn activate(
        &mut self,
        action: &SetupAction,
        timeout: Duration,
    ) -> Result<(), Cause> {
        match named(action, &self.scope()) {
            Some(wanted) if !exists(&wanted) && builds_once(self.group()) => {
                self.facts.prepared.awaited.push(wanted)
            }
            Some(wanted) => self.enter(wanted, timeout).await?,
            None => {}
        }
        Ok(())
    }

    pub(super) async fn activate_new(&mut self, last_chance: bool) -> Result<(), Cause> {
        for wanted in std::mem::take(&mut self.facts.prepared.awaited) {
            // Reading its parent makes an NFS client forget that the directory was missing.
            let _ = wanted.name().parent().map(std::fs::read_dir);
            if exists(&wanted) || last_chance {
                self.enter(wanted, Script::DEFAULT_TIMEOUT).await?
            } else {
                self.facts.prepared.awaited.push(wanted)
            }
        }
        Ok(())
    }

    async fn enter(
        &mut self,
        mut wanted: PythonEnvironment,
        timeout: Duration,
    ) -> Result<(), Cause> {
        let group = self.group();
        // A snapshot leaves out what git ignores, and an environment cannot be moved anyway.
        if !exists(&wanted)
            && let Ok(rest) = wanted.name().strip_prefix(self.scope().start_dir())
        {
            let original = group.workdir.join(rest);
            let (PythonEnvironment::Venv(name) | PythonEnvironment::Conda(name)) = &mut wanted;
            *name = original;
        }
        if !exists(&wanted) {
            let cause = self.lacks(format!(
                "there is no Python environment in {}",
                wanted.name().display()
            ));
            return Err(cause.advise("Create it on a disk that every node has: by hand, in hooks.once, or with setup.uv.sync."));
        }
        let changes = match &wanted {
            PythonEnvironment::Venv(prefix) => activation::venv(prefix, &self.facts.env),
            PythonEnvironment::Conda(name) => {
                let call = Call::new("setup.conda", "conda", &[name.as_path()], timeout);
                self.call(&call, Kind::Environment).await?.changes
            }
        };
        self.facts.set_up(changes);
        Ok(())
    }

    pub(super) async fn sync(&self, uv: &Uv, timeout: Duration) -> Result<(), Cause> {
        let mut call = Call::new(
            "setup.uv.sync",
            "command",
            &["uv", "sync", "--project"],
            timeout,
        );
        call.arguments.push(uv.project.clone().into());
        call.arguments
            .extend(uv.sync.iter().flatten().map(|word| text::to_os(word)));
        self.call(&call, Kind::Environment).await.map(drop)
    }
}
