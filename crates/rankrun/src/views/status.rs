//! A run's status in a few lines.

use super::figures::{self, span};
use super::{Colour, paint};
use rankrun_rundir::analysis::goodput::{self, Use};
use rankrun_rundir::analysis::{RunPhase, Status};
use rankrun_text as text;
use rankrun_text::table;

const FLAGS_SHOWN: usize = 10;

fn state(status: &Status) -> String {
    let colour = match status.state {
        RunPhase::Running | RunPhase::Succeeded => Colour::Green,
        RunPhase::Pending | RunPhase::Held | RunPhase::Unconfirmed | RunPhase::Stopped => {
            Colour::Yellow
        }
        RunPhase::Lost | RunPhase::Failed => Colour::Red,
    };
    let (name, took) = (
        paint(status.state.name(), colour, &std::io::stdout()),
        span(status.seconds),
    );
    let silence = figures::age(status.until, jiff::Timestamp::now());
    match (status.state, status.exit_code) {
        (RunPhase::Pending, _) => {
            name + &status
                .queue
                .as_ref()
                .map(figures::waiting)
                .unwrap_or_default()
        }
        (_, code) if !status.has_begun => format!("{name}, exit status {}", code.unwrap_or(0)),
        (RunPhase::Running, _) => format!("{name} for {took}"),
        (RunPhase::Held, _) => format!(
            "{name} for another {}; `rankrun restart` runs it again",
            figures::age(status.until, status.held_until.unwrap_or(status.until))
        ),
        (RunPhase::Unconfirmed, _) => format!(
            "{name}: its launcher was alive {silence} ago, and holds no lock that this host can see"
        ),
        (_, Some(code @ 1..)) => format!("{name} after {took}, exit status {code}"),
        _ => format!("{name} after {took}"),
    }
}

pub fn show(status: &Status, nodes: bool, ranks: bool) -> String {
    let mut out = format!(
        "{}: {}",
        [&status.name, &status.id]
            .map(String::as_str)
            .join(" ")
            .trim(),
        state(status)
    );
    out.extend(status.cause.iter().map(super::outcome::explain));
    let mut line =
        |label: &str, text: String| out += &format!("\n  {:9} {text}", format!("{label}:"));
    let job = status
        .job_id
        .as_ref()
        .map(|id| format!(", as job {id}"))
        .unwrap_or_default();
    line(
        if status.has_begun {
            "started"
        } else {
            "queued"
        },
        figures::local_time(status.started) + &job,
    );
    if let Some(attempt) = status.attempt.filter(|_| status.roles.is_empty()) {
        line(
            "attempt",
            match (status.between_attempts, &status.restarted_after) {
                (true, Some(cause)) => format!("{attempt} has ended, since {}", cause.what),
                (true, None) => format!("{attempt} has ended"),
                (false, Some(cause)) => {
                    format!("{attempt}; the one before ended since {}", cause.what)
                }
                (false, None) => attempt.to_string(),
            },
        );
    }
    if status.has_begun {
        line("size", figures::size(status));
    }
    for role in &status.roles {
        if let Some(cause) = &role.restarted_after {
            line("restart", format!("of {}, after {}", role.name, cause.what));
        }
    }
    for at in status.breakpoints.iter().take(FLAGS_SHOWN) {
        line("paused", figures::breakpoint(at));
    }
    for (role, label) in [("member", "nodes"), ("idle", "idle"), ("lost", "lost")] {
        let hosts: Vec<&String> = status
            .nodes
            .iter()
            .filter(|node| node.role == role)
            .map(|node| &node.host)
            .collect();
        if !hosts.is_empty() {
            line(label, text::listed(&hosts));
        }
    }
    let silent: Vec<_> = status
        .nodes
        .iter()
        .filter_map(|node| {
            Some(format!(
                "{} for {}",
                node.host,
                figures::age(node.unreachable_since?, status.until)
            ))
        })
        .collect();
    if !silent.is_empty() {
        line("no answer", text::listed(&silent));
    }
    if let Some(progress) = &status.progress {
        let age = status
            .state
            .goes_on()
            .then(|| format!("; {} ago", figures::age(progress.time, status.until)));
        line(
            "progress",
            figures::progress(progress) + &age.unwrap_or_default(),
        );
    }
    if let Some(name) = &status.checkpoint {
        line("saved", name.clone());
    }
    if let Some(left) = figures::time_left(status) {
        line("left", left);
    }
    if status.attempt > Some(0) {
        let useful = goodput::total(&status.time, Use::Useful);
        line(
            "useful",
            format!("{} of {}", span(useful), span(status.seconds)),
        );
    }
    status
        .flags
        .iter()
        .take(FLAGS_SHOWN)
        .for_each(|flag| line("flag", flag.text.clone()));
    if let Some(more @ 1..) = status.flags.len().checked_sub(FLAGS_SHOWN) {
        line("flag", format!("and {more} more, which --json lists"));
    }
    if status.findings.iter().any(|finding| !finding.stops) {
        let checks = std::collections::BTreeSet::from_iter(
            status.findings.iter().map(|finding| finding.check.name()),
        );
        line(
            "checks",
            format!(
                "findings of {}, which the report shows",
                text::listed(&Vec::from_iter(checks))
            ),
        );
    }
    line("record", status.run_dir.display().to_string());
    out += "\n";
    let roles = if status.role.is_some() {
        std::slice::from_ref(status)
    } else {
        &status.roles
    };
    out.extend((!roles.is_empty()).then(|| format!("\n{}", table(figures::role_table(roles)))));
    out.extend(nodes.then(|| {
        format!(
            "\n{}",
            table(figures::node_table(&status.nodes, status.until))
        )
    }));
    out.extend(ranks.then(|| {
        format!(
            "\n{}",
            table(figures::rank_table(&status.ranks, status.until))
        )
    }));
    out
}
