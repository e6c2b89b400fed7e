//! Makes a job's run directory, its coordinator and its agents.

use super::run::{fingerprint, open_run, requeue_key};
use super::{Driver, Group};
use crate::error::Error;
use crate::journal::Journal;
use crate::listener::AgentListener;
use crate::supervision::{self, Incoming};
use crate::view::{View, render};
use rankrun_agent::{Agent, AgentBootstrap, Config, StoreListener};
use rankrun_control::coordinator::{Input, JobSettings};
use rankrun_control::group::{GroupCoordinator, GroupSettings};
use rankrun_control::wire::Origin;
use rankrun_control::{Coordinator, GroupState, PendingEvent};
use rankrun_model::{EventKind, GroupId, RunInfo, VERSION};
use rankrun_plan::LaunchMode;
use rankrun_rundir::NewRun;
use rankrun_scheduler::{AgentStarter, GroupLaunch, Launch};
use rankrun_sys::channel::{Inbox, Outbox};
use rankrun_sys::process::{self, Worker};
use rankrun_text as text;
use rankrun_transport::{Secret, Welcome};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

fn run_started(launch: &Launch, run: &RunInfo) -> EventKind {
    EventKind::RunStarted {
        run: run.clone(),
        version: VERSION.into(),
        pid: std::process::id(),
        coordinator_host: process::host_name(),
        requeue_key: requeue_key(launch),
    }
}

/// A record's first events. The metrics server is started here, since one of them says where it is.
fn opening(launch: &Launch, new: &mut NewRun, listen: Option<SocketAddr>) -> Vec<EventKind> {
    let metrics = listen.map(|address| crate::metrics::serve(address, new.dir.clone()));
    let notices = new
        .warning
        .take()
        .into_iter()
        .chain(metrics)
        .map(|text| EventKind::Notice { text });
    [run_started(launch, &new.info)]
        .into_iter()
        .chain(notices)
        .collect()
}

/// The record of a job with roles as a whole.
fn open_job(launch: &Launch, mut new: NewRun, inbox: &Inbox<Incoming>) -> Result<Journal, Error> {
    let opening = opening(
        launch,
        &mut new,
        launch
            .job
            .written
            .first()
            .and_then(|common| common.metrics.listen),
    );
    let (dir, requests) = (new.dir.clone(), inbox.clone());
    let mut journal = Journal::open(new, launch, None)?;
    for kind in opening {
        journal.late_event(kind);
    }
    dir.watch_requests(process::user_id(), Arc::default(), move |name, request| {
        requests.send(Incoming::Input(Input::JobRequest(name, request)))
    })?;
    Ok(journal)
}

fn open_group(
    launch: &Launch,
    group: GroupLaunch,
    mut new: NewRun,
    inbox: &Inbox<Incoming>,
) -> Result<(Group, GroupCoordinator), Error> {
    let state = GroupState::restore(new.dir.events()?.map(PendingEvent::from));
    let (requests, id) = (inbox.clone(), group.id);
    let dir = new.dir.clone();
    let mut opening = opening(launch, &mut new, group.spec.metrics.listen);
    // Until an agent brings the true count, each replacement of this launcher stands for one attempt.
    if let Some(job) = launch
        .allocation
        .job()
        .filter(|job| job.replaces_launchers && job.requeues > 0)
    {
        let mut progress = state.progress();
        (
            progress.attempts,
            progress.checkpoints.has_run,
            progress.is_uncounted,
        ) = (job.requeues, true, false);
        progress.budget.restarts = progress.budget.restarts.max(job.requeues);
        progress.budget.counted = progress.budget.counted.max(job.requeues - 1);
        opening.push(EventKind::Continued(progress));
    }
    let (job_key, expected) = match group.mode {
        LaunchMode::Join(join) => (join.job_key.clone(), join.named_nodes.clone()),
        LaunchMode::Local => (String::new(), vec![process::host_name()]),
        mode => (String::new(), mode.node_names()),
    };
    let settings = GroupSettings {
        run: new.info.clone(),
        size: group.mode.size(),
        job_key,
        expected,
        launcher_starts_agents: !matches!(group.mode, LaunchMode::Join(_)),
        spec: group.spec.clone(),
    };
    let journal = Journal::open(new, launch, Some(group.spec))?;
    dir.watch_requests(
        process::user_id(),
        Arc::clone(&journal.is_held),
        move |name, request| requests.send(Incoming::Input(Input::Request(id, name, request))),
    )?;
    Ok((
        Group {
            journal,
            mpi_attempt: None,
        },
        GroupCoordinator::new(Duration::ZERO, settings, state, opening),
    ))
}

