//! `rankrun agent`: an agent in a process of its own, and what it reads from stdin.

use crate::context::Config;
use crate::remote::{Remote, interrupted};
use crate::terminals::Terminals;
use rankrun_control::wire::Join;
use rankrun_model::spec::GroupSpec;
use rankrun_model::{Environment, ExitStatus, GroupId, RunState, exit_code};
use rankrun_output::debug_log;
use rankrun_plan::{JobSize, RankRequest, StoreEndpoint};
use rankrun_scheduler::container::Entry;
use rankrun_scheduler::{AgentSetup, GroupLaunch, Launch};
use rankrun_sys::process::{self, SignalEvents, Worker};
use rankrun_transport::connect::connect;
use rankrun_transport::{BUILD, Secret};
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;

const LARGEST_BOOTSTRAP: u64 = 64 << 20;

/// It holds the job's secret, so it travels on stdin and never on a command line.
#[derive(Clone, Serialize, Deserialize)]
pub struct AgentBootstrap {
    version: String,
    id: GroupId,
    group: GroupSpec,
    state: RunState,
    has_deadline: bool,
    has_ray: bool,
    /// For each of the group's nodes.
    gpu_claims: Vec<rankrun_plan::roles::gpus::GpuClaims>,
    secret: Secret,
    coordinator: Vec<SocketAddr>,
    size: JobSize,
    endpoint: StoreEndpoint,
    in_agent_step: bool,
    #[serde(with = "rankrun_text::os")]
    python: Option<PathBuf>,
    terminals: Terminals,
    setup: AgentSetup,
}

/// The addresses of this host, those of the named interface first.
fn own_addresses(preferred: Option<&str>) -> Vec<IpAddr> {
    let mut interfaces = rankrun_sys::network::interfaces();
    interfaces.retain(|interface| !interface.address.is_loopback());
    interfaces.sort_by_key(|interface| {
        (
            Some(interface.name.as_str()) != preferred,
            interface.address.is_ipv6(),
        )
    });
    interfaces
        .iter()
        .map(|interface| interface.address)
        .chain([Ipv4Addr::LOCALHOST.into()])
        .collect()
}

impl Config {
    /// For the agent in the launcher's own process.
    pub fn hosted(
        launch: &Launch,
        group: GroupLaunch,
        claim: RankRequest,
        job_key: &str,
        secret: &Secret,
    ) -> Self {
        let bootstrap = AgentBootstrap {
            secret: secret.clone(),
            ..AgentBootstrap::without_coordinator(launch, group)
        };
        let mut config = bootstrap.into_config(launch.env.clone(), claim);
        (config.join.local_address, config.join.job_key) =
            (group.spec.rendezvous.local_address.clone(), job_key.into());
        Self {
            shares_stdin: true,
            ..config
        }
    }
}

impl AgentBootstrap {
    fn without_coordinator(launch: &Launch, GroupLaunch { id, spec, mode }: GroupLaunch) -> Self {
        Self {
            version: BUILD.into(),
            id,
            group: spec.clone(),
            state: launch.state.clone(),
            has_deadline: launch.job.deadline.is_some(),
            has_ray: launch.job.groups.iter().any(GroupSpec::is_ray_node),
            gpu_claims: launch
                .gpu_claims
                .get(id.0 as usize)
                .cloned()
                .unwrap_or_default(),
            secret: Secret::default(),
            coordinator: Vec::new(),
            size: mode.size(),
            endpoint: mode.store_endpoint(spec),
            in_agent_step: mode.has_agent_step(),
            python: None,
            terminals: Terminals::of_this_process(),
            setup: AgentSetup::default(),
        }
    }

    /// `port` is the one on which this process waits for the agents.
    pub fn new(launch: &Launch, group: GroupLaunch, secret: Secret, port: u16) -> Self {
        let needs_python = rankrun_plan::needs_python(group.spec) && group.spec.container.is_none();
        let addresses = match group.mode.nodes() {
            [] => vec![Ipv4Addr::LOCALHOST.into()],
            _ => own_addresses(group.spec.network.interface.as_deref()),
        };
        Self {
            coordinator: addresses.into_iter().map(|ip| (ip, port).into()).collect(),
            python: needs_python
                .then(|| crate::steps::python::find(&launch.env, None))
                .flatten(),
            secret,
            ..Self::without_coordinator(launch, group)
        }
    }

    pub fn to_line(&self, setup: AgentSetup) -> Vec<u8> {
        let mut line = serde_json::to_vec(&Self {
            setup,
            ..self.clone()
        })
        .unwrap_or_default();
        line.push(b'\n');
        line
    }

