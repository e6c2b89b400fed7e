//! Turns a rank's sampled stacks into the time that it waited for other ranks, and where it spent the rest.

use rankrun_model::profile::{CodePlace, RankProfile};
use std::collections::HashMap;

const MOST_PLACES: usize = 12;
/// A rank that is innermost in one of these files is in a collective.
const COLLECTIVES: [&str; 7] = [
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/c10d_logger.py",
    "deepspeed/comm/",
    "mpi4py/",
    "horovod/",
];
/// These compute, and also wait for collectives in native code. On a CPU only the wait sleeps.
const COMPUTES_AND_WAITS: [&str; 4] = [
    "torch/autograd/",
    "torch/nn/parallel/",
    "torch/distributed/",
    "torch/_ops.py",
];
/// NCCL returns at once, so a rank waits where it next needs a result from its GPU.
const GPU_WAITS: [&str; 11] = [
    ".item(",
    ".cpu(",
    ".tolist(",
    ".numpy(",
    ".to(",
    ".cuda(",
    "float(",
    "synchronize(",
    "isnan(",
    "isfinite(",
    "block_until_ready(",
];
const SAVING_FILES: [&str; 4] = [
    "torch/serialization.py",
    "torch/distributed/checkpoint/",
    "safetensors/",
    "orbax/",
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: u32,
}

/// The time that a rank's main thread spent on one stack, in one part of the window.
#[derive(Clone, Debug)]
pub struct StackSample {
    pub part: usize,
    pub seconds: f64,
    pub is_asleep: bool,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The innermost frame's line of source.
    pub source: String,
}

impl Frame {
    fn is_in(&self, files: &[&str]) -> bool {
        files.iter().any(|file| self.file.contains(file))
    }

    fn is_own(&self) -> bool {
        !self.is_in(&["-packages/", "/lib/python3", "/lib64/python3"])
            && !self.file.starts_with("<frozen")
    }

    fn is_excused(&self) -> bool {
        let words = || self.function.split('_');
        // Activation checkpointing is compute, and autograd saves tensors.
        let saves = words().any(|word| word == "save") && !self.file.contains("torch/")
            || self.is_own()
                && words().any(|word| word == "write")
                && words().any(|word| ["checkpoint", "ckpt"].contains(&word));
        saves || self.is_in(&SAVING_FILES) || self.file.starts_with("<frozen importlib")
    }

    fn shown(&self) -> String {
        format!(
            "{} ({}:{})",
            self.function,
            self.file.rsplit('/').next().unwrap_or_default(),
            self.line
        )
    }
}

impl StackSample {
    fn is_waiting(&self, uses_gpu: bool) -> bool {
        let Some(innermost) = self.frames.first() else {
            return false;
        };
        let is_blocked = self.is_asleep || uses_gpu;
        let awaits_work =
            !innermost.file.contains("/lib/python3") || innermost.file.contains("-packages/");
        innermost.is_in(&COLLECTIVES)
            || is_blocked && innermost.is_in(&COMPUTES_AND_WAITS)
            || is_blocked && awaits_work && self.source.contains(".wait()")
            || uses_gpu && GPU_WAITS.iter().any(|call| self.source.contains(call))
    }
}

/// Fills in `waiting`, `excused` and `places`.
pub fn summarise(samples: &[StackSample], parts: usize, profile: &mut RankProfile) {
    let (mut seen, mut waiting, mut excused) =
        (vec![0.0; parts], vec![0.0; parts], vec![0.0; parts]);
    let mut places = HashMap::<_, f64>::new();
    for sample in samples.iter().filter(|sample| sample.part < parts) {
        seen[sample.part] += sample.seconds;
        if sample.is_waiting(profile.gpu.is_some()) {
            waiting[sample.part] += sample.seconds;
        } else if sample.frames.iter().any(Frame::is_excused) {
            excused[sample.part] += sample.seconds;
        } else if let Some(innermost) = sample.frames.first() {
            let own = sample
                .frames
                .iter()
                .find(|frame| frame.is_own())
                .unwrap_or(innermost);
            *places
                .entry((own, (own != innermost).then_some(innermost)))
                .or_default() += sample.seconds;
        }
    }
    let share = |seconds: f64, of: f64| if of > 0.0 { (seconds / of) as f32 } else { 0.0 };
    let shares = |seconds: Vec<f64>| {
        seconds
            .iter()
            .zip(&seen)
            .map(|(seconds, of)| share(*seconds, *of))
            .collect()
    };
    (profile.waiting, profile.excused) = (shares(waiting), shares(excused));
    let place = |((own, inside), seconds): ((&Frame, Option<&Frame>), f64)| CodePlace {
        frame: own.shown(),
        inside: inside.map(Frame::shown),
        share: share(seconds, seen.iter().sum()),
    };
    profile.places = places.into_iter().map(place).collect();
    profile.places.sort_by(|a, b| {
        b.share
            .total_cmp(&a.share)
            .then_with(|| (&a.frame, &a.inside).cmp(&(&b.frame, &b.inside)))
    });
    profile.places.truncate(MOST_PLACES);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How one stack counts: as waiting, as excused, or at a place.
    fn counted(
        files: &[&str],
        function: &str,
        source: &str,
        is_asleep: bool,
        uses_gpu: bool,
    ) -> String {
        let frame = |file: &&str| Frame {
            function: function.into(),
            file: file.replace('~', "/lib/python3.11/site-packages/"),
            line: 7,
        };
        let sample = StackSample {
            part: 0,
            seconds: 1.0,
            is_asleep,
            frames: files.iter().map(frame).collect(),
            source: source.into(),
        };
        let mut profile = RankProfile {
            gpu: uses_gpu.then(Default::default),
            ..RankProfile::default()
        };
        summarise(&[sample], 1, &mut profile);
        match (profile.waiting[0], profile.excused[0]) {
            (1.0, _) => "waiting".into(),
            (_, 1.0) => "excused".into(),
            _ => profile.places[0].frame.clone(),
        }
    }

    #[test]
    fn a_cpu_rank_waits_asleep_and_a_gpu_rank_where_it_synchronises() {
        let (backward, own) = (["~torch/autograd/graph.py", "/a/t.py"], "f (t.py:7)");
        assert_eq!(counted(&backward, "f", "", true, false), "waiting");
        assert_eq!(counted(&backward, "f", "", false, false), own);
        assert_eq!(
            counted(&["/a/t.py"], "f", "print(loss.item())", false, true),
            "waiting"
        );
        assert_eq!(
            counted(&["/a/t.py"], "f", "print(loss.item())", false, false),
            own
        );
        assert_eq!(
            counted(&["/a/t.py"], "f", "handle.wait()", true, false),
            "waiting"
        );
        assert_eq!(
            counted(
                &["/lib/python3.11/queue.py", "/a/t.py"],
                "f",
                "self.not_empty.wait()",
                true,
                true
            ),
            own
        );
    }

    #[test]
    fn saving_is_excused_and_activation_checkpointing_is_not() {
        assert_eq!(
            counted(
                &["~torch/serialization.py", "/a/t.py"],
                "f",
                "",
                false,
                false
            ),
            "excused"
        );
        assert_eq!(
            counted(&["/a/t.py"], "save_checkpoint", "", true, false),
            "excused"
        );
        assert_eq!(
            counted(
                &["~torch/utils/checkpoint.py"],
                "checkpoint",
                "",
                false,
                false
            ),
            "checkpoint (checkpoint.py:7)"
        );
    }
}