impl Driver {
    pub fn start(launch: Rc<Launch>, view: View, worker: Rc<Worker>) -> Result<Self, Error> {
        let (new, identity) = (open_run(&launch, &worker)?, rankrun_sys::random_number()?);
        let run = new.info.clone();
        worker.leave_note(&text::from_os(&run.dir));
        rankrun_output::debug_log::keep_in(new.dir.path());
        let ((inbox, inputs), (outbox, work), (busy, all_done)) =
            (Inbox::new(), Outbox::new(), mpsc::channel(1));
        let (records, job_journal) = if !launch.job.has_roles() {
            (vec![new], None)
        } else {
            let records = launch
                .job
                .groups
                .iter()
                .map(|group| new.for_role(&group.name))
                .collect::<Result<_, _>>()?;
            (records, Some(open_job(&launch, new, &inbox)?))
        };
        let open = |(group, new)| open_group(&launch, group, new, &inbox);
        let (groups, coordinators): (Vec<_>, _) = launch
            .groups()
            .zip(records)
            .map(open)
            .collect::<Result<_, _>>()?;
        let console = job_journal
            .iter()
            .chain(groups.iter().map(|group| &group.journal))
            .next()
            .ok_or(Error::NoGroups)?
            .hub
            .clone();
        console.print(render(|| (view.banner)(&launch, &run)));
        let requeues = launch
            .allocation
            .job()
            .filter(|job| !job.replaces_launchers)
            .map(|job| job.requeues);
        let may_be_replaced = requeues.is_none() && matches!(launch.modes[0], LaunchMode::Join(_));
        let settings = JobSettings {
            origin: may_be_replaced.then(|| Origin {
                coordinator: identity,
                host: process::host_name(),
                job: fingerprint(&launch),
                run: run.clone(),
                timeout: launch.job.groups[0].rendezvous.join_timeout,
            }),
            deadline: launch.job.deadline.clone(),
            requeues,
            runs_in_allocation: launch
                .modes
                .iter()
                .all(|mode| launch.allocation.holds(mode)),
            allocated_gpus: launch.allocation.known_gpus(),
        };
        let coordinator = Coordinator::new(Duration::ZERO, settings, coordinators);
        worker.supervision()?.spawn(supervision::supervise(
            coordinator,
            Instant::now(),
            inputs,
            outbox,
        ));
        if launch.state.is_detached {
            process::detach::announce(run.id.as_str());
        }
        Ok(Self {
            identity,
            launch,
            view,
            worker,
            run,
            console,
            job_journal,
            groups,
            inbox,
            work,
            busy: Some(busy),
            all_done,
            remote_output: Rc::default(),
            store: None,
            own_agent: None,
            agent_endpoint: None,
            is_hurried: false,
            awaits_replacement: false,
        })
    }

    /// `later_port` is where agents connect again, if that is not the port on which they first did.
    pub fn listener(
        &self,
        secret: Secret,
        shares_store: bool,
        later_port: Option<u16>,
    ) -> io::Result<Arc<AgentListener>> {
        Ok(Arc::new(AgentListener {
            welcome: Welcome {
                coordinator: self.identity,
                later_port,
            },
            secret,
            shares_store,
            inbox: self.inbox.clone(),
            supervision: self.worker.supervision()?,
            connections: 0.into(),
            refusals: 0.into(),
            peers: Default::default(),
        }))
    }

    /// Runs a group's agent in this process.
    pub fn host_agent(&mut self, config: Config, store: StoreListener) -> io::Result<()> {
        self.store = Some(store.server.clone());
        let hub = Rc::clone(&self.group(config.join.group).journal.hub);
        let (agent, uplink) = Agent::start(config, store, Rc::clone(&self.worker), hub)?;
        self.worker
            .supervision()?
            .spawn(supervision::connect_directly(self.inbox.clone(), uplink));
        let ((sender, mut signals), busy) = (mpsc::unbounded_channel(), self.busy.clone());
        self.own_agent = Some(sender);
        tokio::task::spawn_local(async move {
            agent.run(&mut signals).await;
            drop(busy);
        });
        Ok(())
    }

    /// Has each group's allocation start its agents, which connect to `port`.
    pub fn start_agents(&mut self, secret: Secret, port: u16) {
        self.agent_endpoint = Some((secret, port));
        for group in self.launch.groups() {
            self.start_agents_of(
                group.id,
                0,
                (0..group.mode.nodes().len().max(1) as u32).collect(),
            );
        }
    }

    pub(super) fn start_agents_of(&self, id: GroupId, generation: u32, positions: Vec<u32>) {
        let (Some(busy), Some((secret, port)), Some(group)) = (
            &self.busy,
            &self.agent_endpoint,
            self.launch.groups().nth(id.0 as usize),
        ) else {
            return;
        };
        let bootstrap = AgentBootstrap::new(&self.launch, group, secret.clone(), *port);
        let (console, inbox) = (Rc::clone(&self.console), self.inbox.clone());
        let masker = self.launch.job.masker(&self.launch.env);
        let starter = AgentStarter {
            positions,
            children: self.worker.children.clone(),
            print: Rc::new(move |line| console.print(line)),
            bootstrap: Rc::new(move |setup| bootstrap.to_line(setup)),
            ended: Rc::new(move |position, end, cause| {
                inbox.send(Incoming::Input(Input::AgentEnded {
                    group: id,
                    position,
                    generation,
                    end,
                    cause: cause.masked(&masker),
                }));
            }),
            busy: busy.clone(),
        };
        self.launch
            .nodes_of(group.mode)
            .start_agents(&self.launch, group, starter);
    }
}
