//! `rankrun list`: the recorded runs, newest first.

use crate::runs::{Overview, overviews};
use crate::views;
use anyhow::Result;
use jiff::Timestamp;
use rankrun_model::{Environment, FORMAT};
use rankrun_rundir::analysis::RunPhase;
use rankrun_text as text;
use std::io::Write;

#[derive(clap::Args)]
pub struct Options {
    /// Only jobs of this name; a trailing * matches any ending
    #[arg(long)]
    name: Vec<String>,
    /// Only runs in these states
    #[arg(long, value_delimiter = ',', value_parser = RunPhase::NAMES)]
    state: Vec<String>,
    /// Only runs submitted or started since then: 2026-01-31, 2026-01-31T12:00, or an age such as 2d
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Only runs before then
    #[arg(long, value_name = "TIME", value_parser = time)]
    before: Option<Timestamp>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn time(typed: &str) -> Result<Timestamp, &'static str> {
    let local = || {
        Some(
            typed
                .parse::<jiff::civil::DateTime>()
                .ok()?
                .to_zoned(jiff::tz::TimeZone::system())
                .ok()?
                .timestamp(),
        )
    };
    let ago = || {
        Timestamp::now()
            .checked_sub(text::parse_duration(typed).ok()?)
            .ok()
    };
    typed
        .parse()
        .ok()
        .or_else(local)
        .or_else(ago)
        .ok_or("give a date such as 2026-01-31, or an age such as 2d")
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let known = rankrun_rundir::list(env).into_iter().rev();
    let known = known.filter(|run| {
        options.since.is_none_or(|since| run.time >= since)
            && options.before.is_none_or(|before| run.time < before)
    });
    let known = known.filter(|run| {
        options.name.is_empty() || text::matches_any(&options.name, &run.name().unwrap_or_default())
    });
    let mut runs = Vec::<Overview>::new();
    for read in overviews(known.map(|run| run.dir).collect(), env) {
        match read {
            Ok(run) => runs.extend(Some(run).filter(|run| {
                options.state.is_empty()
                    || options.state.iter().any(|state| state == run.state.name())
            })),
            Err(error) => rankrun_sys::report(format_args!("warning: {error:#}")),
        }
    }
    if options.json {
        views::print_json(&serde_json::json!({"format": FORMAT, "runs": runs}))?;
    } else {
        views::stdout().write_all(views::runs::list(&runs).as_bytes())?;
    }
    Ok(0)
}
