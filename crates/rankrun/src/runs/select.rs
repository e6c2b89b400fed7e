//! Finds what a word means: a directory, an id, a scheduler's job id, a job's name, or a part of an id.

use super::{Overview, Queue, SweepOverview, overviews};
use crate::views;
use anyhow::{Context, Result, bail};
use rankrun_model::Environment;
use rankrun_rundir::sweep::Sweep;
use rankrun_rundir::{KnownRun, Liveness, RunDir};
use rankrun_sys::process;
use rankrun_text as text;
use std::collections::HashSet;
use std::path::Path;

const NO_RUNS: &str =
    "there is no run yet; name a run directory, or set RANKRUN_RUNS to where they are";
const MOST_LISTED: usize = 20;

#[derive(Clone)]
pub enum Selected {
    Run(RunDir),
    Sweep(Sweep),
}

impl Selected {
    pub fn dirs(&self) -> Vec<RunDir> {
        match self {
            Self::Run(dir) => vec![dir.clone()],
            Self::Sweep(sweep) => sweep
                .trials
                .iter()
                .map(|trial| sweep.run_dir(trial))
                .collect(),
        }
    }

    pub fn overviews(&self, env: &Environment) -> Result<Vec<Overview>> {
        match self {
            Self::Run(_) => overviews(self.dirs(), env).into_iter().collect(),
            Self::Sweep(sweep) => Ok(SweepOverview::read(sweep, env)?.runs),
        }
    }

    pub fn into_run(self) -> Result<RunDir> {
        match self {
            Self::Run(dir) => Ok(dir),
            Self::Sweep(Sweep { id, .. }) => {
                bail!("{id} is a sweep; name one of the runs that `rankrun status {id}` lists")
            }
        }
    }
}

enum Found {
    One(Selected),
    /// Each list has the oldest first.
    Several(Vec<KnownRun>, Vec<Sweep>),
}

fn at(path: &Path) -> Option<Selected> {
    let run = Some(RunDir::at(path)).filter(RunDir::is_known);
    run.map(Selected::Run)
        .or_else(|| Sweep::open(path).map(Selected::Sweep))
}

