//! Which of a script's variables can be values in a job file, and how a word is written there.

use super::shell::{self, Piece, Statement, Word};
use crate::file::placeholder_for;
use rankrun_model::spec::template::{NUMERIC, is_field};
use rankrun_text::arithmetic;
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};

/// Each rank gets these from rankrun, whatever the script has computed.
pub const RANK_VARIABLES: [&str; 6] = [
    "MASTER_ADDR",
    "MASTER_PORT",
    "WORLD_SIZE",
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
];
const MOST_WORDS: usize = 10_000;
const LONGEST_VALUE: usize = 128 << 10;
const DEEPEST: usize = 8;

#[derive(Default)]
pub struct Variables {
    /// The last value of each that the top level assigns, with its own earlier value filled in.
    pub values: HashMap<String, Word>,
    /// Only a shell can find their values.
    computed: HashSet<String>,
    /// Set inside a condition, a loop or a function.
    hidden: HashSet<String>,
    changes_directory: bool,
    /// Those that held a part of the command.
    pub expanded: RefCell<HashSet<String>>,
    /// The script's own arguments that the job file needs as settings.
    pub arguments: RefCell<BTreeSet<String>>,
}

/// The names and values of a statement that only assigns, and whether it exports them.
pub fn assignments(statement: &Statement) -> Option<(Vec<(&str, Word)>, bool)> {
    let (first, rest) = statement
        .words
        .split_first()
        .filter(|_| statement.is_plain)?;
    if first.is(":") {
        // `: ${NAME:=default}`
        let defaulted = rest.iter().map(|word| match &word.0[..] {
            [
                Piece::Variable {
                    name,
                    default: Some(_),
                    ..
                },
            ] => Some((name.as_str(), word.clone())),
            _ => None,
        });
        return Some((defaulted.collect::<Option<_>>()?, false));
    }
    let declares = ["export", "declare", "readonly"]
        .iter()
        .any(|name| first.is(name));
    let words = statement.words[usize::from(declares)..]
        .iter()
        .filter(|word| !declares || !word.start().starts_with('-'));
    Some((
        words.map(Word::assignment).collect::<Option<_>>()?,
        first.is("export") || rest.iter().any(|word| word.is("-x")),
    ))
}

/// Whether later commands may depend on what it does to variables or limits.
pub fn changes_the_shell(statement: &Statement) -> bool {
    const BUILT_IN: [&str; 16] = [
        "export",
        "source",
        ".",
        "eval",
        "unset",
        "ulimit",
        "umask",
        "module",
        "ml",
        "conda",
        "mamba",
        "micromamba",
        "spack",
        "declare",
        "read",
        "readonly",
    ];
    let changes =
        |first: &str| BUILT_IN.contains(&first) || shell::names_set(first).next().is_some();
    match &statement.words[..] {
        [] => statement.text.split(['\n', ';']).any(|command| {
            command
                .split_whitespace()
                .find(|word| !["then", "else", "do", "{"].contains(word))
                .is_some_and(changes)
                || command.contains(") ") && shell::names_set(command).next().is_some()
        }),
        [first, second, ..]
            if ["conda", "mamba", "micromamba"]
                .iter()
                .any(|tool| first.is(tool)) =>
        {
            second.start().ends_with("activate")
        }
        words => {
            words.iter().all(|word| word.assignment().is_some())
                || BUILT_IN.contains(&words[0].start())
                || words[0].is(":")
                || statement
                    .text
                    .split("&&")
                    .chain(statement.text.split("||"))
                    .skip(1)
                    .any(|later| {
                        !statement.is_plain && later.split_whitespace().next().is_some_and(changes)
                    })
        }
    }
}

fn is_variable(piece: &Piece, wanted: &str) -> bool {
    matches!(piece, Piece::Variable { name, .. } if name == wanted)
}

fn reads(word: &Word, name: &str) -> bool {
    word.0.iter().any(|piece| is_variable(piece, name))
}

/// Text that a job file passes on as it is.
pub fn literal(text: &str) -> String {
    let mut parts = text.split('{');
    let mut kept = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        kept += &match part.split_once('}').filter(|(name, _)| is_field(name)) {
            Some((name, rest)) => format!("{{{{{name}}}}}{rest}"),
            None => format!("{{{part}"),
        };
    }
    kept.replace('$', "$$")
}

