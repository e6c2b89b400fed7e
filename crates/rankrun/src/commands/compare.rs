//! `rankrun compare`: runs side by side, with the settings in which they differ.

use crate::runs::{self, Overview, Selected};
use crate::views;
use anyhow::Result;
use rankrun_model::{Environment, FORMAT};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::Run;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// Runs or sweeps, by directory, id, job id or name [default: the latest]
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Put the lowest last loss first
    #[arg(long)]
    best: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn keep_differences(runs: &mut [Overview], inputs: impl Fn(&Overview) -> Environment) {
    let all: Vec<_> = runs.iter().map(inputs).collect();
    for (run, own) in runs.iter_mut().zip(&all) {
        run.settings.clone_from(own);
        run.settings.retain(|name, value| {
            all.len() == 1 || all.iter().any(|other| other.get(name) != Some(value))
        });
    }
}

/// Each run with the settings in which they differ. Where none does, their commands are compared.
pub fn differing(selected: &[Selected], env: &Environment) -> Result<Vec<Overview>> {
    let mut runs = selected
        .iter()
        .map(|each| each.overviews(env))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let recorded = |run: &Overview| {
        Some(RunDir::at(&run.run_dir))
            .filter(RunDir::is_known)
            .map(|dir| Run::brief(dir, String::new()))
    };
    // A trial without a record knows only its swept settings, and has the others in common with the rest.
    let usual = runs
        .iter()
        .find_map(recorded)
        .map(|run| run.settings(false))
        .unwrap_or_default();
    keep_differences(&mut runs, |run| {
        recorded(run).map_or_else(
            || {
                usual
                    .clone()
                    .into_iter()
                    .chain(run.settings.clone())
                    .collect()
            },
            |run| run.settings(false),
        )
    });
    if runs.iter().all(|run| run.settings.is_empty()) {
        keep_differences(&mut runs, |run| {
            recorded(run)
                .and_then(|run| run.job_keys().remove_entry("command"))
                .into_iter()
                .collect()
        });
    }
    Ok(runs)
}

/// A run without a finite loss is the worst.
pub fn by_loss(a: &Overview, b: &Overview) -> std::cmp::Ordering {
    let loss = |run: &Overview| {
        run.loss
            .filter(|loss| loss.is_finite())
            .unwrap_or(f64::INFINITY)
    };
    loss(a).total_cmp(&loss(b))
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let mut runs = differing(&runs::select_each(env, &options.runs)?, env)?;
    if options.best {
        runs.sort_by(by_loss);
    }
    if options.json {
        views::print_json(&serde_json::json!({"format": FORMAT, "runs": runs}))?;
    } else {
        views::stdout()
            .write_all(rankrun_text::table(views::runs::comparison(&runs)).as_bytes())?;
    }
    Ok(0)
}
