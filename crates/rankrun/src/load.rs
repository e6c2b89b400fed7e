//! The job that a command line means: by a script, a job file or a recorded run.

use anyhow::{Context, Result, anyhow, bail};
use rankrun_model::RunState;
use rankrun_model::spec::JobDraft;
use rankrun_rundir::RunDir;
use rankrun_rundir::stored::{Purpose, StoredJob};
use rankrun_sys::files;
use std::path::PathBuf;

use rankrun_config::file::{self, JobFiles, Problems, Request};
use rankrun_config::torchrun::{self, Flags};
use rankrun_model::Environment;
use rankrun_model::spec::{Argument, SlurmOption, Template};
use rankrun_text as text;

const LARGEST_RECORD: u64 = 64 << 20;
const LARGEST_SCRIPT: u64 = 1 << 20;

/// Whether `rankrun plan WORD` means a job file or a record, rather than a script.
pub fn names_a_job(word: &str) -> bool {
    let ends = [".yaml", ".yml", ".json"];
    ends.iter()
        .any(|end| word.to_ascii_lowercase().ends_with(end))
        || text::to_path(word).join("job.json").is_file()
}

/// The run that a word names, if it names no file.
pub fn recorded_run(word: &str, env: &Environment) -> Option<RunDir> {
    let path = text::to_path(word);
    (word != "-" && !path.exists() && !names_a_job(word) && !word.ends_with(".py"))
        .then(|| crate::runs::select_run(env, Some(&path)).ok())?
}

fn with_sets<T>(
    flags: &Flags,
    env: &Environment,
    settings: &Environment,
    files: &JobFiles,
    elsewhere: bool,
    read: impl FnOnce(&Request) -> Result<T, Problems>,
) -> Result<T> {
    let as_set = |option: &SlurmOption| match (
        option.name.as_str(),
        option.value.as_deref().unwrap_or("true"),
    ) {
        ("nodes", count) => format!("nodes={}", count.replace('-', ":")),
        (name, value) => format!("slurm.{name}={}", value.replace('$', "$$")),
    };
    let sets: Vec<String> = flags
        .all("set")
        .map(String::from)
        .chain(flags.for_sbatch.iter().map(as_set))
        .collect();
    let is_allocated = rankrun_scheduler::current_allocation(env).job().is_some();
    let elsewhere = elsewhere || is_allocated || flags.has("hosts") || flags.has("hostfile");
    // A problem holds its source, which cannot cross threads as an error must.
    read(&Request {
        env,
        cwd: &current_dir()?,
        settings,
        sets: &sets,
        elsewhere,
        files,
    })
    .map_err(|problems| anyhow!("{problems}"))
}

fn amend(job: JobDraft, flags: &Flags, env: &Environment) -> Result<JobDraft> {
    if !flags.has("set") && flags.for_sbatch.is_empty() {
        return Ok(job);
    }
    with_sets(
        flags,
        env,
        &Environment::new(),
        &JobFiles::default(),
        false,
        |request| file::amend(job, request),
    )
}

/// `[FLAGS] SCRIPT [ARGS]`.
pub fn of_script(flags: &Flags, env: &Environment) -> Result<JobDraft> {
    let mut job = torchrun::job(flags, env, &current_dir()?)?;
    let first = &flags.command[0];
    if job.group.command.program == rankrun_model::spec::Program::Script
        && (first.ends_with(".yaml") || first.ends_with(".yml"))
    {
        bail!("{first} is a job file; start it as `rankrun run {first}`");
    }
    // Only rankrun's code in the rank can wait for a debugger, and a torchrun command has none by default.
    if job.group.command.program == rankrun_model::spec::Program::Script
        && text::to_path(first).is_file()
        && files::read_text(&text::to_path(first), LARGEST_SCRIPT)
            .is_ok_and(|code| code.contains("breakpoint()"))
    {
        job.group.restart.stacks = Some(true);
    }
    amend(job, flags, env)
}

fn settings(words: &[String]) -> Result<Environment> {
    let setting = |(position, word): (usize, &String)| match word.split_once('=') {
        Some((name, value)) if text::is_variable_name(name) => {
            Ok((name.to_owned(), value.to_owned()))
        }
        Some((name, _)) => bail!(
            "{name:?} cannot name a setting; for a key of the job file use --set, and put the program's arguments after --"
        ),
        // It may be a secret that a space has parted from its name.
        None => bail!(
            "word {} after the job file is not KEY=VALUE; the program's own arguments go after --",
            position + 1
        ),
    };
    words.iter().enumerate().map(setting).collect()
}

/// `None` for a job file, which may be JSON too.
fn record(name: &str) -> Result<Option<StoredJob>> {
    let path = text::to_path(name);
    let path = if path.is_dir() {
        path.join("job.json")
    } else {
        path
    };
    let is_handed_over = name == "-";
    if !is_handed_over && !path.ends_with("job.json") {
        return Ok(None);
    }
    let json = match name {
        "-" => files::read_text_from(std::io::stdin(), LARGEST_RECORD),
        _ => files::read_text(&path, LARGEST_RECORD),
    };
    let json = json.with_context(|| format!("cannot read {}", path.display()))?;
    match StoredJob::parse(&json) {
        Err(_) if !is_handed_over && !json.contains("\"format\"") => Ok(None),
        parsed => parsed
            .map(Some)
            .map_err(|why| anyhow!("{}: {why}", path.display())),
    }
}

