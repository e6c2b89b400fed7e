//! The sections that say where a job runs and how it is supervised.

use std::net::IpAddr;

use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::Field;
use crate::file::shape::Shape::{self, *};
use crate::values::set;
use crate::yaml::Node;
use ipnet::IpNet;
use rankrun_model::spec::{
    Container, GroupSpec, Mount, Network, Piece, Rendezvous, Runtime, SlurmOption, Stop,
};
use rankrun_text as text;
use rankrun_text::ParseError;

pub const OPTIONS: Shape = Named(&Either(&[Text, List(&Text)]));

pub const RENDEZVOUS: Section<Rendezvous> = keys! { |reader, node, rendezvous|
    "address": Text, "The main node's address" => rendezvous.address = reader.parsed(node, str::parse);
    "port": Text, "The main port; of a comma list, the first"
        => rendezvous.port = reader.parsed(node, Rendezvous::parse_port).filter(|port| *port != 0);
    "node_rank": Text, "This node's rank, where each is started by hand" => rendezvous.node_rank = reader.count(node);
    "world_size": Text, "With first_rank: the number of ranks on all hosts" => rendezvous.world_size = reader.count(node);
    "first_rank": Text, "With world_size: this host's first rank" => rendezvous.first_rank = reader.count(node);
    "timeout": Text, "How long to wait for all nodes to join and be set up (15m)"
        => set(&mut rendezvous.join_timeout, reader.duration(node));
};

pub const NETWORK: Section<Network> = keys! { |reader, node, network|
    "interface": Text, "Gives the main address, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
        => network.interface = reader.some_text(node);
    "coordinator_port": Text, "The port, or FIRST-LAST, on which nodes connect back to the launcher"
        => network.coordinator_port = reader.parsed(node, str::parse);
    "store_clients": Words, "Addresses or networks whose users may all use the store, or any" => network.store_clients = reader.comma_list(node, networks).concat();
};

pub const CONTAINER: Section<Container> = keys! { |reader, node, container|
    "image": Text, "A file, a directory or a registry reference" => set(&mut container.image, image(reader, node));
    "mounts": Words, "Further folders: SOURCE[:TARGET[:ro]]" => for typed in reader.names(node) {
        match mount(reader, &typed) {
            Some(mount) => container.mounts.push(mount),
            None => drop(reader.refuse(&node.place, ParseError::invalid(typed, "SOURCE[:TARGET[:ro]], without commas"))),
        }
    };
    "runtime": Suggest(&["auto", "pyxis", "apptainer"]), "By default Pyxis where srun has it"
        => container.runtime = reader.parsed(node, runtime).flatten();
    "options": Words, "Further flags for srun (Pyxis) or `apptainer exec`" => container.options = reader.names(node);
};

pub const STOP: Section<Stop> = keys! { |reader, node, stop|
    "grace": Text, "The time from the signal to the kill (30s)" => set(&mut stop.grace, reader.duration(node));
    "linger": Text, "The longest wait for busy processes that successful ranks leave behind (5m)" => set(&mut stop.linger, reader.duration(node));
};

pub fn procs(reader: &mut Reader, node: &Node, group: &mut GroupSpec) {
    let template = reader.template(node).unwrap_or_default();
    if let [Piece::Field { field }] = &template.0[..]
        && let Some(name) = field.strip_prefix("env.")
    {
        group.procs_variable = Some(name.into());
    } else if let Some(count) = reader.parsed(node, str::parse) {
        group.procs_per_node = Some(count);
    }
}

pub fn rendezvous(reader: &mut Reader, node: &Node, rendezvous: &mut Rendezvous) {
    let faults = reader.faults();
    RENDEZVOUS.read(reader, node, rendezvous);
    if rendezvous.world_size.is_some() != rendezvous.first_rank.is_some()
        && reader.faults() == faults
    {
        reader.refuse(
            &node.place,
            "give both world_size and first_rank, or neither",
        );
    }
}

pub fn container(reader: &mut Reader, node: &Node) -> Option<Container> {
    let container = CONTAINER.read_required(reader, node, "container", Container::default());
    (!container.image.is_empty()).then_some(container)
}

