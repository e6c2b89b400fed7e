//! Tells a command from a launch, and describes both for `--help` and completions.
//!
//! A launch follows argparse's rules, which clap's are not, so `rankrun_config::torchrun` reads it.

use crate::commands;
use crate::launch::{Action, CommandLine};
use crate::views::{self, VIEW};
use anyhow::{Result, bail};
use clap::{Arg, ArgAction, CommandFactory, Parser, Subcommand, ValueHint};
use rankrun_config::torchrun::{FLAGS, Flags};
use rankrun_model::exit_code;

use rankrun_transport::BUILD;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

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
        override_usage = "rankrun run JOB.yaml [KEY=VALUE]... [FLAGS] [-- ARGS]\n       rankrun run RUN [KEY=VALUE]..."
    )]
    Run,
    /// Show the steps and each rank's command and variables, and run nothing
    #[command(
        override_usage = "rankrun plan JOB.yaml [KEY=VALUE]... [FLAGS] [-- ARGS]\n       rankrun plan [FLAGS] SCRIPT [ARGS]..."
    )]
    Plan,
    /// Find the usual mistakes in a job file, and exit with 2 if there are any
    #[command(override_usage = "rankrun check JOB.yaml [KEY=VALUE]... [FLAGS]")]
    Check,
    /// Hand a job to Slurm or Kubernetes; any long option of sbatch may be among its flags
    #[command(
        override_usage = "rankrun submit JOB.yaml|RUN [KEY=VALUE]... [FLAGS] [SBATCH OPTIONS] [-- ARGS]\n       rankrun submit [FLAGS] [SBATCH OPTIONS] SCRIPT.py [ARGS]..."
    )]
    Submit,
    /// Write a commented job file that fits this machine or cluster, or draft one from a batch script
    Init(commands::init::Options),
    /// List the recorded runs
    List(commands::list::Options),
    /// Show a run's state, step, nodes and time left
    Status(commands::status::Options),
    /// Print a run's output
    Logs(commands::logs::Options),
    /// Watch a run's nodes, ranks and loss in the terminal
    Top(commands::top::Options),
    /// Wait for runs to end, and exit with their status
    Wait(commands::wait::Options),
    /// Show runs side by side: their settings, outcome and loss
    Compare(commands::compare::Options),
    /// Write a run, or a comparison of several, as one HTML page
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
    /// Run a command or a shell beside a rank, with its environment
    Exec(commands::exec::ExecOptions),
    /// Debug a rank that waits at breakpoint()
    Attach(commands::exec::AttachOptions),
    /// Stop a running job or sweep, or cancel a pending one
    Stop(commands::stop::Options),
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
    VisitRank { visit: String },
    #[command(hide = true)]
    RunHanded { path: String },
    #[command(hide = true)]
    PrepareNode { folders: Vec<PathBuf> },
    #[command(hide = true, subcommand)]
    InPod(commands::in_pod::Command),
}

/// The first release ran a script of such a name, so these commands yield to one.
const LATER_COMMANDS: [&str; 7] = [
    "attach", "check", "compare", "exec", "selftest", "slow", "wait",
];

/// Commands that take a launch's flags, which clap only describes.
const LAUNCH_COMMANDS: [(&str, Action); 4] = [
    ("run", Action::Run),
    ("plan", Action::Plan),
    ("check", Action::Check),
    ("submit", Action::Submit),
];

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

/// The flags that a launch command's help shows, in that order. `rankrun --help` has the others.
fn own_flags(command: &str) -> Option<&'static [&'static str]> {
    Some(match command {
        "run" => &[
            "set", "hosts", "hostfile", "detach", "hold", "sweep", "rerun", "after", "run-dir",
            "id-file", "help",
        ],
        "plan" => &[
            "json",
            "set",
            "nnodes",
            "nproc-per-node",
            "host-facts",
            "sweep",
            "scheduler",
            "help",
        ],
        "check" => &["json", "set", "sweep", "scheduler", "help"],
        "submit" => &[
            "follow",
            "dry-run",
            "json",
            "scheduler",
            "set",
            "after",
            "sweep",
            "sweep-limit",
            "rerun",
            "hold",
            "id-file",
            "help",
        ],
        _ => return None,
    })
}

fn with_launch_flags(mut command: clap::Command) -> clap::Command {
    let own = own_flags(command.get_name());
    if own.is_some() {
        command = command
            .after_help("The flags of `rankrun --help` apply too, and override the job file.");
    }
    let describe = |flag: &rankrun_config::torchrun::Flag| {
        let arg = Arg::new(flag.name)
            .long(flag.name)
            .short(flag.short)
            .help(flag.help);
        let arg = match own.map(|own| own.iter().position(|name| *name == flag.name)) {
            None => arg.help_heading(flag.heading),
            Some(Some(position)) => arg.display_order(position),
            // Completions still offer it.
            Some(None) => arg.hide_short_help(true),
        };
        match flag.value {
            Some(value) => arg.value_name(value),
            None => arg.action(ArgAction::SetTrue),
        }
    };
    let (name, help) = match command.get_name() {
        "run" | "check" | "submit" => ("JOB", "The job file, then settings as KEY=VALUE"),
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
        with_common_flags(command.mut_subcommands(complete))
    }
    Cli::command().mut_subcommands(|command| {
        if is_launch_command(command.get_name()) {
            with_launch_flags(command)
        } else {
            complete(command)
        }
    })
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
    let action = LAUNCH_COMMANDS
        .iter()
        .find(|(name, _)| Some(*name) == command)
        .map_or(Action::Script, |(_, action)| *action);
    let line = CommandLine::parse(action, words, &env)?;
    if answered(&line.flags, command)? {
        return Ok(0);
    }
    start_debug_log(line.flags.has("verbose"), &mut env)?;
    line.carry_out(env, &|word| {
        let grammar = Cli::command();
        let shown = grammar
            .get_subcommands()
            .filter(|each| !each.is_hide_set())
            .map(clap::Command::get_name);
        text::nearest(word, shown.chain(["help", "version"])).map(String::from)
    })
}

fn is_launch_command(name: &str) -> bool {
    LAUNCH_COMMANDS.iter().any(|(known, _)| *known == name)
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
    if command.is_none_or(is_launch_command) {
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
        Command::Stop(options) => commands::stop::run(&options, &env),
        Command::Wait(options) => commands::wait::run(&options, &env),
        Command::Compare(options) => commands::compare::run(&options, &env),
        Command::Exec(options) => commands::exec::exec(options, &env),
        Command::Attach(options) => commands::exec::attach(&options, &env),
        Command::VisitRank { visit } => Ok(rankrun_agent::visit::carry_out(&visit, &env)?),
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
        Command::InPod(command) => commands::in_pod::run(command, env),
        Command::RunHanded { path } => match crate::run::run_handed(&path, env, VIEW)? {},
        Command::PrepareNode { folders } => crate::run::prepare_node(&folders, &env).map(|()| 0),
        Command::Run | Command::Plan | Command::Check | Command::Submit => {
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
