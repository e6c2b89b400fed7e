//! A run as one HTML page, with no script and nothing to fetch. `maud` escapes all that goes in.

mod comparison;
mod plot;

pub use comparison::comparison;

use super::curve::Curve;
use super::figures::{self, local_time, span};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plot::{Plot, Trace};
use rankrun_model::Cause;
use rankrun_rundir::analysis::goodput::{self, Use};
use rankrun_rundir::analysis::inputs::{self, Difference, Entries, Planned};
use rankrun_rundir::analysis::resources::{Resources, Series};
use rankrun_rundir::analysis::{AttemptHistory, History, Reading, Status};
use rankrun_text as text;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// The style sheet has this many colours for lines.
const TONES: u32 = 4;
/// A longer table is folded away.
const ROWS_IN_VIEW: usize = 16;
/// Of a list that can grow without end, the latest are shown.
const LATEST: usize = 100;

pub struct Report {
    pub status: Status,
    pub history: History,
    pub resources: Resources,
    /// Of the latest attempt.
    pub plans: Vec<Planned>,
    pub job: Entries,
    pub variables: Entries,
    pub other: Option<Status>,
    pub differences: Vec<Difference>,
    /// The roles to show, of a job that has any.
    pub roles: Vec<Report>,
}

/// A report is passed around, and a rank's last line, in the last column, may hold a secret.
fn without_output(mut ranks: Vec<Vec<String>>) -> Vec<Vec<String>> {
    if ranks
        .first()
        .and_then(|heading| heading.last())
        .is_some_and(|name| name == "LAST OUTPUT")
    {
        for row in &mut ranks {
            row.pop();
        }
    }
    ranks
}

fn latest<T>(items: &[T]) -> &[T] {
    &items[items.len().saturating_sub(LATEST)..]
}

/// The first row is the heading.
fn table(class: &str, rows: &[Vec<String>]) -> Markup {
    html! {
        div.scroll { table class=(class) {
            @for (position, row) in rows.iter().enumerate() {
                tr { @for cell in row { @if position == 0 { th { (cell) } } @else { td { (cell) } } } }
            }
        } }
    }
}

fn headed<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<Vec<String>> {
    [heading.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(Vec::from)
        .collect()
}

/// Nothing for a table without rows.
fn folded(title: &str, class: &str, rows: &[Vec<String>], open_up_to: usize) -> Markup {
    let count = rows.len() - 1;
    html! { @if count > 0 { details open[count <= open_up_to] { summary { (title) " (" (count) ")" } (table(class, rows)) } } }
}

fn cause(cause: &Cause) -> Markup {
    let ranks =
        |ranks: &[rankrun_model::Rank]| text::numbered("rank", ranks.iter().map(|rank| rank.0));
    let evidence: Vec<String> = cause
        .evidence
        .iter()
        .map(|line| text::visible(line.as_bytes()))
        .collect();
    html! {
        div.cause {
            p { strong { (cause.what) } " " code.faint { (cause.kind) } }
            @if !evidence.is_empty() { pre { (evidence.join("\n")) } }
            @if !cause.also.is_empty() { p { "The same fault: " (ranks(&cause.also)) "." } }
            @if !cause.victims.is_empty() { p { "Failed because of it: " (ranks(&cause.victims)) "." } }
            @if !cause.advice.is_empty() { p { "Next: " (cause.advice) } }
        }
    }
}

/// What two runs are compared by, beside their inputs.
fn results(status: &Status) -> Entries {
    let progress = status.progress.as_ref();
    let hosts: Vec<&String> = status.nodes.iter().map(|node| &node.host).collect();
    let results = [
        ("(outcome)", Some(status.state.name().into())),
        (
            "(cause)",
            status.cause.as_ref().map(|cause| cause.kind.to_string()),
        ),
        ("(time)", Some(span(status.seconds))),
        (
            "(attempts)",
            status.attempt.map(|last| (last + 1).to_string()),
        ),
        ("(ranks)", Some(status.ranks.len().to_string())),
        ("(hosts)", Some(text::listed(&hosts))),
        (
            "(last step)",
            progress.and_then(|progress| {
                Some(format!(
                    "{}{}",
                    progress.step?,
                    progress
                        .epoch
                        .map(|epoch| format!(" in epoch {epoch}"))
                        .unwrap_or_default()
                ))
            }),
        ),
        (
            "(last loss)",
            progress.and_then(|progress| progress.loss.map(figures::number)),
        ),
        (
            "(step time)",
            progress.and_then(|progress| progress.step_seconds.map(span)),
        ),
    ];
    results
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value?)))
        .collect()
}