fn is_job_id(word: &str) -> bool {
    word.splitn(2, '_')
        .all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

fn by_job_id(word: &str, runs: &[KnownRun], sweeps: &[Sweep]) -> Option<Found> {
    let (mut exact, mut tasks) = (Vec::new(), HashSet::new());
    for run in runs {
        let submitted = run.dir.submission().map(|submitted| submitted.job.id);
        if submitted
            .as_ref()
            .and_then(|id| id.split_once('_'))
            .is_some_and(|(array, _)| array == word)
        {
            tasks.insert(&run.id);
        } else if submitted.as_deref() == Some(word)
            || run
                .dir
                .job()
                .and_then(|job| job.load().1.allocation)
                .is_some_and(|held| held.job_id == word)
        {
            exact.push(run.clone());
        }
    }
    // As in Slurm, an array's id means all its tasks.
    let array = sweeps
        .iter()
        .rfind(|sweep| sweep.trials.iter().any(|trial| tasks.contains(&trial.run)))
        .cloned()
        .map(|mut sweep| {
            sweep.trials.retain(|trial| tasks.contains(&trial.run));
            Found::One(Selected::Sweep(sweep))
        });
    (!exact.is_empty())
        .then(|| Found::Several(exact, Vec::new()))
        .or(array)
}

fn find(env: &Environment, word: Option<&Path>) -> Result<Found> {
    let by_id = |word: &Path| at(&rankrun_rundir::root(env)?.join(word).canonicalize().ok()?);
    if let Some(selected) = word.and_then(|word| at(word).or_else(|| by_id(word))) {
        return Ok(Found::One(selected));
    }
    let (runs, sweeps) = (rankrun_rundir::list(env), Sweep::list(env));
    let Some(word) = word.map(text::from_os) else {
        return Ok(Found::Several(runs, sweeps));
    };
    let is_of_kubernetes = || {
        runs.iter().any(|run| {
            run.dir
                .submission()
                .is_some_and(|submitted| submitted.job.id == word)
        })
    };
    if let Some(found) = (is_job_id(&word) || is_of_kubernetes())
        .then(|| by_job_id(&word, &runs, &sweeps))
        .flatten()
    {
        return Ok(found);
    }
    let named: Vec<_> = runs
        .iter()
        .filter(|run| run.name().as_ref() == Some(&word))
        .cloned()
        .collect();
    let named_sweeps: Vec<_> = sweeps
        .iter()
        .filter(|sweep| sweep.name == word)
        .cloned()
        .collect();
    if !named.is_empty() || !named_sweeps.is_empty() {
        return Ok(Found::Several(named, named_sweeps));
    } else if is_job_id(&word) {
        bail!("no run has the job id {word}; `rankrun list` shows the runs");
    }
    // A trial's id holds its sweep's.
    let mut parts: Vec<_> = sweeps
        .into_iter()
        .filter(|sweep| sweep.id.contains(&word))
        .map(Selected::Sweep)
        .collect();
    let within: HashSet<_> = parts
        .iter()
        .flat_map(Selected::dirs)
        .map(|dir| dir.path().to_owned())
        .collect();
    parts.extend(
        runs.into_iter()
            .filter(|run| run.id.as_str().contains(&word) && !within.contains(run.dir.path()))
            .map(|run| Selected::Run(run.dir)),
    );
    match (parts.pop(), parts.len()) {
        (Some(only), 0) => Ok(Found::One(only)),
        (Some(_), others) => bail!("{word} fits {} runs; give more of the id", others + 1),
        (None, _) if text::to_path(&word).is_dir() => {
            bail!("no run has started in {word}, and none was submitted for it")
        }
        (None, _) => bail!(
            "{word} is neither a run directory nor a run's id, job id or name; `rankrun list` shows the runs"
        ),
    }
}

/// Of several, the latest. A sweep stands for its runs.
pub fn select(env: &Environment, word: Option<&Path>) -> Result<Selected> {
    let (runs, mut sweeps) = match find(env, word)? {
        Found::One(selected) => return Ok(selected),
        Found::Several(runs, sweeps) => (runs, sweeps),
    };
    let trials: HashSet<_> = sweeps
        .iter()
        .flat_map(|sweep| &sweep.trials)
        .map(|trial| trial.run.clone())
        .collect();
    let run = runs.into_iter().rfind(|run| !trials.contains(&run.id));
    let sweep = sweeps
        .pop()
        .filter(|sweep| run.as_ref().is_none_or(|run| run.time < sweep.time));
    sweep
        .map(Selected::Sweep)
        .or(run.map(|run| Selected::Run(run.dir)))
        .context(NO_RUNS)
}

/// As [`select`] for each word, or for none.
pub fn select_each(env: &Environment, words: &[impl AsRef<Path>]) -> Result<Vec<Selected>> {
    let named = words.iter().map(|word| Some(word.as_ref()));
    named
        .chain(words.is_empty().then_some(None))
        .map(|word| select(env, word))
        .collect()
}

fn latest(
    env: &Environment,
    word: Option<&Path>,
    is_preferred: impl Fn(&RunDir) -> bool,
) -> Result<RunDir> {
    let dir = match find(env, word)? {
        Found::One(selected) => selected.into_run()?,
        Found::Several(runs, _) => runs
            .iter()
            .rfind(|run| is_preferred(&run.dir))
            .or(runs.last())
            .context(NO_RUNS)?
            .dir
            .clone(),
    };
    Queue::new(env).update_mirrors(std::slice::from_ref(&dir));
    Ok(dir)
}

/// Of several, the latest.
pub fn select_run(env: &Environment, word: Option<&Path>) -> Result<RunDir> {
    latest(env, word, |_| true)
}

fn is_running(dir: &RunDir) -> bool {
    dir.liveness(&process::host_name()) == Liveness::Running
}

/// Of several, the latest that is running, for commands that only look at it.
pub fn select_running(env: &Environment, word: Option<&Path>) -> Result<RunDir> {
    latest(env, word, is_running)
}

/// For a `command` that changes a job, which must never guess between several.
pub fn select_active(env: &Environment, word: Option<&Path>, command: &str) -> Result<Selected> {
    let (runs, sweeps) = match find(env, word)? {
        Found::One(selected) => {
            Queue::new(env).update_mirrors(&selected.dirs());
            return Ok(selected);
        }
        Found::Several(runs, sweeps) => (runs, sweeps),
    };
    let dirs = runs
        .iter()
        .map(|run| run.dir.clone())
        .filter(|dir| is_running(dir) || Queue::may_hold(dir));
    let mut active: Vec<_> = overviews(dirs.collect(), env)
        .into_iter()
        .flatten()
        .collect();
    for sweep in sweeps.iter().filter(|sweep| sweep.is_starting()) {
        active.extend(
            sweep
                .trials
                .iter()
                .filter(|trial| !sweep.run_dir(trial).is_known())
                .map(|trial| Overview::unstarted(sweep, trial, true)),
        );
    }
    active.retain(|run| !run.state.has_ended());
    let holds_all = |sweep: &&Sweep| {
        let ids: HashSet<_> = sweep
            .trials
            .iter()
            .map(|trial| trial.run.as_str())
            .collect();
        !active.is_empty() && active.iter().all(|run| ids.contains(run.id.as_str()))
    };
    match (&active[..], sweeps.iter().rfind(holds_all), word) {
        (_, Some(sweep), Some(_)) => Ok(Selected::Sweep(sweep.clone())),
        ([only], ..) => Ok(Selected::Run(RunDir::at(&only.run_dir))),
        ([], _, Some(_)) => select(env, word),
        ([], _, None) => bail!("no run is pending or running"),
        (several, sweep, _) => {
            let example = sweep.map_or(&several[several.len() - 1].id, |sweep| &sweep.id);
            let latest = &several[several.len().saturating_sub(MOST_LISTED)..];
            bail!(
                "{} runs are pending or running, so nothing was done:\n{}  hint: name one, as in `rankrun {command} {example}`",
                several.len(),
                views::runs::list(latest)
            )
        }
    }
}
