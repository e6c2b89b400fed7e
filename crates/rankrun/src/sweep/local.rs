//! Runs a sweep's trials one after another, each under a launcher of its own.

use super::SweepPlan;
use crate::launch::{Job, write_id_file};
use crate::run::Handed;
use crate::runs::{Overview, SweepOverview};
use crate::submit::pending::take_snapshots;
use crate::views;
use anyhow::{Context, Result};
use rankrun_config::torchrun::Flags;
use rankrun_model::{Environment, exit_code};
use rankrun_sys::process::{self, detach, foreground::Foreground, inherited};
use rankrun_sys::{Ignore, report};
use std::process::Stdio;

pub fn run_here(flags: &Flags, jobs: Vec<Job>, env: &Environment) -> Result<u8> {
    let mut plan = SweepPlan::new(flags, jobs, env)?;
    take_snapshots(&mut plan.jobs, env)?;
    write_id_file(flags, &plan.sweep.id)?;
    let (sweep, is_detached) = (&plan.sweep, flags.has("detach"));
    if is_detached {
        detach::detach().context("cannot detach")?;
    }
    let (starting, mut foreground) = (sweep.create()?, Foreground::new()?);
    report(format_args!(
        "starting {}, with {}",
        sweep.id,
        rankrun_text::counted(plan.jobs.len(), "run")
    ));
    if is_detached {
        detach::announce(&sweep.id);
    }
    for (number, job) in (1..).zip(&plan.jobs) {
        if foreground.interruption()?.is_some() || sweep.is_stopped() {
            break;
        }
        report(format_args!(
            "run {number} of {}: {}",
            plan.jobs.len(),
            plan.settings_of(job)
        ));
        let handed = inherited::hand_over(&serde_json::to_vec(&Handed {
            job: job.draft.finish(),
            state: job.state.clone(),
        })?)?;
        let mut launcher = process::command(
            &[
                std::env::current_exe()?,
                "run-handed".into(),
                handed.clone().into(),
            ],
            env,
        );
        if is_detached {
            launcher.stderr(Stdio::null());
        }
        let status = foreground
            .run(launcher)
            .context("cannot start a run of the sweep")?;
        inherited::take_over(&handed).ignore("closing a trial's job");
        // The others would be refused for the same reason.
        if status.exit_code() == exit_code::USAGE
            && !sweep.dir.with_file_name(job.id.as_str()).exists()
        {
            return Ok(exit_code::USAGE);
        }
    }
    drop(starting);
    let overview = SweepOverview::read(sweep, env)?;
    report(views::runs::sweep(&overview).trim_end());
    Ok(foreground
        .interruption()?
        .map_or(Overview::exit_status(&overview.runs), |signal| {
            signal.exit_code()
        }))
}
