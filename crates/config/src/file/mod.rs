//! Job files and Megatron configs.
//!
//! [`load`] gathers the sources, checks their shapes, lays them over one another with the `when`
//! overlays that apply, and has each section's reader fill in its part of the [`JobDraft`].

mod change;
mod dotenv;
mod env_files;
mod fill;
mod keys;
mod lint;
mod megatron;
mod overlay;
mod problems;
mod reader;
mod roles;
mod section;
mod sections;

mod shape;
mod signatures;
mod source_file;
mod sources;
mod sweep;

pub use change::change_settings;
pub use env_files::read_env_file;
pub(crate) use fill::placeholder_for;
pub use keys::{reference, schema};
pub use problems::{Problem, Problems};
use rankrun_text::from_os;
pub use signatures::site_signatures;
pub use source_file::JobFiles;
use std::path::Path;
pub use sweep::{Sweep, sweep};

use crate::yaml::{Node, Place, Value};
use rankrun_model::Environment;
use rankrun_model::secrets::Masker;
use rankrun_model::spec::{Forward, GroupSpec, JobDraft, JobSpec, Launcher, Stop, paths};
use reader::Reader;
use sources::Sources;

/// What the command line and its surroundings add to a file.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub env: &'a Environment,
    pub cwd: &'a Path,
    /// `KEY=VALUE` words.
    pub settings: &'a Environment,
    /// The values of `--set`.
    pub sets: &'a [String],
    /// The job will run on other machines: it is being submitted, is in an allocation, or has a host list.
    pub elsewhere: bool,
    pub files: &'a JobFiles,
}

/// The job that a job file or a Megatron config describes.
pub fn load(file: &Path, request: &Request) -> Result<JobDraft, Problems> {
    let job = JobSpec {
        name: from_os(file.file_stem().unwrap_or_default()),
        file: Some(paths::absolute(file, request.cwd, request.env)),
        workdir: request.cwd.into(),
        forward_env: Forward::Named(Vec::new()),
        ..JobSpec::default()
    };

    let mut draft = build(
        JobDraft {
            job,
            group: GroupSpec {
                stop: Stop::default_in(request.env),
                ..GroupSpec::default()
            },
            ..JobDraft::default()
        },
        Some(&from_os(file)),
        request,
    )?;
    draft.job.source = change::source(from_os(file), request, &draft);
    Ok(draft)
}

/// Lays `--set` over a job that has no file.
pub fn amend(draft: JobDraft, request: &Request) -> Result<JobDraft, Problems> {
    build(draft, None, request)
}

fn build(mut draft: JobDraft, file: Option<&str>, request: &Request) -> Result<JobDraft, Problems> {
    let mut masker = Masker::new(request.env);
    for (name, value) in request.settings {
        masker.learn(name, value);
    }
    let mut problems = Vec::new();
    let sources = match sources::gather(file, request, &mut problems) {
        Ok(sources) => sources,
        Err(last) => {
            problems.push(last);
            return Err(Problems::sorted(problems, &masker));
        }
    };
    let whole = Place::named(file.unwrap_or("--set"));
    // Settings may come from an env_file, whose path may come from settings.
    let first_tree = combine(&sources, request, &whole, &mut Vec::new());
    let mut warnings = Vec::new();
    let files = env_files::read(&first_tree, &draft, request, &mut problems, &mut warnings);
    let mut env = request.env.clone();
    for (name, value) in files.iter().flat_map(|file| &file.values) {
        masker.learn(name, value);
        env.insert(name.clone(), value.clone());
    }
    draft.group.env_files.extend(files);
    let request = Request {
        env: &env,
        ..*request
    };
    let tree = combine(&sources, &request, &whole, &mut problems);
    let mut reader = Reader::new(&tree, &env, request.settings, request.cwd);
    reader.export_settings(&mut draft.group);
    reader.workdir.clone_from(&draft.job.workdir);
    keys::KEYS.read(&mut reader, &tree, &mut draft);
    match file {
        Some(_) => warnings.extend(roles::read(&mut reader, &tree, &mut draft)),
        None => refuse_role_keys(&mut reader, &tree, &draft),
    }
    if draft.group.command.words.is_empty()
        && tree.get("command").is_none()
        && tree.get("roles").is_none()
        && draft.roles.is_empty()
    {
        let why = "the job has no command; add one, such as \"command: [python, train.py]\"";
        reader.refuse(&whole, why);
    }
    sections::environment::forward_named(&mut draft);
    problems.extend(reader.missing_settings());
    problems.append(&mut reader.problems);
    for setting in &draft.group.settings {
        masker.learn(&setting.name, &setting.value.to_string());
    }
    if problems.is_empty() {
        warnings.extend(lint::warnings(&tree, &draft, &request));
        let warnings = Problems::sorted(warnings, &masker).0;
        draft
            .warnings
            .extend(warnings.iter().map(Problem::to_string));
        draft.procs_place = tree
            .get("procs_per_node")
            .map(|node| node.place.to_string())
            .or(draft.procs_place);
        Ok(draft)
    } else {
        Err(Problems::sorted(problems, &masker))
    }
}

