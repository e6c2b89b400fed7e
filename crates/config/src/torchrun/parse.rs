//! Cuts a command line into flags and the command, by argparse's rules.

use super::table::{FLAGS, Flag, Source};
use rankrun_model::Environment;
use rankrun_text::ParseError;
use std::path::PathBuf;

/// These options of sbatch need no value, so a program's name may follow them.
const SBATCH_SWITCHES: [&str; 13] = [
    "contiguous",
    "exclusive",
    "hold",
    "no-kill",
    "no-requeue",
    "overcommit",
    "oversubscribe",
    "quiet",
    "requeue",
    "spread-job",
    "test-only",
    "use-min-nodes",
    "wait",
];

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UsageError {
    /// `own_flags_follow` is what the program's own flags must come after.
    #[error("unknown flag {typed}; the script's own flags go after {own_flags_follow}")]
    UnknownFlag {
        typed: String,
        own_flags_follow: &'static str,
    },
    #[error("unknown flag {typed}; did you mean --{meant}?")]
    MistypedFlag { typed: String, meant: &'static str },
    #[error("{typed} could be {}", .flags.join(" or "))]
    AmbiguousFlag { typed: String, flags: Vec<String> },
    #[error("--{0} takes no value")]
    UnexpectedValue(&'static str),
    #[error("--{flag} needs a value: --{flag} {wanted}")]
    MissingValue {
        flag: &'static str,
        wanted: &'static str,
    },
    #[error(transparent)]
    Value(#[from] ParseError),
    #[error("name a script to run, as in: rankrun --nproc-per-node 2 train.py")]
    NoScript,
    #[error("--{0} and --{1} exclude each other")]
    Conflict(&'static str, &'static str),
    #[error("--standalone means one node; leave it out to use several")]
    StandaloneOnSeveralNodes,
    #[error("--{0} is for a script; a job file has its own command")]
    OnlyForScripts(&'static str),
    /// The site's signature file has these problems.
    #[error("{0}")]
    Signatures(String),
}

#[derive(Clone, Debug, PartialEq)]
struct Given {
    flag: &'static Flag,
    value: String,
    /// The flag or variable, as an error should name it.
    place: String,
}

/// The flags of a launch, from `PET_*` variables and then the command line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flags {
    given: Vec<Given>,
    /// The first word that is no flag, and all that follows it.
    pub command: Vec<String>,
    /// Around a job file: the words after `--`.
    pub trailing: Vec<String>,
    /// With `submit`: the long options that are not ours.
    pub for_sbatch: Vec<rankrun_model::spec::SlurmOption>,
}

impl Flags {
    pub fn parse(words: &[String], env: &Environment) -> Result<Self, UsageError> {
        let mut flags = Self::default();
        flags.read_variables(env)?;
        let mut words = words.iter();
        while let Some(word) = words.next() {
            if word == "--" {
                break;
            } else if !is_flag(word) {
                flags.command.push(word.clone());
                break;
            } else if let Some(long) = word.strip_prefix("--") {
                let (name, value) = long
                    .split_once('=')
                    .map_or((long, None), |(n, v)| (n, Some(v)));
                flags.take(find_long(name)?, value, &mut words)?;
            } else {
                flags.take_shorts(&word[1..], &mut words)?;
            }
        }
        flags.command.extend(words.cloned());
        Ok(flags)
    }

    /// As [`Self::parse`], where flags may also follow the job file and its settings.
    pub fn parse_around_file(
        words: &[String],
        env: &Environment,
        submitting: bool,
    ) -> Result<Self, UsageError> {
        Self::parse_around(words, env, submitting, false)
    }

    /// As [`Self::parse`], where options of sbatch may stand among the flags.
    pub fn parse_for_submit(words: &[String], env: &Environment) -> Result<Self, UsageError> {
        Self::parse_around(words, env, true, true)
    }

    fn parse_around(
        words: &[String],
        env: &Environment,
        submitting: bool,
        has_script: bool,
    ) -> Result<Self, UsageError> {
        let mut flags = Self::default();
        flags.read_variables(env)?;
        let mut words = words.iter();
        while let Some(word) = words.next().filter(|word| *word != "--") {
            if !is_flag(word) {
                flags.command.push(word.clone());
                if has_script {
                    flags.command.extend(words.cloned());
                    return Ok(flags);
                }
            } else if let Some(long) = word.strip_prefix("--") {
                let (name, value) = long
                    .split_once('=')
                    .map_or((long, None), |(n, v)| (n, Some(v)));
                // sbatch has a --hold too, which takes no value.
                let has_duration = value.is_some()
                    || words
                        .as_slice()
                        .first()
                        .is_some_and(|next| rankrun_text::parse_duration(next).is_ok());
                let is_sbatchs = FLAGS.iter().all(|flag| flag.name != name.replace('_', "-"))
                    || name == "hold" && !has_duration;
                if submitting && is_sbatchs {
                    flags.take_for_sbatch(name, value, &mut words)
                } else {
                    flags.take(find_long(name).map_err(after_dashes)?, value, &mut words)?
                }
            } else {
                flags
                    .take_shorts(&word[1..], &mut words)
                    .map_err(after_dashes)?;
            }
        }
        flags.trailing.extend(words.cloned());
        Ok(flags)
    }

    /// The next word is the option's value unless it is a flag, a setting or the job file.
    fn take_for_sbatch(
        &mut self,
        name: &str,
        attached: Option<&str>,
        words: &mut std::slice::Iter<String>,
    ) {
        let is_value = |word: &&String| {
            let is_setting = word
                .split_once('=')
                .is_some_and(|(name, _)| rankrun_text::is_variable_name(name));
            let is_switch = SBATCH_SWITCHES.contains(&name)
                && !["user", "mcs", "topo", "off"].contains(&word.as_str());
            let is_file = self.command.is_empty()
                && (is_switch
                    || [".yaml", ".yml", ".json", ".py"]
                        .iter()
                        .any(|end| word.ends_with(end)));
            !is_flag(word) && !is_setting && !is_file
        };
        let follows = words.as_slice().first().filter(is_value).is_some();
        let value = attached
            .map(String::from)
            .or_else(|| follows.then(|| words.next().cloned()).flatten());
        self.for_sbatch.push(rankrun_model::spec::SlurmOption {
            name: name.into(),
            value,
        });
    }

    fn read_variables(&mut self, env: &Environment) -> Result<(), UsageError> {
        for flag in FLAGS {
            let Some(place) = flag.variable() else {
                continue;
            };
            let Some(value) = env.get(&place).filter(|value| !value.is_empty()) else {
                continue;
            };
            match (flag.value, value.trim().parse::<i64>()) {
                (None, Ok(0)) => {}
                (None, Err(_)) => {
                    return Err(ParseError::invalid(value, "0 or 1").at(place).into());
                }
                _ => self.given.push(Given {
                    flag,
                    value: value.clone(),
                    place,
                }),
            }
        }
        Ok(())
    }

    fn take_shorts(
        &mut self,
        letters: &str,
        words: &mut std::slice::Iter<String>,
    ) -> Result<(), UsageError> {
        let mut letters = letters.chars();
        while let Some(letter) = letters.next() {
            let flag = FLAGS.iter().find(|flag| flag.short == Some(letter));
            let flag = flag.ok_or_else(|| unknown(format!("-{letter}"), None))?;
            if flag.value.is_some() {
                let rest = letters.as_str();
                let attached = (!rest.is_empty()).then(|| rest.strip_prefix('=').unwrap_or(rest));
                return self.take(flag, attached, words);
            }
            self.take(flag, None, words)?;
        }
        Ok(())
    }

    fn take(
        &mut self,
        flag: &'static Flag,
        attached: Option<&str>,
        words: &mut std::slice::Iter<String>,
    ) -> Result<(), UsageError> {
        let place = format!("--{}", flag.name);
        let value = match (flag.value, attached) {
            (None, None) => "",
            (None, Some(_)) => return Err(UsageError::UnexpectedValue(flag.name)),
            (Some(_), Some(value)) => value,
            (Some(wanted), None) => {
                words
                    .next()
                    .filter(|word| !is_flag(word))
                    .ok_or(UsageError::MissingValue {
                        flag: flag.name,
                        wanted,
                    })?
            }
        };
        self.given.push(Given {
            flag,
            value: value.into(),
            place,
        });
        Ok(())
    }

    fn last(&self, name: &str) -> Option<&Given> {
        debug_assert!(FLAGS.iter().any(|flag| flag.name == name), "no flag {name}");
        self.given.iter().rfind(|given| given.flag.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some()
    }

    /// The flag's last value. An empty one stands for none, as in `--rdzv-conf "$UNSET"`.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.last(name)
            .map(|given| given.value.as_str())
            .filter(|value| !value.is_empty())
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.text(name).map(rankrun_text::to_path)
    }

    /// Every value of a flag that may be repeated.
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.given
            .iter()
            .filter(move |given| given.flag.name == name)
            .map(|given| &*given.value)
    }

    /// Reads the flag's last value; a failure names the flag or variable that held it.
    pub fn read<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, ParseError>,
    ) -> Result<Option<T>, UsageError> {
        let read = |given: &Given| parse(&given.value).map_err(|why| why.at(&given.place).into());
        self.last(name).map(read).transpose()
    }

    /// As [`Self::read`], for a flag whose empty value stands for none.
    pub fn read_filled<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, ParseError>,
    ) -> Result<Option<T>, UsageError> {
        if self.text(name).is_some() {
            self.read(name, parse)
        } else {
            Ok(None)
        }
    }
}

