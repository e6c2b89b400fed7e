//! Keeps a role's ports from other jobs on the host, also while its program does not listen.

use rankrun_model::{Cause, Kind, Stage};
use rankrun_transport::ports::{self, Scope};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Each is a name in the abstract socket namespace. That is as wide as the ports themselves, needs
/// no file, and is given up when this process ends.
#[derive(Default)]
pub struct ReservedPorts(RefCell<BTreeMap<u16, UnixDatagram>>);

fn reserve(port: u16) -> std::io::Result<UnixDatagram> {
    let name = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!(
        "rankrun-port-{port}"
    ))?)?;
    ports::listen(Scope::Everywhere, port).map(|_| name)
}

impl ReservedPorts {
    /// Gives up all others. The result is those that are in use.
    fn keep(&self, wanted: &[u16]) -> Vec<u16> {
        let mut held = self.0.borrow_mut();
        held.retain(|port, _| wanted.contains(port));
        let missing = Vec::from_iter(
            wanted
                .iter()
                .copied()
                .filter(|port| !held.contains_key(port)),
        );
        missing
            .into_iter()
            .filter(|port| reserve(*port).map(|name| held.insert(*port, name)).is_err())
            .collect()
    }

    /// A node that has joined after the ports were chosen reserves them before its first attempt.
    pub fn follow(&self, stage: &Stage, host: &str) -> Result<Vec<u16>, Cause> {
        match stage {
            Stage::ReservePorts(wanted) => Ok(self.keep(wanted)),
            Stage::Before {
                endpoints: Some(endpoints),
                ..
            } => match self.keep(&Vec::from_iter(endpoints.own.ports.values().copied()))[..] {
                [] => Ok(Vec::new()),
                [port, ..] => Err(Cause::new(
                    Kind::CheckFailed,
                    format!("the role's port {port} is in use on {host}"),
                )
                .on(host)),
            },
            _ => Ok(Vec::new()),
        }
    }
}
