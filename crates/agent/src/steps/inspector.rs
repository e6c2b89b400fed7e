//! The steps that only look at a node. A run and `rankrun plan` take them with the same code.

use super::python;
use crate::Error;
use rankrun_model::findings::Check;
use rankrun_model::spec::bind::Machine;
use rankrun_model::spec::{GroupSpec, Launcher, ProcCount};
use rankrun_model::{Cause, Environment, Kind, NodeFacts, RunInfo};
use rankrun_plan::roles::gpus::{self, GpuClaims};
use rankrun_plan::{JobStep, Scope, Step, activation, env_layers};
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct Inspector {
    pub group: std::sync::Arc<GroupSpec>,
    pub run: RunInfo,
    /// What a host list says of this node.
    pub slots: Option<u32>,
    /// The launcher's interpreter, to be used where this node has it too.
    pub python: Option<PathBuf>,
    /// In a job with roles.
    pub gpu_claims: Option<GpuClaims>,
}

/// A node lacks something that the job needs.
pub fn lacks(facts: &NodeFacts, what: impl ToString) -> Cause {
    let what = what.to_string();
    Cause {
        error: Some(what.clone()),
        ..Cause::new(Kind::Environment, format!("on {}, {what}", facts.host))
    }
}

impl Inspector {
    /// Whether the step may block on the GPU driver, for a bounded time.
    pub fn may_block(step: &Step) -> bool {
        match step {
            Step::CountProcs(wanted) => !matches!(wanted, ProcCount::Number(_)),
            Step::Job(step) => matches!(**step, JobStep::CountRanks | JobStep::ShareGpus),
            _ => false,
        }
    }

    fn share_gpus(&self, env: &Environment, facts: &mut NodeFacts) -> Result<(), Box<Cause>> {
        let Some(claims) = self
            .gpu_claims
            .as_ref()
            .filter(|claims| claims.restricts() || claims.assumed.is_some())
        else {
            return Ok(());
        };
        let count = || crate::hardware::gpu_count(&self.group.bind.machine, env);
        let offered = claims
            .assumed
            .map_or_else(count, Ok)
            .map_err(|why| lacks(facts, why))?;
        let own = claims.own(offered).map_err(|why| lacks(facts, why))?;
        facts.prepared.own_gpus = Some(own.as_ref().map_or(offered, |own| own.len() as u32));
        if let Some(own) = own.filter(|_| claims.restricts()) {
            facts.set_up(gpus::show_only(own, env));
        }
        Ok(())
    }

    /// Any other step is left alone.
    pub fn take(&self, step: &Step, facts: &mut NodeFacts) -> Result<(), Box<Cause>> {
        let group = &*self.group;
        let scope = Scope {
            group,
            run: &self.run,
            facts,
            position: facts.prepared.position,
        };
        let no_python =
            |facts, advice| lacks(facts, "there is no Python interpreter").advise(advice);
        match step {
            Step::Enter if scope.start_dir().is_dir() => facts.cwd = scope.start_dir().into(),
            Step::Enter => {
                let cause = lacks(
                    facts,
                    format!(
                        "the working directory {} does not exist",
                        scope.start_dir().display()
                    ),
                );
                let cause = cause.advise("Start the job from a directory that every node has.");
                return Err(Cause {
                    check: Some(Check::Workdir),
                    ..cause
                }
                .into());
            }
            Step::FindPython => {
                let found = python::find(&facts.env, self.python.as_deref());
                facts.python = Some(found.ok_or_else(|| {
                    no_python(
                        facts,
                        "Activate an environment, set PYTHON_EXEC, or use --no-python.",
                    )
                })?);
            }
            Step::CountProcs(wanted) => {
                facts.procs = count_procs(*wanted, &group.bind.machine, &facts.env)
                    .map_err(|why| lacks(facts, why))?
            }
            Step::Job(step) => match **step {
                JobStep::ExportSettings => facts.set_up(env_layers::first_layer(&scope)),
                JobStep::ExportForced => facts.set_up(env_layers::forced_layer(&scope)),
                JobStep::ShareGpus => self.share_gpus(&scope.environment(), facts)?,
                JobStep::CountRanks => {
                    let assumed = facts.prepared.own_gpus.filter(|_| {
                        self.gpu_claims
                            .as_ref()
                            .is_some_and(|claims| claims.assumed.is_some())
                    });
                    let (ranks, gpus) =
                        count_ranks(group, self.slots, assumed, &scope.environment())
                            .map_err(|why| lacks(facts, why))?;
                    activation::set_rank_count(group, facts, ranks);
                    facts.prepared.gpus = gpus;
                }
                JobStep::FindPython => {
                    facts.python =
                        find_python(group, facts, &scope.environment(), self.python.as_deref());
                    if facts.python.is_none() && rankrun_plan::needs_python(group) {
                        return Err(no_python(
                            facts,
                            "Name an environment under setup, or set PYTHON_EXEC.",
                        )
                        .into());
                    }
                }
                _ => {}
            },
            Step::ReadNetwork | Step::MakeElasticDir { .. } => {}
        }
        Ok(())
    }
}

