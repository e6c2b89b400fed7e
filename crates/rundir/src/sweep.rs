//! A sweep's record: its trials, each of which is an ordinary run.

use crate::RunDir;
use crate::dir::lock;
use crate::error::{Error, Result};
use crate::stored::StoredJob;
use jiff::Timestamp;
use rankrun_model::spec::{GroupSpec, JobDraft, JobSpec};
use rankrun_model::{Environment, RunId};
use rankrun_sys::Ignore;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub const PREFIX: &str = "sweep-";
const RECORD: &str = "sweep.json";
const STOPPED: &str = "stopped";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sweep {
    pub format: u32,
    pub id: String,
    pub name: String,
    pub time: Timestamp,
    pub trials: Vec<Trial>,
    /// Beside the runs.
    #[serde(skip)]
    pub dir: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// The swept settings.
    pub settings: Environment,
    pub fingerprint: String,
    /// It may be a run of an earlier sweep, or one that has yet to start.
    pub run: RunId,
}

/// Two jobs that share it compute the same. Where and how long they may run, and the code, do not count.
pub fn fingerprint(job: &StoredJob) -> String {
    let JobDraft {
        job, group, roles, ..
    } = job.load().0;
    let of_roles = roles
        .iter()
        .map(|role| serde_json::json!([decisive(&job, role), role.role]).to_string());
    let whole: String = [decisive(&job, &group).to_string()]
        .into_iter()
        .chain(of_roles)
        .collect();
    hex::encode(&Sha256::digest(whole)[..16])
}

fn decisive(job: &JobSpec, group: &GroupSpec) -> serde_json::Value {
    let settings: Environment = group
        .settings
        .iter()
        .map(|setting| (setting.name.clone(), setting.value.to_string()))
        .collect();
    let hooks = [&group.hooks.once, &group.hooks.before]
        .map(|hooks| Vec::from_iter(hooks.iter().map(|hook| &hook.run)));
    let image = group
        .kubernetes
        .as_ref()
        .map(|pods| &pods.image)
        .or(group.container.as_ref().map(|container| &container.image));
    let workdir = rankrun_text::from_os(&job.workdir);
    serde_json::json!([
        job.name,
        workdir,
        group.command,
        group.arguments,
        settings,
        group.env,
        group.env_files,
        hooks,
        image,
        group.nodes,
        group.procs_per_node
    ])
}

impl Sweep {
    pub fn open(dir: &Path) -> Option<Self> {
        let sweep = serde_json::from_slice(&fs::read(dir.join(RECORD)).ok()?).ok()?;
        Some(Self {
            dir: fs::canonicalize(dir).ok()?,
            ..sweep
        })
    }

    /// The oldest first.
    pub fn list(env: &Environment) -> Vec<Self> {
        let entries = crate::runs::entries(env).filter(|entry| {
            entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(PREFIX.as_bytes())
        });
        let mut sweeps: Vec<_> = entries
            .filter_map(|entry| Self::open(&entry.path()))
            .collect();
        sweeps.sort_by_key(|sweep| sweep.time);
        sweeps
    }

    /// While the file that this gives is open, the sweep [is starting](Self::is_starting) its trials.
    pub fn create(&self) -> Result<File> {
        let create = || {
            rankrun_sys::files::create_dirs(&self.dir)?;
            RunDir::at(&self.dir).write_json(RECORD, self)?;
            File::options().append(true).open(self.dir.join(RECORD))
        };
        let file = create().map_err(Error::file("record the sweep in", &self.dir))?;
        lock(&file, libc::F_OFD_SETLK).ignore("locking the sweep's record");
        Ok(file)
    }

    /// Whether its trials without a record will still start.
    pub fn is_starting(&self) -> bool {
        File::open(self.dir.join(RECORD))
            .and_then(|file| lock(&file, libc::F_OFD_GETLK))
            .is_ok_and(|kind| kind != libc::F_UNLCK)
    }

    pub fn stop_starting(&self) -> io::Result<()> {
        fs::write(self.dir.join(STOPPED), "")
    }

    pub fn is_stopped(&self) -> bool {
        self.dir.join(STOPPED).exists()
    }

    pub fn run_dir(&self, trial: &Trial) -> RunDir {
        let entry = self.dir.with_file_name(trial.run.as_str());
        RunDir::at(fs::read_link(&entry).unwrap_or(entry))
    }

    /// The scheduler's logs stay, as they do in a run directory.
    pub fn remove_record(&self) -> io::Result<()> {
        for name in [STOPPED, "report.html"] {
            fs::remove_file(self.dir.join(name)).ignore("removing a sweep's file");
        }
        fs::remove_file(self.dir.join(RECORD))?;
        fs::remove_dir(&self.dir).ignore("removing a sweep's directory");
        Ok(())
    }
}
