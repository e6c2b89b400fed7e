//! `rankrun init`: writes a commented job file that fits this directory, machine and cluster.

use anyhow::{Context, Result, bail};
use rankrun_agent::steps::count_procs;
use rankrun_config::batch_script;
use rankrun_model::Environment;
use rankrun_model::spec::ProcCount;
use std::io::Write;
use std::path::{Path, PathBuf};

const SCHEMA_FILE: &str = ".rankrun-schema.json";

#[derive(clap::Args)]
pub struct Options {
    /// The file to write; - prints it
    #[arg(default_value = "job.yaml")]
    file: PathBuf,
    /// Draft it from this Slurm batch script
    #[arg(long, value_name = "SCRIPT")]
    from: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// Print the JSON Schema of job files, and write nothing
    #[arg(long)]
    schema: bool,
}

/// Text that a job file takes as it stands.
fn quoted(text: &str) -> String {
    batch_script::scalar(&batch_script::literal(text))
}

fn script() -> String {
    let entries = std::fs::read_dir(".").into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let scripts = names.filter(|name| name.ends_with(".py") && name != "setup.py");
    let likeliness = |name: &String| {
        (
            !name.contains("train"),
            name != "main.py",
            name.len(),
            name.clone(),
        )
    };
    scripts.min_by_key(likeliness).unwrap_or("train.py".into())
}

fn setup(env: &Environment) -> String {
    let active = |name: &str| env.get(name).filter(|prefix| !prefix.is_empty());
    let venv = [".venv", "venv"]
        .into_iter()
        .find(|name| Path::new(name).join("pyvenv.cfg").exists());
    let line = match (
        venv.or(active("VIRTUAL_ENV").map(String::as_str)),
        active("CONDA_PREFIX"),
    ) {
        _ if Path::new("uv.lock").exists() => "uv: {sync: true}".into(),
        (Some(prefix), _) => format!("venv: {}", quoted(prefix)),
        (None, Some(prefix)) => format!("conda: {}", quoted(prefix)),
        (None, None) => "# venv: .venv".into(),
    };
    let modules = match active("LOADEDMODULES") {
        Some(loaded) => format!(
            "modules: [{}]",
            loaded.split(':').map(quoted).collect::<Vec<_>>().join(", ")
        ),
        None => "# modules: [cuda]".into(),
    };
    format!("  {modules}\n  {line}")
}

fn placement(env: &Environment) -> String {
    const PROCS: &str = "# Ranks on each node: a number, gpu, cpu or auto.\nprocs_per_node:";
    let Some((partition, gpus)) = rankrun_scheduler::default_scheduler(env).suggest_partition()
    else {
        let has_gpus = count_procs(ProcCount::Gpu, &Default::default(), env).is_ok();
        return format!("{PROCS} {}\n", if has_gpus { "gpu" } else { "1" });
    };
    let (procs, gpus) = match gpus {
        0 => ("1", String::new()),
        count => ("gpu", format!("  gpus-per-node: {count}\n")),
    };
    format!(
        "nodes: 1\n{PROCS} {procs}\n\n# For `rankrun submit`: any long option of sbatch.\nslurm:\n  partition: {}\n{gpus}  \
         exclusive: true\n  time: \"01:00:00\"\n",
        quoted(&partition)
    )
}

fn job_file(env: &Environment) -> String {
    format!(
        "# `rankrun plan` shows what this file does; `rankrun run` or `rankrun submit` starts it.

command: [python, {}]
args:
  # --lr: ${{LR}}

# Settings. The environment and KEY=VALUE on the command line override them.
vars:
  # LR: 3e-4

{}
# What each node does to make its environment, in this order.
setup:
{}

# env: {{WANDB_RUN_ID: \"{{run_id}}\"}}
# hooks: {{once: python prepare_data.py}}
# restart: {{max: 3}}
",
        quoted(&script()),
        placement(env),
        setup(env)
    )
}

pub fn run(
    Options {
        file,
        from,
        force,
        schema,
    }: &Options,
    env: &Environment,
) -> Result<u8> {
    let schema_text = serde_json::to_string_pretty(&rankrun_config::file::schema())? + "\n";
    let job_file = || match from {
        Some(script) => {
            let text = rankrun_sys::files::read_text(script, batch_script::LARGEST_SCRIPT)
                .with_context(|| format!("cannot read {}", script.display()))?;
            anyhow::Ok(batch_script::draft_job_file(
                &text,
                &script.to_string_lossy(),
            ))
        }
        None => Ok(job_file(env)),
    };
    if *schema || file == Path::new("-") {
        crate::views::stdout()
            .write_all(if *schema { schema_text } else { job_file()? }.as_bytes())?;
        return Ok(0);
    }
    if !force && file.symlink_metadata().is_ok() {
        bail!(
            "{} exists; name another file, or replace it with --force",
            file.display()
        );
    }
    let text = format!(
        "# yaml-language-server: $schema={SCHEMA_FILE}\n{}",
        job_file()?
    );
    for (path, content) in [
        (file.clone(), text),
        (file.with_file_name(SCHEMA_FILE), schema_text),
    ] {
        std::fs::write(&path, content)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    writeln!(
        crate::views::stdout(),
        "Wrote {0}, and {SCHEMA_FILE} for your editor. Next: {1}rankrun plan {0}",
        file.display(),
        if from.is_some() {
            "read its REVIEW lines, then "
        } else {
            ""
        }
    )?;
    Ok(0)
}
