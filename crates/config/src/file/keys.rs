//! The top-level keys of a job file.

use super::problems::Problem;
use super::reader::settings;
use super::section::{Section, keys};
use super::sections::{
    bind, checkpoints, checks, cluster, command, environment, faults, folders, hooks, kubernetes,
    metrics, output, role, setup,
};
use super::shape::{self, Field, SWITCH, Shape, Shape::*};
use crate::values::{module_list, set};
use crate::yaml::{Node, Value};
use rankrun_model::spec::JobDraft;
use rankrun_model::spec::template::known_at_start;
use serde_json::{Value as Json, json};

pub const KEYS: Section<JobDraft> = keys! { |reader, node, draft|
    // `vars` and `env_file` are read before the others, which depend on them.
    "vars": settings::SHAPE, "Settings, for ${NAME}; exported to hooks and ranks" => {};
    "workdir": Text, "Where the job runs, relative to this file" => if let Some(workdir) = folders::workdir_of(reader, node) {
        (reader.workdir, draft.job.workdir) = (workdir.clone(), workdir);
    };
    "env_file": super::env_files::SHAPE, "Files of NAME=value lines, for tokens" => {};
    // A sweep is read before its trials are.
    "sweep": Named(&Words), "Settings with several values; each combination is one run" => {};
    "sweep_limit": Text, "The most runs of a submitted sweep that run at once" => {};
    "name": Text, "The job's name; by default the file's" => set(&mut draft.job.name, reader.parsed(node, command::name));
    "run_dir": Text, "Where the run is recorded" => draft.job.run_dir_pattern = reader.some_template(node, known_at_start);
    "nodes": Text, "A number or MIN:MAX; by default the allocation"
        => draft.group.nodes = reader.parsed(node, str::parse).unwrap_or(draft.group.nodes);
    "procs_per_node": Suggest(&["gpu", "cpu", "auto"]), "Ranks on each node" => cluster::procs(reader, node, &mut draft.group);
    "rendezvous": cluster::RENDEZVOUS.shape(), "Where the nodes meet" => cluster::rendezvous(reader, node, &mut draft.group.rendezvous);
    "network": cluster::NETWORK.shape(), "The network between the nodes" => cluster::NETWORK.read(reader, node, &mut draft.group.network);
    "container": Either(&[Text, cluster::CONTAINER.shape()]), "The image in which setup and ranks run"
        => draft.group.container = cluster::container(reader, node);
    "launcher": Either(&[command::KIND, command::LAUNCHER.shape()]), "The conventions by which ranks start"
        => set(&mut draft.group.launcher, command::launcher(reader, node, draft.group.container.is_some()));
    "command": Words, "The program and its first arguments" => draft.group.command = command::command(reader, node);
    "args": Named(&Words), "Further arguments, by flag" => command::args(reader, node, draft);
    "env": Named(&Either(&[Text, environment::RULE.shape()])), "Variables for hooks and ranks" => environment::env(reader, node, &mut draft.group);
    "forward_env": Words, "The caller's variables that reach ssh hosts" => environment::forward(reader, node, &mut draft.job.forward_env);
    "presets": Words, "Named sets of variables" => environment::presets(reader, node, &mut draft.group);
    "setup": Either(&[setup::STEPS.shape(), List(&setup::STEPS.shape())]), "What each node does to make its environment"
        => setup::read(reader, node, &mut draft.group.setup);
    "caches": Either(&[Text, folders::CACHES.shape()]), "Moves libraries' caches to a node-local disk"
        => draft.group.caches = folders::caches(reader, node);
    "snapshot": Either(&[Text, folders::SNAPSHOT.shape()]), "Runs the job in a copy of the code" => draft.job.snapshot = folders::snapshot(reader, node);
    "dirs": folders::DIRS.shape(), "Directories to create, clean or share" => folders::DIRS.read(reader, node, &mut draft.group.dirs);
    "hooks": hooks::HOOKS.shape(), "Shell commands around the ranks" => hooks::read(reader, node, &mut draft.group.hooks);
    "bind": bind::BIND.shape(), "Which GPU, NIC, drive and CPUs each rank gets" => bind::BIND.read(reader, node, &mut draft.group.bind);
    "checks": Either(&[SWITCH, checks::CHECKS.shape()]), "What each node must pass before its ranks start"
        => checks::checks(reader, node, &mut draft.group.checks);
    "monitor": Either(&[SWITCH, checks::MONITOR.shape()]), "Records the use of GPUs, CPUs and memory"
        => checks::monitor(reader, node, &mut draft.group.monitor);
    "restart": faults::RESTART.shape(), "What counts as a hang, and what follows a failure" => faults::RESTART.read(reader, node, &mut draft.group.restart);
    "checkpoints": Either(&[Text, checkpoints::CHECKPOINTS.shape()]), "Where checkpoints are, so that each attempt gets the newest complete one"
        => checkpoints::read(reader, node, &mut draft.group.checkpoints);
    "deadline": faults::DEADLINE.shape(), "What happens before the time limit and on preemption"
        => faults::DEADLINE.read(reader, node, draft.job.deadline.get_or_insert_default());
    "notify": faults::NOTIFY.shape(), "Who is told of restarts and of the end" => faults::NOTIFY.read(reader, node, &mut draft.job);
    "preload": Words, "Python modules to import once for each node, or auto"
        => draft.group.preload = reader.comma_list(node, module_list).concat();
    "stop": cluster::STOP.shape(), "How ranks are ended" => cluster::STOP.read(reader, node, &mut draft.group.stop);
    "allow_failure": SWITCH, "Exit 0 even if a rank fails" => draft.group.allow_failure = reader.is_on(node);
    "logs": output::LOGS.shape(), "Where the ranks' output goes" => output::LOGS.read(reader, node, &mut draft.group.logs);
    "wrap": output::WRAP.shape(), "A profiler or debugger around chosen ranks" => output::wrap(reader, node, &mut draft.group);
    "metrics": metrics::METRICS.shape(), "Where step and loss are read, and Prometheus's port"
        => metrics::METRICS.read(reader, node, &mut draft.group.metrics);
    "golden": metrics::GOLDEN.shape(), "Compares the run's scalars with golden values" => set(&mut draft.group.golden, metrics::golden(reader, node));
    "slurm": cluster::OPTIONS, "Any long option of sbatch" => cluster::slurm(reader, node, &mut draft.job.slurm);
    "srun": cluster::OPTIONS, "Any long option of srun" => cluster::srun(reader, node, &mut draft.group.srun);
    "kubernetes": kubernetes::KUBERNETES.shape(), "The pods, where the job is submitted to Kubernetes"
        => kubernetes::KUBERNETES.read(reader, node, draft.group.kubernetes.get_or_insert_default());
    // They are read after the others, which are their defaults.
    "roles": Named(&Defined("role")), "Several programs that run as one job" => {};
};

