//! The agent's dealings with its machine: placing ranks, checking the node, and monitoring it.

mod machine;
mod monitor;
mod own_checks;
mod preflight;

mod system_facts;

pub use machine::{describe, gpu_count, placements, with_nccl_conf};

use crate::context::{Context, run_blocking};
use rankrun_model::hardware::Gpu;
use rankrun_model::health::{GpuHealth, GpuStatuses};
use rankrun_model::spec::ProcCount;
use rankrun_model::{Cause, Environment, Kind, NodeFacts, RunInfo, Stage};
use rankrun_plan::hardware::{gpus_in_use, needs_placing};
use rankrun_plan::{Scope, activation};
use rankrun_text as text;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long the driver gets to take back the memory of an attempt that has ended.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
const RELEASE_POLL: Duration = Duration::from_millis(100);

/// Lasts as long as its agent.
pub struct NodeHealth {
    context: Rc<Context>,
    /// The kernel completes a visitor's connection, so nothing is ever accepted or read here.
    listener: RefCell<Option<tokio::net::TcpListener>>,
    /// By GPU, the memory that no process accounted for when this job first looked.
    unclaimed_at_first: OnceCell<BTreeMap<u32, u64>>,
    /// Of the latest attempt.
    faults: RefCell<Option<rankrun_diagnose::GpuFaults>>,
    nodes: Cell<u32>,
    /// The monitor's sampler, once it has found GPUs.
    gpu_sampler: OnceCell<Arc<Mutex<rankrun_sys::hardware::Sampler>>>,
    sample_now: tokio::sync::Notify,
    latest_gpus: RefCell<Vec<rankrun_model::health::GpuSample>>,
}

impl NodeHealth {
    pub fn new(context: &Rc<Context>) -> Rc<Self> {
        Rc::new(Self {
            context: Rc::clone(context),
            listener: RefCell::default(),
            unclaimed_at_first: OnceCell::new(),
            faults: RefCell::default(),
            nodes: Cell::new(1),
            gpu_sampler: OnceCell::new(),
            sample_now: tokio::sync::Notify::new(),
            latest_gpus: RefCell::default(),
        })
    }

    fn scope<'a>(&'a self, run: &'a RunInfo, facts: &'a NodeFacts) -> Scope<'a> {
        Scope {
            group: &self.context.config.group,
            run,
            facts,
            position: None,
        }
    }

    async fn gpu_statuses(&self, env: &Environment) -> Result<GpuStatuses, crate::Error> {
        let (root, env) = (self.context.config.group.bind.machine.root(), env.clone());
        run_blocking(move || rankrun_sys::hardware::query_gpus(&root, &env)).await
    }

    /// Follows the job's own steps of `stage`, since they may change which GPUs are visible.
    pub async fn prepare(
        &self,
        run: &RunInfo,
        stage: &Stage,
        facts: &mut NodeFacts,
    ) -> Result<(), Cause> {
        let group = &self.context.config.group;
        if *stage == Stage::Setup {
            self.warn_of_ranks_on_cpus(run, facts).await;
        }
        if !matches!(stage, Stage::Before { .. }) {
            return Ok(());
        }
        let is_first_attempt = self.faults.borrow().is_none();
        if !is_first_attempt {
            // What the driver has queued belongs to the attempt that is over.
            self.sample_now.notify_one();
            self.await_gpu_memory(&self.scope(run, facts).environment(), gpus_in_use(facts))
                .await;
        }
        if needs_placing(group) {
            let (own_job, run, known) = (group.clone(), run.clone(), facts.clone());
            let placed = run_blocking(move || placements(&own_job, &run, &known)).await;
            facts.placements = placed.map_err(|why| {
                let why = why.to_string();
                let mut lines = why
                    .lines()
                    .map(|line| line.strip_prefix("  ").unwrap_or(line));
                Cause::new(Kind::CheckFailed, lines.next().unwrap_or_default())
                    .on(&facts.host)
                    .shown_by(lines.map(String::from).collect())
            })?;
            let mut nics = facts.placements.iter().filter_map(|each| each.nic.as_ref());
            if is_first_attempt
                && group.bind.nic.is_some()
                && let Some(nic) = nics.find(|nic| nic.needs_nccl_plugin())
            {
                self.context.notice(format!(
                    "warning: bind.nic has no effect on NCCL: {} is neither InfiniBand nor RoCE, \
                     and plugins such as EFA's do not read NCCL_IB_HCA",
                    nic.name
                ));
            }
        }
        Ok(())
    }

    /// `auto` is often a platform's choice, and a GPU job would just run very slowly.
    async fn warn_of_ranks_on_cpus(&self, run: &RunInfo, facts: &NodeFacts) {
        let group = &self.context.config.group;
        let env = self.scope(run, facts).environment();
        if activation::rank_count(group, None, &env) != Ok(Some(ProcCount::Auto)) {
            return;
        }
        let machine = group.bind.machine.clone();
        if let Ok(0) = run_blocking(move || gpu_count(&machine, &env)).await {
            self.context.notice(format!(
                "warning: no GPU is visible, so --nproc-per-node auto starts {}, one for each CPU; \
                 use `gpu` to make this an error, or `cpu` if it is intended",
                text::counted(gpus_in_use(facts), "rank")
            ));
        }
    }

    /// A driver frees a dead process's memory some time after its end, and a rank that starts
    /// sooner runs out.
    async fn await_gpu_memory(&self, env: &Environment, in_use: usize) {
        let (began, mut has_told) = (Instant::now(), false);
        while let Ok(gpu_statuses) = self.gpu_statuses(env).await {
            let is_held = |(gpu, health): &(Gpu, Result<GpuHealth, String>)| {
                let memory = health.as_ref().ok()?.unclaimed_memory()?;
                let usual = self
                    .unclaimed_at_first
                    .get()
                    .and_then(|first| first.get(&gpu.index));
                (memory.used.saturating_sub(*usual.unwrap_or(&0))
                    >= memory.total.div_ceil(100).max(1))
                .then_some(gpu.index)
            };
            let held: Vec<u32> = gpu_statuses
                .gpus
                .iter()
                .take(in_use)
                .filter_map(is_held)
                .collect();
            if held.is_empty() {
                return;
            }
            let memory = format!(
                "the last attempt's memory on {}",
                text::numbered("GPU", held)
            );
            let timeout = text::duration(RELEASE_TIMEOUT);
            if began.elapsed() >= RELEASE_TIMEOUT {
                return self.context.notice(format!(
                    "warning: {memory} is still not free after {timeout}; going on"
                ));
            } else if !std::mem::replace(&mut has_told, true) {
                self.context
                    .notice(format!("waiting up to {timeout} for {memory} to be freed"));
            }
            tokio::time::sleep(RELEASE_POLL).await;
        }
    }
}