/// As for argparse, a negative number or a word with a space is a value.
fn is_flag(word: &str) -> bool {
    let name = word.split('=').next().unwrap_or(word);
    word.len() > 1 && word.starts_with('-') && word.parse::<f64>().is_err() && !name.contains(' ')
}

/// torchrun's flags are tried first, so that ours never spoil an abbreviation of theirs.
fn find_long(typed: &str) -> Result<&'static Flag, UsageError> {
    let name = typed.replace('_', "-");
    if let Some(flag) = FLAGS.iter().find(|flag| flag.name == name) {
        return Ok(flag);
    }
    for ours in [false, true] {
        let fits =
            |flag: &&Flag| (flag.source == Source::Rankrun) == ours && flag.name.starts_with(&name);
        match FLAGS.iter().filter(fits).collect::<Vec<_>>()[..] {
            [] => {}
            [flag] => return Ok(flag),
            ref several => {
                let names: Vec<_> = several
                    .iter()
                    .map(|flag| format!("--{}", flag.name))
                    .collect();
                return Err(UsageError::AmbiguousFlag {
                    typed: format!("--{typed}"),
                    flags: names,
                });
            }
        }
    }
    let nearest = rankrun_text::nearest(&name, FLAGS.iter().map(|flag| flag.name));
    Err(unknown(format!("--{typed}"), nearest))
}

fn after_dashes(mut error: UsageError) -> UsageError {
    if let UsageError::UnknownFlag {
        own_flags_follow, ..
    } = &mut error
    {
        *own_flags_follow = "--";
    }
    error
}

fn unknown(typed: String, nearest: Option<&'static str>) -> UsageError {
    match nearest {
        Some(meant) => UsageError::MistypedFlag { typed, meant },
        None => UsageError::UnknownFlag {
            typed,
            own_flags_follow: "the script",
        },
    }
}
