//! A role: one of a job's several programs. Each of its replicas is a group.

use super::{Argument, GroupSpec, Script, Template};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Role {
    pub name: String,
    /// `None` where the job file gives no number, so that the one group has the role's own name.
    pub replicas: Option<u32>,
    /// Which of them this group is.
    pub replica: u32,
    /// It never ends by itself, and is stopped when the other roles have ended.
    pub service: bool,
    /// The role on whose first nodes it runs.
    pub beside: Option<String>,
    /// For each replica on each of its nodes. `None` takes those that no other role asks for.
    pub gpus: Option<u32>,
    /// The names of the ports that rankrun chooses for it.
    pub ports: Vec<String>,
    /// The roles that must be ready before it starts.
    pub needs: Vec<String>,
    pub ready: Option<Readiness>,
    pub alive: Option<Liveness>,
    pub first_node_arguments: Vec<Argument>,
    pub other_node_arguments: Vec<Argument>,
}

impl Role {
    pub const MOST_REPLICAS: u32 = 256;

    pub fn replica_count(&self) -> u32 {
        self.replicas.unwrap_or(1)
    }

    /// As in `trainer` and `server.2`.
    pub fn group_name(&self) -> String {
        match self.replicas {
            Some(_) => format!("{}.{}", self.name, self.replica),
            None => self.name.clone(),
        }
    }

    /// The probe that shows at any time whether it still works.
    pub fn health_probe(&self) -> Option<&Probe> {
        let own = self.alive.as_ref().and_then(|alive| alive.probe.as_ref());
        own.or(self.ready.as_ref().map(|ready| &ready.probe))
            .filter(|probe| !matches!(probe, Probe::Log(_)))
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = &Template> {
        let arguments = self
            .first_node_arguments
            .iter()
            .chain(&self.other_node_arguments);
        let probes = self
            .ready
            .iter()
            .map(|ready| &ready.probe)
            .chain(self.alive.iter().flat_map(|alive| &alive.probe));
        let of_probe = |probe| match probe {
            &Probe::Http { port: ref text, .. }
            | &Probe::Tcp(ref text)
            | &Probe::File(ref text) => Some(text),
            Probe::Log(_) | Probe::Run(_) => None,
        };
        arguments
            .flat_map(|argument| &argument.0)
            .chain(probes.filter_map(of_probe))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Probe {
    /// A GET of this path succeeds.
    Http { path: String, port: Template },
    /// This port takes a connection.
    Tcp(Template),
    /// A rank prints a line that matches this regular expression.
    Log(String),
    /// This file is written.
    File(Template),
    /// This shell text exits with 0.
    Run(Script),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Readiness {
    pub probe: Probe,
    pub timeout: Duration,
    /// The probe must pass on all its nodes, and not only on the first.
    pub every_node: bool,
}

impl Readiness {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Liveness {
    /// `None` takes that of [`Readiness`].
    pub probe: Option<Probe>,
    pub every: Duration,
    /// So many in a row end the attempt.
    pub failures: u32,
    /// How long one probe may take.
    pub timeout: Duration,
}

impl Default for Liveness {
    fn default() -> Self {
        Self {
            probe: None,
            every: Duration::from_secs(30),
            failures: 3,
            timeout: Duration::from_secs(30),
        }
    }
}

/// A placeholder that says where a role listens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoleField<'a> {
    pub role: &'a str,
    pub part: RolePart<'a>,
}

/// Those with a name are about the port of that name. The plural ones list all replicas.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RolePart<'a> {
    Address,
    Addresses,
    Port(&'a str),
    Url(&'a str),
    Urls(&'a str),
    /// As `Urls`, but in a command each is a word of its own.
    EachUrl(&'a str),
}

impl<'a> RoleField<'a> {
    /// What else a placeholder may begin with, so no role can have such a name.
    pub const RESERVED: [&'static str; 5] = ["all", "env", "first", "needed", "port"];

    pub fn parse(field: &'a str) -> Option<Self> {
        let (role, rest) = field
            .split_once('.')
            .filter(|(role, _)| !Self::RESERVED.contains(role))?;
        let part = match rest.split_once('.') {
            None if rest == "address" => RolePart::Address,
            None if rest == "addresses" => RolePart::Addresses,
            Some(("port", name)) => RolePart::Port(name),
            Some(("url", name)) => RolePart::Url(name),
            Some(("urls", name)) => RolePart::Urls(name),
            Some(("each_url", name)) => RolePart::EachUrl(name),
            _ => return None,
        };
        Some(Self { role, part })
    }

    pub fn port(&self) -> Option<&'a str> {
        match self.part {
            RolePart::Address | RolePart::Addresses => None,
            RolePart::Port(name)
            | RolePart::Url(name)
            | RolePart::Urls(name)
            | RolePart::EachUrl(name) => Some(name),
        }
    }
}

impl GroupSpec {
    pub fn is_service(&self) -> bool {
        self.role.as_ref().is_some_and(|role| role.service)
    }

    /// Empty in a job without roles.
    pub fn role_name(&self) -> &str {
        self.role.as_ref().map_or("", |role| &role.name)
    }

    /// The roles whose addresses or ports it is given.
    pub fn named_roles(&self) -> std::collections::BTreeSet<&str> {
        self.fields()
            .into_iter()
            .filter_map(RoleField::parse)
            .map(|field| field.role)
            .collect()
    }
}
