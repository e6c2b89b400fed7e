//! The pods of a job that is submitted to Kubernetes.

use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::Field;
use crate::file::shape::Shape::*;
use crate::values::set;
use crate::yaml::{Node, Value};
use rankrun_model::spec::Kubernetes;
use rankrun_model::spec::checks::parse_size;
use serde_json::Value as Json;
use std::collections::BTreeMap;

pub const KUBERNETES: Section<Kubernetes> = keys! { |reader, node, pods|
    "image": Text, "The image, which holds rankrun and the program" => set(&mut pods.image, reader.text(node));
    "gpus_per_node": Text, "The nvidia.com/gpu limit of each pod" => pods.gpus_per_node = reader.count(node);
    "rankrun": Text, "Where rankrun is in the image; by default on its PATH" => pods.rankrun = reader.some_text(node);
    "shm_size": Text, "The size of /dev/shm; by default the pod's memory" => pods.shm_size = reader.parsed(node, parse_size);
    "labels": Named(&Text), "Labels of the Job and its pods, such as Kueue's queue" => pods.labels.extend(texts(reader, node));
    "annotations": Named(&Text), "Annotations of the Job and its pods" => pods.annotations.extend(texts(reader, node));
    "pod": Open, "Merged over the pod's spec; the container is named rankrun" => pods.pod = json(reader, node, false);
    "job": Open, "Merged over the Job's spec" => pods.job = json(reader, node, false);
};

/// Kubernetes takes only strings under these keys, whatever they look like.
const TEXT_KEYS: [&str; 10] = [
    "annotations",
    "args",
    "command",
    "labels",
    "matchLabels",
    "name",
    "nodeSelector",
    "subPath",
    "value",
    "values",
];

fn texts(reader: &mut Reader, map: &Node) -> BTreeMap<String, String> {
    let given = map.entries().iter().filter(|entry| !entry.node.is_null());
    given
        .filter_map(|entry| Some((entry.key.clone(), reader.text(&entry.node)?)))
        .collect()
}

/// What a scalar without quotes means. File modes are written in octal.
fn typed(text: &str) -> Option<Json> {
    let octal = text.strip_prefix("0o").or(text.strip_prefix('0'));
    match octal.and_then(|digits| u32::from_str_radix(digits, 8).ok()) {
        Some(mode) => Some(mode.into()),
        None => serde_json::from_str(&text.to_ascii_lowercase())
            .ok()
            .filter(|value: &Json| value.is_number() || value.is_boolean()),
    }
}

fn json(reader: &mut Reader, node: &Node, is_text: bool) -> Json {
    match &node.value {
        _ if node.is_null() => Json::Null,
        Value::List(items) => items
            .iter()
            .map(|item| json(reader, item, is_text))
            .collect(),
        Value::Map(entries) => entries
            .iter()
            .map(|entry| {
                (
                    entry.key.clone(),
                    json(
                        reader,
                        &entry.node,
                        is_text || TEXT_KEYS.contains(&entry.key.as_str()),
                    ),
                )
            })
            .collect(),
        Value::Scalar { .. } | Value::Filled(_) => {
            let text = reader.text(node).unwrap_or_default();
            typed(&text)
                .filter(|_| node.unquoted().is_some() && !is_text)
                .unwrap_or(text.into())
        }
    }
}
