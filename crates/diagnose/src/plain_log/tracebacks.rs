//! Python's tracebacks, also where several are interleaved or a paste lacks the start.

use super::prefix::Origin;
use crate::exit_error::is_exception;
use crate::signatures::number_after;
use std::collections::{HashMap, VecDeque};

pub const TRACEBACK: &str = "Traceback (most recent call last)";
pub const TRIGGERS: [&str; 9] = [
    TRACEBACK,
    NATIVE_EXCEPTION,
    "Exception ignored",
    "Exception in thread",
    "Error: ",
    "Exception: ",
    "\", line ",
    "terminated with the following error",
    "Error executing job",
];
/// C++ prints this before the message of an exception that nothing caught.
pub const NATIVE_EXCEPTION: &str = "what():  ";
const KEPT_FRAMES: usize = 8;
const MOST_OPEN: usize = 200_000;
const MOST_DETAILS: u8 = 4;
/// The exception that follows replaces the one before, in the same process.
const CHAINS: [&str; 3] = [
    "During handling of the above exception",
    "The above exception was the direct cause",
    "Original Traceback",
];
/// The next traceback is of a thread, a destructor or a log handler, which ends no process.
const HARMLESS: [&str; 5] = [
    "Exception ignored",
    "Exception in thread",
    "--- Logging error ---",
    "Error in atexit",
    "Task exception was never retrieved",
];
const LAUNCHERS_FILES: [&str; 7] = [
    "distributed/elastic/agent/",
    "distributed/launcher/api.py",
    "distributed/run.py",
    "distributed/launch.py",
    "accelerate/commands/",
    "deepspeed/launcher/",
    "c10d_rendezvous_backend.py",
];

pub struct Exception {
    pub origin: Origin,
    pub text: String,
    pub frames: Vec<String>,
    /// It had frames. Otherwise its line stands alone.
    pub is_traceback: bool,
    /// It went up to the program's first frame, so nothing caught it.
    pub ends_process: bool,
    pub is_chained: bool,
    pub is_launchers: bool,
}

pub enum Reading {
    /// The line belongs to a traceback that is still open, or that does not matter.
    Part,
    Exception(Exception),
    /// It continues the message of this origin's exception.
    Detail(Origin),
    Other,
}

#[derive(Clone, Default)]
struct Open {
    frames: VecDeque<String>,
    has_frames: bool,
    follows_frame: bool,
    ends_process: bool,
    is_chained: bool,
    is_harmless: bool,
    is_launchers: bool,
    /// The rank that a launcher has said it is of.
    rank: Option<u32>,
}

#[derive(Clone, Default)]
pub struct Tracebacks {
    open: HashMap<Origin, Open>,
    /// For each origin whose message may go on: the origin that it was noted under, and how many more lines to take.
    details: HashMap<Origin, (Origin, u8)>,
}

/// A class name that only exceptions have. Any other needs a frame before it.
fn has_exception_name(text: &str) -> bool {
    let class = text
        .split(':')
        .next()
        .unwrap_or_default()
        .rsplit('.')
        .next()
        .unwrap_or_default();
    let has_ending = |ending: &&str| {
        class.ends_with(ending) && (class != "Error" || text.starts_with(char::is_lowercase))
    };
    is_exception(text)
        && ["Error", "Exception", "Interrupt", "BdbQuit"]
            .iter()
            .any(has_ending)
}

fn could_be_class(text: &str) -> bool {
    let name = text.split(':').next().unwrap_or_default();
    let class = name.rsplit('.').next().unwrap_or_default();
    let is_camel_case = class.starts_with(char::is_uppercase)
        && class.contains(char::is_lowercase)
        && (name != class || class.chars().skip(1).any(char::is_uppercase));
    is_exception(text)
        && (is_camel_case || name != class && (class.ends_with("error") || class == "timeout"))
}

