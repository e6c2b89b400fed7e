//! A run's events, summed up.

use crate::RunDir;
use crate::error::Result;
use jiff::Timestamp;
use rankrun_model::findings::Finding;
use rankrun_model::profile::Straggler;
use rankrun_model::{Attempt, Cause, Event, EventKind, ExitStatus, Member, Rank, RunInfo, Summary};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct History {
    /// `None` if the launcher was killed before its first event.
    pub run: Option<RunInfo>,
    pub attempts: Vec<AttemptHistory>,
    /// Each host that has joined, and why it was lost if it was.
    pub hosts: BTreeMap<String, Option<String>>,
    pub access: BTreeMap<rankrun_model::NodeId, rankrun_model::NodeAccess>,
    /// Hosts that have stopped answering, with the time at which that was noticed.
    pub unreachable: BTreeMap<String, Timestamp>,
    /// Of the latest checks.
    pub findings: Vec<Finding>,
    pub notices: Vec<(Timestamp, String)>,
    pub ended: Option<(Timestamp, Summary)>,
    pub last_event: Option<Timestamp>,
    /// Until when the job is held, and for which failure.
    pub held: Option<(Timestamp, Option<Cause>)>,
    /// How long each complete checkpoint took to write.
    pub save_seconds: Vec<f64>,
    pub latest_checkpoint: Option<String>,
    /// Where a role listens.
    pub endpoint: Option<rankrun_model::Endpoint>,
}

#[derive(Clone, Debug)]
pub struct AttemptHistory {
    pub number: Attempt,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    pub cause: Option<Cause>,
    pub members: Vec<Member>,
    /// The name of the one that it was given.
    pub checkpoint: Option<String>,
    pub pids: BTreeMap<Rank, u32>,
    /// A role has passed its readiness probe.
    pub is_ready: bool,
    pub stragglers: Vec<Straggler>,
    pub breakpoints: BTreeMap<Rank, String>,
    /// The first loss that was not finite, with its step.
    pub bad_loss: Option<(Option<u64>, String)>,
    /// With whether rankrun had told the rank to stop.
    pub exits: BTreeMap<Rank, (ExitStatus, bool)>,
}

impl AttemptHistory {
    /// Its cause, unless it was stopped from outside.
    pub fn failure(&self) -> Option<&Cause> {
        self.cause
            .as_ref()
            .filter(|cause| !cause.kind.is_from_outside())
    }

    /// In order, each with its node.
    pub fn ranks(&self) -> impl Iterator<Item = (Rank, &Member)> {
        self.members.iter().flat_map(|member| {
            let ranks = member.place.local_ranks();
            ranks.map(move |local| (member.place.rank(local), member))
        })
    }
}

impl History {
    pub fn read(dir: &RunDir) -> Result<Self> {
        let mut history = Self::default();
        dir.events()?.for_each(|event| history.add(event));
        Ok(history)
    }

    pub fn hosts_by_rank(&self, number: Attempt) -> Vec<String> {
        let attempt = self
            .attempts
            .iter()
            .filter(|attempt| attempt.number == number);
        attempt
            .flat_map(AttemptHistory::ranks)
            .map(|(_, member)| member.host.clone())
            .collect()
    }

    fn add(
        &mut self,
        Event {
            time,
            attempt: number,
            node,
            host,
            kind,
            ..
        }: Event,
    ) {
        let previous = self.last_event.replace(time);
        match (&kind, &host) {
            (EventKind::NodeUnreachable, Some(host)) => {
                self.unreachable.insert(host.clone(), time);
            }
            (EventKind::NodeReachable { .. } | EventKind::NodeLost { .. }, Some(host)) => {
                self.unreachable.remove(host);
            }
            (EventKind::RunStarted { .. } | EventKind::RunEnded { .. }, _) => {
                self.unreachable.clear()
            }
            _ => {}
        }
        if matches!(
            kind,
            EventKind::RunStarted { .. } | EventKind::Released | EventKind::RunEnded { .. }
        ) {
            self.held = None;
        }
        let attempt = self
            .attempts
            .last_mut()
            .filter(|attempt| attempt.number == number);
        let mut notice = |text: String| {
            let on_host = host
                .as_ref()
                .map(|host| format!("{host}: "))
                .unwrap_or_default();
            self.notices.push((time, on_host + &text));
        };
        match (kind, attempt) {
            // A requeued job starts again in the same record.
            (EventKind::RunStarted { run, .. }, _) => {
                (self.run, self.ended) = (Some(run), None);
                self.hosts.clear();
                self.attempts
                    .iter_mut()
                    .for_each(|attempt| attempt.ended = attempt.ended.or(previous));
            }
            (EventKind::NodeJoined { access, .. }, _) => {
                self.access.extend(node.zip(access));
                self.hosts.extend(host.map(|host| (host, None)));
            }
            (EventKind::NodeLost { reason }, _) => {
                notice(format!("lost: {reason}"));
                self.hosts.extend(host.map(|host| (host, Some(reason))));
            }
            (EventKind::Checked { findings, .. }, _) => self.findings = findings,
            (EventKind::Held { seconds, cause }, _) => {
                let until = jiff::SignedDuration::try_from_secs_f64(seconds)
                    .and_then(|hold| time.checked_add(hold));
                self.held = Some((until.unwrap_or(Timestamp::MAX), cause));
            }
            (
                EventKind::CheckpointSaved {
                    checkpoint,
                    seconds,
                },
                _,
            ) => {
                self.save_seconds.push(seconds);
                self.latest_checkpoint = Some(checkpoint.name);
            }
            (
                EventKind::AttemptStarted {
                    members,
                    checkpoint,
                    ..
                },
                _,
            ) => {
                self.latest_checkpoint = checkpoint.map(|checkpoint| checkpoint.name);
                self.attempts.push(AttemptHistory {
                    checkpoint: self.latest_checkpoint.clone(),
                    number,
                    started: time,
                    ended: None,
                    cause: None,
                    members,
                    pids: BTreeMap::new(),
                    is_ready: false,
                    stragglers: Vec::new(),
                    breakpoints: BTreeMap::new(),
                    bad_loss: None,
                    exits: BTreeMap::new(),
                })
            }
            (EventKind::RankStarted { rank, pid }, Some(attempt)) => {
                attempt.pids.insert(rank, pid);
            }
            (EventKind::Stragglers { stragglers }, Some(attempt)) => {
                attempt.stragglers = stragglers
            }
            (EventKind::BadLoss { step, loss, .. }, Some(attempt)) => {
                attempt.bad_loss = Some((step, loss))
            }
            (EventKind::Breakpoint { rank, place }, Some(attempt)) => {
                match place {
                    Some(place) => attempt.breakpoints.insert(rank, place),
                    None => attempt.breakpoints.remove(&rank),
                };
            }
            (EventKind::RankExited(exit), Some(attempt)) => {
                attempt.breakpoints.remove(&exit.rank);
                attempt
                    .exits
                    .insert(exit.rank, (exit.status, exit.signalled));
            }
            (EventKind::AttemptEnded { cause }, Some(attempt)) => {
                (attempt.ended, attempt.cause) = (Some(time), cause)
            }
            (EventKind::Listening { endpoint }, _) => self.endpoint = Some(endpoint),
            (EventKind::Ready { .. }, Some(attempt)) => attempt.is_ready = true,
            (EventKind::Notice { text }, _) => notice(text),
            (EventKind::OutputLost(loss), _) => notice(loss.to_string()),
            (EventKind::RunEnded { summary }, _) => self.ended = Some((time, summary)),
            _ => {}
        }
    }
}
