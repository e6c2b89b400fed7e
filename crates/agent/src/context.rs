//! What an agent is given, and what its tasks share.

use crate::Error;
use crate::terminals::Terminals;
use base64::prelude::{BASE64_STANDARD, Engine};
use rankrun_control::supervisor::Input;
use rankrun_control::wire::{Join, ToCoordinator, Upload};
use rankrun_model::spec::GroupSpec;
use rankrun_model::{Environment, RunState};
use rankrun_output::Hub;
use rankrun_sys::Ignore;
use rankrun_sys::channel::Inbox;
use rankrun_sys::process::{Lifeline, Worker};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Instant;

const UPLOAD: usize = 32 << 10;

pub struct Config {
    pub group: GroupSpec,
    pub state: RunState,
    pub join: Join,
    /// Preemption may turn SIGTERM into another signal, and roles stop in an order, so the coordinator must decide on it.
    pub coordinator_decides_term: bool,
    /// The scheduler's name for the step in which the agent runs.
    pub step_name: Option<String>,
    /// What steps and ranks start from.
    pub env: Environment,
    /// What a host list says of this node.
    pub slots: Option<u32>,
    /// In a job with roles.
    pub gpu_claims: Option<rankrun_plan::roles::gpus::GpuClaims>,
    /// The job has no other node.
    pub alone: bool,
    /// The launcher's interpreter, to be used where this node has it too.
    pub python: Option<PathBuf>,
    /// See [`rankrun_plan::Node`].
    pub in_agent_step: bool,
    pub shares_stdin: bool,
    pub terminals: Terminals,
    /// Where the coordinator is in another process, this one settles its own output.
    pub shipping: Option<rankrun_transport::output_sender::Closer>,
}

/// What the agent's tasks share.
pub struct Context {
    pub config: Config,
    pub worker: Rc<Worker>,
    pub hub: Rc<Hub>,
    pub supervisor: Inbox<Input>,
    pub epoch: Instant,
    pub lifelines: Lifelines,
    pub holds_uploads: tokio::sync::watch::Sender<bool>,
}

/// Of the ranks' process groups. The supervision thread can cut them while the main thread is stalled.
#[derive(Clone, Default)]
pub struct Lifelines(Arc<Mutex<Vec<Lifeline>>>);

impl Lifelines {
    pub fn add(&self, rank: u32) {
        if let Ok(mut lifelines) = self.0.lock() {
            lifelines.extend(Lifeline::of_group(rank).ignore("tying a rank to rankrun"));
        }
    }

    /// Kills the groups.
    pub fn cut(&self) {
        if let Ok(mut lifelines) = self.0.lock() {
            lifelines.clear();
        }
    }
}

impl Context {
    pub fn send(&self, message: ToCoordinator) {
        self.supervisor.send(Input::Send(message));
    }

    /// Waits until the coordinator has recorded enough of what was sent to it.
    pub async fn room_to_upload(&self) {
        // The sender is ours, so it cannot have closed.
        let _ = self
            .holds_uploads
            .subscribe()
            .wait_for(|holds| !holds)
            .await;
    }

    /// Sends a file's content in parts. `part` makes a message of one.
    pub async fn upload(&self, bytes: &[u8], part: impl Fn(String) -> Upload) {
        for bytes in bytes.chunks(UPLOAD) {
            self.room_to_upload().await;
            self.send(ToCoordinator::Upload(part(BASE64_STANDARD.encode(bytes))));
            tokio::task::yield_now().await;
        }
    }

    /// Tells the user, through the coordinator.
    pub fn notice(&self, text: String) {
        self.send(ToCoordinator::Notice(text));
    }
}

/// Keeps a call that may block off the event loop.
pub(crate) async fn run_blocking<T: Send + 'static, E: Into<Error> + Send + 'static>(
    call: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Error> {
    rankrun_sys::tasks::on_thread(call)
        .await?
        .map_err(Into::into)
}
