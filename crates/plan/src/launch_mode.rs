//! Decides how the job's agents come to run, from the job and the caller's environment.

use crate::JobSize;
use crate::LaunchModeError;
use rankrun_model::spec::{Backend, GroupSpec, Host, NodeCount, Rendezvous};
use rankrun_model::{Address, Environment};
use rankrun_text::ParseError;
use serde::{Deserialize, Serialize};

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;
const PLATFORM_PORT: u16 = 23457;

/// What decides a node's position among the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RankRequest {
    NodeRank(u32),
    FirstRank(u32),
    /// Its name or `--local-addr`, in natural order.
    ByName,
}

impl RankRequest {
    pub fn position(&self) -> Option<u32> {
        match *self {
            Self::NodeRank(number) | Self::FirstRank(number) => Some(number),
            Self::ByName => None,
        }
    }
}

/// Whether a launcher that someone else started is also the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Coordinator,
    Agent,
    /// Whichever launcher owns the address and binds the port first.
    ByAddress,
}

/// One of several launchers that someone else started.
#[derive(Clone, Debug, PartialEq)]
pub struct JoinSettings {
    pub address: Address,
    /// The coordinator is on the first of these that was free.
    pub ports: Vec<u16>,
    pub role: Role,
    pub claim: RankRequest,
    pub size: JobSize,
    /// Tells this job from another on the same port.
    pub job_key: String,
    /// The store shares the coordinator's address and port, as the user gave them.
    pub store_at_endpoint: bool,
    /// The nodes in order, where a scheduler has named them.
    pub named_nodes: Vec<String>,
    /// Each launcher is a task of a Slurm step.
    pub is_in_step: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum LaunchMode {
    Local,
    /// rankrun starts an agent on each of these nodes of the allocation.
    Allocated {
        nodes: Vec<Host>,
        size: JobSize,
    },
    Ssh {
        nodes: Vec<Host>,
        size: JobSize,
    },
    Join(JoinSettings),
}

impl LaunchMode {
    /// For a plan, in the place of an allocation.
    pub fn assumed(count: u32) -> Self {
        let nodes = (0..count)
            .map(|position| Host {
                name: format!("<node {position}>"),
                slots: None,
            })
            .collect();
        Self::Allocated {
            nodes,
            size: JobSize::exactly(count),
        }
    }

    /// Whether nodes beyond the job's own can be had.
    pub fn takes_spares(&self) -> bool {
        match self {
            Self::Local => false,
            Self::Join(join_settings) => {
                join_settings.claim == RankRequest::ByName || !join_settings.named_nodes.is_empty()
            }
            Self::Allocated { .. } | Self::Ssh { .. } => true,
        }
    }

    pub fn size(&self) -> JobSize {
        match self {
            Self::Local => JobSize::exactly(1),
            Self::Allocated { size, .. }
            | Self::Ssh { size, .. }
            | Self::Join(JoinSettings { size, .. }) => *size,
        }
    }

    /// The nodes on which rankrun starts agents.
    pub fn nodes(&self) -> &[Host] {
        match self {
            Self::Allocated { nodes, .. } | Self::Ssh { nodes, .. } => nodes,
            Self::Local | Self::Join(_) => &[],
        }
    }

    /// The nodes in order, where they are known before they join.
    pub fn node_names(&self) -> Vec<String> {
        match self {
            Self::Join(join) => join.named_nodes.clone(),
            mode => mode.nodes().iter().map(|node| node.name.clone()).collect(),
        }
    }

    /// How many nodes a group wants that should find them itself, where nothing leads to any other.
    pub fn nodes_lacking(&self, group: &GroupSpec) -> Option<u32> {
        let rendezvous = &group.rendezvous;
        let is_told = rendezvous.address.is_some()
            || rendezvous.node_rank.is_some()
            || rendezvous.backend == Backend::C10d;
        let (Self::Join(join), NodeCount::Between { max, .. }) = (self, group.nodes) else {
            return None;
        };
        (group.behaviour.finds_nodes
            && !is_told
            && join.address.is_loopback()
            && join.named_nodes.is_empty())
        .then_some(max)
    }

