//! A rank's flight-recorder dumps: those that we ask for, and those that NCCL writes at a timeout.

use super::becomes_true;
use crate::context::{Context, run_blocking};

use rankrun_control::wire::Upload;
use rankrun_model::Attempt;
use rankrun_model::stack_dump::{Flight, FlightGroup};
use rankrun_rundir::RunDir;
use rankrun_sys::Ignore;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A rank that holds the GIL never answers.
const TIMEOUT: Duration = Duration::from_secs(2);

pub async fn ask(prefix: &Path) {
    let done = prefix.with_extension("dumped");
    let _ = fs::remove_file(&done);
    // A dump from an earlier stack dump would make this rank look as if it were behind.
    for number in 0.. {
        if fs::remove_file(prefix.with_extension(format!("_dump_{number}_trace"))).is_err() {
            break;
        }
    }
    if super::request(prefix, "?") {
        becomes_true(TIMEOUT, || done.exists()).await;
    }
}

/// Each backend may have a recorder. A dump that we asked for is read only once.
pub fn read(folder: &Path) -> Option<Flight> {
    let mut whole = Flight::default();
    for entry in fs::read_dir(folder).ok()?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let bytes = name
            .contains("._dump_")
            .then(|| fs::read(entry.path()).ok())
            .flatten();
        if name.ends_with("_trace") {
            fs::remove_file(entry.path()).ignore("removing a dump");
        }
        let Some((flight, _)) =
            bytes.and_then(|bytes| rankrun_diagnose::flight::read_dump(&bytes).ok())
        else {
            continue;
        };
        whole.issued_by_id.extend(flight.issued_by_id);
        for group in flight.groups {
            match whole
                .groups
                .iter_mut()
                .find(|known| known.name == group.name)
            {
                Some(known) => merge(known, group),
                None => whole.groups.push(group),
            }
        }
    }
    Some(whole).filter(|flight| !flight.groups.is_empty())
}

/// A group with several backends is in several dumps. The one in which it waits counts.
fn merge(known: &mut FlightGroup, other: FlightGroup) {
    let peers: Vec<_> = known.awaited_peers().chain(other.awaited_peers()).collect();
    if known.pending.is_none() && (other.pending.is_some() || known.issued < other.issued) {
        *known = other;
    }
    for peer in peers {
        known.await_peer(peer);
    }
}

/// The dumps that NCCL has written, each with the name that PyTorch's own tools look for.
fn timeout_dumps(folders: &[PathBuf]) -> BTreeMap<String, PathBuf> {
    let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let named = |entry: fs::DirEntry| {
        let name = entry
            .file_name()
            .to_str()?
            .split_once("._dump_timeout")?
            .1
            .to_owned();
        Some((format!("nccl_trace_rank_{name}"), entry.path()))
    };
    entries.filter_map(named).collect()
}

/// Puts them into the run directory, through the coordinator if this node does not have it.
pub async fn keep_timeout_dumps(
    context: &Context,
    attempt: Attempt,
    folders: Vec<PathBuf>,
    run_dir: PathBuf,
) {
    for (name, path) in timeout_dumps(&folders) {
        let (run, own_name) = (RunDir::at(&run_dir), name.clone());
        let store_or_read = move || {
            let bytes = fs::read(path)?;
            if run.holds_a_run() {
                run.append_dump(attempt, &own_name, &bytes)
                    .map(|()| Vec::new())
            } else {
                Ok(bytes)
            }
        };
        match run_blocking(store_or_read).await {
            Ok(unsent) => {
                context
                    .upload(&unsent, |base64| Upload::Dump {
                        attempt,
                        name: name.clone(),
                        base64,
                    })
                    .await
            }
            Err(error) => context.notice(format!("warning: cannot keep the dump {name}: {error}")),
        }
    }
}