/// NCCL gives its reason after `Last error:`, and many messages only begin on their first line.
fn goes_on(message: &str) -> bool {
    message.trim_end().ends_with(':')
        || ["NCCL error", "nccl"]
            .iter()
            .any(|word| message.contains(word))
}

impl Tracebacks {
    /// `listed_rank` is that of the entry of torchrun's table that is being read.
    pub fn read(&mut self, origin: &Origin, text: &str, listed_rank: Option<u32>) -> Reading {
        let (trimmed, detail) = (text.trim_start(), self.details.remove(origin));
        let starts = |starts: &[&str]| starts.iter().any(|start| trimmed.starts_with(start));
        let is_frame = trimmed.starts_with("File \"") && trimmed.contains("\", line ")
            || trimmed.starts_with('│');
        let spawned = number_after(text, "-- Process ");
        let is_announced = spawned.is_some() || starts(&["Error executing job"]);
        if text.contains(TRACEBACK)
            || is_frame
            || is_announced
            || starts(&CHAINS)
            || starts(&HARMLESS)
        {
            if self.open.len() >= MOST_OPEN {
                return Reading::Part;
            }
            let open = self.open.entry(origin.clone()).or_default();
            open.is_chained |= starts(&CHAINS);
            open.is_harmless |= starts(&HARMLESS);
            open.rank = spawned
                .or(listed_rank.filter(|_| starts(&["traceback :"])))
                .or(open.rank);
            // A traceback that begins in a library's top level was caught there, during its import.
            let is_outermost = trimmed.contains("in _run_module_as_main")
                || trimmed.contains("in <module>") && !trimmed.contains("-packages/");
            // A process that dumps its stacks lists them without a comma before `in`.
            open.ends_process |= is_announced
                || open.rank.is_some()
                || is_frame
                    && is_outermost
                    && (trimmed.contains(", in ") || trimmed.starts_with('│'));
            if is_frame {
                open.is_launchers |= LAUNCHERS_FILES.iter().any(|file| text.contains(file));
                open.push(text);
            }
            return Reading::Part;
        }
        let open = self.open.get_mut(origin);
        let follows_frame = open.as_ref().is_some_and(|open| open.follows_frame);
        let is_named = has_exception_name(trimmed) && (open.is_some() || trimmed.contains(": "));
        if let Some((noted, left)) = detail {
            if left > 1 && (goes_on(text) || text.starts_with('\t')) {
                self.details
                    .insert(origin.clone(), (noted.clone(), left - 1));
            }
            return Reading::Detail(noted);
        } else if is_named || follows_frame && could_be_class(text) {
            return self.close(origin, trimmed);
        }
        match open {
            Some(open) if text.starts_with([' ', '╰']) && open.has_frames => {
                open.push(text);
                Reading::Part
            }
            Some(open) => {
                open.follows_frame = false;
                Reading::Other
            }
            None => Reading::Other,
        }
    }

    fn close(&mut self, origin: &Origin, text: &str) -> Reading {
        let open = self.open.remove(origin).unwrap_or_default();
        if open.is_harmless {
            return Reading::Part;
        }
        let mut noted = origin.clone();
        if let Some(rank) = open.rank {
            noted = Origin {
                rank: Some(rank),
                is_task: false,
                ..noted
            };
        }
        if goes_on(text) && !open.is_launchers && !super::launch::is_wrapper(text) {
            self.details
                .insert(origin.clone(), (noted.clone(), MOST_DETAILS));
        }
        Reading::Exception(Exception {
            origin: noted,
            text: text.into(),
            frames: open.frames.into(),
            is_traceback: open.has_frames,
            ends_process: open.ends_process || text.starts_with("SyntaxError"),
            is_chained: open.is_chained,
            is_launchers: open.is_launchers,
        })
    }
}

impl Open {
    fn push(&mut self, line: &str) {
        (self.has_frames, self.follows_frame) = (true, true);
        self.frames.push_back(line.into());
        self.frames
            .drain(..self.frames.len().saturating_sub(KEPT_FRAMES));
    }
}
