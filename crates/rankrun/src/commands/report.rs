//! `rankrun report`: a run as one HTML page.

use super::compare;
use super::status::Choice;
use crate::runs::{self, Selected};
use crate::views;
use crate::views::report::Report;
use anyhow::{Context, Result};
use rankrun_model::{Environment, FORMAT};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::{Run, Sources, Status, inputs, resources};
use rankrun_sys::process;
use rankrun_text as text;
use std::io::Write;
use std::path::PathBuf;

/// A page is read for longer than a status, so its curve is finer.
const CURVE_BUDGET: u64 = 2 << 20;

/// More curves than this cannot be told apart.
const MOST_CURVES: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    /// Further runs or sweeps, for one page that compares them all
    #[arg(value_name = "MORE")]
    others: Vec<PathBuf>,
    /// Write this file, or - for stdout [default: report.html in the run directory]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Show what differs from this run [default: the run of the same name before it]
    #[arg(long, value_name = "RUN")]
    compare: Option<PathBuf>,
    /// Print the page's path and the differences as JSON
    #[arg(long)]
    json: bool,
}

fn other_run(
    options: &Options,
    env: &Environment,
    status: &Status,
) -> Result<Option<(Run, Status)>> {
    let open = |dir| Run::open(dir, process::host_name(), Sources::default());
    if let Some(name) = &options.compare {
        let run = open(runs::select_run(env, Some(name)).context("--compare")?);
        return Ok(Some((run.clone(), run.status()?)));
    }
    let earlier = rankrun_rundir::list(env).into_iter().rev().filter(|run| {
        run.time < status.submitted.unwrap_or(status.started) && run.dir.holds_a_run()
    });
    let namesake = earlier
        .map(|run| open(run.dir))
        .find(|run| run.job.job.name == status.name);
    Ok(namesake.and_then(|run| Some((run.clone(), run.status().ok()?))))
}

/// Gives the path, unless the page went to stdout.
fn write_page(page: &str, options: &Options, default: PathBuf) -> Result<Option<PathBuf>> {
    let path = options.output.clone().unwrap_or(default);
    if path.as_os_str() == "-" {
        views::stdout().write_all(page.as_bytes())?;
        return Ok(None);
    }
    // The page shows the job's variables.
    views::write_file(&path, page.as_bytes(), &mut rankrun_sys::files::private()).with_context(
        || {
            format!(
                "cannot write {}; --output names another place",
                path.display()
            )
        },
    )?;
    if !options.json {
        writeln!(views::stdout(), "{}", path.display())?;
    }
    Ok(Some(path))
}

fn of_several(selected: &[Selected], options: &Options, env: &Environment) -> Result<u8> {
    let runs = compare::differing(selected, env)?;
    let mut best: Vec<_> = runs.iter().filter(|run| run.seconds.is_some()).collect();
    best.sort_by(|a, b| compare::by_loss(a, b));

    let curves: Vec<_> = best
        .into_iter()
        .take(MOST_CURVES)
        .map(|run| {
            Ok((
                run,
                options.choice.read(RunDir::at(&run.run_dir))?.status()?,
            ))
        })
        .collect::<Result<_>>()?;
    let (title, default) = match selected {
        [Selected::Sweep(sweep)] => (
            format!("{} {}", sweep.name, sweep.id),
            sweep.dir.join("report.html"),
        ),
        _ => (
            text::counted(runs.len(), "run"),
            runs[0].run_dir.join("comparison.html"),
        ),
    };
    if let Some(path) = write_page(
        &views::report::comparison(&title, &runs, &curves),
        options,
        default,
    )?
    .filter(|_| options.json)
    {
        views::print_json(
            &serde_json::json!({"format": FORMAT, "path": text::from_os(path), "runs": runs}),
        )?;
    }
    Ok(0)
}

fn read(run: &Run) -> Result<Report> {
    let (status, history) = run.read()?;
    Ok(Report {
        resources: resources::read(run, &status, &history),
        plans: history
            .attempts
            .last()
            .map(|last| inputs::plans(&run.dir, last.number))
            .unwrap_or_default(),
        job: run.job_keys(),
        variables: run.variables(),
        differences: Vec::new(),
        other: None,
        roles: Vec::new(),
        status,
        history,
    })
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let selected = runs::select_each(
        env,
        &Vec::from_iter(options.choice.run.iter().chain(&options.others)),
    )?;
    runs::Queue::for_whole_records(env)
        .update_mirrors(&Vec::from_iter(selected.iter().flat_map(Selected::dirs)));
    let [Selected::Run(dir)] = &selected[..] else {
        return of_several(&selected, options, env);
    };
    let mut run = options.choice.open(dir.clone(), env)?.run;
    run.curve_budget = CURVE_BUDGET;
    let chosen = options
        .choice
        .role
        .all(dir)?
        .into_iter()
        .filter(|role| role.dir.holds_a_run());
    let mut report = read(&run)?;
    report.roles = chosen
        .map(|role| read(&run.of_role(&role)))
        .collect::<Result<_>>()?;
    if let Some((other, status)) = other_run(options, env, &report.status)? {
        (report.differences, report.other) = (run.differences(&other), Some(status));
    }
    if let Some(path) = write_page(&report.page(), options, run.dir.path().join("report.html"))?
        .filter(|_| options.json)
    {
        let compared = report.other.map(|other| other.id);
        views::print_json(
            &serde_json::json!({"format": FORMAT, "path": text::from_os(path), "compared_with": compared, "differences": report.differences}),
        )?;
    }
    Ok(0)
}
