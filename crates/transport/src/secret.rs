//! The secret that keys a job's connections, and where launchers that others start get it.

use rankrun_model::Environment;
use rankrun_sys::Ignore;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const KEY_FILE: &str = ".local/state/rankrun/key";
const LARGEST_KEY: u64 = 4096;

/// It is never printed, recorded or put on a command line.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secret {
    text: String,
    /// Names the user and the job, and is no secret. It tells a node of this job with the wrong
    /// secret from a node of another job.
    pub(crate) job: u64,
}

impl Secret {
    pub fn generate() -> io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self {
            text: hex::encode(bytes),
            job: 0,
        })
    }

    /// A secret for another program, which reveals nothing of this one.
    pub fn derive(&self, purpose: &str) -> String {
        hex::encode(Sha256::digest(format!("{purpose}\0{}", self.text)))
    }

    pub(crate) fn key(&self) -> [u8; 32] {
        Sha256::digest(&self.text).into()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("other users can open the key {}\n  hint: delete it, so that rankrun makes a new one, or set RANKRUN_TOKEN", .0.display())]
    Exposed(PathBuf),
    #[error("cannot read the key {}: {why}\n  hint: delete it, or set RANKRUN_TOKEN", .path.display())]
    Unreadable { path: PathBuf, why: io::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Where a launcher's secret comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum SecretSource {
    Token,
    KeyFile(PathBuf),
    /// There is no home directory to keep a key in, so no other launcher has the secret.
    Nowhere,
}

impl SecretSource {
    /// Whether other hosts may have a secret of their own without anybody's mistake.
    pub fn may_be_unshared(&self) -> bool {
        match self {
            Self::Token => false,
            Self::KeyFile(path) => !path.with_extension("shared").exists(),
            Self::Nowhere => true,
        }
    }

    /// Notes that another host has proved the secret.
    pub fn mark_shared(&self) {
        if let Self::KeyFile(path) = self
            && self.may_be_unshared()
        {
            fs::write(path.with_extension("shared"), "").ignore("noting that hosts share the key");
        }
    }
}

/// Of launchers that race on a shared home directory, one makes the file, and all read that.
fn create_key(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(Secret::generate()?.text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}

/// `None` where there is no key and none can be made.
fn read_key(path: &Path) -> Result<Option<String>, KeyError> {
    if !path.exists() {
        create_key(path).ignore("making the key");
    }
    let Ok(metadata) = fs::metadata(path) else {
        return Ok(None);
    };
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(KeyError::Exposed(path.into()));
    }
    let unreadable = |why| KeyError::Unreadable {
        path: path.into(),
        why,
    };
    match rankrun_sys::files::read_text(path, LARGEST_KEY)
        .map_err(unreadable)?
        .trim()
    {
        "" => Err(unreadable(io::Error::other("it is empty"))),
        key => Ok(Some(key.into())),
    }
}

/// The secret of a launcher that someone else started. It may wait for a file system.
pub fn shared_secret(env: &Environment, job_key: &str) -> Result<(Secret, SecretSource), KeyError> {
    // A token from a file or a Kubernetes secret often ends in a newline.
    let variable = |name: &str| {
        env.get(name)
            .map(|value| value.trim())
            .filter(|value| !value.is_empty())
    };
    let key_file = variable("HOME").map(|home| rankrun_text::to_path(home).join(KEY_FILE));
    let (text, source) = if let Some(token) = variable("RANKRUN_TOKEN") {
        (token.into(), SecretSource::Token)
    } else if let Some(path) = key_file
        && let Some(key) = read_key(&path)?
    {
        (key, SecretSource::KeyFile(path))
    } else {
        (Secret::generate()?.text, SecretSource::Nowhere)
    };
    let digest = Sha256::digest(format!("{} {job_key}", rankrun_sys::process::user_id()));
    let job = u64::from_le_bytes(std::array::from_fn(|at| digest[at]));
    Ok((Secret { text, job }, source))
}
