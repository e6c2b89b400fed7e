//! A cluster in memory: ordered links with delays, ranks as timers, and the invariants.

mod network;
mod roles;

use crate::coordinator::{self, Input, JobSettings};
use crate::group::{GroupCoordinator, GroupSettings, GroupTask};
use crate::preflight::{Answer, NodeReport, Order};
use crate::supervisor::{self, Supervisor};
use crate::wire::{AgentEnd, Round};
use crate::wire::{
    Continuation, Envelope, Join, OfferedAddresses, StageReport, StoreOffer, ToAgent, ToCoordinator,
};
use crate::{Coordinator, GroupState, PendingEvent};
pub use network::Traffic;
use network::{Connection, FOR_EVER};
use rankrun_model::SaveReport;
use rankrun_model::spec::{GroupSpec, Role};
use rankrun_model::stack_dump::{Activity, NodeSnapshot, RankSnapshot};
use rankrun_model::{AgentId, AllocationStatus, ConnectionEvent, ConnectionId, GroupId, Request};
use rankrun_model::{
    Assignment, Attempt, Cause, EventKind, ExitStatus, FinalError, Interrupt, Kind, LocalRank,
    OutputTail, Rank, RunId, RunInfo, Signal, StopMode, Summary,
};
use rankrun_plan::{JobSize, RankRequest};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;
use supervisor::Input as AgentInput;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const GRACE: Duration = Duration::from_secs(5);
const HANG_TIMEOUT: Duration = Duration::from_secs(6);
pub const TRAINING: Duration = Duration::from_secs(20);

/// What a schedule does to the job.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The node's first live rank exits with 7, and the others' connections to it break.
    Crash(usize),
    /// The node's first live rank exits with 0 in mid-training.
    Leave(usize),
    /// The agent dies, and its guard kills its ranks.
    KillAgent(usize),
    /// The node's link goes silent, and its ranks train on.
    Partition(usize),
    /// The same for a while. `None` is the coordinator's host, and so every node.
    Outage(Option<usize>, Duration),
    /// Something between the two ends resets the node's connection.
    Reset(usize),
    /// An agent, or with `None` the coordinator, does not run for a while. Ranks do.
    Suspend(Option<usize>, Duration),
    SuspendAll(Duration),
    /// `srun` is killed, and takes all agents with it.
    KillLauncher,
    /// The scheduler sends SIGTERM to every process.
    TermToAll,
    /// The node's next stage fails.
    FailStage(usize),
    /// The node reaches no address of the store.
    FailProbes(usize),
    Interrupt(Interrupt),
    InterruptNode(usize, Interrupt),
    KillCoordinator,
    /// The node's first live rank is stopped, and the others wait for it in silence.
    Freeze(usize),
    /// The node's first live rank reports a fault of its GPU.
    BadGpu(usize),
    /// The scheduler sends SIGTERM to the launcher, and says that it is a preemption.
    Preempt,
    /// An administrator changes the time limit.
    MoveLimit(Duration),
    /// The node's agent is started again, if it has gone.
    Reboot(usize),
    Request(GroupId, Request),
    JobRequest(Request),
}

/// An attempt of one group.
type GroupAttempt = (GroupId, Attempt);

#[derive(Debug)]
enum Happening {
    Boot(usize),
    ToCoordinator(ConnectionId, Box<Envelope<ToCoordinator>>),
    ToAgent(ConnectionId, Box<Envelope<ToAgent>>),
    AtCoordinator(ConnectionId, ConnectionEvent),
    AtAgent(ConnectionId, ConnectionEvent),
    Reconnect(usize),
    AgentEnded(usize, u32, AgentEnd),
    SchedulerAnswers(Round),
    StopReason,
    WakeCoordinator,
    WakeAgent(usize),
    StageDone(usize, u64),
    Exit(usize, GroupAttempt, LocalRank, ExitStatus, bool),
    Ready(usize, GroupAttempt),
    Swept(usize),

    Progress(usize, GroupAttempt),
    Answer(usize, Box<ToCoordinator>),
    Fault(Fault),
}

#[derive(Default)]
struct Node {
    supervisor: Option<Supervisor>,
    connection: Option<ConnectionId>,
    assignment: Option<Assignment>,
    live: BTreeSet<LocalRank>,
    cut_until: Duration,
    /// When its connection carries data again.
    recovers_at: Duration,
    resumes_at: Duration,
    generation: u32,
    fails_stage: bool,
    ports_taken: Vec<u16>,
    fails_probes: bool,
    wake_at: Option<Duration>,
    outcome: Option<Summary>,
}

