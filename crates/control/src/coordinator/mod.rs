//! The job's decisions: it routes each connection to its group, and settles what concerns them all.

mod allocation;
mod continuation;
mod roles;
mod sessions;
mod time_limit;

pub use time_limit::FIRST_QUERY;

use crate::clock::RunningClock;
use crate::group::{self, GroupCoordinator, GroupTask};
use crate::wire::{AgentEnd, Envelope, Join, Link, Origin, Round, ToAgent, ToCoordinator};
use rankrun_model::spec::Deadline;
use rankrun_model::{
    AgentId, AllocationStatus, Answer, Attempt, Cause, ConnectionEvent, ConnectionId, EventKind,
    GroupId, Interrupt, Request, RunInfo, Signal, State, StopMode, Summary,
};
use roles::{Roles, StopOrder};
use sessions::{Member, Sessions};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use time_limit::TimeLimit;

/// The driver bounds its query by less.
const STOP_REASON_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct JobSettings {
    pub deadline: Option<Deadline>,
    /// How often the job has been requeued. `None` outside a scheduler's job.
    pub requeues: Option<u32>,
    pub runs_in_allocation: bool,
    /// By node, where the scheduler has already said.
    pub allocated_gpus: Option<BTreeMap<String, u32>>,
    /// Only where others start the launchers, and may start one again.
    pub origin: Option<Origin>,
}

#[derive(Debug)]
pub enum Input {
    Connected(ConnectionId, Link),
    Message(ConnectionId, Envelope<ToCoordinator>),
    Connection(ConnectionId, ConnectionEvent),
    /// The agent that rankrun started for this position has ended, or could not be started.
    AgentEnded {
        group: GroupId,
        position: u32,
        /// That of its [`GroupTask::StartAgents`], or 0 for the first agents.
        generation: u32,
        end: AgentEnd,
        cause: Cause,
    },
    MpiLauncherEnded(GroupId, Attempt, Cause),
    /// An event of the driver's own, to be numbered and recorded.
    Event(GroupId, EventKind),
    /// An upload of this node is on the disk.
    Recorded(GroupId, rankrun_model::NodeId),
    /// Ends a job that is still short of nodes.
    GiveUp(Summary),
    /// A signal that ends the job has reached the coordinator's own process.
    Interrupt(Interrupt),
    /// A signal for every rank.
    Signal(Signal),
    /// With the name that its answer must carry.
    Request(GroupId, String, Request),
    /// The same for a job with roles as a whole.
    JobRequest(String, Request),
    /// `clock` is the time in seconds since 1970.
    Allocation {
        round: Round,
        clock: i64,
        status: Option<AllocationStatus>,
    },
    StopReason(Option<Cause>),
    /// The allocation's nodes that the scheduler is draining.
    Drained(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Send(ConnectionId, Envelope<ToAgent>),
    /// Close it once what was sent has left.
    Close(ConnectionId),
    /// It has joined this group, so its output is wanted.
    Admitted(AgentId, GroupId, Link),
    /// The end of the run need not wait for it.
    Lost(AgentId),
    Group(GroupId, GroupTask),
    /// For the record of a job with roles as a whole.
    Notice(String),
    /// With the name of the [`Input::JobRequest`].
    Answer(String, Answer),
    /// Answer with [`Input::Allocation`].
    QueryAllocation {
        round: Round,
        timeout: Duration,
    },
    /// Answer with [`Input::StopReason`].
    QueryStopReason,
    /// Answer with [`Input::Drained`].
    QueryDrained,
    /// The run is to go on with a launcher in this one's place.
    AwaitReplacement,
    /// Agents have brought this run. Drop the one that was begun here, and start again with theirs.
    StartOver(RunInfo),
    /// With `requeue`, the job is to run again without those hosts.
    Exit {
        summary: Summary,
        requeue: Option<Vec<String>>,
    },
}

/// What is known of a SIGTERM in a scheduler's job.
#[derive(Debug)]
enum Term {
    None,
    /// Everything but heartbeats waits, since what it means depends on the answer.
    Asking {
        until: Duration,
        deferred: Vec<Routed>,
    },
    EndsTheJob,
    /// The ranks have had the job's own signal in its place.
    Replaced,
}

/// An input once its session is known.
#[derive(Debug)]
enum Routed {
    Message(Member, ToCoordinator),
    Connection(Member, ConnectionEvent),
    Other(Input),
}

/// Call [`Self::handle`] with each input, and [`Self::handle_timeout`] when [`Self::deadline`] is
/// reached. After each call, carry out all that [`Self::poll_command`] gives. Times count from any
/// fixed start.
#[derive(Debug)]
pub struct Coordinator {
    settings: JobSettings,
    groups: Vec<GroupCoordinator>,
    roles: Option<Roles>,
    sessions: Sessions,
    continuity: continuation::Continuity,
    /// The groups go by this clock. The time limit goes by real time.
    clock: RunningClock,
    real_time: Duration,
    /// By `clock`, at the latest input.
    now: Duration,
    time_limit: Option<TimeLimit>,
    term: Term,
    /// `None` while a query is out, and in a job that could not leave a drained node.
    next_drain_query: Option<Duration>,
    /// In the order in which the groups ended.
    outcomes: Vec<Summary>,
    commands: VecDeque<Command>,
}

impl Coordinator {
    pub fn new(now: Duration, settings: JobSettings, groups: Vec<GroupCoordinator>) -> Self {
        let has_scheduler = settings.requeues.is_some();
        let query = Command::QueryAllocation {
            round: FIRST_QUERY,
            timeout: time_limit::FIRST_QUERY_TIMEOUT,
        };
        let mut coordinator = Self {
            time_limit: settings
                .deadline
                .as_ref()
                .map(|deadline| TimeLimit::new(now, deadline, has_scheduler)),
            next_drain_query: (has_scheduler && groups.iter().any(GroupCoordinator::can_move))
                .then_some(now + allocation::FIRST_DRAIN_QUERY),
            roles: Roles::of(&groups),
            now,
            settings,
            groups,
            sessions: Sessions::default(),
            continuity: Default::default(),
            clock: RunningClock::new(now),
            real_time: now,
            term: Term::None,
            outcomes: Vec::new(),
            commands: has_scheduler.then_some(query).into_iter().collect(),
        };
        coordinator.collect_commands();
        coordinator
    }

