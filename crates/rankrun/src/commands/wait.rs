//! `rankrun wait`: waits for runs to end, and exits with their status.

use crate::runs::{self, Overview, Selected, SweepOverview};
use crate::views;
use anyhow::Result;
use rankrun_model::{Environment, FORMAT, exit_code};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// Runs or sweeps, by directory, id, job id or name [default: the latest]
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Give up after this long, with exit status 124; the runs go on
    #[arg(long, value_name = "DURATION", value_parser = rankrun_text::parse_duration)]
    timeout: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Says how each has ended, and gives the exit status.
pub fn wait_for(
    selected: &[Selected],
    timeout: Option<Duration>,
    json: bool,
    env: &Environment,
) -> Result<u8> {
    let has_ended = runs::until_ended(selected, timeout, env)?;
    let (mut all, mut lines) = (Vec::new(), String::new());
    for each in selected {
        let runs = match each {
            Selected::Sweep(sweep) => {
                let sweep = SweepOverview::read(sweep, env)?;
                lines += &(views::runs::sweep_heading(&sweep) + "\n");
                sweep.runs
            }
            Selected::Run(_) => each.overviews(env)?,
        };
        for run in runs
            .iter()
            .filter(|run| matches!(each, Selected::Run(_)) || run.what.is_some())
        {
            lines += &format!(
                "{}: {}{}\n",
                run.title(),
                run.state.name(),
                run.what
                    .as_ref()
                    .map(|what| format!(", since {what}"))
                    .unwrap_or_default()
            );
        }
        all.extend(runs);
    }
    if json {
        views::print_json(&serde_json::json!({"format": FORMAT, "ended": has_ended, "runs": all}))?;
    } else {
        views::stdout().write_all(lines.as_bytes())?;
    }
    Ok(if has_ended {
        Overview::exit_status(&all)
    } else {
        exit_code::TIME_OUT
    })
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    wait_for(
        &runs::select_each(env, &options.runs)?,
        options.timeout,
        options.json,
        env,
    )
}
