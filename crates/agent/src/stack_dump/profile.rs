//! Watches one rank for a few seconds: its stacks, and what the kernel counts for it.

use super::{DumpContext, Target, becomes_true, listener, request, stacks, state};
use rankrun_control::wire::ProfileOrder;
use rankrun_diagnose::samples::{Frame, StackSample, summarise};
use rankrun_model::profile::{GpuProfile, RankProfile};
use rankrun_sys::process::{self, descendants};
use rankrun_sys::sockets::{self, Sending};
use rankrun_sys::tasks::{on_thread, timeout};
use rankrun_text as text;
use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

/// The bootstrap cuts its window into this many parts.
const PARTS: usize = 10;
const PY_SPY_RATE: u32 = 100;
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A rank that holds the GIL answers late.
const LATE: Duration = Duration::from_secs(3);
const LARGEST_SOURCE: u64 = 4 << 20;

#[derive(Default)]
struct Sampled {
    samples: Vec<StackSample>,
    parts: usize,
    garbage_collection: f32,
    gpu: Option<GpuProfile>,
}

/// Reads `outer (file:line);inner (file:line)`, as both samplers write it.
fn frames(stack: &str) -> Vec<Frame> {
    let frame = |text: &str| {
        let (function, place) = text.strip_suffix(')')?.split_once(" (")?;
        let (file, line) = place.rsplit_once(':')?;
        Some(Frame {
            function: function.into(),
            file: file.into(),
            line: line.parse().ok()?,
        })
    };
    stack.rsplit(';').filter_map(frame).collect()
}

fn parse(answer: &str) -> Option<Sampled> {
    let mut lines = answer.lines();
    let (uses_gpu, collectives) = lines.next()?.split_once(' ')?;
    let gpu = (uses_gpu == "1").then(|| GpuProfile {
        collectives: collectives.parse().ok(),
        ..GpuProfile::default()
    });
    let garbage_collection = lines.next()?.parse().ok()?;
    let sample = |line: &str| {
        let mut words = line.splitn(4, ' ');
        let (part, is_asleep, seconds) = (
            words.next()?.parse().ok()?,
            words.next()? == "1",
            words.next()?.parse().ok()?,
        );
        Some(StackSample {
            part,
            seconds,
            is_asleep,
            frames: frames(words.next()?),
            source: String::new(),
        })
    };
    Some(Sampled {
        samples: lines.filter_map(sample).collect(),
        parts: PARTS,
        garbage_collection,
        gpu,
    })
}

async fn by_bootstrap(prefix: &Path, order: ProfileOrder) -> Option<Sampled> {
    let path = prefix.with_extension(format!("profile-{}", order.round));
    request(
        prefix,
        &format!("{} {}", order.window.as_secs_f64(), order.round),
    )
    .then_some(())?;
    tokio::time::sleep(order.window).await;
    let mut answer = String::new();
    let has_answered = becomes_true(LATE, || {
        answer = fs::read_to_string(&path).unwrap_or_default();
        answer.ends_with("\nend")
    });
    let has_answered = has_answered.await;
    let _ = fs::remove_file(path);
    parse(&answer).filter(|_| has_answered)
}

/// py-spy does not say which samples were asleep, so one copy counts all and another only the rest.
async fn by_py_spy(pid: u32, window: Duration, around: &DumpContext) -> Option<Sampled> {
    let record = async |more: &str| {
        let (seconds, output) = (
            window.as_secs().max(1),
            tempfile::NamedTempFile::new().ok()?,
        );
        let line = format!(
            "py-spy record --nonblocking --threads --full-filenames --format raw --rate {PY_SPY_RATE} --duration {seconds} --pid {pid} {more} --output"
        );
        let mut argv: Vec<String> = line.split_whitespace().map(String::from).collect();
        argv.push(text::from_os(output.path()));
        around
            .children
            .output(process::command(&argv, &around.env), window + LATE)
            .await?;
        let counted = |line: &str| {
            let (stack, count) = line
                .strip_prefix(&format!("thread ({pid})"))?
                .rsplit_once(' ')?;
            Some((frames(stack), count.parse::<f64>().ok()?))
        };
        Some(
            text::decode(&fs::read(output.path()).ok()?)
                .lines()
                .filter_map(counted)
                .collect::<HashMap<_, _>>(),
        )
    };
    let (all, awake) = tokio::join!(record("--idle"), record(""));
    let (all, awake) = (
        all.filter(|all| !all.is_empty())?,
        awake.unwrap_or_default(),
    );
    let mut samples = Vec::new();
    for (frames, count) in all {
        let awake = awake.get(&frames).map_or(0.0, |awake| awake.min(count));
        for (is_asleep, count) in [(false, awake), (true, count - awake)] {
            samples.push(StackSample {
                part: 0,
                seconds: count / f64::from(PY_SPY_RATE),
                is_asleep,
                frames: frames.clone(),
                source: String::new(),
            });
        }
    }
    Some(Sampled {
        samples,
        parts: 1,
        ..Sampled::default()
    })
}

