//! A launch of doctor's own, in a process and a temporary run directory of its own.

use crate::run::Handed;
use anyhow::{Context, Result, bail};
use rankrun_model::RunState;
use rankrun_model::spec::JobDraft;

use rankrun_model::spec::NodeCount;
use rankrun_model::{Environment, Summary};
use rankrun_plan::LaunchMode;
use rankrun_rundir::RunDir;
use rankrun_sys::process;
use rankrun_text as text;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Stdio};
use tempfile::TempDir;

/// A job and where it is started from.
#[derive(Clone)]
pub struct Target {
    pub job: JobDraft,
    pub env: Environment,
    /// Empty takes all.
    pub only_nodes: Vec<String>,
}

impl Target {
    /// The nodes that a launch can be narrowed to; none where rankrun does not start the agents.
    pub fn nodes(&self) -> Result<Vec<String>> {
        let Handed { job, state } = self.handed();
        let launch = rankrun_scheduler::Launch::new(job, state, self.env.clone())?;
        Ok(launch
            .modes
            .iter()
            .flat_map(LaunchMode::nodes)
            .map(|node| node.name.clone())
            .collect())
    }

    fn handed(&self) -> Handed {
        Handed {
            job: self.job.finish(),
            state: RunState {
                only_nodes: self.only_nodes.clone(),
                ..RunState::default()
            },
        }
    }

    pub fn only_on(&self, nodes: &[&str]) -> Self {
        let mut target = Self {
            only_nodes: nodes.iter().map(ToString::to_string).collect(),
            ..self.clone()
        };
        let group = &mut target.job.group;
        (group.nodes, group.rendezvous.address, group.rendezvous.port) =
            (NodeCount::All, None, None);
        target
    }

    pub fn start(&self) -> Result<Probe> {
        let folder =
            TempDir::with_prefix("rankrun-doctor-").context("cannot make a temporary directory")?;
        let mut env = self.env.clone();
        env.insert("RANKRUN_RUNS".into(), text::from_os(folder.path()));
        let argv = [
            text::from_os(std::env::current_exe()?),
            "run-handed".into(),
            "/dev/stdin".into(),
        ];
        let mut child = process::command(&argv, &env)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(File::create(folder.path().join("said"))?)
            .spawn()?;
        let json = serde_json::to_string(&self.handed())?;
        child
            .stdin
            .take()
            .map(|mut stdin| stdin.write_all(json.as_bytes()));
        Ok(Probe { folder, env, child })
    }
}

pub struct Probe {
    folder: TempDir,
    env: Environment,
    child: Child,
}

impl Probe {
    /// Its record, which lasts as long as this does. `None` if it passed and another node has it.
    pub fn wait(&mut self) -> Result<Option<(RunDir, Summary)>> {
        let status = self.child.wait()?;
        let dir = rankrun_rundir::list(&self.env).pop().map(|run| run.dir);
        match dir.and_then(|dir| Some((dir.clone(), dir.summary().ok()??))) {
            None if !status.success() => {
                let said = fs::read_to_string(self.folder.path().join("said")).unwrap_or_default();
                bail!(
                    "{}",
                    said.trim()
                        .trim_start_matches("rankrun: ")
                        .trim_start_matches("error: ")
                )
            }
            record => Ok(record),
        }
    }
}
