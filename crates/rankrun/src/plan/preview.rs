//! A launch as a value, from the functions that a run calls. What only a run can know stands in
//! angle brackets.

use crate::plan::variables::Table;
use anyhow::{Result, anyhow};
use rankrun_agent::hardware;
use rankrun_agent::steps::{self, Inspector};
use rankrun_model::PythonEnvironment;
use rankrun_model::spec::{ProcCount, SetupAction};
use rankrun_plan::roles::gpus::GpuClaims;
use rankrun_plan::{JobStep, Scope, activation};
use rankrun_scheduler::{GroupLaunch, Launch};
use std::path::PathBuf;

use rankrun_model::{
    Address, Assignment, Attempt, NodeFacts, NodeRank, RankPlan, RunId, RunInfo, Stage,
};
use rankrun_plan::{
    AttemptSetup, JobSize, LaunchMode, Node, RankRequest, Step, assign, drafts, prepare,
};
use rankrun_sys::process;
use std::collections::btree_map::{BTreeMap, Entry};
use std::io;

const MOST_RANKS: u64 = 1_000_000;

/// A node's name, and the slots that a host list gives it.
type PlannedNode = (String, Option<u32>);

fn planned_nodes(mode: &LaunchMode) -> Vec<PlannedNode> {
    let most = |size: &JobSize| {
        if let JobSize::Nodes { max, .. } = size {
            *max as usize
        } else {
            1
        }
    };
    match mode {
        LaunchMode::Local => vec![(process::host_name(), None)],
        LaunchMode::Allocated { nodes, size } | LaunchMode::Ssh { nodes, size } => nodes
            .iter()
            .take(most(size))
            .map(|host| (host.name.clone(), host.slots))
            .collect(),
        LaunchMode::Join(join_settings) => {
            let name = |position: usize| match join_settings.named_nodes.get(position) {
                Some(node) => node.clone(),
                None if join_settings.claim == RankRequest::NodeRank(position as u32) => {
                    process::host_name()
                }
                None => format!("<node {position}>"),
            };
            (0..most(&join_settings.size))
                .map(|position| (name(position), None))
                .collect()
        }
    }
}

pub fn first_attempt() -> Stage {
    Stage::Before {
        attempt: Attempt(0),
        node_rank: NodeRank(0),
        nodes: 1,
        resumed: false,
        checkpoint: None,
        endpoints: None,
    }
}

/// What a step that changes something would leave. `false` for one that can be taken as it is.
fn assume(inspector: &Inspector, step: &Step, facts: &mut NodeFacts) -> bool {
    let scope = Scope {
        group: &inspector.group,
        run: &inspector.run,
        facts,
        position: None,
    };
    match step {
        Step::Enter => facts.cwd = scope.start_dir().into(),
        Step::MakeElasticDir { parent, .. } => {
            facts.elastic_dir = Some(
                parent
                    .as_deref()
                    .unwrap_or("<temporary folder>".as_ref())
                    .join("<run>"),
            )
        }
        Step::Job(step) => match &**step {
            JobStep::Setup(setup) => match (
                steps::job::named_environment(&setup.action, &scope),
                &setup.action,
            ) {
                (Some(PythonEnvironment::Venv(prefix)), _) => {
                    facts.set_up(activation::venv(&prefix, &facts.env))
                }
                (_, SetupAction::Uv(_) | SetupAction::Limit(_) | SetupAction::Show(_)) => {}
                _ => facts.prepared.incomplete = true,
            },
            JobStep::Before(_) => facts.prepared.incomplete = true,
            JobStep::FindPython if inspector.group.container.is_some() => {
                facts.python = Some("python".into())
            }
            // The environment may not exist yet.
            JobStep::FindPython if facts.prepared.setup.0.contains_key("VIRTUAL_ENV") => {
                let env = scope.environment();
                let Some(prefix) = env
                    .get("VIRTUAL_ENV")
                    .filter(|_| !env.contains_key("PYTHON_EXEC"))
                else {
                    return false;
                };
                facts.python = Some(rankrun_text::to_path(prefix).join("bin/python"));
            }
            _ => return false,
        },
        _ => return false,
    }
    true
}