fn image(reader: &mut Reader, node: &Node) -> Option<String> {
    let image = reader.some_text(node)?;
    let path = reader.in_workdir(&image);
    let is_file = [".sif", ".sqsh", ".squashfs"]
        .iter()
        .any(|end| image.ends_with(end));
    let is_path =
        image.starts_with(['/', '.', '~']) || is_file && !image.contains("://") || path.exists();
    Some(if is_path { text::from_os(path) } else { image })
}

fn networks(text: &str) -> Result<Vec<IpNet>, ParseError> {
    let one = |text: &str| {
        text.parse()
            .ok()
            .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
    };
    let texts = if text == "any" {
        &["0.0.0.0/0", "::/0"][..]
    } else {
        &[text]
    };
    texts
        .iter()
        .copied()
        .map(one)
        .collect::<Option<_>>()
        .ok_or_else(|| {
            ParseError::invalid(text, "an address, a network such as 10.1.0.0/16, or any")
        })
}

fn runtime(name: &str) -> Result<Option<Runtime>, ParseError> {
    match name {
        "auto" => Ok(None),
        "pyxis" => Ok(Some(Runtime::Pyxis)),
        "apptainer" => Ok(Some(Runtime::Apptainer)),
        _ => Err(ParseError::invalid(name, "auto, pyxis or apptainer")),
    }
}

pub fn slurm(reader: &mut Reader, node: &Node, options: &mut Vec<SlurmOption>) {
    let refused = [("wrap", "command"), ("array", "`sweep`")];
    set_options(reader, node, options, &refused);
}

pub fn srun(reader: &mut Reader, node: &Node, options: &mut Vec<SlurmOption>) {
    let refused = [
        ("nodes", "nodes"),
        ("nodelist", "slurm.nodelist"),
        ("ntasks", "procs_per_node"),
        ("ntasks-per-node", "procs_per_node"),
        ("input", "a file that the program opens"),
        ("output", "logs.path"),
        ("error", "logs.path"),
        ("label", "logs.prefix"),
        ("pty", "nothing"),
    ];
    set_options(reader, node, options, &refused);
}

fn mount(reader: &Reader, typed: &str) -> Option<Mount> {
    let parts: Vec<&str> = typed.split(':').collect();
    let source = reader.in_workdir(parts[0]);
    let (target, read_only) = match parts[1..] {
        [] | ["rw"] => (source.clone(), false),
        ["ro"] => (source.clone(), true),
        [target] | [target, "rw"] => (text::to_path(target), false),
        [target, "ro"] => (text::to_path(target), true),
        _ => return None,
    };
    (!parts[0].is_empty() && target.is_absolute() && !typed.contains(',')).then_some(Mount {
        source,
        target,
        read_only,
    })
}

/// `refused` pairs options that would undo rankrun's work with what to use in their place.
fn set_options(
    reader: &mut Reader,
    node: &Node,
    options: &mut Vec<SlurmOption>,
    refused: &[(&str, &str)],
) {
    for entry in node.entries() {
        let name = entry.key.trim_start_matches('-').replace('_', "-");
        options.retain(|option| option.name != name);
        if name.len() < 2 || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            let why = format!("{:?} is not the name of a long option", entry.key);
            reader.refuse(&entry.place, why);
        } else if let Some((_, instead)) = refused.iter().find(|(known, _)| *known == name) {
            let why = format!("rankrun cannot pass --{name} on; in its place use {instead}");
            reader.refuse(&entry.place, why);
        }
        let items = entry.node.items().iter().filter(|item| !item.is_null());
        let values: Vec<String> = items.filter_map(|item| reader.some_text(item)).collect();
        let value = match values.join(",") {
            value if value.is_empty() || value.eq_ignore_ascii_case("false") => continue,
            value if value.eq_ignore_ascii_case("true") => None,
            value => Some(value),
        };
        if value
            .as_ref()
            .is_some_and(|text| text.contains(char::is_control))
        {
            reader.refuse(
                &entry.node.place,
                "Slurm takes an option's value on one line",
            );
        }
        options.push(SlurmOption { name, value });
    }
}
