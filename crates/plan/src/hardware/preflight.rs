//! Judges what a node has seen of itself.

use super::usable_nics;
use rankrun_model::findings::{Check, Finding};
use rankrun_model::hardware::{Gpu, Nic, nccl_list_takes};
use rankrun_model::health::{GpuHealth, GpuProcess, GpuStatuses, Repair, Storage, SystemFacts};
use rankrun_model::spec::GroupSpec;
use rankrun_model::{Environment, NodeFacts};
use rankrun_text::{counted, size};
use std::path::Path;

/// Docker's 64 MiB is too little for NCCL's buffers and a data loader's batches.
const SHM_FOR_GPUS: u64 = 256 << 20;
const ASK_THE_ADMINISTRATOR: &str = "Exclude this node, and have its GPU reset or replaced.";

/// One node about to start its ranks.
pub struct Candidate<'a> {
    pub group: &'a GroupSpec,
    pub facts: &'a NodeFacts,
    /// What all its ranks get.
    pub env: &'a Environment,
    pub alone: bool,
}

/// How many of the visible GPUs, from the first on, a node's ranks are taken to use.
pub fn gpus_in_use(facts: &NodeFacts) -> usize {
    facts.procs.max(facts.prepared.procs_inside) as usize
}

impl Candidate<'_> {
    fn failed(&self, check: Check, what: String, remedy: &str) -> Finding {
        Finding::failed(&self.facts.host, check, what, remedy)
    }

    fn not_run(&self, checks: &[Check], why: &str, remedy: &str) -> Vec<Finding> {
        let finding = |&check| Finding::not_run(&self.facts.host, check, why.into(), remedy);
        checks.iter().map(finding).collect()
    }

    /// Whether the user wants to hear of it even where it may not matter to this launch.
    fn requires(&self, check: Check) -> bool {
        self.group.checks.only || self.group.checks.stops(check)
    }

    pub fn judge_gpus(
        &self,
        statuses: &Result<GpuStatuses, String>,
        on_bus: usize,
    ) -> Vec<Finding> {
        let checks = &self.group.checks;
        let blind = |why: &str, remedy| {
            let mut findings = vec![self.failed(Check::GpuAnswers, why.into(), remedy)];
            let mut unknown = vec![Check::GpuMemoryUsed, Check::GpuEcc];
            unknown.extend(checks.gpu_count.map(|_| Check::GpuCount));
            findings.extend(self.not_run(&unknown, "the driver gave no answer", remedy));
            findings
        };
        let statuses = match statuses {
            Ok(statuses) => statuses,
            Err(why) => return blind(why, "Exclude this node, and have its driver looked at."),
        };
        let has_no_driver = statuses.driver_version.is_none() && statuses.gpus.is_empty();
        if has_no_driver && (checks.needs_gpus || on_bus > 0 && checks.only) {
            let why = format!(
                "no GPU driver could be loaded, with {} on the bus",
                counted(on_bus, "GPU")
            );
            return blind(
                &why,
                "Load the driver or pass it into the container; without GPUs, skip this check.",
            );
        }
        let mut findings = Vec::from_iter(self.judge_count(statuses.gpus.len()));
        for (position, (gpu, health)) in statuses.gpus.iter().enumerate() {
            // On a shared machine the other GPUs are other people's.
            let matters = |check| {
                position < gpus_in_use(self.facts)
                    || self.facts.placements.is_empty() && self.requires(check)
            };
            let found = self.judge_gpu(gpu, health);
            findings.extend(found.into_iter().filter(|finding| matters(finding.check)));
        }
        findings
    }

    fn judge_count(&self, visible: usize) -> Option<Finding> {
        let (shown, ranks) = (counted(visible, "GPU"), gpus_in_use(self.facts));
        let what = match self.group.checks.gpu_count {
            Some(wanted) if wanted as usize != visible => format!("it shows {shown}, not {wanted}"),
            None if (1..ranks).contains(&visible) => format!("it shows {shown} for {ranks} ranks"),
            _ => return None,
        };
        let remedy =
            "Check the allocation and CUDA_VISIBLE_DEVICES; `rankrun topo` lists the GPUs.";
        Some(self.failed(Check::GpuCount, what, remedy))
    }

    fn judge_gpu(&self, gpu: &Gpu, health: &Result<GpuHealth, String>) -> Vec<Finding> {
        let name = format!("GPU {}", gpu.index);
        let unknown = |check, why: &String| {
            let remedy = "See what `nvidia-smi -q` or `amd-smi` shows, or skip this check.";
            self.not_run(&[check], &format!("{name}: {why}"), remedy)
        };
        let broken = |check, what: &str| {
            vec![self.failed(check, format!("{name} {what}"), ASK_THE_ADMINISTRATOR)]
        };
        let health = match health {
            Ok(health) => health,
            Err(why) => {
                let mut findings = broken(Check::GpuAnswers, &format!("does not answer: {why}"));
                findings.extend(self.not_run(
                    &[Check::GpuMemoryUsed, Check::GpuEcc],
                    &format!("{name}: it does not answer"),
                    ASK_THE_ADMINISTRATOR,
                ));
                return findings;
            }
        };
        let checks = &self.group.checks;
        let is_required = checks.needs_gpus && checks.stops(Check::GpuMemoryUsed);
        let memory = match &health.memory {
            Ok(Some(_)) => Vec::from_iter(self.judge_memory(&name, health)),
            // A GPU that shares the host's memory has no figure of its own, and is healthy.
            Ok(None) if !is_required => Vec::new(),
            Ok(None) => self.not_run(
                &[Check::GpuMemoryUsed],
                &format!("{name} does not report its memory"),
                "Skip this check on such GPUs.",
            ),
            Err(why) => unknown(Check::GpuMemoryUsed, why),
        };
        // Such a GPU may compute wrong results.
        let unsafe_memory = |what: &str| {
            vec![Finding {
                stops: true,
                ..self.failed(
                    Check::GpuEcc,
                    format!("{name} {what}"),
                    ASK_THE_ADMINISTRATOR,
                )
            }]
        };
        let errors = match &health.uncorrected_ecc_errors {
            Ok(Some(count @ 1..)) => {
                let errors = counted(*count, "uncorrected ECC error");
                unsafe_memory(&format!("has had {errors} since its last reset"))
            }
            Ok(_) => Vec::new(),
            Err(why) => unknown(Check::GpuEcc, why),
        };
        let repair = match &health.repair {
            Ok(Some(Repair::Pending)) => broken(Check::GpuEcc, "has a row remapping pending"),
            Ok(Some(Repair::Failed)) => unsafe_memory("has failed to remap a row"),
            Ok(_) => Vec::new(),
            Err(why) => unknown(Check::GpuEcc, why),
        };
        let recovery = match health.recovery {
            Some(action) => broken(Check::GpuAnswers, &action.to_string()),
            None => Vec::new(),
        };
        [recovery, memory, errors, repair].concat()
    }

    fn judge_memory(&self, name: &str, health: &GpuHealth) -> Option<Finding> {
        let (memory, limit) = (health.compute_memory()?, self.group.checks.gpu_memory_used);
        // Checks that run beside the ranks must not count them.
        let is_rank = |process: &&GpuProcess| {
            !self.group.behaviour.awaits_checks
                && process.owner.as_ref().is_some_and(|owner| owner.is_ours)
        };
        let (ranks, others): (Vec<_>, Vec<_>) = health.processes.iter().partition(is_rank);
        let of_ranks: u64 = ranks.iter().filter_map(|process| process.memory).sum();
        let used = memory.used.saturating_sub(of_ranks);
        if used < limit.of(memory.total).max(1) || others.is_empty() && !ranks.is_empty() {
            return None;
        }
        let mut what = format!(
            "{name} has {} of {} in use (the limit is {limit})",
            size(used),
            size(memory.total)
        );
        for process in &others {
            let held = process.memory.map_or("an unknown amount".into(), size);
            what += &match &process.owner {
                Some(owner) => format!(
                    "\npid {} of {} holds {held}: {}",
                    process.pid, owner.user, owner.command
                ),
                None => format!(
                    "\npid {} holds {held}: it has ended, or is outside this container",
                    process.pid
                ),
            };
        }
        let remedy = if others.is_empty() {
            "No process shows. Exclude this node, or have the GPU reset."
        } else {
            "End these processes, or exclude this node."
        };
        Some(self.failed(Check::GpuMemoryUsed, what, remedy))
    }

    /// `seen` is an error where a file system did not answer.
    pub fn judge_system(&self, seen: &Result<SystemFacts, String>, has_gpus: bool) -> Vec<Finding> {
        use Check::*;
        let seen = match seen {
            Ok(seen) => seen,
            Err(why) => {
                let all = [
                    Rdma, Interface, Workdir, Program, FreeSpace, Memlock, OpenFiles,
                ];
                return self.not_run(&all, why, "Look for a stuck mount on this node.");
            }
        };
        let mut findings = self.judge_network(seen);
        findings.extend(self.judge_limits(seen));
        findings.extend(
            (seen.free_space.iter())
                .filter_map(|(room, path, free)| self.judge_space(*room, path, free, has_gpus)),
        );
        // A rank that has already started says this better itself.
        if self.group.behaviour.awaits_checks {
            let no_workdir = format!(
                "the working directory {} does not exist",
                self.facts.cwd.display()
            );
            let remedy = "Use a directory that every node has.";
            findings.extend((!seen.has_workdir).then(|| self.failed(Workdir, no_workdir, remedy)));
            findings.extend(seen.missing_programs.iter().map(|name| {
                let remedy = "Check the command, workdir, and the PATH that setup leaves.";
                self.failed(Program, format!("{name} was not found"), remedy)
            }));
        }
        findings
    }

    fn judge_space(
        &self,
        room: Storage,
        path: &Path,
        free: &Result<u64, String>,
        has_gpus: bool,
    ) -> Option<Finding> {
        let (least, path) = (self.group.checks.free_space, path.display());
        let (least, remedy) = match room {
            Storage::Shm => (
                least.shm.or(has_gpus.then_some(SHM_FOR_GPUS))?,
                "Enlarge it (docker: --shm-size), or remove what old jobs left there.",
            ),
            Storage::Caches => (least.caches, "Free some space, or move caches.root."),
            Storage::Logs => (
                least.logs,
                "Free some space (`rankrun prune`), or use --run-dir.",
            ),
        };
        match free {
            Ok(free) => (*free < least).then(|| {
                let what = format!("{path} has {} free, under {}", size(*free), size(least));
                self.failed(Check::FreeSpace, what, remedy)
            }),
            Err(why) => self
                .not_run(&[Check::FreeSpace], &format!("{path}: {why}"), remedy)
                .pop(),
        }
    }

    /// The ports that NCCL could choose.
    fn eligible<'n>(&self, seen: &'n SystemFacts, check: Check) -> Vec<&'n Nic> {
        let variable = |name| self.env.get(name).or(seen.nccl_conf.get(name));
        let nics = &seen.nics;
        let list = self.group.bind.nics.as_ref().or(variable("NCCL_IB_HCA"));
        let is_off = variable("NCCL_IB_DISABLE").is_some_and(|off| off == "1");
        if is_off || self.alone && !self.requires(check) {
            return Vec::new();
        }
        // Ports of the other link type, which many machines leave unplugged, play no part.
        let usable = usable_nics(nics, list.map(String::as_str));
        let is_eligible = |nic: &&Nic| {
            list.is_none_or(|list| nic.is_in(list))
                && usable.first().is_none_or(|active| active.link == nic.link)
        };
        nics.iter().filter(is_eligible).collect()
    }

    fn judge_network(&self, seen: &SystemFacts) -> Vec<Finding> {
        let down = self.eligible(seen, Check::Rdma);
        let down = down.iter().filter(|nic| nic.is_down()).map(|nic| {
            let what = format!(
                "{} is {}",
                nic.name,
                nic.state.as_deref().unwrap_or_default()
            );
            let remedy = "Have the link looked at, or leave the port out of NCCL_IB_HCA.";
            self.failed(Check::Rdma, what, remedy)
        });
        let up = || seen.interfaces_up.iter().map(String::as_str);
        let lacks = |name: &str| {
            let in_file = seen.nccl_conf.get(name);
            let list = self
                .env
                .get(name)
                .or(in_file)
                .filter(|list| !list.is_empty())?;
            let origin = in_file.map_or("", |_| " (from an nccl.conf file)");
            let is_met = match name {
                "NCCL_SOCKET_IFNAME" => up().any(|up| nccl_list_takes(list, up, None)),
                _ => list.split(',').all(|wanted| up().any(|up| up == wanted)),
            };
            let remedy = format!("Choose from: {}.", seen.interfaces_up.join(", "));
            let what =
                format!("{name}={list}{origin} names no interface that is up with an address");
            (!is_met).then(|| self.failed(Check::Interface, what, &remedy))
        };
        let variables = ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"];
        down.chain(variables.into_iter().filter_map(lacks))
            .collect()
    }

    fn judge_limits(&self, seen: &SystemFacts) -> impl Iterator<Item = Finding> {
        let checks = &self.group.checks;
        let ports = self.eligible(seen, Check::Memlock);
        let uses_rdma = ports.iter().any(|nic| !nic.is_down());
        let wanted = checks.memlock.or(uses_rdma.then_some(u64::MAX));
        let memlock = seen
            .memlock
            .zip(wanted)
            .filter(|(has, wanted)| has < wanted);
        let memlock = memlock.map(|(has, wanted)| {
            let wanted = if wanted == u64::MAX {
                "unlimited".into()
            } else {
                size(wanted)
            };
            let what = format!("locked memory is limited to {}, not {wanted}", size(has));
            let remedy =
                "Raise it: `ulimit -l unlimited`, or setup: {limits: {memlock: unlimited}}.";
            self.failed(Check::Memlock, what, remedy)
        });
        let open_files = (seen.open_files < checks.open_files).then(|| {
            let has = seen.open_files;
            let what = format!(
                "open files are limited to {has}, under {}",
                checks.open_files
            );
            self.failed(
                Check::OpenFiles,
                what,
                "Raise it: `ulimit -n`, or setup.limits.",
            )
        });
        memlock.into_iter().chain(open_files)
    }
}
