//! The `env_file` key.

use super::reader::Reader;
use super::shape::{Field, SWITCH, Shape, Shape::*};
use super::{Problem, Request, dotenv, sections, source_file};
use crate::yaml::{Node, Place};
use rankrun_model::Environment;
use rankrun_model::spec::{EnvFile, JobDraft};

const FILE: Shape = Fields(&[
    Field("path", Text, "The file"),
    Field(
        "expand",
        SWITCH,
        "Fill in $NAME, ${NAME} and ~ in its values",
    ),
    Field("split", Text, "Text to cut into names as a shell would"),
]);
pub const SHAPE: Shape = Either(&[Text, FILE, List(&Either(&[Text, FILE]))]);

pub fn read(
    tree: &Node,
    draft: &JobDraft,
    request: &Request,
    problems: &mut Vec<Problem>,
    warnings: &mut Vec<Problem>,
) -> Vec<EnvFile> {
    let Some(list) = tree.get("env_file") else {
        return Vec::new();
    };
    let mut reader = Reader::new(tree, request.env, request.settings, request.cwd);
    let workdir = tree
        .get("workdir")
        .and_then(|node| sections::folders::workdir_of(&mut reader, node));
    reader.problems.clear();
    let (mut files, mut known) = (Vec::new(), request.env.clone());
    known.extend(request.settings.clone());
    for node in list.items() {
        let expand = node
            .get("expand")
            .is_some_and(|switch| reader.is_on(switch));
        if node.main("path").or(node.get("split")).is_none() {
            reader.refuse(&node.place, "env_file needs path");
        }
        for name in reader.names(node.get("path").unwrap_or(node)) {
            let path = reader.absolute(&name, workdir.as_ref().unwrap_or(&draft.job.workdir));
            let source = source_file::read(&path, request.cwd, &node.place);
            match source
                .and_then(|source| dotenv::parse(&source, expand.then_some(&known), warnings))
            {
                Ok(values) => {
                    known.extend(values.clone());
                    files.push(EnvFile {
                        path,
                        values,
                        expand,
                    });
                }
                Err(problem) => problems.push(problem),
            }
        }
    }
    problems.append(&mut reader.problems);
    files
}

/// Reads one again, for a job that was recorded without its secrets.
pub fn read_env_file(file: &EnvFile, env: &Environment) -> Result<Environment, Problem> {
    let source = source_file::read(
        &file.path,
        "/".as_ref(),
        &Place::named(rankrun_text::from_os(&file.path)),
    )?;
    dotenv::parse(&source, file.expand.then_some(env), &mut Vec::new())
}
