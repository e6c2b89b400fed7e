//! Keeps a process on this node that has imported the job's modules, and forks ranks from it.
//!
//! It is started as early as the environment allows, and checked before each attempt. Whatever
//! goes wrong with it, ranks start without it and the user is told why.

mod server;

pub use server::ForkedProcess;

use crate::context::Context;
use rankrun_control::wire::ToCoordinator;
use rankrun_model::{NodeFacts, RankPlan, RunInfo, Stage};
use rankrun_plan::PreloadSpec;
use rankrun_sys::tasks::timeout;
use rankrun_text as text;
use server::{Failure, Server};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::sync::Mutex;

/// A thousand nodes that read one file system may take minutes.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(900);
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
/// After this, the ranks start without preloading.
const FORK_TIMEOUT: Duration = Duration::from_secs(5);

const IMPORTS_PAUSED: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Preloaded {
    server: Option<Server>,
    /// The modules that were unsafe, each with the reason.
    left_out: Vec<(String, String)>,
    /// Why there is no server.
    fault: Option<String>,
    /// Trying again with this specification would fail again.
    failed_with: Option<PreloadSpec>,
}

pub struct Preloader {
    context: Rc<Context>,
    /// Locked while the import goes on.
    preloaded: std::sync::Arc<Mutex<Preloaded>>,
    said: RefCell<BTreeSet<String>>,
    /// An attempt is about to fork its ranks, so the process must stay free.
    is_starting: Cell<bool>,
}

/// Leaves out one unsafe module after another, until the rest load.
async fn preload(
    context: &Context,
    preload_spec: PreloadSpec,
    mut left_out: Vec<(String, String)>,
) -> Preloaded {
    let load = async {
        loop {
            let names: Vec<_> = left_out.iter().map(|(name, _)| name.as_str()).collect();
            match Server::start(context, &preload_spec, &names).await {
                Ok(server) => return Ok(server),
                Err(Failure::Unsafe(module, why)) => left_out.push((module, why)),
                Err(Failure::Broken(why)) => return Err(why),
            }
        }
    };
    let outcome = timeout(IMPORT_TIMEOUT, load).await.unwrap_or_else(|_| {
        Err(format!(
            "the import took longer than {}",
            text::duration(IMPORT_TIMEOUT)
        ))
    });
    match outcome {
        Ok(server) => Preloaded {
            server: Some(server),
            left_out,
            ..Preloaded::default()
        },
        Err(why) => Preloaded {
            fault: Some(why),
            failed_with: Some(preload_spec),
            ..Preloaded::default()
        },
    }
}

impl Preloaded {
    /// What the user should hear once this is used.
    fn warnings(&self) -> Vec<String> {
        let left_out = self
            .left_out
            .iter()
            .map(|(module, why)| format!("{} is not preloaded: {why}", module.replace(':', ".")));
        let of_server = self
            .server
            .iter()
            .flat_map(|server| server.loaded.warnings.clone());
        let fault = self
            .fault
            .iter()
            .map(|why| format!("preloading is disabled: {why}"));
        left_out.chain(of_server).chain(fault).collect()
    }

    /// Loads what a rank was seen to import.
    async fn learn(&mut self, context: &Context) {
        let Some(server) = self.server.as_mut().filter(|server| server.loaded.learns) else {
            return;
        };
        match timeout(IMPORT_TIMEOUT, server.learn(true)).await {
            Ok(Ok(())) => {}
            Ok(Err(Failure::Unsafe(module, why))) => {
                let (preload_spec, mut left_out) =
                    (server.preload_spec.clone(), std::mem::take(self).left_out);
                left_out.push((module, why));
                *self = preload(context, preload_spec, left_out).await;
            }
            Ok(Err(Failure::Broken(_))) | Err(_) => *self = Self::default(),
        }
    }
}

