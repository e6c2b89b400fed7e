//! `rankrun list`: the recorded runs, newest first.

use crate::views;
use anyhow::Result;
use jiff::Timestamp;
use rankrun_model::{Environment, FORMAT, Kind, RunInfo};
use rankrun_rundir::Liveness;
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::History;
use rankrun_rundir::analysis::RunPhase;
use serde::Serialize;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    id: String,
    name: String,
    started: Timestamp,

    state: &'static str,
    exit_code: Option<u8>,
    kind: Option<Kind>,
    #[serde(with = "rankrun_text::os")]
    run_dir: PathBuf,
}

fn describe((info, dir): (RunInfo, RunDir), host: &str) -> Row {
    let (is_locked, liveness) = (dir.is_locked(), dir.liveness(host));
    let summary = dir.summary().ok().flatten();
    let is_held = liveness == Liveness::Running
        && History::read(&dir).is_ok_and(|history| history.held.is_some());
    Row {
        id: info.id.to_string(),
        name: dir.job().unwrap_or_default().load().0.job.name,
        started: info.started,
        state: RunPhase::of(liveness, is_locked, is_held, summary.as_ref()).name(),
        exit_code: summary.as_ref().map(|summary| summary.exit_code),
        kind: summary
            .and_then(|summary| summary.cause)
            .map(|cause| cause.kind),
        run_dir: dir.path().into(),
    }
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let host = rankrun_sys::process::host_name();
    let runs: Vec<_> = rankrun_rundir::list(env)
        .into_iter()
        .rev()
        .map(|run| describe(run, &host))
        .collect();
    if options.json {
        views::print_json(&serde_json::json!({"format": FORMAT, "runs": runs}))?;
        return Ok(0);
    }
    let zone = jiff::tz::TimeZone::system();
    let cells = |run: Row| {
        let started = run
            .started
            .to_zoned(zone.clone())
            .strftime("%F %T")
            .to_string();
        let (code, kind) = (
            run.exit_code.map(|code| code.to_string()),
            run.kind.map(|kind| kind.to_string()),
        );
        vec![
            run.id,
            started,
            run.state.into(),
            code.unwrap_or_default(),
            kind.unwrap_or_default(),
            run.name,
        ]
    };
    let header = ["RUN", "STARTED", "STATE", "EXIT", "CAUSE", "NAME"]
        .map(String::from)
        .to_vec();
    let rows: Vec<_> = std::iter::once(header)
        .chain(runs.into_iter().map(cells))
        .collect();
    views::stdout().write_all(rankrun_text::table(rows).as_bytes())?;
    Ok(0)
}
