//! Ranks that `srun` or `mpirun` must start, so that `MPI_Init` finds its peers.
//!
//! The launcher starts `rankrun shim` for each rank. The shim fetches the rank's plan and streams
//! from the node's agent, starts the program with PMI's variables and descriptors, and reports
//! its exit.

mod connection;
mod installation;
mod shim;

pub(crate) use connection::await_shim;
pub(crate) use installation::find_installation;
pub use shim::run_shim;

use rankrun_model::{Attempt, Environment, ExitStatus, FinalError, Rank, RankPlan, Signal};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use tokio::net::UnixStream;

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Run {
        plan: Box<RankPlan>,
        env: Environment,
        /// The path of the agent's temporary directory, which is the third file that was passed.
        temp_dir: Option<String>,
        linger: std::time::Duration,
    },
    Signal {
        signal: Signal,
        whole_group: bool,
    },
    Kill,
}

#[derive(Serialize, Deserialize)]
enum Report {
    Started(u32),
    Notice(String),
    LeftBehind(Vec<rankrun_model::Leftover>),
    NotStarted(String, ExitStatus),
    Exited {
        status: ExitStatus,
        by_launcher: bool,
    },
}

/// An abstract socket, which leaves no file behind and has no path to grow too long.
fn socket_address(run: &str, attempt: Attempt, rank: Rank) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rankrun-{run}-{attempt}-{rank}"))
}

/// Any user can reach an abstract socket, so each end checks the other.
fn is_same_user(stream: &UnixStream) -> bool {
    stream
        .peer_cred()
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

/// Open MPI 5 ends a rank that has lost a peer with `MPI_ERR_UNKNOWN`, and only `mpirun` prints why.
pub(crate) fn lost_peer(status: ExitStatus) -> Option<FinalError> {
    (status == ExitStatus::Code(14)).then(|| FinalError {
        line: "exit code 14, with which Open MPI reports a lost peer".into(),
        ..ended_by_launcher()
    })
}

/// Marks a rank as a victim: an MPI launcher ends all ranks when one fails or aborts.
pub(crate) fn ended_by_launcher() -> FinalError {
    FinalError {
        about_peer: true,
        line: "ended by the MPI launcher".into(),
        recorded: true,
        ..FinalError::default()
    }
}
