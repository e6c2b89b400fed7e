//! Runs a short command to its end, before a launch has an event loop or where it has none.

use crate::{Ignore, process};
use rankrun_model::Environment;
use rankrun_text as text;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// A busy Slurm controller makes its clients retry for about this long.
pub const TIMEOUT: Duration = Duration::from_secs(180);

pub struct Reply {
    pub succeeded: bool,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn ask(argv: &[impl text::Word], env: &Environment, input: &str) -> io::Result<Reply> {
    run(process::command(argv, env), input, TIMEOUT)
}

/// Files stand in for pipes, so that nothing blocks and no thread is needed.
pub fn run(mut command: Command, input: &str, timeout: Duration) -> io::Result<Reply> {
    process::log_command(&command);
    let (mut stdin, stdout, stderr) = (memory_file()?, memory_file()?, memory_file()?);
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    command
        .stdin(stdin)
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?);
    let (mut child, began) = (
        command
            .spawn()
            .inspect_err(|error| tracing::debug!(%error, "it did not start"))?,
        Instant::now(),
    );
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() < timeout => {
                std::thread::sleep(began.elapsed().min(Duration::from_secs(1)) / 10)
            }
            None => {
                tracing::debug!("it did not answer in time");
                child.kill().and_then(|()| child.wait()).ignore("ending it");
                return Err(crate::timed_out(timeout));
            }
        }
    };
    let reply = Reply {
        succeeded: status.success(),
        stdout: content(&stdout)?,
        stderr: text_of(&stderr)?.trim_end().into(),
    };
    tracing::debug!(stderr = reply.stderr, "it ended with {status}");
    tracing::trace!("its output: {}", text::decode(&reply.stdout));
    Ok(reply)
}

/// A process that still writes to the file shares its offset, so that must not move.
fn content(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

pub fn text_of(file: &File) -> io::Result<String> {
    Ok(text::decode(&content(file)?).into())
}

/// What a command prints, if it succeeds.
pub fn answer(argv: &[impl text::Word], env: &Environment) -> Option<String> {
    ask(argv, env, "").ok()?.into_stdout()
}

/// As [`answer`], within `timeout`.
pub fn stdout_of(command: Command, timeout: Duration) -> Option<String> {
    run(command, "", timeout).ok()?.into_stdout()
}

impl Reply {
    fn into_stdout(self) -> Option<String> {
        self.succeeded.then(|| text::decode(&self.stdout).into())
    }
}

/// A file that no disk ever holds.
pub fn memory_file() -> io::Result<File> {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    Ok(memfd_create("rankrun", MFdFlags::MFD_CLOEXEC)?.into())
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

/// Where `PATH` finds a program.
pub fn on_path(name: &str, env: &Environment) -> Option<PathBuf> {
    let path = text::to_os(env.get("PATH")?);
    std::env::split_paths(&path)
        .map(|folder| folder.join(text::to_os(name)))
        .find(|path| path.is_absolute() && is_executable(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_leaves_a_writers_place_alone() {
        let mut file = memory_file().unwrap();
        file.write_all(b"first").unwrap();
        file.seek_relative(-2).unwrap();
        assert_eq!(text_of(&file).unwrap(), "first");
        assert_eq!(file.stream_position().unwrap(), 3);
    }
}
