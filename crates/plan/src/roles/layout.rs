//! Divides a job's nodes among its roles.

use super::RoleError;
use crate::JobSize;
use rankrun_model::spec::{GroupSpec, NodeCount, Role};
use std::collections::BTreeMap;

/// The nodes of one group, by their positions among the job's.
#[derive(Clone, Debug, PartialEq)]
pub struct RoleNodes {
    pub members: Vec<u32>,
    pub spares: Vec<u32>,
    pub size: JobSize,
}

/// The first replica of each role.
fn roles(groups: &[GroupSpec]) -> impl Iterator<Item = (&GroupSpec, &Role)> {
    groups
        .iter()
        .filter_map(|group| Some((group, group.role.as_ref().filter(|role| role.replica == 0)?)))
}

fn bounds(group: &GroupSpec) -> (u32, u32) {
    match group.nodes {
        NodeCount::All => (1, NodeCount::MOST),
        NodeCount::Between { min, max } => (min, max),
    }
}

/// Replicas that have the same nodes are one set. Each set has spares of its own, so that no two
/// replicas meet on a spare that did not share a node before.
fn with_spares(group: &GroupSpec, role: &Role, nodes: u32) -> u32 {
    nodes.saturating_add(
        group
            .restart
            .spares
            .saturating_mul(nodes.min(role.replica_count())),
    )
}

fn owners(groups: &[GroupSpec]) -> impl Iterator<Item = (&GroupSpec, &Role)> {
    roles(groups).filter(|(_, role)| role.beside.is_none())
}

/// The sum over the roles, with their spares. It is `All` where a role takes whatever the others leave.
pub fn nodes_needed(groups: &[GroupSpec]) -> (u32, NodeCount) {
    let sum = |of: fn((u32, u32)) -> u32| {
        owners(groups).fold(0, |sum: u32, (group, role)| {
            sum.saturating_add(with_spares(group, role, of(bounds(group))))
        })
    };
    let (min, max) = (sum(|(min, _)| min), sum(|(_, max)| max));
    let is_open = owners(groups).any(|(group, _)| group.nodes == NodeCount::All);
    (
        min,
        if is_open {
            NodeCount::All
        } else {
            NodeCount::Between { min, max }
        },
    )
}

/// A role's nodes, and the spares of each set of its replicas.
#[derive(Clone, Default)]
struct Share {
    nodes: Vec<u32>,
    spares: Vec<Vec<u32>>,
}

fn own_shares<'a>(
    groups: &'a [GroupSpec],
    offered: u32,
    provider: &'static str,
) -> Result<BTreeMap<&'a str, Share>, RoleError> {
    let needed = nodes_needed(groups).0;
    let Some(mut surplus) = offered.checked_sub(needed) else {
        let each = owners(groups).map(|(group, role)| {
            format!(
                "{} {}",
                role.name,
                with_spares(group, role, bounds(group).0)
            )
        });
        return Err(RoleError::TooFewNodes {
            needed,
            sum: Vec::from_iter(each).join(", "),
            provider,
            offered,
        });
    };
    let (mut free, mut shares) = (0.., BTreeMap::new());
    for (group, role) in owners(groups) {
        let (min, max) = bounds(group);
        let extra = |nodes: &u32| with_spares(group, role, *nodes) - with_spares(group, role, min);
        let count = (min..=max)
            .take_while(|nodes| extra(nodes) <= surplus)
            .last()
            .unwrap_or(min);
        surplus -= extra(&count);
        let mut take = |count: u32| Vec::from_iter(free.by_ref().take(count as usize));
        let nodes = take(count);
        let spares = (0..count.min(role.replica_count()))
            .map(|_| take(group.restart.spares))
            .collect();
        shares.insert(role.name.as_str(), Share { nodes, spares });
    }
    Ok(shares)
}

fn share_beside(
    group: &GroupSpec,
    role: &Role,
    host: &str,
    of_host: &Share,
) -> Result<Share, RoleError> {
    let ((min, max), offered) = (bounds(group), of_host.nodes.len() as u32);
    if offered < min {
        return Err(RoleError::TooFewBeside {
            role: role.name.clone(),
            needed: min,
            host: host.into(),
            offered,
        });
    }
    let nodes = of_host.nodes[..max.min(offered) as usize].to_vec();
    let is_one_set = nodes.len() == 1 || role.replica_count() == 1;
    Ok(Share {
        nodes,
        spares: of_host
            .spares
            .iter()
            .take(is_one_set.into())
            .cloned()
            .collect(),
    })
}

fn nodes_of(group: &GroupSpec, role: &Role, share: &Share) -> Result<RoleNodes, RoleError> {
    let (nodes, replicas) = (share.nodes.len() as u32, role.replica_count());
    if nodes > replicas && nodes % replicas != 0 {
        return Err(RoleError::UnevenReplicas {
            role: role.name.clone(),
            nodes,
            replicas,
        });
    }
    let (span, sets) = ((nodes / replicas).max(1), nodes.min(replicas));
    let set = (role.replica * sets / replicas) as usize;
    let is_elastic = replicas == 1 && group.nodes != NodeCount::All;
    Ok(RoleNodes {
        members: share.nodes[set * span as usize..][..span as usize].to_vec(),
        spares: share.spares.get(set).cloned().unwrap_or_default(),
        size: JobSize::Nodes {
            min: if is_elastic {
                bounds(group).0.min(span)
            } else {
                span
            },
            max: span,
        },
    })
}

