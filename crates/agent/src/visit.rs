//! The node's side of `rankrun exec` and `rankrun attach`.
//!
//! The user reaches the node through ssh or the scheduler. The agent takes no part in that: it has
//! only published how its ranks were started.

use crate::context::Config;
use crate::stack_dump::Target;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use rankrun_model::spec::Runtime;
use rankrun_model::{Environment, Rank, RankPlan, RunId};
use rankrun_scheduler::container::Entry;
use rankrun_sys::process::neighbour::{self, Neighbour};
use rankrun_sys::process::{self, side_by_side};
use rankrun_sys::{Ignore, files};
use rankrun_text as text;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

/// A shell's exit status for a command that it cannot find.
const NOT_FOUND: u8 = 127;

#[derive(Clone, Serialize, Deserialize)]
pub enum Purpose {
    /// Without words, it runs a shell.
    Run(Vec<String>),
    Debug,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Visit {
    /// The run's UUID.
    pub run: RunId,
    /// `None` stands for each rank of the node.
    pub rank: Option<Rank>,
    pub purpose: Purpose,
    /// This process was started in a copy of the job's container.
    pub is_inside: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum VisitError {
    #[error("the request cannot be read; use the same rankrun as the job does")]
    Garbled,
    #[error("the job has no such rank on {0}, or its processes cannot be seen from this login")]
    NoRank(String),
    #[error("rank {0} does not wait at a breakpoint")]
    NotWaiting(Rank),
    #[error("cannot enter the job's container")]
    Container(#[source] io::Error),
    #[error(transparent)]
    Runtime(#[from] rankrun_scheduler::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Serialize, Deserialize)]
struct StartedRank {
    rank: Rank,
    env: Environment,
    #[serde(with = "rankrun_text::os")]
    cwd: PathBuf,
    /// Where its Python process answers.
    #[serde(with = "rankrun_text::os")]
    folder: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Published {
    ranks: Vec<StartedRank>,
    has_container: bool,
    /// For starting another container like the job's.
    entry: Option<Entry>,
}

fn name(run: &RunId) -> String {
    format!("rankrun-ranks-{run}")
}

/// The ranks can be visited for as long as the file is open.
pub(crate) fn publish(
    config: &Config,
    run: &RunId,
    plans: &[RankPlan],
    targets: &[Target],
    inherited: &Environment,
) -> io::Result<File> {
    let started = |(plan, target): (&RankPlan, &Target)| StartedRank {
        rank: plan.rank,
        env: plan.environment(inherited),
        cwd: plan.cwd.clone(),
        folder: target.folder.clone(),
    };
    let mut outside = config.state.clone();
    for container in outside
        .containers
        .values_mut()
        .filter(|container| container.runtime == Runtime::Apptainer)
    {
        container.entered = false;
    }
    let published = Published {
        ranks: plans.iter().zip(targets).map(started).collect(),
        has_container: config.group.container.is_some(),
        entry: Entry::take(&config.group, &mut outside),
    };
    neighbour::publish(&name(run), &serde_json::to_vec(&published)?)
}

impl Visit {
    /// The arguments of rankrun that carry it out. No shell changes them.
    pub fn words(&self) -> [String; 2] {
        [
            "visit-rank".into(),
            BASE64.encode(serde_json::to_vec(self).unwrap_or_default()),
        ]
    }
}

impl StartedRank {
    fn command(&self, words: &[String], visitor: &Environment) -> Command {
        let mut env = self.env.clone();
        env.extend(
            visitor
                .get("TERM")
                .map(|term| ("TERM".into(), term.clone())),
        );
        let mut command = if words.is_empty() {
            env.insert(
                "PS1".into(),
                format!("rank {} on {}$ ", self.rank, process::host_name()),
            );
            process::command(&crate::steps::job::shell_of(&env), &env)
        } else {
            process::command(words, &env)
        };
        command.current_dir(&self.cwd);
        command
    }

    /// Connects this process's input and output to the rank's debugger.
    fn debug(&self, agent: &Neighbour) -> Result<(), VisitError> {
        let connect = |folder: &PathBuf| {
            files::with_short_path(&agent.path(folder), "debugger", |path| {
                UnixStream::connect(path)
            })
            .ok()
        };
        let mut debugger = self
            .folder
            .as_ref()
            .and_then(connect)
            .ok_or(VisitError::NotWaiting(self.rank))?;
        let mut to_debugger = debugger.try_clone()?;
        std::thread::spawn(move || {
            io::copy(&mut io::stdin(), &mut to_debugger).ignore("passing commands to the debugger");
            to_debugger
                .shutdown(std::net::Shutdown::Write)
                .ignore("leaving the debugger");
        });
        // A prompt has no line's end, so each piece is shown at once.
        let (mut piece, mut out) = ([0; 8192], io::stdout());
        while let Ok(length @ 1..) = debugger.read(&mut piece) {
            out.write_all(&piece[..length]).and_then(|()| out.flush())?;
        }
        Ok(())
    }
}

/// `rankrun visit-rank WORD`. Gives the exit status.
pub fn carry_out(word: &str, env: &Environment) -> Result<u8, VisitError> {
    let visit: Visit = BASE64
        .decode(word)
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok())
        .ok_or(VisitError::Garbled)?;
    let no_rank = || VisitError::NoRank(process::host_name());
    let (agent, json) = Neighbour::find(&name(&visit.run)).ok_or_else(no_rank)?;
    let Published {
        mut ranks,
        has_container,
        entry,
    } = serde_json::from_slice(&json).map_err(|_| VisitError::Garbled)?;
    ranks.retain(|started| visit.rank.is_none_or(|rank| started.rank == rank));
    let (first, Purpose::Run(words)) = (ranks.first().ok_or_else(no_rank)?, &visit.purpose) else {
        return ranks[0].debug(&agent).map(|()| 0);
    };
    if has_container
        && !visit.is_inside
        && let Err(error) = agent.join_container()
    {
        // Only root may join a container that a setuid runtime has made.
        let inside = Visit {
            is_inside: true,
            ..visit
        };
        match entry
            .ok_or(VisitError::Container(error))?
            .enter(env, &inside.words())? {}
    }
    let failure = match visit.rank {
        Some(_) => first.command(words, env).exec(),
        None => match side_by_side::run(
            ranks
                .iter()
                .map(|started| {
                    (
                        format!("[rank {}] ", started.rank),
                        started.command(words, env),
                    )
                })
                .collect(),
        ) {
            Ok(code) => return Ok(code),
            Err(error) => error,
        },
    };
    rankrun_sys::report(format_args!(
        "error: cannot run {} in {} on {}: {failure}",
        text::shell_line(&words[..words.len().min(1)]),
        first.cwd.display(),
        process::host_name()
    ));
    Ok(NOT_FOUND)
}
