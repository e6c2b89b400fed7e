//! Decides whether a launcher that someone else started is the coordinator, or joins it.
//!
//! Carry out the [`Action`] that [`Election::start`] gives, and pass what came of it to
//! [`Election::observe`], which gives the next.

use rankrun_model::{Cause, Kind, Summary};
use rankrun_plan::{JoinSettings, Role};
use rankrun_text as text;
use std::time::Duration;

const FIRST_REPORT: Duration = Duration::from_secs(2);
pub const LONGEST_RETRY: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq)]
pub enum Action {
    /// On the first of the ports that is free.
    Listen,
    Resolve,
    Connect {
        ports: Vec<u16>,
    },
    /// Show `report`, wait, and start again.
    Retry {
        after: Duration,
        report: Option<String>,
    },
    Coordinate,
    Join,
    Fail(Box<Summary>),
}

#[derive(Debug)]
pub enum Observation {
    Listening,
    CannotListen(String),
    Resolved {
        has_address: bool,
        is_this_host: bool,
    },
    Connected,
    Unreachable(String),
    /// Something answered. With `is_final`, trying it again could not help.
    Refused {
        why: String,
        is_final: bool,
        /// It is the job's own coordinator, so the other ports could not help either.
        is_own_job: bool,
    },
}

#[derive(Debug)]
pub struct Election {
    settings: JoinSettings,
    host: String,
    timeout: Duration,
    began: Duration,
    next_report: Duration,
    has_named_stranger: bool,
    /// Ports on which another job's coordinator answered.
    foreign_ports: Vec<u16>,
    listen_error: Option<String>,
    has_address: bool,
}

impl Election {
    pub fn new(now: Duration, settings: JoinSettings, host: String, timeout: Duration) -> Self {
        Self {
            settings,
            host,
            timeout,
            began: now,
            next_report: FIRST_REPORT,
            has_named_stranger: false,
            foreign_ports: Vec::new(),
            listen_error: None,
            has_address: false,
        }
    }

    pub fn start(&mut self) -> Action {
        self.listen_error = None;
        if self.settings.role == Role::Coordinator {
            Action::Listen
        } else {
            Action::Resolve
        }
    }

    /// The coordinator on `port` has refused this node. `true` if the job's own may be on another.
    pub fn try_other_ports(&mut self, now: Duration, port: u16) -> bool {
        self.foreign_ports.push(port);
        (self.began, self.next_report) = (now, FIRST_REPORT);
        self.foreign_ports.len() < self.settings.ports.len()
    }

    pub fn observe(&mut self, now: Duration, observation: Observation) -> Action {
        let JoinSettings { role, ports, .. } = &self.settings;
        let connect = || Action::Connect {
            ports: ports
                .iter()
                .copied()
                .filter(|port| !self.foreign_ports.contains(port))
                .collect(),
        };
        match observation {
            Observation::Listening => Action::Coordinate,
            Observation::Connected => Action::Join,
            // Where the port is taken, a coordinator that holds it can say by what.
            Observation::CannotListen(error) if *role == Role::Coordinator => {
                self.listen_error = Some(error);
                Action::Resolve
            }
            Observation::CannotListen(_) => connect(),
            Observation::Resolved {
                has_address,
                is_this_host,
            } => {
                self.has_address = has_address;
                if *role == Role::ByAddress && is_this_host {
                    Action::Listen
                } else {
                    connect()
                }
            }
            Observation::Refused {
                why,
                is_final: true,
                is_own_job,
            } if is_own_job || ports.len() == 1 => self.fail_now(&why),
            Observation::Refused { why, .. } => self.retry(now, why, true),
            Observation::Unreachable(why) => self.retry(now, why, false),
        }
    }

    fn endpoint(&self) -> String {
        self.settings.address.with_port(self.settings.ports[0])
    }

    fn fail(&self, what: String, advice: &str) -> Action {
        Action::Fail(Box::new(Summary::failure(
            Cause::new(Kind::Rendezvous, what)
                .on(&self.host)
                .advise(advice),
        )))
    }

    fn fail_now(&self, why: &str) -> Action {
        self.fail(
            format!("rendezvous failed at {}: {why}", self.endpoint()),
            "",
        )
    }

    fn retry(&mut self, now: Duration, mut why: String, is_stranger: bool) -> Action {
        let (waited, endpoint) = (now.saturating_sub(self.began), self.endpoint());
        if let Some(error) = &self.listen_error {
            let port = self.settings.ports[0];
            return self.fail_now(&format!(
                "cannot listen on port {port}: {error}; another job or program holds it"
            ));
        } else if !self.has_address {
            why = format!("the name {} does not resolve", self.settings.address);
        }
        if waited >= self.timeout {
            let what = format!(
                "no rendezvous within {}: no coordinator at {endpoint} ({why})",
                text::duration(self.timeout)
            );
            return self.fail(what, "Check that the first node was started, and that its address and port are right and reachable.");
        }
        // A proxy in front of a node that is not up yet looks like a stranger, so keep trying.
        let is_new_stranger = is_stranger && !std::mem::replace(&mut self.has_named_stranger, true);
        let report = (waited >= self.next_report || is_new_stranger).then(|| {
            self.next_report = waited + (waited * 2).clamp(FIRST_REPORT, Duration::from_secs(60));
            format!("waiting for the coordinator at {endpoint}: {why}")
        });
        Action::Retry {
            after: (waited / 10).clamp(Duration::from_millis(10), LONGEST_RETRY),
            report,
        }
    }
}
