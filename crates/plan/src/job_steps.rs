//! The steps that a job file asks for, in their order.

use rankrun_model::spec::metrics::Golden;
use rankrun_model::spec::{
    Accelerate, Caches, GroupSpec, Launcher, Program, Script, Setup, SetupAction, Template, Uv,
    presets,
};
use rankrun_model::{Stage, State};
use rankrun_text as text;
use std::fmt;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub enum JobStep {
    /// Presets' defaults, `env_file` and the settings.
    ExportSettings,
    MakeCaches(Caches),
    /// The caches' variables and what presets force.
    ExportForced,
    MakeDir(Template),
    Setup(Setup),
    /// Hides the GPUs of a node's other roles.
    ShareGpus,
    CountRanks,
    Clean(Template),
    Sync(Uv, Duration),
    /// Activates the environments that setup did not find. `last_chance` makes that a failure.
    ActivateNew {
        last_chance: bool,
    },
    FindPython,
    /// Forgets what the last attempt's hooks exported.
    BeginAttempt,
    Hook(Script),
    /// A hook whose variables and directory carry on.
    Before(Script),
    Nvshmem,
    Accelerate(Accelerate),
    WarnRenamed,
    /// Before the ranks, on the first node: what would fail the test only after hours.
    PrepareGolden(Golden),
    CheckGolden(Golden),
    Share(Template),
    AllowFailure,
}

/// Whether the job has anything that a torchrun command line cannot say.
pub fn has_job_steps(group: &GroupSpec) -> bool {
    group.behaviour.sets_shell_variables
        || !matches!(group.launcher, Launcher::Torch | Launcher::Mpi)
        || !(group.settings.is_empty() && group.env_files.is_empty() && group.env.is_empty())
        || !(group.presets.is_empty() && group.setup.is_empty())
        || group.caches.is_some()
        || group.container.is_some()
        || group.procs_variable.is_some()
        || group.allow_failure
        || group.golden.is_some()
        || group.dirs != Default::default()
        || group.hooks != Default::default()
}

/// Whether something will run on the first node that could create an environment.
pub fn builds_once(group: &GroupSpec) -> bool {
    !group.hooks.once.is_empty() || syncs(group).next().is_some()
}

fn syncs(group: &GroupSpec) -> impl Iterator<Item = JobStep> {
    group.setup.iter().filter_map(|setup| match &setup.action {
        SetupAction::Uv(uv) if uv.sync.is_some() => Some(JobStep::Sync(uv.clone(), setup.timeout)),
        _ => None,
    })
}

/// Whether the ranks' command cannot be planned without an interpreter.
pub fn needs_python(group: &GroupSpec) -> bool {
    group.command.program != Program::Executable
        || matches!(group.launcher, Launcher::Accelerate(_))
        || group.is_ray_node()
        || group
            .fields()
            .iter()
            .any(|field| field.starts_with("python"))
}

pub fn job_steps(group: &GroupSpec, stage: &Stage) -> Vec<JobStep> {
    let mut steps = Vec::new();
    if !has_job_steps(group) {
        return steps;
    }
    let make_dirs = group.dirs.create.iter().cloned().map(JobStep::MakeDir);
    let hooks = |scripts: &[Script]| {
        scripts
            .iter()
            .cloned()
            .map(JobStep::Hook)
            .collect::<Vec<_>>()
    };
    match stage {
        Stage::Setup => {
            steps.push(JobStep::ExportSettings);
            steps.extend(group.caches.clone().map(JobStep::MakeCaches));
            steps.push(JobStep::ExportForced);
            steps.extend(make_dirs);
            steps.extend(group.setup.iter().cloned().map(JobStep::Setup));
            steps.push(JobStep::ExportForced);
            steps.extend(group.role.is_some().then_some(JobStep::ShareGpus));
            steps.push(JobStep::CountRanks);
        }
        Stage::Once { is_continued } => {
            if !is_continued && !group.dirs.clean.is_empty() {
                steps.extend(group.dirs.clean.iter().cloned().map(JobStep::Clean));
                steps.extend(make_dirs);
            }
            steps.extend(syncs(group));
            if !group.hooks.once.is_empty() {
                steps.push(JobStep::ActivateNew { last_chance: false });
                steps.extend(hooks(&group.hooks.once));
            }
        }
        Stage::ChooseCheckpoint(_) | Stage::ReservePorts(_) => {}
        Stage::Before { .. } => {
            steps.extend([
                JobStep::ActivateNew { last_chance: true },
                JobStep::BeginAttempt,
            ]);
            steps.extend(group.hooks.before.iter().cloned().map(JobStep::Before));
            if !group.hooks.before.is_empty() {
                steps.push(JobStep::CountRanks);
            }
            steps.push(JobStep::FindPython);
            if group.presets.iter().any(|name| name == presets::NVSHMEM) {
                steps.push(JobStep::Nvshmem);
            }
            if let Launcher::Accelerate(accelerate) = &group.launcher {
                steps.push(JobStep::Accelerate(accelerate.clone()));
            }
            steps.push(JobStep::WarnRenamed);
            steps.extend(group.golden.clone().map(JobStep::PrepareGolden));
        }
        Stage::After { outcome } => {
            if outcome.state == State::Failed {
                steps.extend(hooks(&group.hooks.on_failure));
            }
            steps.extend(hooks(&group.hooks.after));
            steps.extend(group.golden.clone().map(JobStep::CheckGolden));
            steps.extend(
                group
                    .dirs
                    .group_writable
                    .iter()
                    .cloned()
                    .map(JobStep::Share),
            );
            steps.extend(group.allow_failure.then_some(JobStep::AllowFailure));
        }
    }
    steps
}

