//! The batch script that `rankrun submit` hands to Slurm.

use crate::error::Error;
use crate::queue::AssumedAllocation;
use rankrun_model::Environment;
use rankrun_model::spec::{JobSpec, NodeCount, SlurmOption};
use rankrun_plan::roles::nodes_needed;
use rankrun_text as text;
use std::path::Path;

/// No line of a job's JSON can equal this.
const END: &str = "RANKRUN_JOB";

/// Those of a job with roles include its spares.
fn nodes_of(job: &JobSpec) -> NodeCount {
    match &job.groups[..] {
        [only] if only.role.is_none() => only.nodes,
        roles => nodes_needed(roles).1,
    }
}

pub fn assume(job: &JobSpec, env: &Environment) -> AssumedAllocation {
    AssumedAllocation {
        nodes: SlurmOption::value_in(&job.slurm, "nodes").and_then(|count| count.parse().ok()),
        seconds: SlurmOption::value_in(&job.slurm, "time").and_then(seconds),
        gpus_per_node: super::gpus::per_node(&job.slurm, nodes_of(job), env),
    }
}

/// Slurm's `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`.
fn seconds(time: &str) -> Option<i64> {
    let parts = time
        .split(['-', ':'])
        .map(|part| part.parse::<u32>().ok().map(i64::from));
    let parts: Vec<i64> = parts.collect::<Option<_>>()?;
    let units: &[i64] = match (time.contains('-'), parts.len()) {
        (true, _) => &[86_400, 3600, 60, 1],
        (false, 3) => &[3600, 60, 1],
        (false, _) => &[60, 1],
    };
    Some(
        parts
            .iter()
            .zip(units)
            .map(|(part, unit)| part * unit)
            .sum(),
    )
    .filter(|length| *length > 0)
}

/// The options of the `#SBATCH` lines: rankrun's own, unless the job gives them.
pub fn options(job: &JobSpec, default_output: &str) -> Vec<SlurmOption> {
    let spares = job
        .groups
        .iter()
        .filter(|group| group.role.is_none())
        .map(|group| group.restart.spares)
        .sum::<u32>();
    let bounds = match nodes_of(job) {
        NodeCount::Between { min, max } => Some((min + spares, max + spares)),
        // Slurm's one node by default would not do.
        NodeCount::All => job
            .has_roles()
            .then(|| nodes_needed(&job.groups).0)
            .map(|least| (least, least)),
    };
    let nodes = bounds.map(|(min, max)| {
        if min == max {
            min.to_string()
        } else {
            format!("{min}-{max}")
        }
    });
    let has_spares = job.groups.iter().any(|group| group.restart.spares > 0);
    let requeues = job
        .deadline
        .as_ref()
        .is_some_and(|deadline| deadline.requeue);
    let is_elastic = bounds.is_some_and(|(min, max)| min < max);
    // Slurm would end the whole job at the first node that fails.
    let switches = [("no-kill", has_spares || is_elastic), ("requeue", requeues)];
    let ours = [
        ("job-name", Some(job.name.clone())),
        ("nodes", nodes),
        ("chdir", Some(text::from_os(&job.workdir))),
        ("output", Some(default_output.into())),
        // A requeued job would wipe its first log.
        ("open-mode", Some("append".into())),
    ];
    let is_open = |name: &str| job.slurm.iter().all(|option| option.name != name);
    let ours = ours
        .into_iter()
        .filter(|(name, value)| value.is_some() && is_open(name));
    let ours = ours.map(|(name, value)| SlurmOption {
        name: name.into(),
        value,
    });
    let switches = switches
        .into_iter()
        .filter(|(name, is_on)| *is_on && is_open(name));
    let switches = switches.map(|(name, _)| SlurmOption {
        name: name.into(),
        value: None,
    });
    ours.chain(switches)
        .chain(job.slurm.iter().cloned())
        .collect()
}