/// A role cannot have these.
pub const JOB_ONLY: [&str; 13] = [
    "vars",
    "workdir",
    "env_file",
    "sweep",
    "sweep_limit",
    "name",
    "run_dir",
    "forward_env",
    "snapshot",
    "deadline",
    "notify",
    "slurm",
    "roles",
];

fn role_fields() -> Vec<Field> {
    let shared = KEYS
        .fields
        .iter()
        .filter(|Field(name, ..)| !JOB_ONLY.contains(name));
    role::ROLE.fields.iter().chain(shared).copied().collect()
}

fn check_roles(file: &Node, problems: &mut Vec<Problem>) {
    for role in file.get("roles").into_iter().flat_map(Node::entries) {
        let (path, mut own) = (format!("roles.{}", role.key), role.node.clone());
        match &mut own.value {
            Value::Map(entries) => {
                for entry in entries.extract_if(.., |entry| JOB_ONLY.contains(&entry.key.as_str()))
                {
                    problems.push(Problem::new(
                        &entry.place,
                        format!(
                            "`{}` is for the whole job; move it to the top level",
                            entry.key
                        ),
                    ));
                }
            }
            _ if role.node.is_null() => {}
            _ => problems.push(Problem::new(
                &own.place,
                format!("{path} takes a map of keys, such as {{command: [python, serve.py]}}"),
            )),
        }
        shape::check_fields(&role_fields(), &own, &path, problems);
    }
}

const CONDITIONS: Shape = Either(&[Text, List(&Text)]);

const FILE_ONLY: [Field; 2] = [
    Field("extends", Text, "A job file or Megatron config to build on"),
    Field(
        "when",
        List(&Defined("overlay")),
        "Keys that apply under a condition",
    ),
];

const OVERLAY_ONLY: [Field; 3] = [
    Field(
        "if",
        CONDITIONS,
        "All must hold: ${NAME}, or a comparison such as ${N} > 1",
    ),
    Field("unless", CONDITIONS, "None may hold"),
    Field("error", Text, "Refuses the job with this message"),
];

fn fields(extra: &[Field]) -> Vec<Field> {
    [KEYS.fields, extra].concat()
}

/// Checks the shape of a whole file, with the overlays that do not apply.
pub fn check(file: &Node, problems: &mut Vec<Problem>) {
    shape::check_fields(&fields(&FILE_ONLY), file, "", problems);
    check_roles(file, problems);
    for overlay in overlays(file) {
        check_roles(overlay, problems);
        if !overlay.is_map() {
            let why = "an item of when is a map with if or unless, and the keys that then apply";
            problems.push(Problem::new(&overlay.place, why));
        }
        shape::check_fields(&fields(&OVERLAY_ONLY), overlay, "", problems);
    }
}

pub fn overlays(file: &Node) -> &[Node] {
    file.get("when").map(Node::items).unwrap_or_default()
}

/// The JSON Schema of a job file.
pub fn schema() -> Json {
    let (mut overlay, mut role) = (
        shape::fields_schema(&fields(&OVERLAY_ONLY)),
        shape::fields_schema(&role_fields()),
    );
    for Field(name, ..) in KEYS.fields {
        let same = json!({"$ref": format!("#/properties/{name}")});
        if !JOB_ONLY.contains(name) {
            role["properties"][name] = same.clone();
        }
        overlay["properties"][name] = same;
    }
    let mut schema = shape::fields_schema(&fields(&FILE_ONLY));
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("rankrun job file");
    schema["patternProperties"] = json!({"^x-": {"description": "Ignored: a place for anchors"}});
    schema["definitions"] =
        json!({"words": Shape::words_schema(), "overlay": overlay, "role": role});
    schema
}

/// The key reference, as Markdown.
pub fn reference() -> String {
    let mut rows = Vec::new();
    Shape::describe_fields(&fields(&FILE_ONLY), "", &mut rows);
    Shape::describe_fields(&OVERLAY_ONLY, "when.", &mut rows);
    Shape::describe_fields(role::ROLE.fields, "roles.NAME.", &mut rows);
    let mut page = String::from(
        "# Job file keys\n\nThis page is generated from the declarations of the keys. [The job file](job-file.md) explains how to use them.\n\n\
         | Key | Value | Meaning |\n|---|---|---|\n",
    );
    page.extend(rows);
    page
}
