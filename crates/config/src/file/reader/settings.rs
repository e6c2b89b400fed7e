//! Gives `${NAME}` its value: the file's, under the environment's, under the command line's.

use super::Reader;
use crate::file::fill::{self, Otherwise, Part};
use crate::file::problems::Problem;
use crate::file::shape::{Field, SWITCH, Shape};
use crate::yaml::{Entry, Node, Place, Value};
use rankrun_model::spec::{GroupSpec, Setting, SettingSource, Template};
use rankrun_text as text;

pub const SHAPE: Shape = Shape::Named(&Shape::Either(&[
    Shape::Text,
    Shape::Fields(&[
        Field("value", Shape::Text, "The default"),
        Field("required", SWITCH, "Refuse to run while it is empty"),
        Field("help", Shape::Text, "Shown when it is missing"),
        Field("from_env", SWITCH, "false ignores the environment's value"),
        Field(
            "choices",
            Shape::List(&Shape::Text),
            "The only values allowed",
        ),
    ]),
]));

/// Linux refuses a longer argument or variable.
const LONGEST_VALUE: usize = 128 << 10;
const LONGEST_CHAIN: usize = 64;

/// A value with its variables filled in.
#[derive(Clone, Debug, Default)]
pub struct Filled {
    pub template: Template,
    /// A variable that added nothing to it.
    pub empty_variable: Option<String>,
}

/// A variable has a fault, which is already among the problems.
#[derive(Clone, Copy, Debug)]
pub struct Reported;

impl<'a> Reader<'a> {
    /// A scalar with its variables filled in.
    pub(in crate::file) fn filled(&mut self, node: &Node) -> Option<Filled> {
        match &node.value {
            Value::Filled(template) => Some(Filled {
                template: template.clone(),
                empty_variable: None,
            }),
            Value::Scalar { text, .. } => self.fill_text(text, &node.place),
            _ => None,
        }
    }

    pub(in crate::file) fn fill_text(&mut self, text: &str, place: &Place) -> Option<Filled> {
        let parts = fill::parts(text, &self.roles).map_err(|why| self.refuse(place, why));
        self.fill_parts(&parts.ok()?, place).ok()
    }

    pub(in crate::file) fn fill_parts(
        &mut self,
        parts: &[Part],
        place: &Place,
    ) -> Result<Filled, Reported> {
        let mut whole = Filled::default();
        let (mut fault, mut length) = (None, 0);
        for part in parts {
            match part {
                Part::Text(text) => whole.template.push_text(text),
                Part::Field(name) => whole.template.push_field(name),
                Part::Arithmetic(inner) => {
                    let value = self.arithmetic(inner, place)?;
                    length += value.length();
                    whole.template.append(&value);
                }
                Part::Variable(name, otherwise) => match self.variable(name, otherwise, place) {
                    Ok(value) => {
                        let empty = value.template.is_empty().then(|| name.to_string());
                        whole.empty_variable =
                            whole.empty_variable.or(empty).or(value.empty_variable);
                        length += value.template.length();
                        whole.template.append(&value.template);
                    }
                    Err(reported) => fault = Some(reported),
                },
            }
            if length > LONGEST_VALUE {
                let why = format!("this grows past the limit of {} KiB", LONGEST_VALUE >> 10);
                return Err(self.refuse(place, why));
            }
        }
        fault.map_or(Ok(whole), Err)
    }

    fn variable(
        &mut self,
        name: &str,
        otherwise: &Otherwise,
        place: &Place,
    ) -> Result<Filled, Reported> {
        // As in a shell, `X: ${X:-1}` means the environment's X.
        let own = self.resolving.last().is_some_and(|last| last == name);
        let value = if own && *otherwise != Otherwise::Nothing {
            self.outside(name).map(|value| plain(value))
        } else {
            self.lookup(name, place)?
        };
        match (value, otherwise) {
            (Some(value), Otherwise::Nothing) => Ok(value),
            (Some(value), _) if !value.template.is_empty() => Ok(value),
            (_, Otherwise::Default(parts)) => self.fill_parts(parts, place),
            (_, Otherwise::Refuse("")) => Err(self.refuse(place, format!("{name} is not set"))),
            (_, Otherwise::Refuse(why)) => Err(self.refuse(place, format!("{name}: {why}"))),
            (None, Otherwise::Nothing) => Err(self.refuse(place, self.undefined(name))),
        }
    }

