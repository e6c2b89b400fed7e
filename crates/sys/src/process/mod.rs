//! The two processes that rankrun runs on a node, and their children.
//!
//! The process that was started stays behind as the guard, in the caller's process group. Its
//! child, the worker, has a session of its own and does everything else. Both are subreapers, so
//! whichever survives the other inherits the whole tree and kills it.

mod children;
pub mod descriptors;
pub mod detach;
pub mod foreground;
mod guard;
pub mod handover;
pub mod inherited;
pub mod init;
mod lifeline;
pub mod limits;
pub mod neighbour;
mod parent;
pub mod side_by_side;
mod signals;
mod temp_dir;
pub mod tree;

pub use tree::{parent_of, stat};

pub use children::{Child, Children};
pub use lifeline::Lifeline;
pub use parent::Parent;
pub use signals::{SignalEvent, SignalEvents};
pub use temp_dir::TempDir;
pub use tree::send;
pub use tree::{descendants, has_memory_policy, programs_up_to};

use crate::Ignore;
use rankrun_model::secrets::Masker;
use rankrun_model::{Environment, ExitStatus, Signal, exit_code};
use rankrun_text as text;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// What the parts of a worker share.
pub struct Worker {
    pub children: Children,
    pub temp_dir: TempDir,
    /// What the worker before this one has passed to [`Self::start_over`].
    pub message: Option<String>,
    to_guard: UnixStream,
    supervision: std::cell::OnceCell<tokio::runtime::Handle>,
}

impl Worker {
    /// Leaves the guard a note for the case that this process is killed.
    pub fn leave_note(&self, note: &str) {
        let written = (&self.to_guard).write_all(note.as_bytes());
        written.ignore("leaving the guard a note");
    }

    /// Ends this worker with all that it has started, and has the guard start another.
    pub fn start_over(&self, message: &str) -> ! {
        self.leave_note(&format!("{}{message}", guard::START_OVER));
        std::process::exit(0)
    }

    /// The thread for heartbeats and decisions. Its tasks must not open files, start processes or
    /// parse output, so that nothing that stalls those can stall it.
    pub fn supervision(&self) -> std::io::Result<tokio::runtime::Handle> {
        if let Some(handle) = self.supervision.get() {
            return Ok(handle.clone());
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        // If no thread can be made, the runtime would be dropped inside another one, which panics.
        let runtime = std::mem::ManuallyDrop::new(runtime);
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("supervision".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(self.supervision.get_or_init(|| handle).clone())
    }

    /// Kills what is left and exits. Threads that a stuck disk or console holds are left behind.
    pub async fn exit(&self, code: u8) -> ! {
        self.children.sweep(&[], &[], Duration::ZERO).await;
        self.temp_dir.remove();
        std::process::exit(code.into())
    }
}

/// Splits into guard and worker, and runs `work` in the worker. Call it before any thread exists.
///
/// `ending` are the signals that end the job. If the worker is killed, the guard calls `on_worker_killed` with
/// its note and how it died, and exits with the code that this gives.
pub fn run_guarded(
    ending: &[Signal],
    parent: Option<Parent>,
    on_worker_killed: impl FnOnce(&str, ExitStatus) -> u8,
    work: impl AsyncFnOnce(Rc<Worker>, SignalEvents) -> u8,
) -> ! {
    let start = || {
        let temp_dir = TempDir::choose();
        let watched = signals::block(ending)?;
        let (to_guard, message) =
            guard::split(&watched, &temp_dir, parent.as_ref(), on_worker_killed)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        tokio::task::LocalSet::new().block_on(&runtime, async {
            let children = Children::new()?;
            let events = signals::listen(
                &watched,
                ending,
                to_guard.try_clone()?,
                parent,
                children.clone(),
            )?;
            let worker = Rc::new(Worker {
                children,
                temp_dir,
                message,
                to_guard,
                supervision: Default::default(),
            });
            worker.exit(work(Rc::clone(&worker), events).await).await
        })
    };
    let Err::<std::convert::Infallible, std::io::Error>(error) = start();
    crate::report(format_args!(
        "error: cannot start its own processes: {error}"
    ));
    std::process::exit(exit_code::LAUNCH.into())
}

/// Lets the event loop wait for a descriptor to be readable.
pub fn readable<T: AsRawFd + Into<OwnedFd>>(file: T) -> std::io::Result<AsyncFd<T>> {
    // SAFETY: a type that converts into an `OwnedFd` owns its one descriptor, and moves in here.
    Ok(unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }?)
}

pub fn environment() -> Environment {
    std::env::vars_os()
        .map(|(name, value)| (text::from_os(name), text::from_os(value)))
        .collect()
}

pub fn exit_status(status: std::process::ExitStatus) -> ExitStatus {
    use std::os::unix::process::ExitStatusExt;
    status.signal().map_or(
        ExitStatus::Code(status.code().unwrap_or(0) as u8),
        |number| ExitStatus::Signal(Signal(number)),
    )
}

pub fn user_id() -> u32 {
    nix::unistd::geteuid().as_raw()
}

pub fn host_name() -> String {
    nix::unistd::gethostname().map_or("localhost".into(), |name| name.to_string_lossy().into())
}

/// Puts a command that is about to start into the debug log.
pub fn log_command(command: &std::process::Command) {
    let line = || {
        let words = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        let words: Vec<String> = words.map(text::from_os).collect();
        text::shell_line(&Masker::default().arguments(&words))
    };
    tracing::debug!("running {}", line());
}

/// A command with exactly this environment. `argv` must not be empty.
pub fn command(argv: &[impl text::Word], env: &Environment) -> std::process::Command {
    let mut words = argv.iter().map(text::Word::to_word);
    let mut command = std::process::Command::new(words.next().unwrap_or_default());
    let variables = env
        .iter()
        .map(|(name, value)| (text::to_os(name), text::to_os(value)));
    command.args(words).env_clear().envs(variables);
    command
}
