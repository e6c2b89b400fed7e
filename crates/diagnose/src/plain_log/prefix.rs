//! Who printed a line, from what launchers and libraries put before it.

use crate::signatures::number_after;
use regex::Regex;
use std::sync::LazyLock;

/// The time that CI systems and `kubectl logs --timestamps` put before each line.
static TIME: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^[0-9-]{10}T[0-9:.]{8,}(?:Z|[+-][0-9:]+) "));
/// Ray's and vLLM's workers, as in `(TaskRunner pid=41, ip=10.0.0.2) `.
static WORKER: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\([^()]*\bpid=(?<pid>[0-9]+)[^()]*\) ?"));
/// vLLM's logger repeats this before each line of a traceback.
static LOGGED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^ERROR [0-9-]{5} [0-9:.]{8,} \[?[^ \]]+\] ?"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("it is tested")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    pub rank: Option<u32>,
    /// The rank is PyTorch's own `[rank3]:`, which is global.
    pub by_torch: bool,
    /// The rank is the number of an srun task, which may be a launcher.
    pub is_task: bool,
    pub host: Option<String>,
    /// Tells apart speakers whose rank is not known.
    pub label: String,
}

impl Origin {
    /// Adds what a library's message says of its process.
    pub fn with_hints(mut self, text: &str) -> Self {
        let named = ["[Rank ", " Rank ", "invoked on rank "];
        self.rank = self
            .rank
            .or_else(|| named.iter().find_map(|marker| number_after(text, marker)));
        // NCCL's lines read `host:pid:thread [device] file NCCL WARN …`, after an optional time.
        let process = text.split_once(" NCCL WARN").and_then(|(start, _)| {
            let is_process = |word: &&str| {
                word.matches(':').count() == 2 && word.starts_with(char::is_alphabetic)
            };
            start.split_whitespace().find(is_process)?.rsplit_once(':')
        });
        if let Some((process, _)) = process {
            self.host = process.split(':').next().map(String::from);
            self.label = process.into();
        }
        self
    }
}

fn without_space(text: &str) -> &str {
    text.strip_prefix(' ').unwrap_or(text)
}

/// A host name as pdsh prints it. Exceptions and log levels have capitals, and tools no digits.
fn is_host(word: &str) -> bool {
    let is_plain = word
        .chars()
        .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c));
    is_plain
        && word.contains(|c: char| c.is_ascii_digit())
        && !word.starts_with("slurmstepd")
        && !word.starts_with("python")
}

pub fn split(line: &str) -> (Origin, &str) {
    let line = &line[TIME.find(line).map_or(0, |time| time.end())..];
    let (mut origin, mut rest) = (Origin::default(), line);
    if let Some(worker) = WORKER.captures(line) {
        (origin.label, rest) = (worker["pid"].into(), &line[worker[0].len()..]);
        origin.rank = [" rank=", "Worker_TP"]
            .iter()
            .find_map(|marker| number_after(&worker[0], marker));
    } else if let Some((word, text)) = line.split_once(": ") {
        // `srun --label`, or the host under DeepSpeed's pdsh.
        if let Ok(task) = word.trim_start().parse() {
            (origin.rank, origin.is_task, rest) = (Some(task), true, text);
        } else if is_host(word) {
            (origin.host, rest) = (Some(word.into()), text);
        }
    }
    while let Some((tag, text)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        let name = tag.trim_end_matches(|c: char| c.is_ascii_digit());
        let Ok(number) = tag[name.len()..].parse() else {
            break;
        };
        let tagged = ["<stdout>:", "<stderr>:"]
            .iter()
            .find_map(|stream| text.strip_prefix(stream));
        match (name, tagged, text.strip_prefix(':')) {
            (_, Some(text), _) => (origin.rank, origin.is_task, rest) = (Some(number), false, text),
            ("rank", _, Some(text)) => {
                origin = Origin {
                    rank: Some(number),
                    by_torch: true,
                    is_task: false,
                    label: String::new(),
                    ..origin
                };
                rest = without_space(text);
            }
            // torchrun's `--tee` gives the role and the local rank.
            (_, _, Some(text)) => {
                origin.label = format!("{:?}", origin.rank);
                (origin.rank, origin.is_task, rest) = (Some(number), false, text);
            }
            _ => break,
        }
    }
    if let Some(level) = LOGGED.find(rest) {
        // A process may log a traceback, and then print it again as it dies.
        origin.label.push_str(" log");
        rest = &rest[level.end()..];
    }
    (origin, rest)
}