    pub fn store_endpoint(&self, group: &GroupSpec) -> StoreEndpoint {
        let Rendezvous {
            backend,
            address,
            port,
            local_address,
            ..
        } = group.rendezvous.clone();
        let (address, port) = match (self, backend) {
            (Self::Join(join), _) if join.store_at_endpoint => {
                (Some(join.address.clone()), Some(join.ports[0]))
            }
            (Self::Join(join), Backend::C10d) => (
                local_address.or(Some(join.address.clone()).filter(Address::is_loopback)),
                None,
            ),
            (Self::Local, Backend::Static) => (address.or(local_address), port),
            // A c10d endpoint is only where nodes meet, and not where the store is.
            (Self::Local, Backend::C10d) => (local_address, None),
            (_, Backend::Static) => (address, port),
            (_, Backend::C10d) => (None, None),
        };
        let is_alone = self.size() == JobSize::exactly(1) && !matches!(self, Self::Join(_));
        StoreEndpoint {
            address,
            port,
            is_private: is_alone && group.network.interface.is_none(),
        }
    }

    /// Whether each agent is a task of the scheduler.
    pub fn has_agent_step(&self) -> bool {
        match self {
            Self::Allocated { .. } => true,
            Self::Join(join_settings) => join_settings.is_in_step,
            Self::Local | Self::Ssh { .. } => false,
        }
    }
}

/// Reads the caller's variables. An empty one counts as unset.
pub struct Caller<'a>(pub &'a Environment);

impl Caller<'_> {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    pub fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, ParseError>,
    ) -> Result<Option<T>, ParseError> {
        self.text(name)
            .map(|value| parse(value).map_err(|why| why.at(name)))
            .transpose()
    }

    pub fn number(&self, name: &str) -> Result<Option<u32>, ParseError> {
        self.read(name, |value| {
            value
                .trim()
                .parse()
                .map_err(|_| ParseError::invalid(value, "a number"))
        })
    }
}

/// Whether the group says that it runs on this machine alone.
pub fn is_one_node(group: &GroupSpec) -> bool {
    matches!(group.nodes, NodeCount::Between { max: 1, .. })
        && group.rendezvous.node_rank.unwrap_or(0) == 0
        && group.restart.spares == 0
}

/// The mode where neither a host list nor a scheduler gives the nodes. `full_name` gives this
/// host's name with its domain, which only an indexed Job needs.
pub fn detect_launch_mode(
    group: &GroupSpec,
    env: &Environment,
    full_name: impl FnOnce() -> String,
) -> Result<LaunchMode, LaunchModeError> {
    let (rendezvous, caller) = (&group.rendezvous, &Caller(env));
    if let (Some(world_size), Some(first)) = (rendezvous.world_size, rendezvous.first_rank) {
        if first >= world_size {
            return Err(LaunchModeError::FirstRankOutside { first, world_size });
        }
        return Ok(fixed(
            rendezvous,
            RankRequest::FirstRank(first),
            JobSize::Ranks(world_size),
        ));
    }
    match group.nodes {
        _ if is_one_node(group) => Ok(LaunchMode::Local),
        NodeCount::Between { min, max } if rendezvous.backend == Backend::C10d => {
            Ok(c10d(rendezvous, JobSize::Nodes { min, max }))
        }
        NodeCount::Between { max, .. }
            if !group.behaviour.finds_nodes
                || caller.text("WORLD_SIZE") != Some(&max.to_string())
                || caller.text("LOCAL_RANK").is_some() =>
        {
            by_node_rank(rendezvous.clone(), max, caller, full_name)
        }
        _ => on_platform(rendezvous, caller, full_name),
    }
}

/// Where a group's store is served.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreEndpoint {
    /// `None` leaves it to probes.
    pub address: Option<Address>,
    /// `None` takes a free one.
    pub port: Option<u16>,
    /// Without an address, only this host needs to reach it.
    pub is_private: bool,
}

/// The group's nodes and spares among those that `provider` offers.
pub fn take_nodes<T>(
    group: &GroupSpec,
    mut offered: Vec<T>,
    provider: &'static str,
) -> Result<(Vec<T>, JobSize), LaunchModeError> {
    let (offered_count, spares) = (offered.len() as u32, group.restart.spares);
    let count = offered_count.saturating_sub(spares);
    let (min, max) = match group.nodes {
        NodeCount::All => (count, count),
        NodeCount::Between { min, max } => (min, max.min(count)),
    };
    if count < min.max(1) {
        return Err(LaunchModeError::TooFewNodes {
            nodes: min.max(1),
            spares,
            provider,
            offered: offered_count,
        });
    }
    offered.truncate((max + spares) as usize);
    Ok((offered, JobSize::Nodes { min, max }))
}

