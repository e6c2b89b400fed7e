//! Where a job's step and loss are found, who is told of them, and what they must be.

use crate::spec::{Argument, Script, Template};
use rankrun_text::ParseError;
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::str::FromStr;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    /// A regular expression for lines of output, in the place of the built-in ones.
    pub pattern: Option<String>,
    /// A directory of TensorBoard events, which then comes before output.
    pub events: Option<Template>,
    /// Where Prometheus can read the run's metrics.
    pub listen: Option<SocketAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Golden {
    pub events: Template,
    pub values: Option<Template>,
    /// Empty checks all that have golden values.
    pub metrics: Vec<String>,
    pub approximate: bool,
    /// By metric, as typed.
    pub tolerances: BTreeMap<String, String>,
    pub junit: Option<Template>,
    pub resume: Option<Resume>,
}

/// After the ranks succeed they run once more, and must repeat their values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    /// Runs on the first node between the two.
    pub prepare: Option<Script>,
    /// These follow the program's arguments the second time.
    pub arguments: Vec<Argument>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tolerance {
    Exact,
    /// Of the golden value.
    Percent(f64),
    Absolute(f64),
}

impl Tolerance {
    pub fn accepts(self, golden: f64, actual: f64) -> bool {
        let margin = match self {
            Self::Exact => 0.0,
            Self::Percent(percent) => golden.abs() * percent / 100.0,
            Self::Absolute(margin) => margin,
        };
        golden == actual || golden.is_finite() && (actual - golden).abs() <= margin
    }
}

impl FromStr for Tolerance {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let size = |number: &str| {
            number
                .trim()
                .parse::<f64>()
                .ok()
                .filter(|size| size.is_finite() && *size >= 0.0)
        };
        let tolerance = match text.strip_suffix('%') {
            Some(percent) => size(percent).map(Self::Percent),
            None if text == "exact" => Some(Self::Exact),
            None => size(text).map(Self::Absolute),
        };
        tolerance.ok_or_else(|| ParseError::invalid(text, "a tolerance such as 2%, 0.01 or exact"))
    }
}

const GROUPS: [&str; 5] = ["step", "total", "loss", "seconds", "ms"];

/// A regular expression whose named groups are numbers.
#[derive(Clone, Debug)]
pub struct Pattern(pub Regex);

impl FromStr for Pattern {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let regex = Regex::new(text).map_err(|error| ParseError::Malformed(error.to_string()))?;
        let names: Vec<&str> = regex.capture_names().flatten().collect();
        if names.iter().all(|name| GROUPS.contains(name))
            && ["step", "loss"].iter().any(|name| names.contains(name))
        {
            return Ok(Self(regex));
        }
        Err(ParseError::Unsupported(r"name a group step or loss, as in (?<step>\d+); the other names are total, seconds and ms".into()))
    }
}
