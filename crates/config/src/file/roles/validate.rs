//! Finds what is wrong between a job's roles.

use crate::file::Problem;
use crate::yaml::{Entry, Node, Place};
use rankrun_model::spec::{GroupSpec, JobDraft, Launcher, Role, RoleField, Template};
use rankrun_plan::roles::{RoleGraph, gpus};
use rankrun_text as text;

const LONGEST_NAME: usize = 40;
/// Each has threads of its own in the launcher.
const MOST_GROUPS: usize = 512;
const MOST_PORTS: usize = 64;

/// Where `needle` was typed, or else where the tree begins.
fn place_of<'a>(tree: &'a Node, needle: &str) -> &'a Place {
    fn find<'a>(node: &'a Node, needle: &str) -> Option<&'a Place> {
        let Some(typed) = node.scalar() else {
            let items = node
                .items()
                .iter()
                .filter(|item| !std::ptr::eq(*item, node));
            return items
                .chain(node.entries().iter().map(|entry| &entry.node))
                .find_map(|inner| find(inner, needle));
        };
        typed.contains(needle).then_some(&node.place)
    }
    find(tree, needle).unwrap_or(&tree.place)
}

struct Validator<'a> {
    /// With those that `launcher: ray` adds.
    groups: &'a [GroupSpec],
    disabled: &'a [&'a str],
    problems: Vec<Problem>,
}

impl<'a> Validator<'a> {
    fn refuse(&mut self, place: &Place, why: String) {
        self.problems.push(Problem::new(place, why));
    }

    fn find(&mut self, name: &str, place: &Place) -> Option<&'a Role> {
        let roles = || {
            self.groups
                .iter()
                .filter_map(|group| group.role.as_ref())
                .filter(|role| role.replica == 0)
        };
        let found = roles().find(|role| role.name == name);
        if found.is_none() {
            let names = Vec::from_iter(roles().map(|role| role.name.as_str()));
            let why = match text::nearest(name, names.iter().copied()) {
                _ if self.disabled.contains(&name) => format!(
                    "the role {name} is not enabled; name it only in args, env, needs and restart.with"
                ),
                Some(meant) => format!("unknown role `{name}`; did you mean {meant}?"),
                None => format!("unknown role `{name}`; the roles are {}", names.join(", ")),
            };
            self.refuse(place, why);
        }
        found
    }

    fn placeholder(&mut self, field: &str, own: &'a Role, tree: &Node) {
        let place = place_of(tree, &format!("{{{field}}}"));
        let (role, port) = match (field.split_once('.'), RoleField::parse(field)) {
            (Some(("port", port)), _) => (Some(own), Some(port)),
            (_, Some(named)) => (self.find(named.role, place), named.port()),
            (Some((first, _)), None) if !RoleField::RESERVED.contains(&first) => {
                let why = format!(
                    "unknown placeholder {{{field}}}; a role has address, addresses, port.NAME, url.NAME, urls.NAME and each_url.NAME"
                );
                return self.refuse(place, why);
            }
            _ => return,
        };
        if let Some((role, port)) = role
            .zip(port)
            .filter(|(role, port)| !role.ports.iter().any(|known| known == port))
        {
            let known = if role.ports.is_empty() {
                format!("declare it with `ports: [{port}]`")
            } else {
                format!("its ports are {}", role.ports.join(", "))
            };
            self.refuse(
                place,
                format!("the role {} has no port `{port}`; {known}", role.name),
            );
        }
    }

    fn own_keys(&mut self, group: &GroupSpec, role: &Role, entry: &Entry, tree: &Node) {
        let (name, at) = (&role.name, |key| &tree.get(key).unwrap_or(tree).place);
        let is_plain = name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
            && name.starts_with(char::is_alphabetic);
        let (is_ray, rendezvous) = (
            matches!(group.launcher, Launcher::Ray(_)),
            &group.rendezvous,
        );
        let same_name = self
            .groups
            .iter()
            .filter(|other| other.role_name() == name)
            .count();
        let ports = &self
            .groups
            .iter()
            .find(|other| other.role_name() == name)
            .and_then(|other| other.role.as_ref())
            .unwrap_or(role)
            .ports;
        let distinct_ports = std::collections::BTreeSet::from_iter(
            ports.iter().map(|port| port.to_ascii_uppercase()),
        )
        .len();
        let faults = [
            (
                !is_plain || name.len() > LONGEST_NAME,
                &entry.place,
                format!(
                    "a role's name is a letter and then up to {LONGEST_NAME} letters, digits, _ and -"
                ),
            ),
            (
                RoleField::RESERVED.contains(&name.as_str()),
                &entry.place,
                format!(
                    "{{{name}.…}} is a placeholder of another kind, so a role needs another name"
                ),
            ),
            (
                same_name > role.replica_count() as usize,
                &entry.place,
                format!("`launcher: ray` needs the name {name} for a role's cluster"),
            ),
            (
                group.command.words.is_empty() && !(is_ray && role.service),
                &entry.place,
                format!("the role {name} has no command"),
            ),
            (
                is_ray && role.replicas.is_some(),
                at("replicas"),
                "`launcher: ray` cannot have replicas".into(),
            ),
            (
                distinct_ports < ports.len() || ports.len() > MOST_PORTS,
                at("ports"),
                format!("a role has up to {MOST_PORTS} ports, each with a name of its own"),
            ),
            (
                role.gpus.is_some() && gpus::names_its_gpus(group),
                at("gpus"),
                "give either `gpus` or a list of visible devices under env".into(),
            ),
            (
                rendezvous.address.is_some()
                    || rendezvous.node_rank.is_some()
                    || rendezvous.world_size.is_some(),
                at("rendezvous"),
                "a job with roles finds its own nodes; leave out the address and the ranks".into(),
            ),
            (
                role.beside.is_some()
                    && entry
                        .node
                        .get("restart")
                        .is_some_and(|restart| restart.get("spares").is_some()),
                at("beside"),
                "a role that is beside another uses that one's spares".into(),
            ),
        ];
        for (_, place, why) in faults.into_iter().filter(|(applies, ..)| *applies) {
            self.refuse(place, why);
        }
    }

    /// `dir_of` gives a group's directory. `harm` is what this one would do to another that has the same.
    fn exclusive(
        &mut self,
        group: &GroupSpec,
        dir_of: fn(&GroupSpec) -> Option<&Template>,
        harm: &str,
        place: &Place,
    ) {
        let Some(dir) = dir_of(group) else { return };
        let differs_by = |field| dir.fields().any(|used| used == field || used == "role_dir");
        let key = |other: &GroupSpec| {
            other.role.as_ref().map(|role| {
                (
                    differs_by("role").then(|| role.name.clone()),
                    differs_by("replica").then_some(role.replica),
                )
            })
        };
        let sharers = self
            .groups
            .iter()
            .filter(|other| dir_of(other) == Some(dir) && key(other) == key(group));
        if sharers.count() > 1 {
            self.refuse(place, format!("several roles or replicas share this directory, so none may use {harm}; put {{role}} or {{replica}} into it"));
        }
    }

    fn directories(&mut self, group: &GroupSpec, tree: &Node) {
        let at = |key| &tree.get(key).unwrap_or(tree).place;
        if group
            .checkpoints
            .as_ref()
            .is_some_and(|own| own.quarantine || own.keep_copy)
        {
            self.exclusive(
                group,
                |group| Some(&group.checkpoints.as_ref()?.dir),
                "quarantine or keep_copy",
                at("checkpoints"),
            );
        }
        if group.caches.as_ref().is_some_and(|own| own.recreate) {
            self.exclusive(
                group,
                |group| Some(&group.caches.as_ref()?.root),
                "recreate",
                at("caches"),
            );
        }
    }
}

