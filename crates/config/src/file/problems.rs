//! What is wrong with a job file, and where.

use crate::yaml::Place;
use rankrun_model::secrets::{self, Masker};
use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub place: Place,
    pub message: String,
}

impl Problem {
    pub fn new(place: &Place, message: impl Into<String>) -> Self {
        Self {
            place: place.clone(),
            message: message.into(),
        }
    }

    /// The line with a mark under the column, unless it is long or may hold a secret.
    fn excerpt(&self) -> Option<String> {
        let line = self.place.line_text()?;
        let words: Vec<String> = line.split_whitespace().map(String::from).collect();
        let secret = secrets::is_secret_name(&format!("{line}_VALUE"))
            || Masker::default().arguments(&words) != words;
        if secret || line.len() > 160 || line.trim().is_empty() {
            return None;
        }
        let shown = line.replace(char::is_control, " ");
        let indent = " ".repeat(self.place.column.saturating_sub(1));
        Some(format!("\n    {shown}\n    {indent}^"))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}{}",
            self.place,
            self.message,
            self.excerpt().unwrap_or_default()
        )
    }
}

/// All the problems that one pass found, in the order of the files.
#[derive(Debug, PartialEq, thiserror::Error)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub(crate) fn sorted(mut problems: Vec<Problem>, masker: &Masker) -> Self {
        for problem in &mut problems {
            problem.message = masker.text(&problem.message);
        }
        problems.sort_by_cached_key(|Problem { place, message }| {
            let name = place.source.name.clone();
            (name, place.line, place.column, message.clone())
        });
        problems.dedup_by(|a, b| a.message == b.message && a.place.line == b.place.line);
        Self(problems)
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 50;
        if self.0.len() > 1 {
            writeln!(f, "{} problems", self.0.len())?;
        }
        for (index, problem) in self.0.iter().take(SHOWN).enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            write!(f, "{gap}{problem}")?;
        }
        if self.0.len() > SHOWN {
            write!(f, "\nand {} more", self.0.len() - SHOWN)?;
        }
        Ok(())
    }
}
