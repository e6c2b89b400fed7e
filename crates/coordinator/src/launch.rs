//! What the launcher does in each launch mode.

use crate::driver::Driver;
use crate::error::Error;
use crate::join;
use crate::view::View;
use rankrun_agent::{Config, StoreListener};
use rankrun_control::coordinator::Input;
use rankrun_model::{Cause, Environment, EventKind, ExitStatus, Kind, Summary, exit_code};
use rankrun_output::debug_log;
use rankrun_plan::{JoinSettings, LaunchMode, RankRequest};
use rankrun_rundir::RunDir;
use rankrun_scheduler::{Departure, GroupLaunch, Launch};
use rankrun_sys::Ignore;
use rankrun_sys::process::Parent;
use rankrun_sys::process::{self, SignalEvents, Worker};
use rankrun_text as text;
use rankrun_transport::ports::{self, Scope};
use rankrun_transport::{BUILD, Secret, shared_secret};
use std::rc::Rc;

/// Runs the job and exits with its status. Call it before any thread exists.
///
/// `parent` is the process that was started, where this one works for it.
pub fn launch(launch: Launch, view: View, parent: Option<Parent>) -> ! {
    debug_log::mask(launch.job.masker(&launch.env));
    tracing::debug!(modes = ?launch.modes, "rankrun {BUILD} starts a job");
    let launch = Rc::new(launch);
    let work = async |worker, signals| match run(&launch, view, worker, signals).await {
        Ok((summary, departure)) => {
            pass_error_on(&summary, &launch.env);
            rankrun_scheduler::kubernetes::write_termination_message(&summary, &launch.env);
            launch.allocation.exit_status(summary.exit_code, departure)
        }
        Err(error) => {
            rankrun_sys::report(format_args!("error: {}", text::with_causes(&error)));
            error.exit_code()
        }
    };
    process::run_guarded(&launch.job.stop_signals(), parent, on_worker_killed, work)
}

/// Runs in the guard. The worker's note is the run directory.
fn on_worker_killed(run_dir: &str, status: ExitStatus) -> u8 {
    let (what, dir) = (
        rankrun_agent::report_killed_worker(status),
        RunDir::at(text::to_path(run_dir)),
    );
    if !run_dir.is_empty() && matches!(dir.summary(), Ok(None)) {
        let cause = Cause::new(Kind::NodeLost, what).on(process::host_name());
        let summary = Summary {
            attempts: dir.logs().attempts().len() as u32,
            ..Summary::failure(cause)
        };
        dir.write_json("summary.json", &summary)
            .ignore("recording the outcome");
    }
    exit_code::LAUNCH
}

/// A scheduler such as TorchX names a file for the launcher's own error, as torchrun does for ranks.
fn pass_error_on(summary: &Summary, env: &Environment) {
    let Some((cause, path)) = summary.cause.as_ref().zip(
        env.get("TORCHELASTIC_ERROR_FILE")
            .filter(|path| !path.is_empty()),
    ) else {
        return;
    };
    let extra = serde_json::json!({"py_callstack": cause.evidence.join("\n"), "timestamp": jiff::Timestamp::now().as_second().to_string()});
    let error = serde_json::json!({"message": {"message": cause.what, "extraInfo": extra, "errorCode": summary.exit_code}});
    if let Err(error) = std::fs::write(text::to_path(path), error.to_string()) {
        rankrun_sys::report(format_args!(
            "warning: cannot write TORCHELASTIC_ERROR_FILE: {error}"
        ));
    }
}

async fn run(
    launch: &Rc<Launch>,
    view: View,
    worker: Rc<Worker>,
    signals: SignalEvents,
) -> Result<(Summary, Departure), Error> {
    let driver = match launch.hosted_group() {
        Some(
            group @ GroupLaunch {
                mode: LaunchMode::Join(settings),
                ..
            },
        ) => return join::run(launch, group, settings, view, worker, signals).await,
        Some(group) => start_alone(launch, group, view, worker).await?,
        None if let Some(LaunchMode::Join(settings)) = launch.modes.first() => {
            await_agents(launch, settings, view, worker)?
        }
        None => start_agents(launch, view, worker)?,
    };
    Ok(driver.run(signals).await)
}

async fn start_alone(
    launch: &Rc<Launch>,
    group: GroupLaunch<'_>,
    view: View,
    worker: Rc<Worker>,
) -> Result<Driver, Error> {
    let (mut driver, mut endpoint) = (
        Driver::start(Rc::clone(launch), view, worker)?,
        group.mode.store_endpoint(group.spec),
    );
    // Without a port torchrun passes over the address, so one of another host must not break the job.
    if let (Some(given), None) = (&endpoint.address, endpoint.port)
        && !rankrun_sys::network::resolve(given.as_str())
            .await
            .into_iter()
            .any(ports::is_own)
    {
        let text =
            format!("warning: {given} is not an address of this host; the ranks meet on loopback");
        driver.tell(Input::Event(group.id, EventKind::Notice { text }));
        endpoint.address = None;
    }
    let secret = Secret::generate()?;
    driver.host_agent(
        Config::hosted(launch, group, RankRequest::NodeRank(0), "", &secret),
        StoreListener::new(endpoint, secret)?,
    )?;
    Ok(driver)
}

/// For a job with roles whose agents others start.
fn await_agents(
    launch: &Rc<Launch>,
    settings: &JoinSettings,
    view: View,
    worker: Rc<Worker>,
) -> Result<Driver, Error> {
    let (secret, _) = shared_secret(&launch.env, &settings.job_key)?;
    let listener =
        ports::listen(Scope::Everywhere, settings.ports[0]).map_err(|source| Error::Listen {
            ports: None,
            source,
        })?;
    let driver = Driver::start(Rc::clone(launch), view, worker)?;
    driver.listener(secret, false, None)?.accept_on(listener)?;
    Ok(driver)
}

fn start_agents(launch: &Rc<Launch>, view: View, worker: Rc<Worker>) -> Result<Driver, Error> {
    let is_local = launch.modes.iter().all(|mode| *mode == LaunchMode::Local);
    let scope = if is_local {
        Scope::LOOPBACK
    } else {
        Scope::Everywhere
    };
    let named = launch
        .job
        .groups
        .iter()
        .find_map(|group| group.network.coordinator_port);
    let ports = named.or(launch.allocation.open_ports());
    let listener = match ports {
        Some(range) => ports::listen_among(scope, range.first..=range.last),
        None => ports::listen_on_free_port(scope),
    };
    let (listener, secret) = (
        listener.map_err(|source| Error::Listen { ports, source })?,
        Secret::generate()?,
    );
    let (mut driver, port) = (
        Driver::start(Rc::clone(launch), view, worker)?,
        listener.local_addr()?.port(),
    );
    driver
        .listener(secret.clone(), false, None)?
        .accept_on(listener)?;
    driver.start_agents(secret, port);
    Ok(driver)
}
