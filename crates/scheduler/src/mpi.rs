//! Runs the MPI launcher of one attempt, with a shim in each rank's place.

use crate::container::Entry;
use crate::launch::{GroupLaunch, Launch};
use crate::{relay, slurm};
use rankrun_control::wire::{MpiFamily, MpiLaunch, MpiNode};
use rankrun_model::{Cause, Environment, Kind, RunId, Signal};
use rankrun_sys::process::{self, Child, Children};
use rankrun_text as text;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

/// For the launcher to exit after its tasks, and for reports that are still on their way.
const SETTLE: Duration = Duration::from_secs(2);

pub struct MpiRun<'a> {
    pub launch: &'a Launch,
    pub group: GroupLaunch<'a>,
    pub run: &'a RunId,
    pub children: &'a Children,
    pub print: &'a dyn Fn(String),
}

impl MpiRun<'_> {
    /// Shows the launcher's messages until it exits, or is made to once the attempt has `ended`.
    /// Gives the cause that fits if some ranks never started.
    pub async fn run(&self, mpi: &MpiLaunch, ended: oneshot::Receiver<()>) -> Cause {
        let Self {
            launch,
            group,
            children,
            ..
        } = *self;
        let entry = Entry::take(group.spec, &mut launch.state.clone())
            .and_then(|entry| serde_json::to_string(&entry).ok());
        let mut shim = entry.map_or(Vec::new(), |entry| vec!["contain".into(), entry]);
        shim.extend(["shim".into(), self.run.to_string(), mpi.attempt.to_string()]);
        let allocation = launch.nodes_of(group.mode);
        let (name, command) = match allocation.mpi_command(launch, group, mpi, &shim, children) {
            Some(command) => {
                let command = command.await;
                (text::from_os(command.get_program()), command)
            }
            None => ("mpirun".into(), mpirun(group, mpi, &shim, &launch.env)),
        };
        let (ending, lines) = match relay::spawn(children, command, Vec::new()) {
            Ok((child, output)) => self.watch(child, output, ended).await,
            Err(error) => (format!("cannot be run: {error}"), Vec::new()),
        };
        let cause = Cause::new(Kind::Environment, format!("{name} {ending}")).shown_by(lines);
        if name == "mpirun" && mpi.installation.mpirun.is_none() {
            return cause
                .advise("Put Open MPI's or MPICH's mpirun on PATH, or load it in `setup`.");
        }
        cause
    }

    async fn watch(
        &self,
        mut child: Child,
        output: pipe::Receiver,
        mut ended: oneshot::Receiver<()>,
    ) -> (String, Vec<String>) {
        let (pid, mut lines) = (child.pid, Vec::new());
        let show = async {
            let show = |line: &str| {
                if !slurm::is_about_our_options(line) {
                    (self.print)(line.into());
                    relay::keep_line(&mut lines, line);
                }
            };
            relay::relay(output, show).await;
            std::future::pending().await
        };
        let wait = async {
            let end_it = async {
                let _ = (&mut ended).await;
                for signal in [Signal::TERM, Signal::KILL] {
                    tokio::time::sleep(SETTLE).await;
                    self.children.signal_group(pid, signal);
                }
                std::future::pending().await
            };
            let status = tokio::select! {
                status = child.exit() => status,
                never = end_it => never,
            };
            if !ended.is_terminated() {
                let _ = tokio::time::timeout(SETTLE, ended).await;
            }
            status
        };
        let status = tokio::select! {
            biased;
            never = show => never,
            status = wait => status,
        };
        (status.to_string(), lines)
    }
}

/// One context for each host, so that ranks follow our order of hosts and each host's own binary.
fn mpirun(
    group: GroupLaunch,
    MpiLaunch {
        installation,
        nodes,
        ..
    }: &MpiLaunch,
    shim: &[String],
    env: &Environment,
) -> Command {
    let mut env = env.clone();
    // In an allocation mpirun would follow Slurm's layout rather than ours.
    slurm::variables::hide_all(&mut env);
    let mut program = Path::new("mpirun");
    // This host may lack the one that the job's setup found, as where that is in a container.
    if let Some(path) = installation.mpirun.as_ref().filter(|path| path.exists()) {
        program = path;
        env.extend(installation.env.clone());
    }
    let host = |node: &MpiNode| {
        let name = group
            .mode
            .nodes()
            .get(node.position as usize)
            .map_or("localhost", |host| &host.name);
        format!("{name}:{}", node.procs)
    };
    let mut argv = vec![text::from_os(program)];
    match installation.family {
        MpiFamily::OpenMpi => {
            argv.extend(["--bind-to".into(), "none".into()]);
            argv.extend(
                nix::unistd::geteuid()
                    .is_root()
                    .then(|| "--allow-run-as-root".into()),
            );
        }
        // Without -genvnone, Hydra would carry this host's whole environment to the others.
        MpiFamily::Mpich { .. } => {
            let hosts: Vec<_> = nodes.iter().map(host).collect();
            argv.extend(["-genvnone".into(), "-hosts".into(), hosts.join(",")]);
        }
    }
    for (index, node) in nodes.iter().enumerate() {
        argv.extend((index > 0).then(|| ":".into()));
        if installation.family == MpiFamily::OpenMpi {
            argv.extend(["--host".into(), host(node)]);
        }
        argv.extend([
            "-n".into(),
            node.procs.to_string(),
            text::from_os(&node.binary),
        ]);
        argv.extend_from_slice(shim);
    }
    process::command(&argv, &env)
}
