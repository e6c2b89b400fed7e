//! Drafts a job file from a Slurm batch script. What has no key is kept as shell text, and marked for review.

mod directives;
mod draft;
mod launch_line;
mod program;
mod shell;
mod variables;

pub use draft::scalar;
pub use variables::literal;

use draft::{Draft, Step, list, set};
use launch_line::{LaunchLine, likelihood};
use shell::{Statement, Word, names_read};
use std::collections::HashSet;
use variables::{RANK_VARIABLES, Variables, assignments, changes_the_shell};

pub const LARGEST_SCRIPT: u64 = 256 << 10;

struct Converter {
    draft: Draft,
    variables: Variables,
    /// The variables that something in the job file reads.
    used: HashSet<String>,
}

fn is_echo(statement: &Statement) -> bool {
    statement.is_plain && statement.words[0].is("echo")
}

fn brief(statement: &Statement) -> String {
    let first: String = statement
        .text
        .lines()
        .next()
        .unwrap_or_default()
        .chars()
        .take(90)
        .collect();
    format!(
        "line {}: {first}{}",
        statement.line,
        if first.len() < statement.text.len() {
            " …"
        } else {
            ""
        }
    )
}

impl Converter {
    fn directives(&mut self, options: &[(String, Option<String>)]) {
        for (name, value) in options {
            let text = literal(value.as_deref().unwrap_or_default());
            match name.as_str() {
                "job-name" => set(&mut self.draft.top, "name", scalar(&text)),
                "nodes" => set(
                    &mut self.draft.top,
                    "nodes",
                    scalar(&text.replace('-', ":")),
                ),
                "chdir" => set(&mut self.draft.top, "workdir", scalar(&text)),
                "array" => self.draft.notes.push(format!(
                    "the script was a job array ({text}); write what its tasks vary as a `sweep`"
                )),
                _ => set(
                    &mut self.draft.slurm,
                    name,
                    if value.is_some() {
                        scalar(&text)
                    } else {
                        "true".into()
                    },
                ),
            }
        }
    }

    /// Follows what is read to the assignments that it needs.
    fn find_used(&mut self, statements: &[&Statement]) {
        let is_needed = |used: &HashSet<String>, statement: &Statement| match assignments(statement)
        {
            Some((assigned, exports)) => assigned.iter().any(|(name, _)| {
                used.contains(*name)
                    || exports
                        && !RANK_VARIABLES.contains(name)
                        && !self.variables.expanded.borrow().contains(*name)
            }),
            None => !is_echo(statement),
        };
        let mut used = std::mem::take(&mut self.used);
        // A value is assigned before it is read, so one pass from the end finds all.
        for statement in statements.iter().rev() {
            if is_needed(&used, statement) {
                used.extend(names_read(&statement.text).map(String::from));
            }
        }
        self.used = used;
    }

    /// `false` if they must stay shell text.
    fn assign(
        &mut self,
        assigned: &[(&str, Word)],
        exports: bool,
        is_before_activation: bool,
    ) -> bool {
        // An environment that is activated later must come first on the path.
        if !assigned.iter().all(|(name, _)| {
            self.variables.is_setting(name) && !(*name == "PATH" && is_before_activation)
        }) {
            return false;
        }
        for (name, _) in assigned {
            let value = || {
                self.variables
                    .write(&self.variables.values[*name])
                    .unwrap_or_default()
            };
            if let Some([before, after]) = self.variables.path_list(name) {
                let parts = [("prepend", before), ("append", after)]
                    .into_iter()
                    .filter(|(_, entries)| !entries.is_empty());
                set(
                    &mut self.draft.env,
                    name,
                    format!(
                        "{{{}}}",
                        Vec::from_iter(
                            parts.map(|(key, entries)| format!("{key}: {}", list(&entries)))
                        )
                        .join(", ")
                    ),
                );
            } else if !self.used.contains(*name) {
                set(&mut self.draft.env, name, scalar(&value()));
            } else if let Some(default) = value()
                .strip_prefix(&format!("${{{name}:-"))
                .and_then(|rest| rest.strip_suffix('}'))
                .filter(|_| self.variables.values[*name].0.len() == 1)
            {
                set(&mut self.draft.vars, name, scalar(default));
            } else if exports {
                set(
                    &mut self.draft.vars,
                    name,
                    format!("{{value: {}, from_env: false}}", scalar(&value())),
                );
            } else {
                set(&mut self.draft.vars, name, scalar(&value()));
            }
        }
        true
    }

