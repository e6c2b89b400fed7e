//! What a job has its nodes do around the ranks.

use crate::spec::Template;
use rankrun_text::ParseError;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub action: SetupAction,
    pub origin: Option<super::Origin>,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SetupAction {
    Limit(Limit),
    Modules(Vec<String>),
    Source(Template),
    /// Shell text.
    Run(String),
    Conda(Template),
    Venv(Template),
    Uv(Uv),
    /// Prints where these programs are.
    Show(Vec<String>),
}

/// The resources that can be limited, by their names in `limits.conf`.
pub const LIMITS: [&str; 7] = ["as", "core", "data", "memlock", "nofile", "nproc", "stack"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub resource: String,
    pub value: LimitValue,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitValue {
    Unlimited,
    /// As much as the hard limit allows.
    Max,
    /// Bytes, or for `nofile` and `nproc` a count.
    Exactly(u64),
}

impl FromStr for LimitValue {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let digits = text.trim_end_matches(char::is_alphabetic);
        let shift = ["", "K", "M", "G"]
            .iter()
            .position(|unit| *unit == &text[digits.len()..]);
        let scaled = |(number, shift): (u64, usize)| number.checked_mul(1 << (10 * shift));
        match text {
            "unlimited" => Ok(Self::Unlimited),
            "max" => Ok(Self::Max),
            _ => (digits.parse().ok().zip(shift).and_then(scaled))
                .map(Self::Exactly)
                .ok_or_else(|| {
                    ParseError::invalid(text, "unlimited, max, or a number such as 64M")
                }),
        }
    }
}

impl fmt::Display for LimitValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unlimited => f.write_str("unlimited"),
            Self::Max => f.write_str("max"),
            Self::Exactly(number) => number.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Uv {
    #[serde(with = "rankrun_text::os")]
    pub project: PathBuf,
    /// The flags of a `uv sync` to run once for the job.
    pub sync: Option<Vec<String>>,
    /// A missing project or environment is no fault.
    pub optional: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hooks {
    pub once: Vec<Script>,
    pub before: Vec<Script>,
    pub on_failure: Vec<Script>,
    pub after: Vec<Script>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Script {
    pub name: String,
    /// Shell text, as typed.
    pub run: String,
    /// Shell text of rankrun's own that follows it. Only Megatron configs have any.
    pub epilogue: String,
    pub timeout: Duration,
    pub each_attempt: bool,
    pub sets_outcome: bool,
    pub origin: Option<super::Origin>,
}

impl Script {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

    pub fn new(name: impl Into<String>, run: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            run: run.into(),
            epilogue: String::new(),
            timeout: Self::DEFAULT_TIMEOUT,
            each_attempt: true,
            sets_outcome: false,
            origin: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Caches {
    pub root: Template,
    pub recreate: bool,
    /// Variables that keep their value.
    pub except: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dirs {
    pub create: Vec<Template>,
    pub clean: Vec<Template>,
    pub group_writable: Vec<Template>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The directory that holds the copies.
    #[serde(with = "rankrun_text::os")]
    pub to: PathBuf,
    pub exclude: Vec<String>,
    pub include: Vec<String>,
}
