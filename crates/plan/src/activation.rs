//! What setup decides without touching the machine: Python environments and rank counts.

use crate::env_rules::path_list;
use rankrun_model::spec::{GroupSpec, ProcCount};
use rankrun_model::{Changes, Environment, NodeFacts};
use rankrun_text::ParseError;
use rankrun_text::from_os;
use std::path::Path;

/// What a virtual environment's `activate` script does.
pub fn venv(prefix: &Path, env: &Environment) -> Changes {
    let origin = "setup: the virtual environment";
    let mut changes = Changes::default();
    let path = env.get("PATH").map_or("", String::as_str);
    changes.set("VIRTUAL_ENV", from_os(prefix), origin);
    changes.set(
        "PATH",
        path_list(&[&from_os(prefix.join("bin")), path]),
        origin,
    );
    if env.contains_key("PYTHONHOME") {
        changes.put("PYTHONHOME", None, origin);
    }
    changes
}

/// How to count a node's ranks. `None` means one for each GPU, or one where there is none.
pub fn rank_count(
    group: &GroupSpec,
    slots: Option<u32>,
    env: &Environment,
) -> Result<Option<ProcCount>, ParseError> {
    if let (None, Some(name)) = (group.procs_per_node, &group.procs_variable) {
        let value = env.get(name).filter(|value| !value.is_empty());
        let count = value.map(|value| value.parse().map_err(|why: ParseError| why.at(name)));
        return count.transpose();
    }
    // A host's slots are for all its GPUs, of which a role may have only some.
    let (implied, slots) = (
        group.behaviour.default_procs,
        slots.filter(|_| group.role.as_ref().is_none_or(|role| role.gpus.is_none())),
    );
    Ok(group
        .procs_per_node
        .or(slots.or(implied).map(ProcCount::Number)))
}

/// Records the count. Under the per-node launcher the node itself is the one rank.
pub fn set_rank_count(group: &GroupSpec, facts: &mut NodeFacts, count: u32) {
    facts.prepared.procs_inside = count;
    facts.procs = if group.launcher.is_per_node() {
        1
    } else {
        count
    };
}
