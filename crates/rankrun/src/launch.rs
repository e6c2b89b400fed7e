//! The commands that take a launch's flags: a bare launch, `run`, `plan`, `check` and `submit`.

use crate::load::{self, JobLoader};
use crate::runs::{self, Overview};
use crate::submit::Submitter;
use crate::views::{self, VIEW};
use crate::{check, commands, sweep};
use anyhow::{Context, Result, bail};
use rankrun_config::torchrun::Flags;
use rankrun_model::spec::{JobDraft, NodeCount};
use rankrun_model::{Environment, FORMAT, RunState, Submission, exit_code};
use rankrun_output::debug_log;
use rankrun_sys::report;
use rankrun_text as text;
use std::collections::HashSet;
use std::io::Write;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    /// A torchrun command line.
    Script,
    Run,
    Plan,
    Check,
    Submit,
}

pub struct CommandLine {
    pub action: Action,
    pub flags: Flags,
    /// It names a job file or a recorded run, and not a program.
    has_file: bool,
}

/// One job, with the settings by which it differs from the others of its sweep.
pub struct Job {
    pub swept: Environment,
    pub draft: JobDraft,
    pub state: RunState,
}

/// Gives the command that a word may be a slip for.
type NearestCommand<'a> = &'a dyn Fn(&str) -> Option<String>;

fn names_a_program(flags: &Flags) -> bool {
    ["module", "no-python", "run-path"]
        .iter()
        .any(|flag| flags.has(flag))
}

impl CommandLine {
    pub fn parse(action: Action, words: &[String], env: &Environment) -> Result<Self> {
        let (flags, has_file) = match action {
            Action::Script => (Flags::parse(words, env)?, false),
            Action::Run => (Flags::default(), true),
            Action::Plan => {
                let flags = Flags::parse(words, env)?;
                let names_a_job = |word: &String| {
                    load::names_a_job(word)
                        || !names_a_program(&flags) && load::recorded_run(word, env).is_some()
                };
                let has_file = flags.command.first().is_some_and(names_a_job);
                (flags, has_file)
            }
            Action::Check | Action::Submit => {
                let flags = Flags::parse_for_submit(words, env)?;
                match flags.command.first() {
                    Some(word) if word == "torchrun" && !names_a_program(&flags) => {
                        let (before, after) = words.split_at(words.len() - flags.command.len());
                        (
                            Flags::parse_for_submit(&[before, &after[1..]].concat(), env)?,
                            false,
                        )
                    }
                    first => {
                        let is_program = first.is_some_and(|word| {
                            word.ends_with(".py")
                                || names_a_program(&flags) && !load::names_a_job(word)
                        });
                        (flags, !is_program)
                    }
                }
            }
        };
        let flags = if has_file {
            Flags::parse_around_file(words, env, matches!(action, Action::Check | Action::Submit))?
        } else {
            flags
        };
        Ok(Self {
            action,
            flags,
            has_file,
        })
    }

    fn refuse_misplaced_flags(&self) -> Result<()> {
        let (flags, starts_here) = (
            &self.flags,
            matches!(self.action, Action::Script | Action::Run),
        );
        if self.action == Action::Submit && flags.has("detach") {
            bail!(
                "--detach is for jobs on this machine or over ssh; a submitted job needs no terminal"
            );
        } else if starts_here && flags.has("json") {
            bail!("--json is for `rankrun plan`; a run leaves its outcome in summary.json");
        } else if starts_here && (flags.has("dry-run") || flags.has("follow")) {
            bail!("--dry-run and --follow are for `rankrun submit`; `rankrun plan` shows a launch");
        } else if starts_here && flags.has("scheduler") {
            bail!("--scheduler is for `rankrun submit`, `check` and `plan`");
        } else if !self.has_file && flags.has("sweep") {
            bail!(
                "--sweep needs a job file, whose ${{NAME}} takes each value; `rankrun init` writes one"
            );
        }
        Ok(())
    }

    fn script_job(&self, env: &Environment, nearest_command: NearestCommand) -> Result<Job> {
        let mut draft = load::of_script(&self.flags, env)?;
        if let Some(path) = check::missing_script(&draft) {
            refuse_missing_script(
                &self.flags.command[0],
                self.action == Action::Script,
                &draft,
                nearest_command,
            )?;
            draft
                .warnings
                .push(format!("{} does not exist", path.display()));
        }
        let rendezvous = &mut draft.group.rendezvous;
        if matches!(self.action, Action::Submit | Action::Check)
            && (rendezvous.address.take().is_some() | rendezvous.node_rank.take().is_some())
        {
            rendezvous.port = None;
            draft.warnings.push("a submitted job finds its own nodes, so the rendezvous address and the node rank are left out".into());
        }
        Ok(Job {
            swept: Environment::new(),
            draft,
            state: RunState::default(),
        })
    }

