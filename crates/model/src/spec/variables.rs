//! The variables that a job gives its hooks and ranks.

use crate::Environment;
use crate::spec::Template;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: Template,
    pub source: SettingSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SettingSource {
    File,
    Environment,
    CommandLine,
}

impl SettingSource {
    pub fn origin(self) -> &'static str {
        match self {
            Self::File => "vars",
            Self::Environment => "vars, from the environment",
            Self::CommandLine => "the command line",
        }
    }
}

/// One entry of `env`. Its parts apply in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EnvRule {
    pub name: String,
    pub unset: bool,
    pub value: Option<Template>,
    pub default: Option<Template>,
    pub prepend: Vec<Template>,
    pub append: Vec<Template>,
}

impl EnvRule {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let single = self.value.iter().chain(&self.default);
        single.chain(&self.prepend).chain(&self.append)
    }
}

/// An `env_file`, as read on the machine where the command was typed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnvFile {
    #[serde(with = "rankrun_text::os")]
    pub path: PathBuf,
    pub values: Environment,
    /// Variables in its values were filled in.
    pub expand: bool,
}
