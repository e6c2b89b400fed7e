//! The user's hooks, and what they may do to the ranks' environment and to the outcome.

use super::Runner;
use super::shell::{Call, Finished};
use rankrun_model::spec::Script;
use rankrun_model::{Cause, Kind};
use std::path::Path;

impl Runner<'_> {
    async fn run_script(&self, script: &Script) -> Result<Finished, Cause> {
        let file = self.script_file(
            &format!("{}\n{}", script.run, script.epilogue),
            script.origin.as_ref(),
        )?;
        let action = if script.sets_outcome {
            "outcome"
        } else {
            "hook"
        };
        let mut call = Call::new(&script.name, action, &[file.path()], script.timeout);
        call.origin = script.origin.as_ref();
        if let Some(outcome) = self.outcome.current() {
            let code = outcome.exit_code.to_string();
            call.extra.extend(
                script
                    .sets_outcome
                    .then(|| ("EXIT_CODE".into(), code.clone())),
            );
            call.extra.insert("RANKRUN_EXIT_CODE".into(), code);
            call.extra
                .insert("RANKRUN_STATE".into(), outcome.state.name().into());
        }
        if script.sets_outcome {
            self.attempt(&call, Kind::HookFailed).await
        } else {
            self.call(&call, Kind::HookFailed).await
        }
    }

    pub(super) async fn hook(&mut self, script: &Script) -> Result<(), Cause> {
        let finished = self.run_script(script).await?;
        if script.sets_outcome {
            let code = finished.status.exit_code();
            let cause = self
                .failure_of(&script.name, finished, Kind::HookFailed)
                .on(&self.facts.host);
            self.outcome.handle_hook_status(&script.name, code, cause);
        }
        Ok(())
    }

    pub(super) async fn begin_attempt(&mut self) -> Result<(), Cause> {
        self.facts.prepared.exported = Default::default();
        self.facts.cwd = self.scope().start_dir().into();
        self.restore_caches().await
    }

    pub(super) async fn before(&mut self, script: &Script) -> Result<(), Cause> {
        let key = format!("{}\0{}", script.name, script.run);
        let (changes, cwd) = match self.facts.prepared.remembered.get(&key) {
            Some(earlier) => earlier.clone(),
            None => self
                .run_script(script)
                .await
                .map(|finished| (finished.changes, finished.cwd))?,
        };
        if !script.each_attempt {
            self.facts
                .prepared
                .remembered
                .insert(key, (changes.clone(), cwd.clone()));
        }
        self.facts.prepared.exported.extend(changes);
        // The shell spells the directory without its symbolic links.
        let real = |path: &Path| std::fs::canonicalize(path).ok();
        if let Some(cwd) = cwd.filter(|cwd| real(cwd) != real(&self.facts.cwd)) {
            self.facts.cwd = cwd;
        }
        self.limit_nodes()
    }

    /// A hook may leave some of the nodes out, as Megatron-LM's `BEFORE_SCRIPT` does with `NUM_NODES`.
    fn limit_nodes(&mut self) -> Result<(), Cause> {
        let prepared = &self.facts.prepared;
        let asked = prepared
            .exported
            .0
            .get("RANKRUN_USE_NODES")
            .and_then(|change| change.value.as_ref());
        let Some((asked, position)) = asked.zip(prepared.position) else {
            return Ok(());
        };
        let count = asked
            .parse()
            .ok()
            .filter(|count| (1..=position.nodes).contains(count));
        let wrong = || {
            self.lacks(format!(
                "a hook asks for {asked} nodes, but the job has {}",
                position.nodes
            ))
        };
        self.facts.prepared.nodes_in_use = Some(count.ok_or_else(wrong)?);
        Ok(())
    }
}
