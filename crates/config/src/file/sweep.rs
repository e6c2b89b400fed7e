//! The settings that a sweep varies, from the job file and from `--sweep`.

use super::reader::Reader;
use super::{Problem, Problems, Request, combine, sources};
use crate::yaml::Place;
use rankrun_model::Environment;
use rankrun_model::secrets::Masker;
use rankrun_text as text;

const MOST_TRIALS: usize = 10_000;

#[derive(Debug, Default, PartialEq)]
pub struct Sweep {
    /// Each setting with its values. A job that is no sweep has none.
    pub axes: Vec<(String, Vec<String>)>,
    /// The most trials that may run at once.
    pub limit: Option<u32>,
}

impl Sweep {
    /// The last setting changes fastest.
    pub fn combinations(&self) -> Vec<Environment> {
        self.axes
            .iter()
            .fold(vec![Environment::new()], |so_far, (name, values)| {
                let with_each = |earlier: Environment| {
                    values.iter().map(move |value| {
                        earlier
                            .clone()
                            .into_iter()
                            .chain([(name.clone(), value.clone())])
                            .collect()
                    })
                };
                so_far.into_iter().flat_map(with_each).collect()
            })
    }

    fn add(&mut self, name: &str, values: Vec<String>, place: &Place, problems: &mut Vec<Problem>) {
        let mut refuse = |why: String| problems.push(Problem::new(place, why));
        let mut seen = std::collections::HashSet::new();
        if !text::is_variable_name(name) || values.is_empty() {
            refuse(
                "a sweep takes a setting with its values, as in LR=1e-4,3e-4 or LR: [1e-4, 3e-4]"
                    .into(),
            );
        } else if self.axes.iter().any(|(known, _)| known == name) {
            refuse(format!(
                "{name} is swept twice; give all its values at once"
            ));
        } else if let Some(value) = values.iter().find(|value| !seen.insert(*value)) {
            refuse(format!("{name} has the value {value:?} twice"));
        }
        self.axes.push((name.into(), values));
    }
}

/// `typed` are the values of `--sweep`. They, and `KEY=VALUE` words, win over the file's sweep of the same setting.
pub fn sweep(file: Option<&str>, typed: &[&str], request: &Request) -> Result<Sweep, Problems> {
    let (mut sweep, mut problems, flag) = (Sweep::default(), Vec::new(), Place::named("--sweep"));
    let mut settings = request.settings.clone();
    for (name, values) in typed
        .iter()
        .map(|word| word.split_once('=').unwrap_or((word, "")))
    {
        let values: Vec<String> = values
            .split(',')
            .filter(|_| !values.is_empty())
            .map(String::from)
            .collect();
        if request.settings.contains_key(name) {
            problems.push(Problem::new(
                &flag,
                format!("{name} is both swept and set; leave one out"),
            ));
        }
        settings.extend(values.first().map(|first| (name.into(), first.clone())));
        sweep.add(name, values, &flag, &mut problems);
    }
    let request = Request {
        settings: &settings,
        ..*request
    };
    // Loading the job reports the faults of its other keys.
    if let Ok(sources) = sources::gather(file, &request, &mut Vec::new()) {
        let tree = combine(&sources, &request, &flag, &mut Vec::new());
        let mut reader = Reader::new(&tree, request.env, request.settings, request.cwd);
        for entry in tree
            .get("sweep")
            .iter()
            .flat_map(|node| node.entries())
            .filter(|entry| !settings.contains_key(&entry.key))
        {
            let words = if entry.node.is_null() {
                Vec::new()
            } else {
                reader.words(&entry.node)
            };
            let values = words
                .into_iter()
                .filter_map(|word| reader.restrict(word, &entry.place, |_| false));
            sweep.add(
                &entry.key,
                values.map(|value| value.to_string()).collect(),
                &entry.place,
                &mut problems,
            );
        }
        sweep.limit = tree.get("sweep_limit").and_then(|node| reader.count(node));
        problems.append(&mut reader.problems);
    }
    let count = sweep.axes.iter().try_fold(1_usize, |count, (_, values)| {
        count.checked_mul(values.len())
    });
    if count.is_none_or(|count| count > MOST_TRIALS) {
        problems.push(Problem::new(
            &Place::named("the sweep"),
            format!("it is past the limit of {MOST_TRIALS} runs"),
        ));
    }
    if problems.is_empty() {
        Ok(sweep)
    } else {
        Err(Problems::sorted(problems, &Masker::new(&settings)))
    }
}
