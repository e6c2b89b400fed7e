//! Changes the settings of a recorded job.
//!
//! A recorded job has its settings filled in. So its job file is read twice from the record, with
//! the old settings and with the new, and what differs is laid over the job. The rest stays as it
//! was recorded, with whatever flags and secrets it had.

use super::{JobFiles, Problem, Problems, Request, load};
use crate::yaml::Place;
use rankrun_model::Environment;
use rankrun_model::secrets::{MASK, Masker, is_secret_name};
use rankrun_model::spec::{JobDraft, JobSource, Setting, SettingSource, Template};
use serde_json::{Value, json};
use std::collections::HashSet;

/// A batch script carries the source of each of its jobs.
const LARGEST_SOURCE: usize = 256 << 10;
/// Stands for a secret. YAML would take the usual asterisks for an alias.
const HIDDEN: &str = "hidden";

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Also hides the secrets in comments and in overlays that did not apply, which no masker has seen.
fn without_secrets(text: &str, masker: &Masker) -> String {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some(at) = rest.find([':', '=']) {
        let name = rest[..at]
            .trim_end_matches(['"', '\'', ' '])
            .rsplit(|c| !is_in_name(c) && c != '-')
            .next()
            .unwrap_or_default();
        let after = rest[at + 1..].trim_start_matches(' ');
        let long_form = after.strip_prefix('{').and_then(|map| {
            ["value:", "default:"]
                .iter()
                .find_map(|key| map.trim_start().strip_prefix(key))
        });
        let value = long_form
            .unwrap_or(after)
            .trim_start_matches([' ', '"', '\'']);
        let length = value
            .find([',', '}', ']', '\n', '"', '\''])
            .unwrap_or(value.len());
        let is_literal =
            length > "false".len() && !value.starts_with(['$', '{', '[', '|', '>', '*', '&', '#']);
        let is_secret = is_literal && is_secret_name(name);
        let end = if is_secret {
            rest.len() - value.len()
        } else {
            at + 1
        };
        kept.extend([&rest[..end], if is_secret { HIDDEN } else { "" }]);
        rest = &rest[end + if is_secret { length } else { 0 }..];
    }
    let kept = kept + rest;
    let masked = masker.output(&kept);
    if masked == kept {
        kept
    } else {
        masked.replace(MASK, HIDDEN)
    }
}

fn names<'a>(texts: impl Iterator<Item = &'a String>) -> HashSet<&'a str> {
    texts
        .flat_map(|text| text.split(|c| !is_in_name(c)))
        .collect()
}

pub(super) fn source(file: String, request: &Request, draft: &JobDraft) -> Option<JobSource> {
    let (texts, masker) = (request.files.0.borrow(), draft.finish().masker(request.env));
    if texts.values().map(String::len).sum::<usize>() > LARGEST_SOURCE {
        return None;
    }
    let named = names(texts.values().chain(request.sets));
    let variables = request
        .env
        .iter()
        .filter(|(name, _)| named.contains(name.as_str()));
    Some(JobSource {
        file,
        cwd: request.cwd.into(),
        texts: texts
            .iter()
            .map(|(name, text)| (name.clone(), without_secrets(text, &masker)))
            .collect(),
        variables: variables
            .map(|(name, value)| (name.clone(), masker.variable(name, value)))
            .collect(),
        sets: request
            .sets
            .iter()
            .map(|set| without_secrets(set, &masker))
            .collect(),
        elsewhere: request.elsewhere,
    })
}

/// Applies to `recorded` what turns `old` into `new`. The error is the key at which that conflicts.
fn merge(recorded: &mut Value, old: &Value, new: &Value, key: &str) -> Result<(), String> {
    match (recorded, old, new) {
        _ if old == new => {}
        (recorded, ..) if recorded == old || recorded == new => recorded.clone_from(new),
        (Value::Object(recorded), Value::Object(old), Value::Object(new))
            if old.keys().eq(new.keys()) =>
        {
            for (name, (old, new)) in old.keys().zip(old.values().zip(new.values())) {
                let key = if key.is_empty() { name } else { key };
                merge(recorded.get_mut(name).ok_or(key)?, old, new, key)?;
            }
        }
        (Value::Array(recorded), Value::Array(old), Value::Array(new))
            if old.len() == new.len() && recorded.len() >= old.len() =>
        {
            for (recorded, (old, new)) in recorded.iter_mut().zip(old.iter().zip(new)) {
                merge(recorded, old, new, key)?;
            }
        }
        // Words after `--` follow the file's arguments.
        (Value::Array(recorded), Value::Array(old), Value::Array(new))
            if recorded.starts_with(old) =>
        {
            drop(recorded.splice(..old.len(), new.clone()))
        }
        _ => return Err(key.into()),
    }
    Ok(())
}

