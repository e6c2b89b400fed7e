//! Takes the launchers off the line that starts the training, down to the program itself.

use super::directives::long_name;
use super::shell::{self, Statement, Word};
use crate::torchrun::FLAGS;

/// Flags that say where the ranks are, or how the launcher logs. rankrun does that by itself.
const PLACEMENT: [&str; 22] = [
    "master-addr",
    "master-port",
    "node-rank",
    "rdzv-*",
    "standalone",
    "nnodes",
    "num-nodes",
    "num-machines",
    "num-processes",
    "machine-rank",
    "main-process-*",
    "same-network",
    "hostfile",
    "launcher",
    "deepspeed-multinode-launcher",
    "tee",
    "redirects",
    "role",
    "use-env",
    "monitor-interval",
    "multi-gpu",
    "no-ssh*",
];
/// Options of srun and of container runtimes after which a word is not a value.
const SWITCHES: [&str; 24] = [
    "l",
    "u",
    "v",
    "K",
    "C",
    "label",
    "unbuffered",
    "verbose",
    "exclusive",
    "exact",
    "overlap",
    "overcommit",
    "kill-on-bad-exit",
    "pty",
    "whole",
    "no-*",
    "container-mount-home",
    "container-remap-root",
    "container-writable",
    "nv",
    "rocm",
    "cleanenv",
    "containall",
    "writable*",
];

type Flags = Vec<(String, Option<Word>)>;

#[derive(Default)]
pub struct LaunchLine {
    /// As the job file's `launcher` calls it. `None` for torchrun's conventions.
    pub launcher: Option<&'static str>,
    /// The launcher starts a node's ranks, so srun's tasks are not the ranks.
    pub spawns_ranks: bool,
    pub is_in_srun: bool,
    pub procs: Option<Word>,
    pub tasks_per_node: Option<Word>,
    pub nodes: Option<Word>,
    pub max_restarts: Option<Word>,
    pub config: Option<Word>,
    pub options: Vec<Word>,
    pub passes_local_rank: bool,
    pub image: Option<Word>,
    pub mounts: Vec<Word>,
    pub env: Vec<(String, Word)>,
    /// What ran on each node before the program.
    pub before: Vec<Statement>,
    /// The launchers' flags that have no key.
    pub unknown: Vec<String>,
    pub command: Vec<Word>,
}

pub fn is_python(word: &Word) -> bool {
    word.file_name()
        .strip_prefix("python")
        .is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
}

/// 2 for a distributed launcher, 1 for what may be the program, and 0 for anything else.
pub fn likelihood(words: &[Word]) -> u8 {
    let all: Vec<_> = words
        .iter()
        .flat_map(|word| shell::commands(&word.as_script()).concat())
        .skip_while(|word| word.assignment().is_some())
        .collect();
    let has = |names: &[&str]| all.iter().any(|word| names.contains(&word.file_name()));
    let starts = [
        "srun",
        "torchrun",
        "accelerate",
        "deepspeed",
        "mpirun",
        "mpiexec",
        "singularity",
        "apptainer",
        "time",
        "exec",
        "env",
        "nohup",
        "uv",
        "bash",
        "eval",
    ];
    let Some(first) = all
        .first()
        .filter(|first| is_python(first) || starts.contains(&first.file_name()))
    else {
        return 0;
    };
    if has(&[
        "torchrun",
        "torch.distributed.run",
        "torch.distributed.launch",
        "accelerate.commands.launch",
        "mpirun",
        "mpiexec",
    ]) || has(&["accelerate"]) && has(&["launch"])
        || has(&["deepspeed"]) && !has(&["pip"])
    {
        2
    } else {
        u8::from(
            !has(&["pip", "venv", "hostname", "nvidia-smi", "mkdir"])
                && (first.is("srun")
                    || all
                        .iter()
                        .any(|word| word.file_name().ends_with(".py") || word.is("-m"))),
        )
    }
}

