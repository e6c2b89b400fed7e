//! Format 1 to today's specification and back. It holds one group, with its run's state.
//! Format 2 adds roles.

use super::convert::Frozen;
use super::format1;
use rankrun_model::spec::{Container, GroupSpec, JobDraft, JobSpec, Snapshot};
use rankrun_model::{ContainerState, RunState};

/// Release 0.1 stored this where nobody had chosen a node timeout, so such a job gets today's default.
const DEFAULT_LEASE: std::time::Duration = std::time::Duration::from_secs(10);

/// Lists once the fields that go unchanged between format 1 and the job, or its group.
macro_rules! migration {
    (job: $($job_field:ident),*; group: $($group_field:ident),*;) => {
        pub fn load(mut old: format1::Job) -> (JobDraft, RunState) {
            let roles = std::mem::take(&mut old.roles).into_iter().map(|role| load(role).0.group).collect();
            let lease = old.rendezvous.lease.filter(|lease| *lease != DEFAULT_LEASE);
            old.restart.node_timeout = old.restart.node_timeout.or(lease);
            let (snapshot, taken) = old.snapshot.map(load_snapshot).unzip();
            let (container, prepared) = old.container.map(load_container).unzip();
            let job = JobSpec { $($job_field: old.$job_field.load(),)* snapshot, groups: Vec::new(), written: Vec::new() };
            let group = GroupSpec {
                $($group_field: old.$group_field.load(),)*
                container,
                rendezvous: old.rendezvous.rest.load(),
                // `JobDraft::finish` gives these.
                name: String::new(),
                workdir: job.workdir.clone(),
                behaviour: Default::default(),
            };
            let state = RunState {
                submission: old.submission.load(),
                allocation: old.allocation.load(),
                snapshot: taken.flatten(),
                only_nodes: Vec::new(),
                is_detached: false,
                containers: prepared.flatten().map(|it| (group.torch.role.clone(), it)).into_iter().collect(),
            };
            (JobDraft { job, group, roles, ..JobDraft::default() }, state)
        }

        pub fn store(job: &JobSpec, group: &GroupSpec, roles: &[GroupSpec], state: &RunState) -> format1::Job {
            let prepared = state.containers.get(&group.name);
            format1::Job {
                $($job_field: Frozen::store(&job.$job_field),)*
                $($group_field: Frozen::store(&group.$group_field),)*
                snapshot: job.snapshot.as_ref().map(|snapshot| store_snapshot(snapshot, state)),
                container: group.container.as_ref().map(|container| store_container(container, prepared)),
                rendezvous: format1::LeasedRendezvous { rest: Frozen::store(&group.rendezvous), lease: None },
                allocation: Frozen::store(&state.allocation),
                submission: Frozen::store(&state.submission),
                roles: roles.iter().map(|role| store(&JobSpec::default(), role, &[], &RunState::default())).collect(),
            }
        }
    };
}

migration! {
    job: name, file, workdir, run_dir, run_dir_pattern, hosts, forward_env, deadline, webhook, slurm, source;
    group: kubernetes, command, arguments, nodes, procs_per_node, procs_variable, network, launcher, restart, checkpoints,
        signatures, preload, stop, logs, bind, checks, monitor, metrics, golden, torch, settings,
        env_files, env, presets, setup, caches, dirs, hooks, allow_failure, wrap, srun, role;
}

fn load_snapshot(old: format1::Snapshot) -> (Snapshot, Option<rankrun_model::TakenSnapshot>) {
    let format1::Snapshot {
        to,
        exclude,
        include,
        taken,
    } = old;
    (
        Snapshot {
            to: to.load(),
            exclude,
            include,
        },
        taken.load(),
    )
}

fn store_snapshot(snapshot: &Snapshot, state: &RunState) -> format1::Snapshot {
    format1::Snapshot {
        to: Frozen::store(&snapshot.to),
        exclude: snapshot.exclude.clone(),
        include: snapshot.include.clone(),
        taken: Frozen::store(&state.snapshot),
    }
}

fn load_container(old: format1::Container) -> (Container, Option<ContainerState>) {
    let runtime = old.runtime.load();
    // Only a container that has been prepared has a working directory.
    let state = runtime
        .filter(|_| !old.workdir.is_empty())
        .map(|runtime| ContainerState {
            runtime,
            workdir: old.workdir.load(),
            inputs: old.inputs.load(),
            outputs: old.outputs.load(),
            apptainer: old.apptainer.load(),
            entered: old.entered,
        });
    let container = Container {
        image: old.image.load(),
        mounts: old.mounts.load(),
        runtime,
        options: old.options.load(),
    };
    (container, state)
}

fn store_container(container: &Container, state: Option<&ContainerState>) -> format1::Container {
    let unprepared = format1::Container {
        image: Frozen::store(&container.image),
        mounts: Frozen::store(&container.mounts),
        runtime: Frozen::store(&container.runtime),
        options: Frozen::store(&container.options),
        ..Default::default()
    };
    let Some(state) = state else {
        return unprepared;
    };
    format1::Container {
        runtime: Some(Frozen::store(&state.runtime)),
        workdir: Frozen::store(&state.workdir),
        inputs: Frozen::store(&state.inputs),
        outputs: Frozen::store(&state.outputs),
        apptainer: Frozen::store(&state.apptainer),
        entered: state.entered,
        ..unprepared
    }
}
