//! Runs several commands at once, and keeps their lines whole.

use crate::Ignore;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

/// A longer line is passed on in parts.
const LONGEST_LINE: u64 = 1 << 20;

fn copy_lines(prefix: &str, from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut from = BufReader::new(from);
    loop {
        let mut line = prefix.as_bytes().to_vec();
        if (&mut from)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)?
            == 0
        {
            return Ok(());
        }
        line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
        to.write_all(&line)?;
    }
}

/// Each command comes with a prefix for its lines. Gives the first exit status that is not 0.
pub fn run(commands: Vec<(String, Command)>) -> io::Result<u8> {
    std::thread::scope(|scope| {
        let mut children = Vec::new();
        for (prefix, mut command) in commands {
            let mut child = command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()?;
            let (Some(stdout), Some(stderr), again) =
                (child.stdout.take(), child.stderr.take(), prefix.clone())
            else {
                continue;
            };
            scope.spawn(move || {
                copy_lines(&prefix, stdout, io::stdout()).ignore("passing output on")
            });
            scope.spawn(move || {
                copy_lines(&again, stderr, io::stderr()).ignore("passing output on")
            });
            children.push(child);
        }
        let codes = children.iter_mut().map(|child| {
            child
                .wait()
                .map(|status| super::exit_status(status).exit_code())
        });
        Ok(codes
            .collect::<io::Result<Vec<_>>>()?
            .into_iter()
            .find(|code| *code != 0)
            .unwrap_or(0))
    })
}
