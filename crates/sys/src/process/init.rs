//! The duties of a container's first process.

use super::{signals, tree};
use rankrun_model::Signal;
use rankrun_model::spec::Stop;
use std::io;
use std::process::Command;

pub fn await_stop_signal() -> io::Result<()> {
    let watched = signals::block(&Stop::ALWAYS)?;
    while !Stop::ALWAYS.contains(&Signal(watched.wait()? as i32)) {}
    Ok(())
}

/// Runs the commands, passes signals on to them, and gives the first exit status that is not 0.
///
/// When one fails, the others get SIGTERM. With `first_leads`, they also get it when the first ends, and its status alone counts.
pub fn supervise(commands: Vec<Command>, first_leads: bool) -> io::Result<u8> {
    let watched = signals::block(&Stop::ALWAYS)?;
    let mut running = commands
        .into_iter()
        .map(|mut command| Ok(command.spawn()?.id()))
        .collect::<io::Result<Vec<_>>>()?;
    let (leader, mut status) = (running.first().copied().filter(|_| first_leads), 0);
    while !running.is_empty() {
        let received = Signal(watched.wait()? as i32);
        let mut passed = Some(received).filter(|signal| *signal != Signal::CHLD);
        while let Some((pid, ended)) = tree::reap() {
            let Some(at) = running.iter().position(|known| *known == pid) else {
                continue;
            };
            running.remove(at);
            if Some(pid) == leader || status == 0 && leader.is_none() {
                status = ended.exit_code();
            }
            if Some(pid) == leader || !ended.succeeded() {
                passed = Some(Signal::TERM);
            }
        }
        if let Some(signal) = passed {
            running
                .iter()
                .for_each(|pid| tree::send(*pid as i32, signal));
        }
    }
    Ok(status)
}
