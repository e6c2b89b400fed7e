//! Reads values out of the tree. A fault is noted and reading goes on, so that one pass finds all.
//!
//! A node of the wrong kind reads as `None` in silence: the check of shapes has reported it.

mod arithmetic;
pub(super) mod settings;

use super::fill;
use super::problems::Problem;
use crate::values;
use crate::yaml::{Entry, Node, Place};
use rankrun_model::Environment;
use rankrun_model::spec::{Piece, SettingSource, Template};
use rankrun_text as text;
use settings::{Filled, Reported};
use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct Reader<'a> {
    pub(super) env: &'a Environment,
    /// `KEY=VALUE` words.
    pub(super) given: &'a Environment,
    pub(super) declared: &'a [Entry],
    /// The names of the file's roles, which placeholders may begin with.
    pub(super) roles: Vec<&'a str>,
    pub(super) resolved: HashMap<String, Result<(Filled, SettingSource), Reported>>,
    pub(super) resolving: Vec<String>,
    pub(super) missing: Vec<&'a Entry>,
    pub(super) problems: Vec<Problem>,
    /// Where the command was typed.
    pub(super) cwd: &'a Path,
    /// The job's working directory, once that key has been read.
    pub(super) workdir: PathBuf,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        tree: &'a Node,
        env: &'a Environment,
        given: &'a Environment,
        cwd: &'a Path,
    ) -> Self {
        Self {
            env,
            given,
            declared: tree.get("vars").map(Node::entries).unwrap_or_default(),
            roles: tree
                .get("roles")
                .into_iter()
                .flat_map(Node::entries)
                .map(|entry| entry.key.as_str())
                .collect(),
            resolved: HashMap::new(),
            resolving: Vec::new(),
            missing: Vec::new(),
            problems: Vec::new(),
            cwd,
            workdir: cwd.into(),
        }
    }

    pub fn refuse(&mut self, place: &Place, why: impl Display) -> Reported {
        self.problems.push(Problem::new(place, why.to_string()));
        Reported
    }

    /// How many faults have been found so far.
    pub fn faults(&self) -> usize {
        self.problems.len() + self.resolved.values().filter(|r| r.is_err()).count()
    }

    /// Text that may hold placeholders.
    pub fn template(&mut self, node: &Node) -> Option<Template> {
        self.filled(node).map(|filled| filled.template)
    }

    /// As [`Self::template`], where only the placeholders that `allowed` accepts are known.
    pub fn template_of(&mut self, node: &Node, allowed: fn(&str) -> bool) -> Option<Template> {
        let template = self.template(node)?;
        self.restrict(template, &node.place, allowed)
    }

    pub(super) fn restrict(
        &mut self,
        template: Template,
        place: &Place,
        allowed: fn(&str) -> bool,
    ) -> Option<Template> {
        if let Some(field) = template.fields().find(|field| !allowed(field)) {
            let why = format!(
                "{{{field}}} has no value yet where this is used; write {{{{{field}}}}} for the \
                 text itself"
            );
            self.refuse(place, why);
            return None;
        }
        Some(template)
    }

    /// Text without placeholders.
    pub fn text(&mut self, node: &Node) -> Option<String> {
        Some(self.template_of(node, |_| false)?.to_string())
    }

    /// A value that `parse` reads. An empty one is as good as none, so `${X:-}` leaves a key out.
    pub fn parsed<T, E: Display>(
        &mut self,
        node: &Node,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        let text = self.text(node).filter(|text| !text.is_empty())?;
        parse(&text)
            .map_err(|why| self.refuse(&node.place, why))
            .ok()
    }

    /// Text that is not empty.
    pub fn some_text(&mut self, node: &Node) -> Option<String> {
        self.text(node).filter(|text| !text.is_empty())
    }

    pub fn switch(&mut self, node: &Node) -> Option<bool> {
        match self.text(node)?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" | "" => Some(false),
            other => {
                self.refuse(&node.place, format!("{other:?} is not true or false"));
                None
            }
        }
    }

    pub fn is_on(&mut self, node: &Node) -> bool {
        self.switch(node) == Some(true)
    }

    /// A template that is not empty, where only the placeholders that `allowed` accepts are known.
    pub fn some_template(&mut self, node: &Node, allowed: fn(&str) -> bool) -> Option<Template> {
        self.template_of(node, allowed)
            .filter(|template| !template.is_empty())
    }

    /// The items of a list, each of which may be a list with commas.
    pub fn comma_list<T, E: Display>(
        &mut self,
        node: &Node,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Vec<T> {
        let words = self.names(node);
        let items = words
            .iter()
            .flat_map(|word| word.split(','))
            .map(|item| parse(item.trim()));
        items
            .filter_map(|item| item.map_err(|why| self.refuse(&node.place, why)).ok())
            .collect()
    }

    pub fn count(&mut self, node: &Node) -> Option<u32> {
        self.parsed(node, values::count)
    }

    pub fn duration(&mut self, node: &Node) -> Option<Duration> {
        self.parsed(node, text::parse_duration)
    }

    /// A list's words, with each `{split: TEXT}` cut up.
    pub fn words(&mut self, node: &Node) -> Vec<Template> {
        let mut words = Vec::new();
        for item in node.items() {
            match item.get("split") {
                Some(whole) => words.extend(self.split(whole).unwrap_or_default()),
                None => words.extend(self.template(item)),
            }
        }
        words
    }

    /// The words that are not empty, for lists of names and paths.
    pub fn some_words(&mut self, node: &Node, allowed: fn(&str) -> bool) -> Vec<Template> {
        let words = self.words(node).into_iter().filter(|word| !word.is_empty());
        words
            .filter_map(|word| self.restrict(word, &node.place, allowed))
            .collect()
    }

    /// As [`Self::some_words`], without placeholders.
    pub fn names(&mut self, node: &Node) -> Vec<String> {
        let words = self.some_words(node, |_| false);
        words.iter().map(Template::to_string).collect()
    }

    fn split(&mut self, node: &Node) -> Option<Vec<Template>> {
        let pieces = self.template(node)?.0.into_iter().map(|piece| match piece {
            Piece::Text(text) => Ok(text),
            field => Err(Template(vec![field])),
        });
        self.cut(pieces, &node.place)
    }

    /// A command typed as one line. It is cut first, so a variable's spaces stay inside its word.
    pub fn line(&mut self, line: &str, place: &Place) -> Option<Vec<Template>> {
        let mut pieces = Vec::new();
        let parts = fill::parts(line, &self.roles).map_err(|why| self.refuse(place, why));
        for part in parts.ok()? {
            pieces.push(match part {
                fill::Part::Text(text) => Ok(text.to_owned()),
                part => Err(self.fill_parts(&[part], place).ok()?.template),
            });
        }
        self.cut(pieces, place)
    }

    /// Cuts the `Ok` pieces as a shell would. An `Err` piece stays whole, inside its word.
    fn cut(
        &mut self,
        pieces: impl IntoIterator<Item = Result<String, Template>>,
        place: &Place,
    ) -> Option<Vec<Template>> {
        // No value holds a NUL, so one can keep a piece's place.
        let (mut line, mut kept) = (String::new(), Vec::new());
        for piece in pieces {
            match piece {
                Ok(text) => line += &text,
                Err(whole) => {
                    line += &format!("\0{}\0", kept.len());
                    kept.push(whole);
                }
            }
        }
        let words = shell_words::split(&line)
            .map_err(|why| self.refuse(place, format!("cannot cut this into words: {why}")));
        let restore = |word: &String| {
            let mut template = Template::default();
            for (index, part) in word.split('\0').enumerate() {
                match part.parse().ok().and_then(|at: usize| kept.get(at)) {
                    Some(whole) if index % 2 == 1 => template.append(whole),
                    _ => template.push_text(part),
                }
            }
            template
        };
        Some(words.ok()?.iter().map(restore).collect())
    }

    pub(super) fn is_variable_name(&mut self, entry: &Entry) -> bool {
        let valid = rankrun_text::is_variable_name(&entry.key);
        if !valid {
            let why = format!(
                "{:?} cannot name a variable; use letters, digits and underscores",
                entry.key
            );
            self.refuse(&entry.place, why);
        }
        valid
    }

    pub fn in_workdir(&self, path: &str) -> PathBuf {
        self.absolute(path, &self.workdir)
    }

    /// `path` made absolute, from `base` or with `~` from the home directory.
    pub fn absolute(&self, path: &str, base: &Path) -> PathBuf {
        rankrun_model::spec::paths::absolute(&text::to_path(path), base, self.env)
    }
}