impl Report {
    fn outcome(&self) -> Markup {
        let status = &self.status;
        html! {
            h1 { (status.name) " " span class={"state " (status.state.name())} { (status.state.name()) } }
            p {
                @if status.state.goes_on() { "For " } @else { "After " } (span(status.seconds))
                @if let Some(code @ 1..) = status.exit_code { ", with exit status " (code) }
                "; " (figures::size(status))
                @if let Some(progress) = &status.progress { "; " (figures::progress(progress)) } "."
            }
            p.faint {
                "Run " (status.id) ", started " (local_time(status.started))
                @if let Some(id) = &status.job_id { " as job " (id) } "."
            }
            @if let Some(found) = &status.cause { (cause(found)) }
            @if !status.flags.is_empty() {
                ul.flags {
                    @for flag in status.flags.iter().take(ROWS_IN_VIEW) { li { (flag.text) } }
                    @if status.flags.len() > ROWS_IN_VIEW { li { "and " (status.flags.len() - ROWS_IN_VIEW) " more" } }
                }
            }
        }
    }

    fn attempt_row(&self, attempt: &AttemptHistory) -> [String; 6] {
        let status = &self.status;
        let mut steps = status
            .readings
            .iter()
            .filter(|reading| reading.attempt == attempt.number)
            .filter_map(|reading| reading.step);
        let steps = steps
            .next()
            .map(|first| format!("{first} to {}", steps.next_back().unwrap_or(first)));
        let all_done = attempt.ranks().all(|(rank, _)| {
            attempt
                .exits
                .get(&rank)
                .is_some_and(|(exit, told)| exit.succeeded() && !told)
        });
        [
            attempt.number.to_string(),
            local_time(attempt.started),
            span(
                attempt
                    .ended
                    .unwrap_or(status.until)
                    .duration_since(attempt.started)
                    .as_secs_f64(),
            ),
            attempt.members.len().to_string(),
            steps.unwrap_or("-".into()),
            match (&attempt.cause, attempt.ended) {
                (Some(cause), _) => cause.what.clone(),
                (None, None) => status.state.name().into(),
                (None, Some(_)) if all_done => "succeeded".into(),
                (None, Some(_)) => "restarted".into(),
            },
        ]
    }

    fn timeline(&self) -> Markup {
        let (status, attempts) = (&self.status, latest(&self.history.attempts));
        let share = |seconds: f64| 100.0 * seconds / status.seconds.max(f64::MIN_POSITIVE);
        let useful = goodput::total(&status.time, Use::Useful);
        let totals =
            Use::ALL.map(|spent_on| (spent_on.name(), goodput::total(&status.time, spent_on)));
        let rows = attempts.iter().map(|attempt| self.attempt_row(attempt));
        html! {
            h2 { "Time" }
            p { strong { (span(useful)) " useful (" (format!("{:.0}", share(useful))) "%)" } ", " (span(status.seconds - useful)) " lost." }
            @for attempt in attempts {
                div.lane { "attempt " (attempt.number) div.track {
                    @for part in status.time.iter().filter(|part| part.attempt == attempt.number.0) {
                        span class=(part.spent_on.name()) title={(part.spent_on.name()) ": " (span(part.to - part.from))}
                            style=(format!("left:{:.2}%;width:{:.2}%", share(part.from), share(part.to - part.from))) {}
                    }
                } }
            }
            div.key { @for (name, seconds) in totals { @if seconds > 0.0 { span { i class=(name) {} (name) " " (span(seconds)) } } } }
            @if !attempts.is_empty() { (table("", &headed(["ATTEMPT", "STARTED", "TOOK", "NODES", "STEPS", "END"], rows))) }
            @for attempt in attempts.iter().filter(|attempt| attempt.cause != status.cause) {
                @if let Some(found) = &attempt.cause { details { summary { "Why attempt " (attempt.number) " ended" } (cause(found)) } }
            }
        }
    }

