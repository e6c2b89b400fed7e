//! A launcher that someone else started on each node: it finds the coordinator, or is it.

use crate::driver::Driver;
use crate::error::Error;
use crate::listener::Peers;
use crate::supervision::Incoming;
use crate::view::{View, render};
use rankrun_agent::{Config, Remote, StoreListener, interrupted};
use rankrun_control::coordinator::Input;
use rankrun_control::election::{Action, Election, LONGEST_RETRY, Observation};
use rankrun_control::wire::{Envelope, Join, ToAgent, ToCoordinator};
use rankrun_model::{Cause, Kind, State, Summary};
use rankrun_plan::JoinSettings;
use rankrun_scheduler::{Departure, GroupLaunch, Launch};
use rankrun_sys::channel::Inbox;
use rankrun_sys::network::resolve;
use rankrun_sys::process::{self, SignalEvents, Worker};
use rankrun_sys::tasks::{on_thread, timeout};
use rankrun_transport::connect::{ConnectError, Connection, connect, connect_to};
use rankrun_transport::ports::{self, Scope};
use rankrun_transport::{Purpose, Secret, SecretSource, TOKEN_HINT, shared_secret};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::net::TcpListener;
use tokio::sync::watch;

/// The output has been flushed or given up by then.
const LAST_LINES: Duration = Duration::from_secs(2);

/// After a node with another secret, how long one with the right secret is waited for.
const OTHER_NODES: Duration = Duration::from_secs(3);

enum Found {
    Port(TcpListener),
    Coordinator(Connection),
}

async fn find(
    election: &mut Election,
    settings: &JoinSettings,
    secret: &Secret,
    epoch: Instant,
) -> Result<Found, Box<Summary>> {
    let (mut action, mut ips, mut found) = (election.start(), Vec::new(), None);
    loop {
        let observation = match action {
            Action::Listen => {
                let tries = settings
                    .ports
                    .iter()
                    .map(|port| ports::listen(Scope::of(&settings.address), *port));
                let mut errors = Vec::new();
                found = tries
                    .filter_map(|tried| tried.map_err(|error| errors.push(error)).ok())
                    .next()
                    .map(Found::Port);
                match (&found, errors.first()) {
                    (None, Some(error)) => Observation::CannotListen(error.to_string()),
                    _ => Observation::Listening,
                }
            }
            Action::Resolve => {
                ips = resolve(settings.address.as_str()).await;
                let is_this_host = ips.iter().copied().any(ports::is_own)
                    || settings.address.as_str() == process::host_name();
                Observation::Resolved {
                    has_address: !ips.is_empty(),
                    is_this_host,
                }
            }
            Action::Connect { ports } => {
                let targets: Vec<_> = ports
                    .iter()
                    .flat_map(|port| ips.iter().map(|ip| SocketAddr::new(*ip, *port)))
                    .collect();
                match connect(&targets, secret).await {
                    Ok(connection) => {
                        found = Some(Found::Coordinator(connection));
                        Observation::Connected
                    }
                    Err(ConnectError::Unreachable(why) | ConnectError::NotListening(why)) => {
                        Observation::Unreachable(why)
                    }
                    Err(refusal) => Observation::Refused {
                        is_final: refusal.is_final(),
                        is_own_job: refusal.is_from_own_job(),
                        why: refusal.to_string(),
                    },
                }
            }
            Action::Retry { after, report } => {
                if let Some(report) = report {
                    rankrun_sys::report(report);
                }
                tokio::time::sleep(after).await;
                action = election.start();
                continue;
            }
            Action::Coordinate | Action::Join => {
                return Ok(found.expect("the election has observed a listener or a connection"));
            }
            Action::Fail(summary) => return Err((*summary).into()),
        };
        action = election.observe(epoch.elapsed(), observation);
    }
}

