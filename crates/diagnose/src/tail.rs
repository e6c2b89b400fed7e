//! The end of a rank's output, in bounded memory.

use rankrun_model::Channel;
use rankrun_model::secrets::Masker;
use std::collections::VecDeque;
use std::time::Duration;

/// Kept of each channel: enough for a C++ stack trace after the message that matters.
const KEPT_BYTES: usize = 16 << 10;
const KEPT_CHUNKS: usize = 512;
const LONGEST_LINE: usize = 500;
/// A pipe holds 16 pages, and Arm servers have pages of 64 KiB.
const LARGEST_BACKLOG: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// When its last byte arrived.
    pub at: Duration,
    pub channel: Channel,
    pub text: String,
}

#[derive(Default)]
struct Ring {
    chunks: VecDeque<(Duration, Vec<u8>)>,
    bytes: usize,
    /// It may begin in the middle of a line.
    is_cut: bool,
}

/// Output that was waiting on stdout when stderr was read.
struct Backlog {
    since: Duration,
    most_bytes: usize,
}

#[derive(Default)]
pub struct Tail {
    rings: [Ring; 2],
    backlog: Option<Backlog>,
}

impl Tail {
    /// Notes that stdout had unread output when stderr was read. That output counts as the earlier,
    /// since it would otherwise suggest that the program went on after an error.
    pub fn stdout_is_behind(&mut self, at: Duration) {
        self.backlog = Some(Backlog {
            since: self.backlog.as_ref().map_or(at, |backlog| backlog.since),
            most_bytes: LARGEST_BACKLOG,
        });
    }

    pub fn stdout_has_caught_up(&mut self) {
        self.backlog = None;
    }

    pub fn push(&mut self, mut at: Duration, channel: Channel, bytes: &[u8]) {
        if channel == Channel::Stdout
            && let Some(backlog) = &mut self.backlog
        {
            at = backlog.since;
            backlog.most_bytes = backlog.most_bytes.saturating_sub(bytes.len());
            self.backlog.take_if(|backlog| backlog.most_bytes == 0);
        }
        let ring = &mut self.rings[channel as usize];
        let kept = &bytes[bytes.len().saturating_sub(KEPT_BYTES)..];
        ring.bytes += kept.len();
        ring.is_cut |= kept.len() < bytes.len();
        ring.chunks.push_back((at, kept.to_vec()));
        while let Some((_, oldest)) = ring.chunks.front()
            && (ring.bytes - oldest.len() >= KEPT_BYTES || ring.chunks.len() > KEPT_CHUNKS)
        {
            ring.bytes -= oldest.len();
            ring.is_cut = !oldest.ends_with(b"\n") || kept.len() < bytes.len();
            ring.chunks.pop_front();
        }
    }

    /// The lines of both channels in the order of arrival, as a terminal would have left them.
    pub fn lines(&self, masker: &Masker) -> Vec<Line> {
        let mut lines = Vec::new();
        for (ring, channel) in self.rings.iter().zip(Channel::BOTH) {
            let (mut open, mut is_cut) = (Vec::new(), ring.is_cut);
            for (index, (at, chunk)) in ring.chunks.iter().enumerate() {
                let mut pieces = chunk.split_inclusive(|byte| *byte == b'\n').peekable();
                while let Some(piece) = pieces.next() {
                    open.extend_from_slice(piece);
                    let last = index + 1 == ring.chunks.len() && pieces.peek().is_none();
                    if piece.ends_with(b"\n") || last {
                        // The end of a secret would not be recognised.
                        let cut = if std::mem::take(&mut is_cut) {
                            open.iter()
                                .position(u8::is_ascii_whitespace)
                                .unwrap_or(open.len())
                        } else {
                            0
                        };
                        lines.push(Line {
                            at: *at,
                            channel,
                            text: readable(&open[cut..], masker),
                        });
                        open.clear();
                    }
                }
            }
        }
        lines.retain(|line| !line.text.is_empty());
        lines.sort_by_key(|line| line.at);
        lines
    }
}

/// A line without colours, control characters or what a progress bar wrote over.
pub(crate) fn readable(bytes: &[u8], masker: &Masker) -> String {
    // No more of a line than this is kept, or of the last state of a progress bar.
    let bytes = bytes.trim_ascii_end();
    let bytes = &bytes[memchr::memrchr(b'\r', bytes).map_or(0, |at| at + 1)..];
    let text = rankrun_text::decode(&bytes[..bytes.len().min(8 * LONGEST_LINE)]);
    let mut line = masker.output(&rankrun_text::plain(&text, " "));
    if line.len() > LONGEST_LINE {
        line.replace_range(line.ceil_char_boundary(LONGEST_LINE).., "…");
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn lines_read_as_a_terminal_shows_them() {
        let mut tail = Tail::default();
        for (at, channel, bytes) in [
            (1, Channel::Stderr, &b"10%\r20"[..]),
            (2, Channel::Stdout, b"\x1b[31mred\x1b[0m \xff\r\n\n"),
            (3, Channel::Stderr, b"%\nopen"),
        ] {
            tail.push(Duration::from_secs(at), channel, bytes);
        }
        let texts: Vec<_> = tail
            .lines(&Masker::default())
            .into_iter()
            .map(|line| line.text)
            .collect();
        assert_eq!(texts, ["red \u{fffd}", "20%", "open"]);
    }

    #[test]
    fn a_backlog_on_stdout_comes_before_stderr_and_later_output_does_not() {
        let flood = [&vec![b'\n'; LARGEST_BACKLOG][..], b"before\n"].concat();
        for (backlog, is_emptied) in [(&b"before\n"[..], true), (&flood, false)] {
            let (mut tail, at) = (Tail::default(), Duration::from_secs);
            for (second, line) in [(1, b"error\n"), (2, b"noise\n")] {
                tail.push(at(second), Channel::Stderr, line);
                tail.stdout_is_behind(at(second));
            }
            tail.push(at(3), Channel::Stdout, backlog);
            if is_emptied {
                tail.stdout_has_caught_up();
            }
            tail.push(at(4), Channel::Stdout, b"after\n");
            let lines = tail.lines(&Masker::default());
            let texts = Vec::from_iter(lines.iter().map(|line| line.text.as_str()));
            assert_eq!(texts, ["before", "error", "noise", "after"]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn memory_is_bounded_and_the_end_is_kept(sizes in prop::collection::vec(0..40_000usize, 0..20)) {
            let mut tail = Tail::default();
            for size in sizes {
                tail.push(Duration::ZERO, Channel::Stdout, &vec![b'x'; size]);
            }
            tail.push(Duration::ZERO, Channel::Stdout, b"\nend\n");
            prop_assert!(tail.rings[0].bytes <= 2 * KEPT_BYTES);
            prop_assert_eq!(tail.lines(&Masker::default()).pop().unwrap().text, "end");
        }
    }
}
