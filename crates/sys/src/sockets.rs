//! This host's TCP connections and who has them, from `/proc` and from `sock_diag(7)`.

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::{FDTarget, Process};
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const TCP_ESTABLISHED: u8 = 1;
const TCP_LISTEN: u8 = 10;
/// The sizes of `nlmsghdr` and `inet_diag_msg`.
const HEADER: usize = 16;
const MESSAGE: usize = 72;

pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn inodes(process: &Process) -> Vec<u64> {
    let files = process.fd().into_iter().flatten().flatten();
    files
        .filter_map(|file| {
            if let FDTarget::Socket(inode) = file.target {
                Some(inode)
            } else {
                None
            }
        })
        .collect()
}

/// The open connections in the network namespace of `process`.
fn table(process: &Process) -> impl Iterator<Item = TcpNetEntry> + use<> {
    let entries = [process.tcp(), process.tcp6()]
        .into_iter()
        .flatten()
        .flatten();
    entries.filter(|entry| entry.state == TcpState::Established)
}

/// The near ends of the connections that any of `pids` has to `port`, in whichever namespace it is.
pub fn connected_to(port: u16, pids: &[u32]) -> Vec<SocketAddr> {
    let (mut owned, mut namespaces) = (HashSet::new(), HashMap::new());
    for process in pids.iter().flat_map(|pid| Process::new(*pid as i32)) {
        owned.extend(inodes(&process));
        namespaces.insert(
            std::fs::read_link(format!("/proc/{}/ns/net", process.pid)).ok(),
            process,
        );
    }
    let entries = namespaces.values().flat_map(table);
    entries
        .filter(|entry| entry.remote_address.port() == port && owned.contains(&entry.inode))
        .map(|entry| canonical(entry.local_address))
        .collect()
}

/// The user who has the connection from `near` to one of `far`. This reads the whole table.
pub fn search_owner(near: SocketAddr, far: &[SocketAddr]) -> Option<u32> {
    let is_it = |entry: &TcpNetEntry| {
        canonical(entry.local_address) == near && far.contains(&canonical(entry.remote_address))
    };
    table(&Process::myself().ok()?)
        .find(is_it)
        .map(|entry| entry.uid)
}

/// An `inet_diag_msg` with its attributes.
struct Diagnosis(Vec<u8>);

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

impl Diagnosis {
    fn uid(&self) -> Option<u32> {
        field(&self.0, 64).map(u32::from_ne_bytes)
    }

    /// A socket that no process has open any more has none.
    fn inode(&self) -> Option<u64> {
        field(&self.0, 68)
            .map(u32::from_ne_bytes)
            .filter(|inode| *inode != 0)
            .map(u64::from)
    }

    /// The number at this offset of `tcp_info`.
    fn info(&self, at: usize) -> Option<u32> {
        let mut attributes = self.0.get(MESSAGE..)?;
        while u16::from_ne_bytes(field(attributes, 2)?) != INET_DIAG_INFO {
            let length = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
            attributes = attributes.get(length.next_multiple_of(4).max(4)..)?;
        }
        field(attributes, 4 + at).map(u32::from_ne_bytes)
    }

    /// The time since data last went either way.
    fn silence(&self) -> Option<Duration> {
        Some(Duration::from_millis(
            self.info(44)?.min(self.info(52)?).into(),
        ))
    }

    /// The smoothed one, if this end has sent data within `time`.
    fn round_trip(&self, time: Duration) -> Option<Duration> {
        let has_sent = Duration::from_millis(self.info(44)?.into()) < time;
        Some(Duration::from_micros(self.info(68)?.into()))
            .filter(|round_trip| has_sent && !round_trip.is_zero())
    }

    fn data_segments_sent(&self) -> Option<u32> {
        self.info(156)
    }

    /// Whether both ends have the same address.
    fn is_local(&self) -> bool {
        self.0.get(8..24) == self.0.get(24..40)
    }
}

