//! Tells a command from a launch, and describes both for `--help` and completions.
//!
//! A launch follows argparse's rules, which clap's are not, so `rankrun_config::torchrun` reads it.

use crate::views::{self, VIEW};
use crate::{commands, load};
use anyhow::{Result, bail};
use clap::{Arg, ArgAction, CommandFactory, Parser, Subcommand, ValueHint};
use rankrun_config::torchrun::{FLAGS, Flags};
use rankrun_model::exit_code;
use rankrun_model::spec::JobDraft;
use rankrun_transport::BUILD;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use rankrun_model::spec::Program;
use rankrun_model::{Attempt, Environment};
use rankrun_output::debug_log;
use rankrun_sys::process;
use rankrun_text as text;
use std::io::Write;

const EXAMPLES: &str = "\
Examples:
  rankrun --nproc-per-node gpu train.py --lr 3e-4     one rank on each GPU of this machine
  rankrun --nnodes all --nproc-per-node 8 train.py    in a Slurm batch script: every node
  rankrun --hosts 'gpu[01-04]' --nproc-per-node 8 train.py    over ssh
  rankrun run job.yaml LR=3e-4                        a job file, with a setting
  rankrun plan --nproc-per-node 2 train.py            show the launch and run nothing
  rankrun logs --rank 3                               rank 3's output in the latest run

Flags may be spelt with _ for -, or cut to a unique prefix. torchrun's also come from PET_* variables.
Exit status: 0 success; a failed rank's code, or 128 + a signal; 2 bad usage; 124 a hang; 125 a failed launch.";

#[derive(Parser)]
#[command(name = "rankrun", about, after_help = EXAMPLES, disable_help_flag = true, disable_help_subcommand = true)]
#[command(override_usage = "rankrun [FLAGS] SCRIPT [ARGS]...\n       rankrun COMMAND [ARGS]...")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job file: here, in the current allocation, or on --hosts
    #[command(
        override_usage = "rankrun run JOB.yaml [KEY=VALUE]... [FLAGS] [-- ARGS]\n       rankrun run RUN_DIRECTORY"
    )]
    Run,
    /// Show the steps and each rank's command and variables, and run nothing
    #[command(
        override_usage = "rankrun plan JOB.yaml [KEY=VALUE]... [FLAGS] [-- ARGS]\n       rankrun plan [FLAGS] SCRIPT [ARGS]..."
    )]
    Plan,
    /// Hand a job file to Slurm; any long option of sbatch may follow it
    #[command(
        override_usage = "rankrun submit JOB.yaml [KEY=VALUE]... [FLAGS] [SBATCH OPTIONS] [-- ARGS]"
    )]
    Submit,
    /// Write a commented job file that fits this machine or cluster
    Init(commands::init::Options),
    /// List the recorded runs
    List(commands::list::Options),
    /// Show a run's state, step, nodes and time left
    Status(commands::status::Options),
    /// Print a run's output
    Logs(commands::logs::Options),
    /// Watch a run's nodes, ranks and loss in the terminal
    Top(commands::top::Options),
    /// Write a run as one HTML page
    Report(commands::report::Options),
    /// Remove the records of old runs
    Prune(commands::prune::Options),
    /// Check this machine, an allocation or hosts, as before a launch
    Doctor(commands::doctor::Options),
    /// Prove this installation by training, with injected faults, here or in the allocation
    Selftest(commands::selftest::Options),
    /// Name the cause of a failure: of a run, in any job's logs, or in flight-recorder dumps
    Why(commands::why::Options),
    /// Show where a running job's ranks are, with equal stacks grouped
    Stacks(commands::request::StacksOptions),
    /// Find the rank or host that holds the others up (a straggler)
    Slow(commands::slow::Options),
    /// Stop a running job
    Stop(commands::request::StopOptions),
    /// Restart the ranks of a running or held job, which does not count against its restarts
    Restart(commands::request::RestartOptions),
    /// Show GPUs, NICs and drives, their distances and their pairing
    Topo(commands::topo::Options),
    /// Extract TensorBoard scalars, or compare them with golden values
    #[command(subcommand)]
    Golden(commands::golden::Command),
    #[command(hide = true)]
    Agent { handed: Option<String> },
    #[command(hide = true)]
    Contain {
        container: String,
        words: Vec<OsString>,
    },
    #[command(hide = true)]
    Shim { run: String, attempt: u32 },
    #[command(hide = true)]
    OwnStep { name: String },
    #[command(hide = true)]
    RunHanded { path: String },
    #[command(hide = true)]
    PrepareNode { folders: Vec<PathBuf> },
}

/// The first release ran a script of such a name, so these commands yield to one.
const LATER_COMMANDS: [&str; 2] = ["selftest", "slow"];

/// Commands that take a launch's flags, which clap only describes.
const LAUNCH_COMMANDS: [&str; 3] = ["run", "plan", "submit"];

