//! Several runs as one HTML page, with their curves overlaid.

use super::plot::{Plot, Trace};
use super::{document, table};
use crate::runs::Overview;
use crate::views::curve::Curve;
use crate::views::runs;
use maud::html;
use rankrun_rundir::analysis::Status;

/// The style sheet has this many colours. Further runs are grey.
const TONES: usize = 8;

/// `curves` are some of `runs`, the best first.
pub fn comparison(title: &str, runs: &[Overview], curves: &[(&Overview, Status)]) -> String {
    let mut losses: Vec<_> = curves
        .iter()
        .filter_map(|(run, status)| Some((run, Curve::of(status, |reading| reading.loss)?)))
        .collect();
    let by_step = losses.iter().any(|(_, curve)| curve.by_step);
    losses.retain(|(_, curve)| curve.by_step == by_step);
    let class = |position: usize| {
        if position < TONES {
            format!("tone{position}")
        } else {
            "other".into()
        }
    };
    // The best are drawn last, so that they lie on top.
    let traces = losses
        .iter()
        .enumerate()
        .rev()
        .flat_map(|(position, (_, curve))| {
            curve.lines.iter().map(move |(_, points)| Trace {
                class: class(position),
                points: points.clone(),
            })
        });
    let plot = Plot {
        title: "Loss",
        x_name: if by_step { "step" } else { "seconds" },
        from_zero: false,
        traces: traces.collect(),
    }
    .draw();
    let label = |run: &Overview| {
        if run.settings.is_empty() {
            run.id.clone()
        } else {
            runs::settings(&run.settings)
        }
    };
    document(
        title,
        html! {
            h1 { (title) }
            h2 { "Training" }
            @match plot {
                None => p.faint { "No loss was found." },
                Some(plot) => {
                    (plot)
                    div.key {
                        @for (position, (run, _)) in losses.iter().take(TONES).enumerate() { span { i class=(class(position)) {} (label(run)) } }
                        @if losses.len() > TONES { span { i.other {} (losses.len() - TONES) " more" } }
                        @if losses.len() < runs.len() { span.faint { (losses.len()) " of " (runs.len()) " runs are drawn." } }
                    }
                }
            }
            h2 { "Runs" }
            (table("", &runs::comparison(runs)))
        },
    )
}
