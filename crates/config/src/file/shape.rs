//! The form that a value must have. One description checks files and gives editors their schema.

use super::problems::Problem;
use crate::yaml::{Node, Value};
use serde_json::{Value as Json, json};
use std::collections::HashMap;

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// Any scalar. Numbers and switches are text too, since they may be `${VAR}`.
    Text,
    /// Text for which editors offer these values.
    Suggest(&'static [&'static str]),
    /// A list of words, of which any may be `{split: TEXT}`; or a single word.
    Words,
    List(&'static Shape),
    /// A map with these keys.
    Fields(&'static [Field]),
    /// A map whose keys the user chooses.
    Named(&'static Shape),
    /// A map of any content, which another program checks.
    Open,
    /// The first of these that is of the value's kind: scalar, list or map.
    Either(&'static [Shape]),
    /// Checked elsewhere. The schema refers to this definition.
    Defined(&'static str),
}

/// A key's name, its shape, and the sentence that editors show for it.
#[derive(Clone, Copy, Debug)]
pub struct Field(pub &'static str, pub Shape, pub &'static str);

pub const SWITCH: Shape = Shape::Suggest(&["true", "false"]);

const WORD: Shape = Shape::Either(&[
    Shape::Text,
    Shape::Fields(&[Field(
        "split",
        Shape::Text,
        "Text to cut into words as a shell would",
    )]),
]);
const WORDS: Shape = Shape::Either(&[WORD, Shape::List(&WORD)]);

/// Keys that users look for, and what to tell them.
const ELSEWHERE: &[(&str, &str)] = &[
    ("nnodes", "nodes"),
    ("num_nodes", "nodes"),
    ("nproc_per_node", "procs_per_node"),
    ("gpus_per_node", "procs_per_node"),
    ("cmd", "command"),
    ("script", "command"),
    ("environment", "env"),
    ("settings", "vars"),
    ("sbatch", "slurm"),
    ("cwd", "workdir"),
    ("max_restarts", "restart.max"),
    ("modules", "setup.modules"),
    ("venv", "setup.venv"),
    ("conda", "setup.conda"),
    ("image", "container.image"),
    ("partition", "slurm.partition"),
    ("time", "slurm.time"),
];

impl Shape {
    fn admits(&self, value: &Value) -> bool {
        match (self, value) {
            (Self::Words | Self::Defined(_), _)
            | (Self::Text | Self::Suggest(_), Value::Scalar { .. } | Value::Filled(_))
            | (Self::List(_), Value::List(_))
            | (Self::Fields(_) | Self::Named(_) | Self::Open, Value::Map(_)) => true,
            (Self::Either(shapes), _) => shapes.iter().any(|shape| shape.admits(value)),
            _ => false,
        }
    }

    fn wanted(&self) -> String {
        match self {
            Self::Text | Self::Suggest(_) | Self::Defined(_) => "a single value".into(),
            Self::Words | Self::List(_) => "a list".into(),
            Self::Fields(fields) => format!("a map of {}", names(fields)),
            Self::Named(_) | Self::Open => "a map".into(),
            Self::Either(shapes) => {
                let each: Vec<_> = shapes.iter().map(Self::wanted).collect();
                each.join(" or ")
            }
        }
    }

    /// Finds unknown and repeated keys and values of the wrong kind. `path` names the node.
    pub fn check(&self, node: &Node, path: &str, problems: &mut Vec<Problem>) {
        if node.is_null() {
            return;
        }
        if let [only] = node.entries()
            && only.node.unquoted() == Some("")
            && only.place.line == node.place.line
            && (rankrun_model::spec::template::is_field(&only.key) || !self.admits(&node.value))
        {
            let why = format!("YAML takes this for a map; quote it: \"{{{}}}\"", only.key);
            return problems.push(Problem::new(&node.place, why));
        }
        if !self.admits(&node.value) {
            let quote = match (
                &node.value,
                self.admits(&Node::plain(&node.place, "").value),
            ) {
                (Value::Map(_) | Value::List(_), true) => "; if this is text, quote it",
                _ => "",
            };
            let why = format!("{path} takes {}{quote}", self.wanted());
            return problems.push(Problem::new(&node.place, why));
        }
        match self {
            Self::Text | Self::Suggest(_) | Self::Defined(_) => {}
            Self::Words => WORDS.check(node, path, problems),
            Self::Open => check_repeats_within(node, problems),
            Self::List(shape) => {
                for item in node.items() {
                    shape.check(item, &format!("an item of {path}"), problems);
                }
            }
            Self::Fields(fields) => check_fields(fields, node, path, problems),
            Self::Named(shape) => {
                check_repeats(node, problems);
                for entry in node.entries() {
                    shape.check(&entry.node, &format!("{path}.{}", entry.key), problems);
                }
            }
            Self::Either(shapes) => {
                if let Some(shape) = shapes.iter().find(|shape| shape.admits(&node.value)) {
                    shape.check(node, path, problems);
                }
            }
        }
    }

    pub fn schema(&self) -> Json {
        let scalar = json!({"type": ["string", "number", "boolean", "null"]});
        match self {
            Self::Text => scalar,
            Self::Suggest(values) => json!({"type": scalar["type"], "examples": values}),
            Self::Words => Self::Defined("words").schema(),
            Self::List(shape) => json!({"type": ["array", "null"], "items": shape.schema()}),
            Self::Fields(fields) => fields_schema(fields),
            Self::Open => json!({"type": ["object", "null"]}),
            Self::Named(shape) => {
                json!({"type": ["object", "null"], "additionalProperties": shape.schema()})
            }
            Self::Either(shapes) => {
                json!({"anyOf": shapes.iter().map(Self::schema).collect::<Vec<_>>()})
            }
            Self::Defined(name) => json!({"$ref": format!("#/definitions/{name}")}),
        }
    }

    /// Adds a row of a Markdown table for each of `fields`, and for the keys below it.
    pub fn describe_fields(fields: &[Field], prefix: &str, rows: &mut Vec<String>) {
        for Field(name, shape, help) in fields {
            let row = format!("| `{prefix}{name}` | {} | {help} |\n", shape.kind());
            if !rows.contains(&row) {
                rows.push(row);
                shape.describe(&format!("{prefix}{name}."), rows);
            }
        }
    }

    fn describe(&self, prefix: &str, rows: &mut Vec<String>) {
        match self {
            Self::Fields(fields) => Self::describe_fields(fields, prefix, rows),
            Self::Named(shape) => shape.describe(&format!("{prefix}NAME."), rows),
            Self::List(shape) => shape.describe(prefix, rows),
            Self::Either(shapes) => shapes.iter().for_each(|shape| shape.describe(prefix, rows)),
            Self::Text | Self::Suggest(_) | Self::Words | Self::Open | Self::Defined(_) => {}
        }
    }

    fn kind(&self) -> String {
        match self {
            Self::Text | Self::Defined(_) => "text".into(),
            Self::Suggest(values) => format!("`{}`", values.join("`, `")),
            Self::Words => "one word or a list".into(),
            Self::List(_) => "a list".into(),
            Self::Fields(_) | Self::Named(_) | Self::Open => "a map".into(),
            Self::Either(shapes) => shapes
                .iter()
                .map(Self::kind)
                .collect::<Vec<_>>()
                .join(" or "),
        }
    }

    pub fn words_schema() -> Json {
        WORDS.schema()
    }
}

pub fn fields_schema(fields: &[Field]) -> Json {
    let property = |Field(name, shape, help): &Field| {
        let mut schema = shape.schema();
        schema["description"] = json!(help);
        (name.to_string(), schema)
    };
    let properties: serde_json::Map<_, _> = fields.iter().map(property).collect();
    json!({"type": ["object", "null"], "properties": properties, "additionalProperties": false})
}

fn names(fields: &[Field]) -> String {
    let names: Vec<_> = fields.iter().map(|field| field.0).collect();
    names.join(", ")
}

/// As [`Shape::check`] for a map. An empty `path` stands for the top of a file.
pub fn check_fields(fields: &[Field], node: &Node, path: &str, problems: &mut Vec<Problem>) {
    check_repeats(node, problems);
    for entry in node.entries() {
        let full = match path.trim_start_matches("an item of ") {
            "" => entry.key.clone(),
            path => format!("{path}.{}", entry.key),
        };
        if let Some(Field(_, shape, _)) = fields.iter().find(|field| field.0 == entry.key) {
            shape.check(&entry.node, &full, problems);
            continue;
        }
        let elsewhere = ELSEWHERE.iter().find(|(typed, _)| *typed == full);
        let meant = elsewhere
            .map(|(_, key)| *key)
            .or_else(|| rankrun_text::nearest(&entry.key, fields.iter().map(|field| field.0)));
        let why = match meant {
            Some(meant) => format!("unknown key `{full}`; did you mean {meant}?"),
            None if entry.key.contains([':', ' ']) => {
                format!("unknown key `{full}`; is a space after a colon, or a quote, missing?")
            }
            None => format!("unknown key `{full}`; the keys are {}", names(fields)),
        };
        problems.push(Problem::new(&entry.place, why));
    }
}

fn check_repeats_within(node: &Node, problems: &mut Vec<Problem>) {
    check_repeats(node, problems);
    match &node.value {
        Value::List(items) => items
            .iter()
            .for_each(|item| check_repeats_within(item, problems)),
        Value::Map(entries) => entries
            .iter()
            .for_each(|entry| check_repeats_within(&entry.node, problems)),
        Value::Scalar { .. } | Value::Filled(_) => {}
    }
}

fn check_repeats(node: &Node, problems: &mut Vec<Problem>) {
    let mut lines = HashMap::new();
    for entry in node.entries() {
        if let Some(first) = lines.insert(&entry.key, entry.place.line) {
            let why = format!("{} is already given on line {first}; keep one", entry.key);
            problems.push(Problem::new(&entry.place, why));
        }
    }
}
