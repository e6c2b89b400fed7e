//! `roles`: each role is read from the top-level keys with its own laid over them.

mod validate;

use super::keys::{JOB_ONLY, KEYS};
use super::reader::Reader;
use super::sections::{environment, role::ROLE};
use super::{Problem, lint, overlay};
use crate::yaml::{Entry, Node, Value};
use rankrun_model::spec::{
    Argument, GroupSpec, JobDraft, Launcher, NodeCount, Role, RoleField, Stop, Template,
};

const MOST_ROLES: usize = 64;
/// The role of a job that has `launcher: ray` and names none.
const ONLY_ROLE: &str = "main";

/// Top-level keys that apply once for the job, so only the first role takes them.
const FOR_THE_FIRST: [&str; 2] = ["hooks.once", "dirs.clean"];
/// Top-level keys that are about training, so no service takes them.
const NOT_FOR_SERVICES: [&str; 9] = [
    "checkpoints",
    "golden",
    "restart.args",
    "restart.hang_timeout",
    "restart.start_timeout",
    "restart.warn_after",
    "restart.progress_pattern",
    "restart.progress_file",
    "restart.bad_losses",
];

fn remove(node: &mut Node, path: &str) {
    let Value::Map(entries) = &mut node.value else {
        return;
    };
    match path.split_once('.') {
        Some((first, rest)) => entries
            .iter_mut()
            .filter(|entry| entry.key == first)
            .for_each(|entry| remove(&mut entry.node, rest)),
        None => entries.retain(|entry| entry.key != path),
    }
}

/// All the keys that apply to one role.
fn tree_of(reader: &mut Reader, whole: &Node, own: &Node, is_first: bool) -> Node {
    let is_service = own.get("service").is_some_and(|node| reader.is_on(node));
    let dropped = [
        (true, &JOB_ONLY[..]),
        (true, &["metrics.listen"]),
        (!is_first, &FOR_THE_FIRST),
        (is_service, &NOT_FOR_SERVICES),
        (own.get("beside").is_some(), &["nodes"]),
    ];
    let mut tree = Node {
        place: own.place.clone(),
        ..whole.clone()
    };
    for path in dropped
        .iter()
        .filter(|(applies, _)| *applies)
        .flat_map(|(_, paths)| *paths)
    {
        remove(&mut tree, path);
    }
    if own.is_map() {
        overlay::lay_over(&mut tree, own);
    }
    tree
}

/// As with a variable that has no value, what names a role that is left out is left out too.
fn forget(group: &mut GroupSpec, disabled: &[&str]) {
    let is_disabled = |name: &str| disabled.contains(&name);
    let names_one = |template: &Template| {
        template
            .fields()
            .filter_map(RoleField::parse)
            .any(|field| is_disabled(field.role))
    };
    let stays = |argument: &Argument| !argument.0.iter().any(names_one);
    group.arguments.retain(stays);
    group.env.retain(|rule| !rule.templates().any(names_one));
    group.restart.with.retain(|name| !is_disabled(name));
    if let Some(role) = &mut group.role {
        role.needs.retain(|name| !is_disabled(name));
        role.first_node_arguments.retain(stays);
        role.other_node_arguments.retain(stays);
    }
}

fn read_role(
    reader: &mut Reader,
    name: &str,
    tree: &Node,
    nodes: NodeCount,
    draft: &mut JobDraft,
) -> JobDraft {
    let mut role = Role {
        name: name.into(),
        ..Role::default()
    };
    ROLE.read(reader, tree, &mut role);
    let group = GroupSpec {
        nodes,
        role: Some(role),
        settings: draft.group.settings.clone(),
        env_files: draft.group.env_files.clone(),
        stop: Stop::default_in(reader.env),
        ..GroupSpec::default()
    };
    let mut own = JobDraft {
        job: draft.job.clone(),
        group,
        ..JobDraft::default()
    };
    KEYS.read(reader, tree, &mut own);
    environment::forward_named(&mut own);
    draft.job.forward_env = own.job.forward_env.clone();
    draft.warnings.append(&mut own.warnings);
    own
}

/// Fills in `draft.roles`, if the job has any. `draft.group` has been read already. The result is the warnings.
pub fn read(reader: &mut Reader, whole: &Node, draft: &mut JobDraft) -> Vec<Problem> {
    let implied = [Entry {
        key: ONLY_ROLE.into(),
        place: whole.place.clone(),
        node: Node::new(&whole.place, Value::Map(Vec::new())),
    }];
    let (entries, nodes) = match whole.get("roles") {
        Some(roles) => (roles.entries(), NodeCount::exactly(1)),
        None if matches!(draft.group.launcher, Launcher::Ray(_)) => (&implied[..], NodeCount::All),
        None => {
            if let Some(with) = whole.get("restart").and_then(|restart| restart.get("with")) {
                reader.refuse(
                    &with.place,
                    "restart.with names other roles, and this job has none",
                );
            }
            return Vec::new();
        }
    };
    let place = &whole.get("roles").unwrap_or(whole).place;
    if entries.len() > MOST_ROLES {
        reader.refuse(
            place,
            format!(
                "this is past the limit of {MOST_ROLES} roles; copies of one program are `replicas`"
            ),
        );
        return Vec::new();
    }
    let (enabled, disabled): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| {
        !entry.node.is_null()
            && entry
                .node
                .get("enabled")
                .is_none_or(|node| reader.is_on(node))
    });
    let (disabled, mut warnings, mut trees) = (
        Vec::from_iter(disabled.iter().map(|entry| entry.key.as_str())),
        Vec::new(),
        Vec::new(),
    );
    for (position, entry) in enabled.iter().enumerate() {
        let tree = tree_of(reader, whole, &entry.node, position == 0);
        let mut own = read_role(reader, &entry.key, &tree, nodes, draft);
        forget(&mut own.group, &disabled);
        if reader.faults() == 0 {
            warnings.extend(lint::of_group(&tree, &own));
        }
        draft.roles.push(own.group);
        trees.push((*entry, tree));
    }
    if reader.faults() == 0 {
        reader
            .problems
            .extend(validate::problems(draft, &trees, &disabled, place));
    }
    warnings
}