/// The facts that a node's steps would leave, if it were like this machine.
fn predict_facts(
    launch: &Launch,
    inspector: &Inspector,
    host: &str,
    alone: bool,
) -> Result<NodeFacts> {
    let mut facts = NodeFacts {
        host: host.into(),
        env: launch.env.clone(),
        run_state: launch.state.clone(),
        ..NodeFacts::default()
    };
    facts.prepared.now = inspector.run.started.as_second();
    let stages = [Stage::Setup, first_attempt()];
    for step in stages
        .iter()
        .flat_map(|stage| prepare(&inspector.group, stage, inspector.slots, alone))
    {
        let needs_python =
            step == Step::FindPython || step == Step::Job(JobStep::FindPython.into());
        if !assume(inspector, &step, &mut facts)
            && let Err(cause) = inspector.take(&step, &mut facts)
            && !needs_python
        {
            return Err(anyhow!(
                "{}; to plan for another machine, give --nproc-per-node a number",
                cause.error.unwrap_or(cause.what)
            ));
        } else if needs_python {
            facts.python.get_or_insert("python".into());
        }
    }
    facts.prepared.checkpoint = newest_checkpoint(inspector, &facts);
    Ok(facts)
}

/// As things stand on this machine. A plan runs none of the job's commands.
fn newest_checkpoint(inspector: &Inspector, facts: &NodeFacts) -> Option<String> {
    let spec = inspector.group.checkpoints.clone()?;
    let path = Scope {
        group: &inspector.group,
        run: &inspector.run,
        facts,
        position: None,
    }
    .path(&spec.dir);
    let directory = rankrun_checkpoint::Directory {
        path,
        spec,
        command: Box::new(|_| Err(io::ErrorKind::Unsupported.into())),
    };
    let name = directory.newest().ok()?;
    Some(
        name.map(|name| rankrun_text::from_os(directory.path.join(rankrun_text::to_path(&name))))
            .unwrap_or_default(),
    )
}

fn placeholder_run(launch: &Launch) -> Result<RunInfo> {
    let id = RunId::try_from("RUN-ID".to_owned())?;
    let mut run = RunInfo {
        id,
        uuid: RunId::unknown(),
        dir: PathBuf::new(),
        started: jiff::Timestamp::now(),
    };
    run.dir = rankrun_plan::run_dir(&launch.job, &launch.state, &run, &launch.env)
        .unwrap_or("<run directory>".into());
    Ok(run)
}

/// Nodes share their facts, unless their slots or GPUs differ, or setup names the host.
type RankClass = (Option<String>, Option<u32>, Option<GpuClaims>);

pub struct Preview<'a> {
    launch: &'a Launch,
    group: GroupLaunch<'a>,
    run: RunInfo,
    facts: BTreeMap<RankClass, NodeFacts>,
    nodes: Vec<(String, RankClass, Assignment)>,
    /// Ranks are given their hardware.
    places: bool,
}

