//! A job in format 1. Released files have these names and defaults, so none of them may change.
//! A new field may be added, with a default that means what older files meant.

use super::convert::{Frozen, Texts, enums, scalar, structs};
use rankrun_model::findings::Check;
use rankrun_model::spec::{self, bind, checks, metrics};
use rankrun_model::{Address, Kind, RunId, hardware};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

type Template = Vec<Piece>;
type Argument = Vec<Template>;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

structs! {
    Job {
        name: String, file: Option<String>, command: Command, arguments: Vec<Argument>, workdir: String,
        run_dir: Option<String>, run_dir_pattern: Option<Template>, nodes: NodeCount,
        procs_per_node: Option<ProcCount>, procs_variable: Option<String>, hosts: Vec<Host>,
        forward_env: Forward, rendezvous: LeasedRendezvous, network: Network, launcher: Launcher,
        restart: Restart,
        #[serde(skip_serializing_if = "Option::is_none")]
        checkpoints: Option<Checkpoints>, deadline: Option<Deadline>, webhook: Option<String>, signatures: Vec<Signature>,
        preload: Vec<String>, stop: Stop, logs: Logs, bind: Bind, checks: Checks, monitor: Monitor,
        metrics: Metrics, golden: Option<Golden>, torch: Torch, settings: Vec<Setting>,
        env_files: Vec<EnvFile>, env: Vec<EnvRule>, presets: Vec<String>, setup: Vec<Setup>,
        caches: Option<Caches>, snapshot: Option<Snapshot>, dirs: Dirs, hooks: Hooks, allow_failure: bool,
        wrap: Option<Wrap>, container: Option<Container>, slurm: Vec<SlurmOption>, srun: Vec<SlurmOption>,
        allocation: Option<Allocation>, submission: Option<Submission>,
        #[serde(skip_serializing_if = "Option::is_none")] source: Option<Source>,
        #[serde(skip_serializing_if = "Option::is_none")] kubernetes: Option<Kubernetes>,
        // These two make it format 2. Each of `roles` holds only the fields of a group.
        #[serde(skip_serializing_if = "Vec::is_empty")] roles: Vec<Job>,
        #[serde(skip_serializing_if = "Option::is_none")] role: Option<Role>,
    }
    Role for spec::Role {
        name: String, replicas: Option<u32>, replica: u32, service: bool, beside: Option<String>,
        gpus: Option<u32>, ports: Vec<String>, needs: Vec<String>, ready: Option<Readiness>,
        alive: Option<Liveness>, first_node_arguments: Vec<Argument>, other_node_arguments: Vec<Argument>,
    }
    Kubernetes for spec::Kubernetes {
        image: String, gpus_per_node: Option<u32>, rankrun: Option<String>, shm_size: Option<u64>,
        labels: BTreeMap<String, String>, annotations: BTreeMap<String, String>, pod: serde_json::Value,
        job: serde_json::Value,
    }
    Readiness for spec::Readiness { probe: Probe, timeout: Duration, every_node: bool }
    Liveness for spec::Liveness { probe: Option<Probe>, every: Duration, failures: u32, timeout: Duration }
    Ray for spec::ray::Ray { options: Vec<String>, is_driver: bool }
    Source for spec::JobSource {
        file: String, cwd: String, texts: BTreeMap<String, String>, variables: BTreeMap<String, String>,
        sets: Vec<String>, elsewhere: bool,
    }
    Origin for spec::Origin { file: String, line: u32, keeps_lines: bool }
    Snapshot { to: String, exclude: Vec<String>, include: Vec<String>, taken: Option<TakenSnapshot> }
    Container {
        image: String, mounts: Vec<Mount>, runtime: Option<Runtime>, options: Vec<String>, workdir: String,
        inputs: Vec<String>, outputs: Vec<String>, apptainer: Option<String>, entered: bool,
    }
    Allocation for rankrun_model::AllocationInfo { job_id: String, span: Option<(i64, i64)> }
    Submission for rankrun_model::Submission { id: RunId = RunId::unknown(), time: String, #[serde(skip_serializing_if = "Option::is_none")] code: Option<Code> }
    Code for rankrun_model::Code { commit: String, diff: Option<String> }
    TakenSnapshot for rankrun_model::TakenSnapshot { dir: String, commit: Option<String>, modified: bool }
    Signature for rankrun_model::Signature {
        kind: Kind = Kind::Unknown, about_peer: bool, any: Vec<String>, with: Vec<String>, advice: String,
        #[serde(skip_serializing_if = "Option::is_none")] peer_after: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")] code_after: Option<String>,
    }
    Command for spec::Command { program: Program, words: Vec<Template> }
    Host for spec::Host { name: String, slots: Option<u32> }
    LeasedRendezvous {
        #[serde(flatten)] rest: Rendezvous,
        #[serde(skip_serializing_if = "Option::is_none")] lease: Option<Duration>,
    }
    Rendezvous for spec::Rendezvous {
        backend: Backend, address: Option<Address>, port: Option<u16>, node_rank: Option<u32>,
        world_size: Option<u32>, first_rank: Option<u32>, id: Option<String>, local_address: Option<Address>,
        is_host: Option<bool>, join_timeout: Duration = seconds(900), last_call: Duration = seconds(30),
    }
    Network for spec::Network {
        interface: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")] coordinator_port: Option<PortRange>,
        #[serde(skip_serializing_if = "Vec::is_empty")] store_clients: Vec<ipnet::IpNet>,
    }
    PortRange for spec::PortRange { first: u16, last: u16 }
    Accelerate for spec::Accelerate {
        config: Option<String>, config_text: Option<String>, procs: Option<u32>, options: Vec<String>,
    }
    Restart for spec::Restart {
        max: u32, spares: u32, backoff: Option<Duration>, arguments: Vec<Argument>,
        hang_timeout: Option<Duration>, start_timeout: Option<Duration>, warn_after: Option<Duration>,
        progress_pattern: Option<String>, progress_file: Option<String>, bad_losses: Option<u32>,
        stacks: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")] node_timeout: Option<Duration>,
        #[serde(skip_serializing_if = "Option::is_none")]
        hold: Option<Duration>,
        #[serde(skip_serializing_if = "Option::is_none")] breakpoint_timeout: Option<Duration>,
        #[serde(skip_serializing_if = "Vec::is_empty")] with: Vec<String>,
    }
    Checkpoints for spec::Checkpoints {
        dir: Template,
        pattern: Option<String>,
        complete: Completeness,
        quarantine: bool,
        keep_copy: bool,
        signal: Option<i32>,
    }
    Deadline for spec::Deadline {
        margin: Duration = seconds(300), signal: Option<i32> = Some(libc::SIGUSR1), requeue: bool, max_requeues: u32 = 100,
        limit: Option<Duration>,
    }
    Stop for spec::Stop { grace: Duration = seconds(30), signals: Vec<i32> = vec![15, 2, 1, 3], linger: Duration = seconds(300) }
    Logs for spec::Logs {
        dir: Option<String>, redirects: StreamMap, tee: StreamMap, tee_prefix: Option<Template>,
        local_ranks: Vec<u32>, stdout_filters: Vec<String>, stderr_filters: Vec<String>, print_events: bool,
        console: Option<Vec<RankChoice>>, prefix: Option<Template>, path: Option<Template>,
        header: Option<Template>, fold: bool,
    }
    Bind for bind::Bind {
        one_gpu: bool, cpu: Option<CpuBinding>, memory: MemoryPolicy, nic: Option<Reach>, nics: Option<String>,
        nvme: Option<Reach>, expect: Vec<ExpectedPairing>, machine: Machine,
    }
    Machine for bind::Machine { sysroot: Option<String>, topo_file: Option<String>, host_facts: Option<String> }
    ExpectedPairing for bind::ExpectedPairing { hosts: Vec<String>, gpus: Vec<ExpectedDevices> }
    ExpectedDevices for bind::ExpectedDevices { gpu: u32, nic: Option<String>, nvme: Option<String> }
    Checks for checks::Checks {
        only: bool, log_dir: Option<String>, stop: BTreeSet<Check>, #[serde(skip_serializing_if = "BTreeSet::is_empty")] warn: BTreeSet<Check>, skip: BTreeSet<Check>, needs_gpus: bool,
        gpu_count: Option<u32>, gpu_memory_used: Amount = Amount::Percent(1.0), free_space: FreeSpace,
        memlock: Option<u64>, open_files: u64 = 1024, clock_skew: Duration = seconds(2), run: Vec<String>,
    }
    FreeSpace for checks::FreeSpace { shm: Option<u64>, caches: u64 = 1 << 30, logs: u64 = 100 << 20 }
    Monitor for checks::Monitor { every: Option<Duration> = Some(seconds(2)), stop_on_xid: Option<bool> }
    Metrics for metrics::Metrics { pattern: Option<String>, events: Option<Template>, listen: Option<SocketAddr> }
    Golden for metrics::Golden {
        events: Template, values: Option<Template>, metrics: Vec<String>, approximate: bool,
        tolerances: BTreeMap<String, String>, junit: Option<Template>, resume: Option<Resume>,
    }
    Resume for metrics::Resume { prepare: Option<Script>, arguments: Vec<Argument> }
    Torch for spec::Torch {
        role: String = "default".into(), virtual_local_rank: bool,
        signals_to_handle: String = "SIGTERM,SIGINT,SIGHUP,SIGQUIT".into(), store: StoreOwner,
    }
    Setting for spec::Setting { name: String, value: Template, source: SettingSource }
    EnvFile for spec::EnvFile {
        path: String, values: BTreeMap<String, String>, #[serde(skip_serializing_if = "std::ops::Not::not")] expand: bool,
    }
    EnvRule for spec::EnvRule {
        name: String, unset: bool, value: Option<Template>, default: Option<Template>, prepend: Vec<Template>,
        append: Vec<Template>,
    }
    Setup for spec::Setup {
        action: SetupAction, timeout: Duration = seconds(3600),
        #[serde(skip_serializing_if = "Option::is_none")] origin: Option<Origin>,
    }
    Limit for spec::Limit { resource: String, value: LimitValue }
    Uv for spec::Uv { project: String, sync: Option<Vec<String>>, optional: bool }
    Caches for spec::Caches { root: Template, recreate: bool, except: Vec<String> }
    Dirs for spec::Dirs { create: Vec<Template>, clean: Vec<Template>, group_writable: Vec<Template> }
    Hooks for spec::Hooks { once: Vec<Script>, before: Vec<Script>, on_failure: Vec<Script>, after: Vec<Script> }
    Script for spec::Script {
        name: String, run: String, epilogue: String, timeout: Duration = seconds(3600), each_attempt: bool,
        sets_outcome: bool, #[serde(skip_serializing_if = "Option::is_none")] origin: Option<Origin>,
    }
    Wrap for spec::Wrap { ranks: Vec<RankChoice>, with: Vec<Template> }
    Mount for spec::Mount { source: String, target: String, read_only: bool }
    SlurmOption for spec::SlurmOption { name: String, value: Option<String> }
}

enums! {
    #[serde(untagged)]
    Piece for spec::Piece { Text(text: String), Field { field: String } }
    #[serde(rename_all = "kebab-case")]
    CpuBinding for bind::CpuBinding { Node, Socket, Exclusive, CoreComplex }
    #[serde(rename_all = "UPPERCASE")]
    Distance for hardware::Distance { Pix, Pxb, Phb, Node, Sys }
    #[serde(rename_all = "snake_case")]
    Program for spec::Program { Executable, Script, Module, RunPath }
    #[serde(rename_all = "snake_case")]
    NodeCount for spec::NodeCount { All, Between { min: u32, max: u32 } }
    #[serde(rename_all = "snake_case")]
    ProcCount for spec::ProcCount { Number(count: u32), Gpu, Cpu, Auto }
    #[serde(rename_all = "snake_case")]
    Forward for spec::Forward { Everything, Named(names: Vec<String>) }
    #[serde(rename_all = "snake_case")]
    Backend for spec::Backend { Static, C10d }
    #[serde(rename_all = "snake_case")]
    Launcher for spec::Launcher {
        Torch, Accelerate(settings: Accelerate), Deepspeed { local_rank_arg: bool }, Jax, Mpi, PerNode,
        Ray(settings: Ray),
    }
    #[serde(rename_all = "snake_case")]
    Probe for spec::Probe {
        Http { path: String, port: Template }, Tcp(port: Template), Log(pattern: String), File(path: Template),
        Run(script: Script),
    }
    #[serde(rename_all = "snake_case")]
    StreamMap for spec::StreamMap { Every(streams: u8), PerRank(streams: Vec<(u32, u8)>) }
    #[serde(rename_all = "snake_case")]
    RankChoice for spec::RankChoice { All, None, First, Last, Between(low: u32, high: u32) }
    #[serde(rename_all = "snake_case")]
    MemoryPolicy for hardware::MemoryPolicy { None, Prefer, Strict }
    #[serde(rename_all = "snake_case")]
    Reach for bind::Reach { Nearest, Within(distance: Distance) }
    #[serde(rename_all = "snake_case")]
    Amount for checks::Amount { Percent(percent: f64), Bytes(bytes: u64) }
    #[serde(rename_all = "snake_case")]
    StoreOwner for rankrun_model::StoreOwner { Agent, RankZero }
    #[serde(rename_all = "snake_case")]
    SettingSource for spec::SettingSource { File, Environment, CommandLine }
    #[serde(rename_all = "snake_case")]
    SetupAction for spec::SetupAction {
        Limit(limit: Limit), Modules(names: Vec<String>), Source(path: Template), Run(script: String),
        Conda(name: Template), Venv(path: Template), Uv(project: Uv), Show(names: Vec<String>),
    }
    #[serde(rename_all = "snake_case")]
    LimitValue for spec::LimitValue { Unlimited, Max, Exactly(value: u64) }
    #[serde(rename_all = "snake_case")]
    Runtime for spec::Runtime { Pyxis, Apptainer }
    #[serde(rename_all = "snake_case")]
    Completeness for spec::Completeness { Auto, File(name: String), Run(script: String) }
}

scalar! {
    spec::Template as Vec<Piece>:
        |template| Frozen::store(&template.0), |pieces| spec::Template(pieces.load());
    spec::Argument as Vec<Vec<Piece>>:
        |argument| Frozen::store(&argument.0), |words| spec::Argument(words.load());
    spec::Ranks as Vec<RankChoice>:
        |ranks| Frozen::store(&ranks.0), |choices| spec::Ranks(choices.load());
}
