//! A job on one node: the placeholders that its ranks share, and the environment of its steps.

use crate::env_rules;
use rankrun_model::spec::template::NEEDED;
use rankrun_model::spec::{GroupSpec, JobSpec, Template, paths, ray};
use rankrun_model::{Environment, NodeFacts, NodeRank, Position, RunInfo, RunState, StoreOwner};
use rankrun_text::{from_os, to_path};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub group: &'a GroupSpec,
    pub run: &'a RunInfo,
    pub facts: &'a NodeFacts,
    pub position: Option<Position>,
}

/// The value of a placeholder that is known before any node is reached.
pub fn at_start(state: &RunState, run: &RunInfo, field: &str) -> Option<String> {
    Some(match field {
        "run_id" => run.id.to_string(),
        "job_id" => (state.allocation.as_ref()).map_or(run.id.to_string(), |a| a.job_id.clone()),
        "start_time" => match &state.submission {
            Some(submitted) => submitted.time.clone(),
            None => rankrun_model::start_time(run.started),
        },
        _ => return None,
    })
}

/// The run directory that a flag or the job file asks for.
pub fn run_dir(
    job: &JobSpec,
    state: &RunState,
    run: &RunInfo,
    env: &Environment,
) -> Option<PathBuf> {
    let by_pattern = |pattern: &Template| {
        let path = pattern.render(|field| at_start(state, run, field).unwrap_or_default());
        paths::absolute(&to_path(&path), &job.workdir, env)
    };
    job.run_dir
        .clone()
        .or_else(|| job.run_dir_pattern.as_ref().map(by_pattern))
}

/// Ray's node-local directory. Its sockets are below it, so the path must be short.
/// Nodes may share their `/tmp`.
pub fn ray_dir(run: &RunInfo, node_rank: NodeRank) -> PathBuf {
    format!("/tmp/rankrun-ray-{:.8}-{node_rank}", run.uuid.as_str()).into()
}

/// The variable that `field` reads, if it reads one.
pub fn variable_of(field: &str) -> Option<&str> {
    field.strip_prefix("env.").or(field.strip_prefix(NEEDED))
}

/// Megatron-LM's rule: a quarter of an hour is left for saving, or in a short job a fifth.
fn minutes_to_train(allocated: i64) -> i64 {
    match allocated {
        16.. => allocated - 15,
        _ => (allocated * 4 / 5).max(1),
    }
}