impl Variables {
    pub fn of(statements: &[Statement]) -> Self {
        let (mut variables, mut read) = (Self::default(), HashSet::new());
        for statement in statements {
            let assigned = assignments(statement).map(|(assigned, _)| assigned);
            if assigned.is_none() && changes_the_shell(statement) {
                variables
                    .hidden
                    .extend(shell::names_set(&statement.text).map(String::from));
            }
            let own: Vec<_> = assigned.iter().flatten().map(|(name, _)| *name).collect();
            read.extend(
                shell::names_read(&statement.text)
                    .filter(|name| !own.contains(name) && !statement.text.starts_with("echo")),
            );
            for (name, value) in assigned.into_iter().flatten() {
                // A job file has one value for each name, so what has read the earlier one would change.
                if read.contains(name) && variables.values.contains_key(name) {
                    variables.computed.insert(name.into());
                }
                variables.assign(name, value);
            }
        }
        variables.computed.extend(variables.hidden.clone());
        variables.changes_directory = statements
            .iter()
            .any(|statement| statement.words.first().is_some_and(|first| first.is("cd")));
        // One that depends on a computed one is computed too.
        while let Some(name) = variables
            .values
            .keys()
            .find(|name| !variables.computed.contains(*name) && !variables.is_fixed(name))
            .cloned()
        {
            variables.computed.insert(name);
        }
        variables
    }

    fn assign(&mut self, name: &str, value: Word) {
        let mut whole = Word::default();
        for piece in value.0 {
            match self.values.get(name).filter(|earlier| {
                is_variable(&piece, name)
                    && earlier.as_script().len() + whole.as_script().len() < LONGEST_VALUE
            }) {
                Some(earlier) => earlier
                    .0
                    .iter()
                    .cloned()
                    .for_each(|piece| whole.push(piece)),
                None => whole.push(piece),
            }
        }
        self.values.insert(name.into(), whole);
    }

    fn is_fixed(&self, name: &str) -> bool {
        let value = &self.values[name];
        let script = value.as_script();
        let reads_computed = shell::names_read(&script)
            .any(|read| self.computed.contains(read) && !RANK_VARIABLES.contains(&read));
        let builds_on_itself = value.0.iter().any(|piece| {
            is_variable(piece, name) && matches!(piece, Piece::Variable { default: None, .. })
        });
        !reads_computed
            && if builds_on_itself {
                self.path_list(name).is_some()
            } else {
                self.write(value).is_some()
            }
    }

    /// Whether the job file holds its value.
    pub fn is_setting(&self, name: &str) -> bool {
        self.values.contains_key(name)
            && !self.computed.contains(name)
            && !RANK_VARIABLES.contains(&name)
    }

    pub fn may_hold_several(&self, name: &str) -> bool {
        self.computed.contains(name)
    }

    /// Whether the script adds to the value that it inherits.
    fn is_extended(&self, name: &str) -> bool {
        self.values
            .get(name)
            .is_some_and(|value| value.0.len() > 1 && reads(value, name))
    }

    /// For `A=x:$A` and `A=$A:y`, the entries before and after the earlier value.
    pub fn path_list(&self, name: &str) -> Option<[Vec<String>; 2]> {
        let pieces = &self.values.get(name)?.0;
        let at = pieces.iter().position(|piece| is_variable(piece, name))?;
        let [before, after] = [&pieces[..at], &pieces[at + 1..]].map(|part| {
            Some(Word(part.into()))
                // Lists that are built from each other depend on their order, which only a shell keeps.
                .filter(|part| {
                    !shell::names_read(&part.as_script()).any(|read| self.is_extended(read))
                })
                .and_then(|part| self.write(&part))
                .filter(|text| !text.contains(":-") && !text.contains(&format!("{{{name}}}")))
        });
        let (before, after) = (before?, after?);
        let is_list = (before.is_empty() || before.ends_with(':'))
            && (after.is_empty() || after.starts_with(':'))
            && before != after;
        is_list.then(|| {
            [before, after].map(|list| {
                list.split(':')
                    .filter(|entry| !entry.is_empty())
                    .map(String::from)
                    .collect()
            })
        })
    }

