//! Starts an agent on each host with the user's own `ssh`.

use crate::agents::{AgentSetup, AgentStarter};
use crate::error::Error;
use crate::launch::{Allocation, GroupLaunch, Launch};
use rankrun_control::wire::AgentEnd;
use rankrun_model::spec::GroupSpec;
use rankrun_plan::LaunchMode;
use rankrun_plan::launch_mode::take_nodes;
use std::io;

use crate::relay;

use rankrun_model::{Cause, Environment, ExitStatus, Kind, VERSION};
use rankrun_sys::Ignore;
use rankrun_sys::process::{self, Child};
use rankrun_transport::BUILD;
use std::cell::{Cell, OnceCell, RefCell};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

pub(crate) mod forward;

/// Logins under way at once. Those that have become agents no longer count.
const PARALLEL_LOGINS: usize = 32;
/// By default sshd drops no connection while fewer than 10 are unauthenticated (`MaxStartups`).
const FEWEST_PARALLEL_LOGINS: usize = 8;
const RETRIES: u32 = 7;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// ssh exits with 255 whatever went wrong, so only its words tell a dropped login from a denied one.
const DROPPED: [&str; 6] = [
    "Connection closed by",
    "Connection refused",
    "Connection reset by",
    "MaxStartups",
    "_exchange_identification",
    "stdio forwarding failed",
];
/// For what a finished `ssh` wrote; a shared connection's master may hold its stderr open.
const LAST_OUTPUT: Duration = Duration::from_millis(100);
/// The running binary, even if its file has been replaced.
const OWN_BINARY: &str = "/proc/self/exe";

struct Logins {
    starter: AgentStarter,
    env: Environment,
    turns: Semaphore,
    parallel: Cell<usize>,
    binary: OnceCell<Vec<u8>>,
}

fn remote_command() -> String {
    let lines = include_str!("start-agent.sh")
        .lines()
        .filter(|line| !line.starts_with('#'));
    format!("exec sh -c '{}'", lines.collect::<Vec<_>>().join(" "))
}

/// The command that runs `words` on a host, for the user.
pub fn command_on(
    host: &str,
    words: &[String],
    on_terminal: bool,
    env: &Environment,
) -> std::process::Command {
    let line = format!("exec {}", rankrun_text::shell_line(words));
    process::command(
        &[
            "ssh",
            if on_terminal { "-qt" } else { "-T" },
            "-x",
            "--",
            host,
            &line,
        ],
        env,
    )
}

pub struct Ssh;

impl Allocation for Ssh {
    fn launch_mode(&self, launch: &Launch, group: &GroupSpec) -> Result<Option<LaunchMode>, Error> {
        let mut hosts = launch.job.hosts.clone();
        if hosts.is_empty() {
            return Ok(None);
        } else if group.rendezvous.node_rank > Some(0) {
            return Err(Error::usage(
                "a node rank cannot be honoured with a host list, whose order decides",
            ));
        }
        hosts.retain(|host| launch.may_use(&host.name));
        let (nodes, size) = take_nodes(group, hosts, "the host list")?;
        Ok(Some(LaunchMode::Ssh { nodes, size }))
    }

    fn start_agents(&self, launch: &Launch, group: GroupLaunch, starter: AgentStarter) {
        let logins = Rc::new(Logins {
            starter,
            env: launch.env.clone(),
            turns: Semaphore::new(PARALLEL_LOGINS),
            parallel: Cell::new(PARALLEL_LOGINS),
            binary: OnceCell::new(),
        });
        let env = forward::forwarded(&launch.job.forward_env, &launch.env);
        for &position in &logins.starter.positions {
            let host = &group.mode.nodes()[position as usize];
            let (logins, name) = (Rc::clone(&logins), host.name.clone());
            let setup = AgentSetup {
                position,
                slots: host.slots,
                env: env.clone(),

                ..AgentSetup::default()
            };
            spawn_local(async move {
                let said = Rc::default();
                let status = logins.run(&name, setup, &said).await;
                let end = if let Ok(ExitStatus::Signal(_)) = status {
                    AgentEnd::LauncherKilled
                } else {
                    AgentEnd::Exited
                };
                let outcome =
                    status.map_or_else(|error| error.to_string(), |status| format!("ssh {status}"));
                let advice = format!(
                    "`ssh {name} true` must work without a prompt, and {name} must be able to connect back to this host."
                );
                let cause = Cause::new(
                    Kind::Rendezvous,
                    format!("no agent could be started on {name}: {outcome}"),
                );
                (logins.starter.ended)(
                    position,
                    end,
                    cause.on(&name).shown_by(said.take()).advise(advice),
                );
            });
        }
    }
}

fn tells_of_a_drop(line: &str) -> bool {
    DROPPED.iter().any(|words| line.contains(words))
}

