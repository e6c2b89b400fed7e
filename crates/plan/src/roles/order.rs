//! Which role waits for which.

use rankrun_model::spec::GroupSpec;
use std::collections::{BTreeMap, BTreeSet};

/// For each role, the roles that it leads to, directly or through others.
#[derive(Debug, Default)]
pub struct RoleGraph(BTreeMap<String, BTreeSet<String>>);

impl RoleGraph {
    pub fn new<'a, I>(
        groups: impl IntoIterator<Item = &'a GroupSpec>,
        next: impl Fn(&'a GroupSpec) -> I,
    ) -> Self
    where
        I: IntoIterator<Item: AsRef<str>>,
    {
        let names = |group| {
            BTreeSet::from_iter(next(group).into_iter().map(|name| name.as_ref().to_owned()))
        };
        let direct: BTreeMap<_, _> = groups
            .into_iter()
            .map(|group| (group.role_name().to_owned(), names(group)))
            .collect();
        let reachable = |first: &BTreeSet<String>| {
            let (mut found, mut open) = (BTreeSet::new(), Vec::from_iter(first));
            while let Some(name) = open.pop() {
                if found.insert(name.clone()) {
                    open.extend(direct.get(name).into_iter().flatten());
                }
            }
            found
        };
        Self(
            direct
                .iter()
                .map(|(name, first)| (name.clone(), reachable(first)))
                .collect(),
        )
    }

    pub fn of_needs<'a>(groups: impl IntoIterator<Item = &'a GroupSpec>) -> Self {
        Self::new(groups, |group| {
            group.role.iter().flat_map(|role| &role.needs)
        })
    }

    pub fn leads(&self, from: &str, to: &str) -> bool {
        self.0.get(from).is_some_and(|reached| reached.contains(to))
    }

    /// The roles that lead to this one and back, itself included. It is empty if there is no such cycle.
    pub fn cycle_through(&self, name: &str) -> Vec<&str> {
        self.0
            .keys()
            .map(String::as_str)
            .filter(|other| self.leads(name, other) && self.leads(other, name))
            .collect()
    }

    /// Each role follows all that it leads to. Otherwise services come first, and then the order given.
    pub fn start_order<'a>(&self, groups: impl IntoIterator<Item = &'a GroupSpec>) -> Vec<&'a str> {
        let mut open = Vec::from_iter(
            groups
                .into_iter()
                .map(|group| (!group.is_service(), group.role_name())),
        );
        open.dedup();
        open.sort_by_key(|(is_task, _)| *is_task);
        let mut order = Vec::new();
        while !open.is_empty() {
            let is_free =
                |(_, name): &(bool, &str)| !open.iter().any(|(_, other)| self.leads(name, other));
            order.push(open.remove(open.iter().position(is_free).unwrap_or(0)).1);
        }
        order
    }
}
