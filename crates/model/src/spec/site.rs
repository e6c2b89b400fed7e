//! What a job asks of its cluster: Slurm's options, a container, and pods.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

/// A long option of `sbatch` or `srun`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlurmOption {
    pub name: String,
    pub value: Option<String>,
}

impl SlurmOption {
    /// The value of the last of `options` that has this name.
    pub fn value_in<'a>(options: &'a [Self], name: &str) -> Option<&'a str> {
        options
            .iter()
            .rfind(|option| option.name == name)?
            .value
            .as_deref()
    }
}

impl fmt::Display for SlurmOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "--{}={value}", self.name),
            None => write!(f, "--{}", self.name),
        }
    }
}

/// The pods of a group, where the job is submitted to Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kubernetes {
    pub image: String,
    pub gpus_per_node: Option<u32>,
    /// Where rankrun is in the image.
    pub rankrun: Option<String>,
    pub shm_size: Option<u64>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// It is merged over the pod's `spec`.
    pub pod: serde_json::Value,
    /// It is merged over the Job's `spec`.
    pub job: serde_json::Value,
}

impl Kubernetes {
    /// The variables that `pod` gives its containers.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let containers = ["containers", "initContainers"]
            .into_iter()
            .filter_map(|key| self.pod[key].as_array())
            .flatten();
        let variables = containers
            .filter_map(|container| container["env"].as_array())
            .flatten();
        variables.filter_map(|variable| variable["name"].as_str().zip(variable["value"].as_str()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    /// An absolute path or a registry reference.
    pub image: String,
    pub mounts: Vec<Mount>,
    /// `None` takes Pyxis where `srun` has it.
    pub runtime: Option<Runtime>,
    pub options: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    Pyxis,
    Apptainer,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    #[serde(with = "rankrun_text::os")]
    pub source: PathBuf,
    #[serde(with = "rankrun_text::os")]
    pub target: PathBuf,
    pub read_only: bool,
}

impl Mount {
    /// Where a path inside the container is on the host.
    pub fn on_host(mounts: &[Self], path: &Path) -> PathBuf {
        let under = mounts
            .iter()
            .filter_map(|mount| Some((mount, path.strip_prefix(&mount.target).ok()?)));
        under
            .max_by_key(|(mount, _)| &mount.target)
            .map_or_else(|| path.into(), |(mount, rest)| mount.source.join(rest))
    }
}
