//! What each training library writes, and what it writes last.

use crate::contents::{Contents, base_name};
use crate::formats::pickled_number;
use crate::listing::series_of;
use globset::{GlobBuilder, GlobMatcher};
use rankrun_text as text;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

/// Names and patterns are globs for paths within the checkpoint.
pub struct Layout {
    /// The checkpoint's own name.
    named: &'static str,
    /// A checkpoint has this layout if it holds one of `signs`, and nothing that matches `unless`.
    signs: &'static str,
    unless: &'static str,
    /// A complete one holds each of these.
    needs: &'static [&'static str],
    /// A file that shows an unfinished save, if it holds this text.
    unfinished: Option<(&'static str, &'static str)>,
    /// A file beside the checkpoints that names the latest one once it is complete.
    pub tracker: Option<&'static str>,
    /// The first of `needs` is written after these. If it is older, they are being overwritten.
    written_first: &'static str,
    /// Files that each rank writes, with the file and the key that give the number of ranks.
    per_rank: Option<(&'static str, &'static str, &'static str)>,
    /// Nothing that matters follows the library's own files.
    is_final: bool,
}

const ANY: Layout = Layout {
    named: "*",
    signs: "",
    unless: "",
    needs: &[],
    unfinished: None,
    tracker: None,
    written_first: "",
    per_rank: None,
    is_final: true,
};

/// Rank 0 writes `trainer_state.json` without waiting for the other ranks' files.
const TRAINER: Layout = Layout {
    signs: "{trainer_state.json,training_args.bin}",
    needs: &["trainer_state.json"],
    unfinished: Some(("checkpoint-is-incomplete.txt", "")),
    written_first: "{model*.safetensors,optimizer.pt}",
    per_rank: Some(("rng_state_*.pth", "training_args.bin", "num_processes")),
    ..ANY
};
const MEGATRON_TRACKER: Option<&str> = Some("latest_checkpointed_iteration.txt");
const DCP_INDEX: &str = "{.metadata,__*.metadata}";

/// The first that fits applies.
const LAYOUTS: [Layout; 11] = [
    // Hugging Face's Trainer, and the same before it has written more than the model.
    TRAINER,
    Layout {
        named: "checkpoint-*",
        signs: "{config.json,adapter_model.*,rng_state_[0-9]*.pth}",
        unless: "{*.pt,*.pkl,optim*}",
        ..TRAINER
    },
    // Megatron-LM's distributed and legacy formats, and Megatron Core by itself.
    Layout {
        named: "iter_*",
        signs: "{common.pt,metadata.json}",
        needs: &["metadata.json"],
        tracker: MEGATRON_TRACKER,
        ..ANY
    },
    Layout {
        named: "iter_*",
        signs: "mp_rank_*/*",
        tracker: MEGATRON_TRACKER,
        ..ANY
    },
    Layout {
        signs: "common.pt",
        needs: &["metadata.json"],
        is_final: false,
        ..ANY
    },
    // One tag of DeepSpeed, and a directory around one, as Lightning makes.
    Layout {
        signs: "*_{model,optim}_states.pt",
        tracker: Some("latest"),
        ..ANY
    },
    Layout {
        signs: "*/*_{model,optim}_states.pt",
        needs: &["latest"],
        written_first: "*/*_states.pt",
        ..ANY
    },
    // Lightning's sharded format.
    Layout {
        named: "*.ckpt",
        signs: "*.distcp",
        needs: &["meta.pt", DCP_INDEX],
        written_first: "*.distcp",
        ..ANY
    },
    // PyTorch's distributed checkpoint. Programs often add files of their own.
    Layout {
        signs: "{*.distcp,.metadata}",
        needs: &[DCP_INDEX],
        written_first: "*.distcp",
        is_final: false,
        ..ANY
    },
    // Orbax. On a POSIX file system it also renames the directory.
    Layout {
        signs: "_CHECKPOINT_METADATA",
        unfinished: Some(("_CHECKPOINT_METADATA", "\"commit_timestamp_nsecs\": null")),
        ..ANY
    },
    // Accelerate's `save_state`.
    Layout {
        signs: "{optimizer.bin,random_states_*.pkl}",
        needs: &["random_states_0.pkl"],
        is_final: false,
        ..ANY
    },
];

const TEMPORARY: &str =
    "{*[._-]tmp,*[._-]tmp[._-]*,tmp[._-]*,.tmp*,*.part,*.partial,*.incomplete,*-unfinished}";

fn matches(pattern: &'static str, name: &str) -> bool {
    static COMPILED: LazyLock<Mutex<HashMap<&str, GlobMatcher>>> = LazyLock::new(Mutex::default);
    let compile = || {
        GlobBuilder::new(pattern)
            .literal_separator(true)
            .build()
            .expect("the table is tested")
            .compile_matcher()
    };
    COMPILED.lock().is_ok_and(|mut compiled| {
        compiled
            .entry(pattern)
            .or_insert_with(compile)
            .is_match(name)
    })
}

