//! How many GPUs a job's options ask for on each node.

use rankrun_model::Environment;
use rankrun_model::spec::{NodeCount, ProcCount, SlurmOption};

/// Adds up `[TYPE:]N,…`.
fn typed_counts(list: &str) -> Option<u32> {
    list.split(',').try_fold(0_u32, |sum, item| {
        sum.checked_add(item.rsplit(':').next()?.parse().ok()?)
    })
}

/// Adds up the GPUs in `gpu`, `gpu:h100:2` and `gres/gpu=2`, among other resources.
fn among_resources(list: &str) -> Option<u32> {
    let count = |item: &str| {
        let mut parts = item
            .trim_start_matches("gres/")
            .trim_start_matches("gres:")
            .split([':', '=']);
        (parts.next()? == "gpu").then(|| {
            parts
                .next_back()
                .and_then(|last| last.parse().ok())
                .unwrap_or(1)
        })
    };
    list.split(',')
        .filter_map(count)
        .reduce(u32::saturating_add)
}

/// Where a total does not divide evenly, it is rounded up.
pub fn per_node(options: &[SlurmOption], nodes: NodeCount, env: &Environment) -> Option<u32> {
    let value = |name: &str| {
        let variable = format!("SBATCH_{}", name.replace('-', "_").to_ascii_uppercase());
        SlurmOption::value_in(options, name).or(env.get(&variable).map(String::as_str))
    };
    let number = |name| value(name)?.parse::<u32>().ok().filter(|count| *count > 0);
    let nodes = match nodes {
        NodeCount::Between { max, .. } => max.max(1),
        NodeCount::All => number("nodes").unwrap_or(1),
    };
    let tasks = number("ntasks-per-node").or_else(|| Some(number("ntasks")?.div_ceil(nodes)));
    let per_task = value("gpus-per-task")
        .and_then(typed_counts)
        .or_else(|| among_resources(value("tres-per-task")?));
    (value("gpus-per-node").and_then(typed_counts))
        .or_else(|| among_resources(value("gres")?))
        .or_else(|| Some(typed_counts(value("gpus")?)?.div_ceil(nodes)))
        .or_else(|| per_task?.checked_mul(tasks.unwrap_or(1)))
        .or_else(|| {
            typed_counts(value("gpus-per-socket")?)?.checked_mul(number("sockets-per-node")?)
        })
        .or_else(|| Some(tasks?.div_ceil(number("ntasks-per-gpu")?)))
        .filter(|count| (1..=ProcCount::MOST).contains(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_ask_counts() {
        for (typed, count) in [
            ("gpus-per-node=a100:2,h100:2", Some(4)),
            ("gres=nic:1,gpu:h100:4", Some(4)),
            ("gres=gpu:h100", Some(1)),
            ("gres=gpumem:40", None),
            ("gpus=h100:7", Some(4)),
            ("gpus-per-task=2 ntasks=4", Some(4)),
            ("gpus-per-task=4", Some(4)),
            ("tres-per-task=cpu=3,gres/gpu=1 ntasks-per-node=4", Some(4)),
            ("gpus-per-socket=2 sockets-per-node=2", Some(4)),
            ("ntasks-per-gpu=2 ntasks=16", Some(4)),
            ("ntasks=4", None),
        ] {
            let pairs = typed.split(' ').filter_map(|word| word.split_once('='));
            let options: Vec<_> = pairs
                .map(|(name, value)| SlurmOption {
                    name: name.into(),
                    value: Some(value.into()),
                })
                .collect();
            assert_eq!(
                per_node(&options, NodeCount::exactly(2), &Environment::new()),
                count,
                "{typed}"
            );
        }
        assert_eq!(
            per_node(
                &[],
                NodeCount::All,
                &[("SBATCH_GRES".into(), "gpu:8".into())].into()
            ),
            Some(8)
        );
    }
}