    fn into_config(self, mut env: Environment, claim: RankRequest) -> Config {
        if self.has_ray {
            crate::ray::authenticate(&mut env, &self.secret);
        }
        let join = Join {
            agent: rankrun_model::AgentId(
                rankrun_sys::random_number().unwrap_or_else(|_| fastrand::u64(..)),
            ),
            rejoins: false,
            group: self.id,
            host: process::host_name(),
            pid: std::process::id(),
            binary: std::env::current_exe().unwrap_or("rankrun".into()),
            claim,
            local_address: None,
            size: self.size,
            job_key: String::new(),
            link_address: None,
            continuation: None,
        };
        Config {
            coordinator_decides_term: self.has_deadline || self.group.role.is_some(),
            gpu_claims: join
                .claim
                .position()
                .and_then(|at| self.gpu_claims.get(at as usize).cloned()),
            group: self.group,
            state: self.state,
            join,

            step_name: self.setup.step_name(&env),
            env,
            slots: self.setup.slots,
            alone: self.size == JobSize::exactly(1),
            python: self.python,
            in_agent_step: self.in_agent_step,
            shares_stdin: false,
            terminals: self.terminals,
            shipping: None,
        }
    }

    fn read(handed: Option<&str>) -> io::Result<Self> {
        if let Some(path) = handed {
            return Ok(serde_json::from_str(&process::inherited::take_over(path)?)?);
        }
        let mut line = Vec::new();
        io::stdin()
            .lock()
            .take(LARGEST_BOOTSTRAP)
            .read_until(b'\n', &mut line)?;
        let json: serde_json::Value = serde_json::from_slice(&line).map_err(|_| {
            io::Error::other("this command is for rankrun itself, which sends it a job")
        })?;
        if json["version"] != BUILD {
            let theirs = &json["version"];
            return Err(io::Error::other(format!(
                "a version mismatch: the launcher runs rankrun {theirs} and this node \"{BUILD}\""
            )));
        }
        Ok(serde_json::from_value(json)?)
    }

    /// Starts this agent again inside the group's container, if it has one to enter.
    fn enter_container(mut self) -> io::Result<Self> {
        let Some(entry) = Entry::take(&self.group, &mut self.state) else {
            return Ok(self);
        };
        // Apptainer decides which variables get in: the image's PATH must stand.
        let mut env = process::environment();
        env.append(&mut self.setup.env);
        let Err(error) = entry.enter_with(&env, "agent", &self.to_line(self.setup.clone()));
        Err(io::Error::other(rankrun_text::with_causes(&error)))
    }

    async fn run(self, worker: Rc<Worker>, mut signals: SignalEvents) -> io::Result<u8> {
        let mut env = self.setup.env_defaults.clone();
        env.extend(
            process::environment()
                .into_iter()
                .chain(self.setup.env.clone()),
        );
        let position = self.setup.find_position(&env).map_err(io::Error::other)?;
        debug_log::start(&env, &process::host_name()).map_err(io::Error::other)?;
        debug_log::mask(self.group.masker(&env));
        tracing::debug!(position, "rankrun {BUILD} starts an agent");
        let connection = tokio::select! {
            connection = connect(&self.coordinator, &self.secret) => connection,
            summary = interrupted(&mut signals) => return Ok(summary.exit_code),
        };
        let connection = connection.map_err(|why| {
            let port = self.coordinator.first().map_or(0, SocketAddr::port);
            io::Error::other(format!(
                "cannot connect back to the launcher on port {port}: {why}\n  hint: if a firewall is in the way, \
                 name an open port in network.coordinator_port or RANKRUN_COORDINATOR_PORT"
            ))
        })?;
        let remote = Remote {
            endpoint: self.endpoint.clone(),
            secret: self.secret.clone(),
            coordinator_name: None,
            shows_ranks: false,

            config: self.into_config(env, RankRequest::NodeRank(position)),
        };
        let (exit, hub) = remote.run(connection, worker, &mut signals).await?;
        // The launcher reports the job's outcome; a failing task would only add the tool's noise.
        let Some(cause) = exit.summary.cause.filter(|_| !exit.was_told) else {
            hub.flush().await;
            return Ok(0);
        };
        hub.say(&format!("error: {}", cause.what));
        hub.flush().await;
        Ok(exit.summary.exit_code)
    }
}

/// Reports a worker that was killed, and gives what was said.
pub fn report_killed_worker(status: ExitStatus) -> String {
    let what = format!(
        "rankrun's own process on {} {status}; all that it had started is ended",
        process::host_name()
    );
    rankrun_sys::report(format_args!("error: {what}"));
    what
}

/// Runs the agent and exits. Call it before any thread exists.
pub fn run_agent(handed: Option<&str>) -> ! {
    let fail = |error: io::Error| {
        rankrun_sys::report(format_args!("error: {}: {error}", process::host_name()));
        exit_code::LAUNCH
    };
    let bootstrap = AgentBootstrap::read(handed).and_then(AgentBootstrap::enter_container);
    let bootstrap = bootstrap.unwrap_or_else(|error| std::process::exit(fail(error).into()));
    let on_worker_killed = |_: &str, status| {
        report_killed_worker(status);
        exit_code::LAUNCH
    };
    let ending = bootstrap.group.stop.signals.clone();
    process::run_guarded(&ending, None, on_worker_killed, async |worker, signals| {
        bootstrap.run(worker, signals).await.unwrap_or_else(fail)
    })
}
