//! Gives each flag its meaning in a [`JobDraft`].

use super::{Flags, UsageError};
use crate::hostfile;
use crate::values::{self, count, set};
use rankrun_model::spec::{
    Backend, Command, GroupSpec, JobDraft, NodeCount, Program, Rendezvous, Stop, Template,
};
use rankrun_model::{Environment, LocalRank, Signal, StoreOwner, host_and_port};
use rankrun_text as text;
use rankrun_text::ParseError;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

/// The job that a drop-in command line describes.
pub fn job(flags: &Flags, env: &Environment, cwd: &Path) -> Result<JobDraft, UsageError> {
    let group = GroupSpec {
        command: command(flags)?,
        stop: rankrun_model::spec::Stop::default_in(env),

        ..GroupSpec::default()
    };
    let mut draft = JobDraft {
        group,
        ..JobDraft::default()
    };
    draft.job.workdir = cwd.into();
    draft.job.name = flags.command[0]
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .into();
    if !flags.has("hosts") && !flags.has("hostfile") {
        draft.group.nodes = NodeCount::exactly(1);
    }
    flags.apply(&mut draft, env)?;
    let rendezvous = &mut draft.group.rendezvous;
    let alone = draft.group.nodes == NodeCount::exactly(1) && rendezvous.port.is_none();
    if flags.has("standalone")
        || alone && flags.text("rdzv-endpoint").is_none() && rendezvous.backend == Backend::Static
    {
        rendezvous.id = None;
    } else if draft.group.nodes != NodeCount::All && draft.job.hosts.is_empty() {
        rendezvous.id.get_or_insert("none".into());
    }
    Ok(draft)
}

fn at(place: &str) -> impl Fn(ParseError) -> ParseError {
    move |why| why.at(place)
}

fn one_of<'a>(
    choices: &'a [&str],
    otherwise: &'a str,
) -> impl Fn(&str) -> Result<String, ParseError> + 'a {
    move |text| {
        if choices.contains(&text) {
            Ok(text.into())
        } else {
            Err(ParseError::Unsupported(format!(
                "{text:?} {otherwise}; use {}",
                choices.join(" or ")
            )))
        }
    }
}

const NEEDS_PLUGIN: &str = "needs a Python plug-in, which rankrun cannot load";

fn command(flags: &Flags) -> Result<Command, UsageError> {
    let Some((script, arguments)) = flags.command.split_first() else {
        return Err(UsageError::NoScript);
    };
    let program = match (
        flags.has("run-path"),
        flags.has("no-python"),
        flags.has("module"),
    ) {
        (true, _, _) => Program::RunPath,
        (_, true, true) => {
            return Err(UsageError::Conflict("no-python", "module"));
        }
        (_, true, _) => Program::Executable,
        (_, _, true) => Program::Module,
        _ => Program::Script,
    };
    match program {
        Program::RunPath => flags.read(
            "start-method",
            one_of(&["spawn"], "cannot be honoured with --run-path"),
        )?,
        _ => flags.read(
            "start-method",
            one_of(&["spawn", "fork", "forkserver"], "is not a method"),
        )?,
    };
    let fill = |word: &String| Template::from_macros(word, &[("local_rank", "local_rank")]);
    let first = if program == Program::Executable {
        Template::text(script)
    } else {
        fill(script)
    };
    let separator = usize::from(arguments.first().is_some_and(|word| word == "--"));
    let words = std::iter::once(first)
        .chain(arguments[separator..].iter().map(fill))
        .collect();
    Ok(Command { program, words })
}

impl Flags {
    /// Lays the flags, and the variables that torchrun reads, over `job`.
    pub fn apply(&self, draft: &mut JobDraft, env: &Environment) -> Result<(), UsageError> {
        if self.text("launcher") == Some("ray") {
            return Err(
                ParseError::Unsupported("write `launcher: ray` in a job file".into())
                    .at("--launcher")
                    .into(),
            );
        }
        self.apply_hosts(draft)?;
        self.apply_to_group(draft, env)
    }

