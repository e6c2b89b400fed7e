//! The keys that only a role has.

use super::command;
use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::Shape::*;
use crate::file::shape::{Field, SWITCH, Shape};
use crate::values::{positive_duration, set};
use crate::yaml::Node;
use rankrun_model::spec::{Liveness, Probe, Readiness, Role, Script, Template};
use rankrun_text::ParseError;

pub const ROLE: Section<Role> = keys! { |reader, node, role|
    // It is read before the others.
    "enabled": SWITCH, "false leaves the role out" => {};
    "service": SWITCH, "It never ends by itself, and is stopped when the other roles have ended" => role.service = reader.is_on(node);
    "replicas": Text, "How many copies share the role's nodes; each restarts alone" => role.replicas = reader.parsed(node, replicas);
    "beside": Text, "The role on whose first nodes it runs" => role.beside = reader.some_text(node);
    "gpus": Text, "GPUs for each replica on each node; by default those that no other role asks for" => role.gpus = reader.count(node).map(|count| count.min(1 << 16));
    "ports": Words, "Names for free ports, as in {port.NAME} and {ROLE.port.NAME}" => role.ports = reader.comma_list(node, port_name);
    "needs": Words, "The roles that must be ready, or have succeeded, before it starts" => role.needs = reader.names(node);
    "ready": READY, "The probe that shows when it is ready" => role.ready = ready(reader, node, &role.ports);
    "alive": Either(&[SWITCH, ALIVE]), "Goes on probing it, and ends an attempt that stops answering" => alive(reader, node, role);
    "first_node_args": Named(&Words), "Further arguments on its first node" => role.first_node_arguments = command::arguments(reader, node);
    "other_node_args": Named(&Words), "Further arguments on its other nodes" => role.other_node_arguments = command::arguments(reader, node);
};

const HTTP: Field = Field("http", Text, "A path whose GET must succeed");
const PORT: Field = Field(
    "port",
    Text,
    "With http: a port's name or number; by default the role's first",
);
const TCP: Field = Field(
    "tcp",
    Text,
    "The name or number of a port that must take a connection",
);
const FILE: Field = Field("file", Text, "A file that must be written");
const RUN: Field = Field("run", Text, "Shell text that must exit with 0");

const READY: Shape = Fields(&[
    HTTP,
    PORT,
    TCP,
    Field(
        "log",
        Text,
        "A regular expression for a line that a rank must print",
    ),
    FILE,
    RUN,
    Field(
        "timeout",
        Text,
        "How long it may take to become ready (30m)",
    ),
    Field(
        "every_node",
        SWITCH,
        "The probe must pass on all its nodes, and not only on the first",
    ),
]);
const ALIVE: Shape = Fields(&[
    Field("every", Text, "The pause between two probes (30s)"),
    Field("failures", Text, "So many in a row end the attempt (3)"),
    Field(
        "timeout",
        Text,
        "How long one probe may take; by default as long as `every`, from 1s to 30s",
    ),
    HTTP,
    PORT,
    TCP,
    FILE,
    RUN,
]);

fn replicas(text: &str) -> Result<u32, ParseError> {
    let count = text
        .trim()
        .parse()
        .ok()
        .filter(|count| (1..=Role::MOST_REPLICAS).contains(count));
    count.ok_or_else(|| {
        ParseError::invalid(
            text,
            format!("a number of replicas from 1 to {}", Role::MOST_REPLICAS),
        )
    })
}

fn port_name(name: &str) -> Result<String, ParseError> {
    let is_fit = rankrun_text::is_variable_name(name);
    is_fit.then(|| name.into()).ok_or_else(|| {
        ParseError::invalid(
            name,
            "a port's name, such as http; rankrun chooses its number",
        )
    })
}