    pub fn groups(&self) -> &[GroupCoordinator] {
        &self.groups
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub fn deadline(&self) -> Option<Duration> {
        if self.has_ended() {
            return None;
        } else if let Term::Asking { until, .. } = self.term {
            return Some(self.clock.next_look(Some(until)));
        }
        let next = self.clock.next_look(
            self.groups
                .iter()
                .filter_map(GroupCoordinator::deadline)
                .chain(self.next_drain_query)
                .chain(self.roles.as_ref().and_then(Roles::deadline))
                .min(),
        );
        Some(
            self.time_limit
                .as_ref()
                .and_then(TimeLimit::deadline)
                .map_or(next, |limit| limit.min(next)),
        )
    }

    fn has_ended(&self) -> bool {
        self.outcomes.len() == self.groups.len()
    }

    fn running_time(&mut self, real_time: Duration) -> Duration {
        self.real_time = real_time;
        self.now = self.clock.now(real_time);
        self.now
    }

    pub fn handle_timeout(&mut self, real_time: Duration) {
        let now = self.running_time(real_time);
        match self.term {
            _ if self.has_ended() => return,
            Term::Asking { until, .. } if now < until => return,
            Term::Asking { .. } => {
                return self.dispatch(now, Routed::Other(Input::StopReason(None)));
            }
            _ => {}
        }
        let action = self
            .time_limit
            .as_mut()
            .and_then(|limit| limit.handle_timeout(real_time));
        self.act_on_time_limit(now, action);
        if self.next_drain_query.take_if(|at| now >= *at).is_some() {
            self.commands.push_back(Command::QueryDrained);
        }
        self.each_group(|group| group.handle_timeout(now));
        self.collect_commands();
    }

    pub fn handle(&mut self, real_time: Duration, input: Input) {
        let now = self.running_time(real_time);
        match input {
            Input::Connected(id, link) => self.sessions.connected(id, link),
            Input::Message(id, envelope) => self.route(now, id, envelope),
            Input::Connection(id, event) => {
                let member = self.sessions.get(id).and_then(|(_, member)| member);
                if event != ConnectionEvent::PeerSuspended {
                    self.sessions.disconnected(id);
                }
                if let Some(member) = member {
                    self.dispatch(now, Routed::Connection(member, event));
                }
            }
            _ => self.dispatch(now, Routed::Other(input)),
        }
    }

    fn route(&mut self, now: Duration, id: ConnectionId, envelope: Envelope<ToCoordinator>) {
        match (self.sessions.get(id), &envelope.body) {
            (Some((_, Some(member))), _) if self.sessions.accepts(member, &envelope) => {
                self.dispatch(now, Routed::Message(member, envelope.body))
            }
            (Some((_, Some(_))) | None, _) => {}
            (_, ToCoordinator::Join(_))
                if self.continuity.is_handing_over
                    && let Some(origin) = &self.settings.origin =>
            {
                let later = ToAgent::Later {
                    why: "the coordinator is leaving".into(),
                    timeout: origin.timeout,
                };
                self.sessions.refuse(id, later, &mut self.commands)
            }
            // The agent has missed the end, or has come too late.
            _ if self.has_ended() => self.sessions.refuse(
                id,
                ToAgent::Finish(self.outcome().brief()),
                &mut self.commands,
            ),
            (Some((link, None)), ToCoordinator::Join(join)) => {
                self.admit(now, id, link, join.clone())
            }
            (Some((link, None)), ToCoordinator::Resume(agent)) => {
                match self.sessions.member_of(*agent) {
                    Some(member) => {
                        self.sessions.resume(id, link, member, &mut self.commands);
                        self.dispatch(now, Routed::Message(member, envelope.body));
                    }
                    None => self
                        .sessions
                        .refuse(id, ToAgent::Expired, &mut self.commands),
                }
            }
            _ => {}
        }
    }

    fn admit(&mut self, now: Duration, id: ConnectionId, link: Link, join: Join) {
        let (agent, group) = (join.agent, join.group);
        if let Some((group, node)) = self.sessions.member_of(agent) {
            self.group(group).handle_fenced(now, node);
        } else if let Some(group) = self.groups.get_mut(group.0 as usize) {
            group.make_way_for(now, &join);
        }
        if let Err(answer) = self.adopt(&join) {
            return self.sessions.refuse(id, answer, &mut self.commands);
        }
        self.collect_commands();
        if self.has_ended() || group.0 as usize >= self.groups.len() {
            return self
                .sessions
                .refuse(id, ToAgent::Expired, &mut self.commands);
        }
        if let Some(why) = self.group(group).reason_to_wait(&join, link) {
            let timeout = self.group(group).settings().spec.rendezvous.join_timeout;
            return self
                .sessions
                .refuse(id, ToAgent::Later { why, timeout }, &mut self.commands);
        }
        match self.group(group).handle_join(now, link, join) {
            Ok(node) => {
                self.sessions.begin(id, link, agent, (group, node));
                self.commands
                    .push_back(Command::Admitted(agent, group, link));
                if link != Link::Direct {
                    self.send_continuation((group, node));
                }
            }
            Err(refusal) => self
                .sessions
                .refuse(id, ToAgent::Finish(*refusal), &mut self.commands),
        }
        self.collect_commands();
    }

    fn dispatch(&mut self, now: Duration, routed: Routed) {
        // Nobody is left to record what would come of it.
        if self.has_ended() {
            return;
        }
        self.note_termination(now, &routed);
        let is_term = matches!(
            &routed,
            Routed::Other(Input::Interrupt(interrupt)) | Routed::Message(_, ToCoordinator::Interrupted(interrupt)) if interrupt.signal == Signal::TERM
        );
        let can_wait = !matches!(
            routed,
            Routed::Other(Input::StopReason(_)) | Routed::Message(_, ToCoordinator::Ping { .. })
        );
        match &mut self.term {
            Term::None if is_term && self.settings.requeues.is_some() => {
                self.term = Term::Asking {
                    until: now + STOP_REASON_TIMEOUT,
                    deferred: vec![routed],
                };
                self.commands.push_back(Command::QueryStopReason);
            }
            Term::Asking { deferred, .. } if can_wait => deferred.push(routed),
            Term::Replaced if is_term => {}
            _ => match routed {
                // The scheduler signals all roles at once, but they must stop in their order.
                Routed::Message(_, ToCoordinator::Interrupted(interrupt))
                    if self.roles.is_some() && interrupt.mode == StopMode::WaitForScheduler =>
                {
                    self.act_on(now, Input::Interrupt(interrupt))
                }
                Routed::Message((group, node), message) => {
                    self.group(group).handle_message(now, node, message)
                }
                Routed::Connection((group, node), event) => {
                    self.group(group).handle_connection(now, node, event)
                }
                Routed::Other(input) => self.act_on(now, input),
            },
        }
        self.collect_commands();
    }

    fn act_on(&mut self, now: Duration, input: Input) {
        match input {
            Input::Connected(..) | Input::Message(..) | Input::Connection(..) => {}
            Input::AgentEnded {
                group,
                position,
                generation,
                end,
                cause,
            } => self
                .group(group)
                .handle_agent_ended(now, position, generation, end, cause),
            Input::MpiLauncherEnded(group, attempt, cause) => {
                self.group(group).handle_mpi_exit(now, attempt, cause)
            }
            Input::Event(group, kind) => self.group(group).handle_event(kind),
            Input::Recorded(group, node) => self.group(group).handle_recorded(node),
            Input::GiveUp(summary) => {
                self.each_group(|group| group.handle_give_up(summary.clone()))
            }
            Input::Interrupt(interrupt) => match &mut self.roles {
                Some(roles) => roles.stop(StopOrder::Signal(interrupt), &mut self.groups),
                None => self.each_group(|group| group.handle_interrupt(interrupt)),
            },
            Input::JobRequest(name, request) => {
                let answer = self.answer_job_request(now, &request);
                self.commands.push_back(Command::Answer(name, answer));
            }
            Input::Signal(signal) => self.each_task(|group| group.handle_signal(signal)),
            Input::Request(group, name, request) => {
                self.group(group).handle_request(now, name, request)
            }
            Input::Allocation {
                round,
                clock,
                status,
            } => self.allocation_answered(now, round, clock, status),
            Input::Drained(hosts) => self.drained_answered(now, &hosts),
            Input::StopReason(reason) => {
                for input in self.stop_reason_known(now, reason) {
                    self.dispatch(now, input);
                }
            }
        }
    }

    fn group(&mut self, id: GroupId) -> &mut GroupCoordinator {
        &mut self.groups[id.0 as usize]
    }

    fn each_group(&mut self, act: impl FnMut(&mut GroupCoordinator)) {
        self.groups.iter_mut().for_each(act);
    }

    /// Leaves out the services, which have nothing to save and would die of a checkpoint signal.
    fn each_task(&mut self, act: impl FnMut(&mut GroupCoordinator)) {
        self.groups
            .iter_mut()
            .filter(|group| !group.settings().spec.is_service())
            .for_each(act);
    }

    fn notice(&mut self, text: String) {
        match self.roles {
            Some(_) => self.commands.push_back(Command::Notice(text)),
            None => self.groups[0].handle_event(EventKind::Notice { text }),
        }
    }

    fn answer_job_request(&mut self, now: Duration, request: &Request) -> Answer {
        let (roles, mode) = match (&mut self.roles, request) {
            (Some(roles), Request::Restart) => return roles.restart_all(now, &mut self.groups),
            (Some(roles), Request::Stop) => (roles, StopMode::Graceful),
            (Some(roles), Request::Kill) => (roles, StopMode::Immediate),
            _ => return Answer::Refused("the job has roles; name one with --role".into()),
        };
        roles.stop(StopOrder::Request(mode), &mut self.groups);
        Answer::Done
    }

    fn next_group_command(&mut self) -> Option<(GroupId, group::Command)> {
        if let Some(roles) = self
            .roles
            .as_mut()
            .filter(|_| !self.groups.iter().any(GroupCoordinator::has_commands))
        {
            roles.advance(self.now, &mut self.groups);
        }
        (0..)
            .map(GroupId)
            .zip(&mut self.groups)
            .find_map(|(id, group)| Some((id, group.poll_command()?)))
    }

    /// Turns what the groups want into commands for the driver.
    fn collect_commands(&mut self) {
        let ended_before = self.outcomes.len();
        while let Some((group, command)) = self.next_group_command() {
            match command {
                group::Command::Send(node, message) => {
                    self.sessions
                        .send((group, node), message, &mut self.commands)
                }
                group::Command::Close(node) => self.sessions.end((group, node), &mut self.commands),
                group::Command::Lost(node) => self
                    .commands
                    .extend(self.sessions.agent_of((group, node)).map(Command::Lost)),
                group::Command::Task(task) => {
                    if let GroupTask::Record(_) = task {
                        self.share_continuation();
                    }
                    self.commands.push_back(Command::Group(group, task));
                }
                group::Command::Exit(summary) => self.group_ended(group, summary),
            }
            // One process of a server may drive any number of GPUs.
            if self.settings.runs_in_allocation && self.roles.is_none() {
                self.warn_of_unused_gpus();
            }
        }
        if ended_before < self.groups.len() && self.has_ended() {
            self.exit();
        }
    }

    fn group_ended(&mut self, id: GroupId, summary: Summary) {
        if let Some(roles) = &mut self.roles {
            roles.group_ended(id.0 as usize, &summary, &mut self.groups);
        }
        if summary.exit_code == 0 {
            self.continuity.succeeded.insert(id.0 as usize);
        }
        self.outcomes.push(summary);
        self.share_continuation();
    }

    fn outcome(&self) -> Summary {
        let worst = self
            .outcomes
            .iter()
            .min_by_key(|summary| (summary.exit_code == 0, summary.state == State::Succeeded));
        self.roles
            .as_ref()
            .and_then(Roles::held_for)
            .or(worst)
            .cloned()
            .unwrap_or_else(Summary::success)
    }

    fn exit(&mut self) {
        let summary = self.outcome();
        let requeue = self.decide_requeue(&summary);
        self.collect_commands();
        self.commands.push_back(Command::Exit { summary, requeue });
    }
}
