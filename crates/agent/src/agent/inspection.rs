//! Looks at the running ranks: their stacks at one moment, or over a few seconds.

use super::Agent;
use crate::stack_dump;
use rankrun_control::wire::{ProfileOrder, Round, ToCoordinator};
use rankrun_model::LocalRank;
use rankrun_model::stack_dump::NodeSnapshot;
use std::rc::Rc;
use tokio::task::spawn_local;

impl Agent {
    fn dump_context(&self) -> Rc<stack_dump::DumpContext> {
        let mut env = self.facts.env.clone();
        // py-spy is often beside the interpreter, in an environment that is not active.
        if let (Some(path), Some(bin)) = (
            env.get_mut("PATH"),
            self.facts
                .python
                .as_ref()
                .and_then(|python| python.parent().filter(|bin| bin.is_absolute())),
        ) {
            *path = format!("{path}:{}", rankrun_text::from_os(bin));
        }
        Rc::new(stack_dump::DumpContext {
            children: self.context.worker.children.clone(),
            host: self.facts.host.clone(),
            env,
            store_port: self.store_port,
        })
    }

    pub(super) fn stack_dump(&self, round: Round) {
        let around = self.dump_context();
        let look = |(local, subject): (u32, &stack_dump::Target)| {
            let error = self
                .ranks
                .as_ref()
                .and_then(|ranks| ranks.error_so_far(LocalRank(local)));
            let (subject, around) = (
                stack_dump::Target {
                    error,
                    ..subject.clone()
                },
                Rc::clone(&around),
            );
            spawn_local(async move { stack_dump::dump_rank(subject, &around).await })
        };
        let looks: Vec<_> = (0..).zip(&self.subjects).map(look).collect();
        let (waiters, context) = (self.store.server.waiters(), Rc::clone(&self.context));
        spawn_local(async move {
            let mut snapshot = NodeSnapshot {
                ranks: Vec::new(),
                waiters,
            };
            for look in looks {
                snapshot.ranks.extend(look.await);
            }
            context.send(ToCoordinator::StacksDumped { round, snapshot });
        });
    }

    pub(super) fn profile(&self, order: ProfileOrder) {
        let (around, context) = (self.dump_context(), Rc::clone(&self.context));
        let watch = |(local, subject): (u32, &stack_dump::Target)| {
            let (subject, around, health) =
                (subject.clone(), Rc::clone(&around), Rc::clone(&self.health));
            spawn_local(async move {
                stack_dump::profile_rank(subject, order, &around, |pid| {
                    health.gpu_of(LocalRank(local), pid)
                })
                .await
            })
        };
        let watches: Vec<_> = (0..).zip(&self.subjects).map(watch).collect();
        spawn_local(async move {
            let (mut ranks, mut missing) = (Vec::new(), None);
            for watch in watches {
                match watch.await {
                    Ok(Ok(profile)) => ranks.push(profile),
                    Ok(Err(why)) => missing = Some(why.into()),
                    Err(_) => {}
                }
            }
            context.send(ToCoordinator::Profiled {
                round: order.round,
                ranks,
                missing,
            });
        });
    }
}