/// Takes flags off the front of `words`, up to the first word that is no flag's value.
fn take_flags(words: &mut Vec<Word>, takes_value: impl Fn(&str, &Word) -> bool) -> Flags {
    let mut flags = Flags::new();
    while words
        .first()
        .is_some_and(|word| word.start().starts_with('-'))
    {
        let word = words.remove(0);
        let (typed, mut value) = word
            .split_at_equals()
            .map_or((word.start(), None), |(name, value)| (name, Some(value)));
        let name = typed.trim_start_matches('-').replace('_', "-");
        if value.is_none()
            && words
                .first()
                .is_some_and(|next| !next.start().starts_with('-') && takes_value(&name, next))
        {
            value = Some(words.remove(0));
        }
        flags.push((name, value));
    }
    flags
}

fn is_value(flag: &str, next: &Word) -> bool {
    let is_attached = flag.len() > 1
        && flag[flag.ceil_char_boundary(1)..]
            .bytes()
            .all(|byte| byte.is_ascii_digit());
    let is_program = is_python(next)
        || next.file_name().ends_with(".py")
        || likelihood(std::slice::from_ref(next)) > 1
        || next.is("bash");
    !is_attached
        && !is_program
        && !rankrun_text::matches_any(&SWITCHES, flag)
        && !["m", "module"].contains(&flag)
}

impl LaunchLine {
    /// `expand` puts the words of the variables that hold a part of a command in their place.
    pub fn read(words: Vec<Word>, expand: &dyn Fn(&[Word]) -> Vec<Word>) -> Self {
        let mut line = Self {
            command: words,
            ..Self::default()
        };
        for _ in 0..64 {
            if line.command.len() < 2 || !line.take_wrapper(expand) {
                break;
            }
        }
        line
    }

    fn take_wrapper(&mut self, expand: &dyn Fn(&[Word]) -> Vec<Word>) -> bool {
        let (first, second) = (self.command[0].clone(), self.command[1].as_script());
        let module = self
            .command
            .iter()
            .take(4)
            .position(|word| {
                word.start().starts_with("torch.distributed.")
                    || word.is("accelerate.commands.launch")
            })
            .filter(|_| is_python(&first));
        let mut drop_words = |count: usize| drop(self.command.drain(..count));
        match (first.assignment(), first.file_name(), second.as_str()) {
            (Some((name, value)), ..) => {
                drop_words(1);
                self.env.push((name.into(), value));
            }
            (_, "time" | "exec" | "env" | "nohup" | "eval", _) => drop_words(1),
            (_, "srun", _) => {
                drop_words(1);
                self.take_srun();
            }
            (_, "singularity" | "apptainer", "exec" | "run") => {
                drop_words(2);
                self.take_container();
            }
            (_, "bash" | "sh", "-c" | "-lc") if self.command.len() > 2 => {
                let mut inner = shell::statements(&self.command[2].as_script());
                let Some(launch) = (0..inner.len())
                    .max_by_key(|at| likelihood(&expand(&inner[*at].words)))
                    .filter(|at| !inner[*at].words.is_empty())
                else {
                    return false;
                };
                self.command = expand(&inner[launch].words);
                self.before.extend(inner.drain(..launch));
                self.unknown
                    .extend(inner.drain(1..).map(|after| after.text));
            }
            (_, "mpirun" | "mpiexec", _) => {
                let program = self
                    .command
                    .iter()
                    .position(|word| is_python(word) || word.start().starts_with("./"))
                    .unwrap_or(self.command.len() - 1);
                self.unknown.extend(
                    self.command
                        .drain(..program)
                        .map(|word| word.as_script())
                        .reduce(|line, word| line + " " + &word),
                );
                (self.launcher, self.is_in_srun) = (Some("mpi"), true);
            }
            (_, "torchrun", _) => self.take_launcher(1, None),
            (_, "accelerate", "launch") => self.take_launcher(2, Some("accelerate")),
            (_, "deepspeed", _) => self.take_launcher(1, Some("deepspeed")),
            _ if let Some(at) = module => {
                self.passes_local_rank = self.command[at].is("torch.distributed.launch");
                self.take_launcher(
                    at + 1,
                    self.command[at]
                        .start()
                        .starts_with("accelerate")
                        .then_some("accelerate"),
                );
            }
            _ => return false,
        }
        !self.spawns_ranks
    }

