//! A sample as rows of the monitor's CSV files.

use jiff::Timestamp;
use rankrun_diagnose::Xid;
use rankrun_model::health::{GpuCondition, GpuSample, Incident, RankSample, Sample};

/// One of the monitor's CSV files. Each host has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MonitorCsv {
    Gpus,
    Ranks,
    Incidents,
}

impl MonitorCsv {
    /// Within the run directory.
    pub fn path(self, host: &str) -> String {
        let folder = match self {
            Self::Gpus => "",
            Self::Ranks => "ranks/",
            Self::Incidents => "incidents/",
        };
        // The name comes from another machine, and must not lead out of the directory.
        format!("monitor/{folder}{}.csv", host.replace('/', "_"))
    }

    pub fn heading(self) -> &'static str {
        match self {
            Self::Gpus => {
                "timestamp,hostname,cpu_mem_used_mb,cpu_mem_total_mb,cpu_mem_pct,gpu_idx,gpu_name,\
                 gpu_util_pct,gpu_mem_used_mb,gpu_mem_total_mb,gpu_mem_pct,gpu_temp_c,gpu_power_w,\
                 gpu_pids\n"
            }
            Self::Ranks => "timestamp,hostname,rank,pid,cpu_pct,rss_mb\n",
            Self::Incidents => "timestamp,hostname,gpu_idx,kind,detail\n",
        }
    }
}

fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn tenths(value: Option<f64>) -> String {
    cell(value.map(|value| format!("{value:.1}")))
}

fn gpu_cells(gpu: &GpuSample) -> Vec<String> {
    let pids: Vec<String> = gpu.pids.iter().map(u32::to_string).collect();
    vec![
        gpu.index.to_string(),
        cell(gpu.name.as_ref()),
        cell(gpu.busy_percent),
        cell(gpu.memory.map(|memory| memory.used >> 20)),
        cell(gpu.memory.map(|memory| memory.total >> 20)),
        tenths(gpu.memory.map(|memory| memory.percent())),
        cell(gpu.celsius),
        tenths(gpu.watts),
        pids.join(";"),
    ]
}

fn rank_cells(rank: &RankSample) -> Vec<String> {
    vec![
        rank.rank.to_string(),
        rank.pid.to_string(),
        tenths(rank.cpu_percent),
        (rank.resident_bytes >> 20).to_string(),
    ]
}

fn incident_cells(incident: &Incident) -> Vec<String> {
    let (gpu, kind, detail) = match incident {
        Incident::Xid { gpu, code } => (Some(gpu), "xid", Xid(*code).to_string()),
        Incident::Throttle { gpu, reasons } => (Some(gpu), "throttle", reasons.join(";")),
        Incident::Condition {
            gpu,
            condition: lost @ GpuCondition::Lost,
        } => (Some(gpu), "lost", lost.to_string()),
        Incident::Condition {
            gpu,
            condition: errors @ GpuCondition::UncorrectedErrors,
        } => (Some(gpu), "ecc", errors.to_string()),
        Incident::Condition { gpu, condition } => (Some(gpu), "recovery", condition.to_string()),
        Incident::DriverFailed(why) => (None, "driver", why.clone()),
    };
    vec![cell(gpu), kind.into(), detail]
}

impl MonitorCsv {
    /// What a sample adds to this file. A host without GPUs still has a row for its memory.
    pub fn rows(self, sample: &Sample, time: Timestamp, host: &str) -> std::io::Result<Vec<u8>> {
        let mut start = vec![format!("{time:.3}"), host.into()];
        let rows: Vec<Vec<String>> = match self {
            Self::Gpus => {
                let memory = sample.memory;
                start.extend([memory.used >> 20, memory.total >> 20].map(|mib| mib.to_string()));
                start.push(tenths(Some(memory.percent())));
                let no_gpu = sample.gpus.is_empty().then(|| vec![String::new(); 9]);
                sample.gpus.iter().map(gpu_cells).chain(no_gpu).collect()
            }
            Self::Ranks => sample.ranks.iter().map(rank_cells).collect(),
            Self::Incidents => sample.incidents.iter().map(incident_cells).collect(),
        };
        let mut writer = csv::Writer::from_writer(Vec::new());
        for row in rows {
            // One row is one line, so that a reader can start anywhere.
            writer.write_record(
                start
                    .iter()
                    .chain(&row)
                    .map(|cell| cell.replace(['\r', '\n'], " ")),
            )?;
        }
        writer.into_inner().map_err(|error| error.into_error())
    }
}
