//! `rankrun submit --follow`: shows a job's output until the scheduler says that it has ended.

use anyhow::{Result, bail};
use rankrun_model::{Environment, RunInfo};
use rankrun_rundir::RunDir;
use rankrun_scheduler::{Scheduler, Submitted};
use rankrun_sys::{Ignore, report};
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::runs::{self, Selected};
use crate::views;

const LOOK_AT_FILES: Duration = Duration::from_millis(200);
/// Sites ask that their controller is not polled more often, over a long job.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MOST_FAILED_QUERIES: u32 = 20;

/// The file is opened anew each time, which is when NFS shows what another host has added.
fn show_more(path: &Path, shown: &mut u64, out: &mut dyn Write) -> io::Result<()> {
    if let Ok(mut file) = File::open(path) {
        file.seek(SeekFrom::Start(*shown))?;
        *shown += io::copy(&mut file, out)?;
    }
    out.flush()
}

fn announce(job_id: &str) {
    report(format_args!(
        "following job {job_id}; Ctrl-C leaves it running"
    ));
}

/// For a job whose scheduler keeps no log on this machine. Gives its exit status.
pub fn through_mirror(job_id: &str, dir: &RunDir, env: &Environment) -> Result<u8> {
    announce(job_id);
    // A job that fails before its ranks start has no output, and its outcome says why.
    crate::commands::logs::follow(dir, env).ignore("following the output");
    runs::until_ended(&[Selected::Run(dir.clone())], None, env)?;
    let Some(summary) = dir.submission().and_then(|record| record.outcome) else {
        bail!(
            "the outcome of job {job_id} cannot be recorded in {}",
            dir.path().display()
        );
    };
    let run = dir.first_start().map(|run| RunInfo {
        dir: dir.path().into(),
        ..run
    });
    writeln!(
        views::stderr(),
        "{}",
        views::outcome::closing(&summary, run.as_ref())
    )?;
    Ok(summary.exit_code)
}

/// Gives the job's exit status.
pub fn until_it_ends(
    scheduler: &dyn Scheduler,
    Submitted { job, mut logs }: Submitted,
    run_dir: &Path,
) -> Result<u8> {
    let job_id = job.id;
    announce(&job_id);
    let (run, began, mut offsets) = (RunDir::at(run_dir), Instant::now(), [0, 0]);
    let (mut asked, mut failures, mut waits_for) = (began, 0, None);
    loop {
        std::thread::sleep(LOOK_AT_FILES);
        let summary = run.summary().ok().flatten();
        let longest = if summary.is_some() {
            LONGEST_PAUSE / 6
        } else {
            LONGEST_PAUSE
        };
        let mut ending = None;
        if asked.elapsed() >= (began.elapsed() / 10).min(longest) {
            asked = Instant::now();
            match (
                scheduler.status(&job_id, rankrun_sys::command::TIMEOUT),
                summary,
            ) {
                (Some(status), _) => {
                    if let Some(reason) = status
                        .waits_for
                        .filter(|reason| Some(reason) != waits_for.as_ref())
                    {
                        report(format_args!("job {job_id} is waiting ({reason})"));
                        waits_for = Some(reason);
                    }
                    for (log, known) in logs.iter_mut().zip(status.logs) {
                        *log = log.take().or(known);
                    }
                    (failures, ending) = (0, status.exit_code.map(|code| (status.state, code)));
                }
                // A scheduler forgets a job some minutes after its end.
                (None, Some(summary)) => {
                    ending = Some((summary.state.name().into(), summary.exit_code))
                }
                (None, None) if failures < MOST_FAILED_QUERIES => failures += 1,
                (None, None) => bail!(
                    "the scheduler does not answer about job {job_id}; its run is in {}",
                    run_dir.display()
                ),
            }
        }
        logs.dedup_by(|stderr, stdout| stderr.is_some() && stderr == stdout);
        let streams: [&mut dyn Write; 2] = [&mut views::stdout(), &mut views::stderr()];
        for ((log, offset), out) in logs.iter().zip(&mut offsets).zip(streams) {
            if let Some(log) = log {
                show_more(log, offset, out)?;
            }
        }
        if let Some((state, code)) = ending {
            if code != 0 {
                report(format_args!("job {job_id} ended as {state}"));
            }
            return Ok(code);
        }
    }
}
