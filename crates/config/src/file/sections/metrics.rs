//! `metrics` and `golden`.

use super::{command, hooks};
use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::Shape::*;
use crate::file::shape::{Field, SWITCH};
use crate::values::set;
use crate::yaml::Node;
use rankrun_model::listen_address;
use rankrun_model::spec::Script;
use rankrun_model::spec::metrics::{Golden, Metrics, Pattern, Resume, Tolerance};
use rankrun_model::spec::template::{known_at_start, known_on_node};

pub const METRICS: Section<Metrics> = keys! { |reader, node, metrics|
    // Like shell text, it is never filled in: it has its own use for `$` and braces.
    "pattern": Text, "A regular expression with groups named step, total, loss, seconds or ms" => if let Some(text) = node.scalar() {
        match text.parse::<Pattern>() {
            Ok(_) => metrics.pattern = Some(text.into()),
            Err(why) => drop(reader.refuse(&node.place, why)),
        }
    };
    "events": Text, "A directory of TensorBoard events to read step and loss from"
        => metrics.events = reader.some_template(node, |field| known_at_start(field) || field == "run_dir");
    "listen": Text, "Serve Prometheus metrics on this loopback port, or ADDRESS:PORT"
        => metrics.listen = reader.parsed(node, listen_address);
};

const RESUME: Section<Resume> = keys! { |reader, node, resume|
    "prepare": Text, "Shell commands for the first node, between the two runs"
        => resume.prepare = hooks::shell_text(node).map(|run| Script::new("golden.resume.prepare", run));
    "args": Named(&Words), "Further arguments for the second run" => resume.arguments = command::arguments(reader, node);
};

pub const GOLDEN: Section<Golden> = keys! { |reader, node, golden|
    "events": Text, "The directory of the run's TensorBoard events" => set(&mut golden.events, reader.template_of(node, known_on_node));
    "values": Text, "The golden-value file" => golden.values = reader.some_template(node, known_on_node);
    "metrics": Words, "The metrics to check; by default all in the file" => golden.metrics = reader.names(node);
    "approximate": SWITCH, "Use the tolerances for runs that are not deterministic" => golden.approximate = reader.is_on(node);
    "tolerances": Named(&Text), "By metric: 2%, 0.01 or exact" => for entry in node.entries() {
        let typed = reader.parsed(&entry.node, |text| text.parse::<Tolerance>().map(|_| text.to_owned()));
        golden.tolerances.extend(typed.map(|typed| (entry.key.clone(), typed)));
    };
    "junit": Text, "A file for the verdicts as JUnit XML" => golden.junit = reader.some_template(node, known_on_node);
    "resume": RESUME.shape(), "Runs the ranks again, from a checkpoint, and compares the two runs"
        => RESUME.read(reader, node, golden.resume.insert(Resume::default()));
};

pub fn golden(reader: &mut Reader, node: &Node) -> Option<Golden> {
    let (mut golden, faults) = (Golden::default(), reader.faults());
    GOLDEN.read(reader, node, &mut golden);
    let is_whole =
        !golden.events.is_empty() && (golden.values.is_some() || golden.resume.is_some());
    if !is_whole && reader.faults() == faults {
        reader.refuse(&node.place, "golden needs events, and values or resume");
    }
    is_whole.then_some(golden)
}
