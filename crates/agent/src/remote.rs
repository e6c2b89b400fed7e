//! An agent whose coordinator is in another process.

use crate::agent::{Agent, StoreListener};
use crate::context::Config;
use rankrun_control::supervisor::AgentExit;
use rankrun_model::{Signal, Summary};
use rankrun_output::{Chunk, Hub, Sink, Stream};
use rankrun_plan::StoreEndpoint;
use rankrun_rundir::Logs;
use rankrun_sys::Ignore;
use rankrun_sys::process::{SignalEvent, SignalEvents, Worker};
use rankrun_transport::connect::{Connection, Redial, connect_to};
use rankrun_transport::output_frame::OutputFrame;
use rankrun_transport::output_sender::OutputSender;
use rankrun_transport::{Purpose, Secret};
use std::io;
use std::net::Shutdown;
use std::rc::Rc;
use std::time::Duration;

/// For the last messages to leave before the process exits.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// The connection for output, as a sink.
struct Shipper {
    sender: OutputSender,
    /// The coordinator shows our ranks on its console.
    for_console: bool,
}

impl Shipper {
    fn ship(&mut self, output_frame: &OutputFrame, bytes: &[u8]) -> io::Result<()> {
        self.sender.send(output_frame.with(bytes)?)
    }
}

impl Sink for Shipper {
    fn begin(&mut self, stream: &Stream) -> io::Result<()> {
        self.ship(
            &OutputFrame::Begin {
                stream: stream.id,
                console: stream.route.console.clone().filter(|_| self.for_console),
                file: stream
                    .route
                    .files
                    .iter()
                    .find(|file| file.by_coordinator)
                    .cloned(),
            },
            &[],
        )
    }

    fn write(&mut self, stream: &Stream, chunk: &Chunk) -> io::Result<()> {
        self.ship(
            &OutputFrame::Data {
                stream: stream.id,
                offset: chunk.offset,
                time: chunk.time,
            },
            &chunk.bytes,
        )
    }

    fn end(&mut self, stream: &Stream) {
        // A closed connection ends its streams too.
        self.ship(&OutputFrame::End { stream: stream.id }, &[])
            .ignore("ending a stream");
    }

    fn idle(&mut self) -> Option<Duration> {
        self.sender.flush().ignore("shipping output");
        None
    }

    fn take_dropped(&mut self) -> Option<(u64, String)> {
        Some((
            self.sender.take_unacknowledged(),
            "the coordinator was lost".into(),
        ))
        .filter(|(bytes, _)| *bytes > 0)
    }
}

pub struct Remote {
    pub config: Config,
    pub endpoint: StoreEndpoint,
    pub secret: Secret,
    /// The name under which the coordinator was found, where others start it.
    pub coordinator_name: Option<String>,
    /// This process has a console for its own ranks, so the coordinator's leaves them out.
    pub shows_ranks: bool,
}

impl Remote {
    pub async fn run(
        self,
        connection: Connection,
        worker: Rc<Worker>,
        signals: &mut SignalEvents,
    ) -> io::Result<(AgentExit, Rc<Hub>)> {
        let Self {
            mut config,
            endpoint,
            secret,
            coordinator_name,
            shows_ranks,
        } = self;
        let (purpose, supervision) = (Purpose::Output(config.join.agent), worker.supervision()?);
        let redial = Redial::new(&connection, secret.clone(), coordinator_name)?;
        let stream = &connection.secure.stream;
        let first = connect_to(stream.peer_addr()?, secret.clone(), purpose).await;
        let first = first.map_err(|failure| {
            io::Error::new(
                io::ErrorKind::NotConnected,
                format!("cannot open the connection for output: {failure}"),
            )
        })?;
        let (sender, output) = OutputSender::new(
            first.secure.detach()?,
            redial.clone(),
            purpose,
            supervision.clone(),
        )?;
        // Without a spool, output is still shipped while the coordinator keeps up.
        let spool = worker
            .temp_dir
            .path()
            .unwrap_or("/dev/null".into())
            .join("spool");
        let sender = Shipper {
            sender,
            for_console: !shows_ranks,
        };
        let hub = Hub::for_agent(Logs::under(&spool), sender, shows_ranks)?;
        config.join.link_address = Some(stream.local_addr()?.ip().to_canonical());
        config.shipping = Some(output.clone());
        let (agent, uplink) = Agent::start(
            config,
            StoreListener::new(endpoint, secret)?,
            worker,
            Rc::clone(&hub),
        )?;
        let link = supervision.spawn(crate::uplink::carry(
            connection.secure.detach()?,
            redial,
            uplink,
        ));
        let exit = agent.run(signals).await;
        output.job_has_ended(exit.was_told);
        tokio::select! {
            losses = hub.flush() => for loss in losses { hub.say(&format!("warning: {loss}")); },
            _ = interrupted(signals) => {}
        }
        output.close(Shutdown::Write);
        if !exit.was_told && !shows_ranks {
            keep_spool(&spool, &hub);
        }
        tokio::time::timeout(SHUTDOWN_TIMEOUT, link)
            .await
            .ignore("sending the last messages");
        Ok((exit, hub))
    }
}

/// The run directory may lack the last output of a node that lost its coordinator.
fn keep_spool(spool: &std::path::Path, hub: &Hub) {
    let Some(kept) = spool
        .parent()
        .map(|temp_dir| temp_dir.with_extension("logs"))
    else {
        return;
    };
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    if std::fs::set_permissions(spool, private)
        .and_then(|()| std::fs::rename(spool, &kept))
        .is_ok()
    {
        hub.say(&format!(
            "the output of {} is kept there in {}",
            rankrun_sys::process::host_name(),
            kept.display()
        ));
    }
}

/// Ends with the outcome if a signal ends the job before there is an agent to take it.
pub async fn interrupted(signals: &mut SignalEvents) -> Summary {
    loop {
        match signals.recv().await {
            Some(SignalEvent::Interrupt(interrupt)) => {
                return Summary::stopped_by(interrupt.signal, None);
            }
            Some(SignalEvent::GuardGone) | None => {
                return Summary::stopped_by(Signal::KILL, None);
            }
            Some(_) => {}
        }
    }
}