    fn take_srun(&mut self) {
        self.is_in_srun = true;
        let mut flags = take_flags(&mut self.command, is_value);
        // A variable that the script computes may hold further options.
        while let [Word(first), next, ..] = &self.command[..]
            && matches!(
                first[..],
                [shell::Piece::Variable {
                    is_quoted: false,
                    ..
                }]
            )
            && (next.start().starts_with('-')
                && self
                    .command
                    .iter()
                    .any(|word| is_python(word) || word.is("torchrun"))
                || likelihood(&self.command[1..]) > 1)
        {
            self.unknown
                .push(format!("srun {}", self.command.remove(0).as_script()));
            flags.extend(take_flags(&mut self.command, is_value));
        }
        for (name, value) in flags {
            let long = name
                .chars()
                .next()
                .filter(|_| {
                    name.len() == 1
                        || name
                            .get(1..)
                            .is_some_and(|count| count.parse::<u32>().is_ok())
                })
                .and_then(long_name);
            match (long.unwrap_or(&name), value) {
                ("container-image", value) => self.image = value,
                ("container-mounts", value) => self.mounts.extend(value),
                ("ntasks-per-node", value) => self.tasks_per_node = value,
                (
                    "nodes" | "ntasks" | "jobid" | "wait" | "kill-on-bad-exit" | "label"
                    | "unbuffered" | "export" | "l" | "u",
                    _,
                ) => {}
                (name, _) => self.unknown.push(format!("srun --{name}")),
            }
        }
    }

    fn take_container(&mut self) {
        for (name, value) in take_flags(&mut self.command, |flag, next| {
            is_value(flag, next) && flag != "e" && !next.file_name().ends_with(".sif")
        }) {
            match name.as_str() {
                "B" | "bind" => self.mounts.extend(value),
                "nv" | "rocm" => {}
                _ => self.unknown.push(format!("apptainer --{name}")),
            }
        }
        self.image = (self.command.len() > 1).then(|| self.command.remove(0));
    }

    fn take_launcher(&mut self, length: usize, launcher: Option<&'static str>) {
        self.command.drain(..length);
        (self.launcher, self.spawns_ranks) = (launcher, true);
        let by_table = |name: &str| {
            FLAGS
                .iter()
                .find(|flag| flag.name == name && launcher.is_none())
                .map(|flag| flag.value.is_some())
        };
        let mut lead = vec![Word::text("python")];
        for (name, value) in take_flags(&mut self.command, |name, next| {
            by_table(name).unwrap_or_else(|| is_value(name, next) && name != "multi-gpu")
        }) {
            self.passes_local_rank &= name != "use-env";
            match name.as_str() {
                "nproc-per-node" | "nproc" | "num-gpus" => self.procs = value,
                "nnodes" | "num-nodes" | "num-machines" => self.nodes = value,
                "max-restarts" => self.max_restarts = value,
                "config-file" => self.config = value,
                "m" | "module" => lead.push(Word::text("-m")),
                "no-python" => lead.clear(),
                _ if rankrun_text::matches_any(&PLACEMENT, &name) => {}
                _ if launcher == Some("accelerate") => self.options.extend(
                    [Word::text(&format!("--{}", name.replace('-', "_")))]
                        .into_iter()
                        .chain(value),
                ),
                _ => self.unknown.push(format!("--{name}")),
            }
        }
        self.command.splice(..0, lead);
    }
}
