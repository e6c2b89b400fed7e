//! Text with holes that are filled in for each rank.

use rankrun_text::arithmetic::{self, ArithmeticError};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Placeholders that have a value before any node is reached.
const AT_START: &[&str] = &["run_id", "job_id", "start_time"];
/// Those that a node knows by itself.
const ON_NODE: &[&str] = &["run_dir", "host", "workdir"];
/// The same, in a job with roles. In any other job they are plain text.
const OF_ROLE: &[&str] = &["role", "role_dir", "replica", "replicas"];
/// Those that are the same for all of a node's ranks in one attempt.
const IN_ATTEMPT: &[&str] = &[
    "attempt",
    "checkpoint",
    "node_rank",
    "nodes",
    "world_size",
    "procs_per_node",
    "main_address",
    "main_port",
    "minutes_left",
    "minutes_to_train",
    "python",
    "python_dir",
];
/// Those that also have a `first.` and an `all.` form.
const PER_RANK: &[&str] = &[
    "rank",
    "local_rank",
    "gpu",
    "nic",
    "netdev",
    "nic_addr",
    "nvme_mount",
];

/// As `env.`, for a variable that must be set. Only Megatron configs produce it.
pub const NEEDED: &str = "needed.";

/// A field that begins so is an integer expression of [`NUMERIC`] placeholders.
pub const ARITHMETIC: &str = "=";
pub const NUMERIC: &[&str] = &[
    "attempt",
    "local_rank",
    "main_port",
    "minutes_left",
    "minutes_to_train",
    "node_rank",
    "nodes",
    "procs_per_node",
    "rank",
    "replica",
    "replicas",
    "world_size",
];

pub fn known_at_start(field: &str) -> bool {
    AT_START.contains(&field)
}

pub fn known_on_node(field: &str) -> bool {
    known_at_start(field)
        || ON_NODE.contains(&field)
        || OF_ROLE.contains(&field)
        || field
            .strip_prefix("env.")
            .is_some_and(rankrun_text::is_variable_name)
}

/// Whether `{field}` in a job file is a placeholder.
pub fn is_field(field: &str) -> bool {
    let of_ranks = field.strip_prefix("first.").or(field.strip_prefix("all."));
    known_on_node(field) && !OF_ROLE.contains(&field)
        || IN_ATTEMPT.contains(&field)
        || PER_RANK.contains(&of_ranks.unwrap_or(field))
}

/// Whether `{field}` is a placeholder, or was meant as one, in a job file that has these `roles`.
pub fn is_role_field(field: &str, roles: &[&str]) -> bool {
    let is_named = field
        .split_once('.')
        .is_some_and(|(first, _)| first == "port" || roles.contains(&first));
    !roles.is_empty()
        && (is_named
            || field == "address"
            || OF_ROLE.contains(&field)
            || super::RoleField::parse(field).is_some())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Piece {
    Text(String),
    Field { field: String },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Template(pub Vec<Piece>);

impl Template {
    pub fn text(text: impl Into<String>) -> Self {
        Self(vec![Piece::Text(text.into())])
    }

    pub fn field(field: &str) -> Self {
        let mut template = Self::default();
        template.push_field(field);
        template
    }

    fn holes(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Field { field } => Some(field.as_str()),
            Piece::Text(_) => None,
        })
    }

    /// Its placeholders, with those inside its arithmetic.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.holes().flat_map(|hole| {
            let expression = hole.strip_prefix(ARITHMETIC);
            let names = arithmetic::tokens(expression.unwrap_or_default())
                .filter(|token| arithmetic::is_name(token));
            names.chain(expression.is_none().then_some(hole))
        })
    }

    pub fn expressions(&self) -> impl Iterator<Item = &str> {
        self.holes()
            .filter_map(|hole| hole.strip_prefix(ARITHMETIC))
    }

    /// The bytes of its text and of its fields' names.
    pub fn length(&self) -> usize {
        let length = |(Piece::Text(text) | Piece::Field { field: text }): &Piece| text.len();
        self.0.iter().map(length).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.length() == 0
    }

    pub fn append(&mut self, other: &Self) {
        for piece in &other.0 {
            match piece {
                Piece::Text(text) => self.push_text(text),
                field => self.0.push(field.clone()),
            }
        }
    }

    pub fn push_text(&mut self, text: &str) {
        match self.0.last_mut() {
            _ if text.is_empty() => {}
            Some(Piece::Text(last)) => last.push_str(text),
            _ => self.0.push(Piece::Text(text.into())),
        }
    }

    pub fn push_field(&mut self, field: &str) {
        self.0.push(Piece::Field {
            field: field.into(),
        });
    }

    /// Reads torchrun's macros: `$name`, `${name}` and `$$`. Other names stay as typed.
    ///
    /// `fields` pairs each macro with the field that it stands for.
    pub fn from_macros(text: &str, fields: &[(&str, &str)]) -> Self {
        let mut template = Self::default();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('$') {
            template.push_text(before);
            let (name, tail) = match after.strip_prefix('{').and_then(|s| s.split_once('}')) {
                Some(braced) => braced,
                None => {
                    let end = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                    after.split_at(end.unwrap_or(after.len()))
                }
            };
            rest = match fields.iter().find(|(known, _)| *known == name) {
                Some((_, field)) => {
                    template.push_field(field);
                    tail
                }
                None => {
                    template.push_text("$");
                    after.strip_prefix('$').unwrap_or(after)
                }
            };
        }
        template.push_text(rest);
        template
    }

    /// Fills each hole with what `value` gives for its field.
    pub fn render(&self, mut value: impl FnMut(&str) -> String) -> String {
        let mut text = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(part) => text += part,
                Piece::Field { field } => match field.strip_prefix(ARITHMETIC) {
                    Some(expression) => text += &calculate(expression, &mut value),
                    None => text += &value(field),
                },
            }
        }
        text
    }
}

/// Empty if a placeholder in it is. It stays as typed if it cannot be worked out.
fn calculate(expression: &str, value: &mut impl FnMut(&str) -> String) -> String {
    match arithmetic::evaluate(expression, |name| value(name).parse().ok()) {
        Ok(number) => number.to_string(),
        Err(ArithmeticError::NotANumber(name)) if value(&name).is_empty() => String::new(),
        Err(_) => format!("${{{{ {expression} }}}}"),
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(|field| format!("{{{field}}}")))
    }
}

/// A flag with its values. It is left out where a placeholder in it has no value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Argument(pub Vec<Template>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn macros_follow_pythons_template_rules() {
        for (typed, filled) in [
            ("--r=${local_rank}", "--r=3"),
            ("$local_rank/x", "3/x"),
            ("$local_rank_x", "$local_rank_x"),
            ("$$local_rank", "$local_rank"),
            ("$$$local_rank", "$3"),
            ("${other} $ ${", "${other} $ ${"),
            ("${a$local_rank}", "${a3}"),
            ("", ""),
        ] {
            let template = Template::from_macros(typed, &[("local_rank", "local_rank")]);
            assert_eq!(template.render(|_| "3".into()), filled, "{typed}");
        }
    }
}
