//! What Kubernetes lists of one job, and what keeps its pods from starting.

use super::{MAIN, SIDECAR};
use rankrun_model::{Cause, Kind, Waiting};
use serde_json::Value;

const IMAGE_REASONS: [&str; 4] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
];

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"])
        .find(|condition| condition["type"] == kind && condition["status"] == status)
}

#[derive(Clone, Copy)]
pub struct Pod<'a>(pub &'a Value);

impl<'a> Pod<'a> {
    pub fn name(self) -> &'a str {
        name(self.0)
    }

    /// Its Job's name and its index, which its replacement has too.
    pub fn host(self) -> &'a str {
        text(&self.0["spec"]["hostname"])
    }

    pub fn has_ended(self) -> bool {
        matches!(text(&self.0["status"]["phase"]), "Succeeded" | "Failed")
    }

    pub fn container(self, name: &str) -> &'a Value {
        let statuses =
            ["containerStatuses", "initContainerStatuses"].map(|key| &self.0["status"][key]);
        statuses
            .into_iter()
            .flat_map(items)
            .find(|status| status["name"] == name)
            .unwrap_or(&Value::Null)
    }

    pub fn is_running(self) -> bool {
        self.container(MAIN)["state"]["running"].is_object() && !self.has_ended()
    }

    pub fn has_started(self) -> bool {
        self.is_running()
            || self.has_ended()
            || self.container(MAIN)["state"]["terminated"].is_object()
    }

    /// Where rankrun is in its image.
    pub fn rankrun(self) -> String {
        let main = items(&self.0["spec"]["containers"]).find(|container| container["name"] == MAIN);
        main.map_or("", |main| text(&main["command"][0]))
            .replace("$$", "$")
    }

    fn container_problem(self, status: &Value) -> Option<Cause> {
        let (waiting, host) = (&status["state"]["waiting"], self.host());
        let (reason, image) = (text(&waiting["reason"]), text(&status["image"]));
        let crash = [&status["state"], &status["lastState"]]
            .map(|state| &state["terminated"])
            .into_iter()
            .find(|ended| ended["exitCode"].as_i64().is_some_and(|code| code != 0));
        if IMAGE_REASONS.contains(&reason) {
            let cause = Cause::new(
                Kind::Environment,
                format!("the image {image} cannot be pulled for {host} ({reason})"),
            );
            Some(
                cause
                    .shown_by(vec![text(&waiting["message"]).into()])
                    .advise("Check the image's name and tag, and the pod's imagePullSecrets."),
            )
        } else if let Some(crash) = crash.filter(|_| status["name"] == SIDECAR) {
            let cause = Cause::new(
                Kind::Environment,
                format!("rankrun does not start in the image {image} on {host}"),
            );
            let advice =
                "The image needs this release of rankrun on its PATH, or at kubernetes.rankrun.";
            Some(
                cause
                    .shown_by(text(&crash["message"]).lines().map(String::from).collect())
                    .advise(advice),
            )
        } else {
            let what = format!(
                "a container of {host} cannot start ({reason}): {}",
                text(&waiting["message"])
            );
            (reason.contains("Error") || reason.contains("BackOff"))
                .then(|| Cause::new(Kind::Environment, what))
        }
    }

    /// What its own status says against its start.
    fn problem(self) -> Option<Cause> {
        let cause = match condition(self.0, "PodScheduled", "False") {
            Some(condition) => unschedulable(self.host(), text(&condition["message"])),
            None => ["initContainerStatuses", "containerStatuses"]
                .iter()
                .flat_map(|key| items(&self.0["status"][key]))
                .find_map(|status| self.container_problem(status))?,
        };
        Some(cause.on(self.host()))
    }
}

fn unschedulable(pod: &str, why: &str) -> Cause {
    // The scheduler adds why it would not preempt others, which is seldom of use.
    let first = why
        .split(" preemption:")
        .next()
        .unwrap_or(why)
        .trim_end_matches('.');
    Cause::new(Kind::Environment, format!("{pod} is unschedulable: {first}"))
        .advise("It starts when a node fits. Check kubernetes.gpus_per_node, and the pod's selectors and tolerations.")
}