    fn step_plot(
        &self,
        title: &str,
        from_zero: bool,
        figure: fn(&Reading) -> Option<f64>,
    ) -> Option<Markup> {
        let curve = Curve::of(&self.status, figure)?;
        let other = self
            .other
            .as_ref()
            .and_then(|other| Curve::of(other, figure))
            .filter(|other| other.by_step == curve.by_step);
        let others = other
            .into_iter()
            .flat_map(|other| other.lines)
            .map(|(_, points)| Trace {
                class: "other".into(),
                points,
            });
        let own = curve.lines.into_iter().map(|(attempt, points)| Trace {
            class: format!("tone{}", attempt % TONES),
            points,
        });
        let x_name = if curve.by_step { "step" } else { "seconds" };
        Plot {
            title,
            x_name,
            from_zero,
            traces: others.chain(own).collect(),
        }
        .draw()
    }

    fn training(&self) -> Markup {
        let plots = [
            self.step_plot("Loss", false, |reading| reading.loss),
            self.step_plot("Seconds a step", true, |reading| reading.seconds),
        ];
        let attempts = &self.history.attempts;
        html! {
            h2 { "Training" }
            @match &self.status.progress {
                None => p.faint { "No step or loss was found. " code { "--pattern" } " and " code { "--events" } " say where to look." },
                Some(progress) => {
                    div.plots.large { @for plot in plots.iter().flatten() { (plot) } }
                    div.key {
                        @for attempt in &attempts[attempts.len().saturating_sub(TONES as usize)..] {
                            span { i class={"tone" (attempt.number.0 % TONES)} {} "attempt " (attempt.number) }
                        }
                        @if let Some(other) = self.other.as_ref().filter(|other| other.progress.is_some()) { span { i.other {} "run " (other.id) } }
                        span.faint { "From " (progress.source) "." }
                    }
                }
            }
        }
    }

    fn resource_plot(&self, series: &Series) -> Option<Markup> {
        let (unit, x_name) = match self.status.seconds {
            ..300.0 => (1.0, "seconds"),
            ..18_000.0 => (60.0, "minutes"),
            _ => (3600.0, "hours"),
        };
        let spreads: Vec<_> = series.spreads().collect();
        let upper = spreads
            .iter()
            .map(|spread| (spread.seconds / unit, spread.highest));
        let lower = spreads
            .iter()
            .rev()
            .map(|spread| (spread.seconds / unit, spread.lowest));
        let mean = spreads
            .iter()
            .map(|spread| (spread.seconds / unit, spread.mean));
        let traces = vec![
            Trace {
                class: "band".into(),
                points: upper.chain(lower).collect(),
            },
            Trace {
                class: "tone0".into(),
                points: mean.collect(),
            },
        ];
        Plot {
            title: series.title,
            x_name,
            from_zero: true,
            traces,
        }
        .draw()
    }

    fn resources(&self) -> Markup {
        let Resources { series, incidents } = &self.resources;
        let incidents = latest(incidents).iter().map(|(host, row)| {
            let what = match (row.kind.as_str(), row.detail.as_str()) {
                ("throttle", "") => "back at full speed".into(),
                ("throttle", reasons) => format!("held back by {reasons}"),
                (_, detail) => detail.into(),
            };
            [
                local_time(row.time),
                host.clone(),
                row.gpu.map_or("-".into(), |gpu| gpu.to_string()),
                what,
            ]
        });
        html! {
            h2 { "Resources" }
            p.faint { @if series.is_empty() { "The monitor took no sample." } @else { "The line is the mean; the band reaches from the lowest to the highest." } }
            div.plots { @for plot in series.iter().filter_map(|series| self.resource_plot(series)) { (plot) } }
            (folded("GPU incidents", "", &headed(["TIME", "HOST", "GPU", "WHAT"], incidents), ROWS_IN_VIEW))
        }
    }

