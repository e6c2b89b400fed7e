//! `rankrun slow`: which rank or host holds the others up.

use crate::views;
use anyhow::{Result, bail};
use rankrun_model::profile::StragglerReport;
use rankrun_model::{Answer, Environment, FORMAT, Request};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::{Run, Sources};
use rankrun_sys::process;
use rankrun_text as text;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// A run directory, id, job id or name [default: the latest run]
    run: Option<PathBuf>,
    #[command(flatten)]
    role: crate::runs::RoleChoice,
    /// How long to watch [default: 5, or as long as 5 steps take, up to 60]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn default_seconds(dir: &RunDir) -> u32 {
    let status = Run::open(dir.clone(), process::host_name(), Sources::default())
        .status()
        .ok();
    let step_seconds = status.and_then(|status| status.progress?.step_seconds);
    (step_seconds.unwrap_or(0.0) * 5.0).clamp(5.0, 60.0) as u32
}

fn describe(report: &StragglerReport, seconds: u32) -> String {
    let mut lines = vec![format!(
        "Watched {} for {seconds} s. A typical rank waits for the others {:.0}% of the time.",
        text::counted(report.ranks_seen, "rank"),
        report.waiting * 100.0
    )];
    for straggler in &report.stragglers {
        let always = match straggler.always {
            Some(true) => " It is always the one that is behind.",
            Some(false) => " At times another rank is further behind.",
            None => "",
        };
        lines.push(format!("Straggler: {}.{always}", straggler.what));
    }
    match report.stragglers.first() {
        Some(straggler) if straggler.frame.is_none() => lines.push(format!("  hint: with a spare node, `rankrun restart --save --exclude {}` replaces it", straggler.host)),
        Some(_) => {}
        None if report.rotating_cost > 0.0 => lines.push(format!(
            "No one rank is slow, but they take turns at it, which costs {:.0}% of the step time.\n  hint: look for uneven batches or garbage collection",
            report.rotating_cost * 100.0
        )),
        None => lines.push("No rank holds the others up.".into()),
    }
    lines.join("\n")
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let dir = options
        .role
        .one(&crate::runs::select_running(env, options.run.as_deref())?)?;
    let seconds = options.seconds.unwrap_or_else(|| default_seconds(&dir));
    let Answer::Stragglers(report) = super::request::ask(
        &dir,
        Request::Stragglers { seconds },
        Duration::from_secs(seconds.into()),
        env,
    )?
    else {
        bail!("{} gave no report", dir.path().display());
    };
    if report.ranks_seen < 2 && !report.missing.is_empty() {
        bail!("{}", report.missing.join("; "));
    }
    for why in &report.missing {
        writeln!(views::stderr(), "rankrun: warning: {why}")?;
    }
    if options.json {
        let mut json = serde_json::to_value(&report)?;
        json["format"] = FORMAT.into();
        views::print_json(&json)?;
    } else {
        writeln!(views::stdout(), "{}", describe(&report, seconds))?;
    }
    Ok(0)
}
