//! Reads one of the selftest's run directories into plain values, which are then judged.

use super::fault::Fault;
use jiff::Timestamp;
use rankrun_model::{Attempt, Cause, Channel, Event, EventKind, Rank, State, Summary};
use rankrun_rundir::RunDir;
use rankrun_rundir::analysis::monitor_csv::{self, GpuRow, RankRow};
use serde::Deserialize;
use std::collections::BTreeMap;

/// The selftest's runs are short, so this many bytes hold all of a host's samples.
const SAMPLE_BYTES: u64 = 16 << 20;

/// A line that `messages.py` wrote.
#[derive(Deserialize)]
pub struct Message {
    pub rank: Rank,
    pub attempt: Attempt,
    /// Seconds since 1970, by the clock of the rank's host.
    pub time: f64,
    #[serde(flatten)]
    pub body: Body,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Body {
    Node(Box<Node>),
    FirstStep,
    Trained {
        weights: String,
        preloaded: bool,
    },
    Fault {
        fault: Fault,
    },
    FaultHadNoEffect,
    /// What `rankrun slow --json` printed.
    Stragglers {
        report: String,
    },
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuBuild {
    Cuda,
    Rocm,
}

/// What a node says of its PyTorch and its GPUs. A command gives its output or why it failed.
#[derive(Deserialize)]
pub struct Node {
    pub host: String,
    pub python: String,
    pub torch: String,
    pub gpu_build: Option<GpuBuild>,
    pub torch_gpus: u32,
    pub has_nccl: bool,
    pub has_mps: bool,
    /// `rankrun topo --json` without `CUDA_VISIBLE_DEVICES`.
    pub topo_all: Result<String, String>,
    pub topo_visible: Result<String, String>,
    /// Each GPU's UUID, bus id and name, as CSV.
    pub smi_gpus: Result<String, String>,
    /// `nvidia-smi -L`, which also lists MIG instances.
    pub smi_list: Result<String, String>,
}

/// The monitor's rows for one host.
pub struct Samples {
    pub gpus: Vec<GpuRow>,
    pub ranks: Vec<RankRow>,
}

#[derive(Default)]
pub struct Record {
    /// When the command was started.
    pub launched: Timestamp,
    /// Why the launcher gave no outcome of its own: it timed out, or refused the command.
    pub launch_error: Option<String>,
    pub summary: Option<Summary>,
    pub events: Vec<Event>,
    pub messages: Vec<Message>,
    pub samples: BTreeMap<String, Samples>,
}

fn read_messages(dir: &RunDir) -> Vec<Message> {
    let logs = dir.logs();
    let mut messages = Vec::new();
    for attempt in logs.attempts() {
        let streams = logs.streams(attempt, |stream| stream.channel == Channel::Stdout);
        for segment in streams.values().flatten() {
            let bytes = segment.read(segment.start, segment.len).unwrap_or_default();
            let parse = |line: &str| -> Option<Message> {
                serde_json::from_str(line.strip_prefix("selftest: ")?).ok()
            };
            messages.extend(rankrun_text::decode(&bytes).lines().filter_map(parse));
        }
    }
    messages
}

impl Record {
    /// What is missing from the directory is missing from the record, which no check passes on.
    pub fn read(dir: &RunDir) -> Self {
        let events: Vec<Event> = dir.events().into_iter().flatten().collect();
        let mut samples = BTreeMap::new();
        for host in events.iter().filter_map(|event| event.host.as_ref()) {
            samples.entry(host.clone()).or_insert_with(|| Samples {
                gpus: monitor_csv::read(dir, host, SAMPLE_BYTES, 0),
                ranks: monitor_csv::read(dir, host, SAMPLE_BYTES, 0),
            });
        }
        Self {
            summary: dir.summary().ok().flatten(),
            messages: read_messages(dir),
            events,
            samples,
            ..Self::default()
        }
    }

    /// Why the run did not succeed. It is `None` if it did.
    pub fn failure(&self) -> Option<String> {
        match (&self.launch_error, &self.summary) {
            (Some(error), _) => Some(error.clone()),
            (None, Some(summary)) if summary.state == State::Succeeded => None,
            _ => Some(
                self.final_cause()
                    .map_or("the run left no summary".into(), |cause| cause.what.clone()),
            ),
        }
    }

    pub fn final_cause(&self) -> Option<&Cause> {
        self.summary.as_ref()?.cause.as_ref()
    }

    pub fn cause_of(&self, attempt: Attempt) -> Option<&Cause> {
        self.events.iter().find_map(|event| match &event.kind {
            EventKind::AttemptEnded { cause } if event.attempt == attempt => cause.as_ref(),
            _ => None,
        })
    }

    pub fn messages_of(&self, attempt: Attempt) -> impl Iterator<Item = &Message> {
        let messages = self.messages.iter();
        messages.filter(move |message| message.attempt == attempt)
    }

    /// The nodes that described themselves, in order.
    pub fn nodes(&self) -> Vec<&Node> {
        let bodies = self.messages.iter().map(|message| &message.body);
        bodies
            .filter_map(|body| match body {
                Body::Node(node) => Some(&**node),
                _ => None,
            })
            .collect()
    }
}
