//! The inputs to one node's plan.

use rankrun_model::spec::GroupSpec;
use rankrun_model::{Assignment, NodeFacts, Position, RunInfo};
use std::path::PathBuf;

use crate::Scope;

/// Everything that one node's plan depends on.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub group: &'a GroupSpec,
    pub run: &'a RunInfo,
    pub facts: &'a NodeFacts,
    pub assignment: &'a Assignment,
    /// The Slurm step has one task for each node where ranks need one each, so libraries that
    /// read `SLURM_*` must be told otherwise.
    pub in_agent_step: bool,
}

impl Node<'_> {
    pub fn scope(&self) -> Scope<'_> {
        let Assignment {
            attempt,
            place,
            nodes,
            ..
        } = *self.assignment;
        Scope {
            group: self.group,
            run: self.run,
            facts: self.facts,
            position: Some(Position {
                attempt,
                node_rank: place.node_rank,
                nodes,
            }),
        }
    }

    /// A directory of torchrun's layout, for this attempt.
    pub(crate) fn attempt_dir(&self) -> Option<PathBuf> {
        Some(
            self.facts
                .elastic_dir
                .as_ref()?
                .join(format!("attempt_{}", self.assignment.restarts)),
        )
    }
}
