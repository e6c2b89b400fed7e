//! Places one node's ranks, or says why they cannot be placed as asked.

use super::{cpus, pair_drives, pair_nics, usable_nics};
use crate::PlacementError;
use rankrun_model::Environment;
use rankrun_model::hardware::{Affinity, Gpu, Hardware, Place, Placement};
use rankrun_model::spec::GroupSpec;
use rankrun_model::spec::bind::{ExpectedDevices, Machine, Reach};
use rankrun_text::numbered;

/// Whether the job asks anything of the hardware. A plain launch never looks at it.
pub fn needs_placing(group: &GroupSpec) -> bool {
    let is_hardware = |field: &&str| Placement::FIELDS.contains(&unqualified(field));
    group.bind.binds() || !group.bind.expect.is_empty() || group.fields().iter().any(is_hardware)
}

/// Each local rank's hardware. Rank n has the n-th visible GPU, and ranks beyond the last GPU
/// start again from the first.
pub fn place(
    group: &GroupSpec,
    hardware: &Hardware,
    host: &str,
    env: &Environment,
    ranks: u32,
) -> Result<Vec<Placement>, PlacementError> {
    let bind = &group.bind;
    if group.launcher.is_per_node() && bind.binds() {
        return Err(PlacementError::PerNodeLauncher);
    }
    let ranks = ranks as usize;
    let gpus = &hardware.gpus[..ranks.min(hardware.gpus.len())];
    if bind.one_gpu && gpus.len() < ranks {
        return Err(PlacementError::TooFewGpus {
            host: host.into(),
            ranks,
            gpus: gpus.len(),
        });
    }
    let by_gpu = pair(group, hardware, gpus, host, env)?;
    let mut placements: Vec<Placement> = by_gpu.into_iter().cycle().take(ranks).collect();
    placements.resize(ranks, Placement::default());
    if let Some(mode) = bind.cpu {
        let homes = cpus::home_nodes(hardware, ranks)?;
        for (position, placement) in placements.iter_mut().enumerate() {
            let cpus = cpus::choose(mode, &hardware.cpus, &homes, position)?;
            placement.affinity = Some(Affinity {
                cpus,
                numa: homes[position],
                memory: bind.memory,
            });
        }
    }
    // A description of a machine may not say what its interfaces are called.
    if bind.machine == Machine::default() {
        require_interfaces(group, &placements)?;
    }
    Ok(placements)
}

fn pair(
    group: &GroupSpec,
    hardware: &Hardware,
    gpus: &[Gpu],
    host: &str,
    env: &Environment,
) -> Result<Vec<Placement>, PlacementError> {
    let (bind, fields) = (&group.bind, group.fields());
    let short_name = host.split('.').next().unwrap_or(host);
    let expected = bind.expect.iter().find(|known| {
        known
            .hosts
            .iter()
            .any(|name| name == host || name == short_name)
    });
    let expected = expected.map(|known| known.gpus.as_slice());
    let uses = |names: &[&str]| {
        fields
            .iter()
            .any(|field| names.contains(&unqualified(field)))
    };
    let expects =
        |has: fn(&ExpectedDevices) -> bool| expected.is_some_and(|gpus| gpus.iter().any(has));
    let needs_nic = uses(&["nic", "netdev", "nic_addr"]) || expects(|gpu| gpu.nic.is_some());
    let needs_drive = uses(&["nvme_mount"]) || expects(|gpu| gpu.nvme.is_some());

    let mut paired: Vec<Placement> = gpus
        .iter()
        .map(|gpu| Placement {
            gpu: Some(gpu.clone()),
            ..Placement::default()
        })
        .collect();
    if let Some(reach) = bind.nvme.or(needs_drive.then_some(Reach::Nearest)) {
        for (placement, drive) in paired
            .iter_mut()
            .zip(pair_drives(gpus, &hardware.drives, reach))
        {
            placement.drive = drive.cloned();
        }
    }
    if let Some(reach) = bind.nic.or(needs_nic.then_some(Reach::Nearest)) {
        if gpus.is_empty() {
            return Err(PlacementError::NoGpu(host.into()));
        }
        let list = bind.nics.as_ref().or(env.get("NCCL_IB_HCA"));
        let usable = usable_nics(&hardware.nics, list.map(String::as_str));
        for (placement, nic) in paired.iter_mut().zip(pair_nics(gpus, &usable, reach)) {
            placement.nic = nic.cloned();
        }
        if paired.iter().any(|placement| placement.nic.is_none()) {
            return Err(PlacementError::UnpairedGpu(incomplete(
                &paired, hardware, reach, host, list, expected,
            )));
        }
    }
    match expected {
        Some(expected) if !agrees(expected, &paired) => Err(PlacementError::UnexpectedPairing {
            host: host.into(),
            table: listing(&paired, Some(expected)),
        }),
        _ => Ok(paired),
    }
}

