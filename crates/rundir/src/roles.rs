//! The records of a job's roles. Each replica has a run directory of its own inside the job's.

use crate::error::{Error, Result};
use crate::{NewRun, RunDir};
use rankrun_model::RunInfo;
use rankrun_model::spec::{JobDraft, Role};

pub(crate) const FOLDER: &str = "roles";

/// One replica of a role.
#[derive(Clone, Debug)]
pub struct RoleDir {
    pub name: String,
    pub role: Role,
    /// It is empty until the job has begun.
    pub dir: RunDir,
}

impl RunDir {
    pub fn of_role(&self, name: &str) -> Self {
        Self::at(self.path().join(FOLDER).join(name))
    }

    /// For a role's record, that of its job.
    pub fn of_whole_job(&self) -> Self {
        let folder = self
            .path()
            .parent()
            .filter(|folder| folder.ends_with(FOLDER));
        folder
            .and_then(|folder| folder.parent())
            .map(Self::at)
            .filter(Self::is_known)
            .unwrap_or(self.clone())
    }

    /// In the order of the job file. `job` is this run's.
    pub fn roles_of(&self, job: &JobDraft) -> Vec<RoleDir> {
        if job.roles.is_empty() {
            return Vec::new();
        }
        let groups = job.finish().groups.into_iter();
        groups
            .filter_map(|group| {
                Some(RoleDir {
                    dir: self.of_role(&group.name),
                    name: group.name,
                    role: group.role?,
                })
            })
            .collect()
    }

    /// Empty for a job without roles.
    pub fn roles(&self) -> Vec<RoleDir> {
        self.roles_of(&self.job().unwrap_or_default().load().0)
    }
}

impl NewRun {
    /// A requeued job continues the record that its role has.
    pub fn for_role(&self, name: &str) -> Result<Self> {
        let dir = self.dir.of_role(name);
        let (info, events) = match dir.first_start() {
            Some(info) if info.id == self.info.id => (info, crate::resume::reopen(&dir)),
            _ => (
                RunInfo {
                    uuid: crate::runs::new_uuid(),
                    dir: dir.path().into(),
                    ..self.info.clone()
                },
                crate::runs::claim(dir.path()),
            ),
        };
        let events = events.map_err(Error::file("make", dir.path()))?;
        Ok(Self {
            dir,
            info,
            retention: self.retention,
            warning: None,
            events,
        })
    }
}
