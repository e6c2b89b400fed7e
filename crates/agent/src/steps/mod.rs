//! Runs the steps that planning lists for a stage, which leave the node's facts.

mod inspector;
pub mod job;
pub mod python;

pub use inspector::{Inspector, count_procs};
use std::path::{Path, PathBuf};

use crate::context::{Context, run_blocking};
use inspector::lacks;
use rankrun_control::StageOutcome;
use rankrun_control::wire::{StageReport, ToCoordinator};
use rankrun_model::{Cause, NodeFacts, Position, RunInfo, Stage};
use rankrun_plan::{Step, prepare};
use rankrun_sys::network;
use std::io;

/// Dropping the future cancels the stage.
pub async fn run(
    context: &Context,
    run: &RunInfo,
    stage: &Stage,
    facts: &mut NodeFacts,
) -> StageReport {
    let config = &context.config;
    let (mut outcome, steps) = (
        StageOutcome::new(stage),
        prepare(&config.group, stage, config.slots, config.alone),
    );
    // The last steps may read the ranks' logs.
    if outcome.current().is_some() && !steps.is_empty() {
        for loss in context.hub.flush().await {
            context.send(ToCoordinator::OutputLost(loss));
        }
    }
    let inspector = Inspector {
        group: config.group.clone().into(),
        run: run.clone(),
        slots: config.slots,
        python: config.python.clone(),
        gpu_claims: config.gpu_claims.clone(),
    };
    if let Stage::Before {
        attempt,
        node_rank,
        nodes,
        resumed,
        ref checkpoint,
        ref endpoints,
    } = *stage
    {
        facts.prepared.endpoints.clone_from(endpoints);
        crate::checkpoints::settle(context, run, facts, checkpoint.as_deref());
        facts.prepared.resumed = resumed;
        facts.prepared.position = Some(Position {
            attempt,
            node_rank,
            nodes,
        });
    }

    for step in steps {
        facts.prepared.now = jiff::Timestamp::now().as_second();
        if let Err(cause) = run_step(context, &inspector, step, facts, &mut outcome).await {
            outcome.handle_failed_step(cause.on(&facts.host));
        }
        for notice in outcome.take_notices() {
            context.notice(notice);
        }
        if !outcome.goes_on() {
            break;
        }
    }
    let named = facts
        .interfaces
        .iter()
        .filter(|interface| Some(interface.name.as_str()) == facts.main_interface(&config.group));
    StageReport {
        address: named
            .map(|interface| interface.address)
            .min_by_key(std::net::IpAddr::is_ipv6),
        ..outcome.finish(facts.procs, facts.prepared.nodes_in_use)
    }
}

async fn run_step(
    context: &Context,
    inspector: &Inspector,
    step: Step,
    facts: &mut NodeFacts,
    outcome: &mut StageOutcome,
) -> Result<(), Cause> {
    // A node without its working directory has set nothing up, and has nothing to undo.
    if facts.cwd.as_os_str().is_empty() && step != Step::Enter {
        return Ok(());
    }
    if Inspector::may_block(&step) {
        let (inspector, step, mut known) = (inspector.clone(), step.clone(), facts.clone());
        let taken =
            run_blocking(move || io::Result::Ok(inspector.take(&step, &mut known).map(|()| known)))
                .await;
        *facts = taken
            .map_err(|why| lacks(facts, why))?
            .map_err(|cause| *cause)?;
    } else {
        inspector.take(&step, facts).map_err(|cause| *cause)?;
    }
    let run = &inspector.run;
    match step {
        Step::Enter | Step::FindPython | Step::CountProcs(_) => {}
        Step::Job(step) => {
            job::Runner::new(context, run, facts, outcome)
                .take(&step)
                .await?
        }
        Step::ReadNetwork => {
            network::read(facts).await;
            let group = &context.config.group;
            if let (Some(name), None) = (&group.network.interface, facts.main_interface(group)) {
                context.notice(format!(
                    "warning: there is no interface {name} with an address; ranks meet on another"
                ));
            }
        }
        Step::MakeElasticDir { parent, keep } => {
            let name = context
                .config
                .group
                .rendezvous
                .id
                .as_deref()
                .unwrap_or(run.uuid.as_str());
            let made = if keep {
                make_kept_dir(parent.as_deref(), name, &facts.cwd)
            } else {
                context.worker.temp_dir.path()
            };
            let place = parent.unwrap_or("a temporary directory".into());
            facts.elastic_dir = Some(made.map_err(|error| {
                lacks(
                    facts,
                    format!("cannot write logs to {}: {error}", place.display()),
                )
            })?);
        }
    }
    Ok(())
}

/// torchrun's `PARENT/NAME_random`.
fn make_kept_dir(parent: Option<&Path>, name: &str, cwd: &Path) -> io::Result<PathBuf> {
    let parent = match parent {
        Some(parent) => cwd.join(parent),
        None => tempfile::Builder::new()
            .prefix("torchelastic_")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?
            .keep(),
    };
    std::fs::create_dir_all(&parent)?;
    let prefix = format!("{}_", name.replace('/', "_"));
    Ok(tempfile::Builder::new()
        .prefix(&prefix)
        .rand_bytes(8)
        .tempdir_in(parent)?
        .keep())
}
