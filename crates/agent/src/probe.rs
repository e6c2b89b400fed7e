//! Probes a role from its own node: until it is ready, and then for as long as it runs.

use crate::context::Context;
use crate::steps::job::shell_of;
use rankrun_control::wire::{Round, ToCoordinator};
use rankrun_model::secrets::Masker;
use rankrun_model::spec::{Probe, Template};
use rankrun_model::{Address, Attempt, Channel, Environment, Rank, Signal};
use rankrun_plan::Scope;
use rankrun_sys::tasks::{on_thread, timeout};
use rankrun_sys::{command, process};
use rankrun_text as text;
use regex::bytes::Regex;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// A dependant should start within a quarter of a second.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A command costs more than a connection.
const LONGEST_PAUSE_OF_A_COMMAND: Duration = Duration::from_secs(2);
/// For a role that has no `alive.timeout`. A server may take a connection long before it answers.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Of a longer line, only the end is matched.
const LONGEST_LINE: usize = 16 << 10;

/// A probe with its placeholders filled in.
#[derive(Clone)]
enum Target {
    /// With a path, it is asked over HTTP.
    Port(u16, Option<String>),
    File(PathBuf),
    Run(String),
}

/// Of one attempt.
pub struct Prober {
    context: Rc<Context>,
    attempt: Attempt,
    address: Address,
    env: Environment,
    cwd: PathBuf,
    masker: Masker,
    /// `None` on a node that is not probed.
    ready: Option<Target>,
    health: Option<Target>,
    /// When the file was last written before the ranks started. An earlier attempt's file shows nothing.
    stale: Option<SystemTime>,
    /// Until a line has matched.
    pattern: RefCell<Option<Regex>>,
    unfinished_lines: RefCell<BTreeMap<(Rank, Channel), Vec<u8>>>,
    has_seen_line: tokio::sync::Notify,
    has_warned: Cell<bool>,
}

fn target(probe: &Probe, scope: &Scope) -> Option<Target> {
    let port = |port: &Template| scope.fill(port, &scope.environment())?.parse().ok();
    Some(match probe {
        Probe::Http { path, port: number } => Target::Port(port(number)?, Some(path.clone())),
        Probe::Tcp(number) => Target::Port(port(number)?, None),
        Probe::File(path) => Target::File(scope.path(path)),
        Probe::Run(script) => Target::Run(script.run.clone()),
        Probe::Log(_) => return None,
    })
}

fn get(url: &str, limit: Duration) -> Result<(), String> {
    // A site's proxy cannot reach the job's nodes.
    let client: ureq::Agent = ureq::Agent::config_builder()
        .proxy(None)
        .timeout_global(Some(limit))
        .build()
        .into();
    client
        .get(url)
        .call()
        .map(drop)
        .map_err(|error| format!("GET {url}: {error}"))
}

async fn ask_port(
    address: &Address,
    port: u16,
    path: Option<&str>,
    limit: Duration,
) -> Result<(), String> {
    let place = address.with_port(port);
    let Some(path) = path else {
        return tokio::net::TcpStream::connect(&place)
            .await
            .map(drop)
            .map_err(|error| format!("{place}: {error}"));
    };
    let url = format!("http://{place}{path}");
    on_thread(move || get(&url, limit))
        .await
        .map_err(|error| error.to_string())?
}

async fn modified(path: PathBuf) -> Option<SystemTime> {
    on_thread(move || path.metadata().ok()?.modified().ok())
        .await
        .ok()?
}

/// Kills a probe's command that has run out of time.
struct ProbeProcess<'a>(&'a process::Children, process::Child);

impl Drop for ProbeProcess<'_> {
    fn drop(&mut self) {
        self.0.signal_group(self.1.pid, Signal::KILL);
    }
}

impl Prober {
    /// Call it before the ranks start. `None` for a group that has no probe.
    pub async fn new(context: &Rc<Context>, scope: Scope<'_>) -> Option<Rc<Self>> {
        let (role, position) = (scope.group.role.as_ref()?, scope.position?);
        let ready = role.ready.as_ref()?;
        let is_probed = ready.every_node || position.node_rank.0 == 0;
        let first = target(&ready.probe, &scope).filter(|_| is_probed);
        let mut env = scope.environment();
        env.extend(scope.step_variables());
        Some(Rc::new(Self {
            context: Rc::clone(context),
            attempt: position.attempt,
            address: scope.facts.prepared.endpoints.as_ref()?.own.address.clone(),
            masker: scope.group.masker(&env),
            env,
            cwd: scope.facts.cwd.clone(),
            stale: if let Some(Target::File(path)) = &first {
                modified(path.clone()).await
            } else {
                None
            },
            ready: first,
            health: role
                .health_probe()
                .filter(|_| is_probed)
                .and_then(|probe| target(probe, &scope)),
            pattern: RefCell::new(if let Probe::Log(pattern) = &ready.probe {
                Regex::new(pattern).ok()
            } else {
                None
            }),
            unfinished_lines: RefCell::default(),
            has_seen_line: Default::default(),
            has_warned: Cell::new(false),
        }))
    }

