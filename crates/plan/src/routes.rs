//! Decides where each stream goes.

use crate::Node;
use crate::draft::Draft;
use rankrun_model::spec::{Ranks, paths};
use rankrun_model::{Channel, FileCopy, Route};

/// A job file's `logs` go on top of torchrun's flags.
pub fn route(node: &Node, plan: &Draft, channel: Channel) -> Route {
    let logs = &node.group.logs;
    let mut route = by_torchruns_rules(node, plan, channel);
    let is_hidden = |ranks: &Ranks| !ranks.contains(&node.assignment.place, plan.local_rank);
    let prefix = logs.prefix.as_ref().map(|prefix| node.fill(prefix, plan));
    if logs.console.as_ref().is_some_and(is_hidden) {
        route.console = None;
    } else if route.console.is_some() && prefix.is_some() {
        route.console.clone_from(&prefix);
    } else if node.group.role.is_some() && route.console.is_some() {
        route.console = Some(format!("[{}:{}] ", node.group.name, plan.rank));
    }
    if let Some(path) = &logs.path {
        let is_ranks_own = path
            .fields()
            .any(|field| matches!(field, "rank" | "local_rank"));
        let is_nodes_own = path.fields().any(|field| {
            matches!(
                field,
                "host" | "node_rank" | "rank" | "first.rank" | "all.rank" | "nic_addr"
            )
        });
        let header = logs.header.as_ref().filter(|_| channel == Channel::Stdout);
        route.files.push(FileCopy {
            path: paths::absolute(
                &rankrun_text::to_path(&node.fill(path, plan)),
                &plan.cwd,
                &node.facts.env,
            ),
            header: header.map_or(String::new(), |header| node.fill(header, plan) + "\n"),
            prefix: prefix.filter(|_| !is_ranks_own).unwrap_or_default(),
            needles: Vec::new(),
            shared: true,
            by_coordinator: node.assignment.nodes > 1 && !is_nodes_own,
        });
    }
    route.folds = logs.fold;
    route.terminal &= !logs.fold && route.files.is_empty() && route.console.as_deref() == Some("");
    route
}

fn by_torchruns_rules(node: &Node, plan: &Draft, channel: Channel) -> Route {
    let local = plan.local_rank;
    let logs = &node.group.logs;
    let plain = Route {
        console: Some(String::new()),
        terminal: true,
        ..Route::default()
    };
    let Some(dir) = node.attempt_dir() else {
        return plain;
    };
    let shown = logs.local_ranks.is_empty() || logs.local_ranks.contains(&local);
    let tee = logs.tee.selects(local, channel);
    if !tee && !logs.redirects.selects(local, channel) {
        return if shown { plain } else { Route::default() };
    }
    let name = channel.name();
    let file = FileCopy {
        path: dir.join(format!("{local}/{name}.log")),
        ..FileCopy::default()
    };
    let mut route = Route {
        files: vec![file],
        ..Route::default()
    };
    if tee && shown {
        let prefix = match &logs.tee_prefix {
            Some(template) => node.fill(template, plan),
            None => format!("[{}{local}]:", node.group.torch.role),
        };
        let needles = match channel {
            Channel::Stdout => &logs.stdout_filters,
            Channel::Stderr => &logs.stderr_filters,
        };
        if !needles.is_empty() {
            route.files.push(FileCopy {
                path: dir.join(format!("filtered_{name}.log")),
                prefix: prefix.clone(),
                needles: needles.clone(),
                shared: true,
                ..FileCopy::default()
            });
        }
        route.console = Some(prefix);
    }
    route
}
