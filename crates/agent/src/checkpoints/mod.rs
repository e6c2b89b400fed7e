//! The first node's work in the checkpoint directory. It runs on threads, since a file server may stall.

mod watcher;

pub use watcher::SaveWatcher;

use crate::context::{Context, run_blocking};
use rankrun_checkpoint::Directory;
use rankrun_model::spec::{Completeness, Script};
use rankrun_model::{
    Cause, CheckpointChoice, CheckpointHistory, Environment, Kind, NodeFacts, RunInfo,
};
use rankrun_plan::Scope;
use rankrun_sys::process;
use rankrun_sys::tasks::timeout;
use rankrun_text as text;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);

/// Notes the job's checkpoint directory and the attempt's checkpoint in the facts.
pub fn settle(context: &Context, run: &RunInfo, facts: &mut NodeFacts, name: Option<&str>) {
    let group = &context.config.group;
    let Some(checkpoints) = &group.checkpoints else {
        return;
    };
    let dir = Scope {
        group,
        run,
        facts,
        position: None,
    }
    .path(&checkpoints.dir);
    let dir = facts.prepared.checkpoint_dir.get_or_insert(dir);
    // The name comes from the coordinator, which must not point the ranks elsewhere.
    let is_inside = |name: &PathBuf| {
        name.components()
            .all(|part| matches!(part, Component::Normal(_)))
    };
    let path = name
        .map(text::to_path)
        .filter(is_inside)
        .map(|name| dir.join(name));
    facts.prepared.checkpoint = Some(path.map(text::from_os).unwrap_or_default());
}

/// A script that could not run is an error, so that a typo does not make every checkpoint incomplete.
async fn run_command(
    context: &Context,
    script: &str,
    checkpoint: &Path,
    cwd: &Path,
    mut env: Environment,
) -> io::Result<bool> {
    const TELL_STATUS: &str =
        r#""$@" >&2; status=$?; case $status in 126|127) exit $status;; esac; echo $status"#;
    let path = text::from_os(checkpoint);
    let words = |words: &[&str]| Vec::from_iter(words.iter().copied().map(text::to_os));
    let argv = [
        words(&["/bin/sh", "-c", TELL_STATUS, "sh"]),
        crate::steps::job::shell_of(&context.config.env),
        words(&["-ec", script, "checkpoints.complete.run", &path]),
    ];
    env.insert("RANKRUN_CHECKPOINT".into(), path);
    let mut command = process::command(&argv.concat(), &env);
    command.current_dir(cwd);
    Ok(context
        .worker
        .children
        .ask(command, COMMAND_TIMEOUT)
        .await?
        .trim()
        == "0")
}

/// Only this thread may start processes, so the directory's threads hand their commands to it.
fn open(context: &Rc<Context>, run: &RunInfo, facts: &NodeFacts) -> Option<Arc<Directory>> {
    let group = &context.config.group;
    let (spec, path) = (
        group.checkpoints.clone()?,
        facts.prepared.checkpoint_dir.clone()?,
    );
    let (sender, requests) =
        async_channel::unbounded::<(PathBuf, mpsc::Sender<io::Result<bool>>)>();
    if let Completeness::Run(script) = spec.complete.clone() {
        let scope = Scope {
            group,
            run,
            facts,
            position: None,
        };
        let (context, cwd, mut env) = (
            Rc::clone(context),
            scope.start_dir().to_owned(),
            scope.environment(),
        );
        env.extend(scope.step_variables());
        tokio::task::spawn_local(async move {
            while let Ok((checkpoint, answer)) = requests.recv().await {
                drop(
                    answer
                        .send(run_command(&context, &script, &checkpoint, &cwd, env.clone()).await),
                );
            }
        });
    }
    let command = move |checkpoint: &Path| {
        let (answer, answered) = mpsc::channel();
        sender
            .try_send((checkpoint.into(), answer))
            .map_err(io::Error::other)?;
        answered.recv().map_err(io::Error::other)?
    };
    Some(Arc::new(Directory {
        path,
        spec,
        command: Box::new(command),
    }))
}

async fn before_attempt<T: Send + 'static>(
    directory: &Arc<Directory>,
    host: &str,
    work: impl FnOnce(&Directory) -> io::Result<T> + Send + 'static,
) -> Result<T, Cause> {
    let shared = Arc::clone(directory);
    let why = match timeout(Script::DEFAULT_TIMEOUT, run_blocking(move || work(&shared))).await {
        Ok(Ok(outcome)) => return Ok(outcome),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("not done after {}", text::duration(Script::DEFAULT_TIMEOUT)),
    };
    let context = format!(
        "{host} cannot examine the checkpoints in {}",
        directory.path.display()
    );
    Err(Cause::of_error(Kind::Environment, context, why).on(host))
}

pub async fn choose(
    context: &Rc<Context>,
    run: &RunInfo,
    facts: &mut NodeFacts,
    history: CheckpointHistory,
) -> Result<CheckpointChoice, Cause> {
    settle(context, run, facts, None);
    let Some(directory) = open(context, run, facts) else {
        return Ok(CheckpointChoice::default());
    };
    let (sender, notices) = mpsc::channel();
    let choose = move |directory: &Directory| {
        directory.choose(&history, &mut |text| drop(sender.send(text)))
    };
    let choice = before_attempt(&directory, &facts.host, choose).await;
    let masker = context.config.group.masker(&facts.exported_env());
    for text in notices.try_iter() {
        context.notice(masker.text(&text));
    }
    choice
}
