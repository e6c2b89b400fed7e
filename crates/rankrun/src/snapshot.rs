//! Takes the snapshot that a job file asks for, with the commit and the diff.

use anyhow::{Context, Result};
use rankrun_model::spec::JobSpec;
use rankrun_model::{Environment, RunState, TakenSnapshot};
use rankrun_rundir::snapshot::{MARK, Selection};
use rankrun_sys::command;
use rankrun_text as text;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Gives the directory, if it made one. A recorded job keeps the copy that it ran in.
pub fn take(job: &JobSpec, state: &mut RunState, env: &Environment) -> Result<Option<PathBuf>> {
    let Some(snapshot) = job.snapshot.as_ref().filter(|_| state.snapshot.is_none()) else {
        return Ok(None);
    };
    let git = |arguments: &[&str]| {
        let reply = command::ask(
            &[&["git", "-C", &text::from_os(&job.workdir)], arguments].concat(),
            env,
            "",
        );
        reply
            .ok()
            .filter(|reply| reply.succeeded)
            .map(|reply| reply.stdout)
    };
    let tracked = git(&["ls-files", "-z"]).unwrap_or_default();
    let selection = Selection {
        from: &job.workdir,
        exclude: &snapshot.exclude,
        include: &snapshot.include,
        tracked: tracked
            .split(|byte| *byte == 0)
            .map(|name| std::ffi::OsStr::from_bytes(name).into())
            .collect(),
    };
    let failed = || format!("cannot take the snapshot of {}", job.workdir.display());
    let copy = selection
        .copy_into(&snapshot.to, &job.name)
        .with_context(failed)?;
    let commit = git(&["rev-parse", "HEAD"]);
    let diff = git(&[
        "diff",
        "--binary",
        "--no-color",
        "--no-ext-diff",
        "--relative",
        "HEAD",
    ]);
    for (name, content) in [("commit", &commit), ("diff.patch", &diff)] {
        if let Some(content) = content {
            std::fs::write(copy.join(MARK).join(name), content).with_context(failed)?;
        }
    }

    state.snapshot = Some(TakenSnapshot {
        dir: copy.clone(),
        commit: commit.map(|said| text::decode(&said).trim().into()),
        modified: diff.is_some_and(|diff| !diff.is_empty()),
    });
    Ok(Some(copy))
}
