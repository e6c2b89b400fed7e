//! The selftest's launches in their order, each handed to its judge.

use super::fault::Fault;
use super::launcher::Launcher;
use super::record::Record;
use super::report::{Check, Report, Verdict};
use super::setup::{self, Setup};
use super::{Settings, discovery, health, training};
use crate::views::selftest::progress;
use anyhow::Result;
use rankrun_model::{Attempt, Kind};
use rankrun_text as text;
use std::time::{Duration, Instant};

pub const PROGRAMS: [(&str, &str); 4] = [
    ("straggle.py", include_str!("straggle.py")),
    ("messages.py", include_str!("messages.py")),
    ("node.py", include_str!("node.py")),
    ("train.py", include_str!("train.py")),
];

const FAST_MONITOR: &str = "--set=monitor.every=250ms";
/// A GPU that fails this preflight check is taken for someone else's.
const BUSY_LIMIT: &str = "--set=checks.gpu_memory_used=10%";
/// With it, rankrun leaves the store and its port to rank 0.
const OWN_STORE: &str = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE";
/// torchrun's rendezvous and shutdown each have waits of up to 30 s.
const TORCHRUN_ALLOWANCE: Duration = Duration::from_secs(60);

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(ToString::to_string).collect()
}

/// Gives `None` if PyTorch does not run on every node.
async fn describe_nodes(
    launcher: &mut Launcher,
    options: &Settings,
    report: &mut Report,
) -> Result<Option<Setup>> {
    progress("looking at PyTorch and the GPUs");
    // A check that can stop the job makes the ranks wait for the checks. The GPU driver is then
    // loaded before they start, and the monitor's first sample comes before they end.
    let (script, binary) = (launcher.path("node.py"), text::from_os(&launcher.binary));
    let flags = [FAST_MONITOR, "--set=checks.stop=workdir"];
    let command = [words(&flags), words(&[&script, "describe", &binary])].concat();
    let run = launcher.run("describe", &command, options.timeout).await?;
    let nodes = run.nodes();
    let (None, Some(first)) = (run.failure(), nodes.first()) else {
        let why = run.failure().unwrap_or("no node described itself".into());
        report.add(Check::Pytorch, Verdict::failed(why));
        report.hint = hint(&run);
        return Ok(None);
    };
    let version = format!("{} in {}", first.torch, first.python);
    report.add(Check::Pytorch, Verdict::passed(version));
    let each = |judge: fn(_) -> Verdict| Verdict::worst(nodes.iter().copied().map(judge));
    report.add(Check::Discovery, each(discovery::against_nvidia_smi));
    report.add(Check::GpuCount, each(discovery::against_pytorch));
    let usage = if options.use_busy_gpus || nodes.iter().any(|node| node.torch_gpus == 0) {
        Record::default()
    } else {
        let command = words(&[BUSY_LIMIT, "--no-python", "true"]);
        launcher.run("usage", &command, options.timeout).await?
    };
    let setup = Setup::choose(&nodes, setup::baselines(&run), health::busy_host(&usage));
    report.hosts = nodes.iter().map(|node| node.host.clone()).collect();
    (report.backend, report.ranks) = (Some(setup.backend()), setup.ranks());
    Ok(Some(setup))
}

fn hint(run: &Record) -> Option<String> {
    if run.launch_error.is_some() {
        return None;
    }
    let cause = run.final_cause()?;
    let advice = match cause.kind {
        Kind::Environment if cause.what.contains("node.py") => {
            "give --dir a directory that every node sees"
        }
        Kind::Environment if cause.rank.is_some() => {
            "activate an environment that has PyTorch, or set PYTHON_EXEC to its interpreter"
        }
        _ => &cause.advice,
    };
    (!advice.is_empty()).then(|| advice.into())
}

async fn dirty_gpu(
    launcher: &mut Launcher,
    options: &Settings,
    setup: &Setup,
    hosts: &[String],
) -> Result<Verdict> {
    if let Some(why) = &setup.no_gpus {
        return Ok(Verdict::not_checked(why));
    }
    progress("launching beside a process that holds GPU memory");
    let command = [
        launcher.path("node.py"),
        "dirty-gpu".into(),
        text::from_os(&launcher.binary),
        text::from_os(&launcher.directory),
        health::DIRTY_MIB.to_string(),
    ];
    let holder = launcher.run("holder", &command, options.timeout).await?;
    if let Some(why) = holder.failure() {
        return Ok(Verdict::failed(why));
    }
    Ok(Verdict::worst(hosts.iter().enumerate().map(
        |(rank, host)| {
            let read = |name| launcher.read(&format!("{name}-{rank}"));
            health::dirty_gpu(setup, host, &read("idle"), &read("dirty"))
        },
    )))
}

/// The flags that rankrun and torchrun share, then the training script with its arguments.
fn training_command(launcher: &Launcher, setup: &Setup, faults: &[Fault]) -> Vec<String> {
    let mut command = vec![
        format!("--nproc_per_node={}", setup.ranks_per_node),
        format!("--max_restarts={}", faults.len()),
        launcher.path("train.py"),
        setup.backend().into(),
    ];
    command.extend(faults.iter().map(|fault| fault.check().name().into()));
    command
}

