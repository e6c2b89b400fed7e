//! Files: text that users write, who may read ours, and how long to wait for any.

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

/// The text, however an editor saved it, with `\n` at the end of each line.
pub fn read_text(path: &Path, largest: u64) -> io::Result<String> {
    read_text_from(std::fs::File::open(path)?, largest)
}

pub fn read_text_from(source: impl Read, largest: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(largest + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > largest {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("it is past the limit of {}", rankrun_text::size(largest)),
        ));
    }
    Ok(rankrun_text::decode(&bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// How long a file system may stall before rankrun goes on without it.
pub fn stall_timeout() -> Duration {
    static TIMEOUT: LazyLock<Duration> = LazyLock::new(|| {
        let chosen = std::env::var("RANKRUN_DISK_TIMEOUT").ok();
        chosen
            .and_then(|text| rankrun_text::parse_duration(&text).ok())
            .unwrap_or(Duration::from_secs(300))
    });
    *TIMEOUT
}

/// Makes a directory with its parents. One that is made directly in a directory that all users
/// share, such as `/tmp`, is closed to the others.
pub fn create_dirs(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let shared = [
        "/tmp".into(),
        "/var/tmp".into(),
        "/dev/shm".into(),
        std::env::temp_dir(),
    ];
    let is_in_shared = |folder: &&Path| shared.iter().any(|shared| folder.parent() == Some(shared));
    for folder in path.ancestors().filter(is_in_shared) {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
    }
    std::fs::create_dir_all(path)
}

/// Calls `act` with a short path for `name` in `dir`, since a socket's path may have only 107 bytes.
pub fn with_short_path<T>(
    dir: &Path,
    name: &str,
    act: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    use std::os::fd::AsRawFd;
    let dir = std::fs::File::open(dir)?;
    act(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).as_ref())
}

/// Options for a file that only its owner may read.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).write(true).mode(0o600);
    options
}

/// Whether logs should make room for the job's own files.
pub fn is_nearly_full(path: &Path) -> bool {
    nix::sys::statvfs::statvfs(path).is_ok_and(|disk| {
        disk.blocks() > 0 && disk.blocks_available() * disk.fragment_size() < 1 << 30
    })
}

/// At most the last `longest` bytes. It starts at a whole line, since half of a secret would not be recognised.
pub fn read_end(path: &Path, longest: u64) -> io::Result<String> {
    let (mut file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
    let start = file.metadata()?.len().saturating_sub(longest);
    io::Seek::seek(&mut file, io::SeekFrom::Start(start))?;
    file.take(longest).read_to_end(&mut bytes)?;
    let text = rankrun_text::decode(&bytes);
    Ok(match start {
        0 => text.into(),
        _ => text.split_once('\n').unwrap_or_default().1.into(),
    })
}
