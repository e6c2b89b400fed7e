//! Finds what a valid job file probably does not mean. Nothing here changes the job.

use super::fill;
use super::{Problem, Request};
use crate::yaml::{Node, Place, Value};
use rankrun_model::secrets::is_secret_name;
use rankrun_model::spec::{GroupSpec, JobDraft, Launcher, Program, SetupAction, Template};
use rankrun_text::{self as text, name_length};

/// Keys that hold shell text, a regular expression or prose, or that have been applied already.
const NOT_VALUES: [&str; 11] = [
    "pod",
    "roles",
    "log",
    "hooks",
    "run",
    "pattern",
    "progress_pattern",
    "help",
    "choices",
    "when",
    "extends",
];
/// In the other keys, rankrun itself takes `~` for the home directory.
const PASSED_ON: [&str; 8] = [
    "first_node_args",
    "other_node_args",
    "command",
    "args",
    "env",
    "slurm",
    "srun",
    "with",
];
/// With one of these in a hook, the script may be made or found as the job runs.
const MOVES_FILES: [&str; 12] = [
    "cd", "pushd", "git", "cp", "mv", "ln", "rsync", "tar", "unzip", "wget", "curl", "make",
];

pub fn warnings(tree: &Node, draft: &JobDraft, request: &Request) -> Vec<Problem> {
    let mistyped = request
        .settings
        .keys()
        .filter_map(|name| mistyped_setting(name, tree, request));
    of_group(tree, draft).into_iter().chain(mistyped).collect()
}

pub fn of_group(tree: &Node, draft: &JobDraft) -> Vec<Problem> {
    let mut found = Vec::new();
    for entry in tree.entries() {
        shell_syntax(&entry.node, &mut vec![&entry.key], &mut found);
    }

    let maps = [
        tree.get("first_node_args"),
        tree.get("other_node_args"),
        tree.get("args"),
        tree.get("restart").and_then(|restart| restart.get("args")),
    ];
    for entry in maps.into_iter().flatten().flat_map(Node::entries) {
        if entry.key.contains(char::is_whitespace) {
            found.push(Problem::new(&entry.place, "this key is passed as one word; write the flag as the key, and its value after the colon"));
        }
        found.extend(
            entry
                .node
                .items()
                .iter()
                .filter(|_| !entry.key.ends_with('='))
                .filter_map(|item| several_words(item, &draft.group)),
        );
    }
    if let Some(command) = tree.get("command") {
        if let Value::List(items) = &command.value {
            found.extend(
                before_script_text(items).filter_map(|item| several_words(item, &draft.group)),
            );
        }
        let words: Vec<String> = draft
            .group
            .command
            .words
            .iter()
            .map(Template::to_string)
            .collect();
        let whole =
            inner_launcher(&words, &draft.group.launcher).or_else(|| missing_script(&words, draft));
        found.extend(whole.map(|why| Problem::new(&command.place, why)));
    }
    found
}

/// As in `bash -c` and `python -c`, where another language follows.
fn takes_script_text(word: &str) -> bool {
    ["-c", "-lc", "-ec", "-xc", "-exc", "-euc"].contains(&word)
}

fn before_script_text(items: &[Node]) -> impl Iterator<Item = &Node> {
    items
        .iter()
        .take_while(|item| !item.scalar().is_some_and(takes_script_text))
}

fn shell_syntax<'a>(node: &'a Node, path: &mut Vec<&'a str>, found: &mut Vec<Problem>) {
    match &node.value {
        _ if path.iter().any(|key| NOT_VALUES.contains(key)) => {}
        Value::Map(entries) => {
            for entry in entries {
                path.push(&entry.key);
                shell_syntax(&entry.node, path, found);
                path.pop();
            }
        }
        Value::List(items) => {
            before_script_text(items).for_each(|item| shell_syntax(item, path, found))
        }
        Value::Scalar { text, .. } => {
            // A password may well hold a dollar sign.
            let is_secret = path.iter().any(|key| is_secret_name(key)) && !text.starts_with('$');
            let is_passed_on = path.iter().any(|key| PASSED_ON.contains(key))
                && !path.iter().any(|key| ["prepend", "append"].contains(key));
            let words = text
                .split_whitespace()
                .take_while(|word| !takes_script_text(word))
                .filter(|_| !is_secret);
            let why = words.flat_map(|word| {
                literal_dollars(word)
                    .chain(literal_home(word).filter(|_| is_passed_on && !node.is_null()))
            });
            found.extend(why.map(|why| Problem::new(&node.place, why)));
        }
        Value::Filled(_) => {}
    }
}

fn literal_home(word: &str) -> Option<String> {
    let starts_at_home = |part: &str| part == "~" || part.starts_with("~/");
    word.split(['=', ':'])
        .any(starts_at_home)
        .then(|| "~ stays as it is, since no shell reads this; write ${HOME}".into())
}

fn literal_dollars(word: &str) -> impl Iterator<Item = String> {
    word.split("$$").flat_map(|part| part.split('$').skip(1)).filter_map(|after| {
        let name = &after[..name_length(after)];
        if after.starts_with("((") {
            Some("$((…)) stays as it is, since no shell reads this; write ${{ … }}, as in ${{ 8 * nodes }}".into())
        } else if after.starts_with('(') {
            Some("$(…) stays as it is, since no shell reads this; export the value in hooks.before, and write {env.NAME} here".into())
        } else if name.is_empty() {
            None
        } else {
            let meant = fill::placeholder_for(name).map_or(format!("${{{name}}}"), |field| format!("{{{field}}}"));
            Some(format!("${name} stays as it is, since no shell reads this; write {meant}, or $${name} for the text itself"))
        }
    })
}

