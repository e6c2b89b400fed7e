//! Finds out which code a working directory holds, by asking Git.

use rankrun_model::{Code, Environment};
use rankrun_sys::process;
use sha2::{Digest, Sha256};
use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(10);
/// Of a longer diff only the start is kept. Its hash is of the whole.
const LONGEST_DIFF: u64 = 2 << 20;

/// Starting Git only to learn that there is no repository would slow every launch.
pub fn is_in_repository(dir: &Path) -> bool {
    dir.ancestors().any(|folder| folder.join(".git").exists())
}

/// The first command prints the commit, and the second writes the diff to `output`. Neither changes
/// the repository or follows the user's settings for diffs.
pub fn commands(dir: &Path, env: &Environment, output: &Path) -> [Command; 2] {
    let output = format!("--output={}", rankrun_text::from_os(output));
    let git = |words: &[&str]| {
        let mut command = process::command(&[&["git", "--no-optional-locks"], words].concat(), env);
        command.current_dir(dir);
        command
    };
    [
        git(&["rev-parse", "HEAD"]),
        git(&["diff-index", "-p", "--full-index", &output, "HEAD", "--"]),
    ]
}

/// From what the commands have left. Also gives the diff.
pub fn read(commit: &str, output: &Path) -> std::io::Result<(Code, String)> {
    let (mut file, mut start) = (std::fs::File::open(output)?, Vec::new());
    (&mut file).take(LONGEST_DIFF).read_to_end(&mut start)?;
    let mut hash = digest_io::IoWrapper(Sha256::new_with_prefix(&start));
    std::io::copy(&mut file, &mut hash)?;
    let code = Code {
        commit: commit.trim().into(),
        diff: (!start.is_empty()).then(|| hex::encode(hash.0.finalize())),
    };
    Ok((
        code,
        rankrun_text::from_os(
            <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&start),
        ),
    ))
}

/// For a process without an event loop. `None` outside a repository.
pub fn current(dir: &Path, env: &Environment) -> Option<Code> {
    let output = is_in_repository(dir)
        .then(tempfile::NamedTempFile::new)?
        .ok()?;
    let [commit, diffed] = commands(dir, env, output.path())
        .map(|command| rankrun_sys::command::stdout_of(command, TIMEOUT));
    Some(read(&diffed.and(commit)?, output.path()).ok()?.0)
}
