//! Calls into NVIDIA's driver, on threads that can be left behind.
//!
//! A sick GPU can block any NVML call for ever, and a blocked call cannot be cancelled.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

/// Without persistence mode, waking eight GPUs takes many seconds.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// NVML stays open once loaded: closing it would put the GPUs back to sleep.
static NVML: OnceLock<Result<Option<Nvml>, DriverError>> = OnceLock::new();
static ABANDONED: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DriverError {
    #[error("the GPU driver did not answer within {0:?} (RANKRUN_DRIVER_TIMEOUT sets the seconds)")]
    Hung(Duration),
    #[error("the GPU driver failed: {0}")]
    Failed(String),
}

impl From<NvmlError> for DriverError {
    fn from(error: NvmlError) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Loads NVML, or gives `None` on a machine without the driver. This can block for ever.
pub(crate) fn load() -> Result<Option<&'static Nvml>, DriverError> {
    let loaded = NVML.get_or_init(|| match Nvml::init() {
        Ok(nvml) => Ok(Some(nvml)),
        Err(
            NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded | NvmlError::LibraryNotFound,
        ) => Ok(None),
        Err(error) => Err(error.into()),
    });
    loaded.as_ref().map(Option::as_ref).map_err(Clone::clone)
}

fn timeout() -> Duration {
    std::env::var("RANKRUN_DRIVER_TIMEOUT")
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok())
        .unwrap_or(DEFAULT_TIMEOUT)
}

/// A question that the driver has been asked. Several can be open at once.
pub(crate) struct Question<T> {
    asked: Instant,
    answer: Receiver<Result<T, DriverError>>,
    thread: JoinHandle<()>,
}

impl<T: Send + 'static> Question<T> {
    pub(crate) fn ask(
        call: impl FnOnce() -> Result<T, DriverError> + Send + 'static,
    ) -> Result<Self, DriverError> {
        let (sender, answer) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("nvml".into())
            .spawn(move || drop(sender.send(call())))
            .map_err(|error| DriverError::Failed(format!("no thread to call it on: {error}")))?;
        Ok(Self {
            asked: Instant::now(),
            answer,
            thread,
        })
    }

    pub(crate) fn answer(self) -> Result<T, DriverError> {
        let limit = timeout();
        match self
            .answer
            .recv_timeout(limit.saturating_sub(self.asked.elapsed()))
        {
            Ok(answer) => {
                // Joined, so that a caller that goes on to fork has no other thread.
                let _ = self.thread.join();
                answer
            }
            Err(_) => {
                if let Ok(mut abandoned) = ABANDONED.lock() {
                    abandoned.push(self.thread);
                }
                Err(DriverError::Hung(limit))
            }
        }
    }
}

/// Asks one question and waits for it. While an earlier call is still stuck this fails at once,
/// so that a hung driver costs one timeout and not one for each caller.
pub(crate) fn call<T: Send + 'static>(
    question: impl FnOnce(&'static Nvml) -> Result<T, DriverError> + Send + 'static,
) -> Result<Option<T>, DriverError> {
    if ABANDONED
        .lock()
        .is_ok_and(|threads| threads.iter().any(|thread| !thread.is_finished()))
    {
        return Err(DriverError::Hung(timeout()));
    }
    if let Some(Ok(None)) = NVML.get() {
        return Ok(None);
    }
    Question::ask(|| load()?.map(question).transpose())?.answer()
}
