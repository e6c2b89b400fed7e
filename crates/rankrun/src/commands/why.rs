//! `rankrun why`: one cause, from a run, from plain logs or from flight-recorder dumps.

use crate::{runs, views};
use anyhow::{Context, Result, anyhow, bail};
use rankrun_diagnose::{LogScan, Signatures, flight};
use rankrun_model::secrets::Masker;
use rankrun_model::{Cause, Environment, EventKind, Kind, Rank};
use rankrun_rundir::analysis::Run;
use rankrun_rundir::{Liveness, RunDir};
use rankrun_text as text;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const CHUNK: usize = 1 << 20;
const LARGEST_DUMP: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Options {
    /// A run, log files, or a directory of logs or of flight-recorder dumps; - reads stdin [default: the latest run]
    #[arg(value_name = "RUN|FILE|DIR", value_hint = clap::ValueHint::AnyPath)]
    sources: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What is known of a run, and its cause if it has had a failure.
fn of_run(dir: &RunDir, env: &Environment) -> Result<(String, Option<Cause>)> {
    if !dir.holds_a_run() || runs::Remote::of(dir).is_some() {
        let mut run = Run::brief(dir.clone(), rankrun_sys::process::host_name());
        runs::Queue::new(env).update(std::slice::from_mut(&mut run));
        let status = run.status()?;
        match status.queue {
            Some(_) if status.cause.is_some() => {
                return Ok(("The run is pending.".into(), status.cause));
            }
            Some(waiting) => {
                return Ok((
                    format!("The run is pending{}.", views::figures::waiting(&waiting)),
                    None,
                ));
            }
            None if !dir.holds_a_run() => return Ok(("The run never began.".into(), status.cause)),
            None => {}
        }
    }
    if let Some(summary) = dir.summary()? {
        return Ok((
            format!(
                "The run {} with exit status {}.",
                summary.state.name(),
                summary.exit_code
            ),
            summary.cause,
        ));
    }
    let (mut last_failure, mut coordinator) = (None, None);
    for event in dir.events()? {
        match event.kind {
            EventKind::AttemptEnded { cause } => last_failure = cause,
            EventKind::RunStarted {
                coordinator_host, ..
            } => coordinator = Some(coordinator_host),
            _ => {}
        }
    }
    let of_roles = dir
        .roles()
        .into_iter()
        .filter_map(|role| role.dir.events().ok())
        .flatten();
    let failures = of_roles.filter_map(|event| match event.kind {
        EventKind::AttemptEnded { cause } => Some((event.time, cause?)),
        _ => None,
    });
    let last_failure = last_failure.or(failures
        .max_by_key(|(time, _)| *time)
        .map(|(_, cause)| cause));
    if dir.liveness(&rankrun_sys::process::host_name()) == Liveness::Running {
        let more = if last_failure.is_some() {
            " An earlier attempt failed."
        } else {
            ""
        };
        return Ok((format!("The run is still going.{more}"), last_failure));
    }
    let cause = Cause::new(
        Kind::NodeLost,
        "the launcher ended without recording an outcome",
    );
    let earlier = last_failure.map(|cause| format!("before that, {}", cause.what));
    let advice = "It was killed outright, or its host went down. The scheduler's or the kernel's log may say why.";
    Ok((
        "The run was lost.".into(),
        Some(Cause {
            host: coordinator,
            ..cause.advise(advice).shown_by(earlier.into_iter().collect())
        }),
    ))
}

fn scan<'a>(path: &Path, signatures: Signatures<'a>, env: &Environment) -> Result<LogScan<'a>> {
    let mut file = File::open(if path == "-" {
        Path::new("/dev/stdin")
    } else {
        path
    })?;
    let mut scan = LogScan::new(signatures, Masker::new(env))?;
    let (mut buffer, mut is_first) = (Vec::with_capacity(2 * CHUNK), true);
    while (&mut file).take(CHUNK as u64).read_to_end(&mut buffer)? > 0 {
        if std::mem::take(&mut is_first) {
            match buffer[..] {
                [0x1f, 0x8b, ..] => bail!("it is compressed; use: zcat FILE | rankrun why -"),
                [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                    bail!("it is UTF-16; use: iconv -f UTF-16 -t UTF-8 FILE | rankrun why -")
                }
                _ => {}
            }
        }
        // A line longer than a chunk is read in parts.
        let whole = buffer
            .iter()
            .rposition(|byte| b"\n\r".contains(byte))
            .map_or(buffer.len(), |at| at + 1);
        scan.push(&buffer[..whole]);
        buffer.drain(..whole);
    }
    scan.push(&buffer);
    Ok(scan)
}