impl JobStep {
    /// Steps that the user did not ask for are not shown.
    pub fn is_housekeeping(&self) -> bool {
        use JobStep::*;
        matches!(
            self,
            ExportSettings
                | ExportForced
                | ShareGpus
                | CountRanks
                | ActivateNew { .. }
                | FindPython
                | BeginAttempt
                | WarnRenamed
                | PrepareGolden(_)
        )
    }
}

impl fmt::Display for JobStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ExportSettings | Self::ExportForced => write!(f, "export variables"),
            Self::MakeCaches(Caches { root, recreate, .. }) => {
                let verb = if *recreate { "recreate" } else { "create" };
                write!(f, "{verb} the caches in {root}")
            }
            Self::MakeDir(path) => write!(f, "create {path}"),
            Self::Setup(setup) => match &setup.action {
                SetupAction::Limit(limit) => {
                    write!(f, "limit {} to {}", limit.resource, limit.value)
                }
                SetupAction::Modules(names) => write!(f, "module load {}", text::shell_line(names)),
                SetupAction::Source(path) => write!(f, "source {path}"),
                SetupAction::Run(script) => write!(f, "run: {}", script.trim()),
                SetupAction::Conda(name) => write!(f, "conda activate {name}"),
                SetupAction::Venv(path) => write!(f, "activate the venv {path}"),
                SetupAction::Uv(uv) if uv.optional => {
                    write!(f, "activate uv's environment, if any")
                }
                SetupAction::Uv(uv) => write!(
                    f,
                    "activate the environment of the uv project {}",
                    uv.project.display()
                ),
                SetupAction::Show(names) => write!(f, "show the paths of {}", names.join(", ")),
            },
            Self::ShareGpus => write!(f, "take the role's GPUs"),
            Self::CountRanks => write!(f, "count the ranks"),
            Self::Clean(path) => write!(f, "empty {path}"),
            Self::Sync(uv, _) => {
                let flags = text::shell_line(uv.sync.as_deref().unwrap_or_default());
                f.write_str(format!("uv sync {flags}").trim_end())
            }
            Self::ActivateNew { .. } => write!(f, "activate the environment"),
            Self::FindPython => write!(f, "find Python"),
            Self::BeginAttempt => write!(f, "begin the attempt"),
            Self::Hook(script) | Self::Before(script) => {
                write!(f, "{}: {}", script.name, script.run.trim())
            }
            Self::Nvshmem => write!(f, "find NVSHMEM and its interface"),
            Self::Accelerate(accelerate) => {
                let config = accelerate
                    .config
                    .as_deref()
                    .unwrap_or("its default config".as_ref())
                    .display();
                write!(f, "ask Accelerate for the variables of {config}")
            }
            Self::WarnRenamed => write!(f, "look for renamed variables"),
            Self::PrepareGolden(_) => write!(f, "read the golden values"),
            Self::CheckGolden(golden) => write!(f, "check the scalars in {}", golden.events),
            Self::Share(path) => write!(f, "make {path} group-writable"),
            Self::AllowFailure => write!(f, "exit 0 even if a rank failed"),
        }
    }
}
