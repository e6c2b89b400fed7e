//! Divides a node's GPUs among the roles that share it.

use super::{RoleError, RoleNodes};
use rankrun_model::spec::GroupSpec;
use rankrun_model::{Changes, Environment};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// What the groups on one node ask for, as one of them sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuClaims {
    /// Each group's role and number, in the order in which they get their GPUs.
    claims: Vec<(String, Option<u32>)>,
    /// `None` for a group that chooses its own GPUs.
    own: Option<usize>,
    /// For a plan, the GPUs that the node is taken to have.
    pub assumed: Option<u32>,
}

/// Such a group has taken the matter into its own hands.
pub fn names_its_gpus(group: &GroupSpec) -> bool {
    group
        .env
        .iter()
        .any(|rule| [CUDA, HIP, ROCR].contains(&rule.name.as_str()))
}

/// For each group, the claims on each of its nodes, and then on each of its spares.
pub fn claims(groups: &[GroupSpec], layout: &[RoleNodes]) -> Vec<Vec<GpuClaims>> {
    let nodes = |at: usize| layout[at].members.iter().chain(&layout[at].spares);

    let mut claimants = BTreeMap::<u32, Vec<usize>>::new();
    for (at, _) in groups
        .iter()
        .enumerate()
        .filter(|(_, group)| !names_its_gpus(group) && !group.is_ray_driver())
    {
        for node in nodes(at) {
            claimants.entry(*node).or_default().push(at);
        }
    }
    let claim = |at: &usize| {
        (
            groups[*at].role_name().to_owned(),
            groups[*at].role.as_ref().and_then(|role| role.gpus),
        )
    };
    let seen_by = |at: usize, node: &u32| {
        let on_node = claimants.get(node).map(Vec::as_slice).unwrap_or_default();
        // A Ray driver follows its cluster, and sees the same GPUs.
        let owner = at - usize::from(groups[at].is_ray_driver());
        GpuClaims {
            claims: on_node.iter().map(claim).collect(),
            own: on_node.iter().position(|other| *other == owner),
            assumed: None,
        }
    };
    (0..groups.len())
        .map(|at| nodes(at).map(|node| seen_by(at, node)).collect())
        .collect()
}

impl GpuClaims {
    pub fn is_shared(&self) -> bool {
        self.claims.len() > 1
    }

    /// The GPUs that are asked for by number.
    fn asked(&self) -> u32 {
        self.claims.iter().filter_map(|(_, count)| *count).sum()
    }

    /// The fewest GPUs with which the node would do. With `is_needed`, it is never none.
    pub fn fewest(&self, is_needed: bool) -> u32 {
        let takers = self
            .claims
            .iter()
            .filter(|(_, count)| count.is_none())
            .count() as u32;
        if self.asked() > 0 || is_needed {
            (self.asked() + takers).max(1)
        } else {
            0
        }
    }

    /// Whether the group may not simply have all that it sees.
    pub fn restricts(&self) -> bool {
        self.own
            .is_some_and(|own| self.is_shared() || self.claims[own].1.is_some())
    }

    /// The group's own among `offered` visible GPUs. `None` if it chooses by itself.
    pub fn own(&self, offered: u32) -> Result<Option<Range<u32>>, RoleError> {
        let Some(own) = self.own else { return Ok(None) };
        let Some(left) = offered.checked_sub(self.asked()) else {
            let each = self.claims.iter().filter_map(|(role, count)| {
                Some(format!("{role} {}", count.filter(|count| *count > 0)?))
            });
            return Err(RoleError::TooFewGpus {
                needed: self.asked(),
                sum: Vec::from_iter(each).join(", "),
                offered,
            });
        };
        let mut roles = Vec::from_iter(
            self.claims
                .iter()
                .filter(|(_, count)| count.is_none())
                .map(|(role, _)| role.clone()),
        );
        let replicas = roles.len() as u32;
        roles.dedup();
        match &roles[..] {
            _ if offered == 0 => {}
            [_, _, ..] => return Err(RoleError::UndividedGpus { roles, offered }),
            [role] if left < replicas => {
                return Err(RoleError::NoGpuLeft {
                    role: role.clone(),
                    replicas,
                    left,
                });
            }
            _ => {}
        }
        let count = |(_, count): &(String, Option<u32>)| count.unwrap_or_else(|| left / replicas);
        let first = self.claims[..own].iter().map(count).sum();
        Ok(Some(first..first + count(&self.claims[own])))
    }
}

/// Hides all but `own` of the GPUs that `env` shows.
pub fn show_only(own: Range<u32>, env: &Environment) -> Changes {
    // HIP's numbers count within what ROCr offers, and it prefers its own variable to CUDA's.
    let is_amd = env.contains_key(HIP) || env.contains_key(ROCR);
    let names: Vec<String> = match env.get(if is_amd { HIP } else { CUDA }) {
        Some(list) => list
            .split(',')
            .skip(own.start as usize)
            .take(own.len())
            .map(|name| name.trim().into())
            .collect(),
        None => own.map(|index| index.to_string()).collect(),
    };
    let mut changes = Changes::default();
    for name in [CUDA].into_iter().chain(is_amd.then_some(HIP)) {
        changes.set(name, names.join(","), "the role's GPUs");
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_counts_within_the_visible_gpus() {
        for (given, expected) in [
            (&[][..], &[(CUDA, "1,2")][..]),
            (&[(CUDA, "7, 5,GPU-ab,2")], &[(CUDA, "5,GPU-ab")]),
            (
                &[(ROCR, "4,5,6"), (CUDA, "4,5,6")],
                &[(CUDA, "1,2"), (HIP, "1,2")],
            ),
            (&[(HIP, "3,2,1")], &[(CUDA, "2,1"), (HIP, "2,1")]),
        ] {
            let env = given
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string()))
                .collect();
            let changes = show_only(1..3, &env).0;
            assert_eq!(
                Vec::from_iter(
                    changes
                        .iter()
                        .map(|(name, change)| (name.as_str(), change.value.as_deref().unwrap()))
                ),
                expected
            );
        }
    }
}
