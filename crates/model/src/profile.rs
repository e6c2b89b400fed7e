//! How ranks spend a few seconds, and which of them the others wait for.

use crate::Rank;
use serde::{Deserialize, Serialize};

/// One rank over one window. Shares are of that window, measured by the clock of the rank's own host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankProfile {
    pub rank: Rank,
    pub host: String,
    /// For each equal part of the window, the share in which it waited for other ranks.
    pub waiting: Vec<f32>,
    /// The same for saving a checkpoint and for importing, which one rank may rightly do alone.
    pub excused: Vec<f32>,
    /// Where most of the rest of its time went.
    pub places: Vec<CodePlace>,
    /// It could have run, but had no CPU.
    pub run_queue: f32,
    pub io_wait: f32,
    pub garbage_collection: f32,
    /// The shortest round trip to another host over the connections that it uses.
    pub round_trip_seconds: Option<f32>,
    /// The TCP segments with data that it sends to other hosts.
    pub segments_per_second: f32,
    pub gpu: Option<GpuProfile>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuProfile {
    /// The share in which collectives ran on the GPU, if PyTorch times them.
    pub collectives: Option<f32>,
    pub busy: Option<f32>,
    pub throttled_by: Vec<String>,
}

/// Frames read `function (file:line)`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CodePlace {
    /// The innermost frame of the user's own code, or else the innermost of all.
    pub frame: String,
    /// The innermost frame, if that is another.
    pub inside: Option<String>,
    pub share: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Slowness {
    Code,
    GarbageCollection,
    RunQueue,
    IoWait,
    Gpu,
    Network,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Straggler {
    /// `None` stands for all ranks of the host.
    pub rank: Option<Rank>,
    pub host: String,
    /// `None` where no Python function is at fault.
    #[serde(rename = "where")]
    pub frame: Option<String>,
    /// The share of the step time that the others lose.
    pub cost: f64,
    pub reason: Slowness,
    /// It was behind whenever any rank was. `None` if the window had only one part.
    pub always: Option<bool>,
    /// All of that in one sentence.
    pub what: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StragglerReport {
    pub stragglers: Vec<Straggler>,
    /// The share of the time that is lost to ranks that take turns at being slow.
    pub rotating_cost: f64,
    /// The median share in which a rank waits for others.
    pub waiting: f64,
    pub ranks_seen: u32,
    /// Why some ranks were not seen.
    pub missing: Vec<String>,
}