    fn apply_to_group(&self, draft: &mut JobDraft, env: &Environment) -> Result<(), UsageError> {
        let variable = |name: &str| env.get(name).filter(|value| !value.is_empty());
        if variable("TORCHELASTIC_ENABLE_FILE_TIMER").is_some_and(|value| value == "1") {
            let why = "rankrun does not serve torchrun's file timer; unset it";
            return Err(ParseError::Unsupported(why.into())
                .at("TORCHELASTIC_ENABLE_FILE_TIMER")
                .into());
        }
        draft.group.torch.store = StoreOwner::asked_by(env);
        if let Some(grace) = variable("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") {
            draft.group.stop.grace =
                text::parse_duration(grace).map_err(at("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"))?;
        }
        if let (Some(timeout), None) = (variable("RANKRUN_LEASE"), draft.group.restart.node_timeout)
        {
            draft.group.restart.node_timeout =
                Some(text::parse_duration(timeout).map_err(at("RANKRUN_LEASE"))?);
        }
        let prefix = variable("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").map(String::as_str);
        set(
            &mut draft.group.logs.tee_prefix,
            self.text("log-line-prefix-template")
                .or(prefix)
                .map(prefix_template),
        );
        if let (Some(url), None) = (variable("RANKRUN_WEBHOOK"), &draft.job.webhook) {
            draft.job.webhook = Some(values::webhook_url(url).map_err(at("RANKRUN_WEBHOOK"))?);
        }
        if let (Some(ports), None) = (
            variable("RANKRUN_COORDINATOR_PORT"),
            draft.group.network.coordinator_port,
        ) {
            draft.group.network.coordinator_port =
                Some(ports.parse().map_err(at("RANKRUN_COORDINATOR_PORT"))?);
        }
        draft.group.signatures = crate::file::site_signatures(env)
            .map_err(|problems| UsageError::Signatures(problems.to_string()))?;
        self.apply_ranks(draft)?;
        self.apply_nodes(draft)?;
        self.apply_supervision(draft)?;
        self.apply_output(draft)
    }

    /// As [`Self::apply`] for a job file, whose paths start elsewhere than the flags' do.
    pub fn apply_to_file(
        &self,
        draft: &mut JobDraft,
        env: &Environment,
        cwd: &Path,
    ) -> Result<(), UsageError> {
        if let Some(flag) = ["module", "no-python", "run-path"]
            .iter()
            .find(|flag| self.has(flag))
        {
            return Err(UsageError::OnlyForScripts(flag));
        }
        self.refuse_for_roles(draft)?;
        self.keeping_file_keys(draft, cwd, env, Self::apply)?;
        for at in 0..draft.roles.len() {
            std::mem::swap(&mut draft.group, &mut draft.roles[at]);
            self.keeping_file_keys(draft, cwd, env, Self::apply_to_group)?;
            std::mem::swap(&mut draft.group, &mut draft.roles[at]);
        }
        Ok(())
    }

    /// These describe one program, or say where its nodes meet.
    fn refuse_for_roles(&self, draft: &JobDraft) -> Result<(), UsageError> {
        const OF_ONE: [&str; 2] = ["nnodes", "nproc-per-node"];
        const OF_NONE: [&str; 7] = [
            "launcher",
            "standalone",
            "node-rank",
            "master-addr",
            "master-port",
            "rdzv-endpoint",
            "rdzv-backend",
        ];
        let names_nodes = self
            .for_sbatch
            .iter()
            .any(|option| option.name == "nodes")
            .then_some("nodes");
        let of_one = OF_ONE
            .into_iter()
            .find(|flag| self.has(flag))
            .or(names_nodes)
            .filter(|_| draft.roles.len() > 1);
        match of_one.or(OF_NONE.into_iter().find(|flag| self.has(flag) && !draft.roles.is_empty())) {
        Some(flag) => Err(ParseError::Unsupported("a job with roles cannot take this flag; change one role, as in --set roles.NAME.nodes=2".into()).at(format!("--{flag}")).into()),
        None => Ok(()),
    }
    }