/// Asks about one connection, or with `None` about all that are established.
fn diagnose(family: libc::c_int, ends: Option<[SocketAddr; 2]>) -> Option<Vec<Diagnosis>> {
    let flags = libc::NLM_F_REQUEST | if ends.is_none() { libc::NLM_F_DUMP } else { 0 };
    let mut id = [0; 48];
    for (index, end) in ends.iter().flatten().enumerate() {
        id[2 * index..][..2].copy_from_slice(&end.port().to_be_bytes());
        match end.ip() {
            IpAddr::V4(ip) => id[4 + 16 * index..][..4].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => id[4 + 16 * index..][..16].copy_from_slice(&ip.octets()),
        }
    }
    // This is INET_DIAG_NOCOOKIE.
    id[40..].fill(0xFF);
    let established = 1_u32 << TCP_ESTABLISHED;
    let request = [
        &72_u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(flags as u16).to_ne_bytes(),
        &[0; 8],
        &[
            family as u8,
            libc::IPPROTO_TCP as u8,
            1 << (INET_DIAG_INFO - 1),
            0,
        ],
        &established.to_ne_bytes(),
        &id,
    ];
    let kernel = socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkSockDiag,
    );
    let (mut kernel, mut found, mut buffer) = (File::from(kernel.ok()?), Vec::new(), [0; 8192]);
    kernel.write_all(&request.concat()).ok()?;
    loop {
        let length = kernel.read(&mut buffer).ok()?;
        let mut rest = &buffer[..length];
        while let Some(length) = field(rest, 0).map(u32::from_ne_bytes) {
            if u16::from_ne_bytes(field(rest, 4)?) != SOCK_DIAG_BY_FAMILY {
                return Some(found);
            }
            found.push(Diagnosis(rest.get(HEADER..length as usize)?.into()));
            rest = rest
                .get((length as usize).next_multiple_of(4)..)
                .unwrap_or_default();
        }
        if ends.is_some() {
            return Some(found);
        }
    }
}

fn connection(near: SocketAddr, far: SocketAddr) -> Option<Diagnosis> {
    let family = if near.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    };
    diagnose(family, Some([near, far]))?.pop()
}

/// Whether the kernel holds this connection for a server on this host that has not accepted it.
pub fn is_unaccepted(server: SocketAddr, client: SocketAddr) -> bool {
    connection(server, client)
        .is_some_and(|found| found.0[1] == TCP_ESTABLISHED && found.inode().is_none())
}

/// The user who has the connection from `near` to `far`, in microseconds. `None` also where the
/// kernel lacks `sock_diag`.
pub fn owner(near: SocketAddr, far: SocketAddr) -> Option<u32> {
    let found = connection(near, far)?;
    // Without such a connection, the kernel answers with whatever listens on that port.
    found
        .inode()
        .filter(|_| found.0[1] != TCP_LISTEN)
        .and(found.uid())
}

fn established() -> impl Iterator<Item = Diagnosis> {
    [libc::AF_INET, libc::AF_INET6]
        .into_iter()
        .flat_map(|family| diagnose(family, None))
        .flatten()
}

/// What a process sends on one connection to another host.
pub struct Sending {
    pub inode: u64,
    pub round_trip: Option<Duration>,
    /// The segments with data so far. The count wraps around.
    pub segments: u32,
}

/// A process's connections to other hosts. Those on which it has sent within `time` have a round trip.
pub fn sending(pid: u32, time: Duration) -> Vec<Sending> {
    let own = Process::new(pid as i32)
        .into_iter()
        .flat_map(|process| inodes(&process));
    let own: HashSet<u64> = own.collect();
    let read = |socket: Diagnosis| {
        Some(Sending {
            inode: socket.inode().filter(|inode| own.contains(inode))?,
            round_trip: socket.round_trip(time),
            segments: socket.data_segments_sent()?,
        })
    };
    established()
        .filter(|socket| !socket.is_local())
        .filter_map(read)
        .collect()
}

/// Those of `pids` with a connection that has carried data within `time`.
pub fn recently_active(pids: &[u32], time: Duration) -> Vec<u32> {
    let active: HashSet<u64> = established()
        .filter(|socket| socket.silence().is_some_and(|silence| silence < time))
        .filter_map(|socket| socket.inode())
        .collect();
    let is_active = |pid: &u32| {
        Process::new(*pid as i32)
            .is_ok_and(|process| inodes(&process).iter().any(|inode| active.contains(inode)))
    };
    pids.iter().copied().filter(is_active).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn a_connection_has_an_owner_only_while_it_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let far = listener.local_addr().unwrap();
        let mut client = TcpStream::connect(far).unwrap();
        let (near, user, pid) = (
            client.local_addr().unwrap(),
            crate::process::user_id(),
            std::process::id(),
        );
        client.write_all(b"x").unwrap();
        assert_eq!(owner(near, far), Some(user));
        assert_eq!(search_owner(near, &[far]), Some(user));
        assert_eq!(connected_to(far.port(), &[pid]), [near]);
        assert_eq!(recently_active(&[pid], Duration::from_secs(600)), [pid]);
        assert_eq!(owner(far, "127.0.0.1:9".parse().unwrap()), None);
        drop(client);
        assert_eq!((owner(near, far), search_owner(near, &[far])), (None, None));
    }
}