/// A name under which something is written before it is renamed.
pub fn is_temporary(name: &str) -> bool {
    matches(TEMPORARY, base_name(name))
}

/// A file that a library keeps beside its checkpoints.
pub fn is_bookkeeping(name: &str) -> bool {
    name == "zero_to_fp32.py" || LAYOUTS.iter().any(|layout| layout.tracker == Some(name))
}

/// What a layout says of a checkpoint.
#[derive(Debug, PartialEq)]
pub enum Finding {
    /// With the reason.
    Unfinished(String),
    Finished,
    /// The library's own files are there, but others may be missing.
    Plausible,
}

impl Layout {
    pub fn of(contents: &Contents) -> Option<&'static Self> {
        let holds = |pattern| {
            contents
                .files
                .iter()
                .any(|file| matches(pattern, &file.name))
        };
        let name = base_name(&contents.version.name);
        LAYOUTS.iter().find(|layout| {
            contents.is_dir
                && matches(layout.named, name)
                && holds(layout.signs)
                && !holds(layout.unless)
        })
    }

    /// File times are compared only if `trusts_times`, since copying a checkpoint changes their order.
    pub fn judge(&self, contents: &Contents, trusts_times: bool) -> Finding {
        if let Some(why) = self.fault(contents, trusts_times) {
            return Finding::Unfinished(why);
        }
        let Some(tracker) = self.tracker else {
            return if self.is_final {
                Finding::Finished
            } else {
                Finding::Plausible
            };
        };
        let path = contents.path.with_file_name(tracker);
        let (latest, name) = (
            std::fs::read_to_string(&path).unwrap_or_default(),
            base_name(&contents.version.name),
        );
        let latest = tracked_name(latest.trim(), name);
        let is_stale = || {
            Contents::read(&path, tracker)
                .ok()
                .flatten()
                .is_none_or(|file| file.version.modified < contents.version.modified)
        };
        if latest == name && !(trusts_times && is_stale()) {
            Finding::Finished
        } else if latest.is_empty()
            || series_of(&latest) == series_of(name) && text::natural_order(&latest, name).is_le()
        {
            Finding::Unfinished(format!("the file {tracker} was not updated after it"))
        } else {
            Finding::Plausible
        }
    }

    fn fault(&self, contents: &Contents, trusts_times: bool) -> Option<String> {
        let matching = |pattern| {
            contents
                .files
                .iter()
                .filter(move |file| matches(pattern, &file.name))
        };
        let shown = |pattern: &'static str| pattern.trim_start_matches('{').split(',').next();
        if let Some(lacking) = self
            .needs
            .iter()
            .find(|needed| matching(needed).next().is_none())
        {
            return Some(format!("it lacks {}", shown(lacking)?));
        }
        if let Some((name, words)) = self.unfinished
            && let Some(file) = contents.file(name)
            && std::fs::read_to_string(&file.path).is_ok_and(|text| text.contains(words))
        {
            return Some(format!("{name} marks it as unfinished"));
        }
        if let Some(last) = self.needs.first().filter(|_| trusts_times) {
            let last = matching(last).max_by_key(|file| file.modified)?;
            if let Some(later) =
                matching(self.written_first).find(|file| file.modified > last.modified)
            {
                return Some(format!(
                    "{} was overwritten after {}",
                    later.name, last.name
                ));
            }
        }
        let (pattern, index, key) = self.per_rank?;
        let (found, ranks) = (
            matching(pattern).count(),
            pickled_number(&contents.file(index)?.path, key)?,
        );
        // With `save_only_model` no rank writes one.
        (1..ranks)
            .contains(&found)
            .then(|| format!("it has {pattern} of only {found} of {ranks} ranks"))
    }
}

/// Megatron-LM's tracker holds the number from a name such as `iter_0000100`.
fn tracked_name(tracked: &str, like: &str) -> String {
    match (tracked.parse::<u64>(), like.strip_prefix("iter_")) {
        (Ok(number), Some(digits)) => format!("iter_{number:0width$}", width = digits.len()),
        _ => tracked.into(),
    }
}

/// What a tracker holds when it names this checkpoint.
pub fn tracker_text(tracker: &str, name: &str) -> String {
    let name = base_name(name);
    let number = name
        .strip_prefix("iter_")
        .and_then(|digits| digits.parse::<u64>().ok());
    number
        .filter(|_| Some(tracker) == MEGATRON_TRACKER)
        .map_or(name.into(), |number| number.to_string())
}

/// A distributed checkpoint in a subdirectory that lacks its index.
pub fn unfinished_part(contents: &Contents) -> Option<String> {
    let parent = |name: &str| Some(name.rsplit_once('/')?.0.to_owned());
    let parents_of = |pattern| {
        let files = contents
            .files
            .iter()
            .filter(|file| matches(pattern, base_name(&file.name)));
        std::collections::BTreeSet::from_iter(files.filter_map(|file| parent(&file.name)))
    };
    parents_of("*.distcp")
        .difference(&parents_of(DCP_INDEX))
        .next()
        .map(|part| format!("it lacks {part}/.metadata"))
}