    /// Keeps what the file says beyond the flags' reach.
    fn keeping_file_keys(
        &self,
        draft: &mut JobDraft,
        cwd: &Path,
        env: &Environment,
        apply: fn(&Self, &mut JobDraft, &Environment) -> Result<(), UsageError>,
    ) -> Result<(), UsageError> {
        let (launcher, grace, hang_timeout) = (
            draft.group.launcher.clone(),
            draft.group.stop.grace,
            draft.group.restart.hang_timeout,
        );
        apply(self, draft, env)?;
        if draft.group.launcher.name() == launcher.name() {
            draft.group.launcher = launcher;
        }
        if draft.group.wrap.is_some() && !self.has("shutdown-timeout") {
            draft.group.stop.grace = draft.group.stop.grace.max(grace);
        }
        if draft.group.is_service() {
            draft.group.restart.hang_timeout = hang_timeout;
        }
        for path in draft
            .job
            .run_dir
            .iter_mut()
            .chain(&mut draft.group.logs.dir)
        {
            *path = rankrun_model::spec::paths::absolute(path, cwd, env);
        }
        Ok(())
    }

    fn apply_ranks(&self, draft: &mut JobDraft) -> Result<(), UsageError> {
        if self.has("nproc-per-node") {
            draft.procs_place = Some("--nproc-per-node".into());
        }
        set(
            &mut draft.group.procs_per_node,
            self.read("nproc-per-node", rankrun_model::spec::ProcCount::from_str)?,
        );
        set(
            &mut draft.group.launcher,
            self.read("launcher", rankrun_model::spec::Launcher::from_str)?,
        );
        set(&mut draft.group.torch.role, self.text("role"));
        draft.group.torch.virtual_local_rank |= self.has("virtual-local-rank");
        let bind = &mut draft.group.bind;
        set(
            &mut bind.cpu,
            self.read(
                "numa-binding",
                rankrun_model::spec::bind::CpuBinding::from_str,
            )?,
        );
        set(
            &mut bind.machine.sysroot,
            self.path("sysroot")
                .map(rankrun_model::spec::bind::Machine::locate),
        );
        set(
            &mut bind.machine.topo_file,
            self.path("topo-file")
                .map(rankrun_model::spec::bind::Machine::locate),
        );
        set(
            &mut bind.machine.host_facts,
            self.path("host-facts")
                .map(rankrun_model::spec::bind::Machine::locate),
        );
        Ok(())
    }

    fn apply_hosts(&self, draft: &mut JobDraft) -> Result<(), UsageError> {
        if self.has("hosts") && self.has("hostfile") {
            return Err(UsageError::Conflict("hosts", "hostfile"));
        }
        set(
            &mut draft.job.hosts,
            self.read("hosts", hostfile::from_list)?,
        );
        set(&mut draft.job.hosts, self.read("hostfile", read_hostfile)?);
        Ok(())
    }

