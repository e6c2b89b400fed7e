//! `hooks`.

use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::{Field, SWITCH, Shape, Shape::*};
use crate::values::set;
use crate::yaml::Node;
use rankrun_model::spec::{Hooks, Origin, Script};
use std::time::Duration;

const HOOK: Section<Script> = keys! { |reader, node, script|
    "run": Text, "Shell commands; nothing in them is filled in" => (script.run, script.origin) = (shell_text(node).unwrap_or_default(), origin(node));
    "name": Text, "What messages and the log file call it" => set(&mut script.name, reader.some_text(node));
    "timeout": Text, "The longest that it may take" => set(&mut script.timeout, reader.duration(node));
    "each_attempt": SWITCH, "false runs it only once on a node" => set(&mut script.each_attempt, reader.switch(node));
    "sets_outcome": SWITCH, "The job's status is what it exits with, or else what it leaves in EXIT_CODE"
        => script.sets_outcome = reader.is_on(node);
    "epilogue": Text, "Only Megatron configs give this, so no shape has it" => set(&mut script.epilogue, shell_text(node));
};

const KEYS: &[Field] = HOOK.fields;
const PLAIN: Shape = Either(&[Text, Fields(&[KEYS[0], KEYS[1], KEYS[2]])]);
const BEFORE: Shape = Either(&[Text, Fields(&[KEYS[0], KEYS[1], KEYS[2], KEYS[3]])]);
const AFTER: Shape = Either(&[Text, Fields(&[KEYS[0], KEYS[1], KEYS[2], KEYS[4]])]);

/// The hooks, with the timeout of those that have none of their own.
pub const HOOKS: Section<(Hooks, Duration)> = keys! { |reader, node, hooks|
    "timeout": Text, "The longest that a hook may take, unless it says otherwise" => set(&mut hooks.1, reader.duration(node));
    "once": Either(&[PLAIN, List(&PLAIN)]), "On the first node; the others wait" => add(reader, node, "once", &mut hooks.0.once, hooks.1);
    "before": Either(&[BEFORE, List(&BEFORE)]), "On each node; its exports reach the ranks"
        => add(reader, node, "before", &mut hooks.0.before, hooks.1);
    "on_failure": Either(&[PLAIN, List(&PLAIN)]), "On each node, if the job failed"
        => add(reader, node, "on_failure", &mut hooks.0.on_failure, hooks.1);
    "after": Either(&[AFTER, List(&AFTER)]), "On each node, always" => add(reader, node, "after", &mut hooks.0.after, hooks.1);
};

pub fn shell_text(node: &Node) -> Option<String> {
    let text = node.scalar().filter(|text| !text.trim().is_empty());
    text.map(String::from)
}

pub fn origin(node: &Node) -> Option<Origin> {
    let (text, place) = (node.scalar()?, &node.place);
    // The text of a block begins on the line after its `|`.
    let line = place.line
        + usize::from(
            place
                .line_text()?
                .chars()
                .nth(place.column.saturating_sub(1))
                == Some('|'),
        );
    let mut in_file = place.source.text.lines().skip(line - 1);
    let keeps_lines = text
        .lines()
        .all(|own| in_file.next().is_some_and(|typed| typed.contains(own)));
    Some(Origin {
        file: place.source.name.clone(),
        line: line as u32,
        keeps_lines,
    })
}

pub fn read(reader: &mut Reader, node: &Node, hooks: &mut Hooks) {
    let mut timed = (std::mem::take(hooks), Script::DEFAULT_TIMEOUT);
    HOOKS.read(reader, node, &mut timed);
    *hooks = timed.0;
}

fn add(
    reader: &mut Reader,
    list: &Node,
    stage: &str,
    scripts: &mut Vec<Script>,
    timeout: Duration,
) {
    for item in list.items() {
        let name = match list.items().len() + scripts.len() {
            1 => format!("hooks.{stage}"),
            _ => format!("hooks.{stage}.{}", scripts.len() + 1),
        };
        let script = HOOK.read_required(
            reader,
            item,
            "a hook",
            Script {
                timeout,
                ..Script::new(name, "")
            },
        );
        scripts.extend(Some(script).filter(|script| !script.run.is_empty()));
    }
}
