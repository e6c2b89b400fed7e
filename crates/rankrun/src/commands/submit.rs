//! `rankrun submit`: hands a job or a sweep to the scheduler.

use crate::launch::{Job, write_id_file};
use crate::runs::Selected;
use crate::submit::pending::Preparation;
use crate::submit::{Queued, Submitter, follow};
use crate::sweep::SweepPlan;
use crate::views;
use anyhow::Result;
use rankrun_config::torchrun::Flags;
use rankrun_model::{Environment, FORMAT};
use rankrun_rundir::RunDir;
use rankrun_sys::Ignore;
use rankrun_text as text;
use serde_json::json;
use std::io::Write;

fn submit_one(flags: &Flags, submitter: &Submitter, job: Job, env: &Environment) -> Result<u8> {
    let mut preparation = Preparation::new(env);
    let id = rankrun_rundir::new_id(preparation.time);
    let (jobs, mut queued) = (vec![preparation.prepare(id.clone(), job)?], Vec::new());
    if flags.has("dry-run") {
        let script = submitter.scripts(&jobs, None)?.concat();
        if flags.has("json") {
            views::print_json(&json!({"format": FORMAT, "script": script}))?;
        } else {
            views::stdout().write_all(script.as_bytes())?;
        }
        return Ok(0);
    }
    write_id_file(flags, id.as_str())?;
    submitter.submit(jobs, None, preparation.time, &mut queued)?;
    let Some(Queued { submitted, run_dir }) = queued.pop() else {
        return Ok(0);
    };
    if flags.has("json") {
        views::print_json(
            &json!({"format": FORMAT, "id": id, "job_id": submitted.job.id, "run_dir": text::from_os(&run_dir)}),
        )?;
    } else {
        writeln!(
            views::stdout(),
            "Submitted job {}\n  run directory: {}",
            submitted.job.id,
            run_dir.display()
        )?;
        for file in submitted.logs.iter().flatten() {
            writeln!(views::stdout(), "  output:        {}", file.display())?;
        }
    }
    match submitter.scheduler.remote_records() {
        _ if !flags.has("follow") => Ok(0),
        Some(_) => follow::through_mirror(&submitted.job.id, &RunDir::at(run_dir), env),
        None => follow::until_it_ends(&*submitter.scheduler, submitted, &run_dir),
    }
}

fn submit_sweep(
    flags: &Flags,
    submitter: &Submitter,
    jobs: Vec<Job>,
    limit: Option<u32>,
    env: &Environment,
) -> Result<u8> {
    let SweepPlan { sweep, jobs } = SweepPlan::new(flags, jobs, env)?;
    let (options, wanted, mut queued) =
        (Some((sweep.dir.as_path(), limit)), jobs.len(), Vec::new());
    if flags.has("dry-run") {
        let scripts = submitter.scripts(&jobs, options)?;
        if flags.has("json") {
            views::print_json(&json!({"format": FORMAT, "scripts": scripts}))?;
        } else {
            views::stdout().write_all(scripts.join("\n").as_bytes())?;
        }
        return Ok(0);
    }
    write_id_file(flags, &sweep.id)?;
    let starting = sweep.create()?;
    let outcome = submitter.submit(jobs, options, sweep.time, &mut queued);
    drop(starting);
    if queued.is_empty() && wanted > 0 {
        sweep.remove_record().ignore("removing the unused sweep");
        return outcome.map(|()| 0);
    }
    let mut job_ids: Vec<_> = queued
        .iter()
        .filter_map(|job| job.submitted.job.id.split('_').next())
        .collect();
    job_ids.dedup();
    if flags.has("json") {
        let runs: Vec<_> = sweep.trials.iter().map(|trial| {
            let dir = sweep.run_dir(trial);
            json!({"id": trial.run, "settings": trial.settings, "job_id": dir.submission().map(|submitted| submitted.job.id), "run_dir": text::from_os(dir.path())})
        }).collect();
        views::print_json(
            &json!({"format": FORMAT, "id": sweep.id, "submitted": queued.len(), "job_ids": job_ids, "runs": runs}),
        )?;
    } else {
        let jobs = if job_ids.is_empty() {
            String::new()
        } else {
            format!("\n  jobs:   {}", text::listed(&job_ids))
        };
        writeln!(
            views::stdout(),
            "Submitted {} as {}{jobs}\n  status: rankrun status {1}",
            text::counted(queued.len(), "run"),
            sweep.id
        )?;
    }
    if outcome.is_err() {
        rankrun_sys::report(format_args!(
            "warning: {} of {wanted} runs were not submitted; the same command submits only those",
            wanted - queued.len()
        ));
    }
    outcome?;
    if flags.has("follow") {
        super::wait::wait_for(&[Selected::Sweep(sweep)], None, flags.has("json"), env)
    } else {
        Ok(0)
    }
}

pub fn run(
    flags: &Flags,
    submitter: Submitter,
    mut jobs: Vec<Job>,
    limit: Option<u32>,
    env: &Environment,
) -> Result<u8> {
    if jobs[0].swept.is_empty() {
        submit_one(flags, &submitter, jobs.remove(0), env)
    } else {
        submit_sweep(flags, &submitter, jobs, limit, env)
    }
}