    pub fn carry_out(&self, env: Environment, nearest_command: NearestCommand) -> Result<u8> {
        self.refuse_misplaced_flags()?;
        let (flags, action) = (&self.flags, self.action);
        let (mut jobs, limit) = if self.has_file {
            let loader = JobLoader::new(flags, &env, action == Action::Submit)?;
            let sweep = loader.sweep()?;
            let load = |swept: Environment| {
                loader.job(&swept).map(|(draft, state)| Job {
                    swept,
                    draft,
                    state,
                })
            };
            (
                sweep
                    .combinations()
                    .into_iter()
                    .map(load)
                    .collect::<Result<Vec<_>>>()?,
                sweep.limit,
            )
        } else {
            (vec![self.script_job(&env, nearest_command)?], None)
        };
        debug_log::mask(jobs[0].draft.finish().masker(&env));
        for job in &mut jobs {
            crate::submit::choose_scheduler(flags, &mut job.draft, action == Action::Submit)?;
        }
        if matches!(action, Action::Check | Action::Submit) {
            jobs.iter()
                .try_for_each(|job| check::roles_fit(&job.draft, &env))?;
        }
        if flags.has("role") && action != Action::Plan && !jobs[0].draft.roles.is_empty() {
            bail!(
                "--role: a job runs all its roles; `--set roles.NAME.enabled=false` leaves one out"
            );
        }
        let is_sweep = !jobs[0].swept.is_empty();
        if is_sweep {
            sweep::refuse_shared_checkpoints(&jobs)?;
        }
        let (mut warnings, mut seen) = (
            Vec::from_iter(
                jobs.iter()
                    .flat_map(|job| check::warnings(&job.draft, &env)),
            ),
            HashSet::new(),
        );
        warnings.retain(|warning| seen.insert(warning.clone()));
        // A submitted job was warned of as it was submitted.
        for warning in warnings
            .iter()
            .filter(|_| jobs[0].state.submission.is_none())
        {
            report(format_args!("warning: {warning}"));
        }
        match action {
            Action::Check => conclude_check(&warnings, flags),
            Action::Plan => commands::plan::run(flags, jobs, env),
            Action::Submit => commands::submit::run(
                flags,
                Submitter::new(flags, &jobs[0].draft.finish(), &env)?,
                jobs,
                limit,
                &env,
            ),
            Action::Script | Action::Run => {
                await_earlier_runs(flags, &env)?;
                if is_sweep {
                    sweep::run_here(flags, jobs, &env)
                } else {
                    run_one(flags, jobs.remove(0), env)
                }
            }
        }
    }
}

/// A slip such as `rankrun staus` must not start a run. Other nodes may have a file that this one lacks.
fn refuse_missing_script(
    word: &str,
    would_run: bool,
    draft: &JobDraft,
    nearest_command: NearestCommand,
) -> Result<()> {
    let is_bare = !word.contains(['/', '.']);
    match nearest_command(word).as_deref() {
        _ if !would_run => Ok(()),
        Some(name @ ("help" | "version")) if is_bare => {
            bail!("unknown command '{word}'\n  hint: try `rankrun --{name}`")
        }
        Some(name) if is_bare => {
            bail!("unknown command '{word}'\n  hint: did you mean `rankrun {name}`?")
        }
        _ if is_bare => bail!(
            "unknown command '{word}'\n  hint: `rankrun --help` lists the commands, and `rankrun --no-python {word}` runs a program from PATH"
        ),
        _ if draft.group.nodes == NodeCount::exactly(1) => {
            bail!("the script {word} does not exist")
        }
        _ => Ok(()),
    }
}

fn conclude_check(warnings: &[String], flags: &Flags) -> Result<u8> {
    if flags.has("json") {
        views::print_json(&serde_json::json!({"format": FORMAT, "warnings": warnings}))?;
    } else {
        writeln!(
            views::stdout(),
            "{}: {}",
            flags.command[0],
            text::counted(warnings.len(), "warning")
        )?;
    }
    Ok(if warnings.is_empty() {
        0
    } else {
        exit_code::USAGE
    })
}

fn await_earlier_runs(flags: &Flags, env: &Environment) -> Result<()> {
    for word in flags.all("after") {
        let earlier = runs::select(env, Some(&text::to_path(word))).context("--after")?;
        report(format_args!("waiting for {word} to succeed"));
        runs::until_ended(std::slice::from_ref(&earlier), None, env)?;
        if let Some(run) = earlier
            .overviews(env)?
            .iter()
            .find(|run| Overview::exit_status([*run]) != 0)
        {
            bail!(
                "--after: {} has not succeeded, so nothing was started",
                run.title()
            );
        }
    }
    Ok(())
}

pub fn write_id_file(flags: &Flags, id: &str) -> Result<()> {
    flags.path("id-file").map_or(Ok(()), |path| {
        std::fs::write(&path, format!("{id}\n"))
            .with_context(|| format!("--id-file: cannot write {}", path.display()))
    })
}

fn run_one(
    flags: &Flags,
    Job {
        draft, mut state, ..
    }: Job,
    env: Environment,
) -> Result<u8> {
    if flags.has("id-file") {
        let now = jiff::Timestamp::now();
        let Submission { id, .. } = state
            .submission
            .get_or_insert_with(|| Submission::new(rankrun_rundir::new_id(now), now, None));
        write_id_file(flags, id.as_str())?;
    }
    state.is_detached = flags.has("detach");
    match crate::run::run(draft.finish(), state, env, VIEW)? {}
}