/// A job without a file has no roles, or has them with the top-level keys already applied.
fn refuse_role_keys(reader: &mut Reader, sets: &Node, draft: &JobDraft) {
    for entry in sets.entries() {
        let makes_roles = entry.key == "roles"
            || entry.key == "launcher" && matches!(draft.group.launcher, Launcher::Ray(_));
        if makes_roles || !draft.roles.is_empty() && !keys::JOB_ONLY.contains(&entry.key.as_str()) {
            reader.refuse(
                &entry.place,
                "this concerns roles, so it can be set only on a job file",
            );
        }
    }
}

/// One tree from all the sources. Each file's overlays go over it, and under the next file.
fn combine(
    sources: &Sources,
    request: &Request,
    whole: &Place,
    problems: &mut Vec<Problem>,
) -> Node {
    let bottom = match &sources.megatron {
        Some((path, _)) => megatron::settings(&from_os(path), whole),
        None => Node::new(whole, Value::Map(Vec::new())),
    };
    let mut layers: Vec<(&Node, bool)> = Vec::new();
    for layer in &sources.layers {
        layers.push((layer, true));
        layers.extend(keys::overlays(layer).iter().map(|overlay| (overlay, false)));
    }
    let flatten = |bottom: &Node, layers: &[(&Node, bool)]| {
        let mut tree = bottom.clone();
        for (layer, _) in layers.iter().filter(|(_, applies)| *applies) {
            overlay::lay_over(&mut tree, layer);
        }
        tree
    };
    // A condition sees the settings of every file, and of the overlays before it.
    let mut known = flatten(&bottom, &layers);
    for index in 0..layers.len() {
        let (overlay, false) = layers[index] else {
            continue;
        };
        let mut reader = Reader::new(&known, request.env, request.settings, request.cwd);
        layers[index].1 = reader.applies(overlay);
        if layers[index].1
            && let Some(error) = overlay.get("error")
            && let Some(message) = reader.template(error)
        {
            reader.refuse(&error.place, message.to_string());
        }
        problems.append(&mut reader.problems);
        if layers[index].1 && overlay.get("vars").is_some() {
            known = flatten(&bottom, &layers);
        }
    }
    let Some((_, config)) = &sources.megatron else {
        return flatten(&bottom, &layers);
    };
    let mut reader = Reader::new(&known, request.env, request.settings, request.cwd);
    let changed_later = ["hooks", "setup", "env"].map(|key| known.get(key).is_some());
    let mut converted =
        megatron::convert(config, &mut reader, request, changed_later.contains(&true));
    problems.append(&mut reader.problems);
    overlay::lay_over(&mut converted, &bottom);
    flatten(&converted, &layers)
}
