//! A picture of a job's nodes, their GPUs and the roles on them.

use rankrun_plan::JobSize;
use rankrun_plan::roles::gpus::GpuClaims;
use rankrun_scheduler::{GroupLaunch, Launch};
use rankrun_text as text;
use serde::Serialize;

/// A banner shows no more rows than this.
const MOST_ROWS: usize = 12;

/// One group on one node.
#[derive(Serialize)]
pub struct RoleNode {
    pub host: String,
    pub spare: bool,
    /// Their positions among the node's visible GPUs, where the number of those is known.
    pub gpus: Option<Vec<u32>>,
    #[serde(skip)]
    asked: Option<u32>,
}

pub fn nodes(launch: &Launch, group: GroupLaunch) -> Vec<RoleNode> {
    let mut hosts = group.mode.node_names();
    hosts.extend(hosts.is_empty().then(rankrun_sys::process::host_name));
    let members = if let JobSize::Nodes { max, .. } = group.mode.size() {
        max as usize
    } else {
        hosts.len()
    };
    let own = |claims: &GpuClaims| Some(claims.own(claims.assumed?).ok()??.collect());
    let asked = group.spec.role.as_ref().and_then(|role| role.gpus);
    let node = |(at, host)| RoleNode {
        host,
        spare: at >= members,
        gpus: launch.gpu_claims_of(group.id, at).and_then(own),
        asked,
    };
    hosts.into_iter().enumerate().map(node).collect()
}

fn cell(group: GroupLaunch, node: &RoleNode) -> String {
    let gpus = match (&node.gpus, node.asked) {
        (Some(gpus), _) if !gpus.is_empty() => {
            format!(" {}", text::numbered("GPU", gpus.iter().copied()))
        }
        (_, Some(count @ 1..)) => format!(" {}", text::counted(count, "GPU")),
        _ => String::new(),
    };
    let name = format!("{}{gpus}", group.spec.name);
    if node.spare {
        format!("({name}, spare)")
    } else {
        format!("[{name}]")
    }
}

/// A row for each node. Neighbours that are alike share one.
pub fn layout(launch: &Launch, is_brief: bool) -> String {
    let mut by_host = std::collections::HashMap::<String, Vec<String>>::new();
    for group in launch.groups() {
        for node in nodes(launch, group) {
            by_host
                .entry(node.host.clone())
                .or_default()
                .push(cell(group, &node));
        }
    }
    let mut hosts = Vec::from_iter(by_host);
    hosts.sort_by(|a, b| text::natural_order(&a.0, &b.0));
    let row = |alike: &[(String, Vec<String>)]| {
        let names = match alike {
            [(first, _), _, .., (last, _)] => format!("{first} to {last}"),
            _ => Vec::from_iter(alike.iter().map(|(host, _)| host.as_str())).join(", "),
        };
        vec![names, alike[0].1.join(" ")]
    };
    text::table(
        hosts
            .chunk_by(|a, b| a.1 == b.1)
            .map(row)
            .take(if is_brief { MOST_ROWS } else { usize::MAX }),
    )
}

/// As in `server: a service; starts after convert`.
pub fn heading(group: GroupLaunch) -> String {
    let Some(role) = &group.spec.role else {
        return String::new();
    };
    let list = |what: &str, names: &[String]| {
        (!names.is_empty()).then(|| format!("{what} {}", names.join(", ")))
    };
    let facts = [
        role.service.then(|| "a service".into()),
        list("starts after", &role.needs),
        list("restarts with", &group.spec.restart.with),
        list("has the ports", &role.ports),
    ];
    let facts = Vec::from_iter(facts.into_iter().flatten()).join("; ");
    format!(
        "==> {} <=={}{facts}",
        group.spec.name,
        if facts.is_empty() { "" } else { "  " }
    )
}
