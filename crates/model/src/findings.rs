//! What the checks of a node found.

use rankrun_text::ParseError;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use rankrun_text as text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    GpuCount,
    GpuAnswers,
    GpuMemoryUsed,
    GpuEcc,
    Rdma,
    Interface,
    Reach,
    Workdir,
    Program,
    FreeSpace,
    Memlock,
    OpenFiles,
    ClockSkew,
    Versions,
    /// The user's own.
    Run,
    /// The job's own setup, where `rankrun doctor` finds that it fails.
    Setup,
    /// A real all-reduce, which only `rankrun doctor` runs.
    Collective,
}

impl Check {
    /// Those that a launch runs, with their names in a job file.
    pub const BEFORE_LAUNCH: [(Self, &'static str); 15] = [
        (Self::GpuCount, "gpu_count"),
        (Self::GpuAnswers, "gpu_answers"),
        (Self::GpuMemoryUsed, "gpu_memory_used"),
        (Self::GpuEcc, "gpu_ecc"),
        (Self::Rdma, "rdma"),
        (Self::Interface, "interface"),
        (Self::Reach, "reach"),
        (Self::Workdir, "workdir"),
        (Self::Program, "program"),
        (Self::FreeSpace, "free_space"),
        (Self::Memlock, "memlock"),
        (Self::OpenFiles, "open_files"),
        (Self::ClockSkew, "clock_skew"),
        (Self::Versions, "versions"),
        (Self::Run, "run"),
    ];

    pub fn name(self) -> &'static str {
        let named = Self::BEFORE_LAUNCH
            .into_iter()
            .find(|(check, _)| *check == self);
        let of_doctor = if self == Self::Setup {
            "setup"
        } else {
            "collective"
        };
        named.map_or(of_doctor, |(_, name)| name)
    }

    pub fn is_about_gpus(self) -> bool {
        self <= Self::GpuEcc
    }
}

impl FromStr for Check {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let named = Self::BEFORE_LAUNCH
            .into_iter()
            .find(|(_, name)| *name == text);
        named.map(|(check, _)| check).ok_or_else(|| {
            let names = Self::BEFORE_LAUNCH.map(|(_, name)| name).join(", ");
            ParseError::invalid(text, format!("a check; there are {names}"))
        })
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A check that did not pass.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub host: String,
    pub check: Check,
    /// False when the check could not run, so that nothing is known either way.
    pub ran: bool,
    pub what: String,
    pub remedy: String,
    /// Whether the job may not start with it. A node sets this for what no job should run with.
    pub stops: bool,
}

impl Finding {
    pub fn failed(host: &str, check: Check, what: String, remedy: &str) -> Self {
        Self {
            host: host.into(),
            check,
            ran: true,
            what,
            remedy: remedy.into(),
            stops: false,
        }
    }

    pub fn not_run(host: &str, check: Check, why: String, remedy: &str) -> Self {
        Self {
            ran: false,
            ..Self::failed(host, check, format!("could not be checked: {why}"), remedy)
        }
    }
}

/// All findings as one table. Nodes with the same finding share a row.
pub fn report(findings: &[Finding]) -> String {
    let mut hosts = BTreeMap::<_, Vec<&str>>::new();
    for Finding {
        host,
        check,
        what,
        remedy,
        stops,
        ..
    } in findings
    {
        hosts
            .entry((!stops, check, what, remedy))
            .or_default()
            .push(host);
    }
    let mut rows = vec![
        ["NODE", "CHECK", "RESULT", "FINDING AND REMEDY"]
            .map(String::from)
            .to_vec(),
    ];
    for ((only_warns, check, what, remedy), mut hosts) in hosts {
        hosts.sort_by(|a, b| text::natural_order(a, b));
        hosts.dedup();
        let result = if only_warns { "warning" } else { "failed" };
        let mut start = [nodes(&hosts), check.to_string(), result.into()];
        for line in what
            .lines()
            .map(String::from)
            .chain([format!("-> {remedy}")])
        {
            rows.push(
                std::mem::take(&mut start)
                    .into_iter()
                    .chain([line])
                    .collect(),
            );
        }
    }
    rankrun_text::table(rows)
}

fn nodes(hosts: &[&str]) -> String {
    match hosts {
        [first, second, more @ ..] if more.len() > 1 => {
            format!("{first},{second} and {} more", more.len())
        }
        _ => hosts.join(","),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_findings_share_a_row_and_failures_come_first() {
        let port =
            |host| Finding::failed(host, Check::Rdma, "mlx5_0 is DOWN".into(), "Plug it in.");
        let own = Finding {
            stops: true,
            ..Finding::failed("n3", Check::Run, "one\ntwo".into(), "Mend it.")
        };
        let expected = "\
NODE    CHECK  RESULT   FINDING AND REMEDY
n3      run    failed   one
                        two
                        -> Mend it.
n9,n10  rdma   warning  mlx5_0 is DOWN
                        -> Plug it in.
";
        assert_eq!(report(&[port("n10"), own, port("n9")]), expected);
    }
}
