//! One call of `sbatch`, for a job or for an array of them.

use super::{batch, variables};
use crate::error::Error;
use crate::queue::BatchJob;
use rankrun_model::Environment;
use rankrun_model::spec::{SlurmOption, paths};
use rankrun_sys::{Ignore, command};
use rankrun_text as text;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(PartialEq)]
pub struct Batch {
    options: Vec<SlurmOption>,
    /// These outdo the `SBATCH_*` variables.
    typed: Vec<String>,
    /// The caller's environment with the job's secrets, which the script must not hold.
    env: Environment,
}

/// A path as an `--output` pattern.
pub fn output_in(dir: &Path, pattern: &str) -> String {
    format!(
        "{}/{pattern}",
        text::from_os(dir)
            .replace('%', "%%")
            .replace(BatchJob::JOB_ID, "%j")
    )
}

impl Batch {
    pub fn new(job: &BatchJob, default_output: &str, caller: &Environment) -> Self {
        let (mut options, mut env) = (batch::options(job.job, default_output), caller.clone());
        batch::export_secrets(&mut options, &mut env, job.secrets.clone());
        variables::leave_job(&mut env);
        let mut batch = Self {
            options,
            typed: job.typed.iter().map(|option| option.name.clone()).collect(),
            env,
        };
        if !job.after.is_empty() {
            batch.depend_on(format!("afterok:{}", job.after.join(":")));
            // By default such a job would wait for ever if the other one fails.
            batch.set("kill-on-invalid-dep", "yes".into());
        }
        batch
    }

    pub fn of_one(job: &BatchJob, caller: &Environment) -> Self {
        Self::new(job, &output_in(job.run_dir, "slurm.out"), caller)
    }

    pub fn set(&mut self, name: &str, value: String) {
        self.options.retain(|option| option.name != name);
        self.options.push(SlurmOption {
            name: name.into(),
            value: Some(value),
        });
        self.typed.push(name.into());
    }

    pub fn depend_on(&mut self, condition: String) {
        let earlier =
            SlurmOption::value_in(&self.options, "dependency").map(|earlier| format!("{earlier},"));
        self.set("dependency", earlier.unwrap_or_default() + &condition);
    }

    pub fn script(&self, jobs: &[&str]) -> Result<String, Error> {
        let rankrun =
            std::env::current_exe().map_err(Error::io("cannot find the rankrun binary"))?;
        batch::script(&self.options, &rankrun, jobs)
    }

    fn needs_id(&self) -> bool {
        self.log_folders("1") != self.log_folders("2")
    }

    /// Whether each task of an array would have a log of its own, in a directory that can be made beforehand.
    pub fn suits_an_array(&self) -> bool {
        let patterns = ["output", "error"]
            .map(|name| SlurmOption::value_in(&self.options, name).unwrap_or_default());
        !self.needs_id()
            && patterns
                .iter()
                .all(|pattern| !pattern.contains("%A") || pattern.contains("%a"))
    }

    /// As [`Self::log_files`], with `None` for a name that only the running job knows.
    pub fn logs(&self, job_id: &str) -> Vec<Option<PathBuf>> {
        self.log_files(job_id)
            .into_iter()
            .map(|file| Some(file).filter(|file| !file.ends_with("%")))
            .collect()
    }

    /// Gives the job's id, and its cluster if that is not this host's own. `None` where the options only asked for a test.
    pub fn submit(&self, jobs: &[&str]) -> Result<Option<(String, Option<String>)>, Error> {
        let (script, needs_id) = (self.script(jobs)?, self.needs_id());
        let mut argv = vec!["sbatch".to_owned(), "--parsable".into()];
        argv.extend(
            self.options
                .iter()
                .filter(|option| self.typed.contains(&option.name))
                .map(ToString::to_string),
        );
        if needs_id {
            argv.push("--hold".into());
        } else {
            self.create_log_folders("1")?;
        }
        let reply = command::ask(&argv, &self.env, &script).map_err(Error::io(
            "cannot run sbatch; submit from a host that has Slurm",
        ))?;
        if !reply.stderr.is_empty() {
            writeln!(std::io::stderr(), "{}", reply.stderr).ignore("showing what sbatch said");
        }
        let said = text::decode(&reply.stdout);
        let mut ids = said.lines().map(|line| {
            line.trim()
                .split_once(';')
                .map_or((line.trim(), None), |(id, cluster)| (id, Some(cluster)))
        });
        let Some((job_id, cluster)) =
            ids.rfind(|(id, _)| reply.succeeded && id.parse::<u64>().is_ok())
        else {
            return if reply.succeeded && self.has("test-only") {
                Ok(None)
            } else {
                Err(Error::Refused("Slurm"))
            };
        };
        if needs_id {
            self.create_log_folders(job_id)
                .inspect_err(|_| drop(command::answer(&["scancel", job_id], &self.env)))?;
            if !self.has("hold")
                && command::answer(&["scontrol", "release", job_id], &self.env).is_none()
            {
                return Err(Error::Command(format!(
                    "job {job_id} is submitted but still held; run `scontrol release {job_id}`"
                )));
            }
        }
        Ok(Some((job_id.into(), cluster.map(String::from))))
    }

    fn has(&self, name: &str) -> bool {
        self.options.iter().any(|option| option.name == name)
    }

    /// The files of stdout and stderr, where they can be told before the job runs.
    fn log_files(&self, job_id: &str) -> Vec<PathBuf> {
        let option = |name| SlurmOption::value_in(&self.options, name);
        let user = self
            .env
            .get("USER")
            .or(self.env.get("LOGNAME"))
            .map_or("", String::as_str);
        let file = |(variable, name)| {
            let pattern = self
                .env
                .get(variable)
                .map(String::as_str)
                .or(option(name))?;
            let path = batch::log_path(pattern, job_id, option("job-name")?, user);
            // The directory may be known although the file's name is not.
            let folder = || {
                Some(
                    batch::log_path(
                        &text::from_os(paths::directory_of(pattern)),
                        job_id,
                        option("job-name")?,
                        user,
                    )? + "/%",
                )
            };
            Some(paths::absolute(
                &text::to_path(&path.or_else(folder)?),
                &text::to_path(option("chdir")?),
                &Environment::new(),
            ))
        };
        [("SBATCH_OUTPUT", "output"), ("SBATCH_ERROR", "error")]
            .into_iter()
            .filter_map(file)
            .collect()
    }

    fn log_folders(&self, job_id: &str) -> Vec<PathBuf> {
        self.log_files(job_id)
            .iter()
            .filter_map(|file| Some(file.parent()?.into()))
            .collect()
    }

    /// Slurm fails a job in silence if the directory of its log is missing.
    fn create_log_folders(&self, job_id: &str) -> Result<(), Error> {
        self.log_folders(job_id).iter().try_for_each(|folder| {
            rankrun_sys::files::create_dirs(folder).map_err(Error::io(format!(
                "cannot create the log directory {}",
                folder.display()
            )))
        })
    }
}
