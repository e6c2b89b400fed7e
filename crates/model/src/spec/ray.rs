//! What `launcher: ray` stands for: a service that runs Ray on each node, and a driver beside its head.

use super::{
    Argument, Command, EnvRule, GroupSpec, Hooks, Launcher, NodeCount, Probe, Program, Readiness,
    Role, Template,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ray {
    /// Further flags of `ray start`, on every node.
    pub options: Vec<String>,
    /// This group runs the command, and the one before it runs the cluster.
    pub is_driver: bool,
}

/// The head's own port.
pub const HEAD_PORT: &str = "ray";
/// The placeholder for Ray's node-local directory.
pub const TEMP_DIR: &str = "ray_dir";
/// Left to itself Ray takes fixed or random ports, on which two clusters that share a host collide.
const NODE_PORTS: [(&str, &str); 6] = [
    ("node_manager", "--node-manager-port"),
    ("object_manager", "--object-manager-port"),
    ("agent_grpc", "--dashboard-agent-grpc-port"),
    ("agent_http", "--dashboard-agent-listen-port"),
    ("runtime_env", "--runtime-env-agent-port"),
    ("metrics", "--metrics-export-port"),
];
const HEAD_PORTS: [(&str, &str); 2] = [(HEAD_PORT, "--port"), ("dashboard", "--dashboard-port")];
/// `ray start` prints it once its node has registered with the head.
const JOINED: &str = "Ray runtime started";

fn flag(name: &str, field: &str) -> Argument {
    Argument(vec![Template::text(name), Template::field(field)])
}

fn plain(words: &[impl AsRef<str>]) -> Vec<Template> {
    words
        .iter()
        .map(|word| Template::text(word.as_ref()))
        .collect()
}

fn head_address(cluster: &str) -> Template {
    let mut address = Template::field(&format!("{cluster}.address"));
    address.push_text(":");
    address.push_field(&format!("{cluster}.port.{HEAD_PORT}"));
    address
}

fn cluster(mut group: GroupSpec, role: Role, ray: &Ray) -> GroupSpec {
    let port = |(name, option): &(&str, &str)| flag(option, &format!("port.{name}"));
    let words = plain(&[
        "ray",
        "start",
        "--block",
        "--disable-usage-stats",
        "--min-worker-port=0",
        "--max-worker-port=0",
    ]);
    group.command = Command {
        program: Program::Executable,
        words,
    };
    group.arguments = [
        flag("--node-ip-address", "address"),
        flag("--temp-dir", TEMP_DIR),
    ]
    .into_iter()
    .chain(NODE_PORTS.iter().map(port))
    .collect();
    let options = || Argument(plain(&ray.options));
    let mut head = vec![Argument(plain(&["--head"]))];
    head.extend(HEAD_PORTS.iter().map(port));
    if !ray
        .options
        .iter()
        .any(|option| option.starts_with("--include-dashboard"))
    {
        head.push(Argument(plain(&["--include-dashboard=false"])));
    }
    let worker = Argument(vec![Template::text("--address"), head_address(&role.name)]);
    let timeout = role
        .ready
        .as_ref()
        .map_or(Readiness::DEFAULT_TIMEOUT, |ready| ready.timeout);
    group.role = Some(Role {
        service: true,
        ports: HEAD_PORTS
            .iter()
            .chain(&NODE_PORTS)
            .map(|(name, _)| name.to_string())
            .chain(role.ports)
            .collect(),
        ready: Some(Readiness {
            probe: Probe::Log(JOINED.into()),
            timeout,
            every_node: true,
        }),
        first_node_arguments: head
            .into_iter()
            .chain([options()])
            .chain(role.first_node_arguments)
            .collect(),
        other_node_arguments: [worker, options()]
            .into_iter()
            .chain(role.other_node_arguments)
            .collect(),
        ..role
    });
    // Ray's workers inherit the variables of `ray start`, and must not load rankrun's Python code.
    (group.preload, group.restart.stacks) = (Vec::new(), Some(false));
    (group.wrap, group.restart.arguments) = Default::default();
    // On SIGTERM Ray waits 30 s for its tasks to move, but the whole cluster is ending.
    group.env.push(EnvRule {
        name: "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S".into(),
        default: Some(Template::text("0")),
        ..EnvRule::default()
    });
    group
}

/// A role without a command is the cluster alone.
pub fn expand(group: GroupSpec) -> Vec<GroupSpec> {
    let (Launcher::Ray(ray), Some(role)) = (group.launcher.clone(), group.role.clone()) else {
        return vec![group];
    };
    if group.command.words.is_empty() {
        return vec![cluster(group, role, &ray)];
    }
    let name = format!("{}-ray", role.name);
    let (mut nodes, mut driver) = (group.clone(), group);
    nodes.restart.with = vec![role.name.clone()];
    (
        nodes.restart.hang_timeout,
        nodes.restart.start_timeout,
        nodes.restart.bad_losses,
    ) = (None, None, None);
    (
        nodes.checkpoints,
        nodes.golden,
        nodes.metrics,
        nodes.allow_failure,
    ) = Default::default();
    // What makes a node's environment runs on every node, and the rest with the driver.
    nodes.hooks = Hooks {
        before: nodes.hooks.before,
        ..Hooks::default()
    };
    nodes.dirs.clean.clear();
    driver.restart.with.push(name.clone());
    (driver.nodes, driver.launcher) = (
        NodeCount::exactly(1),
        Launcher::Ray(Ray {
            is_driver: true,
            ..ray.clone()
        }),
    );
    driver.env.push(EnvRule {
        name: "RAY_ADDRESS".into(),
        value: Some(head_address(&name)),
        ..EnvRule::default()
    });
    driver.role = Some(Role {
        beside: Some(name.clone()),
        gpus: None,
        needs: [role.needs.clone(), vec![name.clone()]].concat(),
        first_node_arguments: Vec::new(),
        other_node_arguments: Vec::new(),
        ..role.clone()
    });
    let of_nodes = Role {
        name,
        ports: Vec::new(),
        alive: None,
        ..role
    };
    vec![cluster(nodes, of_nodes, &ray), driver]
}

impl GroupSpec {
    /// It runs `ray start`.
    pub fn is_ray_node(&self) -> bool {
        matches!(&self.launcher, Launcher::Ray(ray) if !ray.is_driver)
    }

    pub fn is_ray_driver(&self) -> bool {
        matches!(&self.launcher, Launcher::Ray(ray) if ray.is_driver)
    }
}
