//! Whether one file was written to its end. Only headers and indexes are read, never tensors.

use regex::bytes::Regex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;
use zip::ZipArchive;

/// A larger index is not checked.
const LARGEST_INDEX: u64 = 100 << 20;
/// A zip archive without a comment ends with a record of this length.
const ZIP_END: u64 = 22;
const BINARY_EXTENSIONS: [&str; 8] = ["bin", "ckpt", "distcp", "npz", "pickle", "pkl", "pt", "pth"];
/// `torch.save` began its files so before PyTorch 1.6. They have no index.
const LEGACY_TORCH: &[u8] = b"\x80\x02\x8a\x0a";
/// The pickle opcodes that remember the last object.
const MEMOIZE: &str = r"(?:q.|r....|\x94)?";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Integrity {
    Whole,
    Torn,
    /// Its format is not known, or does not show.
    Unknown,
}

fn whole_if(is_whole: bool) -> Integrity {
    if is_whole {
        Integrity::Whole
    } else {
        Integrity::Torn
    }
}

fn read_at(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

pub fn integrity(path: &Path) -> io::Result<Integrity> {
    match read_integrity(path) {
        // It has been truncated or removed since it was opened or listed.
        Err(error)
            if error.kind() == io::ErrorKind::UnexpectedEof || crate::contents::is_gone(&error) =>
        {
            Ok(Integrity::Torn)
        }
        integrity => integrity,
    }
}

fn read_integrity(path: &Path) -> io::Result<Integrity> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let head = read_at(&file, 0, length.min(8))?;
    let extension = path
        .extension()
        .and_then(|extension| extension.to_str())
        .unwrap_or_default();
    let is_binary = BINARY_EXTENSIONS.contains(&extension);
    Ok(match &head[..] {
        _ if extension == "safetensors" => safetensors(&file, length)?,
        _ if extension == "json" && length <= LARGEST_INDEX => json(&read_at(&file, 0, length)?),
        [b'P', b'K', 3, 4, ..] => {
            let has_end =
                length >= ZIP_END && read_at(&file, length - ZIP_END, 4)? == b"PK\x05\x06";
            // A DCP shard is many archives in a row.
            whole_if(has_end && (extension == "distcp" || has_all_tensors(file)))
        }
        [] | [b'P'] | [b'P', b'K'] | [b'P', b'K', 3] if is_binary => Integrity::Torn,
        [0x80, 2..=5, ..] if is_binary && !head.starts_with(LEGACY_TORCH) => {
            whole_if(read_at(&file, length - 1, 1)? == b".")
        }
        _ => Integrity::Unknown,
    })
}

/// The header gives each tensor's place, and the last one ends the file.
fn safetensors(file: &File, length: u64) -> io::Result<Integrity> {
    #[derive(Deserialize)]
    struct Tensor {
        #[serde(default)]
        data_offsets: (u64, u64),
    }
    let mut size = [0; 8];
    file.read_exact_at(&mut size, 0)?;
    let size = u64::from_le_bytes(size);
    if size > LARGEST_INDEX.min(length) {
        return Ok(Integrity::Torn);
    }
    let Ok(tensors) =
        serde_json::from_slice::<BTreeMap<String, Option<Tensor>>>(&read_at(file, 8, size)?)
    else {
        return Ok(Integrity::Torn);
    };
    let end = tensors
        .values()
        .flatten()
        .map(|tensor| tensor.data_offsets.1)
        .max();
    Ok(whole_if(
        end.unwrap_or(0).checked_add(8 + size) == Some(length),
    ))
}

fn json(bytes: &[u8]) -> Integrity {
    // Python writes these words, which JSON does not have.
    let text = rankrun_text::decode(bytes)
        .replace("NaN", "0")
        .replace("Infinity", "0");
    let is_open = text.starts_with(['{', '[']) && !text.trim_end().ends_with(['}', ']']);
    match serde_json::from_str::<IgnoredAny>(&text) {
        Ok(_) => Integrity::Whole,
        Err(error) if is_open || error.is_eof() => Integrity::Torn,
        Err(_) => Integrity::Unknown,
    }
}

/// The pickle in a `torch.save` archive, and the keys of the tensors that follow it.
fn torch_index(file: File) -> Option<(Vec<u8>, BTreeSet<Vec<u8>>)> {
    let mut archive = ZipArchive::new(BufReader::new(file)).ok()?;
    let names: Vec<String> = archive.file_names().flatten().map(String::from).collect();
    let keys = names
        .iter()
        .filter_map(|name| Some(name.rsplit_once("/data/")?.1.into()))
        .collect();
    let index = archive.index_for_name(names.iter().find(|name| name.ends_with("/data.pkl"))?)?;
    let mut pickle = Vec::new();
    archive
        .by_index_raw(index)
        .ok()?
        .take(LARGEST_INDEX)
        .read_to_end(&mut pickle)
        .ok()?;
    Some((pickle, keys))
}

/// An exception in `torch.save`, as from a signal handler, leaves a valid archive that lacks tensors.
fn has_all_tensors(file: File) -> bool {
    // The end of a persistent id: the key, the device and the size.
    static STORAGE: LazyLock<Regex> = LazyLock::new(|| {
        let device = r"(?:X.\x00{3}[a-z]+(?::[0-9]+)?|h.|j....)";
        let size = r"(?:K.|M..|J....|\x8a.{6})";
        let pattern =
            format!(r"(?s-u)X.\x00{{3}}([0-9]+){MEMOIZE}{device}{MEMOIZE}{size}t{MEMOIZE}Q");
        Regex::new(&pattern).expect("it is tested")
    });
    torch_index(file).is_none_or(|(pickle, keys)| {
        STORAGE
            .captures_iter(&pickle)
            .all(|found| keys.contains(&found[1]))
    })
}

/// The integer that a `torch.save` file holds under `key`.
pub fn pickled_number(path: &Path, key: &str) -> Option<usize> {
    let (pickle, _) = torch_index(File::open(path).ok()?)?;
    let pattern = Regex::new(&format!(r"(?s-u)\x00{key}{MEMOIZE}(K.|M..|J....)")).ok()?;
    let found = pattern.captures(&pickle)?;
    Some(
        found[1][1..]
            .iter()
            .rfold(0, |number, byte| number << 8 | usize::from(*byte)),
    )
}