/// The interpreter that the job's setup leads to. `launchers` is the one where it was typed.
fn find_python(
    group: &GroupSpec,
    facts: &NodeFacts,
    env: &Environment,
    launchers: Option<&Path>,
) -> Option<PathBuf> {
    let prepared = &facts.prepared;
    let has_own_path = group.container.is_some()
        || group.env.iter().any(|rule| rule.name == "PATH")
        || [&prepared.setup, &prepared.exported]
            .iter()
            .any(|changes| changes.0.contains_key("PATH"));
    let own = || {
        rankrun_sys::command::on_path("python", env)
            .or_else(|| rankrun_sys::command::on_path("python3", env))
    };
    let is_named = env
        .get("PYTHON_EXEC")
        .is_some_and(|named| !named.is_empty());
    (has_own_path && !is_named)
        .then(own)
        .flatten()
        // What is beside rankrun is the host's, also inside a container.
        .or_else(|| {
            (is_named || group.container.is_none()).then(|| python::find(env, launchers))?
        })
}

/// The node's ranks, and the GPUs that they share where a launcher must know. It may block.
/// A plan may have `assumed` a number of GPUs.
fn count_ranks(
    group: &GroupSpec,
    slots: Option<u32>,
    assumed: Option<u32>,
    env: &Environment,
) -> Result<(u32, u32), Error> {
    let gpus = || {
        assumed
            .unwrap_or_else(|| count_procs(ProcCount::Gpu, &group.bind.machine, env).unwrap_or(0))
    };
    let ranks = match activation::rank_count(group, slots, env)? {
        Some(ProcCount::Gpu | ProcCount::Auto) if assumed > Some(0) => gpus(),
        Some(wanted) => count_procs(wanted, &group.bind.machine, env)?,
        None => gpus().max(1),
    };
    Ok((
        ranks,
        if group.launcher == Launcher::Jax {
            gpus()
        } else {
            0
        },
    ))
}

/// How many ranks this machine runs. It may block on the GPU driver, for a bounded time.
pub fn count_procs(wanted: ProcCount, machine: &Machine, env: &Environment) -> Result<u32, Error> {
    let gpus =
        || crate::hardware::gpu_count(machine, env).map_err(|error| Error::GpuCount(error.into()));
    match wanted {
        ProcCount::Number(count) => Ok(count),
        ProcCount::Cpu => Ok(rankrun_sys::hardware::cpu_count()),
        ProcCount::Auto => gpus().map(|count| {
            if count > 0 {
                count
            } else {
                rankrun_sys::hardware::cpu_count()
            }
        }),
        ProcCount::Gpu => match gpus()? {
            0 => Err(Error::NoGpu),
            count => Ok(count),
        },
    }
}