/// All roles have the same.
fn take_settings(draft: &mut JobDraft) -> Vec<Setting> {
    for role in &mut draft.roles {
        role.settings.clear();
    }
    std::mem::take(&mut draft.group.settings)
}

pub fn change_settings(
    mut recorded: JobDraft,
    given: &Environment,
    env: &Environment,
) -> Result<JobDraft, Problems> {
    let refuse = |why: String| Problems::from(Problem::new(&Place::named("the recorded job"), why));
    if given.is_empty() {
        return Ok(recorded);
    }
    let mut settings = take_settings(&mut recorded);
    if let Some(source) = recorded.job.source.clone() {
        let (named, mut env) = (
            names(source.texts.values().chain(&source.sets)),
            env.clone(),
        );
        env.retain(|name, _| !named.contains(name.as_str()));
        env.extend(source.variables.clone());
        let files = JobFiles(source.texts.clone().into());
        let read = |settings: &Environment| {
            let request = Request {
                env: &env,
                cwd: &source.cwd,
                settings,
                sets: &source.sets,
                elsewhere: source.elsewhere,
                files: &files,
            };
            let mut draft = load(&rankrun_text::to_path(&source.file), &request)?;
            let settings = take_settings(&mut draft);
            Ok::<_, Problems>((
                json!([draft.job, draft.group, draft.roles]),
                settings,
                draft.warnings,
            ))
        };
        let typed = settings
            .iter()
            .filter(|setting| setting.source == SettingSource::CommandLine);
        let mut typed: Environment = typed
            .map(|setting| (setting.name.clone(), setting.value.to_string()))
            .collect();
        let (old, old_settings, _) = read(&typed)?;
        typed.extend(given.clone());
        let (new, new_settings, warnings) = read(&typed)?;
        let mut merged = json!([recorded.job, recorded.group, recorded.roles]);
        merge(&mut merged, &old, &new, "").map_err(|key| {
            refuse(format!("its `{key}` depends on that setting, and also on a flag, a secret or another file; run the job file instead"))
        })?;
        (recorded.job, recorded.group, recorded.roles) =
            serde_json::from_value(merged).map_err(|why| refuse(why.to_string()))?;
        recorded.warnings = warnings;
        // One that has not changed keeps its recorded value, which may be a secret.
        let as_recorded = |new: Setting| {
            settings
                .iter()
                .find(|known| known.name == new.name && old_settings.contains(&new))
                .cloned()
                .unwrap_or(new)
        };
        settings = new_settings.into_iter().map(as_recorded).collect();
    } else if recorded.job.file.is_some() {
        return Err(refuse("its settings cannot be changed, since the run has not kept its job file; use --set, or run the job file".into()));
    } else {
        settings.retain(|setting| !given.contains_key(&setting.name));
        settings.extend(given.iter().map(|(name, value)| Setting {
            name: name.clone(),
            value: Template::text(value),
            source: SettingSource::CommandLine,
        }));
    }
    for role in &mut recorded.roles {
        role.settings.clone_from(&settings);
    }
    recorded.group.settings = settings;
    Ok(recorded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_secret_is_kept_and_the_rest_still_reads() {
        let text = "# HF_TOKEN: hf_old_one\nvars: {API_KEY: {value: 'abcdefgh'}, MY_TOKEN: {required: true}, USE_KEY: false}\n\
                    env:\n  A_SECRET: ${B}\nhooks: {once: \"PGPASSWORD=hunter22 psql\"}\nurl: http://me:pa55word@host/é\n";
        assert_eq!(
            without_secrets(text, &Masker::default()),
            "# HF_TOKEN: hidden\nvars: {API_KEY: {value: 'hidden'}, MY_TOKEN: {required: true}, USE_KEY: false}\n\
             env:\n  A_SECRET: ${B}\nhooks: {once: \"PGPASSWORD=hidden\"}\nurl: http://hidden@host/é\n"
        );
    }
}
