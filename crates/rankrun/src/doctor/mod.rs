//! Runs the preflight checks of a launch, without the launch.

pub mod bundle;
pub mod collective;
mod probe;

use anyhow::{Result, bail};
use probe::Target;
use rankrun_model::findings::{Check, Finding};
use rankrun_model::spec::bind::Bind;
use rankrun_model::spec::checks::Checks;
use rankrun_model::spec::{
    Command, GroupSpec, JobDraft, JobSpec, NodeCount, SetupAction, Template,
};
use rankrun_model::{Cause, Environment, EventKind, FORMAT, Kind};
use serde::Serialize;
use std::path::Path;

#[derive(Default, Serialize)]
pub struct Diagnosis {
    format: u32,
    pub passed: bool,
    /// Those that were checked.
    pub hosts: Vec<String>,
    pub gpus: usize,
    pub findings: Vec<Finding>,
    pub all_reduces: Vec<collective::Measured>,
}

/// Keeps what makes the job's environment, and nothing that builds, deletes or trains.
fn checks_only(
    JobDraft {
        mut job, mut group, ..
    }: JobDraft,
    env: &Environment,
) -> JobDraft {
    if !job.hosts.is_empty()
        || rankrun_scheduler::current_allocation(env)
            .node_list()
            .is_some()
    {
        group.nodes = NodeCount::All;
    } else if group.rendezvous.address.is_none() {
        group.nodes = NodeCount::exactly(1);
    }
    let pattern = job
        .run_dir_pattern
        .take()
        .map(|pattern| pattern.to_string());
    let logs = job
        .run_dir
        .take()
        .or(pattern.as_deref().map(rankrun_text::to_path));
    let logs = logs.or_else(|| rankrun_rundir::root(env));
    let existing = logs
        .iter()
        .flat_map(|path| path.ancestors())
        .find(|path| path.exists());
    group.checks.log_dir = existing.map(Path::to_owned);
    group.checks.only = true;
    group
        .checks
        .stop
        .extend(Check::BEFORE_LAUNCH.map(|(check, _)| check));
    if let Some(caches) = &mut group.caches {
        caches.recreate = false;
    }
    for setup in &mut group.setup {
        if let SetupAction::Uv(uv) = &mut setup.action {
            uv.sync = None;
        }
    }
    (job.snapshot, job.deadline, job.webhook) = (None, None, None);
    (group.hooks, group.dirs, group.restart, group.logs) = Default::default();
    (
        group.golden,
        group.preload,
        group.metrics,
        group.allow_failure,
    ) = Default::default();
    JobDraft {
        job,
        group,
        ..JobDraft::default()
    }
}

fn does_nothing() -> Command {
    Command {
        words: vec![Template::text("true")],
        ..Default::default()
    }
}

/// What is left to check where the job cannot be set up.
fn hardware_only(JobDraft { job, group, .. }: JobDraft) -> JobDraft {
    let group = GroupSpec {
        command: does_nothing(),
        nodes: group.nodes,
        rendezvous: group.rendezvous,
        checks: Checks {
            run: Vec::new(),
            ..group.checks
        },
        bind: Bind {
            machine: group.bind.machine,
            ..Default::default()
        },
        ..GroupSpec::default()
    };
    let job = JobSpec {
        workdir: "/".into(),
        hosts: job.hosts,
        forward_env: job.forward_env,
        ..JobSpec::default()
    };
    JobDraft {
        job,
        group,
        ..JobDraft::default()
    }
}

fn finding(check: Check, host: &str, cause: &Cause) -> Finding {
    let what = cause.error.as_ref().unwrap_or(&cause.what);
    let lines: Vec<&str> = [what.as_str()]
        .into_iter()
        .chain(cause.evidence.iter().map(String::as_str))
        .collect();
    let remedy = Some(cause.advice.as_str()).filter(|advice| !advice.is_empty());
    let remedy = remedy.unwrap_or("Mend this, and run doctor again for what depends on it.");
    Finding {
        stops: true,
        ..Finding::failed(host, check, lines.join("\n"), remedy)
    }
}

