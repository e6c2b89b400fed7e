//! Decides what the GPU errors on one node mean for its attempt.

use crate::gpu_errors::{Severity, gpu_errors};
use rankrun_model::health::Sample;
use rankrun_model::{Cause, Kind, LocalRank, Place};
use std::collections::{BTreeMap, BTreeSet};

/// Why a sample was taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Occasion {
    First,
    Regular,
    /// A rank has just failed.
    Failure,
}

#[derive(Debug, PartialEq)]
pub enum GpuVerdict {
    EndAttempt(Cause),
    Warn { what: String, needs_repair: bool },
}

#[derive(Debug)]
pub struct GpuFaults {
    host: String,
    place: Place,
    gpus_in_use: usize,
    /// The user wants a GPU fault to end the attempt.
    stops_on_xid: bool,
    pids: BTreeMap<LocalRank, u32>,
    /// A rank has failed, so that there is nothing left to spare.
    has_failed: bool,
    /// One that was only warned of.
    fault: Option<Cause>,
    /// A failing GPU repeats itself, and the user is told once.
    told: BTreeSet<(u32, String)>,
}

impl GpuFaults {
    pub fn new(host: &str, place: Place, gpus_in_use: usize, stops_on_xid: bool) -> Self {
        Self {
            host: host.into(),
            place,
            gpus_in_use,
            stops_on_xid,
            pids: BTreeMap::new(),
            has_failed: false,
            fault: None,
            told: BTreeSet::new(),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Each running rank with its pid.
    pub fn running_ranks(&self) -> Vec<(u32, u32)> {
        self.pids
            .iter()
            .map(|(local, pid)| (self.place.rank(*local).0, *pid))
            .collect()
    }

    pub fn handle_rank_started(&mut self, local: LocalRank, pid: u32) {
        self.pids.insert(local, pid);
    }

    /// Gives the GPU fault, if there was one, that explains the rank's failure.
    pub fn handle_rank_exited(&mut self, local: LocalRank, failed: bool) -> Option<Cause> {
        self.pids.remove(&local);
        self.has_failed |= failed;
        self.fault.take_if(|_| failed)
    }

    pub fn handle_sample(&mut self, sample: &Sample, occasion: Occasion) -> Vec<GpuVerdict> {
        let mut verdicts = Vec::new();
        for error in gpu_errors(sample, occasion == Occasion::First) {
            let Some(user) = self.user_of(error.gpu, sample) else {
                continue;
            };
            let what = format!("GPU {} on {} {}", error.gpu, self.host, error.what);
            if !self.told.insert((error.gpu, error.what)) {
                continue;
            }
            let advice = "Exclude this node, and have its GPU reset or replaced.";
            let cause = Cause {
                rank: self
                    .place
                    .local_ranks()
                    .nth(user)
                    .map(|local| self.place.rank(local)),
                ..Cause::new(Kind::GpuFault, &what)
                    .on(&self.host)
                    .advise(advice)
            };
            let ends_attempt = error.severity == Severity::Fatal
                && occasion != Occasion::Failure
                && (self.stops_on_xid || self.has_failed)
                && !self.pids.is_empty();
            if ends_attempt {
                verdicts.push(GpuVerdict::EndAttempt(cause));
                continue;
            }
            if error.severity != Severity::Warning {
                self.fault.get_or_insert(cause);
            }
            verdicts.push(GpuVerdict::Warn {
                what,
                needs_repair: error.needs_repair,
            });
        }
        verdicts
    }

    /// The local rank that uses a GPU. `None` if it is another job's.
    fn user_of(&self, gpu: u32, sample: &Sample) -> Option<usize> {
        let position = sample.gpus.iter().position(|other| other.index == gpu)?;
        let listed = self
            .pids
            .iter()
            .find(|(_, pid)| sample.gpus[position].pids.contains(pid));
        (position < self.gpus_in_use)
            .then_some(position)
            .or(listed.map(|(local, _)| local.0 as usize))
    }
}
