//! What a rank's command says about its Python, and how a preloader for it must be started.

use crate::PreloadError;
use crate::{AttemptSetup, Node, assign, plan};
use rankrun_model::spec::{GroupSpec, Launcher};
use rankrun_model::{Attempt, Environment, NodeFacts, RankPlan, RunInfo};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

/// Native code reads variables that begin so as it is loaded, where nobody can watch.
pub const READ_AT_LOAD: [&str; 17] = [
    "ATEN_",
    "GLIBC_",
    "GOMP_",
    "KMP_",
    "LANG",
    "LC_",
    "LD_",
    "MALLOC_",
    "MKL_",
    "OMP_",
    "OPENBLAS_",
    "PYTHON",
    "PYTORCH_",
    "TF_",
    "TORCH_",
    "TZ",
    "XLA_",
];
/// With these an OpenMP runtime chooses its CPUs as it is loaded.
const PLACE_THREADS: [&str; 4] = [
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
];

fn is_interpreter(word: &OsStr) -> bool {
    let name = Path::new(word)
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    name.strip_prefix("python").is_some_and(|version| {
        version
            .chars()
            .all(|c| c.is_ascii_digit() || ".t".contains(c))
    })
}

/// Whether a rank gets rankrun's Python code. A torchrun command must have asked for it.
pub fn gets_bootstrap(group: &GroupSpec, argv: &[OsString]) -> bool {
    let is_python = argv
        .iter()
        .any(|word| is_interpreter(word) || word.as_encoded_bytes().ends_with(b".py"));
    let by_default =
        group.restart.hang_timeout.is_some() || group.behaviour.python_stacks && is_python;
    group.restart.stacks.unwrap_or(by_default)
}

/// As [`gets_bootstrap`], before the ranks' commands are known.
pub fn may_get_bootstrap(group: &GroupSpec) -> bool {
    gets_bootstrap(group, &["python".into()])
}

/// Where in a Python command the script, or `-m` and the module, stands.
fn target(argv: &[OsString]) -> Result<std::ops::Range<usize>, PreloadError> {
    let program = argv.first().cloned().unwrap_or_default();
    if !is_interpreter(&program) {
        return Err(PreloadError::NotPython(program.into()));
    }
    let mut at = 1;
    loop {
        match argv.get(at).map(|word| word.to_string_lossy()).as_deref() {
            Some("-m" | "-c") if at + 1 < argv.len() => return Ok(at..at + 2),
            Some("-W" | "-X") => at += 2,
            Some("-u" | "-B" | "-O" | "-OO" | "-P" | "-b" | "-bb" | "-q" | "-s") => at += 1,
            Some(word) if word.starts_with("-W") || word.starts_with("-X") => at += 1,
            Some(word) if word.starts_with('-') => {
                return Err(PreloadError::PythonOption(word.into()));
            }
            Some(_) => return Ok(at..at + 1),
            None => return Err(PreloadError::NoProgram),
        }
    }
}

/// How to start a process from which this node's ranks can be forked.
#[derive(Clone, Debug, PartialEq)]
pub struct PreloadSpec {
    /// One rank's, whose command, directory and limits the process takes.
    pub plan: RankPlan,
    pub target: std::ops::Range<usize>,
    /// What all ranks of all attempts have in common.
    pub env: Environment,
    pub varying: BTreeSet<String>,
}

fn differing<'a>(a: &'a Environment, b: &'a Environment) -> impl Iterator<Item = &'a String> {
    a.keys()
        .chain(b.keys())
        .filter(|name| a.get(*name) != b.get(*name))
}

fn is_read_at_load(name: &str) -> bool {
    READ_AT_LOAD.iter().any(|start| name.starts_with(start))
}