/// A dump's name ends in its rank, and it begins as a pickle or as JSON does.
fn dumps_rank(path: &Path) -> Option<Rank> {
    let name = path.file_name()?.to_str()?;
    let stem = [".pkl", ".pickle", ".json"]
        .iter()
        .find_map(|end| name.strip_suffix(end))
        .unwrap_or(name);
    let rank = stem
        .rsplit(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()?;
    let mut first = [0];
    File::open(path)
        .ok()
        .filter(|_| path.is_file())?
        .read_exact(&mut first)
        .ok()?;
    (first == [0x80] || first == *b"{" && (name.ends_with(".json") || name.contains("trace")))
        .then_some(Rank(rank))
}

fn of_dumps(dumps: &[(Rank, &PathBuf)]) -> Result<Cause> {
    let (mut flights, mut members) = (BTreeMap::new(), std::collections::BTreeSet::new());
    for (rank, path) in dumps {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(LARGEST_DUMP)
            .read_to_end(&mut bytes)?;
        match flight::read_dump(&bytes) {
            Ok((flight, named)) => {
                flights.insert(*rank, flight);
                members.extend(named);
            }
            Err(why) => writeln!(
                views::stderr(),
                "rankrun: warning: {} is skipped, as it is not a whole flight-recorder dump: {why}",
                path.display()
            )?,
        }
    }
    if flights.is_empty() {
        bail!("no dump could be read");
    }
    members.retain(|rank| !flights.contains_key(rank));
    Ok(flight::explain(
        &flights
            .iter()
            .map(|(rank, flight)| (*rank, flight))
            .collect(),
        &members,
    ))
}

fn files_in(path: &Path, depth: u32) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut paths: Vec<_> = fs::read_dir(path)?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<io::Result<_>>()?;
    paths.retain(|path| path.is_file() || path.is_dir() && depth > 0);
    paths.sort();
    Ok(paths
        .iter()
        .map(|path| files_in(path, depth.saturating_sub(1)))
        .collect::<io::Result<Vec<_>>>()?
        .concat())
}

fn listed(paths: &[PathBuf]) -> String {
    text::listed(&Vec::from_iter(
        paths.iter().map(|path| path.to_string_lossy()),
    ))
}

fn of_files(sources: &[PathBuf], env: &Environment) -> Result<Cause> {
    let mut paths = Vec::new();
    for source in sources {
        paths.extend(
            files_in(source, 3).with_context(|| format!("cannot read {}", source.display()))?,
        );
    }
    let dumps: Vec<_> = paths
        .iter()
        .filter_map(|path| Some((dumps_rank(path)?, path)))
        .collect();
    if !dumps.is_empty() {
        return of_dumps(&dumps);
    }
    let site =
        rankrun_config::file::site_signatures(env).map_err(|problems| anyhow!("{problems}"))?;
    let mut scans = paths.iter().map(|path| {
        scan(path, Signatures(&site), env)
            .with_context(|| format!("cannot read {}", path.display()))
    });
    let mut whole = scans
        .next()
        .with_context(|| format!("{} holds no file", listed(sources)))??;
    for scan in scans {
        whole.merge(scan?);
    }
    Ok(whole.cause())
}

pub fn run(options: &Options, env: &Environment) -> Result<u8> {
    let is_run = |path: &Path| {
        let name = path.to_string_lossy();
        RunDir::at(path).is_known()
            || name != "-"
                && !path.exists()
                && (!name.contains(['/', '.']) || runs::select_run(env, Some(path)).is_ok())
    };
    let (headline, cause) = match &options.sources[..] {
        [] => of_run(&runs::select_run(env, None)?, env)?,
        [name] if is_run(name) => of_run(&runs::select_run(env, Some(name))?, env)?,
        sources => (
            format!("From {}:", listed(sources)),
            Some(of_files(sources, env)?),
        ),
    };
    if options.json {
        views::print_json(&cause)?
    } else {
        writeln!(
            views::stdout(),
            "{headline}{}",
            cause
                .as_ref()
                .map(views::outcome::explain)
                .unwrap_or_default()
        )?
    }
    Ok(0)
}