impl Scope<'_> {
    /// `None` where the placeholder depends on the rank or is not known yet.
    pub fn value(&self, field: &str) -> Option<String> {
        let (facts, state) = (self.facts, &self.facts.run_state);
        let span = state
            .allocation
            .as_ref()
            .and_then(|allocation| allocation.span);
        let minutes = |count: Option<i64>| count.map(|n| n.to_string()).unwrap_or_default();
        Some(match field {
            "host" => facts.host.clone(),
            // A role's record is `roles/NAME` in the job's.
            "run_dir" if self.group.role.is_some() => from_os(self.run.dir.parent()?.parent()?),
            "run_dir" => from_os(&self.run.dir),
            "workdir" => from_os(&facts.cwd),
            "checkpoint" => facts.prepared.checkpoint.clone()?,
            "attempt" => self.position?.attempt.to_string(),
            "node_rank" => self.position?.node_rank.to_string(),
            "nodes" => self.position?.nodes.to_string(),
            "python" => from_os(facts.python.as_ref()?),
            "python_dir" => from_os(paths::directory_of(&self.value("python")?)),
            "minutes_left" => minutes(span.map(|(_, end)| (end - facts.prepared.now).max(0) / 60)),
            "minutes_to_train" => {
                minutes(span.map(|(start, end)| minutes_to_train((end - start) / 60)))
            }
            _ => return at_start(state, self.run, field).or_else(|| self.of_role(field)),
        })
    }

    fn of_role(&self, field: &str) -> Option<String> {
        let role = self.group.role.as_ref()?;
        Some(match field {
            "role" => role.name.clone(),
            "role_dir" => from_os(&self.run.dir),
            "replica" => role.replica.to_string(),
            "replicas" => role.replica_count().to_string(),
            ray::TEMP_DIR => from_os(ray_dir(self.run, self.position?.node_rank)),
            _ => self
                .facts
                .prepared
                .endpoints
                .as_ref()?
                .value(field, role.replica)?,
        })
    }

    /// How a role's hooks and ranks learn who they are, and their ports.
    pub fn role_variables(&self) -> Environment {
        let Some(role) = &self.group.role else {
            return Environment::new();
        };
        let ports = role.ports.iter().map(|name| format!("port.{name}"));
        self.as_variables(
            ["run_id", "run_dir", "role", "replica", "address"]
                .map(String::from)
                .into_iter()
                .chain(ports),
        )
    }

    fn as_variables(&self, fields: impl IntoIterator<Item: AsRef<str>>) -> Environment {
        let named = |field: &str| {
            Some((
                format!("RANKRUN_{}", field.to_ascii_uppercase().replace('.', "_")),
                self.value(field)?,
            ))
        };
        fields
            .into_iter()
            .filter_map(|field| named(field.as_ref()))
            .collect()
    }

    /// `None` where a placeholder in it has no value yet. `env` gives `{env.NAME}`.
    pub fn fill(&self, template: &Template, env: &Environment) -> Option<String> {
        let mut is_known = true;
        let text = template.render(|field| match variable_of(field) {
            Some(name) => env.get(name).cloned().unwrap_or_default(),
            None => self.value(field).unwrap_or_else(|| {
                is_known = false;
                String::new()
            }),
        });
        is_known.then_some(text)
    }

    pub fn start_dir(&self) -> &Path {
        self.facts.run_state.start_dir(self.group)
    }

    /// A path that the job names, made absolute.
    pub fn path(&self, template: &Template) -> PathBuf {
        let env = self.environment();
        let path = self.fill(template, &env).unwrap_or_default();
        paths::absolute(&to_path(&path), self.start_dir(), &env)
    }

    /// What the ranks will get, less all that differs between them.
    pub fn environment(&self) -> Environment {
        let mut env = self.facts.env.clone();
        for setting in env_rules::late_settings(self.group) {
            if let Some(value) = self.fill(&setting.value, &env) {
                env.insert(setting.name.clone(), value);
            }
        }
        if let Some(interface) = &self.group.network.interface {
            env.entry("NCCL_SOCKET_IFNAME".into())
                .or_insert(interface.clone());
        }
        for rule in &self.group.env {
            let current = env.get(&rule.name).map(String::as_str);
            let fill = |template: &Template| self.fill(template, &env);
            match env_rules::outcome(rule, current, self.facts, fill) {
                Some(Some(value)) => env.insert(rule.name.clone(), value),
                Some(None) => env.remove(&rule.name),
                None => None,
            };
        }
        self.facts.prepared.exported.apply(&mut env);
        env
    }

    pub fn store_owner(&self) -> StoreOwner {
        self.group.store_owner(&self.environment())
    }

    /// How a hook learns what a placeholder would tell it, since shell text is never filled in.
    pub fn step_variables(&self) -> Environment {
        const FIELDS: [&str; 10] = [
            "checkpoint",
            "workdir",
            "run_id",
            "run_dir",
            "job_id",
            "start_time",
            "host",
            "attempt",
            "node_rank",
            "nodes",
        ];
        self.as_variables(FIELDS)
            .into_iter()
            .chain(self.role_variables())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_short_allocation_still_trains() {
        let minutes = [240, 16, 15, 10, 1, 0].map(super::minutes_to_train);
        assert_eq!(minutes, [225, 1, 12, 8, 1, 1]);
    }
}
