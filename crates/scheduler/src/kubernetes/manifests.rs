//! The objects that `rankrun submit` creates.

use super::merge::merge;
use super::node_sets::{NodeSet, job_id, node_sets};
use super::pod::{FAILURES_VARIABLE, JOB_FILE, REPLACE_ME};
use super::{COMMAND, LABEL, MAIN, SIDECAR};
use crate::error::Error;
use crate::queue::BatchJob;
use rankrun_model::spec::{Forward, JobSpec, Kubernetes, Launcher};
use rankrun_model::{Environment, Signal};
use rankrun_text::matches_any;
use serde_json::{Value, json};
use std::time::Duration;

const STATE_DIR: &str = "/run/rankrun";
/// After the ranks' grace period, for the last steps and the record.
const EXTRA_GRACE: Duration = Duration::from_secs(15);
const SECRET: &str = "${secret:";
/// Their values are about the submitter's machine, and would break the image's own.
const LOCAL_VARIABLES: [&str; 7] = [
    "CONDA_*",
    "KUBE*",
    "MAMBA_*",
    "MODULESHOME",
    "RANKRUN_RUNS",
    "UV_*",
    "VIRTUAL_ENV",
];

pub struct Manifests {
    pub id: String,
    /// It owns the others, so it is created first.
    pub first: Value,
    pub others: Vec<Value>,
}

/// The caller's variables that the job names.
pub fn forwarded(job: &JobSpec, env: &Environment) -> Environment {
    let named = if let Forward::Named(names) = &job.forward_env {
        &names[..]
    } else {
        &[]
    };
    let mut env = crate::ssh::forward::forwarded(&Forward::Everything, env);
    env.retain(|name, _| {
        (name == "RANKRUN_LOG" || matches_any(named, name))
            && !name.ends_with("PATH")
            && !matches_any(&LOCAL_VARIABLES, name)
    });
    env
}

/// What the set's roles say of their pods, which must be the same.
fn pods_of<'a>(set: &NodeSet<'a>) -> Result<&'a Kubernetes, Error> {
    let owner = set.groups[0];
    let of_role = if owner.role.is_some() {
        format!(" for the role {}", owner.role_name())
    } else {
        String::new()
    };
    let pods = owner
        .kubernetes
        .as_ref()
        .filter(|pods| !pods.image.is_empty());
    let pods = pods.ok_or_else(|| Error::Usage(format!("kubernetes.image is missing{of_role}")))?;
    if set
        .groups
        .iter()
        .any(|group| group.launcher == Launcher::Mpi)
    {
        return Err(Error::usage(
            "`launcher: mpi` needs Slurm or ssh hosts, since mpirun cannot reach pods",
        ));
    }
    match set
        .groups
        .iter()
        .find(|group| group.kubernetes.as_ref() != Some(pods))
    {
        Some(other) => Err(Error::Usage(format!(
            "{} runs in the pods of {}, so both need the same `kubernetes` keys",
            other.role_name(),
            owner.role_name()
        ))),
        None => Ok(pods),
    }
}

/// A set whose roles all ask for no GPU gets none.
pub fn gpus_of(set: &NodeSet) -> Option<u32> {
    let needs_none = set
        .groups
        .iter()
        .all(|group| group.role.as_ref().is_some_and(|role| role.gpus == Some(0)));
    set.groups[0]
        .kubernetes
        .as_ref()?
        .gpus_per_node
        .filter(|count| *count > 0 && !needs_none)
}

fn metadata(name: &str, id: &str, pods: &Kubernetes) -> Value {
    let mut metadata =
        json!({"name": name, "labels": pods.labels, "annotations": pods.annotations});
    metadata["labels"][LABEL] = id.into();
    metadata
}

fn command(pods: &Kubernetes, words: &[&str]) -> Value {
    // Kubernetes would expand `$(NAME)`.
    let program = pods
        .rankrun
        .as_deref()
        .unwrap_or("rankrun")
        .replace('$', "$$");
    [program.as_str(), COMMAND]
        .iter()
        .chain(words)
        .copied()
        .collect()
}

/// Has Kubernetes fill in the secrets that were taken out of a container's variables.
fn refer_to_secrets(container: &mut Value) {
    for variable in container["env"].as_array_mut().into_iter().flatten() {
        if let Some(Value::String(value)) = variable.get_mut("value") {
            while let Some((before, rest)) = value.split_once(SECRET) {
                *value = format!("{before}$({}", rest.replacen('}', ")", 1));
            }
        }
    }
}

/// It finds the run directory as the main container does.
fn sidecar(main: &Value, pods: &Kubernetes, job: &BatchJob) -> Value {
    let resources = json!({"cpu": "100m", "memory": "128Mi"});
    let mut sidecar = json!({
        "name": SIDECAR,
        "restartPolicy": "Always",
        "command": command(pods, &["keep", job.id.as_str()]),
        "resources": {"requests": resources, "limits": resources},
    });
    for key in [
        "image",
        "imagePullPolicy",
        "env",
        "envFrom",
        "volumeMounts",
        "securityContext",
        "terminationMessagePolicy",
    ] {
        if let Some(value) = main.get(key) {
            sidecar[key] = value.clone();
        }
    }
    sidecar
}

