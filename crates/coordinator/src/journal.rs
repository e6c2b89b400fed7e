//! Puts what happens into the run directory, and what a user should see on the console.

use base64::prelude::{BASE64_STANDARD, Engine};
use rankrun_control::PendingEvent;
use rankrun_control::wire::Upload;
use rankrun_model::spec::GroupSpec;
use rankrun_model::{
    Attempt, Code, Event, EventKind, FORMAT, Leftover, NodeId, RankPlan, RunInfo, StartupClock,
    Summary,
};
use rankrun_output::Hub;
use rankrun_rundir::stored::StoredJob;
use rankrun_rundir::{NewRun, Recorder, RunDir};
use rankrun_scheduler::Launch;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A console that is not read keeps these in memory.
const MOST_SHOWN_OF_A_STEP: usize = 8 << 20;
/// The event log has them all.
const MOST_KILLED_IN_SUMMARY: usize = 64;

pub struct Journal {
    pub recorder: Recorder,
    pub hub: Rc<Hub>,
    pub run: RunInfo,
    /// The node whose agent is in this process. What it says needs no host name.
    own_node: Option<NodeId>,
    /// The attempt and the number that the next event about the whole group gets.
    next: (Attempt, u64),
    clock: StartupClock,
    /// The banner goes on once the ranks have their numbers.
    announces_attempts: bool,
    prints_events: bool,
    awaits_own_node: bool,
    /// Bytes, by host and step.
    shown_of_steps: HashMap<(String, String), usize>,
    /// The code at submission, or else in the latest attempt.
    known_code: Option<(Code, String)>,
    killed: Vec<Leftover>,
    /// The run has been restarted or has used checkpoints, so its summary says what that cost.
    pub has_recovery: bool,
    /// A held job expects a request.
    pub is_held: Arc<AtomicBool>,
    /// The lists of preloaded packages that have been announced.
    preloaded: BTreeSet<Vec<String>>,
}

/// `job.json` and `env.txt`, without their secrets.
fn record_inputs(recorder: &Recorder, launch: &Launch, group: &GroupSpec) {
    let (job, group, state, env) = (
        launch.job.clone(),
        group.clone(),
        launch.state.clone(),
        launch.env.clone(),
    );
    recorder.inputs(move |dir| {
        let masker = job.masker(&env);
        dir.write_job(&StoredJob::new(&job, &group, &state, &masker).0)?;
        let line = |(name, value): (&String, &String)| {
            format!(
                "{name}={}\n",
                masker.variable(name, value).replace('\n', "\\n")
            )
        };
        dir.write(
            "env.txt",
            env.iter().map(line).collect::<String>().as_bytes(),
        )
    });
}

impl Journal {
    /// Without `group`, it is the record of a job whose groups have records of their own.
    pub fn open(new: NewRun, launch: &Launch, group: Option<&GroupSpec>) -> std::io::Result<Self> {
        let (run, hub) = (
            new.info.clone(),
            Hub::for_run(new.dir.logs(), new.retention, launch.state.is_detached)?,
        );
        let recorder = Recorder::start(new)?;
        if let Some(group) = group {
            record_inputs(&recorder, launch, group);
        }
        Ok(Self {
            recorder,
            hub,
            run,
            own_node: None,
            next: Default::default(),
            clock: StartupClock::default(),
            awaits_own_node: false,
            shown_of_steps: HashMap::new(),
            killed: Vec::new(),
            has_recovery: false,
            is_held: Arc::default(),
            preloaded: BTreeSet::new(),
            known_code: launch
                .state
                .submission
                .as_ref()
                .and_then(|submission| Some((submission.code.clone()?, "at submission".into()))),
            announces_attempts: group.is_some_and(|group| group.behaviour.is_described),
            prints_events: group.is_some_and(|group| group.logs.print_events),
        })
    }

    pub fn upload(&mut self, host: String, upload: Upload) {
        match upload {
            Upload::StepOutput { step, lines } => {
                self.show_step_output(&host, &step, &lines);
                self.recorder
                    .with_dir(move |dir| dir.append_step_output(&host, &step, &lines));
            }
            Upload::Dump {
                attempt,
                name,
                base64,
            } => self.recorder.with_dir(move |dir| {
                dir.append_dump(
                    attempt,
                    &name,
                    &BASE64_STANDARD
                        .decode(base64)
                        .map_err(std::io::Error::other)?,
                )
            }),
        }
    }

    fn show_step_output(&mut self, host: &str, step: &str, lines: &[String]) {
        let shown = self
            .shown_of_steps
            .entry((host.into(), step.into()))
            .or_default();
        if *shown > MOST_SHOWN_OF_A_STEP {
            return;
        }
        *shown += lines.iter().map(|line| line.len() + 1).sum::<usize>();
        let lines = lines.iter().map(|line| format!("[{host} {step}] {line}"));
        self.hub.print(lines.collect::<Vec<_>>().join("\n"));
        if *shown > MOST_SHOWN_OF_A_STEP {
            self.hub.say(&format!(
                "the rest of the output of {step} on {host} is under steps/ in the run directory"
            ));
        }
    }

