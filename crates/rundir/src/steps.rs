//! What a job's steps and ranks leave in the run directory.

use crate::RunDir;
use crate::log_writer::append_to;
use rankrun_model::{Attempt, RankPlan};
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};

/// A name that another host chose, as one harmless part of a path.
fn file_name(name: &str) -> String {
    harmless(name, 60)
}

fn harmless(name: &str, longest: usize) -> String {
    let plain = |c: char| {
        if c.is_alphanumeric() || "-._".contains(c) {
            c
        } else {
            '_'
        }
    };
    format!(
        "{}{}",
        if name.starts_with('.') { "_" } else { "" },
        name.chars().take(longest).map(plain).collect::<String>()
    )
}

impl RunDir {
    /// Adds to `steps/HOST/STEP.log`.
    pub fn append_step_output(&self, host: &str, step: &str, lines: &[String]) -> io::Result<()> {
        let path = self
            .path()
            .join("steps")
            .join(file_name(host))
            .join(file_name(step) + ".log");
        append_to(&path)?.write_all((lines.join("\n") + "\n").as_bytes())
    }

    /// Adds to `dumps/attempt-N/NAME`.
    pub fn append_dump(&self, attempt: Attempt, name: &str, bytes: &[u8]) -> io::Result<()> {
        append_to(
            &self
                .path()
                .join(format!("dumps/attempt-{attempt}"))
                .join(file_name(name)),
        )?
        .write_all(bytes)
    }

    /// Adds to `ray/attempt-N/HOST/NAME`.
    pub fn append_ray_log(
        &self,
        attempt: Attempt,
        host: &str,
        name: &str,
        bytes: &[u8],
    ) -> io::Result<()> {
        append_to(
            &self
                .path()
                .join(format!("ray/attempt-{attempt}"))
                .join(file_name(host))
                .join(harmless(name, 200)),
        )?
        .write_all(bytes)
    }

    /// Brings `env.txt` up to what a rank has, from its masked plan.
    pub fn amend_environment(&self, rank: &RankPlan) -> io::Result<()> {
        let recorded = fs::read_to_string(self.path().join("env.txt"))?;
        let lines = recorded.lines().filter_map(|line| line.split_once('='));
        let mut env: BTreeMap<_, _> = lines
            .map(|(name, value)| (name, value.to_owned()))
            .collect();
        for (name, value) in &rank.env {
            match value {
                Some(value) => env.insert(name, value.replace('\n', "\\n")),
                None => env.remove(name.as_str()),
            };
        }
        let text: String = env
            .iter()
            .map(|(name, value)| format!("{name}={value}\n"))
            .collect();
        self.write("env.txt", text.as_bytes())
    }
}
