//! `rankrun golden`: TensorBoard scalars as golden values, and a run against them.

use crate::views;
use anyhow::{Context, Result, bail};
use rankrun_metrics::{Golden, GoldenTest, Rules, Sampling};
use rankrun_model::spec::metrics::Tolerance;
use rankrun_model::{FORMAT, exit_code};
use rankrun_text as text;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a run's scalars in Megatron-LM's golden-value format
    Extract(Extract),
    /// Compare a run with golden values; exit 1 if it differs
    Check(Check),
}

#[derive(clap::Args)]
pub struct Extract {
    /// A directory of TensorBoard event files, or one file
    events: PathBuf,
    /// Write this file [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Only this metric; may be repeated [default: all]
    #[arg(short, long, value_name = "TAG")]
    metric: Vec<String>,
    /// Keep step 1 and every N-th; 1 keeps all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().every, value_parser = clap::value_parser!(u32).range(1..))]
    every: u32,
    /// Round to this many decimals
    #[arg(long, value_name = "N", default_value_t = Sampling::default().decimals as u8, value_parser = clap::value_parser!(u8).range(Sampling::default().decimals as i64..))]
    decimals: u8,
    /// Golden values are always JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Check {
    /// A directory of TensorBoard event files, or one file
    events: PathBuf,
    /// A golden-value file, or the events of another run
    #[arg(required_unless_present = "resumed")]
    values: Option<PathBuf>,
    /// Only this metric; may be repeated [default: all that have golden values]
    #[arg(short, long, value_name = "TAG")]
    metric: Vec<String>,
    /// Use Megatron-LM's tolerances for runs that are not deterministic
    #[arg(short, long)]
    approximate: bool,
    /// A metric's own tolerance, such as 'lm loss=2%', loss=0.01 or loss=exact; may be repeated
    #[arg(short, long, value_name = "TAG=LIMIT", value_parser = tolerance)]
    tolerance: Vec<(String, Tolerance)>,
    /// The last event file is a resumed run's, and must repeat the steps of the earlier ones
    #[arg(long)]
    resumed: bool,
    /// Also write JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn tolerance(text: &str) -> Result<(String, Tolerance), text::ParseError> {
    let (metric, limit) = text
        .rsplit_once('=')
        .ok_or_else(|| text::ParseError::invalid(text, "METRIC=LIMIT, as in 'lm loss=2%'"))?;
    Ok((metric.into(), limit.parse()?))
}

fn warn(text: String) {
    rankrun_sys::report(format_args!("warning: {text}"));
}

fn extract(options: Extract) -> Result<u8> {
    let events = options.events.display();
    let mut run = rankrun_metrics::read_scalars(&options.events, warn)?;
    if let Some(absent) = options.metric.iter().find(|tag| !run.contains_key(*tag)) {
        bail!(
            "{events} has no metric {absent:?}, only: {}",
            text::listed(&Vec::from_iter(run.keys()))
        );
    }
    run.retain(|tag, _| options.metric.is_empty() || options.metric.contains(tag));
    let golden = Golden::extract(
        &run,
        Sampling {
            every: options.every,
            decimals: options.decimals.into(),
        },
    );
    if golden.metrics().next().is_none() {
        bail!("{events} has no scalars at the steps that are kept; --every 1 keeps all");
    }
    match &options.output {
        Some(path) => views::write_file(
            path,
            golden.to_json().as_bytes(),
            &mut std::fs::File::options(),
        )
        .with_context(|| format!("cannot write {}", path.display()))?,
        None => views::stdout().write_all(golden.to_json().as_bytes())?,
    }
    Ok(0)
}

fn check(options: Check) -> Result<u8> {
    let golden_test = GoldenTest {
        events: options.events.clone(),
        values: options.values.clone(),
        since: None,
        resumed: options.resumed,
        rules: Rules {
            metrics: options.metric,
            approximate: options.approximate,
            tolerances: options.tolerance.into_iter().collect(),
        },
        junit: options.junit.clone(),
    };
    let verdicts = golden_test.run(warn)?;
    let passed = verdicts.iter().all(|verdict| verdict.problem.is_none());
    // A reader that has gone must not turn a failure into exit 0.
    let _ = if options.json {
        views::print_json(
            &serde_json::json!({"format": FORMAT, "passed": passed, "metrics": verdicts}),
        )
    } else {
        views::stdout().write_all(rankrun_metrics::report(&verdicts).as_bytes())
    };
    Ok(if passed { 0 } else { exit_code::GOLDEN })
}

pub fn run(command: Command) -> Result<u8> {
    match command {
        Command::Extract(options) => extract(options),
        Command::Check(options) => check(options),
    }
}
