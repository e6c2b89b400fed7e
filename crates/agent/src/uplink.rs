//! Carries a remote agent's messages, on the supervision thread, and replaces their connection.

use crate::agent::{Outgoing, Uplink};
use rankrun_control::supervisor::Input;
use rankrun_control::wire::{Envelope, ToCoordinator};
use rankrun_sys::Ignore;
use rankrun_sys::channel::Inbox;
use rankrun_transport::Purpose;
use rankrun_transport::connect::{Redial, RedialError};
use rankrun_transport::frame::{self, Received};
use rankrun_transport::secure::{Detached, Secure};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::{JoinHandle, JoinSet};

struct Carrier {
    sender: UnboundedSender<Envelope<ToCoordinator>>,
    task: JoinHandle<()>,
    socket: OwnedFd,
}

impl Carrier {
    fn start(connection: Secure, inbox: Inbox<Input>) -> io::Result<Self> {
        let ((sender, outgoing), socket) = (
            mpsc::unbounded_channel(),
            connection.stream.as_fd().try_clone_to_owned()?,
        );
        let wrap = |received| match received {
            Received::Message(envelope) => Input::Message(envelope),
            Received::Event(event) => Input::Connection(event),
        };
        let task =
            tokio::spawn(async move { frame::exchange(connection, outgoing, &inbox, wrap).await });
        Ok(Self {
            sender,
            task,
            socket,
        })
    }
}

/// Ends once the supervisor's last message has left.
pub async fn carry(
    first: Detached,
    redial: Redial,
    Uplink {
        incoming,
        mut outgoing,
    }: Uplink,
) -> io::Result<()> {
    let (mut current, mut attempts) = (
        Carrier::start(first.attach()?, incoming.clone())?,
        JoinSet::new(),
    );
    // The coordinator takes a closed connection for the agent's death, so one stays open while it is replaced.
    let mut _replaced = None;
    loop {
        tokio::select! {
            order = outgoing.recv() => match order {
                Some(Outgoing::Message(envelope)) => drop(current.sender.send(envelope)),
                Some(Outgoing::Reconnect { follows: true }) => drop(attempts.spawn(redial.clone().follow())),
                Some(Outgoing::Reconnect { follows: false }) => drop(attempts.spawn(redial.clone().connect(Purpose::Messages))),
                None => break,
            },
            Some(Ok(attempt)) = attempts.join_next() => match attempt.map(|stream| Carrier::start(stream, incoming.clone()).ignore("taking a new connection")) {
                Ok(Some(new)) => {
                    current.task.abort();
                    (_replaced, attempts) = (Some(std::mem::replace(&mut current, new).socket), JoinSet::new());
                    incoming.deliver(Input::Reconnected).await;
                }
                Err(RedialError::Gone) => incoming.deliver(Input::Refused).await,
                Ok(None) | Err(RedialError::NoAnswer) => {}
            },
        }
    }
    drop(current.sender);
    Ok(current.task.await?)
}