    pub fn plans(&self, attempt: Attempt, ranks: Vec<RankPlan>) {
        self.recorder.with_dir(move |dir| {
            let amended = ranks
                .first()
                .map_or(Ok(()), |rank| dir.amend_environment(rank));
            dir.write_json(
                &RunDir::plan_name(attempt),
                &serde_json::json!({"format": FORMAT, "ranks": ranks}),
            )
            .and(amended)
        });
    }

    pub fn event(
        &mut self,
        PendingEvent {
            attempt,
            node,
            host,
            seq,
            kind,
        }: PendingEvent,
    ) {
        if matches!(kind, EventKind::NodeJoined { .. }) && std::mem::take(&mut self.awaits_own_node)
        {
            self.own_node = node;
        }
        if node.is_none() {
            self.next = (attempt, seq + 1);
        }
        self.has_recovery |= attempt.0 > 0
            || matches!(
                kind,
                EventKind::CheckpointSaved { .. }
                    | EventKind::AttemptStarted {
                        checkpoint: Some(_),
                        ..
                    }
            );
        let hub = &self.hub;
        let on_host = host
            .as_ref()
            .filter(|_| node != self.own_node)
            .map(|host| format!("{host}: "))
            .unwrap_or_default();
        match (&kind, node) {
            (EventKind::Notice { text }, _) => hub.say(&rankrun_text::after_level(text, &on_host)),
            (EventKind::Held { .. }, _) => self.is_held.store(true, Ordering::Relaxed),
            (EventKind::Released, _) => self.is_held.store(false, Ordering::Relaxed),
            (EventKind::Preloaded { modules, .. }, _) if self.preloaded.insert(modules.clone()) => {
                hub.say(&match &modules[..] {
                    [] => "preloaded nothing".into(),
                    _ => format!("preloaded {}", modules.join(", ")),
                })
            }
            (EventKind::OutputLost(loss), _) => hub.say(&format!("warning: {on_host}{loss}")),

            (EventKind::LeftoversKilled { processes }, _) => {
                self.killed.extend_from_slice(processes);
                self.killed.sort_by_key(|process| !process.was_busy);
                self.killed.truncate(MOST_KILLED_IN_SUMMARY);
            }
            (EventKind::CodeRecorded { code }, _) => {
                if let Some((known, when)) = self
                    .known_code
                    .replace((code.clone(), format!("in attempt {attempt}")))
                    .filter(|(known, _)| known != code)
                {
                    hub.say(&format!("warning: the code has changed: attempt {attempt} runs {code}, but {when} it was {known}\n  hint: `snapshot` in the job file keeps the code as it was"));
                }
            }
            (EventKind::NodeRefused { peer, reason }, _) => {
                hub.say(&format!("warning: refused {peer}: {reason}"))
            }
            (EventKind::Checked { findings, .. }, _)
                if !findings.is_empty() && findings.iter().all(|finding| !finding.stops) =>
            {
                hub.say(&format!(
                    "warning: the checks found:\n{}",
                    rankrun_model::findings::report(findings).trim_end()
                ))
            }
            (
                EventKind::AttemptStarted {
                    members,
                    main_address,
                    main_port,
                    ..
                },
                _,
            ) if self.announces_attempts => {
                let ranks: u32 = members.iter().map(|member| member.place.procs).sum();
                let (ranks, nodes) = (
                    rankrun_text::counted(ranks, "rank"),
                    rankrun_text::counted(members.len(), "node"),
                );
                let (main, address) = (&members[0].host, main_address.with_port(*main_port));
                hub.say(&format!(
                    "starting {ranks} on {nodes}; the main node is {main}, at {address}"
                ))
            }
            _ => {}
        }
        let event = Event {
            time: jiff::Timestamp::now(),
            attempt,
            node,
            host,
            seq,
            kind,
        };
        if self.prints_events {
            hub.print(serde_json::to_string(&event).unwrap_or_default());
        }
        self.clock.observe(&event);
        self.recorder.event(event);
    }

    /// For an event that comes when the coordinator has ended.
    pub fn late_event(&mut self, kind: EventKind) {
        let (attempt, seq) = self.next;
        self.event(PendingEvent {
            attempt,
            node: None,
            host: None,
            seq,
            kind,
        });
    }

    /// The next node that joins is the one in this process.
    pub fn expect_own_node(&mut self) {
        self.awaits_own_node = true;
    }

    /// Records the outcome, with where the start's time went.
    pub fn conclude(&self, summary: Summary) -> Summary {
        let summary = Summary {
            startup: self.clock.read().map(Box::new),
            killed: self.killed.clone(),
            ..summary
        };
        self.recorder.summary(summary.clone());
        summary
    }
}