    fn placeholder(&self, name: &str) -> Option<&'static str> {
        match name {
            _ if self.values.contains_key(name) && !RANK_VARIABLES.contains(&name) => None,
            "SLURM_GPUS_ON_NODE" => Some("procs_per_node"),
            _ => NUMERIC
                .iter()
                .chain(&["job_id", "host", "main_address"])
                .copied()
                .find(|field| placeholder_for(name) == Some(field) && name != *field),
        }
    }

    /// The word as a job file's value. `None` where only a shell can find it.
    pub fn write(&self, word: &Word) -> Option<String> {
        let piece = |piece: &Piece| {
            Some(match piece {
                Piece::Text(text) => literal(text),
                Piece::Computed(text) if text == "$(pwd)" => self.directory(),
                Piece::Variable { name, .. } if name == "PWD" => self.directory(),
                Piece::Computed(_) | Piece::Array(_) => return None,
                Piece::Arithmetic(expression) => self.write_arithmetic(expression)?,
                Piece::Variable { name, .. } if let Some(field) = self.placeholder(name) => {
                    format!("{{{field}}}")
                }
                Piece::Variable { name, .. }
                    if ["@", "0", "RANDOM", "BASH_SOURCE"].contains(&name.as_str()) =>
                {
                    return None;
                }
                Piece::Variable { name, default, .. } => {
                    let is_argument = name.starts_with(|c: char| c.is_ascii_digit());
                    let name = if is_argument {
                        format!("ARG{name}")
                    } else {
                        name.replace("SLURM_SUBMIT_DIR", "PWD")
                    };
                    self.arguments
                        .borrow_mut()
                        .extend((is_argument && default.is_none()).then(|| name.clone()));
                    // A module, a sourced file or Slurm may set any other.
                    let is_known_now = is_argument
                        || self.is_setting(&name) && self.path_list(&name).is_none()
                        || ["HOME", "USER", "PWD"].contains(&name.as_str());
                    match default {
                        Some(default)
                            if !self.computed.contains(&name) && !name.starts_with("SLURM") =>
                        {
                            format!("${{{name}:-{}}}", self.write(default)?)
                        }
                        Some(_) => return None,
                        None if is_known_now => format!("${{{name}}}"),
                        None => format!("{{env.{name}}}"),
                    }
                }
            })
        };
        word.0.iter().map(piece).collect()
    }

    fn directory(&self) -> String {
        if self.changes_directory {
            "{workdir}"
        } else {
            "${PWD}"
        }
        .into()
    }

    fn write_arithmetic(&self, expression: &str) -> Option<String> {
        let bare = expression.replace(['$', '{', '}'], "");
        arithmetic::evaluate(&bare, |_| Some(1)).ok()?;
        let token = |token| match self.placeholder(token) {
            _ if !arithmetic::is_name(token) || self.is_setting(token) => Some(token),
            field => field.filter(|field| NUMERIC.contains(field)),
        };
        Some(format!(
            "${{{{ {} }}}}",
            arithmetic::tokens(&bare)
                .map(token)
                .collect::<Option<Vec<_>>>()?
                .join(" ")
        ))
    }

    /// Puts the words of each variable that holds several, or that names a program, in its place.
    pub fn expand(&self, words: &[Word]) -> Vec<Word> {
        let mut words = words.to_vec();
        for _ in 0..DEEPEST {
            words = words
                .iter()
                .flat_map(|word| self.expand_word(word).unwrap_or_else(|| vec![word.clone()]))
                .take(MOST_WORDS)
                .collect();
        }
        words
    }

    fn expand_word(&self, word: &Word) -> Option<Vec<Word>> {
        let [
            Piece::Variable {
                name, is_quoted, ..
            },
        ] = &word.0[..]
        else {
            return None;
        };
        let value = self
            .values
            .get(name)
            .filter(|value| !self.hidden.contains(name) && !reads(value, name))?;
        let is_array = value.0.iter().any(|piece| matches!(piece, Piece::Array(_)));
        let is_program = [
            "torchrun",
            "srun",
            "accelerate",
            "deepspeed",
            "python",
            "python3",
        ]
        .contains(&value.file_name());
        let has_spaces = value
            .0
            .iter()
            .any(|piece| matches!(piece, Piece::Text(text) if text.contains([' ', '\n'])));

        (is_array || is_program || (has_spaces || value.0.is_empty()) && !is_quoted).then(|| {
            self.expanded.borrow_mut().insert(name.clone());
            shell::words(&value.as_script())
        })
    }
}
