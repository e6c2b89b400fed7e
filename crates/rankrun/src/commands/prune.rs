//! `rankrun prune`: removes the records of old runs.

use crate::runs::Queue;
use crate::views;
use anyhow::{Context, Result, bail};

use rankrun_model::{Environment, FORMAT};
use rankrun_rundir::analysis::Run;
use rankrun_rundir::sweep::Sweep;
use rankrun_rundir::{KnownRun, Liveness};
use rankrun_text as text;
use rankrun_text::size;
use serde::Serialize;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// Remove runs that ended longer ago than this, such as 30d or 12h
    #[arg(long, value_name = "DURATION", value_parser = age)]
    older_than: Option<Duration>,
    /// Keep this many of the latest runs, however old
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// Also remove runs that were given a place of their own, with --run-dir or run_dir
    #[arg(long)]
    everywhere: bool,
    /// Say what would be removed, and remove nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn age(text: &str) -> Result<Duration, text::ParseError> {
    if text.trim().parse::<f64>().is_ok_and(|number| number != 0.0) {
        return Err(text::ParseError::invalid(
            text,
            "a duration with a unit, such as 30d or 12h",
        ));
    }
    text::parse_duration(text)
}

#[derive(Serialize)]
struct Pruned {
    id: String,
    #[serde(with = "rankrun_text::os")]
    run_dir: PathBuf,
    bytes: u64,
    /// The job had put files of its own there, which stay.
    left_files: bool,
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    if options.older_than.is_none() && options.keep.is_none() {
        bail!("say which runs to remove, with --older-than 30d or --keep 20; --dry-run shows them");
    }
    let (host, root) = (
        rankrun_sys::process::host_name(),
        rankrun_rundir::root(env).unwrap_or_default(),
    );
    let mut pruned = Vec::new();
    let known: Vec<_> = rankrun_rundir::list(env)
        .into_iter()
        .rev()
        .skip(options.keep.unwrap_or(0))
        .collect();
    let queued = known
        .iter()
        .filter(|run| Queue::may_hold(&run.dir))
        .map(|run| Run::brief(run.dir.clone(), host.clone()));
    Queue::new(env).update(&mut queued.collect::<Vec<_>>());
    for KnownRun { id, time, dir } in known {
        let entry = root.join(id.as_str());
        let is_in_root =
            root.canonicalize().ok().as_deref() == dir.path().parent() && !entry.is_symlink();
        let ended = dir.heartbeat().unwrap_or(time.into());
        let is_old = options
            .older_than
            .is_none_or(|limit| ended.elapsed().is_ok_and(|age| age >= limit));
        if !is_old
            || !(is_in_root || options.everywhere)
            || dir.is_locked()
            || Queue::may_hold(&dir)
            || dir.liveness(&host) == Liveness::Running
        {
            continue;
        }
        let (run_dir, bytes) = (
            dir.path().to_owned(),
            dir.own_files().iter().map(|(_, bytes)| bytes).sum(),
        );
        let mut left_files = false;
        if !options.dry_run {
            left_files = !dir
                .remove_record()
                .with_context(|| format!("cannot remove the run in {}", run_dir.display()))?;
            if entry.is_symlink() {
                std::fs::remove_file(&entry)?;
            }
        }
        pruned.push(Pruned {
            id: id.to_string(),
            run_dir,
            bytes,
            left_files,
        });
    }
    for sweep in Sweep::list(env)
        .iter()
        .filter(|sweep| !options.dry_run && !sweep.is_starting())
    {
        if !sweep
            .trials
            .iter()
            .any(|trial| sweep.run_dir(trial).is_known())
        {
            sweep
                .remove_record()
                .with_context(|| format!("cannot remove {}", sweep.dir.display()))?;
        }
    }
    if options.json {
        views::print_json(
            &serde_json::json!({"format": FORMAT, "dry_run": options.dry_run, "runs": pruned}),
        )?;
        return Ok(0);
    }
    let mut out = views::stdout();
    for run in &pruned {
        let left = if run.left_files {
            " (the job's own files stay)"
        } else {
            ""
        };
        writeln!(out, "{}  {}{left}", run.run_dir.display(), size(run.bytes))?;
    }
    let verb = if options.dry_run {
        "Would remove"
    } else {
        "Removed"
    };
    writeln!(
        out,
        "{verb} {}, {}.",
        text::counted(pruned.len(), "run"),
        size(pruned.iter().map(|run| run.bytes).sum())
    )?;
    Ok(0)
}
