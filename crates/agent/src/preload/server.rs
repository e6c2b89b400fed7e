//! One preloading process, and the agent's side of the conversation with it.

use crate::context::Context;
use crate::python_bootstrap;
use crate::rank_process::exec;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{ControlMessage, MsgFlags, recv, sendmsg};
use rankrun_model::{Environment, RankPlan, Signal};
use rankrun_plan::{PreloadSpec, READ_AT_LOAD};
use rankrun_sys::process::{Child, Children};
use rankrun_text as text;
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

/// One message carries at most 253 descriptors.
const FORKS_AT_ONCE: usize = 128;

#[derive(Default, Deserialize)]
pub struct Loaded {
    /// They name the modules that are left to the ranks.
    pub warnings: Vec<String>,
    /// A rank will log what else it imports.
    pub learns: bool,
    pub modules: Vec<String>,
    /// The variables that the imports read by name.
    pub read: BTreeSet<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Importing(String),
    Unsafe(String),
    Ready(Loaded),
    Fresh(bool),
}

pub enum Failure {
    /// This module, for this reason.
    Unsafe(String, String),
    Broken(String),
}

struct Socket(BufReader<UnixStream>);

impl Socket {
    /// Also gives the other end.
    fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((
            Self(BufReader::with_capacity(256, UnixStream::from_std(ours)?)),
            theirs.into(),
        ))
    }

    async fn send(&mut self, message: &serde_json::Value, descriptors: &[RawFd]) -> io::Result<()> {
        let rights = [ControlMessage::ScmRights(descriptors)];
        // The socket is empty between messages, so one byte always fits.
        sendmsg::<()>(
            self.0.get_ref().as_raw_fd(),
            &[IoSlice::new(b" ")],
            &rights[..descriptors.len().min(1)],
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        self.0.write_all(format!("{message}\n").as_bytes()).await
    }

    async fn receive<T: serde::de::DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line).await?;
        Ok(serde_json::from_str(&line)?)
    }
}

pub struct Server {
    pub preload_spec: PreloadSpec,
    pub loaded: Loaded,
    line: Socket,
    process: Child,
    children: Children,
    /// Forks for the next attempt, since forking a large process takes tens of milliseconds.
    standby: Vec<ForkedProcess>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.children.signal_group(self.process.pid, Signal::KILL);
    }
}

/// A fork that waits to be told which rank it is. It exits if this is dropped.
pub struct ForkedProcess {
    pub process: Child,
    line: Socket,
}

/// One character for each byte, since JSON holds only Unicode.
fn octets(word: &impl text::Word) -> String {
    word.to_word()
        .as_bytes()
        .iter()
        .copied()
        .map(char::from)
        .collect()
}

/// Where the node's first rank notes what it imports.
pub fn import_log(context: &Context) -> io::Result<std::path::PathBuf> {
    Ok(context.worker.temp_dir.path()?.join("imports.jsonl"))
}

/// Where what was learned is kept for later runs.
fn import_cache(env: &Environment) -> Option<String> {
    let absolute = |name: &str| env.get(name).filter(|path| path.starts_with('/')).cloned();
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")? + "/.cache"))?;
    Some(cache + "/rankrun/imports")
}

impl Server {
    fn spawn(context: &Context, preload_spec: &PreloadSpec) -> io::Result<Self> {
        let (line, theirs) = Socket::pair()?;
        let mut env = preload_spec.env.clone();
        python_bootstrap::load(&context.worker.temp_dir, &mut env)?;
        env.insert("RANKRUN_PRELOADER".into(), theirs.as_raw_fd().to_string());
        // Python then takes its streams for pipes, as a rank's are. It replaces them at once.
        let (_unread, pipe) = io::pipe()?;
        let (children, streams) = (
            context.worker.children.clone(),
            [pipe.try_clone()?.into(), pipe.into()],
        );
        // Only this thread starts processes, so no other inherits it before it is closed.
        fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
        let process = exec(
            &children,
            &preload_spec.plan,
            &env,
            context.config.shares_stdin,
            streams,
        )
        .map_err(|(why, _)| io::Error::other(why))?;
        Ok(Self {
            preload_spec: preload_spec.clone(),
            loaded: Loaded::default(),
            line,
            process,
            children,
            standby: Vec::new(),
        })
    }

    /// Returns once all of the job's modules but those `left_out` are imported.
    pub async fn start(
        context: &Context,
        preload_spec: &PreloadSpec,
        left_out: &[&str],
    ) -> Result<Self, Failure> {
        let broken = |error: io::Error| Failure::Broken(error.to_string());
        let mut server = Self::spawn(context, preload_spec).map_err(broken)?;
        let group = &context.config.group;
        let order = json!({
            "modules": group.preload,
            "left_out": left_out,
            "target": Vec::from_iter(preload_spec.plan.argv[preload_spec.target.clone()].iter().map(text::from_os)),
            "varying": preload_spec.varying,
            "native": READ_AT_LOAD,
            "arguments": json!([group.command, group.arguments, group.settings, group.env]).to_string(),
            "log": import_log(context).map_err(broken)?.to_string_lossy(),
            "cache": import_cache(&context.config.env),
            "scratch": context.worker.temp_dir.path().map_err(broken)?.to_string_lossy(),
        });
        server.follow_imports(&order).await.map(|()| server)
    }