impl Logins {
    /// Runs the host's `ssh` to its end, and says how it ended. Its last lines are left in `said`.
    async fn run(
        &self,
        host: &str,
        setup: AgentSetup,
        said: &Rc<RefCell<Vec<String>>>,
    ) -> io::Result<ExitStatus> {
        let (mut setup, mut retries) = (Some(setup), 0);
        loop {
            let status = self.log_in(host, &mut setup, said).await?;
            // With `LogLevel QUIET`, ssh says nothing at all.
            let was_dropped = setup.is_some()
                && status == ExitStatus::Code(255)
                && said
                    .borrow()
                    .last()
                    .is_none_or(|line| tells_of_a_drop(line));
            if !was_dropped || retries == RETRIES {
                return Ok(status);
            }
            if self.parallel.get() > FEWEST_PARALLEL_LOGINS {
                self.parallel.update(|count| count - 1);
                self.turns
                    .acquire()
                    .await
                    .map_err(io::Error::other)?
                    .forget();
            }
            let backoff = (FIRST_BACKOFF * 2u32.pow(retries)).mul_f64(0.5 + fastrand::f64());
            tracing::debug!(host, ?backoff, said = ?said.borrow(), "the login was dropped; trying again");
            tokio::time::sleep(backoff).await;
            retries += 1;
        }
    }

    /// One run of `ssh`. It takes the setup once the host is ready for it.
    async fn log_in(
        &self,
        host: &str,
        setup: &mut Option<AgentSetup>,
        said: &Rc<RefCell<Vec<String>>>,
    ) -> io::Result<ExitStatus> {
        said.take();
        let turn = self.turns.acquire().await.map_err(io::Error::other)?;
        let argv = [
            "ssh",
            "-T",
            "-x",
            "-o",
            "BatchMode=yes",
            // A connection that others could come to share would have to end with this job.
            "-o",
            "ControlMaster=no",
            "--",
            host,
            &remote_command(),
        ]
        .map(String::from);
        let mut command = process::command(&argv, &self.env);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut ssh = self
            .starter
            .children
            .spawn(command)
            .map_err(|error| io::Error::other(format!("cannot run ssh: {error}")))?;
        let (stderr, print, last, name) = (
            ssh.stderr()?,
            Rc::clone(&self.starter.print),
            Rc::clone(said),
            host.to_owned(),
        );
        let relay = spawn_local(async move {
            let show = |line: &str| {
                relay::keep_line(&mut last.borrow_mut(), line);
                if !tells_of_a_drop(line) {
                    print(format!("{name}: {line}"));
                }
            };
            relay::relay(stderr, show).await
        });

        let mut stdin = ssh.stdin()?;
        let ready = self.converse(&mut ssh, &mut stdin).await;
        if let Ok(true) = ready
            && let Some(setup) = setup.take()
        {
            let written = stdin.write_all(&(self.starter.bootstrap)(setup)).await;
            written.ignore("sending the job to an agent");
        }
        drop(turn);
        let status = ssh.exit().await;
        let _ = tokio::time::timeout(LAST_OUTPUT, relay).await;
        ready.map(|_| status)
    }

    /// Talks to `start-agent.sh` until it is an agent. `false` if it ends before that.
    async fn converse(&self, ssh: &mut Child, stdin: &mut pipe::Sender) -> io::Result<bool> {
        let binary = std::fs::metadata(OWN_BINARY)?;
        let key = format!("{VERSION}-{:x}-{:x}", binary.size(), binary.mtime());
        let path = std::env::current_exe()?.to_string_lossy().replace('\n', "");
        // A write fails only if ssh has exited, and then its own words say why.
        stdin
            .write_all(format!("rankrun {BUILD}\n{key}\n{}\n{path}\n", binary.size()).as_bytes())
            .await
            .ignore("writing to ssh");
        let mut stdout = BufReader::with_capacity(1024, ssh.stdout()?);
        while let Some(line) = relay::next_line(&mut stdout).await {
            // Anything else is the greeting of a login script.
            match line
                .rsplit_once("rankrun:")
                .map(|(_, said)| said.split_once(' ').unwrap_or((said, "")))
            {
                Some(("ready", _)) => return Ok(true),
                Some(("send", _)) => drop(
                    stdin
                        .write_all(
                            self.binary
                                .get_or_init(|| std::fs::read(OWN_BINARY).unwrap_or_default()),
                        )
                        .await,
                ),
                Some(("unfit", system)) => {
                    return Err(io::Error::other(format!(
                        "this rankrun binary does not run there ({system}). Install rankrun {VERSION} on that host's PATH, \
                     from its wheel or with `cargo install`"
                    )));
                }
                _ => {}
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_login_shell_takes_the_command() {
        let command = super::remote_command();
        assert_eq!(command.matches('\'').count(), 2);
        assert!(!command.contains(['!', '\\', '\n']));
    }
}
