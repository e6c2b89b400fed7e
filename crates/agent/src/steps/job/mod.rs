//! Carries out a job file's steps.

mod accelerate;
mod directories;
mod environments;

mod golden;
mod hooks;
mod nvshmem;
mod shell;

pub use environments::named as named_environment;
pub(crate) use shell::shell_of;
use std::path::PathBuf;

use crate::context::Context;
use rankrun_control::StageOutcome;
use rankrun_model::spec::{GroupSpec, Setup, SetupAction};
use rankrun_model::{Cause, Kind, NodeFacts, RunInfo};
use rankrun_plan::{JobStep, Scope, renamed};
use rankrun_sys::process::limits;
use rankrun_text as text;
use shell::Call;

pub(super) struct Runner<'a> {
    context: &'a Context,
    run: &'a RunInfo,
    facts: &'a mut NodeFacts,

    outcome: &'a mut StageOutcome,
}

impl<'a> Runner<'a> {
    pub fn new(
        context: &'a Context,
        run: &'a RunInfo,
        facts: &'a mut NodeFacts,
        outcome: &'a mut StageOutcome,
    ) -> Self {
        Self {
            context,
            run,
            facts,
            outcome,
        }
    }

    fn group(&self) -> &'a GroupSpec {
        &self.context.config.group
    }

    fn scope(&self) -> Scope<'_> {
        Scope {
            group: self.group(),
            run: self.run,
            facts: self.facts,
            position: self.facts.prepared.position,
        }
    }

    fn lacks(&self, what: impl ToString) -> Cause {
        super::inspector::lacks(self.facts, what)
    }

    /// For what every node would say alike.
    fn tell_once(&self, text: String) {
        if self
            .facts
            .prepared
            .position
            .is_none_or(|at| at.node_rank.0 == 0 && at.attempt.0 == 0)
        {
            self.context.notice(text);
        }
    }

    pub async fn take(&mut self, step: &JobStep) -> Result<(), Cause> {
        match step {
            // These change nothing outside the facts, so `Inspector` has taken them.
            JobStep::ExportSettings
            | JobStep::ExportForced
            | JobStep::ShareGpus
            | JobStep::CountRanks
            | JobStep::FindPython => {}
            JobStep::MakeCaches(caches) => self.make_caches(caches).await?,
            JobStep::MakeDir(path) => self.make_dirs(vec![self.scope().path(path)]).await?,
            JobStep::Clean(path) => self.clean(path).await?,
            JobStep::Share(path) => self.share(path).await?,
            JobStep::Setup(setup) => self.set_up(setup).await?,
            JobStep::Sync(uv, timeout) => self.sync(uv, *timeout).await?,
            JobStep::ActivateNew { last_chance } => self.activate_new(*last_chance).await?,

            JobStep::BeginAttempt => self.begin_attempt().await?,
            JobStep::Hook(script) => self.hook(script).await?,
            JobStep::Before(script) => self.before(script).await?,
            JobStep::Nvshmem => self.nvshmem().await,
            JobStep::Accelerate(accelerate) => self.accelerate(accelerate).await?,
            JobStep::WarnRenamed => self.warn_of_renamed(),
            JobStep::PrepareGolden(golden) => self.prepare_golden(golden).await?,
            JobStep::CheckGolden(golden) => self.check_golden(golden).await,
            JobStep::AllowFailure => self.outcome.allow_failure(),
        }
        Ok(())
    }

    async fn set_up(
        &mut self,
        Setup {
            action,
            timeout,
            origin,
        }: &Setup,
    ) -> Result<(), Cause> {
        let script;
        let call = match action {
            SetupAction::Limit(limit) => {
                let settled = limits::settle(limit).map_err(|why| {
                    self.lacks(why).advise(
                        "Write max for as much as is allowed, or have the hard limit raised.",
                    )
                })?;
                self.facts.prepared.limits.push(settled);
                return Ok(());
            }
            SetupAction::Conda(_) | SetupAction::Venv(_) | SetupAction::Uv(_) => {
                return self.activate(action, *timeout).await;
            }
            SetupAction::Modules(names) => Call::new("setup.modules", "modules", names, *timeout),
            SetupAction::Show(names) => Call::new("setup.show", "show", names, *timeout),
            SetupAction::Source(path) => {
                let path = self.scope().path(path);
                if !path.is_file() {
                    return Err(self.lacks(format!(
                        "setup.source names {}, which is not a file",
                        path.display()
                    )));
                }
                Call::new("setup.source", "source", &[path], *timeout)
            }
            SetupAction::Run(text) => {
                script = self.script_file(text, origin.as_ref())?;
                Call {
                    origin: origin.as_ref(),
                    ..Call::new("setup.run", "hook", &[script.path()], *timeout)
                }
            }
        };
        let finished = self.call(&call, Kind::Environment).await?;
        self.facts.set_up(finished.changes);
        Ok(())
    }

    /// The interpreter of the ranks: the command's own first word, where that is one.
    fn ranks_python(&self) -> Option<PathBuf> {
        let (scope, env) = (self.scope(), self.scope().environment());
        let first = self
            .group()
            .command
            .words
            .first()
            .and_then(|word| scope.fill(word, &env));
        let is_python = |word: &String| {
            word.rsplit('/')
                .next()
                .is_some_and(|name| name.starts_with("python") && !name.ends_with(".py"))
        };
        match first.filter(is_python) {
            Some(path) if path.contains('/') => Some(rankrun_model::spec::paths::absolute(
                &text::to_path(&path),
                &self.facts.cwd,
                &env,
            )),
            Some(name) => rankrun_sys::command::on_path(&name, &env),
            None => self.facts.python.clone(),
        }
    }

    fn warn_of_renamed(&self) {
        let installed = || {
            let python = self.ranks_python().unwrap_or_default();
            rankrun_sys::hardware::package_versions(&python)
        };
        for warning in renamed::warnings(&self.scope().environment(), installed) {
            self.tell_once(format!("warning: {warning}"));
        }
    }
}