/// The seconds for which a process's main thread has waited for a CPU.
fn run_queue_seconds(pid: u32) -> Option<f32> {
    let counters = fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
    Some((counters.split(' ').nth(1)?.parse::<f64>().ok()? / 1e9) as f32)
}

fn segments_between(before: &[Sending], after: &[Sending]) -> f32 {
    let before: HashMap<_, _> = before.iter().map(|old| (old.inode, old.segments)).collect();
    let sent = |new: &Sending| {
        new.segments
            .wrapping_sub(*before.get(&new.inode).unwrap_or(&0)) as f32
    };
    after.iter().map(sent).sum()
}

/// Fills in what the kernel knows.
async fn count(pid: u32, window: Duration, profile: &mut RankProfile) {
    let (began, queued_before) = (Instant::now(), run_queue_seconds(pid));
    let sending = async || {
        on_thread(move || sockets::sending(pid, window))
            .await
            .unwrap_or_default()
    };
    let (mut looks, mut in_io, mut meanwhile) = (0_u16, 0_u16, Vec::new());
    let before = sending().await;
    while began.elapsed() < window {
        tokio::time::sleep(LOOK_EVERY.max(window / 100)).await;
        (looks, in_io) = (looks + 1, in_io + u16::from(state(pid) == Some('D')));
        if looks % 10 == 5 {
            meanwhile.extend(sending().await);
        }
    }
    let queued = run_queue_seconds(pid)
        .zip(queued_before)
        .map_or(0.0, |(after, before)| after - before);
    profile.run_queue = queued / began.elapsed().as_secs_f32();
    profile.io_wait = f32::from(in_io) / f32::from(looks.max(1));
    let after = sending().await;
    let round_trips = meanwhile
        .iter()
        .chain(&after)
        .filter_map(|connection| connection.round_trip);
    profile.round_trip_seconds = round_trips.min().as_ref().map(Duration::as_secs_f32);
    profile.segments_per_second = segments_between(&before, &after) / began.elapsed().as_secs_f32();
}

/// Gives each sample its innermost line of source.
fn add_sources(pid: u32, mut samples: Vec<StackSample>) -> Vec<StackSample> {
    let mut files = HashMap::<String, String>::new();
    for sample in &mut samples {
        if let Some(frame) = sample.frames.first() {
            let read = || {
                rankrun_sys::files::read_text(
                    &Path::new(&format!("/proc/{pid}/cwd")).join(&frame.file),
                    LARGEST_SOURCE,
                )
                .unwrap_or_default()
            };
            let source = files.entry(frame.file.clone()).or_insert_with(read);
            sample.source = source
                .lines()
                .nth(frame.line.saturating_sub(1) as usize)
                .unwrap_or_default()
                .into();
        }
    }
    samples
}

/// `gpu` tells how the rank's GPU is doing, if it has one. The error says why the rank cannot be seen.
pub async fn profile_rank(
    target: Target,
    order: ProfileOrder,
    around: &DumpContext,
    gpu: impl FnOnce(u32) -> Option<GpuProfile>,
) -> Result<RankProfile, &'static str> {
    let tree = target.pid.map(descendants).ok_or("it is not running")?;
    let listener = listener(&tree, target.folder.as_deref());
    let python = || {
        tree.iter()
            .find(stacks::is_python)
            .copied()
            .filter(|_| order.is_requested)
    };
    let pid = listener
        .as_ref()
        .map(|(pid, _)| *pid)
        .or_else(python)
        .ok_or("it is no Python program")?;
    let mut profile = RankProfile {
        rank: target.rank,
        host: around.host.clone(),
        ..RankProfile::default()
    };
    let sample = async {
        match &listener {
            Some((_, prefix)) => by_bootstrap(prefix, order).await.ok_or("it did not answer"),
            None => by_py_spy(pid, order.window, around).await.ok_or(
                "py-spy is missing or may not attach; start the job with --set restart.stacks=true",
            ),
        }
    };
    let counted = async {
        count(pid, order.window, &mut profile).await;
        Ok(())
    };
    let (
        Sampled {
            samples,
            parts,
            garbage_collection,
            gpu: own,
        },
        (),
    ) = tokio::try_join!(sample, counted)?;
    let collectives = own.as_ref().and_then(|gpu| gpu.collectives);
    // Only the rank itself knows whether it uses the GPU that it was given.
    profile.gpu = gpu(pid)
        .filter(|_| own.is_some() || listener.is_none())
        .map(|seen| GpuProfile {
            collectives,
            ..seen
        })
        .or(own);
    profile.garbage_collection = garbage_collection;
    let samples = timeout(LATE, on_thread(move || add_sources(pid, samples))).await;
    summarise(
        &samples
            .ok()
            .and_then(Result::ok)
            .ok_or("its source files cannot be read")?,
        parts,
        &mut profile,
    );
    Ok(profile)
}