impl<'a> Preview<'a> {
    pub fn new(launch: &'a Launch, group: GroupLaunch<'a>) -> Result<Self> {
        let (spec, planned_nodes, mut run) = (
            group.spec,
            planned_nodes(group.mode),
            placeholder_run(launch)?,
        );
        if spec.role.is_some() {
            run.dir = rankrun_rundir::RunDir::at(&run.dir)
                .of_role(&spec.name)
                .path()
                .into();
        }
        let by_host = spec.setup_fields().contains(&"host");
        let class_of = |at: usize, (host, slots): &PlannedNode| {
            (
                by_host.then(|| host.clone()),
                *slots,
                launch.gpu_claims_of(group.id, at).cloned(),
            )
        };
        let (mut facts, mut sizes) = (BTreeMap::new(), Vec::new());
        for (at, node) in planned_nodes.iter().enumerate() {
            let own = match facts.entry(class_of(at, node)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let inspector = Inspector {
                        group: spec.clone().into(),
                        run: run.clone(),
                        slots: node.1,
                        python: None,
                        gpu_claims: new.key().2.clone(),
                    };
                    new.insert(predict_facts(
                        launch,
                        &inspector,
                        &node.0,
                        planned_nodes.len() == 1,
                    )?)
                }
            };
            sizes.push((own.procs, None));
        }
        let ranks: u64 = sizes.iter().map(|(procs, _)| u64::from(*procs)).sum();
        if ranks > MOST_RANKS {
            return Err(anyhow!(
                "a plan of {ranks} ranks is past the limit of {MOST_RANKS}\n  hint: plan for fewer nodes, with --nnodes"
            ));
        }
        let endpoint = group.mode.store_endpoint(spec);
        // Where nodes are sorted by name, this one's own address need not be the first's.
        let is_first =
            !matches!(group.mode, LaunchMode::Join(join) if join.claim == RankRequest::ByName);
        let address = endpoint
            .address
            .filter(|address| is_first || address.is_loopback());
        let (address, port) = (
            address.or_else(|| endpoint.is_private.then(Address::loopback)),
            endpoint.port,
        );
        let setup = AttemptSetup {
            attempt: Attempt(0),
            restarts: 0,
            address: address.unwrap_or_else(Address::unknown),
            port: port.unwrap_or(0),
            store: facts.values().next().map_or_else(
                || spec.store_owner(&launch.env),
                |facts| {
                    rankrun_plan::Scope {
                        group: spec,
                        run: &run,
                        facts,
                        position: None,
                    }
                    .store_owner()
                },
            ),
        };
        let node = |((at, node), assignment): ((usize, &PlannedNode), _)| {
            (node.0.clone(), class_of(at, node), assignment)
        };
        let nodes = planned_nodes
            .iter()
            .enumerate()
            .zip(assign(&setup, &sizes))
            .map(node)
            .collect();
        let machine = &spec.bind.machine;
        let has_no_gpu = || {
            *machine == Default::default()
                && steps::count_procs(ProcCount::Gpu, machine, &launch.env).is_err()
        };
        let fits = |facts| hardware::placements(spec, &run, facts).is_ok();
        let places =
            !spec.behaviour.finds_nodes || facts.values().take(1).all(fits) || !has_no_gpu();
        if !places {
            rankrun_sys::report(
                "warning: there is no GPU here to place ranks on; see --host-facts",
            );
        }
        Ok(Self {
            launch,
            group,
            run,
            facts,
            nodes,
            places,
        })
    }

    pub fn rank_count(&self) -> u32 {
        self.nodes
            .first()
            .map_or(0, |(.., assignment)| assignment.world_size)
    }

    /// Plans the first `count` ranks and shows each to `visit`, without secrets and with its
    /// variables apart.
    pub fn each_rank(
        &self,
        count: u32,
        mut visit: impl FnMut(&RankPlan, &Table) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let (group, run) = (self.group.spec, &self.run);
        let masker = self.launch.job.masker(&self.launch.env);
        let (mut table, mut argv) = (Table::new(&masker), (Vec::new(), Vec::new()));
        for alike in self.nodes.chunk_by(|a, b| a.1 == b.1) {
            let known = &self.facts[&alike[0].1];
            let mut facts = known.clone();
            for (host, _, assignment) in alike {
                facts.host.clone_from(host);
                if self.places {
                    facts.placements = hardware::placements(group, run, &facts)?;
                }
                let in_agent_step = self.group.mode.has_agent_step();
                for draft in drafts(Node {
                    group,
                    run,
                    facts: &facts,
                    assignment,
                    in_agent_step,
                }) {
                    let mut rank = draft?;
                    if rank.rank.0 >= count {
                        return Ok(());
                    }
                    table.update(&known.prepared.setup, std::mem::take(&mut rank.variables));
                    if rank.argv != argv.0 {
                        argv = (rank.argv.clone(), masker.command(&rank.argv));
                    }
                    rank.argv.clone_from(&argv.1);
                    visit(&rank, &table)?;
                }
            }
        }
        Ok(())
    }
}
