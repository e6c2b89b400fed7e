//! Lists what a node does at each stage, around its ranks.

use crate::{JobStep, has_job_steps, job_steps};
use rankrun_model::Stage;
use rankrun_model::spec::{GroupSpec, ProcCount, Program};
use std::path::PathBuf;

/// One thing that an agent does. Each may change the node's facts.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Checks that the working directory exists.
    Enter,
    FindPython,
    CountProcs(ProcCount),
    /// Finds the interfaces, and whether the host's name is of use to other nodes.
    ReadNetwork,
    /// Makes the root of torchrun's file layout: in `parent`, or else in a temporary directory.
    MakeElasticDir {
        parent: Option<PathBuf>,
        keep: bool,
    },
    Job(Box<JobStep>),
}

/// `slots` is what a host list says of this node. `alone` is true for a job of one node.
pub fn prepare(group: &GroupSpec, stage: &Stage, slots: Option<u32>, alone: bool) -> Vec<Step> {
    let mut steps = Vec::new();
    if *stage == Stage::Setup {
        steps.push(Step::Enter);
        // A job's own steps do both, once they have made the environment.
        if !has_job_steps(group) {
            if group.command.program != Program::Executable {
                steps.push(Step::FindPython);
            }
            steps.push(Step::CountProcs(
                group
                    .procs_per_node
                    .unwrap_or(ProcCount::Number(slots.unwrap_or(1))),
            ));
        }
        if !alone || group.network.interface.is_some() {
            steps.push(Step::ReadNetwork);
        }
        if !group.logs.discards_files() {
            let keep = group.logs.dir.is_some() || group.logs.writes_files();
            steps.push(Step::MakeElasticDir {
                parent: group.logs.dir.clone(),
                keep,
            });
        }
    }
    steps.extend(
        job_steps(group, stage)
            .into_iter()
            .map(|step| Step::Job(Box::new(step))),
    );
    steps
}