fn with_common_flags(command: clap::Command) -> clap::Command {
    let verbose = Arg::new("verbose")
        .long("verbose")
        .action(ArgAction::SetTrue)
        .help("Print a debug log");
    command.arg(verbose).arg(
        Arg::new("help")
            .short('h')
            .long("help")
            .action(ArgAction::Help)
            .help("Print this help"),
    )
}

fn with_launch_flags(command: clap::Command) -> clap::Command {
    let describe = |flag: &rankrun_config::torchrun::Flag| {
        let arg = Arg::new(flag.name)
            .long(flag.name)
            .short(flag.short)
            .help(flag.help)
            .help_heading(flag.heading);
        match flag.value {
            Some(value) => arg.value_name(value),
            None => arg.action(ArgAction::SetTrue),
        }
    };
    let (name, help) = match command.get_name() {
        "run" | "submit" => ("JOB", "The job file, then settings as KEY=VALUE"),
        _ => ("SCRIPT", "The program, then its own arguments"),
    };
    let words = Arg::new(name)
        .num_args(1..)
        .value_hint(ValueHint::FilePath)
        .help(help);
    command.args(FLAGS.iter().map(describe)).arg(words)
}

fn grammar() -> clap::Command {
    fn complete(command: clap::Command) -> clap::Command {
        if LAUNCH_COMMANDS.contains(&command.get_name()) {
            with_launch_flags(command)
        } else {
            with_common_flags(command.mut_subcommands(complete))
        }
    }
    Cli::command().mut_subcommands(complete)
}

fn print_completion(shell: &str) -> Result<()> {
    let mut grammar = with_launch_flags(grammar());
    let mut script = Vec::new();
    match shell.parse::<clap_complete::Shell>() {
        Ok(shell) => clap_complete::generate(shell, &mut grammar, "rankrun", &mut script),
        Err(_) if shell == "tcsh" => {
            let names: Vec<_> = FLAGS.iter().map(|flag| flag.name).collect();
            writeln!(
                script,
                "complete rankrun 'c/--/({})/' 'p/*/f/'",
                names.join(" ")
            )?;
        }
        Err(_) => bail!("--print-completion: {shell:?} is not bash, zsh, tcsh or fish"),
    }
    Ok(views::stdout().write_all(&script)?)
}

