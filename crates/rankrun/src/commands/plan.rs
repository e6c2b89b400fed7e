//! `rankrun plan`: shows a launch, and changes nothing.

use crate::launch::Job;
use crate::plan::{self, preview::Preview};
use crate::views;
use anyhow::Result;
use rankrun_config::torchrun::Flags;
use rankrun_model::spec::JobDraft;
use rankrun_model::{Environment, FORMAT, RunState};
use rankrun_rundir::stored::StoredJob;
use rankrun_text as text;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

fn write_plan(
    out: &mut impl Write,
    flags: &Flags,
    draft: &JobDraft,
    state: RunState,
    env: Environment,
) -> Result<()> {
    let launch = plan::assumed_launch(draft, state, env)?;
    for group in launch.groups() {
        let (stored, _) = StoredJob::new(
            &launch.job,
            group.spec,
            &launch.state,
            &launch.job.masker(&launch.env),
        );
        let masked = stored.load().0.finish();
        let steps: Vec<_> = masked
            .groups
            .iter()
            .flat_map(|group| plan::steps(&masked, group))
            .collect();
        let preview = Preview::new(&launch, group)?;
        if flags.has("json") {
            views::plan::write_json(out, &steps, &preview)?;
        } else {
            views::plan::write_text(out, group.mode, &steps, &preview)?;
        }
    }
    Ok(())
}

/// Each trial's command, and then the whole plan of the first. JSON has the plans of all.
fn write_sweep(
    out: &mut impl Write,
    flags: &Flags,
    jobs: Vec<Job>,
    env: &Environment,
) -> Result<()> {
    let shown = |job: &Job| {
        let (masker, group) = (job.draft.finish().masker(env), &job.draft.group);
        let words = group
            .command
            .words
            .iter()
            .chain(group.arguments.iter().flat_map(|argument| &argument.0));
        let settings: Environment = job
            .swept
            .iter()
            .map(|(name, value)| (name.clone(), masker.variable(name, value)))
            .collect();
        (
            settings,
            masker.arguments(&words.map(ToString::to_string).collect::<Vec<_>>()),
        )
    };
    if !flags.has("json") {
        let rows = jobs.iter().map(shown).map(|(settings, words)| {
            vec![views::runs::settings(&settings), text::shell_line(&words)]
        });
        writeln!(
            out,
            "A sweep of {}:\n\n{}\nThe first of them:\n",
            text::counted(jobs.len(), "run"),
            text::table(rows)
        )?;
        return write_plan(
            out,
            flags,
            &jobs[0].draft,
            jobs[0].state.clone(),
            env.clone(),
        );
    }
    write!(out, "{{\"format\":{FORMAT},\"runs\":[")?;
    for (position, job) in jobs.into_iter().enumerate() {
        write!(
            out,
            "{}{{\"settings\":{},\"plan\":",
            if position > 0 { "," } else { "" },
            serde_json::to_string(&shown(&job).0)?
        )?;
        write_plan(out, flags, &job.draft, job.state, env.clone())?;
        write!(out, "}}")?;
    }
    Ok(writeln!(out, "]}}")?)
}

pub fn run(flags: &Flags, mut jobs: Vec<Job>, env: Environment) -> Result<u8> {
    // `Stdout` would search megabytes of JSON for a line's end.
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut out = io::BufWriter::with_capacity(1 << 16, views::MayClose(stdout));
    if jobs[0].swept.is_empty() {
        let Job { draft, state, .. } = jobs.remove(0);
        write_plan(&mut out, flags, &draft, state, env)?;
    } else {
        write_sweep(&mut out, flags, jobs, &env)?;
    }
    out.flush()?;
    Ok(0)
}