    /// The key of `setup` that does what the statement does.
    fn setup_step(&self, statement: &Statement) -> Option<Step> {
        let words: Vec<String> = statement
            .words
            .iter()
            .map(|word| self.variables.write(word))
            .collect::<Option<_>>()
            .filter(|_| statement.is_plain)?;
        let (key, values) = match Vec::from_iter(words.iter().map(String::as_str))[..] {
            ["module", "load" | "add", ref names @ ..] | ["ml", ref names @ ..]
                if !names.is_empty()
                    && names.iter().all(|name| {
                        !name.starts_with('-')
                            && !name.contains("{env.")
                            && !["purge", "load", "reset", "list"].contains(name)
                    }) =>
            {
                ("modules", names.to_vec())
            }
            [
                "conda" | "mamba" | "micromamba" | "source",
                "activate",
                name,
            ] => ("conda", vec![name]),
            ["source" | ".", path]
                if let Some(venv) = path.strip_suffix("/bin/activate").filter(|venv| {
                    !venv.to_lowercase().contains("conda") && !venv.contains("forge")
                }) =>
            {
                ("venv", vec![venv])
            }
            ["source" | ".", path] if path != "activate" && !path.ends_with(".bashrc") => {
                ("source", vec![path])
            }
            _ => return None,
        };
        Some(Step::Key(
            key,
            values.into_iter().map(String::from).collect(),
        ))
    }

    fn change_directory(&mut self, statement: &Statement) {
        let is_first =
            !self.draft.top.iter().any(|(key, _)| key == "workdir") && self.draft.before.is_empty();
        match self.fixed(statement.words.get(1)) {
            Some(path) if path == "${PWD}" && is_first => {
                self.draft.left_out.push(brief(statement))
            }
            Some(path) if is_first => {
                set(&mut self.draft.top, "workdir", scalar(&path));
                if !self.draft.setup.is_empty() || !self.draft.once.is_empty() {
                    self.draft.notes.push(format!(
                        "relative paths before line {} are now relative to `workdir` too",
                        statement.line
                    ));
                }
            }
            _ => [&mut self.draft.once, &mut self.draft.before]
                .into_iter()
                .for_each(|hook| hook.push(statement.text.clone())),
        }
    }

    fn is_unneeded(&self, statement: &Statement) -> bool {
        let is_gone =
            |name: &str| self.variables.values.contains_key(name) && !self.used.contains(name);
        match assignments(statement) {
            Some((assigned, exports)) => assigned.iter().all(|(name, _)| {
                is_gone(name)
                    && (!exports
                        || RANK_VARIABLES.contains(name)
                        || self.variables.expanded.borrow().contains(*name))
            }),
            None => {
                is_echo(statement) && names_read(&statement.text).any(is_gone)
                    || statement.is_plain
                        && ["set", "wait"]
                            .iter()
                            .any(|name| statement.words[0].is(name))
            }
        }
    }

    fn before_launch(&mut self, statement: &Statement, is_before_activation: bool) {
        if self.is_unneeded(statement) {
            self.draft.left_out.push(brief(statement));
        } else if assignments(statement).is_some_and(|(assigned, exports)| {
            self.assign(&assigned, exports, is_before_activation)
        }) {
        } else if let Some(step) = self.setup_step(statement) {
            self.draft.add_step(step);
        } else if statement
            .words
            .first()
            .is_some_and(|first| first.is("cd") || first.is("pushd"))
        {
            self.change_directory(statement);
        } else if statement.words.is_empty()
            && (statement.text.starts_with("function")
                || statement
                    .text
                    .split('\n')
                    .next()
                    .is_some_and(|first| first.contains("()")))
        {
            // A function does not outlast its step.
            self.draft
                .add_step(Step::Shell(vec![statement.text.clone()]));
            self.draft.once.push(statement.text.clone());
        } else if changes_the_shell(statement) {
            self.draft
                .add_step(Step::Shell(vec![statement.text.clone()]));
        } else {
            self.draft.once.push(statement.text.clone());
        }
    }
}

