//! Takes a job's secrets out as it is stored, and puts them back.
//!
//! Each secret gives way to `${secret:NAME}`, and is looked up again by that name.

use super::convert::Texts;
use super::{FORMAT_WITH_ROLES, Purpose, StoredJob, StoredJobError, migration};
use rankrun_model::secrets::{MASK, Masker, is_secret_name};
use rankrun_model::spec::{GroupSpec, JobDraft, Template};
use rankrun_model::{Environment, FORMAT, RunState};

const OPEN: &str = "${secret:";

/// The secrets that were taken out, by the name under which they are looked up.
#[derive(Default)]
struct Vault(Environment);

impl Vault {
    /// The text that stands for `value`. Without a free `name`, it gets a number.
    fn keep(&mut self, name: Option<&str>, value: &str) -> String {
        let is_free = |name: &&str| self.0.get(*name).is_none_or(|known| known == value);
        let name = match name.filter(is_free) {
            Some(name) => name.to_owned(),
            None => format!("RANKRUN_SECRET_{}", self.0.len() + 1),
        };
        self.0.insert(name.clone(), value.into());
        format!("{OPEN}{name}}}")
    }

    fn seal_variable(&mut self, name: &str, value: &mut Template) {
        if is_secret_name(name) && !value.is_empty() && value.fields().next().is_none() {
            *value = Template::text(self.keep(Some(name), &value.to_string()));
        }
    }

    fn seal_variables(&mut self, group: &mut GroupSpec) {
        for setting in &mut group.settings {
            self.seal_variable(&setting.name, &mut setting.value);
        }
        for (name, value) in group.env_files.iter_mut().flat_map(|file| &mut file.values) {
            if is_secret_name(name) && !value.is_empty() {
                *value = self.keep(Some(name), value);
            }
        }
        for rule in &mut group.env {
            for value in rule.value.iter_mut().chain(&mut rule.default) {
                self.seal_variable(&rule.name, value);
            }
        }
    }

    fn seal_command(&mut self, group: &mut GroupSpec, masker: &Masker) {
        self.seal_words(&mut group.command.words, masker);
        let by_node = group.role.iter_mut().flat_map(|role| {
            role.first_node_arguments
                .iter_mut()
                .chain(&mut role.other_node_arguments)
        });
        for argument in group
            .arguments
            .iter_mut()
            .chain(&mut group.restart.arguments)
            .chain(by_node)
        {
            self.seal_words(&mut argument.0, masker);
        }
    }

    /// Takes out what follows a flag such as `--api-key`, unless a variable accounts for it.
    fn seal_words(&mut self, words: &mut [Template], known: &Masker) {
        let shown: Vec<String> = words.iter().map(Template::to_string).collect();
        for ((word, shown), masked) in words.iter_mut().zip(&shown).zip(known.arguments(&shown)) {
            if masked != known.text(shown) && word.fields().next().is_none() {
                let flag = masked.strip_suffix(MASK).unwrap_or_default();
                let value = shown.strip_prefix(flag).unwrap_or(shown);
                let kept = &shown[..shown.len() - value.len()];
                *word = Template::text(format!("{kept}{}", self.keep(None, value)));
            }
        }
    }
}

impl StoredJob {
    /// Also gives the variables that would restore the secrets. `masker` must be the job's.
    pub fn new(draft: &JobDraft, state: &RunState, masker: &Masker) -> (Self, Environment) {
        let (
            JobDraft {
                mut job,
                mut group,
                mut roles,
                ..
            },
            mut vault,
        ) = (draft.clone(), Vault::default());
        vault.seal_variables(&mut group);
        if let Some(url) = &mut job.webhook {
            *url = vault.keep(Some("RANKRUN_WEBHOOK"), url);
        }
        vault.seal_command(&mut group, masker);
        for role in &mut roles {
            vault.seal_variables(role);
            vault.seal_command(role, masker);
        }
        let format = if roles.is_empty() && group.role.is_none() {
            FORMAT
        } else {
            FORMAT_WITH_ROLES
        };
        let mut job = migration::store(&job, &group, &roles, state);
        job.each_text(&mut |text| {
            for (value, name) in masker.known() {
                if text.contains(value) {
                    *text = text.replace(value, &vault.keep(Some(name), value));
                }
            }
            let has_login = Masker::default().text(text) != *text;
            if has_login && !text.contains(OPEN) {
                *text = vault.keep(None, text);
            }
        });
        (
            Self {
                format,
                purpose: Purpose::Record,
                job,
            },
            vault.0,
        )
    }

    pub fn with_secrets(mut self, secrets: &Environment) -> Result<Self, StoredJobError> {
        let mut missing = self.secret_names();
        missing.retain(|name| !secrets.contains_key(name));
        if !missing.is_empty() {
            return Err(StoredJobError::MissingSecrets(missing));
        }
        self.replace_secrets(|name| secrets[name].clone());
        Ok(self)
    }

    /// The names under which the secrets are looked up.
    pub fn secret_names(&self) -> Vec<String> {
        let mut names = std::collections::BTreeSet::new();
        self.clone().replace_secrets(|name| {
            names.insert(name.to_owned());
            String::new()
        });
        names.into_iter().collect()
    }

    fn replace_secrets(&mut self, mut value_of: impl FnMut(&str) -> String) {
        self.job.each_text(&mut |text| {
            let mut parts = text.split(OPEN);
            let mut whole = parts.next().unwrap_or_default().to_owned();
            for part in parts {
                let (name, rest) = part.split_once('}').unwrap_or((part, ""));
                whole.extend([&value_of(name), rest]);
            }
            *text = whole;
        });
    }
}
