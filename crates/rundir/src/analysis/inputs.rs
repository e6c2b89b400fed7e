//! What went into a run, and how that differs from another's.

use crate::RunDir;
use crate::analysis::Run;
use crate::stored::StoredJob;
use rankrun_model::Attempt;
use rankrun_model::hardware::Placement;
use rankrun_text as text;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

/// These differ between any two runs.
const INCIDENTAL_KEYS: [&str; 3] = ["allocation", "submission", "run_dir"];
const INCIDENTAL_VARIABLES: [&str; 15] = [
    "MASTER_PORT",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_RUN_ID",
    "_",
    "OLDPWD",
    "SHLVL",
    "SLURM_JOBID",
    "SLURM_JOB_ID",
    "SLURM_TASK_PID",
    "SLURM_JOB_START_TIME",
    "SLURM_JOB_END_TIME",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_AUTH_SOCK",
    "SSH_TTY",
];

/// Values by name.
pub type Entries = BTreeMap<String, String>;

/// As much of a rank's plan as a view shows.
#[derive(Deserialize)]
pub struct Planned {
    pub rank: u32,
    pub host: String,
    pub argv: Vec<String>,
    pub placement: Option<Placement>,
}

/// Empty if the attempt's ranks were never planned.
pub fn plans(dir: &RunDir, attempt: Attempt) -> Vec<Planned> {
    #[derive(Deserialize)]
    struct Plans {
        ranks: Vec<Planned>,
    }
    let json = fs::read(dir.path().join(RunDir::plan_name(attempt))).unwrap_or_default();
    serde_json::from_slice(&json).map_or(Vec::new(), |plans: Plans| plans.ranks)
}

fn flatten(path: &str, value: &Value, entries: &mut Entries) {
    // A hook's name already holds its path.
    let below = |key: &str| {
        if key.starts_with(path) && key.contains('.') || path.is_empty() {
            key.to_owned()
        } else {
            format!("{path}.{key}")
        }
    };
    let is_piece = |piece: &Value| {
        piece.get("field").is_some_and(Value::is_string)
            && piece.as_object().is_some_and(|map| map.len() == 1)
    };
    let shown = match value {
        Value::Null | Value::Bool(false) => return,
        Value::String(text) => text.clone(),
        Value::Array(pieces) if pieces.iter().any(is_piece) => {
            match rankrun_model::spec::Template::deserialize(value) {
                Ok(template) => template.to_string(),
                Err(_) => value.to_string(),
            }
        }
        Value::Array(items) if items.iter().all(Value::is_string) => {
            text::shell_line(&Vec::from_iter(items.iter().filter_map(Value::as_str)))
        }
        Value::Array(items) => {
            // By name where there is one, so that an added item does not shift the rest.
            let key = |position: usize, item: &Value| {
                item["name"]
                    .as_str()
                    .map_or(position.to_string(), String::from)
            };
            return items
                .iter()
                .enumerate()
                .for_each(|(position, item)| flatten(&below(&key(position, item)), item, entries));
        }
        Value::Object(map) => match std::time::Duration::deserialize(value) {
            Ok(span) => text::duration(span),
            Err(_) => {
                let own = map.iter().filter(|(key, name)| {
                    *key != "origin"
                        && (*key != "name"
                            || !name
                                .as_str()
                                .is_some_and(|name| !path.is_empty() && path.ends_with(name)))
                });
                return own.for_each(|(key, item)| flatten(&below(key), item, entries));
            }
        },
        _ => value.to_string(),
    };
    entries.extend((!shown.is_empty()).then(|| (path.into(), shown)));
}

