//! A run's status in Prometheus's text format, and a server for it.

use crate::analysis::goodput::{self, Use};
use crate::analysis::{GpuStatus, RankStatus, Run, Status};
use crate::error::Result;
use rankrun_sys::Ignore;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MIB: f64 = 1_048_576.0;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_REQUEST: usize = 8 << 10;
const MOST_CLIENTS: usize = 16;
/// However often it is asked, the run is read at most this often.
const FRESH: Duration = Duration::from_secs(1);

fn label(name: &str, value: impl ToString) -> String {
    let value = value
        .to_string()
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n");
    format!(",{name}=\"{value}\"")
}

struct Page {
    text: String,
    run: String,
}

impl Page {
    /// Each value comes with its further labels.
    fn gauge(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (String, Option<f64>)>,
    ) {
        self.text += &format!("# HELP rankrun_{name} {help}\n# TYPE rankrun_{name} gauge\n");
        for (labels, value) in values
            .into_iter()
            .filter_map(|(labels, value)| Some((labels, value?)))
        {
            let value = value.to_string().replace("inf", "Inf");
            self.text += &format!("rankrun_{name}{{{}{labels}}} {value}\n", self.run);
        }
    }
}

type Figure<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

#[rustfmt::skip]
const OF_RUN: [Figure<Status>; 9] = [
    ("attempt", "The latest attempt, counted from 0.", |run| run.attempt.map(f64::from)),
    ("exit_code", "The exit status of a run that has ended.", |run| run.exit_code.map(f64::from)),
    ("step", "The latest step.", |run| Some(run.progress.as_ref()?.step? as f64)),
    ("total_steps", "The last step that the program will take.", |run| Some(run.progress.as_ref().filter(|progress| progress.epoch.is_none())?.total? as f64)),
    ("epoch", "The epoch within which the step is counted.", |run| Some(run.progress.as_ref()?.epoch? as f64)),
    ("loss", "The latest loss.", |run| run.progress.as_ref()?.loss),
    ("step_seconds", "The median time of the latest steps.", |run| run.progress.as_ref()?.step_seconds),
    ("step_timestamp_seconds", "When the latest step was reported.", |run| Some(run.progress.as_ref()?.time.as_second() as f64)),
    ("allocation_left_seconds", "Until Slurm's time limit.", |run| run.allocation_seconds_left),
];

#[rustfmt::skip]
const OF_ROLE: [Figure<Status>; 2] = [
    ("role_ready", "Whether the role has passed its readiness probe.", |run| Some(f64::from(run.role.as_ref()?.ready))),
    ("role_attempt", "The role's latest attempt, counted from 0.", |run| run.attempt.map(f64::from)),
];

#[rustfmt::skip]
const OF_RANK: [Figure<RankStatus>; 4] = [
    ("rank_running", "Whether the rank is running.", |rank| Some(f64::from(rank.state == "running"))),
    ("rank_cpu_cores", "CPU use of the rank and its descendants.", |rank| Some(rank.cpu_percent? / 100.0)),
    ("rank_resident_bytes", "Memory of the rank and its descendants.", |rank| Some(rank.resident_mb? as f64 * MIB)),
    ("rank_output_timestamp_seconds", "When the rank last wrote.", |rank| Some(rank.last_output_time?.as_second() as f64)),
];

#[rustfmt::skip]
const OF_GPU: [Figure<GpuStatus>; 6] = [
    ("gpu_busy_ratio", "The share of time in which a kernel ran.", |gpu| Some(gpu.busy_percent? / 100.0)),
    ("gpu_memory_used_bytes", "GPU memory in use.", |gpu| Some(gpu.memory_used_mb? as f64 * MIB)),
    ("gpu_memory_bytes", "All of the GPU's memory.", |gpu| Some(gpu.memory_total_mb? as f64 * MIB)),
    ("gpu_temperature_celsius", "The GPU's temperature.", |gpu| gpu.celsius),
    ("gpu_power_watts", "The GPU's power draw.", |gpu| gpu.watts),
    ("gpu_throttled", "Whether the GPU's clocks are held back.", |gpu| Some(f64::from(gpu.throttled_by.is_some()))),
];

