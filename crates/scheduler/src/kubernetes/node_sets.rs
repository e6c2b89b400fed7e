//! Divides a job into indexed Jobs, and names them and their pods.

use crate::error::Error;
use rankrun_model::RunId;
use rankrun_model::spec::{GroupSpec, JobSpec, NodeCount};
use rankrun_plan::roles::{lay_out, nodes_needed};
use std::collections::BTreeSet;

/// A host name has at most 63 characters, and holds the name, the id, a role and an index.
const LONGEST_NAME: usize = 24;
const LONGEST_ROLE: usize = 14;

/// Nodes that are alike.
#[derive(Debug)]
pub struct NodeSet<'a> {
    /// That of its Job. The first set's is the job's id.
    pub name: String,
    pub count: u32,
    /// The first is the one whose nodes these are, and the others are its replicas or run beside it.
    pub groups: Vec<&'a GroupSpec>,
}

impl NodeSet<'_> {
    pub fn hosts(&self) -> impl Iterator<Item = String> {
        (0..self.count).map(|index| format!("{}-{index}", self.name))
    }
}

/// What is left of `text` in a DNS label.
fn label(text: &str, longest: usize) -> String {
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let mut label = Vec::from_iter(words).join("-").to_ascii_lowercase();
    label.truncate(longest);
    label.trim_end_matches('-').into()
}

/// The job's name, and what follows the time in its run's id.
pub fn job_id(name: &str, run: &RunId) -> String {
    let name = label(name, LONGEST_NAME);
    // A Service's name must begin with a letter.
    let name = if name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        name
    } else {
        label(&format!("job-{name}"), LONGEST_NAME)
    };
    format!(
        "{name}-{}",
        label(
            run.as_str().splitn(3, '-').last().unwrap_or_default(),
            LONGEST_ROLE
        )
    )
}

pub fn node_sets<'a>(job: &'a JobSpec, id: &str) -> Result<Vec<NodeSet<'a>>, Error> {
    let most = |nodes, least| {
        if let NodeCount::Between { max, .. } = nodes {
            max
        } else {
            least
        }
    };
    if let [group] = &job.groups[..]
        && group.role.is_none()
    {
        return Ok(vec![NodeSet {
            name: id.into(),
            count: most(group.nodes, 1) + group.restart.spares,
            groups: vec![group],
        }]);
    }
    let (least, nodes) = nodes_needed(&job.groups);
    let layout = lay_out(&job.groups, most(nodes, least), "the job")?;
    let placed = || {
        job.groups
            .iter()
            .zip(&layout)
            .map(|(group, own)| (group, own.members.iter().chain(&own.spares)))
    };
    let owners = job.groups.iter().filter(|group| {
        group
            .role
            .as_ref()
            .is_some_and(|role| role.replica == 0 && role.beside.is_none())
    });
    let mut sets = Vec::<NodeSet>::new();
    for owner in owners {
        let nodes: BTreeSet<_> = placed()
            .filter(|(group, _)| group.role_name() == owner.role_name())
            .flat_map(|(_, nodes)| nodes)
            .collect();
        let mut groups =
            Vec::from_iter(placed().filter_map(|(group, mut own)| {
                own.any(|node| nodes.contains(node)).then_some(group)
            }));
        groups.sort_by_key(|group| group.name != owner.name);
        let name = match sets.len() {
            0 => id.into(),
            // The number keeps apart roles whose names differ only in what a label leaves out.
            position => format!("{id}-{}{position}", label(owner.role_name(), LONGEST_ROLE)),
        };
        sets.push(NodeSet {
            name,
            count: nodes.len() as u32,
            groups,
        });
    }
    Ok(sets)
}
