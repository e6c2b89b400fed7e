//! `rankrun plan`: shows a launch, and changes nothing.

use crate::launch::Job;
use crate::plan::{self, preview::Preview};
use crate::runs::RoleChoice;
use crate::views;
use anyhow::{Result, ensure};
use rankrun_config::torchrun::Flags;
use rankrun_model::spec::JobDraft;
use rankrun_model::{Environment, FORMAT, RunState};
use rankrun_rundir::stored::StoredJob;
use rankrun_scheduler::{GroupLaunch, Launch};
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
    if !launch.job.has_roles() {
        return launch.groups().try_for_each(|group| {
            write_group(out, flags, &launch, group, &format!("\"format\":{FORMAT}"))
        });
    }
    let choice = RoleChoice {
        role: flags.text("role").map(String::from),
    };
    let chosen = Vec::from_iter(launch.groups().filter_map(|group| {
        Some((
            group,
            group
                .spec
                .role
                .as_ref()
                .filter(|role| choice.includes(role))?,
        ))
    }));
    ensure!(!chosen.is_empty(), "--role: the job has no such role");
    if !flags.has("json") {
        writeln!(
            out,
            "Nodes, with their roles:\n\n{}",
            views::roles::layout(&launch, false).trim_end()
        )?;
        return chosen.into_iter().try_for_each(|(group, _)| {
            writeln!(out, "\n{}\n", views::roles::heading(group))?;
            write_group(out, flags, &launch, group, "")
        });
    }
    write!(out, "{{\"format\":{FORMAT},\"roles\":[")?;
    for (position, (group, role)) in chosen.into_iter().enumerate() {
        let about = serde_json::json!({
        "name": group.spec.name, "role": role.name, "replica": role.replicas.map(|_| role.replica), "service": role.service,
        "needs": role.needs, "ports": role.ports, "nodes": views::roles::nodes(&launch, group),
    }).to_string();
        write!(out, "{}", if position > 0 { "," } else { "" })?;
        write_group(out, flags, &launch, group, &about[1..about.len() - 1])?;
    }
    Ok(writeln!(out, "]}}")?)
}

/// `members` begin its JSON object.
fn write_group(
    out: &mut impl Write,
    flags: &Flags,
    launch: &Launch,
    group: GroupLaunch,
    members: &str,
) -> Result<()> {
    let (stored, _) = StoredJob::new(
        &launch.job.as_draft(Some(group.spec)),
        &launch.state,
        &launch.job.masker(&launch.env),
    );
    let masked = stored.load().0.finish();
    let (steps, preview) = (
        plan::steps(&masked, &masked.groups[0]),
        Preview::new(launch, group)?,
    );
    if flags.has("json") {
        views::plan::write_json(out, members, &steps, &preview)
    } else {
        views::plan::write_text(out, group.mode, &steps, &preview)
    }
}

/// Each trial's command, and then the whole plan of the first. JSON has the plans of all.
fn write_sweep(
    out: &mut impl Write,
    flags: &Flags,
    jobs: Vec<Job>,
    env: &Environment,
) -> Result<()> {
    let shown = |job: &Job| {
        let (masker, group) = (
            job.draft.finish().masker(env),
            job.draft
                .roles
                .iter()
                .find(|role| !role.is_service())
                .unwrap_or(&job.draft.group),
        );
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