/// A node that ends the launch before the checks is noted, and the rest are tried again. Gives
/// the job on the nodes that were reached, if it can be set up there.
fn examine(mut target: Target, diagnosis: &mut Diagnosis) -> Result<Option<Target>> {
    let mut is_whole = true;
    loop {
        let mut probe = target.start()?;
        let Some((dir, summary)) = probe.wait()? else {
            return Ok(Some(target));
        };
        for event in dir.events()? {
            if let EventKind::Checked {
                hosts,
                gpus,
                findings,
            } = event.kind
            {
                (diagnosis.hosts, diagnosis.gpus) = (hosts, gpus);
                diagnosis.findings.extend(findings);
                return Ok(is_whole.then_some(target));
            }
        }
        let Some(cause) = summary.cause else {
            bail!("the checks did not run")
        };
        let Some(host) = &cause.host else {
            bail!("{}", cause.what)
        };
        if is_whole
            && !matches!(
                cause.kind,
                Kind::Rendezvous | Kind::Network | Kind::NodeLost
            )
        {
            let check = cause.check.unwrap_or(Check::Setup);
            diagnosis.findings.push(finding(check, host, &cause));
            (target.job, is_whole) = (hardware_only(target.job), false);
            continue;
        }
        diagnosis.findings.push(finding(Check::Reach, host, &cause));
        let nodes = target.nodes()?;
        let others: Vec<&str> = nodes
            .iter()
            .map(String::as_str)
            .filter(|node| node != host)
            .collect();
        if others.is_empty() || others.len() == nodes.len() {
            return Ok(None);
        }
        target = target.only_on(&others);
    }
}

/// With `all_reduce`, a real collective runs too. Each role is checked on all nodes, as a job of its own.
pub fn diagnose(
    all_reduce: Option<&collective::Options>,
    mut job: JobDraft,
    env: Environment,
) -> Result<Diagnosis> {
    let alone = |role: GroupSpec| GroupSpec {
        role: None,
        launcher: Default::default(),
        command: does_nothing(),
        arguments: Vec::new(),
        ..role
    };
    let mut groups = std::mem::take(&mut job.roles).into_iter().map(alone);
    job.group = groups.next().unwrap_or(job.group);
    let mut whole = diagnose_group(all_reduce, job.clone(), env.clone())?;
    for group in groups {
        let mut findings = diagnose_group(
            None,
            JobDraft {
                group,
                ..job.clone()
            },
            env.clone(),
        )?
        .findings;
        findings.retain(|finding| !whole.findings.contains(finding));
        whole.findings.extend(findings);
    }
    whole.passed = whole.findings.is_empty();
    Ok(whole)
}

fn diagnose_group(
    all_reduce: Option<&collective::Options>,
    job: JobDraft,
    env: Environment,
) -> Result<Diagnosis> {
    let job = checks_only(job, &env);
    let mut diagnosis = Diagnosis {
        format: FORMAT,
        ..Diagnosis::default()
    };
    match (
        examine(
            Target {
                job,
                env,
                only_nodes: Vec::new(),
            },
            &mut diagnosis,
        )?,
        all_reduce,
    ) {
        (_, None) => {}
        (Some(target), Some(options)) => {
            let outcome = collective::run(&target, options, &diagnosis.hosts, diagnosis.gpus > 0)?;
            diagnosis.findings.extend(outcome.findings);
            diagnosis.all_reduces = outcome.measured;
        }
        (None, _) => diagnosis.findings.push(Finding {
            stops: true,
            ..Finding::not_run(
                "all",
                Check::Collective,
                "the job cannot be set up".into(),
                "Mend the other findings first.",
            )
        }),
    }

    Ok(diagnosis)
}