fn unqualified(field: &str) -> &str {
    field
        .strip_prefix("first.")
        .or(field.strip_prefix("all."))
        .unwrap_or(field)
}

fn agrees(expected: &[ExpectedDevices], paired: &[Placement]) -> bool {
    let fits = |placement: &Placement| {
        let Some(wanted) = expected.iter().find(|wanted| {
            placement
                .gpu
                .as_ref()
                .is_some_and(|gpu| gpu.index == wanted.gpu)
        }) else {
            return false;
        };
        let mount = placement.field("nvme_mount").unwrap_or_default();
        let is_drive = |name: &String| {
            *name == mount
                || placement
                    .drive
                    .as_ref()
                    .is_some_and(|drive| drive.name == *name)
        };
        (wanted.nic.is_none() || wanted.nic == placement.field("nic"))
            && wanted.nvme.as_ref().is_none_or(is_drive)
    };
    !paired.is_empty() && paired.iter().all(fits)
}

fn incomplete(
    paired: &[Placement],
    hardware: &Hardware,
    reach: Reach,
    host: &str,
    list: Option<&String>,
    expected: Option<&[ExpectedDevices]>,
) -> String {
    let left_out = paired.iter().filter(|placement| placement.nic.is_none());
    let left_out = numbered(
        "GPU",
        left_out.filter_map(|placement| Some(placement.gpu.as_ref()?.index)),
    );
    let limit = match reach {
        Reach::Within(limit) => format!(" within {limit}"),
        Reach::Nearest => String::new(),
    };
    let mut message = format!(
        "there is no usable RDMA NIC{limit} for {left_out} on {host}{}",
        listing(paired, expected)
    );
    for nic in hardware.nics.iter().filter(|nic| nic.is_down()) {
        message += &format!(
            "\n  {} is {}",
            nic.name,
            nic.state.as_deref().unwrap_or_default()
        );
    }
    if let Some(list) = list {
        message += &format!("\n  only NICs that match {list:?} were considered");
    }
    message + "\n  `rankrun topo` shows the distances; bind.nic sets the limit"
}

/// What was found and, below it, what was expected: one line for each GPU.
fn listing(paired: &[Placement], expected: Option<&[ExpectedDevices]>) -> String {
    let mut lines = String::from("\n  found:");
    for placement in paired {
        let Some(gpu) = &placement.gpu else { continue };
        let away = |place: &Place| gpu.place.distance(place);
        lines += &format!("\n    GPU {}  ", gpu.index);
        lines += &placement.nic.as_ref().map_or("no NIC".into(), |nic| {
            format!("{} ({})", nic.name, away(&nic.place))
        });
        if let (Some(drive), Some(mount)) = (&placement.drive, placement.field("nvme_mount")) {
            lines += &format!("  {} at {mount} ({})", drive.name, away(&drive.place));
        }
    }
    if let Some(expected) = expected {
        lines += "\n  expected:";
        for ExpectedDevices { gpu, nic, nvme } in expected {
            let devices: String = nic
                .iter()
                .chain(nvme)
                .map(|name| format!("  {name}"))
                .collect();
            lines += &format!("\n    GPU {gpu}{devices}");
        }
    }
    lines
}

/// An empty interface or address would fail far from here.
fn require_interfaces(group: &GroupSpec, placements: &[Placement]) -> Result<(), PlacementError> {
    for field in group.fields() {
        let (name, lacking) = match unqualified(field) {
            "netdev" => ("netdev", "network device"),
            "nic_addr" => ("nic_addr", "IP address"),
            _ => continue,
        };
        let users = if field.starts_with("first.") {
            1
        } else {
            placements.len()
        };
        if let Some(placement) = placements
            .iter()
            .take(users)
            .find(|placement| placement.field(name).as_deref() == Some(""))
        {
            let nic = placement.field("nic").unwrap_or_default();
            return Err(PlacementError::NicWithoutIp {
                field: field.to_string(),
                nic,
                lacking,
            });
        }
    }
    Ok(())
}
