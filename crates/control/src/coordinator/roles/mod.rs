//! What concerns a job's roles together: when each may start, which restart together, whose
//! failure came first, and in which order they stop.
//!
//! [`Roles::advance`] looks at all groups after every input, and does whatever has become due.

mod blame;
mod ending;

pub use ending::StopOrder;

use crate::group::{GroupCoordinator, NOT_RUNNING};
use rankrun_model::spec::GroupSpec;
use rankrun_model::{Answer, Endpoint};
use rankrun_plan::roles::RoleGraph;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The coordinator looks again before this has passed.
const EXCUSE: Duration = Duration::from_secs(2);

/// What the job file says of one group and the others. Roles are given by their positions in `Roles::roles`.
#[derive(Debug)]
struct Links {
    role: usize,
    needs: Vec<usize>,
    restarts_with: Vec<usize>,
    /// Its placeholders name these.
    names: Vec<usize>,
}

#[derive(Debug)]
pub struct Roles {
    /// In the order in which they start, each with its groups.
    roles: Vec<(String, Vec<usize>)>,
    /// By group.
    links: Vec<Links>,
    succeeded: BTreeSet<usize>,
    /// By group, the failures that are being looked into.
    inquiries: BTreeMap<usize, blame::Inquiry>,
    ending: Option<ending::Ending>,
}

fn spec(group: &GroupCoordinator) -> &GroupSpec {
    &group.settings().spec
}

impl Roles {
    /// `None` for a job without roles.
    pub fn of(groups: &[GroupCoordinator]) -> Option<Self> {
        groups.first()?.role()?;
        let specs = || groups.iter().map(spec);
        let (needs, with) = (
            RoleGraph::of_needs(specs()),
            RoleGraph::new(specs(), |spec| &spec.restart.with),
        );
        let order = needs.start_order(specs());
        let those = |fits: &dyn Fn(&str) -> bool| {
            Vec::from_iter((0..order.len()).filter(|role| fits(order[*role])))
        };
        let links = |spec: &GroupSpec| {
            let (own, named) = (spec.role_name(), spec.named_roles());
            Links {
                role: order
                    .iter()
                    .position(|name| *name == own)
                    .unwrap_or_default(),
                needs: those(&|other| needs.leads(own, other)),
                restarts_with: those(&|other| with.leads(own, other)),
                names: those(&|other| named.contains(other)),
            }
        };
        let groups_of = |name: &str| {
            Vec::from_iter((0..groups.len()).filter(|at| spec(&groups[*at]).role_name() == name))
        };
        Some(Self {
            roles: order
                .iter()
                .map(|name| (name.to_string(), groups_of(name)))
                .collect(),
            links: specs().map(links).collect(),
            succeeded: BTreeSet::new(),
            inquiries: BTreeMap::new(),
            ending: None,
        })
    }

    fn groups_of<'a>(&'a self, roles: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        roles.iter().flat_map(|role| &self.roles[*role].1).copied()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.inquiries.values().map(|inquiry| inquiry.until).min()
    }

    pub fn advance(&mut self, now: Duration, groups: &mut [GroupCoordinator]) {
        self.settle_inquiries(now, groups);
        if self.ending.is_some() {
            return self.stop_those_due(now, groups);
        }
        // No role starts before all have their GPUs and ports, so that each knows where the others will be.
        if !groups
            .iter()
            .all(|group| group.is_set_up() || group.is_done())
        {
            return;
        }
        self.publish(groups);
        self.pass_restarts_on(now, groups);
        // One role's `once` may build on an earlier one's.
        if let Some(first) = groups
            .iter_mut()
            .find(|group| !group.has_done_once() && !group.is_done())
        {
            return first.run_once(now);
        }
        let is_ready = |(_, members): &(String, Vec<usize>)| {
            members
                .iter()
                .all(|at| groups[*at].is_ready() || self.succeeded.contains(at))
        };
        let are_ready = Vec::from_iter(self.roles.iter().map(is_ready));
        for (at, links) in self.links.iter().enumerate() {
            if !links.needs.iter().all(|role| are_ready[*role]) {
                groups[at].excuse_until(now + EXCUSE);
            } else if groups[at].is_waiting()
                && !self
                    .groups_of(&links.restarts_with)
                    .any(|other| groups[other].is_being_restarted())
            {
                let peers = links
                    .names
                    .iter()
                    .map(|role| self.endpoints_of(*role, groups))
                    .collect();
                groups[at].proceed(now, peers);
            }
        }
    }

    fn endpoints_of(&self, role: usize, groups: &[GroupCoordinator]) -> (String, Vec<Endpoint>) {
        let (name, members) = &self.roles[role];
        (
            name.clone(),
            members
                .iter()
                .filter_map(|at| groups[*at].endpoint().cloned())
                .collect(),
        )
    }

    /// A role that was given another's address must start again when that one moves to a spare.
    fn publish(&self, groups: &mut [GroupCoordinator]) {
        if !groups.iter().any(GroupCoordinator::is_unpublished) {
            return;
        }
        let from_afar = groups.iter().find_map(GroupCoordinator::address_from_afar);
        for at in 0..groups.len() {
            if groups[at].is_unpublished() && groups[at].publish(from_afar) {
                let why = format!(
                    "restarting, since {} has moved to another address",
                    spec(&groups[at]).name
                );
                for (group, _) in groups
                    .iter_mut()
                    .zip(&self.links)
                    .filter(|(_, links)| links.names.contains(&self.links[at].role))
                {
                    group.restart_for(why.clone());
                }
            }
        }
    }

    fn pass_restarts_on(&self, now: Duration, groups: &mut [GroupCoordinator]) {
        for (at, links) in self.links.iter().enumerate() {
            let Some(down_since) = groups[at].take_restart() else {
                continue;
            };
            let why = format!("restarting together with {}", spec(&groups[at]).name);
            for other in self.groups_of(&links.restarts_with) {
                // One that has started since is as good as new.
                if groups[other]
                    .running_since()
                    .is_some_and(|since| since <= down_since)
                {
                    groups[other].restart_for(why.clone());
                }
            }
        }
        for group in groups {
            group.carry_out_restart(now);
        }
    }

    /// `rankrun restart` for the whole job. If roles are held, it is about those alone.
    pub fn restart_all(&self, now: Duration, groups: &mut [GroupCoordinator]) -> Answer {
        let is_held = groups.iter().any(|group| group.held_failure().is_some());
        if self.ending.is_some()
            || !is_held && groups.iter().all(|group| group.running_since().is_none())
        {
            return Answer::Refused(NOT_RUNNING.into());
        }
        for group in groups {
            if is_held {
                group.release_if_held(now);
            } else if group.running_since().is_some() {
                group.restart_for("restarting, as `rankrun restart` asked".into());
            }
        }
        Answer::Done
    }
}