#[derive(Clone, Debug)]
pub struct Shape {
    /// What each group has beyond `spec`: its role, and those that restart with it. Without any, there is one group.
    pub roles: Vec<(Role, Vec<String>)>,
    /// Every group has an agent on each. A fault names an agent, counted group by group.
    pub nodes: usize,
    pub procs: u32,
    pub size: JobSize,
    /// rankrun starts the agents.
    pub closed: bool,
    /// The first agent is in the coordinator's process.
    pub hosts_first_agent: bool,
    pub counts_traffic: bool,
    pub spec: GroupSpec,
    pub job: JobSettings,
    /// The scheduler's.
    pub time_limit: Option<Duration>,
    /// What an earlier coordinator recorded.
    pub earlier: Vec<PendingEvent>,
    /// What the last agent brings from an earlier coordinator.
    pub continuation: Option<Box<Continuation>>,
    /// Nodes boot at any time within this.
    pub boot_spread: Duration,
}

pub struct World {
    rng: fastrand::Rng,
    shape: Shape,
    now: Duration,
    queue: BTreeMap<(Duration, u64), Happening>,
    scheduled: u64,
    coordinator: Option<Coordinator>,
    coordinator_wake_at: Option<Duration>,
    nodes: Vec<Node>,
    /// Live ranks by attempt.
    training: BTreeMap<GroupAttempt, usize>,
    /// Ranks that trained to the end, by attempt.
    finished: BTreeMap<GroupAttempt, u32>,
    broken: BTreeSet<GroupAttempt>,
    frozen: BTreeSet<(GroupAttempt, Rank)>,
    connections: Vec<Connection>,
    coordinator_resumes_at: Duration,
    store_node: usize,
    pub traffic: Traffic,
    is_preempted: bool,
    pub events: Vec<(GroupId, PendingEvent)>,
    /// The signals that ranks were sent, with their times.
    pub signals: Vec<(Duration, Signal)>,
    pub requeue: Option<Vec<String>>,
    pub outcome: Option<Summary>,
    pub ended_at: Duration,
    /// The ranks that a `Crash` or a `Leave` hit.
    pub culprits: Vec<Rank>,
}

pub fn run_info() -> RunInfo {
    let id = RunId::try_from("run".to_owned()).unwrap();
    RunInfo {
        id: id.clone(),
        uuid: id,
        dir: PathBuf::new(),
        started: jiff::Timestamp::UNIX_EPOCH,
    }
}

fn address(node: usize) -> IpAddr {
    Ipv4Addr::from(0x0a00_0001 + node as u32).into()
}

impl World {
    pub fn new(seed: u64, shape: Shape, faults: &[(Duration, Fault)]) -> Self {
        let mut spec = shape.spec.clone();
        (spec.rendezvous.join_timeout, spec.rendezvous.last_call) =
            (Duration::from_secs(60), Duration::from_secs(5));
        (spec.restart.hang_timeout, spec.restart.start_timeout) =
            (Some(HANG_TIMEOUT), Some(2 * HANG_TIMEOUT));
        spec.behaviour.awaits_checks = seed % 2 == 1;
        let settings = GroupSettings {
            run: run_info(),
            size: shape.size,
            job_key: "job".into(),
            expected: (0..shape.nodes)
                .filter(|_| shape.closed)
                .map(|n| format!("n{n}"))
                .collect(),
            launcher_starts_agents: shape.closed,
            spec,
        };
        let state = GroupState::restore(shape.earlier.clone());
        let group = |at| {
            GroupCoordinator::new(
                Duration::ZERO,
                GroupSettings {
                    spec: shape.spec_of(at, &settings.spec),
                    ..settings.clone()
                },
                state.clone(),
                Vec::new(),
            )
        };
        let coordinator = Coordinator::new(
            Duration::ZERO,
            shape.job.clone(),
            (0..shape.groups()).map(group).collect(),
        );
        let mut world = Self {
            rng: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            queue: BTreeMap::new(),
            scheduled: 0,
            coordinator: Some(coordinator),
            coordinator_wake_at: None,
            nodes: (0..shape.groups() * shape.nodes)
                .map(|_| Node::default())
                .collect(),
            training: BTreeMap::new(),
            finished: BTreeMap::new(),
            broken: BTreeSet::new(),
            frozen: BTreeSet::new(),
            connections: Vec::new(),
            coordinator_resumes_at: Duration::ZERO,
            store_node: 0,
            traffic: Traffic::default(),
            is_preempted: false,
            events: Vec::new(),
            signals: Vec::new(),
            requeue: None,
            outcome: None,
            ended_at: Duration::ZERO,
            culprits: Vec::new(),
            shape,
        };
        for node in 0..world.nodes.len() {
            world.within(world.shape.boot_spread, Happening::Boot(node));
        }
        for (at, fault) in faults {
            world.at(*at, Happening::Fault(fault.clone()));
        }
        world.drive_coordinator();
        world
    }