pub fn exposition(status: &Status) -> String {
    let mut page = Page {
        text: String::new(),
        run: label("run", &status.id)[1..].into(),
    };
    let about = label("name", &status.name) + &label("state", status.state.name());
    page.gauge("info", "The run's name and state.", [(about, Some(1.0))]);
    for (name, help, value) in OF_RUN {
        page.gauge(name, help, [(String::new(), value(status))]);
    }
    if !status.roles.is_empty() {
        for (name, help, value) in OF_ROLE {
            page.gauge(
                name,
                help,
                status
                    .roles
                    .iter()
                    .map(|role| (label("role", &role.name), value(role))),
            );
        }
    }
    let uses = Use::ALL.map(|spent_on| {
        (
            label("use", spent_on.name()),
            Some(goodput::total(&status.time, spent_on)),
        )
    });
    page.gauge("time_seconds", "Where the run's time went.", uses);
    let mut flags = BTreeMap::<_, f64>::new();
    status
        .flags
        .iter()
        .for_each(|flag| *flags.entry(flag.kind).or_default() += 1.0);
    let flags = flags
        .into_iter()
        .map(|(kind, count)| (label("kind", kind.name()), Some(count)));
    page.gauge("flags", "How many things stand out.", flags);
    let stragglers = status.stragglers.iter().map(|straggler| {
        let rank = straggler
            .rank
            .map(|rank| label("rank", rank))
            .unwrap_or_default();
        (label("host", &straggler.host) + &rank, Some(straggler.cost))
    });
    page.gauge(
        "straggler_cost_ratio",
        "The share of the step time that a straggler costs.",
        stragglers,
    );

    // Two launchers on one machine are two nodes with one name.
    let nodes: BTreeMap<&String, _> = status.nodes.iter().map(|node| (&node.host, node)).collect();
    let memory = nodes.iter().map(|(host, node)| {
        (
            label("host", host),
            node.memory_used_mb.map(|mb| mb as f64 * MIB),
        )
    });
    page.gauge("node_memory_used_bytes", "Host memory in use.", memory);
    for (name, help, value) in OF_RANK {
        let ranks = status.ranks.iter().map(|rank| {
            (
                label("host", &rank.host)
                    + &label("rank", rank.rank)
                    + &rank
                        .role
                        .as_ref()
                        .map(|role| label("role", role))
                        .unwrap_or_default(),
                value(rank),
            )
        });
        page.gauge(name, help, ranks);
    }
    // MIG instances carry their GPU's number, and the last of them stands for it.
    let gpus = nodes.iter().flat_map(|(host, node)| {
        node.gpus
            .iter()
            .map(move |gpu| (label("host", host) + &label("gpu", gpu.index), gpu))
    });
    let gpus: BTreeMap<_, _> = gpus.collect();
    for (name, help, value) in OF_GPU {
        page.gauge(
            name,
            help,
            gpus.iter()
                .map(|(labels, gpu)| (labels.clone(), value(gpu))),
        );
    }
    page.text
}

fn answer(mut client: TcpStream, page: impl FnOnce() -> Result<String>) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let (mut request, mut chunk, began) = (Vec::new(), [0; 1024], Instant::now());
    while !request.ends_with(b"\r\n\r\n") && !request.ends_with(b"\n\n") {
        let count = client.read(&mut chunk)?;
        if count == 0 || request.len() > LONGEST_REQUEST || began.elapsed() > CLIENT_TIMEOUT {
            return Ok(());
        }
        request.extend_from_slice(&chunk[..count]);
    }
    let (code, body) = if [b"GET /metrics ", b"GET /metrics?"]
        .iter()
        .any(|start| request.starts_with(*start))
    {
        page().map_or_else(
            |error| ("500 Internal Server Error", format!("{error:#}\n")),
            |page| ("200 OK", page),
        )
    } else {
        ("404 Not Found", "The metrics are at /metrics.\n".into())
    };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    let head = format!(
        "HTTP/1.1 {code}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.write_all((head + &body).as_bytes())
}

/// Answers for ever. `run` is called for each reading, since a new run's files may not exist yet.
pub fn serve(listener: &TcpListener, run: impl Fn() -> Run + Send + Sync + 'static) -> ! {
    let shared = Arc::new((run, Mutex::new(None::<(Instant, String)>)));
    loop {
        let Ok((client, _)) = listener.accept() else {
            // A lack of descriptors may pass.
            std::thread::sleep(FRESH);
            continue;
        };
        if Arc::strong_count(&shared) > MOST_CLIENTS {
            continue;
        }
        let shared = Arc::clone(&shared);
        let page = move || {
            let mut latest = shared
                .1
                .lock()
                .unwrap_or_else(|poisoned| poisoned.into_inner());
            let fresh = latest.take().filter(|(read, _)| read.elapsed() < FRESH);
            let fresh = fresh.map_or_else(
                || {
                    shared.0()
                        .status()
                        .map(|status| (Instant::now(), exposition(&status)))
                },
                Ok,
            )?;
            Ok(latest.insert(fresh).1.clone())
        };
        std::thread::Builder::new()
            .name("metrics".into())
            .spawn(move || answer(client, page))
            .ignore("starting a thread for a scrape");
    }
}