    pub fn handle_output(&self, rank: Rank, channel: Channel, output: &[u8]) {
        let mut pattern = self.pattern.borrow_mut();
        let Some(wanted) = &*pattern else { return };
        let mut unfinished = self.unfinished_lines.borrow_mut();
        let pending = unfinished.entry((rank, channel)).or_default();
        pending.extend(output);
        let is_break = |byte: &u8| b"\n\r".contains(byte);
        if pending
            .split(is_break)
            .any(|line| wanted.is_match(text::visible(line).as_bytes()))
        {
            *pattern = None;
            self.has_seen_line.notify_one();
        }
        let whole = pending.iter().rposition(is_break).map_or(0, |end| end + 1);
        pending.drain(..whole.max(pending.len().saturating_sub(LONGEST_LINE)));
    }

    async fn run_command(&self, script: &str) -> std::io::Result<Result<(), String>> {
        let argv = [
            shell_of(&self.context.config.env),
            vec!["-ec".into(), text::to_os(script)],
        ]
        .concat();
        let (mut command, output) = (process::command(&argv, &self.env), command::memory_file()?);
        command
            .current_dir(&self.cwd)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?);
        let children = &self.context.worker.children;
        let status = ProbeProcess(children, children.spawn(command)?)
            .1
            .exit()
            .await;
        let said = command::text_of(&output)?
            .lines()
            .last()
            .map(|line| format!(": {line:.500}"))
            .unwrap_or_default();
        Ok(if status.succeeded() {
            Ok(())
        } else {
            Err(format!("the probe's command {status}{said}"))
        })
    }

    /// Other roles use the node's address, but a program that serves only its own host has loopback.
    async fn ask_own_port(
        &self,
        port: u16,
        path: Option<&str>,
        limit: Duration,
    ) -> Result<(), String> {
        let outcome = ask_port(&self.address, port, path, limit).await;
        if outcome.is_ok()
            || self.address.is_loopback()
            || ask_port(&Address::loopback(), port, path, limit)
                .await
                .is_err()
        {
            return outcome;
        }
        // It may have begun to listen between the two.
        if ask_port(&self.address, port, path, limit).await.is_err()
            && !self.has_warned.replace(true)
        {
            self.context.notice(format!("warning: port {port} answers only on loopback, so other roles cannot reach it at {}\n  hint: have the program listen on 0.0.0.0", self.address));
        }
        Ok(())
    }

    /// Gives the problem, if there is one.
    async fn probe(&self, target: &Target, stale: Option<SystemTime>) -> Option<String> {
        let limit = self
            .context
            .config
            .group
            .role
            .as_ref()
            .and_then(|role| role.alive.as_ref())
            .map_or(TIMEOUT, |alive| alive.timeout);
        let outcome = timeout(limit, async {
            match target {
                Target::Port(port, path) => self.ask_own_port(*port, path.as_deref(), limit).await,
                Target::File(path) => modified(path.clone())
                    .await
                    .filter(|time| Some(*time) != stale)
                    .map(drop)
                    .ok_or(format!("{} has not been written", path.display())),
                Target::Run(script) => self.run_command(script).await.unwrap_or_else(|error| {
                    Err(format!("the probe's command cannot be run: {error}"))
                }),
            }
        });
        let problem = outcome
            .await
            .unwrap_or(Err(format!(
                "the probe got no answer within {}",
                text::duration(limit)
            )))
            .err();
        problem.map(|problem| self.masker.output(&problem))
    }

    fn report(&self, answers: Option<Round>, problem: Option<String>) {
        self.context.send(ToCoordinator::Health {
            attempt: self.attempt,
            answers,
            problem,
        });
    }

    async fn until_ready(&self, target: &Target) {
        let (began, mut reported) = (Instant::now(), None);
        let longest = if let Target::Run(_) = target {
            LONGEST_PAUSE_OF_A_COMMAND
        } else {
            LONGEST_PAUSE
        };
        while let Some(problem) = self.probe(target, self.stale).await {
            if reported.replace(problem.clone()).as_ref() != Some(&problem) {
                self.report(None, Some(problem));
            }
            tokio::time::sleep((began.elapsed() / 50).clamp(SHORTEST_PAUSE, longest)).await;
        }
    }

    /// It runs until it is dropped.
    pub async fn watch(self: Rc<Self>) {
        match &self.ready {
            Some(target) => self.until_ready(target).await,
            None => self.has_seen_line.notified().await,
        }
        self.report(None, None);
        let alive = self
            .context
            .config
            .group
            .role
            .as_ref()
            .and_then(|role| role.alive.as_ref());
        while let Some((alive, target)) = alive.zip(self.health.as_ref()) {
            tokio::time::sleep(alive.every).await;
            self.report(None, self.probe(target, None).await);
        }
    }

    /// The kernel takes connections for a frozen server too, so this waits for the program to accept one.
    async fn until_accepted(&self, port: u16) -> std::io::Result<()> {
        let stream = tokio::net::TcpStream::connect(self.address.with_port(port)).await?;
        while rankrun_sys::sockets::is_unaccepted(stream.peer_addr()?, stream.local_addr()?) {
            tokio::time::sleep(SHORTEST_PAUSE).await;
        }
        Ok(())
    }

    /// It is stricter than [`Self::watch`], since it decides only whom to blame.
    pub async fn check(self: Rc<Self>, round: Round) {
        let Some(target) = &self.health else { return };
        let mut problem = self.probe(target, None).await;
        if let (None, Target::Port(port, None)) = (&problem, target)
            && timeout(TIMEOUT, self.until_accepted(*port)).await.is_err()
        {
            problem = Some(format!("no connection to port {port} is accepted"));
        }
        self.report(Some(round), problem);
    }
}