    fn undefined(&self, name: &str) -> String {
        let placeholder = fill::placeholder_for(name);
        let declared = self.declared.iter().map(|entry| entry.key.as_str());
        match (placeholder, rankrun_text::nearest(name, declared)) {
            (Some(field), _) => {
                format!(
                    "{name} is not set here; use {{{field}}}, which is filled in as the job runs"
                )
            }
            (_, Some(meant)) => format!("{name} is not set; did you mean {meant}?"),
            _ => format!(
                "{name} is not set; pass {name}=VALUE, add it to vars, or write ${{{name}:-default}}"
            ),
        }
    }

    fn outside(&self, name: &str) -> Option<&'a String> {
        self.given.get(name).or_else(|| self.env.get(name))
    }

    /// The value of a setting or of a variable of the environment.
    pub(in crate::file) fn lookup(
        &mut self,
        name: &str,
        place: &Place,
    ) -> Result<Option<Filled>, Reported> {
        if let Some(known) = self.resolved.get(name) {
            return known.clone().map(|(value, _)| Some(value));
        }
        let Some(entry) = self.declared.iter().find(|entry| entry.key == name) else {
            return Ok(self.outside(name).map(|value| plain(value)));
        };
        if let Some(start) = self.resolving.iter().position(|other| other == name) {
            let circle = self.resolving[start..].join(" -> ");
            let why = format!("settings refer to each other in a cycle: {circle} -> {name}");
            return Err(self.refuse(place, why));
        }
        if self.resolving.len() >= LONGEST_CHAIN {
            let why = format!("settings refer to each other past the limit of {LONGEST_CHAIN}");
            return Err(self.refuse(place, why));
        }
        self.resolving.push(name.into());
        let result = self.resolve(entry);
        self.resolving.pop();
        self.resolved.insert(name.into(), result.clone());
        result.map(|(value, _)| Some(value))
    }

    fn resolve(&mut self, entry: &'a Entry) -> Result<(Filled, SettingSource), Reported> {
        let Entry { key, node, .. } = entry;
        let from_env = node.get("from_env").and_then(|on| self.switch(on)) != Some(false);
        let default = node.main("value").filter(|node| !node.is_null());
        let (value, source) = match (self.given.get(key), self.env.get(key), default) {
            (Some(value), ..) => (plain(value), SettingSource::CommandLine),
            (_, Some(value), _) if from_env => (plain(value), SettingSource::Environment),
            (.., Some(node)) => (self.filled(node).ok_or(Reported)?, SettingSource::File),
            _ => (Filled::default(), SettingSource::File),
        };
        let text = value.template.to_string();
        if text.is_empty() && node.get("required").and_then(|on| self.switch(on)) == Some(true) {
            self.missing.push(entry);
            return Err(Reported);
        }
        if let Some(choices) = node.get("choices") {
            let choices: Vec<_> = choices.items().iter().filter_map(Node::scalar).collect();
            if !choices.contains(&text.as_str()) {
                let why = format!("{key} is {text:?}, but must be one of {choices:?}");
                return Err(self.refuse(&entry.place, why));
            }
        }
        Ok((value, source))
    }

    /// One problem for all the required settings that have no value.
    pub(in crate::file) fn missing_settings(&self) -> Option<Problem> {
        let mut missing = self.missing.clone();
        missing.sort_by_key(|entry| self.declared.iter().position(|e| e.key == entry.key));
        let describe = |entry: &&Entry| match entry.node.get("help").and_then(Node::scalar) {
            Some(help) => format!("{} ({help})", entry.key),
            None => entry.key.clone(),
        };
        let first = missing.first()?;
        let why = format!(
            "no value for {}: {}; pass {}=VALUE or set it in the environment",
            text::counted(missing.len(), "required setting"),
            missing.iter().map(describe).collect::<Vec<_>>().join(", "),
            first.key
        );
        Some(Problem::new(&first.place, why))
    }

    /// Puts the file's settings and those of the command line into the job.
    pub(in crate::file) fn export_settings(&mut self, group: &mut GroupSpec) {
        for entry in self.declared {
            if !self.is_variable_name(entry) {
                continue;
            }
            let _ = self.lookup(&entry.key, &entry.place);
            if let Some(Ok((value, source))) = self.resolved.get(&entry.key) {
                group.settings.push(Setting {
                    name: entry.key.clone(),
                    value: value.template.clone(),
                    source: *source,
                });
            }
        }
        let undeclared = |(name, _): &(&String, &String)| !self.resolved.contains_key(*name);
        for (name, value) in self.given.iter().filter(undeclared) {
            group.settings.push(Setting {
                name: name.clone(),
                value: Template::text(value),
                source: SettingSource::CommandLine,
            });
        }
    }
}

fn plain(text: &str) -> Filled {
    Filled {
        template: Template::text(text),
        empty_variable: None,
    }
}