/// Serves the flags that print something in the place of a launch.
fn answered(flags: &Flags, command: Option<&str>) -> Result<bool> {
    if flags.has("help") {
        let mut grammar = with_launch_flags(grammar());
        grammar.build();
        let printed = match command.and_then(|name| grammar.find_subcommand_mut(name)) {
            Some(command) => command.print_help(),
            None => grammar.print_help(),
        };
        views::unless_closed(printed, ())?;
    } else if flags.has("version") {
        let version = if flags.has("verbose") {
            BUILD
        } else {
            env!("CARGO_PKG_VERSION")
        };
        writeln!(views::stdout(), "rankrun {version}")?;
    } else if flags.has("print-completion") {
        print_completion(flags.text("print-completion").unwrap_or_default())?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// A slip such as `rankrun staus` would start a run, which `stop` would then take for the latest.
fn refuse_a_mistyped_command(word: &str, job: &JobDraft) -> Result<()> {
    let is_plain = word.bytes().all(|byte| byte.is_ascii_alphabetic());
    if !is_plain || job.group.command.program != Program::Script || text::to_path(word).exists() {
        return Ok(());
    }
    let grammar = Cli::command();
    let shown = grammar.get_subcommands().filter(|each| !each.is_hide_set());
    let names = shown.map(clap::Command::get_name);
    match text::nearest(word, names.chain(["help", "version"])) {
        Some(name @ ("help" | "version")) => {
            bail!("unknown command '{word}'\n  hint: try `rankrun --{name}`")
        }
        Some(name) => bail!("unknown command '{word}'\n  hint: did you mean `rankrun {name}`?"),
        None => Ok(()),
    }
}

/// `--verbose` sets the variable, through which agents and submitted jobs log too.
fn start_debug_log(is_verbose: bool, env: &mut Environment) -> Result<()> {
    if is_verbose
        && env
            .get(debug_log::VARIABLE)
            .is_none_or(|level| level != "trace")
    {
        env.insert(debug_log::VARIABLE.into(), "debug".into());
    }
    Ok(debug_log::start(env, &process::host_name())?)
}

fn launch(command: Option<&str>, words: &[String], mut env: Environment) -> Result<u8> {
    let names_a_job = |flags: Flags| {
        flags
            .command
            .first()
            .is_some_and(|word| load::names_a_job(word))
    };
    let has_file = match command {
        None => false,
        Some("plan") => names_a_job(Flags::parse(words, &env)?),
        Some(_) => true,
    };
    let flags = if has_file {
        Flags::parse_around_file(words, &env, command == Some("submit"))?
    } else {
        Flags::parse(words, &env)?
    };
    if answered(&flags, command)? {
        return Ok(0);
    }
    start_debug_log(flags.has("verbose"), &mut env)?;
    let (job, mut state) = if has_file {
        load::of_file(&flags, &env, command == Some("submit"))?
    } else {
        (load::of_script(&flags, &env)?, Default::default())
    };
    if let (None, [first, ..]) = (command, words) {
        refuse_a_mistyped_command(first, &job)?;
    }
    debug_log::mask(job.finish().masker(&env));
    if job.group.checkpoints.is_none() && job.group.fields().contains(&"checkpoint") {
        rankrun_sys::report(
            "warning: {checkpoint} stays as it is, since the job has no `checkpoints` key",
        );
    }
    for warning in &job.warnings {
        rankrun_sys::report(format_args!("warning: {warning}"));
    }
    state.is_detached = flags.has("detach");
    match command {
        Some("submit") if state.is_detached => bail!(
            "--detach is for jobs on this machine or over ssh; a submitted job needs no terminal"
        ),
        Some("plan") => commands::plan::run(&flags, &job, state, env),
        Some("submit") => commands::submit::run(&flags, job, state, &env),
        _ if flags.has("json") => {
            bail!("--json is for `rankrun plan`; a run leaves its outcome in summary.json")
        }
        _ if flags.has("dry-run") || flags.has("follow") => {
            bail!("--dry-run and --follow are for `rankrun submit`; `rankrun plan` shows a launch")
        }
        _ => match crate::run::run(job.finish(), state, env, VIEW)? {},
    }
}

pub fn main() -> ExitCode {
    debug_log::report_panics(BUILD.into());
    rankrun_sys::panics::abort_unless_contained();
    let words: Vec<String> = std::env::args_os().skip(1).map(text::from_os).collect();
    let error = match run(&words) {
        Ok(code) => return code.into(),
        Err(error) => error,
    };

    rankrun_sys::report(format_args!("error: {error:#}"));
    let is_own = rankrun_sys::is_own_failure(error.as_ref())
        || matches!(
            error.downcast_ref(),
            Some(rankrun_scheduler::Error::Command(_))
        );
    if is_own {
        exit_code::LAUNCH
    } else {
        exit_code::USAGE
    }
    .into()
}

/// Gives the exit status.
fn run(words: &[String]) -> Result<u8> {
    let mut env = process::environment();
    let command = words.first().map(String::as_str).filter(|word| {
        Command::has_subcommand(word)
            && !(LATER_COMMANDS.contains(word) && text::to_path(word).is_file())
    });
    if command.is_none_or(|name| LAUNCH_COMMANDS.contains(&name)) {
        return launch(command, &words[command.iter().len()..], env);
    }
    let matches = grammar().get_matches_from(std::env::args_os());
    let levels = std::iter::successors(Some(&matches), |level| Some(level.subcommand()?.1));
    start_debug_log(
        levels.skip(1).any(|level| level.get_flag("verbose")),
        &mut env,
    )?;
    match <Cli as clap::FromArgMatches>::from_arg_matches(&matches)?.command {
        Command::List(options) => commands::list::run(&options, &env),
        // It only prints, so it can stop once its reader has what it wanted.
        Command::Logs(options) => commands::logs::run(&options, &env)
            .or_else(|error| Ok(views::unless_closed(Err(error.downcast()?), 0)?)),
        Command::Doctor(options) => commands::doctor::run(&options, env),
        Command::Selftest(options) => commands::selftest::run(&options, env),
        Command::Why(options) => commands::why::run(&options, &env),
        Command::Stacks(options) => commands::request::stacks(&options, &env),
        Command::Slow(options) => commands::slow::run(&options, &env),
        Command::Stop(options) => commands::request::stop(&options, &env),
        Command::Restart(options) => commands::request::restart(&options, &env),
        Command::Status(options) => commands::status::run(&options, &env),
        Command::Prune(options) => commands::prune::run(&options, &env),
        Command::Top(options) => commands::top::run(&options, &env),
        Command::Report(options) => commands::report::run(&options, &env),
        Command::Topo(options) => commands::topo::run(options, &env),
        Command::Golden(command) => commands::golden::run(command),
        Command::Init(options) => commands::init::run(&options, &env),
        Command::Agent { handed } => rankrun_agent::run_agent(handed.as_deref()),
        Command::Contain { container, words } => {
            match serde_json::from_str::<rankrun_scheduler::container::Entry>(&container)?
                .enter(&env, &words)? {}
        }
        Command::Shim { run, attempt } => rankrun_agent::mpi::run_shim(&run, Attempt(attempt)),
        Command::OwnStep { name } => {
            let (launch, parent) = rankrun_scheduler::slurm::take_over_in_own_step(&name)?;
            rankrun_coordinator::launch(launch, VIEW, Some(parent))
        }
        Command::RunHanded { path } => match crate::run::run_handed(&path, env, VIEW)? {},
        Command::PrepareNode { folders } => crate::run::prepare_node(&folders, &env).map(|()| 0),
        Command::Run | Command::Plan | Command::Submit => {
            unreachable!("a launch command was read above")
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_grammar_is_consistent() {
        super::with_launch_flags(super::grammar()).debug_assert();
    }
}
