//! `name`, `command`, `args` and `launcher`.

use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::{Field, SWITCH, Shape, Shape::*};
use crate::file::source_file;
use crate::yaml;
use crate::yaml::{Entry, Node};
use rankrun_model::spec::{
    Accelerate, Argument, Command, JobDraft, Launcher, ProcCount, Program, Template,
};

pub const KIND: Shape = Suggest(Launcher::NAMES);

pub struct LauncherDraft {
    /// `None` where its name is at fault.
    launcher: Option<Launcher>,
    has_container: bool,
}

impl LauncherDraft {
    fn accelerate(
        &mut self,
        reader: &mut Reader,
        node: &Node,
        key: &str,
    ) -> Option<&mut Accelerate> {
        if let Launcher::Accelerate(accelerate) = self.launcher.as_mut()? {
            return Some(accelerate);
        }
        reader.refuse(
            &node.place,
            format!("launcher.{key} is for accelerate only"),
        );
        None
    }
}

pub const LAUNCHER: Section<LauncherDraft> = keys! { |reader, node, draft|
    "kind": KIND, "The launcher" => draft.launcher = reader.parsed(node, str::parse);
    "config": Text, "accelerate: its config file" => {
        let has_container = draft.has_container;
        if let Some(accelerate) = draft.accelerate(reader, node, "config") {
            read_config(reader, node, accelerate, has_container);
        }
    };
    "options": Words, "accelerate and ray: further flags of `accelerate launch` or `ray start`"
        => if let Some(Launcher::Ray(ray)) = &mut draft.launcher {
            ray.options = reader.names(node);
        } else if let Some(accelerate) = draft.accelerate(reader, node, "options") {
            accelerate.options = reader.names(node);
        };
    "local_rank_arg": SWITCH, "deepspeed: false leaves --local_rank out" => match &mut draft.launcher {
        Some(Launcher::Deepspeed { local_rank_arg }) => *local_rank_arg = reader.switch(node) != Some(false),
        Some(_) => drop(reader.refuse(&node.place, "launcher.local_rank_arg is for deepspeed only")),
        None => {}
    };
};

pub fn name(name: &str) -> Result<String, &'static str> {
    if name.contains(char::is_control) {
        Err("a name is one line of text")
    } else {
        Ok(name.into())
    }
}

pub fn command(reader: &mut Reader, node: &Node) -> Command {
    let faults = reader.faults();
    let words = match node.scalar() {
        Some(line) => one_line(reader, line, node),
        None => reader.words(node),
    };
    let first = words.first().map(Template::to_string).unwrap_or_default();
    if first.is_empty() && reader.faults() == faults && node.items().iter().all(is_word) {
        reader.refuse(&node.place, "the command names no program");
    }
    let program = if first.ends_with(".py") {
        Program::Script
    } else {
        Program::Executable
    };
    Command { program, words }
}

fn is_word(node: &Node) -> bool {
    node.scalar().is_some() || node.get("split").is_some()
}

fn one_line(reader: &mut Reader, line: &str, node: &Node) -> Vec<Template> {
    const OPERATORS: [&str; 9] = ["|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"];
    let several = line.trim().replace("\\\n", " ").contains('\n');
    if several
        || line
            .split_whitespace()
            .any(|word| OPERATORS.contains(&word))
    {
        let why = "a command is one program and no shell runs it; use a list of words, a hook, or \
                   [bash, -c, \"…\"]";
        reader.refuse(&node.place, why);
    }
    reader.line(line, &node.place).unwrap_or_default()
}

pub fn argument(reader: &mut Reader, Entry { key, place, node }: &Entry) -> Option<Argument> {
    if node.is_null() {
        let why = format!("{key} has no value; write true for a bare flag, or quote the text");
        reader.refuse(place, why);
        return None;
    }
    let flag = Template::text(key);
    let words = match node.unquoted() {
        _ if key.ends_with('=') => {
            let values = reader.words(node).into_iter().filter(|v| !v.is_empty());
            let joined = |value: Template| {
                let mut word = flag.clone();
                word.append(&value);
                word
            };
            values.map(joined).collect()
        }
        Some("true") => vec![flag],
        Some("false") => Vec::new(),
        _ => match reader.words(node) {
            values if values.is_empty() => values,
            values => [vec![flag], values].concat(),
        },
    };
    (!words.is_empty()).then_some(Argument(words))
}

pub fn arguments(reader: &mut Reader, node: &Node) -> Vec<Argument> {
    node.entries()
        .iter()
        .filter_map(|entry| argument(reader, entry))
        .collect()
}

pub fn args(reader: &mut Reader, node: &Node, draft: &mut JobDraft) {
    for entry in node.entries() {
        if let Some(typed @ ("True" | "TRUE" | "False" | "FALSE")) = entry.node.unquoted()
            && !entry.key.ends_with('=')
        {
            let (place, switch) = (&entry.node.place, typed.to_ascii_lowercase());
            draft.warnings.push(format!(
                "{place}: {typed} is passed as a value; write {switch} for a switch, or quote it"
            ));
        }
    }
    draft.group.arguments.extend(arguments(reader, node));
}

pub fn launcher(reader: &mut Reader, node: &Node, has_container: bool) -> Option<Launcher> {
    LAUNCHER
        .read_required(
            reader,
            node,
            "launcher",
            LauncherDraft {
                launcher: None,
                has_container,
            },
        )
        .launcher
}

fn read_config(reader: &mut Reader, node: &Node, accelerate: &mut Accelerate, has_container: bool) {
    let Some(name) = reader.some_text(node) else {
        return;
    };
    let path = reader.in_workdir(&name);
    match source_file::read(&path, reader.cwd, &node.place) {
        Ok(source) => match yaml::parse(&source) {
            Ok(tree) => {
                let number = |key| tree.get(key)?.scalar()?.parse::<u32>().ok();
                let machines = number("num_machines").unwrap_or(1);
                accelerate.procs = number("num_processes")
                    .and_then(|procs| procs.checked_div(machines))
                    .filter(|procs| (1..=ProcCount::MOST).contains(procs));
                accelerate.config_text = Some(source.text.clone());
            }
            Err(problem) => reader.problems.push(problem),
        },
        // The image may hold it.
        Err(_) if has_container => {}
        Err(problem) => reader.problems.push(problem),
    }
    accelerate.config = Some(path);
}
