//! The variables that go under a job's setup, and those that go over it.

use crate::env_rules::is_late;
use crate::{Scope, caches};
use rankrun_model::Changes;
use rankrun_model::spec::{SettingSource, presets};

/// What goes under setup: presets' defaults, `env_file` and the settings.
pub fn first_layer(scope: &Scope) -> Changes {
    let Scope { group, facts, .. } = scope;
    let mut changes = Changes::default();
    let mut default = |name: &str, value: &str, origin: &str| {
        if !facts.env.contains_key(name) {
            changes.set(name, value, origin);
        }
    };
    if group.behaviour.sets_shell_variables {
        default("PYTHONUNBUFFERED", "1", "as torchrun's python -u");
    }
    for preset in group.presets.iter().filter_map(|name| presets::find(name)) {
        for (name, value) in preset.defaults {
            // PyTorch prefers one of two spellings, so the caller's must not be outdone by the other.
            if crate::renamed::other_spelling(name)
                .is_none_or(|other| !facts.env.contains_key(other))
            {
                default(name, value, &format!("preset {}", preset.name));
            }
        }
    }
    for file in &group.env_files {
        for (name, value) in &file.values {
            changes.set(name, value, "env_file");
        }
    }
    for setting in group.settings.iter().filter(|setting| !is_late(setting)) {
        let from_env_file = setting.source == SettingSource::Environment
            && group
                .env_files
                .iter()
                .any(|file| file.values.contains_key(&setting.name));
        if !from_env_file && let Some(value) = scope.fill(&setting.value, &facts.env) {
            changes.set(&setting.name, value, setting.source.origin());
        }
    }
    changes
}

/// What setup cannot undo: the caches, and what presets cannot work without.
pub fn forced_layer(scope: &Scope) -> Changes {
    let mut changes = Changes::default();
    if let Some(moved) = &scope.group.caches {
        changes = caches::variables(moved, &scope.path(&moved.root), &scope.facts.env);
    }
    for preset in scope
        .group
        .presets
        .iter()
        .filter_map(|name| presets::find(name))
    {
        for (name, value) in preset.forced {
            changes.set(name, *value, &format!("preset {}", preset.name));
        }
    }
    changes
}
