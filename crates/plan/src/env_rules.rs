//! What the rules under `env` make of a variable.

use rankrun_model::NodeFacts;
use rankrun_model::spec::template::known_on_node;
use rankrun_model::spec::{EnvRule, GroupSpec, Setting, Template, paths};

pub(crate) fn is_late(setting: &Setting) -> bool {
    let is_early = |field: &str| known_on_node(field) && !field.starts_with("env.");
    !setting.value.fields().all(is_early)
}

/// Settings with placeholders that setup cannot know.
pub fn late_settings(group: &GroupSpec) -> impl Iterator<Item = &Setting> {
    group.settings.iter().filter(|setting| is_late(setting))
}

/// The value that a rule leaves. The outer `None` means that `fill` could not tell.
pub fn outcome(
    rule: &EnvRule,
    current: Option<&str>,
    facts: &NodeFacts,
    mut fill: impl FnMut(&Template) -> Option<String>,
) -> Option<Option<String>> {
    let mut value = current.filter(|_| !rule.unset).map(String::from);
    let is_missing = value.as_ref().is_none_or(String::is_empty);
    let default = rule.default.as_ref().filter(|_| is_missing);
    if let Some(template) = rule.value.as_ref().or(default) {
        value = Some(fill(template)?);
    }
    if rule.prepend.is_empty() && rule.append.is_empty() {
        return Some(value);
    }
    // LD_PRELOAD and its like hold names that are looked up, not paths.
    let holds_paths = rule.name.ends_with("PATH");
    let mut own = |templates: &[Template]| -> Option<Vec<String>> {
        let lists: Vec<String> = templates.iter().map(&mut fill).collect::<Option<_>>()?;
        let entries = lists.iter().flat_map(|list| list.split(':'));
        let place = |entry: &str| {
            if holds_paths && !entry.is_empty() {
                rankrun_text::from_os(paths::absolute(
                    &rankrun_text::to_path(entry),
                    &facts.cwd,
                    &facts.env,
                ))
            } else {
                entry.into()
            }
        };
        Some(entries.map(place).collect())
    };
    let (front, back) = (own(&rule.prepend)?.join(":"), own(&rule.append)?.join(":"));
    Some(Some(path_list(&[
        &front,
        &value.unwrap_or_default(),
        &back,
    ])))
}

/// Joins colon-separated lists. An empty entry would mean the current directory, so it goes.
pub fn path_list(lists: &[&str]) -> String {
    let mut entries: Vec<&str> = Vec::new();
    for entry in lists.iter().flat_map(|list| list.split(':')) {
        if !entry.is_empty() && !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    entries.join(":")
}
