//! Output, as `rankrun why` reads it from a file and as an agent reads it from a rank.

#![no_main]

use rankrun_diagnose::{LogScan, ProgressTracker, Signatures, Tail, output_tail, step_line};
use rankrun_model::spec::Restart;
use rankrun_model::{Channel, ExitStatus, Rank};
use std::sync::LazyLock;
use std::time::Duration;

/// Making one takes far longer than reading an input.
static NEW_SCAN: LazyLock<LogScan> =
    LazyLock::new(|| LogScan::new(Signatures::default(), Default::default()).unwrap());

libfuzzer_sys::fuzz_target!(|log: &[u8]| {
    let mut scan = NEW_SCAN.clone();
    let restart = Restart {
        bad_losses: Some(2),
        ..Restart::default()
    };
    let mut progress = ProgressTracker::new(&restart, None, "n1");
    let mut tail = Tail::default();
    // Reads end anywhere, also inside a character.
    for piece in log.chunks(61) {
        scan.push(piece);
        progress.handle_output(Rank(0), Channel::Stderr, piece);
        tail.push(Duration::ZERO, Channel::Stderr, piece);
    }
    assert!(!scan.cause().what.contains('\x1b'));
    let lines = tail.lines(&Default::default());
    output_tail(
        &lines,
        ExitStatus::Code(1),
        Some(log),
        Duration::ZERO,
        Signatures::default(),
    );
    for line in rankrun_text::decode(log).lines() {
        step_line::read_built_in(line);
    }
});
