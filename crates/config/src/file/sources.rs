//! Gathers what a job is made of: the file, those that it extends, and `--set`.

use super::reader::Reader;
use super::{Problem, Request, keys, megatron, overlay};
use crate::yaml::{self, Node, Place, Source, Value};
use rankrun_model::spec::paths;
use rankrun_model::spec::template::{is_field, is_role_field};
use rankrun_text as text;
use std::path::PathBuf;
use std::rc::Rc;

const MOST_FILES: usize = 16;

pub struct Sources {
    /// The Megatron config at the bottom, if there is one, with its absolute path.
    pub megatron: Option<(PathBuf, Node)>,
    /// The most basic first.
    pub layers: Vec<Node>,
}

/// A fault that leaves nothing to read on is the `Err`. The others go to `problems`.
pub fn gather(
    file: Option<&str>,
    request: &Request,
    problems: &mut Vec<Problem>,
) -> Result<Sources, Problem> {
    let mut sources = Sources {
        megatron: None,
        layers: Vec::new(),
    };
    for assignment in request.sets {
        match set_layer(assignment) {
            Ok(layer) => {
                keys::check(&layer, problems);
                sources.layers.push(layer);
            }
            Err(problem) => problems.push(problem),
        }
    }
    let mut next = file.map(|name| (name.to_owned(), Place::named(name)));
    let mut seen = Vec::new();
    while let Some((name, asked_at)) = next.take() {
        let path = paths::absolute(&text::to_path(&name), request.cwd, request.env);
        let identity = std::fs::canonicalize(&path).ok();
        if identity.is_some() && seen.contains(&identity) {
            return Err(Problem::new(&asked_at, format!("{name} extends itself")));
        } else if seen.len() == MOST_FILES {
            let why = format!("extends goes past the limit of {MOST_FILES} files");
            return Err(Problem::new(&asked_at, why));
        }
        seen.push(identity);
        let mut tree = yaml::parse(&request.files.read(&name, request.cwd, &asked_at)?)?;
        if megatron::is_config(&tree) {
            sources.megatron = Some((path, tree));
            break;
        }
        let Value::Map(entries) = &mut tree.value else {
            let why = "a job file is a map of keys, such as \"command: [python, train.py]\"";
            return Err(Problem::new(&tree.place, why));
        };
        entries.retain(|entry| !entry.key.starts_with("x-"));
        keys::check(&tree, problems);
        let base = tree.get("extends").cloned();
        sources.layers.insert(0, tree);
        if let Some(base) = base {
            next = base_name(&base, &name, &sources.layers, request, problems)?
                .map(|name| (name, base.place));
        }
    }
    Ok(sources)
}

/// The file that `extends` names, from the directory of the file that holds it.
fn base_name(
    extends: &Node,
    beside: &str,
    layers: &[Node],
    request: &Request,
    problems: &mut Vec<Problem>,
) -> Result<Option<String>, Problem> {
    let mut known = Node::new(&extends.place, Value::Map(Vec::new()));
    for layer in layers {
        overlay::lay_over(&mut known, layer);
    }
    let mut reader = Reader::new(&known, request.env, request.settings, request.cwd);
    let name = reader.some_text(extends);
    if !reader.missing.is_empty() {
        reader.export_settings(&mut rankrun_model::spec::GroupSpec::default());
    }
    problems.extend(reader.missing_settings());
    problems.append(&mut reader.problems);
    if name.is_none()
        && let Some(problem) = problems.pop()
    {
        return Err(problem);
    }
    Ok(
        name.map(|name| match &*text::from_os(paths::directory_of(beside)) {
            _ if name.starts_with(['/', '~']) => text::from_os(reader.absolute(&name, request.cwd)),
            "." => name,
            folder => format!("{folder}/{name}"),
        }),
    )
}

/// `--set a.b=value` as the tree `{a: {b: value}}`.
fn set_layer(assignment: &str) -> Result<Node, Problem> {
    let Some((path, mut value)) = assignment.split_once('=') else {
        let why = format!("{assignment:?} is not dotted.key=value");
        return Err(Problem::new(&Place::named("--set"), why));
    };
    let place = Place::named(format!("--set {path}"));
    let mut keys: Vec<String> = path.split('.').map(String::from).collect();
    let within_role = if keys[0] == "roles" && keys.len() > 2 {
        2
    } else {
        0
    };
    if keys[within_role].ends_with("args") && keys.len() > within_role + 1 {
        // An argument's key may hold dots, and may end in "=".
        let flag = keys.split_off(within_role + 1).join(".");
        keys.push(flag);
        if let Some(rest) = value.strip_prefix('=') {
            keys[within_role + 1].push('=');
            value = rest;
        }
    }
    if keys.len() > yaml::DEEPEST || keys[0] == "extends" {
        return Err(Problem::new(&place, "this cannot be set by a flag"));
    }
    let starts_with_field = value
        .strip_prefix('{')
        .and_then(|rest| rest.split_once('}'))
        .is_some_and(|(name, _)| is_field(name) || is_role_field(name, &[""]));
    let is_shell = keys[within_role] == "hooks" || keys.last().is_some_and(|key| key == "run");
    let mut node = if value.starts_with(['[', '{']) && !starts_with_field && !is_shell {
        yaml::parse(&Rc::new(Source {
            name: place.source.name.clone(),
            text: value.into(),
        }))?
    } else {
        let (text, plain) = (value.into(), !value.is_empty());
        Node::new(&place, Value::Scalar { text, plain })
    };
    for key in keys.into_iter().rev() {
        node = Node::map(&place, [(key, node)]);
    }
    Ok(node)
}
