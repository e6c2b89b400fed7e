//! Finds the roles of a run that `--role` means.

use anyhow::{Result, bail};
use rankrun_rundir::{RoleDir, RunDir};

#[derive(Clone, Default, clap::Args)]
pub struct RoleChoice {
    /// In a job with roles: this one, or one replica such as server.0
    #[arg(long, value_name = "NAME")]
    pub role: Option<String>,
}

fn names(roles: &[RoleDir]) -> String {
    rankrun_text::listed(&Vec::from_iter(roles.iter().map(|role| &role.name)))
}

impl RoleChoice {
    pub fn includes(&self, role: &rankrun_model::spec::Role) -> bool {
        self.role
            .as_ref()
            .is_none_or(|name| *name == role.name || *name == role.group_name())
    }

    /// Without a name, all of them. It is empty for a job without roles.
    pub fn all(&self, dir: &RunDir) -> Result<Vec<RoleDir>> {
        let (chosen, others): (Vec<_>, Vec<_>) = dir
            .roles()
            .into_iter()
            .partition(|each| self.includes(&each.role));
        match &self.role {
            Some(_) if chosen.is_empty() && others.is_empty() => {
                bail!("--role: {} has no roles", dir.path().display())
            }
            Some(name) if chosen.is_empty() => {
                bail!("unknown role `{name}`; the job has {}", names(&others))
            }
            _ => Ok(chosen),
        }
    }

    /// The records that hold ranks: those of the chosen roles, or the job's own. Each comes with its role's name.
    pub fn records(&self, dir: &RunDir) -> Result<Vec<(Option<String>, RunDir)>> {
        let roles = Vec::from_iter(
            self.all(dir)?
                .into_iter()
                .map(|role| (Some(role.name), role.dir)),
        );
        Ok(if roles.is_empty() {
            vec![(None, dir.clone())]
        } else {
            roles
        })
    }

    /// For a command that is about one set of ranks. Without a name, it is the only role that is no service.
    pub fn one(&self, dir: &RunDir) -> Result<RunDir> {
        let all = self.all(dir)?;
        match Vec::from_iter(
            all.iter()
                .filter(|each| self.role.is_some() || !each.role.service),
        )[..]
        {
            _ if all.is_empty() => Ok(dir.clone()),
            [only] => Ok(only.dir.clone()),
            _ => bail!("name one of {} with --role", names(&all)),
        }
    }
}