/// For each of `groups`. On a single node all roles share it, unless a replica needs several.
pub fn lay_out(
    groups: &[GroupSpec],
    offered: u32,
    provider: &'static str,
) -> Result<Vec<RoleNodes>, RoleError> {
    let fits_one = |(group, role): (&GroupSpec, &Role)| {
        bounds(group).0 <= role.replica_count() && group.restart.spares == 0
    };
    if offered == 1 && roles(groups).all(fits_one) {
        return Ok(vec![
            RoleNodes {
                members: vec![0],
                spares: Vec::new(),
                size: JobSize::exactly(1)
            };
            groups.len()
        ]);
    }
    let mut shares = own_shares(groups, offered, provider)?;
    // A role may be beside one that is itself beside another. The job file has no cycle of them.
    while let Some((group, role, host)) = roles(groups).find_map(|(group, role)| {
        let host = role
            .beside
            .as_deref()
            .filter(|host| shares.contains_key(host) && !shares.contains_key(role.name.as_str()))?;
        Some((group, role, host))
    }) {
        shares.insert(&role.name, share_beside(group, role, host, &shares[host])?);
    }
    let lost = |role: &Role| RoleError::TooFewBeside {
        role: role.name.clone(),
        needed: 1,
        host: role.beside.clone().unwrap_or_default(),
        offered: 0,
    };
    let placed = groups
        .iter()
        .filter_map(|group| Some((group, group.role.as_ref()?)));
    placed
        .map(|(group, role)| {
            nodes_of(
                group,
                role,
                shares.get(role.name.as_str()).ok_or_else(|| lost(role))?,
            )
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roles::gpus;
    use rankrun_model::spec::JobDraft;

    fn role(
        name: &str,
        nodes: &str,
        replicas: u32,
        spares: u32,
        beside: Option<&str>,
    ) -> GroupSpec {
        let role = Role {
            name: name.into(),
            replicas: Some(replicas),
            beside: beside.map(String::from),
            ..Role::default()
        };
        let mut group = GroupSpec {
            nodes: nodes.parse().unwrap(),
            role: Some(role),
            ..GroupSpec::default()
        };
        group.restart.spares = spares;
        group
    }

    fn groups(roles: Vec<GroupSpec>) -> Vec<GroupSpec> {
        JobDraft {
            roles,
            ..JobDraft::default()
        }
        .finish()
        .groups
    }

    #[test]
    fn roles_take_their_nodes_in_order() {
        let groups = groups(vec![
            role("router", "1", 1, 0, Some("trainer")),
            role("server", "2", 4, 0, None),
            role("trainer", "all", 1, 1, None),
        ]);
        let shown = |nodes: RoleNodes| format!("{:?}{:?}", nodes.members, nodes.spares);
        let shown = Vec::from_iter(lay_out(&groups, 6, "it").unwrap().into_iter().map(shown));
        assert_eq!(
            shown,
            ["[2][5]", "[0][]", "[0][]", "[1][]", "[1][]", "[2, 3, 4][5]"]
        );
        assert_eq!(nodes_needed(&groups), (4, NodeCount::All));
        assert!(matches!(
            lay_out(&groups, 3, "it"),
            Err(RoleError::TooFewNodes { needed: 4, .. })
        ));
    }

    #[test]
    fn no_gpu_is_given_twice() {
        let (mut rng, mut shared) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let names = ["a", "b", "c", "d"];
            let roles = (0..rng.usize(1..=4)).map(|at| {
                let beside = (at > 0 && rng.bool()).then(|| names[rng.usize(..at)]);
                let mut group = role(
                    names[at],
                    ["1", "2", "4", "1:3", "all"][rng.usize(..5)],
                    rng.u32(1..5),
                    rng.u32(..2),
                    beside,
                );
                group.role.as_mut().unwrap().gpus = (at > 0).then(|| rng.u32(..3));
                group
            });
            let (groups, offered) = (groups(roles.collect()), rng.u32(1..20));
            let Ok(layout) = lay_out(&groups, offered, "it") else {
                continue;
            };
            let mut taken = std::collections::BTreeSet::new();
            for (nodes, claims) in layout.iter().zip(gpus::claims(&groups, &layout)) {
                for (node, claims) in nodes.members.iter().chain(&nodes.spares).zip(claims) {
                    shared += usize::from(claims.is_shared());
                    assert!(*node < offered);
                    assert!(
                        claims
                            .own(8)
                            .ok()
                            .flatten()
                            .into_iter()
                            .flatten()
                            .all(|gpu| gpu < 8 && taken.insert((*node, gpu)))
                    );
                }
            }
        }
        assert!(shared > 1000);
    }
}