pub fn join_settings(
    rendezvous: &Rendezvous,
    port: u16,
    claim: RankRequest,
    size: JobSize,
) -> JoinSettings {
    let first = matches!(claim, RankRequest::NodeRank(0) | RankRequest::FirstRank(0));
    JoinSettings {
        address: rendezvous.address.clone().unwrap_or_else(Address::loopback),
        ports: vec![rendezvous.port.unwrap_or(port)],
        role: if first {
            Role::Coordinator
        } else {
            Role::Agent
        },
        claim,
        size,
        job_key: rendezvous.id.clone().unwrap_or("none".into()),
        store_at_endpoint: true,
        named_nodes: Vec::new(),
        is_in_step: false,
    }
}

fn fixed(rendezvous: &Rendezvous, claim: RankRequest, size: JobSize) -> LaunchMode {
    LaunchMode::Join(join_settings(rendezvous, STATIC_PORT, claim, size))
}

fn c10d(rendezvous: &Rendezvous, size: JobSize) -> LaunchMode {
    let role = match rendezvous.is_host {
        Some(true) => Role::Coordinator,
        Some(false) => Role::Agent,
        None => Role::ByAddress,
    };
    LaunchMode::Join(JoinSettings {
        role,
        store_at_endpoint: false,
        ..join_settings(rendezvous, C10D_PORT, RankRequest::ByName, size)
    })
}

/// torchrun's static rendezvous. A Kubernetes indexed Job supplies what was left out.
fn by_node_rank(
    mut rendezvous: Rendezvous,
    nodes: u32,
    caller: &Caller,
    full_name: impl FnOnce() -> String,
) -> Result<LaunchMode, LaunchModeError> {
    let index = caller.number("JOB_COMPLETION_INDEX")?;
    let node_rank = rendezvous.node_rank.or(index).unwrap_or(0);
    if node_rank >= nodes {
        return Err(LaunchModeError::NodeRankOutside { node_rank, nodes });
    }
    if nodes == 1 {
        return Ok(LaunchMode::Local);
    }
    if let (None, Some(index)) = (&rendezvous.address, index) {
        rendezvous.address = Some(first_pod(&full_name(), index)?);
    }
    Ok(fixed(
        &rendezvous,
        RankRequest::NodeRank(node_rank),
        JobSize::exactly(nodes),
    ))
}

/// The pods of an indexed Job are named `JOB-INDEX`, in the domain of its headless service.
fn first_pod(full_name: &str, index: u32) -> Result<Address, LaunchModeError> {
    let (pod, domain) = full_name.split_at(full_name.find('.').unwrap_or(full_name.len()));
    match pod.strip_suffix(&format!("-{index}")) {
        Some(group) => Ok(format!("{group}-0{domain}").parse()?),
        None => Err(LaunchModeError::UnindexedPod(pod.into())),
    }
}

/// Some platforms put the node count in `WORLD_SIZE` and the node's rank in `RANK`.
fn on_platform(
    rendezvous: &Rendezvous,
    caller: &Caller,
    full_name: impl FnOnce() -> String,
) -> Result<LaunchMode, LaunchModeError> {
    // Beside LOCAL_RANK the two are a surrounding launcher's, and count ranks.
    let nodes = caller
        .number("WORLD_SIZE")?
        .filter(|_| caller.text("LOCAL_RANK").is_none());
    let Some(nodes) = nodes else {
        return match rendezvous
            .node_rank
            .or(caller.number("JOB_COMPLETION_INDEX")?)
        {
            None | Some(0) => Ok(LaunchMode::Local),
            Some(rank) => Err(LaunchModeError::UnknownSize(rank)),
        };
    };
    if nodes > NodeCount::MOST {
        return Err(LaunchModeError::TooManyNodes);
    }
    let mut rendezvous = rendezvous.clone();
    rendezvous.node_rank = rendezvous.node_rank.or(caller.number("RANK")?);
    rendezvous.address = rendezvous
        .address
        .or(caller.read("MASTER_ADDR", str::parse)?);
    rendezvous.port = rendezvous
        .port
        .or(caller.read("MASTER_PORT", Rendezvous::parse_port)?)
        .or(Some(PLATFORM_PORT));
    by_node_rank(rendezvous, nodes, caller, full_name)
}