/// Plans two made-up attempts that differ in all that can differ, and keeps what stayed the same.
pub fn preload_spec(
    group: &GroupSpec,
    run: &RunInfo,
    facts: &NodeFacts,
    alone: bool,
    in_agent_step: bool,
) -> Result<PreloadSpec, PreloadError> {
    if group.launcher == Launcher::Mpi {
        return Err(PreloadError::Mpi);
    }
    let mut plans = Vec::new();
    let mut made_up = facts.clone();
    for round in 0..2u8 {
        made_up.prepared.checkpoint = group.checkpoints.as_ref().map(|_| round.to_string());
        let facts = &made_up;
        let address = IpAddr::from(Ipv4Addr::new(127, 0, 0, 1 + round)).into();
        let setup = AttemptSetup {
            attempt: Attempt(round.into()),
            restarts: round.into(),
            address,
            port: round.into(),
            store: crate::Scope {
                group,
                run,
                facts,
                position: None,
            }
            .store_owner(),
        };
        let nodes = vec![(facts.procs, None); if alone { 1 } else { 2 + usize::from(round) }];
        let assignment = &assign(&setup, &nodes)[nodes.len() - 1];
        plans.extend(plan(Node {
            group,
            run,
            facts,
            assignment,
            in_agent_step,
        })?);
    }
    let first_unwrapped = plans
        .iter()
        .find_map(|plan| Some((plan, target(&plan.argv).ok()?)));
    let (model, target) = match (first_unwrapped, plans.first()) {
        (Some(found), _) => found,
        (None, Some(plan)) => (plan, target(&plan.argv)?),
        (None, None) => return Err(PreloadError::NoRanks),
    };
    let mut env = model.environment(&facts.env);
    let varying: BTreeSet<String> = plans
        .iter()
        .flat_map(|plan| {
            differing(&env, &plan.environment(&facts.env))
                .cloned()
                .collect::<Vec<_>>()
        })
        .collect();
    env.retain(|name, _| !varying.contains(name));
    if let Some(name) = varying.iter().find(|name| is_read_at_load(name)) {
        return Err(PreloadError::ReadAtLoad(name.clone()));
    }
    let mut plan = model.clone();
    if facts.procs > 1
        && plan
            .placement
            .take()
            .is_some_and(|placement| placement.affinity.is_some())
        && let Some(name) = PLACE_THREADS.iter().find(|name| env.contains_key(**name))
    {
        return Err(PreloadError::PlacesThreads(name));
    }
    Ok(PreloadSpec {
        plan,
        target,
        env,
        varying,
    })
}

impl PreloadSpec {
    /// Why a rank would differ from a fresh one if it were forked. Imports have `read` these variables.
    pub fn incompatibility(
        &self,
        plan: &RankPlan,
        env: &Environment,
        read: &BTreeSet<String>,
    ) -> Option<String> {
        let head = ..self.target.end;
        if plan.argv.get(head) != self.plan.argv.get(head) {
            return Some(
                target(&plan.argv)
                    .map_or_else(|why| why.to_string(), |_| "it runs another program".into()),
            );
        } else if (&plan.cwd, &plan.limits) != (&self.plan.cwd, &self.plan.limits) {
            return Some("its directory or its limits have changed".into());
        }
        let changed =
            differing(&self.env, env).find(|name| read.contains(*name) || is_read_at_load(name));
        changed.map(|name| format!("{name} has changed since the import"))
    }

    /// Whether a process that was started by this specification does for `later` too.
    pub fn covers(&self, later: &Self, read: &BTreeSet<String>) -> bool {
        let affinity = |preload_spec: &Self| {
            preload_spec
                .plan
                .placement
                .as_ref()
                .and_then(|placement| placement.affinity.clone())
        };
        self.incompatibility(&later.plan, &later.env, read)
            .is_none()
            && later.varying.is_disjoint(read)
            && affinity(self) == affinity(later)
    }

    /// What a fork must set or unset to have `env`. What imports have set is left alone.
    pub fn changes<'a>(
        &'a self,
        env: &'a Environment,
    ) -> std::collections::BTreeMap<&'a String, Option<&'a String>> {
        differing(&self.env, env)
            .map(|name| (name, env.get(name)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_commands_that_load_sitecustomize_have_a_target() {
        let target = |line: &str| {
            super::target(
                &line
                    .split(' ')
                    .map(std::ffi::OsString::from)
                    .collect::<Vec<_>>(),
            )
            .ok()
        };
        assert_eq!(target("/v/bin/python3.12 -u -W ignore t.py -I"), Some(4..5));
        assert_eq!(target("python -m a.b -c"), Some(1..3));
        for line in [
            "python -I t.py",
            "python -uS t.py",
            "python -E t.py",
            "python -",
            "python -m",
            "nsys python t.py",
            "python-config x",
        ] {
            assert_eq!(target(line), None, "{line}");
        }
    }
}