/// `trees` has each of `draft.roles` as it was typed, and with all the keys that apply to it.
pub fn problems(
    draft: &JobDraft,
    trees: &[(&Entry, Node)],
    disabled: &[&str],
    whole: &Place,
) -> Vec<Problem> {
    if draft
        .roles
        .iter()
        .filter_map(|group| group.role.as_ref())
        .map(|role| role.replica_count() as usize)
        .sum::<usize>()
        > MOST_GROUPS
    {
        return vec![Problem::new(
            whole,
            format!("this is past the limit of {MOST_GROUPS} replicas in all"),
        )];
    }
    let groups = draft.finish().groups;
    let mut validator = Validator {
        groups: &groups,
        disabled,
        problems: Vec::new(),
    };
    let graphs = [
        ("needs", RoleGraph::of_needs(&groups)),
        (
            "beside",
            RoleGraph::new(&groups, |group| {
                group.role.iter().flat_map(|role| &role.beside)
            }),
        ),
    ];
    for (group, (entry, tree)) in draft.roles.iter().zip(trees) {
        let Some(role) = &group.role else { continue };
        validator.own_keys(group, role, entry, tree);
        validator.directories(group, tree);
        let named = [
            ("needs", &role.needs[..]),
            ("beside", role.beside.as_slice()),
            ("restart", &group.restart.with),
        ];
        for (key, name) in named
            .iter()
            .flat_map(|(key, names)| names.iter().map(move |name| (key, name)))
        {
            validator.find(name, place_of(tree.get(key).unwrap_or(tree), name));
        }
        let with_all_ports = groups
            .iter()
            .filter_map(|other| other.role.as_ref())
            .find(|other| other.name == role.name)
            .unwrap_or(role);
        for field in group.fields() {
            validator.placeholder(field, with_all_ports, tree);
        }
        for (key, graph) in &graphs {
            let cycle = graph.cycle_through(&role.name);
            if cycle.first() == Some(&role.name.as_str()) {
                validator.refuse(
                    &tree.get(key).unwrap_or(tree).place,
                    format!("`{key}` has a cycle: {}", cycle.join(", ")),
                );
            }
        }
    }
    if groups.iter().all(GroupSpec::is_service) || draft.roles.is_empty() {
        validator.refuse(whole, "the job has only services, so nothing would end it; leave `service` out of the role that decides when it ends".into());
    }
    validator.problems
}
