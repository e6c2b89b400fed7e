//! The sections that name directories.

use crate::file::reader::Reader;
use crate::file::section::{Section, keys};
use crate::file::shape::Shape::*;
use crate::file::shape::{Field, SWITCH};
use crate::values::set;
use crate::yaml::Node;
use rankrun_model::spec::template::known_on_node;
use rankrun_model::spec::{Caches, Dirs, Snapshot, Template};
use std::path::PathBuf;

pub const CACHES: Section<Caches> = keys! { |reader, node, caches|
    "root": Text, "A directory on each node's own disk" => set(&mut caches.root, reader.template_of(node, known_on_node));
    "recreate": SWITCH, "Empty it first" => caches.recreate = reader.is_on(node);
    "except": Words, "Variables to leave alone" => caches.except = reader.names(node);
};

pub const SNAPSHOT: Section<Snapshot> = keys! { |reader, node, snapshot|
    "to": Text, "The copy is a new directory in this one, named after the job" => match reader.some_text(node).as_deref() {
        Some("true") => drop(reader.refuse(&node.place, "say where the copy goes: snapshot: {to: DIR}")),
        Some("false") | None => {}
        Some(to) => snapshot.to = reader.in_workdir(to),
    };
    "exclude": Words, "Patterns to leave out, beside .gitignore's" => snapshot.exclude = reader.names(node);
    "include": Words, "Patterns to copy although git ignores them" => snapshot.include = reader.names(node);
};

pub const DIRS: Section<Dirs> = keys! { |reader, node, dirs|
    "create": Words, "Made on each node" => dirs.create.extend(reader.some_words(node, known_on_node));
    "clean": Words, "Emptied once for the job, on the first node" => for item in node.items() {
        if item.is_map() {
            reader.refuse(&item.place, "name each directory to clean by itself");
        }
        dirs.clean.extend(path_to_clean(reader, item));
    };
    "group_writable": Words, "Made writable for the group at the end"
        => dirs.group_writable.extend(reader.some_words(node, known_on_node));
};

/// A relative `workdir` starts at the file that gives it.
pub fn workdir_of(reader: &mut Reader, node: &Node) -> Option<PathBuf> {
    let source = &node.place.source.name;
    let file = reader.absolute(source, reader.cwd);
    let base = if source.starts_with("--set") {
        reader.cwd
    } else {
        file.parent()?
    };
    reader
        .some_text(node)
        .map(|path| reader.absolute(&path, base))
}

/// A path whose content will be deleted. One that lost a part may name something else.
fn path_to_clean(reader: &mut Reader, node: &Node) -> Option<Template> {
    let filled = reader.filled(node)?;
    if let Some(name) = &filled.empty_variable {
        let why = format!(
            "refusing to clean {:?}: {name} is empty",
            filled.template.to_string()
        );
        reader.refuse(&node.place, why);
    }
    reader.restrict(filled.template, &node.place, known_on_node)
}

pub fn caches(reader: &mut Reader, node: &Node) -> Option<Caches> {
    let caches = CACHES.read_required(reader, node, "caches", Caches::default());
    if let Some(root) = node.main(CACHES.fields[0].0).filter(|_| caches.recreate) {
        path_to_clean(reader, root);
    }
    (!caches.root.is_empty()).then_some(caches)
}

pub fn snapshot(reader: &mut Reader, node: &Node) -> Option<Snapshot> {
    let snapshot = SNAPSHOT.read_required(reader, node, "snapshot", Snapshot::default());
    (!snapshot.to.as_os_str().is_empty()).then_some(snapshot)
}