/// A setting that the file does not use is only exported, which is seldom meant if a similar one exists.
fn mistyped_setting(name: &str, tree: &Node, request: &Request) -> Option<Problem> {
    let (texts, declared) = (
        request.files.0.borrow(),
        tree.get("vars").map(Node::entries).unwrap_or_default(),
    );
    let referred = texts
        .values()
        .flat_map(|text| text.split('$').skip(1))
        .map(|after| after.trim_start_matches(['{', ' ']));
    let known: Vec<&str> = declared
        .iter()
        .map(|entry| entry.key.as_str())
        .chain(referred.map(|after| &after[..name_length(after)]))
        .collect();
    let by_case = known
        .iter()
        .copied()
        .find(|known| known.eq_ignore_ascii_case(name));
    let by_spelling = || {
        text::nearest(name, declared.iter().map(|entry| entry.key.as_str()))
            .filter(|_| name.len() > 3)
    };
    let meant = by_case
        .or_else(by_spelling)
        .filter(|_| !known.contains(&name))?;
    let place = declared
        .iter()
        .find(|entry| entry.key == meant)
        .map_or(Place::named(format!("{name}=")), |entry| {
            entry.place.clone()
        });
    Some(Problem::new(
        &place,
        format!("the job file does not use {name}; did you mean {meant}?"),
    ))
}

/// Quotes say that the spaces are meant, unless flags follow them.
fn several_words(item: &Node, group: &GroupSpec) -> Option<Problem> {
    // Shell syntax has its own warning.
    let typed = item.scalar().filter(|typed| !typed.contains("$("))?;
    let only_setting = typed
        .strip_prefix("${")
        .and_then(|rest| rest.strip_suffix('}'));
    let value = group
        .settings
        .iter()
        .find(|setting| Some(setting.name.as_str()) == only_setting)
        .map(|setting| setting.value.to_string());
    let value = value.as_deref().unwrap_or(typed).trim();
    let holds_flags = value.contains(' ')
        && value.split(' ').any(|word| {
            word.strip_prefix("--")
                .is_some_and(|flag| name_length(flag) > 0)
        });
    let is_bare = item.unquoted().is_some() && fill::split_outside(typed, &[" "]).is_some();
    (holds_flags || is_bare).then(|| {
        let why = if holds_flags {
            "this is passed as one word; write a list, or {split: TEXT}"
        } else {
            "this is passed as one word; write a list such as [a, b], or quote it if it is one"
        };
        Problem::new(&item.place, why)
    })
}

fn inner_launcher(words: &[String], launcher: &Launcher) -> Option<String> {
    let words: Vec<&str> = words
        .iter()
        .flat_map(|word| word.split_whitespace())
        .map(|word| word.rsplit('/').next().unwrap_or(word))
        .collect();
    let runs_next = |word: &&str| {
        ["uv", "run", "env", "exec", "time", "bash", "sh"].contains(word)
            || word.starts_with("python")
            || word.starts_with('-')
            || word.contains('=')
    };
    let program = words.iter().copied().find(|word| !runs_next(word))?;
    let fix = match program {
        "srun" => "put srun's options under `srun`",
        "mpirun" | "mpiexec" => "write `launcher: mpi`",
        // Such a job leaves the node's ranks to the program.
        _ if *launcher == Launcher::PerNode => return None,
        "torchrun" | "torch.distributed.run" | "torch.distributed.launch" | "rankrun" => {
            "use `nodes` and `procs_per_node`"
        }
        "accelerate" | "accelerate.commands.launch" => "write `launcher: accelerate`",
        "deepspeed" => "write `launcher: deepspeed`",
        _ => return None,
    };
    Some(format!(
        "every rank would start its own {program}; name only the program here, and {fix}"
    ))
}

fn missing_script(words: &[String], JobDraft { job, group, .. }: &JobDraft) -> Option<String> {
    let is_interpreter = ["python", "bash", "sh"].iter().any(|name| {
        words[0]
            .rsplit('/')
            .next()
            .is_some_and(|program| program.starts_with(name))
    });
    let at = if is_interpreter && group.command.program == Program::Executable {
        1 + words[1..].iter().position(|word| word != "-u")?
    } else {
        0
    };
    let script = &words[at];
    let is_path =
        (script.ends_with(".py") || script.ends_with(".sh") && at > 0 || script.contains('/'))
            && !script.starts_with(['-', '~'])
            && !script.contains('$');
    let name = script.rsplit('/').next()?;
    let of_setup = group.setup.iter().filter_map(|setup| {
        if let SetupAction::Run(text) = &setup.action {
            Some(text)
        } else {
            None
        }
    });
    let mut shell_text = group
        .hooks
        .once
        .iter()
        .chain(&group.hooks.before)
        .map(|hook| &hook.run)
        .chain(of_setup);
    let may_appear = shell_text.any(|text| {
        text.contains(name)
            || text
                .split_whitespace()
                .any(|word| MOVES_FILES.contains(&word))
    });
    let path = job.workdir.join(text::to_path(script));
    let is_missing = is_path
        && group.container.is_none()
        && group.kubernetes.is_none()
        && group.command.words[at].fields().next().is_none()
        && !may_appear
        && !path.exists();
    is_missing.then(|| format!("{} does not exist; the path is relative to `workdir`, by default the current directory", path.display()))
}
