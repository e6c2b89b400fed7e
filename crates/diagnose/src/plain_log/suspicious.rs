//! What to say of a log in which no failure is recognised.

use rankrun_model::{Cause, Kind};
use rankrun_text as text;

const LAST_LINES: usize = 12;
const MOST_SHOWN: usize = 5;
const ALARMING: [&str; 12] = [
    "ERROR",
    "Error:",
    "error:",
    "FATAL",
    "Fatal",
    "fatal:",
    "FAILED",
    "CRITICAL",
    "Aborting",
    "Permission denied",
    "No such file or directory",
    "File \"",
];
const ENDS_WELL: [&str; 7] = [
    "done",
    "finished",
    "complete",
    "success",
    "succeeded",
    "saved",
    "exit code 0",
];

/// A line at the level of a warning or below. NCCL reports its errors as warnings.
pub fn is_warning(line: &str) -> bool {
    let start = &line[..line.floor_char_boundary(120)];
    let is_glog = |text: &str| {
        text.strip_prefix(['W', 'I']).is_some_and(|rest| {
            rest.len() > 3 && rest.bytes().take(3).all(|byte| byte.is_ascii_digit())
        })
    };
    let has_level = [
        "WARNING",
        "[INFO]",
        " INFO ",
        "INFO:",
        "[W ",
        " W external/",
        " W tensorflow/",
    ]
    .iter()
    .any(|level| start.contains(level));
    line.contains("Warning: ")
        || has_level
        || start
            .split(['[', ':'])
            .take(4)
            .any(|part| is_glog(part.trim_start()))
}

/// Those of a file's last lines that sound like an error, unless a later one sounds like success.
pub fn among_last(lines: &[String]) -> Vec<String> {
    let is_alarming =
        |line: &&String| !is_warning(line) && ALARMING.iter().any(|word| line.contains(word));
    let ends_well = |line: &&String| {
        !is_alarming(line)
            && ENDS_WELL
                .iter()
                .any(|word| line.to_ascii_lowercase().contains(word))
    };
    let last = lines
        .iter()
        .rev()
        .take(LAST_LINES)
        .take_while(|line| !ends_well(line));
    let mut found: Vec<_> = last.filter(is_alarming).take(MOST_SHOWN).cloned().collect();
    found.reverse();
    found
}

/// The program's own last lines that sound like an error, without the launcher's report.
pub fn beside_a_status(lines: &[String]) -> Vec<String> {
    const OF_LAUNCHERS: [&str; 8] = [
        "elastic",
        "ChildFailedError",
        "error_file",
        " FAILED",
        "Failures:",
        "_FAILURES",
        "first observed failure",
        "srun: ",
    ];
    let is_alarming = |line: &&String| {
        let lower = line.to_ascii_lowercase();
        let is_own =
            !line.starts_with("  ") && !OF_LAUNCHERS.iter().any(|word| line.contains(word));
        is_own
            && !is_warning(line)
            && ["error", "fatal", "fail", "abort"]
                .iter()
                .any(|word| lower.contains(word))
    };
    let found: Vec<_> = lines.iter().filter(is_alarming).cloned().collect();
    found[found.len().saturating_sub(MOST_SHOWN)..].into()
}

pub fn without_cause(suspicious: Vec<String>, survived: u64) -> Cause {
    if !suspicious.is_empty() {
        return Cause::new(Kind::Unknown, "the evidence is thin: the log ends with errors, but none is known to end a job")
            .shown_by(suspicious)
            .advise("These are its most suspicious lines. The job's exit status, or the log of another node, may say more.");
    }
    let caught = (survived > 0).then(|| {
        format!(
            "training went on after {}",
            text::counted(survived, "error")
        )
    });
    let advice = "If the job did fail, it hung or was killed without a word. The scheduler's and the kernel's logs may say more.";
    Cause::new(Kind::Unknown, "the log shows no failure")
        .shown_by(caught.into_iter().collect())
        .advise(advice)
}
