//! `rankrun doctor --bundle`: one archive with what a bug report needs.

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use rankrun_transport::BUILD;

use rankrun_model::Environment;
use rankrun_model::secrets::{MASK, Masker};
use rankrun_rundir::RunDir;
use rankrun_sys::{Ignore, command};
use rankrun_text as text;
use std::fs::{self, File};
use std::io::{self, Write};

use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// Of a longer file only the end is taken.
const LONGEST_RECORD: u64 = 8 << 20;
const LONGEST_LOG: u64 = 64 << 10;
/// Of each directory of a run, only this many files are taken, and the logs of the rank that was blamed.
const MOST_FILES: usize = 64;
/// rankrun masked these as it wrote them. All others may hold what the program printed.
const ALREADY_MASKED: [&str; 4] = ["env.txt", "job.json", "monitor", "plans"];
const OTHERS: [&str; 7] = [
    "debug",
    "events.jsonl",
    "logs",
    "slurm.out",
    "stacks.json",
    "steps",
    "summary.json",
];

struct Bundle {
    archive: tar::Builder<GzEncoder<File>>,
    masker: Masker,
}

impl Bundle {
    fn add(&mut self, name: impl AsRef<Path>, content: &str) -> io::Result<()> {
        let content = self.masker.output(content);
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        let name = Path::new("rankrun-bundle").join(name);
        self.archive
            .append_data(&mut header, name, content.as_bytes())
    }

    fn add_machine(&mut self, env: &Environment) -> Result<()> {
        self.add("version.txt", &format!("rankrun {BUILD}\n"))?;
        let line = |(name, value): (&String, &String)| {
            format!("{name}={}\n", self.masker.variable(name, value))
        };
        self.add("env.txt", &env.iter().map(line).collect::<String>())?;
        let rankrun = text::from_os(std::env::current_exe()?);
        let mut commands = vec![
            ("uname.txt", vec!["uname", "-a"]),
            ("os-release.txt", vec!["cat", "/etc/os-release"]),
            ("limits.txt", vec!["cat", "/proc/self/limits"]),
            ("nvidia-smi.txt", vec!["nvidia-smi", "--query"]),
            ("topo.json", vec![&rankrun, "topo", "--json"]),
        ];
        let schedulers = rankrun_scheduler::current_allocation(env).diagnostics();
        commands.extend(
            schedulers
                .iter()
                .map(|(name, argv)| (*name, argv.iter().map(String::as_str).collect())),
        );
        for (name, argv) in commands {
            if let Some(output) = command::answer(&argv, env) {
                self.add(name, &output)?;
            }
        }
        Ok(())
    }

    /// Learns the run's secrets, and gives the names of those whose values are not to be had.
    fn learn_secrets(&mut self, run: &RunDir, env: &Environment) -> Vec<String> {
        let read = |name| fs::read_to_string(run.path().join(name)).unwrap_or_default();
        let job = run.job().unwrap_or_default();
        let mut known = env.clone();
        for group in job.load().0.groups() {
            group.teach_secrets(&mut self.masker);
        }
        for file in &job.load().0.group.env_files {
            known.extend(rankrun_config::file::read_env_file(file, &known).unwrap_or_default());
        }
        let masked = format!("={MASK}");
        let variables = read("env.txt");
        let variables = variables
            .lines()
            .filter_map(|line| line.strip_suffix(&masked));
        let mut names: Vec<String> = variables
            .map(String::from)
            .chain(job.secret_names())
            .collect();
        for (name, value) in &known {
            self.masker.learn(name, value);
        }
        names.retain(|name| !known.contains_key(name));
        names.sort();
        names.dedup();
        names
    }

    /// `run` is `job` or one of its roles.
    fn add_from_run(&mut self, job: &RunDir, run: &RunDir, part: &str) -> Result<()> {
        let blamed = run
            .summary()
            .ok()
            .flatten()
            .and_then(|summary| summary.cause?.rank);
        let blamed = blamed.map(|rank| format!("rank-{rank}."));
        let is_blamed = |name: &str| blamed.as_ref().is_some_and(|start| name.starts_with(start));
        // The latest attempts come first.
        let latest_first = |a: &walkdir::DirEntry, b: &walkdir::DirEntry| {
            text::natural_order(&text::from_os(b.file_name()), &text::from_os(a.file_name()))
        };
        let entries = WalkDir::new(run.path().join(part))
            .sort_by(latest_first)
            .into_iter();
        let entries = entries
            .filter_entry(|entry| {
                entry.file_name() != "index"
                    && entry.path().extension().is_none_or(|end| end != "gz")
            })
            .flatten();
        for (count, entry) in entries
            .filter(|entry| entry.file_type().is_file())
            .enumerate()
        {
            let longest = if ["logs", "monitor", "steps"].contains(&part) {
                LONGEST_LOG
            } else {
                LONGEST_RECORD
            };
            if (count < MOST_FILES || is_blamed(&text::from_os(entry.file_name())))
                && let Some(content) = rankrun_sys::files::read_end(entry.path(), longest)
                    .ignore("reading a file of the run")
            {
                self.add(
                    Path::new("run").join(entry.path().strip_prefix(job.path())?),
                    &content,
                )?;
            }
        }
        Ok(())
    }
}

/// `checks` is what doctor found. `run` names the run to include, by default the latest.
pub fn write(
    path: Option<&Path>,
    run: Option<&Path>,
    checks: &str,
    masker: Masker,
    env: &Environment,
) -> Result<()> {
    let run = match run {
        Some(_) => Some(crate::runs::select_run(env, run)?),
        None => crate::runs::select_run(env, None).ok(),
    };
    let now = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
    let path = path.map_or_else(
        || format!("rankrun-bundle-{now}.tar.gz").into(),
        PathBuf::from,
    );
    let file = rankrun_sys::files::private().create_new(true).open(&path);
    let file = file.with_context(|| format!("error: cannot create {}", path.display()))?;
    let mut bundle = Bundle {
        archive: tar::Builder::new(GzEncoder::new(file, Compression::default())),
        masker,
    };
    let unknown = run
        .as_ref()
        .map(|run| bundle.learn_secrets(run, env))
        .unwrap_or_default();
    bundle.add("doctor.txt", checks)?;
    bundle.add_machine(env)?;
    if let Some(run) = &run {
        let others = OTHERS.iter().filter(|_| unknown.is_empty());
        let records = Vec::from_iter(
            [run.clone()]
                .into_iter()
                .chain(run.roles().into_iter().map(|role| role.dir)),
        );
        for part in ALREADY_MASKED.iter().chain(others) {
            for record in &records {
                bundle.add_from_run(run, record, part)?;
            }
        }
    }
    bundle.archive.into_inner()?.finish()?;
    if !unknown.is_empty() {
        writeln!(
            crate::views::stderr(),
            "rankrun: warning: the run's events and logs are left out, since secrets in them could not be masked\n  hint: set {} as the run had them",
            text::listed(&unknown)
        )?;
    }
    let with_run = run.map(|run| format!(", with the run {}", run.path().display()));
    writeln!(
        crate::views::stderr(),
        "rankrun: wrote {}{}",
        path.display(),
        with_run.unwrap_or_default()
    )?;
    Ok(())
}