impl Preloader {
    #[expect(
        clippy::arc_with_non_send_sync,
        reason = "a lock can be handed to a task only from an Arc"
    )]
    pub fn for_job(context: &Rc<Context>) -> Option<Rc<Self>> {
        let new = || {
            Rc::new(Self {
                context: Rc::clone(context),
                preloaded: std::sync::Arc::new(Mutex::default()),
                said: RefCell::default(),
                is_starting: Cell::new(false),
            })
        };
        (!context.config.group.preload.is_empty()).then(new)
    }

    fn say_once(&self, note: &str) {
        if self.said.borrow_mut().insert(note.into()) {
            self.context.notice(format!("warning: {note}"));
        }
    }

    /// The import goes on in a task of its own, which outlives a stage that is called off.
    fn begin(
        &self,
        mut preloaded: tokio::sync::OwnedMutexGuard<Preloaded>,
        preload_spec: PreloadSpec,
    ) {
        let context = Rc::clone(&self.context);
        *preloaded = Preloaded::default();
        tokio::task::spawn_local(async move {
            *preloaded = preload(&context, preload_spec, Vec::new()).await
        });
    }

    /// Starts the import after setup, and before an attempt waits for it.
    pub async fn follow(self: &Rc<Self>, run: &RunInfo, stage: &Stage, facts: &NodeFacts) {
        let config = &self.context.config;
        let preload_spec = || {
            rankrun_plan::preload_spec(
                &config.group,
                run,
                facts,
                config.alone,
                config.in_agent_step,
            )
        };
        match stage {
            Stage::Setup => {
                tokio::task::spawn_local(
                    Rc::clone(self).get_ready_for_restart(facts.procs as usize),
                );
                if let (Ok(preload_spec), Ok(preloaded)) = (
                    preload_spec(),
                    std::sync::Arc::clone(&self.preloaded).try_lock_owned(),
                ) {
                    self.begin(preloaded, preload_spec);
                }
            }
            Stage::Before { .. } => match preload_spec() {
                Ok(preload_spec) => self.await_ready(preload_spec).await,
                Err(why) => {
                    *self.preloaded.lock().await = Preloaded::default();
                    self.say_once(&format!("preloading is disabled: {why}"));
                }
            },
            Stage::After { .. } => self.remember().await,
            _ => {}
        }
    }

    /// While the ranks run and their imports have paused, it loads those imports and forks in advance.
    async fn get_ready_for_restart(self: Rc<Self>, procs: usize) {
        let (group, mut seen, mut learned) = (&self.context.config.group, 0, 0);
        let restart = &group.restart;
        let may_restart = restart.max + restart.spares > 0
            || restart.hold.is_some()
            || group.checkpoints.is_some();
        loop {
            tokio::time::sleep(IMPORTS_PAUSED).await;
            let log = server::import_log(&self.context).and_then(std::fs::metadata);
            let length = log.map_or(0, |log| log.len());
            let is_quiet =
                std::mem::replace(&mut seen, length) == length && !self.is_starting.get();
            let Some(mut preloaded) = self.preloaded.try_lock().ok().filter(|_| is_quiet) else {
                continue;
            };
            if std::mem::replace(&mut learned, length) != length {
                preloaded.learn(&self.context).await;
            }
            if may_restart
                && let Some(server) = &mut preloaded.server
                && !matches!(
                    timeout(CHECK_TIMEOUT, server.keep_standby(procs)).await,
                    Ok(Ok(()))
                )
            {
                // The next attempt starts another.
                preloaded.server = None;
            }
        }
    }

    /// A short job ends before its imports have been learned.
    async fn remember(&self) {
        if let Ok(mut preloaded) = self.preloaded.try_lock()
            && let Some(mut server) = preloaded
                .server
                .take()
                .filter(|server| server.loaded.learns)
        {
            drop(timeout(FORK_TIMEOUT, server.learn(false)).await);
        }
    }

    async fn await_ready(&self, preload_spec: PreloadSpec) {
        let began = Instant::now();
        self.is_starting.set(true);
        let mut preloaded = std::sync::Arc::clone(&self.preloaded).lock_owned().await;
        let is_settled = match &mut *preloaded {
            Preloaded {
                server: Some(server),
                ..
            } => {
                server
                    .preload_spec
                    .covers(&preload_spec, &server.loaded.read)
                    && timeout(CHECK_TIMEOUT, server.is_fresh()).await == Ok(true)
            }
            Preloaded { failed_with, .. } => failed_with.as_ref() == Some(&preload_spec),
        };
        if is_settled {
            drop(preloaded)
        } else {
            self.begin(preloaded, preload_spec)
        }
        let preloaded = self.preloaded.lock().await;
        for warning in preloaded.warnings() {
            self.say_once(&warning);
        }
        let modules = preloaded
            .server
            .iter()
            .flat_map(|server| server.loaded.modules.clone())
            .collect();
        self.context.send(ToCoordinator::Preloaded {
            modules,
            waited: began.elapsed(),
        });
    }

    /// A fork for each of `plans` that can do with one, and the specification that they come from.
    pub async fn forks(
        &self,
        plans: &[RankPlan],
        facts: &NodeFacts,
    ) -> Option<(PreloadSpec, Vec<Option<ForkedProcess>>)> {
        self.is_starting.set(false);
        let mut preloaded = self.preloaded.try_lock().ok()?;
        let server = preloaded
            .server
            .as_mut()
            .filter(|server| server.loaded.learns || !server.loaded.modules.is_empty())?;
        let fits = |plan: &RankPlan| {
            let incompatibility = server.preload_spec.incompatibility(
                plan,
                &plan.environment(&facts.env),
                &server.loaded.read,
            );
            incompatibility
                .inspect(|why| {
                    self.say_once(&format!(
                        "preloading is disabled for rank {}: {why}",
                        plan.rank
                    ))
                })
                .is_none()
        };
        let wanted: Vec<bool> = plans.iter().map(fits).collect();
        let Ok(Ok(forks)) = timeout(
            FORK_TIMEOUT,
            server.fork(wanted.iter().filter(|fits| **fits).count()),
        )
        .await
        else {
            preloaded.server = None;
            self.say_once("preloading is disabled: the preloading process did not fork them");
            return None;
        };
        let mut forks = forks.into_iter();
        Some((
            server.preload_spec.clone(),
            wanted
                .into_iter()
                .map(|fits| fits.then(|| forks.next()).flatten())
                .collect(),
        ))
    }
}