    fn at(&mut self, time: Duration, happening: Happening) {
        self.scheduled += 1;
        self.queue
            .insert((time.max(self.now), self.scheduled), happening);
    }

    fn within(&mut self, span: Duration, happening: Happening) {
        let delay = span.mul_f64(self.rng.f64());
        self.at(self.now + delay, happening);
    }

    /// Runs until nothing is left to happen, then checks what must hold at the end.
    pub fn run(&mut self) {
        while let Some(((time, order), happening)) = self.queue.pop_first() {
            self.now = time;
            assert!(time < Duration::from_secs(3600), "the job never ends");
            match self.resumes_at(&happening) {
                // It keeps its place, or a longer suspension would reorder a connection's messages.
                later if later > time => drop(self.queue.insert((later, order), happening)),
                _ => {
                    self.happen(happening);
                    self.drive_coordinator();
                }
            }
        }
        assert!(self.coordinator.is_none(), "the coordinator waits for ever");
        assert!(
            self.nodes.iter().all(|node| node.supervisor.is_none()),
            "an agent waits for ever"
        );
        assert!(self.training.is_empty(), "ranks outlive the job");
        let mut next = BTreeMap::new();
        let earlier = self.shape.earlier.iter().map(|event| (GroupId(0), event));
        for (group, event) in
            earlier.chain(self.events.iter().map(|(group, event)| (*group, event)))
        {
            let expected = next.entry((group, event.node)).or_insert(0);
            assert_eq!(
                event.seq,
                std::mem::replace(expected, event.seq + 1),
                "events are lost or repeated"
            );
        }
        let finished: Vec<_> = (0..self.shape.groups())
            .map(|group| {
                self.shape.has_succeeded_before(group)
                    || self.last_attempt_finished(GroupId(group as _))
            })
            .collect();
        for (node, state) in self.nodes.iter().enumerate() {
            for summary in self.outcome.iter().chain(&state.outcome) {
                assert_eq!(summary.exit_code == 0, summary.cause.is_none());
                assert!(
                    summary.exit_code != 0
                        || finished[node / self.shape.nodes]
                        || self.is_service(node),
                    "a false success"
                );
            }
        }
    }

    pub fn events_of(&self, group: GroupId) -> impl DoubleEndedIterator<Item = &PendingEvent> {
        self.events
            .iter()
            .filter(move |(id, _)| *id == group)
            .map(|(_, event)| event)
    }

    fn last_attempt_finished(&self, group: GroupId) -> bool {
        let finished = |event: &PendingEvent| match &event.kind {
            EventKind::AttemptStarted { members, .. } => {
                let ranks: u32 = members.iter().map(|member| member.place.procs).sum();
                Some(self.finished.get(&(group, event.attempt)) == Some(&ranks))
            }
            _ => None,
        };
        self.events_of(group).rev().find_map(finished) == Some(true)
    }

    fn group_of(&self, node: usize) -> GroupId {
        GroupId((node / self.shape.nodes) as _)
    }

    fn position(&self, node: usize) -> u32 {
        (node % self.shape.nodes) as u32
    }

    fn host(&self, node: usize) -> String {
        format!("n{}", self.position(node))
    }

    fn attempt_of(&self, node: usize) -> Option<GroupAttempt> {
        Some((
            self.group_of(node),
            self.nodes[node].assignment.as_ref()?.attempt,
        ))
    }

    pub fn launcher_outcomes(&self) -> impl Iterator<Item = Option<&Summary>> {
        self.nodes.iter().map(|node| node.outcome.as_ref())
    }

    fn tell_agent(&mut self, node: usize, input: AgentInput) {
        if let Some(supervisor) = &mut self.nodes[node].supervisor {
            supervisor.handle(self.now, input);
            self.drive_agent(node);
        }
    }