    fn placement(&self) -> Markup {
        let status = &self.status;
        let bound = self.plans.iter().filter_map(|plan| {
            Some([
                plan.rank.to_string(),
                plan.host.clone(),
                super::topology::placement(plan.placement.as_ref()?),
            ])
        });
        let findings = status.findings.iter().map(|found| {
            [
                found.host.clone(),
                found.check.to_string(),
                format!("{}\n{}", found.what, found.remedy),
            ]
        });
        let notices = latest(&self.history.notices)
            .iter()
            .map(|(time, text)| [local_time(*time), text.clone()]);
        html! {
            h2 { "Placement" }
            (folded("Nodes, at their last sample", "", &figures::node_table(&status.nodes, status.until), ROWS_IN_VIEW))
            (folded("Bound hardware", "", &headed(["RANK", "HOST", "HARDWARE"], bound), ROWS_IN_VIEW))
            (folded("Ranks", "", &without_output(figures::rank_table(&status.ranks, status.until)), ROWS_IN_VIEW))
            (folded("Findings of the checks", "", &headed(["NODE", "CHECK", "FINDING AND REMEDY"], findings), ROWS_IN_VIEW))
            (folded("The launcher's notices", "", &headed(["TIME", "NOTICE"], notices), 0))
        }
    }

    fn inputs(&self) -> Markup {
        let rows = |entries: &Entries| {
            headed(
                ["NAME", "VALUE"],
                entries
                    .iter()
                    .map(|(name, value)| [name.clone(), value.clone()]),
            )
        };
        let row = |found: &Difference| {
            [Some(&found.name), found.here.as_ref(), found.there.as_ref()]
                .map(|cell| cell.cloned().unwrap_or("(none)".into()))
        };
        html! {
            h2 { "Job" }
            @if let Some(first) = self.plans.first() { p { "Rank " (first.rank) " ran:" } pre { (text::shell_line(&first.argv)) } }
            (folded("Resolved keys that are not at their defaults", "values", &rows(&self.job), 4 * ROWS_IN_VIEW))
            (folded("Environment", "values", &rows(&self.variables), 0))
            @if let Some(other) = &self.other {
                @let outcomes = inputs::differences("", &results(&self.status), &results(other));
                h2 { "Differences from run " (other.id) }
                @if self.differences.is_empty() { p { "The job and its environment are the same." } }
                (table("values", &headed(["", "THIS RUN", "THAT RUN"], self.differences.iter().chain(&outcomes).map(row))))
            }
        }
    }

    fn of_ranks(&self) -> Markup {
        let is_service = self.status.role.as_ref().is_some_and(|role| role.service);
        html! { (self.timeline()) @if !is_service { (self.training()) } (self.resources()) (self.placement()) }
    }

    /// A service that has had no fault is folded away.
    fn of_roles(&self) -> Markup {
        let is_open = |role: &Self| {
            self.roles.len() == 1
                || role.status.role.as_ref().is_some_and(|role| !role.service)
                || role
                    .history
                    .attempts
                    .iter()
                    .any(|attempt| attempt.failure().is_some())
        };
        html! {
            h2 { "Roles" }
            (table("", &figures::role_table(&self.status.roles)))
            @for role in &self.roles {
                details open[is_open(role)] { summary { strong { "Role " (role.status.name) } } (role.of_ranks()) (role.inputs()) }
            }
        }
    }

    pub fn page(&self) -> String {
        let ranks = if self.status.roles.is_empty() {
            self.of_ranks()
        } else {
            self.of_roles()
        };
        let body = html! { (self.outcome()) (ranks) (self.inputs()) };
        document(
            &format!("{}: {}", self.status.name, self.status.state.name()),
            body,
        )
    }
}

fn document(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { (body) }
        }
    };
    page.into_string()
}
