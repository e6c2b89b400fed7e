//! Gathers what the checks need from file systems and the kernel.

use rankrun_model::health::{Storage, SystemFacts};
use rankrun_model::spec::Program;
use rankrun_model::{Environment, RankPlan};
use rankrun_plan::{Node, Scope};
use rankrun_sys::hardware::resources;
use rankrun_text as text;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use std::path::{Path, PathBuf};

/// Owns all that it needs, so that a thread can be left behind with it on a stuck mount.
pub struct Questions {
    root: PathBuf,
    workdir: PathBuf,
    env: Environment,
    needs: BTreeSet<Need>,
    rooms: Vec<(Storage, PathBuf)>,
    /// Only where there are other nodes to compare with.
    python: Option<PathBuf>,
    counts_bus: bool,
    /// The ranks' own.
    memlock: Option<u64>,
    open_files: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Executable {
        name: PathBuf,
        search_path: OsString,
    },
    Script(PathBuf),
}

pub struct Answers {
    pub system_facts: SystemFacts,
    pub packages: BTreeMap<String, String>,
    pub gpus_on_bus: usize,
}

/// The rank's executable, and the script if that is Python with one.
fn needs(
    plan: &RankPlan,
    env: &Environment,
    program: Program,
) -> impl Iterator<Item = Need> + use<> {
    let search_path = plan
        .env
        .get("PATH")
        .cloned()
        .flatten()
        .or(env.get("PATH").cloned());
    let name = PathBuf::from(plan.argv.first().cloned().unwrap_or_default());
    let is_python = name
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"));
    let script = plan
        .argv
        .iter()
        .skip(1)
        .find(|word| *word != "-u")
        .filter(|word| {
            is_python
                && !word.as_encoded_bytes().starts_with(b"-")
                && (program == Program::Script || word.as_encoded_bytes().ends_with(b".py"))
        });
    let script = script.map(|word| Need::Script(word.into()));
    let search_path = text::to_os(search_path.as_deref().unwrap_or("/bin:/usr/bin"));
    [Need::Executable { name, search_path }]
        .into_iter()
        .chain(script)
}

impl Questions {
    pub fn about(node: Node, scope: &Scope, env: &Environment, open_files: u64) -> Self {
        let Node {
            group,
            run,
            facts,
            assignment,
            ..
        } = node;
        // A plan that cannot be made is reported when the ranks are started.
        let plans = group
            .behaviour
            .awaits_checks
            .then(|| rankrun_plan::plan(node).ok())
            .flatten();
        let caches = group.caches.as_ref().map(|caches| scope.path(&caches.root));
        let logs = group.checks.log_dir.as_ref().unwrap_or(&run.dir);
        let rooms = [
            Some((Storage::Shm, "/dev/shm".into())),
            caches.map(|root| (Storage::Caches, root)),
            Some((Storage::Logs, logs.clone())),
        ];
        let limit = |name| {
            facts
                .prepared
                .limits
                .iter()
                .rfind(|limit| limit.resource == name)
                .map(|limit| limit.value)
        };
        Self {
            root: group.bind.machine.root(),
            workdir: facts.cwd.clone(),
            env: env.clone(),
            needs: plans
                .iter()
                .flatten()
                .flat_map(|plan| needs(plan, env, group.command.program))
                .collect(),
            rooms: rooms.into_iter().flatten().collect(),
            python: (assignment.nodes > 1)
                .then(|| {
                    facts
                        .python
                        .clone()
                        .or_else(|| crate::steps::python::find(env, None))
                })
                .flatten(),
            counts_bus: group.checks.only || group.checks.needs_gpus,
            memlock: limit("memlock").unwrap_or_else(resources::locked_memory_limit),
            open_files: limit("nofile").map_or(open_files, |set| set.unwrap_or(u64::MAX)),
        }
    }

    pub fn answer(self) -> Answers {
        let interfaces = rankrun_sys::hardware::interfaces().into_iter();
        let up =
            interfaces.filter(|(_, interface)| interface.is_up && !interface.addresses.is_empty());
        // Only the coordinator's host writes logs, and others may not have that directory.
        let rooms = self
            .rooms
            .iter()
            .filter(|(room, path)| *room != Storage::Logs || path.exists());
        let free_space = rooms.map(|(room, path)| {
            (
                *room,
                path.clone(),
                resources::free_space(path).map_err(|error| error.to_string()),
            )
        });

        Answers {
            system_facts: SystemFacts {
                nics: rankrun_sys::hardware::rdma_nics(&self.root),
                nccl_conf: rankrun_sys::hardware::nccl_conf(&self.root, &self.env, &self.workdir),
                interfaces_up: up.map(|(name, _)| name).collect(),
                has_workdir: self.workdir.is_dir(),
                missing_programs: self
                    .needs
                    .iter()
                    .filter_map(|need| self.missing(need))
                    .collect(),
                free_space: free_space.collect(),
                memlock: self.memlock,
                open_files: self.open_files,
            },
            packages: self
                .python
                .as_deref()
                .map(rankrun_sys::hardware::package_versions)
                .unwrap_or_default(),
            gpus_on_bus: if self.counts_bus {
                rankrun_sys::hardware::gpus_on_bus(&self.root).len()
            } else {
                0
            },
        }
    }

    fn missing(&self, need: &Need) -> Option<String> {
        let runs = |path: &Path| rankrun_sys::command::is_executable(&self.workdir.join(path));
        match need {
            Need::Script(name) => (!self.workdir.join(name).exists())
                .then(|| format!("the script {}", name.display())),
            Need::Executable { name, search_path } => {
                let is_there = if name.components().count() > 1 {
                    runs(name)
                } else {
                    std::env::split_paths(search_path).any(|dir| runs(&dir.join(name)))
                };
                (!is_there).then(|| format!("an executable {}", name.display()))
            }
        }
    }
}
