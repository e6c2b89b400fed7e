//! What Ray needs on a node: a token, and a directory whose logs go into the run directory after each attempt.

use crate::context::{Context, run_blocking};
use rankrun_control::wire::Upload;
use rankrun_model::Attempt;
use rankrun_sys::Ignore;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// Of each file, the end is kept.
const LONGEST_LOG: u64 = 4 << 20;
const MOST_BYTES: usize = 64 << 20;

/// Without a token, anyone who reaches the cluster's ports could run code as the job's user.
pub fn authenticate(env: &mut rankrun_model::Environment, secret: &rankrun_transport::Secret) {
    env.entry("RAY_AUTH_MODE".into()).or_insert("token".into());
    if !env.contains_key("RAY_AUTH_TOKEN_PATH") {
        env.entry("RAY_AUTH_TOKEN".into())
            .or_insert(secret.derive("ray"));
    }
}

/// It fails if the directory exists, which another user may have made.
pub fn make_dir(dir: &Path) -> io::Result<()> {
    fs::remove_dir_all(dir).ignore("removing Ray's earlier directory");
    DirBuilder::new().mode(0o700).create(dir)
}

/// Ray's own processes come before its workers, of which there may be thousands.
fn read_logs(dir: &Path) -> io::Result<Vec<(String, String)>> {
    let entries = fs::read_dir(dir.join("session_latest/logs"))?
        .flatten()
        .filter(|entry| entry.path().is_file());
    let mut names = Vec::from_iter(
        entries.map(|entry| (rankrun_text::from_os(entry.file_name()), entry.path())),
    );
    names.sort_by_key(|(name, _)| name.contains("worker"));
    let mut bytes = 0;
    let logs = names.into_iter().filter_map(|(name, path)| {
        Some((name, rankrun_sys::files::read_end(&path, LONGEST_LOG).ok()?))
    });
    Ok(logs
        .take_while(|(_, log)| {
            bytes += log.len();
            bytes <= MOST_BYTES
        })
        .collect())
}

pub async fn keep_logs(context: &Context, attempt: Attempt, dir: PathBuf) {
    let take = move || {
        let logs = read_logs(&dir);
        fs::remove_dir_all(&dir).and(logs)
    };
    for (name, log) in run_blocking(take)
        .await
        .ignore("reading Ray's logs")
        .unwrap_or_default()
    {
        context
            .upload(log.as_bytes(), |base64| Upload::RayLog {
                attempt,
                name: name.clone(),
                base64,
            })
            .await;
    }
}
