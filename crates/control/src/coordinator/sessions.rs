//! The agents' sessions, each of which may outlive several connections.

use super::Command;
use crate::sequence::Sequence;
use crate::wire::{Envelope, Link, ToAgent, ToCoordinator};
use rankrun_model::{AgentId, ConnectionId, GroupId, NodeId};
use std::collections::{HashMap, VecDeque};

pub type Member = (GroupId, NodeId);

#[derive(Debug)]
struct Session {
    agent: AgentId,
    connection: Option<ConnectionId>,
    /// Nothing can be lost on the way to an agent in this process.
    is_direct: bool,
    sequence: Sequence<ToAgent>,
}

#[derive(Debug, Default)]
pub struct Sessions {
    connections: HashMap<ConnectionId, (Link, Option<Member>)>,
    sessions: HashMap<Member, Session>,
    members: HashMap<AgentId, Member>,
}

impl Sessions {
    pub fn connected(&mut self, id: ConnectionId, link: Link) {
        self.connections.insert(id, (link, None));
    }

    /// The link of a connection, and the node whose session it carries.
    pub fn get(&self, id: ConnectionId) -> Option<(Link, Option<Member>)> {
        self.connections.get(&id).copied()
    }

    pub fn member_of(&self, agent: AgentId) -> Option<Member> {
        self.members.get(&agent).copied()
    }

    pub fn agent_of(&self, member: Member) -> Option<AgentId> {
        Some(self.sessions.get(&member)?.agent)
    }

    pub fn remote_members(&self) -> Vec<Member> {
        let remote = self
            .sessions
            .iter()
            .filter(|(_, session)| !session.is_direct);
        let mut members = Vec::from_iter(remote.map(|(member, _)| *member));
        members.sort_unstable();
        members
    }

    pub fn disconnected(&mut self, id: ConnectionId) {
        if let Some((_, Some(member))) = self.connections.remove(&id)
            && let Some(session) = self.sessions.get_mut(&member)
        {
            session.connection = None;
        }
    }

    pub fn begin(&mut self, id: ConnectionId, link: Link, agent: AgentId, member: Member) {
        let session = Session {
            agent,
            connection: Some(id),
            is_direct: link == Link::Direct,
            sequence: Sequence::default(),
        };
        self.sessions.insert(member, session);
        self.members.insert(agent, member);
        self.connections.insert(id, (link, Some(member)));
    }

    /// Moves a session to a new connection, and sends again what may not have arrived.
    pub fn resume(
        &mut self,
        id: ConnectionId,
        link: Link,
        member: Member,
        out: &mut VecDeque<Command>,
    ) {
        let Some(session) = self.sessions.get_mut(&member) else {
            return;
        };
        out.extend(
            session
                .sequence
                .replay()
                .map(|envelope| Command::Send(id, envelope)),
        );
        self.connections.insert(id, (link, Some(member)));
        if let Some(earlier) = session.connection.replace(id) {
            self.close(earlier, out);
        }
    }

    pub fn accepts(&mut self, member: Member, envelope: &Envelope<ToCoordinator>) -> bool {
        self.sessions
            .get_mut(&member)
            .is_some_and(|session| session.sequence.accepts(envelope))
    }

    pub fn send(&mut self, member: Member, message: ToAgent, out: &mut VecDeque<Command>) {
        let Some(session) = self.sessions.get_mut(&member) else {
            return;
        };
        let envelope =
            if session.is_direct || matches!(message, ToAgent::Pong { .. } | ToAgent::KeepAlive) {
                session.sequence.unreliable(message)
            } else {
                session.sequence.reliable(message)
            };
        out.extend(session.connection.map(|id| Command::Send(id, envelope)));
    }

    /// Answers on a connection that has no session, and closes it.
    pub fn refuse(&mut self, id: ConnectionId, answer: ToAgent, out: &mut VecDeque<Command>) {
        out.push_back(Command::Send(id, Envelope::alone(answer)));
        self.close(id, out);
    }

    pub fn end(&mut self, member: Member, out: &mut VecDeque<Command>) {
        if let Some(session) = self.sessions.remove(&member) {
            self.members.remove(&session.agent);
            if let Some(id) = session.connection {
                self.close(id, out);
            }
        }
    }

    fn close(&mut self, id: ConnectionId, out: &mut VecDeque<Command>) {
        self.connections.remove(&id);
        out.push_back(Command::Close(id));
    }
}
