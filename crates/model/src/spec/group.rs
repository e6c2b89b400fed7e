//! A group: the ranks that share one command, one world, one store and one attempt counter.

use crate::secrets::Masker;
use crate::spec::bind::Bind;
use crate::spec::checks::{Checks, Monitor};
use crate::spec::metrics::{Golden, Metrics};
use crate::spec::{
    Argument, Caches, Checkpoints, Container, Dirs, EnvFile, EnvRule, Hooks, Launcher, Logs,
    NodeCount, ProcCount, Rendezvous, Restart, Setting, Setup, SlurmOption, Template, Wrap,
};
use crate::{Environment, Signal, Signature, StoreOwner};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// A group is the unit of restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupSpec {
    /// Unique within the job.
    pub name: String,
    pub command: Command,
    /// These follow the command's words.
    pub arguments: Vec<Argument>,
    /// An absolute path.
    #[serde(with = "rankrun_text::os")]
    pub workdir: PathBuf,
    pub nodes: NodeCount,
    /// `None` takes a host's slots, else [`Behaviour::default_procs`].
    pub procs_per_node: Option<ProcCount>,
    /// Without `procs_per_node`, this variable gives it on each node, after `before`.
    pub procs_variable: Option<String>,
    pub rendezvous: Rendezvous,
    pub network: Network,
    pub launcher: Launcher,
    pub restart: Restart,
    pub checkpoints: Option<Checkpoints>,
    /// A site's own, beside the built-in ones.
    pub signatures: Vec<Signature>,
    /// Python modules that one process imports for all of a node's ranks, or `auto`.
    pub preload: Vec<String>,
    pub stop: Stop,
    pub logs: Logs,
    pub bind: Bind,
    pub checks: Checks,
    pub monitor: Monitor,
    pub metrics: Metrics,
    pub golden: Option<Golden>,
    pub torch: Torch,
    pub settings: Vec<Setting>,
    pub env_files: Vec<EnvFile>,
    pub env: Vec<EnvRule>,
    pub presets: Vec<String>,
    pub setup: Vec<Setup>,
    pub caches: Option<Caches>,
    pub dirs: Dirs,
    pub hooks: Hooks,
    pub allow_failure: bool,
    pub wrap: Option<Wrap>,
    pub container: Option<Container>,
    pub srun: Vec<SlurmOption>,
    pub kubernetes: Option<super::Kubernetes>,
    pub behaviour: Behaviour,
    /// Only in a job with roles.
    pub role: Option<super::Role>,
}

/// What no key or flag says directly. A torchrun command must keep torchrun's behaviour, and a job
/// file gets more help, so the front ends fill these in differently.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Behaviour {
    /// The ranks wait for the preflight checks, rather than starting beside them.
    pub awaits_checks: bool,
    /// The job file, which `clean` must not remove.
    #[serde(with = "rankrun_text::os")]
    pub spared_file: Option<PathBuf>,
    /// A fatal Xid ends the attempt.
    pub stops_on_xid: bool,
    /// A node's fault is not counted as a restart, and an error that repeats is not tried again.
    pub restarts_by_cause: bool,
    /// The first wait between attempts that get no further.
    pub backoff: Duration,
    /// Ranks get a file to touch in `RANKRUN_HEARTBEAT`.
    pub offers_heartbeat: bool,
    /// Python ranks can be asked for their stacks, unless `restart.stacks` says otherwise.
    pub python_stacks: bool,
    /// A node that lacks `network.interface` goes on without it.
    pub interface_is_optional: bool,
    /// Ranks get `PWD` and `PYTHONUNBUFFERED`, as a script would set them.
    pub sets_shell_variables: bool,
    /// The group takes its nodes from an allocation or a platform, even where it names an address.
    pub finds_nodes: bool,
    /// Ranks on a node where nothing else says. `None` is one for each GPU.
    pub default_procs: Option<u32>,
    /// The launcher describes the job as it starts and ends.
    pub is_described: bool,
}

impl GroupSpec {
    /// `env` is what the first node's ranks get.
    pub fn store_owner(&self, env: &Environment) -> StoreOwner {
        if self.launcher.needs_main_port() || self.torch.store == StoreOwner::RankZero {
            StoreOwner::RankZero
        } else {
            StoreOwner::asked_by(env)
        }
    }

    /// This errs towards yes, since it is asked before the setup has run.
    pub fn may_leave_store_to_rank_zero(&self, env: &Environment) -> bool {
        let from_files = self.env_files.iter().flat_map(|file| file.values.keys());
        let mut names = self
            .env
            .iter()
            .map(|rule| &rule.name)
            .chain(self.settings.iter().map(|setting| &setting.name))
            .chain(from_files);
        let runs_scripts =
            !self.setup.is_empty() || !self.hooks.before.is_empty() || !self.hooks.once.is_empty();
        self.store_owner(env) == StoreOwner::RankZero
            || runs_scripts
            || names.any(|name| StoreOwner::depends_on(name))
    }

