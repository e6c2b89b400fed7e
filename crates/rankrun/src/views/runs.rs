//! Several runs as a table.

use super::figures::{self, span};
use crate::runs::{Overview, SweepOverview};
use rankrun_model::Environment;
use rankrun_text as text;

pub fn settings(settings: &Environment) -> String {
    let words: Vec<_> = settings
        .iter()
        .map(|(name, value)| format!("{name}={}", text::shell_word(&text::plain(value, " "))))
        .collect();
    words.join(" ")
}

fn state(run: &Overview) -> String {
    let reason = run
        .queue
        .as_ref()
        .and_then(|waiting| waiting.reason.as_ref());
    reason.map_or(run.state.name().into(), |reason| {
        format!("{} ({reason})", run.state.name())
    })
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn list(runs: &[Overview]) -> String {
    let zone = jiff::tz::TimeZone::system();
    let time = |time: jiff::Timestamp| time.to_zoned(zone.clone()).strftime("%F %T").to_string();
    let row = |run: &Overview| {
        let expected = run
            .queue
            .as_ref()
            .and_then(|waiting| waiting.expected_start);
        [
            run.id.clone(),
            cell(run.job_id.as_ref()),
            expected.map_or_else(
                || time(run.started),
                |start| format!("{} (expected)", time(start)),
            ),
            cell(run.seconds.map(span)),
            state(run),
            cell(run.exit_code),
            cell(run.kind),
            cell(run.loss.map(figures::number)),
            run.name.clone(),
            cell(Some(settings(&run.settings)).filter(|shown| !shown.is_empty())),
        ]
    };
    let heading = [
        "RUN", "JOB", "STARTED", "TOOK", "STATE", "EXIT", "CAUSE", "LOSS", "NAME", "SETTINGS",
    ];
    text::table(figures::without_empty_columns(
        heading,
        runs.iter().map(row).collect(),
    ))
}

pub fn sweep_heading(sweep: &SweepOverview) -> String {
    let counts: Vec<_> = sweep
        .counts
        .iter()
        .map(|(state, count)| format!("{count} {state}"))
        .collect();
    format!(
        "{} {}: {}; {}: {}",
        sweep.name,
        sweep.id,
        sweep.state.name(),
        text::counted(sweep.runs.len(), "run"),
        counts.join(", ")
    )
}

pub fn sweep(sweep: &SweepOverview) -> String {
    format!("{}\n\n{}", sweep_heading(sweep), list(&sweep.runs))
}

/// With its heading. Each run's `settings` are those in which the runs differ.
pub fn comparison(runs: &[Overview]) -> Vec<Vec<String>> {
    let names =
        std::collections::BTreeSet::from_iter(runs.iter().flat_map(|run| run.settings.keys()));
    let heading = ["RUN"]
        .into_iter()
        .chain(names.iter().map(|name| name.as_str()))
        .chain(["STATE", "CAUSE", "TOOK", "STEP", "LOSS"]);
    let row = |run: &Overview| {
        let values = names
            .iter()
            .map(|name| cell(run.settings.get(*name).map(|value| text::plain(value, " "))));
        let outcome = [
            run.state.name().into(),
            cell(run.kind),
            cell(run.seconds.map(span)),
            cell(run.step),
            cell(run.loss.map(figures::number)),
        ];
        [run.id.clone()]
            .into_iter()
            .chain(values)
            .chain(outcome)
            .collect()
    };
    [heading.map(String::from).collect()]
        .into_iter()
        .chain(runs.iter().map(row))
        .collect()
}
