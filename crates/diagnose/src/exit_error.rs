//! Finds the error, if any, that ended a rank.

use crate::signatures::number_after;
use crate::{Line, Signatures, step_line};
use rankrun_model::{Channel, ExitStatus, FinalError, Kind, OutputTail};
use std::time::Duration;

const SHOWN_LINES: usize = 12;
/// An error that is followed by this much ordinary output was survived.
const LINES_THAT_SHOW_SURVIVAL: usize = 3;
const TIME_THAT_SHOWS_SURVIVAL: Duration = Duration::from_secs(2);

/// Reads a rank's last lines at its exit. `error_file` is what `@record` wrote, if anything.
pub fn output_tail(
    lines: &[Line],
    status: ExitStatus,
    error_file: Option<&[u8]>,
    now: Duration,
    signatures: Signatures,
) -> OutputTail {
    let classify = |line: &str, age| signatures.classify(without_rank_prefix(line), age);
    let recorded = error_file.and_then(recorded_error);
    let printed = printed_error(lines, status, signatures);
    let mut error = printed.map(|line| FinalError {
        recorded: is_uncaught(line),
        ..classify(&line.text, now.saturating_sub(line.at))
    });
    let mut shown = shown_lines(lines, printed);
    if let Some((message, stack)) = recorded {
        let age = error.as_ref().map_or(Duration::ZERO, |error| error.age);
        // The first line of an NCCL error gives no reason. A later one, which was printed, does.
        let is_vague = message.contains("NCCL error") && signatures.recognise(&message).is_none();
        let reason = error.take_if(|printed| is_vague && printed.kind != Kind::Exception);
        error = Some(FinalError {
            recorded: true,
            ..reason.unwrap_or_else(|| classify(&message, age))
        });
        if printed.is_none() && !stack.is_empty() {
            shown = stack[stack.len().saturating_sub(SHOWN_LINES)..].to_vec();
        }
    }
    if let Some(error) = &mut error {
        let marker = signatures
            .recognise(&error.line)
            .and_then(|s| s.code_after.as_ref());
        error.code = marker.and_then(|marker| {
            lines
                .iter()
                .rev()
                .find_map(|line| number_after(&line.text, marker))
        });
        error.recorded |= error.code.is_some();
        // The library that lost the connection knows its other end, and the exception does not.
        let detail = || {
            lines
                .iter()
                .map(|line| classify(&line.text, error.age))
                .find(|detail| detail.peer.is_some())
        };
        if (error.about_peer || error.line.contains("NCCL"))
            && let Some(detail) = detail()
        {
            *error = FinalError {
                recorded: error.recorded,
                ..detail
            };
        }
    }
    let is_progress = |line: &&Line| {
        Some(*line) != printed
            && !line.text.starts_with("[rank")
            && !crate::loading::announces_resume(&line.text)
    };
    let step = lines
        .iter()
        .rev()
        .filter(is_progress)
        .find_map(|line| step_line::any_step(&line.text));
    OutputTail {
        lines: shown,
        error,
        step,
    }
}

/// The lines up to the error: what follows it is the noise of shutting down.
fn shown_lines(lines: &[Line], error: Option<&Line>) -> Vec<String> {
    let end = lines
        .iter()
        .rposition(|line| Some(line) == error)
        .map_or(lines.len(), |at| at + 1);
    lines[end.saturating_sub(SHOWN_LINES)..end]
        .iter()
        .map(|line| line.text.clone())
        .collect()
}

fn recorded_error(file: &[u8]) -> Option<(String, Vec<String>)> {
    let clipped = |line: &str| line.chars().take(500).collect::<String>();
    let json: serde_json::Value = serde_json::from_slice(file).ok()?;
    let inner = &json["message"];
    let message = inner
        .as_str()
        .or(inner["message"].as_str())?
        .lines()
        .next()?;
    let stack = inner["extraInfo"]["py_callstack"]
        .as_str()
        .unwrap_or_default();
    Some((clipped(message), stack.lines().map(clipped).collect()))
}