    fn apply_nodes(&self, draft: &mut JobDraft) -> Result<(), UsageError> {
        set(
            &mut draft.group.nodes,
            self.read("nnodes", NodeCount::from_str)?,
        );
        set(
            &mut draft.group.network.interface,
            self.text("interface").map(String::from),
        );
        let rendezvous = &mut draft.group.rendezvous;
        set(
            &mut rendezvous.local_address,
            self.read_filled("local-addr", rankrun_model::Address::from_str)?,
        );
        let node_timeout = self.read("rdzv-conf", |conf| apply_conf(rendezvous, conf))?;
        set(
            &mut draft.group.restart.node_timeout,
            node_timeout.flatten(),
        );
        if self.has("standalone") {
            if matches!(draft.group.nodes, NodeCount::Between { min: 2.., .. })
                || draft.job.hosts.len() > 1
            {
                return Err(UsageError::StandaloneOnSeveralNodes);
            }
            draft.group.nodes = NodeCount::exactly(1);
            (rendezvous.address, rendezvous.port, rendezvous.node_rank) = (None, None, None);
            return Ok(());
        }
        set(&mut rendezvous.id, self.text("rdzv-id").map(String::from));
        if let Some(name) = self.read("rdzv-backend", one_of(&["static", "c10d"], NEEDS_PLUGIN))? {
            rendezvous.backend = if name == "c10d" {
                Backend::C10d
            } else {
                Backend::Static
            };
        }
        let node_rank = self.read("node-rank", count)?;
        let port = self.read("master-port", Rendezvous::parse_port)?;
        let address = self.read_filled("master-addr", rankrun_model::Address::from_str)?;
        if rendezvous.backend == Backend::Static {
            set(&mut rendezvous.node_rank, node_rank);
            set(&mut rendezvous.port, port);
            set(&mut rendezvous.address, address);
        }
        if let Some((address, port)) = self.read_filled("rdzv-endpoint", host_and_port)? {
            rendezvous.address = Some(address);
            set(&mut rendezvous.port, port);
        }
        rendezvous.port = rendezvous.port.filter(|port| *port != 0);
        Ok(())
    }

    fn apply_supervision(&self, draft: &mut JobDraft) -> Result<(), UsageError> {
        set(
            &mut draft.group.restart.max,
            self.read("max-restarts", count)?,
        );
        set(
            &mut draft.group.stop.grace,
            self.read("shutdown-timeout", text::parse_duration)?,
        );
        set(
            &mut draft.group.restart.hang_timeout,
            self.read("hang-timeout", values::positive_duration)?,
        );
        set(
            &mut draft.group.restart.hold,
            self.read("hold", rankrun_text::parse_duration)?,
        );
        set(
            &mut draft.group.restart.spares,
            self.read("spares", count)?
                .map(|spares| spares.min(NodeCount::MOST)),
        );
        set(
            &mut draft.group.preload,
            self.read("preload", values::module_list)?,
        );
        self.read("monitor-interval", text::parse_duration)?;
        self.read("exit-barrier-timeout", text::parse_duration)?;
        set(
            &mut draft.group.stop.signals,
            self.read_filled("signals-to-handle", ending_signals)?,
        );
        set(
            &mut draft.group.torch.signals_to_handle,
            self.text("signals-to-handle"),
        );
        Ok(())
    }

    fn apply_output(&self, draft: &mut JobDraft) -> Result<(), UsageError> {
        set(&mut draft.job.run_dir, self.path("run-dir"));
        let logs = &mut draft.group.logs;
        set(&mut logs.dir, self.path("log-dir"));
        set(
            &mut logs.redirects,
            self.read("redirects", rankrun_model::spec::StreamMap::from_str)?,
        );
        set(
            &mut logs.tee,
            self.read("tee", rankrun_model::spec::StreamMap::from_str)?,
        );
        let ranks = |list: &str| {
            list.split(',')
                .map(|rank| count(rank).map(LocalRank))
                .collect()
        };
        set(
            &mut logs.local_ranks,
            self.read_filled::<Vec<_>>("local-ranks-filter", ranks)?,
        );
        set(
            &mut logs.stdout_filters,
            self.read("duplicate-stdout-filters", needles)?,
        );
        set(
            &mut logs.stderr_filters,
            self.read("duplicate-stderr-filters", needles)?,
        );
        self.read("logs-specs", one_of(&["default"], NEEDS_PLUGIN))?;
        let handlers = one_of(&["null", "console", "dynamic_rendezvous"], NEEDS_PLUGIN);
        set(
            &mut logs.print_events,
            self.read("event-log-handler", handlers)?
                .map(|name| name == "console"),
        );
        Ok(())
    }
}

