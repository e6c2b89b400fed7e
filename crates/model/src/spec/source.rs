//! Where a job's parts were typed.

use crate::Environment;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// What a job file was read from, so that it can be read again with another setting. It holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSource {
    /// As it was typed.
    pub file: String,
    #[serde(with = "rankrun_text::os")]
    pub cwd: PathBuf,
    /// The texts of that file and of those that it extends, by name.
    pub texts: BTreeMap<String, String>,
    /// The caller's variables that those texts name.
    pub variables: Environment,
    /// The values of `--set`.
    pub sets: Vec<String>,
    /// The job was to run on other machines.
    pub elsewhere: bool,
}

/// Where shell text begins in a job file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub file: String,
    pub line: u32,
    /// Each of its lines is a line of the file.
    pub keeps_lines: bool,
}