pub async fn run(
    launch: &Rc<Launch>,
    group: GroupLaunch<'_>,
    settings: &JoinSettings,
    view: View,
    worker: Rc<Worker>,
    mut signals: SignalEvents,
) -> Result<(Summary, Departure), Error> {
    let (env, job_key) = (launch.env.clone(), settings.job_key.clone());
    let (secret, source) = tokio::select! {
    found = on_thread(move || shared_secret(&env, &job_key)) => found??,
    summary = interrupted(&mut signals) => return Ok((summary, Departure::Replaceable)), };
    let epoch = Instant::now();
    let has_time = || epoch.elapsed() < group.spec.rendezvous.join_timeout;
    let mut election = Election::new(
        Duration::ZERO,
        settings.clone(),
        process::host_name(),
        group.spec.rendezvous.join_timeout,
    );
    loop {
        let found = tokio::select! {
            found = find(&mut election, settings, &secret, epoch) => found,
            summary = interrupted(&mut signals) => Err(summary.into()),
        };
        let config = Config::hosted(
            launch,
            group,
            settings.claim.clone(),
            &settings.job_key,
            &secret,
        );
        let endpoint = group.mode.store_endpoint(group.spec);
        let connection = match found {
            Ok(Found::Coordinator(connection)) => connection,
            Ok(Found::Port(listener)) => {
                let (mut driver, mut store) = (
                    Driver::start(Rc::clone(launch), view, worker)?,
                    StoreListener::new(endpoint, secret.clone())?,
                );
                let (scope, port) = (Scope::of(&settings.address), listener.local_addr()?.port());
                // While rank 0 has the main port, agents need another to connect again.
                let lends_port = settings.store_at_endpoint
                    && group.spec.may_leave_store_to_rank_zero(&launch.env);
                let later = lends_port
                    .then(|| ports::listen_on_free_port(scope))
                    .transpose()?;
                let later_port = later
                    .as_ref()
                    .map(TcpListener::local_addr)
                    .transpose()?
                    .map(|address| address.port());
                let agents =
                    driver.listener(secret.clone(), settings.store_at_endpoint, later_port)?;
                let task = agents.accept_on(listener)?;
                tokio::task::spawn_local(watch_peers(
                    agents.peers.subscribe(),
                    source,
                    driver.inbox.clone(),
                ));
                later
                    .map(|listener| agents.accept_on(listener))
                    .transpose()?;
                if settings.store_at_endpoint {
                    store.share(port, task, move || {
                        agents.accept_on(ports::listen(scope, port)?)
                    });
                    let (rival, inbox) = (
                        find_rival(
                            settings.clone(),
                            secret,
                            driver.identity,
                            config.join.clone(),
                        ),
                        driver.inbox.clone(),
                    );
                    tokio::task::spawn_local(async move {
                        rival
                            .await
                            .map(|summary| inbox.send(Incoming::Input(Input::GiveUp(summary))))
                    });
                }
                driver.host_agent(config, store)?;
                return Ok(driver.run(signals).await);
            }
            Err(summary) => {
                let _ = writeln!(
                    std::io::stderr(),
                    "{}",
                    render(|| (view.closing)(&summary, None))
                );
                let departure = if summary.state == State::Stopped {
                    Departure::Replaceable
                } else {
                    Departure::Decided
                };
                return Ok((*summary, departure));
            }
        };
        let port = connection.secure.stream.peer_addr()?.port();
        let remote = Remote {
            config,
            endpoint,
            secret: secret.clone(),
            coordinator_name: Some(settings.address.as_str().into()),
            shows_ranks: true,
        };
        // The coordinator may have been one that is being replaced.
        let (exit, hub) = match remote
            .run(connection, Rc::clone(&worker), &mut signals)
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotConnected && has_time() => continue,
            Ok((exit, _)) if exit.may_retry && has_time() => continue,
            ended => ended?,
        };
        if !(exit.was_told && exit.run.is_none() && election.try_other_ports(epoch.elapsed(), port))
        {
            hub.print(render(|| (view.closing)(&exit.summary, exit.run.as_ref())));
            tokio::select! { () = hub.flush_consoles() => {}, () = tokio::time::sleep(LAST_LINES) => {} }
            let departure = match (exit.is_replaceable, exit.was_told) {
                (true, _) => Departure::Replaceable,
                (false, true) => Departure::Told,
                (false, false) => Departure::Decided,
            };
            return Ok((exit.summary, departure));
        }
    }
}

/// Where hosts share no secret, both sides say so at once. Once a host has proved the key, in this
/// job or an earlier one, a wrong secret is a stranger's, who must not be able to end the job.
async fn watch_peers(
    mut peers: watch::Receiver<Peers>,
    source: SecretSource,
    inbox: Inbox<Incoming>,
) -> Option<()> {
    let first = *peers
        .wait_for(|peers| peers.has_proved || peers.has_other_secret.is_some())
        .await
        .ok()?;
    let own = source.clone();
    if let Some(peer) = first.has_other_secret
        && on_thread(move || own.may_be_unshared()).await.ok()?
        && timeout(OTHER_NODES, peers.wait_for(|peers| peers.has_proved))
            .await
            .is_err()
    {
        let what = format!(
            "rendezvous failed: the node at {peer} shares no secret with {}",
            process::host_name()
        );
        inbox.send(Incoming::Input(Input::GiveUp(Summary::failure(
            Cause::new(Kind::Rendezvous, what).advise(TOKEN_HINT),
        ))));
    }
    peers.wait_for(|peers| peers.has_proved).await.ok()?;
    on_thread(move || source.mark_shared()).await.ok()
}

/// A second node 0 would wait for ever on its own host, so it asks whoever is at the address.
/// That may be itself, behind a Kubernetes service.
async fn find_rival(
    settings: JoinSettings,
    secret: Secret,
    identity: u64,
    join: Join,
) -> Option<Summary> {
    loop {
        let ips = resolve(settings.address.as_str()).await;
        if ips.iter().copied().any(ports::is_own) {
            return None;
        }
        if let Some(ip) = ips.first()
            && let Ok(mut connection) = connect_to(
                (*ip, settings.ports[0]).into(),
                secret.clone(),
                Purpose::Messages,
            )
            .await
        {
            if connection.welcome.coordinator == identity {
                return None;
            }
            connection
                .secure
                .write(&Envelope::alone(ToCoordinator::Join(join)))
                .await
                .ok()?;
            let answer: Envelope<ToAgent> = connection.secure.read().await.ok()?;
            return if let ToAgent::Finish(summary) = answer.body {
                Some(summary).filter(|refusal| refusal.exit_code != 0)
            } else {
                None
            };
        }
        tokio::time::sleep(LONGEST_RETRY).await;
    }
}