fn read_hostfile(path: &str) -> Result<Vec<rankrun_model::spec::Host>, ParseError> {
    const LARGEST: u64 = 16 << 20;
    let text = rankrun_sys::files::read_text(&text::to_path(path), LARGEST)
        .map_err(|error| ParseError::Unsupported(format!("cannot read {path}: {error}")))?;
    hostfile::parse(&text).map_err(|why| why.at(path))
}

fn prefix_template(text: &str) -> Template {
    let fields = [
        ("role_name", "role"),
        ("local_rank", "local_rank"),
        ("rank", "rank"),
        ("hostname", "host"),
    ];
    Template::from_macros(text, &fields)
}

/// A comma separates, and two of them stand for one.
fn needles(list: &str) -> Result<Vec<String>, ParseError> {
    Ok(list
        .replace(",,", "\0")
        .split(',')
        .map(|needle| needle.replace('\0', ","))
        .collect())
}

/// Left to their default, the usual four would kill the launcher, so they always end the job.
fn ending_signals(list: &str) -> Result<Vec<Signal>, ParseError> {
    const POSSIBLE: [Signal; 7] = [
        Signal::USR1,
        Signal::USR2,
        Signal::ALRM,
        Signal::XCPU,
        Signal::PWR,
        Signal::URG,
        Signal::TSTP,
    ];
    let mut signals = Stop::ALWAYS.to_vec();
    for name in list.split(',') {
        match name.parse()? {
            signal if signals.contains(&signal) => {}
            signal if POSSIBLE.contains(&signal) => signals.push(signal),
            signal => {
                return Err(ParseError::Unsupported(format!(
                    "{signal} cannot be used to end a job"
                )));
            }
        }
    }
    Ok(signals)
}

/// Gives the node timeout that the keep-alive options amount to.
fn apply_conf(rendezvous: &mut Rendezvous, conf: &str) -> Result<Option<Duration>, ParseError> {
    let (mut interval, mut attempts, mut join) = (None, None, None);
    for entry in conf.split(',').filter(|entry| !entry.trim().is_empty()) {
        let (key, value) = entry
            .split_once('=')
            .ok_or(ParseError::invalid(entry, "KEY=VALUE"))?;
        let (key, value) = (key.trim(), value.trim());
        let seconds = || text::parse_duration(value).map_err(|why| why.at(key));
        match (key, value.to_ascii_lowercase().as_str()) {
            ("timeout", _) => rendezvous.join_timeout = seconds()?,
            ("join_timeout", _) => join = Some(seconds()?),
            ("last_call_timeout", _) => rendezvous.last_call = seconds()?,
            ("keep_alive_interval", _) => interval = Some(seconds()?),
            ("keep_alive_max_attempt", _) => attempts = Some(count(value)?),
            ("is_host", "1" | "true" | "t" | "yes" | "y") => rendezvous.is_host = Some(true),
            ("is_host", "0" | "false" | "f" | "no" | "n") => rendezvous.is_host = Some(false),
            // These bound steps of torchrun's protocol that take no time in ours.
            (
                "read_timeout" | "close_timeout" | "heartbeat_timeout" | "cas_backoff_max_seconds",
                _,
            ) => {
                seconds()?;
            }
            ("store_type", "tcp") | ("use_libuv", _) => {}
            _ => {
                return Err(ParseError::Unsupported(format!(
                    "{entry:?} cannot be honoured; the keys are join_timeout, timeout, last_call_timeout, \
                     keep_alive_interval, keep_alive_max_attempt, is_host and store_type=tcp"
                )));
            }
        }
    }
    set(&mut rendezvous.join_timeout, join);
    let timeout = interval.unwrap_or(Duration::from_secs(5)) * attempts.unwrap_or(3).min(1000);
    Ok((interval.is_some() || attempts.is_some()).then_some(timeout))
}