/// One job's objects.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub id: String,
    pub jobs: Vec<Value>,
    /// The oldest first.
    pub pods: Vec<Value>,
}

impl Listing {
    /// The Job that owns the others, and whose outcome is the job's.
    pub fn first_job(&self) -> Option<&Value> {
        self.jobs.iter().find(|job| name(job) == self.id)
    }

    /// The first Job's `Complete` or `Failed` condition.
    pub fn ending(&self) -> Option<&Value> {
        ["Complete", "Failed"]
            .iter()
            .find_map(|kind| condition(self.first_job()?, kind, "True"))
    }

    pub fn pods(&self) -> impl DoubleEndedIterator<Item = Pod<'_>> {
        self.pods.iter().map(Pod)
    }

    pub fn coordinator_pods(&self) -> impl DoubleEndedIterator<Item = Pod<'_>> {
        let host = format!("{}-0", self.id);
        self.pods().filter(move |pod| pod.host() == host)
    }

    /// Whether some of this Job's pods have yet to start.
    pub fn is_short(&self, job: &Value) -> bool {
        let is_there = |pod: &Pod| {
            pod.0["metadata"]["labels"]["job-name"] == name(job)
                && pod.has_started()
                && pod.0["status"]["phase"] != "Failed"
        };
        let is_ending = ["SuccessCriteriaMet", "FailureTarget"]
            .iter()
            .any(|kind| condition(job, kind, "True").is_some());
        !is_ending
            && (self.pods().filter(is_there).count() as u64)
                < job["spec"]["completions"].as_u64().unwrap_or(0)
    }

    /// The latest of these warnings that is about a Job's pods not starting.
    pub fn warning(&self, events: &[Value], is_about: impl Fn(&str) -> bool) -> Option<Cause> {
        let object = |event: &'_ Value| text(&event["involvedObject"]["name"]).to_owned();
        let is_ours = |event: &&Value| {
            text(&event["reason"]).starts_with("Failed")
                && object(event).starts_with(&self.id)
                && is_about(&object(event))
        };
        let event = events
            .iter()
            .filter(is_ours)
            .max_by_key(|event| text(&event["metadata"]["creationTimestamp"]))?;
        let (reason, message) = (text(&event["reason"]), text(&event["message"]));
        Some(match reason {
            "FailedScheduling" => unschedulable(&object(event), message),
            _ => Cause::new(
                Kind::Environment,
                format!("{} cannot start ({reason}): {message}", object(event)),
            ),
        })
    }

    /// `None` once all pods have started. `events` gives the namespace's warnings, which take a query.
    pub fn waiting<'a>(&self, events: impl FnOnce() -> &'a [Value]) -> Option<Waiting> {
        let job = self.jobs.iter().find(|job| self.is_short(job))?;
        let plain = |reason: String| Waiting {
            reason: Some(reason),
            ..Waiting::default()
        };
        if job["spec"]["suspend"] == true {
            return Some(plain(
                "its Job is suspended, as when a queue has not admitted it".into(),
            ));
        }
        let unstarted = || self.pods().filter(|pod| !pod.has_started());
        let is_about = |object: &str| {
            unstarted().any(|pod| pod.name() == object)
                || unstarted().next().is_none() && name(job) == object
        };
        Some(
            match unstarted()
                .find_map(Pod::problem)
                .or_else(|| self.warning(events(), is_about))
            {
                Some(cause) => Waiting {
                    cause: Some(cause.clone().into()),
                    ..plain(cause.what)
                },
                None => plain(
                    unstarted()
                        .next()
                        .map_or("waiting for Kubernetes to create a pod".into(), |pod| {
                            format!("{} is starting", pod.host())
                        }),
                ),
            },
        )
    }
}