/// PyTorch puts `[rank3]: ` before each line of an uncaught exception.
fn without_rank_prefix(line: &str) -> &str {
    let rest = line
        .strip_prefix("[rank")
        .and_then(|rest| rest.split_once("]:"));
    rest.map_or(line, |(_, rest)| rest.strip_prefix(' ').unwrap_or(rest))
}

/// PyTorch adds its prefix only to an exception that nothing caught.
fn is_uncaught(line: &Line) -> bool {
    line.text.starts_with("[rank") && is_exception(without_rank_prefix(&line.text))
}

/// The last error on stderr, unless the program went on after it.
fn printed_error<'a>(
    lines: &'a [Line],
    status: ExitStatus,
    signatures: Signatures,
) -> Option<&'a Line> {
    let is_about_peer = |line: &str| signatures.recognise(line).is_some_and(|s| s.about_peer);
    // An uncaught exception gives 1, unless the interpreter is killed while it shuts down.
    let could_be_uncaught = matches!(status, ExitStatus::Code(1) | ExitStatus::Signal(_));
    let (mut found, mut in_stack, mut ignored, mut chained) = (None::<usize>, false, false, false);
    for (index, line) in lines
        .iter()
        .enumerate()
        .filter(|(_, line)| line.channel == Channel::Stderr)
    {
        let text = without_rank_prefix(&line.text);
        if text.starts_with("Exception ignored") || text.starts_with("Exception in thread") {
            ignored = true;
        } else if text.starts_with("During handling of the above") {
            chained = true;
        } else if text.starts_with("  File \"") {
            in_stack = true;
        } else if in_stack && is_exception(text) {
            // A clean-up that fails in a collective follows from the error that began it.
            let follows = std::mem::take(&mut chained)
                && found.is_some_and(|at| is_about_peer(text) || is_about_peer(&lines[at].text));
            if !ignored && !follows && (could_be_uncaught || signatures.recognise(text).is_some()) {
                found = Some(index);
            }
            (in_stack, ignored) = (false, false);
        } else if !text.starts_with(' ') || !in_stack {
            in_stack = false;
            // A message about a peer says less than the exception that came before it, and the
            // errors that follow a GPU fault say less than the fault.
            let follows_gpu_fault = || {
                let earlier = found.and_then(|at| signatures.recognise(&lines[at].text));
                earlier.is_some_and(|s| s.kind == Kind::GpuFault)
            };
            if !text.contains("Warning: ")
                && signatures
                    .recognise(text)
                    .is_some_and(|s| !s.about_peer || found.is_none())
                && !follows_gpu_fault()
            {
                found = Some(index);
            }
        }
    }
    let (error, later) = lines[found?..].split_first()?;
    let progress: Vec<_> = later
        .iter()
        .filter(|line| line.channel == Channel::Stdout && !line.text.contains(" NCCL INFO "))
        .collect();
    let late = progress
        .last()
        .is_some_and(|line| line.at > error.at + TIME_THAT_SHOWS_SURVIVAL);
    let went_on =
        progress.iter().filter(|line| line.at > error.at).count() >= LINES_THAT_SHOW_SURVIVAL;
    let survived = (late || went_on) && !is_uncaught(error);
    (!survived && !status.succeeded()).then_some(error)
}

