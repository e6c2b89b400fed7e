//! `setup`.

use super::hooks;
use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::Shape::*;
use crate::file::shape::{Field, SWITCH};
use crate::values::set;
use crate::yaml::{Entry, Node};
use rankrun_model::spec::template::known_on_node;
use rankrun_model::spec::{LIMITS, Limit, Script, Setup, SetupAction, Uv};
use std::path::PathBuf;
use std::time::Duration;

const UV: Section<Uv> = keys! { |reader, node, uv|
    "project": Text, "The project's directory; by default the working directory" => match reader.text(node).as_deref() {
        None | Some("false") => uv.project = PathBuf::new(),
        Some("true") => {}
        Some(folder) => uv.project = rankrun_text::to_path(folder),
    };
    "sync": Words, "true, or flags: runs `uv sync` once for the job" => uv.sync = match reader.names(node) {
        words if words == ["false"] => None,
        words if words == ["true"] => Some(Vec::new()),
        words => Some(words),
    };
    "optional": SWITCH, "Do nothing where there is no such environment" => uv.optional = reader.is_on(node);
};

pub struct Steps {
    actions: Vec<SetupAction>,
    timeout: Duration,
}

pub const STEPS: Section<Steps> = keys! { |reader, node, steps|
    "limits": Named(&Text), "Resource limits, such as memlock: unlimited"
        => steps.actions.extend(node.entries().iter().filter_map(|entry| limit(reader, entry)).map(SetupAction::Limit));
    "modules": Words, "Environment Modules or Lmod modules to load" => steps.actions.extend(names(reader, node).map(SetupAction::Modules));
    "source": Words, "Shell scripts whose variables carry on"
        => steps.actions.extend(reader.some_words(node, known_on_node).into_iter().map(SetupAction::Source));
    "run": Text, "Shell commands whose variables carry on" => steps.actions.extend(hooks::shell_text(node).map(SetupAction::Run));
    "conda": Text, "A conda environment's name or prefix"
        => steps.actions.extend(reader.some_template(node, known_on_node).map(SetupAction::Conda));
    "venv": Text, "A virtual environment's directory" => steps.actions.extend(reader.some_template(node, known_on_node).map(SetupAction::Venv));
    "uv": Either(&[Text, UV.shape()]), "A uv project whose environment to use" => {
        let uv = UV.read_short(reader, node, Uv { project: ".".into(), sync: None, optional: false });
        steps.actions.extend((!uv.project.as_os_str().is_empty()).then_some(SetupAction::Uv(uv)))
    };
    "show": Words, "Programs whose paths to print" => steps.actions.extend(names(reader, node).map(SetupAction::Show));
    "timeout": Text, "The longest that each of these steps may take" => set(&mut steps.timeout, reader.duration(node));
};

/// The steps run in the order in which they are typed.
pub fn read(reader: &mut Reader, node: &Node, setup: &mut Vec<Setup>) {
    for map in node.items() {
        let mut steps = Steps {
            actions: Vec::new(),
            timeout: Script::DEFAULT_TIMEOUT,
        };
        let origin = map.get("run").and_then(hooks::origin);
        for Entry { key, node, .. } in map.entries() {
            STEPS.read(
                reader,
                &Node::map(&map.place, [(key, node.clone())]),
                &mut steps,
            );
        }
        setup.extend(steps.actions.into_iter().map(|action| {
            Setup {
                origin: origin
                    .clone()
                    .filter(|_| matches!(action, SetupAction::Run(_))),
                action,
                timeout: steps.timeout,
            }
        }));
    }
}

fn names(reader: &mut Reader, node: &Node) -> Option<Vec<String>> {
    Some(reader.names(node)).filter(|names| !names.is_empty())
}

fn limit(reader: &mut Reader, entry: &Entry) -> Option<Limit> {
    if !LIMITS.contains(&entry.key.as_str()) {
        let why = format!("there is no limit {}; use {}", entry.key, LIMITS.join(", "));
        reader.refuse(&entry.place, why);
        return None;
    }
    Some(Limit {
        resource: entry.key.clone(),
        value: reader.parsed(&entry.node, str::parse)?,
    })
}
