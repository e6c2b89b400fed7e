//! `checkpoints`.

use super::faults::{SIGNALS, catchable_signal};
use super::hooks::shell_text;
use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::Shape::*;
use crate::file::shape::{Field, SWITCH};
use crate::values::set;
use crate::yaml::Node;
use rankrun_model::spec::template::known_on_node;
use rankrun_model::spec::{Checkpoints, Completeness};
use rankrun_text::ParseError;
use std::path::{Component, Path};

const COMPLETE: Section<Completeness> = keys! { |reader, node, complete|
    "file": Text, "A checkpoint is complete once it holds this file"
        => set(complete, reader.parsed(node, relative_path).map(Completeness::File));
    "run": Text, "Shell commands that exit with 0 if the checkpoint in $RANKRUN_CHECKPOINT is complete"
        => match shell_text(node) {
            Some(script) if script.replace("${checkpoint}", "").contains("{checkpoint}") => {
                reader.refuse(&node.place, "nothing in shell commands is filled in; write \"$RANKRUN_CHECKPOINT\"");
            }
            script => set(complete, script.map(Completeness::Run)),
        };
};

pub const CHECKPOINTS: Section<Checkpoints> = keys! { |reader, node, checkpoints|
    "dir": Text, "The directory that the program saves to" => set(&mut checkpoints.dir, reader.template_of(node, known_on_node));
    "match": Text, "A glob for the checkpoints' names, such as checkpoint-*" => checkpoints.pattern = reader.parsed(node, glob);
    "complete": Either(&[Suggest(&["auto"]), COMPLETE.shape()]), "How a complete checkpoint is recognised"
        => read_completeness(reader, node, &mut checkpoints.complete);
    "signal": SIGNALS, "The signal on which the program saves; by default deadline.signal"
        => checkpoints.signal = reader.parsed(node, catchable_signal);
    "quarantine": SWITCH, "Move unusable checkpoints aside, for programs that take the latest by themselves"
        => checkpoints.quarantine = reader.is_on(node);
    "keep_copy": SWITCH, "Keep a copy of the last complete one, for programs that overwrite it"
        => checkpoints.keep_copy = reader.is_on(node);
};

pub fn read(reader: &mut Reader, node: &Node, checkpoints: &mut Option<Checkpoints>) {
    let read = match checkpoints.take() {
        Some(earlier) => CHECKPOINTS.read_short(reader, node, earlier),
        None => CHECKPOINTS.read_required(reader, node, "checkpoints", Checkpoints::default()),
    };
    *checkpoints = Some(read).filter(|read| !read.dir.is_empty());
}

fn read_completeness(reader: &mut Reader, node: &Node, complete: &mut Completeness) {
    const FORMS: &str = "write auto, {file: NAME} or {run: COMMAND}";
    if node.is_map() && node.entries().len() == 1 {
        COMPLETE.read(reader, node, complete);
    } else if node.is_map() || reader.some_text(node).is_some_and(|text| text != "auto") {
        reader.refuse(&node.place, FORMS);
    } else {
        *complete = Completeness::Auto;
    }
}

fn relative_path(text: &str) -> Result<String, ParseError> {
    let mut parts = Path::new(text).components();
    if parts.all(|part| matches!(part, Component::Normal(_))) {
        Ok(text.trim_end_matches('/').into())
    } else {
        Err(ParseError::invalid(
            text,
            "a relative path without `.` or `..`",
        ))
    }
}

fn glob(text: &str) -> Result<String, ParseError> {
    if text.contains("**") {
        return Err(ParseError::Unsupported(
            "`**` is not supported; write one `*` for each level, as in */checkpoints/*.ckpt"
                .into(),
        ));
    }
    for part in text.split('/') {
        globset::Glob::new(part).map_err(|error| ParseError::Malformed(error.to_string()))?;
    }
    relative_path(text)
}