    /// The placeholders on which the environment that setup leaves depends.
    pub fn setup_fields(&self) -> Vec<&str> {
        let environments = self.setup.iter().filter_map(|setup| match &setup.action {
            crate::spec::SetupAction::Venv(path) => Some(path),
            _ => None,
        });
        (self.settings.iter().map(|setting| &setting.value))
            .chain(self.caches.iter().map(|caches| &caches.root))
            .chain(environments)
            .flat_map(Template::fields)
            .collect()
    }

    /// The placeholders that the ranks' commands, variables and logs use.
    pub fn fields(&self) -> Vec<&str> {
        self.templates().flat_map(Template::fields).collect()
    }

    /// The ranks' commands, variables and logs.
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let logs = &self.logs;
        (self.command.words.iter())
            .chain(
                self.arguments
                    .iter()
                    .chain(&self.restart.arguments)
                    .flat_map(|argument| &argument.0),
            )
            .chain(self.settings.iter().map(|setting| &setting.value))
            .chain(self.env.iter().flat_map(EnvRule::templates))
            .chain(self.wrap.iter().flat_map(|wrap| &wrap.with))
            .chain(self.role.iter().flat_map(super::Role::templates))
            .chain(
                [&logs.prefix, &logs.path, &logs.header]
                    .into_iter()
                    .flatten(),
            )
    }

    /// The group's own variables, whether or not they are secrets.
    fn own_variables(&self) -> impl Iterator<Item = (&String, String)> {
        let files = self.env_files.iter().flat_map(|file| &file.values);
        let settings = self.settings.iter().map(|s| (&s.name, s.value.to_string()));
        let rules = self.env.iter().flat_map(|rule| {
            let fixed = rule
                .templates()
                .filter(|value| value.fields().next().is_none());
            fixed.map(|value| (&rule.name, value.to_string()))
        });
        let files = files.map(|(name, value)| (name, value.clone()));
        files.chain(settings).chain(rules)
    }

    pub fn teach_secrets(&self, masker: &mut Masker) {
        let by_node = self.role.iter().flat_map(|role| {
            role.first_node_arguments
                .iter()
                .chain(&role.other_node_arguments)
        });
        let words = self.command.words.iter().chain(
            self.arguments
                .iter()
                .chain(by_node)
                .flat_map(|argument| &argument.0),
        );
        masker.learn_arguments(&words.map(ToString::to_string).collect::<Vec<_>>());
        let Hooks {
            once,
            before,
            on_failure,
            after,
        } = &self.hooks;
        for script in [once, before, on_failure, after].into_iter().flatten() {
            let words = script
                .run
                .split_whitespace()
                .map(|word| word.replace(['"', '\'', ';'], ""));
            masker.learn_arguments(&words.collect::<Vec<_>>());
        }
        for (name, value) in self.own_variables() {
            masker.learn(name, &value);
        }
        for (name, value) in self
            .kubernetes
            .iter()
            .flat_map(super::Kubernetes::variables)
        {
            masker.learn(name, value);
        }
    }

    /// Knows the secrets of `env` and those that the group brings.
    pub fn masker(&self, env: &Environment) -> Masker {
        let mut masker = Masker::new(env);
        self.teach_secrets(&mut masker);
        masker
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub program: Program,
    /// The script, module or executable, then its arguments.
    pub words: Vec<Template>,
}

/// What the command's first word is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    #[default]
    Executable,
    Script,
    Module,
    /// A script that goes through `runpy.run_path`.
    RunPath,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    /// The main address is this interface's, on the first node.
    pub interface: Option<String>,
    /// Where agents that rankrun starts connect back to it.
    pub coordinator_port: Option<crate::spec::PortRange>,
    /// The store serves any user at these addresses.
    pub store_clients: Vec<ipnet::IpNet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    /// How long to wait for what successful ranks have left at work.
    pub linger: Duration,
    /// From the signal to the kill.
    pub grace: Duration,
    /// Signals that end the job once they are passed on.
    pub signals: Vec<Signal>,
}

impl Stop {
    pub const ALWAYS: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];

    /// Kubernetes by default kills a pod 30 s after SIGTERM, so rankrun's grace must end before that.
    pub fn default_in(env: &Environment) -> Self {
        let mut stop = Self::default();
        if crate::is_in_pod(env) {
            stop.grace = Duration::from_secs(25);
        }
        stop
    }
}

impl Default for Stop {
    fn default() -> Self {
        Self {
            linger: Duration::from_secs(300),
            grace: Duration::from_secs(30),
            signals: Self::ALWAYS.into(),
        }
    }
}

/// Settings that only PyTorch programs notice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Torch {
    pub role: String,
    pub virtual_local_rank: bool,
    /// `--signals-to-handle` as typed, which ranks can read.
    pub signals_to_handle: String,
    pub store: StoreOwner,
}

impl Default for Torch {
    fn default() -> Self {
        Self {
            role: "default".into(),
            virtual_local_rank: false,
            signals_to_handle: "SIGTERM,SIGINT,SIGHUP,SIGQUIT".into(),
            store: StoreOwner::Agent,
        }
    }
}