    fn tell_coordinator(&mut self, input: Input) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.handle(self.now, input);
        }
    }

    /// When the process that a happening is for can take it.
    fn resumes_at(&self, happening: &Happening) -> Duration {
        use Happening::*;
        match happening {
            ToCoordinator(..) | AtCoordinator(..) | AgentEnded(..) | SchedulerAnswers(_)
            | StopReason | WakeCoordinator | Boot(_) => self.coordinator_resumes_at,
            ToAgent(id, _) | AtAgent(id, _) => {
                self.nodes[self.connections[id.0 as usize].node].resumes_at
            }
            Reconnect(node)
            | WakeAgent(node)
            | StageDone(node, _)
            | Exit(node, ..)
            | Swept(node)
            | Ready(node, _)
            | Progress(node, _)
            | Answer(node, _) => self.nodes[*node].resumes_at,
            Fault(_) => Duration::ZERO,
        }
    }

    fn agent_is_gone(&mut self, node: usize) {
        self.close_from_agent(node);
        if self.shape.closed && !self.is_direct(node) && self.nodes[node].cut_until < FOR_EVER {
            self.at(
                self.nodes[node].recovers_at,
                Happening::AgentEnded(node, self.nodes[node].generation, AgentEnd::Exited),
            );
        }
    }

    fn happen(&mut self, happening: Happening) {
        let procs = self.shape.procs;
        match happening {
            Happening::Boot(node) => self.boot(node),
            Happening::ToCoordinator(id, _)
            | Happening::ToAgent(id, _)
            | Happening::AtCoordinator(id, _)
            | Happening::AtAgent(id, _)
                if self.connections[id.0 as usize].is_reset => {}
            Happening::ToCoordinator(id, envelope) => {
                self.tell_coordinator(Input::Message(id, *envelope))
            }
            Happening::ToAgent(id, envelope) => {
                self.tell_connected_agent(id, AgentInput::Message(*envelope))
            }
            Happening::AtCoordinator(id, event) => {
                self.tell_coordinator(Input::Connection(id, event))
            }
            Happening::AtAgent(id, event) => {
                self.tell_connected_agent(id, AgentInput::Connection(event))
            }
            Happening::Reconnect(node) => self.reconnect(node),
            Happening::AgentEnded(node, generation, end) => {
                self.tell_coordinator(Input::AgentEnded {
                    group: self.group_of(node),
                    position: self.position(node),
                    generation,
                    end,
                    cause: Cause::new(Kind::Rendezvous, "ssh exited"),
                })
            }
            Happening::SchedulerAnswers(round) => {
                let status = AllocationStatus {
                    seconds_queued: None,
                    span: self
                        .shape
                        .time_limit
                        .map(|limit| (0, limit.as_secs() as i64)),
                    gpus: None,
                };
                self.tell_coordinator(Input::Allocation {
                    round,
                    clock: self.now.as_secs() as i64,
                    status: Some(status),
                });
            }
            Happening::StopReason => {
                let reason = self
                    .is_preempted
                    .then(|| Cause::new(Kind::Preempted, "preempted"));
                self.tell_coordinator(Input::StopReason(reason));
            }
            Happening::WakeCoordinator
                if self
                    .coordinator_wake_at
                    .take_if(|at| *at <= self.now)
                    .is_some() =>
            {
                if let Some(coordinator) = &mut self.coordinator {
                    coordinator.handle_timeout(self.now);
                }
            }
            Happening::WakeAgent(node)
                if self.nodes[node]
                    .wake_at
                    .take_if(|at| *at <= self.now)
                    .is_some() =>
            {
                if let Some(supervisor) = &mut self.nodes[node].supervisor {
                    supervisor.handle_timeout(self.now);
                }
                self.drive_agent(node);
            }
            Happening::WakeCoordinator | Happening::WakeAgent(_) => {}
            Happening::StageDone(node, round) => {
                let failure = std::mem::take(&mut self.nodes[node].fails_stage)
                    .then(|| Cause::new(Kind::HookFailed, "a hook failed"));
                let ports_taken = std::mem::take(&mut self.nodes[node].ports_taken);
                self.tell_agent(
                    node,
                    AgentInput::StageDone(
                        round,
                        StageReport {
                            procs,
                            failure,
                            ports_taken,
                            ..StageReport::default()
                        },
                    ),
                );
            }
            Happening::Ready(node, attempt) => self.report_health(node, attempt, None),
            Happening::Exit(node, attempt, local, status, victim) => {
                if self.attempt_of(node) == Some(attempt)
                    && !(status.succeeded() && self.broken.contains(&attempt))
                    && self.exit(node, local, status, victim)
                    && status.succeeded()
                {
                    *self.finished.entry(attempt).or_default() += 1;
                }
            }

            Happening::Swept(node) => self.tell_agent(node, AgentInput::Swept(Vec::new())),
            Happening::Progress(node, attempt)
                if !self.broken.contains(&attempt) && !self.nodes[node].live.is_empty() =>
            {
                self.tell_agent(
                    node,
                    AgentInput::Send(ToCoordinator::Progress {
                        attempt: attempt.1,
                        signalled: false,
                    }),
                )
            }
            Happening::Progress(..) => {}
            Happening::Answer(node, answer) => self.tell_agent(node, AgentInput::Send(*answer)),
            Happening::Fault(fault) => self.inject(fault),
        }
    }

    fn boot(&mut self, node: usize) {
        // A new agent beside an old one would be refused, and none can be started through an outage.
        if self.nodes[node].supervisor.is_some() || self.nodes[node].cut_until >= FOR_EVER {
            return self.at(
                self.now,
                Happening::AgentEnded(node, self.nodes[node].generation, AgentEnd::Exited),
            );
        } else if self.now < self.nodes[node].cut_until {
            return self.at(self.nodes[node].cut_until, Happening::Boot(node));
        }
        let join = Join {
            agent: AgentId(self.rng.u64(..)),
            rejoins: false,
            group: self.group_of(node),
            host: self.host(node),
            pid: 1,
            binary: PathBuf::new(),
            claim: if let JobSize::Ranks(_) = self.shape.size {
                RankRequest::FirstRank(self.position(node) * self.shape.procs)
            } else if self.shape.closed {
                RankRequest::NodeRank(self.position(node))
            } else {
                RankRequest::ByName
            },
            local_address: None,
            size: self.shape.size,
            job_key: "job".into(),
            link_address: Some(address(node)),
            continuation: self
                .shape
                .continuation
                .clone()
                .filter(|_| node + 1 == self.nodes.len()),
        };
        let Node {
            generation,
            fails_stage,
            fails_probes,
            resumes_at,
            ..
        } = self.nodes[node];
        self.nodes[node] = Node {
            generation,
            fails_stage,
            fails_probes,
            resumes_at,
            supervisor: Some(Supervisor::new(
                self.now,
                join,
                GRACE,
                self.shape.job.requeues.is_some() || !self.shape.roles.is_empty(),
            )),
            ..Node::default()
        };
        self.connect(node);
        self.drive_agent(node);
    }

    fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Crash(node) | Fault::Leave(node) => {
                let (Some(local), Some(assignment)) = (
                    self.nodes[node].live.first().copied(),
                    self.nodes[node].assignment.clone(),
                ) else {
                    return;
                };
                let status = ExitStatus::Code(if matches!(fault, Fault::Crash(_)) {
                    7
                } else {
                    0
                });
                let attempt = (self.group_of(node), assignment.attempt);
                if status.succeeded()
                    && (assignment.world_size == 1
                        || self.broken.contains(&attempt)
                        || self.finished.contains_key(&attempt))
                {
                    return;
                }
                self.culprits.push(assignment.place.rank(local));
                self.exit(node, local, status, false);
                self.break_connections(attempt);
            }
            Fault::KillAgent(node) if self.nodes[node].supervisor.take().is_some() => {
                self.kill_ranks(node);
                self.agent_is_gone(node);
            }
            Fault::KillAgent(_) => {}
            Fault::Partition(node) => self.cut_off(node, FOR_EVER),
            Fault::Outage(Some(node), length) => self.cut_off(node, length),
            Fault::Outage(None, length) => {
                (0..self.nodes.len()).for_each(|node| self.cut_off(node, length))
            }
            Fault::Reset(node) => self.reset(node),
            Fault::Suspend(Some(node), length) if !self.is_direct(node) => {
                self.nodes[node].resumes_at = self.nodes[node].resumes_at.max(self.now + length)
            }
            Fault::Suspend(_, length) => {
                self.coordinator_resumes_at = self.coordinator_resumes_at.max(self.now + length);
                if self.is_direct(0) {
                    self.nodes[0].resumes_at = self.coordinator_resumes_at;
                }
            }
            Fault::SuspendAll(length) => {
                for node in (0..self.nodes.len()).map(Some).chain([None]) {
                    self.inject(Fault::Suspend(node, length))
                }
            }
            Fault::KillLauncher => {
                for node in 0..self.nodes.len() {
                    self.happen(Happening::AgentEnded(
                        node,
                        self.nodes[node].generation,
                        AgentEnd::LauncherKilled,
                    ));
                    self.inject(Fault::KillAgent(node));
                }
            }
            Fault::TermToAll => {
                let term = Interrupt {
                    signal: Signal::TERM,
                    mode: StopMode::WaitForScheduler,
                };
                self.tell_coordinator(Input::Interrupt(term));
                for node in 0..self.nodes.len() {
                    self.tell_agent(node, AgentInput::Interrupt(term));
                }
            }
            Fault::FailStage(node) => self.nodes[node].fails_stage = true,
            Fault::FailProbes(node) => self.nodes[node].fails_probes = true,
            Fault::Interrupt(interrupt) => self.tell_coordinator(Input::Interrupt(interrupt)),
            Fault::InterruptNode(node, interrupt) => {
                self.tell_agent(node, AgentInput::Interrupt(interrupt))
            }
            Fault::KillCoordinator => {
                self.close_coordinator();
                if self.is_direct(0) {
                    self.inject(Fault::KillAgent(0));
                }
            }
            Fault::Freeze(node) => {
                if let (Some(local), Some(assignment)) =
                    (self.nodes[node].live.first(), &self.nodes[node].assignment)
                {
                    let (rank, attempt) = (
                        assignment.place.rank(*local),
                        (self.group_of(node), assignment.attempt),
                    );
                    self.culprits.push(rank);
                    self.frozen.insert((attempt, rank));
                    self.broken.insert(attempt);
                    self.break_clients(attempt.0);
                }
            }
            Fault::BadGpu(node) => self.tell_agent(
                node,
                AgentInput::Fault(Cause::new(Kind::GpuFault, "Xid").on(self.host(node))),
            ),
            Fault::Preempt => {
                self.is_preempted = true;
                self.tell_coordinator(Input::Interrupt(Interrupt::TERMINATE));
            }
            Fault::MoveLimit(limit) => self.shape.time_limit = Some(limit),
            Fault::Reboot(node) if self.nodes[node].supervisor.is_none() => {
                self.nodes[node].cut_until = Duration::ZERO;
                self.boot(node)
            }
            Fault::Reboot(_) => {}
            Fault::JobRequest(request) => {
                self.tell_coordinator(Input::JobRequest("request".into(), request))
            }
            Fault::Request(group, request) => {
                self.tell_coordinator(Input::Request(group, "request".into(), request))
            }
        }
    }

    fn close_coordinator(&mut self) {
        if let Some(coordinator) = self.coordinator.take() {
            for (id, group) in (0..).map(GroupId).zip(coordinator.groups()) {
                let log = self.shape.earlier.iter().chain(self.events_of(id)).cloned();
                assert_eq!(
                    &GroupState::restore(log),
                    group.state(),
                    "the event log loses state"
                );
            }
        }
        for node in 0..self.nodes.len() {
            if let Some(id) = self.nodes[node].connection {
                self.close_from_coordinator(id);
            }
        }
    }

    /// No rank of the attempt can finish now. Most notice and exit; some hang.
    fn break_connections(&mut self, attempt: GroupAttempt) {
        if !self.broken.insert(attempt) {
            return;
        }
        self.break_clients(attempt.0);
        let (first, mut is_first) = (attempt.0.0 as usize * self.shape.nodes, true);
        for node in first..first + self.shape.nodes {
            for local in self.nodes[node].live.clone() {
                // Some hang in their collective, but never all.
                let hangs = !std::mem::take(&mut is_first) && self.rng.u8(..4) == 0;
                let span = Duration::from_millis(if hangs { 600_000 } else { 300 });
                self.within(
                    span,
                    Happening::Exit(node, attempt, local, ExitStatus::Code(1), true),
                );
            }
        }
    }

    fn exit(&mut self, node: usize, local: LocalRank, status: ExitStatus, victim: bool) -> bool {
        let Some(attempt) = self.attempt_of(node) else {
            return false;
        };
        if !self.nodes[node].live.remove(&local) {
            return false;
        }
        let live = self.training.entry(attempt).or_default();
        *live -= 1;
        self.training.retain(|_, live| *live > 0);
        let reset = || FinalError {
            kind: Kind::Network,
            about_peer: true,
            line: "reset".into(),
            ..FinalError::default()
        };
        let words = OutputTail {
            error: victim.then(reset),
            ..OutputTail::default()
        };
        self.tell_agent(node, AgentInput::RankExited(local, status, words));
        true
    }

    fn kill_ranks(&mut self, node: usize) {
        for local in self.nodes[node].live.clone() {
            self.exit(node, local, ExitStatus::Signal(Signal::KILL), false);
        }
    }

    fn spawn(&mut self, node: usize, assignment: Assignment) {
        let attempt = (self.group_of(node), assignment.attempt);
        assert!(
            self.training
                .keys()
                .all(|other| other.0 != attempt.0 || *other == attempt),
            "two attempts train at once"
        );
        self.nodes[node].live = assignment.place.local_ranks().collect();
        *self.training.entry(attempt).or_default() += assignment.place.procs as usize;
        for local in assignment.place.local_ranks() {
            let is_broken = self.broken.contains(&attempt);
            let ending = Happening::Exit(
                node,
                attempt,
                local,
                ExitStatus::Code(is_broken.into()),
                is_broken,
            );
            if is_broken || !self.is_service(node) {
                self.at(self.now + TRAINING, ending);
            }
            if let Some(supervisor) = &mut self.nodes[node].supervisor {
                supervisor.handle(self.now, AgentInput::RankStarted(local, 100 + local.0));
            }
        }
        if let Some(supervisor) = &mut self.nodes[node].supervisor {
            supervisor.handle(self.now, AgentInput::Spawned);
        }
        self.nodes[node].assignment = Some(assignment);
        self.within(Duration::from_secs(3), Happening::Ready(node, attempt));
        for step in 1..8 {
            self.at(
                self.now + TRAINING * step / 8,
                Happening::Progress(node, attempt),
            );
        }
    }

    fn snapshot(&self, node: usize) -> NodeSnapshot {
        let Node {
            assignment: Some(assignment),
            live,
            ..
        } = &self.nodes[node]
        else {
            return NodeSnapshot::default();
        };
        let see = |local| {
            let rank = assignment.place.rank(local);
            let activity = match (
                live.contains(&local),
                self.frozen
                    .contains(&((self.group_of(node), assignment.attempt), rank)),
            ) {
                (false, _) => Activity::Exited,
                (true, true) => Activity::Stopped,
                (true, false) => Activity::Alive,
            };
            RankSnapshot {
                rank,
                host: self.host(node),
                activity,
                ..RankSnapshot::default()
            }
        };
        NodeSnapshot {
            ranks: assignment.place.local_ranks().map(see).collect(),
            waiters: Vec::new(),
        }
    }

    fn drive_agent(&mut self, node: usize) {
        use supervisor::Command;
        while let Some(command) = self.nodes[node]
            .supervisor
            .as_mut()
            .and_then(Supervisor::poll_command)
        {
            match command {
                Command::Send(envelope) => self.send_to_coordinator(node, envelope),
                Command::Reconnect { .. } => {
                    self.within(Duration::from_millis(100), Happening::Reconnect(node))
                }
                Command::RunStage { round, stage } => {
                    self.note_stage(node, &stage);
                    self.within(
                        Duration::from_millis(200),
                        Happening::StageDone(node, round),
                    )
                }
                Command::CheckHealth { round } => {
                    if let Some(attempt) = self.attempt_of(node) {
                        self.report_health(node, attempt, Some(round))
                    }
                }
                Command::OpenStore { round } => {
                    self.store_node = node;
                    let offer = StoreOffer {
                        port: 1,
                        mark: 1,
                        owner: Default::default(),
                        addresses: OfferedAddresses::Any(vec![address(node)]),
                    };
                    self.tell_agent(
                        node,
                        AgentInput::Send(ToCoordinator::StoreOpened {
                            round,
                            offer: Ok(offer),
                        }),
                    );
                }
                Command::Probe { round, .. } => {
                    // A probe that an outage spoils takes its whole timeout.
                    let gives_up = self.now + PROBE_TIMEOUT;
                    let fails = self.nodes[node].fails_probes
                        || [self.store_node, node]
                            .iter()
                            .any(|end| self.nodes[*end].cut_until > gives_up);
                    let answer = ToCoordinator::Probed {
                        round,
                        from: (!fails).then(|| address(node)),
                    };
                    self.at(
                        if fails { gives_up } else { self.now },
                        Happening::Answer(node, answer.into()),
                    );
                }
                Command::Preflight { round, order } => {
                    let listener = Some((address(node), 1).into());
                    let answer = match order {
                        Order::RunChecks(_) => Answer::Checked(NodeReport {
                            listener,
                            ..NodeReport::default()
                        }),
                        Order::Connect(_) => Answer::Connected(Ok(())),
                        Order::Done => continue,
                    };
                    self.tell_agent(
                        node,
                        AgentInput::Send(ToCoordinator::PreflightDone { round, answer }),
                    );
                }
                Command::DumpStacks { round } => {
                    let answer = Box::new(ToCoordinator::StacksDumped {
                        round,
                        snapshot: self.snapshot(node),
                    });
                    self.within(Duration::from_secs(12), Happening::Answer(node, answer));
                }
                Command::Spawn(assignment) => self.spawn(node, assignment),
                Command::SignalGroups(signal) | Command::SignalRanks(signal) => {
                    let Some(attempt) = self.attempt_of(node) else {
                        continue;
                    };
                    self.signals.push((self.now, signal));
                    for local in self.nodes[node].live.clone() {
                        // Some ranks ignore the signal. A scheduler would kill those in the end.
                        if self.rng.u8(..8) == 0 {
                            self.at(
                                self.now + GRACE * 6,
                                Happening::Exit(
                                    node,
                                    attempt,
                                    local,
                                    ExitStatus::Signal(Signal::KILL),
                                    false,
                                ),
                            );
                        } else {
                            self.within(
                                Duration::from_millis(100),
                                Happening::Exit(
                                    node,
                                    attempt,
                                    local,
                                    ExitStatus::Signal(signal),
                                    false,
                                ),
                            );
                        }
                    }
                }
                Command::Sweep { .. } => {
                    self.kill_ranks(node);
                    self.within(Duration::from_millis(20), Happening::Swept(node));
                }
                Command::WatchSaves { round } => {
                    if let Some((_, attempt)) = self.attempt_of(node) {
                        let checkpoint = rankrun_model::Checkpoint {
                            name: format!("step-{round}"),
                            modified: 0,
                            bytes: 1,
                        };
                        let begun = SaveReport {
                            saving: Some(checkpoint.name.clone()),
                            saved: Vec::new(),
                        };
                        let done = SaveReport {
                            saving: None,
                            saved: vec![(checkpoint, 1.0)],
                        };
                        for (after, report) in [(100, begun), (3000, done)] {
                            self.at(
                                self.now + Duration::from_millis(after),
                                Happening::Answer(
                                    node,
                                    ToCoordinator::Saves {
                                        attempt,
                                        answers: Some(round),
                                        report,
                                    }
                                    .into(),
                                ),
                            );
                        }
                    }
                }
                Command::Linger => self.tell_agent(node, AgentInput::Lingered),
                Command::HoldUploads(_)
                | Command::WindUp { .. }
                | Command::Profile(_)
                | Command::Print(_)
                | Command::Welcomed(_)
                | Command::ReleaseRanks => {}
                Command::Exit(supervisor::AgentExit { summary, .. }) => {
                    assert!(
                        self.nodes[node].live.is_empty(),
                        "an agent leaves ranks behind"
                    );
                    (self.nodes[node].supervisor, self.nodes[node].outcome) = (None, Some(summary));
                    self.agent_is_gone(node);
                }
            }
        }
        let state = &mut self.nodes[node];
        if let Some(deadline) = state.supervisor.as_ref().and_then(Supervisor::deadline)
            && state.wake_at.is_none_or(|at| deadline < at)
        {
            state.wake_at = Some(deadline);
            self.at(deadline, Happening::WakeAgent(node));
        }
    }

    fn drive_coordinator(&mut self) {
        use coordinator::Command;
        while let Some(command) = self
            .coordinator
            .as_mut()
            .and_then(Coordinator::poll_command)
        {
            match command {
                Command::Send(id, envelope) => self.send_to_agent(id, envelope),
                Command::Close(id) => self.close_from_coordinator(id),
                Command::Group(
                    group,
                    GroupTask::StartAgents {
                        generation,
                        positions,
                    },
                ) => {
                    for position in positions {
                        let node = group.0 as usize * self.shape.nodes + position as usize;
                        self.nodes[node].generation = generation;
                        self.within(Duration::from_secs(1), Happening::Boot(node));
                    }
                }
                Command::Group(group, GroupTask::Record(event)) => {
                    self.events.push((group, event));
                    self.check_order();
                }
                Command::Notice(_)
                | Command::Answer(..)
                | Command::Group(..)
                | Command::Admitted(..)
                | Command::Lost(_) => {}
                Command::QueryAllocation { round, timeout } => {
                    self.within(timeout / 100, Happening::SchedulerAnswers(round))
                }
                Command::QueryDrained => {}
                Command::QueryStopReason => {
                    self.within(Duration::from_secs(1), Happening::StopReason)
                }
                Command::AwaitReplacement | Command::StartOver(_) => {
                    unreachable!("no simulated coordinator is replaced")
                }
                Command::Exit { summary, requeue } => {
                    (self.outcome, self.requeue, self.ended_at) =
                        (Some(summary), requeue, self.now);
                    self.close_coordinator();
                }
            }
        }
        if let Some(deadline) = self.coordinator.as_ref().and_then(Coordinator::deadline)
            && self.coordinator_wake_at.is_none_or(|at| deadline < at)
        {
            self.coordinator_wake_at = Some(deadline);
            self.at(deadline, Happening::WakeCoordinator);
        }
    }
}
