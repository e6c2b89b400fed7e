//! Gives each role its share of the nodes that the job has.

use crate::error::Error;
use crate::launch::Launch;
use rankrun_model::spec::{GroupSpec, NodeCount};
use rankrun_plan::roles::{RoleNodes, gpus, lay_out, nodes_needed};
use rankrun_plan::{JoinSettings, LaunchMode, RankRequest};

/// `all` narrowed to one group's nodes, followed by its spares.
fn narrowed(all: &LaunchMode, own: &RoleNodes) -> LaunchMode {
    fn pick<T: Clone>(nodes: &[T], own: &RoleNodes) -> Vec<T> {
        own.members
            .iter()
            .chain(&own.spares)
            .map(|at| nodes[*at as usize].clone())
            .collect()
    }
    match all {
        LaunchMode::Allocated { nodes, .. } => LaunchMode::Allocated {
            nodes: pick(nodes, own),
            size: own.size,
        },
        LaunchMode::Ssh { nodes, .. } => LaunchMode::Ssh {
            nodes: pick(nodes, own),
            size: own.size,
        },
        LaunchMode::Join(join) => {
            let position = own
                .members
                .iter()
                .chain(&own.spares)
                .position(|at| Some(*at) == join.claim.position());
            LaunchMode::Join(JoinSettings {
                claim: position.map_or(RankRequest::ByName, |at| RankRequest::NodeRank(at as u32)),
                size: own.size,
                named_nodes: pick(&join.named_nodes, own),
                ..join.clone()
            })
        }
        LaunchMode::Local => all.clone(),
    }
}

impl Launch {
    pub(crate) fn place_roles(&mut self) -> Result<(), Error> {
        let offered_to = |group: &GroupSpec| {
            let mut greedy = GroupSpec {
                nodes: NodeCount::All,
                ..group.clone()
            };
            greedy.restart.spares = 0;
            match self.mode_of(&greedy)? {
                LaunchMode::Join(_)
                    if self
                        .allocation
                        .job()
                        .is_none_or(|job| !job.replaces_launchers) =>
                {
                    Err(Error::usage(
                        "a job with roles is started once, not on each node: leave out srun, and use an allocation or --hosts",
                    ))
                }
                mode => Ok(mode),
            }
        };
        let offered = self
            .job
            .groups
            .iter()
            .map(offered_to)
            .collect::<Result<Vec<_>, _>>()?;
        let (provider, is_alone) = match offered[0] {
            LaunchMode::Ssh { .. } => ("the host list", false),
            _ => ("the allocation", self.allocation.node_list().is_none()),
        };
        match self.divide(&offered, provider) {
            Err(_) if is_alone => self.assume_nodes(nodes_needed(&self.job.groups).0),
            outcome => outcome,
        }
    }

    /// Places the roles on nodes that the job does not have, which only a plan can use.
    pub fn assume_nodes(&mut self, count: u32) -> Result<(), Error> {
        self.assumed_nodes = Some(count);
        self.divide(
            &vec![LaunchMode::assumed(count.min(NodeCount::MOST)); self.job.groups.len()],
            "the job",
        )
    }

    fn divide(&mut self, offered: &[LaunchMode], provider: &'static str) -> Result<(), Error> {
        let layout = lay_out(
            &self.job.groups,
            offered[0].node_names().len().max(1) as u32,
            provider,
        )?;
        self.modes = offered
            .iter()
            .zip(&layout)
            .map(|(all, own)| narrowed(all, own))
            .collect();
        self.gpu_claims = gpus::claims(&self.job.groups, &layout);
        Ok(())
    }
}