/// Secrets reach the job as variables, so an `--export` that would hold them back must name them.
pub fn export_secrets(options: &mut Vec<SlurmOption>, env: &mut Environment, secrets: Environment) {
    let asked = env
        .get("SBATCH_EXPORT")
        .map(String::as_str)
        .or(SlurmOption::value_in(options, "export"));
    let asked: Vec<&str> = asked.unwrap_or("ALL").split(',').collect();
    if !secrets.is_empty() && !asked.iter().any(|word| word.eq_ignore_ascii_case("ALL")) {
        let kept = asked
            .into_iter()
            .filter(|word| !["NONE", "NIL"].contains(&word.to_ascii_uppercase().as_str()));
        let value = Some(
            kept.chain(secrets.keys().map(String::as_str))
                .collect::<Vec<_>>()
                .join(","),
        );
        options.retain(|option| option.name != "export");
        options.push(SlurmOption {
            name: "export".into(),
            value,
        });
        env.remove("SBATCH_EXPORT");
    }
    env.extend(secrets);
}

/// sbatch cuts a directive at spaces and `#`. Inside double quotes, a backslash escapes.
fn directive(option: &SlurmOption) -> Result<String, Error> {
    let name = &option.name;
    Ok(match &option.value {
        None => format!("#SBATCH --{name}\n"),
        Some(value) if value.contains(char::is_control) => {
            return Err(Error::Usage(format!(
                "Slurm cannot take a line break in --{name}"
            )));
        }
        Some(value) if value.contains([' ', '#', '"', '\'', '\\']) => {
            let escaped = value.replace('\\', r"\\").replace('"', "\\\"");
            format!("#SBATCH --{name}=\"{escaped}\"\n")
        }
        Some(value) => format!("#SBATCH --{name}={value}\n"),
    })
}

/// The script carries its job with it, so that it runs what was submitted. Several are the tasks of an array.
pub fn script(options: &[SlurmOption], rankrun: &Path, jobs: &[&str]) -> Result<String, Error> {
    let directives: String = options.iter().map(directive).collect::<Result<_, _>>()?;
    let rankrun = text::shell_line(&[rankrun]);
    let run = |json: &str| format!("exec {rankrun} run - <<'{END}'\n{json}\n{END}\n");
    let body = match jobs {
        [only] => run(only),
        tasks => {
            let cases: String = (0..)
                .zip(tasks)
                .map(|(task, json): (u32, _)| format!("{task}) {};;\n", run(json)))
                .collect();
            format!("case $SLURM_ARRAY_TASK_ID in\n{cases}esac\n")
        }
    };
    Ok(format!("#!/bin/sh\n{directives}\n{body}"))
}

/// The path that an `--output` pattern stands for. `None` where only the running job knows.
pub fn log_path(pattern: &str, job_id: &str, name: &str, user: &str) -> Option<String> {
    let mut path = String::new();
    let mut rest = pattern;
    let (id, task) = job_id
        .split_once('_')
        .map_or((job_id, None), |(array, task)| (array, Some(task)));
    while let Some((before, after)) = rest.split_once('%') {
        let code = after.trim_start_matches(|c: char| c.is_ascii_digit());
        let width: usize = after[..after.len() - code.len()]
            .parse()
            .unwrap_or(0)
            .min(10);
        path += before;
        match code.chars().next()? {
            'j' if task.is_none() => path += &format!("{id:0>width$}"),
            'A' => path += &format!("{id:0>width$}"),
            'a' => path += &format!("{:0>width$}", task?),
            'x' => path += name,
            'u' => path += user,
            '%' => path += "%",
            _ => return None,
        }
        rest = &code[1..];
    }
    Some(path + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_follow_sbatch() {
        let minutes = ["90", "90:00", "1:30:00", "0-2", "1-0:5", "2-00:00:00"]
            .map(|time| seconds(time).unwrap() / 60);
        assert_eq!(minutes, [90, 90, 90, 120, 1445, 2880]);
        assert_eq!(["0", "UNLIMITED", ""].map(seconds), [None; 3]);
    }

    #[test]
    fn patterns_follow_sbatch() {
        let path = |pattern| log_path(pattern, "42", "train", "me");
        assert_eq!(
            path("/l/%u/%x_%4j/100%%.out").unwrap(),
            "/l/me/train_0042/100%.out"
        );
        assert_eq!(path("%N.out"), None);
    }
}