/// `source` is the script's name, for the first comment.
pub fn draft_job_file(script: &str, source: &str) -> String {
    let (statements, options) = (shell::statements(script), directives::read(script));
    let variables = Variables::of(&statements);
    let read_line = |words: &[Word]| {
        LaunchLine::read(variables.expand(words), &|words| variables.expand(words))
    };
    let score = |words: &[Word]| match likelihood(&variables.expand(words)) {
        1 if read_line(words).spawns_ranks => 2,
        score => score,
    };
    let inner_launch = |statement: &Statement| {
        shell::commands(&statement.text).into_iter().rfind(|words| {
            statement.words.is_empty()
                && words
                    .first()
                    .is_some_and(|first| first.assignment().is_none())
                && score(words) + u8::from(words[0].is("srun")) > 1
        })
    };
    let scores: Vec<u8> = statements
        .iter()
        .map(|statement| {
            if assignments(statement).is_some() {
                0
            } else {
                score(&statement.words)
            }
        })
        .collect();
    let launch = scores
        .iter()
        .position(|score| *score > 1)
        .or(scores.iter().rposition(|score| *score > 0));
    // A hook must not start the training again.
    let is_other_launch: Vec<bool> = statements
        .iter()
        .zip(&scores)
        .map(|(statement, score)| *score > 1 || inner_launch(statement).is_some())
        .collect();
    let nested = statements
        .iter()
        .enumerate()
        .rev()
        .find_map(|(at, statement)| Some((at, inner_launch(statement)?)))
        .filter(|_| scores.iter().all(|score| *score < 2));
    let nested_at = nested.as_ref().map(|(at, _)| *at);
    let (launch, words) = nested
        .or(launch.map(|at| (at, statements[at].words.clone())))
        .unzip();
    variables.expanded.take();
    let line = words.map(|words| read_line(&words));
    let mut converter = Converter {
        draft: Draft::default(),
        variables,
        used: HashSet::new(),
    };
    converter.draft.stops_on_error = statements.iter().any(|statement| matches!(&statement.words[..], [set, flags, ..] if set.is("set") && flags.start().starts_with('-') && flags.start().contains('e')));
    converter.directives(&options);
    converter.draft.notes.extend(nested_at.map(|at| format!("the command is the last launch in this block, and the rest of the block is left out: {}", brief(&statements[at]))));
    let computed = match &line {
        Some(line) => converter.program(line, &options),
        None => {
            converter
                .draft
                .notes
                .push("no line that starts the training was found; add `command`".into());
            Vec::new()
        }
    };
    let mut kept = Vec::new();
    for (at, statement) in statements
        .iter()
        .enumerate()
        .filter(|(at, _)| Some(*at) != launch)
    {
        if is_other_launch[at] {
            converter.draft.notes.push(format!(
                "this launch is left out, since a job has one command: {}",
                brief(statement)
            ));
        } else {
            kept.push((at, statement));
        }
    }
    converter.find_used(&Vec::from_iter(
        kept.iter().map(|(_, statement)| *statement),
    ));
    if kept.iter().any(|(_, statement)| {
        assignments(statement).is_none()
            && ["$1", "$#", "$@"]
                .iter()
                .any(|name| statement.text.contains(name))
    }) {
        converter.draft.notes.push("shell text reads the script's own arguments, which it no longer gets; make them settings under `vars`".into());
    }
    let last_activation = kept
        .iter()
        .rfind(|(_, statement)| {
            statement.text.contains("activate") || statement.text.starts_with("module")
        })
        .map(|(at, _)| *at);
    for (at, statement) in kept {
        if launch.is_none_or(|launch| at < launch) {
            converter.before_launch(statement, Some(at) < last_activation);
        } else if converter.is_unneeded(statement) || statement.text.starts_with("exit") {
            converter.draft.left_out.push(brief(statement));
        } else {
            converter.draft.after.push(statement.text.clone());
        }
    }
    let Converter {
        mut draft,
        variables,
        ..
    } = converter;
    draft.before.extend(computed);
    for name in variables.arguments.take() {
        let is_read = [&draft.top, &draft.args, &draft.vars, &draft.env]
            .into_iter()
            .flatten()
            .any(|(_, value)| value.contains(&format!("${{{name}}}")));
        if is_read {
            set(
                &mut draft.vars,
                &name,
                format!(
                    "{{required: true, help: \"the script's ${}\"}}",
                    &name["ARG".len()..]
                ),
            );
        }
    }
    draft.text(source)
}