    /// Reads the log of a rank's imports and remembers them for later runs. With `imports`, it also loads them.
    pub async fn learn(&mut self, imports: bool) -> Result<(), Failure> {
        self.standby.clear();
        self.follow_imports(&json!(if imports { "learn" } else { "remember" }))
            .await
    }

    async fn follow_imports(&mut self, request: &serde_json::Value) -> Result<(), Failure> {
        // A process that has died shows in the reading.
        let _ = self.line.send(request, &[]).await;
        let mut importing = None;
        loop {
            match (self.line.receive().await, importing.take()) {
                (Ok(Reply::Importing(module)), _) => importing = Some(module),
                (Ok(Reply::Ready(loaded)), _) => {
                    self.loaded = loaded;
                    return Ok(());
                }
                (Ok(Reply::Unsafe(why)), Some(module)) => return Err(Failure::Unsafe(module, why)),
                (_, module) => {
                    let ending = format!("the preloading process {}", self.process.exit().await);
                    return Err(match module {
                        Some(module) => {
                            Failure::Unsafe(module, format!("{ending} while importing it"))
                        }
                        None => Failure::Broken(format!("{ending}; it needs Python 3.8 or later")),
                    });
                }
            }
        }
    }

    async fn ask(&mut self, request: &str, seats: &[RawFd]) -> io::Result<bool> {
        self.line.send(&json!(request), seats).await?;
        Ok(matches!(self.line.receive().await?, Reply::Fresh(true)))
    }

    /// Whether it lives, and no package has been installed nor any import edited.
    pub async fn is_fresh(&mut self) -> bool {
        self.ask("check", &[]).await.unwrap_or(false)
    }

    pub async fn fork(&mut self, count: usize) -> io::Result<Vec<ForkedProcess>> {
        self.keep_standby(count).await?;
        let forks: Vec<_> = self.standby.drain(..count).collect();
        for fork in &forks {
            self.children.unmark_as_helper(fork.process.pid);
        }
        Ok(forks)
    }

    pub async fn keep_standby(&mut self, count: usize) -> io::Result<()> {
        self.standby.retain(ForkedProcess::is_waiting);
        while self.standby.len() < count {
            let pairs = (self.standby.len()..count)
                .take(FORKS_AT_ONCE)
                .map(|_| Socket::pair());
            let (lines, seats): (Vec<_>, Vec<_>) = pairs.collect::<io::Result<_>>()?;
            self.ask(
                "fork",
                &seats.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>(),
            )
            .await?;
            drop(seats);
            for mut line in lines {
                let pid = line.receive().await?;
                let process = self
                    .children
                    .adopt_living(pid)
                    .ok_or(io::ErrorKind::BrokenPipe)?;
                self.children.mark_as_helper(pid);
                self.standby.push(ForkedProcess { process, line });
            }
        }
        Ok(())
    }
}

impl ForkedProcess {
    /// One that has died has closed its socket.
    fn is_waiting(&self) -> bool {
        recv(
            self.line.0.get_ref().as_raw_fd(),
            &mut [0],
            MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT,
        ) == Err(nix::errno::Errno::EAGAIN)
    }

    /// Makes it a rank. If it has died meanwhile, its exit says so.
    pub fn start_rank(
        self,
        preload_spec: &PreloadSpec,
        plan: &RankPlan,
        env: &Environment,
        streams: [OwnedFd; 2],
    ) -> Child {
        let changes = preload_spec.changes(env);
        let affinity = plan
            .placement
            .as_ref()
            .and_then(|placement| placement.affinity.as_ref());
        let rank = json!({
            "env": changes.iter().map(|(name, value)| (octets(*name), value.map(octets))).collect::<Vec<_>>(),
            "arguments": plan.argv[preload_spec.target.end..].iter().map(octets).collect::<Vec<_>>(),
            "cpus": affinity.map(|affinity| affinity.cpus.iter().collect::<Vec<_>>()),
            "records": plan.local_rank.0 == 0,
            "numa": affinity.map(|affinity| affinity.numa),
            "memory": affinity.map(|affinity| affinity.memory),
        });
        let Self { process, mut line } = self;
        tokio::task::spawn_local(async move {
            line.send(&rank, &streams.each_ref().map(AsRawFd::as_raw_fd))
                .await
        });
        process
    }
}