/// The keys have the names that `job.json` gives them.
fn all_keys(stored: &StoredJob) -> Entries {
    let group = stored.load().0.group;
    let arguments = group.arguments.iter().flat_map(|argument| &argument.0);
    let words: Vec<_> = group
        .command
        .words
        .iter()
        .chain(arguments)
        .map(ToString::to_string)
        .collect();
    let mut json = serde_json::to_value(stored).unwrap_or_default()["job"].take();
    json["command"]["words"].take();
    json["arguments"].take();
    json["source"].take();
    let mut entries = Entries::from([("command".into(), text::shell_line(&words))]);
    for role in json["roles"].take().as_array().into_iter().flatten() {
        let name = role["role"]["name"].as_str().unwrap_or_default();
        let alone = serde_json::from_value(serde_json::json!({"format": 1, "job": role}))
            .unwrap_or_default();
        entries.extend(
            without_defaults(all_keys(&alone))
                .into_iter()
                .map(|(key, value)| (format!("roles.{name}.{key}"), value)),
        );
    }
    flatten("", &json, &mut entries);
    // A hook is stored as it was written, with any secret that follows a flag.
    let masker = group.masker(&Default::default());
    for value in entries.values_mut() {
        *value = masker.output(value);
    }
    entries
}

fn without_defaults(mut keys: Entries) -> Entries {
    let defaults = all_keys(&StoredJob::default());
    keys.retain(|key, value| defaults.get(key) != Some(value));
    keys
}

impl Run {
    /// The keys of the resolved job that are not at their defaults.
    pub fn job_keys(&self) -> Entries {
        without_defaults(all_keys(&self.dir.job().unwrap_or_default()))
    }

    /// The settings, as recorded. `overridden` leaves out those that have the job file's own value.
    pub fn settings(&self, overridden: bool) -> Entries {
        let (settings, masker) = (
            self.job.group.settings.iter(),
            rankrun_model::secrets::Masker::default(),
        );
        let chosen = settings.filter(|setting| {
            !overridden || setting.source != rankrun_model::spec::SettingSource::File
        });
        chosen
            .map(|setting| {
                (
                    setting.name.clone(),
                    masker.variable(&setting.name, &setting.value.to_string()),
                )
            })
            .collect()
    }

    /// As recorded, so without secrets.
    pub fn variables(&self) -> Entries {
        let recorded = fs::read(self.dir.path().join("env.txt")).unwrap_or_default();
        let lines = text::decode(&recorded);
        lines
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// With placeholders for the run's own directory and id.
    fn comparable_variables(&self) -> Entries {
        let mut variables = self.variables();
        if let Some(run) = self.dir.first_start() {
            for value in variables.values_mut() {
                *value = value
                    .replace(&rankrun_text::from_os(&run.dir), "{run_dir}")
                    .replace(run.id.as_str(), "{run_id}");
            }
        }
        variables
    }

    /// In the job, then in the variables.
    pub fn differences(&self, other: &Self) -> Vec<Difference> {
        let [ours, theirs] = [self, other].map(|run| all_keys(&run.dir.job().unwrap_or_default()));
        let mut found = differences("", &ours, &theirs);
        found.retain(|found| {
            !INCIDENTAL_KEYS.contains(&found.name.split('.').next().unwrap_or_default())
        });
        let variables = differences(
            "$",
            &self.comparable_variables(),
            &other.comparable_variables(),
        )
        .into_iter();
        found.extend(variables.filter(|found| !INCIDENTAL_VARIABLES.contains(&&found.name[1..])));
        found
    }
}

#[derive(Serialize)]
pub struct Difference {
    pub name: String,
    pub here: Option<String>,
    pub there: Option<String>,
}

pub fn differences(prefix: &str, here: &Entries, there: &Entries) -> Vec<Difference> {
    let names: BTreeSet<&String> = here.keys().chain(there.keys()).collect();
    let differing = names
        .into_iter()
        .filter(|name| here.get(*name) != there.get(*name));
    differing
        .map(|name| Difference {
            name: format!("{prefix}{name}"),
            here: here.get(name).cloned(),
            there: there.get(name).cloned(),
        })
        .collect()
}
