//! Kubernetes as a queue: creating jobs, asking what has become of them, and reaching into their pods.

use super::kubectl::Kubectl;
use super::listing::{Listing, Pod, name, text};
use super::manifests::{Manifests, forwarded, gpus_of, manifests};
use super::node_sets::node_sets;
use super::pod::EXPORT_MARK;
use super::{COMMAND, LABEL, MAIN, SIDECAR};
use crate::error::Error;
use crate::queue::{
    AssumedAllocation, BatchJob, BatchSweep, QueueState, RemoteRecords, Scheduler, Submitted,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use rankrun_model::secrets::MASK;
use rankrun_model::spec::JobSpec;
use rankrun_model::{Environment, KubernetesPlace, QueuedJob, Summary};
use rankrun_sys::Ignore;
use serde_json::{Value, json};
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

const TOKEN: &str = "RANKRUN_TOKEN";
/// For more jobs than this, all of rankrun's in the namespace are listed.
const MOST_SELECTED: usize = 50;
const CURRENT: &KubernetesPlace = &KubernetesPlace {
    context: None,
    server: None,
    namespace: None,
};

pub struct Kubernetes {
    env: Environment,
    listings: Mutex<HashMap<QueuedJob, Listing>>,
}

fn place_of(job: &QueuedJob) -> &KubernetesPlace {
    job.kubernetes.as_ref().unwrap_or(CURRENT)
}

fn by_place(jobs: &[QueuedJob]) -> BTreeMap<&KubernetesPlace, Vec<&QueuedJob>> {
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for job in jobs {
        places.entry(place_of(job)).or_default().push(job);
    }
    places
}

fn warnings(kubectl: Kubectl) -> Vec<Value> {
    kubectl
        .get("events", "--field-selector=type=Warning")
        .ignore("listing events")
        .unwrap_or_default()
}

fn delete(kubectl: Kubectl, jobs: &[&str]) -> Result<(), Error> {
    kubectl
        .run(
            &[
                &["delete", "jobs", "--ignore-not-found", "--wait=false"],
                jobs,
            ]
            .concat(),
            "",
        )
        .map(drop)
}

impl Kubernetes {
    pub fn new(env: &Environment) -> Self {
        Self {
            env: env.clone(),
            listings: Mutex::default(),
        }
    }

    fn kubectl<'a>(&'a self, place: &'a KubernetesPlace) -> Kubectl<'a> {
        Kubectl {
            env: &self.env,
            place,
        }
    }

    fn listings(&self) -> MutexGuard<'_, HashMap<QueuedJob, Listing>> {
        self.listings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The latest, or else a new one.
    fn listing(&self, job: &QueuedJob) -> Listing {
        let known = self.listings().get(job).cloned();
        known
            .or_else(|| {
                self.list(place_of(job), &[job])
                    .ignore("listing a job")?
                    .pop()
            })
            .unwrap_or_default()
    }

    /// One for each of `jobs`.
    fn list(&self, place: &KubernetesPlace, jobs: &[&QueuedJob]) -> Result<Vec<Listing>, Error> {
        let (kubectl, ids) = (
            self.kubectl(place),
            Vec::from_iter(jobs.iter().map(|job| job.id.as_str())),
        );
        let selector = if ids.len() > MOST_SELECTED {
            format!("--selector={LABEL}")
        } else {
            format!("--selector={LABEL} in ({})", ids.join(","))
        };
        let mut objects = kubectl.get("jobs,pods", &selector)?;
        objects
            .sort_by_cached_key(|object| text(&object["metadata"]["creationTimestamp"]).to_owned());
        let mut listings: HashMap<_, _> = ids
            .iter()
            .map(|id| {
                (
                    *id,
                    Listing {
                        id: id.to_string(),
                        ..Listing::default()
                    },
                )
            })
            .collect();
        for object in objects {
            if let Some(listing) = listings.get_mut(text(&object["metadata"]["labels"][LABEL])) {
                if object["kind"] == "Job" {
                    &mut listing.jobs
                } else {
                    &mut listing.pods
                }
                .push(object);
            }
        }
        // Another kubeconfig may have a context of the same name, in which the job would look deleted.
        if listings
            .values()
            .any(|listing| listing.first_job().is_none())
            && kubectl.resolve().server != place.server
        {
            let server = place.server.as_deref().unwrap_or("another cluster");
            return Err(Error::Command(format!(
                "the job was submitted to {server}, but kubectl talks to another cluster now"
            )));
        }
        Ok(ids
            .iter()
            .map(|id| listings.remove(id).unwrap_or_default())
            .collect())
    }

    fn manifests(
        &self,
        job: &BatchJob,
        value: impl Fn(&str) -> String,
    ) -> Result<Manifests, Error> {
        if let Some(option) = job.typed.first() {
            return Err(Error::Usage(format!(
                "--{} is an option of sbatch, and this job goes to Kubernetes",
                option.name
            )));
        } else if !job.after.is_empty() {
            return Err(Error::usage(
                "Kubernetes cannot hold a job until another has succeeded\n  hint: run `rankrun wait RUN && rankrun submit JOB`",
            ));
        }
        let token = rankrun_transport::Secret::generate()
            .map_err(Error::io("cannot make the job's token"))?
            .derive("token");
        let variables = forwarded(job.job, &self.env)
            .into_iter()
            .chain(job.secrets.clone())
            .chain([(TOKEN.into(), token)]);
        manifests(
            job,
            &variables.map(|(name, text)| (name, value(&text))).collect(),
        )
    }

    fn create(&self, job: &BatchJob, mut place: KubernetesPlace) -> Result<Submitted, Error> {
        let Manifests {
            id,
            first,
            mut others,
        } = self.manifests(job, str::to_owned)?;
        let refused = |error| match error {
            Error::Command(said) => {
                rankrun_sys::report(said);
                Error::Refused("Kubernetes")
            }
            other => other,
        };
        let created = self
            .kubectl(&place)
            .json(&["create", "--filename=-"], &first.to_string())
            .map_err(refused)?;
        place.namespace = Some(text(&created["metadata"]["namespace"]).into());
        for object in &mut others {
            object["metadata"]["ownerReferences"] = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": id, "uid": created["metadata"]["uid"]}]);
        }
        let (kubectl, list) = (
            self.kubectl(&place),
            json!({"apiVersion": "v1", "kind": "List", "items": others}),
        );
        if let Err(error) = kubectl.run(&["create", "--filename=-"], &list.to_string()) {
            delete(kubectl, &[&id])?;
            return Err(refused(error));
        }
        Ok(Submitted {
            job: QueuedJob {
                id,
                kubernetes: Some(place),
                ..QueuedJob::default()
            },
            logs: Vec::new(),
        })
    }

    fn refuse_limit(sweep: &BatchSweep) -> Result<(), Error> {
        match sweep.limit {
            Some(_) => Err(Error::usage(
                "Kubernetes has no sweep limit\n  hint: a quota or a Kueue queue limits how many jobs run at once",
            )),
            None => Ok(()),
        }
    }
}

impl Scheduler for Kubernetes {
    fn script(&self, job: &BatchJob) -> Result<String, Error> {
        let Manifests { first, others, .. } = self.manifests(job, |_| MASK.into())?;
        Ok([first]
            .iter()
            .chain(&others)
            .map(|object| format!("---\n{object:#}\n"))
            .collect())
    }

    fn submit(&self, job: &BatchJob) -> Result<Option<Submitted>, Error> {
        self.create(job, self.kubectl(CURRENT).resolve()).map(Some)
    }

    fn sweep_scripts(&self, sweep: &BatchSweep) -> Result<Vec<String>, Error> {
        Self::refuse_limit(sweep)?;
        sweep.jobs.iter().map(|job| self.script(job)).collect()
    }

    fn submit_sweep(
        &self,
        sweep: &BatchSweep,
        submitted: &mut dyn FnMut(usize, Submitted),
    ) -> Result<(), Error> {
        Self::refuse_limit(sweep)?;
        let place = self.kubectl(CURRENT).resolve();
        for (position, job) in sweep.jobs.iter().enumerate() {
            submitted(position, self.create(job, place.clone())?);
        }
        Ok(())
    }

    fn states(&self, jobs: &[QueuedJob], _: u32) -> HashMap<QueuedJob, QueueState> {
        static WARNING: Once = Once::new();
        let mut states = HashMap::new();
        for (place, jobs) in by_place(jobs) {
            let listed = self.list(place, &jobs).inspect_err(|error| {
                WARNING.call_once(|| {
                    rankrun_sys::report(format_args!(
                        "warning: {}",
                        rankrun_text::with_causes(error)
                    ))
                });
            });
            let events = LazyCell::new(|| warnings(self.kubectl(place)));
            for (job, listing) in jobs.into_iter().zip(listed.unwrap_or_default()) {
                let state = match (listing.first_job(), listing.ending()) {
                    (None, _) if listing.pods().any(Pod::is_running) => QueueState::Running,
                    (None, _) => QueueState::Forgotten,
                    (_, Some(ending)) => QueueState::Ended {
                        state: text(&ending["type"]).into(),
                        reason: Some(text(&ending["reason"]).into()),
                        exit_code: u8::from(ending["type"] != "Complete"),
                        was_cancelled: false,
                    },
                    (_, None) => listing
                        .waiting(|| &events)
                        .map_or(QueueState::Running, QueueState::Waiting),
                };
                states.insert(job.clone(), state);
                self.listings().insert(job.clone(), listing);
            }
        }
        states
    }

    fn cancel(&self, jobs: &[QueuedJob]) -> Result<(), Error> {
        for (place, jobs) in by_place(jobs) {
            self.list(place, &jobs)?;
            delete(
                self.kubectl(place),
                &Vec::from_iter(jobs.iter().map(|job| job.id.as_str())),
            )?;
        }
        Ok(())
    }

    fn commands_in(
        &self,
        job: &QueuedJob,
        nodes: &[String],
        words: &[String],
        on_terminal: bool,
    ) -> Option<Vec<Command>> {
        let (listing, kubectl) = (self.listing(job), self.kubectl(place_of(job)));
        let command = |node: &String| {
            let pod = listing
                .pods()
                .rfind(|pod| pod.host() == node && pod.is_running())?;
            let mut command = kubectl.command(&[
                "exec",
                "--stdin",
                &format!("--tty={on_terminal}"),
                pod.name(),
                "--container",
                MAIN,
                "--",
            ]);
            command.args(words);
            Some(command)
        };
        nodes.iter().map(command).collect()
    }

    fn remote_records(&self) -> Option<&dyn RemoteRecords> {
        Some(self)
    }

    fn assume(&self, job: &JobSpec) -> AssumedAllocation {
        let sets = node_sets(job, "").unwrap_or_default();
        let counts = BTreeSet::from_iter(sets.iter().filter_map(gpus_of));
        AssumedAllocation {
            nodes: Some(sets.iter().map(|set| set.count).sum()).filter(|count| *count > 0),
            seconds: None,
            gpus_per_node: counts.first().copied().filter(|_| counts.len() == 1),
        }
    }
}

impl RemoteRecords for Kubernetes {
    fn run_beside_coordinator(
        &self,
        job: &QueuedJob,
        words: &[&str],
        input: &str,
        timeout: Duration,
    ) -> Option<Result<Vec<u8>, Error>> {
        let listing = self.listing(job);
        let pod = listing.coordinator_pods().rfind(|pod| pod.is_running())?;
        let exec = [
            "exec",
            "--stdin",
            pod.name(),
            "--container",
            MAIN,
            "--",
            &pod.rankrun(),
            COMMAND,
        ];
        Some(
            self.kubectl(place_of(job))
                .run_within(&[&exec, words].concat(), input, timeout),
        )
    }

    fn ended_nodes(&self, job: &QueuedJob) -> Vec<String> {
        let has_printed =
            |pod: &Pod| pod.container(SIDECAR)["state"]["terminated"]["exitCode"] == 0;
        self.listing(job)
            .coordinator_pods()
            .filter(has_printed)
            .map(|pod| pod.name().into())
            .collect()
    }

    fn last_export(&self, job: &QueuedJob, node: &str) -> Result<Vec<u8>, Error> {
        let log = self
            .kubectl(place_of(job))
            .run(&["logs", node, "--container", SIDECAR], "")?;
        let base64: String = rankrun_text::decode(&log)
            .lines()
            .filter_map(|line| line.strip_prefix(EXPORT_MARK))
            .collect();
        BASE64_STANDARD
            .decode(base64)
            .map_err(|error| Error::Command(format!("the log of {node} is damaged: {error}")))
    }

    fn outcome(&self, job: &QueuedJob, recorded: Option<Summary>) -> Summary {
        let (listing, kubectl) = (self.listing(job), self.kubectl(place_of(job)));
        let events = LazyCell::new(|| warnings(kubectl));
        let outcome = super::outcome::outcome(&listing, recorded, || &events);
        // The pods of another role would start later, and wait for a coordinator that has gone.
        let waiting = Vec::from_iter(
            listing
                .jobs
                .iter()
                .filter(|job| name(job) != listing.id && listing.is_short(job))
                .map(name),
        );
        if !waiting.is_empty() {
            delete(kubectl, &waiting).ignore("deleting the Jobs that have not started");
        }
        outcome
    }
}
