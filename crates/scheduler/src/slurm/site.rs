//! What a launcher must know of its Slurm site and its allocation before it starts a step.

use super::job::{QUERY_TIMEOUT, SlurmJob};
use super::status::Resources;
use crate::error::Error;
use rankrun_model::Environment;
use rankrun_model::spec::PortRange;
use rankrun_sys::{command, process};
use serde::{Deserialize, Serialize};

/// Before this release, `--overlap` shared only CPUs, so a second step waited for ever.
const OVERLAP_SHARES_EVERYTHING: (u32, u32) = (22, 5);

/// A field is `None` where Slurm did not say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Site {
    version: Option<(u32, u32)>,
    /// How Slurm finds a step's processes, as in `proctrack/cgroup`.
    proctrack: Option<String>,
    /// A firewall must let nodes connect to these ports, or `srun` would not work.
    pub(crate) srun_ports: Option<PortRange>,
    pub(crate) default_pmi: Option<String>,
    pub(crate) cluster: Option<String>,
    /// The most tasks that a job array may have.
    pub(crate) largest_array: Option<usize>,
    pub(crate) resources: Option<Resources>,
}

impl Site {
    pub(crate) fn ask(env: &Environment) -> Self {
        let status = SlurmJob::of(env).and_then(|job| job.status_blocking(QUERY_TIMEOUT));
        let site = Self {
            resources: status.and_then(|status| status.resources),
            ..Self::configured(env)
        };
        tracing::debug!(?site, "asked Slurm");
        site
    }

    /// Without any job's resources.
    pub(crate) fn configured(env: &Environment) -> Self {
        Self::parse(
            &command::stdout_of(
                process::command(&["scontrol", "show", "config"], env),
                QUERY_TIMEOUT,
            )
            .unwrap_or_default(),
        )
    }

    /// Reads the output of `scontrol show config`.
    fn parse(config: &str) -> Self {
        let value = |wanted: &str| {
            let mut pairs = config.lines().filter_map(|line| line.split_once('='));
            let (_, value) = pairs.find(|(key, _)| key.trim() == wanted)?;
            Some(value.trim()).filter(|value| !["(null)", "none"].contains(value))
        };
        let version = || {
            let mut parts = value("SLURM_VERSION")?.split('.').map(str::parse);
            Some((parts.next()?.ok()?, parts.next()?.ok()?))
        };
        let most_tasks = value("SchedulerParameters").and_then(|list| {
            list.split(',')
                .find_map(|item| item.strip_prefix("max_array_tasks="))
        });
        Self {
            version: version(),
            cluster: value("ClusterName").map(String::from),
            largest_array: value("MaxArraySize")
                .into_iter()
                .chain(most_tasks)
                .filter_map(|count| count.parse().ok())
                .min(),
            proctrack: value("ProctrackType").map(String::from),
            srun_ports: value("SrunPortRange").and_then(|range| range.parse().ok()),
            default_pmi: value("MpiDefault").map(String::from),
            resources: None,
        }
    }

    /// Whether a process outlives the first of its step, since Slurm loses sight of orphans.
    pub(crate) fn spares_orphans(&self) -> bool {
        self.proctrack.as_deref() == Some("proctrack/linuxproc")
    }

    /// Fails where two steps cannot share a node's GPUs and memory.
    pub(crate) fn check_steps_can_overlap(&self) -> Result<(), Error> {
        let (least_year, least_month) = OVERLAP_SHARES_EVERYTHING;
        match self.version {
            Some(version @ (year, month)) if version < OVERLAP_SHARES_EVERYTHING => {
                Err(Error::Usage(format!(
                    "Slurm {least_year}.{least_month:02} or later is needed, and this is {year}.{month:02}"
                )))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_configuration_is_read() {
        let set = "MpiDefault   = pmix\nSLURM_VERSION = 21.08.8\nSrunPortRange = 60001-63000";
        let site = Site::parse(set);
        assert_eq!(site.srun_ports, "60001-63000".parse().ok());
        assert_eq!(site.default_pmi.as_deref(), Some("pmix"));
        assert!(
            site.check_steps_can_overlap()
                .unwrap_err()
                .to_string()
                .contains("21.08")
        );
        let unset = Site::parse("MpiDefault = (null)\nSrunPortRange = 0-0");
        assert_eq!(unset, Site::default());
    }
}
