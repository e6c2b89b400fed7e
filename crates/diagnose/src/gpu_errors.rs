//! What the errors in a sample mean for the job that runs on those GPUs.

use crate::Xid;
use rankrun_model::health::{GpuCondition, Incident, RecoveryAction, Sample};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The GPU may well go on working.
    Warning,
    /// The GPU is unusable, and was so before. A job that still runs may not need it.
    AlreadyBroken,
    /// The GPU has just become unusable.
    Fatal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuError {
    pub gpu: u32,
    /// It completes a sentence that begins with the GPU's name.
    pub what: String,
    pub severity: Severity,
    /// The hardware is at fault, and not the program.
    pub needs_repair: bool,
}

fn is_unusable(condition: GpuCondition) -> bool {
    use RecoveryAction::{Reboot, Reset};
    matches!(
        condition,
        GpuCondition::Lost | GpuCondition::UncorrectedErrors | GpuCondition::Needs(Reset | Reboot)
    )
}

/// Xids come first, since they say why a GPU is in its condition.
pub fn gpu_errors(sample: &Sample, is_first_sample: bool) -> Vec<GpuError> {
    let xids = sample.incidents.iter().filter_map(|incident| {
        let Incident::Xid { gpu, code } = *incident else {
            return None;
        };
        let severity = if Xid(code).is_fatal() {
            Severity::Fatal
        } else {
            Severity::Warning
        };
        Some(GpuError {
            gpu,
            what: format!("reported {}", Xid(code)),
            severity,
            needs_repair: Xid(code).is_fatal() || Xid(code).shows_wear(),
        })
    });
    let conditions = sample.gpus.iter().filter_map(|sampled| {
        let (gpu, condition) = (sampled.index, sampled.condition?);
        let change = Incident::Condition { gpu, condition };
        let is_new = !is_first_sample && sample.incidents.contains(&change);
        // The preflight checks judge the errors from before the job.
        if condition == GpuCondition::UncorrectedErrors && !is_new {
            return None;
        }
        let severity = if !is_unusable(condition) {
            Severity::Warning
        } else if !is_new {
            Severity::AlreadyBroken
        } else {
            Severity::Fatal
        };
        Some(GpuError {
            gpu,
            what: condition.to_string(),
            severity,
            needs_repair: true,
        })
    });
    xids.chain(conditions).collect()
}