fn pod_spec(id: &str, position: usize, set: &NodeSet, pods: &Kubernetes) -> Value {
    let (job_dir, _) = JOB_FILE.rsplit_once('/').unwrap_or_default();
    let graces = set.groups.iter().map(|group| group.stop.grace);
    let failures = "metadata.annotations['batch.kubernetes.io/job-index-failure-count']";
    let mut spec = json!({
        "restartPolicy": "Never",
        "subdomain": id,
        "terminationGracePeriodSeconds": (graces.max().unwrap_or_default() + EXTRA_GRACE).as_secs(),
        "initContainers": [{"name": SIDECAR}],
        "containers": [{
            "name": MAIN,
            "image": pods.image,
            "command": command(pods, &["run", id, &position.to_string()]),
            "envFrom": [],
            "env": [
                {"name": "RANKRUN_STATE", "value": STATE_DIR},
                {"name": FAILURES_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": failures}}},
            ],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": "rankrun-job", "mountPath": job_dir, "readOnly": true},
                {"name": "rankrun-state", "mountPath": STATE_DIR},
                {"name": "rankrun-shm", "mountPath": "/dev/shm"},
            ],
        }],
        "volumes": [
            {"name": "rankrun-job", "configMap": {"name": id}},
            {"name": "rankrun-state", "emptyDir": {}},
            {"name": "rankrun-shm", "emptyDir": {"medium": "Memory"}},
        ],
    });
    if let Some(count) = gpus_of(set) {
        spec["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": count}});
    }
    if let Some(bytes) = pods.shm_size {
        spec["volumes"][2]["emptyDir"]["sizeLimit"] = bytes.to_string().into();
    }
    if pods.pod["hostNetwork"] == true {
        spec["dnsPolicy"] = "ClusterFirstWithHostNet".into();
    }
    if pods.pod.is_object() {
        merge(&mut spec, &pods.pod);
    }
    spec
}

/// Adds what depends on the user's part of the main container.
fn complete(spec: &mut Value, job: &BatchJob, id: &str, pods: &Kubernetes) -> Option<()> {
    let main = spec
        .pointer_mut("/containers/0")
        .filter(|main| main["name"] == MAIN)?;
    refer_to_secrets(main);
    let mut own_sidecar = sidecar(main, pods, job);
    main["envFrom"]
        .as_array_mut()?
        .push(json!({"secretRef": {"name": id}}));
    let has_own_dir = main.get("workingDir").is_some();
    main["command"]
        .as_array_mut()?
        .extend(has_own_dir.then(|| "--stay".into()));
    let asked = spec
        .pointer_mut("/initContainers/0")
        .filter(|first| first["name"] == SIDECAR)?;
    merge(&mut own_sidecar, asked);
    *asked = own_sidecar;
    Some(())
}

fn indexed_job(job: &BatchJob, id: &str, position: usize, set: &NodeSet) -> Result<Value, Error> {
    let pods = pods_of(set)?;
    let mut pod = pod_spec(id, position, set, pods);
    complete(&mut pod, job, id, pods).ok_or_else(|| {
        Error::Usage(format!("in kubernetes.pod, each container needs a name, and rankrun's own are `{MAIN}` and `{SIDECAR}`"))
    })?;
    let restarts = set
        .groups
        .iter()
        .map(|group| group.restart.max.saturating_add(group.restart.spares))
        .max()
        .unwrap_or(0);
    // The coordinator counts the restarts. This is one short of every pod failing once too often.
    let backoff = (u64::from(set.count) * (u64::from(restarts) + 1) - 1).min(i32::MAX as u64);
    let mut template = metadata("", id, pods);
    merge(&mut template, &json!({"name": null}));
    template["annotations"]["kubectl.kubernetes.io/default-container"] = MAIN.into();
    let mut spec = json!({
        "completionMode": "Indexed",
        "completions": set.count,
        "parallelism": set.count,
        "backoffLimit": backoff,
        // With it, Kubernetes tells each pod how often it has been replaced.
        "backoffLimitPerIndex": backoff,
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {"rules": [{
            "action": "FailJob",
            "onExitCodes": {"containerName": MAIN, "operator": "NotIn", "values": [Signal::KILL.exit_code(), REPLACE_ME]},
        }]},
        "template": {"metadata": template, "spec": pod},
    });
    if position == 0 {
        spec["successPolicy"] = json!({"rules": [{"succeededIndexes": "0"}]});
    }
    if pods.job.is_object() {
        merge(&mut spec, &pods.job);
    }
    let whole = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata(&set.name, id, pods), "spec": spec});
    if whole.to_string().contains(SECRET) {
        return Err(Error::usage(
            "a secret would be visible in the manifest\n  hint: under `kubernetes`, only the `env` of the container `rankrun` may hold one",
        ));
    }
    Ok(whole)
}

/// `variables` go into the Secret.
pub fn manifests(job: &BatchJob, variables: &Environment) -> Result<Manifests, Error> {
    let id = job_id(&job.job.name, job.id);
    let sets = node_sets(job.job, &id)?;
    let mut jobs = sets
        .iter()
        .enumerate()
        .map(|(position, set)| indexed_job(job, &id, position, set))
        .collect::<Result<Vec<_>, _>>()?;
    let (first, metadata) = (jobs.remove(0), json!({"name": id, "labels": {LABEL: id}}));
    let (_, file) = JOB_FILE.rsplit_once('/').unwrap_or_default();
    // A pod starts once the ConfigMap is there, so that comes after the Secret.
    let mut others = vec![
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {LABEL: id}}}),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true, "stringData": variables}),
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": true, "data": {file: job.json}}),
    ];
    others.append(&mut jobs);
    Ok(Manifests { id, first, others })
}