/// Whether a line reads `package.SomeError` or `SomeError: message`.
pub(crate) fn is_exception(text: &str) -> bool {
    let name = text.split(':').next().unwrap_or_default();
    let class = name.rsplit('.').next().unwrap_or_default();
    !class.is_empty()
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "._<>".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;
    use rankrun_model::Signal;

    const STACK: &str = "Traceback (most recent call last):\n  File \"t.py\", line 1\n    f()\n";

    /// Lines that start with `>` are stdout. They are a millisecond apart.
    fn error(output: &str, status: ExitStatus) -> Option<(Kind, bool, String)> {
        let line = |(at, text): (u64, &str)| Line {
            at: Duration::from_millis(at),
            channel: if text.starts_with('>') {
                Channel::Stdout
            } else {
                Channel::Stderr
            },
            text: text.into(),
        };
        let lines: Vec<_> = (0..).zip(output.lines()).map(line).collect();
        let error = output_tail(
            &lines,
            status,
            None,
            Duration::from_secs(1),
            Signatures::default(),
        )
        .error?;
        Some((error.kind, error.about_peer, error.line))
    }

    #[test]
    fn the_last_exception_counts() {
        let output =
            format!("{STACK}OSError: a\nDuring handling…\n{STACK}KeyError: 'b'\n[W] bye\n");
        assert_eq!(
            error(&output, ExitStatus::Code(1)),
            Some((Kind::Exception, false, "KeyError: 'b'".into()))
        );
        let at_exit = format!("{output}Exception ignored in: <x>\n{STACK}TypeError: c\n");
        assert_eq!(
            error(&at_exit, ExitStatus::Signal(Signal::TERM)).unwrap().2,
            "KeyError: 'b'"
        );
    }

    #[test]
    fn a_survived_error_does_not() {
        let caught = format!("{STACK}OSError: a\n");
        assert_eq!(error(&caught, ExitStatus::Code(7)), None);
        assert_eq!(
            error(
                &format!("{caught}>step\n>step\n>step\n"),
                ExitStatus::Code(1)
            ),
            None
        );
    }

    #[test]
    fn output_while_shutting_down_does_not_hide_the_error() {
        let uncaught = "[rank0]:   File \"t.py\"\n[rank0]: OutOfMemoryError: CUDA out of memory\n";
        let at_exit = format!("{uncaught}{}", ">closing\n".repeat(5));
        let nccl = format!(
            "{STACK}KeyError: 1\n{}",
            ">n:1:1 [0] NCCL INFO x\n".repeat(5)
        );
        let kind = |output| error(output, ExitStatus::Code(1)).unwrap().0;
        assert_eq!(kind(&at_exit), Kind::CudaOom);
        assert_eq!(kind(&nccl), Kind::Exception);
    }

    #[test]
    fn a_reset_points_at_a_peer_only_in_a_collective() {
        let gloo = "[rank0]:   File \"t.py\"\n[rank0]: RuntimeError: [gloo/pair.cc] Connection reset by peer";
        assert!(error(gloo, ExitStatus::Code(1)).unwrap().1);
        let download = format!("{STACK}ConnectionResetError: [Errno 104] Connection reset by peer");
        assert!(!error(&download, ExitStatus::Code(1)).unwrap().1);
    }

    #[test]
    fn an_abort_does_not_hide_the_gpu_fault_before_it() {
        let output = "what():  CUDA error: uncorrectable ECC error encountered\n\
            Aborting process on rank 0 due to error - timeout watchdog detected operation error";
        let (kind, ..) = error(output, ExitStatus::Signal(Signal::ABRT)).unwrap();
        assert_eq!(kind, Kind::GpuFault);
    }

    #[test]
    fn error_files_are_read_in_both_shapes() {
        for file in [
            r#"{"message":"E: x"}"#,
            r#"{"message":{"message":"E: x\ny"}}"#,
        ] {
            let words = output_tail(
                &[],
                ExitStatus::Code(1),
                Some(file.as_bytes()),
                Duration::ZERO,
                Signatures::default(),
            );
            assert_eq!(
                words.error.map(|error| (error.line, error.recorded)),
                Some(("E: x".into(), true))
            );
        }
        assert_eq!(
            output_tail(
                &[],
                ExitStatus::Code(1),
                Some(b"{\"mess"),
                Duration::ZERO,
                Signatures::default()
            )
            .error,
            None
        );
    }
}
