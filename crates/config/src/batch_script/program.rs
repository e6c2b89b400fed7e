//! Writes a launch line as the keys of a job file.

use super::Converter;
use super::draft::{Entries, list, scalar, set};
use super::launch_line::{LaunchLine, is_python};
use super::shell::{Piece, Word, names_read};
use super::variables::{RANK_VARIABLES, literal};

/// Splits `--flag value…` pairs off the end of a command. A command that repeats a flag stays whole.
fn split_arguments(mut words: Vec<String>) -> (Vec<String>, Entries) {
    let is_flag = |word: &str| {
        word.strip_prefix("--")
            .is_some_and(|name| name.starts_with(char::is_alphabetic))
    };
    let first = words
        .iter()
        .position(|word| is_flag(word))
        .unwrap_or(words.len());
    let mut entries = Entries::new();
    for group in words[first..].chunk_by(|_, next| !is_flag(next)) {
        let entry = match (group[0].split_once('='), &group[1..]) {
            (Some((flag, value)), []) if !value.is_empty() => (format!("{flag}="), scalar(value)),
            (None, []) => (group[0].clone(), "true".into()),
            (None, [value]) => (group[0].clone(), scalar(value)),
            (None, values) => (group[0].clone(), list(values)),
            (Some(_), _) => return (words, Entries::new()),
        };
        if entry.0.contains(['$', '{']) || entries.iter().any(|(known, _)| *known == entry.0) {
            return (words, Entries::new());
        }
        entries.push(entry);
    }
    words.truncate(first);
    (words, entries)
}

impl Converter {
    fn note_read(&mut self, word: &Word) {
        self.used.extend(
            names_read(&word.as_script())
                .filter(|name| !RANK_VARIABLES.contains(name))
                .map(String::from),
        );
    }

    /// A value that is known where the job file is read.
    pub(super) fn fixed(&mut self, word: Option<&Word>) -> Option<String> {
        let has_placeholder = |converter: &Self, word: &Word| {
            converter
                .variables
                .write(word)
                .is_none_or(|text| text.replace("${", "").contains('{'))
        };
        let (word, mut depth) = (word?, 0);
        let mut open = vec![word.clone()];
        while let Some(next) = open.pop() {
            depth += 1;
            if has_placeholder(self, &next) || depth > 64 {
                return None;
            }
            let script = next.as_script();
            open.extend(
                names_read(&script)
                    .filter_map(|name| {
                        self.variables
                            .values
                            .get(name)
                            .filter(|value| **value != next)
                    })
                    .cloned(),
            );
        }
        self.note_read(word);
        self.variables.write(word)
    }

    /// A word that only a shell can find gets a variable, whose assignment is added to `computed`.
    fn value(&mut self, word: &Word, computed: &mut Vec<String>) -> String {
        self.note_read(word);
        self.variables.write(word).unwrap_or_else(|| {
            computed.push(format!(
                "VALUE_{}=\"{}\"",
                computed.len() + 1,
                word.as_script()
            ));
            format!("{{env.VALUE_{}}}", computed.len())
        })
    }

    fn size(&mut self, line: &LaunchLine, options: &[(String, Option<String>)]) {
        let option = |name: &str| options.iter().find(|(known, _)| known == name)?.1.clone();
        let number = |name: &str| option(name)?.parse::<u32>().ok();
        if option("nodes").is_none()
            && let Some(nodes) = self.fixed(line.nodes.as_ref())
        {
            set(&mut self.draft.top, "nodes", scalar(&nodes));
        }
        let tasks = || {
            option("ntasks-per-node")
                .or(option("tasks-per-node"))
                .or_else(|| {
                    Some(
                        number("ntasks")?
                            .div_ceil(number("nodes").unwrap_or(1).max(1))
                            .to_string(),
                    )
                })
        };
        let procs = match (line.spawns_ranks, line.is_in_srun) {
            (true, _) if line.procs.is_none() && line.launcher.is_none() => Some("1".into()),
            (true, _) => self.fixed(line.procs.as_ref()).or(Some("gpu".into())),
            (false, true) => self.fixed(line.tasks_per_node.as_ref()).or_else(tasks),
            (false, false) => None,
        };
        // One task on a node starts its own workers, or uses all the node's GPUs.
        let is_alone = !line.spawns_ranks
            && line.launcher.is_none()
            && procs.as_deref().is_none_or(|procs| procs == "1")
            && (!line.is_in_srun || number("nodes").is_none_or(|nodes| nodes == 1));
        if is_alone {
            set(&mut self.draft.top, "launcher", "per-node".into());
        } else {
            set(
                &mut self.draft.top,
                "procs_per_node",
                scalar(&procs.unwrap_or("1".into())),
            );
        }
    }