/// Runs one attempt for each fault, and a last one that succeeds.
async fn train(
    launcher: &mut Launcher,
    options: &Settings,
    setup: &Setup,
    (name, flags): (&str, &[&str]),
    faults: &[Fault],
) -> Result<Record> {
    // Only the line before the injected hang counts as progress, so the short timeout cannot end
    // an attempt that is merely slow. Until that line, the start timeout applies.
    let supervision = [
        &format!("--hang-timeout={}", setup::HANG_TIMEOUT.as_secs()),
        "--set=restart.progress_pattern=fault.: .hang",
        &format!(
            "--set=restart.start_timeout={}",
            options.timeout.as_secs_f64()
        ),
    ];
    let command = [
        words(flags),
        words(&supervision),
        training_command(launcher, setup, faults),
    ];
    // One more share is for the nodes to meet, and for preloading.
    let limit = options.timeout * (faults.len() as u32 + 2);
    launcher.run(name, &command.concat(), limit).await
}

async fn straggler(launcher: &mut Launcher, options: &Settings, setup: &Setup) -> Result<Verdict> {
    if setup.ranks() < 2 {
        return Ok(Verdict::not_checked("one rank waits for no other"));
    }
    progress("training with a straggler");
    let ranks = format!("--nproc_per_node={}", setup.ranks_per_node);
    let (script, binary, run_dir) = (
        launcher.path("straggle.py"),
        text::from_os(&launcher.binary),
        launcher.path("straggler"),
    );
    let command = words(&[
        "--preload=auto",
        FAST_MONITOR,
        &ranks,
        &script,
        setup.backend(),
        &binary,
        &run_dir,
    ]);
    Ok(training::straggler(
        &launcher
            .run("straggler", &command, options.timeout * 2)
            .await?,
        setup,
    ))
}

fn judge_faults(run: &Record, setup: &Setup, report: &mut Report) {
    for (attempt, fault) in (0..).map(Attempt).zip(setup.faults()) {
        report.add(fault.check(), training::fault(run, setup, attempt, fault));
    }
    if let Some(why) = &setup.no_gpus {
        report.add(Check::GpuOom, Verdict::not_checked(why));
    }
    if let Some(why) = setup.no_gpus.as_deref().or(setup.no_illegal_access) {
        report.add(Check::GpuIllegalAccess, Verdict::not_checked(why));
    }
}

pub async fn run(launcher: &mut Launcher, options: &Settings, report: &mut Report) -> Result<()> {
    let Some(setup) = describe_nodes(launcher, options, report).await? else {
        report.skip_the_rest("PyTorch did not run");
        return Ok(());
    };
    // This comes first, while no memory of an earlier run is waiting to be freed.
    let dirty = dirty_gpu(launcher, options, &setup, &report.hosts).await?;
    report.add(Check::DirtyGpu, dirty);

    if setup.needs_own_store && launcher.env.insert(OWN_STORE.into(), "1".into()).is_none() {
        progress(&format!(
            "warning: PyTorch before 2.2 needs {OWN_STORE}=1; set it for your jobs too"
        ));
    }
    progress("training without preloading");
    let began = Instant::now();
    let plain = train(launcher, options, &setup, ("plain", &[]), &[Fault::Kill]).await?;
    let plain_took = began.elapsed();
    report.add(Check::Training, training::plain(&plain, &setup));
    let Ok(reference) = training::weights(&plain, &setup, Attempt(0)) else {
        report.skip_the_rest("training failed");
        return Ok(());
    };
    report.add(Check::NcclPeers, training::nccl_peers(&setup));

    progress("training with preloading, and injecting faults");
    let launch = ("preload", &["--preload=auto", FAST_MONITOR][..]);
    let run = train(launcher, options, &setup, launch, &setup.faults()).await?;
    report.add(Check::Preload, training::preloaded(&run, &setup, reference));
    judge_faults(&run, &setup, report);
    if training::weights(&run, &setup, Attempt(0)).is_ok() {
        report.add(Check::Monitor, health::monitor(&run, &setup));
        report.add(Check::GpuMonitor, health::gpu_monitor(&run, &setup));
    }

    report.add(
        Check::Straggler,
        straggler(launcher, options, &setup).await?,
    );

    progress("training with torchrun");
    // rankrun starts a torchrun on each node, and so also ends whatever that leaves behind.
    // With a shared store, torchrun's restart would read the keys of the attempt before.
    launcher.env.insert(OWN_STORE.into(), "1".into());
    let command = [
        words(&[&launcher.path("node.py"), "torchrun"]),
        words(&[&format!("--log_dir={}", launcher.path("torchrun-logs"))]),
        training_command(launcher, &setup, &[Fault::Kill]),
    ];
    let limit = Duration::from_secs(plain_took.as_secs() * 3) + TORCHRUN_ALLOWANCE;
    let run = launcher.run("torchrun", &command.concat(), limit).await?;
    report.add(Check::Torchrun, training::torchrun(&run, &setup, reference));
    report.skip_the_rest("training with preloading failed");
    Ok(())
}
