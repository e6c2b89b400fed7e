//! `rankrun restart` and `stacks`: requests to a running job.

use crate::runs::{self, Overview, Remote, RoleChoice};
use crate::views;
use anyhow::{Result, bail};
use rankrun_diagnose::hang;
use rankrun_model::stack_dump::StackDump;
use rankrun_model::{Answer, Environment, FORMAT, Request};
use rankrun_rundir::{Liveness, RunDir};
use rankrun_sys::process;
use rankrun_text as text;
use serde_json::{Value, json};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

pub(super) const TIMEOUT: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
pub struct RestartOptions {
    /// A run directory, id, job id or name [default: the only run that is pending or running]
    run: Option<PathBuf>,
    #[command(flatten)]
    role: RoleChoice,
    /// Ask for a checkpoint first, and restart once it is complete
    #[arg(long)]
    save: bool,
    /// Go on without these hosts: a,b or gpu[01-04]
    #[arg(long, value_name = "HOSTS")]
    exclude: Vec<String>,
}

#[derive(clap::Args)]
pub struct StacksOptions {
    /// A run directory, id, job id or name [default: the latest run]
    run: Option<PathBuf>,
    #[command(flatten)]
    role: RoleChoice,
    /// Only these ranks
    #[arg(short, long, value_delimiter = ',', value_name = "N,...")]
    rank: Vec<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The job needs the time `takes` to carry the request out.
pub(super) fn ask(
    dir: &RunDir,
    request: Request,
    takes: Duration,
    env: &Environment,
) -> Result<Answer> {
    let answer = match Remote::of(dir) {
        Some(remote) => remote.ask(dir, &request, takes + TIMEOUT, env)?,
        None => dir.ask(
            request,
            process::user_id(),
            &process::host_name(),
            takes + TIMEOUT,
        )?,
    };
    match answer {
        Answer::Refused(why) => bail!("{}: {why}", dir.path().display()),
        answer => Ok(answer),
    }
}

pub(super) fn is_over(dir: &RunDir) -> bool {
    dir.liveness(&process::host_name()) == Liveness::Over
}

pub fn restart(options: &RestartOptions, env: &Environment) -> Result<u8> {
    let selected = runs::select_active(env, options.run.as_deref(), "restart")?;
    let (dir, title) = (
        selected.clone().into_run()?,
        selected
            .overviews(env)?
            .iter()
            .map(Overview::title)
            .collect::<String>(),
    );
    let lists = options
        .exclude
        .iter()
        .map(|list| text::hostlist::expand(list));
    let (save, exclude) = (options.save, lists.collect::<Result<Vec<_>, _>>()?.concat());
    let is_planned = save || !exclude.is_empty();
    let request = if is_planned {
        Request::PlannedRestart { save, exclude }
    } else {
        Request::Restart
    };
    let (dirs, title) = match &options.role.role {
        Some(name) => (
            options
                .role
                .all(&dir)?
                .into_iter()
                .map(|role| role.dir)
                .collect(),
            format!("{name} of {title}"),
        ),
        None if is_planned => (vec![options.role.one(&dir)?], title),
        None => (vec![dir], title),
    };
    for dir in dirs {
        ask(&dir, request.clone(), Duration::ZERO, env)?;
    }
    let doing = if save {
        "will restart its ranks once a new checkpoint is complete"
    } else {
        "is restarting its ranks"
    };
    writeln!(views::stdout(), "{title} {doing}")?;
    Ok(0)
}

/// A run that has ended may have kept the stacks from before it was killed.
fn stack_dump(dir: &RunDir, env: &Environment) -> Result<StackDump> {
    let kept = || serde_json::from_slice(&std::fs::read(dir.path().join("stacks.json")).ok()?).ok();
    if let Some(stack_dump) = is_over(dir).then(kept).flatten() {
        writeln!(
            views::stderr(),
            "rankrun: the run has ended; these are the last stacks that were taken"
        )?;
        return Ok(stack_dump);
    }
    match ask(dir, Request::Stacks, Duration::ZERO, env)? {
        Answer::Stacks(stack_dump) => Ok(stack_dump),
        _ => bail!("{} gave no stacks", dir.path().display()),
    }
}

pub fn stacks(options: &StacksOptions, env: &Environment) -> Result<u8> {
    let dir = runs::select_running(env, options.run.as_deref())?;
    let roles = options.role.all(&dir)?;
    if roles.len() < 2 || !options.rank.is_empty() {
        let (json, text) = stacks_of(&options.role.one(&dir)?, options, env)?;
        return show(options, &json, &text);
    }
    let (mut all, mut texts) = (Vec::new(), Vec::new());
    for role in roles {
        let (mut json, text) = stacks_of(&role.dir, options, env)
            .unwrap_or_else(|why| (json!({"error": why.to_string()}), why.to_string()));
        texts.push(format!("==> {} <==\n{text}", role.name));
        json["name"] = role.name.into();
        all.push(json);
    }
    show(
        options,
        &json!({"format": FORMAT, "roles": all}),
        &texts.join("\n\n"),
    )
}

fn show(options: &StacksOptions, json: &Value, text: &str) -> Result<u8> {
    if options.json {
        views::print_json(json)?
    } else {
        writeln!(views::stdout(), "{text}")?
    }
    Ok(0)
}

/// As JSON and as text.
fn stacks_of(dir: &RunDir, options: &StacksOptions, env: &Environment) -> Result<(Value, String)> {
    let mut stack_dump = stack_dump(dir, env)?;
    if let Some(rank) = options
        .rank
        .iter()
        .find(|rank| !stack_dump.ranks.iter().any(|sight| sight.rank.0 == **rank))
    {
        bail!("there is no answer from rank {rank}");
    }
    let odd = hang::suspects(&stack_dump)
        .filter(|_| options.rank.is_empty() && stack_dump.ranks.len() > 1);
    stack_dump
        .ranks
        .retain(|sight| options.rank.is_empty() || options.rank.contains(&sight.rank.0));
    let odd_ones = odd.as_ref().map(|odd| &odd.ranks[..]).unwrap_or_default();
    let json = json!({"format": FORMAT, "ranks": stack_dump.ranks, "silent": stack_dump.silent, "odd_ones": odd_ones});
    let mut blocks: Vec<_> = hang::groups(&stack_dump)
        .iter()
        .map(|group| hang::describe(group, usize::MAX))
        .collect();
    let mut notes = hang::store_lines(&stack_dump);
    if let Some(odd) = odd {
        notes.extend(odd.evidence);
        notes.push(format!(
            "The odd one out: {} ({})",
            text::numbered("rank", odd.ranks.iter().map(|rank| rank.0)),
            odd.why
        ));
    }
    notes.extend(
        (!stack_dump.silent.is_empty())
            .then(|| format!("No answer from {}", text::listed(&stack_dump.silent))),
    );
    blocks.extend((!notes.is_empty()).then_some(notes));
    Ok((
        json,
        Vec::from_iter(blocks.iter().map(|lines| lines.join("\n"))).join("\n\n"),
    ))
}
