//! `rankrun doctor`: the checks of a launch, without the launch.

use crate::doctor::{Diagnosis, bundle, collective, diagnose};
use crate::{load, views};
use anyhow::Result;
use rankrun_config::torchrun::Flags;
use rankrun_model::findings::report;
use rankrun_model::spec::JobDraft;
use rankrun_model::{Environment, exit_code};
use rankrun_text as text;
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// A job file, whose setup runs and whose limits apply, then its settings
    #[arg(value_name = "JOB.yaml [KEY=VALUE]")]
    job: Vec<OsString>,
    /// Check these hosts over ssh [default: the allocation, or this machine]
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// Check the hosts of a hostfile
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// Set a key of the job file, such as checks.gpu_count=8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Read the hardware from a captured tree that holds sys and proc
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Also run a PyTorch all-reduce, and find the node that fails or slows it
    #[arg(long)]
    collective: bool,
    #[command(flatten)]
    all_reduce: collective::Options,
    /// Also write an archive for a bug report, without secrets [default: rankrun-bundle-TIME.tar.gz]
    #[arg(long, value_name = "FILE", require_equals = true)]
    bundle: Option<Option<std::path::PathBuf>>,
    /// The run to put into the bundle [default: the latest run]
    #[arg(long, value_name = "RUN", requires = "bundle")]
    run: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn read_job(options: &Options, env: &Environment) -> Result<JobDraft> {
    let named = [
        ("hosts", options.hosts.clone()),
        ("hostfile", options.hostfile.as_ref().map(text::from_os)),
        ("sysroot", options.sysroot.as_ref().map(text::from_os)),
    ];
    let named = named
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    let flags = named.chain(options.set.iter().map(|set| ("set", set.clone())));
    let mut words: Vec<String> = flags
        .map(|(name, value)| format!("--{name}={value}"))
        .collect();
    Ok(if options.job.is_empty() {
        words.extend(["--no-python", "true"].map(String::from));
        load::of_script(&Flags::parse(&words, env)?, env)?
    } else {
        words.extend(options.job.iter().map(text::from_os));
        load::JobLoader::new(&Flags::parse_around_file(&words, env, false)?, env, false)?
            .job(&Environment::new())?
            .0
    })
}

fn show(diagnosis: &Diagnosis) -> String {
    let mut out = String::new();
    if let Some(whole) = diagnosis
        .all_reduces
        .iter()
        .max_by_key(|measured| measured.ranks)
    {
        let collective::Measured {
            backend,
            ranks,
            gb_per_s,
            nodes,
        } = whole;
        let ranks = text::counted(*ranks, "rank");
        out += &format!(
            "All-reduce of {ranks} on {} with {backend}: {gb_per_s:.3} GB/s\n",
            text::listed(nodes)
        );
    }
    let (nodes, gpus) = (
        text::counted(diagnosis.hosts.len(), "node"),
        text::counted(diagnosis.gpus, "GPU"),
    );
    match diagnosis.findings.len() {
        0 if diagnosis.hosts.is_empty() => out,
        0 => format!("{out}{nodes} passed all checks, with {gpus}.\n"),
        count => format!(
            "{out}{}{}; {nodes} checked, with {gpus}.\n",
            report(&diagnosis.findings),
            text::counted(count, "finding")
        ),
    }
}

pub fn run(options: &Options, env: Environment) -> Result<u8> {
    let job = read_job(options, &env)?;
    let masker = job.finish().masker(&env);
    let diagnosis = diagnose(
        options.collective.then_some(&options.all_reduce),
        job,
        env.clone(),
    );
    if let Some(path) = &options.bundle {
        // A bundle is needed most where the checks themselves fail.
        let checks = diagnosis
            .as_ref()
            .map_or_else(|error| format!("{error:#}\n"), show);
        bundle::write(
            path.as_deref(),
            options.run.as_deref(),
            &checks,
            masker,
            &env,
        )?;
    }
    let diagnosis = diagnosis?;
    // A reader that has gone must not turn a failure into exit 0.
    let _ = if options.json {
        views::print_json(&diagnosis)
    } else {
        views::stdout().write_all(show(&diagnosis).as_bytes())
    };
    Ok(if diagnosis.passed {
        0
    } else {
        exit_code::LAUNCH
    })
}