/// A name is checked later, with the placeholders.
fn port(reader: &mut Reader, node: &Node) -> Option<Template> {
    let port = reader.template(node)?;
    let typed = port.to_string();
    if rankrun_text::is_variable_name(&typed) {
        return Some(Template::field(&format!("port.{typed}")));
    } else if port.fields().next().is_none() && !matches!(typed.parse::<u16>(), Ok(1..)) {
        reader.refuse(
            &node.place,
            ParseError::invalid(typed, "a port's name or number"),
        );
    }
    Some(port)
}

fn http(reader: &mut Reader, map: &Node, node: &Node, ports: &[String]) -> Option<Probe> {
    let is_path =
        |path: &str| path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic());
    let path = reader.parsed(node, |path| {
        is_path(path)
            .then(|| path.to_owned())
            .ok_or_else(|| ParseError::invalid(path, "a path such as /health"))
    })?;
    let port = match (map.get("port"), ports.first()) {
        (Some(named), _) => port(reader, named)?,
        (None, Some(first)) => Template::field(&format!("port.{first}")),
        (None, None) => {
            reader.refuse(
                &node.place,
                "this probe has no port; give it `port`, or the role `ports: [http]`",
            );
            return None;
        }
    };
    Some(Probe::Http { path, port })
}

fn probe(reader: &mut Reader, map: &Node, ports: &[String]) -> Option<Probe> {
    let mut given = ["http", "tcp", "log", "file", "run"]
        .into_iter()
        .filter_map(|key| Some((key, map.get(key)?)));
    let (key, node) = given.next()?;
    if let Some((second, node)) = given.next().or(map
        .get("port")
        .filter(|_| key != "http")
        .map(|node| ("port", node)))
    {
        reader.refuse(
            &node.place,
            format!("a probe takes {key} or {second}, and not both"),
        );
    }
    match key {
        "http" => http(reader, map, node, ports),
        "tcp" => port(reader, node).map(Probe::Tcp),
        "log" => reader.parsed(node, super::faults::pattern).map(Probe::Log),
        "file" => reader.some_template(node, |_| true).map(Probe::File),
        _ => Some(Probe::Run(Script::new("probe", node.scalar()?))),
    }
}

fn ready(reader: &mut Reader, map: &Node, ports: &[String]) -> Option<Readiness> {
    let faults = reader.faults();
    let timeout = map
        .get("timeout")
        .and_then(|node| reader.parsed(node, positive_duration))
        .unwrap_or(Readiness::DEFAULT_TIMEOUT);
    let (probe, every_node) = (
        probe(reader, map, ports),
        map.get("every_node").is_some_and(|node| reader.is_on(node)),
    );
    if probe.is_none() && reader.faults() == faults {
        reader.refuse(
            &map.place,
            "ready needs one of http, tcp, log, file and run",
        );
    }
    Some(Readiness {
        probe: probe?,
        timeout,
        every_node,
    })
}

fn alive(reader: &mut Reader, map: &Node, role: &mut Role) {
    if !map.is_map() && !reader.is_on(map) {
        return;
    }
    let faults = reader.faults();
    let mut alive = Liveness {
        probe: probe(reader, map, &role.ports),
        ..Liveness::default()
    };
    let mut duration = |key| reader.parsed(map.get(key)?, positive_duration);
    set(&mut alive.every, duration("every"));
    alive.timeout = duration("timeout").unwrap_or(
        alive
            .every
            .clamp(std::time::Duration::from_secs(1), alive.timeout),
    );
    set(
        &mut alive.failures,
        map.get("failures")
            .and_then(|node| reader.count(node))
            .map(|count| count.max(1)),
    );
    // Probes must not count against a program that is still loading.
    role.ready = role
        .ready
        .take()
        .or(alive.probe.clone().map(|probe| Readiness {
            probe,
            timeout: Readiness::DEFAULT_TIMEOUT,
            every_node: false,
        }));
    role.alive = Some(alive);
    if role.health_probe().is_none() && reader.faults() == faults {
        reader.refuse(
            &map.place,
            "alive needs a probe that can be repeated: http, tcp, file or run, here or under ready",
        );
    }
}