/// `JOB [KEY=VALUE]... [-- ARGS]`, where the job is a file or a recorded run.
pub struct JobLoader<'a> {
    flags: &'a Flags,
    env: &'a Environment,
    /// It is being submitted.
    elsewhere: bool,
    name: &'a str,
    settings: Environment,
    recorded: Option<StoredJob>,
    files: JobFiles,
}

impl<'a> JobLoader<'a> {
    pub fn new(flags: &'a Flags, env: &'a Environment, elsewhere: bool) -> Result<Self> {
        let Some((name, words)) = flags.command.split_first() else {
            bail!("name a job file; `rankrun init` writes one");
        };
        if name.ends_with(".py") {
            bail!("{name} is a script, not a job file; start it as `rankrun {name}`");
        }
        let settings = settings(words)?;
        let recorded = match recorded_run(name, env) {
            Some(_) if text::to_path(&format!("{name}.yaml")).exists() => bail!(
                "{name} is the name of a recorded run; give its id to run that again, or write {name}.yaml"
            ),
            Some(dir) => {
                rankrun_sys::report(format_args!(
                    "taking the job that is recorded in {}",
                    dir.path().display()
                ));
                record(&text::from_os(dir.path()))?
            }
            None => record(name)?,
        };
        Ok(Self {
            flags,
            env,
            elsewhere,
            name,
            settings,
            recorded,
            files: JobFiles::default(),
        })
    }

    fn with_request<T>(
        &self,
        settings: &Environment,
        read: impl FnOnce(&Request) -> Result<T, Problems>,
    ) -> Result<T> {
        with_sets(
            self.flags,
            self.env,
            settings,
            &self.files,
            self.elsewhere,
            read,
        )
    }

    pub fn sweep(&self) -> Result<file::Sweep> {
        let (file, typed) = (
            self.recorded.is_none().then_some(self.name),
            Vec::from_iter(self.flags.all("sweep")),
        );
        let mut sweep =
            self.with_request(&self.settings, |request| file::sweep(file, &typed, request))?;
        sweep.limit = self
            .flags
            .read("sweep-limit", torchrun::count)?
            .or(sweep.limit);
        if sweep.limit == Some(0) {
            bail!("with a sweep limit of 0, no run could start");
        }
        Ok(sweep)
    }

    /// `swept` are further settings.
    pub fn job(&self, swept: &Environment) -> Result<(JobDraft, RunState)> {
        let Self {
            flags, env, name, ..
        } = *self;
        let settings: Environment = self
            .settings
            .clone()
            .into_iter()
            .chain(swept.clone())
            .collect();
        let (mut job, state) = match &self.recorded {
            Some(recorded) => {
                let (job, state) =
                    revive(recorded.clone(), settings, env).context(name.to_owned())?;
                (amend(job, flags, env)?, state)
            }
            None => (
                self.with_request(&settings, |request| {
                    file::load(&text::to_path(name), request)
                })?,
                RunState::default(),
            ),
        };
        if self
            .recorded
            .as_ref()
            .is_none_or(|recorded| recorded.purpose == Purpose::Record)
        {
            flags.apply_to_file(&mut job, env, &current_dir()?)?;
        }
        if !flags.trailing.is_empty() {
            let mut takers = job.roles.iter_mut().filter(|role| !role.is_service());
            let group = match (takers.next(), takers.next()) {
                (Some(_), Some(_)) => bail!(
                    "several roles could take the arguments after --; use --set roles.NAME.args.FLAG=VALUE"
                ),
                (only, _) => only.unwrap_or(&mut job.group),
            };
            group.arguments.push(Argument(
                flags.trailing.iter().map(Template::text).collect(),
            ));
        }
        Ok((job, state))
    }
}

/// The job with its secrets: from `given`, else from its env files, else from `env`. The rest of `given` changes its settings.
fn revive(
    stored: StoredJob,
    given: Environment,
    env: &Environment,
) -> Result<(JobDraft, RunState)> {
    if let Some(role) = stored.load().0.group.role {
        bail!(
            "this is only the role {} of a job; name the job's own run",
            role.group_name()
        );
    }
    let names = stored.secret_names();
    let (given_secrets, changes): (Environment, _) = given
        .into_iter()
        .partition(|(name, _)| names.contains(name));
    let (mut secrets, is_new_run) = (env.clone(), stored.purpose == Purpose::Record);
    for known in stored
        .load()
        .0
        .group
        .env_files
        .iter()
        .filter(|_| is_new_run)
    {
        secrets.extend(file::read_env_file(known, &secrets).unwrap_or_default());
    }
    secrets.extend(given_secrets);
    let (mut draft, mut state) = stored.with_secrets(&secrets)?.load();
    if is_new_run {
        // It keeps only the copy of the code that it ran in.
        (draft.job.run_dir, state) = (
            None,
            RunState {
                snapshot: state.snapshot,
                ..RunState::default()
            },
        );
    }
    Ok((
        file::change_settings(draft, &changes, env).map_err(|problems| anyhow!("{problems}"))?,
        state,
    ))
}

pub fn current_dir() -> Result<PathBuf> {
    std::env::current_dir().context("the current directory cannot be read")
}