    fn launcher(&mut self, line: &LaunchLine) {
        let Some(kind) = line.launcher else {
            return;
        };
        let mut keys = vec![format!("kind: {kind}")];
        keys.extend(
            self.fixed(line.config.as_ref())
                .map(|config| format!("config: {}", scalar(&config))),
        );
        let options: Option<Vec<_>> = line
            .options
            .iter()
            .map(|option| self.fixed(Some(option)))
            .collect();
        if options.is_none() || line.config.is_some() && keys.len() == 1 {
            self.draft.notes.push(
                "the script computes Accelerate's config or options; add them to `launcher`".into(),
            );
        }
        keys.extend(
            options
                .filter(|options| !options.is_empty())
                .map(|options| format!("options: {}", list(&options))),
        );
        set(
            &mut self.draft.top,
            "launcher",
            if keys.len() == 1 {
                kind.into()
            } else {
                format!("{{{}}}", keys.join(", "))
            },
        );
    }

    fn container(&mut self, line: &LaunchLine) {
        let mounts: Option<Vec<_>> = line
            .mounts
            .iter()
            .map(|mount| self.fixed(Some(mount)))
            .collect();
        let image = self.fixed(line.image.as_ref());
        if line.image.is_some() && (image.is_none() || mounts.is_none()) {
            self.draft.notes.push(
                "the script computes its container's image or mounts; add them to `container`"
                    .into(),
            );
        }
        if let Some(image) = image {
            let mounts: Vec<_> = mounts
                .iter()
                .flatten()
                .flat_map(|mounts| mounts.split(','))
                .map(String::from)
                .collect();
            set(
                &mut self.draft.top,
                "container",
                format!("{{image: {}, mounts: {}}}", scalar(&image), list(&mounts)),
            );
            self.draft.notes.push("setup and hooks now run inside the container; leave out those that were meant for the host".into());
        }
    }

    /// Gives the shell text that must run on each node before the ranks.
    pub(super) fn program(
        &mut self,
        line: &LaunchLine,
        options: &[(String, Option<String>)],
    ) -> Vec<String> {
        let mut computed = Vec::new();
        self.size(line, options);
        self.launcher(line);
        self.container(line);
        if let Some(most) = self
            .fixed(line.max_restarts.as_ref())
            .filter(|most| most != "0")
        {
            set(
                &mut self.draft.top,
                "restart",
                format!("{{max: {}}}", scalar(&most)),
            );
        }
        for (name, value) in line
            .env
            .iter()
            .filter(|(name, _)| !RANK_VARIABLES.contains(&name.as_str()))
        {
            let value = self.value(value, &mut computed);
            set(&mut self.draft.env, name, scalar(&value));
        }
        let mut words = Vec::new();
        if line.command.first().is_some_and(|first| !is_python(first)) {
            self.draft.notes.push("the command is not a Python program; if it starts a launcher or a container, name only the program".into());
        }
        for word in &line.command {
            let before = words.last().map_or("", String::as_str);
            match &word.0[..] {
                // Another shell reads it, with the variables that the ranks get.
                _ if before == "-c"
                    && line
                        .command
                        .iter()
                        .any(|word| ["bash", "sh"].contains(&word.file_name())) =>
                {
                    self.note_read(word);
                    words.push(literal(&word.as_script()));
                }
                [Piece::Variable { name, .. }] if name == "@" => self
                    .draft
                    .notes
                    .push("the script passed its own arguments on; give them after --".into()),
                [
                    Piece::Variable {
                        name,
                        is_quoted: false,
                        ..
                    },
                ] if self.variables.may_hold_several(name) && !before.starts_with("--")
                    || before == "-m" && !self.variables.is_setting(name) =>
                {
                    self.draft.notes.push(format!("${name} is now one word; if it holds several, write them under `args`, with `when` for a condition"));
                    words.push(self.value(word, &mut computed));
                }
                _ => words.push(self.value(word, &mut computed)),
            }
        }
        words.extend(
            line.passes_local_rank
                .then(|| "--local-rank={local_rank}".into()),
        );
        let (command, arguments) = split_arguments(words);
        set(&mut self.draft.top, "command", list(&command));
        self.draft.args = arguments;
        if !line.unknown.is_empty() {
            self.draft.notes.push(format!(
                "these parts of the launch line are left out: {}",
                line.unknown.join(", ")
            ));
        }
        self.used.extend(
            line.before
                .iter()
                .flat_map(|statement| names_read(&statement.text))
                .map(String::from),
        );
        line.before
            .iter()
            .map(|statement| statement.text.clone())
            .chain(computed)
            .collect()
    }
}
