//! Reaches a coordinator whose address and port are among several.

use crate::secure::Secure;
use crate::{HandshakeError, Purpose, Secret, Welcome};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Each address has this long alone before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(100);

pub struct Connection {
    pub secure: Secure,
    pub welcome: Welcome,
}

pub enum ConnectError {
    Unreachable(String),
    /// The host has answered, and nothing listens on the port.
    NotListening(String),
    Refused(SocketAddr, HandshakeError),
}

impl ConnectError {
    /// Whether the job's own coordinator has refused, so that no other port can be the right one.
    pub fn is_from_own_job(&self) -> bool {
        matches!(
            self,
            Self::Refused(_, HandshakeError::Secret { is_same_job: true })
        )
    }

    /// Whether trying again could not help.
    pub fn is_final(&self) -> bool {
        matches!(
            self,
            Self::Refused(
                _,
                HandshakeError::Secret { .. } | HandshakeError::Version { .. }
            )
        )
    }
}

impl std::fmt::Display for ConnectError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unreachable(why) | Self::NotListening(why) => why.fmt(f),
            Self::Refused(address, refusal) => write!(f, "at {address}, {refusal}"),
        }
    }
}

pub async fn connect_to(
    address: SocketAddr,
    secret: Secret,
    purpose: Purpose,
) -> Result<Connection, ConnectError> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    let stream = connected
        .map_err(io::Error::from)
        .flatten()
        .map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => {
                ConnectError::NotListening(format!("{address}: {error}"))
            }
            _ => ConnectError::Unreachable(format!("{address}: {error}")),
        })?;
    // Dialling a port of the ephemeral range on this host can connect a socket to itself.
    if stream.local_addr().is_ok_and(|own| own == address) {
        return Err(ConnectError::NotListening(format!(
            "{address}: nothing listens there"
        )));
    }
    let (secure, welcome) = crate::greet(stream, &secret, purpose)
        .await
        .map_err(|refusal| ConnectError::Refused(address, refusal))?;
    Ok(Connection { secure, welcome })
}

/// The way back to a coordinator that has been reached before.
#[derive(Clone)]
pub struct Redial {
    /// Its clones share it, so that all follow to a new coordinator.
    target: Arc<Mutex<Target>>,
    secret: Secret,
    /// The job's name and port, at which a launcher may take the coordinator's place.
    endpoint: Option<(String, u16)>,
}

#[derive(Clone)]
struct Target {
    /// In the order in which they are tried.
    addresses: Vec<SocketAddr>,
    coordinator: u64,
}

impl Target {
    fn of(Connection { secure, welcome }: &Connection) -> io::Result<Self> {
        let first = secure.stream.peer_addr()?;
        let later = welcome
            .later_port
            .map(|port| SocketAddr::new(first.ip(), port));
        Ok(Self {
            addresses: later.into_iter().chain([first]).collect(),
            coordinator: welcome.coordinator,
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum RedialError {
    /// Its host has answered, and it is not there.
    Gone,
    NoAnswer,
}

impl Redial {
    /// `name` is the one under which the coordinator was found, where others start it.
    pub fn new(connection: &Connection, secret: Secret, name: Option<String>) -> io::Result<Self> {
        let port = connection.secure.stream.peer_addr()?.port();
        Ok(Self {
            target: Arc::new(Mutex::new(Target::of(connection)?)),
            secret,
            endpoint: name.map(|name| (name, port)),
        })
    }

    fn target(&self) -> MutexGuard<'_, Target> {
        self.target.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It changes when [`Self::follow`] has found another.
    pub fn coordinator(&self) -> u64 {
        self.target().coordinator
    }

    /// Whichever coordinator with the job's secret has the job's name and port now.
    async fn connect_by_name(&self) -> Option<Secure> {
        let (name, port) = self.endpoint.as_ref()?;
        for ip in rankrun_sys::network::resolve(name).await {
            if let Ok(connection) =
                connect_to((ip, *port).into(), self.secret.clone(), Purpose::Messages).await
            {
                *self.target() = Target::of(&connection).ok()?;
                return Some(connection.secure);
            }
        }
        None
    }

    /// As [`Self::connect`] for messages, but the coordinator's replacement will do too.
    pub async fn follow(self) -> Result<Secure, RedialError> {
        let mut known = std::pin::pin!(self.clone().connect(Purpose::Messages));
        let mut named = std::pin::pin!(self.connect_by_name());
        // Either may take long: an address that has gone is silent, and so may a name server be.
        tokio::select! {
            found = &mut named => match found {
                Some(secure) => Ok(secure),
                None => known.await,
            },
            found = &mut known => match found {
                Ok(secure) => Ok(secure),
                Err(failure) => named.await.ok_or(failure),
            },
        }
    }

    pub async fn connect(self, purpose: Purpose) -> Result<Secure, RedialError> {
        let (
            mut failure,
            Target {
                addresses,
                coordinator,
            },
        ) = (RedialError::Gone, self.target().clone());
        for address in addresses {
            match self.connect_at(address, coordinator, purpose).await {
                Err(RedialError::Gone) => {}
                Err(RedialError::NoAnswer) => failure = RedialError::NoAnswer,
                connected => return connected,
            }
        }
        Err(failure)
    }

    async fn connect_at(
        &self,
        address: SocketAddr,
        coordinator: u64,
        purpose: Purpose,
    ) -> Result<Secure, RedialError> {
        match connect_to(address, self.secret.clone(), purpose)
            .await
            .inspect_err(|error| tracing::debug!(%error, "cannot connect again"))
        {
            Ok(connection) if connection.welcome.coordinator == coordinator => {
                Ok(connection.secure)
            }
            Err(ConnectError::Unreachable(_)) => Err(RedialError::NoAnswer),
            // A suspended coordinator accepts the connection and then says nothing.
            Err(ConnectError::Refused(_, HandshakeError::Stranger(error)))
                if error.kind() != io::ErrorKind::UnexpectedEof
                    && error.kind() != io::ErrorKind::InvalidData =>
            {
                Err(RedialError::NoAnswer)
            }
            _ => Err(RedialError::Gone),
        }
    }
}

/// The first connection that opens, with earlier addresses preferred; else the most telling failure.
pub async fn connect(
    addresses: &[SocketAddr],
    secret: &Secret,
) -> Result<Connection, ConnectError> {
    tracing::debug!(?addresses, "connecting to the coordinator");
    let (mut waiting, mut tries) = (addresses.iter(), JoinSet::new());
    let (mut unreachable, mut refused) = (Vec::new(), None::<ConnectError>);
    loop {
        if let Some(address) = waiting.next() {
            tries.spawn_local(connect_to(*address, secret.clone(), Purpose::Messages));
        }
        let timeout = if waiting.len() > 0 {
            HEAD_START
        } else {
            4 * CONNECT_TIMEOUT
        };
        match tokio::time::timeout(timeout, tries.join_next()).await {
            Ok(Some(Ok(Ok(line)))) => return Ok(line),
            Ok(Some(Ok(Err(ConnectError::Unreachable(why) | ConnectError::NotListening(why))))) => {
                unreachable.push(why)
            }
            Ok(Some(Ok(Err(refusal)))) => {
                let weight = |error: &ConnectError| (error.is_from_own_job(), error.is_final());
                refused = refused
                    .filter(|earlier| weight(earlier) >= weight(&refusal))
                    .or(Some(refusal))
            }
            Ok(None) => {
                return Err(
                    refused.unwrap_or(ConnectError::Unreachable(rankrun_text::listed(
                        &unreachable,
                    ))),
                );
            }
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}
